"""The shapes of all that an env takes, holds and returns, whether rules of ours or an outside engine run it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.contract.actions import ActionSpec

_Item = TypeVar("_Item")


class TensorSpec(NamedTuple):
    """The shape and dtype of one row of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of_rows(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape[1:]), tensor.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def numpy_dtype(self) -> np.dtype:
        return torch.empty(0, dtype=self.dtype, device="cpu").numpy().dtype

    def widest_box(self) -> spaces.Box:
        if self.dtype.is_floating_point:
            return spaces.Box(-np.inf, np.inf, self.shape, np.float64 if self.dtype == torch.float64 else np.float32)
        dtype = self.numpy_dtype.type
        if self.dtype == torch.bool:
            return spaces.Box(0, 1, self.shape, dtype)
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, self.shape, dtype)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(['N', *map(str, self.shape)])}]"


class OutputPositions(NamedTuple):
    """Where each result lies in the flat list of a step's outputs. A reset's list is the same up to the end of `view`.

    Kernels and `torch.compile` need a flat list, so this is the only place that knows its order.
    """

    obs: slice  # One tensor for each part of the observation.
    situation: slice  # What `info` says about that observation.
    view: slice  # Both of those.
    legal_mask: int | None
    player: int | None
    reward: int
    terminated: int
    truncated: int
    extras: slice
    transition: slice  # From the reward to the extras.
    final_obs: slice


class Interface:
    """A game fills this in once, when it is made. After that nothing changes it."""

    actions: ActionSpec
    observation_space: Space
    observation: dict[str | None, TensorSpec]  # By key. A plain tensor has the key None.
    transition: list[TensorSpec]  # The reward, both flags, and the extras.

    def __init__(self, name: str, params: dict[str, Any]) -> None:
        self.name = name
        self.params = params
        self._positions: OutputPositions | None = None
        self.max_steps: int | None = None
        self.situation: dict[str, TensorSpec] = {}  # What `info` says about the returned observation, such as its mask.
        self.worst_return = -1.0
        self.simultaneous_agents: int | None = None  # As the rules declare it.
        self.extras: list[str] = []  # What `info` says about the transition, besides its final observation.
        self.fields: dict[str, TensorSpec] = {}  # The state of one row, with the tunables that each row has.
        self.shared: dict[str, Tensor] = {}  # The first values of the tunables that all rows share.
        self.row_tunables: set[str] = set()
        self.adapters: Sequence[Any] = ()  # In a mixed batch, one for each env.

    @property
    def view(self) -> list[TensorSpec]:
        """What a reset writes, and a step writes first."""
        return [*self.observation.values(), *self.situation.values()]

    @property
    def outputs(self) -> list[TensorSpec]:
        """What a step writes, in the order that backends use: the view, reward, flags, extras, final obs."""
        return [*self.view, *self.transition, *self.observation.values()]

    @property
    def positions(self) -> OutputPositions:
        """Kept after the first use. torch.compile cannot trace `functools.cached_property`."""
        if self._positions is None:
            self._positions = self._find_positions()
        return self._positions

    def _find_positions(self) -> OutputPositions:
        parts = len(self.observation)
        situation = {name: parts + at for at, name in enumerate(self.situation)}
        reward = len(self.view)
        final_obs = reward + len(self.transition)
        return OutputPositions(
            obs=slice(0, parts),
            situation=slice(parts, reward),
            view=slice(0, reward),
            legal_mask=situation.get("legal_mask"),
            player=situation.get("player"),
            reward=reward,
            terminated=reward + 1,
            truncated=reward + 2,
            extras=slice(reward + 3, final_obs),
            transition=slice(reward, final_obs),
            final_obs=slice(final_obs, final_obs + parts),
        )

    @property
    def output_names(self) -> list[str]:
        suffixes = ["" if key is None else f"[{key!r}]" for key in self.observation]
        names = [f"obs{suffix}" for suffix in suffixes]
        names += [f"info[{name!r}]" for name in self.situation]
        names += ["reward", "terminated", "truncated"]
        names += [f"info[{name!r}]" for name in self.extras]
        return names + [f"final_obs{suffix}" for suffix in suffixes]

    @property
    def masked(self) -> bool:
        return "legal_mask" in self.situation

    @property
    def has_idle_steps(self) -> bool:
        """Whether some steps only reset a row, and are marked false in `info["valid"]`. Rules never have them."""
        return "valid" in self.extras and not self.fields

    @property
    def seats(self) -> int:
        """Agents act at once if the reward is [N, seats], and the action also leads with that axis.

        Rules that declare a single agent have one seat, whatever their shapes.
        """
        reward_shape = self.transition[0].shape
        take_turns = "player" in self.situation
        act_at_once = (
            len(reward_shape) == 1 and self.actions.shape[:1] == reward_shape and self.simultaneous_agents != 1
        )
        return reward_shape[0] if take_turns or act_at_once else 1

    def check_players(self, players: Tensor) -> None:
        """It reads the device."""
        for seat in players.aminmax():
            if not 0 <= seat < self.seats:
                raise ValueError(
                    f"{self.name}.player_to_move() gave {int(seat)}, but its seats are 0 to {self.seats - 1}"
                )

    def mask_in(self, view: Sequence[_Item]) -> _Item | None:
        at = self.positions.legal_mask
        return None if at is None else view[at]

    def bytes_per_step(self, state_traffic: int) -> int:
        return self.actions.low.nbytes + state_traffic + sum(spec.nbytes for spec in self.outputs)
