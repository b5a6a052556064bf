"""Runs a network forward and backward between fixed tensors: in our own CPU code where it can, or else by autograd."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from simulacrum.errors import KernelUnavailable
from simulacrum.kernels import availability, cpu
from simulacrum.kernels.library import mlp, training
from simulacrum.learn.calls import Call
from simulacrum.learn.networks import MLP

_MOST_INPUTS_AT_ONCE = {"cpu": 2**23, "cuda": 2**28}


class Engine(ABC):
    """Its calls read `inputs[rows]`, or with no `rows` as many first rows as `out` has."""

    @abstractmethod
    def predictor(self, inputs: Tensor, rows: Tensor | None, out: Tensor) -> Call: ...

    @abstractmethod
    def trainer(
        self, inputs: Tensor, rows: Tensor | None, out: Tensor, slopes: Tensor, gradient: Tensor
    ) -> tuple[Call, Call]:
        """A forward call, and a backward one from the `slopes` of `out` to the flat `gradient` of the parameters."""

    def refresh(self) -> None:  # noqa: B027
        """Must follow any change to the weights."""


def engine_for(network: nn.Module) -> Engine:
    if isinstance(network, MLP) and next(network.parameters()).is_cpu:
        inputs, *layers = network.sizes
        if inputs <= mlp.WIDEST_INPUT and max(layers[:-1]) <= mlp.WIDEST_LAYER and layers[-1] <= mlp.WIDEST_INPUT:
            try:
                return Native(network)
            except KernelUnavailable as error:
                availability.warn_of_fallback(str(error))
    return Autograd(network)


class Autograd(Engine):
    def __init__(self, network: nn.Module) -> None:
        self.network, self.parameters = network, list(network.parameters())

    def predictor(self, inputs: Tensor, rows: Tensor | None, out: Tensor) -> Call:
        size = max(1, _MOST_INPUTS_AT_ONCE[inputs.device.type] // max(64, inputs[0].numel()))

        @torch.no_grad()
        def predict() -> None:
            for start in range(0, len(out), size):
                piece = slice(start, min(start + size, len(out)))
                out[piece] = self.network(inputs[piece] if rows is None else inputs.index_select(0, rows[piece]))

        return predict

    def trainer(
        self, inputs: Tensor, rows: Tensor | None, out: Tensor, slopes: Tensor, gradient: Tensor
    ) -> tuple[Call, Call]:
        results: list[Tensor] = []

        @torch.enable_grad()
        def forward() -> None:
            results.append(self.network(inputs[: len(out)] if rows is None else inputs.index_select(0, rows)))
            out.copy_(results[0].detach())

        return forward, lambda: _flat_gradient(results.pop(), slopes, self.parameters, gradient)


def _flat_gradient(result: Tensor, slopes: Tensor, parameters: list[nn.Parameter], out: Tensor) -> None:
    torch.cat([x.reshape(-1) for x in torch.autograd.grad(result, parameters, slopes)], out=out)


class Native(Engine):
    def __init__(self, network: MLP) -> None:
        if obstacle := availability.why_no_cpu_kernels():
            raise KernelUnavailable(obstacle)
        self.network, self.machine = network, cpu.Machine.host()
        self._functions = {name: mlp.compiled(network.sizes, self.machine, name) for name in mlp.POINTERS}
        self.shape = mlp.Shape(network.sizes, self.machine)
        self.sources = self.shape.sources()
        self.packed = torch.empty(self.shape.packed_size, dtype=torch.float32, device="cpu")
        self.joined = self.packed.new_empty(int(self.sources.max()) + 1)
        self._pack = training.pack_weights.bind(len(self.packed), self.packed, self.sources, self.joined)
        self._parameters = list(network.parameters())
        self._counting = torch.arange(0, device="cpu")
        self._scratch: dict[tuple[int, ...], Tensor] = {}
        self.refresh()

    def refresh(self) -> None:
        with torch.no_grad():
            tensors = self._parameters if self.network.embedding is None else self.network.dense()
            torch.cat([x.view(-1) for x in tensors], out=self.joined)
        self._pack()

    def predictor(self, inputs: Tensor, rows: Tensor | None, out: Tensor) -> Call:
        return self._bind("predict", len(out), 1, inputs, self._or_all(rows, len(out)), out)

    def trainer(
        self, inputs: Tensor, rows: Tensor | None, out: Tensor, slopes: Tensor, gradient: Tensor
    ) -> tuple[Call, Call]:
        n, shape = len(out), self.shape
        tiles = -(-n // mlp.TILE)
        parts = min(64, max(2, 1 << (n // 1024).bit_length()), tiles)
        kept, partial = self._kept(tiles * shape.kept_size), self._kept(parts, shape.gradient_size)
        span = torch.tensor([n, -(-tiles // parts) * mlp.TILE], device="cpu")
        dense = gradient if self.network.embedding is None else torch.empty_like(self.joined)
        sum_parts = self._bind("backward", parts, 2 * n // parts, kept, slopes, span, partial)
        unpack = training.unpack_gradient.bind(shape.gradient_size, partial, self.sources, dense, parts=parts)

        def backward() -> None:
            sum_parts()
            unpack()
            if dense is not gradient:
                with torch.enable_grad():
                    joined = torch.cat([x.view(-1) for x in self.network.dense()])
                _flat_gradient(joined, dense, self._parameters, gradient)

        return self._bind("forward", n, 1, inputs, self._or_all(rows, n), out, kept), backward

    def _bind(self, name: str, items: int, passes: int, *tensors: Tensor) -> Call:
        """Each item is so many passes of one row through the network."""
        assert all(x.is_contiguous() for x in tensors)
        return self._functions[name].bind(items, self.packed, *tensors, operations=passes * self.shape.operations // 2)

    def _or_all(self, rows: Tensor | None, n: int) -> Tensor:
        if rows is None and len(self._counting) < n:
            self._counting = torch.arange(n, device="cpu")
        return self._counting if rows is None else rows

    def _kept(self, *shape: int) -> Tensor:
        """Minibatches of one size share their scratch memory."""
        if shape not in self._scratch:
            self._scratch[shape] = self.packed.new_empty(shape)
        return self._scratch[shape]
