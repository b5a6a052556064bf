"""Values as people type them mean what they say, or are refused."""

import math

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from simulacrum.cli import app
from simulacrum.cli.common import make_options
from simulacrum.learn import ppo
from simulacrum.learn.checkpoints import Checkpoint

from ..helpers import ROOT
from ..learn.games import TINY
from .test_cli import as_json, command

SMALL = "--num-envs", 8, "--horizon", 4, "--episodes", 8, "--backend", "torch", "--set", "max_steps=3"


@pytest.mark.parametrize(
    ("env", "setting", "value"),
    [
        (None, "x=FALSE", False),
        (None, "x=NULL", None),
        (None, "x=none", "none"),
        (None, "x='off'", "off"),
        (None, "x=10M", 10_000_000),
        (None, "x=1,000", 1000),
        (None, "x=100,200", (100, 200)),
        (None, "x=1e3", 1000.0),
        (None, "x=-inf", -math.inf),
        (None, "x=easy-v1", "easy-v1"),
        (None, 'x={"a": [true, null], "b": "false"}', {"a": [True, None], "b": "false"}),
        (None, "x={'a': FALSE, 'b': (1, None)}", {"a": False, "b": (1, None)}),
        (None, "max_steps=1e3", 1000),
        ("forager", "see_berries=off", False),
        ("forager", "step_limit=1.5k", 1500),
        ("bucket_brigade", "scenario=off", "off"),
    ],
)
def test_set_means_what_it_says(env, setting, value):
    (parsed,) = make_options([setting], env).values()
    assert parsed == value and type(parsed) is type(value)


@pytest.mark.parametrize(
    ("env", "setting"),
    [(None, "x=no"), (None, "x={a: 1}"), (None, "x=[1, 2"), ("forager", "see_berries=flase"), ("forager", "grid=10m")],
)
def test_an_unclear_value_is_refused(env, setting):
    with pytest.raises(ValueError, match="--set"):
        make_options([setting], env)


def test_counts_and_short_names(tmp_path):
    command("train", "cartpole", "--steps", "0.064k", "--seed", "1e1", "--lr", 0.25, "--run-dir", tmp_path, *SMALL)
    config = Checkpoint.read(tmp_path).config
    assert (config.steps, config.seed, config.learning_rate) == (64, 10, 0.25)
    for arguments, message in ((["--steps", "1.5"], "not a whole number"), (["--gama", "1"], "--gamma")):
        result = CliRunner().invoke(app, ["train", "cartpole", *arguments])
        assert result.exit_code == 2 and message in result.output


def test_watch_plays_the_game_that_was_trained_on_or_says_what_it_lacks(tmp_path):
    ppo.train("forager", TINY, run_dir=tmp_path / "scalar", step_limit=np.int64(2), backend="torch")
    assert as_json("watch", "forager", "--checkpoint", tmp_path / "scalar")["frames"] == 3

    game = f"{ROOT}/tests/cli/prizes.py:Prizes"
    options = {"backend": "torch", "before_round": lambda env, steps: env.tune(prize=5)}
    ppo.train(game, TINY, run_dir=tmp_path / "tuned", **options)
    assert as_json("watch", game, "--checkpoint", tmp_path / "tuned")["returns"] == [20]
    ppo.train(game, TINY, run_dir=tmp_path / "tensor", prize=torch.tensor(1.0), backend="torch")
    with pytest.raises(ValueError, match="Give it with --set prize="):
        command("watch", game, "--checkpoint", tmp_path / "tensor")


def test_watch_takes_one_member_of_a_mixed_run(tmp_path):
    command(
        "train",
        "cartpole",
        "forager",
        "--set",
        'forager={"see_berries": true}',
        "--steps",
        1,
        "--run-dir",
        tmp_path,
        *SMALL,
    )
    assert as_json("watch", "cartpole", "--checkpoint", tmp_path)["returns"] == [3]
