"""Math functions that give the same bits in torch on any device, in NumPy, on Python floats and in kernels.

Each is defined once, from correctly rounded operations in a fixed order, and answers in the kind it was
given. Python numbers alone mean float64; beside a tensor or a NumPy value they take its dtype. Integer
tensors and NumPy integers become float32, except where a function says that integers stay integers.
"""

from simulacrum.math.arithmetic import (
    clamp,
    cumsum,
    div,
    floor_divide,
    fmod,
    hypot,
    maximum,
    minimum,
    remainder,
    sqrt,
    sum,
)
from simulacrum.math.exponential import exp, expm1, log, log1p, log2, log10, sigmoid, tanh
from simulacrum.math.power import pow
from simulacrum.math.trigonometry import acos, asin, atan, atan2, cos, sin, tan

min = minimum
max = maximum

__all__ = [
    "acos",
    "asin",
    "atan",
    "atan2",
    "clamp",
    "cos",
    "cumsum",
    "div",
    "exp",
    "expm1",
    "floor_divide",
    "fmod",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "max",
    "maximum",
    "min",
    "minimum",
    "pow",
    "remainder",
    "sigmoid",
    "sin",
    "sqrt",
    "sum",
    "tan",
    "tanh",
]
