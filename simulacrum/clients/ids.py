"""Gymnasium ids. `import simulacrum` runs this, so it must not import torch."""

import os
from typing import TYPE_CHECKING, Any

import gymnasium

from simulacrum.envs.registry import GAMES, names_a_file

if TYPE_CHECKING:
    from simulacrum.rules.batched import BatchedEnv

_ALIASES = {"cartpole": ["CartPole"]}  # Gymnasium's own spelling.
_PARAMS = {"bucket_brigade": {"single_agent": True}}


def register(
    id: str,
    rules: "str | type[BatchedEnv]",
    /,
    *,
    max_episode_steps: int | None = None,
    reward_threshold: float | None = None,
    **params: Any,
) -> None:
    """Give a game a Gymnasium id, so that `gymnasium.make` and `gymnasium.make_vec` can build it.

    Args:
        id: Such as "mine/MoonPole-v0".
        rules: A game's name, a `BatchedEnv` subclass, or "file.py:Class".
        max_episode_steps: Replaces the game's own step limit.
        reward_threshold: The return at which the game counts as solved, for the env's spec.
        params: Defaults for the keywords of those two calls.

    >>> register("example/MoonPole-v0", "cartpole", gravity=1.62)
    >>> gymnasium.make("example/MoonPole-v0").unwrapped.core.params["gravity"]
    1.62
    """
    if isinstance(rules, str) and names_a_file(rules):  # The id may be used from another working directory.
        rules = os.path.join(os.getcwd(), os.path.expanduser(rules))
    gymnasium.register(
        id,
        entry_point="simulacrum.clients.gymnasium:GymnasiumEnv",
        vector_entry_point="simulacrum.clients.gymnasium:GymnasiumVectorEnv",
        max_episode_steps=max_episode_steps,
        reward_threshold=reward_threshold,
        kwargs={"rules": rules, **params},
    )


def register_games() -> None:
    """Registers "simulacrum/<Name>-v0" for each built-in game."""
    for game, entry in GAMES.items():
        params: dict[str, Any] = _PARAMS.get(game, {})
        for name in (entry.rules.rpartition(":")[2], *_ALIASES.get(game, ())):
            id = f"simulacrum/{name}-v0"
            if id not in gymnasium.registry:
                register(id, game, **params)
