"""One step of a GRU or an LSTM cell and its derivative, on a vector of hidden units, with torch's formulas."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ..cpu.code import vector_literal, vector_type
from .mlp import MatrixEmitter

# tanh(x) is x * P(x^2) / Q(x^2) to float32's precision, up to where it rounds to 1. The coefficients are Eigen's.
_TANH_LIMIT = 7.90531110763549805
_TANH_NUMERATOR = (
    -2.76076847742355e-16,
    2.00018790482477e-13,
    -8.60467152213735e-11,
    5.12229709037114e-08,
    1.48572235717979e-05,
    6.37261928875436e-04,
    4.89352455891786e-03,
)
_TANH_DENOMINATOR = (1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03)

Vectors = Sequence[str]  # Names of LLVM values.


class VectorMath(MatrixEmitter):
    def constant(self, value: float) -> str:
        return vector_literal([float(np.float32(value))] * self.lanes, "f32")

    def add(self, a: str, b: str) -> str:
        return self.code(f"fadd {self.vector} {a}, {b}")

    def subtract(self, a: str, b: str) -> str:
        return self.code(f"fsub {self.vector} {a}, {b}")

    def multiply(self, *factors: str) -> str:
        return functools.reduce(lambda a, b: self.code(f"fmul {self.vector} {a}, {b}"), factors)

    def tanh(self, x: str) -> str:
        flags = vector_type("i1", self.lanes)
        for comparison, limit in (("ogt", self.constant(_TANH_LIMIT)), ("olt", self.constant(-_TANH_LIMIT))):
            is_beyond = self.code(f"fcmp {comparison} {self.vector} {x}, {limit}")
            x = self.code(f"select {flags} {is_beyond}, {self.vector} {limit}, {self.vector} {x}")
        square = self.multiply(x, x)
        numerator, denominator = (
            functools.reduce(lambda total, term: self.multiply_add(total, square, term), map(self.constant, terms))
            for terms in (_TANH_NUMERATOR, _TANH_DENOMINATOR)
        )
        return self.code(f"fdiv {self.vector} {self.multiply(x, numerator)}, {denominator}")

    def sigmoid(self, x: str) -> str:
        half = self.constant(0.5)
        return self.multiply_add(self.tanh(self.multiply(x, half)), half, half)


class Cell(ABC):
    gates: int
    states: int  # The first is the cell's output, and the one that its gates read.
    saved: int  # How many values a step keeps for its derivative, besides the states that it was given.

    @abstractmethod
    def forward(self, v: VectorMath, from_input: Vectors, from_state: Vectors, old: Vectors) -> tuple[Vectors, Vectors]:
        """From both shares of each gate and the old states, the new states and what to save."""

    @abstractmethod
    def backward(self, v: VectorMath, saved: Vectors, old: Vectors, d_new: Vectors) -> tuple[Vectors, Vectors, Vectors]:
        """The gradients of both shares of each gate, and those of the old states by any way but the gates."""


class GRU(Cell):
    gates = 3
    states = 1
    saved = 4

    def forward(self, v: VectorMath, from_input: Vectors, from_state: Vectors, old: Vectors) -> tuple[Vectors, Vectors]:
        reset = v.sigmoid(v.add(from_input[0], from_state[0]))
        update = v.sigmoid(v.add(from_input[1], from_state[1]))
        candidate = v.tanh(v.multiply_add(reset, from_state[2], from_input[2]))
        new = v.multiply_add(update, v.subtract(old[0], candidate), candidate)
        return [new], [reset, update, candidate, from_state[2]]

    def backward(self, v: VectorMath, saved: Vectors, old: Vectors, d_new: Vectors) -> tuple[Vectors, Vectors, Vectors]:
        reset, update, candidate, state_share = saved
        one = v.constant(1)
        d_blend = v.multiply(d_new[0], v.subtract(one, update))
        d_candidate = v.multiply(d_blend, v.subtract(one, v.multiply(candidate, candidate)))
        d_update = v.multiply(d_blend, update, v.subtract(old[0], candidate))
        d_state_share = v.multiply(d_candidate, reset)
        d_reset = v.multiply(d_state_share, state_share, v.subtract(one, reset))
        return [d_reset, d_update, d_candidate], [d_reset, d_update, d_state_share], [v.multiply(d_new[0], update)]


class LSTM(Cell):
    gates = 4
    states = 2
    saved = 5

    def forward(self, v: VectorMath, from_input: Vectors, from_state: Vectors, old: Vectors) -> tuple[Vectors, Vectors]:
        sums = list(map(v.add, from_input, from_state))
        write, keep, show = v.sigmoid(sums[0]), v.sigmoid(sums[1]), v.sigmoid(sums[3])
        candidate = v.tanh(sums[2])
        memory = v.multiply_add(keep, old[1], v.multiply(write, candidate))
        squashed = v.tanh(memory)
        return [v.multiply(show, squashed), memory], [write, keep, candidate, show, squashed]

    def backward(self, v: VectorMath, saved: Vectors, old: Vectors, d_new: Vectors) -> tuple[Vectors, Vectors, Vectors]:
        write, keep, candidate, show, squashed = saved
        d_output, d_later_memory = d_new
        one = v.constant(1)
        d_squashed = v.multiply(d_output, show)
        d_memory = v.multiply_add(d_squashed, v.subtract(one, v.multiply(squashed, squashed)), d_later_memory)
        d_gates = [
            v.multiply(d_memory, candidate, write, v.subtract(one, write)),
            v.multiply(d_memory, old[1], keep, v.subtract(one, keep)),
            v.multiply(d_memory, write, v.subtract(one, v.multiply(candidate, candidate))),
            v.multiply(d_squashed, squashed, v.subtract(one, show)),
        ]
        return d_gates, d_gates, [v.constant(0), v.multiply(d_memory, keep)]


CELLS: dict[str, Cell] = {"gru": GRU(), "lstm": LSTM()}
