import gzip
import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from simulacrum import rng
from simulacrum.envs.bucket_brigade.scenarios import parameters, scenario_ids, scenario_names
from simulacrum.reference.bucket_brigade import BucketBrigadeReference

from ..helpers import run_python

PER_AGENT = (
    "reward_own_house_survives",
    "reward_other_house_survives",
    "penalty_own_house_burns",
    "penalty_other_house_burns",
)
RESTING = [[0, 0, 0]] * 4


class Replay(BucketBrigadeReference):
    """Takes its draws from a recording, and fails if it wants one that the original did not take."""

    def recorded(self, name, position):
        assert self.draws[name][position] >= 0
        return self.any_value(name, position)

    def any_value(self, name, position):
        return np.float32(self.draws[name][position] / 2**24)

    def reset_draw(self, h):
        return self.recorded("reset", h)

    def ignite_draw(self, night, h):
        return self.recorded("ignite", h)

    def extinguish_draw(self, night, h):
        return self.recorded("extinguish", h)

    def spread_draws(self, night, h):
        # An unused -1 lies below every threshold, so reading one would light a house.
        return self.any_value("spread", 2 * h), self.any_value("spread", 2 * h + 1)


def bits(values):
    array = np.asarray(values)
    assert array.dtype == np.float32
    return array.view(np.uint32).tolist()


def rounded(value):
    if isinstance(value, list):
        return tuple(map(rounded, value))
    return float(np.float32(value)) if isinstance(value, float) else value


def started(houses, **params):
    game = BucketBrigadeReference(num_houses=len(houses), prob_house_catches_fire=0, **params)
    game.state = replace(game.reset(0), houses=houses)
    return game


def recorded_game(config, draws):
    game = (Replay if draws else BucketBrigadeReference)(num_agents=config["num_agents"], **config["params"])
    game.draws = draws
    return game


def recorded_obs(game, rows):
    """The original has no entry for the phase."""
    return [[*row, 0] for row in rows] if game.two_phase else rows


@pytest.fixture
def recording(vectors):
    return json.loads(gzip.decompress((vectors / "bucket-brigade-transitions.json.gz").read_bytes()))


def test_recorded_resets(recording):
    for number, case in enumerate(recording["resets"]):
        game = recorded_game(recording["configs"][case["config"]], case["draws"] and {"reset": case["draws"]})
        state = game.reset(number)
        assert list(state.houses) == case["houses"], number
        assert bits(game.observe(state)) == recorded_obs(game, case["obs"]), number


def test_recorded_transitions(recording):
    for number, case in enumerate(recording["cases"]):
        config, before = recording["configs"][case["config"]], case["before"]
        game = recorded_game(config, case["draws"])
        game.seed_episode(number)
        game.state = game.from_json(
            {
                **before,
                "progress": np.array(before["progress"], np.uint32).view(np.float32).tolist(),
                "last_actions": [[0, 0, 0]] * game.num_agents,
                "round1": [0] * game.num_agents,
                "phase": 0,
                "t": 0,
            }
        )
        if game.two_phase:
            game.step([[0, 0, signal] for signal in case["round1"]])
        state, rewards, terminated, _ = game.step(case["actions"])

        after = {"houses": list(state.houses), "progress": bits(state.progress), "night": state.night}
        assert (after, bits(rewards), terminated) == (case["after"], case["rewards"], case["done"]), number
        assert bits(game.observe(state)) == recorded_obs(game, case["obs"]), number


def test_recorded_scenarios(vectors):
    recorded = json.loads((vectors / "bucket-brigade-scenarios.json").read_text())
    assert (scenario_names(), scenario_ids()) == (list(recorded["scenarios"]), list(recorded["ids"]))
    for name, params in recorded["scenarios"].items():
        assert asdict(parameters(name)) == {"num_agents": 4} | {key: rounded(value) for key, value in params.items()}
    for versioned, meaning in recorded["ids"].items():
        assert parameters(versioned) == parameters(meaning["scenario"], meaning["num_agents"])


def test_each_word_holds_two_draws():
    game = BucketBrigadeReference()
    game.reset(7, 2)

    def halves(step, slot):
        word = rng.draw_bits(game.key, step, slot).to_bytes(8, "big")
        return int.from_bytes(word[:3], "big") / 2**24, int.from_bytes(word[3:6], "big") / 2**24

    assert game.reset_draw(3) == halves(3, 0)[0]
    assert (game.ignite_draw(5, 3), game.extinguish_draw(5, 3)) == halves(53, 1)
    assert game.spread_draws(5, 3) == halves(53, 2)


@pytest.mark.parametrize(("commitment", "steps"), [("simultaneous", 13), ("two_phase", 26)])
def test_a_town_without_fire_lasts_one_night_more_than_min_nights(commitment, steps):
    game = BucketBrigadeReference(scenario="trivial_cooperation-v1", commitment_mode=commitment)
    game.reset(0)
    _, rewards, ends, _ = zip(*(game.step(RESTING) for _ in range(steps)), strict=True)
    assert ends == (False,) * (steps - 1) + (True,)
    assert sum(rewards).tolist() == [13 * 100.5] * 4
    assert (game.time_elapsed(game.state), game.state.t) == (13, steps)


def test_a_fought_fire_is_saved_and_a_neglected_one_is_ruined():
    game = started((1, 1, 0, 0), num_agents=2, prob_solo_agent_extinguishes_fire=1)
    state, rewards, terminated, _ = game.step([[0, 0, 1], [0, 1, 0]])
    assert (state.houses, terminated) == ((0, 2, 0, 0), False)
    assert rewards.tolist() == [0.5 + 20 + 50, -0.5 - 40 + 50]
    assert game.observe(state)[1].tolist() == [
        *(1, 0, 2, 0, 0),
        *(1, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0),
        *(0.25, 1, 100, 100, 0.5, 0, 12, 2, 20, 0, 40, 0),
    ]


def test_a_continuous_fire_spreads_one_house_a_night():
    game = started((1, 0, 0, 0, 0, 0), scenario="default_continuous", num_agents=1, prob_fire_spreads_to_neighbor=1)
    state = game.step([[0, 1, 1]])[0]
    assert (state.houses, state.progress[0]) == ((1, 1, 0, 0, 0, 1), 0.5)
    # House 0 is put out, and its neighbours light it again.
    state = game.step([[0, 1, 1]])[0]
    assert (state.houses, state.progress[0]) == ((1, 1, 1, 0, 1, 1), 0)


def test_a_target_out_of_reach_becomes_home():
    game = started((0,) * 10, scenario="positional_default", action_validity_mode="adjacent_only")
    state = game.step([[9, 1, 0], [5, 1, 1], [0, 0, 1], [8, 0, 0]])[0]
    assert state.last_actions == ((9, 1, 0), (3, 1, 1), (5, 0, 1), (8, 0, 0))


def test_the_signalling_step_only_shows_the_signals():
    game = started((1, 0, 0), num_agents=2, commitment_mode="two_phase", min_nights=0)
    before = game.state
    state, rewards, terminated, _ = game.step([[2, 1, 0], [1, 0, 1]])
    assert state == replace(before, round1=(0, 1), phase=1, t=1)
    assert (bits(rewards), terminated) == ([0, 0], False)
    obs = game.observe(state)
    assert (obs.shape, obs[0, 14:16].tolist(), obs[:, -1].tolist()) == ((2, 29), [0, 1], [1, 1])

    state = game.step([[0, 0, 1], [0, 0, 0]])[0]
    assert (state.round1, state.phase, state.night) == ((0, 1), 0, 1)


def test_a_single_agent_plays_for_all():
    single, team = BucketBrigadeReference(scenario="hard", single_agent=True), BucketBrigadeReference(scenario="hard")
    assert single.reset(3) == team.reset(3)
    for house, mode, signal in [(0, 0, 1), (9, 1, 0), (4, 1, 1)]:
        state, reward, _, _ = single.step(4 * house + 2 * mode + signal)
        team_state, rewards, _, _ = team.step([[house, mode, signal]] * 4)
        assert state == team_state == team.from_json(json.loads(json.dumps(single.to_json(state))))
        assert (bits(reward), bits(single.observe(state))) == (bits(rewards)[0], bits(team.observe(state))[0])


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_lists_may_be_arrays(kind):
    params = parameters(num_agents=2, reward_own_house_survives=kind([0.1, 2, 3]), agent_home_positions=kind([9, 0]))
    assert params.reward_own_house_survives == (float(np.float32(0.1)), 2, 3)
    assert params.agent_home_positions == (9, 0)


@pytest.mark.parametrize("number", [3, 3.0, np.float32(3), torch.tensor(3)])
def test_a_number_means_ten_copies(number):
    assert parameters(num_agents=2, penalty_other_house_burns=number).penalty_other_house_burns == (3.0,) * 10


def test_more_than_ten_agents_need_lists():
    assert parameters(num_agents=255, **dict.fromkeys(PER_AGENT, [1] * 255)).num_agents == 255


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (dict(scenario="calm"), ValueError, "unknown scenario 'calm'.* rest_trap,.* rest_trap-v1"),
        (dict(scenario="default-v2"), ValueError, "unknown scenario"),
        (dict(scenario="default_continuous-v1"), ValueError, "unknown scenario"),
        (dict(scenario=["default"]), TypeError, "scenario must be a name or an id"),
        (dict(houses=3), TypeError, "unknown parameter 'houses'.* num_houses"),
        (dict(prob_house_catches_fire=1.5), ValueError, "prob_house_catches_fire must be from 0 to 1"),
        (dict(prob_fire_spreads_to_neighbor=-0.1), ValueError, "prob_fire_spreads_to_neighbor must be from 0 to 1"),
        (dict(prob_solo_agent_extinguishes_fire=float("nan")), ValueError, "extinguishes_fire must be finite"),
        (dict(reward_rest=1e39), ValueError, "reward_rest must be finite"),
        (dict(reward_rest=True), TypeError, "reward_rest must be a number"),
        (dict(reward_rest=[1, 2, 3, 4]), TypeError, "reward_rest must be a number"),
        (dict(penalty_own_house_burns=True), TypeError, "penalty_own_house_burns must be a number"),
        (dict(penalty_own_house_burns="1234"), TypeError, "penalty_own_house_burns must be a number or a list"),
        (dict(penalty_own_house_burns=[1, 2, 3]), ValueError, "own_house_burns must have at least num_agents = 4"),
        (dict(penalty_own_house_burns=[1, 2, 3, np.nan]), ValueError, r"own_house_burns\[3\] must be finite"),
        (dict(penalty_own_house_burns=torch.ones(4, 2)), TypeError, r"own_house_burns\[0\] must be a number"),
        (dict(penalty_own_house_burns=np.ones(4, bool)), TypeError, r"own_house_burns\[0\] must be a number"),
        (dict(num_agents=11), ValueError, "reward_own_house_survives .* at most 10 agents"),
        (dict(num_agents=0), ValueError, "num_agents must be at least 1"),
        (dict(num_agents=256), ValueError, "num_agents must be at most 255"),
        (dict(num_agents=True), TypeError, "num_agents must be an integer"),
        (dict(num_houses=1), ValueError, "num_houses must be at least 2"),
        (dict(num_houses=256), ValueError, "num_houses must be at most 255"),
        (dict(num_houses=torch.tensor(4.0)), TypeError, "num_houses must be an integer"),
        (dict(min_nights=-1), ValueError, "min_nights must be at least 0"),
        (dict(scenario="positional_default", num_agents=3), ValueError, "positions must be empty or have num_agents"),
        (dict(scenario="positional_default", num_houses=8), ValueError, r"positions\[3\] must be at most 7"),
        (dict(agent_home_positions=[0, 1, 2, -1]), ValueError, r"positions\[3\] must be at least 0"),
        (dict(agent_home_positions=[0, 1, 2, 3.0]), TypeError, r"positions\[3\] must be an integer"),
        (dict(agent_home_positions=3), TypeError, "agent_home_positions must be a list"),
        (dict(extinguish_mode="foam"), ValueError, "extinguish_mode must be 'bernoulli' or 'continuous'"),
        (dict(team_welfare_kind=None), ValueError, "team_welfare_kind must be 'none' or"),
    ],
)
def test_bad_parameters_are_named(given, error, message):
    with pytest.raises(error, match=message):
        parameters(**given)


def test_scenarios_need_no_torch():
    code = "import sys, simulacrum.envs.bucket_brigade.scenarios; assert 'torch' not in sys.modules"
    assert run_python("-c", code).returncode == 0
