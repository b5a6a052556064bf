"""Chosen rows of a batch, and copies of their state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.contract import state_dict
from simulacrum.contract.actions import INTEGER_DTYPES
from simulacrum.contract.interface import Interface
from simulacrum.support.tensors import as_tensor

# Row numbers, a slice or a bool[N] mask. None is every row.
RowSelection = int | slice | Sequence[int] | np.ndarray | Tensor | None


class PackedRows(NamedTuple):
    """Some rows' state as a backend keeps it. Any backend with an equal `form` takes the tensors as they are."""

    form: object
    tensors: dict[str, Tensor]
    unpack: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict

    @property
    def row_count(self) -> int:
        return len(next(iter(self.tensors.values())))

    def fields(self) -> dict[str, Tensor]:
        return self.unpack(self.tensors)


def row_numbers(rows: RowSelection, n: int, device: torch.device, distinct: bool = False) -> Tensor:
    """int64 row numbers from an int, a sequence or tensor of them, a slice, or a bool[n] mask. None is every row."""
    if rows is None or isinstance(rows, slice):
        return torch.arange(n, device=device)[rows or slice(None)]
    try:
        given = as_tensor(rows.copy() if isinstance(rows, np.ndarray) else rows)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"rows must be row numbers or a bool mask, got {rows!r}") from error
    if given.dim() == 0:
        given = given[None]
    if given.dtype == torch.bool:
        if given.shape != (n,):
            raise ValueError(f"a mask of rows must have shape [{n}], got {list(given.shape)}")
        return given.nonzero().view(-1).to(device)
    if given.dim() != 1 or (given.dtype not in INTEGER_DTYPES and len(given)):
        raise TypeError(f"rows must be a list of integers or a bool mask, got {given.dtype}{list(given.shape)}")
    numbers = given.to(device, torch.int64)
    if len(numbers):
        for extreme in map(int, numbers.aminmax()):
            if not 0 <= extreme < n:
                raise ValueError(f"row {extreme} is out of range: rows go from 0 to {n - 1}")
        if distinct and int(torch.bincount(numbers).max()) > 1:
            raise ValueError(f"row {int(torch.bincount(numbers).argmax())} is named twice")
    return numbers


class Snapshot:
    """A copy of some rows' state, from `Env.snapshot`. Index it to pick or repeat rows."""

    def __init__(self, game: Interface, packed: PackedRows) -> None:
        self._game = game
        self._packed = packed

    def __len__(self) -> int:
        return self._packed.row_count

    def __getitem__(self, rows: RowSelection) -> "Snapshot":
        tensors = self._packed.tensors
        numbers = row_numbers(rows, len(self), next(iter(tensors.values())).device)
        return Snapshot(self._game, self._packed._replace(tensors={name: x[numbers] for name, x in tensors.items()}))

    def __iter__(self) -> Iterator["Snapshot"]:
        return (self[row] for row in range(len(self)))

    def state_dict(self) -> dict[str, Tensor]:
        """These rows in the format of `Env.state_dict`, less any shared tunables. `Env.restore` takes it too."""
        return state_dict.save(self._game, {name: x.clone() for name, x in self._packed.fields().items()})

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self)} rows of {self._game.name}>"


def packed_for(game: Interface, saved: Snapshot | Mapping[str, Tensor]) -> PackedRows:
    """The rows of a snapshot or a state dict, once they are known to be of this game and these settings."""
    if not isinstance(saved, Snapshot):
        return PackedRows(None, state_dict.load_rows(game, saved))
    if saved._game is not game:
        state_dict.check_config(game, state_dict.config_of(saved._game))
    return saved._packed
