"""The learners' networks, as plain torch modules."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMALLEST_IMAGE = 36


def _initialised(layer: nn.Linear | nn.Conv2d, gain: float, generator: torch.Generator) -> nn.Module:
    """Made on the meta device, so that torch's global generator is left alone."""
    layer = layer.to_empty(device="cpu")
    nn.init.orthogonal_(layer.weight, gain, generator)
    assert layer.bias is not None
    # With no bias, every hidden unit would be shut at the mean input, and could not learn what to do there.
    nn.init.normal_(layer.bias, 0, 0.1 * (gain > 1), generator)
    return layer


class MLP(nn.Module):
    """ReLU layers. With `tasks`, that many last inputs are one-hot, and stand for a learned embedding."""

    def __init__(
        self, sizes: Sequence[int], gain: float, generator: torch.Generator, tasks: int = 0, task_size: int = 0
    ) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        self.embedding = (
            nn.Parameter(torch.randn(tasks, task_size, generator=generator, device="cpu")) if tasks else None
        )
        shapes = list(pairwise([sizes[0] - tasks + task_size * bool(tasks), *sizes[1:]]))
        gains = [math.sqrt(2)] * (len(shapes) - 1) + [gain]
        self.layers = nn.ModuleList(
            _initialised(nn.Linear(*shape, device="meta"), gain, generator)
            for shape, gain in zip(shapes, gains, strict=True)
        )

    def dense(self) -> list[Tensor]:
        """Each layer's weight and bias, with the embedding folded into the first weight."""
        tensors: list[Tensor] = list(self.layers.parameters())
        if self.embedding is not None:
            plain, of_task = tensors[0].tensor_split([-self.embedding.shape[1]], 1)
            tensors[0] = torch.cat([plain, of_task @ self.embedding.T], 1)
        return tensors

    def forward(self, x: Tensor) -> Tensor:
        tensors = self.dense()
        for weight, bias in zip(tensors[:-2:2], tensors[1::2], strict=False):
            x = F.linear(x, weight, bias).relu_()
        return F.linear(x, *tensors[-2:])


class CNN(nn.Module):
    """For uint8 images: the two small convolutions of Mnih et al. (2013), and one hidden layer."""

    def __init__(
        self, shape: Sequence[int], hidden: int, outputs: int, gain: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.channels_last = shape[-1] < SMALLEST_IMAGE
        channels, *sides = (shape[-1], *shape[:-1]) if self.channels_last else shape
        cells = math.prod((((side - 8) // 4 + 1) - 4) // 2 + 1 for side in sides)
        self.convolutions = nn.ModuleList(
            _initialised(nn.Conv2d(*sizes, device="meta"), math.sqrt(2), generator)
            for sizes in ((channels, 16, 8, 4), (16, 32, 4, 2))
        )
        self.top = MLP((32 * cells, hidden, outputs), gain, generator)

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2) if self.channels_last else x
        x = x.contiguous(memory_format=torch.channels_last).float().mul_(1 / 255)
        for convolution in self.convolutions:
            x = convolution(x).relu_()
        return self.top(x.permute(0, 2, 3, 1).flatten(1))


def is_image(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """uint8 [channels, height, width] or [height, width, channels], with sides of 36 or more."""
    return dtype == torch.uint8 and len(shape) == 3 and shape[1] >= SMALLEST_IMAGE <= max(shape[0], shape[2])
