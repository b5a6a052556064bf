"""Searches for the fastest shape of one env's kernel, on state of its own."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from simulacrum.backends import tunings
from simulacrum.backends.fused import EnvKernel, FusedBackend, ensure_checked
from simulacrum.errors import KernelMismatch
from simulacrum.rules.game import Game
from simulacrum.runtime.env import Env
from simulacrum.runtime.factory import kernel_maker
from simulacrum.support.tensors import first_difference, leaves
from simulacrum.tools import timing

# A gain smaller than this is within the noise, so the simpler claim, that nothing changed, stands.
_LEAST_GAIN = 1.02
_COMPARED_STEPS = 3
_STEPS_IN_A_GRAPH = 13


class Trial(NamedTuple):
    tuning: Any
    speedup: float | None  # Over the default, timed in turns with it. None if it was rejected.
    steps_per_second: float | None
    problem: str = ""


class SearchResult(NamedTuple):
    trials: list[Trial]  # The default first.
    winner: Trial
    finished: bool  # Whether the search ended before its time did.
    path: Path


def autotune(
    game: Game,
    n: int,
    device: torch.device,
    backend: str,
    deadline: float,
    report: Callable[[Trial], None] = lambda trial: None,
) -> SearchResult:
    """Varies one setting at a time from the best so far, until none helps or `time.monotonic()` nears `deadline`."""
    started = time.monotonic()
    build = kernel_maker(game, n, backend)
    default = build({}, None)
    baseline = _Contender(default, n, device, None)
    slowest = time.monotonic() - started
    best = baseline.trial(baseline)
    trials, leader = {default.tuning: best}, baseline
    report(best)

    while untried := [x for x in default.neighbours(best.tuning) if x not in trials and default.allows(x)]:
        started = time.monotonic()
        if started + 1.5 * slowest + 1 > deadline:
            break
        tuning = untried[0]
        try:
            contender = _Contender(build({}, tuning), n, device, baseline)
            trial = contender.trial(baseline)
            if (trial.speedup or 0) > _LEAST_GAIN * (best.speedup or 0) and contender.beats(leader):
                best, leader = trial, contender
        except Exception as error:  # A shape may not compile or fit; that must not end the search.
            trial = Trial(tuning, None, None, f"{type(error).__name__}: {error}".splitlines()[0])
        trials[tuning] = trial
        report(trial)
        slowest = max(slowest, time.monotonic() - started)
    path = tunings.save(default, n, device, best.tuning, best.speedup or 1)
    return SearchResult(list(trials.values()), best, not untried, path)


class _Contender:
    def __init__(self, kernel: EnvKernel, n: int, device: torch.device, baseline: "_Contender | None") -> None:
        """Checks the kernel against the torch rules, and then at full size against the default."""
        ensure_checked(kernel, device)
        self.tuning = kernel.tuning
        self.env = env = Env(FusedBackend(kernel, n, device, None), 0, None)
        env.reset(seed=0)
        generator = torch.Generator(device).manual_seed(0)
        for _ in range(_COMPARED_STEPS):
            self.results = leaves(env.step(env.sample_actions(generator)))
        if baseline and (
            difference := first_difference(self.results, self.results.values(), baseline.results.values())
        ):
            raise KernelMismatch(f"differs from the default kernel: {difference}")
        step = timing.stepper(env, into_buffers=True)
        # In a graph, so that on a GPU it is the kernel that is timed and not its launch.
        self.steps = _STEPS_IN_A_GRAPH if device.type == "cuda" else 1
        self.call = timing.captured(step, device, self.steps)

    def _race(self, other: "_Contender") -> tuple[float, float]:
        times = timing.race({"ours": self.call, "theirs": other.call}, self.env.device, rounds=9, round_seconds=0.015)
        speed = self.steps * self.env.num_envs / timing.Spread.of(times["ours"]).median
        return 1.0 if other is self else timing.speedup(times["ours"], times["theirs"]).median, speed

    def trial(self, baseline: "_Contender") -> Trial:
        return Trial(self.tuning, *self._race(baseline))

    def beats(self, other: "_Contender") -> bool:
        """A second race, so that one lucky round cannot win."""
        return self._race(other)[0] > _LEAST_GAIN
