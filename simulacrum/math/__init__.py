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

min = minimum
max = maximum

__all__ = [
    "clamp",
    "cumsum",
    "div",
    "floor_divide",
    "fmod",
    "hypot",
    "max",
    "maximum",
    "min",
    "minimum",
    "remainder",
    "sqrt",
    "sum",
]
