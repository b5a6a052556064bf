"""A lane kernel run as it goes, one torch call for each operation: for a GPU where there is no Triton."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from simulacrum.math import primitives
from simulacrum.rules.exact.elementwise import writes_in_order

from ..scope import Value
from .language import Address, Lane, Lanes

_DTYPES = {"i1": torch.bool, "f32": torch.float32, "f64": torch.float64} | {
    f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)
}
_TYPES = {dtype: type for type, dtype in _DTYPES.items()}
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "xor", "eq", "ne", "lt", "le", "neg", "abs")},
    "fdiv": operator.truediv,
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "floor": torch.floor,
    "select": torch.where,
    "sqrt": primitives.sqrt,
    "mix": primitives.mix,
}


def _value(tensor: Any) -> Value:
    """Here a value's text is the tensor itself."""
    return Value(tensor, _TYPES[tensor.dtype])


class TorchLanes(Lanes):
    def __init__(self, n: int, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.ops, self.device = (
            self._Operations(next(iter(tensors.values())).device),
            next(iter(tensors.values())).device,
        )
        self.rows = torch.arange(n, device=self.device)
        self.row = Lane(self, _value(self.rows), False)
        self.flat = {name: _flattened(tensor) for name, tensor in tensors.items()}

    class _Operations:
        def __init__(self, device: torch.device) -> None:
            self.device = device

        def constant(self, number: Any, type: str) -> Value:
            return _value(torch.tensor([number], device=self.device, dtype=_DTYPES[f"{type[0]}64"]).to(_DTYPES[type]))

        def apply(self, op: str, *operands: Value) -> Value:
            return _value(_FUNCTIONS[op](*(x.text for x in operands)))

        def convert(self, value: Any, type: str) -> Value:
            return _value(value.text.to(_DTYPES[type]))

        def bitcast(self, value: Any, type: str) -> Value:
            return _value(value.text.view(_DTYPES[type]))

    def load(self, address: Address) -> Value:
        return _value(self.flat[address.array.name][self._places(address)].view(_DTYPES[address.array.type]))

    def store(self, address: Address, value: Any) -> None:
        flat, rows = self.flat[address.array.name], self._writing()
        with writes_in_order(flat):
            flat[self._places(address)[rows]] = value.text.view(flat.dtype).expand(len(self.rows))[rows]

    def load_bits(self, flags: Address, count: int) -> Value:
        columns = torch.arange(count, device=self.device)
        truths = self.flat[flags.array.name][self._places(flags)[:, None] + columns * flags.array.strides[-1]] != 0
        return _value((truths.long() << columns).sum(1))

    def store_bits(self, flags: Address, count: int, word: Any) -> None:
        columns, rows = torch.arange(count, device=self.device), self._writing()
        bits = (word.value.text.expand(len(self.rows))[rows, None] >> columns) & 1
        self.flat[flags.array.name][self._places(flags)[rows, None] + columns] = bits.to(torch.int8)

    def copy_elements(self, target: Address, source: Address, count: int) -> None:
        columns, rows = torch.arange(count, device=self.device), self._writing()
        to, origin = (self._places(address)[rows, None] + columns for address in (target, source))
        self.flat[target.array.name][to] = self.flat[source.array.name][origin]

    def compare_elements(self, a: Address, b: Address, count: int) -> Value:
        columns, rows = torch.arange(count, device=self.device), self._writing()
        left, right = (self.flat[x.array.name][self._places(x)[rows, None] + columns] for x in (a, b))
        same = torch.zeros_like(self.rows, dtype=torch.bool)
        same[rows] = (left == right).all(1)
        return _value(same)

    def loop(self, count: Any) -> Iterator[Value]:
        for counter in range(count if isinstance(count, int) else int(count.text.max())):
            yield self.ops.constant(counter, "i64")

    def declare(self, first: Value) -> list[Value]:
        return [first]

    def recall(self, place: list[Value], type: str) -> Value:
        return place[0]

    def assign(self, place: list[Value], value: Value) -> None:
        place[0] = value

    def _places(self, address: Any) -> Tensor:
        return self.rows * address.row_stride + address.offset.value.text

    def _writing(self) -> Any:
        condition: Any = self.condition
        return slice(None) if condition is None else condition.value.text.expand(len(self.rows))


def _flattened(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last, as signed integers."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return flat.view(_DTYPES[f"i{8 * tensor.itemsize}"])
