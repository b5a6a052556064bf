"""Infers the interval of every integer in the state, to a fixed point over reset and step."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from simulacrum.fuser.ir.intervals import Bounds, Facts, assuming, contains, facts, hull, of_width, transfer
from simulacrum.fuser.ir.nodes import (
    COMPARISONS,
    MAX_SCALAR_FIELD,
    WHOLE_FIELD,
    Cell,
    Interval,
    Node,
    Program,
    Routine,
    dtype_interval,
    is_float,
    walk,
)
from simulacrum.rules.game import Game

Intervals = dict[Cell, Interval]

# A cell's interval grows freely at first. Then it is widened to the constants that the cell is compared with, and at
# last only to the limits of machine integers, so that the search ends soon.
_PLAIN_ROUNDS = 2
_THRESHOLD_ROUNDS = 16
_WIDTH_LIMITS = [bound for bits in (8, 16, 32, 64) for bound in of_width(bits)]
# A constant that the result of one of these is compared with is also a threshold for its arguments.
_TRANSPARENT = ("add", "sub", "wrap", "min", "max", "select", "and")


class Ranges(NamedTuple):
    """Both always contain 0, which makes zeroed memory a safe state."""

    live: Intervals  # Between steps.
    stored: Intervals  # Also after a step that ended the episode, until the reset.


def cells_of(game: Game, field: str) -> list[Cell]:
    size = game.fields[field].size
    return [Cell(field, WHOLE_FIELD)] if size > MAX_SCALAR_FIELD else [Cell(field, at) for at in range(size)]


def infer(game: Game, program: Program, at_least: Mapping[Cell, Interval]) -> Ranges:
    """`at_least` has intervals that must be included, such as those of a state that was loaded from outside."""
    limits = {
        cell: dtype_interval(spec.dtype)
        for field, spec in game.fields.items()
        if not spec.dtype.is_floating_point
        for cell in cells_of(game, field)
    }
    set_from_outside = {"seeds", "episodes", *game.row_tunables}
    live = {
        cell: limit if cell.field in set_from_outside else hull((0, 0), at_least.get(cell, (0, 0)))
        for cell, limit in limits.items()
    }
    first = _Analysis(program.first)
    reset = _Analysis(program.reset)
    step = _Analysis(program.step)
    live = _joined(live, first.results(first.bounds(live)))
    stored = dict(live)
    thresholds = _thresholds(step.nodes + reset.nodes)

    changes: Counter[Cell] = Counter()  # For each cell, since one may stay put until another has moved.
    while True:
        bounds = step.bounds(live)
        survived = _not_finished(program, bounds)
        next_stored = _joined(stored, live, step.results(bounds))
        next_live = _joined(live, step.results(bounds, survived), reset.results(reset.bounds(next_stored)))
        if (next_live, next_stored) == (live, stored):
            return Ranges(live, stored)
        for cell, interval in next_live.items():
            if interval != live[cell]:
                changes[cell] += 1
            if changes[cell] > _PLAIN_ROUNDS:
                candidates = list(_WIDTH_LIMITS)
                if changes[cell] < _THRESHOLD_ROUNDS:
                    candidates += thresholds[cell]
                interval = _widened(live[cell], interval, candidates)
            live[cell] = max(interval[0], limits[cell][0]), min(interval[1], limits[cell][1])
        stored = next_stored


def _not_finished(program: Program, bounds: Bounds) -> Facts:
    """What holds in a row whose episode goes on. A step counter is bounded only by this."""
    known: Facts = {}

    def tightest(node: Node) -> Interval:
        return known.get(node) or bounds(node)

    for flag in program.step.end_flags():
        known.update(facts(flag, False, tightest))
    return known


class _Analysis:
    """The intervals that one routine writes, given those that it reads."""

    def __init__(self, routine: Routine) -> None:
        self.values = list(routine.cells.items())
        for field, writes in routine.arrays.items():
            self.values += [(Cell(field, WHOLE_FIELD), value) for write in writes for value in write.values]
        self.values = [(cell, value) for cell, value in self.values if not is_float(value.kind)]
        self.nodes = [node for node in walk(routine.roots()) if not is_float(node.kind)]

    def bounds(self, state: Intervals) -> Bounds:
        known: Facts = {}

        def bounds(node: Node) -> Interval:
            return known.get(node, node.interval)

        for node in self.nodes:
            low, high = state[node.attr] if node.op in ("state", "read") else transfer(node, bounds)
            known[node] = max(low, node.interval[0]), min(high, node.interval[1])
        return bounds

    def results(self, bounds: Bounds, known: Facts | None = None) -> Intervals:
        results: Intervals = {}
        for cell, value in self.values:
            interval = assuming(value, known, bounds) if known else bounds(value)
            results[cell] = hull(interval, results.get(cell, interval))
        return results


def _joined(base: Intervals, *others: Intervals) -> Intervals:
    return {cell: hull(interval, *(other.get(cell, interval) for other in others)) for cell, interval in base.items()}


def _widened(old: Interval, new: Interval, candidates: Iterable[int]) -> Interval:
    """Widening: a bound that is still growing jumps outwards to the nearest candidate."""
    if contains(old, new):
        return old
    low = old[0] if new[0] >= old[0] else max(bound for bound in candidates if bound <= new[0])
    high = old[1] if new[1] <= old[1] else min(bound for bound in candidates if bound >= new[1])
    return low, high


def _thresholds(nodes: Iterable[Node]) -> dict[Cell, set[int]]:
    """For each cell, the constants that it is compared with or clamped to, and their neighbours."""
    thresholds: dict[Cell, set[int]] = defaultdict(set)
    sources: dict[Node, frozenset[Cell]] = {}
    for node in nodes:
        values = node.args[1:] if node.op == "select" else node.args
        inputs = [sources.get(arg, frozenset()) for arg in values if arg.kind == "int"]
        cells = frozenset().union(*inputs)
        if node.op in ("state", "read"):
            sources[node] = frozenset([node.attr])
        elif node.op in _TRANSPARENT and node.kind == "int":
            sources[node] = cells
        if node.op in (*COMPARISONS, "min", "max", "rem", "and"):
            for limit in (arg.attr for arg in node.args if arg.is_const and arg.kind == "int"):
                for cell in cells:
                    thresholds[cell].update(range(limit - 2, limit + 2))
    return thresholds
