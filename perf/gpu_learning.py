"""The GPU check's part for lane kernels and learners. Each check compares the GPU with the CPU, or must learn."""

import tempfile
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from operator import methodcaller
from typing import Any
from unittest.mock import patch

import torch

import simulacrum
from simulacrum import hooks, legal
from simulacrum.kernels import lanes
from simulacrum.learn import dqn, ppo
from simulacrum.learn.config import DQNConfig, PPOConfig
from simulacrum.learn.world import World

from .gpu_setting import Figures, Setting, expect_same, no_host_sync

# As many updates as the CPU's defaults make, each on 32 times the samples.
FAST_FORAGER = PPOConfig(num_envs=65_536, minibatches=16, steps=1_000_000_000)


def _on_triton(setting: Setting) -> Any:
    return nullcontext() if setting.real else lanes.running_on("triton")


def legal_actions(setting: Setting) -> Figures:
    for n, width in setting.pick(((1, 7), (100_003, 7), (10_007, 527), (300, 4096)), ((5, 70),)):
        mask = torch.rand(n, width) < torch.rand(n, 1) ** 4
        given = mask, torch.randint(-(2**63), 2**63 - 1, (n,)), 9 * torch.randn(n, width)

        def everything(mask: Any, seeds: Any, logits: Any, out: Any) -> list[Any]:
            packed, first = legal.pack_and_sample(mask, seeds, out=out[0]), legal.first(mask, out=out[1])
            words = legal.to_words(mask, out=out[2])
            back = legal.from_words(words, mask.shape[1], out=out[3])
            return [packed, first, words, back, legal.sample_logits(logits, mask, seeds, out=out[4])]

        expected = everything(*given, [None] * 5)
        out = [
            [torch.empty_like(y, device=setting.device) for y in x]
            if isinstance(x, tuple)
            else torch.empty_like(x, device=setting.device)
            for x in expected
        ]
        there = [x.to(setting.device) for x in given]
        with _on_triton(setting), no_host_sync(setting):
            got = everything(*there, out)  # type: ignore[call-arg]
        expect_same(got, expected, f"{n} rows of {width}")
    return None


def players(name: str, setting: Setting) -> Figures:
    n = setting.pick(100_003, 5)
    ours, truth = simulacrum.make(name, n, device=setting.device), simulacrum.make(name, n, backend="torch")
    truth.reset(seed=0)
    for _ in range(9):
        truth.step(truth.sample_actions())
    ours.load_state_dict(truth.state_dict())
    seeds, order = torch.randint(2**62, (n,)), torch.randperm(n)
    with _on_triton(setting):
        shuffled = ours.restore(ours.snapshot(order))
    expect_same(shuffled, truth.restore(truth.snapshot(order)), "restored rows")
    for call in (
        *(methodcaller("scripted_actions", player, seeds=seeds) for player in truth.scripted_players[-2:]),
        *[methodcaller("legal_actions")] * truth.interface.masked,
    ):
        # A kernel that differs would only warn, and leave the work to torch.
        with _on_triton(setting), patch.object(hooks, "FUSE_AFTER", 0), warnings.catch_warnings(action="error"):
            got = call(ours)
        expect_same(got, call(truth), str(call))
    return None


def replay(settings: dict[str, Any], setting: Setting) -> Figures:
    n, steps = setting.pick((67, 60), (2, 3))
    ours, truth = (
        simulacrum.ReplayBuffer(n * steps // 3 + 1, device, **settings) for device in (setting.device, "cpu")
    )
    frames = torch.randint(256, (n, steps + 4, *setting.pick((84, 84), (2, 3))), dtype=torch.uint8)
    for t in range(steps):
        batch = {"obs": frames[:, t : t + 4], "next_obs": frames[:, t + 1 : t + 5], "reward": torch.randn(n)}
        batch |= {"action": torch.arange(n), "terminated": torch.rand(n) < 0.1, "truncated": torch.rand(n) < 0.1}
        there: Any = {name: x.to(setting.device) for name, x in batch.items()}
        # The first adds allocate, and a frame store may wait when it has to grow.
        with (
            _on_triton(setting),
            no_host_sync(setting) if t > steps // 2 and not settings.get("frame_stack") else nullcontext(),
        ):
            ours.add(**there)
            got = ours.sample(n)
        truth.add(**batch)  # type: ignore[arg-type]
        expect_same(vars(got), vars(truth.sample(n)), f"step {t}")
        if settings.get("prioritized"):
            slots = got.indices.unique()
            for buffer in (ours, truth):
                buffer.update_priorities(slots, slots.cpu() % 7)
    return None


def ppo_graphs(env: str, setting: Setting) -> Figures:
    """Replayed rounds read nothing from the device, and equal rounds that were never recorded."""
    config, states = PPOConfig(num_envs=setting.pick(1000, 8), horizon=8, minibatches=2).filled({}), []
    for recorded in (True, False):
        learner = ppo.PPO(simulacrum.make(env, config.num_envs, device=setting.device), config, World(setting.device))
        learner.start()
        for number in range(4):
            if not recorded:
                learner.collect.warm = learner.update.warm = False
            with no_host_sync(setting) if number > 1 else nullcontext():
                learner.advance()
        assert not setting.real or recorded == bool(learner.collect.graph and learner.update.graph)
        states.append({name: x.cpu() for name, x in learner.state().items()})
    expect_same(states[0], states[1], "replayed rounds")
    return None


def training(algorithm: Any, env: Any, config: Any, at_least: float, setting: Setting, **options: Any) -> Figures:
    """Through a checkpoint and a resume. A rehearsal only runs."""
    config = config if setting.real else config.replace(steps=64, num_envs=8, episodes=8, horizon=8)
    options |= {"device": setting.device, **setting.pick({}, {"max_steps": 5, "backend": "torch"})}
    with tempfile.TemporaryDirectory() as folder:
        result = algorithm.train(env, config, run_dir=folder, **options)
        algorithm.train(env, type(config)(steps=result.steps + 1, episodes=8), resume=folder, **options)
    assert not setting.real or result.mean_return >= at_least, f"mean return {result.mean_return}"
    return {"mean_return": result.mean_return, "steps_per_second": result.steps_per_second, "backend": result.backend}


def profile(setting: Setting) -> Figures:
    """Where a round of the fast configuration spends its time."""
    config = FAST_FORAGER.replace(num_envs=setting.pick(None, 8) or FAST_FORAGER.num_envs).filled({})
    env = simulacrum.make("forager", config.num_envs, device=setting.device, see_berries=True)
    learner = ppo.PPO(env, config, World(setting.device))
    learner.start()
    for _ in range(2):
        learner.advance()
    with torch.profiler.profile() as recorded:
        learner.advance()
        env.check()
    events = sorted(recorded.key_averages(), key=lambda event: -event.self_device_time_total)[:15]
    return {"microseconds": {event.key[:90]: event.self_device_time_total for event in events}}


CHECKS: dict[str, Callable[[Setting], Figures]] = {
    "legal actions": legal_actions,
    **{
        f"snapshots and players: {name}": partial(players, name) for name in ("leduc", "connect_four", "bucket_brigade")
    },
    "replay: uniform": partial(replay, {}),
    "replay: prioritized n-step frames": partial(replay, {"prioritized": True, "n_step": 3, "frame_stack": True}),
    "replay: prioritized n-step": partial(replay, {"prioritized": True, "n_step": 3}),
    **{f"training graphs: {env}": partial(ppo_graphs, env) for env in ("pendulum", "leduc", "bucket_brigade")},
    "training: cartpole": partial(training, ppo, "cartpole", PPOConfig(), 475),
    "training: pendulum": partial(training, ppo, "pendulum", PPOConfig(steps=3_000_000), -250),
    "training: connect_four": partial(training, ppo, "connect_four", PPOConfig(steps=5_000_000, episodes=2048), 0.7),
    "training: a mixed batch": partial(training, ppo, ["cartpole", "acrobot"], PPOConfig(steps=3_000_000), 50),
    "training: dqn": partial(training, dqn, "cartpole", DQNConfig(steps=300_000), 100),
}
SPEEDS: dict[str, Callable[[Setting], Figures]] = {
    "speed: training forager": partial(training, ppo, "forager", FAST_FORAGER, 7.5, see_berries=True),
    "speed: where training spends its time": profile,
}
