"""Scopes for a group of rows, with one row in each lane, and for loops over one row's cells."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from simulacrum.fuser.ir.nodes import Node, guard_elements
from simulacrum.fuser.passes.layout import MemoryArray, Word
from simulacrum.fuser.passes.plan import Plan

from ..scope import Value, has_rows, loop_inputs, stored_type
from .code import Function, Operand, scalar_type, vector_literal, vector_type
from .compile import Machine
from .ops import VectorScope

CELLS_AT_ONCE = 32
_DEINTERLEAVED_ACTIONS = 4


class CpuRows(VectorScope):
    """Only the first `live` lanes are real rows. The others hold safe values, and their results are dropped."""

    def __init__(self, plan: Plan, machine: Machine, code: Function, lanes: int, live: str) -> None:
        super().__init__(plan, machine, code, lanes, in_loop=False)
        self.live = live
        self._spilled: dict[Node, tuple[str, str]] = {}

    @abstractmethod
    def row(self, lane: Operand) -> str:
        """The lane's row in the batch."""

    @abstractmethod
    def output_row(self, lane: Operand) -> str:
        """The lane's row in the output pointers that this function was given."""

    @abstractmethod
    def store_word(self, word: Word, value: Value) -> None: ...

    def live_bits(self, flags: Node) -> str:
        real = self.code.i64("lshr", -1, self.code.i64("sub", 64, self.live))
        return self.code.i64("and", self.lane_bits(self.value(flags)), real)

    def row_of(self, array: MemoryArray, lane: Operand) -> str:
        start = self.code.i64("mul", self.row(lane), array.size)
        return self.code.offset(f"%{array.name}", stored_type(array.dtype), start)

    def start_of(self, array: MemoryArray, node: Node, lane: Operand) -> str:
        """The address of the element with index 0, for a node that loads."""
        if node.op == "element":  # Temps are on the stack, with a row for each lane.
            temp = self.value(node.args[1]).text
            return self.code.offset(temp, stored_type(array.dtype), self.code.i64("mul", lane, array.size))
        return self.row_of(array, lane) if node.op == "read" else f"%{array.name}"

    def load(self, array: MemoryArray, node: Node) -> Value:
        code, type, index = self.code, stored_type(array.dtype), node.args[0]
        if not has_rows(node) and index.is_const:
            return Value(
                code.splat(type, self.lanes, code.load(type, code.offset(f"%{array.name}", type, index.attr))),
                type,
            )
        if result := self.table_in_registers(array, node):
            return result
        self.spill([index])

        def element(lane: Operand) -> str:
            return code.load(type, code.offset(self.start_of(array, node, lane), type, self.scalar(index, lane, "i64")))

        return self.gather(type, element)

    def special(self, node: Node) -> Value:
        self.spill(loop_inputs(node.args))
        return self._fill_temp(node) if node.op == "temp" else self._reduce(node)

    def _fill_temp(self, node: Node) -> Value:
        code, array = self.code, self.plan.array_of(node)
        fold, count = node.attr
        type, guard = stored_type(array.dtype), guard_elements(count)
        temp = code.offset(code.zeroed_stack(type, self.lanes * count + 2 * guard), type, guard)
        with code.loop(0, self.live) as lane:
            row = code.offset(temp, type, code.i64("mul", lane, count))
            with self.cells(lane, count) as cells:
                values = cells.value(node.args[0], type)
                if fold:
                    values = cells.running_sums(values, row)
                code.store(cells.vector(type), values.text, code.offset(row, type, cells.first))
        return Value(temp, self.type_of(node))

    def _reduce(self, node: Node) -> Value:
        code, body = self.code, node.args[0]
        fold, count = node.attr
        type = self.type_of(node)
        stored = "i8" if type == "i1" else type
        plane = code.variable(self.vector(stored), self.constant(node.interval[0], stored).text)
        with code.loop(0, self.live) as lane:
            # Folds other than a sum may be in a narrower type than their terms only if they keep order.
            wide = max(type, self.type_of(body), key=lambda type: int(type[1:]))
            start = {"add": 0, "or": 0, "and": 1, "min": body.interval[1], "max": body.interval[0]}[fold]
            vector = vector_type(wide, cells_at_once(count))
            total = code.variable(vector, self.constant(start, wide).text)
            with self.cells(lane, count) as cells:
                term = cells.value(body, wide)
                if fold == "add":
                    term = cells.apply("select", cells.fresh(), term, cells.constant(0, wide))
                code.store(vector, cells.apply(fold, Value(code.load(vector, total), wide), term).text, total)
            reduction = {"min": "smin", "max": "smax"}.get(fold, fold)
            name = f"llvm.vector.reduce.{reduction}.v{cells.lanes}{wide}"
            result = code.intrinsic(name, wide, (vector, code.load(vector, total)))
            code.store(stored, _resized(code, result, wide, stored), code.offset(plane, stored, lane))
        return self.cast(Value(code.load(self.vector(stored), plane), stored), type)

    def spill(self, nodes: Iterable[Node]) -> None:
        """Put values on the stack, for loops over lanes to read. Call it outside those loops."""
        for node in nodes:
            if node.op == "temp":
                self.value(node)
            elif node not in self._spilled and not node.is_const:
                value = self.value(node, "i8" if node.kind == "bool" else None)
                self._spilled[node] = self.code.variable(self.vector(value.type), value.text), value.type

    def scalar(self, node: Node, lane: Operand, type: str) -> str:
        """One lane of a spilled value."""
        if node.is_const:
            return self._constant(node.attr, type).text.split()[-1][:-1]
        plane, stored = self._spilled[node]
        return _resized(self.code, self.code.load(stored, self.code.offset(plane, stored, lane)), stored, type)

    @contextmanager
    def cells(self, lane: str, count: int) -> Iterator["CpuCellLoop"]:
        """The last round overlaps the one before it, instead of running past the end."""
        lanes = cells_at_once(count)
        with self.code.loop(0, count, lanes) as unclamped:
            yield CpuCellLoop(self, lane, lanes, self.code.i64("smin", unclamped, count - lanes), unclamped)


def cells_at_once(count: int) -> int:
    return min(CELLS_AT_ONCE, 2 ** (count.bit_length() - 1))


def _resized(code: Function, scalar: str, type: str, to: str) -> str:
    if type == to:
        return scalar
    extend = "zext" if type == "i1" else "sext"
    instruction = "trunc" if int(to[1:]) < int(type[1:]) else extend
    return code(f"{instruction} {type} {scalar} to {to}")


class Block(CpuRows):
    """Consecutive rows that share one block of each bank."""

    def __init__(self, plan: Plan, machine: Machine, code: Function, first: str, offset: str, action_type: str) -> None:
        super().__init__(plan, machine, code, plan.layout.lanes, "%live")
        self._first = first
        self._offset = offset
        self._action_type = action_type

    def row(self, lane: Operand) -> str:
        return self.code.i64("add", self._first, lane)

    def output_row(self, lane: Operand) -> str:
        return self.code.i64("add", self._offset, lane)

    def load_word(self, word: Word) -> Value:
        type, pointer = word_pointer(self.code, self.plan, word, self._first)
        return Value(self.code.load(self.vector(type), pointer), type)

    def store_word(self, word: Word, value: Value) -> None:
        self.code.store(self.vector(value.type), value.text, word_pointer(self.code, self.plan, word, self._first)[1])

    def special(self, node: Node) -> Value:
        code = self.code
        if node.op == "chosen":
            return self._with(
                "ne", Value(code.load(self.vector("i8"), code.offset("%input", "i8", self._first)), "i8"), 0
            )
        if node.op != "action":
            return super().special(node)
        type, width = self._action_type, self.plan.game.actions.low.numel()
        start = code.offset("%input", type, code.i64("mul", self._first, width))
        places = range(node.attr, self.lanes * width, width)
        if width > _DEINTERLEAVED_ACTIONS:
            return Value(code.vector_of(type, [code.load(type, code.offset(start, type, at)) for at in places]), type)
        together = code.load(vector_type(type, self.lanes * width), start)
        return Value(code.shuffle(type, self.lanes * width, together, "poison", places), type)


def word_pointer(code: Function, plan: Plan, word: Word, first_row: str) -> tuple[str, str]:
    """The word's type, and its address in the block that starts at `first_row`."""
    bank = plan.layout.banks[word.bank]
    type = f"i{bank.bits}"
    block = code.offset(f"%{word.bank}", type, code.i64("mul", first_row, bank.planes))
    return type, code.offset(block, type, word.plane * plan.layout.lanes)


class Listed(CpuRows):
    """Rows named in a list of offsets from `%first`. Lanes past its end repeat the last row.

    Their results may be wrong, so stores go from the last lane to the first, and the real one wins.
    """

    def __init__(self, plan: Plan, machine: Machine, code: Function, lanes: int, live: str, listed: str) -> None:
        super().__init__(plan, machine, code, lanes, live)
        self._listed = listed
        self._rows: Sequence[str] = [self._load_row(lane) for lane in range(lanes)]

    def row(self, lane: Operand) -> str:
        return self._rows[lane] if isinstance(lane, int) else self._load_row(lane)

    output_row = row

    def load_word(self, word: Word) -> Value:
        type = f"i{self.plan.layout.banks[word.bank].bits}"
        return Value(self.code.vector_of(type, [self.code.load(type, at) for at in self._pointers(word)]), type)

    def store_word(self, word: Word, value: Value) -> None:
        for lane, pointer in reversed(list(enumerate(self._pointers(word)))):
            self.code.store(
                value.type,
                self.code(f"extractelement {self.vector(value.type)} {value.text}, i32 {lane}"),
                pointer,
            )

    def _load_row(self, lane: Operand) -> str:
        return self.code.i64("add", "%first", self.code.load("i64", self.code.offset(self._listed, "i64", lane)))

    def _pointers(self, word: Word) -> Iterator[str]:
        code, lanes, bank = self.code, self.plan.layout.lanes, self.plan.layout.banks[word.bank]
        type = f"i{bank.bits}"
        for row in self._rows:
            place = code.i64(
                "add",
                code.i64("mul", code.i64("and", row, -lanes), bank.planes),
                code.i64("and", row, lanes - 1),
            )
            yield code.offset(code.offset(f"%{word.bank}", type, place), type, word.plane * lanes)


class CpuCellLoop(VectorScope):
    """Consecutive cells of one row, from `first`."""

    def __init__(self, rows: CpuRows, lane: str, lanes: int, first: str, unclamped: str) -> None:
        super().__init__(rows.plan, rows.machine, rows.code, lanes, in_loop=True)
        self._rows = rows
        self._lane = lane
        self.first = first
        self._unclamped = unclamped

    def fresh(self) -> Value:
        """The lanes that an overlapping round has not done before."""
        repeated = self._splat(self.code.i64("sub", self._unclamped, self.first), "i8")
        return self.apply("le", repeated, Value(vector_literal(range(self.lanes), "i8"), "i8"))

    def running_sums(self, terms: Value, row: str) -> Value:
        """They carry on from the sum stored just before `first`, which also holds for an overlapping round."""
        code, type = self.code, terms.type
        for shift in (2**power for power in range(self.lanes.bit_length() - 1)):
            picks = [lane - shift if lane >= shift else self.lanes for lane in range(self.lanes)]
            terms = self.apply(
                "add", terms, Value(code.shuffle(type, self.lanes, terms.text, "zeroinitializer", picks), type)
            )
        before = code.load(type, code.offset(row, type, code.i64("sub", self.first, 1)))
        carry = code(f"select i1 {code.i64('icmp eq', self.first, 0)}, {type} 0, {type} {before}")
        return self.apply("add", terms, Value(code.splat(type, self.lanes, carry), type))

    def special(self, node: Node) -> Value:
        type = self.type_of(node)
        if node.op == "cell":
            return self.apply(
                "add", self._splat(self.first, type), Value(vector_literal(range(self.lanes), type), type)
            )
        return Value(self.code.splat(type, self.lanes, self._rows.scalar(node, self._lane, type)), type)

    def load(self, array: MemoryArray, node: Node) -> Value:
        code, type = self.code, stored_type(array.dtype)
        start = self._rows.start_of(array, node, self._lane)
        first = self._consecutive_from(node.args[0])
        if first is not None:
            return Value(code.load(self.vector(type), code.offset(start, type, first)), type)
        if result := self.table_in_registers(array, node):
            return result
        index = self.value(node.args[0])
        indices = code.variable(self.vector(index.type), index.text)

        def element(lane: Operand) -> str:
            place = code.load(index.type, code.offset(indices, index.type, lane))
            return code.load(type, code.offset(start, type, _resized(code, place, index.type, "i64")))

        return self.gather(type, element)

    def _consecutive_from(self, index: Node) -> str | None:
        """The first lane's index, if the other lanes' follow it one by one, so that a single load serves them all."""
        if index.op == "cell":
            return self.first
        if index.op == "add" and index.args[0].varying != index.args[1].varying:
            moving, fixed = index.args if index.args[0].varying else index.args[::-1]
            first = self._consecutive_from(moving)
            if first is not None:
                return self.code.i64("add", first, self._rows.scalar(fixed, self._lane, "i64"))
        return None

    def _splat(self, scalar: str, type: str) -> Value:
        return Value(self.code.splat(type, self.lanes, _resized(self.code, scalar, "i64", scalar_type(type))), type)
