"""Calls other than a plain step: the clients, and paths that were once far slower than they had to be."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import torch

import simulacrum
from simulacrum.tools import timing

from .. import clients
from .base import Comparison, Pair, each, need, stepper

_MIXED = ["cartpole", "pendulum"]
_PACKAGES = {"sb3": "stable_baselines3", "gymnasium_single": "gymnasium"}


def _client(name: str, n: int, device: torch.device) -> Pair:
    need(_PACKAGES.get(name, name))
    if name == "pettingzoo":
        need("pygame")
    return (clients.CLIENTS | clients.SINGLE)[name](n), clients.RIVALS[name](n)


def _against_step(name: Any, use: Callable[[simulacrum.Env], Any], n: int, device: torch.device) -> Pair:
    env = simulacrum.make(name, n)
    step = timing.stepper(env)
    return timing.settled(partial(use, env), device), step


def _mixed_step(n: int, device: torch.device) -> tuple[timing.Call, int]:
    env = simulacrum.make(_MIXED, n)
    env.reset(seed=0)
    return timing.settled(partial(env.step, env.sample_actions()), device), n * env.bytes_per_step


def _mixed_against_members(n: int, device: torch.device) -> Pair:
    members = [stepper(name, n // 2, device) for name in _MIXED]
    return _mixed_step(n, device)[0], lambda: [step() for step in members]


def _mixed_against_copy(n: int, device: torch.device) -> Pair:
    step, nbytes = _mixed_step(n, device)
    return step, timing.copier(nbytes, device)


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
    *each("mixed-vs-its-members", 0.25, _mixed_against_members, (256,)),
    *(
        x
        for name, label, use, at_least, n in (
            ("bucket_brigade", "sample-actions", methodcaller("sample_actions"), 1, 8192),
            ("bucket_brigade", "observe", methodcaller("observe"), 1, 2**17),
            ("bucket_brigade", "firefighters", methodcaller("scripted_actions", "firefighter"), 1, 8192),
            ("bucket_brigade", "snapshot", methodcaller("snapshot"), 4, 8192),
            ("connect_four", "greedy-player", methodcaller("scripted_actions", "greedy"), 0.4, 8192),
            ("connect_four", "legal-actions", methodcaller("legal_actions"), 0.15, 8192),
        )
        for x in each(f"{name}-{label}-vs-step", at_least, partial(_against_step, name, use), (n,))
    ),
    *each("cartpole-vs-four-quarters", 0.7, partial(_against_quarters, "cartpole"), (2**23,)),
]
