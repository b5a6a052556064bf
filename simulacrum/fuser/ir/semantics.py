"""What each pure operation means, on NumPy arrays. Constant folding and table building both use this."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simulacrum.fuser.ir.nodes import NUMPY_TYPES
from simulacrum.math.primitives import splitmix


def _truncated_quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


# The tracer guarantees what is left open here: no zero or overflowing integer division, shift counts in
# 0..63, and floats that fit the integer they are converted to.
MEANINGS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _truncated_quotient,
    "rem": np.fmod,
    "fdiv": np.divide,
    "fmod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "min": np.minimum,  # Integers only, as is max.
    "max": np.maximum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "not": np.logical_not,
    "neg": np.negative,  # Floats only, as is abs.
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "mix": splitmix,
    "select": np.where,
}


def evaluate(op: str, kind: str, attr: Any, args: Sequence[np.ndarray]) -> np.ndarray:
    with np.errstate(all="ignore"):
        if op == "convert":
            return args[0].astype(NUMPY_TYPES[kind])
        if op == "wrap":
            return args[0].astype(f"int{attr}").astype(np.int64)
        if op == "to_bits":
            return args[0].view(f"int{attr}").astype(np.int64)
        if op == "from_bits":
            return args[0].astype(f"int{attr}").view(NUMPY_TYPES[kind])
        if op == "lookup":
            return attr.values.take(args[0], mode="clip")
        return MEANINGS[op](*args)
