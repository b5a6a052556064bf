"""Operations that stock torch lacks, or computes differently from one device to the next.

Each is registered as a torch operator, so that the tracer sees one operation and not its parts. The tracer's tables
know it as `simulacrum.<name>`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

MIX_INCREMENT = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
MIX_LAST_SHIFT = 31

_library = torch.library.Library("simulacrum", "DEF")
_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def _operator(signature: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _library.define(f"{function.__name__}{signature} -> Tensor")
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")
        return cast(_Function, getattr(torch.ops.simulacrum, function.__name__).default)

    return register


def signed(word: int) -> int:
    """The int64 that has the low 64 bits of `word`."""
    return (word + 2**63) % 2**64 - 2**63


def top_bits(words: Any, count: int) -> Any:
    """The highest `count` bits of 64-bit words, as non-negative numbers."""
    return (words >> (64 - count)) & (2**count - 1)


def splitmix(x: Any, wrap: Callable[[Any], Any] = lambda words: words) -> Any:
    """splitmix64 on int64 tensors or arrays. Python ints do not overflow, so they need a `wrap`."""
    x = wrap(x + signed(MIX_INCREMENT))
    for shift, multiplier in MIX_ROUNDS:
        x = wrap((x ^ top_bits(x, 64 - shift)) * signed(multiplier))
    return x ^ top_bits(x, 64 - MIX_LAST_SHIFT)


def _in_numpy(function: Callable[..., Any], *tensors: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.asarray(function(*(tensor.detach().numpy() for tensor in tensors))))


@_operator("(Tensor x)")
def mix(x: Tensor) -> Tensor:
    return splitmix(x)


@_operator("(Tensor x)")
def sqrt(x: Tensor) -> Tensor:
    """Correctly rounded, which the CPU's `torch.sqrt` is not."""
    return _in_numpy(np.sqrt, x) if x.is_cpu else torch.sqrt(x)


@_operator("(Tensor x, Tensor y)")
def fmod(x: Tensor, y: Tensor) -> Tensor:
    """Exact for floats of one dtype. The CPU's `torch.fmod` gives up on huge quotients."""
    return _in_numpy(np.fmod, x, y) if x.is_cpu else torch.fmod(x, y)


@_operator("(Tensor x, ScalarType dtype)")
def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats as integers, rounded toward zero. Values out of range give the nearest end; NaN gives 0."""
    limits = torch.iinfo(dtype)
    above, below = x >= float(limits.max + 1), x <= float(limits.min)
    inside = torch.where(above | below | x.isnan(), 0, x).to(dtype)
    return inside.masked_fill(above, limits.max).masked_fill(below, limits.min)


@_operator("(Tensor x, bool multiply)")
def scan(x: Tensor, multiply: bool) -> Tensor:
    """Running sums or products of floats along the last axis, left to right, rounded at each term."""
    if x.is_cpu:
        operation = np.multiply if multiply else np.add
        return _in_numpy(lambda terms: operation.accumulate(terms, -1), x)
    totals = list(x.unbind(-1))
    for at in range(1, len(totals)):
        totals[at] = totals[at - 1] * totals[at] if multiply else totals[at - 1] + totals[at]
    return torch.stack(totals, -1)


@_operator("(Tensor x, bool largest)")
def extreme(x: Tensor, largest: bool) -> Tensor:
    """The first largest or smallest float along the last axis, or NaN if there is one."""
    at = x.argmax(-1, keepdim=True) if largest else x.argmin(-1, keepdim=True)
    return x.gather(-1, at).squeeze(-1).clone()
