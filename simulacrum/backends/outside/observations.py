"""Gymnasium's observations, which may nest, as a flat list of arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from simulacrum.contract.interface import TensorSpec

_KeyPath = tuple[str | int, ...]  # The keys and indices that lead to one part.


class ObservationParts:
    """A Dict or Tuple becomes one flat Dict, whose keys are paths such as "arm.0"."""

    def __init__(self, space: Space) -> None:
        leaves = dict(_leaves(space, ()))
        named = {".".join(map(str, path)): leaf for path, leaf in leaves.items()}
        if not leaves or len(named) < len(leaves):
            raise TypeError(f"an observation needs at least one part, and a name of its own for each; got {space}")
        plain = () in leaves
        self._paths = list(leaves)
        self.space = space if plain else spaces.Dict(list(named.items()))  # Pairs, since a dict would be sorted.
        self.specs = {None if plain else name: _spec(leaf) for name, leaf in named.items()}

    def split(self, obs: Any) -> list[np.ndarray]:
        """The parts of one observation, or of a batch."""
        parts = []
        for path in self._paths:
            part = obs
            for key in path:
                part = part[key]
            parts.append(np.asarray(part))
        return parts

    def with_final_obs(self, parts: Sequence[np.ndarray], info: Any, ended: np.ndarray) -> list[np.ndarray]:
        """A copy of `parts` whose `ended` rows hold the final observations in a same-step engine's `info`."""
        merged = [part.copy() for part in parts]
        for row in np.flatnonzero(ended).tolist():
            for part, final in zip(merged, self._final_obs_of(info, row), strict=True):
                part[row] = final
        return merged

    def _final_obs_of(self, info: Any, row: int) -> list[np.ndarray]:
        if isinstance(info, list):  # One dict a row.
            final = info[row].get("final_obs")
        elif "final_obs" not in info or ("_final_obs" in info and not info["_final_obs"][row]):
            final = None
        elif isinstance(info["final_obs"], list) or getattr(info["final_obs"], "dtype", None) == np.object_:
            final = info["final_obs"][row]  # One observation a row.
        else:  # A whole batch, in which other rows may hold anything.
            return [part[row] for part in self.split(info["final_obs"])]
        if final is None:
            raise RuntimeError(
                f"the vector env declares same-step resets, but gave no info['final_obs'] when row {row} ended"
            )
        return self.split(final)


def _leaves(space: Space, path: _KeyPath) -> Iterator[tuple[_KeyPath, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, part in children:
            yield from _leaves(part, (*path, key))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield path, space
    else:
        raise TypeError(
            "observations must be Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those; "
            f"got {space}"
        )


def _spec(space: Space) -> TensorSpec:
    return TensorSpec(tuple(space.shape or ()), torch.from_numpy(np.empty(0, space.dtype)).dtype)
