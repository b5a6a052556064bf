"""The stored fields. Each transition is one record, so that reading it touches as few cache lines as can be."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from simulacrum.contract.interface import TensorSpec
from simulacrum.kernels.library import replay
from simulacrum.replay.host import zeroed
from simulacrum.support.devices import check_room

FIRST = ("reward", "terminated", "truncated")
OWN_NAMES = ("indices", "weights", "discount")


def flattened(fields: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
    """Contiguous tensors on `device` in the order of `Columns`, with a dict's parts named as in "obs.image"."""
    flat = {}
    for name in dict.fromkeys([*FIRST, "obs", "next_obs", *fields]):
        if name in OWN_NAMES or not name.isidentifier():
            raise ValueError(f"a field may not be called {name!r}")
        value = fields[name]
        if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
            raise TypeError(f"the keys of {name} must be strings, got {list(value)}")
        parts = {f"{name}.{key}": value[key] for key in sorted(value)} if isinstance(value, Mapping) else {name: value}
        for label, part in parts.items():
            try:
                tensor = (
                    part
                    if isinstance(part, Tensor)
                    else torch.tensor(part.copy() if hasattr(part, "strides") else part, device="cpu")
                ).detach()
            except (TypeError, ValueError, RuntimeError) as error:
                found = getattr(part, "dtype", type(part).__name__)
                raise TypeError(f"{label} must be a tensor or an array of numbers, got {found}") from error
            flat[label] = tensor.resolve_conj().resolve_neg().to(device).contiguous()
    rows = next(iter(flat.values())).shape[:1]
    for name, tensor in flat.items():
        if not tensor.dim() or tensor.shape[:1] != rows:
            found = f"the reward's are {list(rows)}, and {name} is {list(tensor.shape)}"
            raise ValueError(f"every field must have the same number of rows: {found}")
    return flat


def check_specs(specs: Mapping[str, TensorSpec], linked: bool) -> None:
    """For the first batch, which decides what all others must be."""
    obs, next_obs = (
        {k.removeprefix(side): v for k, v in specs.items() if k.partition(".")[0] == side}
        for side in ("obs", "next_obs")
    )
    if obs != next_obs:
        wanted, found = (", ".join(map(str, side.values())) for side in (obs, next_obs))
        raise ValueError(f"next_obs must be like obs, {wanted}; got {found}")
    for name in FIRST:
        if name not in specs:
            raise TypeError(f"{name} must be a tensor, not a dict")
        if linked and name != "reward" and specs[name].size != 1:
            raise ValueError(f"with n_step above 1, {name} must have one flag for each row, got {specs[name]}")


class TransitionTable:
    def __init__(self, specs: Mapping[str, TensorSpec], capacity: int, device: torch.device) -> None:
        starts, end = {}, 0
        for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
            starts[name], end = end, end + spec.nbytes
        widest = max(spec.dtype.itemsize for spec in specs.values())
        self.record_bytes = -(-end // widest) * widest
        check_room(capacity * self.record_bytes, device, f"a capacity of {capacity:,}")
        self.records = zeroed(capacity, self.record_bytes, device)
        self.specs = dict(specs)
        self.fields = {
            name: self.records[:, starts[name] :][:, : spec.nbytes].view(spec.dtype) for name, spec in specs.items()
        }
        parts = sum(name.partition(".")[0] == "obs" for name in specs)
        of_last = tuple(name in FIRST[1:] or name.startswith("next_") for name in specs)
        self.columns = replay.Columns(tuple(spec.size for spec in specs.values()), parts, of_last)

    def models(self, specs: Mapping[str, TensorSpec] | None = None) -> list[Tensor]:
        """One contiguous row of each field, to build a kernel for."""
        return [self.records.new_empty((1, x.size), dtype=x.dtype) for x in (specs or self.specs).values()]

    @property
    def rows_in_a_block(self) -> int:
        """On a GPU: wide rows give one block enough to do."""
        return max(1, min(128, 2 ** (2**14 // max(1, self.record_bytes)).bit_length() // 2))
