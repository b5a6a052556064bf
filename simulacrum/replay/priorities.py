"""The sum tree of prioritized replay.

A slot's mass is its priority to the power alpha, and its chance of being drawn is in proportion to that. Each node
holds the sum, the smallest and the largest of the masses under it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from simulacrum.kernels.library import replay
from simulacrum.replay.host import setter

_FAN = 2**replay.FAN_BITS  # A node's number of children.
_MAX_PREPARED = 16  # How many batch sizes keep their prepared calls.

_Call = Callable[[], object]


class _PreparedUpdate(NamedTuple):
    slots: Tensor  # The calls read the slots from here.
    set_masses: Callable[..., object]  # Takes the number of errors, and the errors.
    update_nodes: list[_Call]


class Priorities:
    def __init__(self, capacity: int, alpha: float, counters: Tensor) -> None:
        self._capacity = capacity
        self._alpha = alpha
        self._counters = counters
        self._node_counts = [_parents_of(capacity)]  # In each level, up to the root.
        while self._node_counts[-1] > 1:
            self._node_counts.append(_parents_of(self._node_counts[-1]))

        # Both are padded, so that every node has all of its children.
        self.masses = torch.zeros(self._node_counts[0] * _FAN, dtype=torch.float64, device=counters.device)
        empty_node = self.masses.new_tensor([0, math.inf, 0])
        self.levels = [empty_node.repeat(_parents_of(count) * _FAN, 1) for count in self._node_counts]

        self._beta = self.masses.new_zeros(1)
        self._set_beta = setter(self._beta)
        self._prepared_adds: dict[int, list[_Call]] = {}
        self._prepared_updates: dict[tuple[int, torch.dtype, int], _PreparedUpdate] = {}

    def add(self, n: int) -> None:
        """Gives the `n` transitions that were just stored the largest priority there is."""
        if n not in self._prepared_adds:
            if len(self._prepared_adds) > _MAX_PREPARED:
                self._prepared_adds.clear()
            self._prepared_adds[n] = self._prepare_add(n)
        for call in self._prepared_adds[n]:
            call()

    def update(self, slots: Tensor, errors: Tensor) -> None:
        """Where a slot repeats, its last error counts."""
        n = len(slots)
        if not slots.is_cpu:
            errors = errors.contiguous()  # As the reordered errors below will be.
        key = n, errors.dtype, errors.stride(0)
        if key not in self._prepared_updates:
            if len(self._prepared_updates) > _MAX_PREPARED:
                self._prepared_updates.clear()
            self._prepared_updates[key] = self._prepare_update(n, errors)
        prepared = self._prepared_updates[key]

        slots = torch.clamp(slots, 0, self._capacity - 1, out=prepared.slots)
        if not slots.is_cpu:
            errors = errors[self._last_occurrences(slots)]
        prepared.set_masses(n, errors)
        for call in prepared.update_nodes:
            call()

    def draw(self, n: int, beta: float, slots: Tensor, weights: Tensor) -> None:
        """Fills int64[n] `slots` and float32[n] `weights`, both contiguous."""
        self._set_beta(0, beta)
        self._sample_by_priority(n, slots, weights)

    def rebuild(self) -> None:
        """Recomputes every node from the masses."""
        for call in self._prepare_node_updates(self._node_counts):
            call()

    @functools.cached_property
    def _sample_by_priority(self) -> Callable[..., object]:
        return replay.sample_by_priority.partial(
            ("slots", "weights"),
            counters=self._counters,
            beta=self._beta,
            slots=self._counters.new_empty(1),
            weights=self._counters.new_empty(1, dtype=torch.float32),
            masses=self.masses,
            levels=self.levels,
        )

    def _last_occurrences(self, slots: Tensor) -> Tensor:
        """For each entry, the position of the last one with the same slot.

        A CPU writes in order, so the last wins. A GPU writes in any order, so all repeats must write that one's mass.
        The slots' masses serve as scratch, since they are about to be replaced.
        """
        positions = torch.arange(len(slots), dtype=self.masses.dtype, device=slots.device)
        self.masses.scatter_reduce_(0, slots, positions, "amax", include_self=False)
        return self.masses[slots].long()

    def _prepare_add(self, n: int) -> list[_Call]:
        set_masses = replay.set_new_masses.bind(
            n, counters=self._counters, masses=self.masses, root=self.levels[-1], capacity=self._capacity
        )
        # A run of slots may start inside one node, and end inside another on each side of the ring's wrap-around.
        touched = [n // _FAN**height + 3 for height in range(1, len(self.levels) + 1)]
        return [set_masses, *self._prepare_node_updates(touched)]

    def _prepare_update(self, n: int, errors: Tensor) -> _PreparedUpdate:
        slots = self._counters.new_empty(n)
        set_masses = replay.set_masses.partial(
            ("errors",), slots=slots, errors=errors, masses=self.masses, alpha=self._alpha
        )
        return _PreparedUpdate(slots, set_masses, self._prepare_node_updates([n] * len(self.levels), slots))

    def _prepare_node_updates(self, counts: Sequence[int], slots: Tensor | None = None) -> list[_Call]:
        """A call for each level that recomputes so many nodes: those above `slots`, or else above the latest add."""
        calls = []
        below = self.masses
        for height, (count, nodes, level) in enumerate(zip(counts, self._node_counts, self.levels, strict=True), 1):
            if count >= nodes:
                # For a whole level it only matters whether the children are masses, so the higher ones share a build.
                call = replay.update_tree_level.bind(nodes, level=level, below=below, height=min(height, 2))
            elif slots is not None:
                call = replay.update_tree_level.bind(count, level=level, below=below, slots=slots, height=height)
            else:
                call = replay.update_tree_level.bind(
                    count,
                    level=level,
                    below=below,
                    counters=self._counters,
                    height=height,
                    nodes=nodes,
                    capacity=self._capacity,
                )
            calls.append(call)
            below = level
        return calls


def _parents_of(children: int) -> int:
    return -(-children // _FAN)
