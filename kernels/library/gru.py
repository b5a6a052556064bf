"""A small recurrent network's forward and backward passes through time, as CPU vector code.

The network is a ReLU layer, a GRU cell with torch's formulas, and a linear layer. A tile of rows goes through all its
steps on one thread. What does not depend on the previous state is done for several steps at once, which makes the
matrix products tall enough to run at full speed. As in `mlp`, the bits depend on the processor but not on the threads.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import Machine, tensor_function
from ..cpu.code import Function, Module, vector_literal, vector_type
from ..cpu.tensor_function import TensorFunction
from .mlp import Index, Matrix, MatrixEmitter, WeightLayout

TILE = 16
MAX_HIDDEN_WIDTH = 256
_STEPS_AT_ONCE = 4
# `samples` is [steps, rows]: numbers of rows of `inputs` and `starts`. Its first step's also number `state`'s rows.
# `row_counts` holds how many rows there are, and then how many one work item of `backward` takes.
POINTERS = {
    "step": ["packed", "inputs", "samples", "row_counts", "outputs", "state", "new_state"],
    "forward": ["packed", "inputs", "samples", "row_counts", "outputs", "state", "starts", "activations"],
    "backward": ["packed", "samples", "row_counts", "output_gradient", "starts", "activations", "gradients"],
}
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
ENCODER, INPUT_GATES, STATE_GATES, HEADS = range(4)


class GRULayout:
    """The four linear layers, each packed as `mlp` would pack it alone. `hidden` must fill whole vectors."""

    def __init__(self, sizes: tuple[int, int, int], machine: Machine) -> None:
        self.inputs, self.hidden, self.outputs = inputs, hidden, outputs = sizes
        shapes = (inputs, hidden), (hidden, 3 * hidden), (hidden, 3 * hidden), (hidden, outputs)
        self.layers = [WeightLayout(shape, machine) for shape in shapes]
        self.lanes = self.layers[0].lanes
        *self.packed_starts, self.packed_size = accumulate((x.packed_size for x in self.layers), initial=0)
        *self.gradient_starts, self.gradient_size = accumulate((x.gradient_size for x in self.layers), initial=0)
        self.operations = sum(layer.operations for layer in self.layers)
        self.input_stride, self.hidden_stride = self.layers[ENCODER].strides
        self.gates_stride = self.layers[INPUT_GATES].strides[1]
        self.output_stride = self.layers[HEADS].strides[1]
        # The strides of `_Saved`'s matrices.
        self.saved_strides = self.input_stride, *[self.hidden_stride] * 3, 4 * hidden + self.lanes
        self.saved_size = sum(self.saved_strides)  # For one step of one row.

    def weight_indices(self) -> tuple[Tensor, Tensor]:
        """As `WeightLayout.weight_indices`, for the packed weights and for a packed gradient."""
        packed, gradient = [], []
        start = 0
        for layer in self.layers:
            indices = layer.weight_indices()
            packed.append(torch.where(indices < 0, -1, indices + start))
            gradient.append(packed[-1][: layer.gradient_size])
            start += (layer.sizes[0] + 1) * layer.sizes[1]
        return torch.cat(packed), torch.cat(gradient)


class _Saved(NamedTuple):
    """What the backward pass needs of a few steps of a tile. Each matrix has the first step's rows first."""

    inputs: Matrix
    encoded: Matrix
    previous_state: Matrix
    state: Matrix
    gates: Matrix  # The reset, update and new gates, and the state's share of the new gate.


class _Emitter(MatrixEmitter):
    def __init__(self, code: Function, layout: GRULayout, steps: int) -> None:
        super().__init__(code, layout.lanes)
        self.layout = layout
        self.steps = steps
        self.total_rows = code.load("i64", "%row_counts")

    def forward(self, is_one_step: bool) -> None:
        code, layout = self.code, self.layout
        hidden = layout.hidden
        state = self._scratch(TILE, layout.hidden_stride)
        input_gates = self._scratch(_STEPS_AT_ONCE * TILE, layout.gates_stride)
        state_gates = self._scratch(TILE, layout.gates_stride)
        outputs = self._scratch(_STEPS_AT_ONCE * TILE, layout.output_stride)
        unsaved = code.stack("f32", TILE * layout.saved_size) if is_one_step else None

        with code.loop("%begin", "%end", TILE) as first:
            count = code.i64("smin", code.i64("sub", "%end", first), TILE)
            given_state = Matrix("%state", hidden)
            self.load_rows(
                state, hidden, count, TILE, lambda row: self.address(given_state, self._sample(0, first, row))
            )
            for t, steps in self.pieces(self.steps, _STEPS_AT_ONCE):
                saved = self._saved(unsaved or self._activations(first, t), steps)
                for step, rows in self._each_step(t, steps):
                    self.load_rows(
                        self.submatrix(saved.inputs, rows), layout.inputs, count, TILE, self._input_row(step, first)
                    )
                self._linear(ENCODER, saved.encoded, saved.inputs, steps * TILE, relu=True)
                self._linear(INPUT_GATES, input_gates, saved.encoded, steps * TILE)

                for step, rows in self._each_step(t, steps):
                    if not is_one_step:
                        self._zero_where_episodes_start(state, step, first, count)
                    self._linear(STATE_GATES, state_gates, state, TILE)
                    this_step = _Saved(*(self.submatrix(matrix, rows) for matrix in saved))
                    self._gates(self.submatrix(input_gates, rows), state_gates, state, this_step)

                self._linear(HEADS, outputs, saved.state, steps * TILE)
                for step, rows in self._each_step(t, steps):
                    target = self.submatrix(Matrix("%outputs", layout.outputs), self._position(step, first))
                    self._store_rows(target, self.submatrix(outputs, rows), layout.outputs, count)
            if is_one_step:
                self._store_rows(self.submatrix(Matrix("%new_state", hidden), first), state, hidden, count)

    def _gates(self, input_gates: Matrix, state_gates: Matrix, state: Matrix, saved: _Saved) -> None:
        """One step of the cell, from both shares of its gates. It replaces `state`."""
        for load, store in self._each_vector():
            reset = self._sigmoid(self._add(load(input_gates, 0), load(state_gates, 0)))
            update = self._sigmoid(self._add(load(input_gates, 1), load(state_gates, 1)))
            state_share = load(state_gates, 2)
            new = self._tanh(self.multiply_add(reset, state_share, load(input_gates, 2)))
            previous = load(state, 0)
            result = self.multiply_add(update, self._subtract(previous, new), new)
            for part, value in enumerate((reset, update, new, state_share)):
                store(saved.gates, part, value)
            store(saved.previous_state, 0, previous)
            store(saved.state, 0, result)
            store(state, 0, result)

    def backward(self) -> None:
        """Each work item is a part of the rows, and writes a gradient of its own."""
        code, layout = self.code, self.layout
        rows_per_part = code.load("i64", code.offset("%row_counts", "i64", 1))
        height = _STEPS_AT_ONCE * TILE
        # Each is the loss's gradient with respect to what it is named for.
        d_outputs = self._scratch(height, layout.output_stride)
        d_states, d_encoded = (self._scratch(height, layout.hidden_stride) for _ in range(2))
        d_input_gates, d_state_gates = (self._scratch(height, layout.gates_stride) for _ in range(2))
        d_carried = self._scratch(TILE, layout.hidden_stride)  # From the steps after this one.

        with code.loop("%begin", "%end") as part:
            gradient = self.address(Matrix("%gradients", layout.gradient_size), part)
            code.zero(gradient, 4 * layout.gradient_size)
            begin = code.i64("mul", part, rows_per_part)
            end = code.i64("smin", code.i64("add", begin, rows_per_part), self.total_rows)
            with code.loop(begin, end, TILE) as first:
                count = code.i64("smin", code.i64("sub", end, first), TILE)
                code.zero(d_carried.pointer, 4 * TILE * layout.hidden_stride)
                for t, steps in self._pieces_in_reverse():
                    saved = self._saved(self._activations(first, t), steps)
                    for step, rows in self._each_step(t, steps):
                        given = self.submatrix(Matrix("%output_gradient", layout.outputs), self._position(step, first))
                        row_address = functools.partial(self.address, given)
                        self.load_rows(self.submatrix(d_outputs, rows), layout.outputs, count, TILE, row_address)
                    self._to_inputs(HEADS, d_states, d_outputs, steps * TILE)

                    for step, rows in self._each_step(t, steps, reverse=True):
                        this_step = _Saved(*(self.submatrix(matrix, rows) for matrix in saved))
                        from_outputs, inputs_share, states_share = (
                            self.submatrix(matrix, rows) for matrix in (d_states, d_input_gates, d_state_gates)
                        )
                        self._gate_gradients(this_step, from_outputs, d_carried, inputs_share, states_share)
                        self._to_inputs(STATE_GATES, d_carried, states_share, TILE, add=d_carried)
                        self._zero_where_episodes_start(d_carried, step, first, count)

                    self._to_inputs(INPUT_GATES, d_encoded, d_input_gates, steps * TILE, where_positive=saved.encoded)
                    self._to_weights(HEADS, gradient, d_outputs, saved.state, steps * TILE)
                    self._to_weights(STATE_GATES, gradient, d_state_gates, saved.previous_state, steps * TILE)
                    self._to_weights(INPUT_GATES, gradient, d_input_gates, saved.encoded, steps * TILE)
                    self._to_weights(ENCODER, gradient, d_encoded, saved.inputs, steps * TILE)

    def _gate_gradients(
        self, saved: _Saved, d_state: Matrix, d_carried: Matrix, d_input_gates: Matrix, d_state_gates: Matrix
    ) -> None:
        """Backward through `_gates`. `d_carried` becomes the part of the gradient that goes around the gates."""
        one = self._constant(1)
        for load, store in self._each_vector():
            reset, update, new, state_share = (load(saved.gates, part) for part in range(4))
            d_result = self._add(load(d_state, 0), load(d_carried, 0))
            d_blend = self._multiply(d_result, self._subtract(one, update))
            d_new = self._multiply(d_blend, self._subtract(one, self._multiply(new, new)))
            d_update = self._multiply(d_blend, update, self._subtract(load(saved.previous_state, 0), new))
            d_state_share = self._multiply(d_new, reset)
            d_reset = self._multiply(d_state_share, state_share, self._subtract(one, reset))
            for part, value in enumerate((d_reset, d_update, d_new)):
                store(d_input_gates, part, value)
            for part, value in enumerate((d_reset, d_update, d_state_share)):
                store(d_state_gates, part, value)
            store(d_carried, 0, self._multiply(d_result, update))

    def _linear(self, number: int, out: Matrix, inputs: Matrix, rows: int, relu: bool = False) -> None:
        layer, start = self.layout.layers[number], self.layout.packed_starts[number]
        self.linear(layer, 0, self.code.offset("%packed", "f32", start), out, inputs, rows, relu)

    def _to_inputs(self, number: int, out: Matrix, delta: Matrix, rows: int, **options: Matrix) -> None:
        layer, start = self.layout.layers[number], self.layout.packed_starts[number]
        self.input_gradient(layer, 0, self.code.offset("%packed", "f32", start), out, delta, rows, **options)

    def _to_weights(self, number: int, gradient: str, delta: Matrix, inputs: Matrix, rows: int) -> None:
        layer, start = self.layout.layers[number], self.layout.gradient_starts[number]
        self.add_weight_gradient(layer, 0, self.code.offset(gradient, "f32", start), delta, inputs, rows)

    def _pieces_in_reverse(self) -> Iterator[tuple[Index, int]]:
        whole = self.steps - self.steps % _STEPS_AT_ONCE
        if whole < self.steps:
            yield whole, self.steps - whole
        if whole:
            with self.code.loop(0, whole, _STEPS_AT_ONCE) as done:
                yield self.code.i64("sub", whole - _STEPS_AT_ONCE, done), _STEPS_AT_ONCE

    def _each_step(self, t: Index, steps: int, reverse: bool = False) -> Iterator[tuple[str, Index]]:
        """Emits a loop over some steps from `t`. Yields the step, and its first row in matrices of those steps."""
        with self.code.loop(0, steps) as counter:
            within = self.code.i64("sub", steps - 1, counter) if reverse else counter
            yield self.code.i64("add", t, within), self.scaled(within, TILE)

    def _each_vector(self) -> Iterator[tuple[Callable[[Matrix, int], str], Callable[[Matrix, int, str], None]]]:
        """Emits loops over a tile's hidden units. Yields their load and store, in the nth block of a matrix's row."""
        code, hidden = self.code, self.layout.hidden
        with code.loop(0, TILE) as row, code.loop(0, hidden, self.lanes) as column:

            def address(matrix: Matrix, block: int) -> str:
                return code.offset(self.address(matrix, row, column), "f32", block * hidden)

            yield (
                lambda matrix, block: code.load(self.vector, address(matrix, block)),
                lambda matrix, block, value: code.store(self.vector, value, address(matrix, block)),
            )

    def _position(self, step: Index, row: str) -> str:
        return self.code.i64("add", self.code.i64("mul", step, self.total_rows), row)

    def _sample(self, step: Index, first: str, row: str) -> str:
        position = self._position(step, self.code.i64("add", first, row))
        return self.code.load("i64", self.code.offset("%samples", "i64", position))

    def _input_row(self, step: Index, first: str) -> Callable[[str], str]:
        return lambda row: self.address(Matrix("%inputs", self.layout.inputs), self._sample(step, first, row))

    def _zero_where_episodes_start(self, tile: Matrix, step: Index, first: str, count: str) -> None:
        code = self.code
        with code.loop(0, count) as row:
            starts = code.load("i8", code.offset("%starts", "i8", self._sample(step, first, row)))
            with code.when(code(f"icmp ne i8 {starts}, 0")):
                code.zero(self.address(tile, row), 4 * self.layout.hidden)

    def _store_rows(self, target: Matrix, tile: Matrix, width: int, count: str) -> None:
        with self.code.loop(0, count) as row:
            self.code.copy(self.address(target, row), self.address(tile, row), 4 * width)

    def _activations(self, first_row: str, t: Index) -> str:
        row_steps = self.code.i64("add", self.scaled(first_row, self.steps), self.scaled(t, TILE))
        return self.address(Matrix("%activations", self.layout.saved_size), row_steps)

    def _saved(self, pointer: str, steps: int) -> _Saved:
        strides = self.layout.saved_strides
        starts = accumulate((steps * TILE * stride for stride in strides), initial=0)
        return _Saved(*(self.matrix_at(pointer, start, stride) for start, stride in zip(starts, strides, strict=False)))

    def _scratch(self, rows: int, stride: int) -> Matrix:
        return Matrix(self.code.stack("f32", rows * stride), stride)

    def _constant(self, value: float) -> str:
        return vector_literal([float(torch.tensor(value, dtype=torch.float32, device="cpu"))] * self.lanes, "f32")

    def _add(self, a: str, b: str) -> str:
        return self.code(f"fadd {self.vector} {a}, {b}")

    def _subtract(self, a: str, b: str) -> str:
        return self.code(f"fsub {self.vector} {a}, {b}")

    def _multiply(self, *factors: str) -> str:
        return functools.reduce(lambda a, b: self.code(f"fmul {self.vector} {a}, {b}"), factors)

    def _tanh(self, x: str) -> str:
        flags = vector_type("i1", self.lanes)
        for comparison, limit in (("ogt", self._constant(_TANH_LIMIT)), ("olt", self._constant(-_TANH_LIMIT))):
            is_beyond = self.code(f"fcmp {comparison} {self.vector} {x}, {limit}")
            x = self.code(f"select {flags} {is_beyond}, {self.vector} {limit}, {self.vector} {x}")
        square = self._multiply(x, x)
        numerator, denominator = (
            functools.reduce(lambda total, term: self.multiply_add(total, square, term), map(self._constant, terms))
            for terms in (_TANH_NUMERATOR, _TANH_DENOMINATOR)
        )
        return self.code(f"fdiv {self.vector} {self._multiply(x, numerator)}, {denominator}")

    def _sigmoid(self, x: str) -> str:
        half = self._constant(0.5)
        return self.multiply_add(self._tanh(self._multiply(x, half)), half, half)


@functools.cache
def compiled(sizes: tuple[int, int, int], steps: int, machine: Machine, name: str) -> TensorFunction:
    """One of the functions in `POINTERS`. `sizes` are those of the inputs, the state and the outputs."""
    pointers = POINTERS[name]
    layout = GRULayout(sizes, machine)
    module = Module()
    with tensor_function.defining(module, pointers, grain=1 if name == "backward" else TILE) as code:
        emitter = _Emitter(code, layout, steps)
        if name == "backward":
            emitter.backward()
        else:
            emitter.forward(is_one_step=name == "step")
    return TensorFunction(module, machine, len(pointers), steps * layout.operations // 2)
