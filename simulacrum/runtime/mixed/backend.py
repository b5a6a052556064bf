"""Steps the members of a mixed batch as one, and moves rows between them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import Backend
from simulacrum.contract.interface import Interface
from simulacrum.errors import BadAction
from simulacrum.players.action_guide import ActionGuide, ActionValue
from simulacrum.rules.canvas import Canvas
from simulacrum.runtime.mixed.member import Member
from simulacrum.support import cuda_graphs

COMMON = ("seeds", "episodes", "t")  # The fields that every env has.
_STAYS = -1  # The next env id of a row that is not about to switch.


def _saved_name(member: Member, name: str) -> str:
    """A member's field, as the whole batch's state names it."""
    return name if name in COMMON else f"{member.adapter.name}.{name}"


class MixedBackend(Backend):
    """Each member has exactly its own rows. In a saved state, its fields are zero in the other rows."""

    interruptible = True

    def __init__(self, game: Interface, backends: Sequence[Backend], ids: Tensor) -> None:
        super().__init__(game, len(ids), ids.device)
        self.name = "+".join(dict.fromkeys(backend.name for backend in backends))
        self.first_ids = ids
        self.next_ids = torch.full_like(ids, _STAYS)
        self.switching = False
        self._captured = False  # Whether a CUDA graph has recorded a step, and so depends on the members' memory.
        self._assign_rows(ids, backends)

    def restart(self, seeds: Tensor, view: Sequence[Tensor]) -> None:
        self.schedule(torch.arange(self.n, device=self.device), self.ids)
        if not torch.equal(self.ids, self.first_ids):
            self._assign_rows(self.first_ids)
        for member in self.active:
            member.backend.restart(seeds[member.rows], member.view)
        self._write_view(view)

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        for member in self.active:
            member.backend.reset(mask[member.rows], member.view)
        self._write_view(view)

    def check_reset(self, seeds: Tensor | None, mask: Tensor | None) -> None:
        if seeds is not None and mask is None:
            self._check_rows_may_move(self.first_ids, self.ids)
        for member in self.active:
            own_seeds = None if seeds is None else seeds[member.rows]
            own_mask = None if mask is None else mask[member.rows]
            member.backend.check_reset(own_seeds, own_mask)

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        at = self.game.positions
        reward, terminated, truncated, final_env_id = out[at.transition]
        (final_obs,) = out[at.final_obs]
        self._captured = self._captured or cuda_graphs.is_capturing(self.device)
        for member in self.active:
            member.take_actions(actions)
        if actions.is_cpu:
            self._raise_if_bad(actions)
        for member in self.active:  # Before any of them steps, so that a mismatch changes nothing.
            member.backend.audit_if_due(member.actions)
        for member in self.active:
            member.step(final_obs, reward, terminated, truncated)
        final_env_id.copy_(self.ids)
        if self.switching:
            truncated |= (self.next_ids != _STAYS) & ~terminated
            self._switch()
        self._write_view(out[at.view])

    def schedule(self, rows: Tensor, ids: Tensor) -> None:
        self._check_rows_may_move(ids, self.ids[rows])
        self.next_ids[rows] = torch.where(ids == self.ids[rows], _STAYS, ids)
        self.switching = bool((self.next_ids != _STAYS).any())

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        state = {name: self.ids.new_zeros((self.n, *x.shape), dtype=x.dtype) for name, x in self.game.fields.items()}
        for member in self.members:
            state |= {_saved_name(member, name): x for name, x in member.backend.read(list(member.game.shared)).items()}
        for member in self.active:
            for name, tensor in member.backend.read(list(member.game.fields)).items():
                state[_saved_name(member, name)][member.rows] = tensor
        state |= {"env_id": self.ids.clone(), "next_env_id": self.next_ids.clone()}
        return {name: state[name] for name in names}

    def write(self, state: Mapping[str, Tensor]) -> None:
        before = self.read_all()
        state = before | dict(state)
        ids, next_ids = state["env_id"], state["next_env_id"]
        if ((ids < 0) | (next_ids < _STAYS) | (torch.maximum(ids, next_ids) >= len(self.members))).any():
            raise ValueError(f"an env id must be from 0 to {len(self.members) - 1}")
        self._check_rows_may_move(ids, self.ids)
        self._check_rows_may_move(torch.where(next_ids == _STAYS, ids, next_ids), self.ids)
        try:
            self._write_members(state)
        except ValueError:  # A member refused its part, perhaps after others took theirs.
            self._write_members(before)
            raise

    def _write_members(self, state: Mapping[str, Tensor]) -> None:
        ids, next_ids = state["env_id"], state["next_env_id"]
        if not torch.equal(ids, self.ids):
            self._assign_rows(ids.clone())
        self.schedule(torch.arange(self.n, device=self.device), torch.where(next_ids == _STAYS, ids, next_ids))
        for member in self.members:
            own = {name: state[_saved_name(member, name)][member.rows] for name in member.game.fields if member.n}
            member.backend.write(own | {name: state[_saved_name(member, name)] for name in member.game.shared})
        self.reset(torch.zeros_like(ids, dtype=torch.bool), self.empty_view())

    def _check_rows_may_move(self, new_ids: Tensor, ids: Tensor) -> None:
        if self._captured and (new_ids != ids).any():
            raise ValueError(
                "this would move rows of a mixed batch to another env, but a CUDA graph holds them where they are. "
                "Nothing was changed. Move them before capturing, or make a new batch"
            )

    def check(self) -> None:
        for member in self.members:
            member.backend.check()

    def audit_if_due(self, actions: Tensor | None = None) -> None:
        for member in self.active:
            member.backend.audit_if_due()

    def why_unsavable(self) -> str | None:
        return next(filter(None, (member.backend.why_unsavable() for member in self.members)), None)

    def close(self) -> None:
        for member in self.members:
            member.backend.close()

    def state_traffic(self) -> int:
        return sum(member.backend.state_traffic() * member.n for member in self.active) // self.n

    def guide(self) -> ActionGuide:
        return _MixedGuide(self)

    def _assign_rows(self, ids: Tensor, backends: Sequence[Backend] = ()) -> None:
        """Gives each member the rows that have its id. Their state must then be written."""
        backends = backends or [member.backend for member in self.members]
        self.members: list[Member] = [
            Member(backend, adapter, rows=(ids == env_id).nonzero()[:, 0])
            for env_id, (backend, adapter) in enumerate(zip(backends, self.game.adapters, strict=True))
        ]
        self.ids = ids
        self.active = [member for member in self.members if member.n]
        self.masks = torch.zeros((self.n, *self.game.actions.shape), dtype=torch.bool, device=self.device)
        for member in self.active:
            self.masks[member.rows] = member.adapter.token_mask(None, member.n, self.device)

    def _write_view(self, view: Sequence[Tensor]) -> None:
        obs, mask, ids = view
        mask.copy_(self.masks)
        ids.copy_(self.ids)
        for member in self.active:
            member.write_view(obs, mask)

    def _raise_if_bad(self, actions: Tensor) -> None:
        """Checks every member's actions before any member steps, so that a bad one changes nothing."""
        if not math.isfinite(actions.sum()):
            self.game.actions.raise_if_bad(actions)
        for member in self.active:
            if member.mask is None:
                continue
            bad = member.game.actions.bad_values(member.actions, member.mask)
            if bad.any():
                at = int(bad.nonzero()[0, 0])
                action = f"{member.actions[at].tolist()} is not legal there in {member.adapter.name}"
                raise BadAction(f"bad action in row {int(member.rows[at])}: {action}. No row was stepped.")

    def _switch(self) -> None:
        """A row that moves gets a new instance seed, so that coming back does not replay its old episodes."""
        state = self.read_all()
        moving = self.next_ids != _STAYS
        for name in self.game.fields.keys() - {*COMMON, "env_id"}:
            state[name][moving] = 0
        for env_id, member in enumerate(self.members):
            rows = (self.next_ids == env_id).nonzero()[:, 0]
            if len(rows) == 0:
                continue
            new_seeds = rng.episode_key_torch(state["seeds"][rows], ~state["episodes"][rows])
            arrivals = member.backend.resized(len(rows))
            arrivals.restart(new_seeds, arrivals.empty_view())
            for name, tensor in arrivals.read(list(arrivals.game.fields)).items():
                state[_saved_name(member, name)][rows] = tensor
        state["env_id"] = torch.where(moving, self.next_ids, self.ids)
        state["next_env_id"] = torch.full_like(self.ids, _STAYS)
        self.write(state)


class _MixedGuide(ActionGuide):
    def __init__(self, backend: MixedBackend) -> None:
        super().__init__(backend.game, backend.n, backend.device)
        self.backend = backend

    def uniform(self, seeds: Tensor, mask: Tensor | None) -> Tensor:
        actions = seeds.new_zeros((self.n, *self.game.actions.shape), dtype=torch.float32)
        for member in self.backend.active:
            member.write_uniform_actions(seeds, actions)
        return actions

    def describe(self, action: ActionValue, row: int) -> str:
        member, place = self._find(row)
        return member.guide.describe(member.adapter.action(torch.tensor([action], device="cpu"))[0].tolist(), place)

    def paint(self, canvas: Canvas, state: dict[str, np.ndarray], row: int) -> None:
        member, place = self._find(row)
        member.guide.paint(canvas, {name: state[_saved_name(member, name)] for name in member.game.fields}, place)

    def _find(self, row: int) -> tuple[Member, int]:
        """The member that has this row of the batch, and the row's number within it."""
        ids = self.backend.ids
        return self.backend.members[int(ids[row])], int((ids[:row] == ids[row]).sum())
