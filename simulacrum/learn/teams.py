"""Who holds each seat while PPO trains: the learner, or a scripted player."""

from torch import Tensor

from simulacrum.learn.config import LEARNER, PPOConfig
from simulacrum.learn.rollout import Rollout
from simulacrum.learn.task import Task
from simulacrum.runtime.scoring import Lineup


def team_of(task: Task, config: PPOConfig) -> list[str]:
    """For each seat, `LEARNER` or a scripted player's name."""
    team = config.team.split(",")
    if team == [LEARNER]:
        return team * task.agents
    if task.agents == 1:
        raise ValueError(
            f"team is for games whose action and reward lead with an agent axis, which {task.name}'s do not"
        )
    if len(team) != task.agents or LEARNER not in team:
        raise ValueError(f"team must name {task.agents} players, at least one of them {LEARNER!r}; got {config.team!r}")
    return team


def seat_groups_of(task: Task, config: PPOConfig) -> list[list[int]]:
    """The learner's seats, grouped by the networks that they share."""
    seats = [seat for seat, name in enumerate(team_of(task, config)) if name == LEARNER]
    return [seats] if config.shared_policy else [[seat] for seat in seats]


class ScriptedSeats:
    """The scripted players choose for every seat, and the learners then overwrite their own."""

    def __init__(self, rollout: Rollout, team: list[str], seed: int, first_row: int) -> None:
        stand_in = next(name for name in team if name != LEARNER)
        self._lineup = Lineup(rollout.env, [stand_in if name == LEARNER else name for name in team], seed, first_row)
        self._steps = [(rollout.seen_at(t), rollout.actions[t]) for t in range(rollout.horizon)]

    @property
    def rng_states(self) -> Tensor:
        return self._lineup.rng_states

    def act(self, t: int) -> None:
        seen, actions = self._steps[t]
        actions.copy_(self._lineup(seen["obs"], seen))
