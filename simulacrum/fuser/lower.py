"""Turns the tape into IR, pulling in only what the results need.

A small tensor becomes one node for each element. A large one is read as a function of its index, so that
`grid[y, x]` costs one load, and a whole-grid result is one loop.
"""

from collections.abc import Callable, Mapping

import numpy as np

from simulacrum.fuser.builder import Builder
from simulacrum.fuser.ir import MAX_SCALAR_FIELD, Cell, Node, Write, dtype_interval, walk
from simulacrum.fuser.tape import MAX_OPERATIONS, Entry, Tape, too_large
from simulacrum.game import Game

MIN_LOOP = 32
_MAX_LOOP_CHOICES = 8
_MAX_CHANNELS = 16
_MAX_POINT_WRITES = 32


class _NoLoop(Exception):
    """The elements have too little in common to be one loop's body."""


class Lowering:
    def __init__(self, tape: Tape, game: Game, build: Builder, hidden: Callable[[str], Exception]) -> None:
        self.tape = tape
        self.game = game
        self.build = build
        self.hidden = hidden
        self._scalars: dict[int, Node] = {}
        self._pulled: dict[tuple[bytes, Node], Node] = {}
        self._starts = np.array(tape.starts)
        # All constants count as one entry, since any mix of them is one table.
        self._sources = np.array([-1 if entry.op == "const" else at for at, entry in enumerate(tape.entries)])

    def scalar(self, element: int) -> Node:
        if element not in self._scalars:
            entry = self.tape.entry_of(element)
            if len(self.build) > 4 * MAX_OPERATIONS:
                raise too_large(entry.origin)
            self._scalars[element] = self._scalar(entry, element - entry.start)
        return self._scalars[element]

    def row(self, ids: np.ndarray) -> list[Write]:
        """Writes that fill a whole row: loops where they can be, and runs of scalars between them."""
        writes: list[Write] = []
        sources = self._source_of(ids)
        start = 0
        while start < len(ids):
            write = self._loop_at(ids, sources, start) if len(ids) > MAX_SCALAR_FIELD else None
            if write is None:
                run = int(np.argmax(np.append(sources[start:], -2) != sources[start]))
                write = Write(tuple(map(self.scalar, ids[start : start + run].tolist())), start)
            start += write.count * len(write.values)
            if write.count == 1 and writes and writes[-1].count == 1:
                write = Write(writes[-1].values + write.values, writes.pop().start)
            writes.append(write)
        return writes

    def array_update(self, field: str, ids: np.ndarray) -> list[Write]:
        """Writes that bring a large field up to date: single elements if only a few can have changed."""
        cell = self.build.cell(len(ids))
        try:
            places = _changed_places(self.pull(ids, cell), field, cell, {})
        except _NoLoop:
            places = None
        if places is None or len(places) > _MAX_POINT_WRITES:
            return self.row(ids)
        inside = [self.build("min", self.build("max", place, 0), len(ids) - 1) for place in places]
        return [Write((self.pull(ids, at),), at=at) for at in inside]

    def fold(self, op: str, ids: np.ndarray) -> Node:
        if len(ids) > MAX_SCALAR_FIELD:
            try:
                return self.build("reduce", self.pull(ids, self.build.cell(len(ids))), attr=(op, len(ids)))
            except _NoLoop:
                pass
        total, *rest = map(self.scalar, ids.tolist())
        for term in rest:
            total = self.build(op, total, term)
        return total

    def pull(self, ids: np.ndarray, index: Node) -> Node:
        """The element `ids[index]`."""
        if index.is_const or (ids == ids[0]).all():
            return self.scalar(int(ids[index.attr if index.is_const else 0]))
        key = (ids.tobytes(), index)
        if key not in self._pulled:
            self._pulled[key] = self._pull(ids, index)
        return self._pulled[key]

    def _scalar(self, entry: Entry, at: int) -> Node:
        build = self.build
        if entry.op == "hidden":
            raise self.hidden(entry.attr)
        if entry.op == "const":
            return build.const(entry.attr.values[at], entry.kind)
        if entry.op == "action":
            bounds = self.game.actions.low.flatten()[at], self.game.actions.high.flatten()[at]
            interval = (0, 0) if self.game.actions.continuous else (int(bounds[0]), int(bounds[1]))
            return build.input("action", entry.kind, at, interval)
        if entry.op == "state" and entry.size <= MAX_SCALAR_FIELD:
            interval = dtype_interval(self.game.fields[entry.attr].dtype)
            return build.input("state", entry.kind, Cell(entry.attr, at), interval)
        if entry.op in ("state", "shared"):
            return self._load(entry, build.const(at, "int"))
        if entry.source is None:
            return self._apply(entry, lambda operand: self.scalar(int(operand[at])))
        if entry.op == "reduce":
            return self.fold(entry.attr, entry.source[at])
        row, column = entry.source[entry.operands[0][at]], self.scalar(int(entry.operands[1][at]))
        return build.lookup(row, column, entry.kind) if entry.op == "lookup" else self.pull(row, column)

    def _apply(self, entry: Entry, value_of: Callable[[np.ndarray], Node]) -> Node:
        first = value_of(entry.operands[0])
        if entry.op == "select" and first.is_const:  # The other side may be something that a reset discards.
            return value_of(entry.operands[1 if first.attr else 2])
        args = [first, *map(value_of, entry.operands[1:])]
        self.build.origin = entry.origin
        return self.build(entry.op, *args, kind=entry.kind, attr=entry.attr)

    def _load(self, entry: Entry, index: Node) -> Node:
        if entry.op == "shared":
            return self.build.input(
                "shared", entry.kind, entry.attr, dtype_interval(self.game.shared[entry.attr].dtype), index
            )
        interval = dtype_interval(self.game.fields[entry.attr].dtype)
        return self.build.input("read", entry.kind, Cell(entry.attr, -1), interval, index)

    def _source_of(self, ids: np.ndarray) -> np.ndarray:
        return self._sources[np.searchsorted(self._starts, ids, "right") - 1]

    def _pull(self, ids: np.ndarray, index: Node) -> Node:
        build = self.build
        sources = self._source_of(ids)
        entry = self.tape.entry_of(int(ids[0]))
        if (sources == -1).all():
            return build.lookup(self._constants(ids), index, entry.kind)
        if (sources != sources[0]).any():
            return self._choose(ids, sources, index)
        in_memory = entry.op == "shared" or (entry.op == "state" and entry.size > MAX_SCALAR_FIELD)
        at = ids - entry.start
        if in_memory:
            return self._load(entry, build.lookup(at, index, "int"))
        if not entry.operands or (len(ids) <= MAX_SCALAR_FIELD and not index.varying):
            return self._choose(ids, ids, index)
        if entry.source is None:
            return self._apply(entry, lambda operand: self.pull(operand[at], index))

        # Rows vary fastest in the table, so that a loop over one level of a bank reads consecutive elements.
        used, rows = np.unique(entry.operands[0][at], return_inverse=True)
        table = entry.source[used].T.ravel()
        column = self.pull(entry.operands[1][at], index)
        place = build("add", build("mul", column, len(used)), build.lookup(rows, index, "int"))
        return build.lookup(table, place, entry.kind) if entry.op == "lookup" else self.pull(table, place)

    def _constants(self, ids: np.ndarray) -> np.ndarray:
        entries = np.searchsorted(self._starts, ids, "right") - 1
        values = np.empty(len(ids), self.tape.entries[entries[0]].attr.values.dtype)
        for number in np.unique(entries):
            entry = self.tape.entries[number]
            values[entries == number] = entry.attr.values[ids[entries == number] - entry.start]
        return values

    def _choose(self, ids: np.ndarray, groups: np.ndarray, index: Node) -> Node:
        """A chain of selects, with one link for each group of elements."""
        labels, sizes = np.unique(groups, return_counts=True)
        if index.varying and len(labels) > _MAX_LOOP_CHOICES and _MAX_LOOP_CHOICES * len(labels) > len(ids) // 2:
            raise _NoLoop
        result = None
        for label in labels[np.argsort(-sizes, kind="stable")]:
            members = groups == label
            value = self.pull(self._spread(ids, members), index)
            result = (
                value
                if result is None
                else self.build("select", self.build.lookup(members, index, "bool"), value, result)
            )
        assert result is not None
        return result

    def _spread(self, ids: np.ndarray, members: np.ndarray) -> np.ndarray:
        """`ids` with the non-members replaced by elements of the members' entry: if it can be, all of it in order."""
        (places,) = members.nonzero()
        entry = self.tape.entry_of(int(ids[places[0]]))
        whole = entry.start + np.arange(len(ids))
        if len(places) > 1 and entry.size == len(ids) and (ids == whole)[members].all():
            return whole
        nearest = np.minimum(np.searchsorted(places, np.arange(len(ids))), len(places) - 1)
        return ids[places[nearest]]

    def _loop_at(self, ids: np.ndarray, sources: np.ndarray, start: int) -> Write | None:
        """The longest loop from `start`, with one value for each channel if the last axis is short."""
        rest = sources[start:]
        candidates = []
        for channels in range(1, min(_MAX_CHANNELS, len(rest) // MIN_LOOP) + 1):
            repeats = np.append(rest[channels:] == rest[:-channels], False)
            count = (int(repeats.argmin()) + channels) // channels
            if count >= MIN_LOOP:
                candidates.append((count * channels, -channels))
        longest = max(candidates, default=(0, -1))
        # A grid with a few cells or a border set apart is still best done as one loop.
        whole = [(len(ids), -1)] if start == 0 and longest[0] < len(ids) // 4 else []
        for length, channels in [*whole, *([longest] if candidates else [])]:
            part = ids[start : start + length].reshape(-1, -channels)
            try:
                cell = self.build.cell(len(part))
                return Write(tuple(self.pull(column.copy(), cell) for column in part.T), start, len(part))
            except _NoLoop:
                continue
        return None


def _changed_places(value: Node, field: str, cell: Node, seen: dict[Node, list[Node] | None]) -> list[Node] | None:
    """The only positions at which `value` can differ from the field's old content, if there is such a list."""
    if value not in seen:
        places: list[Node] | None = None
        if (value.op, value.attr, value.args) == ("read", Cell(field, -1), (cell,)):
            places = []
        elif value.op == "select":
            seen[value] = _either(_only_at(value.args[0], cell), value.args[1], value.args[2], field, cell, seen)
            return seen[value]
        elif value.kind == "bool" and value.op in ("and", "or"):  # What a select of bools simplifies to.
            for gate, old in (value.args, value.args[::-1]):
                negated = gate.op == "not"
                at = _only_at(gate.args[0] if negated else gate, cell) if negated == (value.op == "and") else None
                if at and not places:
                    places = _either(at, old, old, field, cell, seen)
        seen[value] = places
    return seen[value]


def _either(
    at: Node | None, chosen: Node, other: Node, field: str, cell: Node, seen: dict[Node, list[Node] | None]
) -> list[Node] | None:
    first = [at] if at else _changed_places(chosen, field, cell, seen)
    second = _changed_places(other, field, cell, seen)
    return None if first is None or second is None else list(dict.fromkeys(first + second))


def _only_at(condition: Node, cell: Node) -> Node | None:
    """The one position at which `condition` can be true."""
    for node in walk([condition], lambda node: node.op not in ("and", "eq") or node.kind != "bool"):
        if node.op == "eq" and cell in node.args:
            other = node.args[node.args[0] is cell]
            if not other.varying:
                return other
    return None


def scalar_cells(lowering: Lowering, state: Mapping[str, np.ndarray]) -> dict[Cell, Node]:
    return {
        Cell(field, at): lowering.scalar(element)
        for field, ids in state.items()
        if len(ids) <= MAX_SCALAR_FIELD
        for at, element in enumerate(ids.tolist())
    }
