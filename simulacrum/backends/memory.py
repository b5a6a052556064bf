"""A kernel's packed state, and the way between it and the spec's tensors."""

import functools
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from simulacrum.fuser.ir.intervals import contains
from simulacrum.fuser.ir.nodes import Cell, Interval, guard_elements
from simulacrum.fuser.passes.layout import INTEGERS, BitField, MemoryArray, StateLayout
from simulacrum.kernels.library import snapshots
from simulacrum.rules.game import Game


def guarded(array: MemoryArray, rows: int, device: torch.device) -> Tensor:
    guard = guard_elements(array.size)
    return torch.zeros(rows * array.size + 2 * guard, dtype=array.dtype, device=device)[guard:-guard].view(rows, -1)


class Memory:
    """Rows are padded to whole blocks. The padding stays zero."""

    def __init__(
        self, game: Game, layout: StateLayout, n: int, device: torch.device, tables: Mapping[str, Tensor]
    ) -> None:
        self.game, self.layout, self.n = game, layout, n
        self.blocks = -(-n // layout.lanes)
        self.rows = self.blocks * layout.lanes
        self.tensors = {
            name: torch.zeros((self.blocks, bank.planes, layout.lanes), dtype=INTEGERS[bank.bits], device=device)
            for name, bank in layout.banks.items()
        }
        self.tensors |= {array.name: guarded(array, self.rows, device) for array in layout.arrays.values()}
        self._by_row = dict(self.tensors)
        for name, array in layout.shared.items():
            self.tensors[array.name] = game.shared[name].to(device, copy=True).contiguous()
        self.tensors |= {name: table.to(device) for name, table in tables.items()}

    def read(self, name: str) -> Tensor:
        layout = self.layout
        if name in layout.shared:
            return self.tensors[layout.shared[name].name].clone()
        spec = self.game.fields[name]
        if name in layout.arrays:
            flat = self.tensors[layout.arrays[name].name][: self.n].to(spec.dtype, copy=True)
        else:
            flat = torch.stack([self._unpack(layout.slots[Cell(name, at)], spec.dtype) for at in range(spec.size)], 1)
        return flat.view(self.n, *spec.shape)

    def write(self, name: str, tensor: Tensor) -> None:
        """The values must lie within the layout's limits: see `excess`."""
        layout = self.layout
        if name in layout.shared:
            self.tensors[layout.shared[name].name].copy_(tensor)
        elif name in layout.arrays:
            self.tensors[layout.arrays[name].name][: self.n] = tensor.reshape(self.n, -1)
        else:
            for at, column in enumerate(tensor.reshape(self.n, -1).unbind(1)):
                self._pack(layout.slots[Cell(name, at)], column)

    def take(self, rows: Tensor) -> dict[str, Tensor]:
        """Some rows as they are packed, each tensor [rows, ...]."""
        taken = self.room_for(count := rows.shape[0])
        self._take(count, *taken.values(), rows.contiguous())
        return taken

    def put(self, taken: Mapping[str, Tensor], rows: Tensor) -> None:
        """`taken` has one row, or as many as `rows`."""
        count, copies = rows.shape[0], [taken[name] for name in self._by_row]
        if copies[0].shape[0] == count:
            self._put(count, *(x.contiguous() for x in copies), rows.contiguous())
        else:
            copies = [x.contiguous().expand(count, -1) for x in copies]
            self.mover(copies, back=True)(count, *copies, rows.contiguous())

    def room_for(self, count: int) -> dict[str, Tensor]:
        return {name: x.new_empty((count, x.shape[1])) for name, x in self._by_row.items()}

    def mover(self, copies: Iterable[Tensor], back: bool, bound: bool = False) -> Callable[..., object]:
        """Gives a call that takes a count, tensors like `copies` unless those are `bound`, and the row numbers."""
        layout, state, copies = self.layout, list(self._by_row.values()), list(copies)
        kernel = snapshots.move.prepare(
            *state,
            *copies,
            state[0].new_empty(1, dtype=torch.int64),
            block_rows=layout.lanes,
            planes=tuple(bank.planes for bank in layout.banks.values()),
            sizes=tuple(array.size for array in layout.arrays.values()),
            back=back,
        )
        return kernel.given(*state, *copies * bound)

    @functools.cached_property
    def _take(self) -> Callable[..., object]:
        return self.mover(self.room_for(1).values(), back=False)

    @functools.cached_property
    def _put(self) -> Callable[..., object]:
        return self.mover(self.room_for(1).values(), back=True)

    def excess(self, state: Mapping[str, Tensor]) -> dict[Cell, Interval]:
        """The cells whose values lie outside what the kernel assumes, with the interval that they span."""
        excess = {}
        for name, tensor in state.items():
            size = self.game.fields[name].size if name in self.game.fields else 0
            cells = [Cell(name, -1)] if name in self.layout.arrays else [Cell(name, at) for at in range(size)]
            if name in self.game.row_tunables or not any(cell in self.layout.limits for cell in cells):
                continue
            columns = tensor.reshape(-1, len(cells))
            for cell, *span in zip(cells, columns.amin(0).tolist(), columns.amax(0).tolist(), strict=True):
                if not contains(self.layout.limits[cell], (span[0], span[1])):
                    excess[cell] = (int(span[0]), int(span[1]))
        return excess

    def _plane(self, slot: BitField) -> Tensor:
        return self.tensors[slot.word.bank][:, slot.word.plane]

    def _unpack(self, slot: BitField, dtype: torch.dtype) -> Tensor:
        values = self._plane(slot).flatten()[: self.n]
        width = 8 * values.itemsize
        if slot.signed and slot.bits < width:
            values = (values << (width - slot.shift - slot.bits)) >> (width - slot.bits)
        elif not slot.signed:
            values = (values.long() >> slot.shift) & (2**slot.bits - 1)
        return values.to(INTEGERS[slot.bits]).view(dtype) if dtype.is_floating_point else values.to(dtype)

    def _pack(self, slot: BitField, values: Tensor) -> None:
        plane = self._plane(slot)
        if values.is_floating_point():
            values = values.view(INTEGERS[slot.bits])
        padded = plane.new_zeros(self.rows)
        padded[: self.n] = values
        if slot.bits == 8 * plane.itemsize:
            plane.copy_(padded.view_as(plane))
        else:
            mask = plane.new_full((), 2**slot.bits - 1) << slot.shift
            plane.copy_((plane & ~mask) | ((padded.view_as(plane) << slot.shift) & mask))


def unpack_rows(game: Game, layout: StateLayout, taken: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The spec's fields of rows from `Memory.take`."""
    some = next(iter(taken.values()))
    memory = Memory(game, layout, max(1, len(some)), some.device, {})
    memory.put(taken, torch.arange(len(some), device=some.device))
    return {name: memory.read(name)[: len(some)] for name in game.fields}
