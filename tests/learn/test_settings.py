"""Nothing is guessed: a game's agents, its defaults, and the names and values of settings."""

import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum.envs.forager import Forager
from simulacrum.envs.mountain_car import MountainCar
from simulacrum.learn import dqn, ppo
from simulacrum.learn.checkpoints import Checkpoint
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.defaults import defaults_for

from ..helpers import ROOT, assert_same, make
from .games import TINY, Clock, variant

BOX, ALIKE, UNLIKE = spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 2]), spaces.MultiDiscrete([2, 3])


def paying_one_and_two(action_space, obs_shape=(1,), **members):
    return variant(
        action_space=action_space,
        reward=lambda self, actions: torch.tensor([1.0, 2.0]).expand(self.n, 2),
        observe=lambda self: torch.zeros(self.n, *obs_shape),
        **members,
    )


@pytest.mark.parametrize(
    "rules",
    [paying_one_and_two(ALIKE), paying_one_and_two(BOX, (2, 3)), paying_one_and_two(BOX, simultaneous_agents=2)],
)
def test_a_team_is_plain_from_its_shapes_or_is_declared(rules):
    assert [x["mean_return"] for x in ppo.train(rules, TINY, backend="torch").details["seats"]] == [4, 8]


@pytest.mark.parametrize("action_space", [BOX, ALIKE, UNLIKE])
def test_a_declared_single_agent_gets_the_sum_of_its_terms(action_space, recwarn):
    rules, reports = paying_one_and_two(action_space, simultaneous_agents=1), []
    result = ppo.train(rules, TINY, reports.append, backend="torch")
    assert result.mean_return == reports[-1].mean_return == 12 and not result.details and not recwarn
    assert simulacrum.score(make(rules, 2, "torch"), result.policy).team.mean == 12


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (paying_one_and_two(BOX), "simultaneous_agents = 1.*simultaneous_agents = 2"),
        (paying_one_and_two(BOX, (2,)), "could pay several agents"),
        (paying_one_and_two(UNLIKE, (2, 3)), "could pay several agents"),
        (paying_one_and_two(UNLIKE, simultaneous_agents=2), "different actions"),
        (paying_one_and_two(ALIKE, simultaneous_agents=3), r"its reward must be \[N, 3\]"),
    ],
)
def test_agents_are_not_guessed(rules, message):
    with pytest.raises(ValueError, match=message):
        ppo.train(rules, TINY, backend="torch")


def test_terms_that_cannot_be_seats_are_added_up_unless_they_cancel():
    with pytest.warns(UserWarning, match="rewards are added up for one agent"):
        assert ppo.train(paying_one_and_two(spaces.Discrete(4)), TINY, backend="torch").mean_return == 12
        with pytest.raises(ValueError, match="always add up to 0"):
            ppo.train(variant(reward=lambda self, a: torch.stack([a, -a], 1)), TINY, backend="torch")


def test_defaults_follow_the_class():
    class Seeing(Forager):
        def __init__(self, n, **options):
            super().__init__(n, see_berries=True, **options)

    by_name = defaults_for("ppo", "mountain_car", {})
    assert by_name["train_limit"] == 100_000 and defaults_for("ppo", Clock, {}) == {}
    assert (
        defaults_for("ppo", MountainCar, {}) == defaults_for("ppo", variant(MountainCar), {"audit": False}) == by_name
    )
    assert defaults_for("ppo", Seeing, {}) == defaults_for("ppo", "forager", {"see_berries": True})
    assert defaults_for("ppo", f"{ROOT}/tests/ported_forager.py:PortedForager", {}) == {}


@pytest.mark.parametrize(
    ("env", "options"), [("mountain_car", {"max_steps": 2}), (variant(MountainCar, max_steps=2), {})]
)
def test_a_default_never_replaces_the_users_time_limit(env, options):
    reports = []
    ppo.train(env, TINY, reports.append, backend="torch", **options)
    assert reports[-1].mean_length == 2
    assert "train_limit" not in defaults_for("ppo", "bucket_brigade", {"max_steps": 500})


def test_settings_are_keywords_too_unless_the_rules_take_the_name(tmp_path):
    class Far(Clock):
        def __init__(self, n, *, horizon=4, **base):
            super().__init__(n, **base)
            self.max_steps = horizon

    result = ppo.train(Far, TINY, run_dir=tmp_path, seed=1, steps=1e2, horizon=3, backend="torch")
    expected = ppo.train(Far, TINY.replace(seed=1, steps=100), horizon=3, backend="torch")
    assert_same(result.policy.state_dict(), expected.policy.state_dict())
    saved = Checkpoint.read(tmp_path)
    assert (saved.config.seed, saved.config.horizon, saved.options) == (1, 4, {"horizon": 3})


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: ppo.train("cartpole", lr=0.1), "Did you mean 'learning_rate'"),
        (lambda: ppo.train("bucket_brigade", gama=0.1), "Did you mean 'gamma'"),
        (lambda: ppo.train(variant(MountainCar), rundir="x"), "Did you mean 'run_dir'"),
        (lambda: dqn.train("cartpole", clip=0.1), "not a setting of DQN"),
        (lambda: PPOConfig(ent_coef=0.1), "Did you mean 'entropy_weight'"),
        (lambda: PPOConfig(steps=1.5), "steps must be an integer"),
        (lambda: PPOConfig(scale_rewards="FALSE"), "True or False"),
    ],
)
def test_a_wrong_keyword_points_to_the_right_one(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()
