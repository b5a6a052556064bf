"""A small ReLU network's forward and backward passes as CPU vector code.

A tile of rows goes through all layers while it is in the nearest caches, and bias, ReLU and its derivative are
applied in registers. Unlike an env's kernel this uses fused multiply-adds, so its bits depend on the processor,
though never on the number of threads.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..cpu import Machine, tensor_function
from ..cpu.code import Function, Module, vector_type
from ..cpu.tensor_function import TensorFunction

TILE = 64
# Past these, a layer does not stay in cache, and torch's own matrix products are as quick.
MAX_INPUT_WIDTH, MAX_HIDDEN_WIDTH = 1024, 512
# Each function's arguments. `forward` is `predict` that also saves the activations, for `backward`.
POINTERS = {
    "predict": ["packed", "inputs", "rows", "outputs"],
    "forward": ["packed", "inputs", "rows", "outputs", "activations"],
    "backward": ["packed", "activations", "output_gradient", "row_counts", "gradients"],
}

Index = int | str  # A constant, or the name of an LLVM value.


class Matrix(NamedTuple):
    pointer: str
    row_stride: int
    column_stride: int = 1

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.pointer, self.column_stride, self.row_stride)


class WeightLayout:
    """Where each layer lies in the packed weights, counted in floats. Rows are padded with zeros to whole vectors.

    The weights and biases come first, and a packed gradient has just that part. The transposed weights follow.
    """

    def __init__(self, sizes: Sequence[int], machine: Machine) -> None:
        self.sizes = list(sizes)
        self.lanes = machine.vector_bits // 32
        self.padded = [-(-size // self.lanes) * self.lanes for size in sizes]
        # A stride that is a multiple of 256 bytes would crowd a column into a quarter of the cache's sets.
        self.strides = [size + 16 if size % 64 == 0 else size for size in self.padded]
        self.weight_starts: list[int] = []
        self.bias_starts: list[int] = []
        self.transpose_starts: list[int] = []
        end = 0
        for stride, outputs in zip(self.strides, self.padded[1:], strict=False):
            self.weight_starts.append(end)
            self.bias_starts.append(end + outputs * stride)
            end += outputs * stride + outputs
        self.gradient_size = end
        for inputs, stride in zip(sizes, self.strides[1:], strict=False):
            self.transpose_starts.append(end)
            end += inputs * stride
        self.packed_size = end
        self.tile_activations_size = TILE * sum(self.strides[:-1])
        self.operations = sum(a * b for a, b in pairwise(self.padded))

    def weight_indices(self) -> Tensor:
        """For each packed float, its index among the weights and biases joined in order, or -1 for padding."""
        indices = torch.full((self.packed_size,), -1, device="cpu")
        start = 0
        for layer, (inputs, outputs) in enumerate(pairwise(self.sizes)):
            end = start + (inputs + 1) * outputs
            numbers = torch.arange(start, end, device="cpu")
            weight = numbers[:-outputs].view(outputs, inputs)
            indices.as_strided(weight.shape, (self.strides[layer], 1), self.weight_starts[layer]).copy_(weight)
            indices.as_strided(weight.shape, (1, self.strides[layer + 1]), self.transpose_starts[layer]).copy_(weight)
            indices[self.bias_starts[layer] :][:outputs] = numbers[-outputs:]
            start = end
        return indices


class MatrixEmitter:
    """Matrix products, and a linear layer's three: its output, and the gradients of its inputs and of its weights."""

    def __init__(self, code: Function, lanes: int) -> None:
        self.code = code
        self.lanes = lanes
        self.vector = vector_type("f32", lanes)

    def scaled(self, index: Index, factor: int) -> Index:
        return 0 if index == 0 else self.code.i64("mul", index, factor)

    def address(self, matrix: Matrix, row: Index, column: Index = 0) -> str:
        pointer = self.code.offset(matrix.pointer, "f32", self.scaled(row, matrix.row_stride))
        return self.code.offset(pointer, "f32", self.scaled(column, matrix.column_stride))

    def submatrix(self, matrix: Matrix, row: Index, column: Index = 0) -> Matrix:
        return matrix._replace(pointer=self.address(matrix, row, column))

    def matrix_at(self, base: str, start: int, stride: int) -> Matrix:
        return Matrix(self.code.offset(base, "f32", start), stride)

    def matmul(
        self,
        out: Matrix,
        a: Matrix,
        b: Matrix,
        sizes: tuple[int, int, int],
        *,
        add: Matrix | None = None,
        relu: bool = False,
        where_positive: Matrix | None = None,
    ) -> None:
        """out = add + a @ b, where `sizes` are the rows of `a`, its columns, and the columns of `b`.

        `relu` applies ReLU to the result. `where_positive` applies ReLU's derivative: the result is zero wherever that
        matrix is not positive.
        """
        rows, inner, columns = sizes
        lanes = self.lanes
        accumulators = 24 if lanes == 16 else 12
        max_vectors = 4 if lanes == 16 else 2
        for first_vector, vectors in self.pieces(columns // lanes, max_vectors):
            column = self.scaled(first_vector, lanes)
            for row, height in self.pieces(rows, min(8, accumulators // vectors)):
                self._block(
                    out=self.submatrix(out, row, column),
                    add=self.submatrix(add, row, column) if add else None,
                    where_positive=self.submatrix(where_positive, row, column) if where_positive else None,
                    a=self.submatrix(a, row),
                    b=self.submatrix(b, 0, column),
                    sizes=(height, inner, vectors),
                    relu=relu,
                )

    def pieces(self, count: int, size: int) -> Iterator[tuple[Index, int]]:
        """Emits a loop over whole pieces, and then the remainder. Yields the start and the size of each."""
        whole = count - count % size
        if whole:
            with self.code.loop(0, whole, size) as start:
                yield start, size
        if count % size:
            yield whole, count % size

    def _block(
        self,
        out: Matrix,
        a: Matrix,
        b: Matrix,
        sizes: tuple[int, int, int],
        add: Matrix | None,
        relu: bool,
        where_positive: Matrix | None,
    ) -> None:
        """As much of a `matmul` as the registers hold. The last of its `sizes` counts vectors."""
        code = self.code
        vector = self.vector
        lanes = self.lanes
        height, inner, vectors = sizes
        columns = range(0, vectors * lanes, lanes)
        sums = {}
        for row in range(height):
            for column in columns:
                initial = code.load(vector, self.address(add, row, column)) if add else "zeroinitializer"
                sums[row, column] = code.variable(vector, initial)

        for first, count in self.pieces(inner, 4):
            left = self.submatrix(a, 0, first)
            right = self.submatrix(b, first)
            for step in range(count):
                loaded = {column: code.load(vector, self.address(right, step, column)) for column in columns}
                for row in range(height):
                    factor = code.splat("f32", lanes, code.load("f32", self.address(left, row, step)))
                    for column, other in loaded.items():
                        total = self.multiply_add(factor, other, code.load(vector, sums[row, column]))
                        code.store(vector, total, sums[row, column])

        for (row, column), accumulator in sums.items():
            value = code.load(vector, accumulator)
            if relu:
                value = self._zero_unless_positive(value, value)
            elif where_positive:
                value = self._zero_unless_positive(value, code.load(vector, self.address(where_positive, row, column)))
            code.store(vector, value, self.address(out, row, column))

    def _zero_unless_positive(self, value: str, tested: str) -> str:
        """As in torch's ReLU, a NaN in `tested` lets the value through."""
        flags = vector_type("i1", self.lanes)
        is_off = self.code(f"fcmp ole {self.vector} {tested}, zeroinitializer")
        return self.code(f"select {flags} {is_off}, {self.vector} zeroinitializer, {self.vector} {value}")

    def multiply_add(self, a: str, b: str, c: str) -> str:
        operands = [(self.vector, x) for x in (a, b, c)]
        return self.code.intrinsic(f"llvm.fmuladd.v{self.lanes}f32", self.vector, *operands)

    def load_rows(self, tile: Matrix, width: int, count: str, height: int, row_address: Callable[[str], str]) -> None:
        """Copies `count` rows into a tile, and zeroes the padding and its other rows."""
        code = self.code
        padded = -(-width // self.lanes) * self.lanes
        with code.loop(0, count) as row:
            if padded > width:
                code.store(self.vector, "zeroinitializer", self.address(tile, row, padded - self.lanes))
            code.copy(self.address(tile, row), row_address(row), 4 * width)
        with code.loop(count, height) as row:
            code.zero(self.address(tile, row), 4 * padded)

    def linear(
        self, layout: WeightLayout, layer: int, packed: str, out: Matrix, inputs: Matrix, rows: int, relu: bool
    ) -> None:
        weight = self.matrix_at(packed, layout.transpose_starts[layer], layout.strides[layer + 1])
        bias = self.matrix_at(packed, layout.bias_starts[layer], 0)
        self.matmul(out, inputs, weight, (rows, layout.sizes[layer], layout.padded[layer + 1]), add=bias, relu=relu)

    def input_gradient(
        self,
        layout: WeightLayout,
        layer: int,
        packed: str,
        out: Matrix,
        delta: Matrix,
        rows: int,
        add: Matrix | None = None,
        where_positive: Matrix | None = None,
    ) -> None:
        """`delta` is the gradient with respect to the layer's output, here and below."""
        weight = self.matrix_at(packed, layout.weight_starts[layer], layout.strides[layer])
        sizes = rows, layout.sizes[layer + 1], layout.padded[layer]
        self.matmul(out, delta, weight, sizes, add=add, where_positive=where_positive)

    def add_weight_gradient(
        self, layout: WeightLayout, layer: int, gradient: str, delta: Matrix, inputs: Matrix, rows: int
    ) -> None:
        weight = self.matrix_at(gradient, layout.weight_starts[layer], layout.strides[layer])
        bias = self.matrix_at(gradient, layout.bias_starts[layer], layout.strides[layer])
        ones = Matrix(self.code.variable("f32", 1.0), 0, 0)
        self.matmul(weight, delta.transposed, inputs, (layout.sizes[layer + 1], rows, layout.padded[layer]), add=weight)
        self.matmul(bias, ones, delta, (1, rows, layout.padded[layer + 1]), add=bias)


class _Emitter(MatrixEmitter):
    def __init__(self, code: Function, layout: WeightLayout) -> None:
        super().__init__(code, layout.lanes)
        self.layout = layout

    def layer_inputs(self, tile_activations: str) -> list[Matrix]:
        """One tile's input to each layer."""
        strides = self.layout.strides[:-1]
        return [
            self.matrix_at(tile_activations, TILE * sum(strides[:layer]), stride)
            for layer, stride in enumerate(strides)
        ]

    def forward(self, save_activations: bool) -> None:
        code = self.code
        layout = self.layout
        last_layer = len(layout.sizes) - 2
        scratch = None if save_activations else code.stack("f32", layout.tile_activations_size)
        result = Matrix(code.stack("f32", TILE * layout.strides[-1]), layout.strides[-1])
        with code.loop("%begin", "%end", TILE) as first:
            count = code.i64("smin", code.i64("sub", "%end", first), TILE)
            tiles = [*self.layer_inputs(scratch or self._saved_activations(first)), result]

            def input_address(row: str) -> str:
                chosen = code.load("i64", code.offset("%rows", "i64", code.i64("add", first, row)))
                return self.address(Matrix("%inputs", layout.sizes[0]), chosen)

            self.load_rows(tiles[0], layout.sizes[0], count, TILE, input_address)
            for layer, (inputs, outputs) in enumerate(pairwise(tiles)):
                self.linear(layout, layer, "%packed", outputs, inputs, TILE, relu=layer < last_layer)
            with code.loop(0, count) as row:
                target = self.address(Matrix("%outputs", layout.sizes[-1]), code.i64("add", first, row))
                code.copy(target, self.address(result, row), 4 * layout.sizes[-1])

    def backward(self) -> None:
        """Each work item is a part of the batch, and writes a gradient of its own.

        `%row_counts` holds the number of rows in the batch, and then the number in one part.
        """
        code = self.code
        layout = self.layout
        total_rows = code.load("i64", code.offset("%row_counts", "i64", 0))
        rows_per_part = code.load("i64", code.offset("%row_counts", "i64", 1))
        # For one tile, the gradient with respect to each layer's output.
        deltas = [Matrix(code.stack("f32", TILE * stride), stride) for stride in layout.strides[1:]]
        with code.loop("%begin", "%end") as part:
            gradient = self.address(Matrix("%gradients", layout.gradient_size), part)
            code.zero(gradient, 4 * layout.gradient_size)
            begin = code.i64("mul", part, rows_per_part)
            end = code.i64("smin", code.i64("add", begin, rows_per_part), total_rows)
            with code.loop(begin, end, TILE) as first:
                output_gradient = self.submatrix(Matrix("%output_gradient", layout.sizes[-1]), first)
                count = code.i64("smin", code.i64("sub", end, first), TILE)
                row_address = functools.partial(self.address, output_gradient)
                self.load_rows(deltas[-1], layout.sizes[-1], count, TILE, row_address)
                layer_inputs = self.layer_inputs(self._saved_activations(first))
                for layer in reversed(range(len(layer_inputs))):
                    inputs = layer_inputs[layer]
                    delta = deltas[layer]
                    self.add_weight_gradient(layout, layer, gradient, delta, inputs, TILE)
                    if layer > 0:
                        earlier = deltas[layer - 1]
                        self.input_gradient(layout, layer, "%packed", earlier, delta, TILE, where_positive=inputs)

    def _saved_activations(self, first_row: str) -> str:
        return self.address(Matrix("%activations", self.layout.tile_activations_size // TILE), first_row)


@functools.cache
def compiled(sizes: tuple[int, ...], machine: Machine, name: str) -> TensorFunction:
    """One of the functions in `POINTERS`, for a network with these layer sizes."""
    pointers = POINTERS[name]
    layout = WeightLayout(sizes, machine)
    module = Module()
    with tensor_function.defining(module, pointers, grain=1 if name == "backward" else TILE) as code:
        emitter = _Emitter(code, layout)
        if name == "backward":
            emitter.backward()
        else:
            emitter.forward(save_activations=name == "forward")
    return TensorFunction(module, machine, len(pointers), layout.operations // 2)
