"""No test here depends on which shape wins: timings are replaced, or ignored."""

import json
import time
import warnings

import pytest
import torch

import simulacrum
from simulacrum.backends import tunings
from simulacrum.backends.fused import FusedBackend
from simulacrum.kernels import cpu
from simulacrum.runtime.factory import KernelMaker, describe
from simulacrum.tools import autotune, timing

from ..cli.test_cli import as_json
from ..helpers import DEVICE_OF, assert_same, play, random_actions, run_python

CPU = torch.device("cpu")
GAME = "mountain_car"


@pytest.fixture(autouse=True)
def own_tunings(tmp_path, monkeypatch):
    monkeypatch.setattr(tunings, "folder", lambda: tmp_path / "tuning")


def store(n=100, **changes):
    default = KernelMaker(describe(GAME), n, "simd")({}, None)
    return tunings.save(default, n, CPU, default.tuning._replace(**changes), 1.5)


def lanes(n=100, **params):
    return simulacrum.make(GAME, n, **params)._backend.kernel.tuning.lanes


def test_the_search_follows_the_gains_and_rejects_wrong_bits(monkeypatch):
    def race(self, other):
        ours, theirs = (
            1 + (x.tuning.lanes == 16) + (x.tuning.unroll == 2) + 9 * (x.tuning.lanes == 8) for x in (self, other)
        )
        return ours / theirs, 1e6

    def miscompile(source, machine):
        eight_lanes = "<16 x i1>" not in source and "<32 x i1>" not in source
        return compile_object(source.replace("fadd", "fsub") if eight_lanes else source, machine)

    compile_object = cpu.compile_object
    monkeypatch.setattr(cpu, "compile_object", miscompile)
    monkeypatch.setattr(autotune._Contender, "_race", race)
    monkeypatch.setattr("simulacrum.backends.simd.SimdKernel.choices", {"lanes": (8, 16, 32), "unroll": (1, 2)})
    monkeypatch.setattr("simulacrum.backends.simd.SimdKernel.allows", lambda self, tuning: True)
    outcome = autotune.autotune(describe(GAME, force=0.002), 100, CPU, "simd", time.monotonic() + 600)
    assert (outcome.winner.tuning.lanes, outcome.winner.tuning.unroll, outcome.winner.speedup) == (16, 2, 3)
    rejected = [trial for trial in outcome.trials if trial.tuning.lanes == 8]
    assert outcome.finished and rejected and all("KernelMismatch" in trial.problem for trial in rejected)
    assert lanes(force=0.002) == 16


def test_a_winner_applies_to_its_kernel_and_batch_class_only():
    store(lanes=8)
    assert [lanes(64), lanes(127), lanes(128), lanes(100, gravity=0.003)] == [8, 8, 32, 32]


@pytest.mark.parametrize(
    "tuning", [(8, 2, 64, 2, 1), (16, 16, 256, 2, 2), (64, 4, 64, 1, 3), (64, 16, 16384, 2, 0)], ids=str
)
def test_every_kind_of_cpu_shape_gives_the_same_bits(tuning):
    kernel = KernelMaker(describe("forager", max_steps=3), 333, "simd")({}, cpu.CpuTuning(*tuning))
    env, eager = (
        simulacrum.Env(FusedBackend(kernel, 333, CPU, None), 0, None),
        simulacrum.make("forager", 333, backend="torch", max_steps=3),
    )
    actions = random_actions(env, 7)
    assert_same(*([each.reset(seed=0), play(each, actions), each.state_dict()] for each in (env, eager)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:40], "JSONDecodeError"),
        (lambda text: "[]", "TypeError"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "its format is 2"),
        (lambda text: text.replace('"torch": "', '"torch": "0.'), "stale"),
        (lambda text: text.replace('"lanes": 8', '"lanes": 7'), "not among the choices"),
        (lambda text: text.replace('"lanes": 8', '"lanes": "8 x i8>"'), "not among the choices"),
    ],
)
def test_a_damaged_or_stale_file_is_reported_and_ignored(damage, message):
    path = store(lanes=8)
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match=message):
        assert lanes() == 32
    assert len(as_json("autotune", "--clear")["cleared"]) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert lanes() == 32


def test_a_file_saved_by_an_editor_still_applies():
    path = store(lanes=8)
    path.write_text(path.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert lanes() == 8


def test_the_command_stores_shows_and_clears():
    result = as_json("autotune", GAME, "--num-envs", 100, "--seconds", 1, "--device", "cpu")
    assert result["winner"] in result["trials"] and result["trials"][0]["speedup"] == 1
    (entry,) = as_json("autotune", "--show")["stored"]
    assert (entry["tuning"], entry["num_envs"], entry["path"]) == (
        result["winner"]["tuning"],
        [64, 127],
        result["path"],
    )
    assert as_json("autotune", "cartpole", "--clear")["cleared"] == []
    assert len(as_json("autotune", GAME, "--clear")["cleared"]) == 1
    assert as_json("autotune", "--show")["stored"] == []


def test_it_honours_xdg_cache_home(tmp_path):
    arguments = ("-m", "simulacrum", "autotune", GAME, "--num-envs", 9, "--seconds", 1, "--json")
    printed = run_python(*arguments, XDG_CACHE_HOME=str(tmp_path)).stdout
    assert json.loads(printed.splitlines()[-1])["path"].startswith(str(tmp_path / "simulacrum" / "tuning"))


@pytest.mark.gpu
def test_gpu_shapes_cover_every_setting_and_are_used():
    device = simulacrum.runtime.factory.resolve_device(DEVICE_OF["triton"])
    default = KernelMaker(describe("forager"), 2**24, "triton")({}, None)
    offered = list(filter(default.allows, default.neighbours(default.tuning)))
    assert all(len(set(values)) > 2 for values in zip(*offered, strict=True))
    assert any(tuning.reset_lanes == tuning.block for tuning in offered)

    small = KernelMaker(describe("forager"), 70, "triton")({}, None)
    tunings.save(
        small, 70, device, tuning := small.tuning._replace(block=64, warps=2, reset_lanes=64, store_run=4), 1.1
    )
    assert simulacrum.make("forager", 70, backend="triton", device=device)._backend.kernel.tuning == tuning


GATES = """
import time, pytest

def test_plain(): pass

@pytest.mark.parametrize("cost", [1, 2], ids=["quick", "slowed"])
def test_game(gate, monkeypatch, cost):
    monkeypatch.setattr("simulacrum.tools.timing.seconds_per_call", lambda call, repeats, device: call())
    gate(lambda: cost * 0.01, lambda: 0.03, at_least=2)
"""


STORED_TIMES = """
import types, pytest
now = [0.0]

def taking(seconds):
    def call():
        now[0] += seconds
    return call

@pytest.mark.benchmark(timer=lambda: now[0])
@pytest.mark.parametrize("cost", [2**-10, 2**-7])
def test_game(gate, monkeypatch, cost):
    monkeypatch.setattr("simulacrum.tools.timing.time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    gate(taking(cost), taking(2**-5), at_least=2)
"""


def test_gates_run_only_when_asked_and_fail_at_half_speed(tmp_path):
    (tmp_path / "test_mine.py").write_text(GATES)
    command = ("-m", "pytest", "-p", "simulacrum.gates", "-q")
    assert "1 passed, 2 deselected" in run_python(*command, cwd=tmp_path).stdout
    printed = run_python(*command, "--benchmark", cwd=tmp_path, check=False).stdout
    assert "1 failed, 1 passed, 1 deselected" in printed and "too slow: 1.50 times" in printed


def test_ratios_are_taken_round_by_round():
    assert timing.speedup([1, 10, 1], [3, 30, 3]) == (3, 3, 3)


def test_a_gate_stores_the_time_of_one_call(tmp_path):
    """On a clock that only the calls move, so that --benchmark-compare is seen to follow their speed."""
    (tmp_path / "test_mine.py").write_text(STORED_TIMES)
    command = "-m", "pytest", "-p", "simulacrum.gates", "--benchmark", "--benchmark-json=out.json"
    run_python(*command, cwd=tmp_path, PYTEST_XDIST_WORKER="")  # pytest-benchmark turns itself off in a worker.
    stored = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert [x["stats"]["median"] for x in stored] == [2**-10, 2**-7]
