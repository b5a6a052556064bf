"""How good a policy is: its score on fresh episodes at the end, and the return to show on the way."""

import math
import time
import warnings
from typing import Any, NamedTuple

import torch
from gymnasium.vector import VectorEnv

from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.learner import Learner
from simulacrum.learn.policy import Policy
from simulacrum.learn.runs import Progress
from simulacrum.runtime.env import Env
from simulacrum.runtime.episodes import Summary
from simulacrum.runtime.factory import make
from simulacrum.runtime.scoring import Estimate, Score, score

_MOST_ROWS, _MOST_BYTES = 4096, 2**28
_MONITORED_GAMES = 256
_MOST_TIME_MONITORING = 0.04
_SCRIPTED_SHARE = 4  # Each other opponent gets this fraction of the episodes.


class Evaluation(NamedTuple):
    estimate: Estimate
    episodes: int
    details: dict[str, Any]


def _fresh_seed(config: Any, world: ProcessGroup) -> int:
    """Training's seeds are below 2**63."""
    return 2**63 + (config.seed + world.rank * 2**40) % 2**63


def evaluate(
    name: Any, options: dict[str, Any], players: list[Any], config: Any, trained_on: Env, world: ProcessGroup
) -> Evaluation:
    """Each rank plays its share of the episodes."""
    game, seed = trained_on.interface, _fresh_seed(config, world)
    members = len(game.adapters) or 1
    episodes = -(-config.episodes // world.size)
    most = min(_MOST_ROWS, _MOST_BYTES // sum(spec.nbytes for spec in game.outputs))
    rows = members * max(1, min(episodes, most) if game.fields else min(episodes, trained_on.num_envs))
    # The user's own vector env cannot be made again.
    env = (
        trained_on if any(isinstance(x, VectorEnv) for x in (name, *options.values())) else make(name, rows, **options)
    )
    policy = next(player for player in players if isinstance(player, Policy))

    def played(lineups: list[list[Any]], count: int = episodes, optional: str | None = None) -> list[Score]:
        """A fault in an `optional` player, whom nobody asked for, must not cost the trained policy."""
        results, fault = [], None
        try:
            for lineup in lineups:
                policy.seed(seed)
                results.append(score(env, lineup, count * members, seed))
        except Exception as error:
            if optional in (None, "uniform"):
                raise
            fault = error
        if world.sum(torch.tensor([float(fault is not None)], device=env.device)).item():
            if fault:
                warnings.warn(f"the scripted player {optional!r} failed, so it is left out: {fault}", stacklevel=2)
            return []
        return [Score(*(world.join_rows(x.to(env.device), len(x) * world.size).cpu() for x in y)) for y in results]

    try:
        if "player" in game.situation:
            return _against_each_opponent(env, policy, played, episodes)
        (result,) = played([players])
        details: dict[str, Any] = {}
        if members > 1:
            ids = env.situation()["env_id"].cpu().repeat(len(result.returns) // env.num_envs)
            by_env = [Estimate.of(result.returns[ids == at, 0]) for at in range(members)]
            details = {"envs": {name: _described(x) for name, x in zip(policy.task.envs, by_env, strict=True)}}
        elif env.seats > 1:
            details = {"seats": [_described(x) for x in result.seats], "instead": {}}
            for other in env.scripted_players:
                lineup = [other if player is policy else player for player in players]
                for instead in played([lineup], optional=other):
                    details["instead"][other] = _described(instead.team)
        returns = result.returns.mean(1) if env.seats > 1 else result.returns.sum(1)
        return Evaluation(Estimate.of(returns), len(returns), details)
    finally:
        policy.seed(0)
        if env is not trained_on:
            env.close()


def _described(estimate: Estimate) -> dict[str, float]:
    return {"mean_return": estimate.mean, "standard_error": estimate.standard_error}


def _against_each_opponent(env: Env, policy: Policy, played: Any, episodes: int) -> Evaluation:
    """The policy takes each seat in turn. Its mean return is that against uniform play."""
    details, returns = {}, {}
    for opponent in env.scripted_players:
        count = -(-episodes // env.seats // (1 if opponent == "uniform" else _SCRIPTED_SHARE)) or 1
        scores = played([_seated(env, policy, seat, opponent) for seat in range(env.seats)], count, opponent)
        if not scores:
            continue
        details[opponent] = [{**_described(x.seats[seat]), "wins": x.wins(seat).mean} for seat, x in enumerate(scores)]
        returns[opponent] = torch.cat([x.returns[:, seat] for seat, x in enumerate(scores)])
    return Evaluation(Estimate.of(returns["uniform"]), len(returns["uniform"]), {"against": details})


def _seated(env: Env, policy: Policy, seat: int, opponent: str) -> list[Any]:
    return [policy if other == seat else opponent for other in range(env.seats)]


class Monitor:
    """Returns in self-play add up to nothing, so there it shows those of a few games against uniform play."""

    def __init__(self, name: Any, options: dict[str, Any], learner: Learner) -> None:
        self.learner, self.seed = learner, _fresh_seed(learner.config, learner.world)
        rows = min(_MONITORED_GAMES, learner.env.num_envs)
        self.env = make(name, rows, **options) if learner.task.turn_based and learner.world.leads else None
        self.next_time = 0.0

    def progress(self, summary: Summary, steps: int, total: int, speed: float, seconds: float) -> Progress:
        by_env = {name: x.mean_return for name, x in summary.by_env.items()}
        mean = sum(by_env.values()) / len(by_env) if by_env else summary.mean_return * self.learner.task.terms
        mean = self._against_uniform(self.env) if self.env else mean
        return Progress(steps, total, speed, mean, summary.mean_length, summary.episodes, seconds, by_env)

    def _against_uniform(self, env: Env) -> float:
        if (started := time.monotonic()) < self.next_time:
            return math.nan
        self.seed = 2**63 + (self.seed + 1) % 2**63
        lineups = [_seated(env, self.learner.policy, seat, "uniform") for seat in range(env.seats)]
        means = [score(env, lineup, seed=self.seed).seats[seat].mean for seat, lineup in enumerate(lineups)]
        # The first time is mostly compiling.
        self.next_time = started + (time.monotonic() - started) / _MOST_TIME_MONITORING * bool(self.next_time)
        return sum(means) / len(means)
