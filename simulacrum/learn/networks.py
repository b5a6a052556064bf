"""The learners' networks, as plain torch modules."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_IMAGE_SIDE = 36
_RELU_GAIN = math.sqrt(2)


def _initialised(layer: nn.Linear | nn.Conv2d, gain: float, generator: torch.Generator) -> nn.Module:
    """Orthogonal initialisation. The layer comes on the meta device, so that torch's global generator is left alone."""
    layer = layer.to_empty(device="cpu")
    nn.init.orthogonal_(layer.weight, gain, generator)
    assert layer.bias is not None
    # With a zero bias, every hidden unit would be off at the mean input, and could not learn what to do there.
    is_hidden = gain > 1
    nn.init.normal_(layer.bias, 0, 0.1 if is_hidden else 0.0, generator)
    return layer


class MLP(nn.Module):
    """Linear layers with ReLU between them. `sizes` runs from the inputs to the outputs.

    In a mixed batch the last `num_tasks` inputs are one-hot, and select a learned embedding of the row's env.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        output_gain: float,
        generator: torch.Generator,
        num_tasks: int = 0,
        embedding_size: int = 0,
    ) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        self.embedding: nn.Parameter | None = None
        inputs = sizes[0]
        if num_tasks:
            self.embedding = nn.Parameter(torch.randn(num_tasks, embedding_size, generator=generator, device="cpu"))
            inputs += embedding_size - num_tasks
        shapes = list(pairwise([inputs, *sizes[1:]]))
        gains = [_RELU_GAIN] * (len(shapes) - 1) + [output_gain]
        self.layers = nn.ModuleList(
            _initialised(nn.Linear(*shape, device="meta"), gain, generator)
            for shape, gain in zip(shapes, gains, strict=True)
        )

    def folded_parameters(self) -> list[Tensor]:
        """Each layer's weight and bias in turn, with the embedding folded into the first weight."""
        tensors: list[Tensor] = list(self.layers.parameters())
        if self.embedding is not None:
            feature_weight, embedding_weight = tensors[0].tensor_split([-self.embedding.shape[1]], 1)
            tensors[0] = torch.cat([feature_weight, embedding_weight @ self.embedding.T], 1)
        return tensors

    def forward(self, x: Tensor) -> Tensor:
        *hidden, output_weight, output_bias = self.folded_parameters()
        for weight, bias in zip(hidden[::2], hidden[1::2], strict=True):
            x = F.linear(x, weight, bias).relu_()
        return F.linear(x, output_weight, output_bias)


class CNN(nn.Module):
    """For uint8 images: the two small convolutions of Mnih et al. (2013), and one hidden layer."""

    def __init__(
        self, shape: Sequence[int], hidden: int, outputs: int, output_gain: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.channels_last = shape[-1] < MIN_IMAGE_SIDE
        if self.channels_last:
            height, width, channels = shape
        else:
            channels, height, width = shape
        self.convolutions = nn.ModuleList()
        for out_channels, size, stride in ((16, 8, 4), (32, 4, 2)):
            convolution = nn.Conv2d(channels, out_channels, size, stride, device="meta")
            self.convolutions.append(_initialised(convolution, _RELU_GAIN, generator))
            channels = out_channels
            height = (height - size) // stride + 1
            width = (width - size) // stride + 1
        self.top = MLP((channels * height * width, hidden, outputs), output_gain, generator)

    def forward(self, x: Tensor) -> Tensor:
        if self.channels_last:
            x = x.permute(0, 3, 1, 2)
        x = x.contiguous(memory_format=torch.channels_last).float().mul_(1 / 255)
        for convolution in self.convolutions:
            x = convolution(x).relu_()
        return self.top(x.permute(0, 2, 3, 1).flatten(1))


def is_image(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether it is uint8 [channels, height, width] or [height, width, channels], with sides that are long enough."""
    if dtype != torch.uint8 or len(shape) != 3:
        return False
    return shape[1] >= MIN_IMAGE_SIDE and max(shape[0], shape[2]) >= MIN_IMAGE_SIDE
