"""A lane kernel run as it goes, one torch call for each operation: the fallback where no kernel can be built."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import torch
from torch import Tensor

from simulacrum.math import primitives
from simulacrum.rules.exact.elementwise import writes_in_order

from ..scope import Operations, Value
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


def _value(tensor: Tensor) -> Value:
    """Nothing is emitted here, so a value holds the tensor itself where other targets have its name."""
    return Value(cast(str, tensor), _TYPES[tensor.dtype])


def _tensor(value: Value) -> Tensor:
    return cast(Tensor, value.text)


class _TorchOps(Operations):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def constant(self, number: float, type: str) -> Value:
        widest = _DTYPES[f"{type[0]}64"]
        return _value(torch.tensor([number], device=self.device, dtype=widest).to(_DTYPES[type]))

    def apply(self, op: str, *operands: Value) -> Value:
        return _value(_FUNCTIONS[op](*map(_tensor, operands)))

    def convert(self, value: Value, type: str) -> Value:
        return _value(_tensor(value).to(_DTYPES[type]))

    def bitcast(self, value: Value, type: str) -> Value:
        return _value(_tensor(value).view(_DTYPES[type]))


class TorchLanes(Lanes):
    def __init__(self, n: int, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.n = n
        self.device = next(iter(tensors.values())).device
        self.ops = _TorchOps(self.device)
        self.rows = torch.arange(n, device=self.device)
        self.row = Lane(self, _value(self.rows), False)
        self.flat = {name: _flattened(tensor) for name, tensor in tensors.items()}

    def load(self, address: Address) -> Value:
        return _value(self.flat[address.array.name][self._places(address)].view(_DTYPES[address.array.type]))

    def store(self, address: Address, value: Value) -> None:
        flat, rows = self.flat[address.array.name], self._writing_rows()
        with writes_in_order(flat):
            flat[self._places(address)[rows]] = _tensor(value).view(flat.dtype).expand(self.n)[rows]

    def load_bits(self, flags: Address, count: int) -> Value:
        columns = torch.arange(count, device=self.device)
        places = self._places(flags)[:, None] + columns * flags.array.strides[-1]
        truths = self.flat[flags.array.name][places] != 0
        return _value((truths.long() << columns).sum(1))

    def store_bits(self, flags: Address, count: int, word: Lane) -> None:
        words = _tensor(word.value).expand(self.n)[self._writing_rows(), None]
        bits = (words >> torch.arange(count, device=self.device)) & 1
        self.flat[flags.array.name][self._runs(flags, count)] = bits.to(torch.int8)

    def copy_elements(self, target: Address, source: Address, count: int) -> None:
        elements = self.flat[source.array.name][self._runs(source, count)]
        self.flat[target.array.name][self._runs(target, count)] = elements

    def compare_elements(self, a: Address, b: Address, count: int) -> Value:
        left = self.flat[a.array.name][self._runs(a, count)]
        right = self.flat[b.array.name][self._runs(b, count)]
        same = torch.zeros_like(self.rows, dtype=torch.bool)
        same[self._writing_rows()] = (left == right).all(1)
        return _value(same)

    def loop(self, count: int | Value) -> Iterator[Value]:
        stop = count if isinstance(count, int) else int(_tensor(count).max())
        for counter in range(stop):
            yield self.ops.constant(counter, "i64")

    def declare(self, first: Value) -> list[Value]:
        return [first]

    def recall(self, place: list[Value], type: str) -> Value:
        return place[0]

    def assign(self, place: list[Value], value: Value) -> None:
        place[0] = value

    def _places(self, address: Address) -> Tensor:
        return self.rows * address.row_stride + _tensor(address.offset.value)

    def _runs(self, address: Address, count: int) -> Tensor:
        """[writing rows, count]: the places of that many adjacent elements."""
        return self._places(address)[self._writing_rows(), None] + torch.arange(count, device=self.device)

    def _writing_rows(self) -> slice | Tensor:
        return slice(None) if self.condition is None else _tensor(self.condition.value).expand(self.n)


def _flattened(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last, as signed integers."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return flat.view(_DTYPES[f"i{8 * tensor.itemsize}"])
