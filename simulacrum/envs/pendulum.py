"""Pendulum, as `docs/games/pendulum.md` describes it."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum import rng
from simulacrum.envs.subclassing import respect_class_attributes
from simulacrum.rules.batched import BatchedEnv, invariant
from simulacrum.rules.canvas import BLUE, ORANGE, Canvas
from simulacrum.support.arguments import positive_number, real_number

MAX_SPEED = 8.0
MAX_TORQUE = 2.0
DT = 0.05


def wrapped(angle: Tensor) -> Tensor:
    """The same direction, from -pi to pi."""
    return angle - (angle * (1 / math.tau)).round() * math.tau


class Pendulum(BatchedEnv):
    max_steps = 200

    def __init__(self, n: int, *, gravity: float = 10.0, mass: float = 1.0, length: float = 1.0, **base: Any) -> None:
        super().__init__(n, **base)
        self.gravity = real_number(gravity, "gravity")
        self.mass = positive_number(mass, "mass")
        self.length = positive_number(length, "length")
        high = np.array([1, 1, MAX_SPEED], np.float32)
        self.action_space = spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,))
        self.observation_space = spaces.Box(-high, high)
        self.theta, self.theta_dot = self.t.new_zeros((2, n), dtype=torch.float32)
        respect_class_attributes(self, Pendulum)

    @property
    def pull(self) -> float:
        return 3 * self.gravity / (2 * self.length)

    @property
    def leverage(self) -> float:
        return 3 / (self.mass * self.length * self.length)

    def _reset_instances(self, mask: Tensor) -> None:
        place = rng.draw_uniform32_torch(self.keys, 0, 0, index=0) * 2 - 1
        speed = rng.draw_uniform32_torch(self.keys, 0, 0, index=1) * 2 - 1
        self.theta = torch.where(mask, place * math.pi, self.theta)
        self.theta_dot = torch.where(mask, speed, self.theta_dot)

    def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        torque = actions[:, 0]
        cost = wrapped(self.theta) ** 2 + 0.1 * self.theta_dot**2 + 0.001 * torque**2
        spin_up = self.pull * self.theta.sin() + self.leverage * torque
        self.theta_dot = (self.theta_dot + spin_up * DT).clamp(-MAX_SPEED, MAX_SPEED)
        self.theta = self.theta + self.theta_dot * DT
        return -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self) -> Tensor:
        return torch.stack([self.theta.cos(), self.theta.sin(), self.theta_dot], -1)

    def paint(self, canvas: Canvas, state: dict[str, Any]) -> None:
        tip = -np.sin(state["theta"]), np.cos(state["theta"])
        canvas.window(-1.25, -1.25, 1.25, 1.25)
        canvas.line([(0, 0), tip], 0.1, ORANGE)
        canvas.disc(tip, 0.14, ORANGE)
        canvas.disc((0, 0), 0.08, BLUE)

    def state_tensors(self) -> dict[str, Tensor]:
        return {"theta": self.theta, "theta_dot": self.theta_dot}

    @invariant("speed_limit")
    def _speed_limit(self) -> Tensor:
        return self.theta_dot.abs() <= MAX_SPEED
