"""Plays whole episodes with any mix of players, and reports their returns with standard errors."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import by_row
from simulacrum.contract.outputs import Observation
from simulacrum.kernels.library import policy
from simulacrum.runtime.env import Env
from simulacrum.runtime.episodes import EpisodeStats
from simulacrum.support.arguments import whole_number

# A scripted player's name, a trained policy, or any call from (obs, info) to the whole batch's actions.
Player = str | Callable[[Observation, dict[str, Any]], Tensor]
MAX_EPISODE_STEPS = 10_000  # For an env that has no `max_steps`.
_STEPS_BETWEEN_READS = 8
# The purposes for which `seeded_rng_states` makes generators.
SCRIPTED_PLAYER_RNG, POLICY_RNG, SHUFFLE_RNG = range(3)


class Estimate(NamedTuple):
    """A sample mean and its standard error, which is NaN for a single sample."""

    mean: float
    standard_error: float

    @classmethod
    def of(cls, samples: Tensor) -> "Estimate":
        n = len(samples)
        standard_error = float(samples.double().std()) / n**0.5 if n > 1 else math.nan
        return cls(float(samples.double().mean()), standard_error)

    def __str__(self) -> str:
        digits = 1
        if 0 < self.standard_error < math.inf:  # Enough for two significant digits of the error.
            digits = max(0, 1 - math.floor(math.log10(self.standard_error)))
        if math.isnan(self.standard_error):
            return f"{self.mean:,.{digits}f}"
        return f"{self.mean:,.{digits}f} +- {self.standard_error:,.{digits}f}"


class Score(NamedTuple):
    """What `score` returns: an entry for each episode, on the CPU."""

    returns: Tensor  # float64[episodes, seats], with one column where there is one reward
    lengths: Tensor  # int64[episodes]
    terminated: Tensor  # bool[episodes], false for an episode that was truncated

    @property
    def team(self) -> Estimate:
        """The mean return, averaged over the seats."""
        return Estimate.of(self.returns.mean(1))

    @property
    def seats(self) -> list[Estimate]:
        """The mean return of each seat."""
        return [Estimate.of(column) for column in self.returns.T]

    @property
    def length(self) -> Estimate:
        """The mean episode length."""
        return Estimate.of(self.lengths)

    def wins(self, seat: int) -> Estimate:
        """The share of episodes in which this seat got more than every other."""
        seats_beaten = (self.returns < self.returns[:, seat, None]).sum(1)
        return Estimate.of(seats_beaten == self.returns.shape[1] - 1)

    def __str__(self) -> str:
        return f"mean return {self.team} over {len(self.returns):,} episodes of mean length {self.length}"


def seeded_rng_states(seed: int, purpose: int, rows: Tensor) -> Tensor:
    """An int64 generator state for each of these global row numbers, independent of other purposes' and the env's."""
    return rng.draw_bits_torch(rng.instance_seed_torch(seed, rows), 0, -1, purpose)


class Lineup:
    """Combines a player for each seat into one player for the whole batch. A single player takes every seat."""

    def __init__(self, env: Env, players: Player | Sequence[Player], seed: int = 0, first_row: int = 0) -> None:
        by_seat = [players] if isinstance(players, str) or callable(players) else list(players)
        if len(by_seat) not in (1, env.seats):
            raise ValueError(f"{env.name} has {env.seats} seats, and {len(by_seat)} players were given")
        for player in by_seat:
            if isinstance(player, str) and player not in env.scripted_players:
                raise ValueError(f"{env.name} has no player {player!r}; it has: {', '.join(env.scripted_players)}")
        self.env = env
        self.players = list(dict.fromkeys(by_seat))
        # For each distinct player, bool[seats]: the seats that it holds.
        self.seats = [
            torch.tensor([holder is player or holder == player for holder in by_seat], device=env.device)
            for player in self.players
        ]
        rows = torch.arange(env.num_envs, device=env.device) + first_row
        self.rng_states = seeded_rng_states(seed, SCRIPTED_PLAYER_RNG, rows)
        self._seeds = torch.empty_like(self.rng_states)
        self._draw_seeds = policy.random_bits.bind(env.num_envs, rng_states=self.rng_states, out=self._seeds)

    def __call__(self, obs: Observation, info: dict[str, Any]) -> Tensor:
        turn_based = "player" in info
        if len(self.players) > 1 and turn_based and info["player"].is_cpu:
            self.env.interface.check_players(info["player"])
        actions = self._actions_of(self.players[0], obs, info)
        for player, seats in zip(self.players[1:], self.seats[1:], strict=True):
            theirs = self._actions_of(player, obs, info)
            is_theirs = by_row(seats[info["player"]], theirs) if turn_based else by_row(seats, theirs[0])
            actions = torch.where(is_theirs, theirs, actions)
        return actions

    def _actions_of(self, player: Player, obs: Observation, info: dict[str, Any]) -> Tensor:
        env = self.env
        if isinstance(player, str):
            self._draw_seeds()
            return env.scripted_actions(player, seeds=self._seeds, seen=(obs, info))
        actions = player(obs, info)
        if len(self.players) > 1:  # Merging would broadcast a wrong shape before `step` could refuse it.
            return env.interface.actions.conform(actions, env.num_envs, env.device)
        return actions


def score(env: Env, players: Player | Sequence[Player], episodes: int | None = None, seed: int = 0) -> Score:
    """Resets `env`, and evaluates players on whole episodes.

    Every row plays the same number of episodes, since stopping at a count of finished ones would favour the short.

    Args:
        env: The batch to play in.
        players: One player for all seats, or one for each. A player is a name from `env.scripted_players`, or a call
            from `(obs, info)` to the whole batch's actions, such as a trained policy.
        episodes: The minimum number to play, rounded up to a multiple of `env.num_envs`. By default, one in each row.
        seed: Seeds the env and the scripted players.

    Returns:
        A `Score`, with `returns` as float64[episodes, seats], `lengths` as int64[episodes] and `terminated` as
        bool[episodes]. Its `team`, `seats`, `length` and `wins(seat)` are means with standard errors.

    Example:
        >>> env = simulacrum.make("cartpole", 4, max_steps=3, backend="torch")
        >>> result = simulacrum.score(env, "uniform", episodes=8)
        >>> result.returns.shape, result.team.mean
        (torch.Size([8, 1]), 3.0)
        >>> print(result)
        mean return 3.0 +- 0.0 over 8 episodes of mean length 3.0 +- 0.0
    """
    wanted = env.num_envs if episodes is None else whole_number(episodes, "episodes", 1)
    lineup = Lineup(env, players, seed)
    stats = EpisodeStats(env)
    episodes_per_row = -(-wanted // env.num_envs)
    batches = [_one_episode_each(env, lineup, stats, seed if i == 0 else None) for i in range(episodes_per_row)]
    return Score(
        returns=torch.cat([batch.returns for batch in batches]).cpu(),
        lengths=torch.cat([batch.lengths for batch in batches]).cpu(),
        terminated=torch.cat([batch.terminated for batch in batches]).cpu(),
    )


@torch.no_grad()
def _one_episode_each(env: Env, lineup: Lineup, stats: EpisodeStats, seed: int | None) -> Score:
    obs, info = env.reset(seed=seed)
    stats.restart()
    playing = torch.ones(env.num_envs, dtype=torch.bool, device=env.device)  # Rows still in their first episode.
    just_ended = torch.zeros_like(playing)
    terminated = torch.zeros_like(playing)
    buffers = env.buffers()
    latest = buffers.step
    info_tensors = {name: x[None] for name, x in latest.info.items() if isinstance(x, Tensor)}
    record = stats.updater(latest.reward[None], just_ended[None], just_ended[None], info_tensors)
    max_steps = 2**62 if env.max_steps else MAX_EPISODE_STEPS
    for step in range(1, max_steps + 1):
        obs, *_, info = env.step(lineup(obs, info), buffers)
        torch.logical_and(playing, latest.terminated | latest.truncated, out=just_ended)
        record()
        terminated |= just_ended & latest.terminated
        playing ^= just_ended
        if step % _STEPS_BETWEEN_READS == 0 and not playing.any():
            break
    else:
        warnings.warn(
            f"{int(playing.sum()):,} episodes had not ended after {step:,} steps, and were cut there; set max_steps",
            stacklevel=4,
        )
    env.check()
    # Each seat's return, and then the length.
    totals = torch.where(playing, stats.running, stats.take().sum(0)[:-1])
    return Score(returns=totals[:-1].T, lengths=totals[-1].long(), terminated=terminated)
