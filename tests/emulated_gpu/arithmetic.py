"""What each PTX instruction that only computes does, for all threads at once.

Each function takes the instruction and `read(operand, type)`, and returns the value of the first operand.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from .ptx import GpuFault, Instruction, Operand, bits_of, dtype_of

Read = Callable[[Operand, str], np.ndarray]
Meaning = Callable[[Instruction, Read], np.ndarray]

_INEXACT_MODIFIERS = frozenset({"approx", "ftz", "full", "rz", "rm", "rp", "f32x2"})
_CANONICAL_NAN = np.uint32(0x7FFFFFFF).view(np.float32)
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


def meaning_of(instruction: Instruction) -> Meaning:
    opcode, modifiers = instruction.opcode, instruction.modifiers
    is_float = any(type[0] == "f" for type in instruction.types)
    if _INEXACT_MODIFIERS.intersection(modifiers) or (is_float and opcode in ("fma", "mad")):
        raise GpuFault(f"inexact instruction {instruction}")
    if opcode in ELEMENTWISE and modifiers[-1] in ("s16x2", "u16x2"):
        return _on_pairs
    meaning = (_FLOAT_MEANINGS if is_float else _INTEGER_MEANINGS).get(opcode) or _MEANINGS.get(opcode)
    if meaning is None or not instruction.types or {"cc", "sat"}.intersection(modifiers):
        raise NotImplementedError(f"the emulated GPU lacks {instruction}; add it to {__file__}")
    return meaning


def _sources(instruction: Instruction, read: Read) -> list[np.ndarray]:
    return [read(operand, instruction.types[0]) for operand in instruction.operands[1:]]


def _elementwise(instruction: Instruction, read: Read) -> np.ndarray:
    result = ELEMENTWISE[instruction.opcode](*_sources(instruction, read))
    return np.maximum(result, 0) if "relu" in instruction.modifiers else result


def _on_pairs(instruction: Instruction, read: Read) -> np.ndarray:
    words = np.broadcast_arrays(*(read(operand, "b32") for operand in instruction.operands[1:]))
    halves = [np.ascontiguousarray(word).view(dtype_of(instruction.modifiers[-1][:3])) for word in words]
    result = ELEMENTWISE[instruction.opcode](*halves)
    return (np.maximum(result, 0) if "relu" in instruction.modifiers else result).view(np.uint32)


def _float_arithmetic(instruction: Instruction, read: Read) -> np.ndarray:
    result = ELEMENTWISE[instruction.opcode](*_sources(instruction, read))
    return np.where(np.isnan(result), _CANONICAL_NAN, result) if result.itemsize == 4 else result


def _float_extreme(instruction: Instruction, read: Read) -> np.ndarray:
    """A NaN is dropped unless the modifier says otherwise, and -0 is below +0."""
    is_min = instruction.opcode == "min"
    ignoring_nan = np.fmin if is_min else np.fmax
    pick = ELEMENTWISE[instruction.opcode] if "NaN" in instruction.modifiers else ignoring_nan

    def of_two(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(a == b, np.where(np.signbit(a) == is_min, a, b), pick(a, b))

    return reduce(of_two, _sources(instruction, read))


def _copy_sign(instruction: Instruction, read: Read) -> np.ndarray:
    sign, magnitude = _sources(instruction, read)
    return np.copysign(magnitude, sign)


def _multiply(instruction: Instruction, read: Read) -> np.ndarray:
    type = instruction.types[0]
    a, b = read(instruction.operands[1], type), read(instruction.operands[2], type)
    if "wide" in instruction.modifiers:
        type = f"{type[0]}{2 * bits_of(type)}"
        product = a.astype(dtype_of(type)) * b
    else:
        product = _high_product(a, b) if "hi" in instruction.modifiers else a * b
    return product + read(instruction.operands[3], type) if instruction.opcode == "mad" else product


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.itemsize < 8:
        return ((a.astype(f"{a.dtype.kind}8") * b) >> (8 * a.itemsize)).astype(a.dtype)
    x, y, low = a.view(np.uint64), b.view(np.uint64), np.uint64(2**32 - 1)
    first_cross = (x >> 32) * (y & low) + (((x & low) * (y & low)) >> 32)
    second_cross = (x & low) * (y >> 32) + (first_cross & low)
    high = (x >> 32) * (y >> 32) + (first_cross >> 32) + (second_cross >> 32)
    return high if a.dtype.kind == "u" else (high - y * (a < 0) - x * (b < 0)).view(np.int64)


def _divide(instruction: Instruction, read: Read) -> np.ndarray:
    """Toward zero. A zero divisor gives all ones."""
    a, b = _sources(instruction, read)
    remainder = np.fmod(a, b)
    result = remainder if instruction.opcode == "rem" else (a - remainder) // b
    return np.where(b == 0, ~np.zeros_like(result), result)


def _shift(instruction: Instruction, read: Read) -> np.ndarray:
    """NumPy saturates a long shift, as PTX does."""
    value = read(instruction.operands[1], instruction.types[0])
    count = np.minimum(read(instruction.operands[2], "u32"), 64).astype(value.dtype)
    return value << count if instruction.opcode == "shl" else value >> count


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high.astype(np.uint64) << 32) | low


def _funnel_shift(instruction: Instruction, read: Read) -> np.ndarray:
    low, high, count = _sources(instruction, read)
    count = count & 31 if "wrap" in instruction.modifiers else np.minimum(count, 32)
    both = _joined(low, high)
    return (both << count) >> 32 if "l" in instruction.modifiers else both >> count


def _extract_bits(instruction: Instruction, read: Read) -> np.ndarray:
    value = read(instruction.operands[1], instruction.types[0])
    start, count = (np.minimum(read(x, "u32") & 255, 64).astype(value.dtype) for x in instruction.operands[2:])
    spare = 8 * value.itemsize - np.minimum(count, 8 * value.itemsize)
    return np.where(count == 0, 0, ((value >> start) << spare) >> spare)


def _insert_bits(instruction: Instruction, read: Read) -> np.ndarray:
    field, word = (read(x, instruction.types[0]) for x in instruction.operands[1:3])
    start, count = ((read(x, "u32") & 255).astype(word.dtype) for x in instruction.operands[3:])
    mask = ((np.ones_like(count) << count) - 1) << start
    return (word & ~mask) | ((field << start) & mask)


def _permute_bytes(instruction: Instruction, read: Read) -> np.ndarray:
    """Each nibble of the selector picks one of eight bytes. Its top bit asks for that byte's sign instead."""
    if instruction.modifiers != ("b32",):
        raise NotImplementedError(f"the emulated GPU lacks {instruction}")
    low, high, selector = _sources(instruction, read)
    both, result = _joined(low, high), np.zeros(1, np.uint64)
    for position in range(4):
        nibble = selector >> (4 * position)
        byte = (both >> (8 * (nibble & 7))) & 255
        result = result | (np.where(nibble & 8, (byte >> 7) * 255, byte) << (8 * position))
    return result


def _count_bits(instruction: Instruction, read: Read) -> np.ndarray:
    return np.bitwise_count(*_sources(instruction, read))


def _count_leading_zeros(instruction: Instruction, read: Read) -> np.ndarray:
    (value,) = _sources(instruction, read)
    for shift in (1, 2, 4, 8, 16, 32):
        value = value | (value >> shift)
    return 8 * value.itemsize - np.bitwise_count(value)


def _select(instruction: Instruction, read: Read) -> np.ndarray:
    _, chosen, otherwise, condition = instruction.operands
    type = instruction.types[0]
    return np.where(read(condition, "pred"), read(chosen, type), read(otherwise, type))


def _compare(instruction: Instruction, read: Read) -> np.ndarray:
    return _COMPARISONS[instruction.modifiers[0]](*_sources(instruction, read))


def _compare_floats(instruction: Instruction, read: Read) -> np.ndarray:
    """With a NaN, only the comparisons that end in "u" hold."""
    a, b = _sources(instruction, read)
    comparison, unordered = instruction.modifiers[0], np.isnan(a) | np.isnan(b)
    if comparison in ("nan", "num"):
        return unordered if comparison == "nan" else ~unordered
    return np.where(unordered, comparison.endswith("u"), _COMPARISONS[comparison[:2]](a, b))


def _convert(instruction: Instruction, read: Read) -> np.ndarray:
    target, origin = instruction.types
    value = read(instruction.operands[1], origin)
    if instruction.modifiers[0] in _ROUNDINGS:
        value = _ROUNDINGS[instruction.modifiers[0]](value)
    if origin[0] != "f" or target[0] == "f":
        return value.astype(dtype_of(target))
    limits = np.iinfo(dtype_of(target))
    result = value.astype(dtype_of(target))
    result[value >= float(limits.max + 1)] = limits.max
    result[value <= float(limits.min)] = limits.min
    result[np.isnan(value)] = limits.min if 64 in (bits_of(target), bits_of(origin)) else 0
    return result


def _move(instruction: Instruction, read: Read) -> np.ndarray:
    """Several sources in braces are packed, the first in the lowest bits."""
    type, source = instruction.types[0], instruction.operands[1]
    if isinstance(source, str):
        return read(source, type)
    width, word = bits_of(type) // len(source), dtype_of(f"b{bits_of(type)}")
    parts = (read(part, f"b{width}").astype(word) << (width * at) for at, part in enumerate(source))
    return reduce(np.bitwise_or, parts)


_FLOAT_MEANINGS: dict[str, Meaning] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "rcp", "sqrt", "neg", "abs"), _float_arithmetic),
    "min": _float_extreme,
    "max": _float_extreme,
    "copysign": _copy_sign,
    "setp": _compare_floats,
}
_INTEGER_MEANINGS: dict[str, Meaning] = {
    **dict.fromkeys(("add", "sub", "neg", "abs", "min", "max", "and", "or", "xor", "not"), _elementwise),
    "mul": _multiply,
    "mad": _multiply,
    "div": _divide,
    "rem": _divide,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract_bits,
    "bfi": _insert_bits,
    "prmt": _permute_bytes,
    "popc": _count_bits,
    "clz": _count_leading_zeros,
    "setp": _compare,
}
_MEANINGS: dict[str, Meaning] = {"selp": _select, "cvt": _convert, "mov": _move, "cvta": _move}
