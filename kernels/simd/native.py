"""CPU functions other than an env's kernel: split over threads, compiled once, and called from Python."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite
from torch import Tensor

from simulacrum import cache

from . import threads
from .code import Function, Module
from .compile import Machine, compile_object, load_object

_ENTRY = "run"


@contextmanager
def threaded(module: Module, pointers: Sequence[str], grain: int = 1) -> Iterator[Function]:
    """Gives the function that does items `%begin` up to `%end`. A thread's share starts at a multiple of `grain`.

    The module's entry takes one table of 64-bit words: the number of items, of threads, and then the pointers.
    Through ctypes, that is several times quicker than an argument for each.
    """
    part = module.function("part", "void", ["i64 %begin", "i64 %end", *(f"ptr %{pointer}" for pointer in pointers)])
    yield part
    part.do("ret void")

    def word(code: Function, at: int, type: str = "i64") -> tuple[str, str]:
        return type, code.load(type, code.offset("%table", "i64", at))

    def run(code: Function, begin: Any, end: Any) -> None:
        given = [word(code, 2 + at, "ptr") for at in range(len(pointers))]
        code.call("@part", "void", ("i64", begin), ("i64", end), *given)

    entry = module.function(_ENTRY, "void", ["ptr %table"], exported=True)
    with entry.when(entry.i64("icmp eq", word(entry, 1)[1], 1)):
        run(entry, 0, word(entry, 0)[1])
    if threads.openmp():
        with entry.when(entry.i64("icmp ne", word(entry, 1)[1], 1)):
            count = entry(f"trunc i64 {word(entry, 1)[1]} to i32")
            entry.intrinsic("GOMP_parallel", "void", ("ptr", "@in_team"), ("ptr", "%table"), ("i32", count), ("i32", 0))
        team = module.function("in_team", "void", ["ptr %table"])
        run(team, *_share(team, word(team, 0)[1], grain))
        team.do("ret void")
    entry.do("ret void")


def _share(code: Function, n: str, grain: int) -> list[str]:
    thread, count = (
        code(f"sext i32 {code.intrinsic(query, 'i32')} to i64")
        for query in ("omp_get_thread_num", "omp_get_num_threads")
    )
    grains = code.i64("udiv", code.i64("add", n, grain - 1), grain)
    starts = (code.i64("udiv", code.i64("mul", grains, at), count) for at in (thread, code.i64("add", thread, 1)))
    return [code.i64("smin", code.i64("mul", start, grain), n) for start in starts]


class Compiled:
    """A module's `threaded` function. `operations`, the work in one item, decides how many threads a call is worth."""

    def __init__(self, module: Module, machine: Machine, pointers: int, operations: int) -> None:
        self._loaded, self._operations = _load(str(module), machine), operations
        self._entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._loaded[_ENTRY])
        self._table = struct.Struct(f"{2 + pointers}Q").pack
        self.run = self.given()

    def given(self, *first: Tensor) -> Callable[..., None]:
        """`run(n, *tensors)` for the tensors after these, which it keeps alive."""
        entry, table, address, fixed = self._entry, self._table, Tensor.data_ptr, [x.data_ptr() for x in first]
        alone_below = 2 * threads.MIN_OPERATIONS_PER_THREAD // self._operations if self._operations else 2**63

        def run(n: int, *tensors: Tensor) -> None:
            count = 1 if n < alone_below else threads.allowed(self._most_threads(n))
            entry(table(n, count, *fixed, *map(address, tensors)))

        run.owners = first  # type: ignore[attr-defined]
        return run

    def bind(self, n: int, *tensors: Tensor, operations: int | None = None) -> Callable[[], None]:
        """A call on these very tensors, which it keeps alive."""
        entry, most, addresses = self._entry, self._most_threads(n, operations), [x.data_ptr() for x in tensors]
        table = functools.cache(lambda count: self._table(n, count, *addresses))
        call: Any = functools.partial(entry, table(1)) if most == 1 else lambda: entry(table(threads.allowed(most)))
        call.owners = self, tensors
        return call

    def _most_threads(self, n: int, operations: int | None = None) -> int:
        return max(1, min(n, threads.worthwhile(n * (operations or self._operations))))


@functools.lru_cache(maxsize=256)
def _load(source: str, machine: Machine) -> Any:
    key = cache.key_of(source, machine, llvmlite.__version__)
    code = cache.read(key)
    if code is None:
        code = compile_object(source, machine)
        cache.write(key, code)
    return load_object(code, [_ENTRY], threads.openmp())
