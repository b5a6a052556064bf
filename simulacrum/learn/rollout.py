"""The rollout buffer: [T, N, ...] tensors that the env writes straight into."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from simulacrum.contract.outputs import Observation
from simulacrum.learn.calls import Call
from simulacrum.runtime.env import Env
from simulacrum.runtime.episodes import EpisodeStats
from simulacrum.support.tensors import leaves, map_tensors

_USED_INFO = ("final_obs", "final_player", "final_env_id", "valid")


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
        results |= {name: example.info[name] for name in ("final_obs", *interface.extras) if name in _USED_INFO}
        self.seen: dict[str, Any] = map_tensors(seen, partial(_zeros_over_time, horizon + 1))
        self.results: dict[str, Any] = map_tensors(results, partial(_zeros_over_time, horizon))
        self.actions = _zeros_over_time(horizon, interface.actions.valid_actions(env.num_envs, None).to(env.device))
        self.reward: Tensor = self.results["reward"]
        self.terminated: Tensor = self.results["terminated"]
        self.truncated: Tensor = self.results["truncated"]

    def seen_at(self, t: int) -> dict[str, Any]:
        return map_tensors(self.seen, lambda x: x[t])

    def results_at(self, t: int) -> dict[str, Any]:
        return map_tensors(self.results, lambda x: x[t])

    def start(self, obs: Observation, info: Mapping[str, Tensor]) -> None:
        """Sets what the next rollout starts from."""
        targets = leaves(self.seen_at(-1)).values()
        for target, given in zip(targets, leaves({"obs": obs, **info}).values(), strict=True):
            target.copy_(given)

    def collect_calls(
        self, action_calls: Callable[[int], list[Call]], after_step_calls: Callable[[int], list[Call]] | None = None
    ) -> list[Call]:
        """The calls of one rollout. `action_calls(t)` must write `actions[t]`."""
        # A rollout starts from the last observation of the one before.
        calls: list[Call] = [partial(x[0].copy_, x[-1]) for x in leaves(self.seen).values()]
        for t in range(self.horizon):
            out = self.env.buffers(**self.seen_at(t + 1), **self.results_at(t))
            calls += action_calls(t)
            calls.append(partial(self.env.step, self.actions[t], out))
            if after_step_calls:
                calls += after_step_calls(t)
        calls.append(self.stats.updater(self.reward, self.terminated, self.truncated, self.results))
        return calls


def _zeros_over_time(steps: int, like: Tensor) -> Tensor:
    return like.new_zeros((steps, *like.shape))
