"""A lane kernel as LLVM vector code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from ..cpu import Machine, tensor_function
from ..cpu.code import Function, Module, Operand, vector_literal, vector_type
from ..cpu.ops import VectorOps
from ..cpu.tensor_function import TensorFunction
from ..scope import Value
from .language import Address, Lane, Lanes


class CpuLanes(Lanes):
    def __init__(self, machine: Machine, code: Function, lanes: int, first: str) -> None:
        super().__init__()
        self.code = code
        self.lanes = lanes
        self.first = first  # The row in lane 0.
        self.ops = VectorOps(machine, code, lanes)
        rows = code(
            f"add {self._vector('i64')} {code.splat('i64', lanes, first)}, {vector_literal(range(lanes), 'i64')}"
        )
        self.row = Lane(self, Value(rows, "i64"), False)

    def load(self, address: Address) -> Value:
        code, type = self.code, address.array.type
        if address.offset.uniform and address.row_stride == 1:
            return Value(code.load(self._vector(type), self._pointer(address, 0)), type)
        if address.offset.uniform and address.row_stride == 0:
            return Value(code.splat(type, self.lanes, code.load(type, self._pointer(address, 0))), type)
        return self._from_each(type, lambda lane: code.load(type, self._pointer(address, lane)))

    def store(self, address: Address, value: Value) -> None:
        if address.offset.uniform and address.row_stride == 1 and self.condition is None:
            self.code.store(self._vector(value.type), value.text, self._pointer(address, 0))
            return
        for lane in self._writing_lanes():
            self.code.store(value.type, self._element(value, lane), self._pointer(address, lane))

    def load_bits(self, flags: Address, count: int) -> Value:
        code, vector, stride = self.code, vector_type("i8", count), flags.array.strides[-1]

        def word(lane: int) -> str:
            start = self._pointer(flags, lane)
            if stride == 1:
                row = code.load(vector, start)
            else:
                row = code.vector_of(
                    "i8", [code.load("i8", code.offset(start, "i8", at * stride)) for at in range(count)]
                )
            bits = code(
                f"bitcast {vector_type('i1', count)} {code(f'icmp ne {vector} {row}, zeroinitializer')} to i{count}"
            )
            return bits if count == 64 else code(f"zext i{count} {bits} to i64")

        return self._from_each("i64", word)

    def store_bits(self, flags: Address, count: int, word: Lane) -> None:
        """All 64 are spread out and some are copied, since LLVM 22 aborts on odd numbers of bits."""
        code, truths, vector = self.code, vector_type("i1", 64), vector_type("i8", 64)
        for lane in self._writing_lanes():
            bits = code(f"bitcast i64 {self._element(word.value, lane)} to {truths}")
            code.copy(
                self._pointer(flags, lane), code.variable(vector, code(f"zext {truths} {bits} to {vector}")), count
            )

    def copy_elements(self, target: Address, source: Address, count: int) -> None:
        for lane in self._writing_lanes():
            self.code.copy(
                self._pointer(target, lane), self._pointer(source, lane), count * target.array.dtype.itemsize
            )

    def compare_elements(self, a: Address, b: Address, count: int) -> Value:
        code, nbytes = self.code, ("i64", count * a.array.dtype.itemsize)
        orders = [code.variable("i32", 1) for _ in range(self.lanes)]
        for lane in self._writing_lanes():
            pointers = [("ptr", self._pointer(address, lane)) for address in (a, b)]
            code.store("i32", code.intrinsic("memcmp", "i32", *pointers, nbytes), orders[lane])
        return self._from_each("i1", lambda lane: code(f"icmp eq i32 {code.load('i32', orders[lane])}, 0"))

    def loop(self, count: int | Value) -> Iterator[Value]:
        stop: Operand
        if isinstance(count, int):
            stop = count
        else:
            largest = f"llvm.vector.reduce.smax.v{self.lanes}i64"
            stop = self.code.intrinsic(largest, "i64", (self._vector("i64"), count.text))
        with self.code.loop(0, stop) as counter:
            yield Value(self.code.splat("i64", self.lanes, counter), "i64")

    def declare(self, first: Value) -> str:
        return self.code.variable(self._vector(first.type), first.text)

    def recall(self, place: str, type: str) -> Value:
        return Value(self.code.load(self._vector(type), place), type)

    def assign(self, place: str, value: Value) -> None:
        self.code.store(self._vector(value.type), value.text, place)

    def _vector(self, type: str) -> str:
        return vector_type(type, self.lanes)

    def _element(self, value: Value, lane: int) -> str:
        return self.code(f"extractelement {self._vector(value.type)} {value.text}, i32 {lane}")

    def _from_each(self, type: str, scalar: Callable[[int], str]) -> Value:
        return Value(self.code.vector_of(type, [scalar(lane) for lane in range(self.lanes)]), type)

    def _pointer(self, address: Address, lane: int) -> str:
        code = self.code
        array, row_stride, offset = address
        element = f"i{8 * array.dtype.itemsize}"
        first_row = code.i64("mul", self.first, row_stride) if row_stride else 0
        start = code.offset(f"%{array.name}", element, first_row)
        start = code.offset(start, element, self._element(offset.value, 0 if offset.uniform else lane))
        return code.offset(start, element, lane * row_stride)

    def _writing_lanes(self) -> Iterator[int]:
        for lane in range(self.lanes):
            with nullcontext() if self.condition is None else self.code.when(self._element(self.condition.value, lane)):
                yield lane


def build(emit: Callable[[Lanes], None], names: Sequence[str], lanes: int, serial: bool) -> TensorFunction:
    module, machine = Module(), Machine.host()
    with tensor_function.defining(module, names, grain=lanes) as code:
        whole = code.i64("and", "%end", -lanes)
        spans = [("%begin", whole, lanes)]
        if lanes > 1:  # The rows that are left over go one at a time.
            spans.append((code.i64("smax", whole, "%begin"), "%end", 1))
        for begin, end, step in spans:
            with code.loop(begin, end, step) as first:
                k = CpuLanes(machine, code, step, first)
                emit(k)
    return TensorFunction(module, machine, len(names), 0 if serial else k.operations)
