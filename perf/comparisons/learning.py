"""A round of PPO on CartPole against other libraries', with the same network, batch and epochs, on two cores."""

import json
import subprocess
import sys
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import simulacrum
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.ppo import PPO

from ..rivals import ppo as rivals
from .base import Comparison, Pair, each, need

_SERVE_JAX = """
import json, sys, types
from perf.rivals.ppo import in_jax
round = in_jax(types.SimpleNamespace(**json.loads(sys.argv[1])))
for _ in sys.stdin:
    print(round(), flush=True)
"""


def our_round(config: PPOConfig, device: torch.device, env: str = "cartpole", **options: Any) -> Callable[[], float]:
    learner = PPO(simulacrum.make(env, config.num_envs, device=device, **options), config, ProcessGroup(device))
    learner.start()

    def round() -> float:
        learner.advance()
        return learner.rollout.stats.read().mean_return

    return round


def jax_round(config: PPOConfig) -> Callable[[], float]:
    """In a process of its own, since the other JAX rivals hold XLA to one thread and this one gets every core."""
    need("gymnax")
    need("optax")
    command = [sys.executable, "-c", _SERVE_JAX, json.dumps(config.given())]
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2], bufsize=0
    )

    def round() -> float:
        assert server.stdin and server.stdout
        server.stdin.write(b"\n")
        return float(server.stdout.readline())

    weakref.finalize(round, server.communicate)
    return round


def _against(rival: str, epochs: int, n: int, device: torch.device) -> Pair:
    config = PPOConfig(num_envs=n, epochs=epochs, steps=10**8).filled({})
    if rival != "jax":
        need("stable_baselines3")
    theirs = jax_round(config) if rival == "jax" else rivals.in_sb3(config, batched=rival != "sb3")
    return our_round(config, device), theirs


COMPARISONS: list[Comparison] = [
    x
    for rival, at_least in (("sb3", 10), ("sb3-on-vector-env", 5), ("jax", 2))
    for epochs in (1, 4)
    for x in each(
        f"cartpole-ppo-{epochs}-epoch-vs-{rival}", at_least, partial(_against, rival, epochs), (256, 1024), threads=2
    )
]
