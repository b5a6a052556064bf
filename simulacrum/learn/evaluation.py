"""How good a policy is: its evaluation on new episodes after training, and the return to report during training."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, NamedTuple, NotRequired, TypedDict, TypeVar

import torch
from torch import Tensor

from simulacrum.learn.config import Config
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.evaluation_env import copy_tunables, make_for_evaluation, rows_for
from simulacrum.learn.learner import Learner
from simulacrum.learn.policy import Policy
from simulacrum.learn.runs import Progress
from simulacrum.runtime.env import Env
from simulacrum.runtime.episodes import Summary
from simulacrum.runtime.factory import EnvSource
from simulacrum.runtime.scoring import MAX_EPISODE_STEPS, Estimate, Player, Score, score

_Result = TypeVar("_Result")
_MONITORED_GAMES = 256
_STEPS_PER_MONITORED_GAME = 1500  # Of training, which keeps the monitoring to a few percent of a run's time.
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
    cut_episodes: int  # If any, how many of the episodes had not ended after `cut_at_steps`.
    cut_at_steps: int
    error: str  # Why the evaluation failed. The score is then NaN.


class Evaluation(NamedTuple):
    estimate: Estimate
    episodes: int
    details: ScoreDetails


def _evaluation_seed(seed: int) -> int:
    """Training's seeds are below 2**63, so this one gives episodes that the policy has not seen."""
    return 2**63 + seed % 2**63


def evaluate(
    source: EnvSource,
    options: Mapping[str, Any],
    players: list[Player],
    config: Config,
    trained_on: Env,
    process_group: ProcessGroup,
) -> Evaluation:
    """Evaluates the players on `make(source, **options)`, tuned as `trained_on` is. Each rank plays its share.

    A failure is a warning and an entry in the details, since raising it would cost the user the trained policy.
    """
    episodes = -(-config.episodes // process_group.size)
    seed = config.seed + process_group.rank * 2**40
    policy = next(player for player in players if isinstance(player, Policy))
    try:
        rows = rows_for(episodes, trained_on)
        env = _on_all_ranks(lambda: make_for_evaluation(source, options, trained_on, rows), process_group)
        with closing(env):
            evaluator = _Evaluator(env, policy, episodes, seed, process_group)
            return evaluator.against_each_opponent() if policy.task.turn_based else evaluator.as_trained(players)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(f"training finished, but the evaluation failed, so the score is NaN. {reason}", stacklevel=4)
        return Evaluation(Estimate(math.nan, math.nan), 0, {"error": reason})
    finally:
        policy.seed(0)
        policy.reset()


def _on_all_ranks(work: Callable[[], _Result], process_group: ProcessGroup) -> _Result:
    """If the work fails on one rank it raises on all, so that none is left waiting in a collective."""
    failed = torch.ones(1, device=process_group.device)
    try:
        result = work()
        failed.zero_()
    finally:
        process_group.all_reduce(failed)
    if failed.item():
        raise RuntimeError("another process of the run failed")
    return result


class _Evaluator:
    def __init__(self, env: Env, policy: Policy, episodes: int, seed: int, process_group: ProcessGroup) -> None:
        self.env = env
        self.policy = policy
        self.episodes = episodes  # On this rank, for each member of a mixed batch.
        self.seed = seed
        self.process_group = process_group

    def as_trained(self, players: list[Player]) -> Evaluation:
        """For one agent, a team or a mixed batch."""
        env = self.env
        task = self.policy.task
        (result,) = self._play([players], self.episodes * (len(task.members) or 1))
        details = _cut_details(result.cut)
        if len(task.members) > 1:
            details["envs"] = {
                name: _entry(Estimate.of(result.returns[result.env_ids == env_id, 0]))
                for env_id, name in enumerate(task.env_names)
            }
        elif env.seats > 1:
            details["seats"] = [_entry(estimate) for estimate in result.seats]
            details["instead"] = {}
            for baseline in env.scripted_players:
                lineup = [baseline if player is self.policy else player for player in players]
                if scores := self._play_if_able([lineup], self.episodes, baseline):
                    details["instead"][baseline] = _entry(scores[0].team)
        returns = result.returns.mean(1) if env.seats > 1 else result.returns.sum(1)
        return Evaluation(Estimate.of(returns, result.env_ids), len(returns), details)

    def against_each_opponent(self) -> Evaluation:
        """For a turn-based game. The policy takes each seat in turn, and its mean return is against uniform play."""
        env = self.env
        against: dict[str, list[ScoreEntry]] = {}
        for opponent in env.scripted_players:
            lineups = [_seated(env, self.policy, seat, opponent) for seat in range(env.seats)]
            if opponent == "uniform":
                scores = against_uniform = self._play(lineups, -(-self.episodes // env.seats))
            else:
                episodes = -(-self.episodes // (env.seats * _SCRIPTED_OPPONENT_DIVISOR))
                scores = self._play_if_able(lineups, episodes, opponent)
            if scores:
                against[opponent] = [
                    {**_entry(x.seats[seat]), "wins": x.wins(seat).mean} for seat, x in enumerate(scores)
                ]
        returns = torch.cat([x.returns[:, seat] for seat, x in enumerate(against_uniform)])
        seats = torch.cat([torch.full_like(x.lengths, seat) for seat, x in enumerate(against_uniform)])
        details = _cut_details(torch.cat([x.cut for x in against_uniform]))
        details["against"] = against
        return Evaluation(Estimate.of(returns, seats), len(returns), details)

    def _play(self, lineups: list[list[Player]], episodes: int) -> list[Score]:
        """The score of each lineup, gathered from all ranks. Each has a seed of its own, so they are independent."""

        def play() -> list[Score]:
            seeds = [_evaluation_seed(self.seed + number * 2**32) for number in range(len(lineups))]
            return [score(self.env, lineup, episodes, seed) for lineup, seed in zip(lineups, seeds, strict=True)]

        return [Score(*map(self._gather, result)) for result in _on_all_ranks(play, self.process_group)]

    def _play_if_able(self, lineups: list[list[Player]], episodes: int, scripted_player: str) -> list[Score]:
        """The user did not ask for this player, so its failure must not cost them the score: it gives no scores."""
        try:
            return self._play(lineups, episodes)
        except Exception as error:
            warnings.warn(f"the scripted player {scripted_player!r} failed, so it is left out: {error}", stacklevel=2)
            return []

    def _gather(self, by_episode: Tensor) -> Tensor:
        """The ranks may have played different numbers of episodes."""
        group = self.process_group
        counts = group.all_gather_rows(torch.tensor([len(by_episode)], device=group.device), group.size).tolist()
        padded = by_episode.new_zeros((max(counts), *by_episode.shape[1:]), device=group.device)
        padded[: len(by_episode)] = by_episode
        parts = group.all_gather_rows(padded, len(padded) * group.size).cpu().split(len(padded))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _cut_details(cut: Tensor) -> ScoreDetails:
    return {"cut_episodes": int(cut.sum()), "cut_at_steps": MAX_EPISODE_STEPS} if cut.any() else {}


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
        self.env = None
        if learner.task.turn_based and learner.process_group.is_leader:
            self.env = make_for_evaluation(source, options, learner.env, min(_MONITORED_GAMES, learner.env.num_envs))
        self._steps_at_last_line = learner.steps

    def progress(
        self, summary: Summary, diagnostics: dict[str, float], total_steps: int, speed: float, seconds: float
    ) -> Progress:
        by_env = {name: x.mean_return for name, x in summary.by_env.items()}
        if self.env:
            mean_return = self._return_against_uniform(self.env, total_steps)
        elif by_env:
            mean_return = sum(by_env.values()) / len(by_env)
        else:  # The summary averages over one agent's reward terms, which the learner adds up.
            mean_return = summary.mean_return * self.learner.task.reward_terms
        return Progress(
            steps=self.learner.steps,
            total_steps=total_steps,
            steps_per_second=speed,
            mean_return=mean_return,
            mean_length=summary.mean_length,
            episodes=summary.episodes,
            seconds=seconds,
            by_env=by_env,
            diagnostics=diagnostics,
        )

    def _return_against_uniform(self, env: Env, total_steps: int) -> float:
        """NaN on the lines that come too soon after the last one that had it."""
        learner = self.learner
        gap = min(_STEPS_PER_MONITORED_GAME * env.num_envs * env.seats, max(1, learner.planned_steps // 10))
        is_due = learner.steps // gap > self._steps_at_last_line // gap
        self._steps_at_last_line = learner.steps
        if not (is_due or learner.steps in (learner.steps_per_round, total_steps)):
            return math.nan
        seed = _evaluation_seed(learner.config.seed + learner.steps)
        copy_tunables(learner.env, env)
        lineups = [_seated(env, learner.policy, seat, "uniform") for seat in range(env.seats)]
        means = [score(env, lineup, seed=seed).seats[seat].mean for seat, lineup in enumerate(lineups)]
        return sum(means) / len(means)
