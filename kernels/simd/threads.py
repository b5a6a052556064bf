"""Torch's own OpenMP pool, on which CPU kernels run. A second pool would fight it for the cores."""

import ctypes
import functools
import os
from pathlib import Path

import torch

# A second thread costs a few microseconds to wake, so each must get at least this many operations.
MIN_OPERATIONS_PER_THREAD = 400_000

_forked = False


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
    return 1 if _forked else min(most, torch.get_num_threads())
