"""Lander: set a rocket down on a pad among rolling hills, in gusty wind.

The actions are the main throttle and a turning thruster. Touching the ground ends the episode: it is a landing if the
rocket is slow, upright and over the pad, and otherwise a crash. Flying out of the arena truncates. Five range sensors
fan out below the hull. Wind strength is a shared tunable, and each row has its own tunable mass.
"""

import math

import numpy as np
import torch
from gymnasium.spaces import Box

from simulacrum import BatchedEnv, invariant, rng

HALF_WIDTH, CEILING, PAD_RADIUS, SENSOR_RANGE = 10.0, 14.0, 2.0, 8.0


def rotation(angle):
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos, -sin, sin, cos], dim=-1).view(-1, 2, 2)


class Lander(BatchedEnv):
    action_space = Box(np.array([0, -1], np.float32), np.array([1, 1], np.float32))
    max_steps = 100

    def __init__(self, n, *, dt=0.08, substeps=4, gravity=1.62, thrust=3.2, knots=11, **base):
        super().__init__(n, **base)
        self.dt, self.substeps, self.thrust, self.knots = dt, substeps, thrust, knots
        self.gravity = torch.tensor([0.0, -gravity], device=self.device)
        self.feet = torch.tensor([[-0.5, -0.6], [0.5, -0.6]], device=self.device)
        fan = torch.linspace(-math.pi / 3, math.pi / 3, 5, device=self.device)
        self.beams = torch.stack([fan.sin(), -fan.cos()], dim=1)
        self.wind_strength = torch.tensor(0.6, device=self.device)
        self.mass = torch.ones(n, device=self.device)
        self.body = torch.zeros(n, 6, device=self.device)  # x, y, vx, vy, angle, spin
        self.wind = torch.zeros(n, 2, device=self.device)
        self.fuel = torch.zeros(n, dtype=torch.float64, device=self.device)
        self.terrain = torch.zeros(n, knots, device=self.device)

    def _reset_instances(self, mask):
        keys = self.keys[:, None]
        noise = rng.draw_normal32_torch(keys, 0, 0, torch.arange(6, device=self.device)).clamp(-2, 2)
        body = noise * noise.new_tensor([2.0, 1.0, 0.4, 0.3, 0.1, 0.05])
        body[:, 1] += 7.0
        hills = 2.5 * rng.draw_uniform32_torch(keys, 0, 1, torch.arange(self.knots, device=self.device))
        hills = (hills + hills.roll(1, dims=1)) / 2
        hills[:, torch.linspace(-HALF_WIDTH, HALF_WIDTH, self.knots, device=self.device).abs() <= PAD_RADIUS] = 0.5
        self.body = torch.where(mask[:, None], body, self.body)
        self.terrain = torch.where(mask[:, None], hills, self.terrain)
        self.wind.masked_fill_(mask[:, None], 0.0)
        self.fuel[mask] = 1.0

    def _ground(self, x):
        """The terrain's height under x, of shape [N, ...]."""
        u = (x.flatten(1) + HALF_WIDTH) / (2 * HALF_WIDTH) * (self.knots - 1)
        left = u.floor().long().clamp(0, self.knots - 2)
        height = torch.lerp(self.terrain.gather(1, left), self.terrain.gather(1, left + 1), (u - left).clamp(0, 1))
        return height.view_as(x)

    def _potential(self):
        return -0.3 * self.body[:, :2].norm(dim=1) - self.body[:, 2:4].norm(dim=1) - self.body[:, 4].abs()

    def _step_impl(self, actions):
        before = self._potential()
        throttle, torque = (actions * (self.fuel > 0)[:, None]).unbind(1)
        gust = rng.draw_normal32_torch(self.keys[:, None], self.t[:, None], 2, torch.arange(2, device=self.device))
        self.wind.mul_(math.exp(-self.dt)).add_(self.wind_strength * gust, alpha=math.sqrt(2 * self.dt))

        pos, vel, angle, spin = self.body[:, :2], self.body[:, 2:4], self.body[:, 4], self.body[:, 5]
        engine = torch.stack([torch.zeros_like(throttle), self.thrust * throttle], dim=1)
        touched = torch.zeros_like(throttle, dtype=torch.bool)
        for _ in range(self.substeps):
            h = self.dt / self.substeps * ~touched
            air = self.wind - vel
            force = (rotation(angle) @ engine.unsqueeze(-1)).squeeze(-1)
            force += 0.15 * air * torch.linalg.vector_norm(air, dim=-1, keepdim=True)
            vel += h[:, None] * (force / self.mass[:, None] + self.gravity)
            spin += h * (2.0 * torque / self.mass - 0.8 * spin)
            pos += h[:, None] * vel
            angle += h * spin
            feet = pos[:, None] + torch.einsum("nij,fj->nfi", rotation(angle), self.feet)
            touched |= (feet[..., 1] <= self._ground(feet[..., 0])).any(dim=1)
        self.body[:, 4] = torch.atan2(angle.sin(), angle.cos())
        self.fuel.sub_(self.dt * (0.2 * throttle + 0.02 * torque.abs())).clamp_(min=0)

        speed = torch.hypot(vel[:, 0], vel[:, 1])
        landed = touched & (speed < 1.2) & (angle.abs() < 0.35) & (pos[:, 0].abs() < PAD_RADIUS)
        escaped = (pos[:, 0].abs() > HALF_WIDTH) | (pos[:, 1] > CEILING)
        reward = self._potential() - before - 0.03 * actions.square().sum(-1)
        reward[touched] -= 10.0
        reward[landed] = 10.0
        return reward, touched, escaped & ~touched, {"landed": landed, "impact": speed * touched}

    def _ranges(self):
        rays = self.beams @ rotation(self.body[:, 4]).transpose(1, 2)
        reach = torch.linspace(0.5, SENSOR_RANGE, 16, device=self.device)
        points = self.body[:, None, None, :2] + rays[:, :, None] * reach[:, None]
        below = points[..., 1] < self._ground(points[..., 0])
        return torch.where(below, reach, SENSOR_RANGE).amin(dim=-1) / SENSOR_RANGE

    def observe(self):
        pos, vel, angle, spin = self.body.split([2, 2, 1, 1], dim=1)
        local_vel = torch.bmm(vel[:, None], rotation(angle[:, 0]))[:, 0]
        parts = [pos / HALF_WIDTH, local_vel / 5, angle.sin(), angle.cos(), spin.tanh(), self.fuel[:, None].float()]
        return torch.cat([*parts, self._ranges()], dim=1)

    def state_tensors(self):
        return {"body": self.body, "wind": self.wind, "fuel": self.fuel, "terrain": self.terrain}

    def tunable_tensors(self):
        return {"wind_strength": self.wind_strength, "mass": self.mass}

    @invariant("finite")
    def _finite(self):
        return torch.isfinite(self.body).all(dim=1)

    @invariant("fuel_in_range")
    def _fuel_in_range(self):
        return (self.fuel >= 0) & (self.fuel <= 1)
