"""Checks the seeds, masks and values that users pass to an `Env`, and puts them on its device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.contract import state_dict
from simulacrum.contract.actions import INTEGER_DTYPES
from simulacrum.contract.interface import Interface, TensorSpec
from simulacrum.support.arguments import whole_number
from simulacrum.support.tensors import as_tensor


def instance_seeds(seed: int | Tensor, n: int, first_row: int, device: torch.device) -> Tensor:
    """int64[n]. An integer is hashed with each row's global number, and a tensor is taken as it is."""
    if isinstance(seed, Tensor):
        return seed_tensor(seed, n, device)
    seed = whole_number(seed, "seed", -(2**63), 2**64 - 1)
    return rng.instance_seed_torch(seed, torch.arange(n, device=device) + first_row)


def seed_tensor(seeds: Tensor, n: int, device: torch.device) -> Tensor:
    if getattr(seeds, "dtype", None) not in INTEGER_DTYPES:
        raise TypeError(f"a seed tensor must hold integers, got {_kind_of(seeds)}")
    if seeds.shape != (n,):
        raise ValueError(f"a seed tensor must have shape [{n}], got {list(seeds.shape)}")
    return seeds.to(device, torch.int64)


def row_mask(mask: object, n: int, device: torch.device) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"mask must be a bool tensor, got {_kind_of(mask)}")
    if mask.shape != (n,):
        raise ValueError(f"mask must have shape [{n}], got {list(mask.shape)}")
    return mask.to(device).contiguous()


def check_row_fields(game: Interface, n: int, state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of tensors, got {type(state).__name__}")
    state_dict.check_fields(game, n, state)
    shared = [name for name in state if name in game.shared]
    if shared:
        raise ValueError(f"{shared[0]!r} is shared by all rows; set it with tune()")


def check_tunable_name(game: Interface, name: str, masked: bool) -> None:
    if name not in game.shared and name not in game.row_tunables:
        known = ", ".join([*game.shared, *sorted(game.row_tunables)]) or "none"
        raise ValueError(f"{game.name} has no tunable {name!r}; it has: {known}")
    if masked and name in game.shared:
        raise ValueError(f"{name!r} is shared by all rows, so it takes no mask")


def tunable_like(name: str, value: object, current: Tensor) -> Tensor:
    """`value` with the shape, dtype and device of the tunable's `current` value."""
    given = as_tensor(value, dtype=current.dtype if current.is_floating_point() else None).detach()
    converted = given.to(current.device, current.dtype)
    if given.dtype != current.dtype and not torch.equal(converted.to(given), given):
        raise ValueError(f"tunable {name!r} has dtype {current.dtype}, which cannot hold the value given")
    try:
        return converted.expand(current.shape)
    except RuntimeError:
        raise ValueError(f"tunable {name!r} has shape {list(current.shape)}, got {list(converted.shape)}") from None


def check_seen(name: str, given: object, spec: TensorSpec, n: int, device: torch.device) -> None:
    """For part of an earlier result that a user passes back. A kernel will read it with no check of its own."""
    expected = (n, *spec.shape), spec.dtype, device
    if not isinstance(given, Tensor) or (given.shape, given.dtype, given.device) != expected:
        raise ValueError(f"seen must have this env's {name}, {spec} on {device} with N = {n}")


def _kind_of(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__
