"""What an action space allows, and the checks that keep bad actions from being played."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.errors import BadAction

INTEGER_DTYPES = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)


@dataclass(frozen=True, eq=False)
class ActionSpec:
    """One row's action. `low` and `high` are inclusive, and have its shape and the dtype that rules get."""

    space: Space
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, space: Any) -> "ActionSpec":
        low: Any
        high: Any
        if isinstance(space, spaces.Discrete):
            low, high = int(space.start), int(space.start) + int(space.n) - 1
        elif isinstance(space, spaces.MultiDiscrete):
            low = space.start.astype(np.int64)
            high = low + space.nvec.astype(np.int64) - 1
        elif isinstance(space, spaces.MultiBinary):
            low, high = np.zeros(space.shape, np.int64), np.ones(space.shape, np.int64)
        elif isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float64):
            return cls(space, torch.tensor(space.low), torch.tensor(space.high))
        elif isinstance(space, spaces.Box) and np.issubdtype(space.low.dtype, np.integer):
            low, high = space.low.astype(np.int64), space.high.astype(np.int64)
        else:
            raise TypeError(
                "action_space must be a Gymnasium Discrete, MultiDiscrete, MultiBinary, or a Box of integers, "
                f"float32 or float64; got {space!r}"
            )
        return cls(space, torch.tensor(low), torch.tensor(high))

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
        return ActionSpec(self.space, self.low.to(device), self.high.to(device))

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Uniform actions for `n` rows. An unbounded side is taken to lie 10 from the neutral action."""
        unit = torch.rand((n, *self.shape), dtype=torch.float64, device=self.low.device, generator=generator)
        low = torch.where(self.low.isinf(), self.neutral - 10, self.low).double()
        high = torch.where(self.high.isinf(), self.neutral + 10, self.high).double()
        value = low + unit * (high - low) if self.continuous else (low + unit * (high - low + 1)).floor()
        return value.to(self.dtype).clamp(self.low, self.high)

    def conform(self, actions: Any, n: int, device: torch.device) -> Tensor:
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

    def bad_values(self, actions: Tensor) -> Tensor:
        """bool[N, values in one action]."""
        bad = ~actions.isfinite() if self.continuous else (actions < self.low) | (actions > self.high)
        return bad.reshape(len(actions), -1)

    def raise_if_bad(self, actions: Tensor) -> None:
        """Reads the device, so it is for the CPU."""
        bad = self.bad_values(actions.to(self.dtype))
        if bad.any():
            row, column = bad.nonzero()[0].tolist()
            raise self.error(row, actions[row].flatten()[column].item(), "No row was stepped.")

    def error(self, row: int, value: float, outcome: str) -> BadAction:
        fault = "is not finite" if self.continuous else f"is out of range for {self.space}"
        return BadAction(f"bad action in row {row}: {value} {fault}. {outcome}")
