"""The meanings of sums, extremes, orders and products of tensors."""

import functools
import math as python_math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from simulacrum import math
from simulacrum.math import primitives
from simulacrum.rules.exact.elementwise import saturated
from simulacrum.rules.exact.mode import MEANINGS, means

Dims = int | Sequence[int] | None
IntPair = int | tuple[int, ...] | list[int]  # For the height and the width, or one number for both.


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
    if keepdim:
        shape = [x.shape[axis] if axis in kept else 1 for axis in range(x.dim())]
    else:
        shape = [x.shape[axis] for axis in kept]
    return x.permute(kept + reduced).reshape(*(x.shape[axis] for axis in kept), terms), shape


def _is_float(dtype: object) -> bool:
    return dtype is float or getattr(dtype, "is_floating_point", False)


def _reduction(
    fold: Callable[[Tensor], Tensor], of_integers: Callable[..., Tensor] | None = None
) -> Callable[..., Any]:
    """`of_integers` is the stock reduction, for floats that the `dtype` argument casts to integers first."""

    def meaning(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
        integers = saturated(x, dtype)
        if of_integers is not None and integers is not NotImplemented:
            terms, shape = flatten_dims(integers, dim, keepdim)
            return of_integers(terms, -1, dtype=dtype).reshape(shape)
        if not _is_float(dtype or x.dtype) or x.numel() == 0:
            return NotImplemented
        terms, shape = flatten_dims(x.to(dtype or x.dtype), dim, keepdim)
        return fold(terms).reshape(shape)

    return meaning


_sum = means("sum")(_reduction(math.sum, torch.sum))
_mean = means("mean")(_reduction(lambda terms: math.div(math.sum(terms), terms.shape[-1])))
_amax = means("amax")(_reduction(lambda terms: primitives.extreme(terms, True)))
_amin = means("amin")(_reduction(lambda terms: primitives.extreme(terms, False)))
means("prod")(_reduction(lambda terms: primitives.scan(terms, True)[..., -1], torch.prod))


def _extreme(largest: bool) -> Callable[..., Any]:
    def meaning(
        x: Tensor, dim: Tensor | int | None = None, keepdim: bool = False, *, other: Tensor | None = None
    ) -> Any:
        if isinstance(dim, Tensor) or other is not None:
            return MEANINGS["maximum" if largest else "minimum"](x, dim if other is None else other)
        values = (_amax if largest else _amin)(x, dim, keepdim)
        if dim is None or values is NotImplemented:
            return values
        if largest:
            return torch.return_types.max((values, x.argmax(dim, keepdim)))
        return torch.return_types.min((values, x.argmin(dim, keepdim)))

    return meaning


means("max")(_extreme(largest=True))
means("min")(_extreme(largest=False))


@means("cumsum")
def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if _is_float(dtype or x.dtype):
        return math.cumsum(x.to(dtype or x.dtype), dim)
    integers = saturated(x, dtype)
    return integers if integers is NotImplemented else integers.cumsum(dim, dtype=dtype)


@means("cumprod")
def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if not _is_float(dtype or x.dtype):
        integers = saturated(x, dtype)
        return integers if integers is NotImplemented else integers.cumprod(dim, dtype=dtype)
    return primitives.scan(x.to(dtype or x.dtype).movedim(dim, -1), True).movedim(-1, dim)


@means("var")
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
    deviations = x - _mean(x, dim, True)
    total = _sum(deviations * deviations, dim, keepdim)
    if correction is None:
        correction = int(unbiased)
    count = x.numel() // total.numel()
    return math.div(total, count - correction)


means("std")(lambda *args, **kwargs: math.sqrt(_var(*args, **kwargs)))


@means("linalg_vector_norm")
def _vector_norm(
    x: Tensor, p: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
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


means("norm")(_vector_norm)


@means("linalg_norm")
def _linalg_norm(
    x: Tensor, p: Any = None, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    if dim is None:
        axes = x.dim()
    elif isinstance(dim, int):
        axes = 1
    else:
        axes = len(dim)
    of_matrix = axes == 2 and p not in (None, "fro")
    return NotImplemented if of_matrix else _vector_norm(x, p, dim, keepdim, dtype)


@means("normalize")
def _normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    return math.div(x, math.maximum(_vector_norm(x, p, dim, True), eps))


@means("cdist")
def _cdist(x: Tensor, other: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    return _vector_norm(x.unsqueeze(-2) - other.unsqueeze(-3), p, -1)


@means("softmax")
def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Any:
    x = x.to(dtype or x.dtype)
    weights = math.exp(x - _amax(x, dim, True))
    return math.div(weights, _sum(weights, dim, True))


def _total(products: Tensor, dim: list[int]) -> Tensor:
    return _sum(products, dim) if products.is_floating_point() else products.sum(dim, dtype=products.dtype)


@means("matmul", "__matmul__", "mm", "bmm", "mv", "dot", "linalg_matmul")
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


@means("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    product = _matmul(x, weight.t())
    return product if bias is None or product is NotImplemented else product + bias


@means("cross", "linalg_cross")
def _cross(x: Tensor, other: Tensor, dim: int | None = None) -> Any:
    dim = -1 if dim is None else dim
    if x.shape[dim] != 3 or other.shape[dim] != 3:
        return NotImplemented
    return x.roll(-1, dim) * other.roll(1, dim) - x.roll(1, dim) * other.roll(-1, dim)


def _without_ellipses(equation: str, tensors: Sequence[Tensor]) -> tuple[list[str], str]:
    """The axes of each input and of the result, with every "..." spelled out in letters that are not in use."""
    left, result = equation.replace(" ", "").split("->")
    inputs = left.split(",")
    if "..." not in left:
        return inputs, result
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    spelled = []
    longest = 0
    for axes, tensor in zip(inputs, tensors, strict=True):
        count = tensor.dim() - len(axes.replace("...", "")) if "..." in axes else 0
        # Reversed, so that ellipses of different lengths line up at their ends, as in broadcasting.
        spelled.append(axes.replace("...", spare[:count][::-1]))
        longest = max(longest, count)
    return spelled, result.replace("...", spare[:longest][::-1])


@means("einsum")
def _einsum(equation: object, *operands: Any) -> Any:
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented
    tensors = operands if isinstance(operands[0], Tensor) else operands[0]
    inputs, result = _without_ellipses(equation, tensors)
    letters = "".join(dict.fromkeys(result + "".join(inputs)))
    product = None
    for axes, tensor in zip(inputs, tensors, strict=True):
        ordered = torch.einsum(f"{axes}->{''.join(c for c in letters if c in axes)}", tensor)
        aligned = ordered[tuple(slice(None) if c in axes else None for c in letters)]
        product = aligned if product is None else product * aligned
    summed = list(range(len(result), len(letters)))
    return _total(product, summed) if summed and product is not None else product


@means("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    return torch.sort(x, dim=dim, descending=descending, stable=True)


means("argsort")(lambda *args, **kwargs: _sort(*args, **kwargs).indices)


@means("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The stock call breaks ties as it likes."""
    values, indices = _sort(x, dim, largest)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


def _pair(value: IntPair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _windows(x: Tensor, size: IntPair, stride: IntPair, padding: IntPair, fill: float) -> list[Tensor]:
    """For each place in a window, in row-major order, what every window has there."""
    height, width = _pair(size)
    stride_y, stride_x = _pair(stride)
    pad_y, pad_x = _pair(padding)
    padded = functional.pad(x, (pad_x, pad_x, pad_y, pad_y), value=fill)
    windows = padded.unfold(-2, height, stride_y).unfold(-2, width, stride_x)
    return [windows[..., row, column] for row in range(height) for column in range(width)]


@means("conv2d")
def _conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: Any = 0,
    dilation: IntPair = 1,
    groups: int = 1,
) -> Any:
    if padding == "same" and all(size % 2 for size in weight.shape[2:]):
        padding = [size // 2 for size in weight.shape[2:]]
    if padding == "same" or _pair(dilation) != (1, 1) or groups != 1 or x.shape[-3] != weight.shape[1]:
        return NotImplemented
    windows = _windows(x, weight.shape[2:], stride, 0 if padding == "valid" else padding, 0)
    total: Any = 0
    for channel, weights in enumerate(weight.flatten(2).unbind(1)):
        for window, factor in zip(windows, weights.unbind(1), strict=True):
            total = total + window[..., channel, None, :, :] * factor[:, None, None]
    return total if bias is None else total + bias[:, None, None]


@means("max_pool2d")
def _max_pool2d(
    x: Tensor, kernel_size: IntPair, stride: IntPair | None = None, padding: IntPair = 0, *more: Any, **options: Any
) -> Any:
    # Only the defaults of the later options are covered: a dilation of 1, and False for the flags.
    if any(option not in (False, 1) or option is True for option in (*more, *options.values())):
        return NotImplemented
    lowest = -python_math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return functools.reduce(math.maximum, _windows(x, kernel_size, stride or kernel_size, padding, lowest))
