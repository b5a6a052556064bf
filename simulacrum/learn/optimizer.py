"""Adam over several networks at once, as a few calls that a CUDA graph can hold."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import training
from simulacrum.learn.calls import Call
from simulacrum.learn.distributed import ProcessGroup


class Adam(nn.Module):
    """It moves the networks' parameters into one flat tensor. Each network's gradient is shortened on its own."""

    first: Tensor
    second: Tensor
    record: Tensor

    def __init__(self, networks: Sequence[nn.Module], learning_rate: float, updates: int) -> None:
        super().__init__()
        parameters = [x for network in networks for x in network.parameters()]
        self.weights = torch.cat([x.detach().flatten() for x in parameters])
        nn.utils.vector_to_parameters(self.weights, parameters)
        self.sizes = [sum(x.numel() for x in network.parameters()) for network in networks]
        self.gradient = torch.zeros_like(self.weights)
        self.gradients = self.gradient.split(self.sizes)
        for name in ("first", "second"):
            self.register_buffer(name, torch.zeros_like(self.weights))
        self.register_buffer("record", self.weights.new_tensor([0, 0, 0, 1, 1, 0], dtype=torch.float64))
        self.schedule(learning_rate, updates)

    def schedule(self, learning_rate: float, updates: int) -> None:
        """The rate falls linearly from this to zero over so many updates, counting those already made."""
        self.record[training.RATE], self.record[training.UPDATES_IN_ALL] = learning_rate, updates

    def stepper(self, samples: Sequence[float], longest: float, world: ProcessGroup) -> list[Call]:
        """Each network's gradient is taken to be a sum over so many samples, on all ranks together."""
        calls: list[Call] = [*world.summing(self.gradient), training.tick.bind(1, self.record)]
        tensors = (x.split(self.sizes) for x in (self.weights, self.gradient, self.first, self.second))
        for count, weights, gradient, *moments in zip(samples, *tensors, strict=True):
            length = weights.new_empty(1)
            calls.append(partial(torch.linalg.vector_norm, gradient, keepdim=True, out=length))
            calls.append(
                training.adam.bind(
                    len(weights),
                    weights,
                    gradient,
                    *moments,
                    length,
                    self.record,
                    samples=float(count),
                    longest=longest,
                )
            )
        return calls

    def healthy(self) -> bool:
        return bool(self.weights.isfinite().all() & self.second.isfinite().all())
