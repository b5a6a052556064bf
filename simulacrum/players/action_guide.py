"""What an env can say about its actions: which are legal, what each would do, and what scripted players choose."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.contract.interface import Interface
from simulacrum.kernels.library import legal as kernels
from simulacrum.players.fusing import FusingFunction, ObservationFunction
from simulacrum.players.stateless_rules import stateless
from simulacrum.rules.game import Game
from simulacrum.rules.runner import optional_hook

_ROWS_AT_ONCE = 8192


class LegalActions(NamedTuple):
    """Row r's entries are those from `offsets[r]` up to `offsets[r + 1]`. A game's spec lists the columns."""

    ids: Tensor  # int64[total], rising within a row
    offsets: Tensor  # int64[N + 1]
    metadata: Tensor  # int32[total, columns], with -1 for what is unused or unknown
    context: Tensor  # likewise


class ActionGuide:
    """Knows only the action ids. Its methods are given every row's current observation."""

    def __init__(self, game: Interface, n: int, device: torch.device) -> None:
        self.game, self.n, self.device = game, n, device

    def players(self) -> list[str]:
        return []

    def play(self, name: str, obs: Any, seeds: Tensor, rows: Tensor | None) -> Tensor:
        raise NotImplementedError

    def uniform(self, seeds: Tensor, mask: Tensor | None) -> Tensor:
        spec, (low, high) = self.game.actions, self._bounds
        actions = low.new_empty((len(seeds), len(low)))
        constants = {
            "entries": len(low),
            "sizes": tuple(spec.sizes),
            "block": kernels.shaped_for(max(spec.sizes) if self.game.masked else 1)["block"],
        }
        kernels.uniform(len(seeds), seeds, mask, low, high, actions, **constants)
        return actions.view(-1, *spec.shape)

    @functools.cached_property
    def _bounds(self) -> list[Tensor]:
        return [x.flatten().to(self.device) for x in self.game.actions.closed_bounds()]

    def columns(self, obs: Any, ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The metadata and the context."""
        return ids[:, None].int(), ids[:, None].int()

    def describe(self, action: Any, row: int) -> str:
        return f"action {np.round(action, 2).tolist()}"

    def paint(self, canvas: Any, state: dict[str, Any], row: int) -> None:
        """Leaves the canvas empty if there is no picture."""


class RulesActionGuide(ActionGuide):
    game: Game

    def __init__(
        self,
        game: Any,
        n: int,
        device: torch.device,
        fuse: bool = False,
        tunables: Callable[[], dict[str, Tensor]] = dict,
    ) -> None:
        super().__init__(game, n, device)
        self._pure = bool(vars(game.rules).get("pure_players"))  # A subclass may break its base's promise.
        self._fuse, self._tunables = fuse and self._pure, tunables

    @functools.cached_property
    def _rules(self) -> Any:
        in_pieces = self._pure and self.device.type == "cpu"
        return stateless(self.game, min(self.n, _ROWS_AT_ONCE) if in_pieces else self.n, self.device)

    @functools.cached_property
    def _players(self) -> dict[str, FusingFunction]:
        return {
            name: self._running(functools.partial(_player, self.game, name)) for name in self._rules.scripted_policies()
        }

    @functools.cached_property
    def _context(self) -> FusingFunction:
        return self._running(functools.partial(_context, len(self._metadata)))

    @functools.cached_property
    def _metadata(self) -> Tensor:
        count, table = sum(self.game.actions.sizes), optional_hook(self._rules, "action_metadata")
        table = torch.arange(count, device=self.device)[:, None] if table is None else table
        return _columns(table, (count,), self.device, "action_metadata()")

    def players(self) -> list[str]:
        return list(self._players)

    def play(self, name: str, obs: Any, seeds: Tensor, rows: Tensor | None) -> Tensor:
        actions = self._players[name](obs, seeds)
        return actions if rows is None else actions[rows]

    def columns(self, obs: Any, ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        table, dense = self._metadata, self._context(obs, offsets[1:])  # It takes no seeds, so any will do.
        fixed, more = table.shape[1], dense.shape[2]
        metadata, context = (table.new_empty((len(ids), width)) for width in (fixed, fixed + more))
        kernels.list_columns(self.n, offsets, ids, table, dense, metadata, context, fixed=fixed, more=more)
        return metadata, context

    def _running(self, find: Callable[[Any], ObservationFunction]) -> FusingFunction:
        return FusingFunction(self.game, self._rules, find, self._fuse, self._tunables)

    def describe(self, action: Any, row: int) -> str:
        return optional_hook(self._rules, "describe_action", action) or super().describe(action, row)

    def paint(self, canvas: Any, state: dict[str, Any], row: int) -> None:
        optional_hook(self._rules, "paint", canvas, state)


def takes_seeds(policy: Any) -> bool:
    return "seeds" in inspect.signature(policy).parameters


def _player(game: Game, name: str, rules: Any) -> ObservationFunction:
    policy = rules.scripted_policies()[name]
    seeded = takes_seeds(policy)

    def play(obs: Any, seeds: Tensor) -> Tensor:
        actions = policy(obs, seeds=seeds) if seeded else policy(obs)
        try:
            return game.actions.conform(actions, rules.n, rules.device)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the player {name!r} gave unfit actions: {error}") from None

    return play


def _context(actions: int, rules: Any) -> ObservationFunction:
    def context(obs: Any, seeds: Tensor) -> Tensor:
        given = optional_hook(rules, "action_context", obs)
        given = seeds.new_zeros((rules.n, actions, 0)) if given is None else given
        return _columns(given, (rules.n, actions), rules.device, "action_context(obs)")

    return context


def _columns(given: Any, leading: tuple[int, ...], device: torch.device, hook: str) -> Tensor:
    """Checked, since a kernel reads it."""
    if not isinstance(given, Tensor) or given.is_floating_point() or given.shape[:-1] != leading:
        got = f"{given.dtype}{list(given.shape)}" if isinstance(given, Tensor) else type(given).__name__
        wanted = ", ".join([*["N"] * (len(leading) - 1), str(leading[-1]), "columns"])
        raise TypeError(f"{hook} must give integers [{wanted}], got {got}")
    return given.to(device, torch.int32).contiguous()
