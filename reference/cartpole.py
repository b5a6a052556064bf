"""The scalar reference of cartpole, written from `docs/games/cartpole.md`."""

from dataclasses import dataclass
from math import pi
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulacrum import ReferenceEnv, math, rng

SLOT_START = 0

X_LIMIT = np.float32(2.4)
THETA_LIMIT = np.float32(12 * 2 * pi / 360)


@dataclass(frozen=True)
class CartpoleState:
    x: np.float32
    x_dot: np.float32
    theta: np.float32
    theta_dot: np.float32
    t: int


class CartpoleReference(ReferenceEnv):
    """Balance a pole by pushing its cart left or right."""

    state: CartpoleState
    max_steps = 500

    def __init__(
        self,
        *,
        gravity: float = 9.8,
        cart_mass: float = 1.0,
        pole_mass: float = 0.1,
        half_length: float = 0.5,
        force: float = 10.0,
        dt: float = 0.02,
    ) -> None:
        self.gravity = np.float32(gravity)
        self.force = np.float32(force)
        self.dt = np.float32(dt)
        # These appear only in the spec's square brackets, which are worked out in float64.
        self.cart_mass = float(cart_mass)
        self.pole_mass = float(pole_mass)
        self.half_length = float(half_length)

    def reset(self, seed: int, episode: int = 0) -> CartpoleState:
        self.seed_episode(seed, episode)
        values = []
        for k in range(4):
            u = rng.draw_uniform32(self.key, 0, SLOT_START, index=k)
            values.append((u - np.float32(0.5)) * np.float32(0.1))

        x, x_dot, theta, theta_dot = values
        self.state = CartpoleState(x=x, x_dot=x_dot, theta=theta, theta_dot=theta_dot, t=0)
        return self.state

    def step(self, action: int) -> tuple[CartpoleState, np.float32, bool, dict[str, Any]]:
        state = self.state

        f = self.force if action == 1 else -self.force
        total_mass = self.cart_mass + self.pole_mass
        s = math.sin(state.theta)
        c = math.cos(state.theta)

        swing = (np.float32(self.pole_mass * self.half_length) * (state.theta_dot * state.theta_dot)) * s
        push = (f + swing) * np.float32(1 / total_mass)
        theta_acc = ((self.gravity * s) - (c * push)) / (
            np.float32(self.half_length * 4 / 3)
            - (np.float32(self.half_length * self.pole_mass / total_mass) * (c * c))
        )
        x_acc = push - ((np.float32(self.pole_mass * self.half_length / total_mass) * theta_acc) * c)

        x = state.x + (self.dt * state.x_dot)
        x_dot = state.x_dot + (self.dt * x_acc)
        theta = state.theta + (self.dt * state.theta_dot)
        theta_dot = state.theta_dot + (self.dt * theta_acc)

        terminated = bool(abs(x) > X_LIMIT or abs(theta) > THETA_LIMIT)

        self.state = CartpoleState(x=x, x_dot=x_dot, theta=theta, theta_dot=theta_dot, t=state.t + 1)
        return self.state, np.float32(1), terminated, {}

    def observe(self, state: CartpoleState) -> NDArray[np.float32]:
        return np.array([state.x, state.x_dot, state.theta, state.theta_dot], dtype=np.float32)

    def to_json(self, state: CartpoleState) -> dict[str, Any]:
        return {
            "x": float(state.x),
            "x_dot": float(state.x_dot),
            "theta": float(state.theta),
            "theta_dot": float(state.theta_dot),
            "t": state.t,
        }

    def from_json(self, obj: dict[str, Any]) -> CartpoleState:
        return CartpoleState(
            x=np.float32(obj["x"]),
            x_dot=np.float32(obj["x_dot"]),
            theta=np.float32(obj["theta"]),
            theta_dot=np.float32(obj["theta_dot"]),
            t=obj["t"],
        )
