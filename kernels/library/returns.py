"""Lane kernels along a rollout's time axis. Rewards are [T, rows, terms], and the end flags [T, instances]."""

from typing import Any

from ..lanes import Array, Lane, Lanes, kernel


def _total(k: Lanes, reward: Array, t: Any, row: Lane, terms: int) -> Lane:
    total = k.variable(0.0)
    for j in k.range(terms):
        total.value += reward[t, row, j].to("f32")
    return total.value


def _whose(k: Lanes, sources: Array | None, seats: int) -> tuple[Lane, Lane]:
    """This agent's row among all agents' rows, and its instance."""
    row = sources[k.row] if sources else k.row
    return row, row if seats == 1 else row // seats


@kernel()
def advantages(
    k: Lanes,
    reward: Array,
    terminated: Array,
    truncated: Array,
    values: Array,
    final_values: Array,
    sources: Array | None,
    envs: Array | None,
    scale: Array | None,
    player: Array | None,
    final_player: Array | None,
    advantages: Array,
    targets: Array | None,
    *,
    steps: int,
    seats: int,
    terms: int,
    gamma: float,
    lam: float,
    final_everywhere: bool = False,
) -> None:
    """Generalised advantage estimates (Schulman et al. 2016), and value targets.

    `values` has a step more than the rest. `final_values` is read only at a truncation, unless `final_everywhere`.
    In a turn-based game each term is a seat's reward and gets an estimate of its own; entry j of the values and of
    the results is then for the seat j places after the mover. In any other the terms are added up.
    """
    row, instance = _whose(k, sources, seats)
    for seat in k.range(terms if player else 1):

        def entry(movers: Array | None, t: Any, seat: Any = seat) -> Any:
            if movers is None:
                return 0
            ahead = seat - k.clamp(movers[t, instance], 0, terms - 1)
            return k.where(ahead < 0, ahead + terms, ahead)

        later = k.variable(0.0)
        for back in k.range(steps):
            t = steps - 1 - back
            gain = reward[t, row, seat].to("f32") if player else _total(k, reward, t, row, terms)
            gain = gain * scale[envs[t, k.row] if envs else 0, 0] if scale else gain
            ended, cut = terminated[t, instance], truncated[t, instance]
            following = final_values[t, k.row, entry(final_player, t)]
            if not final_everywhere:
                following = k.where(cut, following, values[t + 1, k.row, entry(player, t + 1)])
            now = entry(player, t)
            value = values[t, k.row, now]
            error = gain + gamma * k.where(ended, 0.0, following) - value
            later.value = error + gamma * lam * k.where(ended | cut, 0.0, later.value)
            advantages[t, k.row, now] = later.value
            if targets:
                targets[t, k.row, now] = later.value + value


@kernel()
def discounted(
    k: Lanes,
    reward: Array,
    terminated: Array,
    truncated: Array,
    sources: Array | None,
    running: Array,
    out: Array,
    *,
    steps: int,
    seats: int,
    terms: int,
    gamma: float,
) -> None:
    """The discounted sum of each episode's rewards so far. Its size is that of the values to be learned."""
    row, instance = _whose(k, sources, seats)
    total = k.variable(running[k.row])
    for t in k.range(steps):
        out[t, k.row] = so_far = gamma * total.value + _total(k, reward, t, row, terms)
        total.value = k.where(terminated[t, instance] | truncated[t, instance], 0.0, so_far)
    running[k.row] = total.value


@kernel()
def episodes(
    k: Lanes,
    reward: Array,
    terminated: Array,
    truncated: Array,
    envs: Array | None,
    valid: Array | None,
    running: Array,
    last: Array,
    totals: Array,
    *,
    steps: int,
    terms: int,
    groups: int,
) -> None:
    """`running` and `last` are float64 [terms + 1, instances]: each term's return, and then the length.

    `totals` has such a table for each env of a mixed batch, with the number of episodes as one more row.
    """

    def tally(j: Any, gain: Any) -> None:
        current, latest = (k.variable(x[j, k.row] if gain else 0.0, "f64") for x in (running, last))
        sums = [k.variable(totals[group, j, k.row]) for group in range(groups)]
        for t in k.range(steps):
            over = terminated[t, k.row] | truncated[t, k.row]
            so_far = current.value + (gain(t) if gain else 1.0)
            current.value, latest.value = (
                k.where(over, 0.0, so_far if gain else current.value),
                k.where(over, so_far, latest.value),
            )
            for group, total in enumerate(sums):
                total.value += k.where(over & (envs[t, k.row] == group) if envs else over, so_far, 0.0)
        for group, total in enumerate(sums):
            totals[group, j, k.row] = total.value
        if gain:
            running[j, k.row], last[j, k.row] = current.value, latest.value

    for j in k.range(terms):
        tally(j, lambda t, j=j: reward[t, k.row, j].to("f64"))
    tally(terms, lambda t: valid[t, k.row].to("f64") if valid else 1.0)
    tally(terms + 1, None)
