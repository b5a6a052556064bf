"""The mixed batch that users hold, and how it is made."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from simulacrum.contract import state_dict
from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.interface import Interface, TensorSpec
from simulacrum.contract.snapshot import row_numbers
from simulacrum.runtime.env import Env
from simulacrum.runtime.mixed.adapters import Adapter, Sizes
from simulacrum.runtime.mixed.backend import COMMON, MixedBackend
from simulacrum.support.arguments import whole_number
from simulacrum.support.devices import check_room

_NUMBER = TensorSpec((), torch.int64)


class MixedEnv(Env):
    """From `make([...])`. Observations and actions are tokens, and `info["env_id"]` is each row's place in the list."""

    __slots__ = ()

    @property
    def adapters(self) -> Sequence[Adapter]:
        return self.interface.adapters

    def switch(self, env: Any, rows: Any = None) -> None:
        """Move all rows, or some, to an env given by name, class or id, or to those of a tensor of ids.

        The next step is still played in the old env, and truncates there, so no credit crosses. Its `obs` opens an
        episode of the new one. A row that is already in that env plays on.
        """
        names, backend = [adapter.name for adapter in self.adapters], self._backend
        assert isinstance(backend, MixedBackend)
        self._check_savable()
        chosen = row_numbers(rows, self.num_envs, self.device, distinct=True)
        env = _name_of(env) if isinstance(env, type) else env
        if isinstance(env, str) and env not in names:
            raise ValueError(f"this batch has no env {env!r}; it has: {', '.join(names)}")
        ids = torch.as_tensor(names.index(env) if isinstance(env, str) else env, device=self.device)
        if ids.dtype != torch.int64 or ids.shape not in ((), chosen.shape) or ((ids < 0) | (ids >= len(names))).any():
            raise ValueError(f"env must be a name, an id from 0 to {len(names) - 1}, or int64[{len(chosen)}] such ids")
        backend.schedule(chosen, ids)


def mix(
    envs: Any,
    n: int,
    first_row: int,
    device: torch.device,
    make: Callable[..., Env],
    remake: Any,
    params: Mapping[str, Any],
) -> MixedEnv:
    """Global row r starts in env r mod their number, so that shards equal the whole."""
    params = dict(params)
    sizes = Sizes(*(params.pop(f"{name}_size", usual) for name, usual in Sizes._field_defaults.items()))
    custom = dict(params.pop("adapters", None) or {})
    named = list(envs.items()) if isinstance(envs, Mapping) else [(_name_of(x), x) for x in envs]
    names = [name for name, _ in named]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"a mixed batch needs envs with distinct names, got {names}; a dict of them can give others")
    for name, kind in custom.items():
        if name not in names:
            raise ValueError(f"adapters has the key {name!r}, but this batch's envs are: {', '.join(names)}")
        if not callable(kind):
            raise TypeError(f"adapters[{name!r}] must be a subclass of Adapter, not a {type(kind).__name__} instance")
    for name in params:
        if name not in names or not isinstance(params[name], Mapping):
            raise TypeError(
                f"a mixed batch takes each env's keywords as a dict, under its name ({', '.join(names)}); got {name!r}"
            )
    check_room(8 * n * whole_number(sizes.observation, "the observation size", 1), device, f"num_envs = {n:,}")
    ids = (torch.arange(n, device="cpu") + first_row) % len(names)
    members, adapters = [], []
    for at, (name, env) in enumerate(named):
        members.append(member := make(env, max(1, int((ids == at).sum())), **params.get(name, {})))
        if member.interface.transition[0].shape or member.interface.has_idle_steps:
            raise ValueError(f"a mixed batch takes envs with one reward and no idle steps, and {name} is not one")
        adapters.append(
            custom.get(name, Adapter)(name, member.single_observation_space, member.single_action_space, sizes)
        )
    backend = MixedBackend(_interface(members, adapters), [x._backend for x in members], ids.to(device))
    return MixedEnv(backend, first_row, remake, next(filter(None, (x._hidden_state for x in members)), None))


def _name_of(env: Any) -> str:
    return env.rpartition(":")[2] if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)


def _interface(members: Sequence[Env], adapters: Sequence[Adapter]) -> Interface:
    sizes, names = adapters[0].sizes, [adapter.name for adapter in adapters]
    settings = {name: state_dict.config_of(member.interface) for name, member in zip(names, members, strict=True)}
    game = Interface("+".join(names), {"sizes": list(sizes), **settings})
    game.adapters, game.observation = adapters, {None: TensorSpec((sizes.observation,), torch.float32)}
    game.observation_space = game.observation[None].widest_box()
    game.actions = ActionSpec.of(spaces.Box(-np.inf, np.inf, (sizes.action,)))
    game.situation = {"legal_mask": TensorSpec((sizes.action,), torch.bool), "env_id": _NUMBER}
    game.transition = [TensorSpec((), torch.float32), TensorSpec((), torch.bool), TensorSpec((), torch.bool), _NUMBER]
    game.extras, game.fields = ["final_env_id"], dict.fromkeys((*COMMON, "env_id", "next_env_id"), _NUMBER)
    for name, member in zip(names, members, strict=True):
        game.fields |= {f"{name}.{k}": spec for k, spec in member.interface.fields.items() if k not in COMMON}
        game.shared |= {f"{name}.{k}": tensor for k, tensor in member.interface.shared.items()}
    return game
