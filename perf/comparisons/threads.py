"""Two threads against one, for each kind of threaded kernel, on an idle machine and on a busy one."""

import time
from collections.abc import Callable
from functools import partial

import torch

import simulacrum
from simulacrum import legal
from simulacrum.learn import ppo
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.tools.timing import Call

from .base import Comparison, Pair, each, stepper

# Longer than the pause after a stall. A median of shorter rounds would leave out the cost of trying threads again.
_BUSY_ROUND_SECONDS = 0.5


def _legal_sample(n: int, device: torch.device) -> Call:
    mask, seeds = torch.rand(n, 527) < 0.02, torch.arange(n)
    return partial(legal.sample, mask, seeds, out=torch.empty_like(seeds))


def _ppo_round(n: int, device: torch.device) -> Call:
    learner = ppo.PPO(simulacrum.make("cartpole", n), ppo.PPOConfig(num_envs=n).filled({}), ProcessGroup(device))
    learner.start()
    return learner.advance


def _against_one_thread(work: Callable[[int, torch.device], Call], n: int, device: torch.device) -> Pair:
    def limited(threads: int) -> Call:
        call = work(n, device)

        def run() -> None:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            call()

        return run

    return limited(torch.get_num_threads()), limited(1)


def _in_long_rounds(work: Callable[[int, torch.device], Call], n: int, device: torch.device) -> Pair:
    two, one = _against_one_thread(work, n, device)
    started, repeats = time.perf_counter(), 0
    while time.perf_counter() - started < _BUSY_ROUND_SECONDS:
        one()
        repeats += 1

    def repeated(call: Call) -> None:
        for _ in range(repeats):
            call()

    return partial(repeated, two), partial(repeated, one)


_forager = partial(stepper, "forager")
_WORK: dict[str, tuple[Callable[[int, torch.device], Call], int]] = {
    "forager": (_forager, 262144),
    "cartpole": (partial(stepper, "cartpole"), 65536),
    "legal-sample": (_legal_sample, 32768),
    "cartpole-ppo": (_ppo_round, 1024),
}
COMPARISONS: list[Comparison] = [
    *each("forager-two-threads-vs-one", 0.95, partial(_against_one_thread, _forager), (64, 2048, 6144), threads=2),
    *(
        Comparison(f"{name}-two-threads-vs-one-{n}", 1.6, partial(_against_one_thread, work), n, threads=2)
        for name, (work, n) in _WORK.items()
    ),
    *(
        Comparison(f"{name}-busy-two-threads-vs-one-{n}", 0.8, partial(_in_long_rounds, work), n, threads=2, busy=True)
        for name, (work, n) in _WORK.items()
    ),
]
