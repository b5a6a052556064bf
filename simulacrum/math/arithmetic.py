"""Division, roots, extremes, remainders and ordered sums, as spec.md's float rules define them."""

import functools
import operator
from collections.abc import Sequence
from math import inf

import numpy as np
import torch
from torch import Tensor

from simulacrum.math import primitives
from simulacrum.math.arrays import (
    EXPONENT_BIAS,
    Value,
    constant,
    elementwise,
    evaluate,
    floor,
    is_float,
    where,
    width,
    with_sign,
)
from simulacrum.math.marks import may_read_shapes

SUM_BLOCK = 4096


@elementwise
def div(x: Value, y: Value, /) -> Value:
    """x / y, correctly rounded on every device."""
    return x / y


@elementwise
def sqrt(x: Value, /) -> Value:
    """The square root, correctly rounded on every device."""
    return primitives.sqrt(x) if isinstance(x, Tensor) else np.sqrt(x)


@elementwise
def hypot(x: Value, y: Value, /) -> Value:
    """sqrt(x*x + y*y) with no overflow or underflow on the way. Infinity wins over NaN."""
    x, y = abs(x), abs(y)
    bias = EXPONENT_BIAS[width(x)]
    limit, step = 2.0 ** (bias // 3), 2.0 ** (bias * 3 // 4)
    size = x + y
    huge, tiny, one = size > limit, size < 1 / limit, constant(1.0, x)
    scale = where(huge, 1 / step, where(tiny, step, one))
    unscale = where(huge, step, where(tiny, 1 / step, one))
    across, up = x * scale, y * scale
    return where((x == inf) | (y == inf), inf, sqrt(across * across + up * up) * unscale)


# These two do not hide their comparisons: whether a value reaches its bound is a condition of the game.
def _smaller(a: Value, b: Value) -> Value:
    return where((b < a) | (b != b), b, a)


def _larger(a: Value, b: Value) -> Value:
    return where((b > a) | (b != b), b, a)


def minimum(a: Value, b: Value, /) -> Value:
    """b if b < a or b is NaN, and otherwise a. Integers stay integers."""
    return evaluate(_smaller, a, b, keep_integers=True)


def maximum(a: Value, b: Value, /) -> Value:
    """b if b > a or b is NaN, and otherwise a. Integers stay integers."""
    return evaluate(_larger, a, b, keep_integers=True)


def clamp(x: Value, low: Value = None, high: Value = None) -> Value:
    """minimum(maximum(x, low), high), leaving out a bound that is None. Integers stay integers.

    >>> simulacrum.math.clamp(torch.tensor([-2, 0, 5]), -1, 1)
    tensor([-1,  0,  1])
    """
    if low is None:
        return minimum(x, x if high is None else high)
    if high is None:
        return maximum(x, low)
    return evaluate(lambda x, low, high: _smaller(_larger(x, low), high), x, low, high, keep_integers=True)


@elementwise
def fmod(x: Value, y: Value, /) -> Value:
    """The exact remainder that has the sign of x."""
    return primitives.fmod(x, y) if isinstance(x, Tensor) else np.fmod(x, y)


@elementwise
def remainder(x: Value, y: Value, /) -> Value:
    """Python's x % y for floats: it has the sign of y, even when zero. NaN if y is zero."""
    rest = fmod(x, y)
    return with_sign(abs(where(_opposed(rest, y), rest + y, rest)), y)


@elementwise
def floor_divide(x: Value, y: Value, /) -> Value:
    """Python's x // y for floats. x / y if y is zero."""
    rest = fmod(x, y)
    quotient = (x - rest) / y
    quotient = where(_opposed(rest, y), quotient - 1.0, quotient)
    # The quotient is whole but for rounding, which may have left it just short.
    whole = floor(quotient)
    whole = where(quotient - whole > 0.5, whole + 1.0, whole)
    ratio = x / y
    return where(y == 0.0, ratio, with_sign(abs(whole), ratio))


def _opposed(rest: Value, divisor: Value) -> Value:
    return (rest != 0.0) & ((rest < 0.0) ^ (divisor < 0.0))


def sum(x: Value, dim: int = -1) -> Value:
    """Add along `dim`, or add the items of a Python sequence, from +0 and left to right.

    Past 4,096 terms, each block of 4,096 is summed that way, and then the blocks' sums are.
    Integers and bools are added as int64. The result has the shape of `x` without `dim`.

    >>> simulacrum.math.sum(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    tensor([3., 7.])
    """
    if isinstance(x, Sequence):
        _check_sequence_dim(dim)
        return evaluate(_add_items, *x, keep_integers=True) if x else 0.0
    if not is_float(x):
        return x.sum(dim) if isinstance(x, Tensor) else np.sum(x, dim, np.int64)
    return evaluate(lambda terms: _add_blocks(_move_axis(terms, dim, -1)), x)


def cumsum(x: Value, dim: int = -1) -> Value:
    """Running sums along `dim`, from +0 and left to right, in the shape of `x`. A Python sequence gives a list.

    >>> simulacrum.math.cumsum([0.5, 0.25, 1.0])
    [0.5, 0.75, 1.75]
    """
    if isinstance(x, Sequence):
        _check_sequence_dim(dim)
        totals = [0]
        for item in x:
            totals.append(evaluate(_add_items, totals[-1], item, keep_integers=True))
        return totals[1:]
    if not is_float(x):
        return x.cumsum(dim) if isinstance(x, Tensor) else np.cumsum(x, dim, np.int64)

    def along_dim(terms: Value) -> Value:
        totals = _move_axis(_scan(_move_axis(terms, dim, -1)), -1, dim) + 0.0
        return totals if terms.ndim else totals[0]

    return evaluate(along_dim, x)


def _check_sequence_dim(dim: int) -> None:
    if dim not in (0, -1):
        raise IndexError(f"a Python sequence has one dimension, so dim must be 0 or -1, not {dim}")


def _add_items(*items: Value) -> Value:
    if not isinstance(items[0], int) and not is_float(items[0]):
        items = tuple(x.long() if isinstance(x, Tensor) else np.int64(x) for x in items)
    blocks = (items[at : at + SUM_BLOCK] for at in range(0, len(items), SUM_BLOCK))
    return functools.reduce(operator.add, (functools.reduce(operator.add, block, 0) for block in blocks))


def _move_axis(x: Value, source: int, destination: int) -> Value:
    x = x if x.ndim else x.reshape(1)
    return x.movedim(source, destination) if isinstance(x, Tensor) else np.moveaxis(x, source, destination)


@may_read_shapes
def _scan(terms: Value) -> Value:
    if terms.shape[-1] == 0:
        return terms
    return primitives.scan(terms, False) if isinstance(terms, Tensor) else np.add.accumulate(terms, -1)


def _add_in_order(terms: Value) -> Value:
    # Starting from +0 only ever turns a total of -0 into +0, so the zero can be added last.
    return _scan(terms)[..., -1] + 0.0


@may_read_shapes
def _add_blocks(terms: Value) -> Value:
    *rows, count = terms.shape
    if count == 0:
        if isinstance(terms, Tensor):
            return torch.full(rows, 0.0, dtype=terms.dtype, device=terms.device)
        return np.zeros(rows, terms.dtype)[()]
    if count <= SUM_BLOCK:
        return _add_in_order(terms)
    blocks, spare = divmod(count, SUM_BLOCK)
    total = _add_in_order(_add_in_order(terms[..., : count - spare].reshape(*rows, blocks, SUM_BLOCK)))
    return total + _add_in_order(terms[..., count - spare :]) if spare else total
