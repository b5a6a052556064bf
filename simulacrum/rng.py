"""Stateless random draws, as `spec.md` defines them.

A draw depends only on an episode's key, a step, a slot (which decision) and an index (which item).
Scalar functions use Python ints in 0..2**64-1. The `_torch` ones hold the same bits in int64 tensors,
and broadcast their tensor arguments against each other.
"""

import operator
from typing import Any

import numpy as np
from torch import Tensor

from simulacrum import primitives
from simulacrum.primitives import signed, top_bits

KEY_DOMAIN = 0x5EED5EED5EED5EED
DRAW_DOMAIN = 0xD4A45EEDD4A45EED
ROW_DOMAIN = 0xB47C45EEDB47C45E

Word = int | Tensor


def _word(value: Any) -> Word:
    if not isinstance(value, Tensor):
        return signed(operator.index(value))
    if value.is_floating_point():
        raise TypeError(f"a draw's key, step and index must be integers, not {value.dtype}")
    return value.long()


def _hash(*words: Any) -> Any:
    state: Any = 0
    for word in words:
        state = state ^ _word(word)
        state = primitives.mix(state) if isinstance(state, Tensor) else primitives.splitmix(state, signed)
    return state


def _count(n: Any) -> Any:
    if not isinstance(n, Tensor) and not 1 <= operator.index(n) < 2**63:
        raise ValueError(f"a draw among n values needs 1 <= n < 2**63, got {n}")
    return _word(n)


def key_prefix() -> int:
    """The hash of the word that every episode's key starts from."""
    return _hash(KEY_DOMAIN) % 2**64


def draw_prefix(slot: int, index: int = 0) -> int:
    """The hash of the words of a draw that are known before the episode's key is."""
    return _hash(DRAW_DOMAIN, slot, index) % 2**64


def instance_seed(seed: int, row: int) -> int:
    """The seed that `reset(seed=seed)` gives to the row with this global number."""
    return _hash(ROW_DOMAIN, seed, row) % 2**64


def episode_key(seed: int, episode: int) -> int:
    return _hash(KEY_DOMAIN, seed, episode) % 2**64


def draw_bits(key: int, step: int, slot: int, index: int = 0) -> int:
    return _hash(DRAW_DOMAIN, slot, index, key, step) % 2**64


def draw_uniform(key: int, step: int, slot: int, index: int = 0) -> float:
    """A float64 in [0, 1). Rounding it to float32 can give 1; use `draw_uniform32` for that."""
    return top_bits(draw_bits(key, step, slot, index), 53) * 2.0**-53


def draw_uniform32(key: int, step: int, slot: int, index: int = 0) -> np.float32:
    """A float32 in [0, 1)."""
    return np.float32(top_bits(draw_bits(key, step, slot, index), 24) * 2.0**-24)


def draw_randint(key: int, step: int, slot: int, n: int, index: int = 0) -> int:
    """An integer in 0..n-1."""
    return top_bits(draw_bits(key, step, slot, index), 63) % _count(n)


def draw_bernoulli(key: int, step: int, slot: int, p: float, index: int = 0) -> bool:
    """True with probability `p`."""
    return draw_uniform(key, step, slot, index) < float(p)


def instance_seed_torch(seed: int, rows: Tensor) -> Tensor:
    return _hash(ROW_DOMAIN, seed, rows)


def episode_key_torch(seeds: Tensor, episodes: Word) -> Tensor:
    return _hash(KEY_DOMAIN, seeds, episodes)


def draw_bits_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    return _hash(DRAW_DOMAIN, slot, index, keys, steps)


def draw_uniform_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    return top_bits(draw_bits_torch(keys, steps, slot, index), 53).double() * 2.0**-53


def draw_uniform32_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    return top_bits(draw_bits_torch(keys, steps, slot, index), 24).float() * 2.0**-24


def draw_randint_torch(keys: Tensor, steps: Word, slot: int, n: Word, index: Word = 0) -> Tensor:
    return top_bits(draw_bits_torch(keys, steps, slot, index), 63) % _count(n)


def draw_bernoulli_torch(keys: Tensor, steps: Word, slot: int, p: float | Tensor, index: Word = 0) -> Tensor:
    return draw_uniform_torch(keys, steps, slot, index) < (p if isinstance(p, Tensor) else float(p))
