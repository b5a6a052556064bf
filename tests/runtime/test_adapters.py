import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum import Adapter
from simulacrum.learn import ppo
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.loading import load_policy
from simulacrum.runtime.mixed.adapters import Sizes

from ..envs.test_turn_based import Shelves
from ..helpers import assert_same, make

SEEN = spaces.Box(-9, 9, (3,))
CHOOSER, STEERER = Adapter("a", SEEN, spaces.Discrete(3)), Adapter("b", SEEN, spaces.Box(-1, 1, (2,)))
SEEDS = torch.arange(50_000)


def heads(*entries):
    return torch.tensor([*entries, *[math.nan] * (6 - len(entries))]).expand(len(SEEDS), 6)


def test_check_values():
    assert CHOOSER.action_token(torch.tensor([1])).tolist() == [[0, 1, 0, 0, 0, 0]]
    assert STEERER.action_token(torch.tensor([[0.5, -0.25]])).tolist() == [[0.5, -0.25, 0, 0, 0, 0]]
    assert CHOOSER.observation_token(torch.ones(1, 3)).tolist() == [[1] * 3 + [0] * 61]
    assert [x.sum() for x in STEERER.used] == [3, 2]


def test_choices_are_drawn_with_their_log_probability_and_mask():
    mask = torch.tensor([True, True, False]).expand(len(SEEDS), 3)
    action, log_prob, entropy = CHOOSER.sample(heads(0, math.log(3), 50), SEEDS, mask)
    assert action.max() == 1 and action.float().mean() == pytest.approx(0.75, abs=0.01)
    torch.testing.assert_close(log_prob, torch.tensor([0.25, 0.75]).log()[action])
    head = heads(0, math.log(3), 50).clone().requires_grad_()
    again = CHOOSER.evaluate(head, action, mask)
    torch.testing.assert_close(again, (log_prob, entropy))
    sum(again).sum().backward()
    assert entropy[0] == pytest.approx(0.5623351) and head.grad.isfinite().all() and not head.grad[:, 2:].any()


def test_reals_keep_their_bounds_and_have_a_true_entropy():
    action, log_prob, entropy = STEERER.sample(heads(0.0, 1.0), SEEDS)
    assert action.abs().max() == 1 and (action[:, 1] == 1).float().mean() == pytest.approx(0.5, abs=0.01)
    assert entropy[0] == pytest.approx(2 * (math.log(0.5) + 0.5 * math.log(2 * math.pi * math.e)))
    normal, free = torch.distributions.Normal(torch.tensor([0.0, 1.0]), 0.5), action.abs() < 1
    expected = torch.where(
        free, normal.log_prob(action), torch.where(action > 0, 1 - normal.cdf(action), normal.cdf(action)).log()
    )
    torch.testing.assert_close(log_prob, expected.sum(1), rtol=1e-3, atol=1e-3)


def test_other_spaces_and_sizes():
    seen = spaces.Dict(cell=spaces.Discrete(3, start=1), speed=spaces.Box(0, 1, ()))
    adapter = Adapter("c", seen, spaces.MultiDiscrete([2, 9], start=[0, 5]), Sizes(4, 18, 2))
    assert adapter.observation_token({"speed": torch.tensor([0.5]), "cell": torch.tensor([2])}).tolist() == [
        [0, 1, 0, 0.5]
    ]
    actions = torch.cartesian_prod(torch.arange(2), torch.arange(5, 14))
    assert_same(adapter.action_token(actions), torch.eye(18))
    assert_same(adapter.action(torch.eye(18)), actions)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (
            "observation takes 65 entries, and its token has 64",
            lambda: Adapter("x", spaces.Box(0, 1, (65,)), spaces.Discrete(2)),
        ),
        ("action takes 7 entries", lambda: Adapter("x", SEEN, spaces.Discrete(7))),
        ("action takes 0 entries", lambda: Adapter("x", SEEN, spaces.Box(0, 1, (0,)))),
        ("scale must be positive", lambda: Adapter("x", SEEN, spaces.Discrete(2), scale=-1)),
        ("scale must be finite", lambda: Adapter("x", SEEN, spaces.Discrete(2), scale=math.nan)),
        ("observation must have shape", lambda: CHOOSER.observation_token(torch.ones(1, 4))),
        ("3 is out of range", lambda: CHOOSER.action_token(torch.tensor([3]))),
        ("integer dtype", lambda: CHOOSER.action_token(torch.tensor([1.0]))),
        ("actions must have shape", lambda: STEERER.action_token(torch.ones(1, 3))),
        (r"token must have shape \[N, 6\]", lambda: STEERER.action(torch.ones(1, 5))),
        (r"head must have shape \[N, 6\]", lambda: CHOOSER.sample(torch.ones(1, 3), SEEDS[:1])),
        ("NaN or \\+inf", lambda: CHOOSER.sample(heads(0, math.nan, 0), SEEDS)),
        ("NaN or \\+inf", lambda: CHOOSER.sample(heads(0, math.inf, 0), SEEDS)),
        ("above -inf", lambda: CHOOSER.sample(heads(*[-math.inf] * 3), SEEDS)),
        ("no legal action", lambda: CHOOSER.sample(torch.ones(1, 6), SEEDS[:1], torch.zeros(1, 3, dtype=torch.bool))),
        ("not finite", lambda: STEERER.sample(heads(0, math.nan), SEEDS)),
        ("distinct names", lambda: simulacrum.make(["cartpole", "cartpole"])),
        ("one reward", lambda: simulacrum.make(["leduc"], backend="torch")),
        ("as a dict, under its name", lambda: simulacrum.make(["forager"], grid=3)),
    ],
)
def test_what_does_not_fit_is_refused(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


NAMES = ["cartpole", "pendulum", "forager"]


def mixed(n=11, backend="simd", **options):
    return simulacrum.make(NAMES, n, backend=backend, max_steps=4, forager={"grid": 3}, **options)


def test_tokens_are_the_same_on_every_target(backend, request):
    def one_step(device):
        env = mixed(backend="torch", device=device)
        env.reset(seed=0)
        actions = env.scripted_actions("uniform", seeds=torch.arange(11))
        return actions, env.step(actions)

    expected = one_step("cpu")
    assert_same(one_step(request.getfixturevalue("lanes_on")), expected)


@pytest.mark.parametrize("backend", ["torch", "simd"])
def test_a_mixed_batch_is_its_members(backend):
    env, seeds = mixed(backend=backend), torch.arange(11) * 7
    alone = [
        make(name, len(seeds[at::3]), "torch", max_steps=4, **{"grid": 3} if at == 2 else {})
        for at, name in enumerate(NAMES)
    ]
    _, info = env.reset(seed=seeds)
    assert info["env_id"].tolist() == [at % 3 for at in range(11)] and info["legal_mask"].sum(1)[:3].tolist() == [
        2,
        0,
        4,
    ]
    for at, member in enumerate(alone):
        member.reset(seed=seeds[at::3])
    for _ in range(6):
        step = env.step(tokens := env.sample_actions())
        for at, (member, adapter) in enumerate(zip(alone, env.adapters, strict=True)):
            own = member.step(adapter.action(tokens[at::3]))
            expected = [
                adapter.observation_token(own.obs),
                own.reward.float(),
                *own[2:4],
                adapter.observation_token(own.info["final_obs"]),
            ]
            assert_same([x[at::3] for x in (*step[:4], step.info["final_obs"])], expected)
    shard = mixed(5, first_row=4)
    assert_same(shard.reset(seed=3)[0], env.reset(seed=3)[0][4:9])


def test_a_switch_truncates_its_rows_and_leaves_the_rest():
    env, buffer = mixed(), simulacrum.ReplayBuffer(99, n_step=3)
    stats, (obs, _) = simulacrum.EpisodeStats(env), env.reset(seed=0)
    twin, moved = copy.deepcopy(env), torch.arange(11) < 2
    env.switch("forager", [0, 1, 2])
    env = copy.deepcopy(env)  # A switch that is still to come is part of the state.
    for t in range(3):
        step, still = env.step(tokens := env.sample_actions()), twin.step(tokens)
        assert_same([x[~moved] for x in step[:4]], [x[~moved] for x in still[:4]])
        assert step.info["env_id"][:3].tolist() == [2, 2, 2] and step.truncated[moved].tolist() == [t == 0] * 2
        if t == 0:
            assert_same([step.info["final_obs"], step.reward], [still.info["final_obs"], still.reward])
            assert step.info["final_env_id"][:3].tolist() == [0, 1, 2] and (step.obs[moved, 2] == 1).all()
        buffer.add_step(obs, tokens, step), stats.update(step)
        obs = step.obs
    assert buffer[[0, 1, 2]].discount.tolist() == pytest.approx([0.99, 0.99, 0.99**3]) and buffer[
        [0, 11]
    ].env_id.tolist() == [0, 2]
    assert [x.episodes for x in stats.read().by_env.values()] == [1, 1, 0]

    starts = []
    for name in ("pendulum", "cartpole", "pendulum"):
        env.switch(name)
        starts.append(env.step(env.sample_actions()).obs)
    assert (starts[0] != starts[2]).any(1).all()
    with pytest.raises(ValueError, match="no env 'acrobot'"):
        env.switch("acrobot")


class Angle(Adapter):
    def feature_count(self):
        return 1

    def features(self, obs):
        return obs[:, 2:3]


def test_a_checkpoint_needs_the_adapters_that_it_was_trained_with(tmp_path):
    names, options = ["cartpole", "pendulum"], {"backend": "torch", "max_steps": 4}
    config, adapters = PPOConfig(steps=64, num_envs=8, horizon=8, episodes=4), {"cartpole": Angle}
    ppo.train(names, config, run_dir=tmp_path, adapters=adapters, **options)
    load_policy(tmp_path, simulacrum.make(names, 2, adapters=adapters, **options))
    saved, message = (tmp_path / "checkpoint.safetensors").read_bytes(), "saw cartpole through Angle with 1 features"
    with pytest.raises(ValueError, match=message):
        load_policy(tmp_path, simulacrum.make(names, 2, **options))
    with pytest.raises(ValueError, match=message):
        ppo.train(names, PPOConfig(steps=128), resume=tmp_path, **options)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved


@pytest.mark.parametrize(
    ("adapters", "message"),
    [
        ({"pole": Angle}, "adapters has the key 'pole'"),
        ({"cartpole": Angle("cartpole", SEEN, spaces.Discrete(2))}, "must be a subclass of Adapter"),
        ({"cartpole": type("Host", (Angle,), {"features": lambda _, x: x.numpy()})}, "as a tensor, got ndarray"),
    ],
)
def test_unfit_adapters_are_named(adapters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulacrum.make(["cartpole"], backend="torch", adapters=adapters).reset()


def test_a_users_adapter_and_a_members_mask():
    env = simulacrum.make(
        {"pole": "cartpole", "shelves": Shelves},
        2,
        backend="torch",
        observation_size=1,
        action_size=9,
        adapters={"pole": Angle},
        shelves={"sizes": (3, 3)},
    )
    obs, _ = env.reset(seed=0)
    assert obs[0] == env.state_dict()["pole.theta"][0]
    tokens = torch.eye(9)[[0, 4]]
    assert np.flatnonzero(env.step(tokens).info["legal_mask"][1]).tolist() == [0, 2, 6, 8]
    before = env.state_dict()
    for bad, message in ((tokens, "row 1: .* is not legal there in shelves"), (tokens * math.nan, "row 0: nan")):
        with pytest.raises(ValueError, match=message):
            env.step(bad)
    assert_same(env.state_dict(), before)


def test_one_network_learns_two_envs_and_their_embedding():
    config = PPOConfig(steps=600_000, horizon=32, minibatches=8, noise_hold=1, episodes=128)
    result = ppo.train(["cartpole", "pendulum"], config)
    returns = {name: x["mean_return"] for name, x in result.details["envs"].items()}
    assert returns["cartpole"] > 150 and returns["pendulum"] > -1000
    fresh = ppo.PPO.new_policy(result.policy.task, config.filled({}), torch.Generator().manual_seed(0))
    assert result.policy.actors[0].embedding.shape == (2, 8)
    assert (result.policy.actors[0].embedding - fresh.actors[0].embedding).abs().max() > 0.01
