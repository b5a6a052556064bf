"""The scalar reference of mountain car, written from `docs/games/mountain_car.md`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulacrum import ReferenceEnv, math, rng

SLOT_START = 0

DIRECTIONS = (np.float32(-1), np.float32(0), np.float32(1))
SPEED_LIMIT = np.float32(0.07)
LEFT_END = np.float32(-1.2)
RIGHT_END = np.float32(0.6)
GOAL = np.float32(0.5)


@dataclass(frozen=True)
class MountainCarState:
    position: np.float32
    velocity: np.float32
    t: int


class MountainCarReference(ReferenceEnv):
    """Rock an underpowered car out of a valley."""

    state: MountainCarState
    max_steps = 200

    def __init__(self, *, force: float = 0.001, gravity: float = 0.0025, goal_velocity: float = 0.0) -> None:
        self.force = np.float32(force)
        self.gravity = np.float32(gravity)
        self.goal_velocity = np.float32(goal_velocity)

    def reset(self, seed: int, episode: int = 0) -> MountainCarState:
        self.seed_episode(seed, episode)
        u = rng.draw_uniform32(self.key, 0, SLOT_START)
        position = (u * np.float32(0.2)) - np.float32(0.6)

        self.state = MountainCarState(position=position, velocity=np.float32(0), t=0)
        return self.state

    def step(self, action: int) -> tuple[MountainCarState, np.float32, bool, dict[str, Any]]:
        position = self.state.position
        velocity = self.state.velocity
        a = DIRECTIONS[action]

        acceleration = (a * self.force) - (math.cos(np.float32(3) * position) * self.gravity)
        velocity = math.clamp(velocity + acceleration, -SPEED_LIMIT, SPEED_LIMIT)

        position = math.clamp(position + velocity, LEFT_END, RIGHT_END)

        if position == LEFT_END and velocity < 0:
            velocity = np.float32(0)

        terminated = bool(position >= GOAL and velocity >= self.goal_velocity)

        self.state = MountainCarState(position=position, velocity=velocity, t=self.state.t + 1)
        return self.state, np.float32(-1), terminated, {}

    def observe(self, state: MountainCarState) -> NDArray[np.float32]:
        return np.array([state.position, state.velocity], dtype=np.float32)

    def to_json(self, state: MountainCarState) -> dict[str, Any]:
        return {"position": float(state.position), "velocity": float(state.velocity), "t": state.t}

    def from_json(self, obj: dict[str, Any]) -> MountainCarState:
        return MountainCarState(position=np.float32(obj["position"]), velocity=np.float32(obj["velocity"]), t=obj["t"])
