"""The scripted players. Each goes from bool[N, H] fires to every agent's action, int64[N, agents, 3]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from simulacrum import rng

SAFE, BURNING, RUINED = range(3)
_DRAW_BITS = 16  # Four draws from one word.


def _nth_fire(fires: Tensor, position: Tensor) -> Tensor:
    """For each agent, the burning house at its position among them."""
    return torch.searchsorted(fires.cumsum(1), position + 1)


def _work_if(works: Tensor, house: Tensor, otherwise: Tensor) -> Tensor:
    return torch.stack([torch.where(works, house, otherwise), works, works], -1)


def specialist(fires: Tensor, agents: int, seeds: Tensor) -> Tensor:
    n, size = fires.shape
    agent = torch.arange(agents, device=fires.device)
    laps = -(-size // agents)
    owned = torch.cat([fires, fires.new_zeros((n, laps * agents - size))], 1).view(n, laps, agents)
    works, lap = owned.max(1)
    return _work_if(works, lap * agents + agent, agent % size)


def dispatch(fires: Tensor, agents: int, seeds: Tensor) -> Tensor:
    agent = torch.arange(agents, device=fires.device)
    count = fires.sum(1, keepdim=True)
    return _work_if(
        (count > 0).expand(-1, agents), _nth_fire(fires, agent % count.clamp(min=1)), agent % fires.shape[1]
    )


@dataclass(frozen=True)
class Archetype:
    work: float
    laziness: float
    loyalty: float
    honesty: float

    def __call__(self, fires: Tensor, agents: int, seeds: Tensor) -> Tensor:
        agent = torch.arange(agents, device=fires.device)
        count = fires.sum(1, keepdim=True)
        bits = rng.draw_bits_torch(seeds[:, None], agent, 0)
        draws = [(bits >> shift) & (2**_DRAW_BITS - 1) for shift in range(0, 64, _DRAW_BITS)]
        works = draws[0] < round(self.work * (1 - self.laziness) * 2**_DRAW_BITS)
        loyal = draws[1] < round(self.loyalty * 2**_DRAW_BITS)
        honest = draws[2] < round(self.honesty * 2**_DRAW_BITS)
        pick = draws[3]
        post = agent % 10 % fires.shape[1]
        leaves = works & (count > 0) & ~(fires[:, post] & loyal)
        return torch.stack(
            [torch.where(leaves, _nth_fire(fires, pick * count >> _DRAW_BITS), post), works, works == honest], -1
        )


PLAYERS: dict[str, Callable[[Tensor, int, Tensor], Tensor]] = {
    "firefighter": Archetype(work=0.9, laziness=0, loyalty=0.8, honesty=1),
    "free_rider": Archetype(work=0.2, laziness=0.9, loyalty=0.9, honesty=0.7),
    "hero": Archetype(work=1, laziness=0, loyalty=0.5, honesty=1),
    "coordinator": Archetype(work=0.6, laziness=0.2, loyalty=0.6, honesty=0.9),
    "liar": Archetype(work=0.7, laziness=0.4, loyalty=0.9, honesty=0.1),
    "specialist": specialist,
    "dispatch": dispatch,
}
