"""Prepares a traced program for an emitter: narrows it to its ranges, hoists, and lays out its memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from simulacrum.fuser.ir.builder import Builder
from simulacrum.fuser.ir.intervals import hull
from simulacrum.fuser.ir.nodes import (
    INPUTS,
    KINDS,
    MAX_SCALAR_FIELD,
    UPDATED_FIELD,
    WHOLE_FIELD,
    Cell,
    ConstantTable,
    Interval,
    Kind,
    Node,
    Program,
    Routine,
    cost,
    is_float,
    machine_bits,
    signed_bits,
    walk,
)
from simulacrum.fuser.passes import ranges
from simulacrum.fuser.passes.layout import MemoryArray, StateLayout, narrowest_dtype
from simulacrum.fuser.passes.rewrites import Rewrite
from simulacrum.rules.game import Game

# Not a possible attribute of the rules, so it cannot clash with a field.
HOISTED = "<constant over the episode>"
_HOIST_MIN_COST = 12
_HOIST_MAX_BYTES = 32


@dataclass(frozen=True)
class Target:
    """What a plan needs to know about the hardware."""

    word_bits: int  # The width of the words that small cells are packed into.
    rewrites: Sequence[Rewrite]  # Tried in order on every node.
    # A GPU cannot look at all actions before it starts, so it holds back the rows whose action is bad.
    holds_bad_rows: bool


@dataclass(frozen=True)
class Pass:
    """`update` runs first. `view` then writes the observation, and its reads see the updated arrays."""

    update: Routine
    view: Routine
    finished: Node  # The rows that go on to `Plan.restart`.
    allowed: Node | None = None  # Where the action is legal, if this pass must hold the other rows back.

    def map(self, change: Callable[[Node], Node]) -> "Pass":
        return Pass(
            update=self.update.map(change),
            view=self.view.map(change),
            finished=change(self.finished),
            allowed=None if self.allowed is None else change(self.allowed),
        )

    def roots(self) -> list[Node]:
        update = replace(self.update, cells=self.update.changed())
        roots = [*update.roots(), *self.view.roots(), self.finished]
        if self.allowed is not None:
            roots.append(self.allowed)
        return roots


@dataclass(frozen=True)
class Plan:
    """All that an emitter needs to write a game's kernels."""

    game: Game
    layout: StateLayout
    # Each runs over all rows: "step", "reset" (observes, and picks the masked rows), and, if anything is
    # hoisted, "refresh" (computes that again after state was loaded). "check" picks the rows with an illegal action.
    sweeps: dict[str, Pass]
    restart: Pass  # Resets and observes the rows that a sweep found `finished`.
    tables: dict[ConstantTable, MemoryArray]
    temps: dict[Node, MemoryArray]
    faults: list[Exception]

    @property
    def operations(self) -> int:
        return sum(not node.is_const for node in walk(self.sweeps["step"].roots()))

    @property
    def memory(self) -> dict[str, torch.dtype]:
        """What a kernel is given pointers to, in order."""
        layout = self.layout
        banks = {name: getattr(torch, f"int{bank.bits}") for name, bank in layout.banks.items()}
        arrays = (*layout.arrays.values(), *layout.shared.values(), *self.tables.values())
        return banks | {array.name: array.dtype for array in arrays}

    def table_tensors(self) -> dict[str, torch.Tensor]:
        return {
            array.name: torch.tensor(table.values, device="cpu").to(array.dtype) for table, array in self.tables.items()
        }

    def array_of(self, node: Node) -> MemoryArray:
        if node.op in ("temp", "element"):
            return self.temps[node if node.op == "temp" else node.args[1]]
        if node.op == "lookup":
            return self.tables[node.attr]
        return self.layout.shared[node.attr] if node.op == "shared" else self.layout.arrays[node.attr.field]


def make_plan(game: Game, program: Program, build: Builder, target: Target, at_least: Mapping[Cell, Interval]) -> Plan:
    """The layout's `lanes` is left for the emitter's tuning to set."""
    live, stored = ranges.infer(game, program, at_least)
    passes = _make_passes(game, program, build, target, live, stored)
    hoisted = _hoist(build, passes, stored)
    rewrite = _target_rewriter(build, target)
    passes = {name: sweep.map(rewrite) for name, sweep in passes.items()}

    cells: dict[Cell, tuple[Kind, Interval]] = {
        cell: (KINDS[spec.dtype], stored.get(cell, (0, 0)))
        for field, spec in game.fields.items()
        for cell in ranges.cells_of(game, field)
    }
    cells |= {cell: (node.kind, hull(node.interval, (0, 0))) for cell, node in hoisted.items()}
    layout = _lay_out(game, cells, passes["step"], target.word_bits)
    layout.limits = live
    tables, temps = _tables_and_temps(passes.values())
    restart = passes.pop("restart")
    return Plan(game, layout, passes, restart, tables, temps, program.faults)


def _make_passes(
    game: Game, program: Program, build: Builder, target: Target, live: ranges.Intervals, stored: ranges.Intervals
) -> dict[str, Pass]:
    """The plan's sweeps and its "restart", with the state narrowed to its inferred ranges."""
    step = program.step.map(_narrower(build, live))
    reset = program.reset.map(_narrower(build, stored))
    observe = program.observe.map(_narrower(build, live))
    if target.holds_bad_rows:
        step = _holding_bad_rows(build, step, live)
    never = build.const(False, "bool")
    chosen = build.input("chosen", "bool", None, (0, 1))
    # A row that is about to be reset may hold any state, so a fault in observing it does not count.
    unchosen = {code: build("and", happened, build("not", chosen)) for code, happened in observe.faults.items()}
    passes = {
        "step": Pass(step, _after(build, step, program.observe, stored), build("or", *step.end_flags())),
        "reset": Pass(Routine(), replace(observe, faults=unchosen), chosen),
        "restart": Pass(reset, _after(build, reset, program.observe, stored), never),
    }
    if game.masked:
        allowed = _narrower(build, live)(program.allowed)
        if target.holds_bad_rows:
            passes["step"] = replace(passes["step"], allowed=allowed)
        else:
            passes["check"] = Pass(Routine(), Routine(), build("not", allowed))
    return passes


def _hoist(build: Builder, passes: dict[str, Pass], stored: ranges.Intervals) -> dict[Cell, Node]:
    """Change `passes` so that the restart stores what is constant over an episode, and the step only loads it.

    Returns the new cells, each with the value that it holds.
    """
    hoisted = {Cell(HOISTED, at): node for at, node in enumerate(_worth_hoisting(passes["step"]))}
    if hoisted:
        inputs = {
            node: build.input("state", node.kind, cell, hull(node.interval, (0, 0))) for cell, node in hoisted.items()
        }
        passes["step"] = passes["step"].map(build.rewriter(lambda node, args: inputs.get(node)))
        passes["refresh"] = Pass(Routine(hoisted), Routine(), build.const(False, "bool"))
        reset = passes["restart"].update
        fresh = _after(build, reset, Routine(hoisted), stored).cells
        passes["restart"] = replace(passes["restart"], update=replace(reset, cells=reset.cells | fresh))
    return hoisted


def _target_rewriter(build: Builder, target: Target) -> Callable[[Node], Node]:
    def rewritten(node: Node, args: list[Node]) -> Node:
        node = build.rebuild(node, args)
        for rewrite in target.rewrites:
            replacement = rewrite(build, node)
            if replacement is not None:
                return replacement
        return node

    return build.rewriter(rewritten)


def _tables_and_temps(passes: Iterable[Pass]) -> tuple[dict[ConstantTable, MemoryArray], dict[Node, MemoryArray]]:
    """An array in the narrowest dtype for each table and temp that the passes use."""
    tables: dict[ConstantTable, MemoryArray] = {}
    temps: dict[Node, MemoryArray] = {}
    for node in walk(root for sweep in passes for root in sweep.roots()):
        if node.op == "lookup" and node.attr not in tables:
            values = node.attr.values
            interval = (0, 0) if is_float(node.kind) else (int(values.min()), int(values.max()))
            tables[node.attr] = MemoryArray(f"table{len(tables)}", narrowest_dtype(node.kind, interval), len(values))
        elif node.op == "temp":
            _, count = node.attr
            temps[node] = MemoryArray(f"temp{len(temps)}", narrowest_dtype(node.kind, node.interval), count)
    return tables, temps


def _narrower(build: Builder, intervals: Mapping[Cell, Interval]) -> Callable[[Node], Node]:
    """Rebuilds a graph with the state limited to these intervals, which simplifies it further."""

    def narrowed(node: Node, args: list[Node]) -> Node | None:
        if node.op in ("state", "read") and node.attr in intervals:
            return build.input(node.op, node.kind, node.attr, intervals[node.attr], *args)
        return None

    return build.rewriter(narrowed)


def _after(build: Builder, update: Routine, routine: Routine, stored: Mapping[Cell, Interval]) -> Routine:
    """`routine`, as it would run on the state that `update` leaves."""

    def updated(node: Node, args: list[Node]) -> Node | None:
        if node.op == "state":
            return update.cells[node.attr]
        if node.op == "read":
            field = node.attr.field
            cell = Cell(field, UPDATED_FIELD if update.arrays[field] else WHOLE_FIELD)
            return build.input("read", node.kind, cell, stored.get(node.attr, node.interval), *args)
        return None

    return routine.map(build.rewriter(updated))


def _holding_bad_rows(build: Builder, step: Routine, live: Mapping[Cell, Interval]) -> Routine:
    """The step, but a row with a bad action keeps its cells and outputs zeros. Emitters mask writes to arrays."""
    good = build.input("good", "bool", None, (0, 1))
    held = {
        cell: build("select", good, value, build.input("state", value.kind, cell, live.get(cell, (0, 0))))
        for cell, value in step.changed().items()
    }
    results = Routine(outputs=step.outputs, faults=step.faults).map(lambda value: build("select", good, value, 0))
    return Routine(step.cells | held, step.arrays, results.outputs, results.faults)


def _worth_hoisting(step: Pass) -> list[Node]:
    """Costly values that stay the same for a whole episode, to be computed at reset and stored."""
    changing = step.update.changed()
    invariant: set[Node] = set()
    nodes = list(walk(step.roots()))
    for node in nodes:
        unchanged = node.op == "state" and node.attr not in changing
        if unchanged or (node.op not in INPUTS and all(arg in invariant for arg in node.args)):
            invariant.add(node)
    used = [*step.roots(), *(arg for node in nodes if node not in invariant for arg in node.args)]
    frontier = [node for node in dict.fromkeys(used) if node in invariant and cost(walk([node])) >= _HOIST_MIN_COST]
    if sum(map(_stored_bits, frontier)) <= 8 * _HOIST_MAX_BYTES:
        return frontier
    # Too many to store, so keep only what they all start from: the episode's key.
    return [node for node in nodes if node.op == "mix" and node in invariant and _is_key(node)]


def _stored_bits(node: Node) -> int:
    return int(node.kind[1:]) if is_float(node.kind) else machine_bits(signed_bits(node.interval))


def _is_key(node: Node) -> bool:
    return any((arg.op, arg.attr) == ("state", Cell("episodes", 0)) for arg in node.args[0].args)


def _lay_out(game: Game, cells: Mapping[Cell, tuple[Kind, Interval]], step: Pass, word_bits: int) -> StateLayout:
    """Cells that are hoisted, or that a step writes, only reads or never touches, do not share words."""
    layout = StateLayout(lanes=0)
    written = step.update.changed()
    read = {node.attr for node in walk(step.roots()) if node.op == "state"}
    scalars = {cell: value for cell, value in cells.items() if cell.position >= 0}
    hoisted = {cell for cell in scalars if cell.field == HOISTED}
    for bank, group in (("hot", written), ("hot", hoisted), ("hot", read), ("cold", scalars)):
        unplaced = {cell: value for cell, value in scalars.items() if cell in group and cell not in layout.slots}
        layout.pack(bank, unplaced, word_bits)
    for field, spec in game.fields.items():
        if spec.size > MAX_SCALAR_FIELD:
            layout.arrays[field] = MemoryArray(
                f"array{len(layout.arrays)}", narrowest_dtype(*cells[Cell(field, WHOLE_FIELD)]), spec.size
            )
    for name, tensor in game.shared.items():
        layout.shared[name] = MemoryArray(f"shared{len(layout.shared)}", tensor.dtype, tensor.numel())

    layout.traffic = _traffic(layout, step, read)
    return layout


def _traffic(layout: StateLayout, step: Pass, read: set[Cell]) -> int:
    """The bytes of one row's state that a step reads, plus those that it writes."""
    words = [*layout.words_of(read), *layout.words_of(step.update.changed())]
    total = sum(layout.banks[word.bank].bits // 8 for word in words)
    reads = [node for node in walk(step.roots()) if node.op == "read"]
    for field, array in layout.arrays.items():
        elements = min(array.size, sum(array.size if node.varying else 1 for node in reads if node.attr.field == field))
        elements += sum(write.count * len(write.values) for write in step.update.arrays[field])
        total += elements * array.dtype.itemsize
    return total
