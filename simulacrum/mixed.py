"""Several envs as one batch of tokens, with an env id for each row."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum import rng, snapshot
from simulacrum.actions import ActionSpec
from simulacrum.adapters import Adapter, Sizes
from simulacrum.backends.base import Backend
from simulacrum.devices import check_room
from simulacrum.env import Env
from simulacrum.errors import BadAction
from simulacrum.guide import Guide
from simulacrum.interface import Interface, Spec
from simulacrum.kernels import tokens
from simulacrum.outputs import as_step
from simulacrum.rows import row_numbers
from simulacrum.settings import whole_number

_NUMBER = Spec((), torch.int64)
_COMMON = ("seeds", "episodes", "t")
_STAYS = -1


class MixedEnv(Env):
    """From `make([...])`. Observations and actions are tokens, and `info["env_id"]` is each row's place in the list."""

    __slots__ = ()

    @property
    def adapters(self) -> Sequence[Adapter]:
        return self.interface.adapters

    def switch(self, env: Any, rows: Any = None) -> None:
        """Move all rows, or some, to an env given by name or id, or to those of a tensor of ids.

        The next step is still played in the old env, and truncates there, so no credit crosses. Its `obs` opens an
        episode of the new one. A row that is already in that env plays on.
        """
        names, backend = [adapter.name for adapter in self.adapters], self._backend
        assert isinstance(backend, MixedBackend)
        self._check_savable()
        chosen = row_numbers(rows, self.num_envs, self.device, distinct=True)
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
    for name in [*params, *custom]:
        if name not in names or not isinstance(params.get(name, {}), Mapping):
            raise TypeError(
                f"a mixed batch takes each env's keywords as a dict, under its name ({', '.join(names)}); got {name!r}"
            )
    check_room(8 * n * whole_number(sizes.observation, "the observation size", 1), device, f"num_envs = {n:,}")
    ids = (torch.arange(n) + first_row) % len(names)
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
    settings = {name: snapshot.config_of(member.interface) for name, member in zip(names, members, strict=True)}
    game = Interface("+".join(names), {"sizes": list(sizes), **settings})
    game.adapters, game.observation = adapters, {None: Spec((sizes.observation,), torch.float32)}
    game.observation_space = game.observation[None].widest_box()
    game.actions = ActionSpec.of(spaces.Box(-np.inf, np.inf, (sizes.action,)))
    game.situation = {"legal_mask": Spec((sizes.action,), torch.bool), "env_id": _NUMBER}
    game.transition = [Spec((), torch.float32), Spec((), torch.bool), Spec((), torch.bool), _NUMBER]
    game.extras, game.fields = ["final_env_id"], dict.fromkeys((*_COMMON, "env_id", "next_env_id"), _NUMBER)
    for name, member in zip(names, members, strict=True):
        game.fields |= {f"{name}.{k}": spec for k, spec in member.interface.fields.items() if k not in _COMMON}
        game.shared |= {f"{name}.{k}": tensor for k, tensor in member.interface.shared.items()}
    return game


class MixedBackend(Backend):
    """Each member has exactly its own rows. In a saved state, its fields are zero in the other rows."""

    interruptible = True

    def __init__(self, game: Interface, members: Sequence[Backend], ids: Tensor) -> None:
        super().__init__(game, len(ids), ids.device)
        self.name = "+".join(dict.fromkeys(member.name for member in members))
        self.members, self.adapters, self.first_ids = list(members), game.adapters, ids
        self.next_ids, self.switching = torch.full_like(ids, _STAYS), False
        self.zeros = ids.new_zeros(game.observation[None].size, dtype=torch.float32)
        self._seat(ids)

    def restart(self, seeds: Tensor, view: Sequence[Tensor]) -> None:
        self.schedule(torch.arange(self.n, device=self.device), self.ids)
        if not torch.equal(self.ids, self.first_ids):
            self._seat(self.first_ids)
        for at, member, rows in self._active():
            member.restart(seeds[rows], self.outputs[at][: len(member.game.view)])
        self._show(view)

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        for at, member, rows in self._active():
            member.reset(mask[rows], self.outputs[at][: len(member.game.view)])
        self._show(view)

    def check_reset(self, seeds: Tensor | None, mask: Tensor | None) -> None:
        for _, member, rows in self._active():
            member.check_reset(*(None if x is None else x[rows] for x in (seeds, mask)))

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        *view, reward, terminated, truncated, played_in, final_obs = out
        active = self._active()
        decoded = [self.adapters[at].action(actions.index_select(0, rows)).contiguous() for at, _, rows in active]
        if actions.is_cpu:
            self._raise_if_bad(actions, decoded)
        for (at, member, _), own in zip(active, decoded, strict=True):
            member.step(own, self.outputs[at])
            step = self.steps[at]
            self._place(
                at,
                step.info["final_obs"],
                final_obs,
                step.reward,
                reward,
                step.terminated,
                terminated,
                step.truncated,
                truncated,
            )
        played_in.copy_(self.ids)
        if self.switching:
            truncated |= (self.next_ids != _STAYS) & ~terminated
            self._switch()
        self._show(view)

    def schedule(self, rows: Tensor, ids: Tensor) -> None:
        self.next_ids[rows] = torch.where(ids == self.ids[rows], _STAYS, ids)
        self.switching = bool((self.next_ids != _STAYS).any())

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        state = {name: self.ids.new_zeros((self.n, *x.shape), dtype=x.dtype) for name, x in self.game.fields.items()}
        for at, member in enumerate(self.members):
            state |= {self._name(at, name): x for name, x in member.read(list(member.game.shared)).items()}
        for at, member, rows in self._active():
            for name, tensor in member.read(list(member.game.fields)).items():
                state[self._name(at, name)][rows] = tensor
        state |= {"env_id": self.ids.clone(), "next_env_id": self.next_ids.clone()}
        return {name: state[name] for name in names}

    def write(self, state: Mapping[str, Tensor]) -> None:
        state = self.read_all() | dict(state)
        ids, next_ids = state["env_id"], state["next_env_id"]
        if ((ids < 0) | (next_ids < _STAYS) | (torch.maximum(ids, next_ids) >= len(self.members))).any():
            raise ValueError(f"an env id must be from 0 to {len(self.members) - 1}")
        self._seat(ids.clone())
        self.schedule(torch.arange(self.n, device=self.device), torch.where(next_ids == _STAYS, ids, next_ids))
        for at, member in enumerate(self.members):
            own = {
                name: state[self._name(at, name)][self.rows[at]] for name in member.game.fields if len(self.rows[at])
            }
            member.write(own | {name: state[self._name(at, name)] for name in member.game.shared})
        self.reset(torch.zeros_like(ids, dtype=torch.bool), self.empty_view())

    def check(self) -> None:
        for member in self.members:
            member.check()

    def close(self) -> None:
        for member in self.members:
            member.close()

    def state_traffic(self) -> int:
        return sum(member.state_traffic() * len(rows) for _, member, rows in self._active()) // self.n

    def guide(self) -> Guide:
        return _MixedGuide(self)

    def _name(self, at: int, field: str) -> str:
        return field if field in _COMMON else f"{self.adapters[at].name}.{field}"

    def _active(self) -> list[tuple[int, Backend, Tensor]]:
        return [(at, member, self.rows[at]) for at, member in enumerate(self.members) if self.rows[at].numel()]

    def _seat(self, ids: Tensor) -> None:
        self.ids, self.rows = ids, [(ids == at).nonzero()[:, 0] for at in range(len(self.members))]
        for at, member, rows in self._active():
            if member.n != len(rows):
                self.members[at] = member.resized(len(rows))
        self.guides = [member.guide() for member in self.members]
        self.outputs = [member.empty_outputs() for member in self.members]
        self.steps = [as_step(x.game, out) for x, out in zip(self.members, self.outputs, strict=True)]
        self.masks = torch.zeros((self.n, self.adapters[0].sizes.action), dtype=torch.bool, device=self.device)
        for at, _, rows in self._active():
            self.masks[rows] = self.adapters[at].token_mask(None, len(rows), self.device)

    def _show(self, view: Sequence[Tensor]) -> None:
        obs, mask, ids = view
        mask.copy_(self.masks), ids.copy_(self.ids)
        for at, member, rows in self._active():
            self._place(at, self.steps[at].obs, obs)
            if member.game.masked:
                mask.index_copy_(
                    0, rows, self.adapters[at].token_mask(self.steps[at].info["legal_mask"], len(rows), self.device)
                )

    def _place(self, at: int, obs: Any, out: Tensor, *pairs: Tensor) -> None:
        """A stock token is padded as it is written."""
        adapter, rows = self.adapters[at], self.rows[at]
        stock = type(adapter).observation_token is Adapter.observation_token
        features = adapter.checked_features(obs) if stock else adapter.observation_token(obs)
        if features.shape[0] != rows.shape[0] or features.shape[1] > out.shape[1] or features.device != self.device:
            raise ValueError(
                f"{adapter.name}'s adapter gave {list(features.shape)} on {features.device} for {len(rows)} rows"
            )
        tokens.place(rows.shape[0], rows, features, self.zeros, out, *pairs, width=features.shape[1], size=out.shape[1])

    def _raise_if_bad(self, actions: Tensor, decoded: Sequence[Tensor]) -> None:
        """For all members before any steps."""
        if not math.isfinite(actions.sum()):
            self.game.actions.raise_if_bad(actions)
        for (at, member, rows), own in zip(self._active(), decoded, strict=True):
            if (
                member.game.masked
                and (bad := member.game.actions.bad_values(own, member.game.mask_in(self.outputs[at])).any(1)).any()
            ):
                action = f"{own[bad][0].tolist()} is not legal there in {self.adapters[at].name}"
                raise BadAction(f"bad action in row {int(rows[bad][0])}: {action}. No row was stepped.")

    def _switch(self) -> None:
        """A row that moves gets a new instance seed, so that coming back does not replay its old episodes."""
        state, moving = self.read_all(), self.next_ids != _STAYS
        for name in self.game.fields.keys() - {*_COMMON, "env_id"}:
            state[name][moving] = 0
        for at, member in enumerate(self.members):
            if len(rows := (self.next_ids == at).nonzero()[:, 0]):
                fresh = member.resized(len(rows))
                fresh.restart(rng.episode_key_torch(state["seeds"][rows], ~state["episodes"][rows]), fresh.empty_view())
                for name, tensor in fresh.read(list(fresh.game.fields)).items():
                    state[self._name(at, name)][rows] = tensor
        self.write(
            state
            | {"env_id": torch.where(moving, self.next_ids, self.ids), "next_env_id": torch.full_like(self.ids, _STAYS)}
        )


class _MixedGuide(Guide):
    def __init__(self, backend: MixedBackend) -> None:
        super().__init__(backend.game, backend.n, backend.device)
        self.backend = backend

    def uniform(self, seeds: Tensor, mask: Tensor | None) -> Tensor:
        backend, actions = self.backend, seeds.new_empty((self.n, *self.game.actions.shape), dtype=torch.float32)
        for at, member, rows in backend._active():
            own = backend.guides[at].uniform(seeds[rows], member.game.mask_in(backend.outputs[at]))
            actions[rows] = backend.adapters[at].action_token(own)
        return actions

    def describe(self, action: Any, row: int) -> str:
        at, place = self._find(row)
        own = self.backend.adapters[at].action(torch.tensor([action]))[0].tolist()
        return self.backend.guides[at].describe(own, place)

    def paint(self, canvas: Any, state: dict[str, Any], row: int) -> None:
        at, place = self._find(row)
        member = self.backend.members[at]
        self.backend.guides[at].paint(
            canvas, {name: state[self.backend._name(at, name)] for name in member.game.fields}, place
        )

    def _find(self, row: int) -> tuple[int, int]:
        ids = self.backend.ids
        return int(ids[row]), int((ids[:row] == ids[row]).sum())
