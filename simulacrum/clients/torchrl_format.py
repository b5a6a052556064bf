"""Where an env's tensors lie in TorchRL's tensordicts, and the specs that say so."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum.clients.spaces import observation_spaces, seats_act_at_once, seen_by_all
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


class TensorDictFormat:
    """Seats that act at once form TorchRL's usual "agents" group. Extras lie under "info", clear of its own keys."""

    def __init__(self, env: Env) -> None:
        game, n = env.interface, env.num_envs
        self.game, self.device, self._rows = game, env.device, torch.Size([n])
        self.grouped, self.turns = seats_act_at_once(game), "player" in game.situation
        self._group = torch.Size([n, game.seats]) if self.grouped else self._rows
        self._common = seen_by_all(game) if self.grouped else set()
        self.action_key = ("agents", "action") if self.grouped else "action"
        self.low = game.actions.low.to(self.device) if game.actions.sizes and game.actions.low.any() else None

        reward = game.transition[0]
        self._reward_dtype = reward.dtype if reward.dtype.is_floating_point else torch.float32
        self.extras = dict(zip(game.extras, game.transition[3:], strict=True))
        self.extras.pop("final_player", None)
        if reward.shape and not self.grouped:
            self.extras["rewards"] = reward

        self._sizes = sizes = np.reshape(game.actions.sizes, game.actions.shape) if game.actions.sizes else None
        self._single_choice, self.mask_shape = False, None
        if sizes is not None:
            self._single_choice = sizes.ndim == self.grouped and sizes.min() == sizes.max()
            # A spec takes a mask only if the entries along an action's last axis have the same sizes throughout.
            if self._single_choice or (sizes == sizes.reshape(-1, sizes.shape[-1])[0]).all():
                self.mask_shape = (n, *(sizes.shape if self._single_choice else sizes.shape[:-1]), -1)
        self._mask_in_group = self.grouped and self.mask_shape is not None and len(self.mask_shape) > 2

    def pack(self, obs: Any, situation: dict[str, Tensor], rest: dict[str, Any], reward: Tensor | None = None) -> Any:
        """A tensordict of these, and of what `rest` already holds."""
        own = {} if self.grouped else rest
        if self._common:
            obs = (
                {k: self._for_each_seat(x, k) for k, x in obs.items()}
                if type(obs) is dict
                else self._for_each_seat(obs)
            )
        own["observation"] = self.tensordict(obs, self._group) if type(obs) is dict else obs
        if reward is not None:
            own["reward"] = reward
        if "legal_mask" in situation:
            mask = situation["legal_mask"]
            (own if self._mask_in_group else rest)["action_mask"] = mask.view(self.mask_shape or mask.shape)
        if self.turns:
            rest["player"] = situation["player"]
        if self.grouped:
            rest["agents"] = self.tensordict(own, self._group)
        return self.tensordict(rest)

    def tensordict(self, tensors: dict[str, Any], shape: torch.Size | None = None) -> Any:
        # The public constructor checks every entry, which takes longer than the step.
        return TensorDict._new_unsafe(tensors, shape or self._rows, self.device, nested=False)

    def reward(self, rewards: Tensor, mover: Tensor | None) -> Tensor:
        """With a last axis of 1. Of several that are not a group's, it is the mover's, or else their mean."""
        if rewards.dtype != self._reward_dtype:
            rewards = rewards.to(self._reward_dtype)
        if mover is not None:
            return rewards.gather(1, mover.unsqueeze(1))
        return rewards.unsqueeze(-1) if self.grouped or rewards.dim() == 1 else rewards.flatten(1).mean(1, True)

    def observation_spec(self) -> Any:
        game = self.game
        parts = zip(game.observation.items(), observation_spaces(game), strict=True)
        obs = {
            key: self._values(spec._replace(shape=(game.seats, *spec.shape)) if key in self._common else spec, space)
            for (key, spec), space in parts
        }
        own = {"observation": obs[None] if None in obs else self._composite(obs, self._group)}
        rest: dict[str, Any] = {}
        if game.masked:
            mask = torch.empty((*self._rows, *game.situation["legal_mask"].shape), device="meta")
            shape = mask.view(self.mask_shape or mask.shape).shape[1:]
            (own if self._mask_in_group else rest)["action_mask"] = self._values(TensorSpec(tuple(shape), torch.bool))
        if self.turns:
            rest["player"] = data.Categorical(game.seats, self._rows, self.device)
        if self.extras:
            rest["info"] = self._composite({name: self._values(spec) for name, spec in self.extras.items()})
        return self._composite(self._in_group(own) | rest)

    def action_spec(self) -> Any:
        actions, sizes = self.game.actions, self._sizes
        shape = (*self._rows, *actions.shape)
        if sizes is None:
            spec = self._values(TensorSpec(tuple(actions.shape), actions.dtype), actions.space)
        elif self._single_choice:
            spec = data.Categorical(int(sizes.max()), shape, self.device)
        else:
            spec = data.MultiCategorical(torch.tensor(sizes, device="cpu"), shape, self.device, remove_singleton=False)
        return self._composite(self._in_group({"action": spec}))

    def reward_spec(self) -> Any:
        spec = data.Unbounded((*self._group, 1), self.device, self._reward_dtype)
        return self._composite(self._in_group({"reward": spec}))

    def done_spec(self) -> Any:
        return self._composite({name: self._values(TensorSpec((1,), torch.bool)) for name in FLAGS})

    def _for_each_seat(self, part: Tensor, key: str | None = None) -> Tensor:
        return torch.stack([part] * self.game.seats, 1) if key in self._common else part

    def _values(self, spec: TensorSpec, space: Any = None) -> Any:
        shape = (*self._rows, *spec.shape)
        if spec.dtype == torch.bool:
            return data.Categorical(2, shape, self.device, torch.bool)
        if isinstance(space, spaces.Discrete) and not space.start:
            return data.Categorical(int(space.n), shape, self.device, spec.dtype)
        if isinstance(space, spaces.Box) and (space.bounded_below.any() or space.bounded_above.any()):
            low, high = (
                torch.tensor(x, device="cpu").to(self.device, spec.dtype).expand(shape) for x in (space.low, space.high)
            )
            return data.Bounded(low, high, shape, self.device, spec.dtype)
        return data.Unbounded(shape, self.device, spec.dtype)

    def _in_group(self, specs: dict[str, Any]) -> dict[str, Any]:
        return {"agents": self._composite(specs, self._group)} if self.grouped else specs

    def _composite(self, specs: dict[Any, Any], shape: torch.Size | None = None) -> Any:
        return data.Composite(specs, shape=shape or self._rows, device=self.device)
