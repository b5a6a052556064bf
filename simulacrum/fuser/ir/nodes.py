"""The fuser's intermediate form: what one instance computes, as a graph of scalar values.

Every integer behaves as an int64. Narrower torch dtypes are explicit `wrap` nodes, and the width that a
kernel really uses follows from each node's interval.

| Nodes | Meaning |
|---|---|
| const | `attr` is the value |
| state, action | one element: `attr` is a `Cell`, or a position in the action |
| chosen, good | whether `reset`'s mask has this row; whether its action is valid |
| cell | the counter of a loop over `attr` elements of a large tensor |
| read, shared, lookup | element `args[0]` of a large field, of a shared tunable, or of a constant `ConstantTable` |
| reduce | folds `args[0]` over its loop; `attr` is the operation and the count |
| temp | an array of `args[0]` over its loop; `attr` is "add" for a running sum or else None, and the count |
| element | element `args[0]` of the temp `args[1]` |
| the rest | pure operations, defined in `semantics.MEANINGS` |
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

Kind = Literal["bool", "int", "f32", "f64"]
Interval = tuple[int, int]

INT64: Interval = (-(2**63), 2**63 - 1)
NUMPY_TYPES: dict[str, Any] = {"bool": np.bool_, "int": np.int64, "f32": np.float32, "f64": np.float64}
KINDS: dict[torch.dtype, Kind] = {
    torch.bool: "bool",
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), "int"),
    torch.float32: "f32",
    torch.float64: "f64",
}
COMPARISONS = ("eq", "ne", "lt", "le")
INPUTS = ("state", "action", "chosen", "good", "cell", "read", "shared")
LOOPS = ("reduce", "temp")
_COSTS = {"mix": 12, "fmod": 12, "fdiv": 3, "sqrt": 3, "const": 0, "state": 0}

# A field with more elements than this stays in memory and is indexed; a smaller one becomes scalars.
MAX_SCALAR_FIELD = 64


def is_float(kind: str) -> bool:
    return kind[0] == "f"


def dtype_interval(dtype: torch.dtype) -> Interval:
    if dtype == torch.bool:
        return 0, 1
    return INT64 if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def signed_bits(interval: Interval) -> int:
    """The fewest bits that hold the interval in two's complement."""
    return 1 + max((bound if bound >= 0 else ~bound).bit_length() for bound in interval)


def machine_bits(bits: int) -> int:
    """The narrowest integer width that has this many bits."""
    return next(width for width in (8, 16, 32, 64) if width >= bits)


WHOLE_FIELD = -1  # In place of a position: all of a large field.
UPDATED_FIELD = -2  # All of a large field after a pass has written it, so that this read differs from one made before.


class Cell(NamedTuple):
    """One element of a row's field, or with the position `WHOLE_FIELD`, all of a large one."""

    field: str
    position: int


class ConstantTable:
    """Constant values, equal to any other table with the same bits."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = np.ascontiguousarray(values)
        self.digest = hashlib.sha256(self.values.dtype.str.encode() + self.values.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.values)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantTable) and self.digest == other.digest


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """Made by `Builder`, which interns them: equal computations are the same object."""

    op: str
    kind: Kind
    args: tuple["Node", ...]
    attr: Any
    interval: Interval = INT64  # Inclusive. Meaningless for floats.
    varying: bool = False  # Whether it depends on a loop's counter.
    number: int = 0
    origin: str = ""  # The line of the rules that first needed it.

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    def __repr__(self) -> str:
        return f"%{self.number} = {self.op}[{self.attr}]({', '.join(f'%{a.number}' for a in self.args)})"


def walk(roots: Iterable[Node], skip: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
    """Each node once, after its arguments. Nodes to `skip` are left out, with all that only they need."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen and not skip(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))


@dataclass(frozen=True)
class Write:
    """Part of a row: for each `cell` below `count`, element `start + cell * len(values) + j` is `values[j]`.

    With `at`, it is instead the one element at that position.
    """

    values: tuple[Node, ...]
    start: int = 0
    count: int = 1
    at: Node | None = None

    def map(self, change: Callable[[Node], Node]) -> "Write":
        values = tuple(map(change, self.values))
        return replace(self, values=values, at=None if self.at is None else change(self.at))

    def roots(self) -> tuple[Node, ...]:
        return (*self.values, self.at) if self.at else self.values


def scalar_output(writes: list[Write]) -> Node:
    """The value of an output that has one element in each row."""
    return writes[0].values[0]


@dataclass(frozen=True)
class Routine:
    """Writes whose values all come from the state as it was before any of them."""

    cells: dict[Cell, Node] = field(default_factory=dict)  # The new value of each element of the small fields.
    arrays: dict[str, list[Write]] = field(default_factory=dict)  # The writes to each large field.
    outputs: list[list[Write]] = field(default_factory=list)
    # Whether eager torch would have raised, by the error's position in `Program.faults`.
    faults: dict[int, Node] = field(default_factory=dict)

    def map(self, change: Callable[[Node], Node]) -> "Routine":
        faults = {code: change(happened) for code, happened in self.faults.items()}
        return Routine(
            {cell: change(value) for cell, value in self.cells.items()},
            {name: [write.map(change) for write in writes] for name, writes in self.arrays.items()},
            [[write.map(change) for write in writes] for writes in self.outputs],
            {code: happened for code, happened in faults.items() if happened.interval != (0, 0)},
        )

    def roots(self) -> list[Node]:
        writes = [write for group in (*self.arrays.values(), *self.outputs) for write in group]
        return [
            *self.cells.values(),
            *(root for write in writes for root in write.roots()),
            *self.faults.values(),
        ]

    def changed(self) -> dict[Cell, Node]:
        """The cells whose new value is not simply their old one."""
        return {cell: value for cell, value in self.cells.items() if (value.op, value.attr) != ("state", cell)}

    def end_flags(self) -> list[Node]:
        """Of a step: whether it terminated, and whether it was truncated."""
        _reward, terminated, truncated, *_extras = self.outputs
        return [scalar_output(terminated), scalar_output(truncated)]


class Condition(NamedTuple):
    """One comparison in the rules. For a large tensor, `truths` has whether any and whether all are true."""

    hook: str  # "reset", "step" or "observe"
    line: str
    truths: list[Node]
    large: bool


@dataclass(frozen=True)
class Program:
    """A game for one instance. `step` outputs the reward, both flags and the extras."""

    first: Routine  # The reset of newly built rules.
    reset: Routine
    step: Routine
    observe: Routine
    allowed: Node  # Whether the action is legal.
    faults: list[Exception]
    conditions: Callable[[], list[Condition]]  # Lowered only for `validate`.


def guard_elements(size: int) -> int:
    """Zeros kept on both sides of an array with rows of this size, so that a loop may read a row shifted."""
    return -(-size // 64) * 64


def cost(nodes: Iterable[Node]) -> int:
    """Roughly, in additions."""
    return sum(_COSTS.get(node.op, 1) for node in nodes)
