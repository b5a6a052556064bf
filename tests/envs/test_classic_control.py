"""Against the installed Gymnasium, one step at a time from equal states. It computes in float64, hence tolerances."""

import gymnasium
import numpy as np
import pytest
import torch

from ..helpers import make, random_actions

# The id, the fields that make up Gymnasium's state, and how far each may be from zero.
GAMES = {
    "cartpole": ("CartPole-v1", ("x", "x_dot", "theta", "theta_dot"), (2.5, 3, 0.22, 3)),
    "pendulum": ("Pendulum-v1", ("theta", "theta_dot"), (12, 8)),
    "mountain_car": ("MountainCar-v0", ("position", "velocity"), (0.9, 0.07)),
    "acrobot": ("Acrobot-v1", ("angles", "speeds"), (np.pi, 5)),
}
N = 400


@pytest.mark.parametrize("name", GAMES)
def test_steps_match_gymnasium(name):
    identifier, fields, limits = GAMES[name]
    env, theirs = make(name, N, "simd"), gymnasium.make(identifier).unwrapped
    env.reset(seed=0)
    state, generator = env.state_dict(), torch.Generator().manual_seed(0)
    for field, limit in zip(fields, limits, strict=True):
        spread = (2 * torch.rand(state[field].shape, generator=generator) - 1) * limit - 0.3 * (field == "position")
        state[field][N // 4 :] = spread[N // 4 :]  # The other rows start as a reset left them.
    env.load_state_dict(state)

    terminations = 0
    for actions in random_actions(env, 5):
        before = env.state_dict()
        step = env.step(actions)
        for row in range(N):
            theirs.reset()
            theirs.state = np.concatenate([before[field][row].double().reshape(-1) for field in fields])
            obs, reward, terminated, _, _ = theirs.step(actions[row].numpy()[()])
            np.testing.assert_allclose(step.info["final_obs"][row], obs, rtol=1e-5, atol=1e-5)
            np.testing.assert_allclose(step.reward[row], reward, rtol=1e-5, atol=1e-5)
            assert step.terminated[row] == terminated
            terminations += terminated
    assert terminations or name == "pendulum"


@pytest.mark.parametrize("name", GAMES)
def test_spaces_limits_and_starts_match_gymnasium(name):
    env, theirs = make(name, 2000, "simd"), gymnasium.make(GAMES[name][0])
    assert env.single_action_space == theirs.action_space
    assert env.single_observation_space == theirs.observation_space
    assert env.max_steps == theirs.spec.max_episode_steps
    ours, starts = env.reset(seed=0)[0].numpy(), np.array([theirs.reset(seed=seed)[0] for seed in range(2000)])
    quantiles = [np.quantile(x, [0, 0.25, 0.75, 1], axis=0) for x in (ours, starts)]
    assert (abs(quantiles[0] - quantiles[1]) <= 0.05 * np.ptp(starts, axis=0)).all()
