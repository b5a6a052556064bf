import copy
import pickle
import sys
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers

import simulacrum
from simulacrum.clients import host, register
from simulacrum.clients.batch import row_of
from simulacrum.clients.gymnasium import GymnasiumEnv, GymnasiumVectorEnv
from simulacrum.envs import registry

from ..helpers import ROOT, assert_same
from .test_common import GAMES, Bids, Drift, Record, scribble, shared_kernels  # noqa: F401

IDS = sorted(name for name in gymnasium.registry if name.startswith("simulacrum/"))
CARTPOLE, CONNECT_FOUR = "simulacrum/CartPole-v0", "simulacrum/ConnectFour-v0"
MODES = ("NextStep", "SameStep", "Disabled")


@pytest.fixture(autouse=True)
def own_ids():
    register("tests/Drift-v0", Drift)
    register("tests/Bids-v0", Bids)
    yield
    for name in [name for name in gymnasium.registry if name.startswith("tests/")]:
        del gymnasium.registry[name]


def test_every_game_has_an_id():
    assert {gymnasium.spec(name).kwargs["rules"] for name in IDS} == set(registry.GAMES)
    names = "Acrobot BucketBrigade CartPole Cartpole ConnectFour Forager Leduc MountainCar Pendulum".split()  # noqa: SIM905
    assert {f"simulacrum/{name}-v0" for name in names} <= set(IDS)


@pytest.mark.parametrize("name", [*sorted(set(IDS) - {CARTPOLE}), "tests/Drift-v0", "tests/Bids-v0"])
def test_check_env(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*(infinity|symmetric and normalized|minimum values are equal)")
        # Compiling every game would take most of these tests' time.
        env = gymnasium.make(name, render_mode="rgb_array", backend="auto" if "Cart" in name else "torch").unwrapped
        check_env(env)
    env.reset(seed=0)
    assert list(map(type, env.step(env.action_space.sample())[1:])) == [float, bool, bool, dict]


@pytest.mark.parametrize("game", GAMES)
def test_one_env_equals_the_bare_env(game):
    rules, options = GAMES[game]
    record, env = Record(rules, 1, 60, **options), GymnasiumEnv(rules, **options)
    got, expected = [env.reset(seed=5)[0]], [record.obs(0, 0)]
    for t, step in enumerate(record.steps):
        obs, reward, terminated, truncated, info = env.step(record.actions[t][0].numpy())
        assert (reward, terminated, truncated) == (record.reward(t).item(), step.terminated, step.truncated)
        assert all(np.array_equal(info[name], step.info[name][0]) for name in ("far", "east") if name in step.info)
        got, expected = [*got, obs], [*expected, record.final_obs(t, 0)]
        if terminated or truncated:
            assert info.get("player") == step.info.get("final_player")
            with pytest.raises(gymnasium.error.ResetNeeded):
                env.step(record.actions[t][0].numpy())
            obs, info = env.reset()
            got, expected = [*got, obs], [*expected, record.obs(t + 1, 0)]
        if "legal_mask" in step.info:
            assert_same([info["action_mask"] == 1, env.action_masks()], [step.info["legal_mask"][0]] * 2)
    assert_same(got, expected)  # Only now, so that any overwriting shows.


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("game", "copied"), [*((game, True) for game in GAMES), ("drift", False)])
def test_each_row_of_a_vector_env_equals_the_bare_env(game, mode, copied, monkeypatch):
    if not copied:  # As for a large batch.
        monkeypatch.setattr(host, "MAX_COPIED_BYTES", 0)
        monkeypatch.setattr("simulacrum.clients.holding._FEW_ROWS", 0)
    (rules, options), n = GAMES[game], 3
    record, env = Record(rules, n, **options), GymnasiumVectorEnv(rules, n, autoreset_mode=mode, **options)
    assert env.metadata["autoreset_mode"] is AutoresetMode(mode)
    got, expected = [env.reset(seed=5)[0]], [record.obs(0)]
    times, idle = np.zeros(n, int), np.zeros(n, bool)
    for _ in record.steps:
        actions = np.stack([record.actions[t][row] for row, t in enumerate(times)])
        actions[idle] = np.nan if actions.dtype.kind == "f" else 99
        obs, reward, terminated, truncated, info = env.step(actions)
        assert obs in env.observation_space
        for row, t in enumerate(times):
            if idle[row]:
                assert not (reward[row] or terminated[row] or truncated[row])
                got, expected = [*got, row_of(obs, row)], [*expected, record.obs(t, row)]
                continue
            step, final_obs = record.steps[t], row_of(obs, row)
            if mode == "SameStep" and record.done[t, row]:
                got, expected, final_obs = (
                    [*got, final_obs],
                    [*expected, record.obs(t + 1, row)],
                    info["final_obs"][row],
                )
            got.append([final_obs, reward[row, ...], terminated[row, ...], truncated[row, ...]])
            expected.append([record.final_obs(t, row), *(x[row] for x in (record.reward(t), *step[2:4]))])
        times, done = times + ~idle, terminated | truncated
        idle = done & (mode == "NextStep")
        if mode == "Disabled" and done.any():
            with pytest.raises(gymnasium.error.ResetNeeded):
                env.step(actions)
            obs, _ = env.reset(options={"reset_mask": done})
            got += [row_of(obs, row) for row in range(n)]
            expected += [record.obs(t, row) for row, t in enumerate(times)]
    assert_same(got, expected)


def same(ours, theirs):
    """The same values. Gymnasium widens the dtypes of rewards and infos."""
    if isinstance(ours, tuple | list):
        return all(same(*pair) for pair in zip(ours, theirs, strict=True))
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(same(ours[key], theirs[key]) for key in ours)
    return np.array_equal(ours, theirs)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("name", [CONNECT_FOUR, "simulacrum/Leduc-v0", "tests/Drift-v0", "tests/Bids-v0"])
def test_a_vector_env_equals_gymnasiums_own_even_with_illegal_actions_and_partial_resets(name, mode):
    ours = wrappers.DictInfoToList(gymnasium.make_vec(name, 3, autoreset_mode=mode))
    theirs = wrappers.DictInfoToList(gymnasium.make_vec(name, 3, "sync", {"autoreset_mode": mode}))
    assert type(ours.unwrapped) is GymnasiumVectorEnv
    assert (ours.action_space, ours.observation_space) == (theirs.action_space, theirs.observation_space)
    assert same(ours.reset(seed=[7, 8, 2**70]), theirs.reset(seed=[7, 8, 2**70]))
    ours.action_space.seed(0)
    illegal = 0
    for t in range(150):
        actions = ours.action_space.sample()
        if name == CONNECT_FOUR:  # So that columns fill up.
            actions %= 2
        got = ours.step(actions)
        assert same(got, theirs.step(actions)), t
        illegal += sum(info.get("final_info", info).get("illegal_action", 0) for info in got[4])
        if t % 11 == 10 and t > 60:
            # Only a seeded reset of every row clears a field that outlives resets.
            seed, mask = [None, None if t % 2 or "Drift" in name else t, None], np.array([t % 3 == 0, True, False])
            assert same(*(env.reset(seed=seed, options={"reset_mask": mask}) for env in (ours, theirs))), t
        elif t == 40:
            assert same(ours.reset(), theirs.reset())
    assert illegal or "Drift" in name


@pytest.mark.parametrize("mode", MODES[:2])
def test_writing_into_results_changes_nothing(mode):
    tidy, messy = (gymnasium.make_vec("simulacrum/Leduc-v0", 3, autoreset_mode=mode) for _ in range(2))
    tidy.reset(seed=0), scribble(messy.reset(seed=0)), tidy.action_space.seed(0)
    for _ in range(40):
        actions = tidy.action_space.sample()
        result = messy.step(actions)
        assert data_equivalence(result, tidy.step(actions), exact=True)
        scribble([result, messy.action_masks()])


def test_async_mode_equals_a_list_of_seeds():
    context = "fork" if sys.platform == "linux" else None  # Importing TorchRL makes the slow "spawn" the default.
    ours, theirs = gymnasium.make_vec(CARTPOLE, 2), gymnasium.make_vec(CARTPOLE, 2, "async", {"context": context})
    try:
        assert same(ours.reset(seed=[3, 4]), theirs.reset(seed=3))
        assert all(same(ours.step([1, 0]), theirs.step([1, 0])) for _ in range(30))
    finally:
        theirs.close()


def test_seeding():
    env, vector = gymnasium.make(CARTPOLE), gymnasium.make_vec(CARTPOLE, 2)
    for each in (env, vector):
        first, second = each.reset()[0], each.reset()[0]
        assert_same([each.reset(seed=each.np_random_seed)[0], each.reset()[0]], [first, second])
        assert not np.array_equal(first, second)
        each.reset(seed=np.int64(3))
        assert (each.np_random_seed, each.np_random.random()) == (3, np.random.default_rng(3).random())
        for seed in (-1, 1.0):
            with pytest.raises(gymnasium.error.Error):
                each.reset(seed=seed)
    with pytest.raises(ValueError, match="each of the 2 rows"):
        vector.reset(seed=[1])
    with pytest.raises(ValueError, match="reset_mask"):
        vector.reset(options={"reset_mask": [0, 1]})
    with pytest.raises(RuntimeError, match="first reset"):
        gymnasium.make_vec(CARTPOLE, 2).reset(options={"reset_mask": np.array([True, False])})


def length(env, most=20):
    env.reset(seed=0)
    actions = np.zeros(env.action_space.shape)
    return next((t for t in range(1, most) if np.all(env.step(actions)[3])), None)


@pytest.mark.parametrize(("limit", "expected"), [(None, 6), (3, 3), (9, 9), (-1, None)])
def test_max_episode_steps(limit, expected):
    options = {"max_episode_steps": limit, "backend": "auto" if limit == -1 else "torch"}
    single = gymnasium.make("tests/Drift-v0", **options)
    vectors = [gymnasium.make_vec("tests/Drift-v0", 2, mode, **options) for mode in (None, "sync")]
    assert [length(env) for env in (single, *vectors)] == [expected] * 3
    assert single.spec.max_episode_steps == expected
    assert limit == -1 or length(single.spec.make()) == expected


def test_rules_in_a_file_with_a_registered_limit_and_parameters():
    register("tests/File-v0", f"{ROOT}/tests/games/coins.py:Coins", max_episode_steps=7, side=5, backend="torch")
    env = gymnasium.make("tests/File-v0")
    assert (env.observation_space.shape, env.unwrapped.core.max_steps) == ((5, 5), 7)
    assert gymnasium.make_vec("tests/File-v0", 2).core.max_steps == 7
    with pytest.raises(TypeError, match="no parameter 'size'"):
        gymnasium.make("tests/File-v0", size=5)


def test_an_illegal_action_forfeits_or_raises_and_one_out_of_range_always_raises():
    env = gymnasium.make("simulacrum/Leduc-v0")
    before, info = env.reset(seed=1)
    assert env.action_space.sample(info["action_mask"]) in (1, 2)
    for action in (3, -1):
        with pytest.raises(ValueError, match="out of range"):
            env.step(action)
    obs, reward, terminated, truncated, info = env.step(0)
    assert (reward, terminated, truncated, info["illegal_action"], list(info["rewards"])) == (-13, 1, 0, 1, [-13, 0])
    bare = simulacrum.make("leduc")
    bare.reset(seed=1)
    assert_same([obs, env.reset()[0]], [before, bare.reset()[0][0]])

    env = gymnasium.make("simulacrum/Leduc-v0", illegal_reward=-2)
    env.reset()
    assert env.step(0)[1] == -2
    env = gymnasium.make("simulacrum/Leduc-v0", on_illegal="raise")
    env.reset()
    with pytest.raises(ValueError, match="not legal"):
        env.step(0)
    assert env.step(1)[4]["illegal_action"] is False


def test_stock_wrappers_give_what_they_give_on_gymnasiums_own_vector_env():
    def wrapped(mode):
        env = wrappers.RecordEpisodeStatistics(gymnasium.make_vec("tests/Drift-v0", 3, mode))
        env = wrappers.FlattenObservation(wrappers.ClipAction(env))
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.TransformObservation(env, np.negative)))

    ours, theirs = wrapped(None), wrapped("sync")
    assert same(ours.reset(seed=[0, 1, 2])[0], theirs.reset(seed=0)[0])
    lengths = np.zeros(3, int)
    for actions in np.random.default_rng(0).normal(size=(40, 3, 2)).astype(np.float32):
        got, expected = ours.step(actions), theirs.step(actions)
        assert same(got[:4], expected[:4])
        lengths += got[4]["_far"]
        if "episode" in got[4]:
            assert same(got[4]["episode"]["r"], expected[4]["episode"]["r"])
            assert same(got[4]["episode"]["l"], lengths * got[4]["_episode"])
            lengths[got[4]["_episode"]] = 0


def test_numpy_to_torch():
    pytest.importorskip("array_api_compat")
    env = wrappers.NumpyToTorch(gymnasium.make_vec("simulacrum/Leduc-v0", 2))
    env.reset(seed=0)
    assert all(isinstance(env.step(torch.ones(2, dtype=torch.int64))[0], torch.Tensor) for _ in range(9))


def test_rendering_shows_the_final_position_until_the_next_episode_is_shown(capsys):
    def picture(moves):
        env = simulacrum.make("connect_four")
        board = torch.zeros(1, 6, 7, dtype=torch.int8)
        for t, column in enumerate(moves):
            board[0, moves[:t].count(column), column] = 1 + t % 2
        env.reset(seed=0, state={"board": board, "t": torch.tensor([len(moves)])})
        return np.array(env.picture().image())

    def shows(frame, moves):
        expected = picture(moves)
        return np.array_equal(frame[: len(expected)], expected)

    win, forfeit = [0, 1, 0, 1, 0, 1, 0], [2] * 7
    env, vector = (
        gymnasium.make(CONNECT_FOUR, render_mode="rgb_array"),
        gymnasium.make_vec(CONNECT_FOUR, 2, render_mode="rgb_array"),
    )
    env.reset(), vector.reset()
    for actions in zip(forfeit, win, strict=True):
        env.step(actions[1]), vector.step(actions)
    ended = env.render()
    assert shows(ended, win) and shows(vector.render()[0], forfeit[:6]) and same(vector.render()[1], ended)
    env.reset(), vector.step([0, 0])
    assert shows(env.render(), []) and same(vector.render()[1], env.render()) and env.render().shape == ended.shape

    env = gymnasium.make("tests/Drift-v0", render_mode="ansi_list")
    assert length(env) == 6 and [text.rstrip(" ]")[-2:] for text in env.render()] == [f"{t}." for t in range(7)]
    gymnasium.make("tests/Drift-v0", render_mode="human").reset()
    assert "obs [" in capsys.readouterr().out


def test_copies_go_on_alike():
    env = gymnasium.make_vec("simulacrum/Leduc-v0", 3, render_mode="ansi")
    env.reset(seed=0)
    env.step([0, 1, 2])
    envs = [env, copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    runs = [[each.render(), *(each.step([1, 2, 1]) for _ in range(9))] for each in envs]
    assert data_equivalence(runs[1:], runs[:1] * 2, exact=True)


@pytest.mark.filterwarnings("ignore:.*runs unfused")
def test_rules_that_cannot_be_saved_still_idle():
    class Forgetful(Drift):
        def state_tensors(self):
            return {"pos": self.pos}

    env = GymnasiumVectorEnv(Forgetful, 2)
    assert not env.core.savable and length(env) == 6
    obs, reward, *_ = env.step(np.ones((2, 2)))
    assert not reward.any() and same(env.step(np.zeros((2, 2)))[0]["pos"], obs["pos"])


@pytest.mark.parametrize("make", [gymnasium.make, gymnasium.make_vec])
def test_unknown_reset_options_are_refused(make):
    env = make("simulacrum/CartPole-v0", backend="torch")
    env.reset(seed=0, options={})
    with pytest.raises(ValueError, match="no option 'low'"):
        env.reset(options={"low": -0.001, "high": 0.001})
    with pytest.raises(TypeError, match="must be a dict"):
        env.reset(options=["low"])
