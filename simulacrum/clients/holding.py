"""Keeping some rows out of a step, by putting their state back after it.

Under next-step auto-reset nearly every step does this, so NumPy's slow two-axis indexing is avoided throughout.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simulacrum.backends.fused import FusedBackend
from simulacrum.backends.memory import Memory
from simulacrum.env import Env

_TABLED_ROWS = 4096  # Up to here, looking places up is quicker than working them out.
_FEW_ROWS = 64  # Up to here, making views costs more than it saves.


class RowHolder:
    """`Env.snapshot` and `Env.restore`, some thirty times quicker where a kernel's state is in host memory."""

    def __init__(self, env: Env) -> None:
        self._env, backend = env, env._backend
        self._fused = backend if isinstance(backend, FusedBackend) and env.device.type == "cpu" else None
        self._memory: Memory | None = None

    def take(self, rows: np.ndarray) -> Any:
        if self._fused is None:
            return self._env.snapshot(rows)
        if self._fused.launcher.memory is not self._memory:  # Loading a wider state builds a new one.
            self._bind(self._fused.launcher.memory)
        places = self._places(rows) if self._tables is None else [table.take(rows, 1) for table in self._tables]
        places += [rows] * (len(self._state) - len(places))
        return [(array, at, array.take(at)) for array, at in zip(self._state, places, strict=True)]

    def put_back(self, taken: Any, rows: np.ndarray) -> None:
        if self._fused is None:
            self._env.restore(taken, rows)
        else:
            for array, places, values in taken:
                array[places] = values

    def _bind(self, memory: Memory) -> None:
        layout, self._memory, self._lanes = memory.layout, memory, memory.layout.lanes
        self._planes = [np.arange(bank.planes)[:, None] * layout.lanes for bank in layout.banks.values()]
        self._state = [memory.tensors[name].numpy().reshape(-1) for name in layout.banks]
        self._state += [_whole_rows(memory.tensors[array.name].numpy()) for array in layout.arrays.values()]
        self._tables = self._places(np.arange(memory.n)) if memory.n <= _TABLED_ROWS else None

    def _places(self, rows: np.ndarray) -> list[np.ndarray]:
        """[planes, rows] for each flattened bank, whose shape was [blocks, planes, lanes]."""
        earlier = rows // self._lanes * self._lanes
        return [earlier * (len(planes) - 1) + rows + planes for planes in self._planes]


def copy_rows(targets: Sequence[np.ndarray], sources: Sequence[np.ndarray], rows: np.ndarray) -> None:
    """Between contiguous arrays that are alike."""
    for target, source in zip(targets, sources, strict=False):
        if len(rows) > _FEW_ROWS and target.size:
            target, source = _whole_rows(target), _whole_rows(source)
        target[rows] = source.take(rows, 0)


def _whole_rows(array: np.ndarray) -> np.ndarray:
    """A view with one opaque element for each row."""
    return array.reshape(len(array), -1).view(f"V{array.nbytes // len(array)}").reshape(-1)
