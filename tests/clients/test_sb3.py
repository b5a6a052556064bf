import numpy as np
import pytest
import torch
from gymnasium import spaces

pytest.importorskip("stable_baselines3")

from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecCheckNan, VecFrameStack, VecMonitor, VecNormalize

from simulacrum.clients.gymnasium import GymnasiumEnv
from simulacrum.clients.sb3 import SB3VecEnv

from ..helpers import assert_same
from .test_common import GAMES, Bids, Drift, OpenBids, Record, shared_kernels  # noqa: F401


@pytest.fixture
def one_thread():
    """Networks this small only lose by more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("game", GAMES)
def test_equals_the_bare_env(game):
    rules, options = GAMES[game]
    record, env = Record(rules, 3, **options), SB3VecEnv(rules, 3, **options)
    env.seed(5)
    first, low = env.reset(), record.env.interface.actions.low
    results = []
    for actions, (_, situation) in zip(record.actions, record.views, strict=False):
        if "legal_mask" in situation:
            assert_same(np.stack(env.env_method("action_masks")), situation["legal_mask"])
        results.append(env.step((actions - low).flatten(1).numpy() if rules is Bids else actions.numpy()))

    assert_same(first, record.obs(0))
    assert len({id(info) for result in results for info in result[3]}) == 3 * len(results)
    for t, (obs, reward, done, infos) in enumerate(results):
        step = record.steps[t]
        assert_same([obs, reward, done], [record.obs(t + 1), record.reward(t), record.done[t]])
        assert [info["TimeLimit.truncated"] for info in infos] == (step.truncated & ~step.terminated).tolist()
        for row, info in enumerate(infos):
            assert_same(info.get("terminal_observation", {}), record.final_obs(t, row) if done[row] else {})
            assert all(np.array_equal(info[key], step.info[key][row]) for key in step.info.keys() & info.keys())


def test_the_librarys_checker_passes_on_one_env():
    check_env(GymnasiumEnv("cartpole"))


def test_ppo_learns_cartpole(one_thread):
    env = VecCheckNan(VecNormalize(VecMonitor(SB3VecEnv("cartpole", 64)), norm_reward=True), raise_exception=True)
    model = PPO("MlpPolicy", env, 3e-3, n_steps=32, batch_size=512, n_epochs=4, gamma=0.98, gae_lambda=0.8, seed=0)
    model.learn(12 * 64 * 32)
    env.training = False
    assert evaluate_policy(model, env, 64)[0] > 100  # Random play gets 22.


@pytest.mark.parametrize(
    ("rules", "learner", "policy", "options"),
    [
        (Drift, PPO, "MultiInputPolicy", {"n_steps": 16, "n_epochs": 1}),
        (Bids, PPO, "MlpPolicy", {"n_steps": 16, "n_epochs": 1}),
        ("leduc", DQN, "MlpPolicy", {"learning_starts": 32, "buffer_size": 100}),
    ],
)
def test_other_spaces_train(rules, learner, policy, options, one_thread):
    model = learner(policy, VecMonitor(VecFrameStack(SB3VecEnv(rules, 4), 2)), seed=0, **options).learn(64)
    assert model.ep_info_buffer


def test_a_scalar_observation_gets_an_axis(one_thread):
    env = SB3VecEnv(OpenBids, 4, backend="torch")
    assert PPO("MultiInputPolicy", VecMonitor(env), n_steps=16, n_epochs=1, seed=0).learn(64).ep_info_buffer
    obs = env.reset()
    assert_same(obs["total"], obs["own"].sum(1).astype(np.float32))


def test_attributes_methods_and_rendering():
    env = SB3VecEnv(Drift, 3, wall=1.0, backend="torch", render_mode="rgb_array")
    env.reset()
    env.set_attr("push", 2.0, indices=[0, -1])
    env.set_attr("prize", 0.5)
    assert (env.get_attr("push"), env.get_attr("prize", 1), env.get_attr("wall", 0)) == ([2, 1, 2], [0.5], [1.0])
    assert env.has_attr("render_mode") and not env.has_attr("action_masks") and not env.has_attr("other")
    for refused in (lambda: env.set_attr("wall", 2), lambda: env.env_method("other")):
        with pytest.raises(AttributeError, match="it has: "):
            refused()
    assert env.env_is_wrapped(object, [1]) == [False]
    assert len(env.get_images()) == 3 and env.render().dtype == np.uint8
    env.close()

    env = SB3VecEnv(Bids, 2)
    assert env.action_space == spaces.MultiDiscrete([3, 2, 3, 2]) and env.has_attr("action_masks")
    env.reset()
    assert_same(env.get_attr("action_masks")[1](), env.env_method("action_masks", indices=1)[0])


def test_reset_options_are_refused():
    envs = VecMonitor(SB3VecEnv("cartpole", 2, backend="torch"))
    for nothing in (None, {}, [{}, {}]):
        envs.set_options(nothing)
    for options in ({"low": 0}, [{}, {"low": 0}]):
        with pytest.raises(ValueError, match="no option 'low'"):
            envs.set_options(options)
