"""What an action space allows, and the checks that keep bad actions from being played."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.errors import BadAction

_SIGNED_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8)
_UNSIGNED_DTYPES = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
INTEGER_DTYPES = _SIGNED_DTYPES + _UNSIGNED_DTYPES
_OPEN_SIDE_REACH = 10  # How far from the neutral action a random one may lie, on a side with no bound.


@dataclass(frozen=True, eq=False)
class ActionSpec:
    """One row's action. `low` and `high` are inclusive, and have its shape and the dtype that rules get."""

    space: Space
    low: Tensor
    high: Tensor
    names: Sequence[str] = ()  # Of the entries along its last axis, for errors.
    sizes: Sequence[int] = ()  # The choices in each entry of a discrete action. A legal mask has them end to end.

    @classmethod
    def of(cls, space: Space, names: Sequence[str] = ()) -> "ActionSpec":
        low: int | np.ndarray
        high: int | np.ndarray
        if isinstance(space, spaces.Discrete):
            low, high = int(space.start), int(space.start) + int(space.n) - 1
        elif isinstance(space, spaces.MultiDiscrete):
            low = space.start.astype(np.int64)
            high = low + space.nvec.astype(np.int64) - 1
        elif isinstance(space, spaces.MultiBinary):
            low, high = np.zeros(space.shape, np.int64), np.ones(space.shape, np.int64)
        elif isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float64):
            return cls(space, torch.tensor(space.low, device="cpu"), torch.tensor(space.high, device="cpu"), names)
        elif isinstance(space, spaces.Box) and np.issubdtype(space.low.dtype, np.integer):
            low, high = space.low.astype(np.int64), space.high.astype(np.int64)
        else:
            raise TypeError(
                "action_space must be a Gymnasium Discrete, MultiDiscrete, MultiBinary, or a Box of integers, "
                f"float32 or float64; got {space!r}"
            )
        sizes = (np.ravel(high) - np.ravel(low) + 1).tolist()
        return cls(space, torch.tensor(low, device="cpu"), torch.tensor(high, device="cpu"), names, sizes)

    @property
    def continuous(self) -> bool:
        return self.low.is_floating_point()

    @property
    def dtype(self) -> torch.dtype:
        return self.low.dtype

    @property
    def kernel_dtypes(self) -> tuple[torch.dtype, ...]:
        """What a kernel takes with no conversion."""
        return (self.dtype,) if self.continuous else (torch.int64, torch.int32, torch.uint8)

    @property
    def shape(self) -> torch.Size:
        return self.low.shape

    @property
    def neutral(self) -> Tensor:
        """A valid action, to stand in where there is none."""
        return torch.zeros_like(self.low).clamp(self.low, self.high)

    def to(self, device: torch.device) -> "ActionSpec":
        return ActionSpec(self.space, self.low.to(device), self.high.to(device), self.names, self.sizes)

    def valid_actions(self, n: int, legal: Tensor | None) -> Tensor:
        """Some valid actions for `n` rows: the lowest legal ones, if there is a mask."""
        return self.neutral.expand(n, *self.shape) if legal is None else self._highest_scoring(legal.to(torch.uint8))

    def legal_in(self, mask: Tensor, actions: Tensor) -> Tensor:
        """bool[N, values in one action], for actions within their bounds."""
        places = (actions - self.low).reshape(len(actions), -1).unbind(1)
        parts = zip(mask.split(list(self.sizes), 1), places, strict=True)
        return torch.cat([part.gather(1, place[:, None]) for part, place in parts], 1)

    def _highest_scoring(self, scores: Tensor) -> Tensor:
        picks = torch.stack([part.argmax(1) for part in scores.split(list(self.sizes), 1)], 1)
        return picks.view(-1, *self.shape) + self.low

    def closed_bounds(self) -> tuple[Tensor, Tensor]:
        """Finite bounds, to draw random actions between."""
        low = torch.where(self.low.isinf(), self.neutral - _OPEN_SIDE_REACH, self.low)
        high = torch.where(self.high.isinf(), self.neutral + _OPEN_SIDE_REACH, self.high)
        return low, high

    def sample(self, n: int, generator: torch.Generator | None = None, legal: Tensor | None = None) -> Tensor:
        """Uniform actions in plain torch, for the checks that must not rest on a kernel."""
        if legal is not None:
            return self._highest_scoring(
                torch.rand(legal.shape, device=legal.device, generator=generator).where(legal, -1)
            )
        unit = torch.rand((n, *self.shape), dtype=torch.float64, device=self.low.device, generator=generator)
        low, high = (x.double() for x in self.closed_bounds())
        value = low + unit * (high - low) if self.continuous else (low + unit * (high - low + 1)).floor()
        return value.to(self.dtype).clamp(self.low, self.high)

    def conform(self, actions: object, n: int, device: torch.device) -> Tensor:
        """`actions` as a contiguous tensor of our dtype, or an error that says what is wrong with them."""
        if not isinstance(actions, Tensor):
            raise TypeError(f"actions must be a torch tensor, not {type(actions).__name__}; use torch.as_tensor")
        if not (actions.is_floating_point() if self.continuous else actions.dtype in INTEGER_DTYPES):
            wanted = "a floating" if self.continuous else "an integer"
            raise TypeError(f"actions for {self.space} must have {wanted} dtype, got {actions.dtype}")
        if actions.shape != (n, *self.shape):
            raise ValueError(f"actions must have shape {[n, *self.shape]}, got {list(actions.shape)}")
        if actions.device != device:
            raise ValueError(f"actions are on device {actions.device}, but the env is on {device}")
        actions = actions.detach()
        converted = actions.to(self.dtype)
        # Narrowing must not turn a finite value into infinity, nor a huge one into a small valid one.
        if actions.dtype == torch.float64 and self.dtype == torch.float32:
            limit = torch.finfo(self.dtype).max
            converted = torch.where(actions.isfinite(), converted.clamp(-limit, limit), converted)
        elif actions.dtype == torch.uint64:
            converted = converted.masked_fill(converted < 0, 2**63 - 1)
        return converted.contiguous()

    def bad_values(self, actions: Tensor, legal: Tensor | None = None) -> Tensor:
        """bool[N, values in one action]."""
        bad = ~actions.isfinite() if self.continuous else (actions < self.low) | (actions > self.high)
        bad = bad.reshape(len(actions), self.low.numel())
        return bad if legal is None else bad | ~self.legal_in(legal, actions.clamp(self.low, self.high))

    def raise_if_bad(self, actions: Tensor, legal: Tensor | None = None, outcome: str = "No row was stepped.") -> None:
        """Reads the device, so it is for the CPU."""
        bad = self.bad_values(actions.to(self.dtype), legal)
        if bad.any():
            row, column = bad.nonzero()[0].tolist()
            raise self.error(row, column, actions[row].flatten()[column].item(), outcome)

    def error(self, row: int, column: int, value: float, outcome: str) -> BadAction:
        low, high = self.low.flatten()[column].item(), self.high.flatten()[column].item()
        if self.continuous:
            fault = "is not finite"
        elif low <= value <= high:
            fault = "is not legal there"
        elif not self.shape:
            fault = f"is out of range for {self.space}"
        else:
            place = [int(at) for at in np.unravel_index(column, self.shape)]
            name = f" (the {self.names[place[-1]]})" if self.names else ""
            fault = f"is out of range for entry {place}{name}, which takes {low} to {high}"
        return BadAction(f"bad action in row {row}: {value} {fault}. {outcome}".rstrip())


def discrete_space(sizes: int | Sequence[int]) -> Space:
    return spaces.Discrete(sizes) if isinstance(sizes, int) else spaces.MultiDiscrete(np.array(sizes))


def as_literal(value: object) -> str:
    """A keyword of `make` as text. A discrete space is its sizes, as `discrete_space` takes them."""
    if isinstance(value, spaces.Discrete | spaces.MultiDiscrete) and not value.start.any():
        value = value.n if isinstance(value, spaces.Discrete) else value.nvec
    return repr(value.tolist() if hasattr(value, "tolist") else value)
