"""The card game Weiss Schwarz, on the CPU engine of the `weiss-sim` package."""

import json
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from simulacrum.backends.outside.base import FLAG, EngineStep, OutsideBackend, check_parameters
from simulacrum.backends.outside.weiss_guide import OWN_DECK, OWN_STOCK, UNKNOWN, WeissGuide
from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.interface import Interface, TensorSpec
from simulacrum.players.action_guide import ActionGuide
from simulacrum.support.arguments import flag, whole_number
from simulacrum.support.extras import optional

ENGINE_OPTIONS = ("deck", "opponent_deck", "rules_profile", "card_pool", "curriculum")
DEFAULT_MAX_STEPS = 2000  # The engine's own default.
MAX_TICKS_PER_STEP = 50  # Also its default. A move takes about three, so the limit only catches rules that loop.
ROWS_PER_THREAD = 64  # A row's step takes microseconds, so fewer would not repay waking a thread.
SEAT = TensorSpec((), torch.int64)


def build(n: int, device: torch.device, max_steps: int | None, **params: Any) -> "WeissBackend":
    engine = optional("weiss_sim", "weiss")
    check_parameters("weiss", params, [*ENGINE_OPTIONS, "num_threads", "see_own_deck"])
    options = dict(params)
    see_own_deck = flag(options.pop("see_own_deck", False), "see_own_deck")
    threads = options.pop("num_threads", min(torch.get_num_threads(), -(-n // ROWS_PER_THREAD)))
    threads = min(whole_number(threads, "num_threads", 1), n)

    game = Interface("weiss", params)
    game.max_steps = max_steps or DEFAULT_MAX_STEPS
    game.actions = ActionSpec.of(spaces.Discrete(engine.ACTION_SPACE_SIZE))
    game.observation = {None: TensorSpec((engine.OBS_LEN,), torch.int32)}
    game.observation_space = game.observation[None].widest_box()
    game.situation = {"legal_mask": TensorSpec((engine.ACTION_SPACE_SIZE,), torch.bool), "player": SEAT}
    game.extras = ["final_player"]
    game.transition = [TensorSpec((2,), torch.float32), FLAG, FLAG, SEAT]
    pool = _make_pool(engine, n, threads, game.max_steps, options)
    return WeissBackend(game, n, device, engine, pool, see_own_deck)


def _make_pool(engine: ModuleType, n: int, threads: int, max_steps: int, options: dict[str, Any]) -> Any:
    """A `weiss_sim.EnvPool`.

    The engine's `make` serves only to resolve decks and rules: it stops at 2,048 rows and fills worst-case buffers.
    """
    try:
        config = engine.make(num_envs=1, num_threads=1, seed=0, **options).effective_config()
    except engine.WeissSimError as error:
        decks = f"; it has: {', '.join(engine.cards.presets())}" if "preset" in str(error) else ""
        raise ValueError(f"weiss-sim refused these settings: {error}{decks}") from error
    return engine.EnvPool.new_rl_train(
        n,
        deck_lists=[config["resolved_decks"][seat]["ids"] for seat in ("player", "opponent")],
        deck_ids=[0, 1],
        curriculum_json=json.dumps(config["curriculum"]),
        observation_visibility="public",
        error_policy="raise",
        # The engine's own limit would drop the pending decision, and with it the observation to bootstrap from.
        max_decisions=2**32 - 1,
        max_ticks=min(MAX_TICKS_PER_STEP * max(max_steps, DEFAULT_MAX_STEPS), 2**32 - 1),
        num_threads=threads,
        output_masks=True,
    )


class WeissBackend(OutsideBackend):
    name = "weiss-sim"

    def __init__(
        self, game: Interface, n: int, device: torch.device, engine: ModuleType, pool: Any, see_own_deck: bool
    ) -> None:
        super().__init__(game, n, device)
        self.engine = engine
        self.pool = pool
        self.see_own_deck = see_own_deck
        self._out = engine.BatchOutMinimal(n)

    def guide(self) -> ActionGuide:
        return WeissGuide(self, self.engine, self.pool, self.see_own_deck)

    def _start(self, rows: np.ndarray) -> None:
        keys = self._episode_keys(rows)
        self.pool.reset_indices_with_episode_seeds_into(np.flatnonzero(rows).tolist(), keys, self._out)
        self._update_latest(ended=False)

    def _advance(self, actions: np.ndarray) -> EngineStep:
        out = self._out
        _, _, players = self.latest
        mover = players.copy()
        self.pool.step_into(actions.astype(np.uint32), out)
        ended = out.terminated | out.truncated
        self._update_latest(ended)
        reward = np.zeros((self.n, 2), np.float32)
        for row in np.flatnonzero(ended).tolist():  # The engine rewards only the mover, and the game is zero-sum.
            reward[row, mover[row]] += out.rewards[row]
            reward[row, 1 - mover[row]] -= out.rewards[row]
        # Nobody is to move in a finished game, and the engine then keeps the last mover's view.
        final_player = np.where(ended, mover, out.actor)
        return EngineStep(reward, out.terminated, out.truncated, extras=[final_player], final_obs=[out.obs])

    def _update_latest(self, ended: np.ndarray | bool) -> None:
        """Checks the engine's output, and takes the view from it."""
        out = self._out
        if out.engine_status.any():
            row = int(out.engine_status.nonzero()[0][0])
            raise RuntimeError(f"the weiss-sim engine failed in row {row}, with status {out.engine_status[row]}")
        stuck = (out.decision_kind == self.engine.DECISION_KIND_NONE) != ended
        if stuck.any():
            raise RuntimeError(f"the weiss-sim engine left row {int(stuck.argmax())} with no move, in a game not over")
        if not self.see_own_deck:  # Both lie face down, but the engine lists them in order.
            out.obs[:, OWN_STOCK] = out.obs[:, OWN_DECK] = UNKNOWN
        self.latest = (out.obs, out.masks.view(bool), out.actor)
