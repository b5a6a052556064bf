"""The reductions, scans and sorts that can be fused. Importing this adds their handlers to `aten.OPERATORS`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.fuser.ir.nodes import INT64, MAX_SCALAR_FIELD, is_float
from simulacrum.fuser.tracing.aten import Call, Operand, as_bools, as_numbers, operator, refuse_floats
from simulacrum.fuser.tracing.origins import branching
from simulacrum.fuser.tracing.shadows import cast, to_bits, wrap
from simulacrum.fuser.tracing.tape import Cells, stack
from simulacrum.rules.exact.reductions import Dims, flatten_dims


def _terms(cells: Cells, dim: Dims, keepdim: bool) -> tuple[Cells, list[int]]:
    """The cells with the reduced axes merged into the last one, and the shape of the reduction's result."""
    handles, shape = flatten_dims(torch.from_numpy(cells.handles), dim, keepdim)
    return cells.arranged(handles.numpy()), shape


def _reduction(name: str, on_integers: str, on_bools: str) -> Callable[..., Cells]:
    def handler(
        call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Cells:
        terms, shape = _terms(refuse_floats(call, call.read(x)), dim, keepdim)
        total = terms.tape.fold(on_bools if terms.kind == "bool" else on_integers, terms)
        return wrap(total.arranged(total.handles.reshape(shape)), call.dtype)

    return operator(name)(handler)


_reduction("sum", "add", "or")
_reduction("prod", "mul", "and")
_amax = _reduction("amax", "max", "or")
_amin = _reduction("amin", "min", "and")


def _bool_reduction(name: str, fold: str, dtype: torch.dtype) -> None:
    def handler(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Cells:
        if dim is None and dtype == torch.bool:  # Over the whole batch, as in `if done.any():`.
            raise branching()
        terms, shape = _terms(cast(as_bools(call, x), dtype), dim, keepdim)
        return terms.arranged(terms.tape.fold(fold, terms).handles.reshape(shape))

    operator(name)(handler)


_bool_reduction("any", "or", torch.bool)
_bool_reduction("all", "and", torch.bool)
_bool_reduction("count_nonzero", "add", torch.int64)


def _sort_keys(cells: Cells, descending: bool, nan_first: bool) -> Cells:
    """Integers whose rising order is the wanted order of the values. Zeros of either sign are equal."""
    keys = as_numbers(cells)
    if is_float(cells.kind):
        largest = 2 ** (int(cells.kind[1:]) - 1) - 1
        raw = to_bits(cells)
        signed = (raw < 0).where(0 - (raw & largest), raw)
        keys = cells.ne(cells).where(largest if nan_first == descending else -largest, signed)
    return -1 - keys if descending else keys


def _first_minimum(keys: Cells, eligible: Cells | None = None) -> tuple[Cells, Cells]:
    """The least key along the last axis, and where it first stands."""
    tape = keys.tape
    count = keys.shape[-1]
    least = tape.fold("min", keys if eligible is None else eligible.where(keys, INT64[1]))
    found = keys.eq(least[..., None]) if eligible is None else keys.eq(least[..., None]) & eligible
    return least, tape.fold("min", found.where(tape.const(np.arange(count), "int"), count - 1))


def _at(terms: Cells, places: Cells) -> Cells:
    """Elements of the last axis."""
    rows = np.arange(terms.handles[..., 0].size).reshape(*terms.shape[:-1], 1)
    return terms.tape.gather(terms.arranged(terms.handles.reshape(-1, terms.shape[-1])), terms.kind, rows, places)


def _first_extreme(terms: Cells, largest: bool) -> tuple[Cells, Cells]:
    """The first extreme along the last axis, and its position. NaN beats all, as in torch."""
    count = terms.shape[-1]
    if count > MAX_SCALAR_FIELD:
        place = _first_minimum(_sort_keys(terms, largest, nan_first=True))[1]
        return _at(terms, place[..., None])[..., 0], place
    best = terms[..., 0]
    place = terms.tape.const(np.zeros(terms.shape[:-1]), "int")
    for at in range(1, count):
        term = terms[..., at]
        better = (term > best if largest else term < best) | (term.ne(term) & best.eq(best))
        best = better.where(term, best)
        place = better.where(at, place)
    return best, place


def _extremes(name: str, largest: bool) -> None:
    def arg(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Cells:
        terms, shape = _terms(as_numbers(call.shadows.read(x)), dim, keepdim)
        place = _first_extreme(terms, largest)[1]
        return place.arranged(place.handles.reshape(shape))

    def both(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Cells | tuple[Cells, Cells]:
        reduce = _amax if largest else _amin
        values = reduce(call, x, dim, keepdim)
        return values if dim is None else (values, arg(call, x, dim, keepdim))

    operator(f"arg{name}")(arg)
    operator(name)(both)


_extremes("max", largest=True)
_extremes("min", largest=False)
operator("simulacrum.extreme")(lambda call, x, largest: _first_extreme(call.read(x), largest)[0])


def _along(cells: Cells, dim: int, change: Callable[[Cells], Cells]) -> Cells:
    changed = change(cells.arranged(np.moveaxis(cells.handles, dim, -1)))
    return changed.arranged(np.moveaxis(changed.handles, -1, dim))


def _running(terms: Cells, op: str) -> Cells:
    if (op, terms.kind) == ("add", "int") and terms.shape[-1] > MAX_SCALAR_FIELD:
        return terms.tape.running_sums(terms)
    totals = [terms[..., 0]]
    for at in range(1, terms.shape[-1]):
        totals.append(totals[-1].op(op, terms[..., at]))
    return stack(totals)


def _cumulative(op: str) -> Callable[..., Cells]:
    def handler(call: Call, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Cells:
        return wrap(_along(refuse_floats(call, call.read(x)), dim, lambda terms: _running(terms, op)), call.dtype)

    return handler


operator("cumsum")(_cumulative("add"))
operator("cumprod")(_cumulative("mul"))
operator("simulacrum.scan")(lambda call, x, multiply: _running(call.read(x), "mul" if multiply else "add"))


def _merge_exchanges(count: int) -> Iterator[tuple[int, int]]:
    """The pairs of Batcher's sorting network."""
    for run in (2**power for power in range((count - 1).bit_length())):
        for gap in (run >> power for power in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                for low in range(start, min(start + gap, count - gap)):
                    high = low + gap
                    if low // (2 * run) == high // (2 * run):
                        yield low, high


class _SortItem(NamedTuple):
    key: Cells
    place: Cells
    value: Cells

    def swapped_for(self, other: "_SortItem", swap: Cells) -> "_SortItem":
        return _SortItem(
            swap.where(other.key, self.key), swap.where(other.place, self.place), swap.where(other.value, self.value)
        )


def _sorted(terms: Cells, descending: bool) -> tuple[Cells, Cells]:
    """The sorted values and where each came from. It is stable, with NaN as the largest."""
    keys = _sort_keys(terms, descending, nan_first=descending)
    if terms.shape[-1] > MAX_SCALAR_FIELD:
        return _selection_sort(terms, keys)
    return _network_sort(terms, keys)


def _selection_sort(terms: Cells, keys: Cells) -> tuple[Cells, Cells]:
    """One search for each place, so that rules which use only the first few pay for only a few."""
    count = terms.shape[-1]
    places = terms.tape.const(np.arange(count), "int")
    order = []
    remaining = None
    for _ in range(count):
        key, place = _first_minimum(keys, remaining)
        remaining = (keys > key[..., None]) | (keys.eq(key[..., None]) & (places > place[..., None]))
        order.append(place)
    return _at(terms, stack(order)), stack(order)


def _network_sort(terms: Cells, keys: Cells) -> tuple[Cells, Cells]:
    items = []
    for at in range(terms.shape[-1]):
        place = terms.tape.const(np.full(terms.shape[:-1], at), "int")
        items.append(_SortItem(keys[..., at], place, terms[..., at]))
    for low, high in _merge_exchanges(len(items)):
        first, second = items[low], items[high]
        swap = (second.key < first.key) | (second.key.eq(first.key) & (second.place < first.place))
        items[low] = first.swapped_for(second, swap)
        items[high] = second.swapped_for(first, swap)
    return stack([item.value for item in items]), stack([item.place for item in items])


@operator("sort")
def _sort(
    call: Call, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Cells, ...]:
    cells = call.shadows.read(x)
    parts = _sorted(cells.arranged(np.moveaxis(cells.handles, dim, -1)), descending)
    return tuple(part.arranged(np.moveaxis(part.handles, -1, dim)) for part in parts)


@operator("isin")
def _isin(call: Call, x: Operand, tests: Operand, *, assume_unique: bool = False, invert: bool = False) -> Cells:
    call.dtype = torch.result_type(x, tests)
    candidates = call.read(tests)
    found = candidates.tape.fold("or", call.read(x)[..., None].eq(candidates.arranged(candidates.handles.ravel())))
    return ~found if invert else found


@operator("bucketize")
def _bucketize(
    call: Call, x: Operand, edges: Tensor, *, right: bool = False, side: str | None = None, **options: Any
) -> Cells:
    if options.get("sorter") is not None:
        raise call.unknown(" with a sorter")
    call.dtype = torch.result_type(x, edges)
    values = call.read(x)[..., None]
    limits = call.read(edges)

    def has_passed(limit: Cells, value: Cells) -> Cells:
        """Negated, so that NaN counts as above every edge."""
        return ~(limit > value) if right or side == "right" else ~(limit >= value)

    if call.shadows.is_traced(edges) or not (edges[..., :-1] <= edges[..., 1:]).all():
        return _binary_search(limits, values[..., 0], has_passed)
    if edges.dim() > 1:
        limits = limits[..., None, :]
    return values.tape.fold("add", as_numbers(has_passed(limits, values)))


def _binary_search(limits: Cells, values: Cells, has_passed: Callable[[Cells, Cells], Cells]) -> Cells:
    """Takes torch's own steps, so that it ends in the same place even if the edges are out of order or have NaN."""
    count = limits.shape[-1]
    searched = values if len(limits.shape) > 1 else values.arranged(values.handles.reshape(-1))
    low = values.tape.const(np.zeros(searched.shape), "int")
    high = values.tape.const(np.full(searched.shape, count), "int")
    for _ in range(count.bit_length()):
        middle = (low + high).op("shr", 1)
        goes_up = has_passed(_at(limits, middle.min(count - 1)), searched) & (low < high)
        low = goes_up.where(middle + 1, low)
        high = goes_up.where(high, middle)
    return low.arranged(low.min(count).handles.reshape(values.shape))


operator("searchsorted")(lambda call, edges, x, **options: _bucketize(call, x, edges, **options))
