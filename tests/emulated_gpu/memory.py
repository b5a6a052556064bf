"""A kernel's global and shared memory. Every access is checked, and logged for the race detector."""

import bisect
import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .ptx import GpuFault, Instruction

POISON = 0xA5  # Fills whatever was never written.

# Emulated device memory is host memory, so one array over the address space reaches all of it.
_FIRST_ADDRESS = 4096
_HOST = np.frombuffer((ctypes.c_uint8 * (2**48 - _FIRST_ADDRESS)).from_address(_FIRST_ADDRESS), np.uint8)


class Threads(NamedTuple):
    """Some threads of the grid, by number, with how many barriers of each kind every one of them has passed."""

    numbers: np.ndarray
    block_barriers: np.ndarray
    warp_barriers: np.ndarray


class Access(NamedTuple):
    instruction: Instruction
    threads: Threads
    allocation: int
    starts: np.ndarray  # Each thread's first byte.
    nbytes: int
    stored: np.ndarray | None  # [threads, items], or None for a load.


class Memory(ABC):
    """`allocations` has the first address and the end of each range that the kernel may touch.

    All threads of one access must stay in one allocation, or else one has strayed into a neighbour.
    """

    def __init__(self, space: str, bytes: np.ndarray, allocations: Sequence[tuple[int, int]]) -> None:
        self.space = space
        self.log: list[Access] = []
        self._bytes = bytes
        self._allocations = sorted(allocations) or [(0, 0)]

    def load(
        self, instruction: Instruction, threads: Threads, addresses: np.ndarray, itemsize: int, count: int
    ) -> np.ndarray:
        """Unsigned [threads, count]."""
        starts = self._access(instruction, threads, addresses, itemsize * count, None)
        return self._bytes.view(f"u{itemsize}")[(starts // itemsize)[:, None] + np.arange(count)]

    def store(self, instruction: Instruction, threads: Threads, addresses: np.ndarray, values: np.ndarray) -> None:
        itemsize, count = values.itemsize, values.shape[1]
        starts = self._access(instruction, threads, addresses, itemsize * count, values)
        self._bytes.view(values.dtype)[(starts // itemsize)[:, None] + np.arange(count)] = values

    def _access(
        self, instruction: Instruction, threads: Threads, addresses: np.ndarray, nbytes: int, stored: np.ndarray | None
    ) -> np.ndarray:
        lowest, highest = int(addresses.min()), int(addresses.max())
        allocation = bisect.bisect(self._allocations, (lowest, math.inf)) - 1
        if allocation < 0 or highest + nbytes > self._allocations[allocation][1]:
            raise GpuFault(f"out of bounds in {self.space} memory: {instruction}")
        if np.bitwise_or.reduce(addresses) % nbytes:
            raise GpuFault(f"misaligned address in {self.space} memory: {instruction}")
        starts = self._offsets(addresses, threads)
        self.log.append(Access(instruction, threads, allocation, starts, nbytes, stored))
        return starts

    @abstractmethod
    def _offsets(self, addresses: np.ndarray, threads: Threads) -> np.ndarray:
        """Where those addresses lie in our array of bytes."""


class GlobalMemory(Memory):
    def __init__(self, allocations: Sequence[tuple[int, int]]) -> None:
        super().__init__("global", _HOST, allocations)

    def _offsets(self, addresses: np.ndarray, threads: Threads) -> np.ndarray:
        return addresses - _FIRST_ADDRESS


class SharedMemory(Memory):
    """Each block has `nbytes` of its own, from address 0."""

    def __init__(self, nbytes: int, blocks: int, threads_per_block: int) -> None:
        self._stride = -(-nbytes // 16) * 16
        self._threads_per_block = threads_per_block
        super().__init__("shared", np.full(blocks * self._stride, POISON, np.uint8), [(0, nbytes)])

    def _offsets(self, addresses: np.ndarray, threads: Threads) -> np.ndarray:
        return addresses + threads.numbers // self._threads_per_block * self._stride
