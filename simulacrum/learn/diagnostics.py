"""The figures that show how PPO's latest round went."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from simulacrum.learn.actor_critic import STATISTICS, ActorCritic
from simulacrum.learn.distributed import ProcessGroup


def ppo_diagnostics(
    groups: Sequence[ActorCritic], own_totals: Mapping[str, Tensor], process_group: ProcessGroup
) -> dict[str, float]:
    """Means over the samples of the latest epoch, on all ranks. `own_totals` are those of a user's loss."""
    totals = torch.stack([_totals_of(group) for group in groups]).sum(0)
    summed = process_group.all_reduce(torch.cat([totals, *own_totals.values()])).tolist()
    sums = dict(zip(STATISTICS, summed, strict=False))
    error, target, error_square, target_square, *own = summed[len(STATISTICS) :]

    def variance(total: float, squares: float) -> float:
        return mean(squares, sums["value_samples"]) - mean(total, sums["value_samples"]) ** 2

    target_variance = variance(target, target_square)
    varies = target_variance > 1e-12 * mean(target_square, sums["value_samples"])
    figures = {
        "policy_loss": mean(sums["policy_loss"], sums["policy_samples"]),
        "value_loss": mean(sums["value_loss"], sums["value_samples"]),
        "entropy": mean(sums["entropy"], sums["policy_samples"]),
        "approx_kl": mean(sums["approx_kl"], sums["policy_samples"]),
        "clip_fraction": mean(sums["clip_fraction"], sums["policy_samples"]),
        "explained_variance": 1 - max(0, variance(error, error_square)) / target_variance if varies else math.nan,
    }
    return figures | {f"loss/{name}": mean(*own[2 * at : 2 * at + 2]) for at, name in enumerate(own_totals)}


def mean(total: float, count: float) -> float:
    return total / count if count else math.nan


def _totals_of(group: ActorCritic) -> Tensor:
    """The sum of each statistic, then those of the value errors and the value targets, and then of their squares."""
    # An advantage is the target less the value that the critic gave in the rollout.
    pair = torch.stack([x.flatten(0, 1)[:, 0] for x in (group.advantages, group.value_targets)]).double()
    if group.valid is not None:
        pair *= group.valid
    return torch.cat([group.statistics.sum(1).double(), pair.sum(1), torch.linalg.vecdot(pair, pair)])
