"""How an env looks to a learner: who acts, what each agent sees, and how its actions are sampled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.interface import Interface
from simulacrum.contract.outputs import Observation
from simulacrum.kernels.library.policy import ActionHead
from simulacrum.learn.seats import agents_of
from simulacrum.runtime.mixed.adapters import Adapter

MAX_HEAD_WIDTH = 2**16
MIN_IMAGE_SIDE = 36
_MAX_CATEGORIES = 1000


class ObservationPart(NamedTuple):
    """One tensor of one agent's observation."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    categories: range | None  # The values of a small `Discrete` space.

    @property
    def is_image(self) -> bool:
        """Whether it is uint8 with two long sides, and with or without channels before or after them."""
        if self.dtype != torch.uint8 or len(self.shape) not in (2, 3):
            return False
        return any(min(sides) >= MIN_IMAGE_SIDE for sides in (self.shape[:2], self.shape[-2:]))


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    agents: int  # Those that act at once in a row, each with a reward of its own.
    reward_terms: int  # In one agent's reward. They are added up, unless they are the seats of a turn-based game.
    turn_based: bool
    masked: bool
    obs_widths: Mapping[str | None, int]  # The width of each part of one agent's observation.
    shared_by: tuple[int, ...]  # For each part, how many agents see one row of it: all, if it has no agent axis.
    obs_parts: Mapping[str | None, ObservationPart]
    actions: ActionSpec
    action_head: ActionHead
    action_start: Tensor  # The lowest value of each discrete action.
    action_scales: Tensor  # For continuous actions: see `kernels.library.policy.Gaussian`.
    action_bounds: Tensor  # [2, ...]: the lowest and the highest action. In a mixed batch, one for each `env_id`.
    indicators: Tensor  # int64[count, 2]: a column of the observation, and a value that gets an input of its own.
    spaces: str  # One agent's observation and action, in words. A policy fits any env that has the same.
    # A mixed batch's members by name, each with its adapter in words. Any other batch has none.
    members: Mapping[str, str] = field(default_factory=dict)
    embedding_size: int = 0  # Of the learned embedding of a mixed batch's member.

    @classmethod
    def of(cls, interface: Interface, indicators: int = 0) -> "Task":
        """`indicators` is the setting of that name: the widest integer range that gets one-hot inputs."""
        spec = interface.actions
        adapters = interface.adapters
        turn_based = "player" in interface.situation
        reward_size = interface.outputs[interface.positions.reward].size

        agents = agents_of(interface)

        shared_by = {}
        obs_parts = {}
        for key, part in interface.observation.items():
            has_agent_axis = agents > 1 and part.shape[:1] == (agents,)
            shared_by[key] = 1 if has_agent_axis else agents
            shape = part.shape[1:] if has_agent_axis else part.shape
            obs_parts[key] = ObservationPart(shape, part.dtype, _categories(interface.observation_space, key))

        low = spec.low.reshape(agents, -1)[0]
        high = spec.high.reshape(agents, -1)[0]
        if spec.continuous:
            action_head = ActionHead(continuous_dims=len(low))
            action_start = torch.zeros(1, dtype=torch.int64, device="cpu")
            action_scales = _action_scales(low, high)[None]
        else:
            action_head = ActionHead(discrete_sizes=tuple(spec.sizes[: len(low)]))
            action_start = low
            action_scales = torch.zeros(1, 3, 1, device="cpu")
        if not 0 < action_head.width <= MAX_HEAD_WIDTH or min(action_head.discrete_sizes, default=1) < 1:
            raise ValueError(f"{spec.space} has too many choices for a policy, which can weigh {MAX_HEAD_WIDTH:,}")
        action_bounds = torch.stack([spec.low, spec.high])
        if adapters:
            action_bounds = torch.stack([_token_bounds(adapter) for adapter in adapters], 1)
            action_head = ActionHead(discrete_sizes=(len(low),), continuous_dims=len(low))
            action_scales = torch.stack([_token_action_scales(adapter) for adapter in adapters])

        return cls(
            name=interface.name,
            agents=agents,
            reward_terms=reward_size // agents,
            turn_based=turn_based,
            masked=interface.masked,
            obs_widths={key: part.size * shared_by[key] // agents for key, part in interface.observation.items()},
            shared_by=tuple(shared_by.values()),
            obs_parts=obs_parts,
            actions=spec,
            action_head=action_head,
            action_start=action_start,
            action_scales=action_scales.float(),
            action_bounds=action_bounds,
            indicators=_indicators(interface.observation_space, agents // shared_by.get(None, 1), indicators),
            spaces=_describe_spaces(interface, shared_by, agents, action_head),
            members={adapter.name: adapter.describe() for adapter in adapters},
            embedding_size=adapters[0].sizes.task if adapters else 0,
        )

    def with_members(self, trained_on: Mapping[str, str]) -> "Task":
        """This mixed batch as a policy sees it that was trained on those members, which must include all of ours."""
        if not self.is_mixed:
            return self
        names = list(trained_on)
        action_scales = self.action_scales.new_zeros((len(names), *self.action_scales.shape[1:]))
        for (name, adapter), scales in zip(self.members.items(), self.action_scales, strict=True):
            if name not in trained_on:
                raise ValueError(f"the policy has never seen {name!r}; it was trained on: {', '.join(names)}")
            if adapter != trained_on[name]:
                raise ValueError(
                    f"the policy saw {name} through {trained_on[name]}, but this batch has {adapter}. "
                    "From Python, pass the same adapters= as in training"
                )
            action_scales[names.index(name)] = scales
        return replace(self, members=dict(trained_on), action_scales=action_scales)

    @property
    def env_names(self) -> tuple[str, ...]:
        return tuple(self.members)

    @property
    def is_mixed(self) -> bool:
        return bool(self.members)

    @property
    def obs_width(self) -> int:
        return sum(self.obs_widths.values())

    @property
    def num_features(self) -> int:
        """An MLP's inputs: the observation, then the indicators, and last the one-hot columns."""
        return self.obs_width + len(self.indicators) + self.one_hot_width

    @property
    def one_hot_width(self) -> int:
        """The one-hot columns name the row's env in a mixed batch, or the agent where agents share an observation."""
        if self.is_mixed:
            return len(self.env_names)
        return self.agents if max(self.shared_by) > 1 else 0

    @property
    def num_values(self) -> int:
        """The critic's outputs: in a turn-based game, one for each seat."""
        return self.reward_terms if self.turn_based else 1

    @property
    def num_logits(self) -> int:
        """The width of one agent's legal mask."""
        return sum(self.action_head.discrete_sizes)

    def flat_parts(self, obs: Observation) -> list[Tensor]:
        """Each part of an observation as [rows, width], with any leading time axis folded into the rows."""
        return [(obs if key is None else obs[key]).view(-1, width) for key, width in self.obs_widths.items()]


def _describe_spaces(
    interface: Interface, shared_by: Mapping[str | None, int], agents: int, action_head: ActionHead
) -> str:
    """Checkpoints store this text, and are matched by it."""
    parts = []
    for key, part in interface.observation.items():
        has_agent_axis = shared_by[key] < agents
        shape = list(part.shape[1:] if has_agent_axis else part.shape)
        parts.append(str(shape) if key is None else f"{key} {shape}")
    actions = f"discrete actions of sizes {list(action_head.discrete_sizes)}"
    if action_head.continuous_dims:
        actions = f"{action_head.continuous_dims} continuous actions"
    return f"observations of shape {', '.join(parts)} and {actions}"


def _categories(space: Space, key: str | None) -> range | None:
    part = space.get(key) if key is not None and isinstance(space, spaces.Dict) else space
    if isinstance(part, spaces.Discrete) and int(part.n) <= _MAX_CATEGORIES:
        return range(int(part.start), int(part.start + part.n))
    return None


def _indicators(space: Space, agents: int, max_range: int) -> Tensor:
    """Every value of a small `Discrete` space, and the values between the bounds of a `Box`'s small integer ranges."""
    pairs = []
    if categories := _categories(space, None):
        pairs = [(0, value) for value in categories]
    elif isinstance(space, spaces.Box) and max_range:
        lows = space.low.reshape(agents, -1)[0].tolist()
        highs = space.high.reshape(agents, -1)[0].tolist()
        for column, (low, high) in enumerate(zip(lows, highs, strict=True)):
            if high - low <= max_range and low % 1 == high % 1 == 0:
                pairs += [(column, value) for value in range(int(low) + 1, int(high))]
    return torch.tensor(pairs, dtype=torch.int64, device="cpu").view(-1, 2)


def _token_action_scales(adapter: Adapter) -> Tensor:
    """The action scales of a mixed batch's member, padded with zeros to the width of the action token."""
    spec = adapter.actions
    scales = torch.zeros(3, adapter.sizes.action, dtype=torch.float64, device="cpu")
    if spec.continuous:
        scales[:, : spec.low.numel()] = _action_scales(spec.low.flatten(), spec.high.flatten(), adapter.scale)
    return scales


def _token_bounds(adapter: Adapter) -> Tensor:
    """[2, action size]. A token has bounds where it is the member's own continuous action."""
    spec = adapter.actions
    bounds = torch.tensor([[-math.inf], [math.inf]], dtype=torch.float32, device="cpu").repeat(1, adapter.sizes.action)
    if spec.continuous and type(adapter).action is Adapter.action:
        bounds[:, : spec.low.numel()] = torch.stack([spec.low.flatten(), spec.high.flatten()])
    return bounds


def _action_scales(low: Tensor, high: Tensor, initial_std: float = 0.6) -> Tensor:
    """[3, dims]: the centre, the half range and the initial standard deviation. An unbounded half range counts as 1."""
    low = low.double()
    high = high.double()
    bounded = (high - low < 1e12) & (high - low > -math.inf)
    centre = torch.where(bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
    half_range = torch.where(bounded, (high - low) / 2, 1)
    return torch.stack([centre, half_range, torch.full_like(low, initial_std)])
