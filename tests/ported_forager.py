"""Forager in the style of a class written for Orbitope/simulacrum: lazy int64 state, and no declared spaces."""

import numpy as np
import torch

from simulacrum import BatchedEnv, invariant, rng

SIDE, COUNT, LIMIT = 8, 6, 80


class PortedForager(BatchedEnv):
    def _reset_instances(self, mask):
        if not hasattr(self, "pos"):
            zeros = {"dtype": torch.int64, "device": self.device}
            self.pos, self.kinds = torch.zeros(self.n, 2, **zeros), torch.zeros(self.n, COUNT, **zeros)
            self.berries = torch.zeros(self.n, COUNT, 2, **zeros)
            self.alive, self.energy = self.kinds.bool(), self.t.float()
            self._moves = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]], **zeros)
            self._worth = torch.from_numpy(np.float32([0.1, 0.15, 0.3])).to(self.device, torch.float64)

        def row(slot, n, count):
            return torch.stack([rng.draw_randint_torch(self.keys, 0, slot, n, index=k) for k in range(count)], 1)

        fresh = {
            "pos": torch.cat([row(0, SIDE, 1), row(1, SIDE, 1)], 1),
            "berries": torch.stack([row(2, SIDE, COUNT), row(3, SIDE, COUNT)], 2),
            "kinds": row(4, 3, COUNT),
            "alive": torch.ones_like(self.alive),
            "energy": torch.full_like(self.energy, 1.0),
        }
        for name, value in fresh.items():
            setattr(self, name, torch.where(mask.view(-1, *[1] * (value.dim() - 1)), value, getattr(self, name)))

    def _step_impl(self, actions):
        move = self._moves[actions]
        windy = rng.draw_bernoulli_torch(self.keys, self.t, 5, 0.15).unsqueeze(1)
        move = torch.where(windy, torch.stack([move[:, 1], -move[:, 0]], 1), move)
        self.pos = torch.clamp(self.pos + move, 0, SIDE - 1)
        picked = (self.pos.unsqueeze(1) == self.berries).all(2) & self.alive
        self.alive = self.alive ^ picked
        gained = (self._worth[self.kinds] * picked.to(torch.float64)).sum(1)
        self.energy = (self.energy - 0.02) + gained.to(torch.float32)
        over = (self.alive.sum(1) == 0) | (self.energy <= 0.0) | (self.t + 1 == LIMIT)
        return 10.0 * gained + -0.1, over

    def observe(self):
        counts = torch.stack([self.pos[:, 0], self.pos[:, 1], self.alive.sum(1), self.t], 1).to(torch.float32)
        x, y, living, t = (counts[:, at] / float(top) for at, top in enumerate((SIDE - 1, SIDE - 1, COUNT, LIMIT)))
        return torch.stack([x, y, self.energy, living, t], 1)

    def state_tensors(self):
        return {name: getattr(self, name) for name in ("pos", "berries", "kinds", "alive", "energy", "t")}

    @invariant("step_counter")
    def _counts_steps(self):
        return (self.t >= 0) & (self.t <= LIMIT)
