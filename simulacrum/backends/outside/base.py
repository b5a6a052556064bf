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
    """A subclass gives `_start` and `_advance`. Both leave every row's current view in `latest`."""

    interruptible = True
    # Whether the engine goes on to a new episode unasked, in the rows that it ends.
    resets_itself = False

    def __init__(self, game: Interface, n: int, device: torch.device) -> None:
        super().__init__(game, n, device)
        self.latest: Sequence[np.ndarray] = ()
        self.closed = False
        self._counters = {name: np.zeros(n, np.int64) for name in ("seeds", "episodes", "t")}
        self._low, self._high = game.actions.low.numpy(), game.actions.high.numpy()
        self._continuous = game.actions.continuous
        self._rows = np.arange(n)

    @abstractmethod
    def _start(self, rows: np.ndarray) -> None:
        """Start new episodes where bool[N] `rows` is true, as it is somewhere."""

    @abstractmethod
    def _advance(self, actions: np.ndarray) -> EngineStep:
        """Play good actions. The array may be the caller's own memory."""

    def restart(self, seeds: Tensor, view: Sequence[Tensor]) -> None:
        self.write({"seeds": seeds, "episodes": torch.full_like(seeds, -1)})
        self.reset(torch.ones(self.n, dtype=torch.bool, device="cpu"), view)

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        rows = mask.numpy(force=True).copy()
        self._next_episode(rows, rows)
        _fill(view, self.latest)

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        self._check_open()
        reward, terminated, truncated, extras, final_obs = self._advance(self._playable(actions))
        done = ended = terminated | truncated
        if self.game.max_steps is not None:
            self._counters["t"] += 1
            truncated = truncated | (self._counters["t"] >= self.game.max_steps)
            done = terminated | truncated
        parts = len(self.latest)
        _fill(out[parts:], (reward, terminated, truncated, *extras, *final_obs))  # A reset may overwrite them.
        if done.any():
            self._next_episode(done, done & ~ended if self.resets_itself else done)
        _fill(out[:parts], self.latest)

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

    def _keys(self, rows: np.ndarray) -> list[int]:
        """The unsigned 64-bit key of each chosen row's episode."""
        seeds, episodes = (self._counters[name][rows].tolist() for name in ("seeds", "episodes"))
        return list(map(rng.episode_key, seeds, episodes))

    def _newly_seeded(self, rows: np.ndarray) -> bool:
        return not self._counters["episodes"][rows].any()

    def _next_episode(self, rows: np.ndarray, unstarted: np.ndarray) -> None:
        self._counters["episodes"] += rows
        self._counters["t"][rows] = 0
        if unstarted.any():
            self._start(unstarted)

    def _playable(self, actions: Tensor) -> np.ndarray:
        # NumPy finds good actions good several times sooner than torch, which is left to word the error.
        values, mask = actions.numpy(force=True), self.game.mask_in(self.latest)
        if self._continuous:
            good = np.isfinite(values).all()
        else:
            good = ((values >= self._low) & (values <= self._high)).all()
            good = good and (mask is None or mask[self._rows, values].all())
        if not good:
            self.game.actions.raise_if_bad(
                torch.tensor(values, device="cpu"), None if mask is None else torch.tensor(mask, device="cpu")
            )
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
