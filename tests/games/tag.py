"""Tag: three chasers hunt two faster runners in a square arena with round pillars.

Each agent picks one of eight headings or none, and whether to sprint, which drains its stamina. Agents push each other
apart and bounce off pillars and walls. A runner within a chaser's reach is out, and the chasers in reach share the
prize. The episode ends when every runner is out. Each agent sees itself, its nearest neighbours and the nearest pillar.
"""

import math

import torch
import torch.nn.functional as F
from gymnasium.spaces import MultiDiscrete

from simulacrum import BatchedEnv, invariant, rng

CHASERS, RUNNERS = 3, 2
AGENTS = CHASERS + RUNNERS


class Tag(BatchedEnv):
    action_space = MultiDiscrete([[9, 2]] * AGENTS)
    max_steps = 100

    def __init__(self, n, *, radius=0.08, reach=0.22, neighbours=3, dt=0.1, **base):
        super().__init__(n, **base)
        self.radius, self.reach, self.neighbours, self.dt = radius, reach, neighbours, dt
        angles = torch.arange(8, device=self.device) * math.pi / 4
        self.headings = F.pad(torch.stack([angles.cos(), angles.sin()], dim=1), (0, 0, 1, 0))
        self.is_runner = torch.arange(AGENTS, device=self.device) >= CHASERS
        self.top_speed = torch.where(self.is_runner, 1.0, 0.8)
        self.eye = torch.eye(AGENTS, dtype=torch.bool, device=self.device)
        self.pillars = torch.tensor([[-0.4, 0.3], [0.4, -0.3]], device=self.device)
        self.pillar_radius = 0.15

    def _reset_instances(self, mask):
        if not hasattr(self, "pos"):
            self.pos = torch.zeros(self.n, AGENTS, 2, device=self.device)
            self.vel = torch.zeros_like(self.pos)
            self.active = torch.ones(self.n, AGENTS, dtype=torch.bool, device=self.device)
            self.stamina = torch.zeros(self.n, AGENTS, dtype=torch.int16, device=self.device)
        seats = rng.draw_permutation_torch(self.keys, 0, 0, 8)[:, :AGENTS]
        index = torch.arange(AGENTS * 2, device=self.device).view(AGENTS, 2)
        jitter = rng.draw_uniform32_torch(self.keys[:, None, None], 0, 1, index) - 0.5
        self.pos[mask] = (0.85 * self.headings[seats + 1] + 0.1 * jitter)[mask]
        self.vel[mask] = 0
        self.active |= mask[:, None]
        self.stamina[mask] = 20

    def _distances(self):
        """[N, agents, agents], infinite from an agent to itself and to or from any that is out."""
        both = self.active[:, :, None] & self.active[:, None, :]
        return torch.cdist(self.pos, self.pos).masked_fill(self.eye | ~both, float("inf"))

    def _collide(self):
        overlap = F.relu(2 * self.radius - self._distances())
        away = F.normalize(self.pos.unsqueeze(2) - self.pos.unsqueeze(1), dim=-1)
        self.pos += 0.5 * (overlap.unsqueeze(-1) * away).sum(dim=2)
        for pillar in self.pillars:
            offset = self.pos - pillar
            distance = offset.norm(dim=-1, keepdim=True).clamp_min(1e-6)
            normal, depth = offset / distance, self.pillar_radius + self.radius - distance
            inward = (self.vel * normal).sum(-1, keepdim=True).clamp(max=0)
            self.pos += depth.clamp(min=0) * normal
            self.vel -= (depth > 0) * 1.5 * inward * normal
        outside = self.pos.abs() > 1
        self.vel[outside] *= -0.5
        self.pos.clamp_(-1, 1)
        return (overlap > 0).sum(dim=-1)

    def _step_impl(self, actions):
        heading, sprint = actions[..., 0], actions[..., 1].bool() & (self.stamina >= 3)
        self.stamina += torch.where(sprint, -3, 1).short()
        self.stamina.clamp_(max=20)
        self.vel = 0.85 * self.vel + self.dt * self.headings[heading] * (3.0 + 2.0 * sprint.float())[..., None]
        limit = self.top_speed * torch.where(sprint, 1.4, 1.0)
        self.vel *= torch.clamp(limit / (self.vel.norm(dim=-1) + 1e-8), max=1.0).unsqueeze(-1)
        self.vel[~self.active] = 0.0
        self.pos += self.dt * self.vel
        bumps = self._collide()

        gaps = self._distances()[:, :CHASERS, CHASERS:]
        in_reach = gaps < self.reach
        caught = in_reach.any(dim=1)
        shares = in_reach / in_reach.sum(dim=1, keepdim=True).clamp(min=1)
        reward = torch.zeros(self.n, AGENTS, device=self.device)
        reward[:, :CHASERS] = 10 * shares.sum(-1) - 0.1 * gaps.min(dim=2).values.nan_to_num(posinf=0.0)
        reward[:, CHASERS:] = 0.1 * torch.tanh(gaps.amin(dim=1)) * self.active[:, CHASERS:] - 10 * caught.float()
        reward -= 0.05 * bumps
        self.active[:, CHASERS:] &= ~caught
        done = ~self.active[:, self.is_runner].any(dim=1)
        return reward, done, None, {"caught": caught, "spread": self.pos[:, :CHASERS].var(dim=1).mean(dim=-1)}

    def observe(self):
        distance, nearest = self._distances().topk(self.neighbours, dim=-1, largest=False)
        rows = torch.arange(self.n, device=self.device)[:, None, None]
        motion = torch.cat([self.pos, self.vel], dim=-1)
        relative = motion[rows, nearest] - motion[:, :, None]
        team = self.is_runner[nearest].float() * 2 - 1
        others = torch.cat([relative, team[..., None], torch.exp(-distance)[..., None]], dim=-1)
        others[distance.isinf()] = 0
        closest = (self.pos[:, :, None] - self.pillars).pow(2).sum(-1).argmin(-1)
        own = torch.stack([self.stamina / 20, self.is_runner.float().expand(self.n, -1)], dim=-1)
        obs = torch.cat([motion, own, self.pillars[closest] - self.pos, others.flatten(2)], dim=-1)
        return obs * self.active.unsqueeze(-1)

    def state_tensors(self):
        return {"pos": self.pos, "vel": self.vel, "active": self.active, "stamina": self.stamina}

    @invariant("inside_arena")
    def _inside_arena(self):
        return self.pos.abs().amax(dim=(1, 2)) <= 1

    @invariant("chasers_stay_in")
    def _chasers_stay_in(self):
        return self.active[:, :CHASERS].all(dim=1)
