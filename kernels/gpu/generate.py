"""A whole Triton kernel: step a block of rows, list the finished ones, and reset only those."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from simulacrum.contract.interface import TensorSpec
from simulacrum.fuser.ir.nodes import Node, Routine, walk
from simulacrum.fuser.passes import rewrites
from simulacrum.fuser.passes.layout import MemoryArray
from simulacrum.fuser.passes.plan import Pass, Plan, Target

from ..scope import Value, dense_writes_need_staging, places_of_view_part, stored_type
from .definition import GpuTuning, KernelDefinition, narrow_tuning
from .ops import Source, identifier, load_source
from .rows import NARROW_ROW, GpuRows, pointer_to

if TYPE_CHECKING:
    from triton import JITFunction

_HEADER = """\
import triton
import triton.language as tl

from simulacrum.kernels.gpu import triton_parts

NOWHERE = triton_parts.NOWHERE
"""
_PARTS = (
    "fmod",
    "list_finished",
    "listed_lanes",
    "load_column",
    "mix",
    "report_bad_action",
    "report_fault",
    "rows_of_block",
    "store_column",
    "store_rows",
    "store_strided",
)
TARGET = Target(
    word_bits=32,
    rewrites=(
        rewrites.remainder_in_limbs,
        rewrites.division_as_products,
        rewrites.comparison_off_zero,
        rewrites.table_in_a_word,
        rewrites.table_as_selects,
    ),
    holds_bad_rows=True,
)
_LOG = ("FAULTS", "ALARM")
_REGISTERS_IF_WIDE = 255


def default_tuning(plan: Plan, n: int) -> GpuTuning:
    """The more values and operations a row has, the fewer rows a thread can hold in its registers."""
    passes = plan.sweeps["step"], plan.restart
    if any(node.op == "cell" for each in passes for node in walk(each.roots())):
        # Threads spread over a row's cells, so few rows fill a block.
        return GpuTuning(block=32, warps=4, reset_lanes=4, store_run=1)
    values = plan.layout.bytes_per_row // 4 + sum(spec.size for spec in plan.game.outputs)
    if _widest_output(plan) > NARROW_ROW or values > 48 or plan.operations >= 500:
        return narrow_tuning(n, max_rows_per_thread=1)
    return narrow_tuning(n, max_rows_per_thread=8 if plan.operations < 260 else 4)


def _widest_output(plan: Plan) -> int:
    return max(spec.size for spec in plan.game.outputs)


def generate(plan: Plan, tuning: GpuTuning) -> KernelDefinition:
    plan.layout.lanes = tuning.block
    emitter = _Emitter(plan, tuning)
    emitter.restart()
    for name, sweep in plan.sweeps.items():
        emitter.sweep(name, sweep)
    body = "\n".join(emitter.source.lines)
    imports = "".join(f"{name} = triton_parts.{name}\n" for name in _PARTS if f"{name}(" in body)
    text = f"{_HEADER}{imports}{body}\n"
    operations = plan.operations + sum(1 for _ in walk(plan.restart.roots())) // 4
    is_wide = tuning.warps <= 8 and _widest_output(plan) > 128
    return KernelDefinition(
        source=text,
        functions=lambda: _load(text),
        layout=plan.layout,
        tuning=tuning,
        tables=plan.table_tensors(),
        scratch=emitter.scratch,
        faults=plan.faults,
        operations=operations,
        max_registers=_REGISTERS_IF_WIDE if is_wide else None,
    )


def _load(text: str) -> dict[str, "JITFunction"]:
    scope = load_source(text)
    return {name: scope[name] for name in ("step", "reset", "refresh") if name in scope}


class _Emitter:
    def __init__(self, plan: Plan, tuning: GpuTuning) -> None:
        self.plan = plan
        self.tuning = tuning
        self.game = plan.game
        self.source = Source()
        names = self.game.output_names
        self.outputs = [f"{identifier(name).strip('_').upper()}_{at}" for at, name in enumerate(names)]
        self.view = self.outputs[self.game.positions.view]
        staged = {
            field
            for update in (plan.sweeps["step"].update, plan.restart.update)
            for field, writes in update.arrays.items()
            if writes and writes[0].at is None and dense_writes_need_staging(update)
        }
        self.scratch = [_staging(array) for field, array in plan.layout.arrays.items() if field in staged]
        self.scratch += plan.temps.values()
        self.memory = [pointer_to(name) for name in (*plan.memory, *(array.name for array in self.scratch))]

    def restart(self) -> None:
        """The function that resets some listed rows of a block."""
        source, lanes = self.source, self.tuning.reset_lanes
        parameters = [*self.view, *self.memory, *_LOG, "first", "i", "live"]
        self._start_function("@triton.jit")
        with source.indented(f"def restart({', '.join(parameters)}):"):
            rows = GpuRows(self.plan, source, lanes, whole_block=False, store_run=self.tuning.store_run)
            if self._run_pass(rows, self.plan.restart, self.view, "live"):
                source("report_fault(FAULTS, ALARM, first, i, fault)")

    def sweep(self, name: str, sweep: Pass) -> None:
        """A kernel's entry point: "step", "reset" or "refresh"."""
        source, block = self.source, self.tuning.block
        given = {"step": ["ACTIONS"], "reset": ["MASK"], "refresh": []}[name]
        outputs = {"step": self.outputs, "reset": self.view, "refresh": []}[name]
        parameters = [*given, *outputs, *self.memory, "FINISHED", *_LOG, "n: tl.int64"]
        self._start_function('@triton.jit(do_not_specialize=["n"])')
        with source.indented(f"def {name}({', '.join(parameters)}):"):
            source(f"first, count = rows_of_block(n, {block})")
            for pointer, size in self._row_sizes(given, outputs).items():
                source(f"{pointer} += first * {size}" if size > 1 else f"{pointer} += first")
            source(f"i = tl.arange(0, {block})")
            source("live = i < count")
            rows = GpuRows(self.plan, source, block, whole_block=True, store_run=self.tuning.store_run)
            if name == "step":
                self._take_actions(rows, sweep.allowed)
            elif name == "reset":
                source(f"chosen = load_column(MASK, count, {block}, {rows.store_run}) != 0")
            finished = rows.whole(rows.value(sweep.finished))
            faults = self._run_pass(rows, sweep, outputs, "good" if name == "step" else "live")
            if name != "refresh":
                self._reset_finished(finished, stepping=name == "step", faults=faults)

    def _start_function(self, decorator: str) -> None:
        self.source()
        self.source()
        self.source(decorator)

    def _row_sizes(self, given: Sequence[str], outputs: Sequence[str]) -> dict[str, int]:
        layout = self.plan.layout
        return {
            **{pointer: self.game.actions.low.numel() if pointer == "ACTIONS" else 1 for pointer in given},
            **{pointer: spec.size for pointer, spec in zip(outputs, self.game.outputs, strict=False)},
            **{pointer_to(name): bank.planes for name, bank in layout.banks.items()},
            **{pointer_to(array.name): array.size for array in (*layout.arrays.values(), *self.scratch)},
            "FINISHED": 1,
        }

    def _take_actions(self, rows: GpuRows, allowed: Node | None) -> None:
        source, spec = self.source, self.game.actions
        width, type = spec.low.numel(), stored_type(spec.dtype)
        source(f"bad_at = tl.full([{rows.lanes}], NOWHERE, tl.int32)")
        bounds = torch.stack([spec.low, spec.high, spec.neutral], -1).reshape(width, 3).tolist()
        for at, (low, high, neutral) in enumerate(bounds):
            place = "i" if width == 1 else f"i * {width} + {at}"
            load = (
                f"load_column(ACTIONS, count, {rows.lanes}, {rows.store_run})"
                if width == 1
                else f"tl.load(ACTIONS + {place}, mask=live, other=0)"
            )
            action = Value(source.assign(load if spec.continuous else f"{load}.to(tl.int64)", "action"), type)
            if spec.continuous:
                valid = rows.apply("lt", rows.apply("abs", action), rows.constant(float("inf"), type)).text
            else:
                valid = f"({action.text} >= {low}) & ({action.text} <= {high})"
            valid = source.assign(valid, "valid")
            source(f"bad_at = tl.where(live & ~{valid}, tl.minimum(bad_at, {place}), bad_at)")
            rows.actions.append(rows.apply("select", Value(valid, "i1"), action, rows.constant(neutral, type)))
        if allowed is not None:
            illegal = f"live & (bad_at == NOWHERE) & ({rows.whole(rows.value(allowed))} == 0)"
            source(f"bad_at = tl.where({illegal}, i * {width}, bad_at)")
        source("good = live & (bad_at == NOWHERE)")

    def _run_pass(self, rows: GpuRows, sweep: Pass, outputs: Sequence[str], stepped: str) -> bool:
        """Updates the state and writes the outputs. Returns whether the code has a variable `fault`."""
        source = self.source
        update = sweep.update
        game = self.game
        layout = self.plan.layout
        words = {
            word: rows.packed(word, cells, update.cells) for word, cells in layout.words_of(update.changed()).items()
        }
        needed = {layout.slots[node.attr].word for node in walk(sweep.roots()) if node.op == "state"}
        for word in words:
            if word in needed:  # Later nodes may still need the old one.
                rows.word(word)
        if update.faults or sweep.view.faults:
            source(f"fault = tl.zeros([{rows.lanes}], tl.int32)")
        self._note_faults(rows, update, stepped)
        for at, writes in enumerate(update.outputs, game.positions.transition.start):
            rows.store([outputs[at]], game.outputs[at], writes)

        changed = {layout.arrays[field]: writes for field, writes in update.arrays.items() if writes}
        staged = [
            array for array, writes in changed.items() if writes[0].at is None and dense_writes_need_staging(update)
        ]
        for array, writes in changed.items():
            rows.prepare([root for write in writes for root in write.roots()])
            if array in staged:
                rows.store([pointer_to(_staging(array).name)], TensorSpec((array.size,), array.dtype), writes, stepped)
        source("tl.debug_barrier()  # Several warps may load what one of them is about to overwrite.")
        for word, value in words.items():
            source(f"tl.store({rows.word_pointer(word)}, {value.text}{'' if rows.whole_block else ', mask=live'})")
        for array, writes in changed.items():
            if array in staged:
                rows.copy(pointer_to(array.name), pointer_to(_staging(array).name), array.size, stepped)
            else:
                rows.store([pointer_to(array.name)], TensorSpec((array.size,), array.dtype), writes, stepped)
        if changed:
            source("tl.debug_barrier()  # The observation reads what was just written.")

        for at, writes in enumerate(sweep.view.outputs):
            rows.store([outputs[place] for place in places_of_view_part(game, at, outputs)], game.outputs[at], writes)
        self._note_faults(rows, sweep.view, "live")
        return bool(update.faults or sweep.view.faults)

    def _note_faults(self, rows: GpuRows, routine: Routine, mask: str) -> None:
        for number, happened in routine.faults.items():
            self.source(f"fault = tl.where({mask} & (fault == 0) & {rows.value(happened).text}, {number + 1}, fault)")

    def _reset_finished(self, finished: str, stepping: bool, faults: bool) -> None:
        source, lanes = self.source, self.tuning.reset_lanes
        errors = []
        if stepping:
            errors.append("(bad_at != NOWHERE)")
        if faults:
            errors.append("(fault != 0)")
        has_error = " | ".join(errors) or "i < 0"  # That is false in every lane.
        source(f"total, troubled = list_finished(FINISHED, {finished}, {has_error}, {self.tuning.block})")
        if stepping or faults:
            with source.indented("if troubled:"):
                if stepping:
                    source(f"report_bad_action(FAULTS, ALARM, ACTIONS, first, bad_at, {self.game.actions.low.numel()})")
                if faults:
                    source("report_fault(FAULTS, ALARM, first, i, fault)")
        source("at = 0")
        with source.indented("while at < total:"):
            source(f"listed, real = listed_lanes(FINISHED, at, total, {lanes})")
            source(f"restart({', '.join([*self.view, *self.memory, *_LOG])}, first, listed, real)")
            source(f"at += {lanes}")


def _staging(array: MemoryArray) -> MemoryArray:
    return array._replace(name=f"next_{array.name}")
