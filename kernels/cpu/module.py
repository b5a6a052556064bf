"""A whole CPU kernel: check the actions, step a tile of rows, reset the finished ones, and go on to the next tile.

Each sweep is an entry of the launcher, whose items are rows and whose arguments `Argument` lists. It returns 0, or
`BAD_ACTION` having changed nothing, or `row * FAULT_CODES + code + 1` for the first fault in the rules.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.interface import TensorSpec
from simulacrum.fuser.ir.nodes import Routine, machine_bits, signed_bits
from simulacrum.fuser.passes.layout import INTEGERS
from simulacrum.fuser.passes.plan import Pass, Plan

from ..scope import places_of_view_part, stored_type
from . import launch
from .code import Function, Module, vector_literal, vector_type
from .compile import Machine
from .rows import Block, CpuRows, Listed, word_pointer
from .stores import store_arrays, store_output

BAD_ACTION = -1
FAULT_CODES = 2**16
_LISTED_WITHOUT_BRANCH = 3


class CpuTuning(NamedTuple):
    lanes: int = 32  # Rows stepped together.
    reset_lanes: int = 4  # Finished rows reset together.
    tile: int = 1024  # Rows stepped before their resets, which then find them still in cache.
    unroll: int = 1  # Blocks of lanes in one round of the loop.
    threads: int = 0  # At most this many, and never more than torch's. With 0, as many as the batch is worth.


class Argument(IntEnum):
    """Positions in a call's table."""

    MEMORY = 0  # An array of pointers: the action scratch, each of `Plan.memory`, and one block's worth of each output.
    INPUT = 1  # The actions, or a reset's mask.
    ACTION_DTYPE = 2  # Its place in `ActionSpec.kernel_dtypes`.
    OUTPUTS = 3  # And on, one for each.


def action_scratch_dtype(spec: ActionSpec) -> torch.dtype:
    if spec.continuous:
        return spec.dtype
    return INTEGERS[machine_bits(signed_bits((int(spec.low.min()), int(spec.high.max()))))]


def emit_module(plan: Plan, machine: Machine, tuning: CpuTuning) -> str:
    emitter = _Emitter(plan, machine, tuning)
    emitter.restart()
    for number, dtype in enumerate(plan.game.actions.kernel_dtypes):
        emitter.take_actions(number, dtype)
    for name, sweep in plan.sweeps.items():
        emitter.blocks(name, sweep)
        emitter.part(name, sweep)
    emitter.check_actions()
    for name in entries(plan):
        phases = ["check_actions", "step_part"] if name == "step" else [f"{name}_part"]
        launch.export(emitter.module, name, phases, grain=plan.layout.lanes)
    return str(emitter.module)


def entries(plan: Plan) -> list[str]:
    return [name for name in plan.sweeps if name != "check"]


class _Emitter:
    def __init__(self, plan: Plan, machine: Machine, tuning: CpuTuning) -> None:
        self.plan = plan
        self.machine = machine
        self.tuning = tuning
        self.module = Module()
        self.game = plan.game
        self.action_type = stored_type(action_scratch_dtype(self.game.actions))

    def specs(self, name: str) -> list[TensorSpec]:
        """The outputs that a sweep writes."""
        return {"step": self.game.outputs, "reset": self.game.view}.get(name, [])

    def function(self, name: str, result: str, scalars: Sequence[str], outputs: int) -> Function:
        pointers = ["list", "input", *(f"out{at}" for at in range(outputs)), *self.plan.memory]
        parameters = ["ptr %call"]
        parameters += [f"i64 %{scalar}" for scalar in scalars]
        parameters += [f"ptr noalias %{pointer}" for pointer in pointers]
        return self.module.function(name, result, parameters)

    def run_pass(self, rows: CpuRows, sweep: Pass, outputs: Sequence[TensorSpec]) -> None:
        """Updates the rows' state, and writes their outputs."""
        update, game = sweep.update, self.game
        for word, cells in self.plan.layout.words_of(update.changed()).items():
            value = rows.packed(word, cells, update.cells)
            rows.word(word)  # Later nodes may still need the old one.
            rows.store_word(word, value)
        for at, writes in enumerate(update.outputs, game.positions.transition.start):
            store_output(rows, [f"%out{at}"], game.outputs[at], writes)
        self.report_faults(rows, update)
        store_arrays(rows, update)
        for at, writes in enumerate(sweep.view.outputs):
            pointers = [f"%out{place}" for place in places_of_view_part(game, at, outputs)]
            store_output(rows, pointers, game.outputs[at], writes)
        self.report_faults(rows, sweep.view)

    def report_faults(self, rows: CpuRows, routine: Routine) -> None:
        code = rows.code
        for number, happened in routine.faults.items():
            bits = rows.live_bits(happened)
            with code.when(code.i64("icmp ne", bits, 0), rare=True):
                status = code.i64("add", code.i64("mul", rows.row(_lowest_bit(code, bits)), FAULT_CODES), number + 1)
                launch.report(code, status)

    def restart(self) -> None:
        """Resets the `%count` rows in `%list`, which are offsets from `%first`."""
        code = self.function("restart", "void", ["first", "count"], len(self.game.view))
        lanes = self.tuning.reset_lanes
        last = code.load("i64", code.offset("%list", "i64", code.i64("sub", "%count", 1)))
        code.store(vector_type("i64", lanes), code.splat("i64", lanes, last), code.offset("%list", "i64", "%count"))
        with code.loop(0, "%count", lanes) as at:
            live = code.i64("smin", code.i64("sub", "%count", at), lanes)
            rows = Listed(self.plan, self.machine, code, lanes, live, code.offset("%list", "i64", at))
            self.run_pass(rows, self.plan.restart, self.game.view)
        code.do("ret void")

    def blocks(self, name: str, sweep: Pass) -> None:
        """Runs `%count` rows from `%first`, and lists those that finished. Outputs start at that row."""
        outputs = self.specs(name)
        code = self.function(f"{name}_blocks", "i64", ["first", "count", "live"], len(outputs))
        listed = code.variable("i64", 0)
        lanes, unroll = self.plan.layout.lanes, self.tuning.unroll

        def block(offset: str) -> None:
            rows = Block(self.plan, self.machine, code, code.i64("add", "%first", offset), offset, self.action_type)
            rows.value(sweep.finished)
            self.run_pass(rows, sweep, outputs)
            _list_lanes(code, rows.live_bits(sweep.finished), offset, listed)

        unrolled = code.i64("and", "%count", -lanes * unroll) if unroll > 1 and name == "step" else 0
        if unrolled:
            with code.loop(0, unrolled, lanes * unroll) as offset:
                for copy in range(unroll):
                    block(code.i64("add", offset, copy * lanes))
        with code.loop(unrolled, "%count", lanes) as offset:
            block(offset)
        code.do(f"ret i64 {code.load('i64', listed)}")

    def part(self, name: str, sweep: Pass) -> None:
        """The rows from `%begin`, which starts a block, up to `%end`."""
        code = launch.phase(self.module, f"{name}_part")
        plan, lanes, specs = self.plan, self.plan.layout.lanes, self.specs(name)
        memory = {key: _memory_pointer(code, at) for at, key in enumerate(plan.memory, 1)}
        for key, pointer in memory.items():
            code.do(f"%{key} = getelementptr i8, ptr {pointer}, i64 0")
        outputs = [launch.argument(code, Argument.OUTPUTS + at) for at in range(len(specs))]
        source = _action_scratch(code) if name in ("step", "check") else launch.argument(code, Argument.INPUT)
        listed = code.stack("i64", self.tuning.tile + lanes + self.tuning.reset_lanes)

        def call(function: str, result: str, scalars: Sequence[object], pointers: Sequence[str]) -> str:
            arguments: list[tuple[str, object]] = [("ptr", "%call")]
            arguments += [("i64", scalar) for scalar in scalars]
            arguments += [("ptr", pointer) for pointer in (listed, source, *pointers, *memory.values())]
            return code.call(function, result, *arguments)

        def from_row(row: str) -> list[str]:
            return [code.offset(x, "i8", code.i64("mul", row, s.nbytes)) for x, s in zip(outputs, specs, strict=True)]

        def restart(first: str, count: str) -> None:
            with code.when(code.i64("icmp ne", count, 0)):
                if name == "check":
                    launch.report(code, BAD_ACTION)
                elif specs:
                    call("@restart", "void", [first, count], outputs[self.game.positions.view])

        whole = code.i64("and", "%end", -lanes)
        with code.loop("%begin", whole, self.tuning.tile) as first:
            count = code.i64("smin", code.i64("sub", whole, first), self.tuning.tile)
            restart(first, call(f"@{name}_blocks", "i64", [first, count, lanes], from_row(first)))

        # The last block may be short. It writes to spare outputs, and its unused lanes are cleared again.
        live = code.i64("sub", "%end", whole)
        with code.when(code(f"and i1 {code.i64('icmp ne', live, 0)}, {code.i64('icmp slt', '%begin', '%end')}")):
            spares = [_memory_pointer(code, 1 + len(plan.memory) + at) for at in range(len(specs))]
            finished = call(f"@{name}_blocks", "i64", [whole, lanes, live], spares)
            for target, spare, spec in zip(from_row(whole), spares, specs, strict=True):
                code.copy(target, spare, code.i64("mul", live, spec.nbytes))
            iota = vector_literal(range(lanes), "i8")
            limit = code.splat("i8", lanes, code(f"trunc i64 {live} to i8"))
            real = code(f"icmp slt {vector_type('i8', lanes)} {iota}, {limit}")
            for word in plan.layout.words_of(sweep.update.changed()):
                type, pointer = word_pointer(code, plan, word, whole)
                vector = vector_type(type, lanes)
                stepped = code.load(vector, pointer)
                kept = f"select {vector_type('i1', lanes)} {real}, {vector} {stepped}, {vector} zeroinitializer"
                code.store(vector, code(kept), pointer)
            restart(whole, finished)
        code.do("ret void")

    def take_actions(self, number: int, dtype: torch.dtype) -> None:
        """Copies actions to the scratch, in its narrow type, and reports any outside their bounds."""
        code = launch.phase(self.module, f"take{number}")
        spec, source_type = self.game.actions, f"i{8 * dtype.itemsize}"
        low, high = spec.low.flatten().numpy(), spec.high.flatten().numpy()
        if spec.continuous:  # As integers, the finite magnitudes are those up to the largest float's bits.
            largest = np.finfo(low.dtype).max.view(f"i{low.itemsize}")
            low, high = np.zeros(len(low), np.int64), np.full(len(low), largest)
        bits = signed_bits((int(low.min()), int(high.max())))
        type = f"i{max(machine_bits(bits), 16 if dtype == torch.uint8 else 8 * dtype.itemsize)}"
        stored = f"i{self.action_type[1:]}"
        source, scratch = launch.argument(code, Argument.INPUT), _action_scratch(code)
        together = max(1, 32 // len(low))
        whole = code.i64("sub", "%end", code.i64("urem", code.i64("sub", "%end", "%begin"), together))
        for begin, end, rows in (("%begin", whole, together), (whole, "%end", 1)):
            lanes = rows * len(low)
            vector, narrow = vector_type(type, lanes), vector_type(stored, lanes)
            signs = code.variable(vector, "zeroinitializer")
            with code.loop(begin, end, rows) as row:
                at = code.i64("mul", row, len(low))
                x = code.load(vector_type(source_type, lanes), code.offset(source, source_type, at))
                if type != source_type:
                    extend = "zext" if dtype == torch.uint8 else "sext"
                    x = code(f"{extend} {vector_type(source_type, lanes)} {x} to {vector}")
                code.store(
                    narrow,
                    x if type == stored else code(f"trunc {vector} {x} to {narrow}"),
                    code.offset(scratch, stored, at),
                )
                if spec.continuous:
                    x = code(f"and {vector} {x}, splat ({type} {2 ** (int(type[1:]) - 1) - 1})")
                # One of these two differences is negative exactly when x is out of bounds.
                under = code(f"sub {vector} {x}, {vector_literal(np.tile(low, rows).tolist(), type)}")
                over = code(f"sub {vector} {vector_literal(np.tile(high, rows).tolist(), type)}, {x}")
                code.store(
                    vector,
                    code(f"or {vector} {code.load(vector, signs)}, {code(f'or {vector} {under}, {over}')}"),
                    signs,
                )
            folded = code.intrinsic(f"llvm.vector.reduce.or.v{lanes}{type}", type, (vector, code.load(vector, signs)))
            with code.when(code(f"icmp slt {type} {folded}, 0"), rare=True):
                launch.report(code, BAD_ACTION)
        code.do("ret void")

    def check_actions(self) -> None:
        """A phase of its own, so that no row is stepped if any row's action is bad."""
        code = launch.phase(self.module, "check_actions")
        rows = ("ptr", "%call"), ("i64", "%begin"), ("i64", "%end")
        for number in range(len(self.game.actions.kernel_dtypes)):
            with code.when(code.i64("icmp eq", launch.argument(code, Argument.ACTION_DTYPE, "i64"), number)):
                code.call(f"@take{number}", "void", *rows)
        if "check" in self.plan.sweeps:
            with code.when(launch.not_cancelled(code)):
                code.call("@check_part", "void", *rows)
        code.do("ret void")


def _memory_pointer(code: Function, position: int) -> str:
    return code.load("ptr", code.offset(launch.argument(code, Argument.MEMORY), "i64", position))


def _action_scratch(code: Function) -> str:
    return _memory_pointer(code, 0)


def _lowest_bit(code: Function, bits: str) -> str:
    return code.intrinsic("llvm.cttz.i64", "i64", ("i64", bits), ("i1", 0))


def _list_lanes(code: Function, bits: str, offset: str, listed: str) -> None:
    """Append `offset + lane` for each set bit. The first few are written blindly: a branch would be mispredicted."""
    before = code.load("i64", listed)
    after = code.i64("add", before, code.intrinsic("llvm.ctpop.i64", "i64", ("i64", bits)))
    code.store("i64", after, listed)
    rest = code.variable("i64", bits)

    def append(at: str) -> None:
        bits = code.load("i64", rest)
        code.store("i64", code.i64("add", offset, _lowest_bit(code, bits)), code.offset("%list", "i64", at))
        code.store("i64", code.i64("and", bits, code.i64("sub", bits, 1)), rest)

    for at in range(_LISTED_WITHOUT_BRANCH):
        append(code.i64("add", before, at))
    with code.loop(code.i64("add", before, _LISTED_WITHOUT_BRANCH), after) as place:
        append(place)
