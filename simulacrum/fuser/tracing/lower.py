"""Turns the tape into IR, pulling in only what the results need.

A small tensor becomes one node for each element. A large one is read as a function of its index, so that
`grid[y, x]` costs one load, and a whole-grid result is one loop.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import zip_longest

import numpy as np

from simulacrum.fuser.ir.builder import Builder
from simulacrum.fuser.ir.nodes import (
    MAX_SCALAR_FIELD,
    WHOLE_FIELD,
    Cell,
    Kind,
    Node,
    Write,
    cost,
    dtype_interval,
    guard_elements,
    walk,
)
from simulacrum.fuser.tracing.tape import MAX_OPERATIONS, Tape, TapeEntry, too_large
from simulacrum.rules.game import Game

MIN_LOOP = 32  # Fewer elements than this are written one by one.
_MAX_LOOP_CHOICES = 8  # How many different formulas a short loop's body may select among.
_MAX_CHANNELS = 16  # How many interleaved values one turn of a loop may write.
_MAX_POINT_WRITES = 32  # With more changed elements than this, the whole field is written.
_MAX_SHIFTS = 4  # How many shifted copies of an array a loop may load, before it looks up each position instead.
# An element that costs more than this is stored in a temp, not computed again for each neighbour that reads it.
_MAX_REPEATED_COST = 24
UNUSED = 0  # In place of an id: an element whose value will not be used.
_CONSTANTS = -1  # In place of an entry's number. All constants count as one entry, since any mix of them is one table.


class _NoLoop(Exception):
    """The elements have too little in common to be one loop's body."""


class Lowering:
    """Gives the node for an element of the tape (`scalar`), or for an element that a node picks (`pull`)."""

    def __init__(self, tape: Tape, game: Game, build: Builder, hidden_state_error: Callable[[str], Exception]) -> None:
        self.tape = tape
        self.game = game
        self.build = build
        self.hidden_state_error = hidden_state_error
        self._scalars: dict[int, Node] = {}
        self._pulled: dict[tuple[bytes, Node], Node] = {}
        self._starts = np.array(tape.starts)
        self._sources = np.array([_CONSTANTS if entry.op == "const" else at for at, entry in enumerate(tape.entries)])

    def scalar(self, element: int) -> Node:
        """The node for the element with this id."""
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
                (others,) = (sources[start:] != sources[start]).nonzero()
                run = int(others[0]) if len(others) else len(ids) - start
                write = Write(tuple(map(self.scalar, ids[start : start + run].tolist())), start)
            start += write.count * len(write.values)
            if write.count == 1 and writes and writes[-1].count == 1:
                previous = writes.pop()
                write = Write(previous.values + write.values, previous.start)
            writes.append(write)
        return writes

    def array_update(self, field: str, ids: np.ndarray) -> list[Write]:
        """Writes that bring a large field up to date: single elements if only a few can have changed."""
        cell = self.build.cell(len(ids))
        try:
            places = _ChangedPlaces(field, cell).of(self.pull(ids, cell))
        except _NoLoop:
            places = None
        if places is None or len(places) > _MAX_POINT_WRITES:
            return self.row(ids)
        inside = [self.build("min", self.build("max", place, 0), len(ids) - 1) for place in places]
        return [Write((self.pull(ids, at),), at=at) for at in inside]

    def fold(self, op: str, ids: np.ndarray) -> Node:
        """Reduce these elements with `op`: in a loop if they are many and alike, and otherwise one by one."""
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
        any_used = int(ids.max())
        if index.is_const and ids[index.attr] != UNUSED:
            return self.scalar(int(ids[index.attr]))
        if index.is_const or ((ids == any_used) | (ids == UNUSED)).all():
            return self.scalar(any_used)
        key = (ids.tobytes(), index)
        if key not in self._pulled:
            if len(self.build) > 4 * MAX_OPERATIONS:
                raise too_large(self.tape.entry_of(any_used).origin)
            self._pulled[key] = self._pull(ids, index)
        return self._pulled[key]

    def _scalar(self, entry: TapeEntry, at: int) -> Node:
        build = self.build
        if entry.op == "hidden":
            raise self.hidden_state_error(entry.attr)
        if entry.op == "const":
            return build.const(entry.attr.values[at], entry.kind)
        if entry.op == "action":
            spec = self.game.actions
            interval = (0, 0) if spec.continuous else (int(spec.low.flatten()[at]), int(spec.high.flatten()[at]))
            return build.input("action", entry.kind, at, interval)
        if entry.op == "state" and entry.size <= MAX_SCALAR_FIELD:
            interval = dtype_interval(self.game.fields[entry.attr].dtype)
            return build.input("state", entry.kind, Cell(entry.attr, at), interval)
        if entry.op in ("state", "shared"):
            return self._load(entry, build.const(at, "int"))
        if entry.source is None:
            return self._apply(entry, lambda operand: self.scalar(int(operand[at])))
        if entry.op == "scan":
            row, place = divmod(at, entry.attr)
            try:
                return self._element(self._temp(entry.source[row], "add"), build.const(place, "int"))
            except _NoLoop:
                term = self.scalar(int(entry.source[row, place]))
                return build("add", self.scalar(entry.start + at - 1), term) if place else term
        if entry.op == "reduce":
            return self.fold(entry.attr, entry.source[at])
        rows, columns = entry.operands
        row = entry.source[rows[at]]
        column = self.scalar(int(columns[at]))
        return build.lookup(row, column, entry.kind) if entry.op == "lookup" else self.pull(row, column)

    def _apply(self, entry: TapeEntry, value_of: Callable[[np.ndarray], Node]) -> Node:
        first = value_of(entry.operands[0])
        if entry.op == "select" and first.is_const:  # The other side may be something that a reset discards.
            _, if_true, if_false = entry.operands
            return value_of(if_true if first.attr else if_false)
        args = [first, *map(value_of, entry.operands[1:])]
        self.build.origin = entry.origin
        return self.build(entry.op, *args, kind=entry.kind, attr=entry.attr)

    def _load(self, entry: TapeEntry, index: Node) -> Node:
        if entry.op == "shared":
            return self.build.input(
                "shared", entry.kind, entry.attr, dtype_interval(self.game.shared[entry.attr].dtype), index
            )
        interval = dtype_interval(self.game.fields[entry.attr].dtype)
        return self.build.input("read", entry.kind, Cell(entry.attr, WHOLE_FIELD), interval, index)

    def _source_of(self, ids: np.ndarray) -> np.ndarray:
        """For each id, the number of its entry on the tape, or `_CONSTANTS`."""
        return self._sources[np.searchsorted(self._starts, ids, "right") - 1]

    def _pull(self, ids: np.ndarray, index: Node) -> Node:
        """Picks the cheapest form that fits: a table, a load, a select among sources, or the operation itself."""
        build = self.build
        used = ids != UNUSED
        filled = _filled(ids, used)
        sources = self._source_of(filled)
        entry = self.tape.entry_of(int(filled[0]))
        if (sources == _CONSTANTS).all():
            return self._table(self._constants(filled), used, index, entry.kind)
        if (sources != sources[0]).any():
            return self._choose(ids, sources, index)
        at = filled - entry.start
        if entry.op == "shared":
            return self._load(entry, build.lookup(at, index, "int"))
        if entry.op == "state" and entry.size > MAX_SCALAR_FIELD:
            return self._from_memory(lambda place: self._load(entry, place), entry.size, at, used, index)
        if entry.op == "scan" and entry.source is not None and np.ptp(at // entry.attr) == 0:
            with suppress(_NoLoop):
                sums = self._temp(entry.source[at[0] // entry.attr], "add")
                return self._from_memory(partial(self._element, sums), entry.attr, at % entry.attr, used, index)
        if not entry.operands or (len(ids) <= MAX_SCALAR_FIELD and not index.varying):
            return self._choose(ids, ids, index)
        in_order = index.op == "cell" and len(ids) == entry.size and (at == np.arange(len(at)))[used].all()
        temp = None if in_order else self._temp_if_costly(entry, index)
        if temp is not None:
            return self._from_memory(partial(self._element, temp), entry.size, at, used, index)
        if entry.source is None:
            return self._apply(entry, lambda operand: self.pull(np.where(used, operand[at], UNUSED), index))

        # Rows vary fastest in the table, so that a loop over one level of a bank reads consecutive elements.
        present, rows = np.unique(entry.operands[0][at], return_inverse=True)
        table = entry.source[present].T.ravel()
        column = self.pull(entry.operands[1][at], index)
        place = build("add", build("mul", column, len(present)), build.lookup(rows, index, "int"))
        return build.lookup(table, place, entry.kind) if entry.op == "lookup" else self.pull(table, place)

    def _table(self, values: np.ndarray, used: np.ndarray, index: Node, kind: Kind) -> Node:
        """`values[index]`. Integers that count upwards need no table."""
        places = np.arange(len(values))
        if kind == "int" and np.ptp((values - places)[used]) == 0:
            return self.build("add", index, int((values - places)[used][0]))
        return self.build.lookup(values, index, kind)

    def _temp(self, ids: np.ndarray, fold: str | None) -> Node:
        return self.build("temp", self.pull(ids, self.build.cell(len(ids))), attr=(fold, len(ids)))

    def _element(self, temp: Node, index: Node) -> Node:
        return temp if temp.is_const else self.build("element", index, temp, kind=temp.kind)

    def _temp_if_costly(self, entry: TapeEntry, index: Node) -> Node | None:
        """A temp with all of the entry's elements, if that is cheaper than computing each where it is read."""
        if entry.size <= MAX_SCALAR_FIELD:
            return None
        try:
            temp = self._temp(entry.start + np.arange(entry.size), None)
        except _NoLoop:
            return None
        body = list(walk(temp.args, lambda node: not node.varying))
        # One element alone is far cheaper than a loop, unless it is made from its neighbours in another temp.
        wanted = index.varying or any(node.op == "element" for node in body)
        return temp if wanted and cost(body) > _MAX_REPEATED_COST else None

    def _from_memory(
        self, load: Callable[[Node], Node], size: int, at: np.ndarray, used: np.ndarray, index: Node
    ) -> Node:
        """A padded or rolled grid is a few shifted copies of the array, and each of those is a plain load."""
        build = self.build
        shifts = at - np.arange(len(at))
        distinct = np.unique(shifts[used]).tolist()
        guarded = -distinct[0] <= guard_elements(size) and distinct[-1] + len(at) <= size + guard_elements(size)
        if index.op != "cell" or len(distinct) > _MAX_SHIFTS or not guarded:
            return load(build.lookup(at, index, "int"))
        result = load(build("add", index, distinct[0]))
        for shift in distinct[1:]:
            has_shift = build.lookup(shifts == shift, index, "bool")
            result = build("select", has_shift, load(build("add", index, shift)), result)
        return result

    def _constants(self, ids: np.ndarray) -> np.ndarray:
        entries = np.searchsorted(self._starts, ids, "right") - 1
        values = np.empty(len(ids), self.tape.entries[entries[0]].attr.values.dtype)
        for number in np.unique(entries):
            entry = self.tape.entries[number]
            values[entries == number] = entry.attr.values[ids[entries == number] - entry.start]
        return values

    def _choose(self, ids: np.ndarray, groups: np.ndarray, index: Node) -> Node:
        """A chain of selects, with one link for each group of elements."""
        used = ids != UNUSED
        labels, sizes = np.unique(groups[used], return_counts=True)
        if index.varying and len(labels) > max(_MAX_LOOP_CHOICES, len(ids) // (2 * _MAX_LOOP_CHOICES)):
            raise _NoLoop
        if len(labels) > max(4, len(ids) // 2):
            return self._tree(_filled(ids, used), index)
        result = None
        for label in labels[np.argsort(-sizes, kind="stable")]:
            members = (groups == label) & used
            value = self.pull(np.where(members, ids, UNUSED), index)
            chosen = self.build.lookup(members, index, "bool")
            result = value if result is None else self.build("select", chosen, value, result)
        assert result is not None
        return result

    def _tree(self, ids: np.ndarray, index: Node) -> Node:
        """One level of selects for each bit of the index, which needs far fewer tests than a chain."""
        build = self.build
        values = [self.scalar(element) for element in ids[: max(0, index.interval[1]) + 1].tolist()]
        bit = 1
        while len(values) > 1:
            odd = build("ne", build("and", index, bit), 0)
            pairs = zip_longest(values[::2], values[1::2])
            values = [build("select", odd, high or low, low) for low, high in pairs]
            bit *= 2
        return values[0]

    def _loop_at(self, ids: np.ndarray, sources: np.ndarray, start: int) -> Write | None:
        """The longest loop from `start`, with one value for each channel if the last axis is short."""
        rest = sources[start:]
        longest = None  # The length of the longest run that repeats, and the fewest channels that give it.
        for channels in range(1, min(_MAX_CHANNELS, len(rest) // MIN_LOOP) + 1):
            repeats = np.append(rest[channels:] == rest[:-channels], False)
            count = (int(repeats.argmin()) + channels) // channels
            if count >= MIN_LOOP and (longest is None or count * channels > longest[0]):
                longest = (count * channels, channels)
        attempts = []
        # A grid with a few cells or a border set apart is still best done as one loop.
        if start == 0 and (longest is None or longest[0] < min(len(ids) // 4, 2 * MAX_SCALAR_FIELD)):
            attempts.append((len(ids), 1))
        if longest is not None:
            attempts.append(longest)
        for length, channels in attempts:
            part = ids[start : start + length].reshape(-1, channels)
            try:
                cell = self.build.cell(len(part))
                return Write(tuple(self.pull(column.copy(), cell) for column in part.T), start, len(part))
            except _NoLoop:
                continue
        return None


def _filled(values: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Unused entries take the next used one's value."""
    (places,) = used.nonzero()
    return values[places[np.minimum(np.searchsorted(places, np.arange(len(values))), len(places) - 1)]]


class _ChangedPlaces:
    """Finds the few positions that a write such as `grid[rows, y, x] = 1` can change, so the rest are not rewritten."""

    def __init__(self, field: str, cell: Node) -> None:
        self.field = field
        self.cell = cell
        self._known: dict[Node, list[Node] | None] = {}

    def of(self, value: Node) -> list[Node] | None:
        """The only positions at which `value` can differ from the field's old content. None if any can."""
        if value not in self._known:
            self._known[value] = self._find(value)
        return self._known[value]

    def _find(self, value: Node) -> list[Node] | None:
        if value.op == "read" and value.attr == Cell(self.field, WHOLE_FIELD) and value.args == (self.cell,):
            return []
        if value.op == "select":
            condition, if_true, if_false = value.args
            return self._of_select(_only_at(condition, self.cell), if_true, if_false)
        if value.kind != "bool" or value.op not in ("and", "or"):
            return None
        # A select of bools simplifies to `old | hit` or to `old & ~hit`.
        places = None
        for gate, old in (value.args, value.args[::-1]):
            negated = gate.op == "not"
            if negated == (value.op == "and") and not places:
                at = _only_at(gate.args[0] if negated else gate, self.cell)
                if at is not None:
                    places = self._of_select(at, old, old)
        return places

    def _of_select(self, at: Node | None, if_true: Node, if_false: Node) -> list[Node] | None:
        """`at` is the one position where the select's condition can be true, if there is such a one."""
        first = self.of(if_true) if at is None else [at]
        second = self.of(if_false)
        return None if first is None or second is None else list(dict.fromkeys(first + second))


def _only_at(condition: Node, cell: Node) -> Node | None:
    """The one position at which `condition` can be true."""
    for node in walk([condition], lambda node: node.op not in ("and", "eq") or node.kind != "bool"):
        if node.op == "eq" and cell in node.args:
            left, right = node.args
            other = right if left is cell else left
            if not other.varying:
                return other
    return None


def scalar_cells(lowering: Lowering, state: Mapping[str, np.ndarray]) -> dict[Cell, Node]:
    """The new value of each element of the small fields."""
    return {
        Cell(field, at): lowering.scalar(element)
        for field, ids in state.items()
        if len(ids) <= MAX_SCALAR_FIELD
        for at, element in enumerate(ids.tolist())
    }
