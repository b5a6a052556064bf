"""What Weiss Schwarz actions mean: the engine's columns, mended, and its scripted players, words and board."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from simulacrum.players.action_guide import ActionGuide

if TYPE_CHECKING:
    from simulacrum.backends.outside.weiss import WeissBackend

UNKNOWN = -1
PROFILES = ("base", "aggressive", "control")

# Places in an observation.
PAGE_START, OWN_STOCK, OWN_HAND, OWN_DECK = 14, slice(82, 87), slice(87, 137), slice(137, 187)

# Columns of the context, and their codes.
METADATA_COLUMNS, CONTEXT_COLUMNS, ZONE, INDEX = 4, 15, 6, 7
ZONES = {
    **{"skip": 0, "priority_pass": 0, "hand": 1, "stage": 2, "clock": 3, "level": 4, "priority_counter": 5},
    **{"deck_top": 6, "stock": 7, "memory": 8, "waiting_room": 9, "climax": 10, "resolution": 11},
}
CARD_TYPES = ("character", "event", "climax")
COLOURS = ("yellow", "green", "red", "blue", "colorless")


class WeissGuide(ActionGuide):
    def __init__(self, backend: "WeissBackend") -> None:
        super().__init__(backend.game, backend.n, backend.device)
        self.backend, self.engine, self.pool = backend, backend.engine, backend.pool

    def players(self) -> list[str]:
        return list(PROFILES)

    def play(self, name: str, obs: Any, seeds: Tensor, rows: Tensor | None) -> Tensor:
        chosen = (np.arange(self.n) if rows is None else rows.numpy(force=True)).astype(np.uint32)
        actions = np.empty(len(chosen), np.uint16)
        self.pool.choose_heuristic_public_profile_actions_into(chosen, actions, name)
        return torch.from_numpy(actions.astype(np.int64)).to(self.device)

    def columns(self, obs: Any, ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        context = self._room[: self.pool.legal_action_context_v1_into(self._room)].copy()
        starts, pages = offsets.numpy(force=True), self.backend.latest[0][:, PAGE_START]
        # On a later page of a choice, those rows describe the first page's options. The view for people is right.
        for row in np.flatnonzero(pages > 0).tolist():
            for at, action in enumerate(self._menu(row), starts[row]):
                if action["family"] == "choice_select":
                    context[at, ZONE:] = option_columns(action, pages[row])
        if not self.backend.see_own_deck:
            context[(context[:, ZONE] == ZONES["deck_top"]) | (context[:, ZONE] == ZONES["stock"]), INDEX:] = UNKNOWN
        columns = torch.from_numpy(context).to(self.device)
        return columns[:, :METADATA_COLUMNS].clone(memory_format=torch.contiguous_format), columns

    def describe(self, action: Any, row: int) -> str:
        for entry in self._menu(row) if self.backend.latest else []:
            if entry["action_id"] == action:
                sources = [self._source_text(source) for source in entry["source_refs"]]
                return ": ".join([entry["label"], *filter(None, sources)])
        meaning = self.engine.decode_action_id(action)
        words = [meaning["family"], *(f"{param['name']} {param['value']}" for param in meaning["params"])]
        return f"{', '.join(words).replace('_', ' ').capitalize()} (not legal now)"

    def paint(self, canvas: Any, state: dict[str, Any], row: int) -> None:
        obs, _, players = self.backend.latest
        hand = " ".join(str(card) for card in obs[row, OWN_HAND] if card > 0)
        for line in self.pool.render_ansi(row, int(players[row])).splitlines():
            canvas.caption(line)
        canvas.caption(f"P{players[row]} to move, holding: {hand or 'nothing'}")

    @functools.cached_property
    def _room(self) -> np.ndarray:
        # The engine insists on room for every id of every row, but pages that it never writes take no memory.
        return np.empty((self.n * self.game.actions.sizes[0], CONTEXT_COLUMNS), np.int32)

    def _menu(self, row: int) -> list[dict[str, Any]]:
        """The row's legal actions by rising id, with only the cards that the player to move may see."""
        return self.engine.human_decision_view(self.pool, row)["legal_actions"]

    def _source_text(self, source: dict[str, Any]) -> str:
        zone = source["zone"].replace("_", " ")
        if "card" not in source:
            return {"skip": "none of them", "priority pass": "pass", "resolution": ""}.get(
                zone, f"a card in the {zone}"
            )
        card = source["card"]["card_id"]
        slot = f", to stage slot {source['slot']}" if "slot" in source else ""
        place = "on the stage" if zone == "stage" else f"in the {zone}{slot}"
        return f"{self.engine.cards.get(card).name} ({card}) {place}"


def option_columns(action: dict[str, Any], page_start: int) -> list[int]:
    """The context from the zone on, for one option of a choice in the engine's view for people."""
    columns = [UNKNOWN] * (CONTEXT_COLUMNS - ZONE)
    for source in action["source_refs"][:1]:
        zone = ZONES.get(source["zone"], UNKNOWN)
        # For an option that lies nowhere, the engine gives its number in the choice.
        columns[:2] = zone, source.get("index", page_start + action["params"]["index"] if zone == 0 else UNKNOWN)
        if card := source.get("card"):
            kind = CARD_TYPES.index(card["card_type"]), COLOURS.index(card["color"])
            columns[2:] = card["card_id"], *kind, card["level"], card["cost"], card["power"], card["soul"]
    return columns
