"""Keeps each image of a frame stack once. Only equal frames are shared, so any input comes back exact."""

from collections.abc import Callable

import torch
from torch import Tensor

from simulacrum.contract.interface import TensorSpec
from simulacrum.kernels.library import replay
from simulacrum.replay.host import zeroed
from simulacrum.support.devices import check_room

_SPARE = 0.04  # For the extra frames that episodes start with. The pool grows if that is too little.
_ADDS_A_GPU_MAY_LAG = 8


class FrameStore:
    """A ring of frames, named by serial numbers. A transition holds those of its two stacks."""

    def __init__(self, spec: TensorSpec, capacity: int, counters: Tensor) -> None:
        if len(spec.shape) < 2 or not spec.size:
            raise ValueError(f"with frame_stack, obs must be [N, frames, ...] with at least three axes, got {spec}")
        self.stack, self.size = spec.shape[0], spec.size // spec.shape[0]
        self.capacity, self.counters, device = capacity, counters, counters.device
        self.pool = self._new_pool(int(capacity * (1 + _SPARE)) + 2 * self.stack, spec.dtype, device)
        self.latest, self.floors = counters.new_empty((0, self.stack)), counters.new_zeros(capacity)
        self.record, self.room = counters.new_zeros(3), counters.new_tensor([len(self.pool), 0, 0])
        # On a GPU the host sees a copy of the record, which may be some adds behind.
        self._report = (
            self.record if device.type == "cpu" else torch.zeros(3, dtype=torch.int64, pin_memory=True, device="cpu")
        )
        self._seen, self._adds = self._report.numpy(), 0
        self._adders: dict[tuple[int, bool], Callable[..., tuple[Tensor, Tensor]]] = {}

    def widen(self, streams: int) -> None:
        added = self.latest.new_full((streams - len(self.latest), self.stack), -1)
        self.latest = torch.cat([self.latest, added])
        # Frames past the old age limit may already be gone, so the higher one must not bring them back.
        self.latest.masked_fill_(self.latest < self.record[replay.FRAMES] - self.room[2], -1)
        self.room[1].fill_((self.stack + 1) * streams + 2 * self.stack)
        self.room[2].fill_((self.stack + 3) * streams + 4 * self.stack)

    def add(self, obs: Tensor, next_obs: Tensor, streams: Tensor | None) -> tuple[Tensor, Tensor]:
        """The serials of both stacks."""
        given = [obs, next_obs] if streams is None else [obs, next_obs, streams]
        if (key := (obs.shape[0], streams is None)) not in self._adders:
            with torch.inference_mode(False):
                self._adders = {key: self._adder(obs, next_obs, streams)}
        return self._adders[key](self, given)

    def _adder(self, obs: Tensor, next_obs: Tensor, streams: Tensor | None) -> Callable[..., tuple[Tensor, Tensor]]:
        """Prepared once for a batch size, since finding the builds takes a third of an add."""
        n, shapes, capacity = len(obs), {"stack": self.stack, "size": self.size}, self.capacity
        plan, ends, (first, second) = (self.counters.new_empty(x) for x in ((n, 2 * self.stack), n, (2, n, self.stack)))
        total, added, models = (
            self.record[: replay.FRAMES + 1],
            ends[-1:],
            (obs, next_obs, streams, self.latest, self.pool),
        )
        planned = self.record, self.room, plan, ends
        stored = *planned, self.counters, self.floors, first, second
        match = replay.match_frames.prepare(*models, *planned, **shapes).run
        count = replay.count_frames.bind(
            1, added, self.counters, self.record, self.room, self.floors, capacity=capacity
        )
        store = replay.store_frames.prepare(*models, *stored, **shapes, capacity=capacity).run

        def add(frames: FrameStore, given: list[Tensor]) -> tuple[Tensor, Tensor]:
            match(n, *given, frames.latest, frames.pool, *planned)
            ends.cumsum_(0)
            count()
            frames._make_room()
            store(n, *given, frames.latest, frames.pool, *stored)
            total.add_(added)
            return first, second

        return add

    def fetch(self, serials: list[Tensor], stacks: list[Tensor]) -> None:
        """For obs and next_obs."""
        replay.fetch_frames(
            serials[0].numel(), self.pool, self.room, *serials, *stacks, size=self.size, stack=self.stack
        )

    def state(self) -> dict[str, Tensor]:
        used = min(len(self.pool), int(self.record[replay.FRAMES]))
        return {
            "pool": self.pool[:used],
            "latest": self.latest,
            "floors": self.floors,
            "record": self.record,
            "room": self.room,
        }

    def load(self, state: dict[str, Tensor]) -> None:
        self.pool = self._new_pool(int(state["room"][0]), self.pool.dtype, self.pool.device)
        self.pool[: len(state["pool"])] = state["pool"]
        self.latest = state["latest"].to(self.pool.device, copy=True)
        for name in ("floors", "record", "room"):
            getattr(self, name).copy_(state[name])
        self._report.copy_(self.record)
        self._adds = int(self._seen[replay.ADDS])

    def _make_room(self) -> None:
        self._adds += 1
        most_per_add = 2 * self.stack * self.latest.shape[0] * (self._report is not self.record)
        if most_per_add:
            self._report.copy_(self.record, non_blocking=True)
        adds, in_use = self._seen[replay.ADDS], self._seen[replay.IN_USE]
        if in_use + (self._adds - adds + 1) * most_per_add > self.pool.shape[0]:
            needed = int(self.record[replay.IN_USE])
            if needed + _ADDS_A_GPU_MAY_LAG * most_per_add > len(self.pool):
                self._grow(needed + needed // 16 + 2 * _ADDS_A_GPU_MAY_LAG * most_per_add)

    @torch.inference_mode(False)
    def _grow(self, length: int) -> None:
        old, total = self.pool, int(self.record[replay.FRAMES])
        pool, serial = self._new_pool(length, old.dtype, old.device), max(0, total - len(old))
        while serial < total:
            count = min(total - serial, len(old) - serial % len(old), length - serial % length)
            pool[serial % length :][:count] = old[serial % len(old) :][:count]
            serial += count
        self.pool = pool
        self.room[0].fill_(length)

    def _new_pool(self, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        check_room(length * self.size * dtype.itemsize, device, f"a frame store of {length:,} frames")
        return zeroed(length, self.size * dtype.itemsize, device).view(dtype)
