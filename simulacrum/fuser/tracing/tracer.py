"""Watches rules run on a tiny batch, and records on the tape every operation that depends on state."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulacrum.errors import FusionError, RowsInteract
from simulacrum.fuser.ir.nodes import COMPARISONS
from simulacrum.fuser.tracing import folds  # noqa: F401 (folds registers its handlers)
from simulacrum.fuser.tracing.aten import OPERATORS, Call
from simulacrum.fuser.tracing.indexing import INDEXERS, join_selection, select_by
from simulacrum.fuser.tracing.origins import branching, current_line, refusal
from simulacrum.fuser.tracing.shadows import Shadows, cast, kind_of
from simulacrum.fuser.tracing.tape import TAGS, Cells
from simulacrum.math.marks import marks, may_read_shapes
from simulacrum.support.tensor_memory import storage_address, tensors_in
from simulacrum.support.torch_internals import DispatchMode, writes_first_argument

_Result = TypeVar("_Result")

# These only move elements about, so running them on the handles says where each one goes.
_MOVES = (
    "cat",
    "stack",
    "roll",
    "flip",
    "rot90",
    "repeat",
    "tril",
    "triu",
    "diag_embed",
    "constant_pad_nd",
    "replication_pad1d",
    "replication_pad2d",
    "replication_pad3d",
    "reflection_pad1d",
    "reflection_pad2d",
    "reflection_pad3d",
)
# Views of part of an axis, with the position of the argument that names it.
_CUTS = {"slice": 1, "select": 1, "narrow": 1, "unbind": 1, "unfold": 1, "split": 2, "split_with_sizes": 2}
_TO_THE_END = 2**63 - 1
# Row numbers that went through one of these may still be used as an index.
_KEEP_ROW_NUMBERS = (*_MOVES, "clone", "_to_copy", "index", "index_select")
_CONDITIONS = (*COMPARISONS, "gt", "ge", "any", "all")
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_SCALAR_READS = ("_local_scalar_dense", "is_nonzero", "equal", "allclose")
# These two are names of tensor methods, since they never reach ATen.
_SIZE_QUERIES = ("__len__", "numel", "nelement", "size", "shape")
_HOST_READS = ("numpy", "tolist", "__array__", "__dlpack__", "data_ptr")


def _refuse_cut_of_selection(shadows: Shadows, x: Tensor, axis: int) -> None:
    """What a mask has picked is traced at full length, so a place along that axis would mean another row."""
    selection = shadows.selection(x)
    if selection is not None and selection.shape[0] in x.shape and x.shape.index(selection.shape[0]) == axis % x.dim():
        raise refusal(
            "this takes some of the rows that a mask picked, and which those are depends on the other rows. "
            "Use torch.where on whole tensors",
            kind=RowsInteract,
        )


def _sliced_axes(index: object) -> list[int]:
    """The axes to which an index gives an end. Those after an ellipsis count from the last."""
    items = [item for item in (index if isinstance(index, tuple) else (index,)) if item is not None]
    ellipsis = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    ends = [at for at, item in enumerate(items) if isinstance(item, slice) and item.stop is not None]
    return [at if at < ellipsis else at - len(items) for at in ends]


class HostReads(TorchFunctionMode):
    """Refuses the ways of looking at data that never reach ATen."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self.tracer = tracer
        self.shadows = tracer.shadows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            self._check(func, args)
        except FusionError as error:
            self.tracer.note_refusal(error)
            raise
        return func(*args, **(kwargs or {}))

    def _check(self, func: Any, args: Any) -> None:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # A property, such as `shape`.
            name = getattr(func.__self__, "__name__", "")
        if name in _HOST_READS:
            if self.shadows.is_traced(args[0]) or self.shadows.selection(args[0]):
                raise branching()
            self.shadows.concrete(args[0])  # Refuses row numbers.
            self.tracer.constants_read[storage_address(args[0])] = args[0]
        if name in ("__getitem__", "__setitem__"):  # Torch drops a slice that covers the whole tiny batch.
            for axis in _sliced_axes(args[1]):
                _refuse_cut_of_selection(self.shadows, args[0], axis)
        if name in _SIZE_QUERIES and args and self.shadows.selection(args[0]) and not marks.may_read_shapes:
            raise branching()


class Tracer(DispatchMode):
    """Sees each ATen operator. One on constants just runs; one on traced tensors is recorded by its handler.

    `torch.arange(n)` is taken to be the rows' numbers. That is safe only if the rules make no other range of that
    length, so a first probe passes `arange_lengths`, to have every length added to it and none taken as row numbers.
    """

    def __init__(self, shadows: Shadows, n: int, arange_lengths: set[int] | None) -> None:
        super().__init__()
        self.shadows = shadows
        self.n = n
        self.arange_lengths = arange_lengths
        self.may_draw = False  # Whether torch's own random generator is allowed.
        self.constants_read: dict[int, Tensor] = {}  # By storage.
        self._refusal: FusionError | None = None

    def note_refusal(self, error: FusionError) -> None:
        self._refusal = self._refusal or error

    def raise_refusal(self) -> None:
        """Raise the first refusal since the last call of this, even if the rules' own `except` has caught it."""
        error = self._refusal
        self._refusal = None
        if error is not None:
            raise error

    @may_read_shapes
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(func, args, kwargs or {})
        except FusionError as error:
            self.note_refusal(error)
            raise
        except (ValueError, TypeError, AssertionError, KeyError, OverflowError) as error:
            if any(map(self.shadows.is_traced, tensors_in(args))):  # Eager torch took the call, and a handler cannot.
                unknown = Call(func.overloadpacket.__name__, self.shadows, None).unknown(", called this way,")
                unknown.__cause__ = error
                self.note_refusal(unknown)
            raise

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        shadows = self.shadows
        name = func.overloadpacket.__name__
        in_place = bool(args) and writes_first_argument(func)
        if in_place and not name.startswith("__"):
            name = name.removesuffix("_")
        call = Call(name if func.namespace == "aten" else f"{func.namespace}.{name}", shadows, None)
        inputs = list(tensors_in([*args, *kwargs.values()]))

        if torch.Tag.nondeterministic_seeded in func.tags and not self.may_draw:
            raise refusal(
                "this uses torch's own random generator, whose stream depends on the batch and the device. "
                "Draw with simulacrum.rng from self.keys"
            )
        if name.endswith("_like") or name.startswith(("new_", "empty")):
            made = func(*args, **kwargs)
            return made.zero_() if "empty" in name else made
        if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            self._check_view_of_selection(name, args)
            return self._watch_rows(func(*args, **kwargs))

        for tensor in inputs:
            if not self.may_draw and not shadows.is_traced(tensor):
                self.constants_read[storage_address(tensor)] = tensor
            join_selection(call, shadows.selection(tensor))
        if name in _SCALAR_READS:
            if call.selection or any(map(shadows.is_traced, inputs)):
                raise branching()
            shadows.concrete(args[0])  # Refuses row numbers.

        if not any(map(shadows.is_traced, inputs)) and not (call.selection and name in INDEXERS):
            result = func(*args, **kwargs)
            self._track_row_numbers(name, args, inputs, result)
        elif name == "nonzero" or (name == "index" and self._only_masks_are_traced(args)):
            result = self._pick_constants(call, func, args)
        else:
            result = self._record(call, func, args, kwargs, in_place)
            if torch.Tag.pointwise not in func.tags:
                self._watch_rows(result)
        for tensor in tensors_in(result):
            if call.selection is not None:
                shadows.of(tensor).selection = call.selection
        return result

    def _check_view_of_selection(self, name: str, args: Any) -> None:
        takes_all = name == "slice" and args[2:3] in ((), (0,), (None,)) and args[3:] in ((), (_TO_THE_END,))
        if name in _CUTS and not takes_all:
            position = _CUTS[name]
            _refuse_cut_of_selection(self.shadows, args[0], args[position] if len(args) > position else 0)

    def _record(self, call: Call, func: Any, args: Any, kwargs: dict[str, Any], in_place: bool) -> Any:
        """Run the operator's handler, and give a real result whose shadow holds what the handler computed."""
        shadows = self.shadows
        options = {key: value for key, value in kwargs.items() if key != "out"}
        if call.name in INDEXERS and "out" not in kwargs:
            cells = INDEXERS[call.name](call, *args, **options)
            return shadows.write(args[0], cells) if in_place else shadows.tensor(cells, args[0].dtype)
        if call.name not in OPERATORS and call.name not in _MOVES:
            raise call.unknown()
        if call.name == "div" and not isinstance(args[1], Tensor) and not options.get("rounding_mode"):
            raise call.unknown(" by a number, called this way,")

        # The real call, on stand-in values, gives the result's shape, dtype and strides.
        if in_place or "out" in kwargs:
            result = args[0] if in_place else kwargs["out"]
        elif call.name in _DIVISIONS:
            result = func(*(torch.ones_like(x) if isinstance(x, Tensor) else x for x in args), **kwargs)
        else:
            result = func(*args, **kwargs)
        targets = list(tensors_in(result))
        if targets[0].numel() == 0:
            return result
        call.dtype = targets[0].dtype
        if call.name in OPERATORS:
            made = OPERATORS[call.name](call, *args, **options)
        else:
            made = self._move(call, args, options)
        tests_for_nan = call.name == "ne" and args[0] is args[1]
        if call.name in _CONDITIONS and not tests_for_nan:
            shadows.condition(made)
        parts = made if isinstance(made, tuple) else (made,)
        for target, cells in zip(targets, parts, strict=True):
            narrowed = cells.kind == "int" and call.dtype != target.dtype
            if narrowed or cells.kind != kind_of(target.dtype):
                cells = cast(cells, target.dtype)
            shadows.write(target, cells)
        return result

    def _move(self, call: Call, args: Any, options: dict[str, Any]) -> Cells:
        """Run the real operator on handles. Wherever it fills in a zero, the padding value goes."""

        def handles(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [handles(item) for item in value]
            return torch.from_numpy(call.read(value).handles).double() if isinstance(value, Tensor) else value

        fill = 0
        if call.name == "constant_pad_nd" and len(args) > 2:
            fill = args[2]
            args = args[:2]
        padding = call.read(fill)
        moved = getattr(torch.ops.aten, call.name)(*handles(args), **options).long().numpy()
        return padding.arranged(np.where(moved == 0, padding.handles, moved))

    def _only_masks_are_traced(self, args: Any) -> bool:
        """Constants picked by a mask stay known, so that row numbers are still fit for indexing."""
        traced = [index for index in args[1] if self.shadows.is_traced(index)]
        return not self.shadows.is_traced(args[0]) and all(index.dtype == torch.bool for index in traced)

    def _pick_constants(self, call: Call, func: Any, args: Any) -> Tensor:
        if call.name == "nonzero":
            result = torch.from_numpy(select_by(call, args[0])).clone()
            shadow = self.shadows.of(result)
            shadow.row_numbers_line = current_line()
            shadow.is_row_numbers = True
            return result
        for index in filter(self.shadows.is_traced, args[1]):
            select_by(call, index)
        result = func(args[0], [torch.ones_like(x) if self.shadows.is_traced(x) else x for x in args[1]])
        self._track_row_numbers("index", args, list(tensors_in(args)), result)
        return result

    def _track_row_numbers(self, name: str, args: Any, inputs: Sequence[Tensor], result: Any) -> None:
        """Mark a constant result that is computed from the rows' numbers, other than by indexing with them."""
        shadows = self.shadows
        if name == "arange" and self.arange_lengths is not None:
            self.arange_lengths.add(len(result))
        elif name == "arange" and len(result) == self.n:
            shadow = shadows.of(result)
            shadow.row_numbers_line = current_line()
            shadow.is_row_numbers = result.tolist() == list(range(self.n))
        indices: set[int] = set()
        if name in INDEXERS:
            index_arguments = args[1] if "put" in name else args[1:3]
            indices = {id(index) for index in tensors_in(index_arguments)}
        for tensor in inputs:
            source = shadows.find(tensor)
            if source is None or not source.row_numbers_line:
                continue
            only_indexes = source.is_row_numbers and id(tensor) in indices
            if not only_indexes:
                for shadow in map(shadows.of, tensors_in(result)):
                    shadow.row_numbers_line = source.row_numbers_line
                    shadow.is_row_numbers = source.is_row_numbers and name in _KEEP_ROW_NUMBERS

    def _watch_rows(self, result: _Result) -> _Result:
        """Note the first line that takes rows out of order, since the mixing itself shows only later."""
        tape = self.shadows.tape
        if not tape.reordering_line and any(
            self.shadows.is_traced(x) and not self._in_order(x) for x in tensors_in(result)
        ):
            tape.reordering_line = current_line()
        return result

    def _in_order(self, tensor: Tensor) -> bool:
        """Whether some axis runs through the rows in order, or no element belongs to a row."""
        tags = self.shadows.read(tensor).handles % TAGS
        for axis, size in enumerate(tags.shape):
            expected = np.arange(size) * self.n // size + 1
            along = np.moveaxis(tags, axis, -1)
            if size % self.n == 0 and ((along == 0) | (along == expected)).all():
                return True
        return not tags.any()
