"""What the tracer knows about each real tensor.

The rules run on real tensors with stand-in values. Each storage has a `Shadow`, which says what its elements truly are.
Shadows are kept by storage and not by tensor, so views and in-place writes need no special handling.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simulacrum.errors import RowsInteract
from simulacrum.fuser.ir.nodes import KINDS, Kind, dtype_interval, is_float
from simulacrum.fuser.tracing.origins import current_line, refusal
from simulacrum.fuser.tracing.tape import MAX_ELEMENTS, TAGS, Cells, Tape, too_large
from simulacrum.math.marks import marks
from simulacrum.support.tensor_memory import overlaps_itself, storage_address, window


@dataclass
class Shadow:
    keepalive: Tensor  # So that no other storage takes this address.
    # A handle on the tape for each element of the storage. None while it holds constants, whose real values are true.
    handles: np.ndarray | None = None
    dtype: torch.dtype | None = None  # What the handles stand for. A view may see the same bits as another dtype.
    # If it was computed from the rows' numbers, `torch.arange(n)`: the line that made those.
    row_numbers_line: str = ""
    # Whether it holds those numbers unchanged, so that it may still be used as an index.
    is_row_numbers: bool = False
    # For `x[mask]`: the mask that picked its first axis. It is traced as if the mask picked everything.
    selection: Cells | None = None


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype not in KINDS:
        raise refusal(f"{dtype} cannot be fused. Use bool, uint8, a signed integer, float32 or float64")
    return KINDS[dtype]


def wrap(cells: Cells, dtype: torch.dtype) -> Cells:
    """An int64 result as `dtype` would hold it."""
    if cells.kind != "int" or dtype == torch.int64:
        return cells
    return cells & 255 if dtype == torch.uint8 else cells.op("wrap", attr=8 * dtype.itemsize)


def cast(cells: Cells, dtype: torch.dtype) -> Cells:
    """`Tensor.to(dtype)`, except that floats saturate at an integer's limits and NaN becomes 0."""
    kind = kind_of(dtype)
    if kind == "bool":
        return cells if cells.kind == "bool" else cells.ne(0)
    if kind == "int" and is_float(cells.kind):
        low, high = dtype_interval(dtype)
        above = cells >= float(high + 1)
        below = cells <= float(low)
        inside = (above | below | cells.ne(cells)).where(0, cells).op("convert", kind="int", attr=(low, high))
        return above.where(high, below.where(low, inside))
    return wrap(cells, dtype) if cells.kind == kind else cells.op("convert", kind=kind)


def to_bits(x: Cells) -> Cells:
    return x.op("to_bits", kind="int", attr=int(x.kind[1:]))


def _check_reinterpretation(source: torch.dtype, target: torch.dtype) -> None:
    """A byte other than 0 or 1 has no one meaning as a bool."""
    if source != target and (source.itemsize != target.itemsize or target == torch.bool):
        raise refusal(f"this views the bits of {source} as {target}, which cannot be fused. Convert with .to(dtype)")


def _reinterpreted(cells: Cells, source: torch.dtype, target: torch.dtype) -> Cells:
    """The same bits as another dtype of the same size."""
    if source == target:
        return cells
    if is_float(cells.kind):
        return to_bits(cells)
    kind = kind_of(target)
    return cells.op("from_bits", kind=kind, attr=8 * target.itemsize) if is_float(kind) else cast(cells, target)


class Shadows:
    """The shadows of one probe's tensors, and the faults and conditions noted in the current call of a hook."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._by_storage: dict[int, Shadow] = {}
        self.faults: list[tuple[Cells, Exception]] = []
        self.conditions: list[tuple[Cells, str]] = []

    def find(self, tensor: object) -> Shadow | None:
        if not isinstance(tensor, Tensor):
            return None
        return self._by_storage.get(storage_address(tensor))

    def of(self, tensor: Tensor) -> Shadow:
        """The tensor's shadow, which is made if it has none."""
        address = storage_address(tensor)
        return self._by_storage.setdefault(address, Shadow(tensor)) if address else Shadow(tensor)

    def is_traced(self, tensor: object) -> bool:
        """Whether its values depend on the state, the action or a tunable."""
        shadow = self.find(tensor)
        return isinstance(tensor, Tensor) and shadow is not None and shadow.handles is not None and tensor.numel() > 0

    def selection(self, tensor: object) -> Cells | None:
        shadow = self.find(tensor)
        return shadow.selection if shadow else None

    def concrete(self, tensor: Tensor) -> np.ndarray:
        """The contents of a tensor that does not depend on state, for use as data."""
        shadow = self.find(tensor)
        if shadow is not None and shadow.row_numbers_line:
            raise refusal(
                "this uses a row's number as data, so an instance would depend on its place in the batch. "
                "Draw per-row values from self.keys or self.seeds, and use torch.arange(self.n) only as a "
                f"first index, as in grid[rows, y, x] (the numbers come from {shadow.row_numbers_line})",
                kind=RowsInteract,
            )
        return tensor.detach().numpy()

    def read(self, value: Tensor | float, dtype: torch.dtype | None = None) -> Cells:
        """A tensor or a Python number, converted to `dtype` as torch would."""
        if not isinstance(value, Tensor):
            assert dtype is not None
            widest = torch.float64 if isinstance(value, float) else None
            return self.tape.const(torch.tensor(value, dtype=widest, device="cpu").to(dtype).numpy(), kind_of(dtype))
        kind = kind_of(value.dtype)
        if self.is_traced(value):
            stored = self.of(value).dtype
            assert stored is not None
            _check_reinterpretation(stored, value.dtype)
            cells = Cells(self.tape, self._window(value).copy(), kind_of(stored))
            cells = _reinterpreted(cells, stored, value.dtype)
        elif value.numel() > MAX_ELEMENTS * TAGS:
            raise too_large()
        else:
            cells = self.tape.const(self.concrete(value), kind)
        if dtype is None or dtype == value.dtype:
            return cells
        if is_float(kind) and kind_of(dtype) == "int" and self.is_traced(value):
            # Every spelling that `rules/exact` knows has become `saturate` by now.
            raise refusal("this turns floats into integers in a way that varies by device. Cast with .to(dtype) first")
        return cast(cells, dtype)

    def write(self, tensor: Tensor, cells: Cells) -> Tensor:
        """Note that `tensor`, which may be a view of part of a storage, now holds `cells`."""
        shadow = self.of(tensor)
        if tensor.numel() == 0:
            return tensor
        if overlaps_itself(tensor):
            raise refusal("this writes to a view whose elements overlap, as after expand or unfold. Clone it first")
        if shadow.handles is None:
            whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
            covered = whole.numel() == tensor.numel()
            shadow.handles = np.zeros(whole.numel(), np.int64) if covered else self.read(whole).handles
            shadow.dtype = tensor.dtype
            shadow.row_numbers_line = ""
        assert shadow.dtype is not None
        _check_reinterpretation(tensor.dtype, shadow.dtype)
        self._window(tensor)[...] = _reinterpreted(cells, tensor.dtype, shadow.dtype).handles
        return tensor

    def tensor(self, cells: Cells, dtype: torch.dtype) -> Tensor:
        """A new tensor that stands for `cells`."""
        return self.write(torch.ones(cells.shape, dtype=dtype, device="cpu"), cells)

    def fault(self, happened: Cells, error: type[Exception], what: str, selection: Cells | None) -> None:
        """Note a condition under which eager torch would raise."""
        if selection is not None:
            if happened.shape[:1] != selection.shape:
                raise refusal("this works on a tensor picked by a mask, along another axis. Use torch.where")
            happened = happened & selection.with_trailing_axes(len(happened.shape) - 1)
        self.faults.append((happened, error(f"{current_line()}: {what}")))

    def condition(self, truth: Cells) -> Cells:
        """Note a comparison that the rules make, for `validate` to see both ways."""
        if not marks.hides_comparisons:
            self.conditions.append((truth, current_line()))
        return truth

    def expire(self, name_of: Callable[[Shadow], str]) -> None:
        """Mark what the last call computed, so that any later use of it shows up as hidden state."""
        unnamed = self.tape.input("hidden", "int", "", (), None).handles
        for shadow in self._by_storage.values():
            if shadow.handles is None:
                continue
            name = name_of(shadow)
            if not name:
                shadow.handles[:] = unnamed
                continue
            # Constants that were written into a scratch attribute are still good.
            ids, which = np.unique(shadow.handles // TAGS, return_inverse=True)
            constant = np.array([self.tape.entry_of(element).op == "const" for element in ids])
            shadow.handles[~constant[which]] = self.tape.input("hidden", "int", name, (), None).handles

    def keep_only(self, values: Iterable[object]) -> None:
        addresses = {storage_address(value) for value in values if isinstance(value, Tensor)}
        self._by_storage = {address: x for address, x in self._by_storage.items() if address in addresses}
        self.faults = []
        self.conditions = []

    def _window(self, tensor: Tensor) -> np.ndarray:
        """A view of the storage's handles, laid out as `tensor` is."""
        handles = self.of(tensor).handles
        assert handles is not None
        return window(handles, tensor)
