"""The learners' settings. They are also the options of `simulacrum train`, so this module must not import torch.

A new setting needs an entry in `SETTINGS`, a field in the algorithm's config, and a default in its filled config.
`actor_critic.py` passes PPO's settings to its loss kernels, and `dqn.py` DQN's.
"""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

LEARNER = "learner"  # In a team, the name of a seat that the policy holds.
SettingValue = int | float | bool | str


class Setting(NamedTuple):
    type: type
    help: str
    low: float = 0
    high: float = math.inf


SETTINGS = {
    "steps": Setting(int, "Total env steps to train for, rounded up to whole rollouts.", 1, 2**62),
    "num_envs": Setting(int, "Number of parallel envs, over all devices.", 1),
    "horizon": Setting(int, "Rollout length: the steps that each env takes between rounds of updates.", 1, 2**16),
    "epochs": Setting(int, "Number of passes over each rollout.", 1, 2**10),
    "minibatches": Setting(int, "Number of minibatches, and so of gradient steps, in each epoch.", 1, 2**16),
    "hidden": Setting(int, "Width of the networks' hidden layers.", 1, 2**13),
    "learning_rate": Setting(float, "Adam's initial learning rate, which is annealed linearly to zero."),
    "gamma": Setting(float, "Discount factor.", 0, 1),
    "gae_lambda": Setting(float, "Lambda of generalised advantage estimation (GAE).", 0, 1),
    "clip": Setting(float, "Clipping range of the probability ratio in the surrogate objective."),
    "entropy_weight": Setting(float, "Coefficient of the entropy bonus."),
    "max_grad_norm": Setting(
        float, "Maximum norm for gradient clipping, applied to each network separately (0 is off)."
    ),
    "seed": Setting(int, "Random seed for the env, the initial weights and all sampling.", 0, 2**63 - 1),
    "scale_observations": Setting(bool, "Normalise observations by their running mean and standard deviation."),
    "indicators": Setting(
        int,
        "Also one-hot encode each observation entry whose space has integer bounds with high - low <= this (0 is off).",
        0,
        256,
    ),
    "scale_rewards": Setting(bool, "Normalise rewards by the running root mean square of the discounted return."),
    "noise_hold": Setting(
        int, "Reuse the action-sampling noise for this many steps in the first quarter of training (1 is off).", 1
    ),
    "random_moves": Setting(float, "In self-play, the probability of replacing a move with a random legal one.", 0, 1),
    "train_limit": Setting(int, "Truncate training episodes at this many steps (0 keeps the env's own limit)."),
    "switch_every": Setting(
        int, "In a mixed batch, switch every row to the next game after this many env steps in total (0 is off)."
    ),
    "team": Setting(str, f"Comma-separated player for each seat: '{LEARNER}' or a scripted player's name."),
    "shared_policy": Setting(bool, "Share one policy among all learning seats, instead of training one for each."),
    "episodes": Setting(int, "Number of evaluation episodes played after training.", 1),
    "capacity": Setting(int, "Size of the replay buffer, in transitions.", 1),
    "batch_size": Setting(int, "Number of transitions sampled for each gradient step.", 1, 2**20),
    "updates": Setting(int, "Number of gradient steps after each rollout.", 1, 2**16),
    "warmup": Setting(int, "Env steps of random play before learning starts."),
    "target_every": Setting(int, "Number of gradient steps between updates of the target network.", 1),
    "n_step": Setting(int, "Number of rewards in an n-step return, before bootstrapping.", 1, 64),
    "exploration": Setting(float, "Fraction of training over which epsilon is annealed to --final-epsilon.", 0, 1),
    "final_epsilon": Setting(float, "Probability of a random action once epsilon has been annealed.", 0, 1),
    "prioritized": Setting(bool, "Use prioritised experience replay, which favours large TD errors."),
}
_ACCEPTED_TYPES: dict[type, tuple[type, str]] = {
    int: (numbers.Integral, "an integer"),
    float: (numbers.Real, "a number"),
    bool: (bool, "True or False"),
    str: (str, "text"),
}
MIN_REPLAY_STEPS_PER_ENV = 8
# What Stable-Baselines3 and CleanRL call our settings, where the spelling alone would not suggest them.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "total_timesteps": "steps",
    "n_steps": "horizon",
    "num_steps": "horizon",
    "update_epochs": "epochs",
    "ent_coef": "entropy_weight",
    "clip_range": "clip",
    "clip_coef": "clip",
    "buffer_size": "capacity",
    "learning_starts": "warmup",
}


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to add to an error about an unknown keyword, or nothing if none of the `known` is close."""
    names = list(known)
    close = [_OTHER_NAMES[name]] if _OTHER_NAMES.get(name) in names else difflib.get_close_matches(name, names, 1)
    return f". Did you mean {close[0]!r}?" if close else ""


@dataclass(frozen=True)
class _Config:
    algorithm: ClassVar[str]

    def __new__(cls, *values: Any, **settings: Any) -> Self:
        for name in settings:
            if name not in cls.names():
                raise TypeError(f"{cls.algorithm.upper()} has no setting {name!r}{suggestion(name, cls.names())}")
        return super().__new__(cls)

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, _checked(name, value))

    def given(self) -> dict[str, Any]:
        """The settings that are not None, as keywords for a config."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)


def _checked(name: str, value: object) -> SettingValue:
    """The value as its setting's plain Python type."""
    setting = SETTINGS[name]
    if name == "team":
        seats = value.split(",") if isinstance(value, str) else value
        if isinstance(seats, list | tuple) and all(isinstance(seat, str) for seat in seats):
            return ",".join(seat.strip() for seat in seats)
    if setting.type is int and isinstance(value, float) and value.is_integer():  # Such as 1e6.
        value = int(value)
    accepted, description = _ACCEPTED_TYPES[setting.type]
    bool_for_a_number = isinstance(value, bool) and setting.type is not bool
    if bool_for_a_number or not isinstance(value, accepted):
        raise TypeError(f"{name} must be {description}, got {value!r}")
    if setting.type in (int, float) and isinstance(value, numbers.Real):
        _check_range(name, value)
    return setting.type(value)


def _check_range(name: str, value: numbers.Real) -> None:
    setting = SETTINGS[name]
    if value < setting.low or not value <= setting.high or value == math.inf:  # NaN fails the second test.
        allowed = f"at least {setting.low}" if setting.high == math.inf else f"from {setting.low} to {setting.high}"
        raise ValueError(f"{name} must be {allowed}, got {value}")


@dataclass(frozen=True)
class PPOConfig(_Config):
    """PPO's settings. `SETTINGS` and `simulacrum train --help` explain each.

    A setting left as None takes the built-in game's own default from `defaults.py`, or else that of `FilledPPOConfig`.

    Example:
        >>> from simulacrum.learn.config import PPOConfig
        >>> config = PPOConfig(steps=100_000).replace(gamma=0.95)
        >>> config.given()
        {'steps': 100000, 'gamma': 0.95}
        >>> config.filled({}).clip
        0.2
    """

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

    def filled(self, defaults: Mapping[str, SettingValue]) -> "FilledPPOConfig":
        """Fills each setting that is None from `defaults`, or else with its general default."""
        return FilledPPOConfig(**{**defaults, **self.given()})


@dataclass(frozen=True)
class FilledPPOConfig(PPOConfig):
    """A `PPOConfig` in which no setting is None. These are the general defaults."""

    steps: int = 8_000_000
    num_envs: int = 1024
    horizon: int = 32
    epochs: int = 1
    minibatches: int = 8
    hidden: int = 64
    learning_rate: float = 3e-3
    gamma: float = 0.99
    gae_lambda: float = 0.9
    clip: float = 0.2
    entropy_weight: float = 0.003
    max_grad_norm: float = 0.5
    seed: int = 0
    scale_observations: bool = True
    indicators: int = 0
    scale_rewards: bool = True
    noise_hold: int = 1
    random_moves: float = 0.0
    train_limit: int = 0
    switch_every: int = 0
    team: str = LEARNER
    shared_policy: bool = True
    episodes: int = 16_384


@dataclass(frozen=True)
class DQNConfig(_Config):
    """DQN's settings. `SETTINGS` and `simulacrum train --help` explain each.

    A setting left as None takes the built-in game's own default from `defaults.py`, or else that of `FilledDQNConfig`.

    Example:
        >>> from simulacrum.learn.config import DQNConfig
        >>> config = DQNConfig(prioritized=True).filled({})
        >>> config.prioritized, config.n_step
        (True, 3)
    """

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

    def filled(self, defaults: Mapping[str, SettingValue]) -> "FilledDQNConfig":
        """As `PPOConfig.filled`. A capacity that was not given grows to hold a few steps of every env."""
        filled = FilledDQNConfig(**{**defaults, **self.given()})
        if self.capacity is not None:
            return filled
        return filled.replace(capacity=max(filled.capacity, MIN_REPLAY_STEPS_PER_ENV * filled.num_envs))


@dataclass(frozen=True)
class FilledDQNConfig(DQNConfig):
    """A `DQNConfig` in which no setting is None. These are the general defaults."""

    steps: int = 2_000_000
    num_envs: int = 64
    horizon: int = 1
    updates: int = 1
    batch_size: int = 256
    capacity: int = 500_000
    warmup: int = 10_000
    hidden: int = 64
    learning_rate: float = 1e-3
    gamma: float = 0.99
    n_step: int = 3
    target_every: int = 250
    exploration: float = 0.2
    final_epsilon: float = 0.05
    prioritized: bool = False
    max_grad_norm: float = 10.0
    seed: int = 0
    scale_observations: bool = True
    indicators: int = 0
    episodes: int = 16_384


Config = PPOConfig | DQNConfig
FilledConfig = FilledPPOConfig | FilledDQNConfig
CONFIGS: dict[str, type[Config]] = {"ppo": PPOConfig, "dqn": DQNConfig}
