"""The scalar reference of forager, written from `spec.md`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulacrum import ReferenceEnv, rng

SLOT_AGENT_X = 0
SLOT_AGENT_Y = 1
SLOT_BERRY_X = 2
SLOT_BERRY_Y = 3
SLOT_BERRY_KIND = 4
SLOT_GUST = 5

MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


@dataclass(frozen=True)
class ForagerState:
    pos: tuple[int, int]
    berries: tuple[tuple[int, int], ...]
    kinds: tuple[int, ...]
    alive: tuple[bool, ...]
    energy: np.float32
    t: int


class ForagerReference(ReferenceEnv):
    """An agent walks a square grid in gusty wind, and eats berries that by default it cannot see."""

    state: ForagerState

    def __init__(
        self,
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
    ) -> None:
        self.grid = grid
        self.berries = berries
        self.gains = [np.float32(gain) for gain in gains]
        self.start_energy = np.float32(start_energy)
        self.step_cost = np.float32(step_cost)
        self.gust_chance = float(gust_chance)
        self.step_limit = step_limit
        self.reward_scale = float(reward_scale)
        self.reward_step = float(reward_step)
        self.see_berries = see_berries

    def reset(self, seed: int, episode: int = 0) -> ForagerState:
        self.seed_episode(seed, episode)
        x = rng.draw_randint(self.key, 0, SLOT_AGENT_X, self.grid)
        y = rng.draw_randint(self.key, 0, SLOT_AGENT_Y, self.grid)

        berries = []
        kinds = []
        for k in range(self.berries):
            berry_x = rng.draw_randint(self.key, 0, SLOT_BERRY_X, self.grid, index=k)
            berry_y = rng.draw_randint(self.key, 0, SLOT_BERRY_Y, self.grid, index=k)
            berries.append((berry_x, berry_y))
            kinds.append(rng.draw_randint(self.key, 0, SLOT_BERRY_KIND, len(self.gains), index=k))

        self.state = ForagerState(
            pos=(x, y),
            berries=tuple(berries),
            kinds=tuple(kinds),
            alive=(True,) * self.berries,
            energy=self.start_energy,
            t=0,
        )
        return self.state

    def step(self, action: int) -> tuple[ForagerState, float, bool, dict[str, Any]]:
        state = self.state

        dx, dy = MOVES[action]
        if rng.draw_bernoulli(self.key, state.t, SLOT_GUST, self.gust_chance):
            dx, dy = dy, -dx

        x, y = state.pos
        x = min(max(x + dx, 0), self.grid - 1)
        y = min(max(y + dy, 0), self.grid - 1)

        alive = list(state.alive)
        gained = 0.0
        for k in range(self.berries):
            if alive[k] and state.berries[k] == (x, y):
                alive[k] = False
                # Without float(), NumPy would keep the sum in float32.
                gained = gained + float(self.gains[state.kinds[k]])

        energy = (state.energy - self.step_cost) + np.float32(gained)

        reward = self.reward_scale * gained + self.reward_step

        t = state.t + 1
        terminated = not any(alive) or bool(energy <= 0) or t == self.step_limit

        self.state = ForagerState(
            pos=(x, y),
            berries=state.berries,
            kinds=state.kinds,
            alive=tuple(alive),
            energy=energy,
            t=t,
        )
        return self.state, reward, terminated, {}

    def observe(self, state: ForagerState) -> NDArray[np.float32]:
        x, y = state.pos
        living = state.alive.count(True)
        obs = [
            np.float32(x) / np.float32(self.grid - 1),
            np.float32(y) / np.float32(self.grid - 1),
            state.energy,
            np.float32(living) / np.float32(self.berries),
            np.float32(state.t) / np.float32(self.step_limit),
        ]
        if self.see_berries:
            for k in range(self.berries):
                obs += self.observe_berry(state, k)
        return np.array(obs, dtype=np.float32)

    def observe_berry(self, state: ForagerState, k: int) -> list[np.float32]:
        if not state.alive[k]:
            return [np.float32(0)] * 4
        x, y = state.pos
        berry_x, berry_y = state.berries[k]
        return [
            np.float32(berry_x - x) / np.float32(self.grid - 1),
            np.float32(berry_y - y) / np.float32(self.grid - 1),
            np.float32(state.kinds[k]) / np.float32(max(len(self.gains) - 1, 1)),
            np.float32(1),
        ]

    def to_json(self, state: ForagerState) -> dict[str, Any]:
        return {
            "pos": list(state.pos),
            "berries": [list(berry) for berry in state.berries],
            "kinds": list(state.kinds),
            "alive": list(state.alive),
            "energy": float(state.energy),
            "t": state.t,
        }

    def from_json(self, obj: dict[str, Any]) -> ForagerState:
        x, y = obj["pos"]
        return ForagerState(
            pos=(x, y),
            berries=tuple((berry_x, berry_y) for berry_x, berry_y in obj["berries"]),
            kinds=tuple(obj["kinds"]),
            alive=tuple(obj["alive"]),
            energy=np.float32(obj["energy"]),
            t=obj["t"],
        )
