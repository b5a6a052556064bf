"""Keeping some rows out of a step, by putting their state back after it. Next-step auto-reset does so at most steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from simulacrum.backends.fused import FusedBackend
from simulacrum.backends.memory import Memory
from simulacrum.runtime.env import Env

_FEW_ROWS = 64  # Up to here, making views costs more than it saves.


class RowHolder:
    """`Env.snapshot` and `Env.restore` for one set of rows at a time. A kernel's state skips their checks."""

    def __init__(self, env: Env) -> None:
        self._env, backend = env, env._backend
        self._fused = backend if isinstance(backend, FusedBackend) else None
        self._memory: Memory | None = None
        self._room, self._on_cpu = 0, env.device.type == "cpu"

    def take(self, rows: np.ndarray) -> Any:
        if self._fused is None:
            return self._env.snapshot(rows)
        memory = self._fused.launcher.memory  # Loading a wider state builds a new one.
        if memory is not self._memory or len(rows) > self._room:
            self._memory, self._room = memory, min(memory.n, 2 * len(rows))
            copies = memory.room_for(self._room).values()
            self._take, self._put = (memory.mover(copies, back, bound=True) for back in (False, True))
        numbers = torch.from_numpy(np.ascontiguousarray(rows, np.int64))
        self._take(len(rows), numbers := numbers if self._on_cpu else numbers.to(self._env.device))
        return numbers

    def put_back(self, taken: Any, rows: np.ndarray) -> None:
        if self._fused is None:
            self._env.restore(taken, rows)
        else:
            self._put(len(rows), taken)


def copy_rows(targets: Sequence[np.ndarray], sources: Sequence[np.ndarray], rows: np.ndarray) -> None:
    """Between contiguous arrays that are alike."""
    for target, source in zip(targets, sources, strict=False):
        if len(rows) > _FEW_ROWS and target.size:
            target, source = _whole_rows(target), _whole_rows(source)
        target[rows] = source.take(rows, 0)


def _whole_rows(array: np.ndarray) -> np.ndarray:
    """A view with one opaque element for each row."""
    return array.reshape(len(array), -1).view(f"V{array.nbytes // len(array)}").reshape(-1)
