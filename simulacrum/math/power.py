"""Powers: plain products for small constant exponents, and exp(y log x) for the rest."""

from math import inf, nan

from simulacrum.math.arithmetic import div, sqrt
from simulacrum.math.arrays import (
    Value,
    constant,
    evaluate,
    floor,
    from_bits,
    full_like,
    is_python_number,
    polynomial,
    to_bits,
    to_float,
    where,
    width,
    with_sign,
)
from simulacrum.math.coefficients import LOG_TAIL
from simulacrum.math.exponential import (
    EXP_RANGE,
    LOG_2_PARTS,
    exp,
    exp_of_sum,
    log,
    log_parts,
    with_log_limits,
)
from simulacrum.math.marks import hides_comparisons

LARGEST_UNROLLED_POWER = 64


def pow(x: Value, y: Value, /) -> Value:
    """x to the power y, with C99's special cases.

    Some exponents take a shorter way when they are Python numbers, and may then give other bits. A whole
    number up to 64 in size squares and multiplies from its lowest bit, so x**3 is x*(x*x); 0.5 is sqrt(x);
    and their negatives give 1 divided by that.
    """
    if is_python_number(y):
        if abs(y) == 0.5:
            return sqrt(x) if y > 0 else div(1.0, sqrt(x))
        if abs(y) <= LARGEST_UNROLLED_POWER and y == int(y):
            return evaluate(lambda base: _whole_power(base, int(y)), x)
    return evaluate(_general_power, x, y)


def _whole_power(x: Value, count: int) -> Value:
    if count < 0:
        return constant(1.0, x) / _whole_power(x, -count)
    if count == 0:
        return full_like(x, 1.0)
    if count == 1:
        return x * 1.0  # A new array, since the caller may write to it.
    product, square = None, x
    for bit in range(count.bit_length()):
        if bit:
            square = square * square
        if count >> bit & 1:
            product = square if product is None else product * square
    return product


@hides_comparisons
def _general_power(x: Value, y: Value) -> Value:
    size = abs(x)
    if width(x) == 32:  # float64 has enough spare bits to absorb the logarithm's error.
        exponent = to_float(y, 64) * log(to_float(size, 64))
        power = to_float(exp(exponent), 32)
    else:
        power = _wide_power(size, y)
    power = where((y == 0.0) | (size == 1.0), 1.0, power)
    whole, half = floor(y) == y, y * 0.5
    power = where(whole & (floor(half) != half), with_sign(power, x), power)
    return where((x < 0.0) & (x > -inf) & ~whole, nan, power)


def _leading(x: Value, count: int) -> Value:
    """A float64 cut to `count` significant bits. Products of such are exact while they fit in 53."""
    return from_bits(to_bits(x) & -(1 << (53 - count)))


def _add_exactly(large: Value, small: Value) -> tuple[Value, Value]:
    """The rounded sum, and what rounding lost."""
    total = large + small
    return total, small - (total - large)


def _wide_log(x: Value) -> tuple[Value, Value]:
    """log x to about 64 bits, as a 26-bit head and a tail. exp magnifies its error up to 745 times."""
    exponent, fraction = log_parts(x)

    # log(1 + f) = 2s + (2/3)s**3 + ... for s = f / (2 + f). The head of s is short enough to cube exactly.
    divisor = fraction + 2.0
    head = _leading(fraction / divisor, 17)
    twice, fraction_head = head * 2.0, _leading(fraction, 36)
    tail = (((fraction - twice) - head * fraction_head) - head * (fraction - fraction_head)) / divisor
    ratio = head + tail
    square, head_square = ratio * ratio, head * head

    head_cube = head_square * head
    cubic = _leading(head_cube * (2 / 3), 51)
    cube_tail = tail * (square + ratio * head + head_square)
    cubic_tail = ((head_cube - cubic * 1.5) + cube_tail) * (2 / 3)
    higher = (head_cube + cube_tail) * square * polynomial(square, LOG_TAIL)

    high, low = LOG_2_PARTS[64]
    total, first_loss = _add_exactly(exponent * high, twice)
    total, second_loss = _add_exactly(total, cubic)
    rest = (((first_loss + second_loss) + exponent * low) + (tail * 2.0 + cubic_tail)) + higher
    log_head = _leading(total + rest, 26)
    return with_log_limits(x, log_head), (total - log_head) + rest


def _wide_power(x: Value, y: Value) -> Value:
    log_head, log_tail = _wide_log(x)
    y_head = _leading(y, 27)
    rough = y * log_head
    # Past exp's range only the sign matters, and the parts might be infinities that cancel.
    inside = abs(rough) < -EXP_RANGE[64][0]
    tail = (y - y_head) * log_head + y * log_tail
    return exp_of_sum(where(inside, y_head * log_head, rough), where(inside, tail, 0.0))
