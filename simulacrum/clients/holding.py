"""Keeps some rows out of a step by putting their state back after it, which next-step auto-reset needs all the time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from simulacrum.backends.fused import FusedBackend
from simulacrum.backends.memory import Memory
from simulacrum.contract.snapshot import Snapshot
from simulacrum.runtime.env import Env

_FEW_ROWS = 64  # Up to here, making views costs more than it saves.


class RowHolder:
    """`Env.snapshot` and `Env.restore` for one set of rows at a time. On a kernel backend it skips their checks."""

    def __init__(self, env: Env) -> None:
        self._env = env
        self._on_cpu = env.device.type == "cpu"
        self._fused = env._backend if isinstance(env._backend, FusedBackend) else None
        self._memory: Memory | None = None
        self._max_rows = 0

    def take(self, rows: np.ndarray) -> Snapshot | Tensor:
        """Saves these rows' state, and returns what `put_back` needs."""
        if self._fused is None:
            return self._env.snapshot(rows)
        memory = self._fused.launcher.memory  # Loading a wider state builds a new one.
        if memory is not self._memory or len(rows) > self._max_rows:
            self._memory = memory
            self._max_rows = min(memory.n, 2 * len(rows))
            copies = memory.room_for(self._max_rows).values()
            self._take = memory.mover(copies, back=False, bound=True)
            self._put = memory.mover(copies, back=True, bound=True)
        numbers = torch.from_numpy(np.ascontiguousarray(rows, np.int64))
        if not self._on_cpu:
            numbers = numbers.to(self._env.device)
        self._take(len(rows), numbers)
        return numbers

    def put_back(self, taken: Snapshot | Tensor, rows: np.ndarray) -> None:
        if isinstance(taken, Snapshot):
            self._env.restore(taken, rows)
        else:
            self._put(len(rows), taken)


def copy_rows(targets: Sequence[np.ndarray], sources: Sequence[np.ndarray], rows: np.ndarray) -> None:
    """Each target and its source must be contiguous, and of one shape and dtype."""
    for target, source in zip(targets, sources, strict=True):
        if len(rows) > _FEW_ROWS and target.size:
            target = _whole_rows(target)
            source = _whole_rows(source)
        target[rows] = source.take(rows, 0)


def _whole_rows(array: np.ndarray) -> np.ndarray:
    """A view with one opaque element for each row, which NumPy copies faster than a row of elements."""
    return array.reshape(len(array), -1).view(f"V{array.nbytes // len(array)}").reshape(-1)
