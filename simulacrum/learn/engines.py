"""Runs a network forward and backward between fixed tensors: in our own CPU code where it can, or else by autograd."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from simulacrum.errors import KernelUnavailable
from simulacrum.kernels import availability, cpu
from simulacrum.kernels.library import mlp, training
from simulacrum.learn.calls import Call
from simulacrum.learn.networks import MLP

_MAX_INPUTS_AT_ONCE = {"cpu": 2**23, "cuda": 2**28}


class Engine(ABC):
    """Makes the calls that run one network. They read `inputs[rows]`, or without `rows`, `inputs[: len(out)]`."""

    @abstractmethod
    def predictor(self, inputs: Tensor, rows: Tensor | None, out: Tensor) -> Call:
        """A forward pass into `out` that no backward pass will follow."""

    @abstractmethod
    def forward_and_backward(
        self, inputs: Tensor, rows: Tensor | None, out: Tensor, out_gradient: Tensor, gradient: Tensor
    ) -> tuple[Call, Call]:
        """A forward pass into `out`, and a backward pass from `out_gradient` to the parameters' flat `gradient`."""

    def sync_weights(self) -> None:  # noqa: B027
        """Must follow any change to the network's weights, since an engine may keep a copy of them."""


def engine_for(network: nn.Module) -> Engine:
    if isinstance(network, MLP) and next(network.parameters()).is_cpu:
        inputs, *hidden, outputs = network.sizes
        if max(inputs, outputs) <= mlp.MAX_INPUT_WIDTH and max(hidden) <= mlp.MAX_HIDDEN_WIDTH:
            try:
                return Native(network)
            except KernelUnavailable as error:
                availability.warn_of_fallback(str(error))
    return Autograd(network)


class Autograd(Engine):
    """Runs any network in torch."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.parameters = list(network.parameters())

    def predictor(self, inputs: Tensor, rows: Tensor | None, out: Tensor) -> Call:
        chunk_rows = max(1, _MAX_INPUTS_AT_ONCE[inputs.device.type] // max(64, inputs[0].numel()))

        @torch.no_grad()
        def predict() -> None:
            for start in range(0, len(out), chunk_rows):
                chunk = slice(start, min(start + chunk_rows, len(out)))
                out[chunk] = self.network(inputs[chunk] if rows is None else inputs.index_select(0, rows[chunk]))

        return predict

    def forward_and_backward(
        self, inputs: Tensor, rows: Tensor | None, out: Tensor, out_gradient: Tensor, gradient: Tensor
    ) -> tuple[Call, Call]:
        pending: list[Tensor] = []  # The output, with its autograd graph, between the two passes.

        @torch.enable_grad()
        def forward() -> None:
            pending.append(self.network(inputs[: len(out)] if rows is None else inputs.index_select(0, rows)))
            out.copy_(pending[0].detach())

        def backward() -> None:
            _backpropagate(pending.pop(), out_gradient, self.parameters, gradient)

        return forward, backward


def _backpropagate(out: Tensor, out_gradient: Tensor, parameters: list[nn.Parameter], flat_gradient: Tensor) -> None:
    gradients = torch.autograd.grad(out, parameters, out_gradient)
    torch.cat([x.reshape(-1) for x in gradients], out=flat_gradient)


class Native(Engine):
    """Runs a small MLP on the CPU with `kernels.library.mlp`, on a packed copy of its weights."""

    def __init__(self, network: MLP) -> None:
        if obstacle := availability.why_no_cpu_kernels():
            raise KernelUnavailable(obstacle)
        machine = cpu.Machine.host()
        self.network = network
        self.layout = mlp.WeightLayout(network.sizes, machine)
        self.weight_indices = self.layout.weight_indices()
        self.packed = torch.empty(self.layout.packed_size, dtype=torch.float32, device="cpu")
        self.flat_weights = self.packed.new_empty(int(self.weight_indices.max()) + 1)
        self._functions = {name: mlp.compiled(network.sizes, machine, name) for name in mlp.POINTERS}
        self._pack = training.pack_weights.bind(
            len(self.packed), packed=self.packed, weight_indices=self.weight_indices, weights=self.flat_weights
        )
        self._parameters = list(network.parameters())
        self._all_rows = torch.arange(0, device="cpu")
        self._scratch_by_shape: dict[tuple[int, ...], Tensor] = {}
        self.sync_weights()

    def sync_weights(self) -> None:
        with torch.no_grad():
            tensors = self._parameters if self.network.embedding is None else self.network.folded_parameters()
            torch.cat([x.view(-1) for x in tensors], out=self.flat_weights)
        self._pack()

    def predictor(self, inputs: Tensor, rows: Tensor | None, out: Tensor) -> Call:
        return self._bind("predict", len(out), inputs=inputs, rows=self._rows_or_all(rows, len(out)), outputs=out)

    def forward_and_backward(
        self, inputs: Tensor, rows: Tensor | None, out: Tensor, out_gradient: Tensor, gradient: Tensor
    ) -> tuple[Call, Call]:
        n = len(out)
        layout = self.layout
        tiles = -(-n // mlp.TILE)
        # Threads share the batch in parts. Their number depends on the batch alone, so any thread count sums alike.
        parts = min(64, max(2, 1 << (n // 1024).bit_length()), tiles)
        rows_per_part = -(-tiles // parts) * mlp.TILE
        activations = self._scratch(tiles * layout.tile_activations_size)
        partial_gradients = self._scratch(parts, layout.gradient_size)
        has_embedding = self.network.embedding is not None
        folded_gradient = torch.empty_like(self.flat_weights) if has_embedding else gradient

        forward = self._bind(
            "forward", n, inputs=inputs, rows=self._rows_or_all(rows, n), outputs=out, activations=activations
        )
        backward_by_part = self._bind(
            "backward",
            parts,
            passes_per_item=2 * n // parts,
            activations=activations,
            output_gradient=out_gradient,
            row_counts=torch.tensor([n, rows_per_part], device="cpu"),
            gradients=partial_gradients,
        )
        unpack = training.unpack_gradient.bind(
            layout.gradient_size,
            partial_gradients=partial_gradients,
            weight_indices=self.weight_indices,
            gradient=folded_gradient,
            parts=parts,
        )

        def backward() -> None:
            backward_by_part()
            unpack()
            if has_embedding:  # Autograd takes the gradient the rest of the way, through the folding.
                with torch.enable_grad():
                    folded = torch.cat([x.view(-1) for x in self.network.folded_parameters()])
                _backpropagate(folded, folded_gradient, self._parameters, gradient)

        return forward, backward

    def _bind(self, name: str, items: int, passes_per_item: int = 1, **tensors: Tensor) -> Call:
        """`passes_per_item` is an item's cost in forward passes of one row, which decides how many threads to use."""
        assert all(x.is_contiguous() for x in tensors.values())
        tensors["packed"] = self.packed
        in_order = [tensors[pointer] for pointer in mlp.POINTERS[name]]
        return self._functions[name].bind(items, *in_order, operations=passes_per_item * self.layout.operations // 2)

    def _rows_or_all(self, rows: Tensor | None, n: int) -> Tensor:
        if rows is not None:
            return rows
        if len(self._all_rows) < n:
            self._all_rows = torch.arange(n, device="cpu")
        return self._all_rows

    def _scratch(self, *shape: int) -> Tensor:
        """Minibatches of one size share their scratch memory."""
        if shape not in self._scratch_by_shape:
            self._scratch_by_shape[shape] = self.packed.new_empty(shape)
        return self._scratch_by_shape[shape]
