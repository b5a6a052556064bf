"""Extras, dict observations, tunables, level banks, truncation by the rules, and starting from a given state."""

import copy

import pytest
import torch
from gymnasium import spaces

from simulacrum import BatchedEnv, rng

from ..helpers import assert_matches_torch, assert_same, make

LEVELS, WIDTH = 3000, 80


class Climb(BatchedEnv):
    action_space = spaces.Discrete(2)

    def __init__(self, n, **base):
        super().__init__(n, **base)
        bank = torch.randint(1, 100, (LEVELS, WIDTH), generator=torch.Generator().manual_seed(0))
        self.bank = bank.to(self.device)
        self.unlocked = torch.tensor(1, device=self.device)
        self.prices = torch.tensor([0.0, 0.25], device=self.device)
        self.patience = torch.full((n,), 3, dtype=torch.int32, device=self.device)
        self.track, self.height = self.t.new_zeros((n, WIDTH)), self.t.clone()

    def _reset_instances(self, mask):
        level = rng.draw_randint_torch(self.keys, 0, 0, self.unlocked)
        self.track[mask] = self.bank[level][mask]
        self.height[mask] = 0

    def _step_impl(self, actions):
        self.height += actions
        found, price = self.track.gather(1, self.height[:, None]).squeeze(1), self.prices[actions]
        top = self.height == 2
        return found - price, top, self.t + 1 >= self.patience, {"success": top, "height": self.height, "price": price}

    def observe(self):
        return {"track": self.track, "height": self.height.float()}

    def state_tensors(self):
        return {"track": self.track, "height": self.height}

    def tunable_tensors(self):
        return {"unlocked": self.unlocked, "prices": self.prices, "patience": self.patience}


@pytest.fixture
def env(backend):
    env = make(Climb, 4, backend)
    env.reset(seed=0)
    return env


def step(env, *actions):
    return env.step(torch.tensor(actions, device=env.device))


def test_equals_torch(backend):
    assert_matches_torch(Climb, backend, steps=5)


def test_extras_are_from_before_the_reset(env):
    step(env, 1, 1, 0, 0)
    result = step(env, 1, 0, 1, 0)
    assert result.info["height"].tolist() == result.info["final_obs"]["height"].tolist() == [2, 1, 1, 0]
    assert result.obs["height"].tolist() == [0, 1, 1, 0]
    assert result.info["success"].tolist() == result.terminated.tolist() == [True, False, False, False]
    assert step(env, 0, 1, 0, 0).truncated.tolist() == [False, True, True, True]
    assert list(env.single_observation_space) == ["track", "height"]


def test_out_takes_dicts_and_extras(env):
    twin, height, price = copy.deepcopy(env), *torch.zeros(2, 4, device=env.device)
    actions = torch.tensor([1, 0, 1, 0], device=env.device)
    assert_same(env.step(actions, out=env.buffers(obs={"height": height}, price=price)), twin.step(actions))
    assert (height.tolist(), price.tolist()) == ([1, 0, 1, 0], [0.25, 0, 0.25, 0])


def test_tunables_change_without_a_new_kernel(env):
    kernel = getattr(env._backend, "kernel", None)
    assert len(env.observe()["track"].unique(dim=0)) == 1
    env.tune(unlocked=LEVELS, prices=[1.0, 2.0])
    env.tune(patience=2**30)
    env.tune(patience=1, mask=torch.tensor([False, True, False, False]))
    assert len(env.reset(seed=0)[0]["track"].unique(dim=0)) == 4
    result = step(env, 0, 0, 1, 0)
    assert (result.info["price"].tolist(), result.truncated.tolist()) == ([1, 1, 2, 1], [False, True, False, False])
    assert getattr(env._backend, "kernel", None) is kernel

    resumed = make(Climb, 4, "torch")
    resumed.load_state_dict(env.state_dict())
    assert_same(step(resumed, 1, 1, 1, 1), step(env, 1, 1, 1, 1))


def test_bad_tuning_changes_nothing(env):
    before = env.state_dict()
    for values, message in [
        (dict(prices=1.0, gravity=1), "no tunable 'gravity'; it has: unlocked, prices, patience"),
        (dict(unlocked=2, prices=[1, 2, 3]), r"shape \[2\], got \[3\]"),
        (dict(patience=2**40), "cannot hold"),
        (dict(unlocked=1.5), "cannot hold"),
        (dict(unlocked=2, mask=torch.ones(4, dtype=torch.bool)), "takes no mask"),
    ]:
        with pytest.raises(ValueError, match=message):
            env.tune(**values)
    assert_same(env.state_dict(), before)


def test_chosen_rows_start_from_a_given_state(env):
    step(env, 1, 1, 1, 1)
    given = {"height": torch.tensor([9, 9, 40, 9]), "track": torch.arange(WIDTH).expand(4, WIDTH) * 1000}
    obs, _ = env.reset(mask=torch.tensor([False, False, True, False]), state=given)
    assert obs["height"].tolist() == [1, 1, 40, 1]
    assert env.state_dict()["t"].tolist() == [1, 1, 0, 1]
    assert step(env, 0, 0, 1, 0).reward[2].item() == 41_000 - 0.25
