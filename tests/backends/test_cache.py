"""The check before first use, and the cache that follows it."""

import os
import subprocess
import sys

import pytest
import torch

import simulacrum
from simulacrum.backends import fused
from simulacrum.kernels import cpu
from simulacrum.support import cache

from ..helpers import ROOT, run_python

GAME = """
import torch
from gymnasium.spaces import Discrete
from simulacrum import BatchedEnv

PAY = {pay}
TABLE = torch.arange(100.0).square() * {table}

def bonus(x):
    return x * {helper}

class Game(BatchedEnv):
    action_space = Discrete(2)
    def _reset_instances(self, mask): pass
    def _step_impl(self, actions): return bonus(TABLE[self.t + 50 * actions] + PAY), self.t == 9
    def observe(self): return self.t[:, None]
    def state_tensors(self): return {{}}
"""


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An empty cache, and the list of all that is compiled."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fused, "_checked", set())
    sources, compile_object = [], cpu.compile_object
    monkeypatch.setattr(
        cpu,
        "compile_object",
        lambda source, *rest: (sources.append(source), compile_object(source, *rest))[1],
    )
    return sources


def reward(path, pay=1, table=1, helper=1):
    path.write_text(GAME.format(pay=pay, table=table, helper=helper))
    env = simulacrum.make(f"{path}:Game", backend="simd")
    env.reset()
    return env.step(torch.ones(1, dtype=torch.int64)).reward.item()


def test_an_edit_is_never_served_the_old_kernel(compiles, tmp_path):
    path = tmp_path / "game.py"
    assert [reward(path), reward(path, pay=2), reward(path, table=2), reward(path, helper=2)] == [
        2501,
        2502,
        5001,
        5002,
    ]
    assert reward(path) == 2501
    assert len(compiles) == 4


def test_a_damaged_entry_is_rebuilt(compiles, tmp_path):
    reward(tmp_path / "game.py")
    (entry,) = (cache.folder() / "kernels").iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"", whole[:-9] + b"123456789"):
        entry.write_bytes(damaged)
        fused._checked.clear()
        assert reward(tmp_path / "game.py") == 2501
        assert entry.read_bytes() == whole
    assert len(compiles) == 4


def test_a_cache_that_cannot_be_written_only_costs_time(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert reward(tmp_path / "game.py") == 2501


def test_two_processes_at_once(compiles):
    script = "import simulacrum; env = simulacrum.make('forager', 9); print(env.reset(seed=0)[0].sum().item())"
    runs = [
        subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, env=os.environ, stdout=subprocess.PIPE)
        for _ in range(2)
    ]
    printed = [float(run.communicate(timeout=300)[0]) for run in runs]
    assert printed == [simulacrum.make("forager", 9).reset(seed=0)[0].sum().item()] * 2
    assert len(list((cache.folder() / "kernels").iterdir())) == 1
    assert not compiles


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("fsub", "fadd"), ("splat (i8 80)", "splat (i8 81)"), ("urem <", "and <")],
)
def test_a_miscompiled_kernel_is_refused_and_not_cached(compiles, monkeypatch, right, wrong):
    """The faults are in the step, in the rarely reached limit, and in the reset."""
    compile_object = cpu.compile_object

    def miscompile(source, machine):
        assert right in source
        return compile_object(source.replace(right, wrong), machine)

    monkeypatch.setattr(cpu, "compile_object", miscompile)
    with pytest.raises(simulacrum.KernelMismatch, match="differs from its torch rules"):
        simulacrum.make("forager", 4)
    assert not list(cache.folder().glob("kernels/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's mmap flags")
def test_loads_in_a_fragmented_address_space():
    script = """
import mmap, simulacrum
kept = []
for _ in range(12):
    holes = []
    for _ in range(20):
        holes.append(mmap.mmap(-1, 4096))
        kept.append(mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0))
    for hole in holes[::3]:
        hole.close()
    kept += [holes, simulacrum.make("pendulum", 8)]
print(kept[-1].reset(seed=0)[0].shape[1])
"""
    assert run_python("-c", script).stdout == "3\n"
