"""The scalar reference of Leduc poker, written from `docs/games/leduc.md`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulacrum import ReferenceEnv, rng

FOLD = 0
CALL = 1
RAISE = 2

BETS = (2, 4)
MAX_RAISES = 2
PUBLIC = 2  # its place in `cards`, after the two seats


@dataclass(frozen=True)
class LeducState:
    cards: tuple[int, ...]
    round: int
    raises: int
    moves: int
    chips: tuple[int, ...]
    history: tuple[tuple[int, ...], ...]
    to_move: int
    t: int


Outcome = tuple[LeducState, NDArray[np.float32], bool, dict[str, Any]]


def rank(card: int) -> int:
    return card // 2


def strength(state: LeducState, seat: int) -> int:
    own = rank(state.cards[seat])
    return own + 3 if own == rank(state.cards[PUBLIC]) else own


class LeducReference(ReferenceEnv):
    """Two seats, one private card each, one public card and two rounds of betting."""

    state: LeducState

    def reset(self, seed: int, episode: int = 0) -> LeducState:
        self.seed_episode(seed, episode)
        deck = list(range(6))
        cards = []
        for slot in range(3):
            cards.append(deck.pop(rng.draw_randint(self.key, 0, slot, len(deck))))

        self.state = LeducState(
            cards=tuple(cards), round=0, raises=0, moves=0, chips=(1, 1), history=((0,) * 4,) * 2, to_move=0, t=0
        )
        return self.state

    def step(self, action: int) -> Outcome:
        state = replace(self.state, t=self.state.t + 1)
        mover = state.to_move
        opponent = 1 - state.to_move

        if action == FOLD:
            return self.finish(state, loser=mover)

        history = [list(moves) for moves in state.history]
        history[state.round][state.moves] = action
        chips = list(state.chips)
        chips[mover] = chips[opponent] + (BETS[state.round] if action == RAISE else 0)
        state = replace(state, history=tuple(tuple(moves) for moves in history), chips=tuple(chips))

        if action == RAISE:
            self.state = replace(state, raises=state.raises + 1, moves=state.moves + 1, to_move=opponent)
        elif state.moves == 0:
            self.state = replace(state, moves=1, to_move=opponent)
        elif state.round == 0:
            self.state = replace(state, raises=0, moves=0, round=1, to_move=0)
        else:
            # The turn stays, so that the final observation does not show the mover its opponent's card.
            return self.showdown(replace(state, raises=0, moves=0))
        return self.state, np.zeros(2, np.float32), False, {}

    def showdown(self, state: LeducState) -> Outcome:
        if strength(state, 0) == strength(state, 1):
            return self.finish(state, loser=None)
        return self.finish(state, loser=0 if strength(state, 0) < strength(state, 1) else 1)

    def finish(self, state: LeducState, loser: int | None) -> Outcome:
        self.state = state
        reward = np.zeros(2, np.float32)
        if loser is not None:
            reward[loser] = -state.chips[loser]
            reward[1 - loser] = state.chips[loser]
        return state, reward, True, {}

    def player_to_move(self, state: LeducState) -> int:
        return state.to_move

    def legal_mask(self, state: LeducState) -> NDArray[np.bool_]:
        return np.array([state.raises > 0, True, state.raises < MAX_RAISES])

    def observe(self, state: LeducState) -> NDArray[np.float32]:
        obs = np.zeros(24, np.float32)
        obs[state.to_move] = 1
        obs[2 + rank(state.cards[state.to_move])] = 1
        if state.round == 1:
            obs[5 + rank(state.cards[PUBLIC])] = 1
        for k in range(2):
            for m in range(4):
                if state.history[k][m] == CALL:
                    obs[8 + 8 * k + 2 * m] = 1
                if state.history[k][m] == RAISE:
                    obs[9 + 8 * k + 2 * m] = 1
        return obs

    def action_context(self, state: LeducState, action: int) -> list[int]:
        """The context row of a legal action. Its first column is the metadata."""
        # From the history rather than from `chips`, because the history is what the player observes.
        raises = [moves.count(RAISE) for moves in state.history]
        stake = 1 + BETS[0] * raises[0] + BETS[1] * raises[1]
        owed = BETS[state.round] if raises[state.round] > 0 else 0

        cost = 0
        if action == CALL:
            cost = owed
        if action == RAISE:
            cost = owed + BETS[state.round]

        own_rank = rank(state.cards[state.to_move])
        public_rank = rank(state.cards[PUBLIC]) if state.round == 1 else -1
        return [action, state.to_move, state.round, cost, 2 * stake - owed + cost, own_rank, public_rank]

    def to_json(self, state: LeducState) -> dict[str, Any]:
        return {
            "cards": list(state.cards),
            "round": state.round,
            "raises": state.raises,
            "moves": state.moves,
            "chips": list(state.chips),
            "history": [list(moves) for moves in state.history],
            "to_move": state.to_move,
            "t": state.t,
        }

    def from_json(self, obj: dict[str, Any]) -> LeducState:
        return LeducState(
            cards=tuple(obj["cards"]),
            round=obj["round"],
            raises=obj["raises"],
            moves=obj["moves"],
            chips=tuple(obj["chips"]),
            history=tuple(tuple(moves) for moves in obj["history"]),
            to_move=obj["to_move"],
            t=obj["t"],
        )
