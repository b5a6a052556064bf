"""Checks for the numbers that users pass as settings."""

import math
import numbers
import operator

import numpy as np


def whole_number(value: object, name: str, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if not low <= number <= high:
        limit = f"at least {low}" if number < low else f"at most {high}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return number


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def positive_number(value: object, name: str) -> float:
    number = real_number(value, name)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return number


def real_number(
    value: object, name: str, dtype: type = np.float64, low: float = -math.inf, high: float = math.inf
) -> float:
    """`value` rounded to `dtype`."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    with np.errstate(over="ignore"):
        rounded = math.inf if isinstance(value, int) and value.bit_length() > 1023 else float(dtype(value))
    if not math.isfinite(rounded):
        raise ValueError(f"{name} must be finite as a {dtype.__name__}, got {value}")
    if not low <= rounded <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return rounded
