"""How an env looks to a learner: who acts, what each agent sees, and how its actions are sampled."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.interface import Interface
from simulacrum.contract.outputs import Observation
from simulacrum.kernels.library.policy import ActionHead
from simulacrum.learn.networks import is_image
from simulacrum.runtime.mixed.adapters import Adapter

MAX_HEAD_WIDTH = 2**16
_MAX_CATEGORIES = 1000


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    agents: int  # Those that act at once in a row, each with a reward of its own.
    reward_terms: int  # In one agent's reward. They are added up, unless they are the seats of a turn-based game.
    turn_based: bool
    masked: bool
    obs_widths: Mapping[str | None, int]  # The width of each part of one agent's observation.
    shared_by: tuple[int, ...]  # For each part, how many agents see one row of it: all, if it has no agent axis.
    image_shape: tuple[int, ...] | None  # None unless the observation is an image.
    actions: ActionSpec
    action_head: ActionHead
    action_start: Tensor  # The lowest value of each discrete action.
    action_scales: Tensor  # For continuous actions: see `kernels.library.policy.Gaussian`.
    indicators: Tensor  # int64[count, 2]: a column of the observation, and a value that gets an input of its own.
    env_names: tuple[str, ...] = ()  # The members of a mixed batch. Any other batch has none.
    embedding_size: int = 0  # Of the learned embedding of a mixed batch's member.

    @classmethod
    def of(cls, interface: Interface, indicators: int = 0) -> "Task":
        """`indicators` is the setting of that name: the widest integer range that gets one-hot inputs."""
        spec = interface.actions
        adapters = interface.adapters
        turn_based = "player" in interface.situation
        reward_size = interface.outputs[interface.positions.reward].size

        agents = 1 if turn_based else interface.seats
        if agents > 1 and not all(torch.equal(x, x[:1].expand_as(x)) for x in (spec.low, spec.high)):
            agents = 1  # Agents with different action spaces cannot share a policy head.
        if agents == 1 and not turn_based and reward_size > 1:
            warnings.warn(
                f"{interface.name}'s rewards are added up for one agent. For several, the action and the reward must "
                "lead with an agent axis, and every agent must have the same actions",
                stacklevel=2,
            )

        shared_by = {}
        for key, part in interface.observation.items():
            has_agent_axis = agents > 1 and part.shape[:1] == (agents,)
            shared_by[key] = 1 if has_agent_axis else agents
        plain_obs = interface.observation.get(None)
        image_shape = None
        if plain_obs and agents == 1 and is_image(plain_obs.shape, plain_obs.dtype):
            image_shape = plain_obs.shape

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
        if adapters:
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
            image_shape=image_shape,
            actions=spec,
            action_head=action_head,
            action_start=action_start,
            action_scales=action_scales.float(),
            indicators=_indicators(interface.observation_space, agents // shared_by.get(None, 1), indicators),
            env_names=tuple(adapter.name for adapter in adapters),
            embedding_size=adapters[0].sizes.task if adapters else 0,
        )

    @property
    def is_mixed(self) -> bool:
        return bool(self.env_names)

    @property
    def obs_width(self) -> int:
        return sum(self.obs_widths.values())

    @property
    def num_features(self) -> int:
        """An MLP's inputs: the observation, then the indicators, and last the one-hot columns."""
        return 0 if self.image_shape else self.obs_width + len(self.indicators) + self.one_hot_width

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


def _indicators(space: Space, agents: int, max_range: int) -> Tensor:
    """Every value of a small `Discrete` space, and the values between the bounds of a `Box`'s small integer ranges."""
    pairs = []
    if isinstance(space, spaces.Discrete) and int(space.n) <= _MAX_CATEGORIES:
        pairs = [(0, int(space.start) + value) for value in range(int(space.n))]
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


def _action_scales(low: Tensor, high: Tensor, initial_std: float = 0.6) -> Tensor:
    """[3, dims]: the centre, the half range and the initial standard deviation. An unbounded half range counts as 1."""
    low = low.double()
    high = high.double()
    bounded = (high - low < 1e12) & (high - low > -math.inf)
    centre = torch.where(bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
    half_range = torch.where(bounded, (high - low) / 2, 1)
    return torch.stack([centre, half_range, torch.full_like(low, initial_std)])
