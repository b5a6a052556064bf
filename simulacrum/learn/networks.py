"""The built-in networks, as plain torch modules."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor, nn

from simulacrum.learn.inputs import Shaped, one_hot
from simulacrum.learn.task import MIN_IMAGE_SIDE

_RELU_GAIN = math.sqrt(2)
# Each convolution's channels, size, stride and padding.
_IMAGE_LAYERS = ((16, 8, 4, 0), (32, 4, 2, 0))
_BOARD_LAYERS = ((16, 3, 1, 1), (16, 3, 1, 1))


def initialised(layer: nn.Linear | nn.Conv2d, gain: float, generator: torch.Generator) -> nn.Module:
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
            initialised(nn.Linear(*shape, device="meta"), gain, generator)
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
    """Two convolutions for each part of the observation that has two or three axes, and then one hidden layer.

    An image gets the strided convolutions of Mnih et al. (2013), and a smaller board 3 by 3 ones that keep its size.
    Other parts go straight to the hidden layer, and so does a one-hot of the row's identity, if there are `identities`.
    """

    def __init__(
        self, space: Space, identities: int, hidden: int, outputs: int, output_gain: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        parts: Mapping[str | None, Space] = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
        self.shapes = {key: part.shape or () for key, part in parts.items()}
        self.identities = identities
        self.convolutions = nn.ModuleList()
        features = identities
        for shape in self.shapes.values():
            if len(shape) not in (2, 3):
                features += math.prod(shape)
                continue
            _, channels, height, width = _channels_first(torch.empty(1, *shape, device="meta")).shape
            is_image = min(height, width) >= MIN_IMAGE_SIDE
            for out_channels, size, stride, padding in _IMAGE_LAYERS if is_image else _BOARD_LAYERS:
                convolution = nn.Conv2d(channels, out_channels, size, stride, padding, device="meta")
                self.convolutions.append(initialised(convolution, _RELU_GAIN, generator))
                channels = out_channels
                height = (height + 2 * padding - size) // stride + 1
                width = (width + 2 * padding - size) // stride + 1
            features += channels * height * width
        if not self.convolutions:
            raise ValueError(f"the cnn needs an observation with two or three axes, and this one is {space}")
        self.top = MLP((features, hidden, outputs), output_gain, generator)

    def forward(self, inputs: Shaped) -> Tensor:
        convolutions = iter(self.convolutions)
        features = []
        for key, shape in self.shapes.items():
            x = inputs.obs if key is None else inputs.obs[key]
            if len(shape) in (2, 3):
                x = _channels_first(x).contiguous(memory_format=torch.channels_last)
                x = next(convolutions)(x).relu_()
                x = next(convolutions)(x).relu_().permute(0, 2, 3, 1)
            features.append(x.flatten(1))
        if inputs.identity is not None:
            features.append(one_hot(inputs.identity, range(self.identities)))
        return self.top(features[0] if len(features) == 1 else torch.cat(features, 1))


def _channels_first(x: Tensor) -> Tensor:
    """The channels are at the end whose size differs from the other two sizes, or else at the smaller end."""
    if x.dim() == 3:
        return x[:, None]
    first, middle, last = x.shape[1:]
    if middle >= MIN_IMAGE_SIDE and max(first, last) >= MIN_IMAGE_SIDE:
        channels_are_last = last < MIN_IMAGE_SIDE
    else:
        channels_are_last = middle != last and (first == middle or last < first)
    return x.permute(0, 3, 1, 2) if channels_are_last else x


class Recurrent(nn.Module):
    """A ReLU layer and then a GRU or LSTM cell. It has the form of a user's own recurrent network."""

    def __init__(
        self, cell: type[nn.GRUCell | nn.LSTMCell], inputs: int, hidden: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.encoder = initialised(nn.Linear(inputs, hidden, device="meta"), _RELU_GAIN, generator)
        self.cell = cell(hidden, hidden, device="meta").to_empty(device="cpu")
        for weight in (*self.cell.weight_ih.split(hidden), *self.cell.weight_hh.split(hidden)):
            nn.init.orthogonal_(weight, 1.0, generator)
        nn.init.zeros_(self.cell.bias_ih)
        nn.init.zeros_(self.cell.bias_hh)
        # The second gate is the one that keeps the old state. Starting it more open than shut lets memories last.
        nn.init.ones_(self.cell.bias_hh[hidden : 2 * hidden])

    def initial_state(self, batch: int) -> Tensor | tuple[Tensor, Tensor]:
        zeros = self.cell.weight_hh.new_zeros((batch, self.cell.hidden_size))
        return zeros if isinstance(self.cell, nn.GRUCell) else (zeros, zeros)

    def forward(
        self, x: Tensor, state: Tensor | tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor | tuple[Tensor, Tensor]]:
        state = self.cell(self.encoder(x).relu_(), state)
        return state if isinstance(state, Tensor) else state[0], state
