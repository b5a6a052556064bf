"""Calls other than a plain step: the clients, and paths that were once far slower than they had to be."""

from functools import partial
from typing import Any

import torch

import simulacrum
from simulacrum import timing

from .. import clients
from .base import Comparison, Pair, each, need, stepper

_PACKAGES = {"sb3": "stable_baselines3", "gymnasium_single": "gymnasium"}


def _client(name: str, n: int, device: torch.device) -> Pair:
    need(_PACKAGES.get(name, name))
    if name == "pettingzoo":
        need("pygame")
    return (clients.CLIENTS | clients.SINGLE)[name](n), clients.RIVALS[name](n)


def _against_step(name: Any, method: str, n: int, device: torch.device) -> Pair:
    env = simulacrum.make(name, n)
    step = timing.stepper(env)
    return partial(env.scripted_actions, "greedy") if method == "greedy" else getattr(env, method), step


def _mixed_against_copy(n: int, device: torch.device) -> Pair:
    env = simulacrum.make(["cartpole", "pendulum"], n)
    env.reset(seed=0)
    return timing.settled(partial(env.step, env.sample_actions()), device), timing.copier(
        n * env.bytes_per_step, device
    )


def _against_quarters(name: str, n: int, device: torch.device) -> Pair:
    """Both are far beyond the caches."""
    return stepper(name, n, device), timing.captured(stepper(name, n // 4, device), device, 4)


COMPARISONS: list[Comparison] = [
    *(
        x
        for name in clients.CLIENTS
        for x in each(f"cartpole-client-{name}-vs-its-own", 2, partial(_client, name), (1, 1000))
    ),
    *each("cartpole-client-gymnasium-single-vs-its-own", 1.3, partial(_client, "gymnasium_single"), (1,)),
    *each("connect_four-client-pettingzoo-vs-its-own", 2, partial(_client, "pettingzoo"), (1,)),
    *each("mixed-vs-copy", 0.15, _mixed_against_copy, (2**18,)),
    *each(
        "bucket_brigade-sample-actions-vs-step", 1, partial(_against_step, "bucket_brigade", "sample_actions"), (8192,)
    ),
    *each("bucket_brigade-observe-vs-step", 1, partial(_against_step, "bucket_brigade", "observe"), (2**17,)),
    *each("connect_four-greedy-player-vs-step", 0.03, partial(_against_step, "connect_four", "greedy"), (2**17,)),
    *each("cartpole-vs-four-quarters", 0.7, partial(_against_quarters, "cartpole"), (2**23,)),
]
