"""What audits cost, as a share of the time of a million steps."""

import time
from collections.abc import Iterator

import torch

import simulacrum
from simulacrum.backends.audit import next_audit

STEPS = 1_000_000
SIZES = (1, 256, 4096)
MAX_SHARE = 0.02


def share(name: str, n: int) -> float:
    """The audited steps are timed within the run, since two runs differ by more than they cost."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    env = simulacrum.make(name, n)
    env.reset(seed=0)
    actions, out = env.sample_actions(), env.buffers()
    in_audits = 0.0
    played = 0
    started = time.perf_counter()
    while played < STEPS:
        audited_step = min(next_audit(played, n), STEPS)
        for _ in range(audited_step - played - 1):
            env.step(actions, out)
        before = time.perf_counter()
        env.step(actions, out)
        in_audits += time.perf_counter() - before
        played = audited_step
    seconds = time.perf_counter() - started
    torch.set_num_threads(threads)
    return in_audits / seconds


def rows() -> Iterator[list[str]]:
    for name in ("forager", "cartpole", "pendulum"):
        yield [name, *(f"{share(name, n):.1%}" for n in SIZES)]
