"""Stores each image of a frame stack once. Only equal frames are shared, so any input comes back exactly."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from simulacrum.contract.interface import TensorSpec
from simulacrum.kernels.library import replay
from simulacrum.replay.host import zeroed
from simulacrum.support.devices import check_room

_SPARE_SHARE = 0.04  # For the extra frames that episodes start with. The pool grows if that is too little.
_ADDS_A_GPU_MAY_LAG = 8


class _PreparedAdd(NamedTuple):
    """The calls and the scratch tensors for one batch size."""

    match: Callable[..., object]  # This and `store` take n, obs, next_obs, any streams, `latest` and `pool`.
    record_usage: Callable[[], object]
    store: Callable[..., object]
    ends: Tensor  # Each row's number of new frames, and then their cumulative sum.
    new_frames: Tensor  # The last entry of `ends`.
    serials: tuple[Tensor, Tensor]  # Of obs and of next_obs.


class FrameStore:
    """A ring of frames, named by serial numbers. A transition holds the serials of its two stacks.

    `kernels/library/replay.py` describes `latest`, `floors`, `record` and `room`.
    """

    def __init__(self, spec: TensorSpec, capacity: int, counters: Tensor) -> None:
        if len(spec.shape) < 2 or not spec.size:
            raise ValueError(f"with frame_stack, obs must be [N, frames, ...] with at least three axes, got {spec}")
        self.stack = spec.shape[0]  # Frames in a stack.
        self._size = spec.size // self.stack  # Elements in a frame.
        self._capacity = capacity
        self._counters = counters

        self.pool = self._new_pool(int(capacity * (1 + _SPARE_SHARE)) + 2 * self.stack, spec.dtype)
        self.latest = counters.new_empty((0, self.stack))
        self.floors = counters.new_zeros(capacity)
        self.record = counters.new_zeros(3)
        self.room = counters.new_tensor([len(self.pool), 0, 0])
        self._frames_so_far = self.record[replay.FRAMES : replay.FRAMES + 1]

        # On a GPU the host reads a copy of the record, which may be some adds behind.
        self._on_gpu = not counters.is_cpu
        if self._on_gpu:
            self._host_record = torch.zeros(3, dtype=torch.int64, pin_memory=True, device="cpu")
        else:
            self._host_record = self.record
        self._host_record_array = self._host_record.numpy()
        self._adds = 0
        self._prepared_adds: dict[tuple[int, bool], _PreparedAdd] = {}

    def grow_streams(self, count: int) -> None:
        added = self.latest.new_full((count - len(self.latest), self.stack), -1)
        self.latest = torch.cat([self.latest, added])
        # Frames past the old age limit may already be overwritten, so the higher limit must not bring them back.
        self.latest.masked_fill_(self.latest < self.record[replay.FRAMES] - self.room[replay.MAX_AGE_IN_OBS], -1)
        self.room[replay.MAX_AGE_IN_NEXT_OBS].fill_((self.stack + 1) * count + 2 * self.stack)
        self.room[replay.MAX_AGE_IN_OBS].fill_((self.stack + 3) * count + 4 * self.stack)

    def add(self, obs: Tensor, next_obs: Tensor, streams: Tensor | None) -> tuple[Tensor, Tensor]:
        """Stores the new frames, and returns the int64[N, stack] serials of both stacks. The next add reuses those."""
        n = obs.shape[0]
        key = n, streams is None
        if key not in self._prepared_adds:
            with torch.inference_mode(False):
                self._prepared_adds = {key: self._prepare_add(obs, next_obs, streams)}
        prepared = self._prepared_adds[key]

        given = (obs, next_obs) if streams is None else (obs, next_obs, streams)
        prepared.match(n, *given, self.latest, self.pool)
        prepared.ends.cumsum_(0)
        prepared.record_usage()
        self._make_room()
        prepared.store(n, *given, self.latest, self.pool)
        self._frames_so_far.add_(prepared.new_frames)
        return prepared.serials

    def fetch(self, n: int, serials: Sequence[Tensor], stacks: Sequence[Tensor]) -> None:
        """Fills the `stacks` of obs and next_obs from their `serials`. All are contiguous, with n rows."""
        self._fetch(n * self.stack, self.pool, *serials, *stacks)

    def state(self) -> dict[str, Tensor]:
        used = min(len(self.pool), int(self.record[replay.FRAMES]))
        return {
            "pool": self.pool[:used],
            "latest": self.latest,
            "floors": self.floors,
            "record": self.record,
            "room": self.room,
        }

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.pool = self._new_pool(int(state["room"][replay.POOL_LENGTH]), self.pool.dtype)
        self.pool[: len(state["pool"])] = state["pool"]
        self.latest = state["latest"].to(self.pool.device, copy=True)
        self.floors.copy_(state["floors"])
        self.record.copy_(state["record"])
        self.room.copy_(state["room"])
        self._host_record.copy_(self.record)
        self._adds = int(self._host_record_array[replay.ADDS])

    def _prepare_add(self, obs: Tensor, next_obs: Tensor, streams: Tensor | None) -> _PreparedAdd:
        """Done once for a batch size, since looking up the kernels' builds would take a third of an add."""
        n = len(obs)
        ends = self._counters.new_empty(n)
        new_frames = ends[-1:]
        serials, next_serials = self._counters.new_empty((2, n, self.stack))
        # `latest` and `pool` vary because they are replaced when they grow.
        varying = ("obs", "next_obs", "streams", "latest", "pool")
        common = {
            "obs": obs,
            "next_obs": next_obs,
            "streams": streams,
            "latest": self.latest,
            "pool": self.pool,
            "record": self.record,
            "room": self.room,
            "plan": self._counters.new_empty((n, 2 * self.stack)),
            "stack": self.stack,
            "size": self._size,
        }
        match = replay.match_frames.partial(varying, **common, counts=ends)
        record_usage = replay.count_frames.bind(
            1,
            ends=new_frames,
            counters=self._counters,
            record=self.record,
            room=self.room,
            floors=self.floors,
            capacity=self._capacity,
        )
        store = replay.store_frames.partial(
            varying,
            **common,
            ends=ends,
            counters=self._counters,
            floors=self.floors,
            serials=serials,
            next_serials=next_serials,
            capacity=self._capacity,
        )
        return _PreparedAdd(match, record_usage, store, ends, new_frames, (serials, next_serials))

    @functools.cached_property
    def _fetch(self) -> Callable[..., object]:
        serials = self._counters.new_empty((1, self.stack))
        stack = self.pool.new_empty((1, self.stack, self._size))
        return replay.fetch_frames.partial(
            ("pool", "serials", "stacks"),
            pool=self.pool,
            room=self.room,
            serials=[serials, serials],
            stacks=[stack, stack],
            size=self._size,
            stack=self.stack,
        )

    def _make_room(self) -> None:
        """Grows the pool if the add that is under way would overwrite frames that are still in use.

        On a GPU, it assumes the worst of the adds that the host has not heard of, and waits only if that would not fit.
        """
        self._adds += 1
        margin_per_add = 0
        if self._on_gpu:
            margin_per_add = 2 * self.stack * self.latest.shape[0]
            self._host_record.copy_(self.record, non_blocking=True)
        unreported_adds = self._adds - self._host_record_array[replay.ADDS]
        if self._host_record_array[replay.IN_USE] + (unreported_adds + 1) * margin_per_add > self.pool.shape[0]:
            needed = int(self.record[replay.IN_USE])
            margin = _ADDS_A_GPU_MAY_LAG * margin_per_add
            if needed + margin > len(self.pool):
                self._grow(needed + needed // 16 + 2 * margin)

    @torch.inference_mode(False)
    def _grow(self, length: int) -> None:
        """A frame lies at its serial modulo the pool's length, so frames move in runs that wrap in neither pool."""
        old = self.pool
        new = self._new_pool(length, old.dtype)
        total = int(self.record[replay.FRAMES])
        serial = max(0, total - len(old))
        while serial < total:
            source = serial % len(old)
            target = serial % length
            count = min(total - serial, len(old) - source, length - target)
            new[target : target + count] = old[source : source + count]
            serial += count
        self.pool = new
        self.room[replay.POOL_LENGTH].fill_(length)

    def _new_pool(self, length: int, dtype: torch.dtype) -> Tensor:
        device = self._counters.device
        frame_bytes = self._size * dtype.itemsize
        check_room(length * frame_bytes, device, f"a frame store of {length:,} frames")
        return zeroed(length, frame_bytes, device).view(dtype)
