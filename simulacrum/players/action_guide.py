"""What an env can say about its actions: which are legal, what each would do, and what scripted players choose."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.contract.interface import Interface
from simulacrum.contract.outputs import Observation
from simulacrum.kernels.library import legal as kernels
from simulacrum.players.fusing import FusingFunction, ObservationFunction
from simulacrum.players.stateless_rules import stateless
from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.canvas import Canvas
from simulacrum.rules.game import Game
from simulacrum.rules.runner import optional_hook

ActionValue = float | list[Any]  # One row's action, as `tolist` gives it.

_ROWS_IN_A_CHUNK = 8192


class LegalActions(NamedTuple):
    """Row r's entries are those from `offsets[r]` up to `offsets[r + 1]`. A game's spec lists the columns."""

    ids: Tensor  # int64[total], rising within a row
    offsets: Tensor  # int64[N + 1]
    metadata: Tensor  # int32[total, columns], with -1 for what is unused or unknown
    context: Tensor  # likewise


class ActionGuide:
    """What `Env` asks for players, descriptions and pictures. This base knows only the action space."""

    def __init__(self, game: Interface, n: int, device: torch.device) -> None:
        self.game = game
        self.n = n
        self.device = device

    def players(self) -> list[str]:
        return []

    def play(self, name: str, obs: Observation, seeds: Tensor, rows: Tensor | None) -> Tensor:
        """A player's actions in `rows`, or in all. `obs` and `seeds` are every row's."""
        raise NotImplementedError

    def uniform(self, seeds: Tensor, mask: Tensor | None) -> Tensor:
        spec = self.game.actions
        low, high = self._bounds
        actions = low.new_empty((len(seeds), len(low)))
        kernels.uniform(
            len(seeds),
            seeds=seeds,
            mask=mask,
            low=low,
            high=high,
            actions=actions,
            entries=len(low),
            sizes=tuple(spec.sizes),
            block=kernels.block_for(max(spec.sizes) if self.game.masked else 1),
        )
        return actions.view(-1, *spec.shape)

    @functools.cached_property
    def _bounds(self) -> list[Tensor]:
        return [bound.flatten().to(self.device) for bound in self.game.actions.closed_bounds()]

    def columns(self, obs: Observation, ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The metadata and the context of packed legal ids, as in `LegalActions`."""
        return ids[:, None].int(), ids[:, None].int()

    def describe(self, action: ActionValue, row: int) -> str:
        return f"action {np.round(action, 2).tolist()}"

    def paint(self, canvas: Canvas, state: dict[str, np.ndarray], row: int) -> None:
        """Leaves the canvas empty if there is no picture."""


class RulesActionGuide(ActionGuide):
    """Answers from the optional hooks of torch rules."""

    game: Game

    def __init__(
        self,
        game: Game,
        n: int,
        device: torch.device,
        fuse: bool = False,
        read_tunables: Callable[[], dict[str, Tensor]] = dict,
    ) -> None:
        super().__init__(game, n, device)
        self._pure = bool(vars(game.rules).get("pure_players"))  # Not inherited: a subclass may break the promise.
        self._fuse = fuse and self._pure
        self._read_tunables = read_tunables

    @functools.cached_property
    def _rules(self) -> BatchedEnv:
        in_chunks = self._pure and self.device.type == "cpu"
        return stateless(self.game, min(self.n, _ROWS_IN_A_CHUNK) if in_chunks else self.n, self.device)

    @functools.cached_property
    def _players(self) -> dict[str, FusingFunction]:
        names = self._rules.scripted_policies()
        return {name: self._fusing(functools.partial(_player, self.game, name)) for name in names}

    @functools.cached_property
    def _context(self) -> FusingFunction:
        return self._fusing(functools.partial(_context, len(self._metadata)))

    @functools.cached_property
    def _metadata(self) -> Tensor:
        action_count = sum(self.game.actions.sizes)
        table = optional_hook(self._rules, "action_metadata")
        if table is None:
            table = torch.arange(action_count, device=self.device)[:, None]
        return _checked_columns(table, (action_count,), self.device, "action_metadata()")

    def players(self) -> list[str]:
        return list(self._players)

    def play(self, name: str, obs: Observation, seeds: Tensor, rows: Tensor | None) -> Tensor:
        actions = self._players[name](obs, seeds)
        return actions if rows is None else actions[rows]

    def columns(self, obs: Observation, ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        table = self._metadata
        unused_seeds = offsets[1:]  # A context draws nothing, so any int64[N] will do.
        dense = self._context(obs, unused_seeds)
        metadata_columns, context_columns = table.shape[1], dense.shape[2]
        metadata = table.new_empty((len(ids), metadata_columns))
        context = table.new_empty((len(ids), metadata_columns + context_columns))
        kernels.list_columns(
            self.n,
            offsets=offsets,
            ids=ids,
            table=table,
            dense=dense,
            metadata=metadata,
            context=context,
            fixed=metadata_columns,
            more=context_columns,
        )
        return metadata, context

    def describe(self, action: ActionValue, row: int) -> str:
        return optional_hook(self._rules, "describe_action", action) or super().describe(action, row)

    def paint(self, canvas: Canvas, state: dict[str, np.ndarray], row: int) -> None:
        optional_hook(self._rules, "paint", canvas, state)

    def _fusing(self, function_of: Callable[[BatchedEnv], ObservationFunction]) -> FusingFunction:
        return FusingFunction(self.game, self._rules, function_of, self._fuse, self._read_tunables)


def takes_seeds(policy: Callable[..., object]) -> bool:
    return "seeds" in inspect.signature(policy).parameters


def _player(game: Game, name: str, rules: BatchedEnv) -> ObservationFunction:
    policy: Callable[..., Tensor] = rules.scripted_policies()[name]
    seeded = takes_seeds(policy)

    def play(obs: Observation, seeds: Tensor) -> Tensor:
        actions = policy(obs, seeds=seeds) if seeded else policy(obs)
        try:
            return game.actions.conform(actions, rules.n, rules.device)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the player {name!r} gave unfit actions: {error}") from None

    return play


def _context(action_count: int, rules: BatchedEnv) -> ObservationFunction:
    def context(obs: Observation, seeds: Tensor) -> Tensor:
        given = optional_hook(rules, "action_context", obs)
        if given is None:
            given = seeds.new_zeros((rules.n, action_count, 0))
        return _checked_columns(given, (rules.n, action_count), rules.device, "action_context(obs)")

    return context


def _checked_columns(given: object, leading: tuple[int, ...], device: torch.device, hook: str) -> Tensor:
    """A kernel will read it with no check of its own."""
    if not isinstance(given, Tensor) or given.is_floating_point() or given.shape[:-1] != leading:
        got = f"{given.dtype}{list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
        rows = "N, " if len(leading) == 2 else ""
        raise TypeError(f"{hook} must give integers [{rows}{leading[-1]}, columns], got {got}")
    return given.to(device, torch.int32).contiguous()
