"""Lane kernels of the replay buffer: transitions, then the sum tree of priorities, then the frame store.

A transition's serial number counts all transitions added before it, and its slot is that modulo the capacity.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from simulacrum import math as exact
from simulacrum.math.primitives import top_bits

from ..lanes import Array, Lane, Lanes, kernel
from ..lanes.language import Variable

# Entries of `counters`: the serials that the latest add begins and ends at, the number of draws so far, and their seed.
BEGIN, END, DRAWS, SEED = range(4)
# A list of fields starts with these. Then come the other parts of obs, the parts of next_obs, and all other fields.
REWARD, TERMINATED, TRUNCATED, FIRST_OBS = range(4)
# In `following` and `latest`: there is no such transition.
NO_LINK = -1


class Columns(NamedTuple):
    """Describes a list of fields."""

    sizes: tuple[int, ...]  # The number of elements in one row of each field.
    obs_parts: int
    from_last_step: tuple[bool, ...]  # Whether an n-step transition takes each field from its last step.

    @property
    def obs(self) -> slice:
        return slice(FIRST_OBS, FIRST_OBS + self.obs_parts)

    @property
    def next_obs(self) -> slice:
        return slice(self.obs.stop, self.obs.stop + self.obs_parts)


def _random_bits(k: Lanes, counters: Array) -> Lane:
    return k.hash(counters[SEED], counters[DRAWS] + k.row)


@kernel(lanes=1)
def add(
    k: Lanes,
    counters: Array,
    latest: Array | None,
    following: Array | None,
    stored: Sequence[Array],
    given: Sequence[Array],
    streams: Array | None,
    *,
    columns: Columns,
    capacity: int,
) -> None:
    """Copies the `given` fields into the `stored` ones. For n-step returns, it also links each stream's transitions.

    `latest` has the serial of each stream's newest transition, and `following` has the slot that comes after each slot.
    A link needs the same episode and an `obs` equal to the earlier `next_obs`, so a reset that raised no flag ends it.
    """
    serial = counters[BEGIN] + k.row
    slot = serial % capacity
    if latest and following:
        stream = streams[k.row] if streams else k.row
        previous_serial = latest[stream]
        previous_slot = k.maximum(previous_serial, 0) % capacity
        linked = (previous_serial >= 0) & (previous_serial >= counters[END] - capacity)
        parts = zip(given[columns.obs], stored[columns.next_obs], columns.sizes[columns.obs], strict=True)
        for obs, stored_next_obs, size in parts:
            with k.when(linked):
                linked = k.equal(obs.at(k.row), stored_next_obs.at(previous_slot), size)
        with k.when(linked):
            following[previous_slot] = slot
        following[slot] = NO_LINK
        done = given[TERMINATED][k.row].to("i1") | given[TRUNCATED][k.row].to("i1")
        latest[stream] = k.where(done, NO_LINK, serial)
    for size, source, target in zip(columns.sizes, given, stored, strict=True):
        k.copy(target.at(slot), source.at(k.row), size)


@kernel(lanes=1)
def gather(
    k: Lanes,
    counters: Array,
    following: Array | None,
    stored: Sequence[Array],
    slots: Array,
    weights: Array,
    discount: Array,
    results: Sequence[Array],
    *,
    columns: Columns,
    capacity: int,
    steps: int,
    gamma: float,
    draw: bool,
) -> None:
    """Copies the transitions in `slots` into `results`. With `draw`, it first draws the slots uniformly.

    With `following`, a transition spans up to `steps` steps, and its reward is their discounted sum.
    """
    if draw:
        first = top_bits(_random_bits(k, counters), 63) % k.minimum(counters[END], capacity)
        slots[k.row] = first
        weights[k.row] = 1.0
    else:
        first = slots[k.row]

    last = k.variable(first)
    last_discount = k.variable(gamma, "f64")
    if following:
        for _ in _follow_links(k, following, last, last_discount, steps, gamma, capacity):
            pass
    last_slot = last.value
    discount[k.row] = last_discount.value

    for field, (size, source, target) in enumerate(zip(columns.sizes, stored, results, strict=True)):
        if field == REWARD and following:
            continue  # It is summed below.
        k.copy(target.at(k.row), source.at(last_slot if columns.from_last_step[field] else first), size)

    if following:
        rewards = stored[REWARD]
        for j in k.range(columns.sizes[REWARD]):
            total = k.variable(rewards[first, j], "f64")
            slot = k.variable(first)
            factor = k.variable(gamma, "f64")
            for moved in _follow_links(k, following, slot, factor, steps, gamma, capacity):
                total.value = k.where(moved, total.value + factor.value * rewards[slot.value, j].to("f64"), total.value)
            results[REWARD][k.row, j] = total.value


def _follow_links(
    k: Lanes, following: Array, slot: Variable, discount: Variable, steps: int, gamma: float, capacity: int
) -> Iterator[Lane]:
    """Moves `slot` along up to `steps - 1` links, and yields after each whether there was one.

    After each yield, `discount` is multiplied by `gamma` in the rows that moved.
    """
    for _ in k.range(steps - 1):
        link = following[slot.value]
        moved = (link >= 0) & (link < capacity)
        slot.value = k.where(moved, link, slot.value)
        yield moved
        discount.value = k.where(moved, discount.value * gamma, discount.value)


# The sum tree's leaves are the slots' masses: their priorities to the power alpha. A node has 2**FAN_BITS children.
FAN_BITS = 3
# A node's columns: the sum, the smallest and the largest of the masses under it. Empty slots do not count.
SUM, MIN, MAX = range(3)


@kernel(lanes=4)
def set_new_masses(k: Lanes, counters: Array, masses: Array, root: Array, *, capacity: int) -> None:
    """Gives the transitions of the latest add the largest mass there is, or 1 in an empty buffer."""
    masses[(counters[BEGIN] + k.row) % capacity] = k.where(root[0, MAX] > 0.0, root[0, MAX], 1.0)


@kernel(lanes=4, serial=True)
def set_masses(k: Lanes, slots: Array, errors: Array, masses: Array, *, alpha: float) -> None:
    priority = abs(errors[k.row].to("f64")) + 1e-8
    masses[slots[k.row]] = priority if alpha == 1 else exact.exp(alpha * exact.log(priority))


@kernel(lanes=1, serial=True)
def update_tree_level(
    k: Lanes,
    level: Array,
    below: Array,
    slots: Array | None,
    counters: Array | None,
    *,
    height: int,
    nodes: int = 0,
    capacity: int = 0,
) -> None:
    """Recomputes nodes of one `level` from their children, so that no rounding error builds up.

    With `slots`, it does the nodes above those. With `counters`, `nodes` and `capacity`, it does those above the latest
    add. Otherwise it does all of them. At height 1 the children are masses.
    """
    if slots:
        node = slots[k.row] >> (FAN_BITS * height)
    elif counters:
        first_node = (counters[BEGIN] % capacity) >> (FAN_BITS * height)
        node = (first_node + k.row) % nodes
    else:
        node = k.row
    children = [(node << FAN_BITS) + at for at in range(2**FAN_BITS)]
    if height == 1:
        sums = maxima = [below[child] for child in children]
        minima = [k.where(mass > 0.0, mass, math.inf) for mass in sums]
    else:
        sums = [below[child, SUM] for child in children]
        minima = [below[child, MIN] for child in children]
        maxima = [below[child, MAX] for child in children]
    level[node, SUM] = functools.reduce(operator.add, sums)
    level[node, MIN] = functools.reduce(k.minimum, minima)
    level[node, MAX] = functools.reduce(k.maximum, maxima)


@kernel(lanes=4)
def sample_by_priority(
    k: Lanes, counters: Array, beta: Array, slots: Array, weights: Array, masses: Array, levels: Sequence[Array]
) -> None:
    """Draws slots in proportion to their masses, with their importance weights. `levels` ends with the root."""
    *below_root, root = levels
    point = top_bits(_random_bits(k, counters), 53).to("f64") * 2.0**-53 * root[0, SUM]
    node = k.lift(0)
    for level in [*reversed(below_root), masses]:
        first_child = node << FAN_BITS
        mass_before = k.lift(0.0, "f64")
        node = first_child
        point_in_child = point
        for at in range(2**FAN_BITS):
            child = first_child + at
            mass = level[child]  # Of a node, this reads the first column, which is SUM.
            # The last child that passes is taken, so rounding never leads to an empty slot.
            taken = (mass > 0.0) & (mass_before <= point)
            node = k.where(taken, child, node)
            point_in_child = k.where(taken, point - mass_before, point_in_child)
            mass_before += mass
        point = point_in_child
    slots[k.row] = node
    weights[k.row] = exact.exp(-beta[0] * exact.log(masses[node] / root[0, MIN]))


# Entries of the frame store's `record`: frames stored so far, adds so far, and the frames in use after the latest add.
FRAMES, ADDS, IN_USE = range(3)
# Entries of its `room`: the pool's length, and the age in frames past which a stored frame is no longer shared with a
# next_obs, or with an obs. Those limits are what lets old frames be overwritten.
POOL_LENGTH, MAX_AGE_IN_NEXT_OBS, MAX_AGE_IN_OBS = range(3)
# Below every entry of a plan, whose negative entries stand for new frames.
_NO_FRAME = -(2**62)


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
    """Finds which frames of `obs` and `next_obs` are already stored. `counts` gets each row's number of new frames.

    For each frame of both stacks, `plan` gets the serial of an equal stored frame, or -1 - its rank among the row's new
    frames. `latest` has the serials of each stream's latest next_obs.
    """
    stream = streams[k.row] if streams else k.row
    new_frames = k.variable(0)
    planned: list[Lane] = []
    for is_next, at in itertools.product((False, True), range(stack)):
        frame = (next_obs if is_next else obs).at(k.row, at)
        oldest = k.maximum(record[FRAMES] - room[MAX_AGE_IN_NEXT_OBS if is_next else MAX_AGE_IN_OBS], 0)
        if is_next:  # A stack moves by one frame, in either direction.
            candidates = [(planned[j], obs.at(k.row, j)) for j in (at + 1, at - 1) if 0 <= j < stack]
        else:
            earlier = latest[stream, at]
            earlier_serial = k.where(earlier < 0, _NO_FRAME, earlier)
            candidates = [(earlier_serial, pool.at(k.maximum(earlier, 0) % room[POOL_LENGTH]))]
            if at > 0:  # An episode's first stack is padded with zeros or with copies, so its frames repeat.
                candidates.append((planned[at - 1], obs.at(k.row, at - 1)))

        entry = -1 - new_frames.value
        matched = k.lift(False)
        for candidate, pixels in candidates:
            is_new = (candidate < 0) & (candidate > _NO_FRAME)
            with k.when(~matched & ((candidate >= oldest) | is_new)):
                same = k.equal(frame, pixels, size)
            entry = k.where(same, candidate, entry)
            matched = matched | same
        new_frames.value += (~matched).to("i64")
        plan[k.row, len(planned)] = entry
        planned.append(entry)
    counts[k.row] = new_frames.value


@kernel(lanes=1)
def count_frames(
    k: Lanes, ends: Array, counters: Array, record: Array, room: Array, floors: Array, *, capacity: int
) -> None:
    """Runs on one row. Records how many frames the pool must hold after this add, which has `ends[0]` new frames.

    `floors` has, for each slot, the lowest serial that its transition's frames can have.
    """
    oldest = k.maximum(counters[END] - capacity, 0)
    floor = k.where(oldest < counters[BEGIN], floors[oldest % capacity], record[FRAMES] - room[MAX_AGE_IN_OBS])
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
    """Copies the `plan`'s new frames into the pool, and writes the serials of both stacks.

    `ends` is the cumulative sum of the rows' numbers of new frames.
    """
    stream = streams[k.row] if streams else k.row
    first_new_serial = record[FRAMES] + k.where(k.row > 0, ends[k.maximum(k.row - 1, 0)], 0)
    written = k.variable(0)
    for column, (is_next, at) in enumerate(itertools.product((False, True), range(stack))):
        entry = plan[k.row, column]
        serial = k.where(entry < 0, first_new_serial - 1 - entry, entry)
        unwritten = entry == -1 - written.value  # A new frame may occur twice, and only the first is copied.
        with k.when(unwritten):
            k.copy(pool.at(serial % room[POOL_LENGTH]), (next_obs if is_next else obs).at(k.row, at), size)
        written.value += unwritten.to("i64")
        if is_next:
            next_serials[k.row, at] = serial
            latest[stream, at] = serial
        else:
            serials[k.row, at] = serial
    floors[(counters[BEGIN] + k.row) % capacity] = record[FRAMES] - room[MAX_AGE_IN_OBS]


@kernel(lanes=1, block=1)
def fetch_frames(
    k: Lanes, pool: Array, room: Array, serials: Sequence[Array], stacks: Sequence[Array], *, size: int, stack: int
) -> None:
    """Fills `stacks` with the frames that `serials` names. It runs on one row for each frame of a stack.

    A transition's obs and next_obs are fetched together, since they share most of their frames.
    """
    row = k.row // stack
    at = k.row % stack
    for source, target in zip(serials, stacks, strict=True):
        k.copy(target.at(row, at), pool.at(k.maximum(source[row, at], 0) % room[POOL_LENGTH]), size)
