"""Lane kernels between a network's outputs and actions: sampling, and the gradients of the learners' losses.

One row of an actor's output is called its head, and is laid out as `ActionHead` says. A kernel named for a loss writes
the gradient of that loss with respect to the network's outputs, and the network's backward pass starts from there.
"""

import math
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from simulacrum import math as exact
from simulacrum import rng
from simulacrum.math.primitives import MIX_INCREMENT, top_bits

from ..lanes import Array, Lane, Lanes, kernel

HALF_LOG_TAU = 0.5 * math.log(math.tau)
MIN_LOG_STD, MAX_LOG_STD = -5.0, 2.0
_MIN_SHIFTED_LOGIT = -87.0  # The exponential of anything lower is a subnormal number, which is slow.
MAX_LOG_RATIO = 20.0
_LOW_24_BITS = 2**24 - 1
# What the loss kernels can write for each sample, besides the gradient. The last of each counts the samples.
POLICY_STATISTICS = ("policy_loss", "entropy", "approx_kl", "clip_fraction", "policy_samples")
VALUE_STATISTICS = ("value_loss", "value_samples")


class ActionHead(NamedTuple):
    """The logits of each discrete action in turn, or the means and then the log standard deviations of continuous ones.

    In a mixed batch it has both kinds, over the same entries, and each row uses one kind.
    """

    discrete_sizes: tuple[int, ...] = ()
    continuous_dims: int = 0

    @property
    def width(self) -> int:
        return max(sum(self.discrete_sizes), 2 * self.continuous_dims)


class Softmax:
    """A categorical distribution over the legal ones among `size` logits.

    It is not `usable`, and all its weights are 0, if no action is legal or the largest logit is NaN or infinite.
    """

    def __init__(
        self, k: Lanes, size: int, logit: Callable[[int | Lane], Lane], legal: Callable[[int | Lane], Lane] | None
    ) -> None:
        self.k = k
        self.size = size
        self._logit = logit
        self._legal = legal
        max_logit = k.variable(-math.inf)
        for j in k.range(size):
            x = self.masked_logit(j)
            max_logit.value = k.where((x > max_logit.value) | (x != x), x, max_logit.value)
        self.max_logit = max_logit.value
        self.usable = abs(self.max_logit) < math.inf
        total = k.variable(0.0)
        weighted_logits = k.variable(0.0)
        for j in k.range(size):
            shifted, weight = self.shifted_logit_and_weight(j)
            total.value += weight
            weighted_logits.value += weight * shifted
        self.total = k.where(self.usable, total.value, 1.0)
        self.log_total = exact.log(self.total)
        self.entropy = self.log_total - weighted_logits.value / self.total

    def masked_logit(self, j: int | Lane) -> Lane:
        x = self._logit(j).to("f32")
        return x if self._legal is None else self.k.where(self._legal(j), x, -math.inf)

    def shifted_logit_and_weight(self, j: int | Lane) -> tuple[Lane, Lane]:
        """The logit minus the largest one, and its exponential. Both are 0 for an action of probability zero."""
        shifted = self.masked_logit(j) - self.max_logit
        possible = self.usable & (shifted > _MIN_SHIFTED_LOGIT)
        shifted = self.k.where(possible, shifted, 0.0)
        return shifted, self.k.where(possible, exact.exp(shifted), 0.0)

    def sample(self, bits: Lane | None) -> tuple[Lane, Lane]:
        """An action and its log-probability, or -1 and 0 if it is not usable. With no random bits it is the argmax."""
        k = self.k
        # The argmax is the first action with the largest logit. A sample inverts the cumulative distribution.
        threshold = None if bits is None else _uniform(top_bits(bits, 24)) * self.total
        action = k.variable(-1)
        logit = k.variable(0.0)
        cumulative = k.variable(0.0)
        for j in k.range(self.size):
            shifted, weight = self.shifted_logit_and_weight(j)
            qualifies = (shifted == 0.0) & (action.value < 0) if threshold is None else cumulative.value <= threshold
            # The last action that qualifies is taken, so rounding can never lead to one with no weight.
            taken = (weight > 0.0) & qualifies
            action.value = k.where(taken, j, action.value)
            logit.value = k.where(taken, shifted, logit.value)
            cumulative.value += weight
        return action.value, logit.value - self.log_total


class Gaussian:
    """The normal distribution of continuous dimension `j`.

    `action_scales` is [envs, 3, dims]: the centre of each dimension's range, half its range (0 if that env does not use
    the dimension), and the initial standard deviation in half ranges. The head's mean and log standard deviation are
    relative to those.
    """

    def __init__(
        self, k: Lanes, action_head: ActionHead, head: Array, action_scales: Array, env_id: int | Lane, j: int | Lane
    ) -> None:
        self.k = k
        centre = action_scales[env_id, 0, j]
        self.half_range = action_scales[env_id, 1, j]
        initial_std = action_scales[env_id, 2, j]
        self.used = self.half_range > 0.0
        self.log_std = head[k.row, action_head.continuous_dims + j]
        self.mean = centre + self.half_range * head[k.row, j]
        std = self.half_range * initial_std * exact.exp(k.clamp(self.log_std, MIN_LOG_STD, MAX_LOG_STD))
        self.std = k.where(self.used, std, 1.0)

    def z_score(self, action: Lane) -> Lane:
        return (action.to("f32") - self.mean) / self.std

    def log_prob(self, action: Lane) -> Lane:
        z = self.z_score(action)
        return self.k.where(self.used, -0.5 * z * z - exact.log(self.std) - HALF_LOG_TAU, 0.0)


def _uniform(bits: Lane) -> Lane:
    """A float32 in [0, 1) from 24 random bits."""
    return bits.to("i32").to("f32") * 2.0**-24


def _reader(array: Array, row: Lane, start: int | Lane = 0) -> Callable[[int | Lane], Lane]:
    """Reads one row of a 2-D array, counting columns from `start`."""
    return lambda j: array[row, start + j]


def _softmaxes(
    k: Lanes, action_head: ActionHead, head: Array, legal_mask: Array | None, mask_row: Lane
) -> Iterator[tuple[int | Lane, int | Lane, Softmax]]:
    """Each discrete action's index, its first entry in the head, and its softmax. Equal neighbours share a loop."""
    index = start = 0
    for size, neighbours in groupby(action_head.discrete_sizes):
        count = len(list(neighbours))
        for i in k.range(count):
            first = start + i * size
            legal = _reader(legal_mask, mask_row, first) if legal_mask else None
            yield index + i, first, Softmax(k, size, _reader(head, k.row, first), legal)
        index += count
        start += count * size


def _argmax_legal(k: Lanes, size: int, values: Array, legal_mask: Array | None) -> Lane:
    legal = _reader(legal_mask, k.row) if legal_mask else None
    action, _ = Softmax(k, size, _reader(values, k.row), legal).sample(None)
    return action


def _uniform_legal(k: Lanes, size: int, legal_mask: Array | None, bits: Lane) -> Lane:
    """It uses the top 24 of the bits, which leaves the low ones for another draw."""
    legal = _reader(legal_mask, k.row) if legal_mask else None
    action, _ = Softmax(k, size, lambda j: k.lift(0.0), legal).sample(bits)
    return action


def _next_bits(k: Lanes, rng_states: Array, advance: bool = True) -> Lane:
    """64 bits from the row's splitmix64 generator. Unless it advances, the next call gives the same bits."""
    state = rng_states[k.row]
    if advance:
        rng_states[k.row] = state + MIX_INCREMENT
    return k.hash(state)


@kernel()
def random_bits(k: Lanes, rng_states: Array, out: Array) -> None:
    out[k.row] = _next_bits(k, rng_states)


@kernel()
def sample_actions(
    k: Lanes,
    head: Array,
    rng_states: Array,
    legal_mask: Array | None,
    env_ids: Array | None,
    action_start: Array,
    action_scales: Array,
    discrete_actions: Array | None,
    continuous_actions: Array | None,
    log_prob: Array,
    noise_salts: Array | None,
    *,
    action_head: ActionHead,
    greedy: bool,
    advance_rng: bool,
) -> None:
    """Writes `discrete_actions`, counted from `action_start`, unclipped `continuous_actions`, and their `log_prob`.

    In a mixed batch, a row with a discrete action gets it one-hot in `continuous_actions` too.

    Calls that do not `advance_rng` use the same noise, unless their `noise_salts` differ. That has two entries: one
    for the discrete actions and one for the continuous ones.
    """
    bits = _next_bits(k, rng_states, advance_rng)

    def noise_bits(index: int | Lane, kind: int) -> Lane:
        return k.hash(bits ^ index, noise_salts[kind]) if noise_salts else k.hash(bits ^ index)

    total_log_prob = k.variable(0.0)
    choice = None
    if discrete_actions:
        for index, _, softmax in _softmaxes(k, action_head, head, legal_mask, k.row):
            choice, choice_log_prob = softmax.sample(None if greedy else noise_bits(index, 0))
            discrete_actions[k.row, index] = choice + action_start[index]
            total_log_prob.value += choice_log_prob
    if continuous_actions:
        for j in k.range(action_head.continuous_dims):
            normal = Gaussian(k, action_head, head, action_scales, env_ids[k.row] if env_ids else 0, j)
            noise = 0.0 if greedy else rng.normal_from_bits(noise_bits(j, 1), 30, lambda x: x.to("i32").to("f32"))
            action = normal.mean + normal.std * noise
            if_unused = normal.mean if choice is None else (choice == j).to("f32")
            continuous_actions[k.row, j] = k.where(normal.used, action, if_unused)
            total_log_prob.value += normal.log_prob(action)
    log_prob[k.row] = total_log_prob.value


@kernel()
def policy_loss_gradient(
    k: Lanes,
    head: Array,
    head_gradient: Array,
    minibatch_rows: Array,
    legal_mask: Array | None,
    env_ids: Array | None,
    action_start: Array,
    action_scales: Array,
    discrete_actions: Array | None,
    continuous_actions: Array | None,
    old_log_prob: Array,
    valid: Array | None,
    advantages: Array,
    advantage_mean: Array,
    advantage_inverse_std: Array,
    statistics: Array | None,
    *,
    action_head: ActionHead,
    clip: float,
    entropy_weight: float,
) -> None:
    """Writes the gradient of PPO's clipped surrogate loss with an entropy bonus (Schulman et al. 2017):

        loss = -min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage) - entropy_weight * entropy

    Row i of `head` and `head_gradient` belongs to row `minibatch_rows[i]` of the rollout's tensors. A row that is not
    `valid` keeps only the entropy bonus. `learn.ppo.ppo_loss` is the definition. Column i of `statistics` gets the
    row's `POLICY_STATISTICS`, or zeros if it is not `valid`.
    """
    row = minibatch_rows[k.row]
    env_id = env_ids[row] if env_ids else 0
    dims = action_head.continuous_dims

    log_prob = k.variable(0.0)
    entropy = k.variable(0.0)
    if discrete_actions:
        for index, first, softmax in _softmaxes(k, action_head, head, legal_mask, row):
            choice = k.maximum(discrete_actions[row, index] - action_start[index], 0)
            choice_log_prob = head[k.row, first + choice] - softmax.max_logit - softmax.log_total
            log_prob.value += k.where(softmax.usable, choice_log_prob, 0.0)
            entropy.value += softmax.entropy
    if continuous_actions:
        for j in k.range(dims):
            normal = Gaussian(k, action_head, head, action_scales, env_id, j)
            log_prob.value += normal.log_prob(continuous_actions[row, j])
            entropy.value += k.where(normal.used, exact.log(normal.std) + (0.5 + HALF_LOG_TAU), 0.0)

    # Advantage normalisation, by the statistics of the whole rollout.
    advantage = (advantages[row, 0] - advantage_mean[env_id, 0]) * advantage_inverse_std[env_id, 0]
    log_ratio = k.minimum(log_prob.value - old_log_prob[row], MAX_LOG_RATIO)
    ratio = exact.exp(log_ratio)
    clipped = k.where(advantage > 0.0, ratio > 1 + clip, ratio < 1 - clip)
    ignored = clipped | ~valid[row] if valid else clipped
    # The derivative of the clipped surrogate objective with respect to the log-probability.
    surrogate_gradient = k.where(ignored, 0.0, ratio * advantage)
    if statistics:
        surrogate = k.where(clipped, k.clamp(ratio, 1 - clip, 1 + clip), ratio) * advantage
        approx_kl = k.maximum(ratio - 1.0 - log_ratio, 0.0)  # Schulman's estimate, which only rounding makes negative.
        figures = -surrogate, entropy.value, approx_kl, (abs(ratio - 1.0) > clip).to("f32"), k.lift(1.0)
        for at, figure in enumerate(figures):
            statistics[at, k.row] = k.where(valid[row], figure, 0.0) if valid else figure

    if discrete_actions:
        for index, first, softmax in _softmaxes(k, action_head, head, legal_mask, row):
            choice = discrete_actions[row, index] - action_start[index]
            for j in k.range(softmax.size):
                shifted, weight = softmax.shifted_logit_and_weight(j)
                probability = weight / softmax.total
                entropy_term = entropy_weight * probability * (shifted - softmax.log_total + softmax.entropy)
                surrogate_term = surrogate_gradient * (probability - (choice == j).to("f32"))
                head_gradient[k.row, first + j] = surrogate_term + entropy_term
    if continuous_actions:
        for j in k.range(dims):
            normal = Gaussian(k, action_head, head, action_scales, env_id, j)
            z = normal.z_score(continuous_actions[row, j])
            mean_gradient = -surrogate_gradient * z * normal.half_range / normal.std
            if_unused = head_gradient[k.row, j] if discrete_actions else 0.0
            head_gradient[k.row, j] = k.where(normal.used, mean_gradient, if_unused)
            log_std_gradient = surrogate_gradient * (1.0 - z * z) - entropy_weight
            # Where the log standard deviation is clamped, only a gradient that leads back into its range counts.
            leads_away = k.where(log_std_gradient > 0.0, normal.log_std < MIN_LOG_STD, normal.log_std > MAX_LOG_STD)
            head_gradient[k.row, dims + j] = k.where(normal.used & ~leads_away, log_std_gradient, 0.0)


@kernel()
def value_loss_gradient(
    k: Lanes,
    values: Array,
    value_gradient: Array,
    minibatch_rows: Array,
    value_targets: Array,
    valid: Array | None,
    statistics: Array | None,
    *,
    width: int,
    weight: float,
) -> None:
    """Writes the gradient of `weight * 0.5 * (value - target) ** 2`, and zero for a row that is not `valid`."""
    row = minibatch_rows[k.row]
    loss = k.variable(0.0)
    for j in k.range(width):
        error = values[k.row, j] - value_targets[row, j]
        error = k.where(valid[row], error, 0.0) if valid else error
        value_gradient[k.row, j] = weight * error
        loss.value += 0.5 * error * error
    if statistics:
        statistics[0, k.row] = loss.value
        statistics[1, k.row] = valid[row] if valid else 1.0


@kernel()
def epsilon_greedy(
    k: Lanes,
    q_values: Array,
    rng_states: Array,
    legal_mask: Array | None,
    epsilon: Array,
    actions: Array,
    *,
    num_actions: int,
    action_start: int,
) -> None:
    """Writes a uniformly random legal action with probability `epsilon[0]`, and otherwise the best legal one."""
    bits = _next_bits(k, rng_states)
    best = _argmax_legal(k, num_actions, q_values, legal_mask)
    random = _uniform_legal(k, num_actions, legal_mask, bits)
    explores = _uniform(bits & _LOW_24_BITS) < epsilon[0]
    actions[k.row] = action_start + k.where(explores, random, best)


@kernel()
def q_loss_gradient(
    k: Lanes,
    q_values: Array,
    q_gradient: Array,
    next_q_values: Array,
    next_target_q_values: Array,
    next_legal_mask: Array | None,
    action: Array,
    reward: Array,
    terminated: Array,
    discount: Array,
    importance_weights: Array,
    td_errors: Array,
    *,
    num_actions: int,
    action_start: int,
) -> None:
    """Writes the TD errors of double Q-learning, and the gradient of their Huber loss.

    The online network picks the next action, and the target network gives the value to bootstrap from.
    """
    best = _argmax_legal(k, num_actions, next_q_values, next_legal_mask)
    next_value = discount[k.row] * next_target_q_values[k.row, k.maximum(best, 0)]
    bootstrap = k.where(terminated[k.row] | (best < 0), 0.0, next_value)
    taken = k.clamp(action[k.row] - action_start, 0, num_actions - 1)
    td_error = q_values[k.row, taken] - (reward[k.row].to("f32") + bootstrap)
    td_errors[k.row] = td_error
    for j in k.range(num_actions):
        q_gradient[k.row, j] = k.where(taken == j, importance_weights[k.row] * k.clamp(td_error, -1.0, 1.0), 0.0)


@kernel()
def random_moves(
    k: Lanes,
    rng_states: Array,
    legal_mask: Array | None,
    chosen: Array,
    played: Array,
    on_policy: Array,
    *,
    num_actions: int,
    action_start: int,
    probability: float,
) -> None:
    """With some probability, a uniformly random legal action is played. `on_policy` is true where `chosen` was."""
    bits = _next_bits(k, rng_states)
    random = _uniform_legal(k, num_actions, legal_mask, bits)
    keeps_choice = (bits & _LOW_24_BITS) >= round(probability * 2**24)
    on_policy[k.row] = keeps_choice
    played[k.row] = k.where(keeps_choice, chosen[k.row], action_start + random)
