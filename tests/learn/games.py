"""Tiny games whose right answers are known."""

from gymnasium import spaces

import simulacrum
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
