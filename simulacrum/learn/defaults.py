"""Each built-in game's own defaults: the settings with which it learns better, or sooner, than with the general ones.

`simulacrum train --help` lists them, so this module must not import torch.
"""

from collections.abc import Mapping
from typing import Any

from simulacrum.envs import registry
from simulacrum.learn.config import DQNConfig, PPOConfig, SettingValue

# The entries that are not a game's name.
FORAGER_SEEING_BERRIES = "forager with see_berries"
MIXED_BATCH = "a mixed batch"
RECURRENT = "any game, with a recurrent network"  # A game's own defaults come before these.
_NOT_FOR_THE_RULES = ("device", "backend", "audit", "debug", "failures_dir", "first_row")

_SELF_PLAY = PPOConfig(gamma=1.0, scale_observations=False, scale_rewards=False)
# Until the goal is first reached, advantages are pure noise and the policy's entropy collapses. Holding the sampling
# noise over long rollouts reaches it at once.
_SPARSE_REWARD = PPOConfig(num_envs=64, horizon=128, noise_hold=8)

_PPO = {
    "cartpole": PPOConfig(steps=1_500_000, num_envs=256, gae_lambda=0.95, entropy_weight=0.0),
    "pendulum": PPOConfig(steps=6_000_000, num_envs=256, epochs=2, gamma=0.97, entropy_weight=0.0),
    "acrobot": _SPARSE_REWARD.replace(steps=3_000_000, gae_lambda=0.95, entropy_weight=0.02),
    "mountain_car": _SPARSE_REWARD.replace(
        steps=4_000_000,
        horizon=1024,
        minibatches=32,
        noise_hold=16,
        gae_lambda=0.98,
        entropy_weight=0.03,
        train_limit=100_000,
    ),
    "forager": PPOConfig(steps=24_000_000, gae_lambda=0.95, entropy_weight=0.01),
    FORAGER_SEEING_BERRIES: PPOConfig(steps=30_000_000, gamma=0.95, gae_lambda=0.8, entropy_weight=0.01),
    "bucket_brigade": PPOConfig(
        steps=12_000_000,
        num_envs=512,
        gamma=0.998,  # With a lower one, losing a house to prolong the game looks better than winning.
        gae_lambda=0.8,
        learning_rate=5e-3,
        entropy_weight=0.005,
        indicators=2,
        train_limit=200,
        episodes=4096,
    ),
    "connect_four": _SELF_PLAY.replace(
        steps=24_000_000,
        hidden=128,
        minibatches=16,
        learning_rate=2e-3,
        gamma=0.97,
        gae_lambda=0.7,
        entropy_weight=0.03,
        random_moves=0.25,  # Without them, self-play collapses to a few openings and loses to play that leaves those.
    ),
    "leduc": _SELF_PLAY.replace(scale_rewards=True, gae_lambda=1.0, entropy_weight=0.1),
    "weiss": _SELF_PLAY.replace(steps=4_000_000, num_envs=256, scale_observations=True, episodes=4096),
    "atari": PPOConfig(
        steps=10_000_000,
        num_envs=16,
        horizon=128,
        epochs=4,
        minibatches=8,
        hidden=256,
        learning_rate=2.5e-4,
        gae_lambda=0.95,
        clip=0.1,
        entropy_weight=0.01,
        scale_rewards=False,
        episodes=16,
    ),
    "gymnasium": PPOConfig(steps=1_000_000, num_envs=64, horizon=64, epochs=4, learning_rate=1e-3, episodes=4096),
    RECURRENT: PPOConfig(num_envs=256, epochs=2, minibatches=4, gae_lambda=0.95, entropy_weight=0.01),
    MIXED_BATCH: PPOConfig(
        steps=16_000_000, num_envs=256, horizon=128, minibatches=16, gae_lambda=0.95, entropy_weight=0.02, noise_hold=8
    ),
}
_DQN = {
    "gymnasium": DQNConfig(steps=1_000_000, episodes=4096),
    "atari": DQNConfig(
        steps=10_000_000,
        num_envs=16,
        batch_size=64,
        capacity=100_000,
        warmup=20_000,
        hidden=256,
        learning_rate=2.5e-4,
        target_every=500,
        exploration=0.1,
        final_epsilon=0.01,
        episodes=16,
    ),
}
GAME_DEFAULTS: dict[str, Mapping[str, PPOConfig | DQNConfig]] = {"ppo": _PPO, "dqn": _DQN}


def defaults_for(
    algorithm: str, env: object, options: Mapping[str, Any], num_envs: int | None = None, recurrent: bool = False
) -> dict[str, SettingValue]:
    """The own defaults of `make(env, num_envs, **options)`. A subclass of a built-in game has that game's."""
    name, has_own_time_limit = _entry_for(env, options, num_envs)
    defaults: dict[str, SettingValue] = {}
    for entry in (RECURRENT, name) if recurrent else (name,):
        if entry in GAME_DEFAULTS[algorithm]:
            defaults |= GAME_DEFAULTS[algorithm][entry].given()
    if has_own_time_limit:
        defaults.pop("train_limit", None)
    return defaults


def _entry_for(env: object, options: Mapping[str, Any], num_envs: int | None) -> tuple[str, bool]:
    """The name of the env's entry, and whether the user has set a time limit."""
    from simulacrum.learn.keywords import rules_of
    from simulacrum.runtime.factory import describe

    has_own_time_limit = options.get("max_steps") is not None
    if isinstance(env, list | tuple | dict):
        return MIXED_BATCH, has_own_time_limit
    rules = rules_of(env)
    if rules is None:
        return env if isinstance(env, str) else "gymnasium", has_own_time_limit
    names = {entry: name for name, entry in registry.GAMES.items()}
    built_in, name = next(((base, names[x]) for base in rules.__mro__ if (x := registry.entry_of(base))), (rules, ""))

    sees_berries = options.get("see_berries")
    if built_in is not rules:  # A subclass may set either in its constructor, so only an instance can tell.
        n = num_envs or _PPO[name].filled({}).num_envs
        game = describe(rules, n, **{key: x for key, x in options.items() if key not in _NOT_FOR_THE_RULES})
        has_own_time_limit |= game.max_steps != getattr(built_in, "max_steps", None)
        sees_berries = name == "forager" and getattr(game.build(n), "see_berries", False)
    return FORAGER_SEEING_BERRIES if name == "forager" and sees_berries else name, has_own_time_limit
