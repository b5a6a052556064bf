"""A small ReLU network's forward and backward passes as CPU vector code.

A tile of rows goes through all layers while it is in the nearest caches, and bias, ReLU and its derivative are
applied in registers. Unlike an env's kernel this uses fused multiply-adds, so its bits depend on the processor,
though never on the number of threads.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cpu import Machine, tensor_function
from ..cpu.code import Function, Module, vector_type
from ..cpu.tensor_function import TensorFunction

TILE = 64
# Past these, a layer no longer stays in cache, and torch's own products are as quick.
WIDEST_INPUT, WIDEST_LAYER = 1024, 512
# Each function's arguments. `forward` is `predict` that also keeps the activations, for `backward`.
POINTERS = {
    "predict": ["packed", "inputs", "rows", "outputs"],
    "forward": ["packed", "inputs", "rows", "outputs", "kept"],
    "backward": ["packed", "kept", "slopes", "span", "gradients"],
}


class Matrix(NamedTuple):
    pointer: str
    row_stride: int
    column_stride: int = 1

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.pointer, self.column_stride, self.row_stride)


class Shape:
    """Where everything lies, in floats. Rows are padded with zeros to whole vectors."""

    def __init__(self, sizes: Sequence[int], machine: Machine) -> None:
        self.sizes, self.lanes = list(sizes), machine.vector_bits // 32
        self.padded = [-(-size // self.lanes) * self.lanes for size in sizes]
        # A stride that is a multiple of 256 bytes would crowd a column into a quarter of the cache's sets.
        self.strides = [size + 16 * (size % 64 == 0) for size in self.padded]
        self.weights, self.biases, self.transposes = [], [], []
        end = 0
        for stride, outputs in zip(self.strides, self.padded[1:], strict=False):
            self.weights.append(end)
            self.biases.append(end + outputs * stride)
            end += outputs * stride + outputs
        self.gradient_size = end
        for inputs, stride in zip(sizes, self.strides[1:], strict=False):
            self.transposes.append(end)
            end += inputs * stride
        self.packed_size = end
        self.kept_size = TILE * sum(self.strides[:-1])
        self.operations = sum(a * b for a, b in pairwise(self.padded))

    def sources(self) -> Tensor:
        """For each packed float, its place among the weights and biases joined in order, or -1."""
        places, start = torch.full((self.packed_size,), -1, device="cpu"), 0
        for layer, (inputs, outputs) in enumerate(pairwise(self.sizes)):
            numbers = torch.arange(start, start := start + (inputs + 1) * outputs, device="cpu")
            weight, bias = numbers[:-outputs].view(outputs, inputs), numbers[-outputs:]
            places.as_strided((outputs, inputs), (self.strides[layer], 1), self.weights[layer]).copy_(weight)
            places.as_strided((outputs, inputs), (1, self.strides[layer + 1]), self.transposes[layer]).copy_(weight)
            places[self.biases[layer] :][:outputs] = bias
        return places


class _Emitter:
    def __init__(self, code: Function, shape: Shape) -> None:
        self.code, self.shape, self.vector = code, shape, vector_type("f32", shape.lanes)

    def at(self, matrix: Matrix, row: Any, column: Any = 0) -> str:
        pointer = matrix.pointer
        for index, stride in ((row, matrix.row_stride), (column, matrix.column_stride)):
            pointer = self.code.offset(pointer, "f32", index and self.code.i64("mul", index, stride))
        return pointer

    def moved(self, matrix: Matrix, row: Any, column: Any = 0) -> Matrix:
        return matrix._replace(pointer=self.at(matrix, row, column))

    def packed(self, base: str, start: int, stride: int) -> Matrix:
        return Matrix(self.code.offset(base, "f32", start), stride)

    def activations(self, start: str) -> list[Matrix]:
        """One tile's input to each layer."""
        strides = self.shape.strides[:-1]
        return [self.packed(start, TILE * sum(strides[:layer]), stride) for layer, stride in enumerate(strides)]

    def product(
        self,
        out: Matrix,
        a: Matrix,
        b: Matrix,
        sizes: tuple[int, int, int],
        start: Matrix | None,
        gate: Matrix | str | None = None,
    ) -> None:
        """out = start + a @ b, for `sizes` of rows, inner and columns.

        With a `gate`, which is a matrix or "itself", it is zero where that is not positive.
        """
        rows, inner, columns = sizes
        lanes = self.shape.lanes
        registers, widest = (24, 4) if lanes == 16 else (12, 2)
        for column, vectors in self._pieces(columns // lanes, widest):
            offset = column and self.code.i64("mul", column, lanes)
            for row, height in self._pieces(rows, min(8, registers // vectors)):
                corner = [self.moved(x, row, offset) if isinstance(x, Matrix) else x for x in (out, start, gate)]
                self._block(self.moved(a, row), self.moved(b, 0, offset), (height, inner, vectors), *corner)

    def _pieces(self, count: int, size: int) -> Any:
        """A loop over whole pieces, and then what is left: each as its start and its size."""
        whole = count - count % size
        if whole:
            with self.code.loop(0, whole, size) as start:
                yield start, size
        if count % size:
            yield whole, count % size

    def _block(self, a: Matrix, b: Matrix, sizes: tuple[int, int, int], out: Any, start: Any, gate: Any) -> None:
        """As much of a product as the registers hold."""
        code, vector, lanes = self.code, self.vector, self.shape.lanes
        height, inner, vectors = sizes
        cells = [(row, column * lanes) for row in range(height) for column in range(vectors)]
        sums = {
            cell: code.variable(vector, code.load(vector, self.at(start, *cell)) if start else "zeroinitializer")
            for cell in cells
        }
        for first, count in self._pieces(inner, 4):
            left, right = self.moved(a, 0, first), self.moved(b, first)
            for step in range(count):
                loaded = {c: code.load(vector, self.at(right, step, c)) for c in range(0, vectors * lanes, lanes)}
                for row in range(height):
                    factor = code.splat("f32", lanes, code.load("f32", self.at(left, row, step)))
                    for column, other in loaded.items():
                        operands = [(vector, x) for x in (factor, other, code.load(vector, sums[row, column]))]
                        code.store(
                            vector, code.intrinsic(f"llvm.fmuladd.v{lanes}f32", vector, *operands), sums[row, column]
                        )
        for cell in cells:
            value = code.load(vector, sums[cell])
            if gate:  # As in torch, a NaN goes through.
                tested = value if gate == "itself" else code.load(vector, self.at(gate, *cell))
                shut = code(f"fcmp ole {vector} {tested}, zeroinitializer")
                value = code(f"select {vector_type('i1', lanes)} {shut}, {vector} zeroinitializer, {vector} {value}")
            code.store(vector, value, self.at(out, *cell))

    def fill(self, tile: Matrix, layer: int, count: str, source: Callable[[str], str]) -> None:
        """Copies `count` rows into a tile, and zeroes the padding and the other rows."""
        code, size, padded = self.code, self.shape.sizes[layer], self.shape.padded[layer]
        with code.loop(0, count) as row:
            if padded > size:
                code.store(self.vector, "zeroinitializer", self.at(tile, row, padded - self.shape.lanes))
            code.copy(self.at(tile, row), source(row), 4 * size)
        with code.loop(count, TILE) as row:
            code.zero(self.at(tile, row), 4 * padded)

    def forward(self, keep: bool) -> None:
        code, shape = self.code, self.shape
        last, spare = len(shape.sizes) - 2, None if keep else code.stack("f32", shape.kept_size)
        result = Matrix(code.stack("f32", TILE * shape.strides[-1]), shape.strides[-1])
        with code.loop("%begin", "%end", TILE) as first:
            count = code.i64("smin", code.i64("sub", "%end", first), TILE)
            layers = [*self.activations(spare or self._kept(first)), result]

            def source(row: str) -> str:
                chosen = code.load("i64", code.offset("%rows", "i64", code.i64("add", first, row)))
                return self.at(Matrix("%inputs", shape.sizes[0]), chosen)

            self.fill(layers[0], 0, count, source)
            for layer, (inputs, outputs) in enumerate(pairwise(layers)):
                weight = self.packed("%packed", shape.transposes[layer], shape.strides[layer + 1])
                sizes = TILE, shape.sizes[layer], shape.padded[layer + 1]
                bias = self.packed("%packed", shape.biases[layer], 0)
                self.product(outputs, inputs, weight, sizes, bias, "itself" if layer < last else None)
            with code.loop(0, count) as row:
                target = self.at(Matrix("%outputs", shape.sizes[-1]), code.i64("add", first, row))
                code.copy(target, self.at(result, row), 4 * shape.sizes[-1])

    def backward(self) -> None:
        """An item is a part of the batch, with a gradient of its own. `%span` is the rows in all, and in a part."""
        code, shape = self.code, self.shape
        total, per_part = (code.load("i64", code.offset("%span", "i64", at)) for at in range(2))
        slopes = [Matrix(code.stack("f32", TILE * stride), stride) for stride in shape.strides[1:]]
        one = code.variable("f32", 1.0)
        with code.loop("%begin", "%end") as part:
            gradient = self.at(Matrix("%gradients", shape.gradient_size), part)
            code.zero(gradient, 4 * shape.gradient_size)
            begin = code.i64("mul", part, per_part)
            end = code.i64("smin", code.i64("add", begin, per_part), total)
            with code.loop(begin, end, TILE) as first:
                given = self.moved(Matrix("%slopes", shape.sizes[-1]), first)
                self.fill(
                    slopes[-1], -1, code.i64("smin", code.i64("sub", end, first), TILE), lambda row: self.at(given, row)
                )
                for layer, inputs in reversed(list(enumerate(self.activations(self._kept(first))))):
                    slope, stride, width = slopes[layer], shape.strides[layer], shape.padded[layer]
                    weights, biases = (self.packed(gradient, x[layer], stride) for x in (shape.weights, shape.biases))
                    outputs = shape.sizes[layer + 1]
                    self.product(weights, slope.transposed, inputs, (outputs, TILE, width), weights)
                    self.product(biases, Matrix(one, 0, 0), slope, (1, TILE, shape.padded[layer + 1]), biases)
                    if layer:
                        weight = self.packed("%packed", shape.weights[layer], stride)
                        self.product(slopes[layer - 1], slope, weight, (TILE, outputs, width), None, inputs)

    def _kept(self, first: str) -> str:
        return self.at(Matrix("%kept", self.shape.kept_size // TILE), first)


@functools.cache
def compiled(sizes: tuple[int, ...], machine: Machine, name: str) -> TensorFunction:
    """One of the functions in `POINTERS`."""
    pointers = POINTERS[name]
    module = Module()
    with tensor_function.defining(module, pointers, grain=1 if name == "backward" else TILE) as code:
        emitter = _Emitter(code, Shape(sizes, machine))
        emitter.backward() if name == "backward" else emitter.forward(keep=name == "forward")
    return TensorFunction(module, machine, len(pointers), emitter.shape.operations // 2)
