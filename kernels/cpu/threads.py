"""How many threads a CPU kernel gets. Kernels give the same bits on any number."""

import os
import time
from collections.abc import Callable

import torch

from . import openmp

# A second thread costs a few microseconds to wake, so each must get at least this many operations.
MIN_OPERATIONS_PER_THREAD = 400_000


class Governor:
    """Keeps kernels on one thread while more threads lose time.

    OpenMP's threads spin while they wait for each other. When another program takes a core, every call waits for a
    thread that is not running, and two threads can be seventy times slower than one. So each threaded call reports
    the time that it saved or lost. Savings build up a small credit, which absorbs a rare stall on an idle machine. A
    loss beyond the credit pauses threading for many times as long as was lost, which bounds the cost of trying again.
    """

    FIRST_CREDIT_SECONDS = 0.0005  # Each try starts with enough to wake threads that have gone to sleep.
    MAX_CREDIT_SECONDS = 0.02
    PAUSE_PER_SECOND_LOST = 50
    MAX_PAUSE_SECONDS = 2.0

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._credit = self.FIRST_CREDIT_SECONDS
        self._paused_until = 0.0

    def is_paused(self) -> bool:
        return self._clock() < self._paused_until

    def record(self, seconds_saved: float) -> None:
        self._credit = min(self._credit + seconds_saved, self.MAX_CREDIT_SECONDS)
        if self._credit < 0:
            lost = self.FIRST_CREDIT_SECONDS - self._credit
            pause = min(lost * self.PAUSE_PER_SECOND_LOST, self.MAX_PAUSE_SECONDS)
            self._paused_until = self._clock() + pause
            self._credit = self.FIRST_CREDIT_SECONDS


# One for the process, since a busy core slows every kernel alike.
governor = Governor()
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # The pool's threads did not come along, and waiting for them would hang.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def worthwhile(operations: int) -> int:
    """The most threads that this much work can keep busy."""
    return max(1, operations // MIN_OPERATIONS_PER_THREAD)


def allowed(most: int) -> int:
    """How many of `most` threads a call may use now."""
    if _forked or governor.is_paused() or not openmp.addresses():
        return 1
    return min(most, torch.get_num_threads())
