"""Searches for the fastest tuning of one env's kernel. It builds its own envs, and touches none of the user's."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from simulacrum.backends import tunings
from simulacrum.backends.fused import EnvKernel, FusedBackend, ensure_checked
from simulacrum.errors import KernelMismatch
from simulacrum.kernels.cpu import CpuTuning
from simulacrum.kernels.gpu.definition import GpuTuning
from simulacrum.rules.game import Game
from simulacrum.runtime.env import Env
from simulacrum.runtime.factory import KernelMaker
from simulacrum.support.tensors import first_difference, leaves
from simulacrum.tools import timing

# A smaller speedup is within the noise, so it does not replace the best tuning so far.
_MIN_SPEEDUP = 1.02
_COMPARED_STEPS = 3
_STEPS_IN_A_GRAPH = 13


class Trial(NamedTuple):
    tuning: CpuTuning | GpuTuning
    speedup: float | None  # Over the default, timed in turns with it. None if it was rejected.
    steps_per_second: float | None
    problem: str = ""  # Why it was rejected.


class SearchResult(NamedTuple):
    trials: list[Trial]  # The default first.
    winner: Trial
    finished: bool  # Whether the search ended before its time did.
    path: Path  # Where the winner was stored.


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
    build = KernelMaker(game, n, backend)
    default = build({}, None)
    baseline = _Contender(default, n, device, baseline=None)
    longest_trial = time.monotonic() - started
    leader = baseline
    best = baseline.trial(baseline)
    trials = {default.tuning: best}
    report(best)

    while True:
        untried = [x for x in default.neighbours(best.tuning) if x not in trials and default.allows(x)]
        started = time.monotonic()
        if not untried or started + 1.5 * longest_trial + 1 > deadline:
            break
        tuning = untried[0]
        try:
            contender = _Contender(build({}, tuning), n, device, baseline)
            trial = contender.trial(baseline)
            if (trial.speedup or 0) > _MIN_SPEEDUP * (best.speedup or 0) and contender.beats(leader):
                best = trial
                leader = contender
        except Exception as error:  # A tuning may not compile or fit, and that must not end the search.
            trial = Trial(tuning, None, None, problem=f"{type(error).__name__}: {error}".splitlines()[0])
        trials[tuning] = trial
        report(trial)
        longest_trial = max(longest_trial, time.monotonic() - started)
    path = tunings.save(default, n, device, best.tuning, best.speedup or 1)
    return SearchResult(list(trials.values()), winner=best, finished=not untried, path=path)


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
        if baseline:
            difference = first_difference(self.results, self.results.values(), baseline.results.values())
            if difference:
                raise KernelMismatch(f"differs from the default kernel: {difference}")
        step = timing.stepper(env, into_buffers=True)
        # In a graph, so that on a GPU it is the kernel that is timed and not its launch.
        self.steps = _STEPS_IN_A_GRAPH if device.type == "cuda" else 1
        self.call = timing.captured(step, device, self.steps)

    def _race(self, other: "_Contender") -> tuple[float, float]:
        """The speedup over `other`, and the steps per second."""
        times = timing.race({"ours": self.call, "theirs": other.call}, self.env.device, rounds=9, round_seconds=0.015)
        speedup = 1.0 if other is self else timing.speedup(times["ours"], times["theirs"]).median
        steps_per_second = self.steps * self.env.num_envs / timing.Quartiles.of(times["ours"]).median
        return speedup, steps_per_second

    def trial(self, baseline: "_Contender") -> Trial:
        speedup, steps_per_second = self._race(baseline)
        return Trial(self.tuning, speedup, steps_per_second)

    def beats(self, other: "_Contender") -> bool:
        """A second race, so that one lucky round cannot win."""
        speedup, _ = self._race(other)
        return speedup > _MIN_SPEEDUP
