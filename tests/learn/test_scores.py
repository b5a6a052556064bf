"""`score` is fair and repeats, and what `train` reports is the game's own score."""

import dataclasses
import math

import gymnasium
import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum.learn import ppo
from simulacrum.learn.agents import RandomAgent
from simulacrum.learn.evaluation_env import for_whole_games
from simulacrum.runtime import scoring
from simulacrum.runtime.scoring import Estimate
from simulacrum.tools import watching

from ..helpers import assert_same, make
from .games import TINY, Clock, variant


@dataclasses.dataclass
class Keeper:
    """It keeps all that it is given, beside a copy."""

    kept: list = dataclasses.field(default_factory=list)
    starts: list = dataclasses.field(default_factory=list)

    def reset(self, mask):
        self.starts.append(mask)

    def __call__(self, obs, info):
        given = [obs, *info.values(), *self.starts[-1:]]
        self.kept.append((given, [x.clone() for x in given], self.starts.pop() if self.starts else None))
        return torch.zeros(len(obs), dtype=torch.int64)


Uneven = variant(_step_impl=lambda self, actions: (actions.float(), self.t == self.seeds % 3))


@pytest.mark.parametrize("watched", [False, True])
def test_a_player_is_told_of_each_start_and_may_keep_what_it_sees(watched):
    player = Keeper()
    if watched:
        list(watching.frames(make(Uneven, 1, "torch"), [player], seed=0, episodes=3, steps=9, returns=[]))
    else:
        simulacrum.score(make(Uneven, 6, "torch"), player, episodes=12)
    assert len(player.kept) > 1
    for given, copies, starts in player.kept:
        assert_same(given, copies)
        at_start = given[0][:, 0] == 0
        assert_same(torch.zeros_like(at_start) if starts is None else starts, at_start)


def test_an_episode_starts_after_an_idle_step():
    player = Keeper()
    simulacrum.score(simulacrum.make(gymnasium.make_vec("CartPole-v1", 4, "vector_entry_point")), player)
    first_observations = torch.cat([given[0][starts] for given, _, starts in player.kept if starts is not None])
    assert len(first_observations) > 4 and first_observations.abs().max() <= 0.05


def test_a_reset_that_takes_no_mask_is_called_before_each_batch():
    class Plain(Keeper):
        resets = 0

        def reset(self):
            self.resets += 1

    player = Plain()
    simulacrum.score(make(Clock, 2, "torch"), player, episodes=6)
    assert player.resets == 3


def test_the_seed_decides_a_score_whoever_plays():
    env = make(Clock, 32, "torch")
    policy = ppo.train(Clock, TINY, backend="torch").policy
    state = torch.get_rng_state()
    for player in (policy, RandomAgent(env), lambda obs, info: torch.randint(2, (32,))):
        first, other, again = (simulacrum.score(env, player, seed=seed).returns for seed in (1, 2, 1))
        assert torch.equal(first, again) and not torch.equal(first, other)
    assert_same(torch.get_rng_state(), state)


def test_long_episodes_are_whole_and_endless_ones_are_marked(monkeypatch):
    assert scoring.MAX_EPISODE_STEPS >= 100_000
    monkeypatch.setattr(scoring, "MAX_EPISODE_STEPS", 21)

    def lasting(steps):
        rules = variant(max_steps=None, _step_impl=lambda self, actions: (torch.ones_like(self.t), self.t == steps - 1))
        return ppo.train(rules, TINY, backend="torch")

    whole = lasting(21)
    assert (whole.mean_return, whole.details) == (21, {})
    with pytest.warns(UserWarning, match="8 episodes had not ended after 21 steps"):
        assert lasting(22).details["cut_episodes"] == 8


class Prizes(Clock):
    def __init__(self, n, *, prize=None, **base):
        super().__init__(n, **base)
        self.prize = torch.zeros(n) if prize is None else prize
        self.bonus = torch.tensor(0.0)

    def reward(self, actions):
        return self.prize + self.bonus + 0 * actions

    def tunable_tensors(self):
        return {"prize": self.prize, "bonus": self.bonus}


def test_the_score_is_of_the_game_as_last_tuned():
    def curriculum(env, steps):
        env.tune(prize=torch.arange(8.0), bonus=steps)

    result = ppo.train(Prizes, TINY, episodes=20, before_round=curriculum, backend="torch")
    assert result.mean_return == 4 * (3.5 + 32) and result.episodes >= 20


def test_self_play_reports_the_tuned_game_and_no_noise_between_seats():
    rules = variant(
        Prizes,
        player_to_move=lambda self: self.t % 2,
        reward=lambda self, actions: (self.prize + self.bonus)[:, None] * torch.tensor([3, -1]),
    )
    reports = []
    result = ppo.train(rules, TINY, reports.append, before_round=lambda env, _: env.tune(bonus=1), backend="torch")
    assert (reports[0].mean_return, result.mean_return, result.standard_error) == (4, 4, 0)


def test_an_option_with_a_value_for_each_row_is_scored_on_those_rows():
    rules = variant(Prizes, tunable_tensors=lambda self: {})
    assert ppo.train(rules, TINY, episodes=64, prize=torch.arange(8.0), backend="torch").mean_return == 14


def test_a_failed_evaluation_does_not_cost_the_policy():
    rules = variant(legal_mask=lambda self: (self.t < 3)[:, None].expand(-1, 2))
    with pytest.warns(UserWarning, match="the evaluation failed"):
        result = ppo.train(rules, TINY, train_limit=2, backend="torch")
    assert math.isnan(result.mean_return) and "BadAction" in result.details["error"]
    assert result.policy(*make(rules, 3, "torch").reset(seed=0)).shape == (3,)


def test_a_vector_env_is_scored_without_the_train_limit():
    env = gymnasium.make_vec("CartPole-v1", 8, "sync", max_episode_steps=5)
    assert ppo.train(env, TINY, train_limit=2).mean_return == 5


def test_the_gap_between_a_mixed_batchs_envs_is_not_noise():
    envs = {name: variant(reward=lambda self, a, pay=pay: pay + 0 * a) for name, pay in (("poor", 1), ("rich", 100))}
    result = ppo.train(envs, TINY, backend="torch")
    assert (result.mean_return, result.standard_error) == (202, 0)
    assert simulacrum.score(make(envs, 8, "torch"), "uniform").team == (202, 0)
    assert Estimate.of(torch.tensor([0, 2, 10, 14]), torch.tensor([0, 0, 1, 1])) == (6.5, math.sqrt(2 * 2 + 2 * 8) / 4)


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        ((0.04 + 3e-9, 0), "0.04 +- 0.0"),
        ((0.04, 1e-18), "0.04 +- 0.0"),
        ((-0.000125, math.nan), "-0.000125"),
        ((12345678.5, 0), "12,345,678.5 +- 0.0"),
        ((0.123456, 0.00123), "0.1235 +- 0.0012"),
        ((math.nan, math.nan), "nan"),
    ],
)
def test_enough_digits_are_shown(estimate, text):
    assert str(Estimate(*estimate)) == text


def test_atari_is_scored_in_points_over_whole_games():
    pytest.importorskip("ale_py")
    config = TINY.replace(steps=8, num_envs=1, horizon=8, episodes=1, learning_rate=0)
    points = ppo.train("atari", config, game="space_invaders", max_steps=200).mean_return
    assert points >= 10 and points % 5 == 0  # Clipped, each of its few hits would be worth 1.
    whole = {"reward_clipping": False, "episodic_life": False}
    assert for_whole_games("atari", {"episodic_life": True}) == whole
    assert for_whole_games("gymnasium", {"id": "ale_py:ALE/Pong-v5"}).items() > whole.items()
    assert for_whole_games(["atari", "cartpole"], {}) == {"atari": whole}


def test_a_row_with_no_legal_action_is_not_called_divergence():
    rules = variant(
        action_space=spaces.MultiDiscrete([2, 2]),
        reward=lambda self, actions: actions.sum(1),
        legal_mask=lambda self: self.t[:, None] < torch.tensor([9, 9, 2, 2]),
    )
    with pytest.raises(ValueError, match="row 0 has no legal action for entry 1"):
        ppo.train(rules, TINY, backend="torch")


def test_the_score_is_of_the_rules_that_the_run_began_with(tmp_path):
    def write(pay):
        rules = f"class Paying(Clock):\n    def reward(self, actions):\n        return {pay} + 0 * actions\n"
        (tmp_path / "paying.py").write_text(f"from tests.learn.games import Clock\n{rules}")

    write(1)
    assert ppo.train(f"{tmp_path}/paying.py:Paying", TINY, lambda _: write(20), backend="torch").mean_return == 4
