import copy

import pytest
import torch
from gymnasium import spaces

import simulacrum
from examples import ppo as example
from simulacrum import rng
from simulacrum.learn import ppo
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.distributed import ProcessGroup

from ..helpers import assert_same, make, random_actions

CPU = torch.device("cpu")


class Match(simulacrum.BatchedEnv):
    """Each step shows two numbers from 0 to 2, and pays for answering with them."""

    max_steps = 4

    def __init__(self, n, *, kind="choices", **base):
        super().__init__(n, **base)
        self.kind, self.shown = kind, self.t.new_zeros((n, 2))
        self.action_space = {
            "reals": spaces.Box(100, 120, (2,), "float64"),
            "bits": spaces.MultiBinary(2),
        }.get(kind, spaces.MultiDiscrete([3, 3], start=[5, 5]))

    def _reset_instances(self, mask):
        self.shown = torch.where(mask[:, None], self._drawn(0), self.shown)

    def _drawn(self, slot):
        return rng.draw_randint_torch(self.keys[:, None], self.t[:, None], slot, 3, torch.arange(2))

    def _step_impl(self, actions):
        wanted = {"reals": 100 + 10 * self.shown, "bits": self.shown % 2}.get(self.kind, self.shown + 5)
        reward = 1 - (actions - wanted).abs() / 10 if self.kind == "reals" else (actions == wanted).long()
        self.shown = self._drawn(1)
        return reward if self.kind == "team" else 1000 * reward.sum(1), torch.zeros_like(self.t, dtype=torch.bool)

    def observe(self):
        if self.kind == "bits":
            return {"a": self.shown[:, 0].to(torch.uint8), "b": 1e6 + 1e3 * self.shown[:, 1:].double()}
        return self.shown[..., None].float() if self.kind == "team" else self.shown

    def state_tensors(self):
        return {"shown": self.shown}

    def scripted_policies(self):
        return {"fives": lambda obs: torch.full((self.n, 2), 5)}


def quick(**settings):
    return PPOConfig(**{"steps": 120_000, "num_envs": 128, "horizon": 16, "episodes": 512, "gamma": 0.5, **settings})


@pytest.mark.parametrize("kind", ["choices", "reals", "bits"])
def test_learns_any_kind_of_action_at_any_scale(kind):
    assert ppo.train(Match, quick(), kind=kind).mean_return > 0.9 * 8000


@pytest.mark.parametrize(
    ("settings", "best"), [({}, [4, 4]), ({"shared_policy": False}, [4, 4]), ({"team": "fives, learner"}, [4 / 3, 4])]
)
def test_teams(settings, best):
    result = ppo.train(Match, quick(**settings), kind="team")
    assert [x["mean_return"] for x in result.details["seats"]] == pytest.approx(best, abs=0.25)
    assert len(result.policy.actors) == 1 + ("shared_policy" in settings)
    assert result.details["instead"]["fives"]["mean_return"] == pytest.approx(4 / 3, abs=0.2)


def test_a_faulty_player_that_nobody_asked_for_does_not_cost_the_result():
    class Faulty(Match):
        def scripted_policies(self):
            return {"zeros": lambda obs: torch.zeros(self.n, 2).long(), **super().scripted_policies()}

    with pytest.warns(UserWarning, match="player 'zeros' failed.*bad action"):
        result = ppo.train(Faulty, quick(steps=2048), kind="team", backend="torch")
    assert list(result.details["instead"]) == ["uniform", "fives"]


def test_a_player_in_a_mixed_team_must_give_the_whole_batchs_actions():
    with pytest.raises(ValueError, match=r"must have shape \[2, 2\]"):
        simulacrum.score(make(Match, 2, "torch", kind="team"), ["fives", lambda obs, info: torch.full((2,), 5)])


class Contest(Match):
    """The agents' rewards add up to nothing, and what they see has no agent axis, or only in part."""

    def _step_impl(self, actions):
        reward, terminated = super()._step_impl(actions)
        return reward - reward.flip(1), terminated

    def observe(self):
        both = torch.cat([self.shown, self.t[:, None]], 1)
        return {"both": both, "own": torch.zeros(self.n, 2, 3)} if self.in_parts else both


@pytest.mark.parametrize("parts", [False, True])
def test_agents_may_share_what_they_see(parts):
    rules = type("Contest", (Contest,), {"in_parts": parts})
    policy = ppo.train(rules, quick(), kind="team", backend="torch").policy
    env = simulacrum.make(rules, 500, kind="team", backend="torch")
    obs, _ = env.reset(seed=0)
    assert (policy(obs) - 5 == env.state_dict()["shown"]).float().mean(0).min() > 0.9


def test_learns_cartpole_with_its_defaults():
    reports = []
    result = ppo.train("cartpole", PPOConfig(episodes=512), reports.append)
    assert result.backend == "simd" and result.mean_return > 475 and result.run_dir is None
    assert reports[-1].steps == result.steps == reports[-1].total_steps and reports[0].mean_return < 50

    env = simulacrum.make("cartpole", 5)
    obs, info = env.reset(seed=0)
    twin = copy.deepcopy(result.policy)
    assert_same([twin(obs, info), twin(obs)], [result.policy(obs), result.policy(obs)])
    with pytest.raises(ValueError, match="not a batch of Cartpole's observations"):
        twin(obs[:, :3])


def test_self_play_learns_leduc():
    result = ppo.train("leduc", PPOConfig(steps=400_000, num_envs=256, episodes=8192))
    assert result.mean_return > 0.4 and set(result.details["against"]) == {"uniform", "caller", "raiser", "value"}


class Forever(Match):
    def _step_impl(self, actions):
        return torch.ones_like(self.t), (self.t == 3) & (self.kind == "ends")


@pytest.mark.parametrize(("kind", "value"), [("is cut", 2.0), ("ends", (15 / 8 + 7 / 4 + 3 / 2 + 1) / 4)])
def test_a_truncation_bootstraps_from_the_final_observation_and_a_termination_from_zero(kind, value):
    config = quick(scale_rewards=False, gae_lambda=1.0, steps=60_000).filled({})
    learner = ppo.PPO(simulacrum.make(Forever, 128, kind=kind), config, ProcessGroup(CPU))
    learner.start()
    for _ in range(learner.rounds):
        learner.advance()
    assert float(learner.groups[0].values.mean()) == pytest.approx(value, abs=0.03)


@pytest.mark.parametrize("name", ["pendulum", "leduc", "bucket_brigade"])
def test_shards_equal_the_whole(name):
    def first_rollout(rank, size):
        process_group = ProcessGroup(CPU, rank, size)
        config = quick(num_envs=21, horizon=5, minibatches=1).filled({})
        rows = process_group.rows_of(21)
        learner = ppo.PPO(
            simulacrum.make(name, len(rows), first_row=rows.start, backend="torch"), config, process_group
        )
        learner.rollout.start(*learner.env.reset(seed=0))
        learner.collect()
        return learner.rollout.actions, learner.rollout.seen["obs"], learner.rollout.reward

    shards = [first_rollout(rank, 2) for rank in range(2)]
    assert_same([torch.cat(parts, 1) for parts in zip(*shards, strict=True)], first_rollout(0, 1))


def test_episode_stats(backend, lanes_on):
    env = make("forager", 9, "torch" if lanes_on == "cpu" else backend, step_limit=3)
    stats, steps = simulacrum.EpisodeStats(env), []
    env.reset(seed=0)
    for actions in random_actions(env, 7):
        steps.append(env.step(actions.to(env.device)))
        stats.update(steps[-1])
    episodes = [sum(step.reward for step in steps[at : at + 3]).cpu() for at in (0, 3)]
    summary = stats.read()
    assert (summary.episodes, summary.mean_length) == (18, 3)
    assert summary.mean_return == pytest.approx(float(torch.cat(episodes).mean()), rel=1e-12)
    assert_same(stats.last_return, episodes[1])
    assert stats.read().episodes == 0


def test_the_example_learns():
    assert example.main("cartpole") > 200


@pytest.mark.parametrize(
    "settings",
    [
        dict(steps=0),
        dict(gamma=1.5),
        dict(learning_rate=float("nan")),
        dict(minibatches=10**4),
        dict(team="fives"),
        dict(switch_every=9),
    ],
)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ppo.train(Match, quick(**settings), backend="torch")


def test_a_rollout_beyond_memory_is_refused():
    with pytest.raises(MemoryError, match=r"a rollout of .* needs at least"):
        ppo.train("cartpole", PPOConfig(num_envs=2**20, horizon=2**16))
