"""A record of what traced rules compute, one entry for each whole-tensor operation.

Every element of an entry has an id. A traced tensor holds handles: an id, tagged with the row of the
batch that the value belongs to. Rows that compute the same thing get the same ids, so comparing them
shows that instances are treated alike, and clashing tags show that two were mixed.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simulacrum.errors import RowsInteract, TooLarge
from simulacrum.fuser.ir.nodes import (
    COMPARISONS,
    MAX_SCALAR_FIELD,
    NUMPY_TYPES,
    ConstantTable,
    Interval,
    Kind,
    is_float,
)
from simulacrum.fuser.tracing.origins import current_line, refusal

TAGS = 32  # A handle is id * TAGS + tag. Tag 0 belongs to no row, and row r has tag r + 1.
MAX_OPERATIONS = 30_000
MAX_ELEMENTS = 2**18
_TOO_LARGE_ADVICE = "Keep large fields whole and index them, and avoid Python loops over their cells"


@dataclass(eq=False)
class TapeEntry:
    """`op` is an IR operation applied elementwise to `operands`, or one of:

    | const, state, action, shared | the elements of `attr`: a `ConstantTable`, or the thing with that name |
    | hidden | something left over from an earlier call, which `attr` names |
    | lookup, gather | `source[operands[0], the value of operands[1]]`, from a `ConstantTable` or from ids |
    | reduce | each row of `source`, folded with the operation `attr` |
    | scan | the running sums of each row of `source` |
    """

    op: str
    kind: Kind
    size: int
    attr: Any = None
    operands: tuple[np.ndarray, ...] = ()
    source: np.ndarray | None = None
    start: int = 0
    origin: str = ""


def distinct(columns: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """The distinct tuples among equal-length columns, in order of first appearance, and which each position has."""
    order = np.lexsort(columns)
    fresh = np.ones(len(order), bool)
    fresh[1:] = np.logical_or.reduce([column[order[1:]] != column[order[:-1]] for column in columns])
    firsts = order[fresh]
    ranked = np.sort(firsts)
    which = np.empty(len(order), np.int64)
    which[order] = np.searchsorted(ranked, firsts)[np.cumsum(fresh) - 1]
    return [column[ranked] for column in columns], which


def distinct_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `distinct`, for long rows, in order of first appearance."""
    seen: dict[bytes, int] = {}
    which = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in matrix], np.int64)
    return matrix[np.unique(which, return_index=True)[1]], which


class Tape:
    """The entries, interned, so that the same computation always has the same ids."""

    def __init__(self) -> None:
        self.entries: list[TapeEntry] = []
        self.starts: list[int] = []
        self._interned: dict[tuple[Any, ...], TapeEntry] = {}
        self._end = 1  # Id 0 is left free, for padding.
        # The line that first took rows out of order. Any mixing of rows that is found later began there.
        self.reordering_line = ""

    def entry_of(self, element: int) -> TapeEntry:
        return self.entries[bisect_right(self.starts, element) - 1]

    def record(self, entry: TapeEntry) -> int:
        """The id of the entry's first element."""
        arrays = list(entry.operands)
        if entry.source is not None:
            arrays.append(entry.source)
        key = (entry.op, entry.kind, entry.size, entry.attr, *(array.tobytes() for array in arrays))
        if key not in self._interned:
            if len(self.entries) > MAX_OPERATIONS or entry.size > MAX_ELEMENTS:
                raise too_large()
            entry.start = self._end
            entry.origin = current_line()
            self._end += entry.size
            self.entries.append(entry)
            self.starts.append(entry.start)
            self._interned[key] = entry
        return self._interned[key].start

    def input(self, op: str, kind: Kind, name: str | None, shape: Sequence[int], rows: int | None) -> "Cells":
        """An input with this shape for each of `rows` rows, or one that all rows share if that is None."""
        size = int(np.prod(shape))
        handles = (self.record(TapeEntry(op, kind, size, name)) + np.arange(size).reshape(shape)) * TAGS
        if rows is not None:
            handles = handles + np.arange(1, rows + 1).reshape(-1, *[1] * len(shape))
        return Cells(self, np.asarray(handles), kind)

    def const(self, values: ArrayLike, kind: Kind) -> "Cells":
        with np.errstate(over="ignore"):
            values = np.asarray(values).astype(NUMPY_TYPES[kind])
        if values.ndim == 0:
            start = self.record(TapeEntry("const", kind, 1, ConstantTable(values)))
            return Cells(self, np.asarray(start * TAGS), kind)
        bits, which = np.unique(values.reshape(-1).view(f"u{values.itemsize}"), return_inverse=True)
        start = self.record(TapeEntry("const", kind, len(bits), ConstantTable(bits.view(values.dtype))))
        return Cells(self, ((start + which) * TAGS).reshape(values.shape), kind)

    def apply(
        self, op: str, *operands: "Operand", kind: Kind | None = None, attr: int | Interval | None = None
    ) -> "Cells":
        """An IR operation, with broadcasting. Numbers take the kind of the other operands."""
        values = operands[1:] if op == "select" else operands
        like = next(x.kind for x in values if isinstance(x, Cells))
        cells = [x if isinstance(x, Cells) else self.const(x, like) for x in operands]
        handles = np.stack(np.broadcast_arrays(*(x.handles for x in cells)), -1)
        kind = kind or ("bool" if op in COMPARISONS else like)
        if handles.size > MAX_ELEMENTS * TAGS:
            raise too_large()
        tags = self.common_tags(handles)
        ids, which = distinct(list(handles.reshape(-1, len(cells)).T // TAGS))
        start = self.record(TapeEntry(op, kind, len(ids[0]), attr, tuple(ids)))
        return Cells(self, np.asarray((start + which.reshape(tags.shape)) * TAGS + tags), kind)

    def fold(self, op: str, terms: "Cells") -> "Cells":
        """Reduce the last axis with an integer or bool operation, whose order does not matter."""
        count = terms.shape[-1]
        tags = self.common_tags(terms.handles)
        if count <= MAX_SCALAR_FIELD or op == "mul":
            total = terms[..., 0]
            for at in range(1, count):
                total = self.apply(op, total, terms[..., at])
            return total
        rows, which = distinct_rows(terms.handles.reshape(-1, count) // TAGS)
        start = self.record(TapeEntry("reduce", terms.kind, len(rows), op, source=rows))
        return Cells(self, np.asarray((start + which.reshape(tags.shape)) * TAGS + tags), terms.kind)

    def running_sums(self, terms: "Cells") -> "Cells":
        """Of integers, along a long last axis."""
        count = terms.shape[-1]
        tags = self.common_tags(terms.handles)
        rows, which = distinct_rows(terms.handles.reshape(-1, count) // TAGS)
        start = self.record(TapeEntry("scan", "int", rows.size, count, source=rows))
        ids = start + which.reshape(*tags.shape, 1) * count + np.arange(count)
        return Cells(self, ids * TAGS + np.asarray(tags)[..., None], "int")

    def gather(self, source: "Cells | np.ndarray", kind: Kind, rows: np.ndarray, columns: "Cells") -> "Cells":
        """`source[rows, columns]`, where only the columns depend on state."""
        used, rows = np.unique(rows, return_inverse=True)
        rows, picked = np.broadcast_arrays(rows, columns.handles)
        if isinstance(source, Cells):
            op = "gather"
            handles = source.handles[used]
            tags = self.common_tags(np.stack([self.common_tags(handles)[rows], picked], -1))
            matrix, renumbered = distinct_rows(handles // TAGS)
        else:
            op = "lookup"
            tags = picked % TAGS
            matrix, renumbered = distinct_rows(source[used].astype(NUMPY_TYPES[kind]))
        operands, which = distinct([renumbered[rows].reshape(-1), picked.reshape(-1) // TAGS])
        entry = TapeEntry(op, kind, len(operands[0]), matrix.shape, tuple(operands), matrix)
        return Cells(self, np.asarray((self.record(entry) + which.reshape(tags.shape)) * TAGS + tags), kind)

    def common_tags(self, handles: np.ndarray) -> np.ndarray:
        """The tag of the one row that the values along the last axis belong to. Raises if they belong to several."""
        tags = handles % TAGS
        common = tags.max(-1)
        if ((tags != 0) & (tags != common[..., None])).any():
            raise self.mixing()
        return common

    def mixing(self, line: str = "") -> Exception:
        return refusal(
            "this mixes instances: one row's result depends on another row. Reduce, index and roll along the "
            "other axes only, and lift a [N] tensor with x[:, None] before it meets [N, K]",
            self.reordering_line or line,
            RowsInteract,
        )


def too_large(line: str = "") -> Exception:
    return refusal(
        f"the rules are too large to fuse: the limits are {MAX_OPERATIONS:,} operations an instance and "
        f"{MAX_ELEMENTS:,} elements in one instance's tensor. {_TOO_LARGE_ADVICE}",
        line,
        TooLarge,
    )


def _binary(op: str) -> Callable[["Cells", "Operand"], "Cells"]:
    return lambda self, other: self.tape.apply(op, self, other)


def _reflected(op: str) -> Callable[["Cells", "Operand"], "Cells"]:
    return lambda self, other: self.tape.apply(op, other, self)


@dataclass(frozen=True, eq=False)
class Cells:
    """A traced tensor's contents. Its operators record IR operations, with no type promotion."""

    tape: Tape
    handles: np.ndarray
    kind: Kind

    __array_ufunc__ = None  # Makes NumPy leave `array < cells` to the operators below.
    __add__ = _binary("add")
    __sub__ = _binary("sub")
    __rsub__ = _reflected("sub")
    __mul__ = _binary("mul")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lt__ = _binary("lt")
    __le__ = _binary("le")
    __gt__ = _reflected("lt")
    __ge__ = _reflected("le")
    eq = _binary("eq")
    ne = _binary("ne")
    min = _binary("min")
    max = _binary("max")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.handles.shape

    def __invert__(self) -> "Cells":
        return self.op("not")

    def __neg__(self) -> "Cells":
        return self.op("neg") if is_float(self.kind) else 0 - self

    def __getitem__(self, index: Any) -> "Cells":
        return self.arranged(self.handles[index])

    def with_trailing_axes(self, count: int) -> "Cells":
        return self.arranged(self.handles.reshape(self.shape + (1,) * count))

    def arranged(self, handles: ArrayLike) -> "Cells":
        """Cells of the same kind with these handles. Moving elements about records nothing on the tape."""
        return Cells(self.tape, np.asarray(handles), self.kind)

    def op(
        self, name: str, *others: "Operand", kind: Kind | None = None, attr: int | Interval | None = None
    ) -> "Cells":
        return self.tape.apply(name, self, *others, kind=kind, attr=attr)

    def where(self, chosen: "Operand", otherwise: "Operand") -> "Cells":
        """`torch.where`, with these cells as the condition."""
        return self.tape.apply("select", self, chosen, otherwise)


Operand = Cells | np.ndarray | float


def stack(parts: Sequence[Cells]) -> Cells:
    """Along a new last axis."""
    return parts[0].arranged(np.stack(np.broadcast_arrays(*(part.handles for part in parts)), -1))
