"""Spaces, taken apart by key and by seat."""

from typing import Any

from gymnasium import Space, spaces

from simulacrum.contract.interface import Interface


def observation_spaces(game: Interface) -> list[Space]:
    """One for each part of the observation."""
    whole: Any = game.observation_space  # A `Dict`, if the parts have keys.
    return [whole if key is None else whole[key] for key in game.observation]


def seats_act_at_once(game: Interface) -> bool:
    """Whether rewards and actions lead with a seat axis. For a single seat, the observation must too."""
    reward_shape = game.outputs[game.positions.reward].shape
    if "player" in game.situation or reward_shape != (game.seats,) or tuple(game.actions.shape)[:1] != reward_shape:
        return False
    return game.seats > 1 or not shared_observation_keys(game)


def shared_observation_keys(game: Interface) -> set[str | None]:
    """The parts of the observation that have no seat axis, and so are shown to every seat."""
    return {key for key, spec in game.observation.items() if spec.shape[:1] != (game.seats,)}


def space_of_seat(space: Space, seat: int) -> Space:
    """One entry along a space's first axis."""
    if isinstance(space, spaces.MultiDiscrete):
        sizes = space.nvec[seat]
        start = space.start[seat]
        return spaces.MultiDiscrete(sizes, start=start) if sizes.ndim else spaces.Discrete(sizes, start=start)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(space.shape[1:]) if space.shape[1:] else spaces.Discrete(2)
    assert isinstance(space, spaces.Box)
    return spaces.Box(space.low[seat, ...], space.high[seat, ...], dtype=space.low.dtype.type)
