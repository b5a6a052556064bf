"""The scalar reference of pendulum, written from `docs/games/pendulum.md`."""

from dataclasses import dataclass
from math import pi
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulacrum import ReferenceEnv, math, rng

SLOT_START = 0

DT = np.float32(0.05)
SPEED_LIMIT = np.float32(8)


@dataclass(frozen=True)
class PendulumState:
    theta: np.float32
    theta_dot: np.float32
    t: int


class PendulumReference(ReferenceEnv):
    """Swing a pendulum upright with too little torque to lift it directly."""

    state: PendulumState
    max_steps = 200

    def __init__(self, *, gravity: float = 10.0, mass: float = 1.0, length: float = 1.0) -> None:
        # These appear only in the spec's square brackets, which are worked out in float64.
        self.gravity = float(gravity)
        self.mass = float(mass)
        self.length = float(length)

    def reset(self, seed: int, episode: int = 0) -> PendulumState:
        self.seed_episode(seed, episode)
        u0 = rng.draw_uniform32(self.key, 0, SLOT_START, index=0)
        u1 = rng.draw_uniform32(self.key, 0, SLOT_START, index=1)
        theta = ((u0 * np.float32(2)) - np.float32(1)) * np.float32(pi)
        theta_dot = (u1 * np.float32(2)) - np.float32(1)

        self.state = PendulumState(theta=theta, theta_dot=theta_dot, t=0)
        return self.state

    def step(self, action: NDArray[np.float32]) -> tuple[PendulumState, np.float32, bool, dict[str, Any]]:
        theta = self.state.theta
        theta_dot = self.state.theta_dot
        a = action[0]

        angle = theta - (np.rint(theta * np.float32(1 / (2 * pi))) * np.float32(2 * pi))
        reward = -(((angle * angle) + (np.float32(0.1) * (theta_dot * theta_dot))) + (np.float32(0.001) * (a * a)))

        from_gravity = np.float32(3 * self.gravity / (2 * self.length)) * math.sin(theta)
        from_torque = np.float32(3 / (self.mass * self.length * self.length)) * a
        spin_up = from_gravity + from_torque
        theta_dot = math.clamp(theta_dot + (spin_up * DT), -SPEED_LIMIT, SPEED_LIMIT)
        theta = theta + (theta_dot * DT)

        self.state = PendulumState(theta=theta, theta_dot=theta_dot, t=self.state.t + 1)
        return self.state, reward, False, {}

    def observe(self, state: PendulumState) -> NDArray[np.float32]:
        return np.array([math.cos(state.theta), math.sin(state.theta), state.theta_dot], dtype=np.float32)

    def to_json(self, state: PendulumState) -> dict[str, Any]:
        return {"theta": float(state.theta), "theta_dot": float(state.theta_dot), "t": state.t}

    def from_json(self, obj: dict[str, Any]) -> PendulumState:
        return PendulumState(theta=np.float32(obj["theta"]), theta_dot=np.float32(obj["theta_dot"]), t=obj["t"])
