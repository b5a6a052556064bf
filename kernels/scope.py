"""What the LLVM and Triton emitters share: walking the IR, choosing machine types, and packing words."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sized
from typing import NamedTuple

import torch

from simulacrum.contract.interface import Interface
from simulacrum.fuser.ir.nodes import LOOPS, Cell, Node, Routine, is_float, machine_bits, signed_bits, walk
from simulacrum.fuser.passes.layout import MemoryArray, Word
from simulacrum.fuser.passes.plan import Plan

# For these, the low bits of the result depend only on the low bits of the operands.
_MODULAR = ("add", "sub", "mul", "and", "or", "xor", "shl")


class Value(NamedTuple):
    """A vector in generated code. Its `type` is i1, i8, i16, i32, i64, f32 or f64."""

    text: str
    type: str

    @property
    def bits(self) -> int:
        return int(self.type[1:])


def has_rows(node: Node) -> bool:
    """Whether the array that this node loads from has a row for each instance."""
    return node.op in ("read", "element")


def stored_type(dtype: torch.dtype) -> str:
    return f"{'f' if dtype.is_floating_point else 'i'}{8 * dtype.itemsize}"


def places_of_view_part(game: Interface, part: int, outputs: Sized) -> list[int]:
    """The outputs that a part of the view is stored to. In a step, the observation is also the final observation."""
    at = game.positions
    in_a_step = len(outputs) == len(game.outputs)
    if in_a_step and part < at.obs.stop:
        return [part, at.final_obs.start + part]
    return [part]


def loop_inputs(roots: Iterable[Node]) -> list[Node]:
    """The values that a loop over these roots needs from outside it."""
    roots = list(roots)
    used = [*roots, *(arg for node in walk(roots, lambda node: not node.varying) for arg in node.args)]
    return [node for node in dict.fromkeys(used) if not node.varying and not node.is_const]


def dense_writes_need_staging(routine: Routine) -> bool:
    """Whether a loop that rewrites an array reads one that changes, and so must write to a copy first."""
    loops = [value for writes in routine.arrays.values() for write in writes for value in write.values]
    return any(
        node.op == "read" and routine.arrays[node.attr.field] for node in walk(loops, lambda node: not node.varying)
    )


class Operations(ABC):
    """A target's arithmetic."""

    @abstractmethod
    def constant(self, number: float, type: str) -> Value: ...

    @abstractmethod
    def apply(self, op: str, *operands: Value) -> Value:
        """An operation on operands of one type. `udiv` and `urem` may assume that none is negative."""

    @abstractmethod
    def convert(self, value: Value, type: str) -> Value:
        """To another type. Integers are signed, apart from i1."""

    @abstractmethod
    def bitcast(self, value: Value, type: str) -> Value: ...

    def _constant(self, number: float, type: str) -> Value:
        """An integer wraps around to fit its type."""
        if type[0] == "i" and type != "i1":
            half = 2 ** (int(type[1:]) - 1)
            number = (int(number) + half) % (2 * half) - half
        return self.constant(number, type)

    def _with(self, op: str, value: Value, number: int) -> Value:
        """`op` between a value and an integer constant of its type."""
        return self.apply(op, value, self._constant(number, value.type))


class Scope(Operations):
    """Emits each node once. A scope either spans some rows, or is a loop over cells inside such a scope."""

    narrowest_bits: int

    def __init__(self, plan: Plan, in_loop: bool) -> None:
        self.plan = plan
        self.in_loop = in_loop
        self._values: dict[Node, Value] = {}
        self._words: dict[Word, Value] = {}

    @abstractmethod
    def load(self, array: MemoryArray, node: Node) -> Value:
        """The element that a read, shared, lookup or element node names, in the array's own type."""

    @abstractmethod
    def special(self, node: Node) -> Value:
        """An action, a row's flags, a loop's counter, a whole loop; in a loop, also any value from outside."""

    def load_word(self, word: Word) -> Value:
        raise NotImplementedError

    def named(self, node: Node, value: Value) -> Value:
        return value

    def type_of(self, node: Node) -> str:
        if node.kind != "int":
            return "i1" if node.kind == "bool" else node.kind
        return self._integer(signed_bits(node.interval))

    def value(self, node: Node, type: str | None = None) -> Value:
        """Emits the node and all that it needs, unless that is done. By default it has the narrowest type that fits."""
        if node.is_const:
            return self._constant(node.attr, type or self.type_of(node))
        if node not in self._values and node.varying != self.in_loop:
            self._values[node] = self.special(node)
        for needed in walk([node], lambda n: n in self._values or n.is_const or n.varying != self.in_loop):
            if needed not in self._values:  # A reduction emits what its loop needs ahead of this walk.
                self._values[needed] = self.named(needed, self.cast(self._emit(needed), self.type_of(needed)))
        return self.cast(self._values[node], type or self.type_of(node))

    def cast(self, value: Value, type: str) -> Value:
        return value if value.type == type else self.convert(value, type)

    def word(self, word: Word) -> Value:
        """As it was before any store in this scope."""
        if word not in self._words:
            self._words[word] = self.load_word(word)
        return self._words[word]

    def packed(self, word: Word, cells: Iterable[Cell], values: Mapping[Cell, Node]) -> Value:
        """A word of state, from the new values of the cells in it."""
        type = f"i{self.plan.layout.banks[word.bank].bits}"
        result = None
        for cell in cells:
            slot, node = self.plan.layout.slots[cell], values[cell]
            part = self.value(node, None if is_float(node.kind) else type)
            if is_float(node.kind):
                part = self.cast(self.bitcast(part, f"i{part.bits}"), type)
            if slot.signed and slot.shift + slot.bits < part.bits:
                part = self._with("and", part, 2**slot.bits - 1)
            part = self._with("shl", part, slot.shift) if slot.shift else part
            result = part if result is None else self.apply("or", result, part)
        assert result is not None
        return result

    def _integer(self, bits: int) -> str:
        return f"i{max(self.narrowest_bits, machine_bits(min(bits, 64)))}"

    def _unpacked(self, node: Node) -> Value:
        slot = self.plan.layout.slots[node.attr]
        word = self.word(slot.word)
        if node.kind == "bool":
            return self._with("ne", self._with("and", word, 1 << slot.shift), 0)
        if slot.signed:
            spare = word.bits - slot.shift - slot.bits
            word = self._with("shl", word, spare) if spare else word
            word = self._with("shr", word, spare + slot.shift) if spare + slot.shift else word
            return self.bitcast(self.cast(word, f"i{slot.bits}"), node.kind) if is_float(node.kind) else word
        word = self.cast(word, f"i{max(word.bits, int(self.type_of(node)[1:]))}")
        word = self._with("shr", word, slot.shift) if slot.shift else word
        return self._with("and", word, 2**slot.bits - 1) if slot.bits < word.bits else word

    def _element(self, node: Node) -> Value:
        array = self.plan.array_of(node)
        element = self.load(array, node)
        if array.dtype == torch.bool:
            return self._with("ne", element, 0)
        return self._with("and", self.cast(element, self._integer(16)), 255) if array.dtype == torch.uint8 else element

    def _emit(self, node: Node) -> Value:
        op, args, type = node.op, node.args, self.type_of(node)
        if op == "state":
            return self._unpacked(node)
        if op in ("read", "shared", "lookup", "element"):
            return self._element(node)
        if op in LOOPS or not args:
            return self.special(node)
        if op == "select":
            return self.apply(op, self.value(args[0]), *(self.value(arg, type) for arg in args[1:]))
        if op == "convert":  # Hardware converts between floats and integers of at least 32 bits.
            source = self.value(args[0])
            if is_float(node.kind) and not is_float(source.type):
                source = self.cast(source, f"i{max(32, source.bits)}")
            elif is_float(source.type) and not is_float(node.kind):
                type = f"i{max(32, int(type[1:]))}"
            return self.cast(source, type)
        if op in ("wrap", "from_bits"):
            narrowed = self.value(args[0], f"i{node.attr}")
            return narrowed if op == "wrap" else self.bitcast(narrowed, type)
        if op == "to_bits":
            return self.bitcast(self.value(args[0]), f"i{node.attr}")
        if args[0].kind != "int":
            return self.apply(op, *map(self.value, args))
        if op not in _MODULAR:
            bits = [signed_bits(each.interval) for each in (node, *args)]
            if op == "shr":
                bits.append(args[1].interval[1] + 1)
            elif op in ("div", "rem") and min(arg.interval[0] for arg in args) >= 0:
                op = f"u{op}"
            elif op == "rem":
                bits.append(bits[1] + 1)  # The smallest integer over -1 must not overflow.
            type = self._integer(max(bits))
        return self.apply(op, *(self.value(arg, type) for arg in args))
