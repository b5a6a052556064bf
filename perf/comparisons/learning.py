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
from gymnasium import Space
from torch import nn

import simulacrum
from examples import ppo as example
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.defaults import GAME_DEFAULTS, RECURRENT
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.network_choice import Network
from simulacrum.learn.ppo import PPO

from ..rivals import ppo as rivals
from .base import Comparison, Pair, each, need

_SERVE_JAX = """
import importlib, json, sys, types
round = importlib.import_module(sys.argv[2]).in_jax(types.SimpleNamespace(**json.loads(sys.argv[1])))
for _ in sys.stdin:
    print(round(), flush=True)
"""


def our_round(
    config: PPOConfig, device: torch.device, env: str = "cartpole", network: Network = None, **options: Any
) -> Callable[[], float]:
    batch = simulacrum.make(env, config.num_envs, device=device, **options)
    learner = PPO(batch, config, ProcessGroup(device), network)
    learner.start()

    @torch.no_grad()
    def round() -> float:
        learner.advance()
        learner.diagnostics()
        return learner.rollout.stats.read().mean_return

    return round


def jax_round(config: PPOConfig, rival: str = "ppo") -> Callable[[], float]:
    """In a process of its own, since the other JAX rivals hold XLA to one thread and this one gets every core."""
    need("gymnax")
    need("optax")
    command = [sys.executable, "-c", _SERVE_JAX, json.dumps(config.given()), f"perf.rivals.{rival}"]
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


def _hidden_layers(space: Space) -> nn.Module:
    """Those of the example's network."""
    return nn.Sequential(*list(example.network(4, 1).children())[:-1])


def _own_network_against_the_example(n: int, device: torch.device) -> Pair:
    config = PPOConfig(
        num_envs=n, horizon=example.HORIZON, epochs=example.EPOCHS, minibatches=example.MINIBATCHES, steps=10**8
    )
    actor, critic = example.network(4, 2).to(device), example.network(4, 1).to(device)
    rounds = example.train(simulacrum.make("cartpole", n, device=device), actor, critic, 10**4)
    return our_round(config.filled({}), device, network=_hidden_layers), torch.enable_grad()(lambda: next(rounds))


def _gru_against_jax(n: int, device: torch.device) -> Pair:
    config = PPOConfig(num_envs=n, steps=10**8).filled(GAME_DEFAULTS["ppo"][RECURRENT].given())
    return our_round(config, device, network="gru"), jax_round(config, "recurrent_ppo")


COMPARISONS: list[Comparison] = [
    x
    for rival, at_least in (("sb3", 10), ("sb3-on-vector-env", 5), ("jax", 2))
    for epochs in (1, 4)
    for x in each(
        f"cartpole-ppo-{epochs}-epoch-vs-{rival}", at_least, partial(_against, rival, epochs), (256, 1024), threads=2
    )
]
COMPARISONS += [
    *each("cartpole-ppo-own-network-vs-example", 1.5, _own_network_against_the_example, (example.NUM_ENVS,), threads=2),
    *each("cartpole-ppo-gru-vs-jax", 2, _gru_against_jax, (256, 1024), threads=2),
]
