"""Stepping envs."""

import importlib
import importlib.util
import itertools
from functools import partial
from typing import Any

import numpy as np
import torch

import simulacrum
from simulacrum.support.tensors import first_difference, leaves
from simulacrum.support.torch_internals import bump_versions
from simulacrum.tools import timing
from simulacrum.tools.timing import Call
from tests.games import GeneratedForager
from tests.games.coins import Coins

from ..rivals import boards, cartpole
from .base import Comparison, Pair, Unavailable, each, need, stepper

_CHECKED_BATCHES = 7  # Of 13 steps each: past the step limit.


def forager_rival(tool: str, n: int, device: torch.device) -> tuple[Call, int]:
    """A call, and the steps that it makes. The rival is first seen to give our five outputs, bit for bit."""
    scan = tool == "jax-scan"
    module, package = {"numba": ("numba", "numba"), "compile": ("compile", "torch")}.get(tool, ("jax", "jax"))
    need(package)
    rules = importlib.import_module(f"perf.rivals.forager_{module}")
    if module == "jax" and device.type == "cuda" and rules.jax.default_backend() != "gpu":
        raise Unavailable("this JAX has no GPU support")
    env, seeds = simulacrum.make("forager", n, device=device), torch.arange(n, device=device)
    env.reset(seed=seeds)
    rival, batches = rules.Forager(seeds, scan=True) if scan else rules.Forager(seeds), timing.random_actions(env)
    given = [rival.actions(torch.stack(batches))] if scan else list(map(rival.actions, batches))
    for _ in range(_CHECKED_BATCHES):
        for at, batch in enumerate(batches):
            if not scan or at == 0:
                outputs = [x if torch.is_tensor(x) else torch.from_numpy(np.array(x)) for x in rival.step(given[at])]
            ours = leaves(env.step(batch))
            if difference := first_difference(ours, [x[at] if scan else x for x in outputs], ours.values()):
                raise AssertionError(f"{tool} does not play the same game: {difference}")
    actions = itertools.cycle(given).__next__
    return timing.settled(lambda: rival.step(actions()), device), len(batches) if scan else 1


def _against_rival(tool: str, n: int, device: torch.device) -> Pair:
    rival, steps = forager_rival(tool, n, device)
    step = stepper("forager", n, device)
    if device.type == "cuda" and steps > 1:  # Our counterpart of a scan is a graph.
        return timing.captured(stepper("forager", n, device, into_buffers=True), device, steps), rival
    return timing.captured(step, torch.device("cpu"), steps), rival


def _against_library(package: str, n: int, device: torch.device) -> Pair:
    need(package)
    return stepper("cartpole", n, device), timing.settled(getattr(cartpole, f"in_{package}")(n), device)


def _against_pgx(name: str, n: int, device: torch.device) -> Pair:
    need("pgx")
    return stepper(name, n, device), timing.settled(boards.in_pgx(name, n), device)


def _against_filling(n: int, device: torch.device) -> Pair:
    env = simulacrum.make("bucket_brigade", n)
    outputs = leaves(env.buffers().step).values()
    return timing.stepper(env), lambda: [x.fill_(1) for x in outputs]


def _against_torch(env: Any, n: int, device: torch.device) -> Pair:
    return stepper(env, n, device), stepper(env, n, device, backend="torch")


def _against_allocation(n: int, device: torch.device) -> Pair:
    """Against the quickest way that torch has to allocate the five outputs."""
    env = simulacrum.make("forager", n)
    models = list(leaves(env.buffers().step).values())
    return timing.stepper(env), lambda: list(map(torch.empty_like, models))


def _against_bare_call(n: int, device: torch.device) -> Pair:
    env = simulacrum.make("forager", n)
    env.reset(seed=0)
    actions, out = env.sample_actions(), env.buffers()
    launcher: Any = env._backend.launcher  # type: ignore[attr-defined]
    words = n, launcher._pointers_address, actions.data_ptr(), 0, *(x.data_ptr() for x in leaves(out.step).values())
    call, pack = launcher._step, launcher._step_table
    tensors = list(leaves(out.step).values())

    def bare_call() -> None:
        bump_versions(tensors)
        call(pack(*words))

    return partial(env.step, actions, out), bare_call


def _against_copy(env: Any, n: int, device: torch.device) -> Pair:
    made = simulacrum.make(env, n, device=device)
    return timing.stepper(made), timing.copier(n * made.bytes_per_step, device)


def _generated_against_hand_written(n: int, device: torch.device) -> Pair:
    return stepper(GeneratedForager, n, device, backend="triton"), stepper("forager", n, device, backend="triton")


CPU_SIZES, GPU_SIZES = (8192, 65536), (4096, 2**20)
COMPARISONS: list[Comparison] = [
    *each("forager-vs-numba", 2, partial(_against_rival, "numba"), CPU_SIZES),
    *each("forager-vs-jax-jit", 10, partial(_against_rival, "jax-jit"), CPU_SIZES),
    *each("forager-vs-jax-scan", 10, partial(_against_rival, "jax-scan"), CPU_SIZES),
    *each("forager-vs-torch-compile", 80, partial(_against_rival, "compile"), CPU_SIZES),
    *each("forager-vs-torch-backend", 120, partial(_against_torch, "forager"), (8192,)),
    *each("forager-vs-copy", 0.4, partial(_against_copy, "forager"), (2**22,)),
    *each("forager-vs-allocating-outputs", 1 / 2, _against_allocation, (1, 64)),
    *each("forager-with-out-vs-bare-call", 1 / 3, _against_bare_call, (1, 64)),
    *each("cartpole-vs-gymnasium", 8, partial(_against_library, "gymnasium"), (8192,)),
    *each("cartpole-vs-gymnax", 8, partial(_against_library, "gymnax"), (8192,)),
    *each("cartpole-vs-envpool", 8, partial(_against_library, "envpool"), (8192,)),
    *(
        x
        for env in ("pendulum", "mountain_car", "acrobot")
        for x in each(f"{env}-vs-torch-backend", 10, partial(_against_torch, env), (8192,))
    ),
    *each(
        "coins-vs-torch-backend",
        10,
        partial(_against_torch, Coins),
        (1024, 8192),
    ),
    *each("bucket_brigade-vs-filling-outputs", 0.15, _against_filling, (4096,)),
    *(x for env in boards.NAMES for x in each(f"{env}-vs-pgx", 3, partial(_against_pgx, env), (8192,))),
    *each("bucket_brigade-vs-copy", 0.7, partial(_against_copy, "bucket_brigade"), (2**20,), "cuda"),
    *each("forager-vs-copy", 0.8, partial(_against_copy, "forager"), (2**24,), "cuda"),
    *each("forager-generated-vs-hand-written", 0.8, _generated_against_hand_written, (2**24,), "cuda"),
    *each("forager-vs-torch-compile", 2, partial(_against_rival, "compile"), GPU_SIZES, "cuda"),
    *each("forager-vs-jax-jit", 2, partial(_against_rival, "jax-jit"), GPU_SIZES, "cuda"),
    *each("forager-vs-jax-scan", 2, partial(_against_rival, "jax-scan"), GPU_SIZES, "cuda"),
]
