import numpy as np
import pytest
import torch

from ..games.coins import Coins
from ..helpers import assert_same, make, play, random_actions


@pytest.mark.parametrize("rules", ["forager", Coins])
def test_copied_rows_play_as_their_originals(rules, backend, lanes_on):
    env = make(rules, 37, backend, max_steps=3)
    env.reset(seed=0)
    actions = random_actions(env, 4)
    play(env, actions[:1])
    saved, before = env.snapshot([36, 2, 2]), env.state_dict()
    expected = play(env, actions[1:])

    env.load_state_dict(before)
    obs, _ = env.restore(saved, [0, 1, 33])
    others = torch.ones(37, dtype=torch.bool).index_fill(0, torch.tensor([0, 1, 33]), False)
    assert_same(obs, env.observe())
    assert_same(env.snapshot(others).state_dict(), {k: x[others] if k[0] != "_" else x for k, x in before.items()})
    source = torch.arange(37).index_put((torch.tensor([0, 1, 33]),), torch.tensor([36, 2, 2]))
    for step, truth in zip(play(env, [x[source] for x in actions[1:]]), expected, strict=True):
        assert_same(step[:4], [x[source] for x in truth[:4]])


def test_one_row_fills_many_and_new_seeds_part_their_futures(backend):
    small, large = make("forager", 3, "torch"), make("forager", 40, backend)
    small.reset(seed=1), large.reset(seed=2)
    root = small.snapshot(2)
    for saved, seeds, futures in ((root, None, 1), (root.state_dict(), torch.arange(40), 2)):
        obs, _ = large.restore(saved, seeds=seeds)
        assert_same(obs, small.observe()[2].expand(40, -1))
        steps = play(large, [torch.full((40,), x) for x in (0, 1, 2)])
        assert min(2, len(steps[-1].obs.unique(dim=0))) == futures
    assert_same(small.restore(large.snapshot(slice(4, 7)))[0], large.observe()[4:7])


def test_a_snapshot_iterates_over_its_rows():
    env = make("forager", 3, "torch")
    env.reset(seed=0)
    rows = list(env.snapshot(np.arange(3)[::-1]))
    assert_same(torch.cat([row.state_dict()["seeds"] for row in rows]), env.state_dict()["seeds"].flip(0))


def test_refusals_change_nothing():
    env, other = make("forager", 4, "simd"), make("forager", 4, "torch", grid=5)
    env.reset(seed=0), other.reset(seed=0)
    saved, before = env.snapshot([0, 1]), env.state_dict()
    for message, arguments in {
        "row 4 is out of range": (saved, [0, 4]),
        "row -1 is out of range": (saved, [0, -1]),
        "row 3 is named twice": (saved, [3, 3]),
        "2 rows, so it cannot fill 3": (saved, [0, 1, 2]),
        "integers or a bool mask": (saved, [0.0, 1.0]),
        "parameter grid = 5": (other.snapshot(0), [1]),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            env.restore(*arguments)
    assert_same(env.state_dict(), before)
