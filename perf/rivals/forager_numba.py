"""A compiled loop over instances, with narrow state, kept outputs, and a reset only where one is due."""

from typing import Any

import numba
import numpy as np
from numpy import uint64
from torch import Tensor

from simulacrum import rng
from simulacrum.math import primitives

INCREMENT = uint64(primitives.MIX_INCREMENT)
FIRST, SECOND = (uint64(multiplier) for _, multiplier in primitives.MIX_ROUNDS)
KEY_PREFIX = uint64(rng.key_prefix())
PREFIXES = np.array([[rng.draw_prefix(slot, index) for index in range(6)] for slot in range(6)], uint64)
GUST_BELOW = uint64(np.ceil(0.15 * 2**53))
GAINS = np.array([0.1, 0.15, 0.3], np.float32).astype(np.float64)
DX, DY = np.array([[0, 1, 0, -1], [1, 0, -1, 0]])
SEVENTHS, SIXTHS, EIGHTIETHS = (np.arange(d + 1, dtype=np.float32) / np.float32(d) for d in (7, 6, 80))
INSTANCE = np.dtype(
    [
        *((name, uint64) for name in ("seed", "episode", "gust")),
        ("energy", np.float32),
        *((name, np.uint8) for name in ("x", "y", "t", "living")),
        *((name, np.uint8, 6) for name in ("cells", "kinds")),
    ],
    align=True,
)
EATEN = 255
inlined = numba.njit(inline="always", error_model="numpy")


@inlined
def mix(x: Any) -> Any:
    x += INCREMENT
    x = (x ^ (x >> uint64(30))) * FIRST
    x = (x ^ (x >> uint64(27))) * SECOND
    return x ^ (x >> uint64(31))


@inlined
def pick(key: Any, slot: int, index: int, n: int) -> Any:
    return (mix(mix(PREFIXES[slot, index] ^ key)) >> uint64(1)) % uint64(n)


@numba.njit(error_model="numpy")
def begin(one: Any) -> None:
    key = mix(mix(KEY_PREFIX ^ one.seed) ^ one.episode)
    one.x, one.y = pick(key, 0, 0, 8), pick(key, 1, 0, 8)
    for k in range(6):
        one.cells[k], one.kinds[k] = pick(key, 2, k, 8) * uint64(8) + pick(key, 3, k, 8), pick(key, 4, k, 3)
    one.gust, one.energy, one.t, one.living = mix(PREFIXES[5, 0] ^ key), 1, 0, 6


@inlined
def observe(one: Any, obs: Any, row: int) -> None:
    obs[row, 0], obs[row, 1], obs[row, 2] = SEVENTHS[one.x], SEVENTHS[one.y], one.energy
    obs[row, 3], obs[row, 4] = SIXTHS[one.living], EIGHTIETHS[one.t]


@numba.njit
def begin_all(instances: Any) -> None:
    for one in instances:
        begin(one)


@numba.njit(error_model="numpy")
def step_all(
    instances: Any, actions: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, final_obs: Any
) -> None:
    for row in range(len(instances)):
        one = instances[row]
        heading = (actions[row] + (mix(one.gust ^ uint64(one.t)) >> uint64(11) < GUST_BELOW)) & 3
        x, y = min(max(one.x + DX[heading], 0), 7), min(max(one.y + DY[heading], 0), 7)
        one.x, one.y, one.t = x, y, one.t + 1
        gained = 0.0
        for k in range(6):
            if one.cells[k] == x * 8 + y:
                one.cells[k], one.living = EATEN, one.living - 1
                gained += GAINS[one.kinds[k]]
        one.energy = (one.energy - np.float32(0.02)) + np.float32(gained)
        over = (one.living == 0) | (one.energy <= 0) | (one.t == 80)
        reward[row], terminated[row], truncated[row] = 10.0 * gained + -0.1, over, False
        observe(one, final_obs, row)
        if over:
            one.episode += uint64(1)
            begin(one)
        observe(one, obs, row)


class Forager:
    def __init__(self, seeds: Tensor) -> None:
        n = len(seeds)
        self.instances = np.zeros(n, INSTANCE)
        self.instances["seed"] = seeds.numpy().view(uint64)
        begin_all(self.instances)
        rows = ((n, 5), np.float32), (n, np.float64), (n, bool), (n, bool), ((n, 5), np.float32)
        self.outputs = [np.empty(shape, dtype) for shape, dtype in rows]

    def actions(self, batch: Tensor) -> Any:
        return batch.numpy()

    def step(self, actions: Any) -> Any:
        step_all(self.instances, actions, *self.outputs)
        return self.outputs
