"""What an env can say about its actions: which are legal, what each would do, and what scripted players choose."""

import functools
import inspect
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.compare import each
from simulacrum.game import Game
from simulacrum.interface import Interface
from simulacrum.kernels import legal as kernels
from simulacrum.runner import optional_hook

_ROWS_AT_ONCE = 8192


class LegalActions(NamedTuple):
    """Row r's entries are those from `offsets[r]` up to `offsets[r + 1]`. A game's spec lists the columns."""

    ids: Tensor  # int64[total], rising within a row
    offsets: Tensor  # int64[N + 1]
    metadata: Tensor  # int32[total, columns], with -1 for what is unused or unknown
    context: Tensor  # likewise


class Guide:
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


class RulesGuide(Guide):
    game: Game

    @functools.cached_property
    def _rules(self) -> Any:
        return self.game.build(min(self.n, _ROWS_AT_ONCE) if self.device.type == "cpu" else self.n, self.device)

    @functools.cached_property
    def _policies(self) -> dict[str, tuple[Any, bool]]:
        return {name: (policy, takes_seeds(policy)) for name, policy in self._rules.scripted_policies().items()}

    def players(self) -> list[str]:
        return list(self._policies)

    def play(self, name: str, obs: Any, seeds: Tensor, rows: Tensor | None) -> Tensor:
        policy, seeded = self._policies[name]

        def choose(obs: Any, piece: slice) -> Tensor:
            actions = policy(obs, seeds=seeds[piece]) if seeded else policy(obs)
            return self.game.actions.conform(actions, self._rules.n, self.device)

        actions = self._in_pieces(choose, obs)
        return actions if rows is None else actions[rows]

    def columns(self, obs: Any, ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        table = optional_hook(self._rules, "action_metadata")
        table = (
            torch.arange(sum(self.game.actions.sizes), device=self.device)[:, None] if table is None else table
        ).int()

        def dense(obs: Any, piece: slice) -> Tensor:
            context = optional_hook(self._rules, "action_context", obs)
            return torch.cat([table.expand(self._rules.n, -1, -1), *([] if context is None else [context.int()])], -1)

        places = torch.repeat_interleave(offsets.diff(), output_size=len(ids)) * len(table) + ids
        return table.index_select(0, ids), self._in_pieces(dense, obs).flatten(0, 1).index_select(0, places)

    def _in_pieces(self, work: Callable[[Any, slice], Tensor], obs: Any) -> Tensor:
        """Eager torch is several times slower once it leaves the cache. The last piece overlaps the one before."""
        size = self._rules.n
        if size == self.n:
            return work(obs, slice(None))
        pieces = [slice(at := min(start, self.n - size), at + size) for start in range(0, self.n, size)]
        results = [work(each(obs, itemgetter(piece)), piece) for piece in pieces]
        return torch.cat([*results[:-1], results[-1][-self.n % size :]])

    def describe(self, action: Any, row: int) -> str:
        return optional_hook(self._rules, "describe_action", action) or super().describe(action, row)

    def paint(self, canvas: Any, state: dict[str, Any], row: int) -> None:
        optional_hook(self._rules, "paint", canvas, state)


def takes_seeds(policy: Any) -> bool:
    return "seeds" in inspect.signature(policy).parameters
