"""Plays whole episodes with any mix of players, and reports their returns with standard errors."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import by_row
from simulacrum.contract.outputs import Observation, Step
from simulacrum.kernels.library import policy
from simulacrum.runtime.env import Env
from simulacrum.support.arguments import whole_number
from simulacrum.support.generators import torch_generators_seeded

# A scripted player's name, a trained policy, or any call from (obs, info) to the whole batch's actions.
Player = str | Callable[[Observation, dict[str, Any]], Tensor]
MAX_EPISODE_STEPS = 120_000  # For an env that has no `max_steps`. It is above Atari's own limit of 108,000 frames.
_STEPS_BETWEEN_READS = 8
# The purposes for which `seeded_rng_states` makes generators.
SCRIPTED_PLAYER_RNG, POLICY_RNG, SHUFFLE_RNG = range(3)


class Estimate(NamedTuple):
    """A sample mean and its standard error, which is NaN for a single sample."""

    mean: float
    standard_error: float

    @classmethod
    def of(cls, samples: Tensor, strata: Tensor | None = None) -> "Estimate":
        """`strata` labels groups of sizes fixed beforehand, so that the gaps between their means are not noise."""
        samples = samples.double()
        groups = [samples] if strata is None else [samples[strata == label] for label in strata.unique()]
        variance_of_sum = sum(len(x) * float(x.var()) if len(x) > 1 else math.nan for x in groups)
        return cls(float(samples.mean()), math.sqrt(variance_of_sum) / len(samples) if len(samples) else math.nan)

    def __str__(self) -> str:
        """It shows two significant digits of the error, or six of a mean that has no error beyond rounding."""
        if 1e-7 * abs(self.mean) < self.standard_error < math.inf:
            decimals = _decimals(self.standard_error, 2)
            return f"{self.mean:,.{decimals}f} +- {self.standard_error:,.{decimals}f}"
        mean = with_digits(self.mean, 6)
        return mean if math.isnan(self.standard_error) else f"{mean} +- {self.standard_error:,.1f}"


def with_digits(value: float, significant: int) -> str:
    """Plain decimal notation, with at least one decimal and no other trailing zeros."""
    whole, point, decimals = f"{value:,.{max(1, _decimals(value, significant))}f}".partition(".")
    return whole + point + decimals[:1] + decimals[1:].rstrip("0")


def _decimals(value: float, significant: int) -> int:
    return max(0, significant - 1 - math.floor(math.log10(abs(value)))) if 0 < abs(value) < math.inf else 0


class Score(NamedTuple):
    """What `score` returns: an entry for each episode, on the CPU."""

    returns: Tensor  # float64[episodes, seats], with one column where there is one reward
    lengths: Tensor  # int64[episodes]
    terminated: Tensor  # bool[episodes], false for an episode that was truncated
    cut: Tensor  # bool[episodes], true for one that had not ended after `MAX_EPISODE_STEPS`
    env_ids: Tensor  # int64[episodes]: the member of a mixed batch, and otherwise 0

    @property
    def team(self) -> Estimate:
        """The mean return, averaged over the seats."""
        return Estimate.of(self.returns.mean(1), self.env_ids)

    @property
    def seats(self) -> list[Estimate]:
        """The mean return of each seat."""
        return [Estimate.of(column, self.env_ids) for column in self.returns.T]

    @property
    def length(self) -> Estimate:
        """The mean episode length."""
        return Estimate.of(self.lengths, self.env_ids)

    def wins(self, seat: int) -> Estimate:
        """The share of episodes in which this seat got more than every other."""
        seats_beaten = (self.returns < self.returns[:, seat, None]).sum(1)
        return Estimate.of(seats_beaten == self.returns.shape[1] - 1)

    def __str__(self) -> str:
        text = f"mean return {self.team} over {len(self.returns):,} episodes of mean length {self.length}"
        return f"{text}, {int(self.cut.sum()):,} of them cut short" if self.cut.any() else text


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
        distinct = [player for seat, player in enumerate(by_seat) if player not in by_seat[:seat]]
        # For each distinct player, bool[seats]: the seats that it holds.
        self.seats = [
            torch.tensor([holder is player or holder == player for holder in by_seat], device=env.device)
            for player in distinct
        ]
        # A mixed policy must learn in which order this batch has its members.
        self.players = [player.for_env(env) if hasattr(player, "for_env") else player for player in distinct]
        self._masked_resets = _methods(self.players, "reset", arguments=1)
        self._whole_resets = [x for x in _methods(self.players, "reset", arguments=0) if x not in self._masked_resets]
        rows = torch.arange(env.num_envs, device=env.device) + first_row
        self.rng_states = seeded_rng_states(seed, SCRIPTED_PLAYER_RNG, rows)
        self._seeds = torch.empty_like(self.rng_states)
        self._draw_seeds = policy.random_bits.bind(env.num_envs, rng_states=self.rng_states, out=self._seeds)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seeds each player that has a `seed` method, and for the others, torch's generators until the block ends."""
        for number, seed_player in enumerate(_methods(self.players, "seed", arguments=1)):
            seed_player(seed + number)
        with torch_generators_seeded(seed, self.env.device):
            yield

    def reset_all(self) -> None:
        """Tells the players that every row starts an episode."""
        for reset in self._whole_resets:
            reset()
        for reset in self._masked_resets:
            reset(torch.ones(self.env.num_envs, dtype=torch.bool, device=self.env.device))

    def reset_after(self, step: Step) -> None:
        """Tells the players in which rows this step's observation opens an episode."""
        for reset in self._masked_resets:
            starts = ~step.info["valid"] if self.env.interface.has_idle_steps else step.terminated | step.truncated
            if not starts.is_cpu or starts.any():  # A GPU could not tell without waiting.
                reset(starts)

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


def _methods(players: Sequence[Player], name: str, arguments: int) -> list[Callable[..., object]]:
    """The players' methods of this name that can take so many arguments."""
    methods = []
    for player in players:
        method: Any = getattr(player, name, None)
        try:
            inspect.signature(method).bind(*range(arguments))
        except (TypeError, ValueError):
            continue
        methods.append(method)
    return methods


def score(env: Env, players: Player | Sequence[Player], episodes: int | None = None, seed: int = 0) -> Score:
    """Resets `env`, and evaluates players on whole episodes.

    Every row plays the same number of episodes, since stopping at a count of finished ones would favour the short.
    If the env has no `max_steps`, an episode is cut after 120,000 steps, and marked in the result.

    Args:
        env: The batch to play in.
        players: One player for all seats, or one for each. A player is a name from `env.scripted_players`, or a call
            from `(obs, info)` to the whole batch's actions, such as a trained policy. If it has a method
            `reset(mask)`, that is called with the bool[N] rows that start an episode. It may keep what it is given.
        episodes: The minimum number to play, rounded up to a multiple of `env.num_envs`. By default, one in each row.
        seed: Seeds the env, the scripted players, any player that has a method `seed(seed)`, such as a trained policy,
            and torch's global generators, which are put back afterwards.

    Returns:
        A `Score`, with `returns` as float64[episodes, seats], `lengths` as int64[episodes] and `terminated` and
        `cut` as bool[episodes]. Its `team`, `seats`, `length` and `wins(seat)` are means with standard errors.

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
    episodes_per_row = -(-wanted // env.num_envs)
    with lineup.seeded(seed):
        batches = [_one_episode_each(env, lineup, seed if i == 0 else None) for i in range(episodes_per_row)]
    result = Score(*(torch.cat(parts).cpu() for parts in zip(*batches, strict=True)))
    if result.cut.any():
        warnings.warn(
            f"{int(result.cut.sum()):,} episodes had not ended after {MAX_EPISODE_STEPS:,} steps, and were cut there; "
            "set max_steps",
            stacklevel=2,
        )
    return result


@torch.no_grad()
def _one_episode_each(env: Env, lineup: Lineup, seed: int | None) -> Score:
    n = env.num_envs
    obs, info = env.reset(seed=seed)
    lineup.reset_all()
    playing = torch.ones(n, dtype=torch.bool, device=env.device)  # Rows still in their first episode.
    terminated = torch.zeros_like(playing)
    lengths = torch.zeros_like(playing, dtype=torch.int64)
    returns = playing.new_zeros((n, env.interface.transition[0].size), dtype=torch.float64)
    env_ids = info["env_id"].clone() if env.interface.adapters else torch.zeros_like(lengths)
    has_idle_steps = env.interface.has_idle_steps
    for t in range(1, 2**62 if env.max_steps else MAX_EPISODE_STEPS + 1):
        step = env.step(lineup(obs, info))
        lineup.reset_after(step)
        obs, info = step.obs, step.info
        returns += torch.where(playing[:, None], step.reward.reshape(n, -1), 0)
        lengths += playing & info["valid"] if has_idle_steps else playing
        terminated |= playing & step.terminated
        playing &= ~(step.terminated | step.truncated)
        if t % _STEPS_BETWEEN_READS == 0 and not playing.any():
            break
    env.check()
    if env.interface.simultaneous_agents == env.seats == 1:  # The columns are one agent's reward terms.
        returns = returns.sum(1, keepdim=True)
    return Score(returns, lengths, terminated, cut=playing, env_ids=env_ids)
