"""Gives stock torch calls the one meaning that `spec.md` states, while rules run or are traced."""

import inspect
import math as python_math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulacrum import math, primitives

Dims = int | Sequence[int] | None

# A meaning returns NotImplemented where the stock call is exact already, as it is for most integer work.
_MEANINGS: dict[str, Callable[..., Any]] = {}
_REFLECTED = {
    "__rdiv__": "div",
    "__rtruediv__": "div",
    "__rfloordiv__": "floor_divide",
    "__rmod__": "remainder",
    "__rpow__": "pow",
    "__rmatmul__": "matmul",
}
_IN_PLACE = {
    "__idiv__": "div",
    "__itruediv__": "div",
    "__ifloordiv__": "floor_divide",
    "__imod__": "remainder",
    "__ipow__": "pow",
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "exponent": "other", "ord": "p"}
_INEXACT = (torch.float16, torch.bfloat16, torch.complex64, torch.complex128)


class ExactMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        base = _REFLECTED.get(name) or _IN_PLACE.get(name) or name
        in_place = name in _IN_PLACE
        if base not in _MEANINGS and base.endswith("_"):
            base, in_place = base[:-1], True
        meaning = _MEANINGS.get(base)
        if meaning is None or any(isinstance(x, Tensor) and x.dtype in _INEXACT for x in args):
            return func(*args, **kwargs)

        options = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        operands = args[::-1] if name in _REFLECTED else args
        if "input" in options:
            operands = (options.pop("input"), *operands)
        out = options.pop("out", None)
        if options.pop("inplace", False) or in_place:
            out = operands[0]
        try:
            result = meaning(*operands, **options)
        except TypeError:
            if _accepts(meaning, operands, options):
                raise
            result = NotImplemented  # Let torch word the error, or run the overload that we do not cover.
        if result is NotImplemented:
            return func(*args, **kwargs)
        if out is None:
            return result
        if not torch.can_cast(result.dtype, out.dtype):
            raise RuntimeError(f"{name} gives {result.dtype}, which cannot be written to a {out.dtype} tensor")
        return out.copy_(result)


def _accepts(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _means(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(meaning: Callable[..., Any]) -> Callable[..., Any]:
        _MEANINGS.update(dict.fromkeys(names, meaning))
        return meaning

    return register


def _any_float(*values: Any) -> bool:
    return any(x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in values)


def _for_floats(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, other: function(x, other) if _any_float(x, other) else NotImplemented


def _register_functions() -> None:
    for name in (
        "sin",
        "cos",
        "tan",
        "exp",
        "expm1",
        "log",
        "log1p",
        "log2",
        "log10",
        "tanh",
        "sigmoid",
        "sqrt",
    ):
        _MEANINGS[name] = getattr(math, name)
    for name in ("asin", "acos", "atan"):
        _MEANINGS[name] = _MEANINGS[f"arc{name[1:]}"] = getattr(math, name)
    _means("atan2", "arctan2")(lambda x, other: math.atan2(x, other))
    _means("hypot")(lambda x, other: math.hypot(x, other))
    _means("reciprocal")(lambda x: math.div(1.0, x))
    _means("rsqrt")(lambda x: math.div(1.0, math.sqrt(x)))
    _means("square")(lambda x: x * x)
    _means("pow")(_for_floats(math.pow))
    _means("minimum")(_for_floats(math.minimum))
    _means("maximum")(_for_floats(math.maximum))


_register_functions()


def _dividing(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def meaning(x: Any, other: Any) -> Any:
        if _any_float(x, other):
            return function(x, other)
        if isinstance(other, Tensor) and other.is_cuda:  # CUDA would return an arbitrary number.
            torch._assert_async(other.ne(0).all(), "integer division by zero")
        return NotImplemented

    return meaning


def _truncated_quotient(x: Any, other: Any) -> Tensor:
    return math.div(x, other).trunc()


_floor_divide = _means("floor_divide", "__floordiv__")(_dividing(math.floor_divide))
_means("remainder", "__mod__")(_dividing(math.remainder))
_means("fmod")(_dividing(math.fmod))


@_means("div", "divide", "true_divide", "__truediv__")
def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return math.div(x, other)
    return (_floor_divide if rounding_mode == "floor" else _dividing(_truncated_quotient))(x, other)


@_means("add")
def _add(x: Any, other: Any, *, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else x + other * alpha


@_means("sub", "subtract")
def _sub(x: Any, other: Any, *, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else x - other * alpha


_means("addcmul")(lambda x, tensor1, tensor2, *, value=1: x + tensor1 * tensor2 * value)
_means("addcdiv")(lambda x, tensor1, tensor2, *, value=1: x + math.div(tensor1, tensor2) * value)
_means("lerp")(lambda x, end, weight: x + weight * (end - x))


@_means("clamp", "clip")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    if not _any_float(x, min, max) or (min is None and max is None):
        return NotImplemented
    return math.clamp(x, min, max)


_means("clamp_min")(lambda x, min: _clamp(x, min=min))
_means("clamp_max")(lambda x, max: _clamp(x, max=max))
_means("relu")(lambda x: _clamp(x, min=0))
_means("hardtanh")(lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val))


@_means("round")
def _round(x: Tensor, *, decimals: int = 0) -> Any:
    if decimals == 0 or not x.is_floating_point():
        return NotImplemented
    scale = 10.0 ** abs(decimals)
    return math.div((x * scale).round(), scale) if decimals > 0 else math.div(x, scale).round() * scale


def _cast(x: Tensor, dtype: Any) -> Any:
    integer = isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex)
    if integer and dtype != torch.bool and isinstance(x, Tensor) and x.is_floating_point():
        return primitives.saturate(x, dtype)
    return NotImplemented


@_means("to", "type", "type_as", "as_tensor")
def _to(x: Any, *args: Any, **kwargs: Any) -> Any:
    for target in (*args, *kwargs.values()):
        result = _cast(x, target.dtype if isinstance(target, Tensor) else target)
        if result is not NotImplemented:
            return result
    return NotImplemented


for _name, _dtype in {
    "long": torch.int64,
    "int": torch.int32,
    "short": torch.int16,
    "char": torch.int8,
    "byte": torch.uint8,
}.items():
    _means(_name)(lambda x, *, _dtype=_dtype: _cast(x, _dtype))

_means("copy")(lambda x, source, non_blocking=False: _cast(source, x.dtype))


@_means("__setitem__")
def _set_item(x: Tensor, index: Any, value: Any) -> Any:
    cast = _cast(value, x.dtype)
    return NotImplemented if cast is NotImplemented else x.__setitem__(index, cast)


@_means("one_hot")
def _one_hot(x: Tensor, num_classes: int = -1) -> Any:
    if num_classes < 0:
        return NotImplemented
    # The stock call reads its input on the host to check it; scatter checks where the data is.
    return x.new_zeros((*x.shape, num_classes)).scatter_(-1, x.unsqueeze(-1), 1)


def flatten_dims(x: Tensor, dim: Dims, keepdim: bool) -> tuple[Tensor, list[int]]:
    """`x` with the reduced axes merged into the last one, in row-major order, and the result's shape."""
    chosen = [dim] if isinstance(dim, int) else list(dim or range(x.dim()))
    if x.dim() == 0:
        return x.reshape(1), []
    if any(not -x.dim() <= axis < x.dim() for axis in chosen):
        raise IndexError(f"dimension {dim} is out of range for a tensor with {x.dim()} dimensions")
    reduced = sorted(axis % x.dim() for axis in chosen)
    kept = [axis for axis in range(x.dim()) if axis not in reduced]
    terms = python_math.prod(x.shape[axis] for axis in reduced)
    shape = [x.shape[axis] if axis in kept else 1 for axis in (range(x.dim()) if keepdim else kept)]
    return x.permute(kept + reduced).reshape(*(x.shape[axis] for axis in kept), terms), shape


def _reduction(fold: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def meaning(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        if not (dtype or x.dtype).is_floating_point or x.numel() == 0:
            return NotImplemented
        terms, shape = flatten_dims(x.to(dtype or x.dtype), dim, keepdim)
        return fold(terms).reshape(shape)

    return meaning


_sum = _means("sum")(_reduction(math.sum))
_mean = _means("mean")(_reduction(lambda terms: math.div(math.sum(terms), terms.shape[-1])))
_amax = _means("amax")(_reduction(lambda terms: primitives.extreme(terms, True)))
_amin = _means("amin")(_reduction(lambda terms: primitives.extreme(terms, False)))
_means("prod")(_reduction(lambda terms: primitives.scan(terms, True)[..., -1]))


def _extreme(largest: bool) -> Callable[..., Any]:
    def meaning(x: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if isinstance(dim, Tensor) or other is not None:
            return _MEANINGS["maximum" if largest else "minimum"](x, dim if other is None else other)
        values = (_amax if largest else _amin)(x, dim, keepdim)
        if dim is None or values is NotImplemented:
            return values
        if largest:
            return torch.return_types.max((values, x.argmax(dim, keepdim)))
        return torch.return_types.min((values, x.argmin(dim, keepdim)))

    return meaning


_means("max")(_extreme(largest=True))
_means("min")(_extreme(largest=False))


@_means("cumsum")
def _cumsum(x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    return math.cumsum(x.to(dtype or x.dtype), dim) if (dtype or x.dtype).is_floating_point else NotImplemented


@_means("cumprod")
def _cumprod(x: Tensor, dim: int) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    return primitives.scan(x.movedim(dim, -1), True).movedim(-1, dim)


@_means("var")
def _var(
    x: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: int | None = None,
) -> Any:
    if isinstance(dim, bool):
        return _var(x, None, dim)
    spread = x - _mean(x, dim, True)
    total = _sum(spread * spread, dim, keepdim)
    return math.div(total, x.numel() // total.numel() - (unbiased if correction is None else correction))


_means("std")(lambda *args, **kwargs: math.sqrt(_var(*args, **kwargs)))


@_means("linalg_vector_norm")
def _vector_norm(x: Tensor, p: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if not x.is_floating_point() or p == "nuc":
        return NotImplemented
    x = x.to(dtype or x.dtype)
    if p in (2, "fro", None):
        return math.sqrt(_sum(x * x, dim, keepdim))
    if abs(p) == python_math.inf:
        return (_amax if p > 0 else _amin)(x.abs(), dim, keepdim)
    if p == 0:
        return _sum(x != 0, dim, keepdim, dtype=x.dtype)
    return math.pow(_sum(math.pow(x.abs(), p), dim, keepdim), 1 / p)


_means("norm")(_vector_norm)


@_means("linalg_norm")
def _linalg_norm(x: Tensor, p: Any = None, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    axes = x.dim() if dim is None else 1 if isinstance(dim, int) else len(dim)
    of_matrix = axes == 2 and p not in (None, "fro")
    return NotImplemented if of_matrix else _vector_norm(x, p, dim, keepdim, dtype)


@_means("normalize")
def _normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    return math.div(x, math.maximum(_vector_norm(x, p, dim, True), eps))


@_means("cdist")
def _cdist(x: Tensor, other: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    return _vector_norm(x.unsqueeze(-2) - other.unsqueeze(-3), p, -1)


@_means("softmax")
def _softmax(x: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Any:
    x = x.to(dtype or x.dtype)
    weights = math.exp(x - _amax(x, dim, True))
    return math.div(weights, _sum(weights, dim, True))


def _total(products: Tensor, dim: list[int]) -> Tensor:
    return _sum(products, dim) if products.is_floating_point() else products.sum(dim, dtype=products.dtype)


@_means("matmul", "__matmul__", "mm", "bmm", "mv", "dot", "linalg_matmul")
def _matmul(x: Tensor, other: Tensor) -> Any:
    left = x.unsqueeze(0) if x.dim() == 1 else x
    right = other.unsqueeze(-1) if other.dim() == 1 else other
    if min(x.dim(), other.dim()) == 0 or x.dtype != other.dtype or left.shape[-1] != right.shape[-2]:
        return NotImplemented
    # Term by term, so that memory stays that of the result.
    total: Any = 0
    for k in range(left.shape[-1]):
        total = total + left[..., :, k, None] * right[..., k, None, :]
    if not isinstance(total, Tensor):
        return NotImplemented
    total = total.squeeze(-2) if x.dim() == 1 else total
    return total.squeeze(-1) if other.dim() == 1 else total


@_means("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    product = _matmul(x, weight.t())
    return product if bias is None or product is NotImplemented else product + bias


@_means("cross", "linalg_cross")
def _cross(x: Tensor, other: Tensor, dim: int | None = None) -> Any:
    dim = -1 if dim is None else dim
    if x.shape[dim] != 3 or other.shape[dim] != 3:
        return NotImplemented
    return x.roll(-1, dim) * other.roll(1, dim) - x.roll(1, dim) * other.roll(-1, dim)


@_means("einsum")
def _einsum(equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str) or "->" not in equation or "." in equation:
        return NotImplemented
    inputs, result = equation.replace(" ", "").split("->")
    tensors = operands if isinstance(operands[0], Tensor) else operands[0]
    letters = "".join(dict.fromkeys(result + inputs.replace(",", "")))
    product = None
    for axes, tensor in zip(inputs.split(","), tensors, strict=True):
        ordered = torch.einsum(f"{axes}->{''.join(c for c in letters if c in axes)}", tensor)
        aligned = ordered[tuple(slice(None) if c in axes else None for c in letters)]
        product = aligned if product is None else product * aligned
    summed = list(range(len(result), len(letters)))
    return _total(product, summed) if summed and product is not None else product
