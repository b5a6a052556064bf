"""The scalar reference of Connect Four, written from `docs/games/connect_four.md`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulacrum import ReferenceEnv

ROWS = 6
COLUMNS = 7
EMPTY = 0
DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))

FAMILY_DROP = 0

Board = tuple[tuple[int, ...], ...]
Cell = tuple[int, int]


@dataclass(frozen=True)
class ConnectFourState:
    board: Board
    t: int


def discs(board: Board, seat: int) -> set[Cell]:
    return {(row, column) for row in range(ROWS) for column in range(COLUMNS) if board[row][column] == seat + 1}


def connects(cells: set[Cell]) -> bool:
    # A cell off the board is never in the set, so the edges need no test.
    for row, column in cells:
        for dr, dc in DIRECTIONS:
            if all((row + k * dr, column + k * dc) in cells for k in range(4)):
                return True
    return False


def landing_row(board: Board, column: int) -> int:
    row = 0
    while board[row][column] != EMPTY:
        row += 1
    return row


class ConnectFourReference(ReferenceEnv):
    """Two seats take turns to drop discs into columns, until one has four in a line."""

    state: ConnectFourState

    def reset(self, seed: int, episode: int = 0) -> ConnectFourState:
        self.seed_episode(seed, episode)
        self.state = ConnectFourState(board=((EMPTY,) * COLUMNS,) * ROWS, t=0)
        return self.state

    def step(self, action: int) -> tuple[ConnectFourState, NDArray[np.float32], bool, dict[str, Any]]:
        state = self.state
        mover = self.player_to_move(state)

        cells = [list(row) for row in state.board]
        cells[landing_row(state.board, action)][action] = mover + 1
        self.state = ConnectFourState(board=tuple(tuple(row) for row in cells), t=state.t + 1)

        won = connects(discs(self.state.board, mover))
        reward = np.zeros(2, np.float32)
        if won:
            reward[mover] = 1
            reward[1 - mover] = -1

        return self.state, reward, won or self.state.t == ROWS * COLUMNS, {}

    def player_to_move(self, state: ConnectFourState) -> int:
        return state.t % 2

    def legal_mask(self, state: ConnectFourState) -> NDArray[np.bool_]:
        return np.array([cell == EMPTY for cell in state.board[ROWS - 1]])

    def observe(self, state: ConnectFourState) -> NDArray[np.int8]:
        player = self.player_to_move(state)
        obs = np.zeros((ROWS, COLUMNS, 2), np.int8)
        for plane, seat in enumerate((player, 1 - player)):
            for row, column in discs(state.board, seat):
                obs[row, column, plane] = 1
        return obs

    def action_context(self, state: ConnectFourState, action: int) -> list[int]:
        """The context row of a legal action. Its first two columns are the metadata."""
        seat = self.player_to_move(state)
        own = discs(state.board, seat)
        other = discs(state.board, 1 - seat)
        row = landing_row(state.board, action)

        wins = connects(own | {(row, action)})
        blocks = connects(other | {(row, action)})
        gives_win = row < ROWS - 1 and connects(other | {(row + 1, action)})
        return [FAMILY_DROP, action, seat, row, int(wins), int(blocks), int(gives_win)]

    def to_json(self, state: ConnectFourState) -> dict[str, Any]:
        return {"board": [list(row) for row in state.board], "t": state.t}

    def from_json(self, obj: dict[str, Any]) -> ConnectFourState:
        return ConnectFourState(board=tuple(tuple(row) for row in obj["board"]), t=obj["t"])
