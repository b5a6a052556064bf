"""The learners' settings. They are also the options of `simulacrum train`, so this module must not import torch.

To add a setting, add one line to its algorithm's config. The command gets its option and its help from there.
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
    default: SettingValue
    help: str
    low: float = 0
    high: float = math.inf

    @property
    def type(self) -> type:
        return type(self.default)


def _setting(default: SettingValue, help: str, low: float = 0, high: float = math.inf) -> Any:
    """A field that is None until it is given, or `filled` puts in a default."""
    return dataclasses.field(default=None, metadata={"setting": Setting(default, help, low, high)})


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
    "vf_coef": "value_weight",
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

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        return {field.name: field.metadata["setting"] for field in dataclasses.fields(cls)}

    def __post_init__(self) -> None:
        settings = self.settings()
        for name, value in self.given().items():
            object.__setattr__(self, name, _checked(name, settings[name], value))

    def filled(self, defaults: Mapping[str, SettingValue]) -> Self:
        """Fills each setting that is None from `defaults`, or else with its general default."""
        general = {name: setting.default for name, setting in self.settings().items()}
        return type(self)(**{**general, **defaults, **self.given()})

    def given(self) -> dict[str, Any]:
        """The settings that are not None, as keywords for a config."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)


def _checked(name: str, setting: Setting, value: object) -> SettingValue:
    """The value as its setting's plain Python type."""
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
        _check_range(name, setting, value)
    return setting.type(value)


def _check_range(name: str, setting: Setting, value: numbers.Real) -> None:
    if value < setting.low or not value <= setting.high or value == math.inf:  # NaN fails the second test.
        allowed = f"at least {setting.low}" if setting.high == math.inf else f"from {setting.low} to {setting.high}"
        raise ValueError(f"{name} must be {allowed}, got {value}")


@dataclass(frozen=True)
class PPOConfig(_Config):
    """PPO's settings. One that is left out is None, and takes the game's own default from `defaults.py`, or that here.

    Example:
        >>> from simulacrum.learn.config import PPOConfig
        >>> config = PPOConfig(steps=100_000).replace(gamma=0.95)
        >>> config.given()
        {'steps': 100000, 'gamma': 0.95}
        >>> config.filled({}).clip
        0.2
    """

    steps: int = _setting(8_000_000, "Total env steps to train for, rounded up to whole rollouts.", 1, 2**62)
    num_envs: int = _setting(1024, "Number of parallel envs, over all devices.", 1)
    horizon: int = _setting(32, "Rollout length: the steps that each env takes between rounds of updates.", 1, 2**16)
    epochs: int = _setting(1, "Number of passes over each rollout.", 1, 2**10)
    minibatches: int = _setting(8, "Number of minibatches, and so of gradient steps, in each epoch.", 1, 2**16)
    hidden: int = _setting(64, "Width of a built-in network's hidden layers.", 1, 2**13)
    learning_rate: float = _setting(3e-3, "Adam's initial learning rate, which is annealed linearly to zero.")
    gamma: float = _setting(0.99, "Discount factor.", 0, 1)
    gae_lambda: float = _setting(0.9, "Lambda of generalised advantage estimation (GAE).", 0, 1)
    clip: float = _setting(0.2, "Clipping range of the probability ratio in the surrogate objective.")
    entropy_weight: float = _setting(0.003, "Coefficient of the entropy bonus.")
    max_grad_norm: float = _setting(0.5, "Maximum norm for gradient clipping, for each network separately (0 is off).")
    seed: int = _setting(0, "Random seed for the env, the initial weights and all sampling.", 0, 2**63 - 1)
    scale_observations: bool = _setting(True, "Normalise observations by their running mean and standard deviation.")
    indicators: int = _setting(
        0,
        "For mlp, gru and lstm, also one-hot encode each observation entry whose space has integer bounds with "
        "high - low <= this (0 is off).",
        high=256,
    )
    scale_rewards: bool = _setting(True, "Normalise rewards by the running root mean square of the discounted return.")
    noise_hold: int = _setting(
        1, "Reuse the action-sampling noise for this many steps in the first quarter of training (1 is off).", 1
    )
    random_moves: float = _setting(
        0.0, "In self-play, the probability of replacing a move with a random legal one.", 0, 1
    )
    train_limit: int = _setting(0, "Truncate training episodes at this many steps (0 keeps the env's own limit).")
    switch_every: int = _setting(
        0, "In a mixed batch, switch every row to the next game after this many env steps in total (0 is off)."
    )
    team: str = _setting(LEARNER, f"Comma-separated player for each seat: '{LEARNER}' or a scripted player's name.")
    shared_policy: bool = _setting(True, "Share one policy among all learning seats, instead of training one for each.")
    episodes: int = _setting(16_384, "Number of evaluation episodes played after training.", 1)
    value_weight: float = _setting(1.0, "Coefficient of the value loss, which is half the squared error.")
    log_every: int = _setting(
        0, "Env steps between lines of the log, rounded up to whole rollouts (0 gives about 50 lines or more)."
    )

    algorithm = "ppo"


def _as_in_ppo(name: str, default: SettingValue | None = None) -> Any:
    setting = PPOConfig.settings()[name]
    return _setting(setting.default if default is None else default, setting.help, setting.low, setting.high)


@dataclass(frozen=True)
class DQNConfig(_Config):
    """DQN's settings. One that is left out is None, and takes the game's own default from `defaults.py`, or that here.

    Example:
        >>> from simulacrum.learn.config import DQNConfig
        >>> config = DQNConfig(prioritized=True).filled({})
        >>> config.prioritized, config.n_step
        (True, 3)
    """

    steps: int = _as_in_ppo("steps", 2_000_000)
    num_envs: int = _as_in_ppo("num_envs", 64)
    horizon: int = _as_in_ppo("horizon", 1)
    updates: int = _setting(1, "Number of gradient steps after each rollout.", 1, 2**16)
    batch_size: int = _setting(256, "Number of transitions sampled for each gradient step.", 1, 2**20)
    capacity: int = _setting(500_000, "Size of the replay buffer, in transitions.", 1)
    warmup: int = _setting(10_000, "Env steps of random play before learning starts.")
    hidden: int = _as_in_ppo("hidden")
    learning_rate: float = _as_in_ppo("learning_rate", 1e-3)
    gamma: float = _as_in_ppo("gamma")
    n_step: int = _setting(3, "Number of rewards in an n-step return, before bootstrapping.", 1, 64)
    target_every: int = _setting(250, "Number of gradient steps between updates of the target network.", 1)
    exploration: float = _setting(0.2, "Fraction of training over which epsilon is annealed to --final-epsilon.", 0, 1)
    final_epsilon: float = _setting(0.05, "Probability of a random action once epsilon has been annealed.", 0, 1)
    prioritized: bool = _setting(False, "Use prioritised experience replay, which favours large TD errors.")
    max_grad_norm: float = _as_in_ppo("max_grad_norm", 10.0)
    seed: int = _as_in_ppo("seed")
    scale_observations: bool = _as_in_ppo("scale_observations")
    indicators: int = _as_in_ppo("indicators")
    episodes: int = _as_in_ppo("episodes")
    log_every: int = _as_in_ppo("log_every")

    algorithm = "dqn"

    def filled(self, defaults: Mapping[str, SettingValue]) -> Self:
        """A capacity that was not given grows to hold a few steps of every env."""
        filled = super().filled(defaults)
        if "capacity" in self.given():
            return filled
        return filled.replace(capacity=max(filled.capacity, MIN_REPLAY_STEPS_PER_ENV * filled.num_envs))


Config = PPOConfig | DQNConfig
CONFIGS: dict[str, type[Config]] = {"ppo": PPOConfig, "dqn": DQNConfig}
SETTINGS = PPOConfig.settings() | DQNConfig.settings()
