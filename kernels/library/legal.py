"""Lane kernels on legal masks. Each reads a row 64 actions at a time, as the bits of a word."""

from collections.abc import Iterator
from typing import Any

from simulacrum.math.primitives import top_bits

from ..lanes import Array, Lane, Lanes, kernel
from .policy import Softmax


def shaped_for(width: int) -> dict[str, int]:
    """The constants of a kernel that reads words. On a GPU, a warp reads a wide row together, so a block has few."""
    return {"width": width, "block": 128 if width <= 8 else 32 if width <= 32 else 8}


def _spans(k: Lanes, width: int) -> Iterator[tuple[Any, int]]:
    """Each word's number, and the actions in it."""
    yield from ((at, 64) for at in k.range(width // 64))
    if width % 64:
        yield width // 64, width % 64


def _words(k: Lanes, mask: Array, width: int, start: int = 0) -> Iterator[tuple[Any, Lane, int]]:
    """Each word's first action, its bits, and how many it has."""
    for at, count in _spans(k, width):
        yield at * 64, k.bits(mask.at(k.row, start + at * 64), count), count


def _ones(word: Lane) -> Lane:
    """Compilers know this as their population count."""
    word = word - ((word >> 1) & 0x5555555555555555)
    word = (word & 0x3333333333333333) + ((word >> 2) & 0x3333333333333333)
    return top_bits(((word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101, 8)


def _lowest(word: Lane) -> Lane:
    return _ones(~word & (word - 1))


def _count(k: Lanes, mask: Array, width: int, column: int = 0) -> Lane:
    total = k.variable(0)
    for _, word, _ in _words(k, mask, width, column):
        total.value += _ones(word)
    return total.value


def _position(k: Lanes, seed: Lane, count: Lane, width: int) -> Lane:
    """The seed, unsigned, modulo the count. Two short divisions are quicker than one of 64 bits."""
    count = k.maximum(count, 1)
    if width >= 2**20:
        return (top_bits(seed, 63) % count * 2 + (seed & 1)) % count
    divisor = count.to("i32").to("f64")

    def reduced(x: Lane) -> Lane:  # Exact: x is a whole number below 2**53, so its quotient never rounds up to one.
        return x - k.apply("floor", x / divisor) * divisor

    def as_float(bits: Lane) -> Lane:  # For bits below 2**52.
        return (bits | 0x4330000000000000).view("f8") - 2.0**52

    high = reduced(as_float(top_bits(seed, 32)))
    return reduced(high * 2.0**32 + as_float(seed & 0xFFFFFFFF)).to("i32").to("i64")


def _entry(k: Lanes, mask: Array, width: int, position: Lane, column: int = 0) -> Lane:
    """The legal action at this position, or -1."""
    skip, found, start = k.variable(position), k.variable(0), k.variable(-1)
    within = k.variable(0)
    for first, word, _ in _words(k, mask, width, column):
        ones = _ones(word)
        here = (skip.value >= 0) & (skip.value < ones)
        found.value, start.value = k.where(here, word, found.value), k.where(here, first, start.value)
        within.value = k.where(here, skip.value, within.value)
        skip.value -= ones
    word, rest, place = found.value, within.value, start.value
    for half in (32, 16, 8, 4, 2, 1):
        if half < width:
            ones = _ones(word & (2**half - 1))
            above = rest >= ones
            word, rest = k.where(above, word >> half, word), k.where(above, rest - ones, rest)
            place = k.where(above, place + half, place)
    return k.where(start.value < 0, -1, place)


@kernel(lanes=4)
def first(k: Lanes, mask: Array, out: Array, *, width: int) -> None:
    lowest = k.variable(-1)
    for start, word, _ in _words(k, mask, width):
        lowest.value = k.where((lowest.value < 0) & (word != 0), start + _lowest(word), lowest.value)
    out[k.row] = lowest.value


@kernel()
def survey(k: Lanes, mask: Array, counts: Array | None, seeds: Array | None, picks: Array, *, width: int) -> None:
    """Counts each row's legal actions, picks one, or both."""
    count = _count(k, mask, width)
    if counts:
        counts[k.row] = count
    if seeds:
        picks[k.row] = _entry(k, mask, width, _position(k, seeds[k.row], count, width))


@kernel(lanes=1)
def list_ids(k: Lanes, mask: Array, offsets: Array, ids: Array, *, width: int) -> None:
    place = k.variable(offsets[k.row])
    for start, word, _ in _words(k, mask, width):
        rest = k.variable(word)
        for _ in k.range(_ones(word)):
            some = rest.value != 0
            with k.when(some):
                ids[place.value] = start + _lowest(rest.value)
            place.value += some.to("i64")
            rest.value &= rest.value - 1


@kernel(lanes=1)
def list_columns(
    k: Lanes,
    offsets: Array,
    ids: Array,
    table: Array,
    dense: Array,
    metadata: Array,
    context: Array,
    *,
    fixed: int,
    more: int,
) -> None:
    """For each packed id: its row of `table`, and that again with the `more` columns that `dense` has for it."""
    begin, end = offsets[k.row], offsets[k.row + 1]
    for at in k.range(end - begin):
        place = begin + at
        with k.when(place < end):
            action = ids[k.where(place < end, place, 0)]
            for target in (metadata, context) if fixed else ():
                k.copy(target.at(place), table.at(action), fixed)
            if more:
                k.copy(context.at(place, fixed), dense.at(k.row, action), more)


@kernel(lanes=1)
def to_words(k: Lanes, mask: Array, words: Array, *, width: int) -> None:
    for at, count in _spans(k, width):
        words[k.row, at] = k.bits(mask.at(k.row, at * 64), count)


@kernel(lanes=1)
def from_words(k: Lanes, words: Array, mask: Array, *, width: int) -> None:
    for at, count in _spans(k, width):
        k.store_bits(mask.at(k.row, at * 64), count, words[k.row, at])


@kernel()
def sample_logits(
    k: Lanes,
    logits: Array,
    mask: Array | None,
    seeds: Array,
    actions: Array,
    log_prob: Array,
    entropy: Array,
    *,
    width: int,
) -> None:
    """A row whose legal logits have a NaN, a +inf or nothing above -inf gets -1 and two NaNs."""
    softmax = Softmax(k, width, lambda j: logits[k.row, j], mask and (lambda j: mask[k.row, j]))
    actions[k.row], chance = softmax.draw(k.hash(seeds[k.row]))
    some = k.variable(mask is None)
    for j in k.range(width if mask else 0):
        some.value |= mask[k.row, j]  # type: ignore[index]
    fine = softmax.usable | ~some.value
    log_prob[k.row], entropy[k.row] = (k.where(fine, x, float("nan")) for x in (chance, softmax.entropy))


@kernel()
def uniform(
    k: Lanes,
    seeds: Array,
    mask: Array | None,
    low: Array,
    high: Array,
    actions: Array,
    *,
    entries: int,
    sizes: tuple[int, ...],
) -> None:
    """Uniform actions from `low` to `high`, or among the legal ones of choices with these `sizes`. Seeds are mixed."""
    key = k.hash(seeds[k.row])
    for j, size in enumerate(sizes if mask else ()):
        assert mask
        column = sum(sizes[:j])
        position = (top_bits(k.hash(key ^ j), 32) * _count(k, mask, size, column)) >> 32
        actions[k.row, j] = low[j] + k.maximum(_entry(k, mask, size, position, column), 0)
    for j in k.range(0 if mask else entries):
        bits = k.hash(key ^ j)
        if low.dtype.is_floating_point:
            share = (top_bits(bits, 52) | 0x3FF0000000000000).view("f8") - 1.0
            actions[k.row, j] = k.clamp(low[j] * (1.0 - share) + high[j] * share, low[j], high[j])
        elif max(sizes) <= 2**16:
            actions[k.row, j] = low[j] + ((top_bits(bits, 46) * (high[j] - low[j] + 1)) >> 46)
        else:
            actions[k.row, j] = low[j] + top_bits(bits, 63) % k.maximum(high[j] - low[j] + 1, 1)
