"""The GPU check's own code runs. Nothing here depends on how long anything takes."""

import json
import subprocess

import pytest
import torch

from perf import gpu_check, gpu_speeds
from perf.comparisons import COMPARISONS
from simulacrum.learn.config import PPOConfig
from simulacrum.tools import timing

TINY = PPOConfig(num_envs=8, horizon=2, steps=48, epochs=1, minibatches=1, episodes=8, hidden=8)


@pytest.mark.gpu
@pytest.mark.large
class TestTimings:
    @pytest.fixture(autouse=True)
    def briefly(self, monkeypatch):
        monkeypatch.setattr(timing, "SETTLING_STEPS", 2)
        threads = torch.get_num_threads()
        yield
        torch.set_num_threads(threads)

    @pytest.mark.parametrize("rules", ["forager", "leduc"])
    def test_stepping(self, rules):
        figures = gpu_speeds.stepping(rules, [4], rounds=1)["by_num_envs"][4]
        assert list(figures) == ["step", "step with out", "step in a graph", "copy"]
        assert all(way["steps_per_second"] > 0 for way in figures.values())

    @pytest.mark.parametrize("start", ["forager-vs-copy-gpu", "forager-generated", "legal-pack-vs", "legal-sample-"])
    def test_gates(self, start):
        for gate in (gate for gate in COMPARISONS if gate.name.startswith(start)):
            ratio = gpu_speeds.gate_ratio(gate._replace(device="cuda", n=4), rounds=1)["ratio"]
        assert ratio["median"] > 0

    def test_tuning(self):
        assert json.loads(json.dumps(gpu_speeds.tuning(4, seconds=1)))["winner_over_default"] >= 1

    def test_training(self):
        assert gpu_speeds.training(TINY)["backend"] == "triton"
        assert gpu_speeds.training_profile(TINY)["microseconds"]


def test_a_crash_or_a_failure_hides_no_other_test(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "def test_crashes(): os._exit(1)\n"
        "def test_fails(): assert False, 'our words'\n"
        "def test_skips(): pytest.skip()\n"
        "def test_passes(): pass\n"
    )
    results = {x["check"].split()[-1]: x for x in gpu_check.run_tests([str(tmp_path)], seconds=300)}
    statuses = {name: result["status"] for name, result in results.items()}
    assert statuses == dict(test_crashes="failed", test_fails="failed", test_skips="skipped", test_passes="passed")
    assert "our words" in results["test_fails"]["error"]


def test_a_crash_or_a_failure_hides_no_other_timing(monkeypatch):
    def worker(command, **options):
        printed = []
        for name in command[command.index("--worker") + 1 :]:
            if name == "hangs":
                raise subprocess.TimeoutExpired(command, 1, b"\n".join(printed))
            if name != "crashes":
                printed.append(json.dumps({"check": name, "status": name}).encode())
            if name != "passed":
                break
        return subprocess.CompletedProcess(command, 0, b"\n".join(printed), b"last words")

    monkeypatch.setattr(subprocess, "run", worker)
    results = gpu_check.run_timings(["passed", "crashes", "failed", "passed", "hangs", "passed"], float("inf"))
    assert [x["status"] for x in results] == ["passed", "failed", "failed", "passed", "out of time", "out of time"]
    assert results[1]["error"] == "last words"
