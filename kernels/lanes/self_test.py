"""Runs each operation on awkward numbers under a Triton that we have not tested, and compares it with torch.

Inspecting a binary finds inexact instructions. This finds a change of meaning, such as `-x` becoming `0 - x`.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
import triton
from torch import Tensor

from simulacrum.errors import KernelUnavailable
from simulacrum.support.tensors import first_difference

from .language import Array, Lane, Lanes
from .on_torch import TorchLanes
from .on_triton import TritonProgram

_FLOATS = (0.0, -0.0, 0.1, -0.1, 1 / 3, -2.5, 7.0, 1e-40, -1e-310, 16777217.0, 3e38, math.inf, -math.inf, math.nan)
_INTEGERS = (0, 1, -1, 3, -7, 63, 255, 256, 2**24 + 1, 2**31, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63))
_COLUMNS = 32


def _float_results(k: Lanes, x: Lane, y: Lane) -> Iterator[Lane]:
    yield from (x + y, x - y, x * y, x / y, x * y + x, x * 0.1, x / 7.0, x + -0.0, -x, abs(x))
    yield from (k.apply("sqrt", x), k.apply("floor", x), k.minimum(x, y), k.maximum(x, y), x.to("f32"))
    yield from (x < y, x <= y, x == y, x != y, x < 0.1)
    yield k.where(abs(x) < 1e9, x, 0.0).to("i64")


def _integer_results(k: Lanes, x: Lane, y: Lane) -> Iterator[Lane]:
    positive, divisor = x & (2**63 - 1), (y & (2**63 - 1)) | 1
    yield from (x + y, x - y, x * y, x & y, x | y, x ^ y, ~x, x << (y & 63), x >> (y & 63), x < y, x <= y)
    yield from (positive // divisor, positive % divisor, positive % 7, k.hash(x, y), x.to("i8"), x.to("i32"))
    yield from (x.to("f32").view("i4"), x.to("f64").view("i8"))


def run(device: torch.device) -> None:
    """Raises `KernelUnavailable` on any difference."""
    _compare(_float_results, _FLOATS, torch.float32, device)
    _compare(_float_results, _FLOATS, torch.float64, device)
    _compare(_integer_results, _INTEGERS, torch.int64, device)


def _compare(
    results: Callable[[Lanes, Lane, Lane], Iterator[Lane]],
    numbers: tuple[float, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    pairs = torch.tensor(list(itertools.product(numbers, repeat=2)), dtype=dtype, device="cpu")
    expected = pairs.new_zeros((len(pairs), _COLUMNS))
    on_gpu: list[Tensor] = [pairs.to(device), expected.to(device)]

    def emit(k: Lanes) -> None:
        given, out = Array(k, "given", dtype, pairs.stride()), Array(k, "out", dtype, expected.stride())
        for column, result in enumerate(results(k, given[k.row, 0], given[k.row, 1])):
            out[k.row, column] = result

    emit(TorchLanes(len(pairs), {"given": pairs, "out": expected}))
    TritonProgram(emit, ["given", "out"], block=128).run(len(pairs), on_gpu)
    if difference := first_difference([f"{dtype} arithmetic"], [on_gpu[1].cpu()], [expected]):
        raise KernelUnavailable(f"Triton {triton.__version__} gives other results than torch: {difference}")
