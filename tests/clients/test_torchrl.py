from functools import partial

import pytest
import torch

pytest.importorskip("torchrl")

from tensordict import TensorDict
from torchrl import collectors
from torchrl.envs import (
    ActionMask,
    Compose,
    DoubleToFloat,
    EnvBase,
    FrameSkipTransform,
    MultiAction,
    ParallelEnv,
    RewardSum,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

import simulacrum
from simulacrum.clients.torchrl import TorchRLEnv

from ..helpers import assert_same, random_actions
from .test_common import GAMES, Bids, Drift, OpenBids, Record, shared_kernels  # noqa: F401

Collector = getattr(collectors, "Collector", None) or collectors.SyncDataCollector


def replaying(env, record):
    low, actions = record.env.interface.actions.low, iter(record.actions)
    return lambda td: td.set(env.action_key, next(actions) - low * (not low.is_floating_point()))


def observation(td):
    obs = td.get("agents", td)["observation"]
    return obs if isinstance(obs, torch.Tensor) else obs.to_dict()


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("game", [*GAMES, "bucket_brigade"])
def test_check_env_specs(game, n):
    rules, options = GAMES.get(game, (game, {"backend": "torch"}))
    env = TorchRLEnv(rules, n, **options)
    assert (env.batch_size, env.device) == ((n,), torch.device("cpu"))
    check_env_specs(env, break_when_any_done=False)


def test_every_agent_sees_what_has_no_seat_axis():
    check_env_specs(env := TorchRLEnv(OpenBids, 3, backend="torch"), break_when_any_done=False)
    seen = env.rollout(4)["next", "agents", "observation"]
    assert_same(seen["total"], seen["own"].sum(2).expand(-1, -1, 2).float())


@pytest.mark.parametrize("way", ["rollout", "transformed", "collector"])
@pytest.mark.parametrize("game", GAMES)
def test_equals_the_bare_env(game, way):
    rules, options = GAMES[game]
    record, env = Record(rules, 3, **options), TorchRLEnv(rules, 3, **options)
    if way == "transformed":
        env = env.append_transform(StepCounter()).append_transform(RewardSum())
    env.set_seed(5)
    if way == "collector":
        policy = env.rand_action  # The collector tries its policy once, before it collects.
        collector = Collector(env, lambda td: policy(td), frames_per_batch=60, total_frames=120, trust_policy=True)
        policy = replaying(env, record)
        run = torch.cat([batch.clone() for batch in collector], 1)
    else:
        run = env.rollout(40, replaying(env, record), break_when_any_done=False)

    count, total = torch.zeros(3, 1), 0
    for t, td in enumerate(run.unbind(1)):
        step, after, situation = record.steps[t], td["next"], record.views[t][1]
        assert_same([observation(td), observation(after)], [record.views[t][0], step.info["final_obs"]])
        reward = step.reward.float() if rules is Bids else record.reward(t)
        got = [after[key][..., 0] for key in (env.reward_key, "terminated", "truncated", "done")]
        assert_same(got, [reward, step.terminated, step.truncated, record.done[t]])
        assert not td["done"].any()
        if "legal_mask" in situation:
            assert_same(td.get("agents", td)["action_mask"].flatten(1), situation["legal_mask"])
        if "player" in situation:
            assert_same([td["player"], after["player"]], [situation["player"], step.info["final_player"]])
        if rules is Drift:
            assert_same(after["info"].to_dict(), {name: step.info[name] for name in ("far", "east")})
        if way == "transformed":
            count, total = count + 1, total + reward
            assert torch.equal(after["step_count"], count.long())
            assert torch.equal(after.get("agents", after)["episode_reward"][..., 0], total)
            count[record.done[t]], total[record.done[t]] = 0, 0


@pytest.mark.parametrize("rules", [Drift, Bids, "leduc"])
def test_the_quick_step_gives_what_the_librarys_does(rules):
    ours, theirs = TorchRLEnv(rules, 3), TorchRLEnv(rules, 3)
    ours.set_seed(0), theirs.set_seed(0)
    root, other = ours.reset(), theirs.reset()
    for _ in range(20):
        action = ours.rand_action()
        td, root = ours.step_and_maybe_reset(root.update(action).set("kept", torch.zeros(3)))
        expected, other = EnvBase.step_and_maybe_reset(theirs, other.update(action).set("kept", torch.zeros(3)))
        assert_same(td.to_dict(), expected.to_dict())
        assert set(root.keys(True, True)) == set(other.keys(True, True))
        assert_same(root.exclude(ours.action_key).to_dict(), other.exclude(ours.action_key).to_dict())


def test_resets_start_one_episode_in_the_chosen_rows():
    env, bare, mask = TorchRLEnv(Drift, 3), simulacrum.make(Drift, 3), torch.tensor([True, False, True])
    env.set_seed(1)
    root = env.reset()
    assert_same(observation(root), bare.reset(seed=1)[0])
    assert_same(observation(env.reset(root.set("_reset", mask[:, None]))), bare.reset(mask=mask)[0])
    assert_same(observation(env.reset()), bare.reset()[0])

    env = TorchRLEnv(Drift, 3).append_transform(StepCounter(2)).append_transform(DoubleToFloat())
    run = env.rollout(7, lambda td: td.set("action", torch.zeros(3, 2)), break_when_any_done=False)
    assert env.core.state_dict()["episodes"].tolist() == [3] * 3 and run["next", "reward"].dtype == torch.float32


def test_rows_left_out_of_a_step_stay_as_they_are():
    env = TorchRLEnv("leduc", 8)
    env.set_seed(0)
    run = env.rollout(20, break_when_any_done=False, break_when_all_done=True)
    state = env.core.state_dict()
    assert run["next", "done"][:, -1].all() and not run["next", "done"][:, 0].any()
    assert (state["episodes"] == 1).all() and not state["t"].any()
    env.reset()
    assert_same(env.core.state_dict(), state)


@pytest.mark.parametrize(("rules", "group"), [("leduc", ()), (Bids, ("agents",))])
def test_the_action_mask_transform_keeps_random_play_legal(rules, group):
    env = TorchRLEnv(rules, 4).append_transform(ActionMask((*group, "action"), (*group, "action_mask")))
    assert env.rollout(20, break_when_any_done=False)["next", "done"].any()


def test_misuse():
    env = TorchRLEnv("leduc", 2)
    root = env.reset()
    with pytest.raises(KeyError, match="no 'action'"):
        env.step_and_maybe_reset(root)
    with pytest.raises(ValueError, match="not legal"):
        env.step(TensorDict({"action": torch.zeros(2, dtype=torch.int64)}, [2]))
    with pytest.raises(ValueError, match=r"device|cpu"):
        env.to("meta")
    assert env.to("cpu") is env


def single_rows(rules, n, **options):
    envs = [simulacrum.make(rules, 1, first_row=row, backend="torch", **options) for row in range(n)]
    for env in envs:
        env.reset(seed=0)
    return envs


@pytest.mark.parametrize("way", ["skip", "nested skips", "stacked actions"])
@pytest.mark.parametrize("rules", ["cartpole", Drift])
def test_several_steps_at_once_stop_at_an_episodes_end(rules, way):
    transforms = {
        "skip": [FrameSkipTransform(4)],
        "nested skips": [FrameSkipTransform(2), FrameSkipTransform(2)],
        "stacked actions": [MultiAction()],
    }
    env = TransformedEnv(TorchRLEnv(rules, 6, backend="torch"), Compose(*transforms[way]))
    env.set_seed(0)
    root, rows, cut_short = env.reset(), single_rows(rules, 6), 0
    for actions in random_actions(env.core, 8):
        given = torch.stack([actions] * 4, 1) if way == "stacked actions" else actions
        td, root = env.step_and_maybe_reset(root.set("action", given))
        for row, bare in enumerate(rows):
            steps = [bare.step(actions[row, None])]
            while len(steps) < 4 and not (steps[-1].terminated | steps[-1].truncated):
                steps.append(bare.step(actions[row, None]))
            cut_short += len(steps) < 4
            last, after = steps[-1], td["next"][row : row + 1]
            rewards = [step.reward for step in steps] + [torch.zeros_like(last.reward)] * (4 - len(steps))
            if way == "nested skips":
                rewards = [sum(rewards[:2]), sum(rewards[2:])]
            assert_same(after["reward"].flatten(), torch.cat(rewards) if way == "stacked actions" else sum(rewards))
            assert_same([after["terminated"][0], after["truncated"][0]], [last.terminated, last.truncated])
            assert_same([observation(after), observation(root[row : row + 1])], [last.info["final_obs"], last.obs])
    assert cut_short


def test_frame_skip_with_rows_left_out():
    env = TorchRLEnv("cartpole", 16, backend="torch").append_transform(FrameSkipTransform(3))
    env.set_seed(0)
    run = env.rollout(
        50, lambda td: td.set("action", torch.ones(16).long()), break_when_any_done=False, break_when_all_done=True
    )
    state = env.core.state_dict()
    assert run["next", "done"][:, -1].all() and (state["episodes"] == 1).all() and not state["t"].any()


def test_frame_skip_around_worker_processes():
    workers = ParallelEnv(1, partial(TorchRLEnv, "cartpole", 2, max_steps=2, backend="torch"))
    env = TransformedEnv(workers, FrameSkipTransform(3))
    try:
        after = env.rollout(3, break_when_any_done=False)["next"]
    finally:
        env.close()
    assert after["truncated"].all() and (after["reward"] == 2).all()


def test_a_caller_may_step_on_past_an_end():
    env = TorchRLEnv("cartpole", 2, max_steps=2, backend="torch").append_transform(StepCounter())
    root = env.reset()
    ends = [env.rand_step(root.copy())["next", "done"].all().item() for _ in range(4)]
    assert ends == [False, True, False, True]


def test_the_keywords_of_reset_are_honoured_or_refused():
    env = TorchRLEnv("cartpole", 3, backend="torch").append_transform(StepCounter())
    assert_same(observation(env.reset(seed=4)), simulacrum.make("cartpole", 3, backend="torch").reset(seed=4)[0])
    with pytest.raises(ValueError, match="no option 'low'"):
        env.reset(low=0)
    with pytest.raises(TypeError, match="no parameter 'frame_skip'"):
        TorchRLEnv("cartpole", 3, frame_skip=2)
