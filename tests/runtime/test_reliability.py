"""Faults that are common in batched envs, and that no other file looks for."""

import math

import pytest
import torch

import simulacrum
from simulacrum import rng
from simulacrum.envs import registry
from simulacrum.support.tensors import leaves

from ..envs.test_turn_based import Shelves
from ..helpers import assert_same, make, play, random_actions


@pytest.mark.parametrize("backend", ["torch", "simd"])
@pytest.mark.parametrize("name", registry.GAMES)
def test_a_reset_leaves_nothing_of_the_last_episode(name, backend):
    env = make(name, 16, backend)
    env.reset(seed=0)
    for _ in range(7):
        env.step(env.sample_actions())
    episodes = env.state_dict()["episodes"]
    played = env.reset(), env.state_dict()
    env.reset(seed=0, state={"episodes": episodes})
    assert_same((env.reset(), env.state_dict()), played)


def test_starts_vary_by_row_and_by_episode(backend):
    env = make("cartpole", 32, backend, max_steps=1)
    starts = torch.cat([env.reset(seed=0)[0], *(step.obs for step in play(env, random_actions(env, 2)))])
    assert len(starts.unique()) == starts.numel()


def test_two_draws_of_one_step_are_independent():
    keys = rng.episode_key_torch(rng.instance_seed_torch(0, torch.arange(40_000)), 0)
    draws = [rng.draw_uniform_torch(keys, step, slot, index) for step, slot, index in torch.eye(4, 3).long().tolist()]
    assert (torch.stack(draws).corrcoef() - torch.eye(4)).abs().max() < 0.02


def test_a_nan_shows_and_stays_in_its_row(backend):
    clean, spoilt = make("pendulum", 9, backend), make("pendulum", 9, backend)
    clean.reset(seed=0)
    spoilt.reset(
        seed=0, state={"theta": clean.state_dict()["theta"].where(torch.arange(9, device=clean.device) != 4, math.nan)}
    )
    actions = random_actions(clean, 3)
    ours, theirs = play(spoilt, actions)[-1], play(clean, actions)[-1]
    assert ours.obs[4].isnan().all() and ours.reward[4].isnan()
    assert_same(*([x[torch.arange(9) != 4] for x in leaves(step).values()] for step in (ours, theirs)))


def test_continuous_actions_are_clipped_in_a_copy_and_keep_no_graph(backend):
    env, twin = make("pendulum", 3, backend), make("pendulum", 3, backend)
    env.reset(seed=0), twin.reset(seed=0)
    actions = torch.tensor([[9.0], [-9.0], [0.5]], device=env.device, requires_grad=True)
    step = env.step(actions)
    assert_same(step, twin.step(actions.detach().clamp(-2, 2)))
    assert actions[0] == 9 and not any(x.requires_grad for x in leaves([step, env.state_dict()]).values())


def test_a_row_with_an_empty_mask_takes_no_action(backend):
    env = make(Shelves, 2, backend, sizes=(4, 1))
    env.reset(seed=0)
    assert not env.step(env.sample_actions()).info["legal_mask"][:, 4].any()
    with pytest.raises(ValueError, match="is not legal"):
        env.step(env.sample_actions()), env.check()


@pytest.mark.parametrize("far", [2**31 - 1, 2**32 - 1])
def test_long_lived_counters_do_not_wrap(far, backend):
    env = make("cartpole", 2, backend, max_steps=2**40)
    counts = torch.full((2,), far)
    env.reset(seed=0, state={"t": counts, "episodes": counts, "x": torch.tensor([0.0, 9.0])})
    env.step(torch.zeros(2, dtype=torch.int64, device=env.device))
    state = env.state_dict()
    assert (state["t"].tolist(), state["episodes"].tolist()) == ([far + 1, 0], [far, far + 1])


def test_building_steps_nothing_and_two_envs_share_nothing(backend):
    first = make("mountain_car", 5, backend, force=0.00123)
    first.reset(seed=0)
    before, second = first.state_dict(), make("mountain_car", 5, backend, force=0.00123)
    second.reset(seed=0)
    second.step(second.sample_actions())
    assert_same(first.state_dict(), before)
    assert second.state_dict()["t"].tolist() == [1] * 5 and not second.state_dict()["episodes"].any()


def test_statistics_resume_with_the_env(backend, tmp_path):
    env, twin = make("forager", 5, backend, step_limit=3), make("forager", 5, "torch", step_limit=3)
    stats, resumed, actions = simulacrum.EpisodeStats(env), simulacrum.EpisodeStats(twin), random_actions(env, 10)
    env.reset(seed=0)
    for step in play(env, actions[:4]):
        stats.update(step)
    torch.save([env.state_dict(), stats.state_dict()], tmp_path / "saved")
    for target, saved in zip((twin, resumed), torch.load(tmp_path / "saved", weights_only=True), strict=True):
        target.load_state_dict(saved)
    for each, counts in ((env, stats), (twin, resumed)):
        for step in play(each, actions[4:]):
            counts.update(step)
    assert_same(resumed.state_dict(), stats.state_dict())
    assert resumed.read().episodes == 15
