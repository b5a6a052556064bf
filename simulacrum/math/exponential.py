"""Exponentials, logarithms and the squashing functions made from them."""

from math import inf, nan

from simulacrum.math.arrays import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    ROUNDER,
    Value,
    constant,
    elementwise,
    floor,
    from_bits,
    low_word,
    polynomial,
    to_bits,
    to_float,
    where,
    width,
    with_sign,
)
from simulacrum.math.coefficients import EXPM1, LOG, TANH

_LOG_2 = 0.6931471805599453
_LOG2_E = 1.4426950408889634
_LOG10_E = 0.4342944819032518
# Each as two parts, the first short enough (16 and 42 bits) that its product with any exponent is exact.
LOG_2_PARTS = {
    32: (0.693145751953125, 1.428606765330187e-06),
    64: (0.6931471805598903, 5.497923018708371e-14),
}
_LOG10_2_PARTS = {
    32: (0.301025390625, 4.605039066518657e-06),
    64: (0.30102999566395283, 2.8363394551044964e-14),
}
# exp is 0 from the first of these down, and infinite from the second up.
EXP_RANGE = {32: (-104.0, 89.0), 64: (-746.0, 710.0)}
# From here up, tanh x and -expm1(-2x) round to 1.
_SATURATION = 20.0
_ROOT_HALF_BITS = {32: 0x3F3504F3, 64: 0x3FE6A09E667F3BCD}


def _limit(x: Value, low: float, high: float) -> Value:
    return where(x < low, low, where(x > high, high, x))


def _exp_parts(x: Value, bias: int, tail: Value = None) -> tuple[Value, Value]:
    """q with exp(x + tail) = (1 + q) * 2**k, and integers whose low bits hold k + bias."""
    bits = width(x)
    high, low = LOG_2_PARTS[bits]
    shifted = x * _LOG2_E + (ROUNDER[bits] + bias)
    doublings = shifted - (ROUNDER[bits] + bias)
    rest = (x - doublings * high) - (doublings * low if tail is None else doublings * low - tail)
    return rest + rest * rest * polynomial(rest, EXPM1[bits]), to_bits(shifted)


def _power_of_two(biased_exponent: Value) -> Value:
    return from_bits(biased_exponent << FRACTION_BITS[width(biased_exponent)])


def exp_of_sum(x: Value, tail: Value = None) -> Value:
    """exp(x + tail), for a tail below 2**-14."""
    bits = width(x)
    excess, exponent = _exp_parts(_limit(x, *EXP_RANGE[bits]), 2 * EXPONENT_BIAS[bits], tail)
    # 2**k may be out of range where the result is not, so it comes as two factors.
    half = exponent >> 1
    return (excess + 1.0) * _power_of_two(half) * _power_of_two(exponent - half)


@elementwise
def exp(x: Value, /) -> Value:
    """e to the power x."""
    return exp_of_sum(x)


@elementwise
def expm1(x: Value, /) -> Value:
    """exp(x) - 1, accurate near 0."""
    bits = width(x)
    excess, exponent = _exp_parts(_limit(x, -2 * _SATURATION, EXP_RANGE[bits][1]), EXPONENT_BIAS[bits] - 1)
    # Working at half size keeps 2**k finite, but would cost a subnormal x its last bit.
    half_scale = _power_of_two(exponent)
    return where(abs(x) < 2.0**-60, x, (excess * half_scale + (half_scale - 0.5)) * 2.0)


@elementwise
def sigmoid(x: Value, /) -> Value:
    """1 / (1 + exp(-x))."""
    small = exp_of_sum(-abs(x))
    return where(x < 0.0, small, 1.0) / (small + 1.0)


@elementwise
def tanh(x: Value, /) -> Value:
    """The hyperbolic tangent."""
    bits = width(x)
    size = abs(x)
    size = where(size > _SATURATION, _SATURATION, size)
    # With size = k log 2 + r and t = tanh r, the result is 1 - 2(1 - t) / (4**k (1 + t) + (1 - t)).
    # That flattens as fast as the error in k log 2 grows, so log 2 needs no second part.
    doublings = floor(size * _LOG2_E)
    rest = size - doublings * _LOG_2
    square = rest * rest
    near = rest + rest * square * polynomial(square, TANH[bits])
    exponent = to_bits(doublings + (ROUNDER[bits] + EXPONENT_BIAS[bits] // 2))
    half_scale = from_bits(exponent << (FRACTION_BITS[bits] + 1))
    gap = 1.0 - near
    far = 1.0 - gap / (half_scale * (near + 1.0) + gap * 0.5)
    return with_sign(where(doublings == 0.0, near, far), x)


def log_parts(x: Value) -> tuple[Value, Value]:
    """Floats k and f with x = (1 + f) * 2**k, and 1 + f within a factor sqrt 2 of 1, for finite x > 0."""
    bits = width(x)
    fraction_bits, root_half = FRACTION_BITS[bits], _ROOT_HALF_BITS[bits]
    subnormal = x < 2.0 ** (1 - EXPONENT_BIAS[bits])
    offset = to_bits(where(subnormal, x * 2.0**fraction_bits, x)) - root_half
    exponent = to_float(low_word(offset >> fraction_bits), bits)
    mantissa = from_bits((offset & (2**fraction_bits - 1)) + root_half)
    return where(subnormal, exponent - fraction_bits, exponent), mantissa - 1.0


def with_log_limits(x: Value, logarithm: Value) -> Value:
    """`logarithm` where x is positive and finite, and elsewhere what any logarithm of x is."""
    outside = where(x == 0.0, -inf, constant(nan, x))
    return where(x > 0.0, where(x == inf, x, logarithm), outside)


def _log_shortfall(fraction: Value) -> Value:
    """f - log(1 + f). Leaving f itself exact keeps the division's rounding out of the leading term."""
    ratio = fraction / (fraction + 2.0)
    square = ratio * ratio
    return ratio * (fraction - square * polynomial(square, LOG[width(fraction)]))


def _log_of_sum(x: Value, relative_tail: Value = None) -> Value:
    high, low = LOG_2_PARTS[width(x)]
    exponent, fraction = log_parts(x)
    small = exponent * low if relative_tail is None else exponent * low + relative_tail
    return with_log_limits(x, exponent * high + (fraction - (_log_shortfall(fraction) - small)))


@elementwise
def log(x: Value, /) -> Value:
    """The natural logarithm: -inf at either zero, and NaN below."""
    return _log_of_sum(x)


@elementwise
def log1p(x: Value, /) -> Value:
    """log(1 + x), accurate near 0."""
    total = x + 1.0
    return where(total == 1.0, x, _log_of_sum(total, (x - (total - 1.0)) / total))


@elementwise
def log2(x: Value, /) -> Value:
    """The logarithm to base 2, exact at powers of two."""
    exponent, fraction = log_parts(x)
    return with_log_limits(x, exponent + (fraction - _log_shortfall(fraction)) * _LOG2_E)


@elementwise
def log10(x: Value, /) -> Value:
    """The logarithm to base 10, exact at the powers of ten that the dtype holds exactly."""
    high, low = _LOG10_2_PARTS[width(x)]
    exponent, fraction = log_parts(x)
    small = (fraction - _log_shortfall(fraction)) * _LOG10_E + exponent * low
    return with_log_limits(x, exponent * high + small)
