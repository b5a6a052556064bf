"""The launcher of every CPU kernel: it splits a call's items over threads, and is how Python makes the call.

A call takes one table of 64-bit words: the number of items, and then the kernel's own arguments. Through ctypes, that
is several times quicker than passing each. A kernel is one or more *phases*, each a function of a range of items.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum

from . import openmp, threads
from .code import Function, Module, Operand
from .compile import Library, load_object

_LARGEST = _NO_STATUS = 2**63 - 1
_WALL_CLOCK, _THREAD_CPU_CLOCK = 1, 3  # Linux's numbers. Only there do we use torch's pool.
# In a call of about half a millisecond or more, every share may be interrupted, so shares are timed in CPU time.
# Reading that clock takes half a microsecond, which is too long for shorter calls.
_LONG_CALL_OPERATIONS = 25_000_000


class _Record(IntEnum):
    """The words of the record that the threads of one call share. Phases get it as `%call`."""

    TABLE = 0
    STATUS = 1
    CLOCK = 2
    QUICKEST_SHARE = 3  # In nanoseconds.


def phase(module: Module, name: str) -> Function:
    """A new function that does items `%begin` up to `%end`."""
    return module.function(name, "void", ["ptr %call", "i64 %begin", "i64 %end"])


def argument(code: Function, position: int, type: str = "ptr") -> str:
    return _table_word(code, 1 + position, type)


def report(code: Function, status: Operand) -> None:
    """Sets the call's result, which is otherwise 0. The least wins, so it does not depend on the number of threads.

    A negative status cancels the later phases.
    """
    code(f"atomicrmw min ptr {_field(code, _Record.STATUS)}, i64 {status} monotonic")


def not_cancelled(code: Function) -> str:
    return code.i64("icmp sge", code(f"load atomic i64, ptr {_field(code, _Record.STATUS)} monotonic, align 8"), 0)


def export(module: Module, name: str, phases: Sequence[str], grain: int) -> None:
    """Adds the symbols that `EntryPoint` calls. A thread's share of the items starts at a multiple of `grain`.

    All threads finish one phase before any starts the next.
    """
    code = module.function(name, "i64", ["ptr %table"], exported=True)
    _start_call(code)
    for function in phases:
        _run_phase(code, function, "0", _table_word(code, 0))
    _return_status(code)
    if openmp.addresses():
        _export_threaded(module, name, phases, grain)


def _export_threaded(module: Module, name: str, phases: Sequence[str], grain: int) -> None:
    """It also writes the nanoseconds that it saved over one thread, which are negative if it lost time.

    One thread would have done every share at the pace of the quickest, which is the share least likely to have stalled.
    """
    team = module.function(f"{name}_in_team", "void", ["ptr %call"])
    begin, end = _share(team, grain)
    clock = team.load("i32", _field(team, _Record.CLOCK))
    worked = "0"
    for number, function in enumerate(phases):
        if number > 0:
            openmp.barrier(team)
        started = _nanoseconds(team, clock)
        _run_phase(team, function, begin, end)
        worked = team.i64("add", worked, team.i64("sub", _nanoseconds(team, clock), started))
    team(f"atomicrmw min ptr {_field(team, _Record.QUICKEST_SHARE)}, i64 {worked} monotonic")
    team.do("ret void")

    parameters = ["ptr %table", "i32 %threads", "i32 %clock", "ptr %saved"]
    code = module.function(f"{name}_threaded", "i64", parameters, exported=True)
    _start_call(code)
    code.store("i32", "%clock", _field(code, _Record.CLOCK))
    code.store("i64", _LARGEST, _field(code, _Record.QUICKEST_SHARE))
    started = _nanoseconds(code, _WALL_CLOCK)
    openmp.run_in_team(code, f"@{name}_in_team", "%call", "%threads")
    elapsed = code.i64("sub", _nanoseconds(code, _WALL_CLOCK), started)
    quickest = code.load("i64", _field(code, _Record.QUICKEST_SHARE))
    on_one_thread = code.i64("mul", quickest, code("sext i32 %threads to i64"))
    code.store("i64", code.i64("sub", on_one_thread, elapsed), "%saved")
    _return_status(code)


def _field(code: Function, field: _Record) -> str:
    return code.offset("%call", "i64", int(field))


def _table_word(code: Function, position: int, type: str = "i64") -> str:
    return code.load(type, code.offset(code.load("ptr", _field(code, _Record.TABLE)), "i64", position))


def _start_call(code: Function) -> None:
    code.do(f"%call = getelementptr i8, ptr {code.stack('i64', len(_Record))}, i64 0")
    code.store("ptr", "%table", _field(code, _Record.TABLE))
    code.store("i64", _NO_STATUS, _field(code, _Record.STATUS))


def _run_phase(code: Function, function: str, begin: str, end: str) -> None:
    with code.when(not_cancelled(code)):
        code.call(f"@{function}", "void", ("ptr", "%call"), ("i64", begin), ("i64", end))


def _return_status(code: Function) -> None:
    status = code.load("i64", _field(code, _Record.STATUS))
    unreported = code.i64("icmp eq", status, _NO_STATUS)
    code.do(f"ret i64 {code(f'select i1 {unreported}, i64 0, i64 {status}')}")


def _share(code: Function, grain: int) -> tuple[str, str]:
    """This thread's first item, and the next thread's."""
    items, thread, team_size = _table_word(code, 0), openmp.thread_number(code), openmp.team_size(code)
    grains = code.i64("udiv", code.i64("add", items, grain - 1), grain)

    def first_item(thread: str) -> str:
        first_grain = code.i64("udiv", code.i64("mul", grains, thread), team_size)
        return code.i64("smin", code.i64("mul", first_grain, grain), items)

    return first_item(thread), first_item(code.i64("add", thread, 1))


def _nanoseconds(code: Function, clock: int | str) -> str:
    timespec = code.stack("i64", 2)
    code.intrinsic("clock_gettime", "i32", ("i32", clock), ("ptr", timespec))
    seconds, nanoseconds = code.load("i64", timespec), code.load("i64", code.offset(timespec, "i64", 1))
    return code.i64("add", code.i64("mul", seconds, 10**9), nanoseconds)


def table_packer(arguments: int) -> Callable[..., bytes]:
    """Gives `pack(items, *arguments)`, which makes a call's table."""
    return struct.Struct(f"{1 + arguments}Q").pack


def load(code: bytes, names: Sequence[str]) -> dict[str, "EntryPoint"]:
    """The entries that `export` added, from their module's machine code."""
    symbols = list(names)
    if openmp.addresses():
        symbols += [f"{name}_threaded" for name in names]
    library = load_object(code, symbols, openmp.addresses())
    return {name: EntryPoint(library, name) for name in names}


class EntryPoint:
    """One exported kernel. Its code stays loaded while this lives."""

    def __init__(self, library: Library, name: str) -> None:
        self._library = library
        self.on_one_thread = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(library[name])
        if openmp.addresses():
            arguments = ctypes.c_char_p, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_int64)
            self._threaded = ctypes.CFUNCTYPE(ctypes.c_int64, *arguments)(library[f"{name}_threaded"])

    def _on_threads(self, max_threads: int, clock: int, table: bytes) -> int:
        count = threads.allowed(max_threads)
        if count == 1:
            return self.on_one_thread(table)
        nanoseconds_saved = ctypes.c_int64()
        status = self._threaded(table, count, clock, nanoseconds_saved)
        threads.governor.record(nanoseconds_saved.value * 1e-9)
        return status

    def caller(self, operations: int, max_threads: int) -> Callable[[bytes], int]:
        """A function from a table to the status, for calls of this much work. On one thread it is the ctypes call."""
        if max_threads == 1:
            return self.on_one_thread
        clock = _THREAD_CPU_CLOCK if operations >= _LONG_CALL_OPERATIONS else _WALL_CLOCK
        return functools.partial(self._on_threads, max_threads, clock)
