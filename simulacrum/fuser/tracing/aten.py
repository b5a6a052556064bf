"""The elementwise operations that can be fused: a handler for each ATen operator, in `OPERATORS`.

A handler gets the `Call` and the operator's own arguments. It reads tensors as `Cells`, whose operators record IR
operations on the tape, and returns the result's cells, or a tuple of them for several results:

    @operator("logical_and")
    def _logical_and(call: Call, a: Tensor, b: Tensor) -> Cells:
        return as_bools(call, a) & as_bools(call, b)

One name covers all overloads and the in-place form. Integer cells are int64, so `wrap` a result that may overflow a
narrower dtype. `_promoted` and `_unary` do that, and the reading, for the common cases.

Float operations whose stock meaning varies by device have no handler: `simulacrum.rules.exact` turns them into these
before they get here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum.errors import FusionError
from simulacrum.fuser.ir.nodes import INT64, is_float
from simulacrum.fuser.tracing.origins import refusal
from simulacrum.fuser.tracing.shadows import Shadows, cast, to_bits, wrap
from simulacrum.fuser.tracing.tape import Cells

Operand = Tensor | float


@dataclass
class Call:
    """One call of an operator, as its handler sees it."""

    name: str
    shadows: Shadows
    selection: Cells | None  # The mask that picked the arguments' first axis, if one did.
    dtype: torch.dtype = torch.int64  # Of the result, or of the first one.

    def read(self, value: Operand) -> Cells:
        """An argument, converted to `dtype`."""
        return self.shadows.read(value, self.dtype)

    def unknown(self, detail: str = "") -> FusionError:
        """The refusal to raise for an operator, or a way of calling it, that has no handler."""
        return refusal(
            f"the operation {self.name}{detail} cannot be fused. Write it with arithmetic, torch.where, indexing "
            "and the other operations that docs/writing-an-env.md lists"
        )


OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a handler for these ATen operators. One of ours, from `math.primitives`, is "simulacrum.<name>"."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS.update(dict.fromkeys(names, handler))
        return handler

    return register


def _promoted(*names: str) -> Callable[[Callable[..., Cells]], Callable[..., Cells]]:
    """Registers a handler whose two operands are first brought to their common dtype, as `call.dtype`."""

    def register(function: Callable[..., Cells]) -> Callable[..., Cells]:
        def handler(call: Call, a: Operand, b: Operand, **options: Any) -> Cells:
            if options.pop("alpha", 1) != 1:
                raise call.unknown(" with alpha")
            call.dtype = torch.result_type(a, b)
            return wrap(function(call, call.read(a), call.read(b), **options), call.dtype)

        operator(*names)(handler)
        return function

    return register


def as_numbers(cells: Cells) -> Cells:
    return cast(cells, torch.int64) if cells.kind == "bool" else cells


def refuse_floats(call: Call, cells: Cells) -> Cells:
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
_promoted("minimum")(lambda call, a, b: a & b if a.kind == "bool" else refuse_floats(call, a).min(b))
_promoted("maximum")(lambda call, a, b: a | b if a.kind == "bool" else refuse_floats(call, a).max(b))
_promoted("simulacrum.fmod")(lambda call, a, b: a.op("fmod", b))
_promoted("eq")(lambda call, a, b: ~(a ^ b) if a.kind == "bool" else a.eq(b))
_promoted("ne")(lambda call, a, b: a ^ b if a.kind == "bool" else a.ne(b))
_promoted("lt")(lambda call, a, b: as_numbers(a) < as_numbers(b))
_promoted("le")(lambda call, a, b: as_numbers(a) <= as_numbers(b))
_promoted("gt")(lambda call, a, b: as_numbers(a) > as_numbers(b))
_promoted("ge")(lambda call, a, b: as_numbers(a) >= as_numbers(b))


def as_bools(call: Call, x: Operand) -> Cells:
    return call.shadows.read(x, torch.bool)


operator("logical_and")(lambda call, a, b: as_bools(call, a) & as_bools(call, b))
operator("logical_or")(lambda call, a, b: as_bools(call, a) | as_bools(call, b))
operator("logical_xor")(lambda call, a, b: as_bools(call, a) ^ as_bools(call, b))
operator("logical_not")(lambda call, a: ~as_bools(call, a))
operator("where")(lambda call, condition, a, b: as_bools(call, condition).where(call.read(a), call.read(b)))
operator("masked_fill")(lambda call, x, mask, value: as_bools(call, mask).where(call.read(value), call.read(x)))
operator("_to_copy", "clone", "lift_fresh_copy")(lambda call, x, **options: call.read(x))
operator("simulacrum.saturate")(lambda call, x, dtype: cast(call.shadows.read(x), dtype))
operator("copy", "fill")(lambda call, x, source, non_blocking=False: call.read(source))
operator("zero")(lambda call, x: call.read(0))


@_promoted("bitwise_left_shift", "__lshift__", "__ilshift__")
def _shift_left(call: Call, a: Cells, count: Cells) -> Cells:
    last = 8 * call.dtype.itemsize - 1
    return ((count < 0) | (count > last)).where(0, a.op("shl", count.max(0).min(last)))


@_promoted("bitwise_right_shift", "__rshift__", "__irshift__")
def _shift_right(call: Call, a: Cells, count: Cells) -> Cells:
    width = 8 * call.dtype.itemsize
    last = width - 1 if call.dtype.is_signed else width  # From this count up, every shift gives the same.
    return a.op("shr", (count < 0).where(last, count.max(0).min(last)))


def _divide_integers(call: Call, a: Cells, b: Cells) -> tuple[Cells, Cells, Cells]:
    """The quotient and remainder toward zero, and where flooring would give others."""
    refuse_floats(call, a)
    call.shadows.fault(b.eq(0), ZeroDivisionError, "integer division by zero", call.selection)
    # Processors trap on both of these; the second overflows back to the dividend.
    divisor = (b.eq(0) | (b.eq(-1) & a.eq(INT64[0]))).where(1, b)
    remainder = a.op("rem", divisor)
    return a.op("div", divisor), remainder, remainder.ne(0) & ((a < 0) ^ (b < 0))


@_promoted("floor_divide")
def _floor_divide(call: Call, a: Cells, b: Cells) -> Cells:
    quotient, _, inexact = _divide_integers(call, a, b)
    return quotient - as_numbers(inexact)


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
def _pow(call: Call, base: Operand, exponent: Operand) -> Cells:
    """Integer powers, by repeated squaring."""
    square = refuse_floats(call, as_numbers(call.read(base)))
    power = as_numbers(call.read(exponent))
    result = call.shadows.read(1, torch.int64)
    if isinstance(base, int) and base == 2:
        return wrap(_shift_left(call, result, power), call.dtype)
    # A negative power is 0 unless the base is 1 or -1, for which the exponent's lowest bit decides.
    vanishes = (power < 0) & square.ne(1) & square.ne(-1)
    exponent_bits = 8 * call.dtype.itemsize if isinstance(exponent, Tensor) else int(exponent).bit_length()
    for bit in range(exponent_bits):
        result = (power.op("shr", bit) & 1).eq(1).where(result * square, result)
        square = square * square
    return cast(vanishes.where(0, result), call.dtype)


@operator("clamp")
def _clamp(call: Call, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Cells:
    cells = refuse_floats(call, as_numbers(call.read(x)))
    if min is not None:
        low = as_numbers(call.read(min))
        call.shadows.condition(cells < low)
        cells = cells.max(low)
    if max is not None:
        high = as_numbers(call.read(max))
        call.shadows.condition(cells > high)
        cells = cells.min(high)
    return cells


operator("clamp_min")(_clamp)
operator("clamp_max")(lambda call, x, max: _clamp(call, x, None, max))
operator("relu")(lambda call, x: _clamp(call, x, 0))


def _unary(name: str, on_floats: Callable[[Cells], Cells], otherwise: Callable[[Cells], Cells] = lambda x: x) -> None:
    """Register an operator of one tensor. `otherwise` handles integers and bools."""

    def handler(call: Call, x: Tensor, *, decimals: int = 0) -> Cells:
        cells = call.shadows.read(x)
        return on_floats(cells) if is_float(cells.kind) else wrap(otherwise(cells), x.dtype)

    operator(name)(handler)


def _with_sign(magnitude: Cells, source: Cells) -> Cells:
    return (to_bits(source) < 0).where(-magnitude, magnitude)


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
_unary("signbit", lambda x: to_bits(x) < 0, lambda x: as_numbers(x) < 0)
_unary("bitwise_not", lambda x: x, lambda x: ~x if x.kind == "bool" else -1 - x)
_unary("simulacrum.sqrt", lambda x: x.op("sqrt"))
_unary("simulacrum.mix", lambda x: x, lambda x: x.op("mix"))
operator("copysign")(lambda call, x, source: _with_sign(call.read(x).op("abs"), call.read(source)))


@operator("nan_to_num")
def _nan_to_num(
    call: Call, x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Cells:
    cells = call.read(x)
    if not is_float(cells.kind):
        return cells
    largest = torch.finfo(x.dtype).max
    finite = cells.eq(-np.inf).where(-largest if neginf is None else neginf, cells)
    return cells.ne(cells).where(nan or 0, cells.eq(np.inf).where(largest if posinf is None else posinf, finite))
