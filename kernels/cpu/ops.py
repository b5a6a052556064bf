"""The IR's operations as LLVM vector instructions."""

from collections.abc import Callable

import numpy as np

from simulacrum.fuser.ir.nodes import Node
from simulacrum.fuser.passes.layout import MemoryArray
from simulacrum.fuser.passes.plan import Plan
from simulacrum.math.primitives import MIX_INCREMENT, MIX_LAST_SHIFT, MIX_ROUNDS

from ..scope import Operations, Scope, Value, stored_type
from .code import Function, Operand, vector_literal, vector_type
from .compile import Machine

# Each operation's instruction for integers, and for floats. Those that start with "llvm." are intrinsics.
_INSTRUCTIONS = {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "div": ("sdiv", ""),
    "rem": ("srem", ""),
    "udiv": ("udiv", ""),
    "urem": ("urem", ""),
    "fdiv": ("", "fdiv"),
    "and": ("and", ""),
    "or": ("or", ""),
    "xor": ("xor", ""),
    "shl": ("shl", ""),
    "shr": ("ashr", ""),
    "lshr": ("lshr", ""),
    "min": ("llvm.smin", ""),
    "max": ("llvm.smax", ""),
    "eq": ("icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "fcmp une"),
    "lt": ("icmp slt", "fcmp olt"),
    "le": ("icmp sle", "fcmp ole"),
    "neg": ("", "fneg"),
    "abs": ("", "llvm.fabs"),
    "sqrt": ("", "llvm.sqrt"),
    "floor": ("", "llvm.floor"),
}
_GATHERED_AT_ONCE = 4


class VectorOps(Operations):
    def __init__(self, machine: Machine, code: Function, lanes: int) -> None:
        self.machine = machine
        self.code = code
        self.lanes = lanes

    def vector(self, type: str) -> str:
        return vector_type(type, self.lanes)

    def constant(self, number: float, type: str) -> Value:
        return Value(f"splat ({vector_literal([number], type)[1:-1]})", type)

    def apply(self, op: str, *operands: Value) -> Value:
        type = operands[-1].type
        if op == "select":
            return Value(self.code(f"select {', '.join(f'{self.vector(x.type)} {x.text}' for x in operands)}"), type)
        if op == "not":
            return self.apply("xor", operands[0], self.constant(1, "i1"))
        if op in ("mix", "fmod"):
            return getattr(self, f"_{op}")(*operands)
        for_integers, for_floats = _INSTRUCTIONS[op]
        instruction = for_floats if type[0] == "f" else for_integers
        vector = self.vector(type)
        if instruction.startswith("llvm."):
            name = f"{instruction}.v{self.lanes}{type}"
            return Value(self.code.intrinsic(name, vector, *((vector, x.text) for x in operands)), type)
        result = self.code(f"{instruction} {vector} {', '.join(x.text for x in operands)}")
        return Value(result, "i1" if "cmp" in instruction else type)

    def convert(self, value: Value, type: str) -> Value:
        wider = int(type[1:]) > value.bits
        extend = "zext" if value.type == "i1" else "sext"
        instruction = {
            "ii": extend if wider else "trunc",
            "if": "sitofp",
            "fi": "fptosi",
            "ff": "fpext" if wider else "fptrunc",
        }[value.type[0] + type[0]]
        return Value(self.code(f"{instruction} {self.vector(value.type)} {value.text} to {self.vector(type)}"), type)

    def bitcast(self, value: Value, type: str) -> Value:
        return Value(self.code(f"bitcast {self.vector(value.type)} {value.text} to {self.vector(type)}"), type)

    def lane_bits(self, flags: Value) -> str:
        """An i64 with one bit for each lane."""
        bits = self.code(f"bitcast {self.vector('i1')} {flags.text} to i{self.lanes}")
        return bits if self.lanes == 64 else self.code(f"zext i{self.lanes} {bits} to i64")

    def _mix(self, x: Value) -> Value:
        x = self._with("add", x, MIX_INCREMENT)
        for shift, multiplier in MIX_ROUNDS:
            x = self._times(self.apply("xor", x, self._with("lshr", x, shift)), multiplier)
        return self.apply("xor", x, self._with("lshr", x, MIX_LAST_SHIFT))

    def _times(self, x: Value, factor: int) -> Value:
        """AVX2 has no 64-bit product. One 32-bit product gives both cross terms, where LLVM would use two."""
        if self.machine.vector_bits != 256 or self.lanes == 1:
            return self._with("mul", x, factor)
        code, low, high = self.code, factor % 2**32, factor >> 32
        words, halves = self.vector("i64"), vector_type("i32", 2 * self.lanes)
        swapped = vector_literal([high, low] * self.lanes, "i32")
        crossed = code(f"mul {halves} {code(f'bitcast {words} {x.text} to {halves}')}, {swapped}")
        neighbours = code.shuffle(
            "i32", 2 * self.lanes, crossed, "poison", [lane ^ 1 for lane in range(2 * self.lanes)]
        )
        summed = Value(code(f"bitcast {halves} {code(f'add {halves} {crossed}, {neighbours}')} to {words}"), "i64")
        straight = self._with("mul", self._with("and", x, 2**32 - 1), low)
        return self.apply("add", straight, self._with("and", summed, -(2**32)))

    def _fmod(self, x: Value, y: Value) -> Value:
        """Long division, which is exact: double the divisor up to the dividend, then subtract on the way down."""
        code, type = self.code, x.type
        vector, infinity = self.vector(type), self.constant(np.inf, type)
        size, divisor = self.apply("abs", x), self.apply("abs", y)
        valid = self.apply("and", self.apply("lt", size, infinity), self.apply("lt", self.constant(0, type), divisor))
        rest = code.variable(vector, self.apply("select", valid, size, self.constant(np.nan, type)).text)
        step = code.variable(vector, divisor.text)

        def current(pointer: str) -> Value:
            return Value(code.load(vector, pointer), type)

        with code.repeat() as only_while:
            doubled = self.apply("add", current(step), current(step))
            fits = self.apply("le", doubled, current(rest))
            only_while(code.i64("icmp ne", self.lane_bits(fits), 0))
            code.store(vector, self.apply("select", fits, doubled, current(step)).text, step)
        with code.repeat() as only_while:
            only_while(code.i64("icmp ne", self.lane_bits(self.apply("le", divisor, current(rest))), 0))
            fits = self.apply("le", current(step), current(rest))
            code.store(
                vector,
                self.apply("select", fits, self.apply("sub", current(rest), current(step)), current(rest)).text,
                rest,
            )
            halved = self.apply("mul", current(step), self.constant(0.5, type))
            code.store(
                vector,
                self.apply("select", self.apply("lt", divisor, current(step)), halved, divisor).text,
                step,
            )
        name = f"llvm.copysign.v{self.lanes}{type}"
        return Value(code.intrinsic(name, vector, (vector, current(rest).text), (vector, x.text)), type)


class VectorScope(VectorOps, Scope):
    narrowest_bits = 8

    def __init__(self, plan: Plan, machine: Machine, code: Function, lanes: int, in_loop: bool) -> None:
        VectorOps.__init__(self, machine, code, lanes)
        Scope.__init__(self, plan, in_loop)

    def gather(self, type: str, element: Callable[[Operand], str]) -> Value:
        """One scalar for each lane."""
        code = self.code
        if self.lanes <= 2 * _GATHERED_AT_ONCE:
            return Value(code.vector_of(type, [element(lane) for lane in range(self.lanes)]), type)
        plane = code.stack(type, self.lanes)
        with code.loop(0, self.lanes, _GATHERED_AT_ONCE) as first:
            for lane in (code.i64("add", first, lane) for lane in range(_GATHERED_AT_ONCE)):
                code.store(type, element(lane), code.offset(plane, type, lane))
        return Value(code.load(self.vector(type), plane), type)

    def table_in_registers(self, array: MemoryArray, node: Node) -> Value | None:
        """One AVX2 permute reads a table of 16 bytes, or of eight 32-bit values."""
        if node.op != "lookup" or self.machine.vector_bits < 256:
            return None
        values, type = node.attr.values, stored_type(array.dtype)
        if type == "i8" and len(values) <= 16:
            table = np.resize(np.resize(values.astype(np.int8), 16), 32)
            return self._permuted("llvm.x86.avx2.pshuf.b", "i8", table, self.value(node.args[0], "i8"))
        if len(values) > 8:
            return None
        narrow = self.value(node.args[0])
        # Frozen, or LLVM widens the operands of the index's select and does that on four times the registers.
        index = self.cast(Value(self.code(f"freeze {self.vector(narrow.type)} {narrow.text}"), narrow.type), "i32")
        if type[0] == "f":
            with np.errstate(over="ignore"):
                singles = values.astype(np.float32)
            if (singles == values).all():
                bits = self._permuted("llvm.x86.avx2.permd", "i32", np.resize(singles.view(np.int32), 8), index)
                return self.cast(self.bitcast(bits, "f32"), type)
        words = values.view(f"i{values.itemsize}").astype(np.int64)
        low, high = (np.resize(half.astype(np.int32), 8) for half in (words, words >> 32))
        result = self._permuted("llvm.x86.avx2.permd", "i32", low, index)
        if type[1:] == "64":
            upper = self._permuted("llvm.x86.avx2.permd", "i32", high, index)
            picks = [lane + half for lane in range(self.lanes) for half in (0, self.lanes)]
            pairs = self.code.shuffle("i32", self.lanes, result.text, upper.text, picks)
            return Value(
                self.code(f"bitcast {vector_type('i32', 2 * self.lanes)} {pairs} to {self.vector(type)}"),
                type,
            )
        return self.bitcast(result, type) if type == "f32" else self.cast(result, type)

    def _permuted(self, intrinsic: str, type: str, table: np.ndarray, index: Value) -> Value:
        code, width = self.code, len(table)
        register = vector_type(type, width)
        results = []
        for start in range(0, self.lanes, width):
            picks = [min(lane, self.lanes - 1) for lane in range(start, start + width)]
            indices = code.shuffle(type, self.lanes, index.text, "poison", picks)
            constant = vector_literal(table.tolist(), type)
            results.append(code.intrinsic(intrinsic, register, (register, constant), (register, indices)))
        return Value(code.part(type, width * len(results), code.joined(type, width, results), 0, self.lanes), type)
