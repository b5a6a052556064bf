"""Snake on a 20x20 board.

The snake turns left, goes straight or turns right, and moves one cell. Food makes it one cell longer and reappears on
a free cell. The border, a rock or its own body kills it. Each body cell holds the number of steps until the tail leaves
it. The observation is the whole board as channels: head, body, food, rocks and the cells next to danger.
"""

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete

from simulacrum import BatchedEnv, invariant, rng


class Snake(BatchedEnv):
    action_space = Discrete(3)
    max_steps = 80

    def __init__(self, n, *, size=20, start_length=3, rock_chance=0.02, **base):
        super().__init__(n, **base)
        self.size, self.start_length, self.rock_chance = size, start_length, rock_chance
        self.observation_space = Box(0.0, 1.0, (5, size, size), np.float32)
        self.dy = torch.tensor([-1, 0, 1, 0], device=self.device)
        self.dx = torch.tensor([0, 1, 0, -1], device=self.device)
        self.cells = torch.arange(size * size, device=self.device)
        self.cross = torch.tensor([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]], device=self.device).view(1, 1, 3, 3)
        self.body = torch.zeros(n, size, size, dtype=torch.int16, device=self.device)
        self.rocks = torch.zeros(n, size, size, dtype=torch.bool, device=self.device)
        self.head = torch.zeros(n, 2, dtype=torch.long, device=self.device)
        self.direction = torch.zeros(n, dtype=torch.long, device=self.device)
        self.length = torch.zeros(n, dtype=torch.int16, device=self.device)
        self.food = torch.zeros(n, dtype=torch.long, device=self.device)

    def _place_food(self, mask, step, slot):
        free = ((self.body == 0) & ~self.rocks).view(self.n, -1)
        nth = rng.draw_randint_torch(self.keys, step, slot, free.sum(1).clamp(min=1))
        cell = (free.cumsum(1) > nth[:, None]).byte().argmax(1)
        self.food = torch.where(mask, cell, self.food)

    def _reset_instances(self, mask):
        rows = torch.arange(self.n, device=self.device)
        margin = self.start_length + 1
        y = margin + rng.draw_randint_torch(self.keys, 0, 0, self.size - 2 * margin)
        x = margin + rng.draw_randint_torch(self.keys, 0, 1, self.size - 2 * margin)
        direction = rng.draw_randint_torch(self.keys, 0, 2, 4)
        self.body[mask] = 0
        for k in range(self.start_length):
            at_y, at_x = y - k * self.dy[direction], x - k * self.dx[direction]
            self.body[rows[mask], at_y[mask], at_x[mask]] = self.start_length - k

        rocks = rng.draw_bernoulli_torch(self.keys[:, None], 0, 3, self.rock_chance, self.cells).view_as(self.rocks)
        near_snake = F.max_pool2d((self.body > 0).float().unsqueeze(1), 3, stride=1, padding=1).squeeze(1)
        self.rocks[mask] = (rocks & (near_snake == 0))[mask]
        self.head[mask] = torch.stack((y, x), dim=1)[mask]
        self.direction[mask] = direction[mask]
        self.length.masked_fill_(mask, self.start_length)
        self._place_food(mask, 0, slot=4)

    def _food_distance(self):
        food = torch.stack((torch.div(self.food, self.size, rounding_mode="floor"), self.food % self.size), dim=1)
        return (food - self.head).abs().sum(dim=1)

    def _step_impl(self, actions):
        rows = torch.arange(self.n, device=self.device)
        before = self._food_distance()
        self.direction.add_(actions - 1).remainder_(4)
        self.head[:, 0] += self.dy[self.direction]
        self.head[:, 1] += self.dx[self.direction]
        off_board = ((self.head < 0) | (self.head >= self.size)).any(dim=1)
        self.head.clamp_(0, self.size - 1)
        y, x = self.head.T
        after = self._food_distance()

        ate = (after == 0) & ~off_board
        self.length += ate
        self.body -= ((self.body > 0) & ~ate.view(-1, 1, 1)).short()
        dead = off_board | self.rocks[rows, y, x] | (self.body[rows, y, x] > 0)
        self.body[rows, y, x] = self.length
        self._place_food(ate, self.t, slot=5)

        won = self.length + self.rocks.sum(dim=(1, 2)) == self.size**2
        reward = ate.float() + 0.01 * torch.sign(before - after)
        return reward.masked_fill(dead, -1.0), dead | won, None, {"length": self.length}

    def observe(self):
        obs = torch.zeros(self.n, 5, self.size, self.size, device=self.device)
        obs[torch.arange(self.n, device=self.device), 0, self.head[:, 0], self.head[:, 1]] = 1.0
        obs[:, 1] = self.body / self.length[:, None, None]
        obs[:, 2] = F.one_hot(self.food, self.size**2).view(-1, self.size, self.size)
        obs[:, 3] = self.rocks
        solid = F.pad(((self.body > 0) | self.rocks).float()[:, None], (1, 1, 1, 1), value=1.0)
        obs[:, 4:] = F.conv2d(solid, self.cross) / 4
        return obs

    def state_tensors(self):
        return {
            "body": self.body,
            "rocks": self.rocks,
            "head": self.head,
            "direction": self.direction,
            "length": self.length,
            "food": self.food,
        }

    @invariant("head_is_newest")
    def _head_is_newest(self):
        newest = self.body.flatten(1).max(dim=1)
        return (newest.values == self.length) & (newest.indices == self.head[:, 0] * self.size + self.head[:, 1])

    @invariant("food_not_on_rock")
    def _food_not_on_rock(self):
        return ~self.rocks.flatten(1).gather(1, self.food[:, None]).squeeze(1)
