"""Spaces, taken apart by key and by seat."""

from typing import Any

from gymnasium import Space, spaces

from simulacrum.contract.interface import Interface


def observation_spaces(game: Interface) -> list[Space]:
    """One for each part of the observation."""
    whole: Any = game.observation_space
    return [whole if key is None else whole[key] for key in game.observation]


def seats_act_at_once(game: Interface) -> bool:
    """Whether rewards and actions lead with a seat axis. For a single seat, the observation must too."""
    seats = game.transition[0].shape
    leading = "player" not in game.situation and len(seats) == 1 and tuple(game.actions.shape)[:1] == seats
    return leading and (game.seats > 1 or not seen_by_all(game))


def seen_by_all(game: Interface) -> set[str | None]:
    """The parts of the observation that have no seat axis."""
    return {key for key, spec in game.observation.items() if spec.shape[:1] != (game.seats,)}


def space_of_seat(space: Any, seat: int) -> Space:
    """One entry along a space's first axis."""
    if isinstance(space, spaces.MultiDiscrete):
        sizes, start = space.nvec[seat], space.start[seat]
        return spaces.MultiDiscrete(sizes, start=start) if sizes.ndim else spaces.Discrete(sizes, start=start)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(space.shape[1:]) if space.shape[1:] else spaces.Discrete(2)
    return spaces.Box(space.low[seat, ...], space.high[seat, ...], dtype=space.dtype)
