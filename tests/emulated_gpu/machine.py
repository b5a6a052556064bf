"""The emulated machine: two GPUs, their allocations and streams, and CUDA graphs. All work runs at once, in order."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

import torch
from torch import UntypedStorage

from .ptx import GpuFault

PINNED = -1  # The place of pinned host memory, which every GPU can reach. A GPU's place is its index.


class Allocation(NamedTuple):
    storage: weakref.ref[UntypedStorage]
    place: int
    capture: weakref.ref["Graph"] | None  # The capture during which it was made.


class Stream:
    _handles = itertools.count(1)

    def __init__(self, device: torch.device | int | None = None) -> None:
        self.device = torch.device("cuda", machine.index_of(device))
        self.cuda_stream = next(self._handles)
        machine.streams[self.cuda_stream] = self

    def wait_stream(self, other: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        machine.host_waits("a stream's synchronize")


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`.

    Work still runs during a capture, so that later work sees sensible values, and is undone when the capture ends.
    """

    def __init__(self) -> None:
        self._work: list[Callable[[], object]] = []
        self._own_memory: list[UntypedStorage] = []
        self._borrowed_memory: list[weakref.ref[UntypedStorage]] = []

    def capture_begin(self, *pool: object, **options: object) -> None:
        self.stream = machine.current_stream()
        self._before = [(weakref.ref(storage), _bytes_of(storage)) for storage in machine.storages()]
        machine.capture = self

    def capture_end(self) -> None:
        machine.capture = None
        for reference, content in self._before:
            if (storage := reference()) is not None:
                ctypes.memmove(storage.data_ptr(), content, len(content))
        del self._before

    def record(self, work: Callable[[], object], memory: Iterable[UntypedStorage]) -> None:
        """A graph keeps alive only what was allocated during its capture. Of all else, it has just the address."""
        self._work.append(work)
        for storage in memory:
            capture = machine.allocations[id(storage)].capture
            if capture is not None and capture() is self:
                self._own_memory.append(storage)
            else:
                self._borrowed_memory.append(weakref.ref(storage))

    def replay(self) -> None:
        if any(reference() is None for reference in self._borrowed_memory):
            machine.fail("a graph replay uses freed memory")
        machine.replays += 1
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for work in self._work:
                work()

    def pool(self) -> tuple[int, int]:
        return 0, id(self)

    def __del__(self) -> None:
        if machine.capture is not None and self._work:
            machine.faults.append("a graph was destroyed during a capture")


class Machine:
    def __init__(self) -> None:
        self.capabilities = [90, 75]  # An H100, and the oldest card that we support.
        self.allocations: dict[int, Allocation] = {}  # By the id of the storage.
        self.streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self.reset()

    def reset(self) -> None:
        self.current_device = 0
        self.current_streams: dict[int, Stream] = {}
        self.capture: Graph | None = None
        self.waiting_is_an_error = False
        self.faults: list[str] = []
        self.launches = self.replays = 0

    def fail(self, fault: str) -> NoReturn:
        self.faults.append(fault)
        raise GpuFault(fault)

    def index_of(self, device: torch.device | str | int | None) -> int:
        if isinstance(device, torch.device | str):
            device = torch.device(device).index
        return self.current_device if device is None else device

    def current_stream(self, device: torch.device | int | None = None) -> Stream:
        index = self.index_of(device)
        if index not in self.current_streams:
            self.current_streams[index] = Stream(index)
        return self.current_streams[index]

    def is_capturing(self) -> bool:
        return self.capture is not None and self.capture.stream is self.current_stream()

    def capture_of(self, stream: Stream) -> Graph | None:
        """The graph that records work on this stream."""
        if self.capture is not None and self.capture.stream is not stream:
            self.fail(f"work on {stream.device} is not recorded: the capture is on another stream")
        return self.capture

    def host_waits(self, cause: str) -> None:
        if self.capture is not None:
            self.fail(f"the host waits for the GPU during a capture: {cause}")
        if self.waiting_is_an_error:
            self.fail(f"the host waits for the GPU: {cause}")

    def allocate(self, storage: UntypedStorage, place: int) -> None:
        key = id(storage)
        reference = weakref.ref(storage, lambda _: self.allocations.pop(key, None))
        self.allocations[key] = Allocation(reference, place, self.capture and weakref.ref(self.capture))

    def place_of(self, storage: UntypedStorage) -> int | None:
        """None for ordinary host memory."""
        allocation = self.allocations.get(id(storage))
        return allocation and allocation.place

    def storages(self) -> list[UntypedStorage]:
        alive = [allocation.storage() for allocation in self.allocations.copy().values()]
        return [storage for storage in alive if storage is not None and storage.nbytes()]


def _bytes_of(storage: UntypedStorage) -> bytes:
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


machine = Machine()
