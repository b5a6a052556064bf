"""simulacrum.math: accuracy, special values, and the same bits for every kind of argument."""

import itertools
import math

import mpmath
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import simulacrum.math as sm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])

ULPS = {
    **dict.fromkeys(["sin", "cos", "acos", "atan", "atan2", "log", "log1p", "log2", "tanh", "hypot"], 2),
    **dict.fromkeys(["exp", "pow"], 2),
    **dict.fromkeys(["asin", "expm1", "log10", "sigmoid"], 3),
    "tan": 4,
}
EXACT = ["sqrt", "div", "fmod", "remainder", "floor_divide"]
BINARY = {"atan2", "hypot", "pow", "div", "fmod", "remainder", "floor_divide", "minimum", "maximum"}
ELEMENTWISE = [*ULPS, *EXACT, "minimum", "maximum"]
IN_NUMPY = {"div": np.divide, "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))}
IN_MPMATH = {
    "log2": lambda x: mpmath.log(x, 2),
    "pow": mpmath.power,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
}


def in_numpy(name, *arguments):
    with np.errstate(all="ignore"):
        return (IN_NUMPY.get(name) or getattr(np, name))(*arguments)


def assert_same_bits(got, expected):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got) & (got == got), np.signbit(expected) & (got == got))


def special_arguments(name, dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 2, 3, 2.5, 1000, 2**62, limits.max, np.inf]
    sizes = np.array([*sizes, np.nan], dtype)
    low_payload_nan = (np.array([np.inf], dtype).view(f"i{limits.bits // 8}") + 1).view(dtype)
    values = np.concatenate([sizes, -sizes, low_payload_nan if name in ULPS else sizes[:0]])
    return [grid.ravel() for grid in np.meshgrid(values, values)] if name in BINARY else [values]


def sample_arguments(name, dtype, count):
    """Ordinary points, points of every size, and the points where `name` is hardest."""
    rng, limits = np.random.default_rng(7), np.finfo(dtype)
    lowest, highest = math.log(limits.smallest_subnormal), math.log(limits.max) - 1e-4

    def between(low, high):
        return rng.uniform(low, high, count)

    def sized(low=lowest, high=highest):
        return np.exp(between(low, high)) * rng.choice([-1, 1], count)

    if name in ("sin", "cos", "tan"):
        # The listed multiples of pi/2 lie unusually close to a float32 or a float64.
        turns = np.concatenate([rng.integers(1, 667_000, count), [1, 2, 3, 29, 58, 161, 322, 204551, 409102]])
        columns = [[between(-7, 7), between(-(2**20), 2**20), sized(high=13), turns * (math.pi / 2)]]
    elif name in ("exp", "expm1", "sigmoid"):
        columns = [[between(-2, 2), between(lowest, highest), between(lowest, lowest + 20), sized(high=4)]]
    elif name in ("asin", "acos"):
        columns = [[between(-1, 1), sized(high=0), 1 - abs(sized(-36, 0))]]
    elif name == "pow":
        x = np.concatenate([abs(sized(lowest + 1)), between(0.6, 1.5), 1 + sized(-14, -1)]).astype(dtype)
        y = rng.uniform(lowest, highest, x.size) / np.log(x.astype(float))
        columns = [[x, between(-9, 9)], [y, between(-9, 9).round()]]
    elif name in BINARY:
        x = sized(high=highest - 2)
        columns = [[sized(), x * between(-3, 3), between(0.5, 0.56)], [sized(), x, between(0.99, 1.01)]]
    else:
        columns = [[between(-1, 3), sized(), sized(-10, 3), 1 + sized(-36, -1)]]
    return [np.concatenate(column).astype(dtype) for column in columns]


def ulp_errors(name, arguments):
    """Errors wherever the true value is finite. Elsewhere the result must equal NumPy's."""
    got, limits = getattr(sm, name)(*arguments), np.finfo(arguments[0].dtype)
    with np.errstate(all="ignore"):
        wide = in_numpy(name, *(x.astype(float) for x in arguments))
        rounded = wide.astype(got.dtype)
    finite = np.isfinite(rounded)
    assert_same_bits(got[~finite], rounded[~finite])
    got, wide = got[finite], wide[finite]
    exponents = np.frexp(np.maximum(abs(wide), limits.tiny))[1]
    ulps = np.ldexp(1.0, exponents - 1 - limits.nmant)
    if got.dtype == np.float32:
        return abs(got - wide) / ulps
    function = IN_MPMATH.get(name) or getattr(mpmath, name)
    with mpmath.workprec(100):
        truths = [function(*map(mpmath.mpf, point)) for point in np.stack(arguments, 1)[finite].tolist()]
        rows = zip(truths, got.tolist(), ulps.tolist(), strict=True)
        return np.array([float(abs(truth - value) / ulp) for truth, value, ulp in rows])


@each_dtype
@pytest.mark.parametrize("name", ULPS)
def test_accuracy(name, dtype):
    arguments = sample_arguments(name, dtype, 50_000 if dtype is np.float32 else 500)
    assert ulp_errors(name, arguments).max() < ULPS[name]


@each_dtype
@pytest.mark.parametrize("name", ULPS)
def test_special_values(name, dtype):
    arguments = special_arguments(name, dtype)
    if name in ("sin", "cos", "tan"):
        arguments = [x[~np.isfinite(x) | (abs(x) <= 2**20)] for x in arguments]
    got = getattr(sm, name)(*arguments)
    # C libraries treat a signalling NaN apart, so NumPy is given quiet ones.
    expected = in_numpy(name, *(np.where(np.isnan(x), dtype("nan"), x) for x in arguments))
    exact = ~np.isfinite(expected) | (expected == 0) | (abs(expected) == 1)
    assert_same_bits(got[exact], expected[exact])
    np.testing.assert_array_max_ulp(got[~exact], expected[~exact], 4)


@each_dtype
def test_huge_angles_stay_bounded(dtype):
    limits = np.finfo(dtype)
    x = np.append(np.exp2(np.linspace(20, limits.maxexp - 0.01, 50_000)), limits.max).astype(dtype)
    for function, angles in itertools.product((sm.sin, sm.cos), (x, -x)):
        assert (abs(function(angles)) <= 1).all()


@each_dtype
def test_logarithms_are_exact_at_powers_of_their_base(dtype):
    limits = np.finfo(dtype)
    twos = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    assert_same_bits(sm.log2(np.ldexp(dtype(1), twos)), twos.astype(dtype))
    tens = range(11 if dtype is np.float32 else 23)
    assert_same_bits(sm.log10(np.array([float(10**k) for k in tens], dtype)), np.array(tens, dtype))


def mixed_arguments(name, dtype):
    pairs = zip(special_arguments(name, dtype), sample_arguments(name, dtype, 100), strict=True)
    return [np.concatenate(pair) for pair in pairs]


@each_dtype
@pytest.mark.parametrize("name", EXACT)
def test_exact_functions_equal_numpy(name, dtype):
    arguments = mixed_arguments(name, dtype)
    assert_same_bits(getattr(sm, name)(*arguments), in_numpy(name, *arguments))


@each_dtype
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_kind_of_argument_gives_the_same_bits(name, dtype):
    function, arguments = getattr(sm, name), mixed_arguments(name, dtype)
    expected = function(*arguments)
    tensors = [torch.from_numpy(x) for x in arguments]
    assert_same_bits(function(*tensors), expected)
    assert_same_bits(function(*(x[::3] for x in tensors)), expected[::3])
    assert_same_bits(function(*(x[-1] for x in tensors)), expected[-1])

    scalars = list(map(function, *arguments))
    assert {type(x) for x in scalars} == {dtype}
    assert_same_bits(scalars, expected)
    if dtype is np.float64:
        general = ~np.isin(abs(arguments[-1]), [0.5, *range(65)]) if name == "pow" else slice(None)
        floats = list(map(function, *(x[general].tolist() for x in arguments)))
        assert {type(x) for x in floats} == {float}
        assert_same_bits(floats, expected[general])


class PortableOperationsOnly(TorchDispatchMode):
    """Fails on an operation whose bits could depend on the device, or that reads a value on the host."""

    ALLOWED = """
        add sub rsub mul div neg abs floor where eq ne lt le gt ge full full_like _to_copy view detach
        bitwise_and bitwise_or bitwise_xor bitwise_not __lshift__ __rshift__ permute select slice alias
        clone _unsafe_view
    """

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, result = operation.overloadpacket.__name__, operation(*args, **(kwargs or {}))
        assert operation.namespace == "simulacrum" or name in self.ALLOWED.split()
        if name == "div":
            assert args[0].dtype == args[1].dtype
        if name == "_to_copy":
            assert args[0].dtype != torch.int64 or result.dtype == torch.int32
            assert result.is_floating_point() or not args[0].is_floating_point()
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tensors_see_only_portable_operations(dtype):
    x = torch.ones(2, 9000, dtype=dtype)
    with PortableOperationsOnly():
        for name in ELEMENTWISE:
            for arguments in [(x, 0.3), (0.3, x)] if name in BINARY else [(x,)]:
                assert getattr(sm, name)(*arguments).dtype == dtype
        for result in sm.pow(x, -3), sm.pow(x, 0), sm.clamp(x, 0, 1), sm.sum(x), sm.cumsum(x, 0):
            assert result.dtype == dtype


def test_promotion():
    narrow, wide, whole = torch.ones(2), torch.ones(2, dtype=torch.float64), torch.ones(2, dtype=torch.int64)
    for x, y in itertools.product([narrow, wide, whole, narrow[0], wide[0], whole[0], whole > 0], repeat=2):
        assert sm.div(x, y).dtype == (x / y).dtype
        assert sm.maximum(x, y).dtype == torch.result_type(x, y)
    assert_same_bits(sm.div(1, np.float32(3)), np.float32(1 / 3))
    assert_same_bits(sm.div(np.float32(1), np.float64(3)), 1 / 3)
    assert_same_bits(sm.div(np.arange(5), 3), sm.div(torch.arange(5), 3))
    assert_same_bits(sm.minimum(narrow, -1e300), np.full(2, -np.inf, np.float32))
    assert_same_bits(sm.sqrt(2), math.sqrt(2))
    assert_same_bits(sm.clamp(whole * (2**60 + 1), 0, 2**61), np.full(2, 2**60 + 1))
    assert_same_bits(sm.clamp(0.5, 0, np.array([0.25, 1])), [0.25, 0.5])


@pytest.mark.parametrize("x", [torch.ones(1).half(), np.float16(1), np.ones(1), 1j, "1", [1.0], None])
def test_other_types_are_refused(x):
    with pytest.raises(TypeError, match=r"simulacrum\.math"):
        sm.atan2(x, torch.ones(1))


def test_extremes_follow_the_spec():
    values = [-math.inf, -1.0, -0.0, 0.0, 1.0, math.nan]
    for a, b in itertools.product(values, repeat=2):
        assert_same_bits(sm.min(a, b), b if b < a or math.isnan(b) else a)
        assert_same_bits(sm.max(a, b), b if b > a or math.isnan(b) else a)
        assert_same_bits(sm.clamp(a, low=b), sm.max(a, b))
        assert_same_bits(sm.clamp(a, high=b), sm.min(a, b))
        for high in values:
            assert_same_bits(sm.clamp(a, b, high), sm.min(sm.max(a, b), high))


@each_dtype
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_constant_powers_are_products(kind, dtype):
    x = np.random.default_rng(1).uniform(0.5, 2, 200).astype(dtype)
    square, one = x * x, np.ones_like(x)
    powers = {0: one, 1: x, 2: square, 3.0: x * square, 7: x * square * (square * square), 0.5: np.sqrt(x)}
    for y, expected in powers.items():
        assert_same_bits(sm.pow(kind(x), y), expected)
        assert_same_bits(sm.pow(kind(x), -y), one / expected)
    assert_same_bits(sm.pow(kind(x), 65), sm.pow(x, one * 65))


def running_sums(terms, dtype):
    return list(itertools.accumulate(terms, initial=dtype(0)))


@each_dtype
@pytest.mark.parametrize("count", [0, 1, 6, 4096, 4097, 8192, 13000])
def test_sums_add_in_order(count, dtype):
    x = np.random.default_rng(count).normal(size=(3, count)).astype(dtype)
    x[2] = -0.0
    blocks = [[running_sums(row[at : at + 4096], dtype)[-1] for at in range(0, count, 4096)] for row in x]
    totals = np.array([running_sums(row, dtype)[-1] for row in blocks])
    running = np.array([running_sums(row, dtype) for row in x])[:, 1:]
    for terms in x, torch.from_numpy(x):
        assert_same_bits(sm.sum(terms), totals)
        assert_same_bits(sm.sum(terms.T, dim=0), totals)
        assert_same_bits(sm.sum(terms[0]), totals[0])
        assert_same_bits(sm.cumsum(terms), running)
        assert_same_bits(sm.cumsum(terms.T, dim=0), running.T)
    if count:
        assert_same_bits([sm.sum(list(row)) for row in x], totals)
        assert_same_bits([sm.cumsum(list(row[:50])) for row in x], running[:, :50])


def test_sums_of_python_numbers_and_integers():
    assert_same_bits(sm.sum([]), 0.0)
    assert_same_bits(sm.sum([1e16, 1, -1e16]), 0.0)
    assert_same_bits(sm.cumsum((0.1, 0.2, 0.3)), [0.1, 0.1 + 0.2, 0.1 + 0.2 + 0.3])
    for flags in [True, True], [np.True_, np.True_], np.ones(2, bool), torch.ones(2, dtype=torch.bool):
        assert_same_bits(sm.sum(flags), 2)
        assert_same_bits(sm.cumsum(flags), [1, 2])
    for small in [np.int8(100)] * 2, np.full(2, 100, np.int8), torch.full((2,), 100, dtype=torch.int8):
        assert_same_bits(sm.sum(small), 200)
