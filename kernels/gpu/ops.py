"""The IR's operations as Triton expressions."""

import hashlib
import itertools
import linecache
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import numpy as np

from simulacrum.fuser.ir.nodes import Node
from simulacrum.fuser.passes.plan import HOISTED, Plan

from ..scope import Operations, Scope, Value

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} // {}",  # Triton rounds toward zero.
    "rem": "{} % {}",
    "udiv": "{} // {}",
    "urem": "{} % {}",
    "fdiv": "{} / {}",
    "fdiv.f32": "tl.div_rn({}, {})",  # Plain / is approximate in float32, and so is tl.sqrt.
    "sqrt": "tl.sqrt({})",
    "sqrt.f32": "tl.sqrt_rn({})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "min": "tl.minimum({}, {})",
    "max": "tl.maximum({}, {})",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "not": "~{}",
    "neg": "{} * -1.0",  # Triton 3.6 computes -x as 0 - x, which loses the sign of zero.
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "mix": "mix({})",
    "fmod": "fmod({}, {})",
    "select": "tl.where({}, {}, {})",
}
_LITERAL = re.compile(r"-?\d[\d.e+-]*")


def triton_type(type: str) -> str:
    return f"tl.{'float' if type[0] == 'f' else 'int'}{type[1:]}"


def identifier(text: str) -> str:
    """Users' names reach generated source only through this, so they can never be anything but a name."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text, flags=re.ASCII)[:40]


def load_source(text: str) -> dict[str, Any]:
    """Triton reads a function's source through `inspect`, which finds it in the line cache."""
    name = f"<simulacrum kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": "simulacrum_kernel"}
    exec(compile(text, name, "exec"), scope)
    return scope


class Source:
    """Python source in the making. Calling it appends a line."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._numbers = itertools.count()
        self._origin = ""

    def __call__(self, line: str = "") -> None:
        self.lines.append("    " * self._depth + line if line else "")

    def assign(self, expression: str, hint: str = "v") -> str:
        name = f"{hint}{next(self._numbers)}"
        self(f"{name} = {expression}")
        return name

    def note_origin(self, origin: str) -> None:
        if origin and origin != self._origin:
            path, _, line = origin.rpartition(":")
            self(f"# {identifier(PurePath(path).stem)}.py, line {int(line)}")
            self._origin = origin

    @contextmanager
    def indented(self, head: str) -> Iterator[None]:
        self(head)
        self._depth += 1
        yield
        self._depth -= 1


class TritonOps(Operations):
    def __init__(self, shape: list[int]) -> None:
        self.shape = shape

    def constant(self, number: float, type: str) -> Value:
        """A bare literal is int32 or float32 to Triton, so only those are written bare."""
        if type[0] == "i":
            return Value(str(number) if type == "i32" else f"tl.full([], {int(number)}, {triton_type(type)})", type)
        value = np.dtype(f"float{type[1:]}").type(number)
        if not (np.finfo(value).tiny <= abs(value) < np.inf or value.tobytes() == bytes(value.itemsize)):
            bits = f"tl.full([], {value.view(f'i{value.itemsize}')}, tl.int{type[1:]})"
            return self.bitcast(Value(bits, f"i{type[1:]}"), type)
        text = str(value) if value.dtype.type(float(str(value))) == value else repr(float(value))
        return Value(text if type == "f32" else f"tl.full([], {text}, tl.float64)", type)

    def apply(self, op: str, *operands: Value) -> Value:
        type = operands[-1].type
        template = _EXPRESSIONS.get(f"{op}.{type}") or _EXPRESSIONS[op]
        if op == "fmod":  # It has loops, whose variables need the full shape.
            texts = [self.whole(operand) for operand in operands]
        elif "(" in template:
            texts = [operand.text for operand in operands]
        else:
            texts = [_atom(operand.text) for operand in operands]
        return Value(template.format(*texts), "i1" if op in ("eq", "ne", "lt", "le") else type)

    def convert(self, value: Value, type: str) -> Value:
        return Value(f"{_atom(self.tensor(value))}.to({triton_type(type)})", type)

    def bitcast(self, value: Value, type: str) -> Value:
        return Value(f"{_atom(self.tensor(value))}.to({triton_type(type)}, bitcast=True)", type)

    def _with(self, op: str, value: Value, number: int) -> Value:
        return super()._with(op, value._replace(text=self.tensor(value)), number)

    def whole(self, value: Value) -> str:
        """The value with this scope's full shape, as joins and loop-carried variables need."""
        if _LITERAL.fullmatch(value.text):
            return f"tl.full({self.shape}, {value.text}, {triton_type(value.type)})"
        if value.text.isidentifier() and len(self.shape) == 1:
            return value.text
        return f"tl.broadcast_to({value.text}, {self.shape})"

    def tensor(self, value: Value) -> str:
        return f"tl.full([], {value.text}, {triton_type(value.type)})" if _LITERAL.fullmatch(value.text) else value.text


class TritonScope(TritonOps, Scope):
    narrowest_bits = 32

    def __init__(self, plan: Plan, source: Source, shape: list[int]) -> None:
        TritonOps.__init__(self, shape)
        Scope.__init__(self, plan, in_loop=len(shape) > 1)
        self.source = source

    def named(self, node: Node, value: Value) -> Value:
        self.source.note_origin(node.origin)
        hint = "v"
        if node.op == "state":
            hint = "hoisted_" if node.attr.field == HOISTED else f"{identifier('the ' + node.attr.field)}_"
        return value if value.text.isidentifier() else Value(self.source.assign(value.text, hint), value.type)


def _atom(text: str) -> str:
    """In parentheses, unless it is a name, a number or a call."""
    outside = text
    while (shorter := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", outside)) != outside:
        outside = shorter
    return f"({text})" if " " in outside or outside.startswith(("-", "~")) else text
