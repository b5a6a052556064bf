"""Writes LLVM IR as text, which is many times faster than building it from objects."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

Operand = str | float  # The name of an IR value, or a number.

_FLOATS = {"f32": "float", "f64": "double"}


def scalar_type(type: str) -> str:
    return _FLOATS.get(type, type)


def vector_type(type: str, lanes: int) -> str:
    return f"<{lanes} x {scalar_type(type)}>"


def literal(number: float, type: str) -> str:
    if type in _FLOATS:  # LLVM spells both float types as the bits of a double.
        return f"0x{np.float64(number).view(np.uint64):016X}"
    return str(int(number))


def vector_literal(numbers: Sequence[float | None], type: str) -> str:
    parts = ("poison" if number is None else literal(number, type) for number in numbers)
    return f"<{', '.join(f'{scalar_type(type)} {part}' for part in parts)}>"


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.functions: list[Function] = []

    def function(self, name: str, result: str, parameters: Sequence[str], exported: bool = False) -> "Function":
        head = f"{'' if exported else 'internal '}{result} @{name}({', '.join(parameters)}) noinline nounwind"
        self.functions.append(Function(self, head))
        return self.functions[-1]

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.functions)])


class Function:
    """Calling it appends an instruction, and gives the name of its result."""

    def __init__(self, module: Module, head: str) -> None:
        self.module = module
        self._head = head
        self._stack: list[str] = []
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __call__(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def __str__(self) -> str:
        return "\n  ".join([f"define {self._head} {{", *self._stack, *self._prologue, *self._lines]) + "\n}"

    def stack(self, type: str, count: int = 1) -> str:
        name = f"%stack{len(self._stack)}"
        self._stack.append(f"{name} = alloca [{count} x {scalar_type(type)}], align 64")
        return name

    def zeroed_stack(self, type: str, count: int) -> str:
        """Zeroed once for each call of the function."""
        pointer, lines = self.stack(type, count), self._lines
        self._lines = self._prologue
        self.zero(pointer, count * int(type[1:]) // 8)
        self._lines = lines
        return pointer

    def variable(self, type: str, initial: Operand) -> str:
        pointer = self.stack(type)
        self.store(type, initial, pointer)
        return pointer

    def load(self, type: str, pointer: str) -> str:
        return self(f"load {scalar_type(type)}, ptr {pointer}, align 1")

    def store(self, type: str, value: Operand, pointer: str) -> None:
        self.do(f"store {scalar_type(type)} {value}, ptr {pointer}, align 1")

    def offset(self, pointer: str, type: str, index: Operand) -> str:
        return self(f"getelementptr {scalar_type(type)}, ptr {pointer}, i64 {index}") if index else pointer

    def i64(self, op: str, a: Operand, b: Operand) -> str:
        if op in ("smin", "smax"):
            return self.intrinsic(f"llvm.{op}.i64", "i64", ("i64", a), ("i64", b))
        return self(f"{op} i64 {a}, {b}")

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, object]) -> str:
        self.module.declarations[name] = f"declare {result} @{name}({', '.join(type for type, _ in arguments)})"
        return self.call(f"@{name}", result, *arguments)

    def call(self, function: str, result: str, *arguments: tuple[str, object]) -> str:
        instruction = f"call {result} {function}({', '.join(f'{type} {value}' for type, value in arguments)})"
        if result != "void":
            return self(instruction)
        self.do(instruction)
        return ""

    def copy(self, target: str, source: str, nbytes: Operand) -> None:
        self.intrinsic("llvm.memcpy.p0.p0.i64", "void", ("ptr", target), ("ptr", source), ("i64", nbytes), ("i1", 0))

    def zero(self, target: str, nbytes: Operand) -> None:
        self.intrinsic("llvm.memset.p0.i64", "void", ("ptr", target), ("i8", 0), ("i64", nbytes), ("i1", 0))

    def shuffle(self, type: str, lanes: int, a: str, b: str, picks: Sequence[int | None]) -> str:
        vector = vector_type(type, lanes)
        mask = f"{vector_type('i32', len(picks))} {vector_literal(picks, 'i32')}"
        return self(f"shufflevector {vector} {a}, {vector} {b}, {mask}")

    def part(self, type: str, lanes: int, vector: str, start: int, count: int) -> str:
        return vector if count == lanes else self.shuffle(type, lanes, vector, "poison", range(start, start + count))

    def joined(self, type: str, lanes: int, vectors: Sequence[str]) -> str:
        """Vectors end to end. Their number is padded to a power of two."""
        while len(vectors) > 1:
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue="poison")
            vectors, lanes = [self.shuffle(type, lanes, a, b, range(2 * lanes)) for a, b in pairs], 2 * lanes
        return vectors[0]

    def vector_of(self, type: str, scalars: Sequence[str]) -> str:
        vector = "poison"
        for lane, scalar in enumerate(scalars):
            vector = self(
                f"insertelement {vector_type(type, len(scalars))} {vector}, {scalar_type(type)} {scalar}, i32 {lane}"
            )
        return vector

    def splat(self, type: str, lanes: int, scalar: str) -> str:
        return self.shuffle(type, 1, self.vector_of(type, [scalar]), "poison", [0] * lanes)

    @contextmanager
    def when(self, condition: str, rare: bool = False) -> Iterator[None]:
        label = f"if{next(self._numbers)}"
        if rare:
            condition = self.intrinsic("llvm.expect.i1", "i1", ("i1", condition), ("i1", 0))
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[str], None]]:
        """A loop. It gives a function that leaves the loop unless its condition holds."""
        label = f"loop{next(self._numbers)}"
        self.do(f"br label %{label}\n{label}:")
        yield lambda condition: self.do(f"br i1 {condition}, label %{label}.body, label %{label}.end\n{label}.body:")
        self.do(f"br label %{label}\n{label}.end:")

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[str]:
        counter = self.variable("i64", start)
        with self.repeat() as only_while:
            at = self.load("i64", counter)
            only_while(self.i64("icmp slt", at, stop))
            yield at
            self.store("i64", self.i64("add", at, step), counter)
