"""What Weiss Schwarz actions mean: their metadata and context columns, descriptions, scripted players and picture."""

import functools
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum.backends.outside.base import OutsideBackend
from simulacrum.contract.outputs import Observation
from simulacrum.players.action_guide import ActionGuide, ActionValue
from simulacrum.rules.canvas import Canvas

UNKNOWN = -1
PROFILES = ("base", "aggressive", "control")  # The engine's scripted players.

# Positions in an observation.
PAGE_START = 14
OWN_STOCK = slice(82, 87)
OWN_HAND = slice(87, 137)
OWN_DECK = slice(137, 187)

# The context's first columns are the metadata. From INDEX on, they say which card an action is about.
METADATA_COLUMNS = 4
CONTEXT_COLUMNS = 15
ZONE = 6
INDEX = 7
# The codes in those columns.
ZONES = {
    "skip": 0,
    "priority_pass": 0,
    "hand": 1,
    "stage": 2,
    "clock": 3,
    "level": 4,
    "priority_counter": 5,
    "deck_top": 6,
    "stock": 7,
    "memory": 8,
    "waiting_room": 9,
    "climax": 10,
    "resolution": 11,
}
CARD_TYPES = ("character", "event", "climax")
COLOURS = ("yellow", "green", "red", "blue", "colorless")

_TEXT_WITHOUT_A_CARD = {"skip": "none of them", "priority pass": "pass", "resolution": ""}


class WeissGuide(ActionGuide):
    def __init__(self, backend: OutsideBackend, engine: ModuleType, pool: Any, see_own_deck: bool) -> None:
        """`engine` is the `weiss_sim` module, and `pool` is the backend's `EnvPool`."""
        super().__init__(backend.game, backend.n, backend.device)
        self._backend = backend
        self.engine = engine
        self.pool = pool
        self._see_own_deck = see_own_deck

    def players(self) -> list[str]:
        return list(PROFILES)

    def play(self, name: str, obs: Observation, seeds: Tensor, rows: Tensor | None) -> Tensor:
        chosen = (np.arange(self.n) if rows is None else rows.numpy(force=True)).astype(np.uint32)
        actions = np.empty(len(chosen), np.uint16)
        self.pool.choose_heuristic_public_profile_actions_into(chosen, actions, name)
        return torch.from_numpy(actions.astype(np.int64)).to(self.device)

    def columns(self, obs: Observation, ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        total = self.pool.legal_action_context_v1_into(self._context_buffer)
        context = self._context_buffer[:total].copy()
        row_starts = offsets.numpy(force=True)
        latest_obs, _, _ = self._backend.latest
        page_starts = latest_obs[:, PAGE_START]
        # On a later page of a choice, the engine's context describes the first page's options.
        # Its view for human players is right, so the columns are taken from there.
        for row in np.flatnonzero(page_starts > 0).tolist():
            for at, action in enumerate(self._menu(row), row_starts[row]):
                if action["family"] == "choice_select":
                    context[at, ZONE:] = option_columns(action, page_starts[row])
        if not self._see_own_deck:
            face_down = (context[:, ZONE] == ZONES["deck_top"]) | (context[:, ZONE] == ZONES["stock"])
            context[face_down, INDEX:] = UNKNOWN
        columns = torch.from_numpy(context).to(self.device)
        return columns[:, :METADATA_COLUMNS].clone(memory_format=torch.contiguous_format), columns

    def describe(self, action: ActionValue, row: int) -> str:
        started = bool(self._backend.latest)
        menu = self._menu(row) if started else []
        for entry in menu:
            if entry["action_id"] == action:
                sources = [self._source_text(source) for source in entry["source_refs"]]
                return ": ".join([entry["label"], *filter(None, sources)])
        meaning = self.engine.decode_action_id(action)
        words = [meaning["family"], *(f"{param['name']} {param['value']}" for param in meaning["params"])]
        return f"{', '.join(words).replace('_', ' ').capitalize()} (not legal now)"

    def paint(self, canvas: Canvas, state: dict[str, Any], row: int) -> None:
        obs, _, players = self._backend.latest
        hand = " ".join(str(card) for card in obs[row, OWN_HAND] if card > 0)
        for line in self.pool.render_ansi(row, int(players[row])).splitlines():
            canvas.caption(line)
        canvas.caption(f"P{players[row]} to move, holding: {hand or 'nothing'}")

    @functools.cached_property
    def _context_buffer(self) -> np.ndarray:
        # The engine insists on room for every id of every row, but pages that it never writes take no memory.
        return np.empty((self.n * self.game.actions.sizes[0], CONTEXT_COLUMNS), np.int32)

    def _menu(self, row: int) -> list[dict[str, Any]]:
        """The row's legal actions by ascending id, with only the cards that the player to move may see."""
        return self.engine.human_decision_view(self.pool, row)["legal_actions"]

    def _source_text(self, source: dict[str, Any]) -> str:
        zone = source["zone"].replace("_", " ")
        if "card" not in source:
            return _TEXT_WITHOUT_A_CARD.get(zone, f"a card in the {zone}")
        card = source["card"]["card_id"]
        slot = f", to stage slot {source['slot']}" if "slot" in source else ""
        place = "on the stage" if zone == "stage" else f"in the {zone}{slot}"
        return f"{self.engine.cards.get(card).name} ({card}) {place}"


def option_columns(action: dict[str, Any], page_start: int) -> list[int]:
    """The context from ZONE on, for one option of a choice in the engine's view for human players."""
    columns = []
    if action["source_refs"]:
        source = action["source_refs"][0]
        zone = ZONES.get(source["zone"], UNKNOWN)
        # For an option that lies in no zone, the engine's index is its number in the choice.
        default_index = page_start + action["params"]["index"] if zone == ZONES["skip"] else UNKNOWN
        columns += [zone, source.get("index", default_index)]
        card = source.get("card")
        if card:
            columns += [card["card_id"], CARD_TYPES.index(card["card_type"]), COLOURS.index(card["color"])]
            columns += [card["level"], card["cost"], card["power"], card["soul"]]
    return columns + [UNKNOWN] * (CONTEXT_COLUMNS - ZONE - len(columns))
