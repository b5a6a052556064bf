"""Turns the arguments of `ReplayBuffer.add` into a flat dict of tensors, and checks them."""

from collections.abc import Mapping

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from simulacrum.contract.interface import TensorSpec

# One argument of `ReplayBuffer.add`, with a row for each transition.
Field = Tensor | ArrayLike | Mapping[str, Tensor | ArrayLike]

FLAGS = ("terminated", "truncated")
# In the order that the kernels expect.
REQUIRED_FIELDS = ("reward", *FLAGS, "obs", "next_obs", "action")
# What a sample has besides the fields.
RESERVED_NAMES = ("indices", "weights", "discount")


def flattened(fields: Mapping[str, Field], device: torch.device) -> dict[str, Tensor]:
    """Contiguous tensors on `device`, the required fields first. A dict's parts are named as in "obs.image"."""
    flat = {}
    for name in dict.fromkeys([*REQUIRED_FIELDS, *fields]):
        if name in RESERVED_NAMES or not name.isidentifier():
            raise ValueError(f"a field may not be called {name!r}")
        for label, part in _named_parts(name, fields[name]).items():
            flat[label] = _as_tensor(label, part).resolve_conj().resolve_neg().to(device).contiguous()
    rows = next(iter(flat.values())).shape[:1]
    for name, tensor in flat.items():
        if not tensor.dim() or tensor.shape[:1] != rows:
            found = f"the reward's are {list(rows)}, and {name} is {list(tensor.shape)}"
            raise ValueError(f"every field must have the same number of rows: {found}")
    return flat


def parts_of(field: str, specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """The specs that belong to one field, by what follows its name."""
    return {name.removeprefix(field): spec for name, spec in specs.items() if name.partition(".")[0] == field}


def check_first_batch(specs: Mapping[str, TensorSpec], n_step: int) -> None:
    """The first batch decides the shapes and dtypes of all later ones."""
    obs = parts_of("obs", specs)
    next_obs = parts_of("next_obs", specs)
    if obs != next_obs:
        wanted = ", ".join(map(str, obs.values()))
        found = ", ".join(map(str, next_obs.values()))
        raise ValueError(f"next_obs must be like obs, {wanted}; got {found}")
    for name in ("reward", *FLAGS):
        if name not in specs:
            raise TypeError(f"{name} must be a tensor, not a dict")
        if n_step > 1 and name in FLAGS and specs[name].size != 1:
            raise ValueError(f"with n_step above 1, {name} must have one flag for each row, got {specs[name]}")


def check_later_batch(specs: Mapping[str, TensorSpec], first: Mapping[str, TensorSpec]) -> None:
    if specs.keys() != first.keys():
        raise ValueError(f"this buffer has the fields {', '.join(first)}; got {', '.join(specs)}")
    for name, spec in first.items():
        if specs[name] != spec:
            error = ValueError if specs[name].shape != spec.shape else TypeError
            raise error(f"{name} must be {spec}, as it was at first; got {specs[name]}")


def _named_parts(name: str, value: Field) -> dict[str, object]:
    if not isinstance(value, Mapping):
        return {name: value}
    if not all(isinstance(key, str) for key in value):
        raise TypeError(f"the keys of {name} must be strings, got {list(value)}")
    return {f"{name}.{key}": value[key] for key in sorted(value)}


def _as_tensor(label: str, part: object) -> Tensor:
    try:
        if isinstance(part, Tensor):
            return part.detach()
        if hasattr(part, "strides") and hasattr(part, "copy"):
            return torch.tensor(part.copy(), device="cpu")  # Torch refuses an array with negative strides.
        return torch.tensor(part, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        found = getattr(part, "dtype", type(part).__name__)
        raise TypeError(f"{label} must be a tensor or an array of numbers, got {found}") from error
