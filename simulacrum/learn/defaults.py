"""Where a built-in env learns better, or sooner, with other settings than the usual ones."""

from collections.abc import Mapping
from typing import Any

_SELF_PLAY = {"gamma": 1.0, "scale_observations": False, "scale_rewards": False}
# Until a goal is seen, advantages are all noise and the policy narrows. Held draws and long rollouts see one at once.
_FAR_GOAL = {"num_envs": 64, "horizon": 128, "noise_hold": 8}
_PPO: dict[str, dict[str, Any]] = {
    "cartpole": {"steps": 1_500_000, "num_envs": 256, "gae_lambda": 0.95, "entropy_weight": 0.0},
    "pendulum": {"steps": 6_000_000, "num_envs": 256, "epochs": 2, "gamma": 0.97, "entropy_weight": 0.0},
    "acrobot": {**_FAR_GOAL, "steps": 3_000_000, "gae_lambda": 0.95, "entropy_weight": 0.02},
    "mountain_car": {
        **{**_FAR_GOAL, "steps": 4_000_000, "horizon": 1024, "minibatches": 32, "noise_hold": 16},
        **{"gae_lambda": 0.98, "entropy_weight": 0.03, "train_limit": 100_000},
    },
    "forager": {"steps": 24_000_000, "gae_lambda": 0.95, "entropy_weight": 0.01},
    "forager in view": {"steps": 30_000_000, "gamma": 0.95, "gae_lambda": 0.8, "entropy_weight": 0.01},
    "bucket_brigade": {  # With a shorter view than this, losing a house to prolong the game looks better than winning.
        **{"steps": 12_000_000, "num_envs": 512, "gamma": 0.998, "gae_lambda": 0.8, "learning_rate": 5e-3},
        **{"entropy_weight": 0.005, "indicators": 2, "train_limit": 200, "episodes": 4096},
    },
    "connect_four": {  # Without random moves, self-play narrows to a few lines and loses to play that leaves them.
        **{**_SELF_PLAY, "steps": 24_000_000, "hidden": 128, "minibatches": 16, "learning_rate": 2e-3},
        **{"gamma": 0.97, "gae_lambda": 0.7, "entropy_weight": 0.03, "random_moves": 0.25},
    },
    "leduc": {**_SELF_PLAY, "scale_rewards": True, "gae_lambda": 1.0, "entropy_weight": 0.1},
    "weiss": {**_SELF_PLAY, "steps": 4_000_000, "num_envs": 256, "scale_observations": True, "episodes": 4096},
    "atari": {
        **{"steps": 10_000_000, "num_envs": 16, "horizon": 128, "epochs": 4, "minibatches": 8, "hidden": 256},
        **{"learning_rate": 2.5e-4, "gae_lambda": 0.95, "clip": 0.1, "entropy_weight": 0.01, "scale_rewards": False},
        "episodes": 16,
    },
    "gymnasium": {
        "steps": 1_000_000,
        "num_envs": 64,
        "horizon": 64,
        "epochs": 4,
        "learning_rate": 1e-3,
        "episodes": 4096,
    },
    "mixed": {
        **{"steps": 16_000_000, "num_envs": 256, "horizon": 128, "minibatches": 16},
        **{"gae_lambda": 0.95, "entropy_weight": 0.02, "noise_hold": 8},
    },
}
_DQN: dict[str, dict[str, Any]] = {
    "gymnasium": {"steps": 1_000_000, "episodes": 4096},
    "atari": {
        **{"steps": 10_000_000, "num_envs": 16, "batch_size": 64, "capacity": 100_000, "warmup": 20_000, "hidden": 256},
        **{"learning_rate": 2.5e-4, "target_every": 500, "exploration": 0.1, "final_epsilon": 0.01, "episodes": 16},
    },
}


def defaults_for(algorithm: str, env: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    name = (
        "mixed"
        if isinstance(env, list | tuple | dict)
        else env
        if isinstance(env, str)
        else "gymnasium" * hasattr(env, "num_envs")
    )
    name += " in view" if name == "forager" and options.get("see_berries") else ""
    found = {"ppo": _PPO, "dqn": _DQN}[algorithm].get(name, {})
    # A shorter limit of the user's own is not lengthened, except where long episodes are the point.
    shorter = (
        name != "mountain_car"
        and isinstance(limit := options.get("max_steps"), int)
        and limit < found.get("train_limit", 0)
    )
    return found | {"train_limit": 0} if shorter else found
