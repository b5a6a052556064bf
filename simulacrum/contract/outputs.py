"""The tensors that a step writes: fresh ones, or the caller's."""

import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.contract.interface import Interface, TensorSpec

# A tensor, or a dict of them if that is what the rules' observe() returns. Which it is depends on the game, so for
# callers it is Any: a union would make them narrow it at every use.
Observation = Any
Info = dict[str, Any]  # Tensors by name, and "final_obs", which is an observation.

POOL_DEPTH = 4
CACHE_LINE = 64


class Step(NamedTuple):
    """What `Env.step` returns. Every tensor has a row for each instance."""

    obs: Observation
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Info


def as_observation(game: Interface, parts: Sequence[Tensor]) -> Observation:
    return parts[0] if None in game.observation else dict(zip(game.observation, parts, strict=True))


def as_view(game: Interface, tensors: Sequence[Tensor]) -> tuple[Observation, Info]:
    """What `reset` returns, from the flat outputs of a reset or a step."""
    at = game.positions
    return as_observation(game, tensors[at.obs]), dict(zip(game.situation, tensors[at.situation], strict=True))


def as_step(game: Interface, tensors: Sequence[Tensor]) -> Step:
    at = game.positions
    obs, situation = as_view(game, tensors)
    info = {"final_obs": as_observation(game, tensors[at.final_obs]), **situation}
    info.update(zip(game.extras, tensors[at.extras], strict=True))
    return Step(obs, tensors[at.reward], tensors[at.terminated], tensors[at.truncated], info)


def _references(arrays: list[np.ndarray]) -> int:
    """The reference count of the first array, taken in a loop as `Pool.take` does, so that the counts compare."""
    for array in arrays:
        return sys.getrefcount(array)
    return 0


_UNUSED = _references([np.empty(0)])


class Pool:
    """CPU outputs, reused once nobody holds them: faulting in fresh pages costs more than a step.

    Any tensor, view or storage made from an array keeps a reference to it, so its reference count says if it is free.
    """

    def __init__(self, specs: Sequence[TensorSpec], n: int) -> None:
        self._pools: list[tuple[list[np.ndarray], tuple[int, ...], np.dtype]] = [
            ([], (n, *spec.shape), spec.numpy_dtype) for spec in specs
        ]

    def take(self) -> list[Tensor]:
        references, from_numpy = sys.getrefcount, torch.from_numpy  # Local names are quicker.
        tensors = []
        for arrays, shape, dtype in self._pools:
            for array in arrays:
                if references(array) == _UNUSED:
                    break
            else:
                array = _aligned_array(shape, dtype)
                arrays[:] = [*arrays[1 - POOL_DEPTH :], array]
            tensors.append(from_numpy(array))
        return tensors


def _aligned_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    nbytes = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + nbytes].view(dtype).reshape(shape)


class Allocator:
    """Outputs from torch's own allocator, which on a GPU already reuses freed blocks."""

    def __init__(self, specs: Sequence[TensorSpec], n: int, device: torch.device) -> None:
        # empty_like of a broadcast scalar is the cheapest call that gives a contiguous tensor.
        self._models = [torch.empty((), dtype=s.dtype, device=device).expand(n, *s.shape) for s in specs]

    def take(self) -> list[Tensor]:
        return list(map(torch.empty_like, self._models))


def output_source(specs: Sequence[TensorSpec], n: int, device: torch.device) -> Pool | Allocator:
    pooled = device.type == "cpu" and all(hasattr(np, str(spec.dtype).removeprefix("torch.")) for spec in specs)
    return Pool(specs, n) if pooled else Allocator(specs, n, device)


class Buffers:
    """Output tensors that were checked once, for `Env.step(out=...)`. Get them from `Env.buffers`."""

    __slots__ = ("_owner", "_tensors", "step")

    def __init__(self, game: Interface, n: int, device: torch.device, given: Mapping[str, object]) -> None:
        tensors = checked_outputs(game, n, device, given)
        check_disjoint(dict(zip(game.output_names, tensors, strict=True)))
        self._owner = game
        # Aliases of our own keep the checked shapes, whatever the caller later does to the originals.
        self._tensors = [tensor.detach() for tensor in tensors]
        self.step = as_step(game, tensors)

    @classmethod
    def unchecked(cls, game: Interface, tensors: list[Tensor]) -> "Buffers":
        """For a caller that has checked them, and ignores what `step` returns."""
        buffers = cls.__new__(cls)
        buffers._owner = game
        buffers._tensors = tensors
        buffers.step = None  # type: ignore[assignment]
        return buffers


# The forms that `Env.step` takes as `out`.
Out = Buffers | Mapping[str, Any] | Sequence[Any]


def checked_outputs(game: Interface, n: int, device: torch.device, given: Mapping[str, object]) -> list[Tensor]:
    """In a step's order, with new tensors for those left out."""
    named = _by_output_name(game, given)
    tensors = []
    for name, spec in zip(game.output_names, game.outputs, strict=True):
        tensor = named.pop(name, None)
        if tensor is None:
            with torch.inference_mode(False):
                tensor = torch.empty((n, *spec.shape), dtype=spec.dtype, device=device)
        tensors.append(check_buffer(f"out {name}", tensor, (n, *spec.shape), spec.dtype, device))
    if named:
        raise ValueError(f"out has {', '.join(named)}, but a step writes {', '.join(game.output_names)}")
    return tensors


def named_outputs(out: object) -> Mapping[str, Any]:
    """The forms that `out=` takes, as keywords for `Env.buffers`."""
    if isinstance(out, Mapping):
        return out
    if not isinstance(out, tuple | list) or len(out) != len(Step._fields):
        raise TypeError(
            "out must come from env.buffers(), or be (obs, reward, terminated, truncated, info or final_obs)"
        )
    obs, reward, terminated, truncated, last = out
    info = last if isinstance(last, Mapping) and "final_obs" in last else {"final_obs": last}
    return {"obs": obs, "reward": reward, "terminated": terminated, "truncated": truncated, **info}


def _by_output_name(game: Interface, given: Mapping[str, object]) -> dict[str, object]:
    """From the keywords of `Env.buffers` to `Interface.output_names`."""
    named = {}
    for name, value in given.items():
        if value is None:
            continue
        is_in_info = name in game.situation or name in game.extras
        if name in ("obs", "final_obs") and isinstance(value, Mapping):
            named.update({f"{name}[{key!r}]": part for key, part in value.items()})
        elif is_in_info and name not in ("obs", "reward", "terminated", "truncated"):
            named[f"info[{name!r}]"] = value
        else:
            named[name] = value
    return named


def check_buffer(name: str, tensor: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, got {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but the batch is on {device}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, like one time step of a [T, N, ...] buffer")
    if tensor.requires_grad:
        raise ValueError(f"{name} requires grad, and a kernel is not differentiable")
    return tensor


def check_disjoint(outputs: Mapping[str, Tensor], inputs: Sequence[Tensor] = ()) -> None:
    """No contiguous output may share memory with another, or hold the start of an input."""
    spans = sorted([(x.data_ptr(), x.nbytes, name) for name, x in outputs.items() if x.numel()])
    for (start, nbytes, name), (following, _, other) in pairwise(spans):
        if start + nbytes > following:
            raise ValueError(f"out tensors {name} and {other} overlap in memory")
    for tensor in inputs:
        first = tensor.data_ptr()
        end = first + (tensor.nbytes if tensor.is_contiguous() else 1)
        for start, nbytes, name in spans:
            if start < end and first < start + nbytes:
                raise ValueError(f"out tensor {name} overlaps an input in memory")
