"""Makes nodes, interned and simplified. Every rewrite here keeps each result's bits."""

from collections.abc import Callable, Sequence

import numpy as np

from simulacrum.fuser.ir.intervals import contains, of_width, transfer
from simulacrum.fuser.ir.nodes import (
    COMPARISONS,
    INPUTS,
    INT64,
    LOOPS,
    NUMPY_TYPES,
    ConstantTable,
    Interval,
    Kind,
    Node,
    is_float,
    walk,
)
from simulacrum.fuser.ir.semantics import evaluate

Operand = Node | int | float
_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "min", "max", "eq", "ne")
# One permute reads a table this small, so folding a select into it is free.
SMALL_TABLE = 8
_FOLDED_TABLE = 64


class Builder:
    """`build("add", a, b)` gives the node for a + b, which is the same object every time.

    A new node first goes to the method named after its operation, such as `_add`, if there is one. That gets the node
    and its arguments, and returns a simpler node or None. A commutative operation has any constant last.
    """

    def __init__(self) -> None:
        self._nodes: dict[tuple[object, ...], Node] = {}
        self.origin = ""  # The line of the rules that new nodes are credited to.

    def __len__(self) -> int:
        return len(self._nodes)

    def const(self, value: float | np.generic, kind: Kind) -> Node:
        with np.errstate(over="ignore"):
            value = NUMPY_TYPES[kind](value).item()
        interval = INT64 if is_float(kind) else (int(value), int(value))
        return self._intern(("const", kind, repr(value)), Node("const", kind, (), value, interval))

    def input(self, op: str, kind: Kind, attr: object, interval: Interval, *args: Node) -> Node:
        """A value that the kernel loads or is given. An integer that can have only one value becomes a constant."""
        if not is_float(kind) and interval[0] == interval[1]:
            return self.const(interval[0], kind)
        interval = INT64 if is_float(kind) else interval
        varying = op == "cell" or any(arg.varying for arg in args)
        return self._intern((op, kind, attr, interval, *args), Node(op, kind, args, attr, interval, varying))

    def cell(self, count: int) -> Node:
        """The counter of a loop over `count` elements."""
        return self.input("cell", "int", count, (0, count - 1))

    def __call__(self, op: str, *operands: Operand, kind: Kind | None = None, attr: object = None) -> Node:
        """A pure operation. Python numbers take the kind of the other operands."""
        values = operands[1:] if op == "select" else operands
        like = next(x.kind for x in values if isinstance(x, Node))
        args = tuple(x if isinstance(x, Node) else self.const(x, like) for x in operands)
        kind = kind or ("bool" if op in COMPARISONS else like)
        if op in _COMMUTATIVE:
            args = tuple(sorted(args, key=lambda arg: (arg.is_const, arg.number)))
        key = (op, kind, attr, *args)
        if key not in self._nodes:
            self._nodes[key] = self._simplified(op, kind, attr, args)
        return self._nodes[key]

    def lookup(self, values: np.ndarray, index: Node, kind: Kind) -> Node:
        return self("lookup", index, kind=kind, attr=ConstantTable(values.astype(NUMPY_TYPES[kind], copy=False)))

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        """The same operation on other arguments, simplified again."""
        self.origin = node.origin
        if node.op in INPUTS:
            return self.input(node.op, node.kind, node.attr, node.interval, *args)
        return node if node.is_const else self(node.op, *args, kind=node.kind, attr=node.attr)

    def rewriter(self, replace: Callable[[Node, list[Node]], Node | None]) -> Callable[[Node], Node]:
        """Maps nodes bottom up. `replace` sees a node with its new arguments; None means rebuild it."""
        done: dict[Node, Node] = {}

        def rewrite(root: Node) -> Node:
            for node in walk([root], done.__contains__):
                args = [done[arg] for arg in node.args]
                done[node] = replace(node, args) or self.rebuild(node, args)
            return done[root]

        return rewrite

    def _intern(self, key: tuple[object, ...], node: Node) -> Node:
        if key not in self._nodes:
            node.number = len(self._nodes)
            self._nodes[key] = node
        return self._nodes[key]

    def _simplified(self, op: str, kind: Kind, attr: object, args: tuple[Node, ...]) -> Node:
        if op not in LOOPS and all(arg.is_const for arg in args):
            return self.const(evaluate(op, kind, attr, [_as_array(arg) for arg in args])[0], kind)
        varying = op not in LOOPS and any(arg.varying for arg in args)
        node = Node(op, kind, args, attr, INT64, varying, len(self._nodes), self.origin)
        node.interval = transfer(node, lambda arg: arg.interval)
        if not is_float(kind) and node.interval[0] == node.interval[1]:
            return self.const(node.interval[0], kind)
        rule = getattr(self, f"_{op}", None)
        simpler = None if rule is None else rule(node, *args)
        return simpler or self._through_constants(node) or node

    def _through_constants(self, node: Node) -> Node | None:
        """An operation on a small table or on a choice of constants is done to those constants."""
        variables = {arg for arg in node.args if not arg.is_const}
        if len(variables) != 1 or node.op in (*LOOPS, "select"):
            return None
        (source,) = variables

        def applied(values: np.ndarray) -> np.ndarray:
            args = [values if arg is source else _as_array(arg) for arg in node.args]
            return evaluate(node.op, node.kind, node.attr, args)

        if source.op == "lookup" and (len(source.attr) <= _FOLDED_TABLE or source.args[0].op == "cell"):
            return self.lookup(applied(source.attr.values), source.args[0], node.kind)
        if _is_choice(source):
            chosen, other = applied(np.concatenate([_as_array(arg) for arg in source.args[1:]]))
            return self("select", source.args[0], self.const(chosen, node.kind), self.const(other, node.kind))
        return None

    def _lookup(self, node: Node, index: Node) -> Node | None:
        values = node.attr.values
        if 0 <= index.interval[1] < len(values) - 1:
            return self.lookup(values[: index.interval[1] + 1], index, node.kind)
        if values.tobytes() == values[:1].tobytes() * len(values):
            return self.const(values[0], node.kind)
        if node.kind == "int":
            strides = np.diff(values)
            if (strides == strides[0]).all():
                return self("add", self("mul", index, int(strides[0])), int(values[0]))
        if len(values) == 2:
            return self("select", self("eq", index, 0), *(self.const(value, node.kind) for value in values))
        if node.kind == "bool":
            return self._run_of_trues(values, index)
        return None

    def _run_of_trues(self, values: np.ndarray, index: Node) -> Node | None:
        (places,) = values.nonzero()
        first, last = int(places[0]), int(places[-1])
        if last - first + 1 != len(places):
            return None
        if first == last:
            return self("eq", index, first)
        return self("and", self("le", first, index), self("le", index, last))

    def _add(self, node: Node, a: Node, b: Node) -> Node | None:
        if node.kind != "int":
            # Adding -0 never changes a float, but adding +0 turns -0 into +0.
            adds_zero = b.is_const and b.attr == 0
            return a if adds_zero and (np.signbit(b.attr) or _never_negative_zero(a)) else None
        if b.is_const and a.op == "add" and a.args[1].is_const:
            return self("add", a.args[0], self("add", a.args[1], b))
        return a if b.is_const and b.attr == 0 else None

    def _sub(self, node: Node, a: Node, b: Node) -> Node | None:
        if node.kind != "int":
            return None
        if b.is_const:
            return self("add", a, self("sub", 0, b))
        return self.const(0, "int") if a is b else None

    def _mul(self, node: Node, a: Node, b: Node) -> Node | None:
        if b.is_const and b.attr == 1:
            return a
        for table, choice in ((a, b), (b, a)):
            if table.op == "lookup" and len(table.attr) <= SMALL_TABLE and _is_choice(choice):
                return self("select", choice.args[0], *(self("mul", table, arg) for arg in choice.args[1:]))
        return None

    def _div(self, node: Node, a: Node, b: Node) -> Node | None:
        return self("shr", a, b.attr.bit_length() - 1) if a.interval[0] >= 0 and _is_power_of_two(b) else None

    def _rem(self, node: Node, a: Node, b: Node) -> Node | None:
        if a.interval[0] < 0:
            return None
        if _is_power_of_two(b):
            return self("and", a, b.attr - 1)
        return a if a.interval[1] < b.interval[0] else None

    def _fdiv(self, node: Node, a: Node, b: Node) -> Node | None:
        """Dividing by a power of two is the same as multiplying by its reciprocal."""
        if b.is_const and abs(np.frexp(b.attr)[0]) == 0.5 and 2.0**-100 < abs(b.attr) < 2.0**100:
            return self("mul", a, 1 / b.attr)
        return None

    def _and(self, node: Node, a: Node, b: Node) -> Node | None:
        if not b.is_const:
            return a if a is b else None
        if a.op == "and" and a.args[1].is_const:
            return self("and", a.args[0], a.args[1].attr & b.attr)
        all_bits = -1 if a.interval[0] < 0 else 2 ** a.interval[1].bit_length() - 1
        return a if b.attr & all_bits == all_bits else None

    def _or(self, node: Node, a: Node, b: Node) -> Node | None:
        if a is b or (b.is_const and not b.attr):
            return a
        return b if b.is_const and node.kind == "bool" else None

    def _xor(self, node: Node, a: Node, b: Node) -> Node | None:
        if b.is_const and not b.attr:
            return a
        return self("not", a) if b.is_const and node.kind == "bool" else None

    def _shl(self, node: Node, a: Node, b: Node) -> Node | None:
        return a if b.is_const and b.attr == 0 else None

    _shr = _shl

    def _min(self, node: Node, a: Node, b: Node) -> Node | None:
        for small, large in ((a, b), (b, a)):
            if small is large or small.interval[1] <= large.interval[0]:
                return small if node.op == "min" else large
        return None

    _max = _min

    def _not(self, node: Node, a: Node) -> Node | None:
        return a.args[0] if a.op == "not" else None

    def _eq(self, node: Node, a: Node, b: Node) -> Node | None:
        if a is b and _never_nan(a):
            return self.const(node.op in ("eq", "le"), "bool")
        if node.op in ("eq", "ne") and a.op == "convert" and a.args[0].kind == "bool" and b.is_const:
            return a.args[0] if (b.attr == 1) == (node.op == "eq") else self("not", a.args[0])
        return None

    _ne = _eq

    def _lt(self, node: Node, a: Node, b: Node) -> Node | None:
        if node.op == "lt" and ((a.is_const and a.attr == np.inf) or (b.is_const and b.attr == -np.inf)):
            return self.const(False, "bool")
        return self._eq(node, a, b) or self._integer_threshold(node)

    _le = _lt

    def _integer_threshold(self, node: Node) -> Node | None:
        """A scaled integer compared with a constant, as a draw is with its chance: compare the integer."""
        below = node.args[1].is_const
        source, limit = node.args if below else reversed(node.args)
        chain = []
        while is_float(source.kind) and (source.op == "convert" or _is_positive_scaling(source)):
            chain.append(source)
            source = source.args[0]
        if not (chain and limit.is_const and source.kind == "int"):
            return None

        def holds(integer: int) -> bool:
            value = np.array([integer])
            for link in reversed(chain):
                value = evaluate(link.op, link.kind, link.attr, [value, *map(_as_array, link.args[1:])])
            sides = [value, _as_array(limit)] if below else [_as_array(limit), value]
            return bool(evaluate(node.op, "bool", None, sides)[0])

        low, high = source.interval[0], source.interval[1] + 1
        while low < high:  # Each link is monotonic, so the answer flips at most once.
            middle = (low + high) // 2
            if holds(middle) == below:
                low = middle + 1
            else:
                high = middle
        under = self.const(True, "bool") if low > source.interval[1] else self("lt", source, low)
        return under if below else self("not", under)

    def _select(self, node: Node, condition: Node, a: Node, b: Node) -> Node | None:
        if a is b:
            return a
        if condition.is_const:
            return a if condition.attr else b
        if condition.op == "not":
            return self("select", condition.args[0], b, a)
        if a.op == "select" and a.args[0] is condition:
            return self("select", condition, a.args[1], b)
        if b.op == "select" and b.args[0] is condition:
            return self("select", condition, a, b.args[2])
        for fixed, other, fixed_if_true in ((b, a, False), (a, b, True)):
            if fixed.is_const and node.kind == "bool":
                gate = condition if fixed_if_true == fixed.attr else self("not", condition)
                return self("or" if fixed.attr else "and", gate, other)
            if fixed.is_const and is_float(node.kind) and other.op == "lookup" and len(other.attr) < SMALL_TABLE:
                # The constant becomes one more entry of the table.
                old_index = other.args[0]
                new_entry = self.const(len(other.attr), "int")
                if fixed_if_true:
                    index = self("select", condition, new_entry, old_index)
                else:
                    index = self("select", condition, old_index, new_entry)
                return self.lookup(np.append(other.attr.values, _as_array(fixed)), index, node.kind)
        return None

    def _convert(self, node: Node, a: Node) -> Node | None:
        if a.kind == node.kind:
            return a
        if a.kind == "bool" and is_float(node.kind):
            return self("select", a, self.const(1, node.kind), 0)
        if a.op == "convert" and (a.args[0].kind, a.kind, node.kind) == ("f32", "f64", "f32"):
            return a.args[0]
        if node.kind == "int" and a.op == "convert" and a.args[0].kind == "int":
            exact = contains((-(2**24), 2**24), a.args[0].interval) and contains(node.attr, a.args[0].interval)
            return a.args[0] if exact else None
        return None

    def _wrap(self, node: Node, a: Node) -> Node | None:
        return a if contains(of_width(node.attr), a.interval) else None

    def _to_bits(self, node: Node, a: Node) -> Node | None:
        return self("wrap", a.args[0], attr=node.attr) if a.op == "from_bits" else None

    def _reduce(self, node: Node, body: Node) -> Node | None:
        fold, count = node.attr
        if body.varying:
            return None
        return self("mul", body, count) if fold == "add" else body


def _as_array(constant: Node) -> np.ndarray:
    return np.array([constant.attr], NUMPY_TYPES[constant.kind])


def _is_choice(node: Node) -> bool:
    return node.op == "select" and node.args[1].is_const and node.args[2].is_const


def _is_power_of_two(node: Node) -> bool:
    return node.is_const and node.attr > 0 and node.attr.bit_count() == 1


def _is_positive_scaling(node: Node) -> bool:
    return node.op == "mul" and node.args[1].is_const and 0 < node.args[1].attr < np.inf


def _never_nan(node: Node) -> bool:
    return not is_float(node.kind) or (node.op == "convert" and node.args[0].kind == "int")


def _never_negative_zero(node: Node, depth: int = 8) -> bool:
    if node.op in ("const", "lookup"):
        values = _as_array(node) if node.is_const else node.attr.values
        return not (np.signbit(values) & (values == 0)).any()
    if depth and node.op == "add":  # A sum is -0 only if both terms are.
        return any(_never_negative_zero(term, depth - 1) for term in node.args)
    if depth and node.op == "select":
        return all(_never_negative_zero(side, depth - 1) for side in node.args[1:])
    return node.op == "abs" or _never_nan(node)
