"""The arithmetic that can be fused: one row for each ATen operator.

A row gets the `Call` and the operator's arguments, and returns the result's cells. Float operations whose
stock meaning varies by device have no row; `simulacrum.rules.exact` turns them into these before they get here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum.fuser.ir.nodes import INT64, is_float
from simulacrum.fuser.tracing.origins import refusal
from simulacrum.fuser.tracing.shadows import Shadows, cast, kind_of, wrap
from simulacrum.fuser.tracing.tape import Cells


@dataclass
class Call:
    name: str
    shadows: Shadows
    selection: Cells | None
    dtype: torch.dtype = torch.int64  # Of the result, or of the first one.

    def read(self, value: Any) -> Cells:
        return self.shadows.read(value, self.dtype)

    def unknown(self, detail: str = "") -> Exception:
        return refusal(
            f"the operation {self.name}{detail} cannot be fused. Write it with arithmetic, torch.where, indexing "
            "and the other operations that docs/writing-an-env.md lists"
        )


OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(row: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS.update(dict.fromkeys(names, row))
        return row

    return register


def _promoted(*names: str) -> Callable[[Callable[..., Cells]], Callable[..., Cells]]:
    """Registers a row whose two operands are first brought to their common dtype, as `call.dtype`."""

    def register(function: Callable[..., Cells]) -> Callable[..., Cells]:
        def row(call: Call, a: Any, b: Any, **options: Any) -> Cells:
            if options.pop("alpha", 1) != 1:
                raise call.unknown(" with alpha")
            call.dtype = torch.result_type(a, b)
            return wrap(function(call, call.read(a), call.read(b), **options), call.dtype)

        operator(*names)(row)
        return function

    return register


def number(cells: Cells) -> Cells:
    return cast(cells, torch.int64) if cells.kind == "bool" else cells


def integers(call: Call, cells: Cells) -> Cells:
    if is_float(cells.kind):
        raise call.unknown(" on floats, called this way,")
    return cells


_promoted("add")(lambda call, a, b: a | b if a.kind == "bool" else a + b)
_promoted("mul")(lambda call, a, b: a & b if a.kind == "bool" else a * b)
_promoted("sub")(lambda call, a, b: a - b)
_promoted("rsub")(lambda call, a, b: b - a)
_promoted("bitwise_and", "__and__", "__iand__")(lambda call, a, b: a & b)
_promoted("bitwise_or", "__or__", "__ior__")(lambda call, a, b: a | b)
_promoted("bitwise_xor", "__xor__", "__ixor__")(lambda call, a, b: a ^ b)
_promoted("minimum")(lambda call, a, b: a & b if a.kind == "bool" else integers(call, a).min(b))
_promoted("maximum")(lambda call, a, b: a | b if a.kind == "bool" else integers(call, a).max(b))
_promoted("simulacrum.fmod")(lambda call, a, b: a.op("fmod", b))
_promoted("eq")(lambda call, a, b: ~(a ^ b) if a.kind == "bool" else a.eq(b))
_promoted("ne")(lambda call, a, b: a ^ b if a.kind == "bool" else a.ne(b))
_promoted("lt")(lambda call, a, b: number(a) < number(b))
_promoted("le")(lambda call, a, b: number(a) <= number(b))
_promoted("gt")(lambda call, a, b: number(a) > number(b))
_promoted("ge")(lambda call, a, b: number(a) >= number(b))


def truth(call: Call, x: Any) -> Cells:
    return call.shadows.read(x, torch.bool)


operator("logical_and")(lambda call, a, b: truth(call, a) & truth(call, b))
operator("logical_or")(lambda call, a, b: truth(call, a) | truth(call, b))
operator("logical_xor")(lambda call, a, b: truth(call, a) ^ truth(call, b))
operator("logical_not")(lambda call, a: ~truth(call, a))
operator("where")(lambda call, condition, a, b: truth(call, condition).where(call.read(a), call.read(b)))
operator("masked_fill")(lambda call, x, mask, value: truth(call, mask).where(call.read(value), call.read(x)))
operator("_to_copy", "clone", "lift_fresh_copy")(lambda call, x, **options: call.read(x))
operator("simulacrum.saturate")(lambda call, x, dtype: call.read(x))
operator("copy", "fill")(lambda call, x, source, non_blocking=False: call.read(source))
operator("zero")(lambda call, x: call.read(0))


@_promoted("bitwise_left_shift", "__lshift__", "__ilshift__")
def _shift_left(call: Call, a: Cells, count: Cells) -> Cells:
    last = 8 * call.dtype.itemsize - 1
    return ((count < 0) | (count > last)).where(0, a.op("shl", count.max(0).min(last)))


@_promoted("bitwise_right_shift", "__rshift__", "__irshift__")
def _shift_right(call: Call, a: Cells, count: Cells) -> Cells:
    last = 8 * call.dtype.itemsize - call.dtype.is_signed
    return a.op("shr", (count < 0).where(last, count.max(0).min(last)))


def _divide_integers(call: Call, a: Cells, b: Cells) -> tuple[Cells, Cells, Cells]:
    """The quotient and remainder toward zero, and where flooring would give others."""
    integers(call, a)
    call.shadows.fault(b.eq(0), ZeroDivisionError, "integer division by zero", call.selection)
    # Processors trap on both of these; the second overflows back to the dividend.
    divisor = (b.eq(0) | (b.eq(-1) & a.eq(INT64[0]))).where(1, b)
    remainder = a.op("rem", divisor)
    return a.op("div", divisor), remainder, remainder.ne(0) & ((a < 0) ^ (b < 0))


@_promoted("floor_divide")
def _floor_divide(call: Call, a: Cells, b: Cells) -> Cells:
    quotient, _, inexact = _divide_integers(call, a, b)
    return quotient - number(inexact)


@_promoted("remainder")
def _remainder(call: Call, a: Cells, b: Cells) -> Cells:
    _, remainder, inexact = _divide_integers(call, a, b)
    floored = inexact.where(remainder + b, remainder)
    return (b > 0).where(floored.max(0).min(b - 1), floored)  # Changes nothing, but shows the range.


_promoted("fmod")(lambda call, a, b: _divide_integers(call, a, b)[1])


@_promoted("div")
def _div(call: Call, a: Cells, b: Cells, rounding_mode: str | None = None) -> Cells:
    if rounding_mode is None and is_float(a.kind):
        return a.op("fdiv", b)
    if rounding_mode is None:
        raise call.unknown(" on integers, called this way,")
    return _floor_divide(call, a, b) if rounding_mode == "floor" else _divide_integers(call, a, b)[0]


@operator("pow")
def _pow(call: Call, base: Any, exponent: Any) -> Cells:
    square, power = integers(call, number(call.read(base))), number(call.read(exponent))
    result = call.shadows.read(1, torch.int64)
    if isinstance(base, int) and base == 2:
        return wrap(_shift_left(call, result, power), call.dtype)
    # A negative power is 0 unless the base is 1 or -1, for which the exponent's lowest bit decides.
    vanishes = (power < 0) & square.ne(1) & square.ne(-1)
    for bit in range(8 * call.dtype.itemsize if isinstance(exponent, Tensor) else int(exponent).bit_length()):
        result = (power.op("shr", bit) & 1).eq(1).where(result * square, result)
        square = square * square
    return cast(vanishes.where(0, result), call.dtype)


@operator("clamp")
def _clamp(call: Call, x: Tensor, min: Any = None, max: Any = None) -> Cells:
    cells = integers(call, number(call.read(x)))
    if min is not None:
        call.shadows.condition(cells < (low := number(call.read(min))))
        cells = cells.max(low)
    if max is not None:
        call.shadows.condition(cells > (high := number(call.read(max))))
        cells = cells.min(high)
    return cells


operator("clamp_min")(_clamp)
operator("clamp_max")(lambda call, x, max: _clamp(call, x, None, max))
operator("relu")(lambda call, x: _clamp(call, x, 0))


def _unary(name: str, on_floats: Callable[[Cells], Cells], otherwise: Callable[[Cells], Cells] = lambda x: x) -> None:
    def row(call: Call, x: Tensor, *, decimals: int = 0) -> Cells:
        cells = call.shadows.read(x)
        return on_floats(cells) if is_float(cells.kind) else wrap(otherwise(cells), x.dtype)

    operator(name)(row)


def bits(x: Cells) -> Cells:
    return x.op("to_bits", kind="int", attr=int(x.kind[1:]))


def _with_sign(magnitude: Cells, source: Cells) -> Cells:
    return (bits(source) < 0).where(-magnitude, magnitude)


def _round(x: Cells) -> Cells:
    whole = 2.0**23 if x.kind == "f32" else 2.0**52  # From here up, every float is an integer.
    size = x.op("abs")
    return (size < whole).where(_with_sign(size + whole - whole, x), x)


def _trunc(x: Cells) -> Cells:
    return _with_sign(x.op("abs").op("floor"), x)


def _sign(x: Cells) -> Cells:
    if x.kind == "bool":
        return x
    return (x > 0).where(1, (x < 0).where(-1, x.tape.const(0, x.kind)))


def _never(x: Cells) -> Cells:
    return x.tape.const(False, "bool")


_unary("neg", lambda x: -x, lambda x: -x)
_unary("abs", lambda x: x.op("abs"), lambda x: x if x.kind == "bool" else (x < 0).where(-x, x))
_unary("sign", _sign, _sign)
_unary("sgn", _sign, _sign)
_unary("floor", lambda x: x.op("floor"))
_unary("ceil", lambda x: -(-x).op("floor"))
_unary("round", _round)
_unary("trunc", _trunc)
_unary("frac", lambda x: x - _trunc(x))
_unary("isnan", lambda x: x.ne(x), _never)
_unary("isinf", lambda x: x.op("abs").eq(np.inf), _never)
_unary("isposinf", lambda x: x.eq(np.inf), _never)
_unary("isneginf", lambda x: x.eq(-np.inf), _never)
_unary("signbit", lambda x: bits(x) < 0, lambda x: number(x) < 0)
_unary("bitwise_not", lambda x: x, lambda x: ~x if x.kind == "bool" else -1 - x)
_unary("simulacrum.sqrt", lambda x: x.op("sqrt"))
_unary("simulacrum.mix", lambda x: x, lambda x: x.op("mix"))
operator("copysign")(lambda call, x, source: _with_sign(call.read(x).op("abs"), call.read(source)))


@operator("nan_to_num")
def _nan_to_num(call: Call, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Cells:
    cells = call.read(x)
    if not is_float(cells.kind):
        return cells
    largest = torch.finfo(x.dtype).max
    finite = cells.eq(-np.inf).where(-largest if neginf is None else neginf, cells)
    return cells.ne(cells).where(nan or 0, cells.eq(np.inf).where(largest if posinf is None else posinf, finite))


def reinterpret(call: Call, x: Tensor, dtype: torch.dtype) -> Cells:
    cells, kind = call.shadows.read(x), kind_of(dtype)
    if dtype.itemsize != x.itemsize or kind == "bool":
        raise call.unknown(f" from {x.dtype} to {dtype}")
    if is_float(cells.kind):
        return bits(cells)
    return cells.op("from_bits", kind=kind, attr=8 * x.itemsize) if is_float(kind) else cast(cells, dtype)
