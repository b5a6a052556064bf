"""Spaces, taken apart by key and by seat."""

from typing import Any

from gymnasium import Space, spaces

from simulacrum.interface import Interface


def observation_spaces(game: Interface) -> list[Space]:
    """One for each part of the observation."""
    whole: Any = game.observation_space
    return [whole if key is None else whole[key] for key in game.observation]


def seats_act_at_once(game: Interface) -> bool:
    """Whether rewards, actions and observations all lead with a seat axis, even if there is only one seat."""
    seats = game.transition[0].shape
    shapes = [tuple(game.actions.shape), *(spec.shape for spec in game.observation.values())]
    return "player" not in game.situation and len(seats) == 1 and all(shape[:1] == seats for shape in shapes)


def space_of_seat(space: Any, seat: int) -> Space:
    """One entry along a space's first axis."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, space_of_seat(part, seat)) for key, part in space.items()])
    if isinstance(space, spaces.MultiDiscrete):
        sizes, start = space.nvec[seat], space.start[seat]
        return spaces.MultiDiscrete(sizes, start=start) if sizes.ndim else spaces.Discrete(sizes, start=start)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(space.shape[1:]) if space.shape[1:] else spaces.Discrete(2)
    return spaces.Box(space.low[seat, ...], space.high[seat, ...], dtype=space.dtype)
