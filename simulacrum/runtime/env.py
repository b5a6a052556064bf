"""The environment that users hold: a batch that steps, with its players, its pictures and copies of its rows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from simulacrum import legal
from simulacrum.contract.interface import TensorSpec
from simulacrum.contract.outputs import Observation
from simulacrum.contract.snapshot import Snapshot, packed_for, row_numbers
from simulacrum.players.action_guide import LegalActions
from simulacrum.rules.canvas import Canvas
from simulacrum.runtime.stepping import NOT_STARTED, Stepping
from simulacrum.support import dynamo
from simulacrum.support.arguments import whole_number
from simulacrum.support.tensors import as_tensor


class Env(Stepping):
    """A batch of instances of one game. Get one from `simulacrum.make`.

    Its settings are compiled in, so none can be assigned; see `tune` for those that may change.
    """

    __slots__ = ()

    @dynamo.uncompiled
    def sample_actions(self, generator: torch.Generator | None = None) -> Tensor:
        """Uniformly random actions on the env's device. With a legal mask, they are legal now."""
        seeds = torch.randint(2**63 - 1, (self.num_envs,), device=self._device, generator=generator)
        return self._guide.uniform(seeds, self.situation()["legal_mask"] if self._game.masked else None)

    @property
    def scripted_players(self) -> list[str]:
        return list(dict.fromkeys(["uniform", *self._guide.players()]))

    @dynamo.uncompiled
    def scripted_actions(self, name: str, rows: Any = None, *, seeds: Tensor | None = None, seen: Any = None) -> Tensor:
        """What a player from `scripted_players` would do now, in every row or in the chosen `rows`.

        A player that draws uses the bits of the int64[N] `seeds`, or else torch's global generator.
        `seen` saves observing again: pass the latest result of `reset` or `step`.
        """
        if name not in self.scripted_players:
            raise ValueError(f"{self._game.name} has no player {name!r}; it has: {', '.join(self.scripted_players)}")
        n, device = self.num_envs, self._device
        chosen = None if rows is None else row_numbers(rows, n, device)
        seeds = torch.randint(2**63 - 1, (n,), device=device) if seeds is None else self._seed_tensor(seeds)
        obs, info = self._look() if seen is None else (seen[0], seen[-1])
        if seen is not None and name in self._guide.players():
            for key, spec in self._game.observation.items():
                part = obs.get(key) if key is not None and isinstance(obs, Mapping) else obs
                self._check_seen("obs" if key is None else f"obs[{key!r}]", part, spec)
        elif seen is not None and self._game.masked:
            self._check_seen("legal_mask", info.get("legal_mask"), self._game.situation["legal_mask"])
        if name in self._guide.players():
            return self._guide.play(name, obs, seeds, chosen)
        actions = self._guide.uniform(seeds, info["legal_mask"] if self._game.masked else None)
        return actions if chosen is None else actions[chosen]

    def _check_seen(self, name: str, given: Any, spec: TensorSpec) -> None:
        """A kernel reads it."""
        n, device = self.num_envs, self._device
        if not isinstance(given, Tensor) or (given.shape, given.dtype, given.device) != (
            (n, *spec.shape),
            spec.dtype,
            device,
        ):
            raise ValueError(f"seen must have this env's {name}, {spec} on {device} with N = {n}")

    def legal_actions(self) -> LegalActions:
        """Every row's legal ids, packed, with a row of metadata and one of context for each. It waits for a GPU."""
        if not self._game.masked:
            raise ValueError(f"{self._game.name} has no legal mask")
        obs, info = self._look()
        ids, offsets = legal.pack(info["legal_mask"])
        return LegalActions(ids, offsets, *self._guide.columns(obs, ids, offsets))

    def describe_action(self, action: Any, row: int = 0) -> str:
        """In words, what this action means in that row."""
        row, spec = whole_number(row, "row", 0, self.num_envs - 1), self._game.actions
        given = spec.conform(as_tensor(action).cpu()[None], 1, torch.device("cpu"))
        if spec.bad_values(given).any():
            raise ValueError(f"action {given[0].tolist()} is not in {spec.space}")
        return self._guide.describe(given[0].tolist(), row)

    def picture(self, row: int = 0) -> Canvas:
        """One row as its game draws it. See `Canvas.image` and `Canvas.text`."""
        row, canvas = whole_number(row, "row", 0, self.num_envs - 1), Canvas()
        if self._blocked:
            raise RuntimeError(self._blocked)
        fields = self._backend.take_rows(torch.tensor([row], device=self._device)).fields() if self._game.fields else {}
        self._guide.paint(canvas, {name: x[0].cpu().numpy()[()] for name, x in fields.items()}, row)
        return canvas

    def snapshot(self, rows: Any = None) -> Snapshot:
        """A copy of some rows' state. `rows` is a bool[N] mask, or row numbers, which may repeat."""
        self._check_savable()
        with torch.inference_mode(False):
            return Snapshot(self._game, self._backend.take_rows(row_numbers(rows, self.num_envs, self._device)))

    def restore(
        self, saved: Any, rows: Any = None, *, seeds: Tensor | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Put a snapshot's rows into `rows`, in order, or its only row into all of them. Returns what `reset` does.

        A copy draws what its original would. For futures of their own, give the rows new instance `seeds`.
        """
        self._check_savable()
        packed, chosen = packed_for(self._game, saved), row_numbers(rows, self.num_envs, self._device, distinct=True)
        if (count := len(next(iter(packed.tensors.values())))) not in (1, len(chosen)):
            raise ValueError(f"the snapshot has {count} rows, so it cannot fill {len(chosen)}")
        seeds = None if seeds is None else self._seed_tensor(seeds, len(chosen))
        with torch.inference_mode(False):
            self._backend.put_rows(packed, chosen)
            if seeds is not None:
                self._backend.write({"seeds": self._backend.read(["seeds"])["seeds"].index_put_((chosen,), seeds)})
        return self._look()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are envs of their own, with the same state."""
        game = self._game
        if self._remake is None:
            raise TypeError(f"this {game.name} env cannot be copied or pickled: make another")
        if self._blocked == NOT_STARTED:
            return _restore, (self._remake, None, self._backend.read([*game.shared, *game.row_tunables]))
        return _restore, (self._remake, self.state_dict(), {})


def _restore(remake: Callable[[], Env], state: dict[str, Tensor] | None, tunables: dict[str, Tensor]) -> Env:
    env = remake()
    if state is not None:
        env.load_state_dict(state)
    elif tunables:
        env.tune(None, **tunables)
    return env
