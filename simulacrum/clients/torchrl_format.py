"""Where an env's tensors lie in TorchRL's tensordicts, and the specs that say so."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.clients.spaces import observation_spaces, seats_act_at_once, shared_observation_keys
from simulacrum.contract.interface import TensorSpec
from simulacrum.runtime.env import Env
from simulacrum.support.extras import optional

if TYPE_CHECKING:
    from tensordict import TensorDict
    from torchrl import data
else:
    data = optional("torchrl.data", "torchrl")
    TensorDict = optional("tensordict", "torchrl").TensorDict

FLAGS = ("done", "terminated", "truncated")
Entries = dict[str, Tensor | TensorDict]


class TensorDictFormat:
    """Seats that act at once form TorchRL's usual "agents" group. Extras lie under "info", clear of its own keys."""

    def __init__(self, env: Env) -> None:
        game = env.interface
        n = env.num_envs
        self._game = game
        self.device = env.device
        self.grouped = seats_act_at_once(game)
        self.turn_based = "player" in game.situation
        self._batch_shape = torch.Size([n])
        self._group_shape = torch.Size([n, game.seats]) if self.grouped else self._batch_shape
        self._shared_keys = shared_observation_keys(game) if self.grouped else set()

        reward = game.outputs[game.positions.reward]
        self._reward_dtype = reward.dtype if reward.dtype.is_floating_point else torch.float32
        self.extras = dict(zip(game.extras, game.outputs[game.positions.extras], strict=True))
        self.extras.pop("final_player", None)
        if reward.shape and not self.grouped:
            self.extras["rewards"] = reward

        self.action_key = ("agents", "action") if self.grouped else "action"
        self.action_offset: Tensor | None = None  # TorchRL's discrete actions count from 0.
        self.mask_shape: tuple[int, ...] | None = None  # As the action spec takes a mask, if it can take one.
        self._choices: np.ndarray | None = None  # How many each entry of a discrete action has.
        self._categorical = False  # Whether each agent makes one choice, among equally many.
        if game.actions.sizes:
            if game.actions.low.any():
                self.action_offset = game.actions.low.to(self.device)
            choices = self._choices = np.reshape(game.actions.sizes, game.actions.shape)
            self._categorical = choices.ndim == (1 if self.grouped else 0) and choices.min() == choices.max()
            if self._categorical:
                self.mask_shape = (n, *choices.shape, -1)
            elif (choices == choices.reshape(-1, choices.shape[-1])[0]).all():
                # A spec takes a mask only if the entries along an action's last axis have the same sizes throughout.
                self.mask_shape = (n, *choices.shape[:-1], -1)
        self._mask_in_group = self.grouped and self.mask_shape is not None and len(self.mask_shape) > 2

    def pack(
        self,
        obs: Tensor | dict[str, Tensor],
        situation: Mapping[str, Tensor],
        entries: Entries,
        reward: Tensor | None = None,
    ) -> TensorDict:
        """Adds the observation, its mask and player, and any reward to `entries`, and makes a tensordict of those."""
        group = {} if self.grouped else entries
        if isinstance(obs, dict):
            if self._shared_keys:
                obs = {key: self._for_each_seat(part, key) for key, part in obs.items()}
            group["observation"] = self.tensordict(obs, self._group_shape)
        else:
            group["observation"] = self._for_each_seat(obs) if self._shared_keys else obs
        if reward is not None:
            group["reward"] = reward
        if "legal_mask" in situation:
            mask = situation["legal_mask"]
            holder = group if self._mask_in_group else entries
            holder["action_mask"] = mask.view(self.mask_shape or mask.shape)
        if self.turn_based:
            entries["player"] = situation["player"]
        if self.grouped:
            entries["agents"] = self.tensordict(group, self._group_shape)
        return self.tensordict(entries)

    def tensordict(self, entries: Mapping[str, Tensor | TensorDict], shape: torch.Size | None = None) -> TensorDict:
        # The public constructor checks every entry, which takes longer than the step.
        return TensorDict._new_unsafe(entries, shape or self._batch_shape, self.device, nested=False)

    def reward(self, rewards: Tensor, mover: Tensor | None) -> Tensor:
        """The reward with a last axis of 1. Outside a group, several seats' become the mover's, or else their mean."""
        if rewards.dtype != self._reward_dtype:
            rewards = rewards.to(self._reward_dtype)
        if mover is not None:
            return rewards.gather(1, mover.unsqueeze(1))
        if self.grouped or rewards.dim() == 1:
            return rewards.unsqueeze(-1)
        return rewards.flatten(1).mean(1, keepdim=True)

    def observation_spec(self) -> data.Composite:
        game = self._game
        parts = {}
        for (key, spec), space in zip(game.observation.items(), observation_spaces(game), strict=True):
            if key in self._shared_keys:
                spec = spec._replace(shape=(game.seats, *spec.shape))
            parts[key] = self._leaf_spec(spec, space)
        group = {"observation": parts[None] if None in parts else self._composite(parts, self._group_shape)}
        others: dict[str, data.TensorSpec] = {}
        if game.masked:
            mask = torch.empty((*self._batch_shape, *game.situation["legal_mask"].shape), device="meta")
            row_shape = mask.view(self.mask_shape or mask.shape).shape[1:]
            holder = group if self._mask_in_group else others
            holder["action_mask"] = self._leaf_spec(TensorSpec(tuple(row_shape), torch.bool))
        if self.turn_based:
            others["player"] = data.Categorical(game.seats, self._batch_shape, self.device)
        if self.extras:
            others["info"] = self._composite({name: self._leaf_spec(spec) for name, spec in self.extras.items()})
        return self._composite(self._in_group(group) | others)

    def action_spec(self) -> data.Composite:
        actions = self._game.actions
        shape = (*self._batch_shape, *actions.shape)
        if self._choices is None:
            spec = self._leaf_spec(TensorSpec(tuple(actions.shape), actions.dtype), actions.space)
        elif self._categorical:
            spec = data.Categorical(int(self._choices.max()), shape, self.device)
        else:
            choices = torch.tensor(self._choices, device="cpu")
            spec = data.MultiCategorical(choices, shape, self.device, remove_singleton=False)
        return self._composite(self._in_group({"action": spec}))

    def reward_spec(self) -> data.Composite:
        spec = data.Unbounded((*self._group_shape, 1), self.device, self._reward_dtype)
        return self._composite(self._in_group({"reward": spec}))

    def done_spec(self) -> data.Composite:
        return self._composite({name: self._leaf_spec(TensorSpec((1,), torch.bool)) for name in FLAGS})

    def _for_each_seat(self, part: Tensor, key: str | None = None) -> Tensor:
        return torch.stack([part] * self._game.seats, 1) if key in self._shared_keys else part

    def _leaf_spec(self, spec: TensorSpec, space: Space | None = None) -> data.TensorSpec:
        shape = (*self._batch_shape, *spec.shape)
        if spec.dtype == torch.bool:
            return data.Categorical(2, shape, self.device, torch.bool)
        if isinstance(space, spaces.Discrete) and not space.start:
            return data.Categorical(int(space.n), shape, self.device, spec.dtype)
        if isinstance(space, spaces.Box) and (space.bounded_below.any() or space.bounded_above.any()):
            low = torch.tensor(space.low, device="cpu").to(self.device, spec.dtype).expand(shape)
            high = torch.tensor(space.high, device="cpu").to(self.device, spec.dtype).expand(shape)
            return data.Bounded(low, high, shape, self.device, spec.dtype)
        return data.Unbounded(shape, self.device, spec.dtype)

    def _in_group(self, specs: dict[str, data.TensorSpec]) -> dict[str, data.TensorSpec]:
        return {"agents": self._composite(specs, self._group_shape)} if self.grouped else specs

    def _composite(self, specs: dict, shape: torch.Size | None = None) -> data.Composite:
        return data.Composite(specs, shape=shape or self._batch_shape, device=self.device)
