"""Gymnasium ids. `import simulacrum` runs this, so it must not import torch."""

from typing import Any

import gymnasium

from simulacrum.envs.registry import GAMES

_ALIASES = {"cartpole": ["CartPole"]}  # Gymnasium's own spelling.
_PARAMS = {"bucket_brigade": {"single_agent": True}}


def register(
    id: str,
    rules: Any,
    /,
    *,
    max_episode_steps: int | None = None,
    reward_threshold: float | None = None,
    **params: Any,
) -> None:
    """Let `gymnasium.make` and `gymnasium.make_vec` build a game's name, a `BatchedEnv` subclass or "file.py:Class".

    `params` are defaults for the keywords of those calls.
    """
    gymnasium.register(
        id,
        entry_point="simulacrum.clients.gymnasium:GymnasiumEnv",
        vector_entry_point="simulacrum.clients.gymnasium:GymnasiumVectorEnv",
        max_episode_steps=max_episode_steps,
        reward_threshold=reward_threshold,
        kwargs={"rules": rules, **params},
    )


def register_games() -> None:
    for game, entry in GAMES.items():
        params: dict[str, Any] = _PARAMS.get(game, {})
        for name in (entry.rules.rpartition(":")[2], *_ALIASES.get(game, ())):
            if (id := f"simulacrum/{name}-v0") not in gymnasium.registry:
                register(id, game, **params)
