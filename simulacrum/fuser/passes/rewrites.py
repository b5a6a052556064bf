"""Exact replacements for operations that are slow on some hardware."""

from collections.abc import Callable

import numpy as np

from simulacrum.fuser.ir.builder import SMALL_TABLE, Builder
from simulacrum.fuser.ir.intervals import contains, of_width
from simulacrum.fuser.ir.nodes import NUMPY_TYPES, Interval, Kind, Node, is_float

Rewrite = Callable[[Builder, Node], Node | None]

_LIMB = 21
_CHECKED_DIVIDENDS = 2**16
# Each float kind, with the width of the integers whose quotients it gives exactly.
_EXACT_DIVISIONS: tuple[tuple[Kind, int], ...] = (("f32", 24), ("f64", 31))


def remainder_in_limbs(build: Builder, node: Node) -> Node | None:
    """A 64-bit draw modulo a small constant, in 32-bit arithmetic."""
    if node.op != "rem" or not node.args[1].is_const or not 0 < node.args[1].attr <= 2 ** (30 - _LIMB):
        return None
    x, divisor = node.args
    if x.interval[0] < 0 or contains(of_width(32), x.interval):
        return None
    total = build.const(0, "int")
    for shift in range(0, 63, _LIMB):
        limb = build("and", build("shr", x, shift), 2**_LIMB - 1)
        total = build("add", total, build("mul", limb, 2**shift % divisor.attr))
    return build("rem", total, divisor)


def division_in_floats(build: Builder, node: Node) -> Node | None:
    """Vector units have no integer division. Below 2**24, a float quotient cannot round up to a whole number."""
    if node.op not in ("div", "rem") or node.args[1].is_const:
        return None
    for kind, bits in _EXACT_DIVISIONS:
        if all(contains(of_width(bits), arg.interval) for arg in node.args):
            a, b = node.args
            ratio = build("fdiv", build("convert", a, kind=kind), build("convert", b, kind=kind))
            largest = max(-a.interval[0], a.interval[1])
            quotient = build("convert", ratio, kind="int", attr=(-largest, largest))
            result = quotient if node.op == "div" else build("sub", a, build("mul", quotient, b))
            return build("min", build("max", result, node.interval[0]), node.interval[1])
    return None


def conversion_in_halves(build: Builder, node: Node) -> Node | None:
    """A 53-bit draw as a float64, from two 32-bit conversions: AVX2 has no wider one."""
    if (node.op, node.kind) != ("convert", "f64") or node.args[0].kind != "int":
        return None
    x = node.args[0]
    if contains(of_width(32), x.interval) or not contains(of_width(54), x.interval):
        return None
    top = build("shr", x, 26)
    bottom = build("and", x, 2**26 - 1)
    high = build("convert", top, kind="f64")
    low = build("convert", bottom, kind="f64")
    return build("add", build("mul", high, 2.0**26), low)


def reciprocal_parts(divisor: float, dividends: Interval, kind: str) -> tuple[float, ...]:
    """One or two factors whose products with x add up to exactly x / divisor, for every integer x here; or none."""
    if dividends[1] - dividends[0] > _CHECKED_DIVIDENDS:
        return ()
    number = NUMPY_TYPES[kind]
    x = np.arange(dividends[0], dividends[1] + 1).astype(number)
    with np.errstate(all="ignore"):
        expected = (x / number(divisor)).tobytes()
        inverse = np.float64(1) / divisor
        if (x * number(inverse)).tobytes() == expected:
            return (float(number(inverse)),)
        fraction, exponent = np.frexp(inverse)
        for bits in range(6, 24):
            head = np.ldexp(np.trunc(fraction * 2**bits), exponent - bits)
            if (x * number(head) + x * number(inverse - head)).tobytes() == expected:
                return float(number(head)), float(number(inverse - head))
    return ()


def division_as_products(build: Builder, node: Node) -> Node | None:
    """A small integer over a constant, as observations often have."""
    if node.op != "fdiv" or not node.args[1].is_const or node.args[0].op != "convert":
        return None
    x, divisor = node.args
    integer = x.args[0]
    factors = reciprocal_parts(divisor.attr, integer.interval, node.kind) if integer.kind == "int" else ()
    if not factors:
        return None
    products = [build("mul", x, factor) for factor in factors]
    return build("add", *products) if len(products) == 2 else products[0]


def _as_fixed_point(build: Builder, node: Node) -> tuple[Node, int] | None:
    """An integer and an exponent with `node` = integer * 2**exponent, and never -0, if that is plain to see."""
    if node.op == "convert" and node.args[0].kind == "int":
        return node.args[0], 0
    if node.op == "mul" and node.args[1].is_const and node.args[0].op == "convert":
        fraction, exponent = np.frexp(node.args[1].attr)
        inner = _as_fixed_point(build, node.args[0]) if fraction == 0.5 and abs(exponent) < 60 else None
        return None if inner is None else (inner[0], int(exponent) - 1)
    is_choice = node.op == "select" and node.args[1].is_const and node.args[2].is_const
    if not (is_choice or (node.op == "lookup" and len(node.attr) <= SMALL_TABLE)):
        return None
    values = [arg.attr for arg in node.args[1:]] if is_choice else node.attr.values.tolist()
    if not all(2.0**-40 < abs(value) < 2.0**31 or repr(value) == "0.0" for value in values):
        return None
    scale = max(value.as_integer_ratio()[1] for value in values)
    integers = [int(value * scale) for value in values]
    if max(map(abs, integers)) >= 2**31:
        return None
    if is_choice:
        return build("select", node.args[0], *(build.const(x, "int") for x in integers)), 1 - scale.bit_length()
    return build.lookup(np.array(integers), node.args[0], "int"), 1 - scale.bit_length()


def sum_in_integers(build: Builder, node: Node) -> Node | None:
    """A float sum that never rounds, such as of flags or of small tables, in narrower and cheaper integers."""
    if node.op != "add" or not is_float(node.kind):
        return None
    left = _as_fixed_point(build, node.args[0])
    right = _as_fixed_point(build, node.args[1])
    if left is None or right is None:
        return None
    a, a_exponent = left
    b, b_exponent = right
    exact = of_width(25 if node.kind == "f32" else 32)
    if abs(a_exponent - b_exponent) > 31 or not contains(exact, a.interval) or not contains(exact, b.interval):
        return None
    exponent = min(a_exponent, b_exponent)
    total = build("add", build("mul", a, 2 ** (a_exponent - exponent)), build("mul", b, 2 ** (b_exponent - exponent)))
    if not contains(exact, total.interval):
        return None
    return build("mul", build("convert", total, kind=node.kind), 2.0**exponent)


def comparison_off_zero(build: Builder, node: Node) -> Node | None:
    """x < 0 as x <= the float just below 0. Triton 3.6 turns `where(x < 0, x, 0)` into a min, which keeps a -0."""
    if node.op not in ("lt", "le") or not is_float(node.args[0].kind):
        return None
    a, b = node.args
    tiny = float(np.finfo(NUMPY_TYPES[a.kind]).smallest_subnormal) * (1 if node.op == "le" else -1)
    other = "le" if node.op == "lt" else "lt"
    if b.is_const and b.attr == 0:
        return build(other, a, tiny)
    return build(other, -tiny, b) if a.is_const and a.attr == 0 else None


def table_in_a_word(build: Builder, node: Node) -> Node | None:
    """A small table of small integers, as a shift of one constant."""
    if node.op != "lookup" or is_float(node.kind) or len(node.attr) > 31:
        return None
    values = node.attr.values.astype(np.int64).tolist()
    bits = (max(values) - min(values)).bit_length()
    if len(node.attr) * bits > 31:
        return None
    word = sum((value - min(values)) << (at * bits) for at, value in enumerate(values))
    entry = build("and", build("shr", word, build("mul", node.args[0], bits)), 2**bits - 1)
    if node.kind == "bool":
        return build("ne", entry, 0)
    return build("add", build("min", entry, max(values) - min(values)), min(values))


def table_as_selects(build: Builder, node: Node) -> Node | None:
    """A small table as a chain of selects, for hardware that cannot permute."""
    if node.op != "lookup" or len(node.attr) > SMALL_TABLE:
        return None
    result, *rest = (build.const(value, node.kind) for value in node.attr.values)
    for at, value in enumerate(rest, 1):
        result = build("select", build("eq", node.args[0], at), value, result)
    return result
