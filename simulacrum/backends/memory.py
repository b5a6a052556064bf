"""A kernel's packed state, and the way between it and the spec's tensors."""

import functools
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from simulacrum.fuser.ir.intervals import contains
from simulacrum.fuser.ir.nodes import WHOLE_FIELD, Cell, Interval, guard_elements
from simulacrum.fuser.passes.layout import INTEGERS, BitField, MemoryArray, StateLayout
from simulacrum.kernels.library import snapshots
from simulacrum.rules.game import Game


def guarded(array: MemoryArray, rows: int, device: torch.device) -> Tensor:
    """[rows, size], with spare zeros on both sides, so that a loop may read the first or last row shifted."""
    guard = guard_elements(array.size)
    padded = torch.zeros(rows * array.size + 2 * guard, dtype=array.dtype, device=device)
    return padded[guard:-guard].view(rows, -1)


class Memory:
    """Rows are padded to whole blocks. The padding stays zero."""

    def __init__(
        self, game: Game, layout: StateLayout, n: int, device: torch.device, tables: Mapping[str, Tensor]
    ) -> None:
        self.game = game
        self.layout = layout
        self.n = n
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
        count = rows.shape[0]
        taken = self.room_for(count)
        self._take(count, *taken.values(), rows.contiguous())
        return taken

    def put(self, taken: Mapping[str, Tensor], rows: Tensor) -> None:
        """`taken` has one row, or as many as `rows`."""
        count = rows.shape[0]
        copies = [taken[name].contiguous() for name in self._by_row]
        if copies[0].shape[0] == count:
            self._put(count, *copies, rows.contiguous())
        else:
            copies = [copy.expand(count, -1) for copy in copies]
            self.mover(copies, back=True)(count, *copies, rows.contiguous())

    def copy_rows_of(self, other: "Memory", first_row: int) -> None:
        """Fill every row from those of a batch with the same layout. `first_row` must begin a block."""
        first_block = first_row // self.layout.lanes
        for name in self.layout.banks:
            self.tensors[name].copy_(other.tensors[name][first_block : first_block + self.blocks])
        for array in self.layout.arrays.values():
            self.tensors[array.name].copy_(other.tensors[array.name][first_row : first_row + self.rows])
        for array in self.layout.shared.values():
            self.tensors[array.name].copy_(other.tensors[array.name])

    def room_for(self, count: int) -> dict[str, Tensor]:
        """Empty tensors for `count` packed rows."""
        return {name: tensor.new_empty((count, tensor.shape[1])) for name, tensor in self._by_row.items()}

    def mover(self, copies: Iterable[Tensor], back: bool, bound: bool = False) -> Callable[..., object]:
        """Gives a call that copies rows out of the state, or `back` into it.

        The call takes the number of rows, then tensors like `copies` unless those are `bound`, then the row numbers.
        """
        layout = self.layout
        banks = [self.tensors[name] for name in layout.banks]
        return snapshots.move.partial(
            ["rows"] if bound else ["copies", "rows"],
            banks=banks,
            large_fields=[self.tensors[array.name] for array in layout.arrays.values()],
            copies=list(copies),
            rows=banks[0].new_empty(1, dtype=torch.int64),
            block_rows=layout.lanes,
            planes=tuple(bank.planes for bank in layout.banks.values()),
            sizes=tuple(array.size for array in layout.arrays.values()),
            into_state=back,
        )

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
            cells = self._cells_of(name)
            if name in self.game.row_tunables or not any(cell in self.layout.limits for cell in cells):
                continue
            columns = tensor.reshape(-1, len(cells))
            for cell, low, high in zip(cells, columns.amin(0).tolist(), columns.amax(0).tolist(), strict=True):
                if not contains(self.layout.limits[cell], (low, high)):
                    excess[cell] = (int(low), int(high))
        return excess

    def _cells_of(self, name: str) -> list[Cell]:
        """A large field counts as one cell, since all its elements have the same limits. A shared tunable has none."""
        if name in self.layout.arrays:
            return [Cell(name, WHOLE_FIELD)]
        size = self.game.fields[name].size if name in self.game.fields else 0
        return [Cell(name, at) for at in range(size)]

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
    first = next(iter(taken.values()))
    count, device = len(first), first.device
    memory = Memory(game, layout, max(1, count), device, {})
    memory.put(taken, torch.arange(count, device=device))
    return {name: memory.read(name)[:count] for name in game.fields}
