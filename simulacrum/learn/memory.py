"""A recurrent network's state over many rows: restarting it with an episode, and keeping one for each seat."""

from typing import NamedTuple

import torch
from torch import Tensor

from simulacrum.backends.base import by_row
from simulacrum.learn.heads import State, WithHeads
from simulacrum.learn.inputs import NetworkInput


class Memory(NamedTuple):
    """In a turn-based game each part of a state is [rows, seats, ...], and a step uses only the mover's.

    That keeps one seat's hidden cards out of another's memory in self-play. `player` is None in any other game.
    """

    network: WithHeads
    seats: int  # That take turns in a row, or 0.

    def initial(self, rows: int) -> State:
        state = self.network.initial_state(rows * max(1, self.seats))
        return tuple(part.unflatten(0, (rows, self.seats)) for part in state) if self.seats else state

    def of_mover(self, state: State, player: Tensor | None) -> State:
        if player is None:
            return state
        rows = torch.arange(len(player), device=player.device)
        return tuple(part[rows, player.clamp(0, self.seats - 1)] for part in state)

    def with_mover(self, state: State, movers: State, player: Tensor | None) -> State:
        """`state`, with the mover's part replaced."""
        if player is None:
            return movers
        moved = player[:, None] == torch.arange(self.seats, device=player.device)
        return tuple(
            torch.where(moved.view(*moved.shape, *[1] * (old.dim() - 2)), new[:, None], old)
            for old, new in zip(state, movers, strict=True)
        )

    def step(self, inputs: NetworkInput, state: State, player: Tensor | None) -> tuple[Tensor, State]:
        """The features, and the next state."""
        features, movers = self.network.step(inputs, self.of_mover(state, player))
        return features, self.with_mover(state, movers, player)


def restarted(state: State, starts: Tensor, initial: State) -> State:
    """With the initial state in the rows where bool[rows] `starts` is true."""
    return tuple(torch.where(by_row(starts, old), new, old) for old, new in zip(state, initial, strict=True))


def copy_state(targets: State, sources: State) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def own_copy(state: State) -> State:
    return tuple(part.detach().clone(memory_format=torch.contiguous_format) for part in state)


class History(NamedTuple):
    """What it takes to run a recurrent network over a rollout again. Its samples are numbered `t * rows + row`."""

    steps: int
    first_state: State
    starts: Tensor  # bool[samples]: whether this observation opens an episode.
    player: Tensor | None  # int64[samples], in a turn-based game.
