"""Cartpole, as `docs/games/cartpole.md` describes it."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum import rng
from simulacrum.envs.subclassing import respect_class_attributes
from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.canvas import BLUE, FAINT, ORANGE, Canvas
from simulacrum.support.arguments import positive_number, real_number

X_LIMIT = 2.4
THETA_LIMIT = 12 * 2 * math.pi / 360
FIELDS = ("x", "x_dot", "theta", "theta_dot")


class Cartpole(BatchedEnv):
    max_steps = 500

    def __init__(
        self,
        n: int,
        *,
        gravity: float = 9.8,
        cart_mass: float = 1.0,
        pole_mass: float = 0.1,
        half_length: float = 0.5,
        force: float = 10.0,
        dt: float = 0.02,
        **base: Any,
    ) -> None:
        super().__init__(n, **base)
        self.gravity = real_number(gravity, "gravity")
        self.cart_mass = positive_number(cart_mass, "cart_mass")
        self.pole_mass = positive_number(pole_mass, "pole_mass")
        self.half_length = positive_number(half_length, "half_length")
        self.force = real_number(force, "force")
        self.dt = real_number(dt, "dt")
        high = np.array([2 * X_LIMIT, np.inf, 2 * THETA_LIMIT, np.inf], np.float32)
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Box(-high, high)
        self.x, self.x_dot, self.theta, self.theta_dot = self.t.new_zeros((4, n), dtype=torch.float32)
        respect_class_attributes(self, Cartpole)

    @property
    def total_mass(self) -> float:
        return self.cart_mass + self.pole_mass

    def _reset_instances(self, mask: Tensor) -> None:
        for k, name in enumerate(FIELDS):
            start = (rng.draw_uniform32_torch(self.keys, 0, 0, k) - 0.5) * 0.1
            setattr(self, name, torch.where(mask, start, getattr(self, name)))

    def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        moment = self.pole_mass * self.half_length
        mass = self.total_mass
        force = torch.where(actions == 1, self.force, -self.force).float()
        sin, cos = self.theta.sin(), self.theta.cos()
        push = (force + moment * self.theta_dot**2 * sin) * (1 / mass)
        theta_acc = (self.gravity * sin - cos * push) / (self.half_length * 4 / 3 - moment / mass * cos**2)
        x_acc = push - moment / mass * theta_acc * cos

        self.x = self.x + self.dt * self.x_dot
        self.x_dot = self.x_dot + self.dt * x_acc
        self.theta = self.theta + self.dt * self.theta_dot
        self.theta_dot = self.theta_dot + self.dt * theta_acc
        return torch.ones_like(self.x), (self.x.abs() > X_LIMIT) | (self.theta.abs() > THETA_LIMIT)

    def observe(self) -> Tensor:
        return torch.stack([self.x, self.x_dot, self.theta, self.theta_dot], -1)

    def paint(self, canvas: Canvas, state: dict[str, Any]) -> None:
        x = state["x"]
        theta = state["theta"]
        length = 2 * state.get("half_length", self.half_length)  # A subclass may have one for each row.
        canvas.window(-X_LIMIT - 0.3, -0.5, X_LIMIT + 0.3, length + 0.6)
        canvas.line([(-X_LIMIT, -0.15), (X_LIMIT, -0.15)], 0.06, FAINT)
        canvas.box((x - 0.3, -0.12), (x + 0.3, 0.12), BLUE)
        canvas.line([(x, 0), (x + length * np.sin(theta), length * np.cos(theta))], 0.09, ORANGE)

    def state_tensors(self) -> dict[str, Tensor]:
        return {"x": self.x, "x_dot": self.x_dot, "theta": self.theta, "theta_dot": self.theta_dot}
