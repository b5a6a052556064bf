"""The rollout buffer: [T, N, ...] tensors that the env writes straight into."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simulacrum.contract.outputs import Observation
from simulacrum.errors import BadAction
from simulacrum.runtime.env import Env
from simulacrum.runtime.episodes import EpisodeStats
from simulacrum.support.tensors import leaves, map_tensors

_USED_INFO = ("final_obs", "final_player", "final_env_id", "valid")
_MAX_LOGGED_EXTRA_SIZE = 64  # A larger extra, such as a critic's view of the state, is not a figure to log.


class Rollout:
    """Holds `horizon` steps of every row.

    `seen` has "obs", and the entries of `info` that describe it, such as "legal_mask". It has T + 1 steps: `seen[t]` is
    what the agents had before `actions[t]`. `results` has the reward, the flags and the other entries of `info` that
    learners use, which came of `actions[t]`.
    """

    def __init__(self, env: Env, horizon: int) -> None:
        self.env = env
        self.horizon = horizon
        self.stats = EpisodeStats(env)
        interface = env.interface
        example = env.buffers().step

        seen = {"obs": example.obs, **{name: example.info[name] for name in interface.situation}}
        results = {"reward": example.reward, "terminated": example.terminated, "truncated": example.truncated}
        self.logged_extras = [
            name
            for name in interface.extras
            if name not in _USED_INFO and example.info[name][0].numel() <= _MAX_LOGGED_EXTRA_SIZE
        ]
        kept = [name for name in ("final_obs", *interface.extras) if name in (*_USED_INFO, *self.logged_extras)]
        results |= {name: example.info[name] for name in kept}
        self.seen: dict[str, Any] = map_tensors(seen, partial(_zeros_over_time, horizon + 1))
        self.results: dict[str, Any] = map_tensors(results, partial(_zeros_over_time, horizon))
        self.actions = _zeros_over_time(horizon, interface.actions.valid_actions(env.num_envs, None).to(env.device))
        self.reward: Tensor = self.results["reward"]
        self.terminated: Tensor = self.results["terminated"]
        self.truncated: Tensor = self.results["truncated"]
        self.valid: Tensor | None = self.results["valid"] if interface.has_idle_steps else None
        # For each row, since the last line of the log: the sum of each extra's finite values, and their number.
        self.extra_totals = self.stats.running.new_zeros((env.num_envs, 2 * len(self.logged_extras)))

        self._first_and_last = [(x[0], x[-1]) for x in leaves(self.seen).values()]
        self._steps = [
            (self.actions[t], env.buffers(**self.seen_at(t + 1), **self.results_at(t))) for t in range(horizon)
        ]
        self._record_episodes = self.stats.updater(self.reward, self.terminated, self.truncated, self.results)

    def seen_at(self, t: int) -> dict[str, Any]:
        return map_tensors(self.seen, lambda x: x[t])

    def results_at(self, t: int) -> dict[str, Any]:
        return map_tensors(self.results, lambda x: x[t])

    def start(self, obs: Observation, info: Mapping[str, Tensor]) -> None:
        """Sets what the next rollout starts from."""
        targets = leaves(self.seen_at(-1)).values()
        for target, given in zip(targets, leaves({"obs": obs, **info}).values(), strict=True):
            target.copy_(given)

    def begin(self) -> None:
        """A rollout starts from the last observation of the one before."""
        for first, last in self._first_and_last:
            first.copy_(last)

    def step(self, t: int) -> None:
        """Plays `actions[t]`."""
        self.env.step(*self._steps[t])

    def finish(self) -> None:
        self._record_episodes()
        for at, name in enumerate(self.logged_extras):
            values = self.results[name].view(self.horizon, self.env.num_envs, -1).double()
            counted = values.isfinite() if self.valid is None else values.isfinite() & self.valid[..., None]
            self.extra_totals[:, 2 * at] += values.where(counted, 0).sum((0, 2))
            self.extra_totals[:, 2 * at + 1] += counted.sum((0, 2))

    def starts_episode(self, t: int) -> Tensor:
        """bool[N]: whether the observation after step t opens an episode."""
        return self.terminated[t] | self.truncated[t] if self.valid is None else ~self.valid[t]

    def take_extra_totals(self) -> Tensor:
        """The sum and the count of each logged extra since the last call, over all rows."""
        totals = self.extra_totals.sum(0)
        self.extra_totals.zero_()
        return totals


def _zeros_over_time(steps: int, like: Tensor) -> Tensor:
    return like.new_zeros((steps, *like.shape))


def check_has_legal_actions(env: Env) -> None:
    """Raises if some row has an entry of its action with no legal choice."""
    interface = env.interface
    if not interface.masked:
        return
    situation = env.situation()
    entries = situation["legal_mask"].split(list(interface.actions.sizes) or interface.actions.shape[0], 1)
    stuck = torch.stack([~entry.any(1) for entry in entries], 1)
    for env_id, adapter in enumerate(interface.adapters):
        if adapter.actions.continuous:  # Its rows' masks are always empty.
            stuck[situation["env_id"] == env_id] = False
    if stuck.any():
        row, entry = stuck.nonzero()[0].tolist()
        where = f" for entry {entry} of its action" if len(entries) > 1 else ""
        raise BadAction(
            f"row {row} has no legal action{where}. legal_mask() must allow at least one, such as a pass, "
            "until the episode ends"
        )
