"""Not a game: the float operations that compilers like to improve, on signed zeros, NaN and subnormals."""

import math

import torch
from gymnasium.spaces import Discrete

from simulacrum import BatchedEnv, rng

VALUES = (0.0, -0.0, 1e-40, -1e-40, 1e-310, -1e-310, 0.1, -0.7, 2.5, 3.0, -1e30, math.inf, -math.inf, math.nan)


class FloatEdges(BatchedEnv):
    action_space = Discrete(len(VALUES))
    max_steps = 2

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.values = torch.tensor(VALUES, dtype=torch.float64, device=self.device)
        self.x = self.values.new_zeros(n)

    def _reset_instances(self, mask):
        self.x = torch.where(mask, self.values[rng.draw_randint_torch(self.keys, 0, 0, len(VALUES))], self.x)

    def _step_impl(self, actions):
        x, y = self.x, self.values[actions]
        return results(x, y), self.t < 0, None, {"float32": results(x.float(), y.float())}

    def observe(self):
        return torch.cat([choices(self.x, self.t.double()), choices(self.x.float(), self.t.float())], 1)

    def state_tensors(self):
        return {"x": self.x}


def choices(x, y):
    extremes = [x.clamp(min=0), x.clamp(max=0), x.clamp(-1, 1), x.minimum(y), x.maximum(y), x.relu()]
    by_hand = [torch.where(x < 0, x, 0), torch.where(x > 0, x, 0), torch.where(x > 1, 1, x), torch.where(x < y, x, y)]
    return torch.stack([*extremes, *by_hand, torch.where(x <= 2, x, 2)], 1)


def results(x, y):
    arithmetic = [-x, x * y + 0.1, x / y, x / 7, 3 / x, x.sqrt(), x % y, x // y, x.floor(), x.ceil(), x.round()]
    functions = [(x * 1e9).int().to(x.dtype), x.sin(), x.exp(), x.log()]
    return torch.cat([choices(x, y), torch.stack([*arithmetic, *functions], 1)], 1)
