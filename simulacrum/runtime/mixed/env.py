"""The mixed batch that users hold, and how it is made."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum.contract import state_dict
from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.interface import Interface, TensorSpec
from simulacrum.contract.snapshot import RowSelection, row_numbers
from simulacrum.rules.batched import BatchedEnv
from simulacrum.runtime.env import Env
from simulacrum.runtime.mixed.adapters import Adapter, Sizes
from simulacrum.runtime.mixed.backend import COMMON, MixedBackend
from simulacrum.support.arguments import whole_number
from simulacrum.support.devices import check_room

Rules = str | type[BatchedEnv]  # A built-in game's name, "file.py:Class", or the class itself.

_INTEGER = TensorSpec((), torch.int64)


class MixedEnv(Env):
    """From `make([...])`. Observations and actions are tokens, and `info["env_id"]` is each row's place in the list.

    >>> env = simulacrum.make(["cartpole", "pendulum"], 4)
    >>> obs, info = env.reset(seed=0)
    >>> obs.shape, info["env_id"].tolist()
    (torch.Size([4, 64]), [0, 1, 0, 1])
    """

    __slots__ = ()

    @property
    def adapters(self) -> Sequence[Adapter]:
        """One for each env, in the order of their ids."""
        return self.interface.adapters

    def switch(self, env: Rules | int | Tensor, rows: RowSelection = None) -> None:
        """Move rows to another env. A row that is already in that env plays on.

        The next step is still played in the old env, and truncates there, so no return spans two envs. Its `obs` opens
        an episode of the new one.

        Args:
            env: An env's name, class or id, or an int64[rows] tensor of ids.
            rows: Distinct row numbers, a slice or a bool[N] mask. By default all rows.

        >>> env = simulacrum.make(["cartpole", "pendulum"], 4)
        >>> _ = env.reset(seed=0)
        >>> env.switch("pendulum", rows=[0])
        >>> env.step(env.sample_actions()).info["env_id"].tolist()
        [1, 1, 0, 1]
        """
        assert isinstance(self._backend, MixedBackend)
        self._check_savable()
        chosen = row_numbers(rows, self.num_envs, self.device, distinct=True)
        names = [adapter.name for adapter in self.adapters]
        if isinstance(env, type):
            env = _name_of(env)
        if isinstance(env, str):
            if env not in names:
                raise ValueError(f"this batch has no env {env!r}; it has: {', '.join(names)}")
            env = names.index(env)
        ids = torch.as_tensor(env, device=self.device)
        if ids.dtype != torch.int64 or ids.shape not in ((), chosen.shape) or ((ids < 0) | (ids >= len(names))).any():
            raise ValueError(f"env must be a name, an id from 0 to {len(names) - 1}, or int64[{len(chosen)}] such ids")
        self._backend.schedule(chosen, ids)


def mix(
    envs: Sequence[Rules] | Mapping[str, Rules],
    n: int,
    first_row: int,
    device: torch.device,
    make_member: Callable[..., Env],
    remake: Callable[[], Env],
    params: Mapping[str, Any],
) -> MixedEnv:
    """Global row r starts in env r mod their number, so that shards equal the whole."""
    params = dict(params)
    sizes = Sizes(**{name: params.pop(f"{name}_size", default) for name, default in Sizes._field_defaults.items()})
    adapter_classes = dict(params.pop("adapters", None) or {})
    named = list(envs.items()) if isinstance(envs, Mapping) else [(_name_of(env), env) for env in envs]
    _check_names([name for name, _ in named], adapter_classes, params)
    check_room(8 * n * whole_number(sizes.observation, "the observation size", 1), device, f"num_envs = {n:,}")

    ids = (torch.arange(n, device="cpu") + first_row) % len(named)
    members, adapters = [], []
    for env_id, (name, env) in enumerate(named):
        row_count = int((ids == env_id).sum())
        member = make_member(env, max(1, row_count), **params.get(name, {}))
        if member.interface.transition[0].shape or member.interface.has_idle_steps:
            raise ValueError(f"a mixed batch takes envs with one reward and no idle steps, and {name} is not one")
        adapter_class = adapter_classes.get(name, Adapter)
        members.append(member)
        adapters.append(adapter_class(name, member.single_observation_space, member.single_action_space, sizes))
    backend = MixedBackend(_interface(members, adapters), [member._backend for member in members], ids.to(device))
    why_unsavable = next((member._why_unsavable for member in members if member._why_unsavable), None)
    return MixedEnv(backend, first_row, remake, why_unsavable)


def _name_of(env: object) -> str:
    return env.rpartition(":")[2] if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)


def _check_names(names: list[str], adapter_classes: Mapping[str, object], params: Mapping[str, object]) -> None:
    if not names or len(set(names)) < len(names):
        raise ValueError(f"a mixed batch needs envs with distinct names, got {names}; a dict of them can give others")
    for name, given in adapter_classes.items():
        if name not in names:
            raise ValueError(f"adapters has the key {name!r}, but this batch's envs are: {', '.join(names)}")
        if not callable(given):
            raise TypeError(f"adapters[{name!r}] must be a subclass of Adapter, not a {type(given).__name__} instance")
    for name in params:
        if name not in names or not isinstance(params[name], Mapping):
            raise TypeError(
                f"a mixed batch takes each env's keywords as a dict, under its name ({', '.join(names)}); got {name!r}"
            )


def _interface(members: Sequence[Env], adapters: Sequence[Adapter]) -> Interface:
    sizes = adapters[0].sizes
    interfaces = {adapter.name: member.interface for adapter, member in zip(adapters, members, strict=True)}
    settings = {name: state_dict.config_of(interface) for name, interface in interfaces.items()}
    game = Interface("+".join(interfaces), {"sizes": list(sizes), **settings})
    game.adapters = adapters
    game.observation = {None: TensorSpec((sizes.observation,), torch.float32)}
    game.observation_space = game.observation[None].widest_box()
    game.actions = ActionSpec.of(spaces.Box(-np.inf, np.inf, (sizes.action,)))
    game.situation = {"legal_mask": TensorSpec((sizes.action,), torch.bool), "env_id": _INTEGER}
    game.transition = [TensorSpec((), torch.float32), TensorSpec((), torch.bool), TensorSpec((), torch.bool), _INTEGER]
    game.extras = ["final_env_id"]
    game.fields = dict.fromkeys((*COMMON, "env_id", "next_env_id"), _INTEGER)
    for name, interface in interfaces.items():
        game.fields |= {f"{name}.{field}": spec for field, spec in interface.fields.items() if field not in COMMON}
        game.shared |= {f"{name}.{field}": tensor for field, tensor in interface.shared.items()}
    return game
