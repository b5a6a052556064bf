from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("pettingzoo")

from pettingzoo import test as checks
from pettingzoo.utils import parallel_to_aec

from simulacrum.clients.pettingzoo import PettingZooAECEnv, PettingZooParallelEnv

from ..helpers import assert_same
from .test_common import Bids, OpenBids, Record, shared_kernels  # noqa: F401

AT_ONCE = {"bucket_brigade": {"backend": "torch", "max_steps": 5}, Bids: {}}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo.test")


@pytest.mark.parametrize("rules", AT_ONCE)
def test_parallel_checks(rules):
    make = partial(PettingZooParallelEnv, rules, **AT_ONCE[rules])
    checks.parallel_api_test(make(), 20)
    checks.parallel_seed_test(make)
    checks.api_test(parallel_to_aec(make()), 20)


def test_every_agent_sees_what_has_no_seat_axis():
    checks.parallel_api_test(env := PettingZooParallelEnv(OpenBids, backend="torch"), 20)
    seen = env.reset(seed=0)[0]
    assert all(obs in env.observation_space(agent) for agent, obs in seen.items())
    first, second = (obs["observation"] for obs in seen.values())
    assert first["total"] == second["total"] == first["own"] + second["own"]


@pytest.mark.parametrize("rules", ["connect_four", "leduc"])
def test_turn_based_checks(rules):
    checks.api_test(PettingZooAECEnv(rules), 50)
    checks.seed_test(partial(PettingZooAECEnv, rules))


@pytest.mark.parametrize("rules", AT_ONCE)
def test_parallel_equals_the_bare_env(rules):
    def stacked(observations):
        assert all(obs in env.observation_space(agent) for agent, obs in observations.items())
        return [obs["observation"] if rules is Bids else obs for obs in observations.values()]

    record, env = Record(rules, 1, 20, **AT_ONCE[rules]), PettingZooParallelEnv(rules, **AT_ONCE[rules])
    got, expected = [stacked(env.reset(seed=5)[0])], [list(record.obs(0, 0))]
    for t, step in enumerate(record.steps):
        obs, rewards, terminated, truncated, _ = env.step(
            dict(zip(env.agents, record.actions[t][0].numpy(), strict=True))
        )
        assert list(rewards.values()) == step.reward[0].tolist()
        assert (set(terminated.values()), set(truncated.values())) == (
            {step.terminated.item()},
            {step.truncated.item()},
        )
        got, expected = [*got, stacked(obs)], [*expected, list(record.final_obs(t, 0))]
        if not env.agents:
            obs = env.reset()[0]
            got, expected = [*got, stacked(obs)], [*expected, list(record.obs(t + 1, 0))]
        if rules is Bids:
            mask = np.concatenate([part for own in obs.values() for part in own["action_mask"]])
            assert_same(mask == 1, step.info["legal_mask"][0])
    assert_same(got, expected)


@pytest.mark.parametrize("rules", ["connect_four", "leduc"])
def test_turns_equal_the_bare_env_and_show_each_agent_only_its_own_views(rules):
    record, env = Record(rules, 1, 80), PettingZooAECEnv(rules)
    env.reset(seed=5)
    got, expected, seen, total = [], [], {}, 0
    for t, step in enumerate(record.steps):
        situation = record.views[t][1]
        mover, other = (env.possible_agents[int(situation["player"]) ^ x] for x in (0, 1))
        assert env.agent_selection == mover
        seen[mover] = record.obs(t, 0)
        got.append([env.last()[0], env.observe(other)])
        mask = situation["legal_mask"][0].char()
        expected.append(
            [
                {"observation": seen[mover], "action_mask": mask},
                {"observation": seen.get(other, 0 * seen[mover]), "action_mask": 0 * mask},
            ]
        )
        env.step(record.actions[t].item())
        total += step.reward[0]
        if record.done[t, 0]:
            assert env.agent_selection == env.possible_agents[step.info["final_player"]]
            got, expected = [*got, env.last()[0]["observation"]], [*expected, record.final_obs(t, 0)]
            for agent in env.agent_iter():
                assert env.last()[1:4] == (total[env.possible_agents.index(agent)], True, False)
                env.step(None)
            env.reset()
            seen, total = {}, 0
    assert_same(got, expected)


def test_an_illegal_action_costs_only_its_player():
    env = PettingZooAECEnv("connect_four", render_mode="ansi")
    env.reset()
    for _ in range(7):
        env.step(0)
    assert env.rewards == {"player_0": -1, "player_1": 0} and all(env.terminations.values())
    assert env.infos["player_0"] == {"illegal_action": True} and isinstance(env.render(), str)

    env = PettingZooParallelEnv(Bids)
    while env.reset()[0]["agent_1"]["action_mask"][0].all():
        pass
    assert env.step({"agent_0": [1, 0], "agent_1": [3, 0]})[1] == {"agent_0": 0, "agent_1": -1}
    with pytest.raises(RuntimeError, match="reset"):
        env.step({})


def test_spaces_and_misuse():
    env = PettingZooParallelEnv("bucket_brigade", num_agents=1, backend="torch")
    assert env.action_space("agent_0") == spaces.MultiDiscrete([10, 2, 2])
    env.reset()
    with pytest.raises(ValueError, match="every agent acts"):
        env.step({})
    with pytest.raises(ValueError, match="use PettingZooAECEnv"):
        PettingZooParallelEnv("leduc")
    with pytest.raises(ValueError, match="use PettingZooParallelEnv"):
        PettingZooAECEnv(Bids)
    with pytest.raises(ValueError, match="use the Gymnasium client"):
        PettingZooParallelEnv("cartpole")


@pytest.mark.parametrize(("client", "rules"), [(PettingZooAECEnv, "leduc"), (PettingZooParallelEnv, Bids)])
def test_reset_options_are_refused(client, rules):
    env = client(rules, backend="torch")
    env.reset(options={})
    with pytest.raises(ValueError, match="no option 'first_player'"):
        env.reset(options={"first_player": 1})
