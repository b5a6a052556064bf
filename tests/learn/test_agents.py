import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum.kernels.library import policy
from simulacrum.learn import dqn, ppo
from simulacrum.learn.agents import RandomAgent
from simulacrum.learn.checkpoints import Checkpoint
from simulacrum.learn.config import DQNConfig, PPOConfig

from ..helpers import assert_same, make


def run(agent, env, steps):
    obs, info = env.observe(), env.situation()
    actions = []
    for _ in range(steps):
        actions.append(agent.act(obs, info))
        step = env.step(actions[-1])
        agent.observe(obs, actions[-1], step)
        agent.optimise()
        obs, info = step.obs, step.info
    return actions


class Wide(simulacrum.BatchedEnv):
    """Of 300 actions, every third is legal. The highest pays."""

    action_space, max_steps = spaces.Discrete(300), 5

    def _reset_instances(self, mask):
        pass

    def _step_impl(self, actions):
        return actions / 300, self.t < 0

    def observe(self):
        return self.t.float()

    def legal_mask(self):
        return (torch.arange(300) + self.t[:, None]) % 3 == 0

    def state_tensors(self):
        return {}


@pytest.mark.parametrize(
    "kind",
    [RandomAgent, lambda env, seed: dqn.DQNAgent(env, DQNConfig(seed=seed, warmup=100, steps=2000, capacity=500))],
)
def test_agents_are_seeded_play_legally_and_really_save(kind, tmp_path):
    env = make(Wide, 50, "torch")
    env.reset(seed=0)
    agent, state = kind(env, seed=1), torch.get_rng_state()
    first = run(agent, env, 5)
    assert torch.stack(first).max() > 290 and agent.training and agent.updates >= 3
    assert_same([run(kind(env, seed=1), env, 5), torch.get_rng_state()], [first, state])

    agent.eval().save(tmp_path / "agent")
    other = kind(env, seed=2)
    assert (run(other, env, 5)[0] != first[0]).any()
    other.load(tmp_path / "agent")
    assert (other.updates, other.training) == (agent.updates, False)
    assert_same(run(other.train(), env, 5), run(agent.train(), env, 5))
    with pytest.raises(ValueError, match="for Wide, not a RandomAgent for Cartpole"):
        RandomAgent(make("cartpole", 1, "torch")).load(tmp_path / "agent")


def test_an_agent_loads_on_other_rows_but_not_with_another_kind_of_replay(tmp_path):
    env = make("cartpole", 4, "torch")
    env.reset(seed=0)
    config = DQNConfig(warmup=4, capacity=99, gamma=0.5)
    agent = dqn.DQNAgent(env, config)
    run(agent, env, 5)
    agent.save(tmp_path / "agent")
    for n in (1, 6):
        small = make("cartpole", n, "torch")
        other = dqn.DQNAgent(small, config.replace(seed=3))
        other.load(tmp_path / "agent")
        assert_same(other.policy.state_dict(), agent.policy.state_dict())
        small.reset(seed=0)
        run(other, small, 2)
        assert len(other.buffer) == 20 + 2 * n
    with pytest.raises(ValueError, match=r"saved with gamma = 0\.5, but this one has 0\.9"):
        dqn.DQNAgent(env, config.replace(gamma=0.9)).load(tmp_path / "agent")


def test_double_q_targets_by_hand(lanes_on):
    """The online network picks a legal action, and the target network values it. A termination does not bootstrap."""
    given = dict(
        q_values=torch.tensor([[1.0, 2.0]] * 3),
        q_gradient=torch.zeros(3, 2),
        next_q_values=torch.tensor([[0.0, 9.0]] * 3),
        next_target_q_values=torch.tensor([[4.0, 1.0]] * 3),
        next_legal_mask=torch.tensor([[1, 1], [1, 0], [1, 1]]).bool(),
        action=torch.tensor([6, 5, 6]),
        reward=torch.ones(3),
        terminated=torch.tensor([False, False, True]),
        discount=torch.full((3,), 0.5),
        importance_weights=torch.tensor([1, 1, 0.5]),
        td_errors=torch.zeros(3),
    )
    tensors = {name: x.to(lanes_on) for name, x in given.items()}
    policy.q_loss_gradient(3, **tensors, num_actions=2, action_start=5)
    assert tensors["td_errors"].tolist() == [0.5, -2, 1]
    assert tensors["q_gradient"].tolist() == [[0, 0.5], [-1, 0], [0, 0.5]]


def test_dqn_learns_cartpole():
    assert dqn.train("cartpole", DQNConfig(steps=200_000, episodes=128)).mean_return > 100
    with pytest.raises(ValueError, match="one discrete choice, which Pendulum is not"):
        dqn.train("pendulum")


class Lamps(Wide):
    """An image whose bright half is the action that pays."""

    action_space, max_steps, legal_mask = spaces.Discrete(2), 2, None

    def _side(self):
        return simulacrum.rng.draw_randint_torch(self.keys, self.t, 0, 2)

    def _step_impl(self, actions):
        return (actions == self._side()).float(), self.t < 0

    def observe(self):
        lit = torch.arange(36) // 18 == self._side()[:, None]
        return (lit[:, None, :, None].expand(-1, 36, -1, 3) * 255).to(torch.uint8)


@pytest.mark.parametrize(
    ("algorithm", "config"),
    [
        (ppo, PPOConfig(steps=2000, horizon=4, minibatches=2)),
        (dqn, DQNConfig(steps=2000, warmup=99, batch_size=32, capacity=999)),
    ],
)
def test_both_learners_see_images(algorithm, config):
    result = algorithm.train(Lamps, config.replace(num_envs=16, episodes=64, gamma=0.1), backend="torch")
    assert result.mean_return > 1.8 and type(result.policy.actors[0]).__name__ == "CNN"


def test_agents_run_on_pong(tmp_path):
    pytest.importorskip("ale_py")
    env = simulacrum.make("atari", 2, game="pong")
    env.reset(seed=0)
    assert len(torch.stack(run(RandomAgent(env), env, 30)).unique()) == 6
    config = DQNConfig(steps=120, warmup=60, num_envs=2, batch_size=8, capacity=100, episodes=2)
    dqn.train("atari", config, run_dir=tmp_path, game="pong", max_steps=40)
    result = dqn.train("atari", DQNConfig(steps=140), resume=tmp_path)
    assert result.steps == 140 and -2 <= result.mean_return <= 2
    assert (tmp_path / "checkpoint.safetensors").stat().st_size < 100 * 2 * 7056 + 15e6


def test_no_idle_step_reaches_replay_or_the_statistics():
    import gymnasium

    env = simulacrum.make(gymnasium.make_vec("CartPole-v1", 8, "vector_entry_point"))
    agent, stats, idle = dqn.DQNAgent(env, DQNConfig(n_step=1)), simulacrum.EpisodeStats(env), 0
    obs, _ = env.reset(seed=0)
    for _ in range(100):
        actions = agent.act(obs)
        step = env.step(actions)
        agent.observe(obs, actions, step)
        stats.update(step)
        obs = step.obs
        idle += int((~step.info["valid"]).sum())
    stored, summary = agent.buffer[:], stats.read()
    assert idle > 8 and len(agent.buffer) == 800 - idle and (stored.reward == 1).all()
    torch.testing.assert_close(stored.next_obs[:, 0], stored.obs[:, 0] + 0.02 * stored.obs[:, 1])
    assert summary.mean_return == summary.mean_length


def test_the_default_capacity_grows_with_a_vast_batch():
    capacities = [DQNConfig(**given).filled({}).capacity for given in ({}, {"num_envs": 10**6}, {"capacity": 9})]
    assert capacities == [500_000, 8 * 10**6, 9]


def test_a_resumed_run_keeps_a_small_capacity(tmp_path):
    config = DQNConfig(steps=64, num_envs=16, capacity=64, warmup=16, episodes=16, hidden=8)
    dqn.train("cartpole", config, run_dir=tmp_path, max_steps=3)
    dqn.train("cartpole", DQNConfig(steps=128), resume=tmp_path)
    assert Checkpoint.read(tmp_path).config.capacity == 64


class Shrinking(Wide):
    """Only the actions above the last one are legal, and the rules cut an episode short when it plays 2."""

    action_space, max_steps = spaces.Discrete(5), 2

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.last = torch.zeros_like(self.t)

    def _reset_instances(self, mask):
        self.last = self.last.masked_fill(mask, 0)

    def _step_impl(self, actions):
        self.last = actions
        return actions.float(), actions == 4, actions == 2

    def observe(self):
        return self.last[:, None].float()

    def legal_mask(self):
        return torch.arange(5, device=self.device) > self.last[:, None]

    def state_tensors(self):
        return {"last": self.last}


@pytest.mark.parametrize("agent_acts", [True, False])
def test_dqn_bootstraps_from_the_legal_actions_of_the_final_state(backend, agent_acts):
    env = make(Shrinking, 16, backend)
    agent = dqn.DQNAgent(env, DQNConfig(n_step=1, capacity=999, hidden=8))
    obs, info = env.reset(seed=0)
    for t in range(5):
        actions = agent.act(obs, info) if agent_acts or t == 0 else env.sample_actions()
        step = env.step(actions)
        agent.observe(obs, actions, step)
        obs, info = step.obs, step.info
    stored = agent.buffer[:]
    going_on = ~stored.terminated
    assert (stored.truncated & going_on).sum() > 8
    assert_same(stored.next_mask[going_on], (torch.arange(5, device=env.device) > stored.next_obs)[going_on])
