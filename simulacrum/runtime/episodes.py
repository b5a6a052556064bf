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
    """What `EpisodeStats.read` returns. The means are NaN if no episode ended."""

    episodes: int
    mean_return: float  # Averaged over the seats too, if each has a reward.
    mean_length: float
    by_seat: list[float]  # The mean return of each seat.
    by_env: dict[str, "Summary"]  # In a mixed batch, a summary of each env.

    @classmethod
    def of(cls, totals: Sequence[Sequence[float]], names: Sequence[str] = ()) -> "Summary":
        """`totals` has a row for each env: the summed return of each seat, then the steps, then the episodes."""
        *summed_returns, steps, episodes = map(sum, zip(*totals, strict=True))

        def per_episode(total: float) -> float:
            return total / episodes if episodes else math.nan

        by_seat = [per_episode(total) for total in summed_returns]
        by_env = {name: cls.of([row]) for name, row in zip(names, totals, strict=False)}
        return cls(int(episodes), sum(by_seat) / len(by_seat), per_episode(steps), by_seat, by_env)


class EpisodeStats:
    """Records the return and length of every episode, like Gymnasium's `RecordEpisodeStatistics`.

    Give `update` every step of `env`. It is one kernel and never waits for the host, so a CUDA graph can hold it.

    Args:
        env: The batch whose steps will be recorded. The statistics are kept in float64 on its device.

    Example:
        >>> env = simulacrum.make("cartpole", 4, max_steps=3, backend="torch")
        >>> stats = simulacrum.EpisodeStats(env)
        >>> obs, info = env.reset(seed=0)
        >>> for _ in range(6):
        ...     stats.update(env.step(env.sample_actions()))
        >>> summary = stats.read()
        >>> summary.episodes, summary.mean_return, summary.mean_length
        (8, 3.0, 3.0)
    """

    def __init__(self, env: Env) -> None:
        interface = env.interface
        n = env.num_envs
        reward = interface.outputs[interface.positions.reward]
        self.device = env.device
        self.names = [adapter.name for adapter in interface.adapters]
        self._reward_shape = (n, *reward.shape)
        self._reward_terms = reward.size
        # The entries of `info` that the kernel reads, by the names of its parameters.
        self._info_keys: dict[str, str] = {}
        if self.names:
            self._info_keys["env_ids"] = "final_env_id"  # The env that a step was played in.
        if interface.has_idle_steps:
            self._info_keys["valid"] = "valid"  # False for a step that only reset its row.
        with torch.inference_mode(False):
            self.running, self._last = torch.zeros((2, reward.size + 1, n), dtype=torch.float64, device=env.device)
            self.totals = self.running.new_zeros((len(self.names) or 1, reward.size + 2, n))

    @property
    def last_return(self) -> Tensor:
        """float64, shaped like a reward: the return of each row's latest finished episode, or 0."""
        return self._last[:-1].T.reshape(self._reward_shape).clone()

    @property
    def last_length(self) -> Tensor:
        """int64[N]: the length of each row's latest finished episode, or 0."""
        return self._last[-1].long()

    @uncompiled
    def update(self, step: Sequence[Any]) -> None:
        """Records one step, given as `env.step` returned it: (obs, reward, terminated, truncated, info)."""
        if not isinstance(step, Sequence) or len(step) != 5:
            raise TypeError("update takes all that env.step returned: (obs, reward, terminated, truncated, info)")
        _, reward, terminated, truncated, info = step
        needed = {key: info[key][None] for key in self._info_keys.values()}
        record = self.updater(reward[None], terminated[None], truncated[None], needed)
        record()

    def updater(
        self, reward: Tensor, terminated: Tensor, truncated: Tensor, info: Mapping[str, Tensor]
    ) -> Callable[[], object]:
        """Returns a call that records T steps from these [T, N, ...] tensors, reading them anew each time."""
        steps = len(reward)
        n = self._reward_shape[0]
        from_info = {parameter: info[key] for parameter, key in self._info_keys.items()}
        flags = [terminated, truncated, *from_info.values()]
        if reward.shape[1:] != self._reward_shape or any(x.shape != (steps, n) for x in flags):
            found = ", ".join(str(list(x.shape[1:])) for x in (reward, *flags))
            raise ValueError(f"a step's reward must be {list(self._reward_shape)} and its flags [{n}], got {found}")
        if not terminated.dtype == truncated.dtype == torch.bool:
            raise TypeError(f"the flags must be bool, got {terminated.dtype} and {truncated.dtype}")
        if any(x.device != self.device for x in (reward, *flags)):
            raise ValueError(f"the reward and the flags must be on {self.device}")
        return returns.record_episodes.bind(
            n,
            rewards=reward.reshape(steps, n, self._reward_terms),
            terminated=terminated,
            truncated=truncated,
            running=self.running,
            last=self._last,
            totals=self.totals,
            steps=steps,
            reward_terms=self._reward_terms,
            num_env_ids=len(self.totals),
            **from_info,
        )

    def read(self) -> Summary:
        """Summarises the episodes that ended since the last read. It waits for the device."""
        return Summary.of(self.take().sum(-1).tolist(), self.names)

    def take(self) -> Tensor:
        """Returns the totals since the last read, and clears them.

        They are float64 [envs, seats + 2, N]: each seat's summed return, then the steps, then the episodes.
        """
        totals = self.totals.clone()
        self.totals.zero_()
        return totals

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the statistics, to keep beside the env's `state_dict`."""
        return {"_version": torch.tensor(1, device="cpu"), **{name: x.clone() for name, x in self._tensors().items()}}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restores what `state_dict` returned, for the same game and number of rows."""
        if int(state.get("_version", 0)) != 1:
            raise ValueError("this is not an EpisodeStats state of format version 1")
        load_exactly(self._tensors(), state, "the saved statistics")

    def _tensors(self) -> dict[str, Tensor]:
        return {"running": self.running, "last": self._last, "totals": self.totals}

    def restart(self, mask: Tensor | None = None) -> None:
        """Forgets the unfinished episodes of all rows, or of those in a bool[N] mask. Call it when you reset."""
        if mask is None:
            self.running.zero_()
        else:
            self.running.masked_fill_(mask, 0)
