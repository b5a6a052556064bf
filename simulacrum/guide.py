"""What an env can say about its actions: which are legal, what each would do, and what scripted players choose."""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum import legal, rng
from simulacrum.actions import ActionSpec
from simulacrum.game import Game
from simulacrum.interface import Interface
from simulacrum.runner import optional_hook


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
        spec = self.game.actions.to(self.device)
        entries = torch.arange(spec.low.numel(), device=self.device)
        if mask is None:
            return spec.at(rng.draw_uniform_torch(seeds[:, None], 0, 0, entries).view(-1, *spec.shape))
        parts = zip(mask.split(list(spec.sizes), 1), rng.draw_bits_torch(seeds[:, None], 0, 0, entries).T, strict=True)
        return torch.stack([legal.sample(*part) for part in parts], 1).view(-1, *spec.shape) + spec.low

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
        return self.game.build(self.n, self.device)

    @functools.cached_property
    def _policies(self) -> dict[str, tuple[Any, bool]]:
        return {name: (policy, takes_seeds(policy)) for name, policy in self._rules.scripted_policies().items()}

    def players(self) -> list[str]:
        return list(self._policies)

    def play(self, name: str, obs: Any, seeds: Tensor, rows: Tensor | None) -> Tensor:
        policy, seeded = self._policies[name]
        actions = policy(obs, seeds=seeds) if seeded else policy(obs)
        actions = self.game.actions.conform(actions, self.n, self.device)
        return actions if rows is None else actions[rows]

    def columns(self, obs: Any, ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        table, dense = optional_hook(self._rules, "action_metadata"), optional_hook(self._rules, "action_context", obs)
        metadata = ids[:, None].int() if table is None else table[ids].int()
        if dense is None:
            return metadata, metadata.clone()
        rows = torch.repeat_interleave(offsets.diff(), output_size=len(ids))
        return metadata, torch.cat([metadata, dense[rows, ids].int()], 1)

    def describe(self, action: Any, row: int) -> str:
        return optional_hook(self._rules, "describe_action", action) or super().describe(action, row)

    def paint(self, canvas: Any, state: dict[str, Any], row: int) -> None:
        optional_hook(self._rules, "paint", canvas, state)


def takes_seeds(policy: Any) -> bool:
    return "seeds" in inspect.signature(policy).parameters
