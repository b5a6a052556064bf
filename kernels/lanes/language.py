"""What a lane kernel is written in. Running its Python function emits the code of one row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from simulacrum.math.primitives import signed

from ..scope import Operations, Value, stored_type

UNROLLED = 8
_HALVES = (torch.float16, torch.bfloat16)


def _operator(op: str, swapped: bool = False) -> Callable[["Lane", object], "Lane"]:
    def method(self: "Lane", other: Any) -> "Lane":
        return self.k.apply(op, other, self) if swapped else self.k.apply(op, self, other)

    return method


class Lane:
    """A number in each row. It acts enough like a NumPy array for `simulacrum.math` to take it.

    A Python number takes the type of the lane beside it. `//` and `%` are for operands that are not negative.
    """

    symbolic = True

    def __init__(self, k: "Lanes", value: Value, uniform: bool) -> None:
        self.k = k
        self.value = value
        self.type = value.type
        self.uniform = uniform  # Known to be the same in every row.

    __add__ = _operator("add")
    __radd__ = _operator("add", swapped=True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swapped=True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", swapped=True)
    __truediv__ = _operator("fdiv")
    __rtruediv__ = _operator("fdiv", swapped=True)
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rlshift__ = _operator("shl", swapped=True)
    __rshift__ = _operator("shr")
    __eq__ = _operator("eq")  # type: ignore[assignment]
    __ne__ = _operator("ne")  # type: ignore[assignment]
    __lt__ = _operator("lt")
    __gt__ = _operator("lt", swapped=True)
    __le__ = _operator("le")
    __ge__ = _operator("le", swapped=True)

    def __neg__(self) -> "Lane":
        return self.k.apply("neg", self) if self.type[0] == "f" else 0 - self

    def __abs__(self) -> "Lane":
        return self.k.apply("abs", self)

    def __invert__(self) -> "Lane":
        return self.k.apply("not", self) if self.type == "i1" else self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a lane has a value for each row: use where() or when()")

    def to(self, type: str) -> "Lane":
        if type == self.type:
            return self
        if self.type == "i1" and type[0] == "f":
            return self.to("i32").to(type)
        return self != 0 if type == "i1" else self.k.lane(self.k.ops.convert(self.value, type), self.uniform)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(bool if self.type == "i1" else f"{self.type[0]}{self.value.bits // 8}")

    def astype(self, dtype: DTypeLike) -> "Lane":
        return self.to(_type_of(dtype))

    def view(self, dtype: DTypeLike) -> "Lane":
        return self.k.lane(self.k.ops.bitcast(self.value, _type_of(dtype)), self.uniform)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return self.k.where(*arguments) if function is np.where else NotImplemented

    def __array_ufunc__(self, function: Any, method: str, *arguments: Any) -> Any:
        names = {"subtract": "sub", "multiply": "mul", "divide": "fdiv"}
        return self.k.apply(names.get(function.__name__, function.__name__), *arguments)


def _type_of(dtype: DTypeLike) -> str:
    return f"{np.dtype(dtype).kind}{8 * np.dtype(dtype).itemsize}"


# A lane, or a Python number that stands for itself in every row.
Operand = Lane | float


class Variable:
    """A lane that may change inside a loop. It keeps its first value's type."""

    def __init__(self, k: "Lanes", first: Lane) -> None:
        self._k = k
        self._type = first.type
        self._place = k.declare(first.value)

    @property
    def value(self) -> Lane:
        return self._k.lane(self._k.recall(self._place, self._type), False)

    @value.setter
    def value(self, new: Operand) -> None:
        self._k.assign(self._place, self._k.lift(new, self._type).value)


class Address(NamedTuple):
    """The element at `row * row_stride + offset`. The parts stay apart so that a CPU can load neighbours at once."""

    array: "Array"
    row_stride: int
    offset: Lane


class Array:
    """A tensor argument, indexed on every axis and never checked. Integers are read as i64, and half floats as f32."""

    def __init__(self, k: "Lanes", name: str, dtype: torch.dtype, strides: Sequence[int]) -> None:
        self.k = k
        self.name = name
        self.dtype = dtype
        self.strides = strides
        self.type = "i16" if dtype in _HALVES else stored_type(dtype)

    def at(self, *indices: Operand) -> Address:
        """Axes left out are at zero."""
        k, pairs = self.k, list(zip(indices, self.strides[: len(indices)], strict=True))
        offset = k.lift(sum(index * stride for index, stride in pairs if not isinstance(index, Lane)), "i64")
        for index, stride in pairs:
            if isinstance(index, Lane) and index is not k.row and stride:
                offset = offset + (index if stride == 1 else index * stride)
        return Address(self, sum(stride for index, stride in pairs if index is k.row), offset)

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Lane:
        address = self.at(*(indices if isinstance(indices, tuple) else (indices,)))
        element = self.k.lane(self.k.load(address), address.offset.uniform and not address.row_stride)
        if self.dtype in _HALVES:
            return _widened(element.to("i32"), self.dtype)
        if self.dtype == torch.bool:
            return element != 0
        if self.dtype.is_floating_point:
            return element
        unsigned = not self.dtype.is_signed and self.dtype.itemsize < 8
        return element.to("i64") & (256**self.dtype.itemsize - 1) if unsigned else element.to("i64")

    def __setitem__(self, indices: Operand | tuple[Operand, ...], value: Operand) -> None:
        address = self.at(*(indices if isinstance(indices, tuple) else (indices,)))
        self.k.store(address, self.k.lift(value, self.type).value)


def _default_type(number: float) -> str:
    if isinstance(number, bool):
        return "i1"
    return "i64" if isinstance(number, int) else "f32"


def _widened(bits: Lane, dtype: torch.dtype) -> Lane:
    """A half float's bits, as the f32 of the same value."""
    if dtype == torch.bfloat16:
        return (bits << 16).view("f4")
    shifted = (bits & 0x7FFF) << 13
    size = bits.k.where(shifted >= 0x0F800000, (shifted | 0x7F800000).view("f4"), shifted.view("f4") * 2.0**112)
    return bits.k.where(bits < 0, -size, size)


class Lanes(ABC):
    """The first argument of a lane kernel. A target fills in the abstract methods."""

    narrowest_bits = 8  # Of the integers that are worth computing in.
    row: Lane
    ops: Operations

    def __init__(self) -> None:
        self.condition: Lane | None = None
        self.operations = 0  # A guess at one row's work.
        self._trips = 1  # How often the loops around the current line repeat it.

    def lane(self, value: Value, uniform: bool) -> Lane:
        self.operations += self._trips
        return Lane(self, value, uniform)

    def lift(self, x: Operand, type: str | None = None) -> Lane:
        """A lane from a lane or a number. Unless told, Python's numbers are i1, i64 and f32."""
        if isinstance(x, Lane):
            return x.to(type or x.type)
        type = type or _default_type(x)
        number: float
        if type[0] == "i":
            number = signed(int(x))
        else:
            with np.errstate(over="ignore"):
                number = float(np.float32(x) if type == "f32" else x)
        return Lane(self, self.ops.constant(number, type), True)

    def apply(self, op: str, *operands: Operand) -> Lane:
        lanes = self._alike(operands)
        return self.lane(self.ops.apply(op, *(x.value for x in lanes)), all(x.uniform for x in lanes))

    def where(self, condition: Lane | bool, chosen: Operand, otherwise: Operand) -> Any:
        """A lane, unless the condition is a Python bool: then one of the two, as it is."""
        if isinstance(condition, bool):
            return chosen if condition else otherwise
        lanes = [condition, *self._alike((chosen, otherwise))]
        return self.lane(self.ops.apply("select", *(x.value for x in lanes)), all(x.uniform for x in lanes))

    def minimum(self, a: Operand, b: Operand) -> Lane:
        """`a` if either is NaN, here and in `maximum`."""
        return self.where(b < a, b, a)

    def maximum(self, a: Operand, b: Operand) -> Lane:
        return self.where(b > a, b, a)

    def clamp(self, x: Lane, low: Operand, high: Operand) -> Lane:
        return self.minimum(self.maximum(x, low), high)

    def hash(self, *words: Operand) -> Lane:
        """As `spec.md` defines it."""
        state = self.lift(0)
        for word in words:
            state = self.apply("mix", state ^ word)
        return state

    def variable(self, first: Operand, type: str | None = None) -> Variable:
        return Variable(self, self.lift(first, type))

    def range(self, count: int | Lane) -> Iterator[Any]:
        """Counts from zero. Given a lane it goes to the largest in a block, so the body must allow for going on."""
        if isinstance(count, int) and count <= UNROLLED:
            yield from range(count)
            return
        outside = self._trips
        self._trips *= count if isinstance(count, int) else 2
        for counter in self.loop(count if isinstance(count, int) else count.value):
            yield Lane(self, counter, True)
        self._trips = outside

    @contextmanager
    def when(self, condition: Lane) -> Iterator[None]:
        """Inside this, only these rows write to tensors."""
        outside = self.condition
        self.condition = condition if outside is None else outside & condition
        yield
        self.condition = outside

    def bits(self, flags: Address, count: int) -> Lane:
        """Up to 64 bools along the last axis as a word, the first in the lowest bit."""
        self.operations += self._trips * 40
        return self.lane(self.load_bits(flags, count), False)

    def copy(self, target: Address, source: Address, count: int) -> None:
        """`count` adjacent elements, between arrays of one dtype."""
        self.operations += self._trips * (10 + count * target.array.dtype.itemsize)
        self.copy_elements(target, source, count)

    def equal(self, a: Address, b: Address, count: int) -> Lane:
        """Whether `count` adjacent elements have the same bits. Rows outside a `when` read nothing, and get false."""
        self.operations += self._trips * (10 + count * a.array.dtype.itemsize // 2)
        same = self.lane(self.compare_elements(a, b, count), False)
        return same if self.condition is None else same & self.condition

    def _alike(self, operands: Sequence[Operand]) -> list[Lane]:
        types = [x.type for x in operands if isinstance(x, Lane)] or [self.lift(x).type for x in operands]
        if any(isinstance(x, float | np.floating) for x in operands):
            types.append("f32")
        type = max(types, key=lambda type: (type[0] == "f", int(type[1:])))
        return [self.lift(x, type) for x in operands]

    @abstractmethod
    def load(self, address: Address) -> Value:
        """In the array's stored type."""

    @abstractmethod
    def store(self, address: Address, value: Value) -> None: ...

    @abstractmethod
    def load_bits(self, flags: Address, count: int) -> Value: ...

    @abstractmethod
    def store_bits(self, flags: Address, count: int, word: Lane) -> None:
        """The reverse of `bits`, into adjacent elements."""

    @abstractmethod
    def copy_elements(self, target: Address, source: Address, count: int) -> None: ...

    @abstractmethod
    def compare_elements(self, a: Address, b: Address, count: int) -> Value: ...

    @abstractmethod
    def loop(self, count: int | Value) -> Iterator[Value]: ...

    @abstractmethod
    def declare(self, first: Value) -> Any: ...

    @abstractmethod
    def recall(self, place: Any, type: str) -> Value: ...

    @abstractmethod
    def assign(self, place: Any, value: Value) -> None: ...
