"""Lane kernels that any learner needs: scaling, shuffling, Adam, and moving weights in and out of `mlp`'s layout."""

from simulacrum import math as exact
from simulacrum.math.primitives import top_bits

from ..lanes import Array, Lane, Lanes, kernel

INDICATOR = 4.0  # They are seldom on, and would otherwise be lost among standardised inputs.
BETAS = (0.9, 0.999)
EPSILON = 1e-5
# Places in Adam's float64 record.
RATE, UPDATES_IN_ALL, UPDATES, FIRST_DECAY, SECOND_DECAY, RATE_NOW = range(6)


def _seen(row: Lane, sharing: int) -> Lane:
    return row if sharing == 1 else row // sharing


@kernel()
def encode(
    k: Lanes,
    obs: Array,
    sources: Array | None,
    envs: Array | None,
    centre: Array,
    scale: Array,
    features: Array,
    *,
    width: int,
    sharing: int,
    one_hot: range,
    limit: float,
) -> None:
    """Standardises rows of `obs`, each seen by `sharing` agents. The `one_hot` columns get the env, or the agent."""
    row = sources[k.row] if sources else k.row
    env = envs[row] if envs else k.lift(0)
    for j in k.range(width):
        x = (obs[_seen(row, sharing), j] - centre[env, j]).to("f32") * scale[env, j]
        features[k.row, j] = k.clamp(x, -limit, limit)
    for j in k.range(len(one_hot)):
        features[k.row, one_hot.start + j] = (env if envs else row % len(one_hot)) == j


@kernel()
def indicate(
    k: Lanes, obs: Array, sources: Array | None, marks: Array, features: Array, *, count: int, sharing: int
) -> None:
    """Each mark is a column and a value. Its feature is `INDICATOR` at that value, and zero from one away."""
    row = _seen(sources[k.row] if sources else k.row, sharing)
    for j in k.range(count):
        features[k.row, j] = INDICATOR * k.maximum(1.0 - abs((obs[row, marks[j, 0]] - marks[j, 1]).to("f32")), 0.0)


@kernel()
def moments(
    k: Lanes,
    x: Array,
    rows: Array,
    envs: Array | None,
    sums: Array,
    *,
    count: int,
    groups: int,
    width: int,
    sharing: int,
) -> None:
    """Writes float64 [chunks, 3, groups, width]: the number, sum and sum of squares of each `count` of the `rows`."""
    chunk, group, column = k.row // (groups * width), k.row // width % groups, k.row % width
    totals = [k.variable(0.0, "f64") for _ in range(3)]
    for i in k.range(count):
        row = rows[chunk * count + i]
        value = x[_seen(row, sharing), column].to("f64")
        counted = (value - value == 0.0) & (envs[row] == group if envs else True)
        for total, term in zip(totals, (k.lift(1.0, "f64"), value, value * value), strict=True):
            total.value += k.where(counted, term, 0.0)
    for at, total in enumerate(totals):
        sums[chunk, at, group, column] = total.value


@kernel()
def rescale(
    k: Lanes, batch: Array, totals: Array, centre: Array, scale: Array, *, centred: bool, remember: bool
) -> None:
    """Takes in new moments. What has not varied, beyond float32's rounding, keeps a scale of 1."""
    count, total, squares = (batch[at, k.row] + (totals[at, k.row] if remember else 0.0) for at in range(3))
    totals[0, k.row], totals[1, k.row], totals[2, k.row] = count, total, squares
    count = k.maximum(count, 1.0)
    mean = total / count if centred else k.lift(0.0, "f64")
    variance = squares / count - mean * mean
    centre[k.row] = mean
    scale[k.row] = k.where(variance > 1e-13 * mean * mean + 1e-60, 1.0 / exact.sqrt(abs(variance)), 1.0)


@kernel()
def shuffle(k: Lanes, order: Array, key: Array, *, steps: int, rows: int) -> None:
    """A permutation of steps * rows numbers: a Feistel network on the step and the row, which needs no sort."""
    parts, sizes = [k.row // rows, k.row % rows], (steps, rows)
    for turn in range(4):
        ours = turn % 2
        moved = parts[ours] + ((top_bits(k.hash(key[0] + turn, parts[1 - ours]), 31) * sizes[ours]) >> 31)
        parts[ours] = k.where(moved < sizes[ours], moved, moved - sizes[ours])
    order[k.row] = parts[0] * rows + parts[1]


@kernel()
def tick(k: Lanes, record: Array) -> None:
    """Counts an update. The learning rate falls linearly to zero."""
    record[RATE_NOW] = record[RATE] * k.maximum(1.0 - record[UPDATES] / record[UPDATES_IN_ALL], 0.0)
    record[UPDATES] += 1.0
    record[FIRST_DECAY] *= BETAS[0]
    record[SECOND_DECAY] *= BETAS[1]


@kernel()
def adam(
    k: Lanes,
    weights: Array,
    gradient: Array,
    first: Array,
    second: Array,
    length: Array,
    record: Array,
    *,
    samples: float,
    longest: float,
) -> None:
    """Adam (Kingma and Ba 2015) on the mean of a gradient that is summed over `samples`, shortened to `longest`."""
    norm = length[0] / samples
    # An infinite gradient would be shortened to nothing. It becomes NaN instead, so that the run stops.
    slope = gradient[k.row] * (k.minimum(longest / (norm + 1e-6), 1.0) / samples + (norm - norm))
    moments = [
        BETAS[0] * first[k.row] + (1 - BETAS[0]) * slope,
        BETAS[1] * second[k.row] + (1 - BETAS[1]) * slope * slope,
    ]
    # A dead unit's moments would decay into subnormal numbers, which are slow.
    first[k.row], second[k.row] = mean, square = [k.where(abs(x) < 1e-30, 0.0, x) for x in moments]
    rate = (record[RATE_NOW] / (1.0 - record[FIRST_DECAY])).to("f32")
    weights[k.row] -= rate * mean / (exact.sqrt(square / (1.0 - record[SECOND_DECAY]).to("f32")) + EPSILON)


@kernel()
def pack_weights(k: Lanes, packed: Array, sources: Array, weights: Array) -> None:
    source = sources[k.row]
    packed[k.row] = k.where(source < 0, 0.0, weights[k.maximum(source, 0)])


@kernel(serial=True)
def unpack_gradient(k: Lanes, partial: Array, sources: Array, gradient: Array, *, parts: int) -> None:
    total, source = k.variable(0.0), sources[k.row]
    for part in k.range(parts):
        total.value += partial[part, k.row]
    with k.when(source >= 0):
        gradient[source] = total.value
