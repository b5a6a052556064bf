"""Keys and doors: cross three rooms to the goal, on a level drawn from a fixed bank.

The agent turns left or right, walks forward, picks up the key ahead, or opens the door ahead with the key of its
colour. Hazards patrol, bounce off anything but floor and sometimes turn. Touching one or reaching the goal ends the
episode. The agent sees the 5x5 cells in front of it, rotated so that it faces up.
"""

import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete

from simulacrum import BatchedEnv, invariant, rng

FLOOR, WALL, GOAL, RED_KEY, BLUE_KEY, RED_DOOR, BLUE_DOOR, HAZARD = range(8)
LEFT, RIGHT, FORWARD, PICK_UP, OPEN = range(5)
VIEW = 5


def build_levels(count, size, seed):
    generator = torch.Generator().manual_seed(seed)

    def pick(low, high):
        return int(torch.randint(low, high, (), generator=generator))

    levels = torch.full((count, size, size), WALL, dtype=torch.uint8)
    levels[:, 1:-1, 1:-1] = FLOOR
    for level in levels:
        first, second = pick(3, size // 2), pick(size // 2 + 1, size - 3)
        level[:, [first, second]] = WALL
        level[pick(1, size - 1), first] = RED_DOOR
        level[pick(1, size - 1), second] = BLUE_DOOR
        level[pick(1, size - 1), pick(1, first)] = RED_KEY
        level[pick(1, size - 1), pick(first + 1, second)] = BLUE_KEY
        level[pick(1, size - 1), pick(second + 1, size - 1)] = GOAL
    return levels


class KeysAndDoors(BatchedEnv):
    action_space = Discrete(5)
    max_steps = 120

    def __init__(self, n, *, size=11, levels=300, hazards=3, turn_chance=0.15, **base):
        super().__init__(n, **base)
        self.size, self.turn_chance = size, turn_chance
        self.bank = build_levels(levels, size, seed=7).to(self.device)
        self.deltas = torch.tensor([[-1, 0], [0, 1], [1, 0], [0, -1]], device=self.device)
        self.rows = torch.arange(n, device=self.device)
        self.hazard_ids = torch.arange(hazards, device=self.device)
        self.level = torch.zeros(n, dtype=torch.int32, device=self.device)
        self.grid = torch.zeros(n, size, size, dtype=torch.uint8, device=self.device)
        self.pos = torch.ones(n, 2, dtype=torch.long, device=self.device)
        self.facing = torch.zeros(n, dtype=torch.int8, device=self.device)
        self.held = torch.zeros(n, 2, dtype=torch.bool, device=self.device)
        self.hazards = torch.ones(n, hazards, 2, dtype=torch.long, device=self.device)
        self.headings = torch.zeros(n, hazards, dtype=torch.long, device=self.device)

    def _reset_instances(self, mask):
        level = rng.draw_randint_torch(self.keys, 0, 0, len(self.bank))
        grid, keys = self.bank[level], self.keys[:, None]
        free = (grid == FLOOR).flatten(1)
        first_room = (grid[:, 1:-1] != FLOOR).all(1)[:, 1:].cumsum(1) == 0
        spawn = free & F.pad(first_room, (1, 0)).repeat(1, self.size)
        start = rng.draw_categorical_torch(self.keys, 0, 1, spawn.float())
        cells = torch.arange(self.size**2, device=self.device)
        scores = rng.draw_uniform32_torch(keys, 0, 2, cells).masked_fill(~free, -1.0)
        spots = scores.scatter(1, start[:, None], -1.0).topk(len(self.hazard_ids)).indices
        self.level[mask] = level[mask].int()
        self.grid[mask] = grid[mask]
        self.pos[mask] = torch.stack([start // self.size, start % self.size], -1)[mask]
        self.facing[mask] = rng.draw_randint_torch(self.keys, 0, 3, 4).to(torch.int8)[mask]
        self.held[mask] = False
        self.hazards[mask] = torch.stack([spots // self.size, spots % self.size], -1)[mask]
        self.headings[mask] = rng.draw_randint_torch(keys, 0, 4, 4, self.hazard_ids)[mask]

    def _touching(self):
        return (self.hazards == self.pos[:, None]).all(-1).any(-1)

    def _step_impl(self, actions):
        self.facing += (actions == RIGHT).to(torch.int8) - (actions == LEFT).to(torch.int8)
        self.facing %= 4
        ahead = self.pos + self.deltas[self.facing.long()]
        y, x = ahead.unbind(-1)
        cell = self.grid[self.rows, y, x].long()
        kind = F.one_hot(cell, HAZARD).bool()
        picked = kind[:, RED_KEY : BLUE_KEY + 1] & (actions == PICK_UP)[:, None]
        opened = (kind[:, RED_DOOR:] & self.held).any(1) & (actions == OPEN)
        self.held |= picked
        cleared = picked.any(1) | opened
        self.grid[self.rows[cleared], y[cleared], x[cleared]] = FLOOR
        walks = (actions == FORWARD) & torch.isin(cell, torch.tensor([FLOOR, GOAL], device=self.device))
        self.pos[walks] = ahead[walks]
        hit = self._touching()

        turns = rng.draw_bernoulli_torch(self.keys[:, None], self.t[:, None], 5, self.turn_chance, self.hazard_ids)
        self.headings = (self.headings + turns) % 4
        target = self.hazards + self.deltas[self.headings]
        blocked = self.grid[self.rows[:, None], target[..., 0], target[..., 1]] != FLOOR
        self.hazards = torch.where(blocked[..., None], self.hazards, target)
        self.headings[blocked] ^= 2
        hit |= self._touching()

        success = walks & (cell == GOAL)
        reward = 0.1 * cleared + success * (1 - 0.9 * self.t / self.max_steps)
        reward[hit] = -1.0
        return reward, success | hit, None, {"success": success, "keys_held": self.held.sum(1), "level": self.level}

    def observe(self):
        world = self.grid.clone()
        world[self.rows[:, None], self.hazards[..., 0], self.hazards[..., 1]] = HAZARD
        world = F.pad(world, (VIEW - 1,) * 4, value=WALL)
        forward = self.deltas[self.facing.long()][:, None, None]
        right = self.deltas[(self.facing.long() + 1) % 4][:, None, None]
        span = torch.arange(VIEW, device=self.device)
        depth, side = torch.meshgrid(span.flip(0), span - VIEW // 2, indexing="ij")
        at = self.pos[:, None, None] + VIEW - 1 + depth[..., None] * forward + side[..., None] * right
        view = world[self.rows[:, None, None], at[..., 0], at[..., 1]]
        return {"view": view, "held": self.held.float(), "compass": F.one_hot(self.facing.long(), 4).float()}

    def state_tensors(self):
        names = ("level", "grid", "pos", "facing", "held", "hazards", "headings")
        return {name: getattr(self, name) for name in names}

    @invariant("agent_on_floor")
    def _agent_on_floor(self):
        under = self.grid[self.rows, self.pos[:, 0], self.pos[:, 1]]
        return (under == FLOOR) | (under == GOAL)

    @invariant("keys_conserved")
    def _keys_conserved(self):
        return ((self.grid == RED_KEY) | (self.grid == BLUE_KEY)).sum((1, 2)) + self.held.sum(1) == 2
