"""Infers the interval of every integer in the state, to a fixed point over reset and step."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from simulacrum.fuser.ir.intervals import Bounds, Facts, assuming, contains, facts, hull, of_width, transfer
from simulacrum.fuser.ir.nodes import (
    COMPARISONS,
    MAX_SCALAR_FIELD,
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

_PLAIN_ROUNDS = 2
_GUIDED_ROUNDS = 16
_WIDTH_LIMITS = [bound for bits in (8, 16, 32, 64) for bound in of_width(bits)]
_TRANSPARENT = ("add", "sub", "wrap", "min", "max", "select", "and")


class Ranges(NamedTuple):
    """Both always contain 0, which makes zeroed memory a safe state."""

    live: Intervals  # Between steps.
    stored: Intervals  # Also after a step that ended the episode, until the reset.


def cells_of(game: Game, field: str) -> list[Cell]:
    size = game.fields[field].size
    return [Cell(field, -1)] if size > MAX_SCALAR_FIELD else [Cell(field, at) for at in range(size)]


def infer(game: Game, program: Program, at_least: Mapping[Cell, Interval]) -> Ranges:
    limits = {
        cell: dtype_interval(spec.dtype)
        for field, spec in game.fields.items()
        if not spec.dtype.is_floating_point
        for cell in cells_of(game, field)
    }
    free = {"seeds", "episodes", *game.row_tunables}
    live = {
        cell: limit if cell.field in free else hull((0, 0), at_least.get(cell, (0, 0)))
        for cell, limit in limits.items()
    }
    first, reset, step = (_Analysis(routine) for routine in (program.first, program.reset, program.step))
    live = _joined(live, first.results(first.bounds(live)))
    stored = dict(live)
    guides = _guides(step.nodes + reset.nodes)

    moves: Counter[Cell] = Counter()  # For each cell, since one may stay put until another has moved.
    while True:
        bounds = step.bounds(live)
        survived: Facts = {}
        for flag in program.flags:  # A counter is bounded only because a row that goes on did not finish.
            survived |= facts(flag, False, lambda node: survived.get(node) or bounds(node))  # noqa: B023
        next_stored = _joined(stored, live, step.results(bounds))
        next_live = _joined(live, step.results(bounds, survived), reset.results(reset.bounds(next_stored)))
        if (next_live, next_stored) == (live, stored):
            return Ranges(live, stored)
        for cell, interval in next_live.items():
            moves[cell] += interval != live[cell]
            if moves[cell] > _PLAIN_ROUNDS:
                stops = [*_WIDTH_LIMITS, *(guides[cell] if moves[cell] < _GUIDED_ROUNDS else ())]
                interval = _widened(live[cell], interval, stops)
            live[cell] = max(interval[0], limits[cell][0]), min(interval[1], limits[cell][1])
        stored = next_stored


class _Analysis:
    def __init__(self, routine: Routine) -> None:
        self.values = [(cell, value) for cell, value in routine.cells.items()]
        for field, writes in routine.arrays.items():
            self.values += [(Cell(field, -1), value) for write in writes for value in write.values]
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


def _widened(old: Interval, new: Interval, stops: Iterable[int]) -> Interval:
    """A bound that is still moving jumps to the next place where it might come to rest."""
    if contains(old, new):
        return old
    low = old[0] if new[0] >= old[0] else max(stop for stop in stops if stop <= new[0])
    high = old[1] if new[1] <= old[1] else min(stop for stop in stops if stop >= new[1])
    return low, high


def _guides(nodes: Iterable[Node]) -> dict[Cell, set[int]]:
    """For each cell, the constants that it is compared with or clamped to, and their neighbours."""
    guides: dict[Cell, set[int]] = defaultdict(set)
    sources: dict[Node, frozenset[Cell]] = {}
    for node in nodes:
        inputs = [sources.get(arg, frozenset()) for arg in node.args[node.op == "select" :] if arg.kind == "int"]
        cells = frozenset().union(*inputs)
        if node.op in ("state", "read"):
            sources[node] = frozenset([node.attr])
        elif node.op in _TRANSPARENT and node.kind == "int":
            sources[node] = cells
        if node.op in (*COMPARISONS, "min", "max", "rem", "and"):
            for limit in (arg.attr for arg in node.args if arg.is_const and arg.kind == "int"):
                for cell in cells:
                    guides[cell].update(range(limit - 2, limit + 2))
    return guides
