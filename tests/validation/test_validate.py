"""`validate` on a small game, first as it should be and then with a fault planted in it."""

import json
import shlex

import pytest
import torch

import simulacrum
from simulacrum import ValidationError
from simulacrum.envs import registry

from ..helpers import run_python

GAME = """
import numpy as np
import torch
from gymnasium.spaces import Discrete
from simulacrum import BatchedEnv, ReferenceEnv, invariant, rng

FEES = (0.1, 1e-9, 0.7)


class Trek(BatchedEnv):
    action_space = Discrete(3)

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.x, self.load, self.streak = torch.zeros(n), torch.zeros(n, 3), self.t.clone()

    def _reset_instances(self, mask):
        self.x[mask] = 0
        self.streak[mask] = 0
        self.load[mask] = rng.draw_uniform32_torch(self.keys[:, None], 0, 0, torch.arange(3))[mask]

    def _step_impl(self, actions):
        self.x = (self.x + (actions - 1) * 0.01).clamp(min=-40.0)
        self.streak = torch.where(actions == 2, self.streak + 1, 0).clamp(max=700)
        fee = (self.load * torch.tensor(FEES)).sum(1)
        tired = rng.draw_bernoulli_torch(self.keys, self.t, 1, 0.05)
        return -fee, tired | (self.x * self.x > 2500) | (self.t + 1 == 900)

    def observe(self):
        return self.x[:, None]

    def state_tensors(self):
        return {"x": self.x, "load": self.load, "streak": self.streak}

    @invariant("counter")
    def _counter(self):
        return self.t <= 900


class TrekReference(ReferenceEnv):
    def reset(self, seed, episode=0):
        self.seed_episode(seed, episode)
        self.state = dict(x=0.0, load=[rng.draw_uniform32(self.key, 0, 0, k) for k in range(3)], streak=0, t=0)
        return self.state

    def step(self, action):
        old, f = self.state, np.float32
        x = max(f(old["x"]) + f(action - 1) * f(0.01), f(-40))
        streak = min(old["streak"] + 1, 700) if action == 2 else 0
        fee = f(0)
        for weight, rate in zip(old["load"], FEES):
            fee += f(weight) * f(rate)
        self.state = dict(old, x=x, streak=streak, t=old["t"] + 1)
        over = rng.draw_bernoulli(self.key, old["t"], 1, 0.05) or x * x > 2500 or self.state["t"] == 900
        return self.state, -fee, over, {}

    def observe(self, state):
        return np.float32([state["x"]])

    def to_json(self, state):
        return state

    def from_json(self, obj):
        return obj
""".replace("1e-9", "0.37")

# What is replaced by what, and the check and the field that must show it.
FAULTS = {
    "a removed time limit": (" | (self.t + 1 == 900)", "", "reference", "terminated"),
    "a moved float bound": ("self.x * self.x > 2500", "self.x * self.x > 2500.5", "reference", "terminated"),
    "a moved clamp": ("min=-40.0", "min=-41.0", "reference", "final_obs[0]"),
    "a moved integer bound": ("max=700", "max=701", "reference", "state.streak"),
    "a leak between rows": ("(actions - 1) * 0.01", "(actions.roll(1) - 1) * 0.01", "independence", "obs[0]"),
    "a field left out of reset": ("        self.streak[mask] = 0\n", "", "reference", "state.streak"),
    "a reordered float sum": (
        "torch.tensor(FEES)).sum(1)",
        "torch.tensor(FEES)).flip(1).sum(1)",
        "reference",
        "reward",
    ),
}


def write(tmp_path, right="", wrong=""):
    assert right in GAME
    (tmp_path / "trek game.py").write_text(GAME.replace(right, wrong, 1))
    return f"{tmp_path / 'trek game.py'}:Trek"


def validate(env, **options):
    return simulacrum.validate(env, steps=60, backends=["simd"], **options)


def test_a_right_game_passes_with_every_condition_seen(tmp_path):
    report = validate(write(tmp_path))
    assert list(report.passed) == ["invariants", "reference", "backends", "independence", "resume"]
    assert report.conditions == 6 and not report.never_seen


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_are_caught(name, tmp_path):
    right, wrong, check, field = FAULTS[name]
    with pytest.raises(ValidationError) as caught:
        validate(write(tmp_path, right, wrong), only=[check])
    (failure,) = caught.value.report.failures
    assert (failure.check, failure.field) == (check, field)
    assert failure.seed is not None and failure.step >= 1 and failure.got != failure.expected


def test_the_printed_command_reproduces_the_failure(tmp_path):
    with pytest.raises(ValidationError) as caught:
        validate(write(tmp_path, *FAULTS["a removed time limit"][:2]), seed=5)
    failure = caught.value.report.failures[0]
    done = run_python("-m", *shlex.split(failure.command), "--json", check=False)
    (again,) = json.loads(done.stdout.splitlines()[-1])["failures"]
    assert done.returncode == 1 and failure.state["t"] == 899
    assert [again[key] for key in ("seed", "step", "field", "state")] == [failure.seed, 1, failure.field, failure.state]


def test_a_lost_max_steps_is_caught(tmp_path):
    with pytest.raises(ValidationError, match="truncated: got 0, expected 1"):
        validate(write(tmp_path, "(ReferenceEnv):\n", "(ReferenceEnv):\n    max_steps = 777\n"), only=["reference"])


def test_a_broken_invariant_is_caught(tmp_path):
    with pytest.raises(ValidationError, match="invariant 'counter' is false"):
        validate(write(tmp_path, "self.t <= 900", "self.t <= 9"))


def test_hidden_state_is_named(tmp_path):
    with pytest.raises(ValidationError, match=r"FAILED  resume: .*'x'") as caught:
        validate(write(tmp_path, '"x": self.x, ', ""), only=["reference", "resume"])
    assert "its to_json has 'x', which state_tensors lacks" in str(caught.value)


def test_computed_state_is_compared_as_it_is_listed(tmp_path):
    def game(sign):
        text = GAME.replace('"streak": self.streak}', '"minus": -self.streak}')
        to_json = f"{{'minus': {sign}state['streak'], **{{k: state[k] for k in ('x', 'load', 't')}}}}"
        text = text.replace("return state\n", f"return {to_json}\n")
        (tmp_path / "listed.py").write_text(text.replace("return obj\n", "return dict(obj, streak=-obj['minus'])\n"))
        return f"{tmp_path / 'listed.py'}:Trek"

    assert not validate(game("-"), only=["reference"]).notes
    with pytest.raises(ValidationError, match=r"state\.minus"):
        validate(game(""), only=["reference"])


def test_a_python_float_reward_is_told_from_a_wrong_one(tmp_path):
    with pytest.raises(ValidationError, match="has float64 where they have float32"):
        validate(write(tmp_path, "self.state, -fee,", "self.state, -float(str(fee)),"), only=["reference"])
    with pytest.raises(ValidationError, match="differ from the reference\n"):
        validate(write(tmp_path, "self.state, -fee,", "self.state, float(fee),"), only=["reference"])


def test_a_condition_never_seen_both_ways_is_reported(tmp_path):
    env = write(tmp_path, "return -fee, tired |", "return -fee, (self.x.abs() < -1) | tired |")
    (condition,) = validate(env, only=["reference"]).never_seen
    assert "trek game.py:27: never true" in condition and "self.x.abs() < -1" in condition


def test_scripted_policies_are_played(tmp_path):
    seen = []
    validate(
        write(tmp_path), only=["reference"], policies={"east": lambda obs: seen.append(obs) or torch.full((16,), 2)}
    )
    assert len(seen) == 60 and torch.stack(seen).min() >= 0


@pytest.mark.parametrize("name", registry.GAMES)
def test_built_in_games(name):
    rare = name in ("bucket_brigade", "connect_four")  # A short run sees no thousandth night, and no drawn game.
    report = simulacrum.validate(name, steps=40, num_envs=4, backends=["simd"] if rare or name == "acrobot" else None)
    assert "reference" in report.passed and "simd" in report.passed["backends"]
    assert rare or not report.never_seen


def test_a_record_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match=r"recording 1000000000 steps of 1,000 rows needs at least"):
        simulacrum.validate("cartpole", num_envs=1000, steps=10**9)
