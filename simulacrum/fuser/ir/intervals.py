"""The interval of an integer or bool node, given its arguments' intervals."""

from collections.abc import Callable

from simulacrum.fuser.ir.nodes import COMPARISONS, INPUTS, INT64, LOOPS, Interval, Node, is_float, signed_bits

Bounds = Callable[[Node], Interval]
Facts = dict[Node, Interval]  # Intervals that hold only where some condition does.

_FACT_DEPTH = 12
_REFINE_DEPTH = 3
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "le", "le": "lt"}  # With the arguments swapped.


def hull(*intervals: Interval) -> Interval:
    """The smallest interval that contains them all."""
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def contains(outer: Interval, inner: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def of_width(bits: int) -> Interval:
    """The range of a signed integer with this many bits."""
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def _meet(a: Interval, b: Interval) -> Interval:
    """The intersection. If they do not overlap the value is never used, and any point of `a` will do."""
    return min(max(a[0], b[0]), a[1]), max(min(a[1], b[1]), a[0])


def _corners(function: Callable[[int, int], int]) -> Callable[[Interval, Interval], Interval]:
    """The rule for a function that is monotonic in each argument, and so has its extremes at the corners."""

    def interval(a: Interval, b: Interval) -> Interval:
        values = [function(x, y) for x in a for y in b]
        return min(values), max(values)

    return interval


def _shift(function: Callable[[int, int], int]) -> Callable[[Interval, Interval], Interval]:
    return lambda a, b: _corners(function)(a, _meet((0, 63), b))


def _quotient(a: Interval, b: Interval) -> Interval:
    if b[0] > 0 or b[1] < 0:
        return _corners(lambda x, y: abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1))(a, b)
    largest = max(-a[0], a[1])
    return (0 if a[0] >= 0 and b[0] >= 0 else -largest), largest


def _remainder(a: Interval, b: Interval) -> Interval:
    limit = max(-b[0], b[1], 1) - 1
    return max(min(a[0], 0), -limit), min(max(a[1], 0), limit)


def _and(a: Interval, b: Interval) -> Interval:
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else _or(a, b)


def _or(a: Interval, b: Interval) -> Interval:
    low, high = of_width(signed_bits(hull(a, b)))
    return (0 if a[0] >= 0 and b[0] >= 0 else low), high


def _equal(a: Interval, b: Interval) -> Interval:
    return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])


def _negated(a: Interval) -> Interval:
    return 1 - a[1], 1 - a[0]


def _select(condition: Interval, if_true: Interval, if_false: Interval) -> Interval:
    if condition == (1, 1):
        return if_true
    if condition == (0, 0):
        return if_false
    return hull(if_true, if_false)


_RULES: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": _corners(lambda x, y: x * y),
    "div": _quotient,
    "rem": _remainder,
    "and": _and,
    "or": _or,
    "xor": _or,
    "shl": _shift(lambda x, y: x << y),
    "shr": _shift(lambda x, y: x >> y),
    "min": _corners(min),
    "max": _corners(max),
    "eq": _equal,
    "ne": lambda a, b: _negated(_equal(a, b)),
    "lt": lambda a, b: (int(a[1] < b[0]), int(a[0] < b[1])),
    "le": lambda a, b: (int(a[1] <= b[0]), int(a[0] <= b[1])),
    "not": _negated,
    "mix": lambda a: INT64,
    "convert": lambda a: a,
    "element": lambda index, temp: temp,
    "select": _select,
}


def transfer(node: Node, bounds: Bounds, refine: bool = True) -> Interval:
    """The node's interval, given `bounds` for its arguments. `refine` narrows a select's sides by its condition."""
    op = node.op
    args = node.args
    if op in INPUTS or op == "const" or is_float(node.kind):
        return node.interval
    if is_float(args[-1].kind):
        if node.kind == "bool":
            return 0, 1
        return of_width(node.attr) if op == "to_bits" else node.attr  # A convert carries its range as `attr`.
    if op == "lookup":
        low, high = _meet((0, len(node.attr) - 1), bounds(args[0]))
        return int(node.attr.values[low : high + 1].min()), int(node.attr.values[low : high + 1].max())
    known = [bounds(arg) for arg in args]
    if op == "wrap":
        return known[0] if contains(of_width(node.attr), known[0]) else of_width(node.attr)
    if op in LOOPS:
        fold, count = node.attr
        result = (known[0][0] * count, known[0][1] * count) if fold == "add" else known[0]
        result = hull(result, (0, 0)) if op == "temp" else result
    elif op == "select" and refine and node.kind == "int":
        condition, if_true, if_false = args

        def side(value: Node, truth: bool) -> Interval:
            return bounds(value) if value.is_const else assuming(value, facts(condition, truth, bounds), bounds)

        result = _select(known[0], side(if_true, True), side(if_false, False))
    else:
        result = _RULES[op](*known)
    return result if contains(INT64, result) else INT64


def _excluding(interval: Interval, other: Interval) -> Interval:
    """What is left of `interval` for a value that differs from one in `other`. Only an end can be cut off."""
    low, high = interval
    return (low + 1 if other == (low, low) else low), (high - 1 if other == (high, high) else high)


def facts(condition: Node, truth: bool, bounds: Bounds) -> Facts:
    """Tighter intervals that hold wherever `condition` has this truth value."""
    found: Facts = {}

    def learn(node: Node, interval: Interval) -> None:
        found[node] = _meet(found.get(node) or bounds(node), interval)
        if node.op == "wrap" and contains(of_width(node.attr), bounds(node.args[0])):
            learn(node.args[0], interval)
        elif node.op == "add" and node.args[1].is_const and bounds(node) != INT64:
            learn(node.args[0], (interval[0] - node.args[1].attr, interval[1] - node.args[1].attr))

    def visit(node: Node, truth: bool, depth: int) -> None:
        if node in found:
            return
        found[node] = (int(truth), int(truth))
        if depth and node.op == "not":
            visit(node.args[0], not truth, depth - 1)
        elif depth and node.op == ("and" if truth else "or"):
            for arg in node.args:
                visit(arg, truth, depth - 1)
        elif node.op in COMPARISONS and node.args[0].kind == "int":
            a, b = node.args
            if truth:
                compare(node.op, a, b)
            else:
                compare(_OPPOSITES[node.op], b, a)

    def compare(op: str, a: Node, b: Node) -> None:
        of_a = found.get(a) or bounds(a)
        of_b = found.get(b) or bounds(b)
        if op == "eq":
            learn(a, of_b)
            learn(b, of_a)
        elif op == "ne":
            learn(a, _excluding(of_a, of_b))
            learn(b, _excluding(of_b, of_a))
        else:
            gap = 1 if op == "lt" else 0
            learn(a, (INT64[0], of_b[1] - gap))
            learn(b, (of_a[0] + gap, INT64[1]))

    visit(condition, truth, _FACT_DEPTH)
    return found


def assuming(node: Node, known: Facts, bounds: Bounds, depth: int = _REFINE_DEPTH) -> Interval:
    """The node's interval wherever the `known` facts hold, looking `depth` operations back for them."""
    interval = bounds(node)
    if depth and node.args:
        inner = transfer(node, lambda arg: assuming(arg, known, bounds, depth - 1), refine=False)
        interval = _meet(interval, inner)
    return _meet(interval, known[node]) if node in known else interval
