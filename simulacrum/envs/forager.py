"""Forager, as `spec.md` describes it."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum import rng
from simulacrum.envs.subclassing import fix_attributes, respect_class_attributes
from simulacrum.rules.batched import BatchedEnv, invariant
from simulacrum.rules.canvas import BLUE, FAINT, GREEN, INK, RED, Canvas
from simulacrum.support.arguments import flag, real_number, whole_number

MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


class Slot(IntEnum):
    AGENT_X = 0
    AGENT_Y = 1
    BERRY_X = 2
    BERRY_Y = 3
    BERRY_KIND = 4
    GUST = 5


class Forager(BatchedEnv):
    def __init__(
        self,
        n: int,
        *,
        grid: int = 8,
        berries: int = 6,
        gains: Sequence[float] = (0.1, 0.15, 0.3),
        start_energy: float = 1.0,
        step_cost: float = 0.02,
        gust_chance: float = 0.15,
        step_limit: int = 80,
        reward_scale: float = 10.0,
        reward_step: float = -0.1,
        see_berries: bool = False,
        **base: Any,
    ) -> None:
        super().__init__(n, **base)
        self.grid = whole_number(grid, "grid", 2, 2**31)
        self.num_berries = whole_number(berries, "berries", 1, 256)
        if not hasattr(gains, "__len__") or not 1 <= len(gains) <= 256:
            raise ValueError(f"gains must list 1 to 256 numbers, one for each kind of berry; got {gains!r}")
        self.gains = tuple(real_number(gain, "gains", np.float32) for gain in gains)
        self.start_energy = real_number(start_energy, "start_energy", np.float32)
        self.step_cost = real_number(step_cost, "step_cost", np.float32)
        self.gust_chance = real_number(gust_chance, "gust_chance", low=0, high=1)
        self.step_limit = whole_number(step_limit, "step_limit", 1, 2**31)
        self.reward_scale = real_number(reward_scale, "reward_scale")
        self.reward_step = real_number(reward_step, "reward_step")
        self.see_berries = flag(see_berries, "see_berries")

        self.action_space = spaces.Discrete(len(MOVES))
        low = [0, 0, -math.inf, 0, 0]
        high = [1, 1, math.inf, 1, 1]
        if self.see_berries:
            low += [-1, -1, 0, 0] * self.num_berries
            high += [1, 1, 1, 1] * self.num_berries
        self.observation_space = spaces.Box(np.array(low, np.float32), np.array(high, np.float32))

        self.moves = torch.tensor(MOVES, device=self.device)
        self.gain_of_kind = torch.tensor(self.gains, dtype=torch.float64, device=self.device)
        self.berry_numbers = torch.arange(self.num_berries, device=self.device)

        self.pos = self.t.new_zeros((n, 2))
        self.berries = self.t.new_zeros((n, self.num_berries, 2))
        self.kinds = self.t.new_zeros((n, self.num_berries))
        self.alive = self.t.new_zeros((n, self.num_berries), dtype=torch.bool)
        self.energy = self.t.new_zeros(n, dtype=torch.float32)
        respect_class_attributes(self, Forager)

    def _reset_instances(self, mask: Tensor) -> None:
        def for_each_berry(slot: Slot, n: int) -> Tensor:
            return rng.draw_randint_torch(self.keys[:, None], 0, slot, n, self.berry_numbers)

        if not isinstance(self.berries, Tensor):  # `torch.where` would take a number, and lose it.
            raise TypeError("self.berries holds their places. To set their number, pass `berries` to super().__init__")
        pos = [rng.draw_randint_torch(self.keys, 0, slot, self.grid) for slot in (Slot.AGENT_X, Slot.AGENT_Y)]
        places = [for_each_berry(slot, self.grid) for slot in (Slot.BERRY_X, Slot.BERRY_Y)]
        self.pos = torch.where(mask[:, None], torch.stack(pos, -1), self.pos)
        self.berries = torch.where(mask[:, None, None], torch.stack(places, -1), self.berries)
        self.kinds = torch.where(mask[:, None], for_each_berry(Slot.BERRY_KIND, len(self.gains)), self.kinds)
        self.alive = self.alive | mask[:, None]
        self.energy = torch.where(mask, self.start_energy, self.energy)

    def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        gust = rng.draw_bernoulli_torch(self.keys, self.t, Slot.GUST, self.gust_chance)
        dx, dy = self.moves[actions].unbind(-1)
        move = torch.stack([torch.where(gust, dy, dx), torch.where(gust, -dx, dy)], -1)
        self.pos = (self.pos + move).clamp(0, self.grid - 1)

        eaten = self.alive & (self.berries == self.pos[:, None]).all(-1)
        self.alive = self.alive & ~eaten
        gained = torch.where(eaten, self.gain_of_kind[self.kinds], 0.0).sum(-1)
        self.energy = (self.energy - self.step_cost) + gained.float()

        reward = self.reward_scale * gained + self.reward_step
        terminated = ~self.alive.any(-1) | (self.energy <= 0) | (self.t + 1 == self.step_limit)
        return reward, terminated

    def observe(self) -> Tensor:
        x, y = (self.pos.float() / (self.grid - 1)).unbind(-1)
        living = self.alive.sum(-1).float() / self.num_berries
        own = torch.stack([x, y, self.energy, living, self.t.float() / self.step_limit], -1)
        if not self.see_berries:
            return own
        dx, dy = ((self.berries - self.pos[:, None]).float() / (self.grid - 1)).unbind(-1)
        seen = torch.stack([dx, dy, self.kinds.float() / max(len(self.gains) - 1, 1), torch.ones_like(dx)], -1)
        return torch.cat([own, torch.where(self.alive[..., None], seen, 0.0).flatten(1)], -1)

    def describe_action(self, action: int) -> str:
        return ("up", "right", "down", "left")[action]

    def paint(self, canvas: Canvas, state: dict[str, Any]) -> None:
        canvas.window(-0.6, -0.6, self.grid - 0.4, self.grid - 0.4)
        if self.grid <= 32:
            for x, y in np.ndindex(self.grid, self.grid):
                canvas.box((x - 0.46, y - 0.46), (x + 0.46, y + 0.46), FAINT)
        size = max(1, self.grid / 32)
        canvas.disc(state["pos"], 0.42 * size, INK)
        for place, kind in zip(state["berries"][state["alive"]], state["kinds"][state["alive"]], strict=True):
            canvas.disc(place, (0.18 + 0.14 * kind / max(len(self.gains) - 1, 1)) * size, (GREEN, BLUE, RED)[kind % 3])
        canvas.caption(f"energy {state['energy']:.2f}, {state['alive'].sum()} berries left")

    def state_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("pos", "berries", "kinds", "alive", "energy", "t")}

    @invariant("pos_in_bounds")
    def _pos_in_bounds(self) -> Tensor:
        return ((self.pos >= 0) & (self.pos < self.grid)).all(-1)

    @invariant("berries_in_bounds")
    def _berries_in_bounds(self) -> Tensor:
        return ((self.berries >= 0) & (self.berries < self.grid)).flatten(1).all(-1)

    @invariant("kinds_valid")
    def _kinds_valid(self) -> Tensor:
        return ((self.kinds >= 0) & (self.kinds < len(self.gains))).all(-1)

    @invariant("step_counter")
    def _step_counter(self) -> Tensor:
        return (self.t >= 0) & (self.t <= self.step_limit)

    @invariant("energy_bounded_above")
    def _energy_bounded_above(self) -> Tensor:
        t = self.t.double()
        start = torch.zeros_like(t) + self.start_energy  # A subclass may have these two for each row.
        refund = (t * -self.step_cost).clamp(min=0)
        max_energy = start.abs() + self.num_berries * max(*self.gains, 0) + refund
        rounding = max_energy * t * 2.0**-22  # Two float32 roundings a step.
        return self.energy <= max_energy + (2 * start).clamp(max=0) + rounding

    @invariant("fresh_episode")
    def _fresh_episode(self) -> Tensor:
        return (self.t != 0) | (self.alive.all(-1) & (self.energy == self.start_energy))


fix_attributes(Forager, "num_berries", "gains", "see_berries")
