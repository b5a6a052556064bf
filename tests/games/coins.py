"""Collect coins on a 20 by 20 grid with walls. The whole grid is observed."""

import torch
from gymnasium.spaces import Discrete

from simulacrum import BatchedEnv, rng

EMPTY, COIN, WALL, AGENT = range(4)


class Coins(BatchedEnv):
    action_space = Discrete(4)
    max_steps = 200

    def __init__(self, n, *, side=20, **base):
        super().__init__(n, **base)
        self.side = side
        self.rows = torch.arange(n, device=self.device)
        self.moves = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]], device=self.device)
        self.grid = torch.zeros(n, side, side, dtype=torch.int64, device=self.device)
        self.pos = torch.zeros(n, 2, dtype=torch.int64, device=self.device)

    def _reset_instances(self, mask):
        chance = rng.draw_uniform32_torch(self.keys[:, None], 0, 0, torch.arange(self.side**2, device=self.device))
        grid = torch.where(chance < 0.1, WALL, torch.where(chance < 0.2, COIN, EMPTY)).view_as(self.grid)
        pos = rng.draw_randint_torch(self.keys[:, None], 0, 1, self.side, torch.arange(2, device=self.device))
        grid[self.rows, pos[:, 0], pos[:, 1]] = EMPTY
        self.grid = torch.where(mask[:, None, None], grid, self.grid)
        self.pos = torch.where(mask[:, None], pos, self.pos)

    def _step_impl(self, actions):
        target = (self.pos + self.moves[actions]).clamp(0, self.side - 1)
        found = self.grid[self.rows, target[:, 0], target[:, 1]]
        self.pos = torch.where((found != WALL)[:, None], target, self.pos)
        self.grid[self.rows, self.pos[:, 0], self.pos[:, 1]] = EMPTY
        return (found == COIN).float(), ~(self.grid == COIN).flatten(1).any(1)

    def observe(self):
        board = self.grid.float()
        board[self.rows, self.pos[:, 0], self.pos[:, 1]] = AGENT
        return board

    def state_tensors(self):
        return {"grid": self.grid, "pos": self.pos}
