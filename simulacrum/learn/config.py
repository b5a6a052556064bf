"""The learners' settings. They are also the options of `simulacrum train`, so this module must not import torch."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

LEARNER = "learner"


class Setting(NamedTuple):
    type: type
    meaning: str
    low: float = 0
    high: float = math.inf


SETTINGS = {
    "steps": Setting(int, "Env steps to train for, rounded up to whole rollouts.", 1, 2**62),
    "num_envs": Setting(int, "Instances stepped together, over all devices.", 1),
    "horizon": Setting(int, "Steps of each instance between two rounds of updates.", 1, 2**16),
    "epochs": Setting(int, "Passes over each rollout.", 1, 2**10),
    "minibatches": Setting(int, "Updates in each pass.", 1, 2**16),
    "hidden": Setting(int, "Width of the hidden layers.", 1, 2**13),
    "learning_rate": Setting(float, "Adam's step size at the start; it falls linearly to zero."),
    "gamma": Setting(float, "Discount.", 0, 1),
    "gae_lambda": Setting(float, "Weight of longer returns in the advantage.", 0, 1),
    "clip": Setting(float, "How far the probability ratio may move from 1."),
    "entropy_weight": Setting(float, "Bonus for a policy that stays random."),
    "max_grad_norm": Setting(float, "Gradients longer than this are scaled down."),
    "seed": Setting(int, "Seeds the env, the weights and the sampling.", 0, 2**63 - 1),
    "scale_observations": Setting(bool, "Standardise observations by their running mean and spread."),
    "indicators": Setting(int, "Treat entries with whole bounds at most this far apart as categories too.", 0, 256),
    "scale_rewards": Setting(bool, "Divide rewards by the running size of their discounted sum."),
    "noise_hold": Setting(int, "Steps for which the run's first quarter keeps a random draw, to explore further.", 1),
    "random_moves": Setting(float, "In self-play, the share of training moves that are made at random.", 0, 1),
    "train_limit": Setting(int, "Cut training episodes at this many steps; 0 leaves the env's limit, as scoring does."),
    "switch_every": Setting(
        int, "In a mixed batch, move every row on to the next env after so many steps; 0 never does."
    ),
    "team": Setting(str, f"Who holds each seat, with commas between: {LEARNER}, or a scripted player."),
    "shared_policy": Setting(bool, "One policy for all learning seats, or one for each."),
    "episodes": Setting(int, "Fresh episodes on which the finished policy is scored.", 1),
    "capacity": Setting(int, "Transitions kept for replay.", 1),
    "batch_size": Setting(int, "Transitions in one update.", 1, 2**20),
    "updates": Setting(int, "Updates after each horizon.", 1, 2**16),
    "warmup": Setting(int, "Env steps before the first update."),
    "target_every": Setting(int, "Updates between copies to the target network.", 1),
    "n_step": Setting(int, "Rewards summed before the target network takes over.", 1, 64),
    "exploration": Setting(float, "Share of the run over which the chance of a random action falls.", 0, 1),
    "final_epsilon": Setting(float, "The chance of a random action after that.", 0, 1),
    "prioritized": Setting(bool, "Replay transitions in proportion to their errors."),
}


@dataclass(frozen=True)
class Config:
    """A setting left as None takes the env's own default, or failing that the `usual` one."""

    algorithm: ClassVar[str]
    usual: ClassVar[Mapping[str, Any]]

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, _checked(name, value))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def filled(self, defaults: Mapping[str, Any]) -> Any:
        """With every setting decided."""
        return type(self)(**{**self.usual, **defaults, **self.given()})

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def _checked(name: str, value: Any) -> Any:
    kind, _, low, high = SETTINGS[name]
    seats = value.split(",") if isinstance(value, str) else value
    if name == "team" and isinstance(seats, list | tuple) and all(isinstance(x, str) for x in seats):
        return ",".join(x.strip() for x in seats)
    wanted, words = {
        int: (numbers.Integral, "an integer"),
        float: (numbers.Real, "a number"),
        bool: (bool, "True or False"),
        str: (str, "text"),
    }[kind]
    if not isinstance(value, wanted) or isinstance(value, bool) != (kind is bool):
        raise TypeError(f"{name} must be {words}, got {value!r}")
    if kind in (int, float) and not (low <= value <= high and value != math.inf):  # type: ignore[operator]
        raise ValueError(
            f"{name} must be {f'at least {low}' if high == math.inf else f'from {low} to {high}'}, got {value}"
        )
    return kind(value)


@dataclass(frozen=True)
class PPOConfig(Config):
    steps: int | None = None
    num_envs: int | None = None
    horizon: int | None = None
    epochs: int | None = None
    minibatches: int | None = None
    hidden: int | None = None
    learning_rate: float | None = None
    gamma: float | None = None
    gae_lambda: float | None = None
    clip: float | None = None
    entropy_weight: float | None = None
    max_grad_norm: float | None = None
    seed: int | None = None
    scale_observations: bool | None = None
    indicators: int | None = None
    scale_rewards: bool | None = None
    noise_hold: int | None = None
    random_moves: float | None = None
    train_limit: int | None = None
    switch_every: int | None = None
    team: str | None = None
    shared_policy: bool | None = None
    episodes: int | None = None

    algorithm = "ppo"
    usual: ClassVar[Mapping[str, Any]] = {
        **{"steps": 8_000_000, "num_envs": 1024, "horizon": 32, "epochs": 1, "minibatches": 8, "hidden": 64},
        **{"learning_rate": 3e-3, "gamma": 0.99, "gae_lambda": 0.9, "clip": 0.2, "entropy_weight": 0.003},
        **{"max_grad_norm": 0.5, "seed": 0, "scale_observations": True, "scale_rewards": True},
        **{
            "indicators": 0,
            "noise_hold": 1,
            "random_moves": 0.0,
            "train_limit": 0,
            "switch_every": 0,
            "team": LEARNER,
            "shared_policy": True,
            "episodes": 16_384,
        },
    }


@dataclass(frozen=True)
class DQNConfig(Config):
    steps: int | None = None
    num_envs: int | None = None
    horizon: int | None = None
    updates: int | None = None
    batch_size: int | None = None
    capacity: int | None = None
    warmup: int | None = None
    hidden: int | None = None
    learning_rate: float | None = None
    gamma: float | None = None
    n_step: int | None = None
    target_every: int | None = None
    exploration: float | None = None
    final_epsilon: float | None = None
    prioritized: bool | None = None
    max_grad_norm: float | None = None
    seed: int | None = None
    scale_observations: bool | None = None
    indicators: int | None = None
    episodes: int | None = None

    algorithm = "dqn"
    usual: ClassVar[Mapping[str, Any]] = {
        **{"steps": 2_000_000, "num_envs": 64, "horizon": 1, "updates": 1, "batch_size": 256, "capacity": 500_000},
        **{"warmup": 10_000, "hidden": 64, "learning_rate": 1e-3, "gamma": 0.99, "n_step": 3, "target_every": 250},
        **{"exploration": 0.2, "final_epsilon": 0.05, "prioritized": False, "max_grad_norm": 10.0, "seed": 0},
        **{"scale_observations": True, "indicators": 0, "episodes": 16_384},
    }

    def filled(self, defaults: Mapping[str, Any]) -> Any:
        """A capacity that was not given holds a few steps of every row, however many there are."""
        decided = super().filled(defaults)
        return decided.replace(capacity=self.capacity or max(decided.capacity, 8 * decided.num_envs))


CONFIGS: dict[str, Any] = {"ppo": PPOConfig, "dqn": DQNConfig}
