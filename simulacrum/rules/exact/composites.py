"""Calls that mean a short formula of others. Each runs under the mode again, so its parts have their exact meanings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from simulacrum.rules.exact.mode import ExactMode, means
from simulacrum.rules.exact.reductions import IntPair


def _formula(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a formula, written in plain torch, as the meaning of the calls with these names."""

    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(formula)
        def meaning(*args: Any, **kwargs: Any) -> Any:
            with ExactMode():
                return formula(*args, **kwargs)

        return means(*names)(meaning)

    return register


_formula("deg2rad")(lambda x: x * (math.pi / 180))
_formula("rad2deg")(lambda x: x * (180 / math.pi))
_formula("exp2")(lambda x: 2.0**x)
_formula("sinh")(lambda x: (x.expm1() - (-x).expm1()) * 0.5)
_formula("cosh")(lambda x: (x.exp() + (-x).exp()) * 0.5)
_formula("silu")(lambda x: x * x.sigmoid())
_formula("leaky_relu")(lambda x, negative_slope=0.01: torch.where(x > 0, x, x * negative_slope))
_formula("elu")(lambda x, alpha=1.0: torch.where(x > 0, x, alpha * x.expm1()))
_formula("softplus")(
    lambda x, beta=1.0, threshold=20.0: torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)
)
_formula("heaviside")(lambda x, values: torch.where(x == 0, values, (x > 0).to(x.dtype)))
_formula("fmax")(lambda x, other: torch.where((x != x) | (other > x), other, x))
_formula("fmin")(lambda x, other: torch.where((x != x) | (other < x), other, x))
_formula("nansum")(lambda x, dim=None, keepdim=False: torch.where(x != x, 0, x).sum(dim, keepdim))
_formula("linalg_vecdot")(lambda x, other, *, dim=-1: (x * other).sum(dim))
_formula("addmm", "baddbmm", "addmv")(lambda x, left, right: x + left @ right)
_formula("log_softmax")(lambda x, dim, dtype=None, _stacklevel=0: x.to(dtype or x.dtype) - x.logsumexp(dim, True))


@_formula("logsumexp")
def _logsumexp(x: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    x = x * 1.0
    top = x.amax(dim, True).nan_to_num(0, 0, 0)
    result = (x - top).exp().sum(dim, True).log() + top
    return result if keepdim else result.squeeze(dim)


@_formula("aminmax")
def _aminmax(x: Tensor, *, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    return torch.return_types.aminmax((x.amin(dim, keepdim), x.amax(dim, keepdim)))


@_formula("median")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The lower of the two middle values, or NaN, which sorts last, if there is one."""
    values, indices = x.sort(dim)
    middle = (x.shape[dim] - 1) // 2
    last = values.narrow(dim, -1, 1)
    has_nan = last != last
    value = torch.where(has_nan, last, values.narrow(dim, middle, 1))
    index = torch.where(has_nan, indices.narrow(dim, -1, 1), indices.narrow(dim, middle, 1))
    if not keepdim:
        value = value.squeeze(dim)
        index = index.squeeze(dim)
    return torch.return_types.median((value, index))


@_formula("cosine_similarity")
def _cosine_similarity(x: Tensor, other: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    left, right = (functional.normalize(side, dim=dim, eps=eps) for side in torch.broadcast_tensors(x, other))
    return (left * right).sum(dim)


@_formula("pairwise_distance")
def _pairwise_distance(x: Tensor, other: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return (x - other + eps).norm(p, -1, keepdim)


@_formula("conv1d")
def _conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair | str = 0,
    *more: Any,
    **options: Any,
) -> Tensor:
    """As a conv2d over a height of 1."""
    stride = stride[0] if isinstance(stride, tuple | list) else stride
    if not isinstance(padding, str):
        padding = (0, padding[0] if isinstance(padding, tuple | list) else padding)
    result = functional.conv2d(x.unsqueeze(-2), weight.unsqueeze(-2), bias, (1, stride), padding, *more, **options)
    return result.squeeze(-2)
