"""The learners on a GPU."""

import contextlib
import json
import re

import pytest
import torch
import torch.distributed as dist

import simulacrum
from simulacrum.learn import dqn, ppo
from simulacrum.learn.config import DQNConfig, PPOConfig
from simulacrum.learn.distributed import ProcessGroup

from ..emulated_gpu.machine import machine
from ..helpers import REAL_GPU, WITH_GPU, assert_same, large, no_host_waits, run_python, sized
from ..learn.games import Body, Remembering

pytestmark = pytest.mark.gpu


def small_ppo(name, process_group=None, device="cuda", **code):
    env = simulacrum.make(name, sized(1000, 8), device=device)
    process_group = process_group or ProcessGroup(env.device)
    config = PPOConfig(
        num_envs=env.num_envs * process_group.size, horizon=sized(8, 2), epochs=1, minibatches=2, hidden=8, indicators=2
    )
    learner = ppo.PPO(env, config.filled({}), process_group, **code)
    learner.start()
    return learner


def test_the_train_command(tmp_path):
    size = sized([], ["--steps", 768, "--num-envs", 64, "--horizon", 4, "--episodes", 64, "--hidden", 8])
    command = "-m", "simulacrum", "train", "forager", "--device", "cuda", "--json", *size
    done = run_python(*WITH_GPU, *command, cwd=tmp_path)
    result = json.loads(done.stdout.splitlines()[-1])
    assert (result["backend"], result["device"]) == ("triton", "cuda:0") and "falls back" not in done.stderr
    assert (tmp_path / result["run_dir"] / "checkpoint.safetensors").exists()
    if REAL_GPU:
        assert result["mean_return"] > 0.2
    else:  # Three rounds: a warm-up, and then two of a rollout's graph and an update's.
        kernels, graphs = re.search(r"ran ([\d,]+) kernels and (\d+) graphs", done.stderr).groups()
        assert result["steps"] == 768 and int(kernels.replace(",", "")) > 100 and int(graphs) == 4


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("pendulum", {}),
        ("leduc", {}),
        large("bucket_brigade", {}),
        ("leduc", {"network": "lstm", "loss": ppo.ppo_loss}),
        ("pendulum", {"network": Remembering, "loss": ppo.ppo_loss}),
        large("connect_four", {"network": "cnn"}),
    ],
)
def test_replayed_rounds_never_wait_and_equal_uncaptured_ones(name, code, no_first_use_check):
    captured, uncaptured = small_ppo(name, **code), small_ppo(name, **code)
    uncaptured.collect.capturable = uncaptured.update.capturable = False
    for number in range(3):
        uncaptured.advance()
        with no_host_waits() if number == 2 else contextlib.nullcontext():
            captured.advance()
    assert len(captured.collect.graphs) == len(captured.update.graphs) == 1 and not uncaptured.update.graphs
    assert_same(captured.state(), uncaptured.state())


def test_a_network_that_waits_for_the_gpu_runs_uncaptured(no_first_use_check):
    class Branches(Body):
        def forward(self, obs):
            return super().forward(obs if obs.abs().max() > 0 else obs + 1)

    learner = small_ppo("pendulum", network=Branches)
    for _ in range(3):
        learner.advance()
    assert not learner.collect.graphs and not learner.update.graphs and learner.diagnostics()["approx_kl"] > 0
    if not REAL_GPU:  # The emulated GPU also remembers the two waits that were tried and caught.
        assert len(machine.faults) == 2
        machine.faults.clear()


def test_a_round_equals_the_cpus_where_no_network_is_involved():
    """Networks round differently on each device. A new policy's head is near zero, so it still draws the same."""
    on_gpu, on_cpu = small_ppo("forager"), small_ppo("forager", device="cpu")
    rows = slice(8)
    assert_same(on_gpu.rollout.actions[:, rows], on_cpu.rollout.actions[:, rows])
    assert_same(on_gpu.rollout.seen["obs"][:, rows], on_cpu.rollout.seen["obs"][:, rows])


def test_collectives_stay_outside_graphs_where_the_watchdog_times_them(monkeypatch):
    def all_reduce(tensor):
        captured_collectives.append(torch.cuda.is_current_stream_capturing())
        tensor.mul_(2)  # As if the other rank had the same rows.

    captured_collectives = []
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    captured, uncaptured = (small_ppo("pendulum", ProcessGroup(torch.device("cuda", 0), size=2)) for _ in range(2))
    uncaptured.update.capturable = False
    for _ in range(3):
        counts = []
        for learner in (captured, uncaptured):
            before = len(captured_collectives)
            learner.advance()
            counts.append(len(captured_collectives) - before)
        assert counts[0] == counts[1] > 2
    assert not any(captured_collectives) and len(captured.update.graphs) == counts[0] + 1
    assert_same(captured.shared_state(), uncaptured.shared_state())


RUNS = {
    "cartpole": (ppo, "cartpole", PPOConfig(), 475),
    "pendulum": (ppo, "pendulum", PPOConfig(steps=3_000_000), -250),
    "connect_four": (ppo, "connect_four", PPOConfig(steps=5_000_000, episodes=2048), 0.7),
    "mixed": (ppo, ["cartpole", "acrobot"], PPOConfig(steps=3_000_000), 50),
    "dqn": (dqn, "cartpole", DQNConfig(steps=300_000), 100),
}


@pytest.mark.parametrize("name", ["cartpole", "pendulum", "dqn", large("connect_four"), large("mixed")])
def test_a_resumed_run_equals_an_unbroken_one(name, tmp_path, no_first_use_check):
    algorithm, env, config, _ = RUNS[name]
    config = config.replace(steps=64, num_envs=8, episodes=8, horizon=2, hidden=8)
    config = config.replace(warmup=8) if algorithm is dqn else config.replace(epochs=1, minibatches=1)
    options = {"device": "cuda", "max_steps": 3}

    def keep_a_copy(progress):
        if not (tmp_path / "early").exists():
            (tmp_path / "early").write_bytes((tmp_path / "run" / "checkpoint.safetensors").read_bytes())

    whole = algorithm.train(env, config, keep_a_copy, run_dir=tmp_path / "run", **options)
    resumed = algorithm.train(env, type(config)(), resume=tmp_path / "early", run_dir=tmp_path / "again", **options)
    assert whole.backend == "triton" and whole.steps == resumed.steps == 64
    assert_same(dict(resumed.policy.state_dict()), dict(whole.policy.state_dict()))


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", RUNS)
def test_it_learns(name):
    algorithm, env, config, at_least = RUNS[name]
    assert algorithm.train(env, config, device="cuda").mean_return >= at_least
