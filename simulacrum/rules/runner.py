"""Calls a `BatchedEnv`'s hooks in the order of the contract. Eager stepping and tracing both go through it."""

import functools
import inspect
import operator
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulacrum import math, rng
from simulacrum.contract.actions import ActionSpec
from simulacrum.math.marks import may_read_shapes
from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.exact import ExactMode
from simulacrum.rules.places import Places, listed_by


class Transition(NamedTuple):
    """What one step gave every row, before any reset."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    extras: dict[str, Tensor]

    def tensors(self) -> list[Tensor]:
        return [self.reward, self.terminated, self.truncated, *self.extras.values()]


@contextmanager
def running_rules(device: torch.device) -> Iterator[None]:
    """The context for any call into a user's rules: exact floats, and plain tensors with no gradients."""
    with torch.inference_mode(False), torch.no_grad(), _as_default_device(device), ExactMode():
        yield


def _as_default_device(device: torch.device) -> AbstractContextManager[object]:
    """After `torch.set_default_device`, rules may name no device. Their tensors must still land on this one."""
    return nullcontext() if torch.get_default_device().type == "cpu" else device


def optional_hook(rules: object, name: str, *arguments: object) -> Any:
    """Call the method `name`. Gives None if there is none, as when the rules use that name for a tensor."""
    hook = getattr(rules, name, None)
    return hook(*arguments) if inspect.ismethod(hook) else None


class Runner:
    """Drives one batch of rules, and checks the type and shape of what each hook returns."""

    def __init__(self, rules: BatchedEnv, actions: ActionSpec, max_steps: int | None, places: Places) -> None:
        self.rules = rules
        self.places = places
        self.in_place = places.in_place
        self._place_of = places.by_name()
        self.actions = actions.to(rules.device)
        self.max_steps = max_steps

    def start(self, mask: Tensor) -> None:
        """Start the next episode of the masked rows."""
        rules = self.rules
        with running_rules(self.rules.device):
            episodes = rules.episodes + mask
            keys = rng.episode_key_torch(rules.seeds, episodes)
            self.bind({"episodes": episodes, "keys": keys, "t": rules.t.masked_fill(mask, 0)})
            rules._reset_instances(mask.clone())

    def start_all(self) -> None:
        self.start(torch.ones(self.rules.n, dtype=torch.bool, device=self.rules.device))

    def play(self, actions: Tensor) -> Transition:
        """Step every row with valid actions, and do not reset."""
        rules, spec = self.rules, self.actions
        with running_rules(self.rules.device):
            # Either way the rules get a copy, which they are free to modify.
            actions = math.clamp(actions, spec.low, spec.high) if spec.continuous else actions.clone()
            reward, terminated, truncated, extras = self._unpack(rules._step_impl(actions))
            if "t" in self.in_place:  # A result may be a view of it.
                reward = reward.clone()
                extras = {name: extra.clone() for name, extra in extras.items()}
            self.bind({"t": rules.t + 1})
            if self.max_steps is not None:
                elapsed = optional_hook(rules, "time_elapsed")
                truncated = truncated | ((rules.t if elapsed is None else elapsed) >= self.max_steps)
            player = self._player()
            if player is not None:  # The seat that the final observation is for.
                extras["final_player"] = player
        return Transition(reward, terminated, truncated, extras)

    def observe(self) -> dict[str | None, Tensor]:
        """The observation's parts by key. A plain tensor has the key None."""
        with running_rules(self.rules.device):
            observation = self.rules.observe()
        if isinstance(observation, Mapping):
            return {key: part for key, part in self._batched_dict(observation, "observe()").items()}
        return {None: self._batched(observation, "observe()")}

    def legal_mask(self) -> Tensor | None:
        with running_rules(self.rules.device):
            mask = optional_hook(self.rules, "legal_mask")
        if mask is not None:
            self._check_legal_mask(mask)
        return mask

    def allows(self, actions: Tensor) -> Tensor:
        """bool[N]: whether each row's action is legal. The rules must have a legal mask."""
        mask = self.legal_mask()
        assert mask is not None
        with running_rules(self.rules.device):
            return self._is_legal(mask, actions)

    def situation(self) -> dict[str, Tensor]:
        """The legal mask and the player to move, where the rules have them."""
        mask = self.legal_mask()
        with running_rules(self.rules.device):
            found = {"legal_mask": mask, "player": self._player()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def view(self) -> list[Tensor]:
        """The observation's parts, and then the situation's."""
        return [*self.observe().values(), *self.situation().values()]

    def state(self) -> dict[str, Tensor]:
        """The tensors that the rules now hold, by field name. They are not copies."""
        listed = listed_by(self.rules, "state_tensors")
        if listed.keys() != set(self.places.listed):
            name = type(self.rules).__name__
            raise TypeError(f"{name}.state_tensors() changed from {list(self.places.listed)} to {list(listed)}")
        return self._batched_dict({name: place.get(self.rules) for name, place in self.places.state.items()}, "state")

    def tunables(self) -> dict[str, Tensor]:
        return {name: place.get(self.rules) for name, place in self.places.tunables.items()}

    def held(self) -> dict[str, Tensor]:
        """The state, the tunables and the keys, as far as the rules have built them, with no checks."""
        found = {name: place.get(self.rules) for name, place in self._place_of.items()}
        return {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        """Give fields these values: by copying if they stay in place, and otherwise as `assign` does."""
        for name, tensor in tensors.items():
            place = self._place_of[name]
            home = place.get(self.rules) if name in self.in_place else None
            if isinstance(home, Tensor):
                home.copy_(tensor)
            else:
                place.set(self.rules, tensor)

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """Make the rules hold these very tensors as their fields."""
        for name, tensor in tensors.items():
            self._place_of[name].set(self.rules, tensor)

    @may_read_shapes
    def _check_legal_mask(self, mask: Tensor) -> None:
        if self.actions.continuous:
            raise TypeError("legal_mask() is for discrete actions, and these are continuous")
        shape = (self.rules.n, sum(self.actions.sizes))
        self._batched(mask, "legal_mask()")
        if mask.dtype != torch.bool or mask.shape != shape:
            raise TypeError(f"legal_mask() must be bool[N, {shape[1]}], got {mask.dtype}{list(mask.shape)}")

    @may_read_shapes
    def _is_legal(self, mask: Tensor, actions: Tensor) -> Tensor:
        # Not `all`, which the tracer would note as one of the game's conditions.
        return functools.reduce(operator.and_, self.actions.legal_in(mask, actions).unbind(1))

    def _player(self) -> Tensor | None:
        player = optional_hook(self.rules, "player_to_move")
        if player is None:
            return None
        self._batched(player, "player_to_move()")
        if player.dim() != 1 or player.is_floating_point():
            raise TypeError(f"player_to_move() must be integers [N], got {player.dtype}{list(player.shape)}")
        return player.to(torch.int64, copy=True)

    def _unpack(self, result: object) -> Transition:
        if not isinstance(result, tuple | list) or not 2 <= len(result) <= 4:
            raise TypeError("_step_impl must return (reward, terminated), then optionally truncated and a dict")
        reward, terminated = result[:2]
        truncated = result[2] if len(result) > 2 else None
        extras = result[3] if len(result) > 3 else None
        self._batched(reward, "the reward")
        if truncated is None:
            truncated = torch.zeros(self.rules.n, dtype=torch.bool, device=self.rules.device)
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if self._batched(flag, name).dtype != torch.bool or flag.dim() != 1:
                raise TypeError(f"{name} must be bool[N], got {flag.dtype} of shape {list(flag.shape)}")
        if extras and "final_obs" in extras:
            raise ValueError("_step_impl may not return an extra named 'final_obs': the env supplies that one")
        return Transition(reward, terminated, truncated, self._batched_dict(extras or {}, "extra"))

    def _batched_dict(self, tensors: Mapping[str, object], what: str) -> dict[str, Tensor]:
        if not all(isinstance(name, str) for name in tensors):
            raise TypeError(f"the keys of {what} must be strings, got {list(tensors)}")
        return {name: self._batched(tensor, f"{what} {name!r}") for name, tensor in tensors.items()}

    @may_read_shapes
    def _batched(self, tensor: object, what: str) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{what} must be a tensor, got {type(tensor).__name__}")
        if tensor.shape[:1] != (self.rules.n,):
            raise ValueError(
                f"{what} must have one row per instance, [{self.rules.n}, ...], but has shape {list(tensor.shape)}"
            )
        return tensor
