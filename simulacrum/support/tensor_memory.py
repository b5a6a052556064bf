"""Which memory a tensor covers, and which tensors an ATen operator reads and writes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.support.torch_internals import written_arguments

_OVERWRITES = ("copy_", "fill_", "zero_")
_PARTIAL_OVERWRITES = ("masked_fill_", "index_fill_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_")


def storage_address(tensor: Tensor) -> int:
    """Views of one tensor have the same. It is 0 for an empty or a sparse tensor."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether they are the same view of the same memory."""
    return a is b or (storage_address(a) == storage_address(b) and _layout(a) == _layout(b))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.storage_offset(), tensor.shape, strides, tensor.dtype


def window(array: np.ndarray, tensor: Tensor, width: int = 1) -> np.ndarray:
    """A view of `array` that is laid out as `tensor` is, where `array` has `width` items for each stored element."""
    size = width * array.itemsize
    strides = [stride * size for stride in tensor.stride()]
    dtype = array.dtype if width == 1 else np.dtype((array.dtype, width))
    return np.ndarray(tensor.shape, dtype, array, int(tensor.storage_offset()) * size, strides)


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether any element of one lies in the other."""
    if storage_address(a) != storage_address(b) or 0 in (a.numel(), b.numel()):
        return False
    storage = np.empty(a.untyped_storage().nbytes(), np.uint8)
    return bool(np.shares_memory(window(storage, a, a.itemsize), window(storage, b, b.itemsize)))


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of its elements are one in memory, as after `expand` or `unfold`."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return False
    places = window(np.arange(tensor.untyped_storage().nbytes() // tensor.itemsize), tensor)
    return len(np.unique(places)) < tensor.numel()


def tensors_in(values: object) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


class Access(NamedTuple):
    read: list[Tensor]
    written: list[Tensor]
    replaced: list[Tensor]  # Those of `written` that keep none of their old values.


def access_of(operator: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Access:
    """Taking a view, or a tensor's shape and dtype for a new one, touches no values."""
    name = operator.overloadpacket.__name__
    if operator.is_view or name.endswith("_like") or name.startswith("new_"):
        return Access([], [], [])
    written = list(tensors_in(written_arguments(operator, args, kwargs)))
    replaced = written if name in _OVERWRITES or "out" in kwargs else []
    accumulates = "reduce" in kwargs or any(x is True for x in args[3:4])
    first_is_only_written = name in _OVERWRITES or (name in _PARTIAL_OVERWRITES and not accumulates)
    inputs = [*args[int(first_is_only_written) :], *(value for key, value in kwargs.items() if key != "out")]
    return Access(list(tensors_in(inputs)), written, replaced)
