"""Tiny games whose right answers are known."""

import torch
from gymnasium import spaces
from torch import nn

import simulacrum
from simulacrum import rng
from simulacrum.learn.config import PPOConfig

TINY = PPOConfig(steps=64, num_envs=8, horizon=4, minibatches=2, hidden=8, episodes=8)


class Clock(simulacrum.BatchedEnv):
    """It shows the time, and pays the action."""

    action_space = spaces.Discrete(2)
    max_steps = 4

    def _reset_instances(self, mask):
        pass

    def _step_impl(self, actions):
        return self.reward(actions), self.t < 0

    def reward(self, actions):
        return actions.float()

    def observe(self):
        return self.t[:, None].float()

    def state_tensors(self):
        return {}


def variant(base=Clock, **members):
    """A subclass with these members, under its base's name."""
    return type(base.__name__, (base,), members)


class Cue(simulacrum.BatchedEnv):
    """It shows a sign once, and 4 to 11 steps later pays for naming it."""

    action_space = spaces.Discrete(2)

    def _reset_instances(self, mask):
        pass

    def _cue(self):
        return rng.draw_randint_torch(self.keys, 0, 0, 2)

    def _is_asked(self):
        return self.t == 4 + rng.draw_randint_torch(self.keys, 0, 1, 8)

    def _step_impl(self, actions):
        return (self._is_asked() & (actions == self._cue())).float(), self._is_asked()

    def observe(self):
        return torch.stack([(self.t == 0) * (2 * self._cue() - 1), self._is_asked()], 1).float()

    def state_tensors(self):
        return {}


class Body(nn.Module):
    """A user's feed-forward network, for any observation."""

    def __init__(self, observation_space):
        super().__init__()
        self.layer = nn.Linear(spaces.flatdim(observation_space), 16)

    def forward(self, obs):
        parts = obs.values() if isinstance(obs, dict) else [obs]
        return self.layer(torch.cat([part.flatten(1) for part in parts], 1)).tanh()


class Remembering(Body):
    """A user's recurrent network, whose state is made on the CPU."""

    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.cell = nn.GRUCell(16, 32)

    def initial_state(self, batch):
        return torch.zeros(batch, 32)

    def forward(self, obs, state):
        state = self.cell(super().forward(obs), state)
        return state, state


class Awkward(Body):
    """It has dropout, batch statistics, a learned first state in a tuple, and frozen and unused parameters."""

    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.noise = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.3))
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.first = nn.Parameter(torch.zeros(16))

    def initial_state(self, batch):
        return self.first.expand(batch, 16), torch.zeros(batch, 2, 2)

    def forward(self, obs, state):
        features = self.frozen(self.noise(super().forward(obs))) + state[0]
        return features, (features.tanh(), state[1] + 1)
