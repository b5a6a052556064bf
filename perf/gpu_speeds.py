"""The timings that `perf.gpu_check` takes. They only measure: a missed target is a figure, not a failure."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

import torch

import simulacrum
from simulacrum.envs import registry
from simulacrum.learn import ppo
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.runtime.factory import describe
from simulacrum.support.devices import resolve_device
from simulacrum.tools import timing
from simulacrum.tools.autotune import autotune
from tests.games.coins import Coins

from .comparisons import COMPARISONS, Comparison, Unavailable, legal

Figures = dict[str, object]

# As many updates as the CPU's defaults make, each on 32 times the samples.
FAST_FORAGER = PPOConfig(num_envs=65_536, minibatches=16, steps=1_000_000_000)
_STEPS_IN_A_GRAPH = 13


def stepping(rules: str | type, sizes: Sequence[int], rounds: int = 7) -> Figures:
    """Each way to step, beside a copy that moves as many bytes."""
    device, figures = resolve_device("cuda"), {}
    for n in sizes:
        # Two envs, since each call follows its own env's legal mask.
        env, other = (simulacrum.make(rules, n, device=device, backend="triton") for _ in range(2))
        contenders = {"step": timing.stepper(other), "step with out": timing.stepper(env, into_buffers=True)}
        contenders["step in a graph"] = timing.captured(contenders["step with out"], device, _STEPS_IN_A_GRAPH)
        contenders["copy"] = timing.copier(n * env.bytes_per_step, device)
        times = timing.race(contenders, device, rounds)
        times["step in a graph"] = [seconds / _STEPS_IN_A_GRAPH for seconds in times["step in a graph"]]
        figures[n] = {
            name: {
                "microseconds": timing.Quartiles.of(seconds).median * 1e6,
                "steps_per_second": n / timing.Quartiles.of(seconds).median,
                "share_of_copy_speed": timing.speedup(seconds, times["copy"]).median,
            }
            for name, seconds in times.items()
        }
    return {"by_num_envs": figures}


def gate_ratio(comparison: Comparison, rounds: int = 9) -> Figures:
    try:
        return comparison.measure(rounds)
    except Unavailable as reason:
        return {"not_measured": str(reason)}


def tuning(n: int, seconds: float) -> Figures:
    """How far the default is from the best shape. The winner is stored in a folder that is then thrown away."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
        outcome = autotune(describe("forager"), n, resolve_device("cuda"), "triton", time.monotonic() + seconds)
    trials = [{**trial._asdict(), "tuning": trial.tuning._asdict()} for trial in outcome.trials]
    return {"winner_over_default": outcome.winner.speedup, "trials": trials}


def training(config: PPOConfig) -> Figures:
    result = ppo.train("forager", config, device="cuda", see_berries=True)
    return {"mean_return": result.mean_return, "steps_per_second": result.steps_per_second, "backend": result.backend}


def training_profile(config: PPOConfig) -> Figures:
    """The kernels in which a round of training spends the most time."""
    config = config.filled({})
    env = simulacrum.make("forager", config.num_envs, device="cuda", see_berries=True)
    learner = ppo.PPO(env, config, ProcessGroup(env.device))
    learner.start()
    for _ in range(2):
        learner.advance()
    with torch.profiler.profile() as recorded:
        learner.advance()
        env.check()
    events = sorted(recorded.key_averages(), key=lambda event: -event.self_device_time_total)[:15]
    return {"microseconds": {event.key[:90]: event.self_device_time_total for event in events}}


def all_timings() -> dict[str, Callable[[], Figures]]:
    """In order of importance, since the last may run out of time."""
    timings: dict[str, Callable[[], Figures]] = {
        "forager": partial(stepping, "forager", (4096, 2**20, 2**24)),
        "training forager": partial(training, FAST_FORAGER),
        "where training spends its time": partial(training_profile, FAST_FORAGER),
    }
    timings |= {gate.name: partial(gate_ratio, gate) for gate in COMPARISONS if gate.device == "cuda"}
    timings["autotune"] = partial(tuning, 2**24, seconds=55)
    for gate in legal.COMPARISONS:
        on_gpu = gate._replace(device="cuda", n=2**18)
        timings[f"{gate.name.rpartition('-')[0]}-gpu-{on_gpu.n}"] = partial(gate_ratio, on_gpu)
    timings |= {name: partial(stepping, name, (2**20,)) for name in registry.GAMES if name != "forager"}
    timings["Coins"] = partial(stepping, Coins, (2**18,))
    return timings
