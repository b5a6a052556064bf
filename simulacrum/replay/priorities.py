"""A tree over the slots' masses, with the sum, the least and the most under each node."""

import math

import torch
from torch import Tensor

from simulacrum.kernels.library import replay
from simulacrum.replay.host import setter

_FAN = 2**replay.FAN_BITS


class Priorities:
    def __init__(self, capacity: int, alpha: float, counters: Tensor) -> None:
        self.capacity, self.alpha, self.counters = capacity, alpha, counters
        self.nodes = [-(-capacity // _FAN)]
        while self.nodes[-1] > 1:
            self.nodes.append(-(-self.nodes[-1] // _FAN))
        self.masses = torch.zeros(self.nodes[0] * _FAN, dtype=torch.float64, device=counters.device)
        empty = self.masses.new_tensor([0, math.inf, 0])
        self.levels = [empty.repeat(-(-count // _FAN) * _FAN, 1) for count in self.nodes]
        self._beta = self.masses.new_zeros(1)
        self._set_beta = setter(self._beta)
        self._calls: dict[tuple[str, int], tuple[Tensor, list]] = {}

    def admit(self, n: int) -> None:
        """The `n` transitions just added."""
        for call in self._planned("admit", n)[1]:
            call()

    def update(self, slots: Tensor, errors: Tensor) -> None:
        """Where a slot repeats, its last error counts."""
        kept, calls = self._planned("update", len(slots))
        slots = torch.clamp(slots, 0, self.capacity - 1, out=kept)
        if not slots.is_cpu:
            errors = errors[self._last_occurrences(slots)]
        replay.set_masses(len(slots), slots, errors, self.masses, alpha=self.alpha)
        for call in calls:
            call()

    def _last_occurrences(self, slots: Tensor) -> Tensor:
        """For each entry, the position of the last one with the same slot.

        A CPU writes in order, so the last wins. A GPU writes in any order, so all repeats must write that one's mass.
        The slots' masses serve as scratch, since they are about to be replaced.
        """
        positions = torch.arange(len(slots), dtype=self.masses.dtype, device=slots.device)
        self.masses.scatter_reduce_(0, slots, positions, "amax", include_self=False)
        return self.masses[slots].long()

    def draw(self, beta: float, slots: Tensor, weights: Tensor) -> None:
        self._set_beta(0, beta)
        replay.descend(len(slots), self.counters, self._beta, slots, weights, self.masses, *self.levels)

    def rebuild(self) -> None:
        for call in self._summing([len(self.masses)] * len(self.nodes), None, None):
            call()

    def _planned(self, what: str, n: int) -> tuple[Tensor, list]:
        if (what, n) not in self._calls:
            if len(self._calls) > 16:
                self._calls.clear()
            slots = self.counters.new_empty(n * (what == "update"))
            if what == "update":
                calls = self._summing([n] * len(self.nodes), slots, None)
            else:  # A run of slots may start inside one node, and end inside another on each side of the wrap.
                touched = [n // _FAN**height + 3 for height in range(1, len(self.nodes) + 1)]
                calls = [replay.newcomers.bind(n, self.counters, self.masses, self.levels[-1], capacity=self.capacity)]
                calls += self._summing(touched, None, self.counters)
            self._calls[what, n] = slots, calls
        return self._calls[what, n]

    def _summing(self, counts: list[int], slots: Tensor | None, counters: Tensor | None) -> list:
        calls = []
        for height, (count, nodes, level) in enumerate(zip(counts, self.nodes, self.levels, strict=True), 1):
            below = self.masses if height == 1 else self.levels[height - 2]
            # Where all nodes are done, one build serves every level.
            place = (slots, counters, height, nodes) if count < nodes else (None, None, min(height, 2), 0)
            constants = {
                "height": place[2],
                "nodes": place[3] * (slots is None),
                "capacity": self.capacity * bool(place[3]),
            }
            calls.append(replay.sum_up.bind(min(count, nodes), level, below, *place[:2], **constants))
        return calls
