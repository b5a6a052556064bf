"""Lane kernels along a rollout's time axis: GAE, discounted returns, and episode statistics.

Rewards are [T, rows, reward_terms], and `terminated` and `truncated` are [T, instances]. Where several agents act at
once, each instance has `agents` adjacent rows. `agent_rows` picks some of those rows, and without it all are taken.
"""

from collections.abc import Callable

from ..lanes import Array, Lane, Lanes, kernel


def _summed_reward(k: Lanes, rewards: Array, t: int | Lane, row: Lane, reward_terms: int) -> Lane:
    total = k.variable(0.0)
    for j in k.range(reward_terms):
        total.value += rewards[t, row, j].to("f32")
    return total.value


def _row_and_instance(k: Lanes, agent_rows: Array | None, agents: int) -> tuple[Lane, Lane]:
    """This agent's row among all agents' rows, and the instance that it plays in."""
    row = agent_rows[k.row] if agent_rows else k.row
    instance = row if agents == 1 else row // agents
    return row, instance


@kernel()
def compute_gae(
    k: Lanes,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    values: Array,
    final_values: Array,
    agent_rows: Array | None,
    env_ids: Array | None,
    reward_scale: Array | None,
    player: Array | None,
    final_player: Array | None,
    advantages: Array,
    value_targets: Array | None,
    *,
    steps: int,
    agents: int,
    reward_terms: int,
    gamma: float,
    gae_lambda: float,
    always_use_final_values: bool = False,
) -> None:
    """Generalised advantage estimation (GAE, Schulman et al. 2016). Writes `advantages` and `value_targets`.

    A step bootstraps from the next entry of `values`, which has T + 1 steps. A truncated step bootstraps from
    `final_values`, the value of `info["final_obs"]`, and a terminated one from zero. With `always_use_final_values`,
    `final_values` serves as the next value of every step, and `values` needs only T steps.

    In a turn-based game, which has a `player`, each reward term belongs to a seat and gets an estimate of its own.
    Column j of the values and of the results is then for the seat j places after the player to move. In any other game
    the terms are added up.
    """
    row, instance = _row_and_instance(k, agent_rows, agents)

    def column_of(seat: int | Lane, to_move: Array | None, t: int | Lane) -> int | Lane:
        if to_move is None:
            return 0
        places_after = seat - k.clamp(to_move[t, instance], 0, reward_terms - 1)
        return k.where(places_after < 0, places_after + reward_terms, places_after)

    for seat in k.range(reward_terms if player else 1):
        gae = k.variable(0.0)
        for steps_from_end in k.range(steps):
            t = steps - 1 - steps_from_end
            reward = rewards[t, row, seat].to("f32") if player else _summed_reward(k, rewards, t, row, reward_terms)
            if reward_scale:  # Reward normalisation.
                env_id = env_ids[t, k.row] if env_ids else 0
                reward = reward * reward_scale[env_id, 0]
            is_terminated = terminated[t, instance]
            is_truncated = truncated[t, instance]

            next_value = final_values[t, k.row, column_of(seat, final_player, t)]
            if not always_use_final_values:
                next_value = k.where(is_truncated, next_value, values[t + 1, k.row, column_of(seat, player, t + 1)])
            bootstrap = k.where(is_terminated, 0.0, next_value)

            column = column_of(seat, player, t)
            value = values[t, k.row, column]
            delta = reward + gamma * bootstrap - value
            gae.value = delta + gamma * gae_lambda * k.where(is_terminated | is_truncated, 0.0, gae.value)
            advantages[t, k.row, column] = gae.value
            if value_targets:
                value_targets[t, k.row, column] = gae.value + value


@kernel()
def discounted_returns(
    k: Lanes,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    agent_rows: Array | None,
    running_return: Array,
    out: Array,
    *,
    steps: int,
    agents: int,
    reward_terms: int,
    gamma: float,
) -> None:
    """Writes `out[t] = gamma * out[t - 1] + reward[t]` within each episode: the statistic for reward normalisation.

    `running_return` carries the sum from one rollout to the next.
    """
    row, instance = _row_and_instance(k, agent_rows, agents)
    carried = k.variable(running_return[k.row])
    for t in k.range(steps):
        discounted = gamma * carried.value + _summed_reward(k, rewards, t, row, reward_terms)
        out[t, k.row] = discounted
        carried.value = k.where(terminated[t, instance] | truncated[t, instance], 0.0, discounted)
    running_return[k.row] = carried.value


@kernel()
def record_episodes(
    k: Lanes,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    env_ids: Array | None,
    valid: Array | None,
    running: Array,
    last: Array,
    totals: Array,
    *,
    steps: int,
    reward_terms: int,
    num_env_ids: int,
) -> None:
    """Adds T steps to the episode statistics.

    `running` is for the unfinished episodes and `last` for the latest finished ones. Both are float64
    [reward_terms + 1, instances]: the return of each term, and then the length. `totals` sums all finished episodes in
    one such table for each env of a mixed batch, with the number of episodes as one more statistic.
    """

    def is_done(t: int | Lane) -> Lane:
        return terminated[t, k.row] | truncated[t, k.row]

    def belongs_to(env_id: int, t: int | Lane, done: Lane) -> Lane:
        return done & (env_ids[t, k.row] == env_id) if env_ids else done

    def sum_over_episodes(statistic: int | Lane, increment: Callable[[int | Lane], Lane | float]) -> None:
        current = k.variable(running[statistic, k.row], "f64")
        latest = k.variable(last[statistic, k.row], "f64")
        sums = [k.variable(totals[env_id, statistic, k.row]) for env_id in range(num_env_ids)]
        for t in k.range(steps):
            done = is_done(t)
            so_far = current.value + increment(t)
            current.value = k.where(done, 0.0, so_far)
            latest.value = k.where(done, so_far, latest.value)
            for env_id, total in enumerate(sums):
                total.value += k.where(belongs_to(env_id, t, done), so_far, 0.0)
        for env_id, total in enumerate(sums):
            totals[env_id, statistic, k.row] = total.value
        running[statistic, k.row] = current.value
        last[statistic, k.row] = latest.value

    def sum_returns(term: int | Lane) -> None:
        sum_over_episodes(term, lambda t: rewards[t, k.row, term].to("f64"))

    def count_episodes(statistic: int) -> None:
        counts = [k.variable(totals[env_id, statistic, k.row]) for env_id in range(num_env_ids)]
        for t in k.range(steps):
            done = is_done(t)
            for env_id, count in enumerate(counts):
                count.value += k.where(belongs_to(env_id, t, done), k.lift(1.0, "f64"), 0.0)
        for env_id, count in enumerate(counts):
            totals[env_id, statistic, k.row] = count.value

    for term in k.range(reward_terms):
        sum_returns(term)
    sum_over_episodes(reward_terms, lambda t: valid[t, k.row].to("f64") if valid else 1.0)  # The length.
    count_episodes(reward_terms + 1)
