"""Checks that observations fit the space that the rules declare."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.contract.interface import TensorSpec

_ADVICE = "Set observation_space to match, or to None for the widest Box"


def check_observation(name: str, space: Space, observation: Mapping[str | None, Tensor]) -> None:
    """Raises unless every row has the space's keys, shapes, kind of number and bounds. It reads the device."""
    declared: dict[str | None, Space] = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
    if declared.keys() != observation.keys():
        raise ValueError(
            f"{name}.observe() gives {_keys(observation)}, but its observation_space has {_keys(declared)}. {_ADVICE}"
        )
    for key, part in observation.items():
        if misfit := _misfit(declared[key], part):
            where = "observe()" if key is None else f"observe()[{key!r}]"
            raise ValueError(f"{name}.{where} gives {misfit}, which does not fit {declared[key]}. {_ADVICE}")


def _keys(parts: Mapping[str | None, object]) -> str:
    return "one tensor" if None in parts else f"the keys {sorted(map(str, parts))}"


def _misfit(space: Space, part: Tensor) -> str | None:
    spec = TensorSpec.of_rows(part)
    holds_integers = space.dtype is not None and not np.issubdtype(space.dtype, np.floating)
    if space.shape is not None and (space.shape != spec.shape or (holds_integers and part.is_floating_point())):
        return str(spec)
    bounds = _bounds(space)
    if bounds is None:
        return None
    low, high = bounds
    values = (part.float() if part.dtype == torch.bfloat16 else part).cpu().numpy()
    if part.is_floating_point():  # Rounded as the bounds were.
        with np.errstate(over="ignore"):
            coarser = min(values.dtype, low.dtype, key=lambda dtype: dtype.itemsize)
            values, low, high = (x.astype(coarser) for x in (values, low, high))
    outside = np.argwhere((values < low) | (values > high))
    if len(outside) == 0:
        return None
    row, *place = outside[0].tolist()
    return f"{values[row, *place]}" + (f" at {place}" if place else "") + f" in row {row}"


def _bounds(space: Space) -> tuple[np.ndarray, np.ndarray] | None:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return np.asarray(space.start), np.asarray(space.start + space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return np.asarray(0), np.asarray(1)
    return None
