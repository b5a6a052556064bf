"""CPU functions other than an env's kernel: split over threads, compiled once, and called from Python."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite
from torch import Tensor

from simulacrum import cache

from . import threads
from .code import Function, Module
from .compile import Machine, compile_object, load_object


@contextmanager
def threaded(module: Module, name: str, pointers: Sequence[str], grain: int = 1) -> Iterator[Function]:
    """Exports `name(n, threads, pointers...)`, and gives the function that does items `%begin` up to `%end`.

    A thread's share starts at a multiple of `grain`.
    """
    typed = [f"ptr %{pointer}" for pointer in pointers]
    part = module.function(f"{name}_part", "void", ["i64 %begin", "i64 %end", *typed])
    yield part
    part.do("ret void")

    entry = module.function(name, "void", ["i64 %n", "i64 %threads", *typed], exported=True)
    given = [("ptr", f"%{pointer}") for pointer in pointers]
    with entry.when(entry.i64("icmp eq", "%threads", 1)):
        entry.call(f"@{name}_part", "void", ("i64", 0), ("i64", "%n"), *given)
    if threads.openmp():
        with entry.when(entry.i64("icmp ne", "%threads", 1)):
            context = entry.stack("i64", 1 + len(given))
            for at, (type, value) in enumerate([("i64", "%n"), *given]):
                entry.store(type, value, entry.offset(context, "i64", at))
            count = entry("trunc i64 %threads to i32")
            team = ("ptr", f"@{name}_in_team"), ("ptr", context), ("i32", count), ("i32", 0)
            entry.intrinsic("GOMP_parallel", "void", *team)
        _share_out(module.function(f"{name}_in_team", "void", ["ptr %context"]), name, len(given), grain)
    entry.do("ret void")


def _share_out(code: Function, name: str, pointers: int, grain: int) -> None:
    n = code.load("i64", "%context")
    thread, count = (
        code(f"sext i32 {code.intrinsic(query, 'i32')} to i64")
        for query in ("omp_get_thread_num", "omp_get_num_threads")
    )
    grains = code.i64("udiv", code.i64("add", n, grain - 1), grain)
    span = [
        ("i64", code.i64("smin", code.i64("mul", code.i64("udiv", code.i64("mul", grains, at), count), grain), n))
        for at in (thread, code.i64("add", thread, 1))
    ]
    given = [("ptr", code.load("ptr", code.offset("%context", "i64", 1 + at))) for at in range(pointers)]
    code.call(f"@{name}_part", "void", *span, *given)
    code.do("ret void")


class Library:
    """The functions that `threaded` exported from a module, given with their numbers of pointers."""

    def __init__(self, module: Module, machine: Machine, pointers: dict[str, int]) -> None:
        self._loaded = _load(str(module), machine, tuple(pointers))
        self.functions = {
            name: ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (2 + count))(self._loaded[name])
            for name, count in pointers.items()
        }

    def bind(self, name: str, n: int, operations: int, tensors: Sequence[Tensor]) -> Callable[[], None]:
        """A call on these tensors' memory, which it keeps alive."""
        function, addresses = self.functions[name], [tensor.data_ptr() for tensor in tensors]
        most = min(n, threads.worthwhile(operations))
        call: Any = (
            functools.partial(function, n, 1, *addresses)
            if most <= 1
            else lambda: function(n, threads.allowed(most), *addresses)
        )
        call.owners = self, tensors
        return call


@functools.lru_cache(maxsize=256)
def _load(source: str, machine: Machine, names: tuple[str, ...]) -> Any:
    key = cache.key_of(source, machine, llvmlite.__version__)
    code = cache.read(key)
    if code is None:
        code = compile_object(source, machine)
        cache.write(key, code)
    return load_object(code, names, threads.openmp())
