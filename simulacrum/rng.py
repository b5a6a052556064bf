"""Stateless random draws, as `spec.md` defines them.

A draw is a hash of four integers, so it is the same in any batch, on any device and in any order:

| key   | The episode's key: `self.keys` in torch rules, and `self.key` in a reference. |
| step  | When the draw is made: usually `t` in a step, and 0 in a reset. |
| slot  | Which decision it is for. Give each of a game's random decisions its own number. |
| index | Which item it is for, where one decision is made for several, such as each berry. |

Scalar functions, for references, use Python ints in 0..2**64-1. The `_torch` ones, for rules, hold the same bits
in int64 tensors. They broadcast their tensor arguments against each other, and the result has that shape.

>>> from simulacrum import rng
>>> keys = rng.episode_key_torch(torch.tensor([7, 8]), 0)
>>> dice = rng.draw_randint_torch(keys[:, None], 0, slot=0, n=6, index=torch.arange(3))
>>> dice.shape
torch.Size([2, 3])
>>> dice[1, 2].item() == rng.draw_randint(rng.episode_key(8, 0), 0, slot=0, n=6, index=2)
True
"""

import operator
import sys
from collections.abc import Callable, Sequence
from math import tau
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum import math
from simulacrum.math import primitives
from simulacrum.math.arrays import Value
from simulacrum.math.marks import hides_comparisons, may_read_shapes
from simulacrum.math.primitives import signed, top_bits

KEY_DOMAIN = 0x5EED5EED5EED5EED
DRAW_DOMAIN = 0xD4A45EEDD4A45EED
ROW_DOMAIN = 0xB47C45EEDB47C45E

Word = int | Tensor
IntOrTensor = Word  # Orbitope/simulacrum's name for it.


def _word(value: Word) -> Word:
    if not isinstance(value, Tensor):
        return signed(operator.index(value))
    if value.is_floating_point():
        raise TypeError(f"a draw's key, step and index must be integers, not {value.dtype}")
    return value.long()


def _hash(*words: Word) -> Any:
    """A tensor if any word is one, and otherwise an int, in int64's range."""
    state: Word = 0
    for word in words:
        state = state ^ _word(word)
        state = primitives.mix(state) if isinstance(state, Tensor) else primitives.splitmix(state, signed)
    return state


def _count(n: Word) -> Any:
    """`n` as a word, checked to be a number of values to draw among."""
    if not isinstance(n, Tensor) and not 1 <= operator.index(n) < 2**63:
        raise ValueError(f"a draw among n values needs 1 <= n < 2**63, got {n}")
    return _word(n)


def uint64_to_int64(u: int) -> int:
    """The number that an int64 tensor holds for these 64 bits, to compare a scalar key or draw with a `_torch` one."""
    return signed(operator.index(u))


def key_prefix() -> int:
    """The hash of the word that every episode's key starts from."""
    return _hash(KEY_DOMAIN) % 2**64


def normal_from_bits(bits: Value, precision: int, to_float: Callable[[Value], Value]) -> Value:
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
    """The key of one episode of the instance with this seed. Episodes count from 0."""
    return _hash(KEY_DOMAIN, seed, episode) % 2**64


def draw_bits(key: int, step: int, slot: int, index: int = 0) -> int:
    """64 random bits, from which every other kind of draw is made."""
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
    sort_keys = [(top_bits(draw_bits(key, step, slot, index * n + item), 31), item) for item in range(_count(n))]
    ranks = {item: rank for rank, (_, item) in enumerate(sorted(sort_keys))}
    return [ranks[item] for item in range(n)]


def instance_seed_torch(seed: int, rows: Tensor) -> Tensor:
    """int64: the seed that `reset(seed=seed)` gives to each of the rows with these global numbers."""
    return _hash(ROW_DOMAIN, seed, rows)


def episode_key_torch(seeds: Tensor, episodes: Word) -> Tensor:
    """int64: the key of each instance's episode. Rules have it already, as `self.keys`."""
    return _hash(KEY_DOMAIN, seeds, episodes)


def draw_bits_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    """int64 with 64 random bits, so half of them are negative."""
    return _hash(DRAW_DOMAIN, slot, index, keys, steps)


def draw_uniform_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    """float64 in [0, 1). Rounding it to float32 can give 1; use `draw_uniform32_torch` for that."""
    return top_bits(draw_bits_torch(keys, steps, slot, index), 53).double() * 2.0**-53


def draw_uniform32_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    """float32 in [0, 1)."""
    return top_bits(draw_bits_torch(keys, steps, slot, index), 24).float() * 2.0**-24


def draw_randint_torch(keys: Tensor, steps: Word, slot: int, n: Word, index: Word = 0) -> Tensor:
    """int64 in 0..n-1. `n` is an int or an integer tensor, and at least 1."""
    return top_bits(draw_bits_torch(keys, steps, slot, index), 63) % _count(n)


def draw_bernoulli_torch(keys: Tensor, steps: Word, slot: int, p: float | Tensor, index: Word = 0) -> Tensor:
    """bool, true with probability `p`, which is a number or a float tensor."""
    # The comparison is not hidden, so that `validate` reports a chance event that never happened.
    return draw_uniform_torch(keys, steps, slot, index) < (p if isinstance(p, Tensor) else float(p))


def draw_normal_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    """Standard normal float64, at most 6.7 from zero."""
    return normal_from_bits(draw_bits_torch(keys, steps, slot, index), 32, Tensor.double)


def draw_normal32_torch(keys: Tensor, steps: Word, slot: int, index: Word = 0) -> Tensor:
    """Standard normal float32, at most 5.8 from zero."""
    return normal_from_bits(draw_bits_torch(keys, steps, slot, index), 24, Tensor.float)


@hides_comparisons
@may_read_shapes
def draw_categorical_torch(keys: Tensor, steps: Word, slot: int, weights: Tensor, index: Word = 0) -> Tensor:
    """int64 in 0..K-1, with chances in proportion to `weights`, which is [K] or [..., K].

    Weights that are negative, or have no positive finite sum, raise as an index out of range.

    >>> simulacrum.rng.draw_categorical_torch(torch.arange(3), 0, slot=0, weights=torch.tensor([0.0, 2.0, 0.0]))
    tensor([1, 1, 1])
    """
    weights = torch.as_tensor(weights, dtype=torch.float64, device=keys.device)
    totals, count = math.cumsum(weights), weights.shape[-1]
    total = totals[..., -1]
    point = draw_uniform_torch(keys, steps, slot, index) * total
    valid = (weights >= 0).all(-1) & (total >= sys.float_info.min) & (total <= sys.float_info.max)
    choice = (totals[..., :-1] <= point[..., None]).sum(-1)
    return torch.arange(count, device=keys.device)[torch.where(valid, choice, count)]


@hides_comparisons
def draw_permutation_torch(keys: Tensor, steps: Word, slot: int, n: int, index: Word = 0) -> Tensor:
    """int64[..., n]: the numbers 0..n-1 in a random order, along a new last axis.

    >>> simulacrum.rng.draw_permutation_torch(torch.arange(2), 0, slot=0, n=3).sort().values
    tensor([[0, 1, 2],
            [0, 1, 2]])
    """
    items = torch.arange(_count(n), device=keys.device)
    steps, index = (x[..., None] if isinstance(x, Tensor) else x for x in (steps, index))
    sort_keys = top_bits(draw_bits_torch(keys[..., None], steps, slot, index * n + items), 31)
    # An item's rank is how many others sort before it. Of two equal keys, the earlier item comes first.
    earlier = (items < items[:, None]).long()
    return (sort_keys[..., None, :] - earlier < sort_keys[..., None]).sum(-1)
