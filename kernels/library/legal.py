"""Lane kernels on legal masks. Each reads a row 64 actions at a time, as the bits of a word."""

from collections.abc import Iterator

from simulacrum.math.primitives import top_bits

from ..lanes import Array, Lane, Lanes, kernel
from .policy import Softmax


def block_for(width: int) -> int:
    """The rows in a GPU's block, for a kernel that reads words. A whole warp reads one wide row, so few fit."""
    if width <= 8:
        return 128
    return 32 if width <= 32 else 8


def _word_sizes(k: Lanes, width: int) -> Iterator[tuple[int | Lane, int]]:
    """Each word's index, and the number of actions in it."""
    for index in k.range(width // 64):
        yield index, 64
    if width % 64:
        yield width // 64, width % 64


def _words(k: Lanes, mask: Array, width: int, column: int = 0) -> Iterator[tuple[int | Lane, Lane]]:
    """Each word's first action and its bits, for the `width` actions from this `column` of the mask on."""
    for index, count in _word_sizes(k, width):
        yield index * 64, k.bits(mask.at(k.row, column + index * 64), count)


def _popcount(word: Lane) -> Lane:
    """The number of set bits. Compilers turn this pattern into one instruction."""
    word = word - ((word >> 1) & 0x5555555555555555)
    word = (word & 0x3333333333333333) + ((word >> 2) & 0x3333333333333333)
    return top_bits(((word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101, 8)


def _lowest_set_bit(word: Lane) -> Lane:
    return _popcount(~word & (word - 1))


def _count_legal(k: Lanes, mask: Array, width: int, column: int = 0) -> Lane:
    total = k.variable(0)
    for _, word in _words(k, mask, width, column):
        total.value += _popcount(word)
    return total.value


def _unsigned_modulo(k: Lanes, seed: Lane, count: Lane, width: int) -> Lane:
    """The seed, taken as unsigned, modulo a count of at most `width`.

    Two float divisions of 32 bits each are quicker than one integer division of 64 bits.
    """
    count = k.maximum(count, 1)
    if width >= 2**20:
        return (top_bits(seed, 63) % count * 2 + (seed & 1)) % count
    divisor = count.to("i32").to("f64")

    def remainder(x: Lane) -> Lane:
        """Exact, since x is a whole number below 2**53, so its quotient never rounds up to a whole number."""
        return x - k.apply("floor", x / divisor) * divisor

    def as_float(bits: Lane) -> Lane:
        """For integers below 2**52."""
        return (bits | 0x4330000000000000).view("f8") - 2.0**52

    high = remainder(as_float(top_bits(seed, 32)))
    return remainder(high * 2.0**32 + as_float(seed & 0xFFFFFFFF)).to("i32").to("i64")


def _nth_legal(k: Lanes, mask: Array, width: int, position: Lane, column: int = 0) -> Lane:
    """The action at this position among the legal ones, or -1."""
    # Find the word that holds it.
    to_skip = k.variable(position)
    found_word = k.variable(0)
    found_start = k.variable(-1)
    position_in_word = k.variable(0)
    for start, word in _words(k, mask, width, column):
        count = _popcount(word)
        here = (to_skip.value >= 0) & (to_skip.value < count)
        found_word.value = k.where(here, word, found_word.value)
        found_start.value = k.where(here, start, found_start.value)
        position_in_word.value = k.where(here, to_skip.value, position_in_word.value)
        to_skip.value -= count

    # Find its bit by binary search.
    word = found_word.value
    remaining = position_in_word.value
    action = found_start.value
    for half in (32, 16, 8, 4, 2, 1):
        if half < width:
            count = _popcount(word & (2**half - 1))
            in_upper_half = remaining >= count
            word = k.where(in_upper_half, word >> half, word)
            remaining = k.where(in_upper_half, remaining - count, remaining)
            action = k.where(in_upper_half, action + half, action)
    return k.where(found_start.value < 0, -1, action)


@kernel(lanes=4)
def first(k: Lanes, mask: Array, out: Array, *, width: int) -> None:
    """Each row's lowest legal action, or -1."""
    lowest = k.variable(-1)
    for start, word in _words(k, mask, width):
        lowest.value = k.where((lowest.value < 0) & (word != 0), start + _lowest_set_bit(word), lowest.value)
    out[k.row] = lowest.value


@kernel()
def count_and_sample(
    k: Lanes, mask: Array, counts: Array | None, seeds: Array | None, actions: Array | None, *, width: int
) -> None:
    """Writes each row's number of legal actions to `counts`, one that `seeds` picks to `actions`, or both."""
    count = _count_legal(k, mask, width)
    if counts:
        counts[k.row] = count
    if seeds and actions:
        actions[k.row] = _nth_legal(k, mask, width, _unsigned_modulo(k, seeds[k.row], count, width))


@kernel(lanes=1)
def list_ids(k: Lanes, mask: Array, offsets: Array, ids: Array, *, width: int) -> None:
    """Writes each row's legal actions into `ids`, from its offset on."""
    position = k.variable(offsets[k.row])
    for start, word in _words(k, mask, width):
        unlisted = k.variable(word)
        for _ in k.range(_popcount(word)):
            any_left = unlisted.value != 0
            with k.when(any_left):
                ids[position.value] = start + _lowest_set_bit(unlisted.value)
            position.value += any_left.to("i64")
            unlisted.value &= unlisted.value - 1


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
    """Writes a row of `metadata` and one of `context` for each packed id.

    Both get the `fixed` columns that `table` has for that action. `context` also gets the `more` columns of `dense`.
    """
    begin = offsets[k.row]
    end = offsets[k.row + 1]
    for at in k.range(end - begin):
        place = begin + at
        with k.when(place < end):
            action = ids[k.where(place < end, place, 0)]
            if fixed:
                k.copy(metadata.at(place), table.at(action), fixed)
                k.copy(context.at(place), table.at(action), fixed)
            if more:
                k.copy(context.at(place, fixed), dense.at(k.row, action), more)


@kernel(lanes=1)
def to_words(k: Lanes, mask: Array, words: Array, *, width: int) -> None:
    for at, count in _word_sizes(k, width):
        words[k.row, at] = k.bits(mask.at(k.row, at * 64), count)


@kernel(lanes=1)
def from_words(k: Lanes, words: Array, mask: Array, *, width: int) -> None:
    for at, count in _word_sizes(k, width):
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
    """Draws from the softmax. A row whose legal logits have a NaN, a +inf or only -inf gets -1 and two NaNs."""
    is_legal = None if mask is None else lambda j: mask[k.row, j]
    softmax = Softmax(k, width, lambda j: logits[k.row, j], is_legal)
    actions[k.row], drawn_log_prob = softmax.sample(k.hash(seeds[k.row]))
    any_legal = k.variable(mask is None)
    if mask:
        for j in k.range(width):
            any_legal.value |= mask[k.row, j]
    valid = softmax.usable | ~any_legal.value
    log_prob[k.row] = k.where(valid, drawn_log_prob, float("nan"))
    entropy[k.row] = k.where(valid, softmax.entropy, float("nan"))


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
    """Draws uniform actions from `low` to `high`, from hashed seeds.

    With a mask it draws among the legal choices. `sizes` has the number of choices in each entry of an action.
    """
    key = k.hash(seeds[k.row])
    if mask:
        for j, size in enumerate(sizes):
            column = sum(sizes[:j])
            position = (top_bits(k.hash(key ^ j), 32) * _count_legal(k, mask, size, column)) >> 32
            actions[k.row, j] = low[j] + k.maximum(_nth_legal(k, mask, size, position, column), 0)
        return
    for j in k.range(entries):
        bits = k.hash(key ^ j)
        if low.dtype.is_floating_point:
            share = (top_bits(bits, 52) | 0x3FF0000000000000).view("f8") - 1.0
            actions[k.row, j] = k.clamp(low[j] * (1.0 - share) + high[j] * share, low[j], high[j])
        elif max(sizes) <= 2**16:
            actions[k.row, j] = low[j] + ((top_bits(bits, 46) * (high[j] - low[j] + 1)) >> 46)
        else:
            actions[k.row, j] = low[j] + top_bits(bits, 63) % k.maximum(high[j] - low[j] + 1, 1)
