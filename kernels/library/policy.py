"""Lane kernels between a network's outputs and actions: sampling, and the slopes of the learners' losses.

A row of an actor's output, its head, is laid out as `ActionHead` says.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from simulacrum import math as exact
from simulacrum import rng
from simulacrum.math.primitives import MIX_INCREMENT, top_bits

from ..lanes import Array, Lane, Lanes, kernel

HALF_LOG_TAU = 0.5 * math.log(math.tau)
LOG_SPREAD_RANGE = (-5.0, 2.0)


class ActionHead(NamedTuple):
    """The logits of each choice in turn, or `reals` means and then as many logs of a factor on their spread.

    In a mixed batch it has both, over the same entries, and each row uses one kind.
    """

    choices: tuple[int, ...] = ()
    reals: int = 0

    @property
    def width(self) -> int:
        return max(sum(self.choices), 2 * self.reals)


class Softmax:
    """Over the legal ones among `size` logits. With none legal, or a NaN or infinite largest, all weights are 0."""

    def __init__(self, k: Lanes, size: int, logit: Any, legal: Any = None) -> None:
        self.k, self.size, self._logit, self._legal = k, size, logit, legal
        largest = k.variable(-math.inf)
        for j in k.range(size):
            x = self.logit(j)
            largest.value = k.where((x > largest.value) | (x != x), x, largest.value)
        self.largest = largest.value
        self.usable = abs(self.largest) < math.inf
        total, moment = k.variable(0.0), k.variable(0.0)
        for j in k.range(size):
            shifted, weight = self.weigh(j)
            total.value += weight
            moment.value += weight * shifted
        self.total = k.where(self.usable, total.value, 1.0)
        self.log_total = exact.log(self.total)
        self.entropy = self.log_total - moment.value / self.total

    def logit(self, j: Any) -> Lane:
        x = self._logit(j).to("f32")
        return x if self._legal is None else self.k.where(self._legal(j), x, -math.inf)

    def weigh(self, j: Any) -> tuple[Lane, Lane]:
        """The logit less the largest, and e to that power. Both are 0 where there is no chance."""
        shifted = self.logit(j) - self.largest
        possible = self.usable & (shifted > -87.0)  # Any lower gives a subnormal number, which is slow.
        shifted = self.k.where(possible, shifted, 0.0)
        return shifted, self.k.where(possible, exact.exp(shifted), 0.0)

    def draw(self, bits: Lane | None) -> tuple[Lane, Lane]:
        """A choice and its log-probability: the likeliest if there are no bits, and -1 and 0 if it is not usable."""
        k = self.k
        point = None if bits is None else top_bits(bits, 24).to("i32").to("f32") * 2.0**-24 * self.total
        choice, logit, before = k.variable(-1), k.variable(0.0), k.variable(0.0)
        for j in k.range(self.size):
            shifted, weight = self.weigh(j)
            # The last that qualifies is taken, so rounding can never lead to one with no weight.
            taken = (weight > 0.0) & ((shifted == 0.0) & (choice.value < 0) if point is None else before.value <= point)
            choice.value, logit.value = k.where(taken, j, choice.value), k.where(taken, shifted, logit.value)
            before.value += weight
        return choice.value, logit.value - self.log_total


def _choices(
    k: Lanes, layout: ActionHead, head: Array, mask: Array | None, row: Lane
) -> Iterator[tuple[Any, Any, Softmax]]:
    """Each choice's number, first entry and softmax. Neighbours of one size share a loop."""
    number = start = 0
    while number < len(layout.choices):
        size = layout.choices[number]
        count = next(
            (n for n, other in enumerate(layout.choices[number:]) if other != size), len(layout.choices) - number
        )
        for at in k.range(count):
            first = start + at * size
            legal = mask and (lambda j, first=first: mask[row, first + j])
            yield number + at, first, Softmax(k, size, lambda j, first=first: head[k.row, first + j], legal)
        number, start = number + count, start + count * size


class Gaussian:
    """`scales` is [envs, 3, reals]: each real's centre, its unit (0 if unused), and its usual spread in units."""

    def __init__(self, k: Lanes, layout: ActionHead, head: Array, scales: Array, env: Any, j: Any) -> None:
        centre, self.unit, usual = (scales[env, part, j] for part in range(3))
        self.used = self.unit > 0.0
        self.factor = head[k.row, layout.reals + j]
        self.mean = centre + self.unit * head[k.row, j]
        self.spread = k.where(self.used, self.unit * usual * exact.exp(k.clamp(self.factor, *LOG_SPREAD_RANGE)), 1.0)
        self.k = k

    def distance(self, value: Lane) -> Lane:
        return (value.to("f32") - self.mean) / self.spread

    def log_prob(self, value: Lane) -> Lane:
        distance = self.distance(value)
        return self.k.where(self.used, -0.5 * distance * distance - exact.log(self.spread) - HALF_LOG_TAU, 0.0)


def next_bits(k: Lanes, streams: Array, advance: bool = True) -> Lane:
    """From each row's generator, a splitmix64. Unless it advances, the next bits will be the same."""
    state = streams[k.row]
    if advance:
        streams[k.row] = state + MIX_INCREMENT
    return k.hash(state)


@kernel()
def fresh_bits(k: Lanes, streams: Array, out: Array) -> None:
    out[k.row] = next_bits(k, streams)


@kernel()
def sample(
    k: Lanes,
    head: Array,
    streams: Array,
    mask: Array | None,
    envs: Array | None,
    lowest: Array,
    scales: Array,
    choices: Array,
    reals: Array,
    log_prob: Array,
    turn: Array | None = None,
    *,
    layout: ActionHead,
    greedy: bool,
    advance: bool,
) -> None:
    """Writes `choices`, from `lowest`, and unclipped `reals`. With both, unused reals are the choice, one-hot.

    Calls that do not `advance` draw alike, unless `turn` differs: one entry for choices, and one for reals.
    """
    bits, total, choice = next_bits(k, streams, advance), k.variable(0.0), None
    for number, _, softmax in _choices(k, layout, head, mask, k.row):
        choice, chance = softmax.draw(None if greedy else k.hash(bits ^ number, *[turn[0]] if turn else []))
        choices[k.row, number] = choice + lowest[number]
        total.value += chance
    for j in k.range(layout.reals):
        normal = Gaussian(k, layout, head, scales, envs[k.row] if envs else 0, j)
        noise = (
            0.0
            if greedy
            else rng.normal_from_bits(k.hash(bits ^ j, *[turn[1]] if turn else []), 30, lambda x: x.to("i32").to("f32"))
        )
        value = normal.mean + normal.spread * noise
        reals[k.row, j] = k.where(normal.used, value, normal.mean if choice is None else (choice == j).to("f32"))
        total.value += normal.log_prob(value)
    log_prob[k.row] = total.value


@kernel()
def policy_slopes(
    k: Lanes,
    head: Array,
    slopes: Array,
    rows: Array,
    mask: Array | None,
    envs: Array | None,
    lowest: Array,
    scales: Array,
    choices: Array,
    reals: Array,
    old_log_prob: Array,
    valid: Array | None,
    advantages: Array,
    centre: Array,
    scale: Array,
    *,
    layout: ActionHead,
    clip: float,
    entropy_weight: float,
) -> None:
    """The slope, for each entry of the head, of -min(ratio * advantage, clipped ratio * advantage) - weight * entropy.

    Row i of the head belongs to row `rows[i]` of the rollout (Schulman et al. 2017).
    """
    row = rows[k.row]
    env = envs[row] if envs else 0
    log_prob = k.variable(0.0)
    for number, first, softmax in _choices(k, layout, head, mask, row):
        choice = k.maximum(choices[row, number] - lowest[number], 0)
        log_prob.value += k.where(
            softmax.usable, head[k.row, first + choice] - softmax.largest - softmax.log_total, 0.0
        )
    for j in k.range(layout.reals):
        log_prob.value += Gaussian(k, layout, head, scales, env, j).log_prob(reals[row, j])

    advantage = (advantages[row, 0] - centre[env, 0]) * scale[env, 0]
    ratio = exact.exp(k.minimum(log_prob.value - old_log_prob[row], 20.0))
    clipped = k.where(advantage > 0.0, ratio > 1 + clip, ratio < 1 - clip)
    pull = k.where(clipped | ~valid[row] if valid else clipped, 0.0, ratio * advantage)

    for number, first, softmax in _choices(k, layout, head, mask, row):
        choice = choices[row, number] - lowest[number]
        for j in k.range(softmax.size):
            shifted, weight = softmax.weigh(j)
            chance = weight / softmax.total
            bonus = entropy_weight * chance * (shifted - softmax.log_total + softmax.entropy)
            slopes[k.row, first + j] = pull * (chance - (choice == j).to("f32")) + bonus
    for j in k.range(layout.reals):
        normal = Gaussian(k, layout, head, scales, env, j)
        distance = normal.distance(reals[row, j])
        of_mean = -pull * distance * normal.unit / normal.spread
        slopes[k.row, j] = k.where(normal.used, of_mean, slopes[k.row, j] if layout.choices else 0.0)
        of_factor = pull * (1.0 - distance * distance) - entropy_weight
        # Outside its range only a slope that leads back counts.
        stuck = k.where(of_factor > 0.0, normal.factor < LOG_SPREAD_RANGE[0], normal.factor > LOG_SPREAD_RANGE[1])
        slopes[k.row, layout.reals + j] = k.where(normal.used & ~stuck, of_factor, 0.0)


@kernel()
def value_slopes(
    k: Lanes, values: Array, slopes: Array, rows: Array, targets: Array, valid: Array | None, *, width: int
) -> None:
    """Of half the squared error."""
    for j in k.range(width):
        slopes[k.row, j] = k.where(
            valid[rows[k.row]] if valid else True, values[k.row, j] - targets[rows[k.row], j], 0.0
        )


@kernel()
def explore(
    k: Lanes,
    values: Array,
    streams: Array,
    mask: Array | None,
    chance: Array,
    actions: Array,
    *,
    size: int,
    lowest: int,
) -> None:
    """The legal action of most value, or with some chance a uniform one."""
    bits, legal = next_bits(k, streams), mask and (lambda j: mask[k.row, j])
    best, _ = Softmax(k, size, lambda j: values[k.row, j], legal).draw(None)
    uniform, _ = Softmax(k, size, lambda j: k.lift(0.0), legal).draw(bits)
    actions[k.row] = lowest + k.where((bits & (2**24 - 1)).to("i32").to("f32") * 2.0**-24 < chance[0], uniform, best)


@kernel()
def q_slopes(
    k: Lanes,
    values: Array,
    slopes: Array,
    next_values: Array,
    target_values: Array,
    next_mask: Array | None,
    action: Array,
    reward: Array,
    terminated: Array,
    discount: Array,
    weights: Array,
    errors: Array,
    *,
    size: int,
    lowest: int,
) -> None:
    """Of double Q-learning's Huber loss: one network picks the next action, and the other values it."""
    best, _ = Softmax(k, size, lambda j: next_values[k.row, j], next_mask and (lambda j: next_mask[k.row, j])).draw(
        None
    )
    ahead = k.where(terminated[k.row] | (best < 0), 0.0, discount[k.row] * target_values[k.row, k.maximum(best, 0)])
    taken = k.clamp(action[k.row] - lowest, 0, size - 1)
    errors[k.row] = error = values[k.row, taken] - (reward[k.row].to("f32") + ahead)
    for j in k.range(size):
        slopes[k.row, j] = k.where(taken == j, weights[k.row] * k.clamp(error, -1.0, 1.0), 0.0)


@kernel()
def slip(
    k: Lanes,
    streams: Array,
    mask: Array | None,
    chosen: Array,
    played: Array,
    kept: Array,
    *,
    size: int,
    lowest: int,
    chance: float,
) -> None:
    """With some chance, a uniform legal action is played in place of the one chosen."""
    bits = next_bits(k, streams)
    uniform, _ = Softmax(k, size, lambda j: k.lift(0.0), mask and (lambda j: mask[k.row, j])).draw(bits)
    kept[k.row] = keep = (bits & (2**24 - 1)) >= round(chance * 2**24)
    played[k.row] = k.where(keep, chosen[k.row], lowest + uniform)
