"""Mountain car, as `docs/games/mountain_car.md` describes it."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum import rng
from simulacrum.envs.subclassing import respect_class_attributes
from simulacrum.rules.batched import BatchedEnv, invariant
from simulacrum.rules.canvas import FAINT, GREEN, ORANGE, Canvas
from simulacrum.support.arguments import real_number

LEFT_WALL, GOAL, RIGHT_END = -1.2, 0.5, 0.6
MAX_SPEED = 0.07


class MountainCar(BatchedEnv):
    max_steps = 200

    def __init__(
        self, n: int, *, force: float = 0.001, gravity: float = 0.0025, goal_velocity: float = 0.0, **base: Any
    ) -> None:
        super().__init__(n, **base)
        self.force = real_number(force, "force")
        self.gravity = real_number(gravity, "gravity")
        self.goal_velocity = real_number(goal_velocity, "goal_velocity")
        low, high = np.array([[LEFT_WALL, -MAX_SPEED], [RIGHT_END, MAX_SPEED]], np.float32)
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Box(low, high)
        self.position, self.velocity = self.t.new_zeros((2, n), dtype=torch.float32)
        respect_class_attributes(self, MountainCar)

    def _reset_instances(self, mask: Tensor) -> None:
        self.position = torch.where(mask, rng.draw_uniform32_torch(self.keys, 0, 0) * 0.2 - 0.6, self.position)
        self.velocity = self.velocity.masked_fill(mask, 0)

    def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        acceleration = (actions - 1).float() * self.force - (3 * self.position).cos() * self.gravity
        velocity = (self.velocity + acceleration).clamp(-MAX_SPEED, MAX_SPEED)
        self.position = (self.position + velocity).clamp(LEFT_WALL, RIGHT_END)
        self.velocity = velocity.masked_fill((self.position == LEFT_WALL) & (velocity < 0), 0)
        return torch.full_like(velocity, -1), (self.position >= GOAL) & (self.velocity >= self.goal_velocity)

    def observe(self) -> Tensor:
        return torch.stack([self.position, self.velocity], -1)

    def paint(self, canvas: Canvas, state: dict[str, Any]) -> None:
        def on_hill(x: float, above: float = 0) -> tuple[float, float]:
            return x, 0.3 * np.sin(3 * x) + above

        canvas.window(LEFT_WALL, -0.45, RIGHT_END, 0.55)
        canvas.polygon([*map(on_hill, np.linspace(LEFT_WALL, RIGHT_END, 60)), (RIGHT_END, -1), (LEFT_WALL, -1)], FAINT)
        canvas.line([on_hill(0.5), on_hill(0.5, 0.18)], 0.025, GREEN)
        canvas.disc(on_hill(state["position"], 0.06), 0.055, ORANGE)

    def state_tensors(self) -> dict[str, Tensor]:
        return {"position": self.position, "velocity": self.velocity}

    @invariant("on_the_track")
    def _on_the_track(self) -> Tensor:
        return (self.position >= LEFT_WALL) & (self.position <= RIGHT_END)

    @invariant("speed_limit")
    def _speed_limit(self) -> Tensor:
        return self.velocity.abs() <= MAX_SPEED
