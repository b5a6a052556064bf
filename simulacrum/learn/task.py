"""How an env looks to a learner: who acts, what each agent sees, and how its actions are drawn."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.interface import Interface
from simulacrum.kernels.library import policy
from simulacrum.learn.networks import is_image

WIDEST_HEAD = 2**16
_MOST_CATEGORIES = 1000


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    agents: int  # Those that act at once in a row, each with a reward of its own.
    terms: int  # In one agent's reward. They are added up, unless they are the seats of a turn-based game.
    turn_based: bool
    masked: bool
    parts: Mapping[str | None, int]  # The width of each part of one agent's observation.
    sharing: tuple[int, ...]  # For each part, how many agents see one row of it: all, if it has no agent axis.
    image: tuple[int, ...] | None
    actions: ActionSpec
    layout: policy.ActionHead
    lowest: Tensor
    scales: Tensor  # See `kernels.policy.Gaussian`.
    marks: Tensor  # int64[indicators, 2]: a column of the observation, and a value that gets an input of its own.
    envs: tuple[str, ...] = ()  # The members of a mixed batch.
    task_size: int = 0

    @classmethod
    def of(cls, game: Interface, indicators: int = 0) -> "Task":
        spec, turn_based = game.actions, "player" in game.situation
        agents = 1 if turn_based else game.seats
        if agents > 1 and not all(torch.equal(x, x[:1].expand_as(x)) for x in (spec.low, spec.high)):
            agents = 1
        if agents == 1 and not turn_based and game.transition[0].size > 1:
            warnings.warn(
                f"{game.name}'s rewards are added up for one agent. For several, the action and the reward must lead "
                "with an agent axis, and every agent must have the same actions",
                stacklevel=2,
            )
        sharing = {key: 1 if agents > 1 and x.shape[:1] == (agents,) else agents for key, x in game.observation.items()}
        low, high = (x.reshape(agents, -1)[0] for x in (spec.low, spec.high))
        if spec.continuous:
            layout, lowest, scales = (
                policy.ActionHead(reals=len(low)),
                torch.zeros(1, dtype=torch.int64, device="cpu"),
                scales_of(low, high)[None],
            )
        else:
            layout, lowest, scales = (
                policy.ActionHead(tuple(spec.sizes[: len(low)])),
                low,
                torch.zeros(1, 3, 1, device="cpu"),
            )
        if not 0 < layout.width <= WIDEST_HEAD or min(layout.choices, default=1) < 1:
            raise ValueError(f"{spec.space} has too many choices for a policy, which can weigh {WIDEST_HEAD:,}")
        members = game.adapters
        if members:
            layout, scales = (
                policy.ActionHead((len(low),), len(low)),
                torch.stack([_scales_in_token(x) for x in members]),
            )
        only = game.observation.get(None)
        return cls(
            game.name,
            agents,
            game.transition[0].size // agents,
            turn_based,
            game.masked,
            {key: part.size * sharing[key] // agents for key, part in game.observation.items()},
            tuple(sharing.values()),
            only.shape if only and agents == 1 and is_image(*only) else None,
            spec,
            layout,
            lowest,
            scales.float(),
            _marks(game.observation_space, agents // sharing.get(None, 1), indicators),
            tuple(x.name for x in members),
            members[0].sizes.task if members else 0,
        )

    @property
    def width(self) -> int:
        return sum(self.parts.values())

    @property
    def features(self) -> int:
        """A network's inputs: the observation, the indicators, and last the `one_hot`."""
        return 0 if self.image else self.width + len(self.marks) + self.one_hot

    @property
    def one_hot(self) -> int:
        """It names the row's env in a mixed batch, or the agent where agents share some of what they see."""
        return len(self.envs) or self.agents * (max(self.sharing) > 1)

    @property
    def values(self) -> int:
        return self.terms if self.turn_based else 1

    def rows_of(self, obs: Any) -> list[Tensor]:
        """Each part as [rows, width], with any leading time axis folded in."""
        return [(obs if key is None else obs[key]).view(-1, width) for key, width in self.parts.items()]


def _marks(space: Space, agents: int, widest: int) -> Tensor:
    marks = []
    if isinstance(space, spaces.Discrete) and int(space.n) <= _MOST_CATEGORIES:
        marks = [(0, int(space.start) + value) for value in range(int(space.n))]
    elif isinstance(space, spaces.Box) and widest:
        for column, (low, high) in enumerate(
            zip(*(x.reshape(agents, -1)[0].tolist() for x in (space.low, space.high)), strict=True)
        ):
            if high - low <= widest and low % 1 == high % 1 == 0:
                marks += [(column, value) for value in range(int(low) + 1, int(high))]
    return torch.tensor(marks, dtype=torch.int64, device="cpu").view(-1, 2)


def _scales_in_token(adapter: Any) -> Tensor:
    spec, scales = adapter.actions, torch.zeros(3, adapter.sizes.action, dtype=torch.float64, device="cpu")
    if spec.continuous:
        scales[:, : spec.low.numel()] = scales_of(spec.low.flatten(), spec.high.flatten(), adapter.scale)
    return scales


def scales_of(low: Tensor, high: Tensor, spread: float = 0.6) -> Tensor:
    """[3, reals]: the centre, the half range and the first spread. A range that is open, or vast, counts as 1."""
    low, high = low.double(), high.double()
    closed = (high - low < 1e12) & (high - low > -math.inf)
    centre = torch.where(closed, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
    return torch.stack([centre, torch.where(closed, (high - low) / 2, 1), torch.full_like(low, spread)])
