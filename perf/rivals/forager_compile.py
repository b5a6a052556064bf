"""Forager's torch rules as one pure function with no graph break, under `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.math.primitives import signed, splitmix, top_bits

State = dict[str, Tensor]


class Forager:
    def __init__(self, seeds: Tensor) -> None:
        prefixes = [[signed(rng.draw_prefix(slot, index)) for index in range(6)] for slot in range(6)]
        self.prefixes = seeds.new_tensor(prefixes)
        self.key_prefix = signed(rng.key_prefix())
        self.moves = seeds.new_tensor([[0, 1], [1, 0], [0, -1], [-1, 0]])
        self.gains = seeds.new_tensor([0.1, 0.15, 0.3], dtype=torch.float32).double()
        self.divisors = seeds.new_tensor([7, 7, 1, 6, 80], dtype=torch.float64)
        self.state = self._begin(seeds, torch.zeros_like(seeds))
        torch.compiler.reset()
        self._compiled = torch.compile(self._step, fullgraph=True, dynamic=False)

    def actions(self, batch: Tensor) -> Any:
        return batch

    def step(self, actions: Tensor) -> Any:
        self.state, outputs = self._compiled(self.state, actions)
        return outputs

    def _begin(self, seeds: Tensor, episodes: Tensor) -> State:
        keys = splitmix(splitmix(seeds ^ self.key_prefix) ^ episodes)

        def pick(prefixes: Tensor, n: int) -> Tensor:
            return top_bits(splitmix(splitmix(keys[:, None] ^ prefixes)), 63) % n

        return {
            "seeds": seeds,
            "episodes": episodes,
            "keys": keys,
            "pos": pick(self.prefixes[:2, 0], 8),
            "berries": torch.stack([pick(self.prefixes[2], 8), pick(self.prefixes[3], 8)], -1),
            "kinds": pick(self.prefixes[4], 3),
            "alive": seeds.new_ones((len(seeds), 6), dtype=torch.bool),
            "energy": torch.ones_like(seeds, dtype=torch.float32),
            "t": torch.zeros_like(seeds),
        }

    def _observe(self, state: State) -> Tensor:
        """Divides in float64, since on a GPU the compiled float32 division is approximate."""
        columns = (*state["pos"].unbind(1), state["energy"], state["alive"].sum(1), state["t"])
        return (torch.stack([column.double() for column in columns], 1) / self.divisors).float()

    def _step(self, state: State, actions: Tensor) -> tuple[State, tuple[Tensor, ...]]:
        bits = splitmix(splitmix(state["keys"] ^ self.prefixes[5, 0]) ^ state["t"])
        gust = top_bits(bits, 53).double() * 2.0**-53 < 0.15
        pos = (state["pos"] + self.moves[(actions + gust) & 3]).clamp(0, 7)
        eaten = state["alive"] & (state["berries"] == pos[:, None]).all(-1)
        gained = (self.gains[state["kinds"]] * eaten).sum(1)
        energy = (state["energy"] - 0.02) + gained.float()
        state = {**state, "pos": pos, "alive": state["alive"] & ~eaten, "energy": energy, "t": state["t"] + 1}
        over = ~state["alive"].any(1) | (energy <= 0) | (state["t"] == 80)
        fresh = self._begin(state["seeds"], state["episodes"] + 1)
        after = {k: torch.where(over.view(-1, *[1] * (x.dim() - 1)), fresh[k], x) for k, x in state.items()}
        return after, (self._observe(after), 10.0 * gained + -0.1, over, torch.zeros_like(over), self._observe(state))
