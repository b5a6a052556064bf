"""Torch's own OpenMP pool, on which CPU kernels run. A second pool would fight it for the cores."""

import ctypes
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

# A second thread costs a few microseconds to wake, so each must get at least this many operations.
MIN_OPERATIONS_PER_THREAD = 400_000

_ROUNDS_BETWEEN_TRIALS = 40
_forked = _crowded = False


def _note_fork() -> None:
    global _forked
    _forked = True  # The pool's threads did not come along, and waiting for them would hang.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def openmp() -> dict[str, int]:
    """The addresses of the pool's entry points, or none if this torch has no such pool."""
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        return {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names}
    except (OSError, AttributeError):
        return {}


def worthwhile(operations: int) -> int:
    return max(1, operations // MIN_OPERATIONS_PER_THREAD) if openmp() else 1


def allowed(most: int) -> int:
    return 1 if _forked or _crowded else min(most, torch.get_num_threads())


@contextmanager
def governed() -> Iterator[Callable[[Callable[[], object]], None]]:
    """Gives a way to run rounds of equal work. Inside this, kernels keep to one thread while that makes those quicker.

    OpenMP's threads spin while they wait for each other, so where another program has taken a core, two can be thirty
    times slower than one. Our kernels give the same bits on any number.
    """
    global _crowded
    recent = {False: 0.0, True: 0.0}  # Seconds for a round, by whether it was on one thread.
    next_trial = rounds = 0.0

    def run(work: Callable[[], object]) -> None:
        global _crowded
        nonlocal next_trial, rounds
        started = time.perf_counter()
        trial = rounds > 2 and started > next_trial
        _crowded ^= trial
        work()
        took, rounds = time.perf_counter() - started, rounds + 1
        recent[_crowded] = took if trial or rounds < 3 else 0.7 * recent[_crowded] + 0.3 * took
        if trial:
            next_trial = started + _ROUNDS_BETWEEN_TRIALS * took
        _crowded = 0 < recent[True] < recent[False]

    try:
        yield run
    finally:
        _crowded = False
