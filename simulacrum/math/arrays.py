"""The few operations that torch and NumPy spell differently, and the handling of arguments.

Inside a definition every value is a tensor, or every value is a NumPy array or scalar, or a lane kernel's
stand-in for one. Python numbers appear only as constants, which are rounded to the dtype of the other operand.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from simulacrum.math.marks import hides_comparisons

# A tensor, a NumPy array or scalar, or a Python number. No static type covers their operators.
Value: TypeAlias = Any
_Function = TypeVar("_Function", bound=Callable[..., Value])

FRACTION_BITS = {32: 23, 64: 52}
EXPONENT_BIAS = {32: 127, 64: 1023}
# Adding this rounds a float to a whole number, and leaves that number in the sum's low bits.
ROUNDER = {32: 1.5 * 2**23, 64: 1.5 * 2**52}

_TORCH_FLOATS = {32: torch.float32, 64: torch.float64}
_TORCH_INTEGERS = {32: torch.int32, 64: torch.int64}
_NUMPY_FLOATS: dict[int, Any] = {32: np.float32, 64: np.float64}
_NUMPY_INTEGERS: dict[int, Any] = {32: np.int32, 64: np.int64}
_NUMPY = (np.generic, np.ndarray)


def is_python_number(x: Value) -> bool:
    # np.float64 is a subclass of float.
    return isinstance(x, (int, float)) and not isinstance(x, np.generic)


def is_float(x: Value) -> bool:
    """Whether `x` is a float, and not an integer or a bool. Anything else is refused."""
    if isinstance(x, Tensor):
        if x.dtype in (torch.float32, torch.float64):
            return True
        if not (x.dtype.is_floating_point or x.dtype.is_complex):
            return False
    elif isinstance(x, _NUMPY):
        if x.dtype.char in "fd":
            return True
        if x.dtype.kind in "biu":
            return False
    elif isinstance(x, (int, float)):
        return isinstance(x, float)
    found = getattr(x, "dtype", type(x).__name__)
    raise TypeError(f"simulacrum.math takes float32, float64, integers and bools, not {found}")


def width(x: Value) -> int:
    return 8 * x.dtype.itemsize


def _common_width(arrays: Sequence[Value]) -> int:
    """Floats decide the dtype, as in torch; integers alone become float32."""
    return max((width(x) for x in arrays if is_float(x)), default=32)


def _as_tensors(values: Sequence[Value], integral: bool) -> list[Tensor]:
    if any(isinstance(x, np.ndarray) for x in values):
        raise TypeError("simulacrum.math cannot mix tensors with NumPy arrays")
    tensors = [x for x in values if isinstance(x, Tensor)]
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    if integral:
        leader = max(tensors, key=lambda x: (x.dtype != torch.bool, x.ndim > 0))
        dtype = functools.reduce(torch.promote_types, (torch.result_type(leader, x) for x in values))
    else:
        # In torch, a 0-dim tensor yields to a float tensor that has dimensions.
        bits = _common_width([x for x in tensors if x.ndim and is_float(x)] or tensors)
        dtype = _TORCH_FLOATS[bits]

    def convert(x: Value) -> Tensor:
        if isinstance(x, Tensor):
            # CUDA would treat a 0-dim CPU divisor as a Python scalar, and multiply by its reciprocal.
            return (x.to(device) if x.ndim == 0 and x.device != device else x).to(dtype)
        # Rounded here because torch.full refuses a number that overflows the dtype.
        number = int(x) if integral else float(_NUMPY_FLOATS[bits](x))
        return torch.full((), number, dtype=dtype, device=device)

    return [convert(x) for x in values]


def _as_numpy(values: Sequence[Value], integral: bool) -> Sequence[Value]:
    if integral:
        scalar_type = np.result_type(*values).type
    else:
        scalar_type = _NUMPY_FLOATS[_common_width([x for x in values if isinstance(x, _NUMPY)])]
    if any(isinstance(x, np.ndarray) for x in values):
        return np.broadcast_arrays(*(np.asarray(x, scalar_type) for x in values))
    return [scalar_type(x) for x in values]


def evaluate(definition: Callable[..., Value], *values: Value, keep_integers: bool = False) -> Value:
    """Run a definition on arguments brought to one library and dtype, and answer in their kind."""
    if hasattr(values[0], "symbolic"):
        return definition(*values)
    floats = [is_float(x) for x in values]
    integral = keep_integers and not any(floats)
    with np.errstate(all="ignore"):
        if any(isinstance(x, Tensor) for x in values):
            return definition(*_as_tensors(values, integral))
        if any(isinstance(x, _NUMPY) for x in values):
            return definition(*_as_numpy(values, integral))
        if integral:
            return definition(*values)
        return float(definition(*map(np.float64, values)))


def elementwise(definition: _Function) -> _Function:
    """Let a definition written for floats of one dtype take any mix of arguments, and hide its comparisons."""
    hidden = hides_comparisons(definition)

    @functools.wraps(definition)
    def function(*values: Value) -> Value:
        return evaluate(hidden, *values)

    return cast(_Function, function)


def constant(number: float, like: Value) -> Value:
    """A scalar with the dtype and device of `like`."""
    if isinstance(like, Tensor):
        return torch.full((), number, dtype=like.dtype, device=like.device)
    return like.dtype.type(number)


def full_like(x: Value, number: float) -> Value:
    return torch.full_like(x, number) if isinstance(x, Tensor) else np.full_like(x, number)[()]


def where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """One of the two values may be a Python float, which takes the dtype of the other."""
    if type(chosen) is float:
        chosen = constant(chosen, otherwise)
    elif type(otherwise) is float:
        otherwise = constant(otherwise, chosen)
    if isinstance(condition, (np.bool_, bool)):
        return chosen if condition else otherwise
    if isinstance(condition, Tensor):
        return torch.where(condition, chosen, otherwise)
    return np.where(condition, chosen, otherwise)


def floor(x: Value) -> Value:
    return torch.floor(x) if isinstance(x, Tensor) else np.floor(x)


def to_float(x: Value, bits: int) -> Value:
    return x.to(_TORCH_FLOATS[bits]) if isinstance(x, Tensor) else x.astype(_NUMPY_FLOATS[bits])


def low_word(x: Value) -> Value:
    """The low 32 bits of integers, as int32."""
    return x.to(torch.int32) if isinstance(x, Tensor) else x.astype(np.int32)


def to_bits(x: Value) -> Value:
    integers = _TORCH_INTEGERS if isinstance(x, Tensor) else _NUMPY_INTEGERS
    return x.view(integers[width(x)])


def from_bits(x: Value) -> Value:
    floats = _TORCH_FLOATS if isinstance(x, Tensor) else _NUMPY_FLOATS
    return x.view(floats[width(x)])


def flip_sign(x: Value, bits: Value) -> Value:
    """`x`, negated where the top bit of the integers `bits` is set."""
    return from_bits(to_bits(x) ^ (bits & -(1 << (width(x) - 1))))


def with_sign(magnitude: Value, source: Value) -> Value:
    """copysign, for a magnitude whose own sign bit is clear."""
    return flip_sign(magnitude, to_bits(source))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The constant term comes first."""
    total: Value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x * total + coefficient
    return total
