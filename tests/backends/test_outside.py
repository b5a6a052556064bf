import importlib.util
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, TransformReward

import simulacrum
from simulacrum import rng
from simulacrum.errors import BadAction

N = 3
SAME, NEXT, DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED
BOX = spaces.Box(-1, 1, (2,))
NESTED = spaces.Dict(
    [("z", spaces.Tuple([spaces.Discrete(9, start=-2), BOX])), ("a", spaces.Box(0, 255, (2, 2), np.uint8))]
)
needs_ale = pytest.mark.skipif(importlib.util.find_spec("ale_py") is None, reason="ale-py is not installed")


class Dice(gymnasium.Env):
    """Every output depends on the seed and on all calls so far, so a false or lost step shows from then on."""

    def __init__(self, observations=BOX, actions=None, render_mode=None):
        self.metadata, self.render_mode = {"render_modes": ["rgb_array", "ansi"]}, render_mode
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(3)
        self.closes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        luck, end, timeout = self.np_random.random(3)
        return self._draw(), luck + float(np.sum(action)), bool(end < 0.2), bool(timeout < 0.15), {}

    def render(self):
        return np.full((4, 6, 3), 200, np.uint8) if self.render_mode == "rgb_array" else "two\nlines"

    def close(self):
        self.closes += 1

    def _draw(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class DenseFinals(VectorWrapper):
    """Gives final observations as a whole batch, with rubbish in the rows that go on."""

    def step(self, actions):
        *rest, info = self.env.step(actions)
        if "final_obs" not in info:
            return *rest, {}
        space = self.single_observation_space
        rows = [space.sample() if final is None else final for final in info["final_obs"]]
        empty = gymnasium.vector.utils.create_empty_array(space, self.num_envs)
        return *rest, {"final_obs": gymnasium.vector.utils.concatenate(space, rows, empty)}


class NoFinals(VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {}


class IgnoresMask(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


def sync(mode=NEXT, n=N, copy=True, **dice):
    return SyncVectorEnv([lambda: Dice(**dice)] * n, copy=copy, autoreset_mode=mode)


def workers(mode, shared_memory=True, **dice):
    return AsyncVectorEnv([lambda: Dice(**dice)] * N, shared_memory=shared_memory, autoreset_mode=mode)


def engine_seed(seed, row):
    return rng.episode_key(rng.instance_seed(seed, row), 0) >> 33


def leaves(obs):
    if isinstance(obs, dict | tuple):
        return [leaf for part in (obs.values() if isinstance(obs, dict) else obs) for leaf in leaves(part)]
    return [obs]


def assert_row(batch, row, expected):
    for got, want in zip(leaves(batch), leaves(expected), strict=True):
        np.testing.assert_array_equal(got[row].cpu().numpy(), np.asarray(want), strict=True)


def follow_by_hand(env, singles, steps=40, seed=7):
    """Steps plain envs beside `env`. Returns how many episodes ended, and how many steps were not valid."""
    obs, _ = env.reset(seed=seed)
    for row, single in enumerate(singles):
        assert_row(obs, row, single.reset(seed=engine_seed(seed, row))[0])
    generator, space = torch.Generator().manual_seed(0), env.single_action_space
    ages, due, ends, gaps = [0] * len(singles), [False] * len(singles), 0, 0
    for _ in range(steps):
        actions = env.sample_actions(generator)
        obs, reward, terminated, truncated, info = env.step(actions)
        assert reward.dtype == torch.float32
        torch.testing.assert_close(env.observe(), obs, rtol=0, atol=0)
        for row, single in enumerate(singles):
            assert "valid" not in info or info["valid"][row] != due[row]
            if due[row]:
                final, paid, ended, timeout, gaps = single.reset()[0], 0, False, False, gaps + 1
            else:
                final, paid, ended, timeout, _ = single.step(actions[row].numpy().astype(space.dtype)[()])
                ages[row] += 1
                timeout = timeout or ages[row] == env.max_steps
            assert (reward[row].item(), terminated[row], truncated[row]) == (np.float32(paid), ended, timeout)
            assert_row(info["final_obs"], row, final)
            done = ended or timeout
            due[row], ages[row], ends = done and "valid" in info, 0 if done else ages[row], ends + done
            assert_row(obs, row, single.reset()[0] if done and not due[row] else final)
    return ends, gaps


WAYS = {
    "sync next": (lambda **dice: sync(NEXT, **dice), False),
    "sync next, arrays reused": (lambda **dice: sync(NEXT, copy=False, **dice), False),
    "sync same": (lambda **dice: sync(SAME, **dice), False),
    "sync disabled": (lambda **dice: sync(DISABLED, **dice), False),
    "async next": (lambda **dice: workers(NEXT, **dice), False),
    "async same": (lambda **dice: workers(SAME, **dice), False),
    "async next, unshared": (lambda **dice: workers(NEXT, False, **dice), True),
    "wrapped next": (lambda **dice: VectorWrapper(sync(NEXT, **dice)), True),
    "wrapped disabled": (lambda **dice: VectorWrapper(sync(DISABLED, **dice)), False),
    "dense finals": (lambda **dice: DenseFinals(sync(SAME, **dice)), False),
    "infos as a list": (lambda **dice: DictInfoToList(sync(SAME, **dice)), False),
}


@pytest.mark.parametrize("space", [BOX, NESTED], ids=["box", "nested"])
@pytest.mark.parametrize("way", WAYS)
def test_no_transition_is_false_lost_or_altered(way, space):
    build, lagging = WAYS[way]
    vector = build(observations=space)
    try:
        env = simulacrum.make(vector)
        ends, gaps = follow_by_hand(env, [Dice(space) for _ in range(N)])
    finally:
        vector.close()
    assert ends > 15 and (gaps > 15 if lagging else gaps == 0)
    assert env.interface.extras == ["valid"] * lagging


@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
def test_max_steps_truncates(mode):
    follow_by_hand(simulacrum.make(sync(mode), max_steps=3), [Dice() for _ in range(N)])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4, start=2),
        spaces.MultiDiscrete([2, 5]),
        spaces.MultiBinary(3),
        spaces.Box(-2, 3, (2, 2), np.float64),
        spaces.Box(-2, 3, (2,), np.int16),
    ],
    ids=str,
)
def test_each_space_serves_for_observations_and_actions(space):
    env = simulacrum.make(sync(SAME, observations=space, actions=space))
    follow_by_hand(env, [Dice(space, space) for _ in range(N)], steps=12)
    assert env.single_observation_space == env.single_action_space == space


def test_nested_observations_become_one_flat_dict():
    env = simulacrum.make(sync(observations=NESTED))
    obs, _ = env.reset(seed=0)
    assert list(obs) == list(env.single_observation_space) == ["z.0", "z.1", "a"]
    assert env.observation_space.contains({key: part.numpy() for key, part in obs.items()})
    with pytest.raises(TypeError, match="observations must be"):
        simulacrum.make(sync(observations=spaces.Text(3)))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_an_id_gives_no_false_steps(name):
    env = simulacrum.make("gymnasium", num_envs=N, id=name, max_episode_steps=12)
    ends, gaps = follow_by_hand(env, [gymnasium.make(name, max_episode_steps=12) for _ in range(N)])
    assert ends > 6 and gaps == 0
    assert (env.name, env.backend, env.params["id"]) == (name, "gymnasium", name)


def test_an_env_that_ignores_reset_masks_marks_its_reset_steps():
    env = simulacrum.make("gymnasium", num_envs=N, id="CartPole-v1", vectorization_mode="vector_entry_point")
    single = gymnasium.make("CartPole-v1").unwrapped
    obs, _ = env.reset(seed=0)
    assert torch.equal(obs, env.reset(seed=0)[0]) and not torch.equal(env.reset(seed=1)[0], obs)
    obs, due, ends = env.observe(), torch.zeros(N, dtype=torch.bool), 0
    for _ in range(50):
        before = obs
        obs, reward, terminated, truncated, info = env.step(torch.ones(N, dtype=torch.int64))
        assert torch.equal(info["valid"], ~due) and torch.equal(reward, (~due).float())
        assert torch.equal(obs, info["final_obs"]) and (obs[due].abs() <= 0.05).all()
        for row in info["valid"].nonzero()[:, 0].tolist():
            single.reset()
            single.state = before[row].double().numpy()
            final, _, ended, _, _ = single.step(1)
            np.testing.assert_allclose(obs[row].numpy(), final, atol=1e-5)
            assert terminated[row] == ended
        due = terminated | truncated
        ends += int(due.sum())
    assert ends > 9


def test_a_reset_step_pays_nothing_whatever_a_wrapper_adds():
    env = simulacrum.make(TransformReward(sync(), lambda reward: reward + 5))
    env.reset(seed=0)
    steps = [env.step(env.sample_actions()) for _ in range(20)]
    assert all(torch.equal(step.reward != 0, step.info["valid"]) for step in steps)


@pytest.mark.parametrize("way", ["wrapped next", "async next, unshared"])
def test_a_reset_just_after_an_end_leaves_no_false_step(way):
    vector = WAYS[way][0]()
    try:
        env = simulacrum.make(vector)
        env.reset(seed=0)
        while not env.step(env.sample_actions()).terminated.any():
            pass
        env.reset()
        step = env.step(torch.ones(N, dtype=torch.int64))
    finally:
        vector.close()
    assert torch.equal(step.info["valid"], step.reward >= 1)
    assert step.info["valid"].all() or way != "wrapped next"


def test_the_mode_is_not_read_from_metadata_that_another_env_wrote():
    first = gymnasium.make_vec("CartPole-v1", N, "sync", {"autoreset_mode": SAME})
    gymnasium.make_vec("CartPole-v1", N, "sync", {"autoreset_mode": NEXT})
    assert follow_by_hand(simulacrum.make(first), [gymnasium.make("CartPole-v1") for _ in range(N)])[0]


def misdeclared():
    env = VectorWrapper(sync(SAME))
    env.metadata = {"autoreset_mode": NEXT}
    return env


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NoFinals(sync(SAME)), "gave no info"),
        (lambda: IgnoresMask(sync(DISABLED)), "changed rows outside"),
        (misdeclared, "must be SAME_STEP"),
    ],
)
def test_an_env_that_breaks_its_declared_mode_is_caught(build, message):
    env = simulacrum.make(build())
    env.reset(seed=0)
    with pytest.raises(RuntimeError, match=message):
        for _ in range(30):
            env.step(env.sample_actions())
    with pytest.raises(RuntimeError, match="failed part-way"):
        env.observe()


def test_seeds_share_nothing_and_rows_ignore_the_batch_size():
    env = simulacrum.make(sync(n=8))
    zero, one = env.reset(seed=0)[0], env.reset(seed=1)[0]
    assert len(torch.cat([zero, one]).unique(dim=0)) == 16
    assert torch.equal(simulacrum.make(sync(n=2), first_row=5).reset(seed=0)[0], zero[5:7])
    seeds = torch.tensor([0, 2**62, -(2**63), -1, 2**32, 1, 2, 0])
    obs = env.reset(seed=seeds)[0]
    assert len(obs.unique(dim=0)) == 7 and torch.equal(obs[0], obs[7])
    assert not (env.reset()[0] == obs).any()


@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED])
def test_a_masked_reset_touches_only_its_rows(mode):
    env, twin = simulacrum.make(sync(mode)), simulacrum.make(sync(mode))
    mask, actions = torch.tensor([False, True, False]), torch.ones(N, dtype=torch.int64)
    seeded, start = env.reset(seed=5)[0], env.reset(seed=0)[0]
    twin.reset(seed=0)
    assert torch.equal(env.reset(mask=mask & False)[0], start)
    assert torch.equal((env.reset(mask=mask)[0] != start).any(1), mask)
    assert torch.equal(env.reset(seed=5, mask=mask)[0], torch.where(mask[:, None], seeded, start))
    for _ in range(10):
        assert torch.equal(env.step(actions).obs[~mask], twin.step(actions).obs[~mask])


def test_resets_that_an_engine_cannot_do_are_refused_before_any_change():
    env, mask = simulacrum.make(VectorWrapper(sync())), torch.tensor([True, False, False])
    obs, _ = env.reset(seed=0)
    for seed in (None, 1):
        with pytest.raises(ValueError, match="must reset single rows"):
            env.reset(seed, mask=mask)
    assert torch.equal(env.observe(), obs)
    assert torch.equal(env.reset(seed=0, mask=mask | True)[0], obs)
    with pytest.raises(ValueError, match="max_steps must reset single rows"):
        simulacrum.make(VectorWrapper(sync()), max_steps=5)

    class OneSeed(VectorEnv):
        num_envs, single_observation_space, single_action_space = N, BOX, BOX

    one_seed = OneSeed()
    one_seed.metadata = {"autoreset_mode": DISABLED}
    with pytest.raises(ValueError, match="a seed or a mask, not both"):
        simulacrum.make(one_seed).reset(seed=0, mask=mask)


@pytest.mark.parametrize(
    ("space", "bad"),
    [(None, [0, 3, 0]), (None, [0, -1, 0]), (BOX, [[0, 0], [0, np.nan], [0, 0]]), (BOX, [[0, 0], [np.inf, 0], [0, 0]])],
)
def test_bad_actions_change_nothing(space, bad):
    env, twin = simulacrum.make(sync(actions=space)), simulacrum.make(sync(actions=space))
    env.reset(seed=0), twin.reset(seed=0)
    with pytest.raises(BadAction, match="row 1"):
        env.step(torch.tensor(bad))
    actions = env.sample_actions()
    assert torch.equal(env.step(actions).obs, twin.step(actions).obs)


def test_continuous_actions_are_clipped_in_a_copy():
    env, twin = simulacrum.make(sync(actions=BOX)), simulacrum.make(sync(actions=BOX))
    env.reset(seed=0), twin.reset(seed=0)
    actions = torch.tensor([[9.0, 0.5]] * N, requires_grad=True)
    assert torch.equal(env.step(actions).reward, twin.step(actions.clamp(-1, 1)).reward)
    assert actions[0, 0] == 9


@pytest.mark.parametrize(
    "place",
    ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_outputs_go_to_buffers_and_are_never_the_engines(place):
    env, twin = simulacrum.make(sync(copy=False), device=place), simulacrum.make(sync())
    env.reset(seed=0)[0].zero_()
    env.observe().zero_()
    assert torch.equal(env.observe().cpu(), twin.reset(seed=0)[0])
    store, actions, expected = torch.empty(12, N, 2, device=place), torch.ones(N, dtype=torch.uint8), []
    for obs in store:
        with torch.inference_mode():
            step = env.step(actions.to(place), out=env.buffers(obs=obs))
        expected.append(twin.step(actions))
        torch.testing.assert_close(tuple(step), tuple(expected[-1]), rtol=0, atol=0, check_device=False)
    assert torch.equal(store.cpu(), torch.stack([step.obs for step in expected]))


def test_close_closes_only_what_make_built():
    theirs, built = sync(), []
    env = simulacrum.make(theirs)
    env.reset(seed=0)
    env.close()
    assert not theirs.closed
    for call in (lambda: env.step(torch.ones(N, dtype=torch.int64)), lambda: env.reset(seed=0)):
        with pytest.raises(RuntimeError, match="is closed"):
            call()

    spec = gymnasium.envs.registration.EnvSpec("Dice-v0", lambda: built.append(Dice()) or built[-1])
    ours = simulacrum.make("gymnasium", num_envs=2, id=spec)
    ours.close(), ours.close()
    assert [dice.closes for dice in built] == [1, 1]


def test_the_rest_of_the_api():
    env = simulacrum.make(sync(render_mode="rgb_array"))
    env.reset(seed=0)
    assert env.picture(1).image(12).getpixel((3, 3)) == (200, 200, 200)
    assert (env.describe_action(2), env.situation(), env.savable) == ("action 2", {}, False)
    env.step(env.scripted_actions("uniform"))
    for call in (env.state_dict, env.snapshot):
        with pytest.raises(RuntimeError, match="keeps it to itself"):
            call()
    text = simulacrum.make(sync(render_mode="ansi"))
    text.reset()
    assert text.picture().captions == ["two", "lines"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: simulacrum.make("gymnasium"), TypeError, "needs either an id"),
        (lambda: simulacrum.make("gymnasium", env=Dice()), TypeError, "must be a Gymnasium vector env"),
        (lambda: simulacrum.make("gymnasium", id="CartPol-v1"), ValueError, "CartPole"),
        (lambda: simulacrum.make("gymnasium", id="CartPole-v1", mass=1), TypeError, "'mass'"),
        (lambda: simulacrum.make(sync(), 4), ValueError, "num_envs is 4, but the vector env has 3"),
        (lambda: simulacrum.make(sync(), mass=1), TypeError, "no parameter 'mass'"),
    ],
)
def test_bad_settings(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("name", "module"), [("atari", "ale_py"), ("weiss", "weiss_sim")])
def test_a_missing_package_names_its_extra(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"simulacrum-rl\[{name}\]"):
        simulacrum.make(name)


@needs_ale
def test_atari_equals_the_emulator_in_both_of_its_modes():
    from ale_py.vector_env import AtariVectorEnv

    options = {"game": "breakout", "episodic_life": True, "num_threads": 1}
    ours = simulacrum.make("atari", num_envs=2, **options)
    wrapped = simulacrum.make(AtariVectorEnv(num_envs=2, autoreset_mode=SAME, **options))
    plain = AtariVectorEnv(num_envs=2, autoreset_mode=SAME, **options)
    first = plain.reset(seed=np.array([engine_seed(3, row) for row in range(2)]))[0]
    assert all(np.array_equal(env.reset(seed=3)[0].numpy(), first) for env in (ours, wrapped))
    actions, ends, alone = torch.tensor([1, 2]), 0, 0
    for t in range(80):
        obs, reward, terminated, truncated, info = plain.step((actions * (t % 2) + 1).numpy())
        done = terminated | truncated
        final = np.where(done[:, None, None, None], info.get("final_obs", obs), obs)
        want = [obs, reward.astype(np.float32), terminated, truncated, final]
        for env in (ours, wrapped):
            step = env.step(actions * (t % 2) + 1)
            assert list(step.info) == ["final_obs"]
            for got, expected in zip([*step[:4], step.info["final_obs"]], want, strict=True):
                np.testing.assert_array_equal(got.numpy(), expected, strict=True)
        ends, alone = ends + done.sum(), alone + (done.sum() == 1)
    assert ends > 2 and alone


@needs_ale
def test_atari_seeds_frames_names_and_limit():
    env = simulacrum.make("atari", game="pong", num_envs=2, max_steps=20, num_threads=1)
    stay = torch.zeros(2, dtype=torch.int64)

    def play(seeds):
        return env.reset(seed=torch.tensor(seeds))[0], [env.step(stay) for _ in range(20)]

    (first, steps), (_, swapped) = play([0, 1]), play([1, 0])
    assert (env.name, env.backend, first.dtype, first.shape) == ("atari-pong", "ale", torch.uint8, (2, 4, 84, 84))
    assert all(torch.equal(a.obs, b.obs.flip(0)) for a, b in zip(steps, swapped, strict=True))
    assert any(not torch.equal(*step.obs) for step in steps)
    assert [step.truncated.tolist() for step in steps] == [[False, False]] * 19 + [[True, True]]
    assert torch.equal(steps[19].info["final_obs"][:, :3], steps[18].obs[:, 1:])
    assert not steps[19].obs[:, :3].any()

    obs, mask = env.step(stay).obs, torch.tensor([False, True])
    assert torch.equal(env.reset(seed=torch.tensor([9, 0]), mask=mask)[0], torch.stack([obs[0], first[0]]))
    assert [env.describe_action(action) for action in range(3)] == ["NOOP", "FIRE", "RIGHT"]
    assert np.array_equal(np.asarray(env.picture(1).image(84))[:, :, 0], first[0, -1].numpy())
    env.close()


@needs_ale
def test_atari_by_id_and_with_other_options():
    env = simulacrum.make("gymnasium", id="ale_py:ALE/Pong-v5", continuous=True, grayscale=False, stack_num=2)
    env.reset()
    step = env.step(env.sample_actions())
    assert step.obs.shape == (1, 2, 84, 84, 3) and list(step.info) == ["final_obs"]


@needs_ale
@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"game": "SpaceInvaders"}, ValueError, "did you mean 'space_invaders'"),
        ({"game": 7}, ValueError, "there are: .*pong"),
        ({"frames": 2}, TypeError, "no parameter 'frames'; it has: .*frameskip"),
        ({"batch_size": 1}, TypeError, "no parameter 'batch_size'"),
        ({"stack_num": 0}, ValueError, "stack_num must be at least 1"),
        ({"repeat_action_probability": 2}, ValueError, "from 0 to 1"),
        ({"game": "combat"}, ValueError, "no one-player version"),
    ],
)
def test_bad_atari_settings(params, error, message):
    with pytest.raises(error, match=message):
        simulacrum.make("atari", **params)
