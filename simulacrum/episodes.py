"""Episode returns and lengths, gathered on the env's device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulacrum.env import Env
from simulacrum.kernels import returns


class Summary(NamedTuple):
    """The means are NaN if no episode ended."""

    episodes: int
    mean_return: float  # Over the seats too, if each has a reward.
    mean_length: float
    by_seat: list[float]

    @classmethod
    def of(cls, totals: list[float]) -> "Summary":
        *gains, steps, count = totals
        means = [x / count if count else math.nan for x in (*gains, steps)]
        return cls(int(count), sum(means[:-1]) / len(gains), means[-1], means[:-1])


class EpisodeStats:
    """Give `update` every step of `env`. It is one kernel and never waits for the host, so a CUDA graph can hold it."""

    def __init__(self, env: Env) -> None:
        reward = env.interface.transition[0]
        self._shape, self._terms, self.device = (env.num_envs, *reward.shape), reward.size, env.device
        with torch.inference_mode(False):
            self.running, self._last, self._totals = (
                torch.zeros((reward.size + extra, env.num_envs), dtype=torch.float64, device=env.device)
                for extra in (1, 1, 2)
            )

    @property
    def last_return(self) -> Tensor:
        """float64, shaped like a reward: the return of each row's latest finished episode, or 0."""
        return self._last[:-1].T.reshape(self._shape).clone()

    @property
    def last_length(self) -> Tensor:
        return self._last[-1].long()

    def update(self, reward: Any, terminated: Any = None, truncated: Any = None) -> None:
        """Takes a step's result, or its three tensors. They may also be those of several steps, [T, N, ...]."""
        if terminated is None and isinstance(reward, tuple):
            reward, terminated, truncated = reward[1:4]
        if not all(isinstance(x, Tensor) for x in (reward, terminated, truncated)):
            raise TypeError("update takes a step's result, or its reward, terminated and truncated tensors")
        if terminated.dim() == 1:
            reward, terminated, truncated = reward[None], terminated[None], truncated[None]
        self.updater(reward, terminated, truncated)()

    def updater(self, reward: Tensor, terminated: Tensor, truncated: Tensor) -> Callable[[], None]:
        """A call that does `update` on these [T, N, ...] tensors, with no more checks."""
        steps, n = terminated.shape[:1], self._shape[0]
        if reward.shape != (*steps, *self._shape) or not terminated.shape == truncated.shape == (*steps, n):
            raise ValueError(
                f"a step's reward must be {list(self._shape)} and its flags [{n}]; over the steps given they were "
                f"{list(reward.shape)}, {list(terminated.shape)} and {list(truncated.shape)}"
            )
        if not terminated.dtype == truncated.dtype == torch.bool:
            raise TypeError(f"the flags must be bool, got {terminated.dtype} and {truncated.dtype}")
        if not reward.device == terminated.device == truncated.device == self.device:
            raise ValueError(f"the reward and the flags must be on {self.device}")
        tensors = reward.reshape(*steps, n, self._terms), terminated, truncated, self.running, self._last, self._totals
        return returns.episodes.bind(n, *tensors, steps=steps[0], terms=self._terms)

    def read(self) -> Summary:
        """The episodes that ended since the last read. It waits for the device."""
        return Summary.of(self.take().sum(1).tolist())

    def take(self) -> Tensor:
        """Each row's totals since the last read, which start again from zero: returns, steps, episodes."""
        totals = self._totals.clone()
        self._totals.zero_()
        return totals

    def restart(self, mask: Tensor | None = None) -> None:
        """Forget the unfinished episodes of all rows, or of the masked ones. Call it when you reset the env."""
        self.running.zero_() if mask is None else self.running.masked_fill_(mask, 0)
