"""Checkpoints, logs and several processes."""

import copy
import csv
import functools
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time

import gymnasium
import pytest
import safetensors.torch
import torch
from PIL import Image

import simulacrum
from simulacrum.learn import checkpoints, dqn, loop, ppo
from simulacrum.learn.checkpoints import Checkpoint
from simulacrum.learn.config import DQNConfig, PPOConfig
from simulacrum.learn.loading import load_policy
from simulacrum.support import archive, files

from ..helpers import ROOT, assert_same, environment, run_python
from .test_ppo import Match, quick

FILE = checkpoints.FILE_NAME
SHORT = quick(steps=20_000, episodes=16)
RUNS = {
    "a team": (ppo, Match, SHORT.replace(team="uniform,learner"), {"kind": "team"}),
    "a mixed batch": (ppo, ["mountain_car", "pendulum"], SHORT.replace(switch_every=5000), {"max_steps": 20}),
    "dqn": (dqn, "cartpole", DQNConfig(steps=9000, warmup=500, capacity=2000, episodes=16, prioritized=True), {}),
}


def interrupt_at(steps):
    """Only once: on a busy machine, the next report's signal could come late enough to count as a second Ctrl-C."""
    sent = False

    def report(progress):
        nonlocal sent
        if progress.steps >= steps and not sent:
            sent = True
            signal.raise_signal(signal.SIGINT)

    return report


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return ppo.train(Match, SHORT, run_dir=tmp_path_factory.mktemp("run"), kind="reals")


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_resumes_bit_for_bit(name, tmp_path):
    algorithm, env, config, options = RUNS[name]
    whole = algorithm.train(env, config, run_dir=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt, match=r"interrupted at step .* checkpoint"):
        algorithm.train(env, config, interrupt_at(config.steps // 2), run_dir=tmp_path / "parts", **options)
    assert 0 < Checkpoint.read(tmp_path / "parts").steps < config.steps
    with (tmp_path / "parts" / "log.csv").open("a") as log:
        log.write("999999,1")  # As a kill would leave it.
    resumed = algorithm.train(env, resume=tmp_path / "parts")

    assert (tmp_path / "parts" / FILE).read_bytes() == (tmp_path / "whole" / FILE).read_bytes()
    assert resumed.mean_return == whole.mean_return
    steps = [int(row["steps"]) for row in csv.DictReader((tmp_path / "parts" / "log.csv").read_text().splitlines())]
    assert steps == sorted(set(steps)) and steps[0] < config.steps // 2 and steps[-1] == whole.steps
    assert len(Image.open(tmp_path / "parts" / "curve.png").convert("RGB").getcolors(10**6)) > 50


def test_a_checkpoint_gives_the_policy_back(finished):
    env = simulacrum.make(Match, 7, kind="reals", backend="torch")
    obs, _ = env.reset(seed=0)
    assert_same(load_policy(finished.run_dir, env)(obs), finished.policy(obs))
    with pytest.raises(ValueError, match="trained on Match, not Cartpole"):
        load_policy(finished.run_dir, simulacrum.make("cartpole"))
    with pytest.raises(ValueError, match=r"does not fit: policy.actors"):
        load_policy(finished.run_dir, simulacrum.make(Match, backend="torch"))


def test_state_dicts_keep_the_file_formats_keys(finished):
    state = finished.policy.state_dict()
    assert list(state)[:3] == ["scaler.totals", "scaler.centre", "scaler.scale"]
    twin = copy.deepcopy(finished.policy)
    twin.obs_normaliser.mean.zero_()
    twin.load_state_dict(state)
    assert_same(twin.obs_normaliser.mean, finished.policy.obs_normaliser.mean)
    assert_same(twin.state_dict(), state)


def test_a_new_run_never_overwrites(finished, in_tmp):
    before = (finished.run_dir / FILE).read_bytes()
    with pytest.raises(FileExistsError, match="never overwrites"):
        ppo.train(Match, SHORT, run_dir=finished.run_dir, kind="reals")
    with pytest.raises(ValueError, match="hidden = 64, and cannot resume with 8"):
        ppo.train(Match, PPOConfig(hidden=8), resume=finished.run_dir)
    with files.exclusive(finished.run_dir), pytest.raises(FileExistsError, match="still going"):
        ppo.train(Match, resume=finished.run_dir)
    (in_tmp / "runs" / "match-1").mkdir(parents=True)
    (in_tmp / "copy.safetensors").write_bytes(before)
    longer = ppo.train(Match, PPOConfig(steps=30_000), resume="copy.safetensors", run_dir=loop.NEW_FOLDER)
    assert longer.run_dir.name == "match-2" and longer.steps > 30_000
    assert (finished.run_dir / FILE).read_bytes() == (in_tmp / "copy.safetensors").read_bytes() == before


def test_an_outside_env_resumes_only_with_its_options(tmp_path):
    def wrappers():
        return [functools.partial(gymnasium.wrappers.TransformReward, func=lambda reward: 100 * reward)]

    config, first = PPOConfig(steps=32, num_envs=2, horizon=8, episodes=2), wrappers()
    ppo.train("gymnasium", config, run_dir=tmp_path, id="Pendulum-v1", g=1.0, wrappers=first, max_steps=5)
    for options, message in (({}, "wrappers = .*its default"), ({"g": 2.0, "wrappers": first}, r"g = 1\.0.* 2\.0")):
        with pytest.raises(ValueError, match=message):
            ppo.train("gymnasium", PPOConfig(steps=64), resume=tmp_path, **options)
    assert ppo.train("gymnasium", PPOConfig(steps=64), resume=tmp_path, wrappers=wrappers()).steps == 64


def test_a_run_cannot_be_cut_to_before_its_checkpoint_nor_saved_in_a_file(finished):
    with pytest.raises(ValueError, match="has already made"):
        ppo.train(Match, PPOConfig(steps=5), resume=finished.run_dir)
    with pytest.raises(ValueError, match=r"log\.csv is a file"):
        ppo.train(Match, SHORT, run_dir=finished.run_dir / "log.csv" / "run")


def test_bad_files(finished, tmp_path):
    good, path = (finished.run_dir / FILE).read_bytes(), tmp_path / "file"
    archive.write(tmp_path / "newer", checkpoints.FORMAT._replace(version=99), {}, {})
    torch.save({"a": torch.ones(1)}, tmp_path / "pickle")
    contents = {
        "cut off": [b"", good[:100], good[:-1], (tmp_path / "pickle").read_bytes()],
        "damaged": [good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]],
        "not a simulacrum checkpoint": [safetensors.torch.save({"a": torch.ones(1)})],
        "version 99; this release reads versions 1 to": [(tmp_path / "newer").read_bytes()],
    }
    for message, listed in contents.items():
        for content in listed:
            path.write_bytes(content)
            with pytest.raises(ValueError, match=message):
                ppo.train(Match, resume=path)
    with pytest.raises(FileNotFoundError, match="no simulacrum checkpoint"):
        Checkpoint.read(tmp_path)


def test_a_failed_write_leaves_the_old_checkpoint(finished, tmp_path, monkeypatch):
    saved = Checkpoint.read(finished.run_dir)
    saved.write(tmp_path / FILE)

    def half(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("the disk is full")

    monkeypatch.setattr(safetensors.torch, "save_file", half)
    with pytest.raises(OSError, match="full"):
        saved.write(tmp_path / FILE)
    assert Checkpoint.read(tmp_path).steps == saved.steps and os.listdir(tmp_path) == [FILE]


class Poisoned(Match):
    def _step_impl(self, actions):
        reward, terminated = super()._step_impl(actions)
        return torch.where(self.episodes > 20, math.nan, reward.double()), terminated


@pytest.mark.parametrize("kind", ["choices", "reals"])
def test_a_diverged_run_keeps_its_last_good_checkpoint(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(loop, "_MAX_SAVING_FRACTION", math.inf)
    with pytest.raises(loop.Diverged, match=r"diverged at step .* checkpoint of step 8,192 "):
        ppo.train(Poisoned, SHORT, run_dir=tmp_path, kind=kind, backend="torch")
    assert all(x.isfinite().all() for x in Checkpoint.read(tmp_path).tensors.values())


TRAIN = ["-m", "simulacrum", "train", "cartpole", "--device", "cpu", "--episodes", "64"]


def test_torchrun(in_tmp):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = run_python(*launch, *TRAIN, "--steps", 200_000, "--num-envs", 255, "--json", cwd=in_tmp)
    (result,) = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    assert result["mean_return"] > 60 and os.listdir("runs") == ["cartpole-1"]
    saved = Checkpoint.read(result["run_dir"])
    assert_same(saved.tensors["env.seeds"], simulacrum.rng.instance_seed_torch(0, torch.arange(255)))
    assert ppo.train("cartpole", PPOConfig(steps=250_000), resume=result["run_dir"]).steps > 250_000


def test_a_killed_rank_ends_the_run_with_a_message(in_tmp):
    """With no launcher to end the survivor, as when it is on another machine."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, *TRAIN, "--steps", str(10**12), "--run-dir", "run"]
    ranks = [
        subprocess.Popen(
            command, env=environment(**group, RANK=str(rank), OMP_NUM_THREADS="1"), stderr=subprocess.PIPE, text=True
        )
        for rank in range(2)
    ]
    try:
        while not (in_tmp / "run" / "log.csv").exists() and all(rank.poll() is None for rank in ranks):
            time.sleep(0.05)
        ranks[0].kill()
        message = ranks[1].communicate(timeout=200)[1]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert ranks[1].returncode == 1 and "error: rank 1 has lost another process" in message, message
    assert Checkpoint.read("run").env == "Cartpole"


def test_a_released_checkpoint_still_opens():
    """The file is of format version 1, and must never be made again."""
    env = simulacrum.make("cartpole", 64)
    assert simulacrum.score(env, load_policy(ROOT / "tests/data/checkpoint-1.safetensors", env)).team.mean > 100
    config = PPOConfig(steps=310_000, episodes=1)
    assert ppo.train("cartpole", config, resume=ROOT / "tests/data/checkpoint-1.safetensors").steps >= 310_000
