"""The meanings of arithmetic, functions, casts and writes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from simulacrum import math
from simulacrum.math import primitives
from simulacrum.rules.exact.mode import means
from simulacrum.support.torch_internals import assert_on_device

Operand = Tensor | float
# The deterministic mode is the whole process's, so two threads would each restore the other's.
_changing_mode = threading.RLock()


def _any_float(*values: object) -> bool:
    return any(x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in values)


def _for_floats(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, other: function(x, other) if _any_float(x, other) else NotImplemented


for _name in ("sin", "cos", "tan", "exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "sigmoid", "sqrt"):
    means(_name)(getattr(math, _name))
means("asin", "arcsin")(math.asin)
means("acos", "arccos")(math.acos)
means("atan", "arctan")(math.atan)
means("atan2", "arctan2")(lambda x, other: math.atan2(x, other))
means("hypot")(lambda x, other: math.hypot(x, other))
means("reciprocal")(lambda x: math.div(1.0, x))
means("rsqrt")(lambda x: math.div(1.0, math.sqrt(x)))
means("square")(lambda x: x * x)
means("pow")(_for_floats(math.pow))
means("minimum")(_for_floats(math.minimum))
means("maximum")(_for_floats(math.maximum))


def _dividing(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def meaning(x: Operand, other: Operand) -> Any:
        if _any_float(x, other):
            return function(x, other)
        if isinstance(other, Tensor) and other.is_cuda:  # CUDA would return an arbitrary number.
            assert_on_device(other.ne(0).all(), "integer division by zero")
        return NotImplemented

    return meaning


def _truncated_quotient(x: Operand, other: Operand) -> Tensor:
    return math.div(x, other).trunc()


_floor_divide = means("floor_divide", "__floordiv__")(_dividing(math.floor_divide))
means("remainder", "__mod__")(_dividing(math.remainder))
means("fmod")(_dividing(math.fmod))


@means("div", "divide", "true_divide", "__truediv__")
def _div(x: Operand, other: Operand, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return math.div(x, other)
    if rounding_mode == "floor":
        return _floor_divide(x, other)
    return _dividing(_truncated_quotient)(x, other)


@means("add")
def _add(x: Operand, other: Operand, *, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else x + other * alpha


@means("sub", "subtract")
def _sub(x: Operand, other: Operand, *, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else x - other * alpha


means("addcmul")(lambda x, tensor1, tensor2, *, value=1: x + tensor1 * tensor2 * value)
means("addcdiv")(lambda x, tensor1, tensor2, *, value=1: x + math.div(tensor1, tensor2) * value)
means("lerp")(lambda x, end, weight: x + weight * (end - x))


@means("clamp", "clip")
def _clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Any:
    if not _any_float(x, min, max) or (min is None and max is None):
        return NotImplemented
    return math.clamp(x, min, max)


means("clamp_min")(lambda x, min: _clamp(x, min=min))
means("clamp_max")(lambda x, max: _clamp(x, max=max))
means("relu")(lambda x: _clamp(x, min=0))
means("hardtanh")(lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val))


@means("round")
def _round(x: Tensor, *, decimals: int = 0) -> Any:
    if decimals == 0 or not x.is_floating_point():
        return NotImplemented
    scale = 10.0 ** abs(decimals)
    return math.div((x * scale).round(), scale) if decimals > 0 else math.div(x, scale).round() * scale


def _integer_dtype(target: object) -> torch.dtype | None:
    """The integer dtype that `target` names, in any of torch's spellings."""
    if isinstance(target, str) and target.endswith("Tensor"):  # As in "torch.cuda.LongTensor".
        target = getattr(torch, target.rpartition(".")[2], None)
    dtype = torch.int64 if target is int else getattr(target, "dtype", target)
    if not isinstance(dtype, torch.dtype) or dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return None
    return dtype


def saturated(x: object, target: object) -> Any:
    """Floats to integers saturate. Every other cast is left to torch."""
    dtype = _integer_dtype(target)
    if dtype is not None and isinstance(x, Tensor) and x.is_floating_point():
        return primitives.saturate(x, dtype)
    return NotImplemented


def _conversion(stock: Callable[..., Tensor]) -> Callable[..., Any]:
    """For a call that takes a tensor, and among its other arguments the dtype to give it."""

    def meaning(x: object, *args: Any, **kwargs: Any) -> Any:
        for target in (*args, *kwargs.values()):
            integers = saturated(x, target)
            if integers is not NotImplemented:
                return stock(integers, *args, **kwargs)  # It may also name a device.
        return NotImplemented

    return meaning


for _name in ("to", "type", "type_as"):
    means(_name)(_conversion(lambda x, *args, _name=_name, **kwargs: getattr(x, _name)(*args, **kwargs)))
means("as_tensor", "tensor")(_conversion(lambda x, dtype=None, device=None, **options: x.to(device)))
means("asarray")(_conversion(lambda x, device=None, **options: x.to(device)))


@means("new_tensor")
def _new_tensor(x: Tensor, data: object, *, dtype: object = None, device: Any = None) -> Any:
    integers = saturated(data, dtype or x.dtype)
    return integers if integers is NotImplemented else integers.to(device or x.device)


@means("__deepcopy__")
def _deepcopy(x: Tensor, memo: dict[int, object]) -> Tensor:
    """The stock call copies the storage, where the tracer cannot follow."""
    return x.clone()


for _name, _dtype in {
    "long": torch.int64,
    "int": torch.int32,
    "short": torch.int16,
    "char": torch.int8,
    "byte": torch.uint8,
}.items():
    means(_name)(lambda x, *, _dtype=_dtype: saturated(x, _dtype))

means("copy")(lambda x, source, non_blocking=False: saturated(source, x.dtype))


@contextmanager
def writes_in_order(x: Tensor) -> Iterator[None]:
    """Make the last of several writes to one element win, where the CPU's threads would let any of them.

    CUDA is left alone, because its deterministic mode waits for the host.
    """
    with _changing_mode:
        before = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode(before or int(x.is_cpu))
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(before)


@means("__setitem__")
def _set_item(x: Tensor, index: Any, value: object) -> Any:
    if not isinstance(value, Tensor):
        return NotImplemented
    cast = saturated(value, x.dtype)
    with writes_in_order(x):
        x[index] = value if cast is NotImplemented else cast
    return None


@means("index_put_")
def _index_put(x: Tensor, indices: tuple[Tensor, ...], values: Tensor, accumulate: bool = False) -> Tensor:
    with writes_in_order(x):
        return x.index_put_(indices, values, accumulate)


means("index_put")(lambda x, *args, **kwargs: _index_put(x.clone(), *args, **kwargs))


@means("one_hot")
def _one_hot(x: Tensor, num_classes: int = -1) -> Any:
    if num_classes < 0:
        return NotImplemented
    # The stock call reads its input on the host to check it; scatter checks where the data is.
    return x.new_zeros((*x.shape, num_classes)).scatter_(-1, x.unsqueeze(-1), 1)
