"""Lane kernels of the replay buffer. A transition's serial counts all adds, and its slot is that mod the capacity."""

import functools
import math
import operator
from typing import Any, NamedTuple

from simulacrum import math as exact
from simulacrum.math.primitives import top_bits

from ..lanes import Array, Lane, Lanes, kernel

# Places in the counters: the serials that an add starts and ends at, the draws so far, and their seed.
BEGIN, END, DRAWS, SEED = range(4)
FAN_BITS = 3
SUM, LEAST, MOST = range(3)


class Columns(NamedTuple):
    """The fields in order: reward, both flags, each part of obs, the same of next_obs, and the others."""

    sizes: tuple[int, ...]
    parts: int
    of_last: tuple[bool, ...]  # Whether an n-step transition takes this field from its last step.


def _uniform_bits(k: Lanes, counters: Array) -> Lane:
    return k.hash(counters[SEED], counters[DRAWS] + k.row)


@kernel(lanes=1)
def add(
    k: Lanes,
    counters: Array,
    latest: Array | None,
    following: Array,
    *fields: Array,
    columns: Columns,
    capacity: int,
) -> None:
    """`fields` has the stored ones, the given ones, and perhaps the rows' streams. With `latest`, it links each stream.

    A link needs the same episode and an `obs` that is the earlier `next_obs`, so a reset that raised no flag ends it.
    """
    count = len(columns.sizes)
    stored, given, streams = fields[:count], fields[count : 2 * count], fields[2 * count :]
    serial = counters[BEGIN] + k.row
    slot = serial % capacity
    if latest:
        stream = streams[0][k.row] if streams else k.row
        before = latest[stream]
        place, linked = k.maximum(before, 0) % capacity, (before >= 0) & (before >= counters[END] - capacity)
        for at in range(3, 3 + columns.parts):
            with k.when(linked):
                linked = k.equal(given[at].at(k.row), stored[at + columns.parts].at(place), columns.sizes[at])
        with k.when(linked):
            following[place] = slot
        following[slot] = -1
        latest[stream] = k.where(given[1][k.row].to("i1") | given[2][k.row].to("i1"), -1, serial)
    for size, source, target in zip(columns.sizes, given, stored, strict=True):
        k.copy(target.at(slot), source.at(k.row), size)


@kernel(lanes=1)
def gather(
    k: Lanes,
    counters: Array,
    following: Array | None,
    *fields: Array,
    columns: Columns,
    capacity: int,
    steps: int,
    gamma: float,
    draw: bool,
) -> None:
    """`fields` has the stored ones, the slots, weights and discounts, and the results. `draw` picks uniform slots."""
    stored, (slots, weights, discount, *results) = fields[: len(columns.sizes)], fields[len(columns.sizes) :]
    first = top_bits(_uniform_bits(k, counters), 63) % k.minimum(counters[END], capacity) if draw else slots[k.row]
    if draw:
        slots[k.row], weights[k.row] = first, 1.0
    last, factor = _walk(k, following, first, steps, gamma, capacity, lambda slot, factor, going: None)
    discount[k.row] = factor
    for at, (size, source, target) in enumerate(zip(columns.sizes, stored, results, strict=True)):
        if at or not following:
            k.copy(target.at(k.row), source.at(last if columns.of_last[at] else first), size)
    for j in k.range(columns.sizes[0] if following else 0):
        total = k.variable(stored[0][first, j], "f64")

        def earn(slot: Lane, factor: Lane, going: Lane, total: Any = total, j: Any = j) -> None:
            total.value = k.where(going, total.value + factor * stored[0][slot, j].to("f64"), total.value)

        _walk(k, following, first, steps, gamma, capacity, earn)
        results[0][k.row, j] = total.value


def _walk(
    k: Lanes, following: Array | None, first: Lane, steps: int, gamma: float, capacity: int, visit: Any
) -> tuple[Lane, Lane]:
    """The last slot within `steps` of the first, and the discount after it."""
    slot, factor = k.variable(first), k.variable(gamma, "f64")
    for _ in k.range(steps - 1):
        assert following
        link = following[slot.value]
        going = (link >= 0) & (link < capacity)
        slot.value = k.where(going, link, slot.value)
        visit(slot.value, factor.value, going)
        factor.value = k.where(going, factor.value * gamma, factor.value)
    return slot.value, factor.value


@kernel(lanes=4)
def newcomers(k: Lanes, counters: Array, masses: Array, root: Array, *, capacity: int) -> None:
    """New transitions get the largest mass there is, or 1."""
    masses[(counters[BEGIN] + k.row) % capacity] = k.where(root[0, MOST] > 0.0, root[0, MOST], 1.0)


@kernel(lanes=4, serial=True)
def set_masses(k: Lanes, slots: Array, errors: Array, masses: Array, *, alpha: float) -> None:
    size = abs(errors[k.row].to("f64")) + 1e-8
    masses[slots[k.row]] = size if alpha == 1 else exact.exp(alpha * exact.log(size))


@kernel(lanes=1, serial=True)
def sum_up(
    k: Lanes,
    level: Array,
    below: Array,
    slots: Array | None,
    counters: Array | None,
    *,
    height: int,
    nodes: int,
    capacity: int,
) -> None:
    """Works out nodes afresh from their children, so that no error builds up.

    They are those above the `slots`, or above the latest add, or else all. At height 1 the children are masses.
    """
    node = k.row
    if slots or counters:
        start = slots[k.row] if slots else counters[BEGIN] % capacity  # type: ignore[index]
        node = start >> FAN_BITS * height if slots else ((start >> FAN_BITS * height) + k.row) % nodes
    children = [(node << FAN_BITS) + at for at in range(2**FAN_BITS)]
    if height == 1:
        sums = highs = [below[child] for child in children]
        lows = [k.where(mass > 0.0, mass, math.inf) for mass in sums]
    else:
        sums, lows, highs = ([below[child, column] for child in children] for column in (SUM, LEAST, MOST))
    level[node, SUM] = functools.reduce(operator.add, sums)
    level[node, LEAST] = functools.reduce(k.minimum, lows)
    level[node, MOST] = functools.reduce(k.maximum, highs)


@kernel(lanes=4)
def descend(
    k: Lanes, counters: Array, beta: Array, slots: Array, weights: Array, masses: Array, *levels: Array
) -> None:
    """Draws slots in proportion to their masses. `levels` goes up to the root."""
    root = levels[-1]
    point, node = top_bits(_uniform_bits(k, counters), 53).to("f64") * 2.0**-53 * root[0, SUM], k.lift(0)
    for level in [*levels[-2::-1], masses]:
        first, before = node << FAN_BITS, k.lift(0.0, "f64")
        node, rest = first, point
        for child in (first + at for at in range(2**FAN_BITS)):
            mass = level[child]
            taken = (mass > 0.0) & (before <= point)  # The last such, so rounding never leads to an empty slot.
            node, rest = k.where(taken, child, node), k.where(taken, point - before, rest)
            before += mass
        point = rest
    slots[k.row] = node
    weights[k.row] = exact.exp(-beta[0] * exact.log(masses[node] / root[0, LEAST]))


# Places in the frame store's record: frames so far, and the adds and the frames in use as last planned.
FRAMES, ADDS, IN_USE = range(3)


@kernel(lanes=1, block=1)
def match_frames(
    k: Lanes,
    obs: Array,
    next_obs: Array,
    streams: Array | None,
    latest: Array,
    pool: Array,
    record: Array,
    room: Array,
    plan: Array,
    counts: Array,
    *,
    stack: int,
    size: int,
) -> None:
    """For each frame of both stacks, `plan` gets the serial of an equal stored frame, or -1 - its rank among the new.

    `room` is the pool's length and two ages. Past the first a frame is not used for next_obs, and past the second
    not at all, which is what lets old ones be overwritten.
    """
    stream = streams[k.row] if streams else k.row
    count, stacks = k.variable(0), (obs, next_obs)
    found: list[Lane] = []
    for side, at in ((side, at) for side in range(2) for at in range(stack)):
        frame, oldest = stacks[side].at(k.row, at), k.maximum(record[FRAMES] - room[2 - side], 0)
        if side:  # A stack moves by one, in either direction.
            choices = [(found[j], obs.at(k.row, j)) for j in (at + 1, at - 1) if 0 <= j < stack]
        else:  # An episode's first stack is padded with zeros or with copies.
            earlier = latest[stream, at]
            choices = [(k.where(earlier < 0, -(2**62), earlier), pool.at(k.maximum(earlier, 0) % room[0]))]
            choices += [(found[at - 1], obs.at(k.row, at - 1))] if at else []
        serial, matched = -1 - count.value, k.lift(False)
        for other, pixels in choices:
            with k.when(~matched & ((other >= oldest) | ((other < 0) & (other > -(2**62))))):
                same = k.equal(frame, pixels, size)
            serial, matched = k.where(same, other, serial), matched | same
        count.value += (~matched).to("i64")
        found.append(serial)
        plan[k.row, side * stack + at] = serial
    counts[k.row] = count.value


@kernel(lanes=1)
def count_frames(
    k: Lanes, ends: Array, counters: Array, record: Array, room: Array, floors: Array, *, capacity: int
) -> None:
    """One row. Notes how many frames the pool must hold after this add, of which `ends` is the last running count."""
    oldest = k.maximum(counters[END] - capacity, 0)
    floor = k.where(oldest < counters[BEGIN], floors[oldest % capacity], record[FRAMES] - room[2])
    record[IN_USE] = record[FRAMES] + ends[0] - k.maximum(floor, 0)
    record[ADDS] += 1


@kernel(lanes=1, block=1)
def store_frames(
    k: Lanes,
    obs: Array,
    next_obs: Array,
    streams: Array | None,
    latest: Array,
    pool: Array,
    record: Array,
    room: Array,
    plan: Array,
    ends: Array,
    counters: Array,
    floors: Array,
    serials: Array,
    next_serials: Array,
    *,
    stack: int,
    size: int,
    capacity: int,
) -> None:
    stream = streams[k.row] if streams else k.row
    start = record[FRAMES] + k.where(k.row > 0, ends[k.maximum(k.row - 1, 0)], 0)
    written = k.variable(0)
    for side, at in ((side, at) for side in range(2) for at in range(stack)):
        planned = plan[k.row, side * stack + at]
        serial, fresh = k.where(planned < 0, start - 1 - planned, planned), planned == -1 - written.value
        with k.when(fresh):
            k.copy(pool.at(serial % room[0]), (obs, next_obs)[side].at(k.row, at), size)
        written.value += fresh.to("i64")
        (serials, next_serials)[side][k.row, at] = serial
        if side:
            latest[stream, at] = serial
    floors[(counters[BEGIN] + k.row) % capacity] = record[FRAMES] - room[2]


@kernel(lanes=1, block=1)
def fetch_frames(k: Lanes, pool: Array, room: Array, *stacks: Array, size: int, stack: int) -> None:
    """A row for each place in a stack. Both of a transition's stacks go together, since they share most frames."""
    row, at = k.row // stack, k.row % stack
    for serials, frames in zip(stacks[:2], stacks[2:], strict=True):
        k.copy(frames.at(row, at), pool.at(k.maximum(serials[row, at], 0) % room[0]), size)
