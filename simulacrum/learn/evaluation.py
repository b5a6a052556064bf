"""How good a policy is: its evaluation on new episodes after training, and the return to report during training."""

import math
import time
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from simulacrum.learn.config import FilledConfig
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.learner import Learner
from simulacrum.learn.policy import Policy
from simulacrum.learn.runs import Progress
from simulacrum.runtime.env import Env
from simulacrum.runtime.episodes import Summary
from simulacrum.runtime.factory import EnvSource, make
from simulacrum.runtime.scoring import Estimate, Player, Score, score

_MAX_ROWS = 4096
_MAX_STEP_BYTES = 2**28
_MONITORED_GAMES = 256
_MAX_MONITORING_FRACTION = 0.04  # Of the run's time.
_SCRIPTED_OPPONENT_DIVISOR = 4  # An opponent other than "uniform" gets this many times fewer episodes.


class ScoreEntry(TypedDict):
    mean_return: float
    standard_error: float
    wins: NotRequired[float]  # The share of games won, in a turn-based game.


class ScoreDetails(TypedDict, total=False):
    envs: dict[str, ScoreEntry]  # In a mixed batch, each env.
    seats: list[ScoreEntry]  # In a team, each seat.
    instead: dict[str, ScoreEntry]  # In a team, each scripted player when it takes the learners' seats.
    against: dict[str, list[ScoreEntry]]  # In a turn-based game, the policy in each seat against each opponent.


class Evaluation(NamedTuple):
    estimate: Estimate
    episodes: int
    details: ScoreDetails


def _evaluation_seed(config: FilledConfig, process_group: ProcessGroup) -> int:
    """Training's seeds are below 2**63, so this one gives episodes that the policy has not seen."""
    return 2**63 + (config.seed + process_group.rank * 2**40) % 2**63


def evaluate(
    source: EnvSource,
    options: Mapping[str, Any],
    players: list[Player],
    config: FilledConfig,
    trained_on: Env,
    process_group: ProcessGroup,
) -> Evaluation:
    """Evaluates the players on `make(source, **options)`. Each rank plays its share of `config.episodes`."""
    interface = trained_on.interface
    episodes = -(-config.episodes // process_group.size)
    if any(isinstance(x, VectorEnv) for x in (source, *options.values())):
        env = trained_on  # The user's own vector env cannot be made again.
    else:
        max_rows = trained_on.num_envs  # An outside env's rows may be costly.
        if interface.fields:
            max_rows = min(_MAX_ROWS, _MAX_STEP_BYTES // sum(spec.nbytes for spec in interface.outputs))
        rows_per_member = max(1, min(episodes, max_rows))
        env = make(source, (len(interface.adapters) or 1) * rows_per_member, **options)

    policy = next(player for player in players if isinstance(player, Policy))
    evaluator = _Evaluator(env, policy, episodes, _evaluation_seed(config, process_group), process_group)
    try:
        if "player" in interface.situation:
            return evaluator.against_each_opponent()
        return evaluator.as_trained(players)
    finally:
        policy.seed(0)
        if env is not trained_on:
            env.close()


class _Evaluator:
    def __init__(self, env: Env, policy: Policy, episodes: int, seed: int, process_group: ProcessGroup) -> None:
        self.env = env
        self.policy = policy
        self.episodes = episodes  # On this rank, for each member of a mixed batch.
        self.seed = seed
        self.process_group = process_group
        self.members = len(env.interface.adapters) or 1

    def as_trained(self, players: list[Player]) -> Evaluation:
        """For one agent, a team or a mixed batch."""
        env = self.env
        (result,) = self._play([players], self.episodes)
        details: ScoreDetails = {}
        if self.members > 1:
            env_ids = env.situation()["env_id"].cpu().repeat(len(result.returns) // env.num_envs)
            details["envs"] = {
                name: _entry(Estimate.of(result.returns[env_ids == env_id, 0]))
                for env_id, name in enumerate(self.policy.task.env_names)
            }
        elif env.seats > 1:
            details["seats"] = [_entry(estimate) for estimate in result.seats]
            details["instead"] = {}
            for baseline in env.scripted_players:
                lineup = [baseline if player is self.policy else player for player in players]
                scores = self._play([lineup], self.episodes, optional_player=baseline)
                if scores:
                    details["instead"][baseline] = _entry(scores[0].team)
        returns = result.returns.mean(1) if env.seats > 1 else result.returns.sum(1)
        return Evaluation(Estimate.of(returns), len(returns), details)

    def against_each_opponent(self) -> Evaluation:
        """For a turn-based game. The policy takes each seat in turn, and its mean return is against uniform play."""
        env = self.env
        against: dict[str, list[ScoreEntry]] = {}
        returns = {}
        for opponent in env.scripted_players:
            divisor = env.seats if opponent == "uniform" else env.seats * _SCRIPTED_OPPONENT_DIVISOR
            lineups = [_seated(env, self.policy, seat, opponent) for seat in range(env.seats)]
            scores = self._play(lineups, -(-self.episodes // divisor), optional_player=opponent)
            if not scores:
                continue
            against[opponent] = [{**_entry(x.seats[seat]), "wins": x.wins(seat).mean} for seat, x in enumerate(scores)]
            returns[opponent] = torch.cat([x.returns[:, seat] for seat, x in enumerate(scores)])
        return Evaluation(Estimate.of(returns["uniform"]), len(returns["uniform"]), {"against": against})

    def _play(self, lineups: list[list[Player]], episodes: int, optional_player: str | None = None) -> list[Score]:
        """The score of each lineup, gathered from all ranks.

        The user did not ask for an `optional_player`, so its failure must not cost them the trained policy. If it fails
        on any rank, the result is empty.
        """
        scores = []
        failure = None
        try:
            for lineup in lineups:
                self.policy.seed(self.seed)
                scores.append(score(self.env, lineup, episodes * self.members, self.seed))
        except Exception as error:
            if optional_player in (None, "uniform"):
                raise
            failure = error
        failed = torch.tensor([float(failure is not None)], device=self.env.device)
        if self.process_group.all_reduce(failed).item():
            if failure:
                message = f"the scripted player {optional_player!r} failed, so it is left out: {failure}"
                warnings.warn(message, stacklevel=2)
            return []
        return [Score(self._gather(x.returns), self._gather(x.lengths), self._gather(x.terminated)) for x in scores]

    def _gather(self, by_episode: Tensor) -> Tensor:
        total = len(by_episode) * self.process_group.size
        return self.process_group.all_gather_rows(by_episode.to(self.env.device), total).cpu()


def _entry(estimate: Estimate) -> ScoreEntry:
    return {"mean_return": estimate.mean, "standard_error": estimate.standard_error}


def _seated(env: Env, policy: Policy, seat: int, opponent: str) -> list[Player]:
    return [policy if other == seat else opponent for other in range(env.seats)]


class Monitor:
    """Makes the progress reports.

    In self-play the seats' returns add up to zero, so there it reports those of a few games against uniform play.
    """

    def __init__(self, source: EnvSource, options: Mapping[str, Any], learner: Learner) -> None:
        self.learner = learner
        self.seed = _evaluation_seed(learner.config, learner.process_group)
        self.env = None
        if learner.task.turn_based and learner.process_group.is_leader:
            self.env = make(source, min(_MONITORED_GAMES, learner.env.num_envs), **options)
        self.next_time: float | None = None

    def progress(self, summary: Summary, steps: int, total_steps: int, speed: float, seconds: float) -> Progress:
        by_env = {name: x.mean_return for name, x in summary.by_env.items()}
        if self.env:
            mean_return = self._return_against_uniform(self.env)
        elif by_env:
            mean_return = sum(by_env.values()) / len(by_env)
        else:  # The summary averages over one agent's reward terms, which the learner adds up.
            mean_return = summary.mean_return * self.learner.task.reward_terms
        return Progress(
            steps=steps,
            total_steps=total_steps,
            steps_per_second=speed,
            mean_return=mean_return,
            mean_length=summary.mean_length,
            episodes=summary.episodes,
            seconds=seconds,
            by_env=by_env,
        )

    def _return_against_uniform(self, env: Env) -> float:
        """NaN if playing again so soon would take too much of the run's time."""
        started = time.monotonic()
        if self.next_time is not None and started < self.next_time:
            return math.nan
        self.seed = 2**63 + (self.seed + 1) % 2**63
        lineups = [_seated(env, self.learner.policy, seat, "uniform") for seat in range(env.seats)]
        means = [score(env, lineup, seed=self.seed).seats[seat].mean for seat, lineup in enumerate(lineups)]
        if self.next_time is None:  # The first time is mostly compiling, so it says nothing about the cost.
            self.next_time = started
        else:
            self.next_time = started + (time.monotonic() - started) / _MAX_MONITORING_FRACTION
        return sum(means) / len(means)
