"""Helpers for tensors, and equality as the spec means it: the same dtype, shape and bits. All NaNs are equal."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Difference(NamedTuple):
    name: str
    row: int
    got: object
    expected: object

    def __str__(self) -> str:
        return f"{self.name} in row {self.row}: got {self.got}, expected {self.expected}"


def as_tensor(value: object, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor stays on its device, and anything else goes to the CPU, whatever torch's default device is."""
    if isinstance(value, Tensor):
        return value if dtype is None else value.to(dtype)
    return torch.as_tensor(value, dtype=dtype, device="cpu")


def leaves(value: object, name: str = "") -> dict[str, Tensor]:
    """Every tensor in nested dicts, lists and tuples, by its dotted path."""
    if isinstance(value, tuple | list):
        keys = getattr(value, "_fields", range(len(value)))
        value = dict(zip(keys, value, strict=True))
    if not isinstance(value, dict):
        return {name: as_tensor(value)}
    found: dict[str, Tensor] = {}
    for key, item in value.items():
        found |= leaves(item, f"{name}.{key}" if name else str(key))
    return found


def map_tensors(value: Any, change: Callable[[Tensor], object]) -> Any:
    """Applies `change` to a tensor, or to each of those in a dict, as an observation may be either."""
    if isinstance(value, Mapping):
        return {key: map_tensors(part, change) for key, part in value.items()}
    return change(value)


def differing(got: Tensor, expected: Tensor) -> Tensor:
    """Where two tensors of one shape and dtype differ. +0 and -0 do."""
    if not got.is_floating_point():
        return got != expected
    same = (got == expected) & (got.signbit() == expected.signbit())
    return ~(same | (got.isnan() & expected.isnan()))


def first_difference(names: Iterable[str], got: Iterable[Tensor], expected: Iterable[Tensor]) -> Difference | None:
    for name, ours, theirs in zip(names, got, expected, strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return Difference(name, 0, _dtype_and_shape(ours), _dtype_and_shape(theirs))
        ours, theirs = torch.atleast_1d(ours, theirs.to(ours.device))
        wrong = differing(ours, theirs)
        if wrong.any():
            place = tuple(wrong.nonzero()[0].tolist())
            label = f"{name}{list(place[1:])}" if len(place) > 1 else name
            return Difference(label, place[0], ours[place].item(), theirs[place].item())
    return None


def _dtype_and_shape(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
