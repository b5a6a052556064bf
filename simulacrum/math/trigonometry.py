"""Circular functions and their inverses.

sin, cos and tan keep their stated accuracy for |x| <= 2**26 in float32 and |x| <= 2**20 in float64. Further
out, the angle that they see is off by up to a float64 ulp of x, so past 2**51 it means nothing; sin and cos
still lie within [-1, 1].
"""

from math import pi

from simulacrum.math.arithmetic import sqrt
from simulacrum.math.arrays import (
    ROUNDER,
    Value,
    constant,
    elementwise,
    flip_sign,
    low_word,
    polynomial,
    to_bits,
    to_float,
    where,
    width,
    with_sign,
)
from simulacrum.math.coefficients import ARCSINE, ARCTANGENT, COSINE, SINE

# pi/2 as a sum of float64 parts. All but the last are short (27 and 33 bits), so that their products with a
# count of quarter turns are exact.
_QUARTER_TURN_PARTS = {
    32: (1.570796325802803, 9.920935796805404e-10),
    64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}
# pi/2 as the float below it and what that leaves.
_QUARTER_TURN = {
    32: (1.570796251296997, 7.549790126404332e-08),
    64: (1.5707963267948966, 6.123233995736766e-17),
}


def _reduce(x: Value) -> tuple[Value, Value]:
    """x less the nearest multiple of pi/2, and an int32 whose low bits count the quarter turns."""
    bits = width(x)
    parts = _QUARTER_TURN_PARTS[bits]
    # Next to a multiple of pi/2 some 50 bits cancel. In float32 that would take far more operations.
    wide = to_float(x, 64)
    shifted = wide * (2 / pi) + ROUNDER[64]
    turns = shifted - ROUNDER[64]
    first, second = wide - turns * parts[0], turns * parts[1]
    rest = first - second
    if bits == 32:
        rest = to_float(rest, 32)
    else:
        lost = second - (first - rest)
        rest = (rest - (lost + turns * parts[2])) - turns * parts[3]
    # Only a huge x, of which no digits are left, gives a rest above 1.
    return where(abs(rest) > 1.0, 0.0, rest), low_word(to_bits(shifted))


def _sine_and_cosine(x: Value) -> tuple[Value, Value, Value]:
    """The sine and cosine of x up to their signs, and the quarter turns that settle those."""
    rest, turns = _reduce(x)
    square = rest * rest
    # Adding 0 makes the correction -0 for either zero, and adding -0 keeps the sign of `rest`.
    sine = rest + (rest * square + 0.0) * polynomial(square, SINE[width(x)])
    cosine = square * polynomial(square, COSINE[width(x)]) + 1.0
    even = (turns & 1) == 0
    return where(even, sine, cosine), where(even, cosine, sine), turns


def _negate_if_bit_set(x: Value, integers: Value, bit: int) -> Value:
    if width(x) == 32:
        return flip_sign(x, integers << (31 - bit))
    return where((integers & (1 << bit)) == 0, x, -x)


@elementwise
def sin(x: Value, /) -> Value:
    """The sine of x radians."""
    sine, _, turns = _sine_and_cosine(x)
    return _negate_if_bit_set(sine, turns, 1)


@elementwise
def cos(x: Value, /) -> Value:
    """The cosine of x radians."""
    _, cosine, turns = _sine_and_cosine(x)
    return _negate_if_bit_set(cosine, turns + 1, 1)


@elementwise
def tan(x: Value, /) -> Value:
    """The tangent of x radians."""
    sine, cosine, turns = _sine_and_cosine(x)
    return _negate_if_bit_set(sine / cosine, turns, 0)


def _add_quarter_turns(turns: Value, head: Value, tail: Value) -> Value:
    """turns * pi/2 + head + tail, with the small terms added first."""
    high, low = _QUARTER_TURN[width(head)]
    return (turns * high + head) + (turns * low + tail)


def _turns_plus_arctangent(turns: Value, ratio: Value) -> Value:
    square = ratio * ratio
    return _add_quarter_turns(turns, ratio, ratio * square * polynomial(square, ARCTANGENT[width(ratio)]))


@elementwise
def atan(x: Value, /) -> Value:
    """The angle in [-pi/2, pi/2] whose tangent is x."""
    size = abs(x)
    steep = size > 1.0
    ratio = where(steep, constant(-1.0, x) / size, size)
    return with_sign(_turns_plus_arctangent(to_float(steep, width(x)), ratio), x)


@elementwise
def atan2(y: Value, x: Value, /) -> Value:
    """The angle in [-pi, pi] of the point (x, y), with C's answers at zeros and infinities."""
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = where(steep, -x, rise) / where(steep, rise, x)
    # 0/0 counts as 0, and inf/inf as 1.
    ratio = where(rise == run, with_sign(to_float(rise != 0.0, width(x)), x), ratio)
    turns = where(steep, 1.0, where(to_bits(x) < 0, 2.0, constant(0.0, x)))
    return with_sign(_turns_plus_arctangent(turns, ratio), y)


def _arcsine_parts(x: Value) -> tuple[Value, Value, Value]:
    """Whether |x| > 1/2, and an angle in two parts: acos |x| if so, and otherwise asin |x|."""
    size = abs(x)
    outer = size > 0.5
    square = where(outer, 0.5 - size * 0.5, size * size)
    head = where(outer, sqrt(square) * 2.0, size)
    return outer, head, head * square * polynomial(square, ARCSINE[width(x)])


@elementwise
def asin(x: Value, /) -> Value:
    """The angle in [-pi/2, pi/2] whose sine is x. NaN if |x| > 1."""
    outer, head, tail = _arcsine_parts(x)
    high, low = _QUARTER_TURN[width(x)]
    return with_sign(where(outer, (high - head) + (low - tail), head + tail), x)


@elementwise
def acos(x: Value, /) -> Value:
    """The angle in [0, pi] whose cosine is x. NaN if |x| > 1."""
    outer, head, tail = _arcsine_parts(x)
    turns = where(outer, where(x < 0.0, 2.0, constant(0.0, x)), 1.0)
    sign = to_bits(where(outer, x, -x))
    return _add_quarter_turns(turns, flip_sign(head, sign), flip_sign(tail, sign))
