"""Torch's own OpenMP pool, which CPU kernels share because a second pool would fight it for the cores.

Every private name that we use from OpenMP is here. If one is missing, kernels run on one thread.
"""

import ctypes
import functools
from pathlib import Path

import torch

from .code import Function

SYMBOLS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


@functools.cache
def addresses() -> dict[str, int]:
    """The address of each symbol, or an empty dict if this torch has no such pool."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        return {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in SYMBOLS}
    except (OSError, AttributeError):
        return {}


def run_in_team(code: Function, function: str, argument: str, threads: str) -> None:
    """Emits a call of `void function(ptr argument)` on each of `threads` threads, and a wait for them all."""
    code.intrinsic("GOMP_parallel", "void", ("ptr", function), ("ptr", argument), ("i32", threads), ("i32", 0))


def barrier(code: Function) -> None:
    code.intrinsic("GOMP_barrier", "void")


def thread_number(code: Function) -> str:
    return code(f"sext i32 {code.intrinsic('omp_get_thread_num', 'i32')} to i64")


def team_size(code: Function) -> str:
    """It can be less than was asked for."""
    return code(f"sext i32 {code.intrinsic('omp_get_num_threads', 'i32')} to i64")
