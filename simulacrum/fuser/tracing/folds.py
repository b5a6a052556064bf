"""The reductions, scans and sorts that can be fused. Importing this adds their rows to `aten.OPERATORS`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum.fuser.ir.nodes import INT64, MAX_SCALAR_FIELD, is_float
from simulacrum.fuser.tracing.aten import Call, bits, integers, number, operator, truth
from simulacrum.fuser.tracing.origins import branching
from simulacrum.fuser.tracing.shadows import cast, wrap
from simulacrum.fuser.tracing.tape import Cells, stack
from simulacrum.rules.exact.reductions import flatten_dims


def _terms(cells: Cells, dim: Any, keepdim: bool) -> tuple[Cells, list[int]]:
    handles, shape = flatten_dims(torch.from_numpy(cells.handles), dim, keepdim)
    return cells.arranged(handles.numpy()), shape


def _reduction(name: str, on_integers: str, on_bools: str) -> Callable[..., Cells]:
    def row(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Cells:
        terms, shape = _terms(integers(call, call.read(x)), dim, keepdim)
        total = terms.tape.fold(on_bools if terms.kind == "bool" else on_integers, terms)
        return wrap(total.arranged(total.handles.reshape(shape)), call.dtype)

    return operator(name)(row)


_reduction("sum", "add", "or")
_reduction("prod", "mul", "and")
_amax = _reduction("amax", "max", "or")
_amin = _reduction("amin", "min", "and")


def _of_truths(name: str, fold: str, dtype: torch.dtype) -> None:
    def row(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Cells:
        if dim is None and dtype == torch.bool:  # Over the whole batch, as in `if done.any():`.
            raise branching()
        terms, shape = _terms(cast(truth(call, x), dtype), dim, keepdim)
        return terms.arranged(terms.tape.fold(fold, terms).handles.reshape(shape))

    operator(name)(row)


_of_truths("any", "or", torch.bool)
_of_truths("all", "and", torch.bool)
_of_truths("count_nonzero", "add", torch.int64)


def _keys(cells: Cells, descending: bool, nan_first: bool) -> Cells:
    """Integers whose rising order is the wanted order of the values. Zeros of either sign are equal."""
    keys = number(cells)
    if is_float(cells.kind):
        largest = 2 ** (int(cells.kind[1:]) - 1) - 1
        raw = bits(cells)
        signed = (raw < 0).where(0 - (raw & largest), raw)
        keys = cells.ne(cells).where(largest if nan_first == descending else -largest, signed)
    return -1 - keys if descending else keys


def _first_least(keys: Cells, eligible: Cells | None = None) -> tuple[Cells, Cells]:
    """The least key along the last axis, and where it first stands."""
    tape, count = keys.tape, keys.shape[-1]
    least = tape.fold("min", keys if eligible is None else eligible.where(keys, INT64[1]))
    found = keys.eq(least[..., None]) if eligible is None else keys.eq(least[..., None]) & eligible
    return least, tape.fold("min", found.where(tape.const(np.arange(count), "int"), count - 1))


def _at(terms: Cells, places: Cells) -> Cells:
    """Elements of the last axis."""
    rows = np.arange(terms.handles[..., 0].size).reshape(*terms.shape[:-1], 1)
    return terms.tape.gather(terms.arranged(terms.handles.reshape(-1, terms.shape[-1])), terms.kind, rows, places)


def _best(terms: Cells, largest: bool) -> tuple[Cells, Cells]:
    """The first extreme along the last axis, and its position. NaN beats all, as in torch."""
    count = terms.shape[-1]
    if count > MAX_SCALAR_FIELD:
        place = _first_least(_keys(terms, largest, nan_first=True))[1]
        return _at(terms, place[..., None])[..., 0], place
    best, place = terms[..., 0], terms.tape.const(np.zeros(terms.shape[:-1]), "int")
    for at in range(1, count):
        term = terms[..., at]
        better = (term > best if largest else term < best) | (term.ne(term) & best.eq(best))
        best, place = better.where(term, best), better.where(at, place)
    return best, place


def _extremes(name: str, largest: bool) -> None:
    def arg(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Cells:
        terms, shape = _terms(number(call.shadows.read(x)), dim, keepdim)
        place = _best(terms, largest)[1]
        return place.arranged(place.handles.reshape(shape))

    def both(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        values = (_amax if largest else _amin)(call, x, dim, keepdim)
        return values if dim is None else (values, arg(call, x, dim, keepdim))

    operator(f"arg{name}")(arg)
    operator(name)(both)


_extremes("max", largest=True)
_extremes("min", largest=False)
operator("simulacrum.extreme")(lambda call, x, largest: _best(call.read(x), largest)[0])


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
    def row(call: Call, x: Tensor, dim: int, *, dtype: Any = None) -> Cells:
        return wrap(_along(integers(call, call.read(x)), dim, lambda terms: _running(terms, op)), call.dtype)

    return row


operator("cumsum")(_cumulative("add"))
operator("cumprod")(_cumulative("mul"))
operator("simulacrum.scan")(lambda call, x, multiply: _running(call.read(x), "mul" if multiply else "add"))


def _merge_exchanges(count: int) -> Iterator[tuple[int, int]]:
    """The pairs of Batcher's sorting network."""
    for run in (2**power for power in range((count - 1).bit_length())):
        for gap in (run >> power for power in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                pairs = ((at, at + gap) for at in range(start, min(start + gap, count - gap)))
                yield from ((low, high) for low, high in pairs if low // (2 * run) == high // (2 * run))


def _sorted(terms: Cells, descending: bool) -> tuple[Cells, Cells]:
    """Stable, with NaN as the largest."""
    tape, count = terms.tape, terms.shape[-1]
    keys = _keys(terms, descending, nan_first=descending)
    if count > MAX_SCALAR_FIELD:  # One search for each place, so that the first few cost only a few.
        places, order, eligible = tape.const(np.arange(count), "int"), [], None
        for _ in range(count):
            key, place = (part[..., None] for part in _first_least(keys, eligible))
            eligible = (keys > key) | (keys.eq(key) & (places > place))
            order.append(place[..., 0])
        return _at(terms, stack(order)), stack(order)
    items = [(keys[..., at], tape.const(np.full(terms.shape[:-1], at), "int"), terms[..., at]) for at in range(count)]
    for low, high in _merge_exchanges(count):
        one, other = items[low], items[high]
        swap = (other[0] < one[0]) | (other[0].eq(one[0]) & (other[1] < one[1]))
        items[low], items[high] = (tuple(map(swap.where, a, b)) for a, b in ((other, one), (one, other)))  # type: ignore[assignment]
    return stack([item[2] for item in items]), stack([item[1] for item in items])


@operator("sort")
def _sort(call: Call, x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    cells = call.shadows.read(x)
    parts = _sorted(cells.arranged(np.moveaxis(cells.handles, dim, -1)), descending)
    return tuple(part.arranged(np.moveaxis(part.handles, -1, dim)) for part in parts)


@operator("isin")
def _isin(call: Call, x: Any, tests: Any, *, assume_unique: bool = False, invert: bool = False) -> Cells:
    call.dtype = torch.result_type(x, tests)
    candidates = call.read(tests)
    found = candidates.tape.fold("or", call.read(x)[..., None].eq(candidates.arranged(candidates.handles.ravel())))
    return ~found if invert else found


@operator("bucketize")
def _bucketize(call: Call, x: Any, edges: Tensor, *, right: bool = False, side: Any = None, **options: Any) -> Cells:
    if options.get("sorter") is not None:
        raise call.unknown(" with a sorter")
    call.dtype = torch.result_type(x, edges)
    values, limits = call.read(x)[..., None], call.read(edges)
    limits = limits[..., None, :] if edges.dim() > 1 else limits
    return values.tape.fold("add", number(~(limits > values) if right or side == "right" else ~(limits >= values)))


operator("searchsorted")(lambda call, edges, x, **options: _bucketize(call, x, edges, **options))
