import functools
import os
from unittest import mock

import pytest
import torch

from simulacrum import legal
from simulacrum.kernels.cpu import openmp, threads
from simulacrum.learn.native import NativeMLP
from simulacrum.learn.networks import MLP

from ..fuser.test_fuser import game, rows
from ..games.coins import Coins
from ..helpers import assert_same, make, play, random_actions, run_python


@pytest.fixture(autouse=True)
def restore_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.fixture(autouse=True)
def governor(monkeypatch):
    """One that never pauses, so that these tests use threads however busy the machine is."""
    monkeypatch.setattr(threads, "governor", mock.Mock(**{"is_paused.return_value": False}))
    return threads.governor


def threaded(rules, n, **options):
    env = make(rules, n, "simd", **options)
    if not openmp.addresses():
        pytest.skip("this torch has no OpenMP pool")
    assert env._backend.launcher.max_threads >= 5
    return env


@pytest.mark.parametrize(("rules", "n"), [("forager", 20_011), (Coins, 2_501)])
def test_the_same_bits_at_any_thread_count(rules, n):
    env, runs = threaded(rules, n, max_steps=4), []
    for count in (1, 2, 3, 5):
        torch.set_num_threads(count)
        first = env.reset(seed=0)
        steps = play(env, random_actions(env, 6))
        runs.append([first, steps, env.reset(mask=torch.arange(n) % 3 == 0), env.state_dict()])
    for run in runs[1:]:
        assert_same(run, runs[0])


def test_a_bad_action_in_the_last_thread_stops_the_first():
    env = threaded("forager", 20_011)
    torch.set_num_threads(4)
    env.reset(seed=0)
    before, actions = env.state_dict(), torch.zeros(20_011, dtype=torch.int64)
    actions[-1] = 4
    with pytest.raises(ValueError, match="row 20010"):
        env.step(actions)
    assert_same(env.state_dict(), before)


def test_the_first_faulty_row_is_named():
    env = threaded(game(lambda self, actions: self.x[rows(self), 2 * actions]), 100_000)
    torch.set_num_threads(4)
    env.reset(seed=0)
    with pytest.raises(IndexError, match=r"\(row 40000\)"):
        env.step((torch.arange(100_000) >= 40_000) * 2)


def test_a_small_batch_wakes_no_thread():
    assert make("forager", 1000, "simd")._backend.launcher.max_threads == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_steps_on():
    script = """
import os, signal, torch, simulacrum
torch.set_num_threads(2)
env, actions = simulacrum.make("forager", 50_000), torch.ones(50_000, dtype=torch.int64)
env.reset(seed=0), env.step(actions)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
signal.alarm(60)
print(env.step(actions).obs.numpy().sum(), flush=True)
"""
    child, parent = run_python("-c", script).stdout.split()
    assert child == parent


class TestGovernor:
    """On a clock of its own, so that nothing here depends on the machine."""

    ALONE, IDLE, STALLED = 100e-6, 55e-6, 7e-3  # A call's seconds on one thread, and on two.

    def speedup(self, seconds_on_two):
        """Over one thread, for 100,000 calls. `seconds_on_two` takes a call's number."""
        now = 0.0
        governor = threads.Governor(lambda: now)
        for call in range(100_000):
            if governor.is_paused():
                now += self.ALONE
            else:
                now += seconds_on_two(call)
                governor.record(self.ALONE - seconds_on_two(call))
        return 100_000 * self.ALONE / now

    def test_a_busy_machine_costs_little(self):
        assert self.speedup(lambda call: self.STALLED) > 0.95

    def test_a_rare_stall_does_not_stop_the_threads(self):
        assert self.speedup(lambda call: self.STALLED if call % 2000 == 1999 else self.IDLE) > 1.7

    def test_waking_the_threads_does_not_pause_them(self):
        governor = threads.Governor(lambda: 0.0)
        governor.record(-200e-6)
        assert not governor.is_paused()

    def test_a_long_idle_time_does_not_hide_a_busy_one(self):
        assert self.speedup(lambda call: self.IDLE if call < 50_000 else self.STALLED) > 1.25

    def test_threads_come_back_even_after_the_process_was_stopped_for_an_hour(self):
        now = 0.0
        governor = threads.Governor(lambda: now)
        governor.record(-3600)
        assert governor.is_paused()
        now += governor.MAX_PAUSE_SECONDS
        assert not governor.is_paused()


@pytest.mark.parametrize("kind", ["env", "lane", "network"])
def test_every_kind_of_kernel_reports_to_the_governor_and_obeys_it(kind, governor):
    if kind == "env":
        env = threaded("forager", 20_011)
        env.reset(seed=0)
        call = functools.partial(env.step, env.sample_actions())
        call()  # The first step is audited, which runs the kernel twice.
    elif kind == "lane":
        call = functools.partial(legal.first, torch.ones(20_011, 527, dtype=torch.bool))
    else:
        engine = NativeMLP(MLP((4, 64, 64, 2), 1.0, torch.Generator()))
        call = engine.bind_prediction(torch.zeros(4096, 4), None, torch.empty(4096, 2))
    torch.set_num_threads(2)
    governor.record.reset_mock()
    call()
    (seconds_saved,) = governor.record.call_args.args
    assert governor.record.call_count == 1 and 0 < abs(seconds_saved) < 60
    governor.is_paused.return_value = True
    call()
    assert governor.record.call_count == 1
