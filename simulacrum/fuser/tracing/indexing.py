"""Indexed reads and writes. Every form is brought to that of `x[i, j, ...]` first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simulacrum.fuser.tracing.aten import Call, Operand
from simulacrum.fuser.tracing.origins import refusal
from simulacrum.fuser.tracing.shadows import kind_of, wrap
from simulacrum.fuser.tracing.tape import Cells

Index = Tensor | np.ndarray | None
# Handlers by ATen name, as in `aten.OPERATORS`; they are listed at the end of this file. These get no real result to
# take a shape from, since a stand-in index may be out of range.
INDEXERS: dict[str, Callable[..., Cells]] = {}
# The IR operation for each `reduce` option of a scatter.
_SCATTER_REDUCTIONS = {
    None: None,
    "add": "add",
    "sum": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


@dataclass
class Places:
    """The elements that an index picks, with the indexed tensor seen as a matrix.

    Its rows span the axes whose indices are known while tracing, and its columns the others.
    """

    order: list[int]  # The axes, with those of the rows first.
    width: int  # The number of columns.
    rows: np.ndarray  # Has the shape of the result.
    columns: Cells | None  # None if no index depends on state.
    guard: Cells | None  # Where a mask really picks the element.

    def as_matrix(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.order).reshape(-1, self.width)


def select_by(call: Call, mask: Tensor) -> np.ndarray:
    """The coordinates that a mask picks. If it depends on state: all of them, with the call marked."""
    if not call.shadows.is_traced(mask):
        return np.argwhere(call.shadows.concrete(mask))
    cells = call.shadows.read(mask, torch.bool)
    if call.shadows.selection(mask) is not None:
        raise refusal("this picks by a mask that was itself picked by one. Combine the two masks with &")
    join_selection(call, cells.arranged(cells.handles.ravel()))
    return np.argwhere(np.ones(mask.shape, bool))


def join_selection(call: Call, selection: Cells | None) -> None:
    """Note that an argument of the call was picked by this mask. All that were picked must share one mask."""
    if selection is None:
        return
    if call.selection is not None and not np.array_equal(call.selection.handles, selection.handles):
        raise refusal("this combines tensors that different masks picked. Use torch.where on whole tensors")
    call.selection = selection


def _coordinates(call: Call, indices: Sequence[Index]) -> list[np.ndarray | Cells | None]:
    """For each axis: None if it is sliced whole, an array if its index is known, and cells if that is traced."""
    shadows = call.shadows
    coordinates: list[np.ndarray | Cells | None] = []
    for index in indices:
        if not isinstance(index, Tensor):
            coordinates.append(index)
        elif index.dtype in (torch.bool, torch.uint8):
            coordinates.extend(select_by(call, index).T)
        elif shadows.is_traced(index):
            coordinates.append(shadows.read(index))
        else:
            shadow = shadows.find(index)
            coordinates.append(index.numpy() if shadow and shadow.is_row_numbers else shadows.concrete(index))
    return coordinates


def _locate(call: Call, shape: Sequence[int], indices: Sequence[Index], allow_negative: bool) -> Places:
    coordinates = _coordinates(call, indices)
    given = {axis: index for axis, index in enumerate(coordinates) if index is not None}
    block = np.broadcast_shapes(*(index.shape for index in given.values()))
    sliced = [axis for axis in range(len(shape)) if axis not in given]
    # As in NumPy, the indices' own axes stand where the indices did if those are adjacent, and else first.
    lead = min(given) if max(given) - min(given) + 1 == len(given) else 0
    result = [*(shape[axis] for axis in sliced[:lead]), *block, *(shape[axis] for axis in sliced[lead:])]
    trailing = len(sliced) - lead  # How many sliced axes follow the indices' own.

    traced = [axis for axis, index in given.items() if isinstance(index, Cells)]
    known = [axis for axis in range(len(shape)) if axis not in traced]
    rows = np.zeros(result, np.int64)
    for axis in known:
        if axis in given:
            known_index = np.asarray(given[axis])
            along = known_index.reshape(known_index.shape + (1,) * trailing) % shape[axis]
        else:
            at = sliced.index(axis)
            along = _along_axis(shape[axis], at if at < lead else at + len(block), len(result))
        rows = rows * shape[axis] + along

    columns = None
    for axis in traced:
        index = given[axis]
        size = shape[axis]
        assert isinstance(index, Cells)
        outside = (index < (-size if allow_negative else 0)) | (index >= size)
        call.shadows.fault(outside, IndexError, f"an index is out of range for size {size}", call.selection)
        if allow_negative:
            index = (index < 0).where(index + size, index)
        inside = index.max(0).min(size - 1)
        columns = inside if columns is None else columns * size + inside

    guard = None
    if call.selection is not None and block[:1] == call.selection.shape:
        guard = call.selection.with_trailing_axes(len(block) - 1 + trailing)
    if columns is not None:
        columns = columns.with_trailing_axes(trailing)
    width = math.prod(shape[axis] for axis in traced)
    return Places(known + traced, width, rows, columns, guard)


def _along_axis(size: int, axis: int, rank: int) -> np.ndarray:
    return np.arange(size).reshape([size if at == axis else 1 for at in range(rank)])


def _read(call: Call, x: Tensor, indices: Sequence[Index], allow_negative: bool = False) -> Cells:
    shadows = call.shadows
    places = _locate(call, x.shape, indices, allow_negative)
    if places.columns is not None and not shadows.is_traced(x):
        table = places.as_matrix(shadows.concrete(x))
        return shadows.tape.gather(table, kind_of(x.dtype), places.rows, places.columns)
    cells = shadows.read(x)
    matrix = cells.arranged(places.as_matrix(cells.handles))
    if places.columns is None:
        return matrix[places.rows, 0]
    return shadows.tape.gather(matrix, cells.kind, places.rows, places.columns)


def _write(
    call: Call, x: Tensor, indices: Sequence[Index], values: Operand, combine: str | None, allow_negative: bool = False
) -> Cells:
    """All of `x` after the write. Writes to one element happen in order, so the last one wins."""
    shadows = call.shadows
    places = _locate(call, x.shape, indices, allow_negative)
    if call.selection is not None and places.guard is None:
        raise refusal("this stores values that a mask picked at places that it did not. Use torch.where")
    call.selection = shadows.selection(x)

    def flat(cells: Cells) -> Cells:
        handles = cells.handles.reshape(cells.shape[max(0, len(cells.shape) - places.rows.ndim) :])
        return cells.arranged(np.broadcast_to(handles, places.rows.shape).reshape(-1, 1))

    cells = shadows.read(x)
    new = flat(shadows.read(values, x.dtype))
    guard = None if places.guard is None else flat(places.guard)
    columns = None if places.columns is None else flat(places.columns)
    matrix = places.as_matrix(cells.handles).copy()
    rows = places.rows.ravel()
    waiting = np.arange(len(rows))
    while len(waiting):  # Each round makes the earliest remaining write to every row of the matrix.
        firsts = np.unique(rows[waiting], return_index=True)[1]
        now = waiting[firsts]
        waiting = np.delete(waiting, firsts)
        old = cells.arranged(matrix[rows[now]])
        value = new[now]
        if combine is not None:
            value = wrap(old.op(_operation(call, combine, old), value), x.dtype)
        hit = None if guard is None else guard[now]
        if columns is not None:
            here = columns[now].eq(np.arange(places.width))
            hit = here if hit is None else here & hit
        matrix[rows[now]] = (value if hit is None else hit.where(value, old)).handles
    return cells.arranged(matrix.reshape([x.shape[axis] for axis in places.order]).transpose(np.argsort(places.order)))


def _operation(call: Call, combine: str, cells: Cells) -> str:
    if cells.kind == "bool":
        return "or" if combine in ("add", "max") else "and"
    if cells.kind != "int" and combine in ("min", "max"):
        raise call.unknown(f" with the {combine} of floats")
    return combine


def _with_other_axes(x: Tensor, dim: int, index: Tensor) -> list[Index]:
    """The indices that `gather` and `scatter` mean: `index` on `dim`, and each element's own place on the others."""
    others: list[Index] = [_along_axis(size, axis, index.dim()) for axis, size in enumerate(index.shape)]
    others[dim] = index
    return others


def _on_axis(x: Tensor, dim: int, index: Tensor) -> list[Index]:
    """The indices that `index_select` means: `index` on `dim`, and all of each axis before it."""
    indices: list[Index] = [None] * (dim % x.dim())
    return [*indices, index.reshape(-1)]


def _scatter(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Operand, reduce: str | None = None, **more: object
) -> Cells:
    if reduce not in _SCATTER_REDUCTIONS or not more.get("include_self", True):
        raise call.unknown(" with these options")
    if isinstance(source, Tensor):
        source = source[tuple(map(slice, index.shape))]
    return _write(call, x, _with_other_axes(x, dim, index), source, _SCATTER_REDUCTIONS[reduce])


def _index_put(
    call: Call, x: Tensor, indices: Sequence[Index], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Cells:
    return _write(call, x, indices, values, "add" if accumulate else None, allow_negative=True)


INDEXERS.update(
    index=lambda call, x, indices: _read(call, x, indices, allow_negative=True),
    take=lambda call, x, index: _read(call, x.reshape(-1), [index], allow_negative=True),
    gather=lambda call, x, dim, index, sparse_grad=False: _read(call, x, _with_other_axes(x, dim, index)),
    index_select=lambda call, x, dim, index: _read(call, x, _on_axis(x, dim, index)),
    embedding=lambda call, x, index, *options: _read(call, x, [index]),
    index_put=_index_put,
    _index_put_impl=_index_put,
    scatter=_scatter,
    scatter_reduce=_scatter,
    scatter_add=lambda call, x, dim, index, source: _scatter(call, x, dim, index, source, "add"),
    index_copy=lambda call, x, dim, index, source: _write(call, x, _on_axis(x, dim, index), source, None),
    index_add=lambda call, x, dim, index, source: _write(call, x, _on_axis(x, dim, index), source, "add"),
    index_fill=lambda call, x, dim, index, value: _write(
        call, x, _on_axis(x, dim, index), value, None, allow_negative=True
    ),
)
