"""PPO's settings. They are also the options of `simulacrum train`, so this module must not import torch."""

from dataclasses import dataclass, field
from typing import Any


def _setting(default: Any, meaning: str, low: float, high: float = float("inf")) -> Any:
    return field(default=default, metadata={"help": meaning, "low": low, "high": high})


@dataclass(frozen=True)
class PPOConfig:
    steps: int = _setting(8_000_000, "Env steps to train for, rounded up to whole rollouts.", 1)
    num_envs: int = _setting(1024, "Instances stepped together.", 1)
    horizon: int = _setting(32, "Steps of each instance in one rollout.", 1)
    epochs: int = _setting(1, "Passes over each rollout.", 1)
    minibatches: int = _setting(8, "Updates in each pass.", 1)
    hidden: int = _setting(64, "Width of the two hidden layers.", 1)
    learning_rate: float = _setting(3e-3, "Adam's step size at the start; it falls linearly to zero.", 0)
    gamma: float = _setting(0.99, "Discount.", 0, 1)
    gae_lambda: float = _setting(0.9, "Weight of longer returns in the advantage.", 0, 1)
    clip: float = _setting(0.2, "How far the probability ratio may move from 1.", 0)
    entropy_weight: float = _setting(0.003, "Bonus for a policy that stays random.", 0)
    max_grad_norm: float = _setting(0.5, "Gradients longer than this are scaled down.", 0)
    seed: int = _setting(0, "Seeds the env, the weights and the sampling.", 0, 2**63 - 1)

    def __post_init__(self) -> None:
        for name, setting in self.__dataclass_fields__.items():
            value, low, high = getattr(self, name), setting.metadata["low"], setting.metadata["high"]
            if isinstance(value, bool) or not isinstance(value, int if setting.type is int else int | float):
                raise TypeError(f"{name} must be {'an integer' if setting.type is int else 'a number'}, got {value!r}")
            if not low <= value <= high or value == float("inf"):
                allowed = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
                raise ValueError(f"{name} must be {allowed}, got {value}")
        if self.minibatches > self.num_envs * self.horizon:
            raise ValueError(f"minibatches is {self.minibatches}, more than a rollout's num_envs * horizon samples")
