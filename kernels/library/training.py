"""Lane kernels that any learner needs: normalisation, shuffling, Adam, and moving weights to and from `mlp`'s layout.

Where several agents act at once, `agent_rows` picks some of all agents' rows, and without it all are taken. One row of
an observation may be `shared_by` that many adjacent agents.
"""

from simulacrum import math as exact
from simulacrum.math.primitives import top_bits

from ..lanes import Array, Lane, Lanes, kernel

INDICATOR_VALUE = 4.0  # An indicator is seldom on, and at 1 it would be lost among the normalised inputs.
BETA1, BETA2 = 0.9, 0.999
EPSILON = 1e-5
# The entries of Adam's float64 `schedule`. Checkpoints store it, so their order is fixed.
INITIAL_LEARNING_RATE, TOTAL_UPDATES, UPDATES_DONE, BETA1_POWER, BETA2_POWER, LEARNING_RATE = range(6)


def _observation_row(agent_row: Lane, shared_by: int) -> Lane:
    return agent_row if shared_by == 1 else agent_row // shared_by


@kernel()
def normalise_observations(
    k: Lanes,
    obs: Array,
    agent_rows: Array | None,
    env_ids: Array | None,
    mean: Array,
    inverse_std: Array,
    features: Array,
    *,
    width: int,
    shared_by: int,
    one_hot: range,
    clip: float,
) -> None:
    """Writes `clamp((obs - mean) * inverse_std, -clip, clip)` into the first `width` columns of `features`.

    The `one_hot` columns get the row's env in a mixed batch, and otherwise the agent's number.
    """
    row = agent_rows[k.row] if agent_rows else k.row
    env_id = env_ids[row] if env_ids else k.lift(0)
    for j in k.range(width):
        x = (obs[_observation_row(row, shared_by), j] - mean[env_id, j]).to("f32") * inverse_std[env_id, j]
        features[k.row, j] = k.clamp(x, -clip, clip)
    if one_hot:
        identity = env_id if env_ids else row % len(one_hot)
        for j in k.range(len(one_hot)):
            features[k.row, one_hot.start + j] = identity == j


@kernel()
def indicator_features(
    k: Lanes, obs: Array, agent_rows: Array | None, indicators: Array, features: Array, *, count: int, shared_by: int
) -> None:
    """Each row of `indicators` is a column of `obs` and a value.

    Its feature is `INDICATOR_VALUE` at that value, and falls linearly to zero at a distance of one.
    """
    agent_row = agent_rows[k.row] if agent_rows else k.row
    row = _observation_row(agent_row, shared_by)
    for j in k.range(count):
        distance = abs((obs[row, indicators[j, 0]] - indicators[j, 1]).to("f32"))
        features[k.row, j] = INDICATOR_VALUE * k.maximum(1.0 - distance, 0.0)


@kernel()
def sum_moments(
    k: Lanes,
    x: Array,
    rows: Array,
    env_ids: Array | None,
    sums: Array,
    *,
    chunk_size: int,
    num_env_ids: int,
    width: int,
    shared_by: int,
) -> None:
    """Writes the count, sum and sum of squares of the finite entries of `x[rows]`, for each chunk of `rows`.

    `sums` is float64 [chunks, 3, num_env_ids, width], and one lane handles one chunk, env and column.
    """
    chunk = k.row // (num_env_ids * width)
    env_id = k.row // width % num_env_ids
    column = k.row % width
    totals = [k.variable(0.0, "f64") for _ in range(3)]
    for i in k.range(chunk_size):
        row = rows[chunk * chunk_size + i]
        value = x[_observation_row(row, shared_by), column].to("f64")
        is_finite = value - value == 0.0
        counted = is_finite & (env_ids[row] == env_id) if env_ids else is_finite
        for total, term in zip(totals, (k.lift(1.0, "f64"), value, value * value), strict=True):
            total.value += k.where(counted, term, 0.0)
    for power, total in enumerate(totals):
        sums[chunk, power, env_id, column] = total.value


@kernel()
def update_normaliser(
    k: Lanes, batch_sums: Array, totals: Array, mean: Array, inverse_std: Array, *, subtract_mean: bool, running: bool
) -> None:
    """Updates `mean` and `inverse_std` from a batch's count, sum and sum of squares.

    With `running` the batch is added to `totals`, and otherwise it replaces them. A column that has not varied beyond
    float32's rounding gets an `inverse_std` of 1.
    """
    sums = []
    for power in range(3):
        earlier = totals[power, k.row] if running else 0.0
        sums.append(batch_sums[power, k.row] + earlier)
        totals[power, k.row] = sums[power]
    count, total, squares = sums
    count = k.maximum(count, 1.0)
    new_mean = total / count if subtract_mean else k.lift(0.0, "f64")
    variance = squares / count - new_mean * new_mean
    has_varied = variance > 1e-13 * new_mean * new_mean + 1e-60
    mean[k.row] = new_mean
    inverse_std[k.row] = k.where(has_varied, 1.0 / exact.sqrt(abs(variance)), 1.0)


@kernel()
def shuffle(k: Lanes, order: Array, key: Array, *, steps: int, rows: int) -> None:
    """A permutation of steps * rows numbers: a Feistel network on the step and the row, which needs no sort."""
    halves = [k.row // rows, k.row % rows]
    sizes = steps, rows
    for feistel_round in range(4):
        side = feistel_round % 2
        bits = top_bits(k.hash(key[0] + feistel_round, halves[1 - side]), 31)
        moved = halves[side] + ((bits * sizes[side]) >> 31)
        halves[side] = k.where(moved < sizes[side], moved, moved - sizes[side])
    order[k.row] = halves[0] * rows + halves[1]


@kernel()
def advance_schedule(k: Lanes, schedule: Array) -> None:
    """Counts an update: anneals the learning rate linearly to zero, and advances Adam's bias correction."""
    fraction_left = k.maximum(1.0 - schedule[UPDATES_DONE] / schedule[TOTAL_UPDATES], 0.0)
    schedule[LEARNING_RATE] = schedule[INITIAL_LEARNING_RATE] * fraction_left
    schedule[UPDATES_DONE] += 1.0
    schedule[BETA1_POWER] *= BETA1
    schedule[BETA2_POWER] *= BETA2


@kernel()
def adam_step(
    k: Lanes,
    weights: Array,
    summed_gradient: Array,
    summed_gradient_norm: Array,
    first_moment: Array,
    second_moment: Array,
    schedule: Array,
    *,
    samples: float,
    max_grad_norm: float,
) -> None:
    """Averages a gradient that is summed over `samples`, clips its norm, and applies Adam (Kingma and Ba 2015).

    A `max_grad_norm` of 0 turns clipping off.
    """
    grad_norm = summed_gradient_norm[0] / samples
    clip_coefficient = k.minimum(max_grad_norm / (grad_norm + 1e-6), 1.0) if max_grad_norm else 1.0
    # Clipping would turn an infinite gradient into zero. This makes it NaN instead, so that the run stops.
    nan_if_infinite = grad_norm - grad_norm
    gradient = summed_gradient[k.row] * (clip_coefficient / samples + nan_if_infinite)

    m = _flushed(k, BETA1 * first_moment[k.row] + (1 - BETA1) * gradient)
    v = _flushed(k, BETA2 * second_moment[k.row] + (1 - BETA2) * gradient * gradient)
    first_moment[k.row] = m
    second_moment[k.row] = v

    step_size = (schedule[LEARNING_RATE] / (1.0 - schedule[BETA1_POWER])).to("f32")
    bias_corrected_v = v / (1.0 - schedule[BETA2_POWER]).to("f32")
    weights[k.row] -= step_size * m / (exact.sqrt(bias_corrected_v) + EPSILON)


def _flushed(k: Lanes, moment: Lane) -> Lane:
    """A dead unit's moments would decay into subnormal numbers, which are slow, so tiny ones become zero."""
    return k.where(abs(moment) < 1e-30, 0.0, moment)


@kernel()
def pack_weights(k: Lanes, packed: Array, weight_indices: Array, weights: Array) -> None:
    """`packed[i] = weights[weight_indices[i]]`, and zero for padding, whose index is -1."""
    index = weight_indices[k.row]
    packed[k.row] = k.where(index < 0, 0.0, weights[k.maximum(index, 0)])


@kernel(serial=True)
def unpack_gradient(k: Lanes, partial_gradients: Array, weight_indices: Array, gradient: Array, *, parts: int) -> None:
    """Adds up the packed gradients of a batch's parts, and undoes the packing."""
    total = k.variable(0.0)
    index = weight_indices[k.row]
    for part in k.range(parts):
        total.value += partial_gradients[part, k.row]
    with k.when(index >= 0):
        gradient[index] = total.value
