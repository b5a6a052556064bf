"""What all outside engines share: the checks on actions, seeds, the step limit, resets within a step, and outputs."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import Backend
from simulacrum.contract.interface import Interface, TensorSpec

FLAG = TensorSpec((), torch.bool)


class EngineStep(NamedTuple):
    """One step of an engine. The arrays need only last until its next call."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    extras: Sequence[np.ndarray]
    final_obs: Sequence[np.ndarray]


class OutsideBackend(Backend):
    """A subclass implements `_start` and `_advance`.

    Both leave every row's current view in `latest`: the observation's parts, and then any legal mask and player.
    """

    interruptible = True
    # Whether the engine itself starts a new episode in the rows that it ends.
    resets_itself = False

    def __init__(self, game: Interface, n: int, device: torch.device) -> None:
        super().__init__(game, n, device)
        self.latest: Sequence[np.ndarray] = ()
        self.closed = False
        self._counters = {name: np.zeros(n, np.int64) for name in ("seeds", "episodes", "t")}
        self._positions = game.positions
        self._low = game.actions.low.numpy()
        self._high = game.actions.high.numpy()
        self._continuous = game.actions.continuous
        self._rows = np.arange(n)

    @abstractmethod
    def _start(self, rows: np.ndarray) -> None:
        """Start new episodes where bool[N] `rows` is true. At least one is."""

    @abstractmethod
    def _advance(self, actions: np.ndarray) -> EngineStep:
        """Play actions that have been checked. The array may be the caller's own memory."""

    def restart(self, seeds: Tensor, view: Sequence[Tensor]) -> None:
        self.write({"seeds": seeds, "episodes": torch.full_like(seeds, -1)})
        self.reset(torch.ones(self.n, dtype=torch.bool, device="cpu"), view)

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        rows = mask.numpy(force=True).copy()
        self._next_episode(rows, to_start=rows)
        _fill(view, self.latest)

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        self._check_open()
        reward, terminated, truncated, extras, final_obs = self._advance(self._checked_actions(actions))
        done = ended_by_engine = terminated | truncated
        if self.game.max_steps is not None:
            self._counters["t"] += 1
            truncated = truncated | (self._counters["t"] >= self.game.max_steps)
            done = terminated | truncated
        # These are copied first, since a reset may overwrite the engine's arrays.
        positions = self._positions
        _fill(out[positions.transition], (reward, terminated, truncated, *extras))
        _fill(out[positions.final_obs], final_obs)
        if done.any():
            self._next_episode(done, to_start=done & ~ended_by_engine if self.resets_itself else done)
        _fill(out[positions.view], self.latest)

    def current_view(self) -> list[Tensor]:
        view = self.empty_view()
        _fill(view, self.latest)
        return view

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: torch.tensor(self._counters[name], device=self.device) for name in names}

    def write(self, state: Mapping[str, Tensor]) -> None:
        for name, values in state.items():
            self._counters[name][:] = values.numpy(force=True)

    def check_reset(self, seeds: Tensor | None, mask: Tensor | None) -> None:
        self._check_open()

    def close(self) -> None:
        self.closed = True

    def _episode_keys(self, rows: np.ndarray) -> list[int]:
        """The unsigned 64-bit key of each chosen row's episode."""
        seeds = self._counters["seeds"][rows].tolist()
        episodes = self._counters["episodes"][rows].tolist()
        return list(map(rng.episode_key, seeds, episodes))

    def _newly_seeded(self, rows: np.ndarray) -> bool:
        return not self._counters["episodes"][rows].any()

    def _next_episode(self, rows: np.ndarray, to_start: np.ndarray) -> None:
        """Counts a new episode in `rows`. `to_start` marks those among them that the engine has not started itself."""
        self._counters["episodes"] += rows
        self._counters["t"][rows] = 0
        if to_start.any():
            self._start(to_start)

    def _checked_actions(self, actions: Tensor) -> np.ndarray:
        """Continuous actions are clipped. NumPy checks several times faster than torch, which only words the error."""
        values = actions.numpy(force=True)
        mask = None if self._positions.legal_mask is None else self.latest[self._positions.legal_mask]
        if self._continuous:
            valid = np.isfinite(values).all()
        else:
            valid = ((values >= self._low) & (values <= self._high)).all()
            if valid and mask is not None:
                valid = mask[self._rows, values].all()
        if not valid:
            mask_tensor = None if mask is None else torch.tensor(mask, device="cpu")
            self.game.actions.raise_if_bad(torch.tensor(values, device="cpu"), mask_tensor)
        return values.clip(self._low, self._high) if self._continuous else values

    def _check_open(self) -> None:
        if self.closed:
            raise RuntimeError(f"this {self.game.name} env is closed")


def check_parameters(name: str, given: Iterable[str], known: Collection[str]) -> None:
    for parameter in given:
        if parameter not in known:
            raise TypeError(f"{name} has no parameter {parameter!r}; it has: {', '.join(sorted(known)) or 'none'}")


def _fill(tensors: Sequence[Tensor], arrays: Sequence[np.ndarray]) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        if tensor.is_cpu:
            tensor.numpy()[...] = array
        else:
            tensor.copy_(torch.from_numpy(np.require(array, requirements=("C", "W"))))
