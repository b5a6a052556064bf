import json
from enum import IntEnum

import numpy as np
import pytest
import torch

from simulacrum import rng
from simulacrum.math import primitives
from simulacrum.reference.cartpole import CartpoleReference

# From Orbitope/simulacrum's scalar implementation.
KNOWN = [
    dict(seed=0, episode=0, key=697736897890313180, step=0, slot=0, index=0, bits=9370682472921145886,
         uniform="0x1.0416b41f4ae34p-1", n=8, randint=7),
    dict(seed=2**64 - 1, episode=2**40, key=17573880539916365209, step=79, slot=4, index=47,
         bits=13089439314129008677, uniform="0x1.6b4e0f6927627p-1", n=8, randint=2),
    dict(seed=12736496262939004471, episode=965, key=1359414227083376700, step=94, slot=0, index=53,
         bits=13629331257098001668, uniform="0x1.7a4a392252e8bp-1", n=52, randint=14),
]  # fmt: skip


def word(value):
    return torch.tensor([primitives.signed(value)])


def assert_reproduces(row):
    key, step, slot, index, n = (row[name] for name in ("key", "step", "slot", "index", "n"))
    uniform = float.fromhex(row["uniform"])
    assert rng.episode_key(row["seed"], row["episode"]) == key
    assert rng.draw_bits(key, step, slot, index) == row["bits"]
    assert rng.draw_uniform(key, step, slot, index) == uniform
    assert rng.draw_randint(key, step, slot, n, index) == row["randint"]
    assert rng.episode_key_torch(word(row["seed"]), word(row["episode"])) == word(key)
    for steps, indices in ((step, index), (word(step), word(index))):
        assert rng.draw_bits_torch(word(key), steps, slot, indices) == word(row["bits"])
        assert rng.draw_uniform_torch(word(key), steps, slot, indices).item() == uniform
        assert rng.draw_randint_torch(word(key), steps, slot, n, indices) == row["randint"]
    for p, expected in ((uniform, False), (np.nextafter(uniform, 2), True)):
        assert rng.draw_bernoulli(key, step, slot, p, index) is expected
        assert rng.draw_bernoulli_torch(word(key), step, slot, p, index).item() is expected


@pytest.mark.parametrize("row", KNOWN)
def test_known_draws(row):
    assert_reproduces(row)


def test_recorded_draws(vectors):
    rows = json.loads((vectors / "rng.json").read_text())
    assert rows
    for row in rows:
        assert_reproduces(row)


def test_float32_uniform_stays_below_one(monkeypatch):
    monkeypatch.setattr(rng, "_hash", lambda *words: torch.tensor([-1]) if torch.is_tensor(words[3]) else -1)
    assert np.float32(rng.draw_uniform(0, 0, 0)) == 1
    assert rng.draw_uniform32(0, 0, 0) == rng.draw_uniform32_torch(word(0), 0, 0).item() == 1 - 2**-24


def test_scalar_and_torch_agree_and_broadcast():
    class Slot(IntEnum):
        DEAL = 3

    keys = rng.episode_key_torch(torch.arange(-3, 4), 0)
    batch = rng.draw_uniform32_torch(keys[:, None], 5, Slot.DEAL, torch.arange(4))
    assert batch.dtype == torch.float32
    assert batch.tolist() == [[rng.draw_uniform32(key, 5, 3, index) for index in range(4)] for key in keys.tolist()]
    assert len(batch.unique()) == batch.numel()


def test_bad_arguments():
    with pytest.raises(ValueError, match="1 <= n"):
        rng.draw_randint(0, 0, 0, 0)
    with pytest.raises(TypeError, match="must be integers"):
        rng.draw_bits_torch(word(0), torch.zeros(1), 0)
    with pytest.raises(TypeError):
        rng.draw_bits(0, 0.5, 0)


KEYS = rng.episode_key_torch(torch.arange(20_000), 0)


@pytest.mark.parametrize("name", ["draw_normal", "draw_normal32"])
def test_normal(name, monkeypatch):
    scalar, batched = getattr(rng, name), getattr(rng, f"{name}_torch")
    values = batched(KEYS, 3, 1)
    assert values[:200].tolist() == [scalar(key, 3, 1) for key in KEYS[:200].tolist()]
    assert (
        abs(values.mean()) < 0.03
        and abs(values.std() - 1) < 0.03
        and abs((values > 1.96).float().mean() - 0.025) < 0.005
    )
    for bits in (0, 2**64 - 1):
        monkeypatch.setattr(rng, "draw_bits", lambda *words, bits=bits: bits)
        assert abs(scalar(0, 0, 0)) < 6.7


def test_categorical():
    weights = [0, 1, 0, 3, 0]
    choices = rng.draw_categorical_torch(KEYS, 0, 1, torch.tensor(weights))
    assert choices[:200].tolist() == [rng.draw_categorical(key, 0, 1, weights) for key in KEYS[:200].tolist()]
    assert choices.unique().tolist() == [1, 3] and abs((choices == 3).float().mean() - 0.75) < 0.01
    for bad in ([0.0, 0.0], [2.0, -1.0], [1.0, float("nan")], [1.0, float("inf")]):
        for draw, key in ((rng.draw_categorical, 0), (rng.draw_categorical_torch, KEYS)):
            with pytest.raises(IndexError):
                draw(key, 0, 1, bad)


def test_permutation():
    orders = rng.draw_permutation_torch(KEYS, KEYS % 5, 1, 4, index=2)
    assert orders[:200].tolist() == [rng.draw_permutation(key, key % 5, 1, 4, index=2) for key in KEYS[:200].tolist()]
    distinct, counts = orders.unique(dim=0, return_counts=True)
    assert len(distinct) == 24 and (distinct.sort().values == torch.arange(4)).all()
    assert 730 < counts.min() <= counts.max() < 940


def test_scalar_bits_as_a_tensor_holds_them():
    assert [rng.uint64_to_int64(x) for x in (5, 2**63, np.uint64(2**64 - 1), 2**64 + 1)] == [5, -(2**63), -1, 1]
    key = CartpoleReference().seed_episode(KNOWN[1]["seed"], KNOWN[1]["episode"])
    assert rng.uint64_to_int64(key) == rng.episode_key_torch(word(KNOWN[1]["seed"]), KNOWN[1]["episode"]).item()
