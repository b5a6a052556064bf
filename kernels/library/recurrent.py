"""A small recurrent network's forward and backward passes through time, as CPU vector code.

The network is a ReLU layer, a GRU or an LSTM cell, and a linear layer. A tile of rows goes through all its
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
from ..cpu.code import Function, Module
from ..cpu.tensor_function import TensorFunction
from .cells import Cell, VectorMath, Vectors
from .mlp import Index, Matrix, WeightLayout

TILE = 16
MAX_HIDDEN_WIDTH = 256
_STEPS_AT_ONCE = 4
ENCODER, INPUT_GATES, STATE_GATES, HEADS = range(4)


def pointers(name: str, cell: Cell) -> list[str]:
    """The arguments of the function "step", "forward" or "backward".

    `samples` is [steps, rows]: numbers of rows of `inputs` and `starts`. Its first step's also number the states' rows.
    `row_counts` holds how many rows there are, and then how many one work item of `backward` takes.
    """
    states = [f"state{block}" for block in range(cell.states)]
    own = {
        "step": ["inputs", "outputs", *states, *(f"new_{state}" for state in states)],
        "forward": ["inputs", "outputs", *states, "starts", "activations"],
        "backward": ["output_gradient", "starts", "activations", "gradients"],
    }
    return ["packed", "samples", "row_counts", *own[name]]


class RecurrentLayout:
    """The four linear layers, each packed as `mlp` would pack it alone. `hidden` must fill whole vectors."""

    def __init__(self, cell: Cell, sizes: tuple[int, int, int], machine: Machine) -> None:
        self.cell = cell
        self.inputs, self.hidden, self.outputs = inputs, hidden, outputs = sizes
        shapes = (inputs, hidden), (hidden, cell.gates * hidden), (hidden, cell.gates * hidden), (hidden, outputs)
        self.layers = [WeightLayout(shape, machine) for shape in shapes]
        self.lanes = self.layers[0].lanes
        *self.packed_starts, self.packed_size = accumulate((x.packed_size for x in self.layers), initial=0)
        *self.gradient_starts, self.gradient_size = accumulate((x.gradient_size for x in self.layers), initial=0)
        self.operations = sum(layer.operations for layer in self.layers)
        self.input_stride, self.hidden_stride = self.layers[ENCODER].strides
        self.gates_stride = self.layers[INPUT_GATES].strides[1]
        self.output_stride = self.layers[HEADS].strides[1]
        self.state_stride = cell.states * hidden + self.lanes
        kept_stride = cell.saved * hidden + self.lanes
        self.saved_strides = self.input_stride, self.hidden_stride, self.state_stride, self.hidden_stride, kept_stride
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
    output: Matrix
    of_the_cell: Matrix


class _Emitter(VectorMath):
    def __init__(self, code: Function, layout: RecurrentLayout, steps: int) -> None:
        super().__init__(code, layout.lanes)
        self.layout = layout
        self.steps = steps
        self.total_rows = code.load("i64", "%row_counts")

    def forward(self, is_one_step: bool) -> None:
        code, layout = self.code, self.layout
        hidden = layout.hidden
        state = self._scratch(TILE, layout.state_stride)
        input_gates = self._scratch(_STEPS_AT_ONCE * TILE, layout.gates_stride)
        state_gates = self._scratch(TILE, layout.gates_stride)
        outputs = self._scratch(_STEPS_AT_ONCE * TILE, layout.output_stride)
        unsaved = code.stack("f32", TILE * layout.saved_size) if is_one_step else None

        with code.loop("%begin", "%end", TILE) as first:
            count = code.i64("smin", code.i64("sub", "%end", first), TILE)
            for given, columns in self._state_blocks("state", state):
                self.load_rows(columns, hidden, count, TILE, self._row_of(given, 0, first))
            for t, steps in self.pieces(self.steps, _STEPS_AT_ONCE):
                saved = self._saved(unsaved or self._activations(first, t), steps)
                for step, rows in self._each_step(t, steps):
                    self.load_rows(
                        self.submatrix(saved.inputs, rows),
                        layout.inputs,
                        count,
                        TILE,
                        self._row_of(Matrix("%inputs", layout.inputs), step, first),
                    )
                self._linear(ENCODER, saved.encoded, saved.inputs, steps * TILE, relu=True)
                self._linear(INPUT_GATES, input_gates, saved.encoded, steps * TILE)

                for step, rows in self._each_step(t, steps):
                    if not is_one_step:
                        self._zero_where_episodes_start(state, step, first, count)
                    self._linear(STATE_GATES, state_gates, state, TILE)
                    this_step = _Saved(*(self.submatrix(matrix, rows) for matrix in saved))
                    self._cell(self.submatrix(input_gates, rows), state_gates, state, this_step)

                self._linear(HEADS, outputs, saved.output, steps * TILE)
                for step, rows in self._each_step(t, steps):
                    target = self.submatrix(Matrix("%outputs", layout.outputs), self._position(step, first))
                    self._store_rows(target, self.submatrix(outputs, rows), layout.outputs, count)
            for given, columns in self._state_blocks("new_state", state) if is_one_step else ():
                self._store_rows(self.submatrix(given, first), columns, hidden, count)

    def _cell(self, input_gates: Matrix, state_gates: Matrix, state: Matrix, saved: _Saved) -> None:
        """One step of the cell, from both shares of its gates. It replaces `state`."""
        cell = self.layout.cell
        for load, store in self._each_vector():
            old = load(state, cell.states)
            new, kept = cell.forward(self, load(input_gates, cell.gates), load(state_gates, cell.gates), old)
            store(saved.of_the_cell, kept)
            store(saved.previous_state, old)
            store(saved.output, new[:1])
            store(state, new)

    def backward(self) -> None:
        """Each work item is a part of the rows, and writes a gradient of its own."""
        code, layout = self.code, self.layout
        rows_per_part = code.load("i64", code.offset("%row_counts", "i64", 1))
        height = _STEPS_AT_ONCE * TILE
        # Each is the loss's gradient with respect to what it is named for.
        d_outputs = self._scratch(height, layout.output_stride)
        d_states, d_encoded = (self._scratch(height, layout.hidden_stride) for _ in range(2))
        d_input_gates, d_state_gates = (self._scratch(height, layout.gates_stride) for _ in range(2))
        d_carried = self._scratch(TILE, layout.state_stride)  # From the steps after this one.

        with code.loop("%begin", "%end") as part:
            gradient = self.address(Matrix("%gradients", layout.gradient_size), part)
            code.zero(gradient, 4 * layout.gradient_size)
            begin = code.i64("mul", part, rows_per_part)
            end = code.i64("smin", code.i64("add", begin, rows_per_part), self.total_rows)
            with code.loop(begin, end, TILE) as first:
                count = code.i64("smin", code.i64("sub", end, first), TILE)
                code.zero(d_carried.pointer, 4 * TILE * layout.state_stride)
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
                        self._cell_gradients(this_step, from_outputs, d_carried, inputs_share, states_share)
                        self._to_inputs(STATE_GATES, d_carried, states_share, TILE, add=d_carried)
                        self._zero_where_episodes_start(d_carried, step, first, count)

                    self._to_inputs(INPUT_GATES, d_encoded, d_input_gates, steps * TILE, where_positive=saved.encoded)
                    self._to_weights(HEADS, gradient, d_outputs, saved.output, steps * TILE)
                    self._to_weights(STATE_GATES, gradient, d_state_gates, saved.previous_state, steps * TILE)
                    self._to_weights(INPUT_GATES, gradient, d_input_gates, saved.encoded, steps * TILE)
                    self._to_weights(ENCODER, gradient, d_encoded, saved.inputs, steps * TILE)

    def _cell_gradients(
        self, saved: _Saved, d_output: Matrix, d_carried: Matrix, d_input_gates: Matrix, d_state_gates: Matrix
    ) -> None:
        """Backward through `_cell`. `d_carried` becomes the part of the gradient that goes around the gates."""
        cell = self.layout.cell
        for load, store in self._each_vector():
            d_new = load(d_carried, cell.states)
            d_new[0] = self.add(d_new[0], *load(d_output, 1))
            kept, old = load(saved.of_the_cell, cell.saved), load(saved.previous_state, cell.states)
            gradients = cell.backward(self, kept, old, d_new)
            for matrix, vectors in zip((d_input_gates, d_state_gates, d_carried), gradients, strict=True):
                store(matrix, vectors)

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

    def _each_vector(self) -> Iterator[tuple[Callable[[Matrix, int], list[str]], Callable[[Matrix, Vectors], None]]]:
        """Emits loops over a tile's hidden units. Yields their load and store, in several blocks of a matrix's row."""
        code, hidden = self.code, self.layout.hidden
        with code.loop(0, TILE) as row, code.loop(0, hidden, self.lanes) as column:

            def addresses(matrix: Matrix, blocks: int) -> list[str]:
                first = self.address(matrix, row, column)
                return [code.offset(first, "f32", block * hidden) for block in range(blocks)]

            def load(matrix: Matrix, blocks: int) -> list[str]:
                return [code.load(self.vector, address) for address in addresses(matrix, blocks)]

            def store(matrix: Matrix, vectors: Vectors) -> None:
                for address, vector in zip(addresses(matrix, len(vectors)), vectors, strict=True):
                    code.store(self.vector, vector, address)

            yield load, store

    def _state_blocks(self, name: str, tile: Matrix) -> list[tuple[Matrix, Matrix]]:
        """Each of the cell's states as the tensor that has this name, and as its columns of a tile."""
        hidden = self.layout.hidden
        blocks = range(self.layout.cell.states)
        return [(Matrix(f"%{name}{block}", hidden), self.submatrix(tile, 0, block * hidden)) for block in blocks]

    def _position(self, step: Index, row: str) -> str:
        return self.code.i64("add", self.code.i64("mul", step, self.total_rows), row)

    def _sample(self, step: Index, first: str, row: str) -> str:
        position = self._position(step, self.code.i64("add", first, row))
        return self.code.load("i64", self.code.offset("%samples", "i64", position))

    def _row_of(self, by_sample: Matrix, step: Index, first: str) -> Callable[[str], str]:
        return lambda row: self.address(by_sample, self._sample(step, first, row))

    def _zero_where_episodes_start(self, tile: Matrix, step: Index, first: str, count: str) -> None:
        code = self.code
        with code.loop(0, count) as row:
            starts = code.load("i8", code.offset("%starts", "i8", self._sample(step, first, row)))
            with code.when(code(f"icmp ne i8 {starts}, 0")):
                code.zero(self.address(tile, row), 4 * self.layout.cell.states * self.layout.hidden)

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


@functools.cache
def compiled(cell: Cell, sizes: tuple[int, int, int], steps: int, machine: Machine, name: str) -> TensorFunction:
    """One of the functions that `pointers` describes. `sizes` are those of the inputs, the state and the outputs."""
    arguments = pointers(name, cell)
    layout = RecurrentLayout(cell, sizes, machine)
    module = Module()
    with tensor_function.defining(module, arguments, grain=1 if name == "backward" else TILE) as code:
        emitter = _Emitter(code, layout, steps)
        if name == "backward":
            emitter.backward()
        else:
            emitter.forward(is_one_step=name == "step")
    return TensorFunction(module, machine, len(arguments), steps * layout.operations // 2)
