"""Every feature at four batch sizes and untuned settings: `python -m perf.interfaces [WORD]`."""

import functools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import simulacrum
from simulacrum import legal
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.ppo import PPO
from simulacrum.learn.task import Task
from simulacrum.players import fusing
from simulacrum.rules.game import CPU
from simulacrum.tools import timing
from simulacrum.tools.timing import Call

from . import clients

SIZES = (1, 100, 10_000, 1_000_000)
ENVS: dict[str, tuple[Any, dict[str, Any]]] = {
    "cartpole": ("cartpole", {"gravity": 3.7, "max_steps": 77}),
    "forager": ("forager", {"grid": 13, "berries": 11, "see_berries": True}),
    "brigade": ("bucket_brigade", {"num_agents": 3, "num_houses": 7, "scenario": "default_continuous"}),
    "connect_four": ("connect_four", {}),
    "mixed": (["cartpole", "pendulum"], {}),
}
FEATURES: dict[str, Callable[[int], Call]] = {}


@functools.lru_cache(1)
def started(name: str, n: int) -> simulacrum.Env:
    env = simulacrum.make(ENVS[name][0], n, **ENVS[name][1])
    env.reset(seed=0)
    return env


def on(name: str, **calls: Callable[[simulacrum.Env], Call]) -> None:
    for label, build in calls.items():
        FEATURES[f"{name}: {label.replace('_', ' ')}"] = partial(lambda build, n: build(started(name, n)), build)


def _some(env: simulacrum.Env) -> torch.Tensor:
    return torch.arange(env.num_envs) % 10 == 0


def _policy(env: simulacrum.Env) -> Call:
    policy = PPO.new_policy(Task.of(env.interface), PPOConfig().filled({}), torch.Generator())
    return partial(policy, env.observe(), env.situation())


def _compiled(env: simulacrum.Env) -> Call:
    torch.compiler.reset()
    return partial(torch.compile(lambda actions: env.step(actions), fullgraph=True), env.sample_actions())


def _replay(sampling: bool, env: simulacrum.Env, **settings: Any) -> Call:
    buffer, obs, actions = (
        simulacrum.ReplayBuffer(2 * env.num_envs + 9999, **settings),
        env.observe(),
        env.sample_actions(),
    )
    add = partial(buffer.add_step, obs, actions, env.step(actions))
    add()
    return partial(buffer.sample, env.num_envs) if sampling else add


def _often_used(call: Call) -> Call:
    """Past the point at which a scripted player or an action context is fused."""
    with patch.object(fusing, "FUSE_AFTER", 0):
        call()
    return call


def _with_mask(function: Callable[..., Any], seeded: bool, env: simulacrum.Env) -> Call:
    mask = env.situation()["legal_mask"]
    return partial(function, mask, torch.arange(env.num_envs)) if seeded else partial(function, mask)


_STEPPING: dict[str, Any] = {"step": timing.stepper, "step_with_out": partial(timing.stepper, into_buffers=True)}
_STATE: dict[str, Any] = {
    "seeded_reset": lambda env: partial(env.reset, seed=1),
    "masked_reset": lambda env: partial(env.reset, mask=_some(env)),
    "state_dict": lambda env: env.state_dict,
    "load_state_dict": lambda env: partial(env.load_state_dict, env.state_dict()),
    "snapshot_a_tenth": lambda env: partial(env.snapshot, _some(env)),
    "restore_a_tenth": lambda env: partial(env.restore, env.snapshot(_some(env)), _some(env)),
    "sample_actions": lambda env: env.sample_actions,
}
on(
    "cartpole",
    **_STEPPING,
    step_under_compile=_compiled,
    **_STATE,
    episode_stats=lambda env: partial(simulacrum.EpisodeStats(env).update, env.step(env.sample_actions())),
    policy=_policy,
    replay_add=partial(_replay, False),
    replay_sample=partial(_replay, True),
    prioritized_3_step_add=partial(_replay, False, prioritized=True, n_step=3),
    prioritized_3_step_sample=partial(_replay, True, prioritized=True, n_step=3),
)
FEATURES |= {f"cartpole: {name} client": build for name, build in clients.CLIENTS.items()}
on("forager", **_STEPPING)
on("brigade", **_STEPPING, **_STATE, firefighters=lambda env: _often_used(partial(env.scripted_actions, "firefighter")))
on(
    "connect_four",
    **_STEPPING,
    sample_actions=lambda env: env.sample_actions,
    legal_sample=partial(_with_mask, legal.sample, True),
    legal_pack=partial(_with_mask, legal.pack, False),
    legal_actions=lambda env: _often_used(env.legal_actions),
    greedy_player=lambda env: _often_used(partial(env.scripted_actions, "greedy")),
)
on(
    "mixed",
    step=lambda env: partial(env.step, env.sample_actions()),
    sample_actions=lambda env: env.sample_actions,
    policy=_policy,
)


def microseconds(build: Callable[[int], Call], n: int) -> float:
    return 1e6 * timing.Quartiles.of(timing.race({"it": build(n)}, CPU, rounds=3, round_seconds=0.01)["it"]).median


def rows(word: str = "") -> Iterator[list[str]]:
    torch.set_num_threads(1)
    features = {name: build for name, build in FEATURES.items() if word in name}
    for game in dict.fromkeys(name.partition(":")[0] for name in features):
        names = [name for name in features if name.partition(":")[0] == game]
        columns = [[microseconds(features[name], n) for name in names] for n in SIZES]
        for name, *times in zip(names, *columns, strict=True):
            yield [name, *(f"{x:,.0f}" if x >= 10 else f"{x:.1f}" for x in times)]


if __name__ == "__main__":
    print(f"{'microseconds a call':44}", *(f"{n:>11,}" for n in SIZES))
    for name, *times in rows(*sys.argv[1:]):
        print(f"{name:44}", *(f"{x:>11}" for x in times), flush=True)
