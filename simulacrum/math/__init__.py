"""Math functions that give the same bits in torch on any device, in NumPy, on Python floats and in kernels.

Each is defined once, from correctly rounded operations in a fixed order, and answers in the kind it was
given. Python numbers alone mean float64; beside a tensor or a NumPy value they take its dtype. Integer
tensors and NumPy integers become float32, except where a function says that integers stay integers.
Arguments broadcast against each other, and only `sum` and `cumsum` are not elementwise.

>>> from simulacrum import math
>>> math.sin(0.5) == math.sin(torch.tensor(0.5, dtype=torch.float64)).item()
True
>>> math.hypot(torch.tensor([3, 5]), torch.tensor([4, 12]))
tensor([ 5., 13.])

Scalar references call these. Torch rules need not, since `x.sin()` and the like already mean them there.

Start reading at `arithmetic`. `arrays` lets one definition serve torch and NumPy, `primitives` has the operators
that stock torch lacks, and `marks` tells the tracer which calls are ours.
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
