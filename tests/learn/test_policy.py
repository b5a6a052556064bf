"""A trained policy: its actions, its random draws, and the envs that it loads on."""

import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum.learn import ppo
from simulacrum.learn.loading import load_policy

from ..helpers import assert_same, make
from .games import TINY, Clock, variant

MEMBERS = ["cartpole", "pendulum", "mountain_car"]
OPTIONS = {"backend": "torch", "max_steps": 4}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return ppo.train(Clock, TINY, run_dir=tmp_path_factory.mktemp("run"), backend="torch")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return ppo.train(MEMBERS, TINY, learning_rate=0.1, run_dir=tmp_path_factory.mktemp("run"), **OPTIONS)


def test_actions_are_inside_the_action_space(mixed):
    tokens = mixed.policy(*simulacrum.make(MEMBERS, 3000, **OPTIONS).reset(seed=0))
    assert tokens[1::3].abs().max() == 2
    actions = ppo.train("pendulum", TINY, **OPTIONS).policy(torch.zeros(1000, 3))
    assert (actions.min(), actions.max()) == (-2, 2)


def test_a_rows_draws_go_on_through_other_batch_sizes_and_resets(trained):
    policy = trained.policy
    policy.seed(3)
    alone = [policy(torch.zeros(1, 1))[0] for _ in range(30)]
    policy.seed(3)
    policy.reset()
    interleaved = []
    for rows in [1, 8, 3] * 10:
        policy.reset(torch.ones(rows, dtype=torch.bool))
        interleaved.append(policy(torch.zeros(rows, 1))[0])
    assert_same(interleaved, alone)


def test_it_loads_on_a_subclass_and_on_other_settings(trained, tmp_path):
    class Longer(Clock):
        max_steps = 9

    obs = torch.arange(64.0)[:, None]
    trained.policy.seed(0)
    assert_same(load_policy(trained.run_dir, make(Longer, 2, "torch", max_steps=7))(obs), trained.policy(obs))
    ppo.train(Longer, TINY, run_dir=tmp_path, backend="torch")
    load_policy(tmp_path, make(Clock, 2, "torch"))


@pytest.mark.parametrize(
    "members",
    [
        {"action_space": spaces.Box(0, 1, ())},  # Its head is as wide as that of two choices.
        {"action_space": spaces.Discrete(3)},
        {"observe": lambda self: self.t[:, None].expand(-1, 2)},
    ],
)
def test_other_spaces_are_refused(trained, members):
    with pytest.raises(ValueError, match=r"trained on observations of shape \[1\] and discrete actions of sizes \[2\]"):
        load_policy(trained.run_dir, make(variant(**members), 2, "torch"))


@pytest.mark.parametrize("names", [["pendulum"], ["mountain_car", "cartpole"], MEMBERS[::-1]])
def test_a_mixed_policy_matches_members_by_name(mixed, names):
    obs, info = simulacrum.make(MEMBERS, 30, **OPTIONS).reset(seed=0)
    env = simulacrum.make(names, 6, **OPTIONS)
    new_ids = torch.tensor([names.index(name) if name in names else 0 for name in MEMBERS])
    rows = torch.tensor([name in names for name in MEMBERS])[info["env_id"]]
    mixed.policy.seed(0)
    expected = mixed.policy(obs, info)
    loaded = load_policy(mixed.run_dir, env)
    assert_same(loaded(obs, {**info, "env_id": new_ids[info["env_id"]]})[rows], expected[rows])
    assert_same(simulacrum.score(env, mixed.policy), simulacrum.score(env, loaded))


def test_a_mixed_policy_refuses_what_it_has_not_seen(mixed):
    with pytest.raises(ValueError, match="never seen 'acrobot'"):
        load_policy(mixed.run_dir, simulacrum.make(["cartpole", "acrobot"], 2, **OPTIONS))
    with pytest.raises(ValueError, match="make a mixed batch of it alone"):
        load_policy(mixed.run_dir, simulacrum.make("cartpole", 2, **OPTIONS))
    flipped = variant(simulacrum.Adapter, features=lambda self, obs: -obs)
    with pytest.raises(ValueError, match="cartpole's adapter has changed"):
        load_policy(mixed.run_dir, simulacrum.make(["cartpole"], 2, adapters={"cartpole": flipped}, **OPTIONS))
