"""Parses the PTX of one kernel."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

# A register or a number, or several of them in braces.
Operand = str | tuple[str, ...]

_TYPE = re.compile(r"(?:[bsuf](?:8|16|32|64)|pred)$")
_STATEMENT = re.compile(r"\.loc\s+(?P<file>\d+) (?P<line>\d+).*|(?P<label>\$\w+):|(?P<text>[^;\s{}][^;]*);")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")


class GpuFault(RuntimeError):
    """Something that on a real GPU would crash, hang, or give results that cannot be trusted."""


class Instruction(NamedTuple):
    guard: str | None  # A predicate register, perhaps after "!".
    opcode: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]  # Those of the modifiers that are types.
    operands: tuple[Operand, ...]
    source: str  # The file and line of the Triton code.

    def __str__(self) -> str:
        return f"{'.'.join([self.opcode, *self.modifiers])} at {self.source}"


class Parameter(NamedTuple):
    name: str
    type: str
    is_pointer: bool


@cache
def bits_of(type: str) -> int:
    return 1 if type == "pred" else int(type[1:])


@cache
def dtype_of(type: str) -> np.dtype:
    if type == "pred":
        return np.dtype(bool)
    kind = {"b": "u", "u": "u", "s": "i", "f": "f"}[type[0]]
    return np.dtype(f"{kind}{bits_of(type) // 8}")


def literal_bits(text: str) -> int:
    """Floats are written as their bits, after 0f or 0d."""
    if text[:2] in ("0f", "0d"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64


class Program:
    def __init__(self, ptx: str) -> None:
        files = {number: path.split("/")[-1] for number, path in re.findall(r'\.file\s+(\d+) "([^"]*)"', ptx)}
        head, body = re.sub(r"//.*", "", ptx).split(".entry", 1)[1].split("{", 1)
        self.name = head.split("(")[0].strip()
        self.parameters = [
            Parameter(name, type, ".ptr" in qualifiers)
            for type, qualifiers, name in re.findall(r"\.param \.(\w+)([^,)]*?)(\w+_param_\d+)", head)
        ]
        self.threads_per_block = int(re.findall(r"\.(?:reqntid|maxntid) (\d+)", head)[0])
        self.instructions: list[Instruction] = []
        self.labels: dict[str, int] = {}
        self._register_types: dict[str, str] = {}

        source = "?"
        for statement in _STATEMENT.finditer(body.split(".section")[0].split(".file")[0]):
            text = statement["text"]
            if statement["file"]:
                source = f"{files.get(statement['file'], '?')}:{statement['line']}"
            elif statement["label"]:
                self.labels[statement["label"]] = len(self.instructions)
            elif declaration := re.match(r"\.reg\s*\.(\w+)\s+(.*)", text):
                for name in declaration[2].split(","):
                    self._register_types[name.strip().split("<")[0]] = declaration[1]
            elif not text.startswith("."):
                self.instructions.append(_parse_instruction(text, source))
        self.branch_targets = {self.labels[str(x.operands[0])] for x in self.instructions if x.opcode == "bra"}
        self.register_dtype = cache(self._register_dtype)

    def _register_dtype(self, name: str) -> np.dtype | None:
        """The unsigned type that holds a register's bits, or None if the name is no register. `%r<9>` declares nine."""
        type = self._register_types.get(name) or self._register_types.get(name.rstrip("0123456789"))
        if type is None:
            return None
        return dtype_of(type if type == "pred" else f"b{bits_of(type)}")


def _parse_instruction(text: str, source: str) -> Instruction:
    parts = re.match(r"(?:@(!?%?\w+)\s+)?(\S+)\s*(.*)", text, re.DOTALL)
    assert parts, text
    opcode, *modifiers = parts[2].split(".")
    operands = [
        tuple(item.strip() for item in operand[1:-1].split(",")) if operand[0] == "{" else operand.strip()
        for operand in _OPERAND.findall(parts[3])
    ]
    types = tuple(modifier for modifier in modifiers if _TYPE.match(modifier))
    return Instruction(parts[1], opcode, tuple(modifiers), types, tuple(operands), source)
