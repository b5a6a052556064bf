"""Each setting and safeguard does what its help says, as seen from outside the learner."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum import rng
from simulacrum.learn import dqn, ppo
from simulacrum.learn.checkpoints import Checkpoint
from simulacrum.learn.config import DQNConfig

from ..helpers import assert_same
from .games import TINY, Clock, variant


class Tally(Clock):
    """It counts the moves that were 1, and those that differed from the move before."""

    max_steps = 400

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.ones, self.changes, self.last = self.t.new_zeros((3, n))

    def reward(self, actions):
        self.ones = self.ones + actions
        self.changes = self.changes + ((actions != self.last) & (self.t % 8 > 0))
        self.last = actions
        return torch.zeros_like(self.t).float()

    def observe(self):
        return torch.zeros_like(self.t)[:, None].float()

    def state_tensors(self):
        return {"ones": self.ones, "changes": self.changes, "last": self.last}


def counts_by_round(rules, field, config=None, **options):
    totals = []

    def count(env, steps):
        totals.append(int(env.state_dict()[field].sum()))

    ppo.train(rules, config, before_round=count, backend="torch", **options)
    return np.diff(totals).tolist()


def test_noise_is_held_for_the_first_quarter_and_not_again_in_a_longer_run(tmp_path):
    config = TINY.replace(steps=8 * 64, horizon=8, noise_hold=8, learning_rate=0)
    changes = counts_by_round(Tally, "changes", config, run_dir=tmp_path)
    assert changes[:2] == [0, 0] and min(changes[2:]) > 10
    assert min(counts_by_round(Tally, "changes", steps=40 * 64, resume=tmp_path, allow_changed="before_round")) > 10


class Duet(Tally):
    """Two seats take turns, and a move of 1 pays the mover."""

    def player_to_move(self):
        return self.t % 2

    def reward(self, actions):
        super().reward(actions)
        return (actions[:, None] * (self.t[:, None] % 2 == torch.arange(2))).float()


def test_random_moves_are_played_and_not_learned_from():
    config = TINY.replace(steps=20 * 512, num_envs=64, horizon=8, gamma=0.0, learning_rate=0.03, entropy_weight=0.0)
    ones = counts_by_round(Duet, "ones", config.replace(random_moves=0.5))
    assert sum(ones[-4:]) / (4 * 512) == pytest.approx(0.75, abs=0.04)

    def weights(learning_rate):
        only_random = TINY.replace(random_moves=1.0, entropy_weight=0.0, learning_rate=learning_rate)
        policy = ppo.train(Duet, only_random, max_steps=4, backend="torch").policy
        return torch.cat([x.flatten() for x in policy.actors.parameters()])

    assert_same(weights(0.1), weights(0))


class Parity(Clock):
    """It shows a number from 0 to 32, and pays for telling whether that is odd."""

    observation_space = spaces.Box(0, 32, (1,))
    max_steps = 1

    def reward(self, actions):
        return (actions == self.observe()[:, 0] % 2).float()

    def observe(self):
        return rng.draw_randint_torch(self.keys, 0, 0, 33)[:, None].float()


def test_indicators_let_a_small_network_tell_neighbouring_values_apart():
    config = TINY.replace(steps=20_000, num_envs=256, horizon=2, episodes=1024, learning_rate=0.02)
    scores = [ppo.train(Parity, config, indicators=x, backend="torch").mean_return for x in (31, 32)]
    assert scores[0] < 0.7 and scores[1] > 0.9


def test_train_limit_is_for_training_alone():
    reports = []
    rules = variant(reward=lambda self, actions: torch.ones_like(self.t))
    result = ppo.train(rules, TINY.replace(train_limit=2), reports.append, backend="torch")
    assert {x.mean_length for x in reports} == {2} and result.mean_return == 4


def test_rewards_are_scaled_by_returns_that_restart_with_each_episode(tmp_path):
    """Undiscounted, the return so far runs 1, 2, 3, 4 in each episode, whichever way that ends."""
    for name, end in {"truncated": 9, "terminated": 3}.items():
        rules = variant(_step_impl=lambda self, actions, end=end: (torch.ones_like(self.t), self.t == end))
        limit = 4 if name == "truncated" else 9
        ppo.train(rules, TINY.replace(gamma=1.0), run_dir=tmp_path / name, max_steps=limit, backend="torch")
        scale = Checkpoint.read(tmp_path / name).tensors["policy.reward_normalisers.0.scale"]
        assert float(scale) == pytest.approx(7.5**-0.5, rel=1e-4)


class OneStep(gymnasium.Env):
    """Each episode is one step, and ends in an observation that is only ever followed by an idle step."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(-9, 9, (1,))

    def __init__(self, last):
        self.last = last

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.full(1, self.last, np.float32), float(action), True, False, {}


def test_the_critic_learns_nothing_from_idle_steps(tmp_path):
    def critic(last):
        env = gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([lambda: OneStep(last)] * 8))
        assert simulacrum.make(env).interface.has_idle_steps
        ppo.train(env, TINY.replace(scale_observations=False), run_dir=tmp_path / str(last))
        return {name: x for name, x in Checkpoint.read(tmp_path / str(last)).tensors.items() if ".critics." in name}

    first = critic(5)
    assert first
    assert_same(first, critic(-5))


@pytest.mark.parametrize(("algorithm", "config"), [(ppo, TINY), (dqn, DQNConfig(steps=64, num_envs=8, warmup=8))])
def test_a_max_grad_norm_of_zero_turns_clipping_off(algorithm, config):
    off, loose = (algorithm.train(Clock, config, max_grad_norm=x, episodes=8, backend="torch") for x in (0, 1e9))
    assert_same(off.policy.state_dict(), loose.policy.state_dict())
