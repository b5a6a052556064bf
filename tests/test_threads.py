import os

import pytest
import torch

from .games.coins import Coins
from .support import assert_same, make, play, random_actions, run_python
from .test_fuser import game, rows


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def threaded(rules, n, **options):
    env = make(rules, n, "simd", **options)
    if env._backend.launcher.most_threads < 5:
        pytest.skip("this torch has no OpenMP pool")
    return env


@pytest.mark.parametrize(("rules", "n"), [("forager", 20_011), (Coins, 2_501)])
def test_the_same_bits_at_any_thread_count(rules, n):
    env, runs = threaded(rules, n, max_steps=4), []
    for threads in (1, 2, 3, 5):
        torch.set_num_threads(threads)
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
    assert make("forager", 1000, "simd")._backend.launcher.most_threads == 1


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
