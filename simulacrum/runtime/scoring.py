"""Plays whole episodes with any mix of players, and reports their returns with standard errors."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import by_row
from simulacrum.kernels.library import policy
from simulacrum.runtime.env import Env
from simulacrum.runtime.episodes import EpisodeStats
from simulacrum.support.arguments import whole_number

# A scripted player's name, a trained policy, or any call from (obs, info) to the whole batch's actions.
Player = str | Callable[[Any, dict[str, Any]], Tensor]
LONGEST_UNLIMITED_EPISODE = 10_000
_STEPS_BETWEEN_READS = 8


class Estimate(NamedTuple):
    mean: float
    standard_error: float

    @classmethod
    def of(cls, samples: Tensor) -> "Estimate":
        n = len(samples)
        return cls(float(samples.double().mean()), float(samples.double().std()) / n**0.5 if n > 1 else math.nan)

    def __str__(self) -> str:
        digits = max(0, 1 - math.floor(math.log10(self.standard_error))) if 0 < self.standard_error < math.inf else 1
        return f"{self.mean:,.{digits}f}" + f" +- {self.standard_error:,.{digits}f}" * (
            not math.isnan(self.standard_error)
        )


class Score(NamedTuple):
    returns: Tensor  # float64[episodes, seats], with one column where there is one reward
    lengths: Tensor  # int64[episodes]
    terminated: Tensor  # bool[episodes]

    @property
    def team(self) -> Estimate:
        """The return, averaged over the seats."""
        return Estimate.of(self.returns.mean(1))

    @property
    def seats(self) -> list[Estimate]:
        return [Estimate.of(column) for column in self.returns.T]

    @property
    def length(self) -> Estimate:
        return Estimate.of(self.lengths)

    def wins(self, seat: int) -> Estimate:
        """The share of episodes in which this seat got more than every other."""
        return Estimate.of((self.returns < self.returns[:, seat, None]).sum(1) == self.returns.shape[1] - 1)


def seeded_streams(seed: int, purpose: int, rows: Tensor) -> Tensor:
    """A generator's state for each of these global row numbers. No two purposes share one, nor with an env."""
    return rng.draw_bits_torch(rng.instance_seed_torch(seed, rows), 0, -1, purpose)


class Lineup:
    """A player for each seat, as one player. With a single one, it plays them all."""

    def __init__(self, env: Env, players: Player | Sequence[Player], seed: int = 0, first_row: int = 0) -> None:
        listed = [players] if isinstance(players, str) or callable(players) else list(players)
        if len(listed) not in (1, env.seats):
            raise ValueError(f"{env.name} has {env.seats} seats, and {len(listed)} players were given")
        for name in (x for x in listed if isinstance(x, str) and x not in env.scripted_players):
            raise ValueError(f"{env.name} has no player {name!r}; it has: {', '.join(env.scripted_players)}")
        self.env, self.players = env, list(dict.fromkeys(listed))
        self.seats = [torch.tensor([x is y or x == y for x in listed], device=env.device) for y in self.players]
        self.streams = seeded_streams(seed, 0, torch.arange(env.num_envs, device=env.device) + first_row)
        self._seeds = torch.empty_like(self.streams)
        self._draw = policy.fresh_bits.bind(env.num_envs, self.streams, self._seeds)

    def __call__(self, obs: Any, info: dict[str, Any]) -> Tensor:
        if len(self.players) > 1 and "player" in info and info["player"].is_cpu:
            self.env.interface.check_players(info["player"])
        actions = self._ask(self.players[0], obs, info)
        for player, seats in zip(self.players[1:], self.seats[1:], strict=True):
            theirs = self._ask(player, obs, info)
            chosen = by_row(seats[info["player"]], theirs) if "player" in info else by_row(seats, theirs[0])
            actions = torch.where(chosen, theirs, actions)
        return actions

    def _ask(self, player: Player, obs: Any, info: dict[str, Any]) -> Tensor:
        if not isinstance(player, str):
            actions, env = player(obs, info), self.env
            return env.interface.actions.conform(actions, env.num_envs, env.device) if self.players[1:] else actions
        self._draw()
        return self.env.scripted_actions(player, seeds=self._seeds, seen=(obs, info))


def score(env: Env, players: Player | Sequence[Player], episodes: int | None = None, seed: int = 0) -> Score:
    """Resets `env`, and plays at least `episodes` episodes on it: by default one in each row.

    Every row plays the same number, since stopping at a count of finished episodes would favour the short ones.
    """
    wanted = env.num_envs if episodes is None else whole_number(episodes, "episodes", 1)
    lineup, stats = Lineup(env, players, seed), EpisodeStats(env)
    rounds = [
        _one_episode_each(env, lineup, stats, seed if at == 0 else None) for at in range(-(-wanted // env.num_envs))
    ]
    return Score(*(torch.cat(parts).cpu() for parts in zip(*rounds, strict=True)))


@torch.no_grad()
def _one_episode_each(env: Env, lineup: Lineup, stats: EpisodeStats, seed: int | None) -> tuple[Tensor, ...]:
    obs, info = env.reset(seed=seed)
    stats.restart()
    playing, terminated = (torch.full((env.num_envs,), x, device=env.device) for x in (True, False))
    out, ended = env.buffers(), torch.zeros_like(playing)
    reward, over, cut = out.step[1:4]
    known = {name: x[None] for name, x in out.step.info.items() if isinstance(x, Tensor)}
    count = stats.updater(reward[None], ended[None], ended[None], known)
    for step in range(1, 2**62 if env.max_steps else LONGEST_UNLIMITED_EPISODE + 1):
        obs, *_, info = env.step(lineup(obs, info), out)
        torch.logical_and(playing, over | cut, out=ended)
        count()
        terminated |= ended & over
        playing ^= ended
        if step % _STEPS_BETWEEN_READS == 0 and not playing.any():
            break
    else:
        warnings.warn(
            f"{int(playing.sum()):,} episodes had not ended after {step:,} steps, and were cut there; set max_steps",
            stacklevel=4,
        )
    env.check()
    tallies = torch.where(playing, stats.running, stats.take().sum(0)[:-1])
    return tallies[:-1].T, tallies[-1].long(), terminated
