"""What `network=` may be, and the modules that each choice gives."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from gymnasium import Space
from torch import nn

from simulacrum.envs import registry
from simulacrum.learn.heads import WithHeads
from simulacrum.learn.inputs import Encoder, shaped_space
from simulacrum.learn.networks import CNN, MLP, Recurrent
from simulacrum.learn.task import Task
from simulacrum.support.generators import torch_generators_seeded

# A built-in's name, "file.py:Class", a class or a function that takes the observation space, or a module to copy.
Network = str | Callable[[Space], nn.Module] | nn.Module | None

_CELLS: dict[str, type[nn.GRUCell | nn.LSTMCell]] = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}
BUILT_IN = ("mlp", "cnn", *_CELLS)
_OWN = "own:"
_ACTOR_OUTPUT_GAIN = 0.01  # Small, so that a new policy is nearly uniform.
_EXAMPLE_ROWS = 3


def loaded(network: Network) -> Network:
    """With "file.py:Class" replaced by that class."""
    if isinstance(network, str) and network not in BUILT_IN:
        if ":" not in network:
            raise ValueError(f"unknown network {network!r}: use one of {', '.join(BUILT_IN)}, or file.py:Class")
        network = registry.load(network)
    if not (network is None or isinstance(network, str) or callable(network)):
        raise TypeError(f"network must be a name, an nn.Module or its class; got {network!r}")
    return network


def is_recurrent(network: Network) -> bool:
    return network in _CELLS if isinstance(network, str) else hasattr(_unwrapped(network), "initial_state")


def _unwrapped(network: object) -> object:
    return _unwrapped(network.func) if isinstance(network, partial) else network


def as_saved(saved_name: str, given: Network) -> Network:
    """The network for a checkpoint's weights. A checkpoint never runs code, so a user's own must be given again."""
    if saved_name.startswith(_OWN):
        if given is None or isinstance(given, str):
            name = saved_name.removeprefix(_OWN)
            raise ValueError(
                f"the run was trained with a network of its own, so name it again: network={name}, or "
                f"--network file.py:{name}"
            )
        return given
    if given is not None and given != saved_name:
        raise ValueError(f"the run has network = {saved_name}, and cannot go on with {name_of(given)}")
    return saved_name


def name_of(network: object) -> str:
    network = _unwrapped(network)
    return network if isinstance(network, str) else getattr(network, "__name__", type(network).__name__)


class NetworkChoice(NamedTuple):
    name: str  # As a checkpoint stores it.
    own: Callable[[Space], nn.Module] | nn.Module | None = None

    @classmethod
    def of(cls, network: Network, task: Task) -> "NetworkChoice":
        network = loaded(network)
        if network is None:
            return cls("cnn" if any(part.is_image for part in task.obs_parts.values()) else "mlp")
        return cls(network) if isinstance(network, str) else cls(_OWN + name_of(network), network)

    @property
    def takes_flat_features(self) -> bool:
        return self.own is None and self.name != "cnn"

    @property
    def has_separate_critic(self) -> bool:
        return self.name in ("mlp", "cnn")

    def actor(self, encoder: Encoder, hidden: int, with_values: bool, generator: torch.Generator) -> nn.Module:
        """It gives the action head, and after that the values if they are wanted and no critic gives them."""
        task = encoder.task
        if self.has_separate_critic:
            return self._separate(encoder, hidden, task.action_head.width, _ACTOR_OUTPUT_GAIN, generator)
        widths = [task.action_head.width, task.num_values] if with_values else [task.action_head.width]
        gains = [_ACTOR_OUTPUT_GAIN, 1.0][: len(widths)]
        example = encoder.encode(*_example_batch(task))
        if self.own is None:
            body = Recurrent(_CELLS[self.name], task.num_features, hidden, generator).float()
            return WithHeads(body, example, widths, gains, 0, generator).float()

        seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        with torch.device("cpu") as cpu, torch_generators_seeded(seed, cpu):
            space = shaped_space(task, encoder.normalises)
            own = self._build_own(space).to("cpu", torch.float32)
            try:
                network = WithHeads(own, example, widths, gains, task.one_hot_width, generator).float()
            except RuntimeError as error:
                error.add_note(
                    f"{name_of(self.own)} was converted to float32, and then called on {_EXAMPLE_ROWS} observations "
                    f"from {space} to find the size of its features."
                )
                raise
        _make_savable(own)
        return network

    def critic(self, encoder: Encoder, hidden: int, generator: torch.Generator) -> nn.Module:
        return self._separate(encoder, hidden, encoder.task.num_values, 1.0, generator)

    def _separate(
        self, encoder: Encoder, hidden: int, outputs: int, gain: float, generator: torch.Generator
    ) -> nn.Module:
        task = encoder.task
        if self.name == "cnn":
            space = shaped_space(task, encoder.normalises)
            return CNN(space, task.one_hot_width, hidden, outputs, gain, generator).float()
        sizes = task.num_features, hidden, hidden, outputs
        return MLP(sizes, gain, generator, len(task.env_names), task.embedding_size).float()

    def _build_own(self, space: Space) -> nn.Module:
        assert self.own is not None
        if isinstance(self.own, nn.Module):
            return _copy_of(self.own)
        try:
            inspect.signature(self.own).bind(space)
        except TypeError as error:
            raise TypeError(
                f"{name_of(self.own)} is called with one argument, the observation space, and does not fit that: "
                f"{error}. Give it that parameter, bind any others with functools.partial, or pass an instance"
            ) from None
        module = self.own(space)
        if not isinstance(module, nn.Module):
            raise TypeError(f"network must give an nn.Module, and {name_of(self.own)} gave {type(module).__name__}")
        return module


def _make_savable(module: nn.Module) -> None:
    """A checkpoint holds only tensors, and is loaded in place, which an expanded tensor does not allow."""
    for name, x in module.state_dict(keep_vars=True).items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"a checkpoint holds only tensors, and {type(module).__name__}'s state_dict has a "
                f"{type(x).__name__} as {name!r}; keep that state in buffers"
            )
        if 0 in x.stride():
            x.data = x.data.contiguous()


def _copy_of(module: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a module that keeps a result with its autograd graph, as `weight_norm` does."""
    kept = [x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor)]
    return copy.deepcopy(module, {id(x): x.detach().clone() for x in kept if not x.is_leaf})


def _example_batch(task: Task) -> tuple[object, torch.Tensor, torch.Tensor | None]:
    """The arguments of `Encoder.encode` for a few rows of zeros."""
    parts = {
        key: torch.zeros((_EXAMPLE_ROWS, *part.shape), dtype=part.dtype, device="cpu")
        for key, part in task.obs_parts.items()
    }
    rows = torch.arange(_EXAMPLE_ROWS, device="cpu")
    return parts.get(None, parts), rows, torch.zeros_like(rows) if task.is_mixed else None
