"""A record of what traced rules compute, one entry for each whole-tensor operation.

Every element of an entry has an id. A traced tensor holds handles: an id, tagged with the row of the
batch that the value belongs to. Rows that compute the same thing get the same ids, so comparing them
shows that instances are treated alike, and clashing tags show that two were mixed.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from simulacrum.errors import RowsInteract, TooLarge
from simulacrum.fuser.ir.nodes import COMPARISONS, MAX_SCALAR_FIELD, NUMPY_TYPES, ConstantTable, Kind, is_float
from simulacrum.fuser.tracing.origins import current_line, refusal

TAGS = 32  # Tag 0 belongs to no row; row r has tag r + 1.
MAX_OPERATIONS = 30_000
MAX_ELEMENTS = 2**18
TOO_LARGE = "Keep large fields whole and index them, and avoid Python loops over their cells"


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
    def __init__(self) -> None:
        self.entries: list[TapeEntry] = []
        self.starts: list[int] = []
        self._interned: dict[tuple[Any, ...], TapeEntry] = {}
        self._end = 1  # Id 0 is left free, for padding.
        # Where rows were first rearranged. Any mixing found later began there.
        self.suspect = ""

    def entry_of(self, element: int) -> TapeEntry:
        return self.entries[bisect_right(self.starts, element) - 1]

    def record(self, entry: TapeEntry) -> int:
        """The id of the entry's first element."""
        arrays = (*entry.operands, *(() if entry.source is None else (entry.source,)))
        key = (entry.op, entry.kind, entry.size, entry.attr, *(array.tobytes() for array in arrays))
        if key not in self._interned:
            if len(self.entries) > MAX_OPERATIONS or entry.size > MAX_ELEMENTS:
                raise too_large()
            entry.start, entry.origin = self._end, current_line()
            self._end += entry.size
            self.entries.append(entry)
            self.starts.append(entry.start)
            self._interned[key] = entry
        return self._interned[key].start

    def input(self, op: str, kind: Kind, name: Any, shape: Sequence[int], rows: int | None) -> "Cells":
        size = int(np.prod(shape))
        handles = (self.record(TapeEntry(op, kind, size, name)) + np.arange(size).reshape(shape)) * TAGS
        if rows is not None:
            handles = handles + np.arange(1, rows + 1).reshape(-1, *[1] * len(shape))
        return Cells(self, np.asarray(handles), kind)

    def const(self, values: Any, kind: Kind) -> "Cells":
        with np.errstate(over="ignore"):
            values = np.asarray(values).astype(NUMPY_TYPES[kind])
        if values.ndim == 0:
            start = self.record(TapeEntry("const", kind, 1, ConstantTable(values)))
            return Cells(self, np.asarray(start * TAGS), kind)
        bits, which = np.unique(values.reshape(-1).view(f"u{values.itemsize}"), return_inverse=True)
        start = self.record(TapeEntry("const", kind, len(bits), ConstantTable(bits.view(values.dtype))))
        return Cells(self, ((start + which) * TAGS).reshape(values.shape), kind)

    def apply(self, op: str, *operands: Any, kind: Kind | None = None, attr: Any = None) -> "Cells":
        """An IR operation, with broadcasting. Numbers take the kind of the other operands."""
        like = next(x.kind for x in operands[op == "select" :] if isinstance(x, Cells))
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
        tags, count = self.common_tags(terms.handles), terms.shape[-1]
        rows, which = distinct_rows(terms.handles.reshape(-1, count) // TAGS)
        start = self.record(TapeEntry("scan", "int", rows.size, count, source=rows))
        ids = start + which.reshape(*tags.shape, 1) * count + np.arange(count)
        return Cells(self, ids * TAGS + np.asarray(tags)[..., None], "int")

    def gather(self, source: "Cells | np.ndarray", kind: Kind, rows: np.ndarray, columns: "Cells") -> "Cells":
        """`source[rows, columns]`, where only the columns depend on state."""
        used, rows = np.unique(rows, return_inverse=True)
        rows, picked = np.broadcast_arrays(rows, columns.handles)
        if isinstance(source, Cells):
            handles = source.handles[used]
            tags = self.common_tags(np.stack([self.common_tags(handles)[rows], picked], -1))
            matrix, renumbered = distinct_rows(handles // TAGS)
        else:
            tags = picked % TAGS
            matrix, renumbered = distinct_rows(source[used].astype(NUMPY_TYPES[kind]))
        operands, which = distinct([renumbered[rows].reshape(-1), picked.reshape(-1) // TAGS])
        entry = TapeEntry("gather", kind, len(operands[0]), matrix.shape, tuple(operands), matrix)
        entry.op = "gather" if isinstance(source, Cells) else "lookup"
        return Cells(self, np.asarray((self.record(entry) + which.reshape(tags.shape)) * TAGS + tags), kind)

    def common_tags(self, handles: np.ndarray) -> np.ndarray:
        """The one row that the values along the last axis belong to."""
        tags = handles % TAGS
        common = tags.max(-1)
        if ((tags != 0) & (tags != common[..., None])).any():
            raise self.mixing()
        return common

    def mixing(self, line: str = "") -> Exception:
        return refusal(
            "this mixes instances: one row's result depends on another row. Reduce, index and roll along the "
            "other axes only, and lift a [N] tensor with x[:, None] before it meets [N, K]",
            self.suspect or line,
            RowsInteract,
        )


def too_large(line: str = "") -> Exception:
    return refusal(
        f"the rules are too large to fuse: the limits are {MAX_OPERATIONS:,} operations an instance and "
        f"{MAX_ELEMENTS:,} elements in one instance's tensor. {TOO_LARGE}",
        line,
        TooLarge,
    )


def _binary(op: str, reflected: bool = False) -> Any:
    return lambda self, other: self.tape.apply(op, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Cells:
    """A traced tensor's contents. Its operators record IR operations, with no type promotion."""

    tape: Tape
    handles: np.ndarray
    kind: Kind

    __array_ufunc__ = None
    __add__, __sub__, __mul__, __rsub__ = _binary("add"), _binary("sub"), _binary("mul"), _binary("sub", True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("lt", True), _binary("le", True)
    eq, ne, min, max = _binary("eq"), _binary("ne"), _binary("min"), _binary("max")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.handles.shape

    def __invert__(self) -> "Cells":
        return self.op("not")

    def __neg__(self) -> "Cells":
        return self.op("neg") if is_float(self.kind) else 0 - self

    def __getitem__(self, index: Any) -> "Cells":
        return self.arranged(self.handles[index])

    def arranged(self, handles: Any) -> "Cells":
        return Cells(self.tape, np.asarray(handles), self.kind)

    def op(self, name: str, *others: Any, kind: Kind | None = None, attr: Any = None) -> "Cells":
        return self.tape.apply(name, self, *others, kind=kind, attr=attr)

    def where(self, chosen: Any, otherwise: Any) -> "Cells":
        return self.tape.apply("select", self, chosen, otherwise)


def stack(parts: Sequence[Cells]) -> Cells:
    """Along a new last axis."""
    return parts[0].arranged(np.stack(np.broadcast_arrays(*(part.handles for part in parts)), -1))
