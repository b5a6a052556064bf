import json

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import simulacrum
from simulacrum.cli import app
from simulacrum.cli.common import make_options
from simulacrum.envs import registry

from ..helpers import ROOT, run_python


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def as_json(*arguments):
    return json.loads(command(*arguments, "--json").splitlines()[-1])


def test_help_does_not_import_torch():
    script = "import sys; sys.modules['torch'] = None; from simulacrum.cli import main; main()"
    assert "bench" in run_python("-c", script, "--help").stdout
    assert "--gae-lambda" in run_python("-c", script, "train", "--help").stdout


def test_train_help_gives_the_real_defaults():
    text = " ".join(command("train", "--help").split())
    assert "--no-scale-observations" in text and "DQN only. Size of the replay buffer" in text
    assert "8,000,000 for PPO and 2,000,000 for DQN, unless the game has its own below" in text
    assert "PPO on cartpole: --steps=1500000 --num-envs=256 --gae-lambda=0.95" in text


def test_train(in_tmp):
    result = as_json("train", "forager", "--steps", 1000, "--num-envs", 64, "--set", "step_limit=5")
    assert result["steps"] == 2048 and result["steps_per_second"] > 0 and result["episodes"] >= 4096
    assert -0.5 < result["mean_return"] < 2


def test_bench_takes_a_users_file():
    result = as_json(
        "bench",
        "tests/ported_forager.py:PortedForager",
        "--set",
        "action_space=4",
        "--num-envs",
        8,
        "--device",
        "cpu",
    )
    assert [row["backend"] for row in result["results"]] == ["simd", "torch"]
    assert all(0 < row["quartiles"][0] <= row["steps_per_second"] <= row["quartiles"][1] for row in result["results"])
    assert result["hardware"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "forrager"], "error: unknown env 'forrager'"),
        (["bench", "forager", "--set", "grid=1"], "error: grid must be"),
    ],
)
def test_errors_are_one_line(arguments, message):
    done = run_python("-m", "simulacrum", *arguments, check=False)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_settings_are_data():
    options = make_options(["gains=[0.5, 1]", "on=true", "name=__import__('os').getpid()"])
    assert options == {"gains": [0.5, 1], "on": True, "name": "__import__('os').getpid()"}
    with pytest.raises(ValueError, match="NAME=VALUE"):
        make_options(["grid"])


def test_kernel_prints_source_and_sizes():
    result = as_json("kernel", "forager")
    compile(result["source"], "kernel", "exec")
    assert "def step(" in result["source"] and "# forager.py, line" in result["source"]
    assert (result["state_bytes"], result["bytes_per_step"]) == (40, 90)
    assert "define i64 @step" in command("kernel", "cartpole", "--backend", "simd")


def test_a_new_game_validates_fuses_and_trains(tmp_path, in_tmp):
    env = as_json("new", tmp_path / "ice-walk")["env"]
    assert env.endswith("rules.py:IceWalk")
    assert "2 passed" in run_python("-m", "pytest", "-q", "ice-walk", cwd=tmp_path).stdout
    assert as_json("validate", env, "--backend", "simd")["ok"]
    result = as_json("train", env, "--steps", 300_000, "--num-envs", 256)
    assert result["backend"] == "simd" and result["mean_return"] > 0.6


def test_new_never_overwrites(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "rules.py").write_text("precious")
    with pytest.raises(FileExistsError):
        command("new", tmp_path / "mine")
    with pytest.raises(ValueError, match="starts with a letter"):
        command("new", tmp_path / "2; import os")
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["precious"]
    assert len(list(tmp_path.iterdir())) == 1


def test_watch(in_tmp):
    team = "learner,liar,hero,learner"
    trained = as_json(
        "train",
        "bucket_brigade",
        "--steps",
        1,
        "--num-envs",
        8,
        "--episodes",
        2,
        "--team",
        team,
        "--set",
        "max_steps=3",
    )
    assert sorted(path.name for path in (in_tmp / trained["run_dir"]).iterdir()) == [
        "checkpoint.safetensors",
        "config.json",
        "curve.png",
        "log.csv",
    ]
    shown = as_json("watch", "bucket_brigade", "--checkpoint", trained["run_dir"], "--gif", "team.gif", "--episodes", 2)
    assert shown["frames"] == Image.open("team.gif").n_frames == 8 and len(shown["returns"]) == 2
    with pytest.raises(ValueError, match="no policy for seat 1"):
        command("watch", "bucket_brigade", "--checkpoint", trained["run_dir"], "--team", "learner")

    last = command("watch", "connect_four", "--team", "first,centre").split("\n\n")[-2]
    assert last.endswith("step 7, return 1 / -1: over") and last.count("X") == 4 + 1
    assert "obs [" in command(
        "watch", f"{ROOT}/tests/ported_forager.py:PortedForager", "--set", "action_space=4", "--steps", 1
    )


@pytest.mark.parametrize("name", registry.GAMES)
def test_every_game_has_a_picture_that_follows_it(name):
    env, pictures = simulacrum.make(name, backend="torch"), set()
    env.reset(seed=0)
    for _ in range(3):
        pictures.add(env.picture().image(captions=False).tobytes())
        env.step(env.scripted_actions("uniform", seeds=torch.tensor([len(pictures)])))
    assert len(pictures) > 1 and "\N{UPPER HALF BLOCK}" in env.picture().text().plain
