"""[T, N, ...] tensors that the env writes straight into."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from simulacrum.learn.calls import Call
from simulacrum.runtime.env import Env
from simulacrum.runtime.episodes import EpisodeStats
from simulacrum.support.tensors import leaves, map_tensors

_READ = ("final_obs", "final_player", "final_env_id", "valid")  # The entries of `info` that learners use.


class Rollout:
    """`seen` has a step more than the rest: `seen[t]` is what the agents had before `actions[t]`."""

    def __init__(self, env: Env, horizon: int) -> None:
        self.env, self.horizon, self.stats = env, horizon, EpisodeStats(env)
        model, game = env.buffers().step, env.interface

        def series(like: Any, length: int = horizon) -> Any:
            return map_tensors(like, lambda x: x.new_zeros((length, *x.shape)))

        self.seen = series({"obs": model.obs, **{name: model.info[name] for name in game.situation}}, horizon + 1)
        kept = {name: model.info[name] for name in ("final_obs", *game.extras) if name in _READ}
        self.results = series({**dict(zip(model._fields[1:4], model[1:4], strict=True)), **kept})
        self.actions = series(game.actions.harmless(env.num_envs, None).to(env.device))
        self.reward, self.terminated, self.truncated = (self.results[name] for name in model._fields[1:4])

    def at(self, t: int) -> dict[str, Any]:
        return map_tensors(self.seen, lambda x: x[t])

    def start(self, obs: Any, info: Mapping[str, Tensor]) -> None:
        for fixed, given in zip(leaves(self.at(-1)).values(), leaves({"obs": obs, **info}).values(), strict=True):
            fixed.copy_(given)

    def collector(
        self, acting: Callable[[int], list[Call]], after: Callable[[int], list[Call]] = lambda t: []
    ) -> list[Call]:
        """The calls of one rollout, given those that write step t's actions and any that follow that step."""
        calls: list[Call] = [partial(x[0].copy_, x[-1]) for x in leaves(self.seen).values()]
        for t in range(self.horizon):
            out = self.env.buffers(**self.at(t + 1), **map_tensors(self.results, lambda x, t=t: x[t]))  # type: ignore[misc]
            calls += [*acting(t), partial(self.env.step, self.actions[t], out), *after(t)]
        return [*calls, self.stats.updater(self.reward, self.terminated, self.truncated, self.results)]
