"""Connect Four, as `docs/games/connect_four.md` describes it."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum.envs.subclassing import respect_class_attributes
from simulacrum.rules.batched import BatchedEnv, invariant
from simulacrum.rules.canvas import BACKGROUND, BLUE, RED, YELLOW, Canvas

ROWS, COLUMNS, LINE = 6, 7, 4
DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
CENTRE_ORDER = (3, 2, 4, 1, 5, 0, 6)


def connects(discs: Tensor) -> Tensor:
    """Whether bool[N, 6, 7] discs cover a line."""

    def span(size: int, step: int, k: int) -> slice:
        """Where the kth cell of a line may lie along one axis."""
        start = k * step + (LINE - 1 if step < 0 else 0)
        return slice(start, start + size - (LINE - 1) * abs(step))

    lines = [
        functools.reduce(operator.and_, (discs[:, span(ROWS, dr, k), span(COLUMNS, dc, k)] for k in range(LINE)))
        for dr, dc in DIRECTIONS
    ]
    return torch.cat([found.flatten(1) for found in lines], 1).any(1)


def _completing(discs: Tensor) -> Tensor:
    """The cells that would give discs a line, both as bits, eight to a row. It tries every move at once."""
    cells = torch.zeros_like(discs)
    for step in (8 * dr + dc for dr, dc in DIRECTIONS):
        before = [discs << k * step for k in (1, 2, 3)]
        after = [discs >> k * step for k in (1, 2, 3)]
        for near, far in ((before, after), (after, before)):
            cells |= near[0] & near[1] & (near[2] | far[0])
    return cells


class ConnectFour(BatchedEnv):
    action_space = spaces.Discrete(COLUMNS)
    observation_space = spaces.Box(0, 1, (ROWS, COLUMNS, 2), np.int8)
    pure_players = True

    def __init__(self, n: int, **base: Any) -> None:
        super().__init__(n, **base)
        self.columns = torch.arange(COLUMNS, device=self.device)
        self.board = self.t.new_zeros((n, ROWS, COLUMNS), dtype=torch.int8)
        respect_class_attributes(self, ConnectFour)

    def _reset_instances(self, mask: Tensor) -> None:
        self.board = self.board.masked_fill(mask[:, None, None], 0)

    def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        empty = self.board == 0
        disc = self._disc()
        # A cumsum of the empty cells would find the same cell, but a kernel does bools more cheaply than integers.
        full_below = [torch.ones_like(empty[:, 0])]
        for row in range(ROWS - 1):
            full_below.append(full_below[-1] & ~empty[:, row])
        lands = (self.columns == actions[:, None])[:, None] & empty & torch.stack(full_below, 1)
        self.board = torch.where(lands, disc, self.board)
        wins = connects(self.board == disc)
        first_moved = self.player_to_move() == 0
        reward = torch.where(wins[:, None], torch.where(torch.stack([first_moved, ~first_moved], 1), 1.0, -1.0), 0.0)
        return reward.float(), wins | (self.t + 1 == ROWS * COLUMNS)

    def _disc(self) -> Tensor:
        return (self.player_to_move() + 1).to(torch.int8)[:, None, None]

    def observe(self) -> Tensor:
        return torch.stack([self.board == self._disc(), self.board == 3 - self._disc()], -1).to(torch.int8)

    def legal_mask(self) -> Tensor:
        return self.board[:, -1] == 0

    def player_to_move(self) -> Tensor:
        return self.t % 2

    def state_tensors(self) -> dict[str, Tensor]:
        return {"board": self.board}

    def action_metadata(self) -> Tensor:
        return torch.stack([torch.zeros_like(self.columns), self.columns], 1)

    def action_context(self, obs: Tensor) -> Tensor:
        discs = (obs != 0).movedim(3, 0).to(torch.int8)
        rows = (discs << self.columns.to(torch.int8)).sum(3)
        row = discs.sum((0, 2))  # Where a disc would land in each column.
        bitboards = (rows << 8 * self.columns[:ROWS]).sum(2)
        own, other = _completing(bitboards)[..., None]
        landing = 8 * row + self.columns
        seat = (row.sum(1, keepdim=True) & 1).expand_as(row)
        gives_win = (other >> landing + 8) & (row < ROWS - 1)
        return torch.stack([x.int() for x in (seat, row, (own >> landing) & 1, (other >> landing) & 1, gives_win)], -1)

    def describe_action(self, action: int) -> str:
        return f"drop in column {action}"

    def scripted_policies(self) -> dict[str, Callable[[Tensor], Tensor]]:
        nearness = self.t.new_tensor([COLUMNS - CENTRE_ORDER.index(column) for column in range(COLUMNS)])

        def best(obs: Tensor, score: Tensor) -> Tensor:
            return torch.where(obs[:, -1, :, 0] == obs[:, -1, :, 1], score, -COLUMNS).argmax(1)

        def greedy(obs: Tensor) -> Tensor:
            *_, wins, blocks, gives_win = self.action_context(obs).unbind(-1)
            return best(obs, 8 * torch.maximum(torch.maximum(3 * wins, 2 * blocks), 1 - gives_win) + nearness)

        return {
            "first": lambda obs: best(obs, -self.columns),
            "centre": lambda obs: best(obs, nearness),
            "greedy": greedy,
        }

    def paint(self, canvas: Canvas, state: dict[str, Any]) -> None:
        canvas.window(-0.6, -1.2, COLUMNS - 0.4, ROWS - 0.4)
        canvas.box((-0.6, -0.6), (COLUMNS, ROWS), BLUE)
        for (row, column), disc in np.ndenumerate(state["board"]):
            canvas.disc((column, row), 0.41, (BACKGROUND, RED, YELLOW)[disc])
            canvas.label((column, row), " XO"[disc], BACKGROUND)
        for column in range(COLUMNS):
            canvas.label((column, -0.9), str(column))
        canvas.caption("seat 0 plays X, and seat 1 O")

    @invariant("cells_valid")
    def _cells_valid(self) -> Tensor:
        return ((self.board >= 0) & (self.board <= 2)).flatten(1).all(1)

    @invariant("discs_supported")
    def _discs_supported(self) -> Tensor:
        return ((self.board[:, 1:] == 0) | (self.board[:, :-1] != 0)).flatten(1).all(1)

    @invariant("disc_counts")
    def _disc_counts(self) -> Tensor:
        return ((self.board == 1).sum((1, 2)) == (self.t + 1) // 2) & ((self.board == 2).sum((1, 2)) == self.t // 2)

    @invariant("mover_has_no_line")
    def _mover_has_no_line(self) -> Tensor:
        return ~connects(self.board == self._disc())
