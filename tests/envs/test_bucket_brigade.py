import gzip
import json
import os
from collections import defaultdict

import numpy as np
import pytest
import torch

import simulacrum
from simulacrum.envs.bucket_brigade import scenario_ids, scenario_names
from simulacrum.envs.bucket_brigade.rules import BucketBrigade, Slot
from simulacrum.runtime.scoring import Estimate, Lineup

from ..helpers import assert_matches_torch, assert_same, make

EVERY_TERM = dict(
    prob_house_catches_fire=0.3,
    min_nights=2,
    distance_cost_alpha=0.1,
    action_shaping_alpha=7.3,
    action_shaping_beta=-0.7,
    progress_shaping_coef=1.1,
    team_welfare_kind="team_welfare_closed_form",
    team_welfare_lambda=0.3,
    team_welfare_gamma=0.97,
    reward_other_house_survives=[0.1 * at for at in range(10)],
    penalty_other_house_burns=1 / 3,
    max_steps=6,
)
CONTINUOUS = dict(extinguish_mode="continuous", suppression_per_worker=0.4)
GAMES = {
    "default": dict(max_steps=14),
    "1 agent, 2 houses": dict(EVERY_TERM, num_agents=1, num_houses=2, **CONTINUOUS),
    "10 agents, 2 houses": dict(EVERY_TERM, num_agents=10, num_houses=2, commitment_mode="two_phase"),
    "homes and reach": dict(
        EVERY_TERM, scenario="positional_default-v1", action_validity_mode="adjacent_only", **CONTINUOUS
    ),
    "one agent's view": dict(EVERY_TERM, single_agent=True, num_houses=32, commitment_mode="two_phase"),
    "10 agents, 32 houses": dict(EVERY_TERM, num_agents=10, num_houses=32),
}
# The recordings take minutes to play in full on kernels.
EVERY_NTH = 1 if os.environ.get("SIMULACRUM_ALL_VECTORS") else 31


@pytest.mark.parametrize("name", GAMES)
def test_reference_torch_and_simd_agree(name):
    report = simulacrum.validate(
        "bucket_brigade",
        num_envs=4,
        steps=15,
        only=["invariants", "reference", "backends"],
        backends=["simd"],
        **GAMES[name],
    )
    assert " 0 truncations" not in report.passed["reference"] and "simd" in report.passed["backends"]


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("name", list(GAMES)[: None if EVERY_NTH == 1 else 4])
def test_triton_agrees(name, no_first_use_check):
    assert_matches_torch("bucket_brigade", "triton", n=5, steps=5, **GAMES[name] | {"max_steps": 2})


def test_a_ring_too_large_to_fuse_runs_on_torch():
    lists = dict.fromkeys(
        (
            "reward_own_house_survives",
            "reward_other_house_survives",
            "penalty_own_house_burns",
            "penalty_other_house_burns",
        ),
        [1] * 64,
    )
    with pytest.warns(UserWarning, match="runs unfused"):
        env = simulacrum.make("bucket_brigade", 2, num_houses=255, num_agents=64, **lists)
    env.reset(seed=0)
    assert env.backend == "torch" and env.step(env.sample_actions()).obs.shape == (2, 64, 13 + 255 + 6 * 64)


class Recorded(BucketBrigade):
    """Takes its draws from tunables."""

    def __init__(self, n, **keywords):
        super().__init__(n, **keywords)
        self.given = self.t.new_zeros((n, len(Slot), 2, self.size), dtype=torch.float32)

    def tunable_tensors(self):
        return {"given": self.given}

    def draws(self, slot):
        return self.given[:, slot].unbind(1)


def floats(bits):
    return torch.from_numpy(np.array(bits, np.uint32).view(np.float32))


@pytest.mark.parametrize("backend", ["torch", "simd"])
def test_every_recorded_reset_and_night(vectors, backend):
    recorded, by_config = (
        json.loads(gzip.decompress((vectors / "bucket-brigade-transitions.json.gz").read_bytes())),
        defaultdict(list),
    )
    for entry in (*recorded["resets"], *recorded["cases"]):
        by_config[entry["config"], "before" in entry].append(entry)
    for number, config in list(enumerate(recorded["configs"]))[:: 1 if backend == "torch" else EVERY_NTH]:
        resets, cases = by_config[number, False], by_config[number, True]
        env = make(
            Recorded, len(resets + cases), backend, max_steps=2**40, num_agents=config["num_agents"], **config["params"]
        )
        given, first = torch.zeros(env.num_envs, 3, 2, config["params"]["num_houses"]), len(resets)
        for row, reset in enumerate(resets):
            given[row, 0, 0] = torch.tensor(reset["draws"] or 0)
        for row, draws in enumerate((case["draws"] for case in cases), first):
            if draws:
                given[row, 1:] = torch.tensor(
                    [[draws["ignite"], draws["extinguish"]], [draws["spread"][::2], draws["spread"][1::2]]]
                )
        env.tune(given=given.clamp(min=0) / 2**24)
        two_phase = config["params"]["commitment_mode"] == "two_phase"
        assert_same(
            env.reset(seed=0)[0][:first, :, : -1 if two_phase else None],
            floats([x["obs"] for x in resets]),
            f"resets of config {number}",
        )

        def column(read, cases=cases, first=first):
            return [read(x) for x in (cases[:1] * first + cases)]

        before = {name: column(lambda x, name=name: x["before"][name]) for name in ("houses", "night", "progress")}
        env.reset(state={name: floats(x) if name == "progress" else torch.tensor(x) for name, x in before.items()})
        actions = torch.tensor(column(lambda x: x["actions"]))
        if two_phase:
            env.step(torch.cat([actions[..., :2], torch.tensor(column(lambda x: x["round1"]))[..., None]], -1))
        step = env.step(actions)
        obs = step.info["final_obs"][first:, :, : -1 if two_phase else None]
        got = [obs, step.reward[first:], step.terminated[first:]]
        assert_same(
            got,
            [
                floats([x["obs"] for x in cases]),
                floats([x["rewards"] for x in cases]),
                torch.tensor([x["done"] for x in cases]),
            ],
            f"config {number}",
        )
        going = ~(step.terminated | step.truncated)[first:]
        assert_same(env.state_dict()["progress"][first:][going], floats([x["after"]["progress"] for x in cases])[going])


def test_recorded_statistics(vectors):
    rows = json.loads((vectors / "bucket-brigade-statistics.json").read_bytes())["rows"]
    by_policy = {row["policy"]: row for row in rows}
    for row in rows if EVERY_NTH == 1 else by_policy.values():
        env = simulacrum.make(
            "bucket_brigade",
            4096,
            scenario=row["scenario"],
            num_agents=row["num_agents"],
            max_steps=row["max_nights"],
            **row["overrides"],
        )
        players = row["team"] if row["policy"] == "archetypes" else row["policy"]
        score, lineup, (obs, info) = simulacrum.score(env, players), Lineup(env, players), env.reset(seed=0)
        ruined, size = torch.full((4096,), -1), int(env.single_action_space.nvec[0, 0])
        while (ruined < 0).any():
            obs, _, terminated, truncated, info = env.step(lineup(obs, info))
            ruined = torch.where(
                (ruined < 0) & (terminated | truncated), (info["final_obs"][:, 0, 1 : 1 + size] == 2).sum(1), ruined
            )
        nights = score.lengths / (1 + (row["overrides"].get("commitment_mode") == "two_phase"))
        ours = [Estimate.of(nights), Estimate.of(ruined), Estimate.of(score.terminated), *score.seats]
        for got, theirs in zip(ours, [row["length"], row["ruined"], row["terminated"], *row["returns"]], strict=True):
            # Ours may see none of a rare ending, and so have no spread of its own.
            error = max(got.standard_error, theirs["se"] * (row["episodes"] / 4096) ** 0.5 * (got.standard_error == 0))
            assert abs(got.mean - theirs["mean"]) <= 5 * np.hypot(error, theirs["se"]) + 1e-6 * abs(theirs["mean"]), row


def test_two_phase_nights_take_two_steps():
    env = make("bucket_brigade", 3, "torch", commitment_mode="two_phase", max_steps=2)
    obs, _ = env.reset(seed=0)
    actions = torch.tensor([[9, 1, 1], [0, 0, 0], [3, 1, 0], [3, 0, 1]]).expand(3, 4, 3)
    steps = [env.step(actions) for _ in range(4)]
    assert obs.shape == (3, 4, 48) and [bool(x.truncated.all()) for x in steps] == [False, False, False, True]
    assert not steps[0].reward.any() and steps[1].reward.all()
    assert steps[0].obs[0, 2, 31:35].tolist() == [1, 0, 0, 1] and not steps[0].obs[..., 11:31].any()
    assert [float(x.obs[0, 0, -1]) for x in steps] == [1, 0, 1, 0]


def test_scripted_players_by_hand():
    env = make("bucket_brigade", 1, "torch")
    env.reset(seed=0, state={"houses": torch.tensor([[0, 0, 2, 0, 0, 1, 0, 1, 0, 1]])})
    assert env.scripted_actions("specialist")[0].tolist() == [[0, 0, 0], [5, 1, 1], [2, 0, 0], [7, 1, 1]]
    assert env.scripted_actions("dispatch")[0, :, 0].tolist() == [5, 7, 9, 5]
    assert set(env.scripted_actions("hero")[0, :, 0].tolist()) <= {5, 7, 9}


def test_a_mixed_team_is_scored_by_seat():
    env = make("bucket_brigade", 500, "torch", scenario="trivial_cooperation")
    score = simulacrum.score(env, ["hero", "specialist", "free_rider", "firefighter"], episodes=1000, seed=3)
    assert score.length == (13, 0) and score.seats[:2] == [(13 * 99.5, 0), (13 * 100.5, 0)]
    for estimate, works in zip(score.seats[2:], (0.02, 0.9), strict=True):
        assert estimate.standard_error == pytest.approx((13 * works * (1 - works) / 1000) ** 0.5, rel=0.15)
        assert abs(estimate.mean - 13 * (100.5 - works)) < 5 * estimate.standard_error
    with pytest.raises(ValueError, match="4 seats, and 2 players"):
        simulacrum.score(env, ["hero", "liar"])


def test_all_scenarios_can_be_made():
    assert (len(scenario_names()), len(scenario_ids())) == (18, 17)
    for name in scenario_names():
        env = make("bucket_brigade", 1, "torch", scenario=name)
        assert env.single_observation_space.contains(env.reset(seed=0)[0][0].numpy()) and env.max_steps == 1000


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(scenario="hard-v2"), "scenario.*hard"),
        (dict(prob_house_catches_fire=1.5), "prob_house_catches_fire must be from 0 to 1"),
        (dict(penalty_own_house_burns=[1, 2]), "penalty_own_house_burns.* 4"),
        (dict(num_agents=11), "num_agents"),
        (dict(houses=3), "houses.*num_houses"),
    ],
)
def test_bad_parameters(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        simulacrum.make("bucket_brigade", **keywords)


@pytest.mark.parametrize("backend", ["torch", "simd"])
def test_a_bad_action_names_its_field(backend):
    env = make("bucket_brigade", 3, backend, max_steps=14)
    env.reset(seed=0)
    actions = torch.zeros(3, 4, 3, dtype=torch.int64)
    actions[2, 1, 1] = 2
    with pytest.raises(
        ValueError, match=r"row 2: 2 is out of range for entry \[1, 1\] \(the mode\), which takes 0 to 1"
    ):
        env.step(actions)
