"""Scopes for the rows `i` of a block, and for loops over their cells; and the stores from them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from simulacrum.contract.interface import TensorSpec
from simulacrum.fuser.ir.nodes import LOOPS, Node, Write
from simulacrum.fuser.passes.layout import MemoryArray, Word
from simulacrum.fuser.passes.plan import Plan

from ..scope import Value, has_rows, loop_inputs, stored_type
from .ops import Source, TritonScope, triton_type

CELLS_IN_A_TILE = 2048
NARROW_ROW = 8
_JOINED_COLUMNS = 32
_FOLDS = {"add": "sum", "or": "max", "and": "min", "min": "min", "max": "max"}


def pointer_to(name: str) -> str:
    return name.upper()


def _load(pointers: str, masks: Sequence[str]) -> str:
    return f"tl.load({pointers}, mask={' & '.join(masks)}, other=0)" if masks else f"tl.load({pointers})"


def _within_row(scope: TritonScope, array: MemoryArray, node: Node) -> list[str]:
    """Masks for a shifted load, whose unused ends lie in the next row. Another block may be writing that one."""
    low, high = node.args[0].interval
    index = scope.tensor(scope.value(node.args[0]))
    masks = []
    if has_rows(node) and low < 0:
        masks.append(f"({index} >= 0)")
    if has_rows(node) and high >= array.size:
        masks.append(f"({index} < {array.size})")
    return masks


def _loaded(array: MemoryArray, expression: str) -> Value:
    type = stored_type(array.dtype)
    return Value(expression + (".to(tl.int8)" if array.dtype in (torch.bool, torch.uint8) else ""), type)


class GpuRows(TritonScope):
    """`i` has the rows' places in the block, and `live` says which are real."""

    def __init__(self, plan: Plan, source: Source, lanes: int, whole_block: bool, store_run: int) -> None:
        super().__init__(plan, source, [lanes])
        self.lanes = lanes
        self.whole_block = whole_block
        self.store_run = store_run
        self.actions: list[Value] = []

    def word_pointer(self, word: Word) -> str:
        return f"{pointer_to(word.bank)} + {word.plane * self.plan.layout.lanes} + i"

    def load_word(self, word: Word) -> Value:
        type = f"i{self.plan.layout.banks[word.bank].bits}"
        return Value(self.source.assign(_load(self.word_pointer(word), self.own_rows()), "word"), type)

    def load(self, array: MemoryArray, node: Node) -> Value:
        start = f"i * {array.size}" if has_rows(node) else "0 * i"
        place = f"{pointer_to(array.name)} + {start} + {self.value(node.args[0]).text}"
        return _loaded(array, _load(place, [*self.own_rows(), *_within_row(self, array, node)]))

    def own_rows(self) -> list[str]:
        """The mask for loads. An idle lane of a reset points at row 0, which another lane may be writing."""
        return [] if self.whole_block else ["live"]

    def special(self, node: Node) -> Value:
        if node.op == "action":
            return self.actions[node.attr]
        if node.op not in LOOPS:
            return Value(node.op, "i1")
        self.prepare(node.args)
        return self._fill_temp(node) if node.op == "temp" else self._reduce(node)

    def _fill_temp(self, node: Node) -> Value:
        source, type = self.source, self.type_of(node)
        fold, count = node.attr
        pointer = pointer_to(self.plan.array_of(node).name)
        if fold:
            carry = source.assign(f"tl.zeros([{self.lanes}], {triton_type(type)})", "carry")
        with self.cells(count) as cells:
            values = cells.value(node.args[0], "i32" if type == "i1" else type).text
            if fold:
                terms = source.assign(cells.whole(Value(values, type)), "terms")
                values = source.assign(f"tl.cumsum({terms}, 1) + {carry}[:, None]", "sums")
                source(f"{carry} += tl.sum({terms}, 1)")
            place = f"{pointer} + i[:, None] * {count} + {cells.cell}"
            source(f"tl.store({place}, {values}, mask=live[:, None] & {cells.inside})")
        source("tl.debug_barrier()  # Other threads read what was just written.")
        return Value(pointer, type)

    def _reduce(self, node: Node) -> Value:
        fold, count = node.attr
        body = node.args[0]
        type = max("i32", self.type_of(node), self.type_of(body), key=lambda type: int(type[1:]))
        lowest, highest = body.interval
        neutral = self.constant({"add": 0, "or": lowest, "max": lowest, "and": highest, "min": highest}[fold], type)
        total = self.source.assign(
            f"tl.broadcast_to({self.tensor(neutral)}, {[self.lanes, self._chunk(count)]})", "total"
        )
        with self.cells(count) as cells:
            term = cells.apply("select", Value(cells.inside, "i1"), cells.value(body, type), neutral)
            self.source(f"{total} = {cells.apply(fold, Value(total, type), term).text}")
        result = Value(f"tl.{_FOLDS[fold]}({total}, 1)", type)
        return self._with("ne", result, 0) if node.kind == "bool" else result

    def prepare(self, roots: Sequence[Node]) -> None:
        """Emit what loops over these roots need from outside, since a loop's own variables end with it."""
        for node in loop_inputs(roots):
            self.value(node)

    @contextmanager
    def cells(self, count: int) -> Iterator["GpuCellLoop"]:
        chunk = self._chunk(count)
        start = f"start{len(self.source.lines)}"
        with self.source.indented(f"for {start} in range(0, {count}, {chunk}):"):
            cell = self.source.assign(f"{start} + tl.arange(0, {chunk})[None, :]", "cell")
            yield GpuCellLoop(self, chunk, cell, self.source.assign(f"{cell} < {count}", "inside"))

    def store(self, pointers: Sequence[str], spec: TensorSpec, writes: Sequence[Write], mask: str = "live") -> None:
        """Fill rows of this spec, the same at every pointer."""
        source, type = self.source, stored_type(spec.dtype)
        # Triton converts on a store. Until then small integers stay 32 bits wide, as joins want.
        type = "i32" if type in ("i8", "i16") else type
        for write in writes:
            self.prepare(write.roots())
            offset = f" + {write.start}" if write.start else ""
            starts = [f"{pointer} + i * {spec.size}{offset}" for pointer in pointers]
            if write.at is not None:
                place, value = self.value(write.at).text, self.value(write.values[0], type).text
                source(f"tl.store({starts[0]} + {place}, {value}, mask={mask})")
            elif write.count > 1:
                self._store_loop(starts, type, write, mask)
            else:
                columns = [self.whole(self.value(value, type)) for value in write.values]
                if self.whole_block and mask == "live" and len(columns) == spec.size <= NARROW_ROW:
                    self._store_block(pointers, columns)
                elif len(columns) > NARROW_ROW:
                    self._store_tiles(starts, columns, mask)
                else:
                    for start in starts:
                        source(f"store_strided({start}, ({', '.join(columns)},), {mask})")

    def copy(self, target: str, origin: str, size: int, mask: str) -> None:
        with self.cells(size) as cells:
            place, inside = f"i[:, None] * {size} + {cells.cell}", f"{mask}[:, None] & {cells.inside}"
            self.source(f"tl.store({target} + {place}, tl.load({origin} + {place}, mask={inside}), mask={inside})")

    def _chunk(self, count: int) -> int:
        return max(16, min(CELLS_IN_A_TILE // self.lanes, 2 ** (count - 1).bit_length() // 2))

    def _store_block(self, pointers: Sequence[str], columns: Sequence[str]) -> None:
        rest = f"count, {self.lanes}, {self.store_run}"
        if len(columns) > 1:
            self.source(f"store_rows(({', '.join(pointers)},), ({', '.join(columns)}), {rest})")
        else:
            for pointer in pointers:
                self.source(f"store_column({pointer}, {columns[0]}, {rest})")

    def _store_tiles(self, starts: Sequence[str], columns: Sequence[str], mask: str) -> None:
        def joined(part: Sequence[str]) -> str:
            return part[0] if len(part) == 1 else f"tl.join({joined(part[::2])}, {joined(part[1::2])})"

        for first in range(0, len(columns), _JOINED_COLUMNS):
            part = list(columns[first : first + _JOINED_COLUMNS])
            width = 2 ** (len(part) - 1).bit_length()
            tile = joined(part + part[-1:] * (width - len(part)))
            tile = self.source.assign(f"tl.reshape({tile}, {[self.lanes, width]})", "tile")
            across = f"tl.arange(0, {width})[None, :]"
            inside = f"{mask}[:, None]"
            if width > len(part):
                inside += f" & ({across} < {len(part)})"
            for start in starts:
                self.source(f"tl.store(({start})[:, None] + {first} + {across}, {tile}, mask={inside})")

    def _store_loop(self, starts: Sequence[str], type: str, write: Write, mask: str) -> None:
        with self.cells(write.count) as cells:
            for channel, node in enumerate(write.values):
                value = cells.value(node, type).text
                place = cells.cell if len(write.values) == 1 else f"{cells.cell} * {len(write.values)} + {channel}"
                for start in starts:
                    self.source(
                        f"tl.store(({start})[:, None] + {place}, {value}, mask={mask}[:, None] & {cells.inside})"
                    )


class GpuCellLoop(TritonScope):
    """Tiles of [rows, cells]. Cells past the end are masked out of every load and store."""

    def __init__(self, rows: GpuRows, chunk: int, cell: str, inside: str) -> None:
        super().__init__(rows.plan, rows.source, [rows.lanes, chunk])
        self._rows = rows
        self.cell = cell
        self.inside = inside

    def special(self, node: Node) -> Value:
        if node.op == "cell":
            return Value(self.cell, "i32")
        outer = self._rows.value(node)
        return Value(f"{outer.text}[:, None]", outer.type)

    def load(self, array: MemoryArray, node: Node) -> Value:
        start = f" + i[:, None] * {array.size}" if has_rows(node) else ""
        place = f"{pointer_to(array.name)}{start} + {self.value(node.args[0]).text}"
        own_rows = [f"{mask}[:, None]" for mask in self._rows.own_rows() if has_rows(node)]
        return _loaded(array, _load(place, [self.inside, *own_rows, *_within_row(self, array, node)]))
