"""Stateless random draws, as `spec.md` defines them.

A draw depends only on an episode's key, a step, a slot (which decision) and an index (which item).
Scalar functions use Python ints in 0..2**64-1. The `_torch` ones hold the same bits in int64 tensors,
and broadcast their tensor arguments against each other.
"""

import operator
import sys
from collections.abc import Sequence
from math import tau
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum import math
from simulacrum.math import primitives
from simulacrum.math.primitives import signed, top_bits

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


def normal_from_bits(bits: Any, precision: int, to_float: Any) -> Any:
    """Box and Muller's transform. The logarithm's argument is never zero, so the result is finite."""
    u = to_float(top_bits(bits, precision) + 1) * 2.0**-precision
    v = to_float(bits & (2**precision - 1)) * 2.0**-precision
    return math.sqrt(-2.0 * math.log(u)) * math.cos(tau * v)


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


def draw_normal(key: int, step: int, slot: int, index: int = 0) -> float:
    """A standard normal float64, at most 6.7 from zero."""
    return normal_from_bits(draw_bits(key, step, slot, index), 32, float)


def draw_normal32(key: int, step: int, slot: int, index: int = 0) -> np.float32:
    """A standard normal float32, at most 5.8 from zero."""
    return normal_from_bits(draw_bits(key, step, slot, index), 24, np.float32)


def draw_categorical(key: int, step: int, slot: int, weights: Sequence[float], index: int = 0) -> int:
    """A position in `weights`, with a chance in proportion to its weight."""
    totals = math.cumsum([float(weight) for weight in weights])
    if not totals or min(weights) < 0 or not sys.float_info.min <= totals[-1] <= sys.float_info.max:
        raise IndexError(f"a categorical draw needs weights that are not negative and have a positive sum: {weights}")
    point = draw_uniform(key, step, slot, index) * totals[-1]
    return sum(total <= point for total in totals[:-1])


def draw_permutation(key: int, step: int, slot: int, n: int, index: int = 0) -> list[int]:
    """The numbers 0..n-1 in a random order."""
    tickets = [(top_bits(draw_bits(key, step, slot, index * n + item), 31), item) for item in range(_count(n))]
    ranks = {item: rank for rank, (_, item) in enumerate(sorted(tickets))}
    return [ranks[item] for item in range(n)]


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


def draw_normal_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    return normal_from_bits(draw_bits_torch(keys, steps, slot, index), 32, Tensor.double)


def draw_normal32_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    return normal_from_bits(draw_bits_torch(keys, steps, slot, index), 24, Tensor.float)


def draw_categorical_torch(keys: Tensor, steps: Word, slot: int, weights: Tensor, index: Word = 0) -> Tensor:
    """`weights` has the choices along its last axis. Bad weights show as an index out of range."""
    weights = torch.as_tensor(weights, dtype=torch.float64, device=keys.device)
    totals, count = math.cumsum(weights), weights.shape[-1]
    total = totals[..., -1]
    point = draw_uniform_torch(keys, steps, slot, index) * total
    valid = (weights >= 0).all(-1) & (total >= sys.float_info.min) & (total <= sys.float_info.max)
    choice = (totals[..., :-1] <= point[..., None]).sum(-1)
    return torch.arange(count, device=keys.device)[torch.where(valid, choice, count)]


def draw_permutation_torch(keys: Tensor, steps: Word, slot: int, n: int, index: Word = 0) -> Tensor:
    """Has a new last axis of length `n`."""
    items = torch.arange(_count(n), device=keys.device)
    steps, index = (x[..., None] if isinstance(x, Tensor) else x for x in (steps, index))
    tickets = top_bits(draw_bits_torch(keys[..., None], steps, slot, index * n + items), 31)
    earlier = (items < items[:, None]).long()
    return (tickets[..., None, :] - earlier < tickets[..., None]).sum(-1)
