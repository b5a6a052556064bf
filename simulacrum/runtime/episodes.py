"""Episode returns and lengths, gathered on the env's device."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulacrum.kernels.library import returns
from simulacrum.runtime.env import Env
from simulacrum.support.archive import load_exactly
from simulacrum.support.dynamo import uncompiled


class Summary(NamedTuple):
    """The means are NaN if no episode ended."""

    episodes: int
    mean_return: float  # Over the seats too, if each has a reward.
    mean_length: float
    by_seat: list[float]
    by_env: dict[str, Any]  # In a mixed batch, a summary of each env.

    @classmethod
    def of(cls, totals: Sequence[Sequence[float]], names: Sequence[str] = ()) -> "Summary":
        """From each env's sums of returns, steps and episodes."""
        *gains, steps, count = map(sum, zip(*totals, strict=True))
        *means, length = (x / count if count else math.nan for x in (*gains, steps))
        by_env = {name: cls.of([own]) for name, own in zip(names, totals, strict=False)}
        return cls(int(count), sum(means) / len(means), length, means, by_env)


class EpisodeStats:
    """Give `update` every step of `env`. It is one kernel and never waits for the host, so a CUDA graph can hold it."""

    def __init__(self, env: Env) -> None:
        game, n, self.device = env.interface, env.num_envs, env.device
        self._shape, self._terms = (n, *game.transition[0].shape), game.transition[0].size
        self.names = [adapter.name for adapter in game.adapters]
        # Which env a step was played in, and whether it was a step at all.
        self._from_info = [
            name if used else None for name, used in (("final_env_id", self.names), ("valid", game.has_idle_steps))
        ]
        with torch.inference_mode(False):
            self.running, self._last = torch.zeros((2, self._terms + 1, n), dtype=torch.float64, device=env.device)
            self._totals = self.running.new_zeros((len(self.names) or 1, self._terms + 2, n))

    @property
    def last_return(self) -> Tensor:
        """float64, shaped like a reward: the return of each row's latest finished episode, or 0."""
        return self._last[:-1].T.reshape(self._shape).clone()

    @property
    def last_length(self) -> Tensor:
        return self._last[-1].long()

    @uncompiled
    def update(self, step: Sequence[Any]) -> None:
        """Takes what `env.step` returned."""
        if not isinstance(step, Sequence) or len(step) != 5:
            raise TypeError("update takes all that env.step returned: (obs, reward, terminated, truncated, info)")
        _, reward, terminated, truncated, info = step
        needed = {name: info[name][None] for name in self._from_info if name}
        self.updater(reward[None], terminated[None], truncated[None], needed)()

    def updater(
        self, reward: Tensor, terminated: Tensor, truncated: Tensor, info: Mapping[str, Tensor]
    ) -> Callable[[], object]:
        """A call that takes in whatever these [T, N, ...] tensors then hold, as T steps."""
        steps, n = len(reward), self._shape[0]
        others = [info[name] if name else None for name in self._from_info]
        given = [x for x in (terminated, truncated, *others) if x is not None]
        if reward.shape[1:] != self._shape or any(x.shape != (steps, n) for x in given):
            found = ", ".join(str(list(x.shape[1:])) for x in (reward, *given))
            raise ValueError(f"a step's reward must be {list(self._shape)} and its flags [{n}], got {found}")
        if not terminated.dtype == truncated.dtype == torch.bool:
            raise TypeError(f"the flags must be bool, got {terminated.dtype} and {truncated.dtype}")
        if any(x.device != self.device for x in (reward, *given)):
            raise ValueError(f"the reward and the flags must be on {self.device}")
        tensors = (
            reward.reshape(steps, n, self._terms),
            terminated,
            truncated,
            *others,
            self.running,
            self._last,
            self._totals,
        )
        return returns.episodes.bind(n, *tensors, steps=steps, terms=self._terms, groups=len(self._totals))

    def read(self) -> Summary:
        """The episodes that ended since the last read. It waits for the device."""
        return Summary.of(self.take().sum(-1).tolist(), self.names)

    def take(self) -> Tensor:
        """The totals since the last read, by env and by row, which then start again from zero."""
        totals = self._totals.clone()
        self._totals.zero_()
        return totals

    def state_dict(self) -> dict[str, Tensor]:
        """A copy, to keep beside the env's."""
        return {"_version": torch.tensor(1, device="cpu"), **{name: x.clone() for name, x in self._tensors().items()}}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if int(state.get("_version", 0)) != 1:
            raise ValueError("this is not an EpisodeStats state of format version 1")
        load_exactly(self._tensors(), state, "the saved statistics")

    def _tensors(self) -> dict[str, Tensor]:
        return {"running": self.running, "last": self._last, "totals": self._totals}

    def restart(self, mask: Tensor | None = None) -> None:
        """Forget the unfinished episodes of all rows, or of the masked ones. Call it when you reset the env."""
        self.running.zero_() if mask is None else self.running.masked_fill_(mask, 0)
