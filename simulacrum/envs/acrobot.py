"""Acrobot, as `docs/games/acrobot.md` describes it."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum import rng
from simulacrum.envs.pendulum import wrapped
from simulacrum.envs.subclassing import respect_class_attributes
from simulacrum.rules.batched import BatchedEnv, invariant
from simulacrum.rules.canvas import BLUE, FAINT, ORANGE, Canvas
from simulacrum.support.arguments import real_number

MAX_SPEEDS = (4 * math.pi, 9 * math.pi)
DT = 0.2


class Acrobot(BatchedEnv):
    max_steps = 500

    def __init__(self, n: int, *, gravity: float = 9.8, **base: Any) -> None:
        super().__init__(n, **base)
        self.gravity = real_number(gravity, "gravity")
        high = np.array([1, 1, 1, 1, *MAX_SPEEDS], np.float32)
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Box(-high, high)
        self.max_speeds = torch.tensor(MAX_SPEEDS, dtype=torch.float32, device=self.device)
        self.angles, self.speeds = self.t.new_zeros((2, n, 2), dtype=torch.float32)
        respect_class_attributes(self, Acrobot)

    def _reset_instances(self, mask: Tensor) -> None:
        start = (rng.draw_uniform32_torch(self.keys[:, None], 0, 0, torch.arange(4, device=self.device)) - 0.5) * 0.2
        self.angles = torch.where(mask[:, None], start[:, :2], self.angles)
        self.speeds = torch.where(mask[:, None], start[:, 2:], self.speeds)

    def _derivative(self, y: Tensor, torque: Tensor) -> Tensor:
        a1, a2, w1, w2 = y.unbind(-1)
        sin2, cos2 = a2.sin(), a2.cos()
        d1 = cos2 + 3.5
        d2 = 0.5 * cos2 + 1.25
        phi2 = 0.5 * self.gravity * (a1 + a2).sin()
        phi1 = 1.5 * self.gravity * a1.sin() - (0.5 * w2 + w1) * (w2 * sin2) + phi2
        ratio = d2 / d1
        acc2 = (torque + ratio * phi1 - 0.5 * w1**2 * sin2 - phi2) / (1.25 - ratio * d2)
        return torch.stack([w1, w2, -((d2 * acc2 + phi1) / d1), acc2], -1)

    def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """One step of fourth-order Runge-Kutta."""
        y = torch.cat([self.angles, self.speeds], -1)
        torque = (actions - 1).float()
        k1 = self._derivative(y, torque)
        k2 = self._derivative(y + DT / 2 * k1, torque)
        k3 = self._derivative(y + DT / 2 * k2, torque)
        k4 = self._derivative(y + DT * k3, torque)
        y = y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        self.angles = wrapped(y[:, :2])
        self.speeds = y[:, 2:].clamp(-self.max_speeds, self.max_speeds)

        a1, a2 = self.angles.unbind(-1)
        high_enough = -a1.cos() - (a1 + a2).cos() > 1
        return high_enough.float() - 1, high_enough

    def observe(self) -> Tensor:
        return torch.cat([torch.stack([self.angles.cos(), self.angles.sin()], -1).flatten(1), self.speeds], -1)

    def paint(self, canvas: Canvas, state: dict[str, Any]) -> None:
        directions = np.cumsum(state["angles"])
        elbow, tip = np.cumsum(np.stack([np.sin(directions), -np.cos(directions)], 1), 0)
        canvas.window(-2.2, -2.2, 2.2, 2.2)
        canvas.line([(-2.2, 1), (2.2, 1)], 0.05, FAINT)
        canvas.line([(0, 0), elbow, tip], 0.16, ORANGE)
        for joint in ((0, 0), elbow):
            canvas.disc(joint, 0.13, BLUE)

    def state_tensors(self) -> dict[str, Tensor]:
        return {"angles": self.angles, "speeds": self.speeds}

    @invariant("angles_wrapped")
    def _angles_wrapped(self) -> Tensor:
        return (self.angles.abs() <= 3.142).all(-1)

    @invariant("speed_limits")
    def _speed_limits(self) -> Tensor:
        return (self.speeds.abs() <= self.max_speeds).all(-1)
