"""Reads stored transitions back into new tensors."""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from simulacrum.contract.interface import TensorSpec
from simulacrum.contract.outputs import Allocator, Pool, output_source
from simulacrum.replay.fields import RESERVED_NAMES
from simulacrum.replay.frames import FrameStore
from simulacrum.replay.table import TransitionTable
from simulacrum.support.devices import check_room

# A sample's list of tensors starts with these, in the order of `RESERVED_NAMES`. The table's fields follow.
INDICES, WEIGHTS, DISCOUNT = range(3)
_RESERVED_SPECS = (TensorSpec((), torch.int64), TensorSpec((), torch.float32), TensorSpec((), torch.float32))


class Transitions(SimpleNamespace):
    """A batch of n transitions. Each field that was added is an attribute of shape [n, ...], and so are these:

    Attributes:
        indices: int64[n], the transitions' slots, for `ReplayBuffer.update_priorities`.
        weights: float32[n], the importance weights. They are 1 unless the buffer is prioritized.
        discount: float32[n], gamma to the power of the number of steps that each transition spans.

    The TD target is `reward + discount * value(next_obs)`, without the second term where `terminated`.
    """


class SampleReader:
    """`allocate` gives a sample's list of tensors, and `read` fills it."""

    def __init__(
        self, table: TransitionTable, frames: FrameStore | None, specs: Mapping[str, TensorSpec], uniform: bool
    ) -> None:
        self._table = table
        self._frames = frames
        self._names = [*RESERVED_NAMES, *specs]
        self._dict_parts = [name for name in specs if "." in name]
        self._gather_by_draw = {uniform: table.prepare_gather(draw=uniform)}

        tensor_specs = [*_RESERVED_SPECS, *table.sampled_specs.values()]
        if frames:
            # The table holds only the frames' serials, so the list ends with two more tensors for the stacks.
            tensor_specs += [specs["obs"], specs["next_obs"]]
            self._observations = slice(self._names.index("obs"), self._names.index("next_obs") + 1)
        self._source = functools.lru_cache(4)(functools.partial(_source_of, tensor_specs, table.records.device))

    def allocate(self, n: int) -> list[Tensor]:
        if torch.is_inference_mode_enabled():  # Inference tensors could not feed a backward pass.
            with torch.inference_mode(False):
                return self._source(n).take()
        return self._source(n).take()

    def read(self, n: int, tensors: list[Tensor], draw: bool) -> Transitions:
        """With `draw`, it draws uniform slots. Otherwise `tensors` must already have the indices and the weights."""
        if draw not in self._gather_by_draw:
            self._gather_by_draw[draw] = self._table.prepare_gather(draw)
        gather = self._gather_by_draw[draw]
        if self._frames:
            *tensors, obs, next_obs = tensors
            gather(n, *tensors)
            self._frames.fetch(n, serials=tensors[self._observations], stacks=[obs, next_obs])
            tensors[self._observations] = obs, next_obs
        else:
            gather(n, *tensors)

        batch = Transitions(**dict(zip(self._names, tensors, strict=True)))
        for name in self._dict_parts:
            field, _, key = name.partition(".")
            vars(batch).setdefault(field, {})[key] = vars(batch).pop(name)
        return batch


def _source_of(specs: Sequence[TensorSpec], device: torch.device, n: int) -> Pool | Allocator:
    check_room(n * sum(spec.nbytes for spec in specs), device, f"a sample of {n:,}")
    return output_source(specs, n, device)
