"""Stores vectors that hold one column each into row-major outputs and arrays."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from simulacrum.contract.interface import TensorSpec
from simulacrum.fuser.ir.nodes import Routine, Write

from ..scope import dense_writes_need_staging, loop_inputs, stored_type
from .code import Function, Operand, vector_type
from .rows import Block, CpuRows

_GROUP = 8


def store_output(rows: CpuRows, pointers: Sequence[str], spec: TensorSpec, writes: Sequence[Write]) -> None:
    """The same values go to every pointer."""
    code, type = rows.code, stored_type(spec.dtype)

    def starts(lane: Operand, column: int) -> list[str]:
        offset = code.i64("add", code.i64("mul", rows.output_row(lane), spec.size), column)
        return [code.offset(pointer, type, offset) for pointer in pointers]

    for write in writes:
        if write.count > 1:
            rows.spill(loop_inputs(write.values))
            with code.loop(0, rows.live) as lane:
                _store_loop(rows, lane, starts(lane, write.start), type, write)
            continue
        columns = [rows.value(value, type).text for value in write.values]
        per_word = 4 // spec.dtype.itemsize
        whole_row = len(columns) == spec.size
        if per_word < 2 or len(columns) < per_word or rows.lanes < _GROUP:
            _store_columns(rows, partial(starts, column=write.start), type, columns, whole_row)
            continue
        # Transposing narrow values costs as much as wide ones, so they go as words. The last may overlap the others.
        spare = len(columns) % per_word
        words = [
            _as_words(code, type, rows.lanes, columns[at : at + per_word])
            for at in range(0, len(columns) - spare, per_word)
        ]
        _store_columns(rows, partial(starts, column=write.start), "i32", words, whole_row and not spare)
        if spare:
            last = _as_words(code, type, rows.lanes, columns[-per_word:])
            _store_columns(rows, partial(starts, column=write.start + len(columns) - per_word), "i32", [last], False)


def _as_words(code: Function, type: str, lanes: int, columns: Sequence[str]) -> str:
    """Each lane's values, side by side in an i32."""
    while len(columns) > 1:
        picks = [lane + half for lane in range(lanes) for half in (0, lanes)]
        wider = f"i{2 * int(type[1:])}"
        pairs = (code.shuffle(type, lanes, columns[at], columns[at + 1], picks) for at in range(0, len(columns), 2))
        columns = [
            code(f"bitcast {vector_type(type, 2 * lanes)} {pair} to {vector_type(wider, lanes)}") for pair in pairs
        ]
        type = wider
    return columns[0]


def _store_columns(
    rows: CpuRows, starts: Callable[[Operand], list[str]], type: str, columns: Sequence[str], whole_row: bool
) -> None:
    code = rows.code
    if isinstance(rows, Block) and whole_row and len(columns) <= _GROUP:
        _store_interleaved(code, starts(0), type, rows.lanes, columns)
    elif not isinstance(rows, Block) or min(rows.lanes, len(columns)) <= _GROUP:
        for first in reversed(range(0, rows.lanes, _GROUP)):
            group = min(_GROUP, rows.lanes)
            parts = [code.part(type, rows.lanes, column, first, group) for column in columns]
            _store_transposed(code, [starts(first + lane) for lane in range(group)], type, parts)
    else:  # A loop over groups keeps the code, and so the compile time, small.
        planes = {x: code.variable(rows.vector(type), x) for x in dict.fromkeys(columns) if not x.startswith("splat")}
        with code.loop(0, rows.live, _GROUP) as at:
            loaded = {k: code.load(vector_type(type, _GROUP), code.offset(v, type, at)) for k, v in planes.items()}
            targets = [starts(code.i64("add", at, lane)) for lane in range(_GROUP)]
            _store_transposed(code, targets, type, [loaded.get(column, column) for column in columns])


def store_arrays(rows: CpuRows, routine: Routine) -> None:
    code, layout = rows.code, rows.plan.layout
    changed = [(layout.arrays[field], writes) for field, writes in routine.arrays.items() if writes]
    if not changed:
        return
    rows.spill(loop_inputs(root for _, writes in changed for write in writes for root in write.roots()))
    staging = dense_writes_need_staging(routine)
    with code.loop(0, rows.live) as lane:
        staged = []
        for array, writes in sorted(changed, key=lambda item: item[1][0].at is not None):
            type, row = stored_type(array.dtype), rows.row_of(array, lane)
            if staging and writes[0].at is None:
                staged.append((row, code.stack(type, array.size), array.size * array.dtype.itemsize))
                row = staged[-1][1]
            for write in writes:
                start = code.offset(row, type, rows.scalar(write.at, lane, "i64") if write.at else write.start)
                if write.count > 1:
                    _store_loop(rows, lane, [start], type, write)
                else:
                    for at, value in enumerate(write.values):
                        code.store(type, rows.scalar(value, lane, type), code.offset(start, type, at))
        for copy in staged:
            code.copy(*copy)


def _store_loop(rows: CpuRows, lane: str, starts: Sequence[str], type: str, write: Write) -> None:
    code = rows.code
    with rows.cells(lane, write.count) as cells:
        columns = [cells.value(value, type).text for value in write.values]
        offset = code.i64("mul", cells.first, len(columns))
        _store_interleaved(code, [code.offset(start, type, offset) for start in starts], type, cells.lanes, columns)


def _store_interleaved(code: Function, starts: Sequence[str], type: str, lanes: int, columns: Sequence[str]) -> None:
    width = len(columns)
    group = lanes if width == 1 else min(_GROUP, lanes)
    for first in range(0, lanes, group):
        parts = [code.part(type, lanes, column, first, group) for column in columns]
        if math.gcd(width, group) == 1 and width > 1:
            vectors, size = _permute_and_blend(code, type, group, parts), group
        else:
            size = group * width
            picks = [at % width * group + at // width for at in range(size)]
            padded = group * 2 ** (width - 1).bit_length()
            vectors = [code.shuffle(type, padded, code.joined(type, group, parts), "poison", picks)]
        for start in starts:
            for at, vector in enumerate(vectors):
                code.store(vector_type(type, size), vector, code.offset(start, type, first * width + at * size))


def _permute_and_blend(code: Function, type: str, lanes: int, columns: Sequence[str]) -> list[str]:
    """With an odd width, one permute puts all of a column's values in their final lanes, and blends do the rest."""
    width = len(columns)
    placed = []
    for at, column in enumerate(columns):
        row_in_lane = {(row * width + at) % lanes: row for row in range(lanes)}
        permuted = code.shuffle(type, lanes, column, "poison", [row_in_lane[lane] for lane in range(lanes)])
        placed.append(_opaque(code, type, lanes, permuted))
    vectors = []
    for first in range(0, lanes * width, lanes):
        vector = placed[0]
        for at in range(1, width):
            picks = [lanes + lane if (first + lane) % width == at else lane for lane in range(lanes)]
            vector = code.shuffle(type, lanes, vector, placed[at], picks)
        vectors.append(vector)
    return vectors


def _opaque(code: Function, type: str, lanes: int, vector: str) -> str:
    """Keeps LLVM from merging a permute into the blends that use it, which would multiply the permutes."""
    if type[0] != "f":
        return vector
    name = vector_type(type, lanes)
    return code.intrinsic(f"llvm.arithmetic.fence.v{lanes}{type}", name, (name, vector))


def _store_transposed(code: Function, starts: Sequence[Sequence[str]], type: str, columns: Sequence[str]) -> None:
    """`starts` has each lane's addresses. The last square of columns overlaps the one before it."""
    lanes = len(starts)
    side = min(lanes, 2 ** (len(columns).bit_length() - 1))
    for first in sorted({min(at, len(columns) - side) for at in range(0, len(columns), side)}):
        vectors = _transposed(code, type, lanes, columns[first : first + side])
        for lane, pointers in reversed(list(enumerate(starts))):
            row = code.part(type, lanes, vectors[lane % side], lane // side * side, side)
            for pointer in pointers:
                code.store(vector_type(type, side), row, code.offset(pointer, type, first))


def _transposed(code: Function, type: str, lanes: int, columns: Sequence[str]) -> list[str]:
    """Transposes each square of as many lanes as there are columns, swapping ever larger sub-squares."""
    vectors = list(columns)
    size = 1
    while size < len(vectors):
        low = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        high = [pick + size for pick in low]
        for at in range(len(vectors)):
            if not at & size:
                first, second = vectors[at], vectors[at + size]
                vectors[at] = code.shuffle(type, lanes, first, second, low)
                vectors[at + size] = code.shuffle(type, lanes, first, second, high)
        size *= 2
    return vectors
