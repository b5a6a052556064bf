"""The stored transitions. Each is one record, so that reading it touches as few cache lines as possible."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from simulacrum.contract.interface import TensorSpec
from simulacrum.kernels.library import replay
from simulacrum.replay.fields import FLAGS, parts_of
from simulacrum.replay.host import zeroed
from simulacrum.support.devices import check_room

_BYTES_IN_A_GPU_BLOCK = 2**14


class TransitionTable:
    """A ring of records, and for n-step returns the links between them.

    A stream is a series of transitions that follow each other, such as those of one row of an env.
    """

    def __init__(
        self, specs: Mapping[str, TensorSpec], capacity: int, counters: Tensor, n_step: int, gamma: float
    ) -> None:
        self.specs = dict(specs)
        self._capacity = capacity
        self._counters = counters
        self._n_step = n_step
        self._gamma = gamma

        starts, record_bytes = _record_layout(specs)
        check_room(capacity * record_bytes, counters.device, f"a capacity of {capacity:,}")
        self.records = zeroed(capacity, record_bytes, counters.device)
        self._fields = [
            self.records[:, starts[name] : starts[name] + spec.nbytes].view(spec.dtype) for name, spec in specs.items()
        ]
        self.columns = replay.Columns(
            sizes=tuple(spec.size for spec in specs.values()),
            obs_parts=len(parts_of("obs", specs)),
            from_last_step=tuple(name in FLAGS or name.startswith("next_") for name in specs),
        )
        # A power of two. With wide records, a few rows give a GPU's block enough to do.
        rows_that_fit = _BYTES_IN_A_GPU_BLOCK // max(1, record_bytes)
        self._block = max(1, min(128, 2 ** rows_that_fit.bit_length() // 2))

        self.following = counters.new_empty(capacity if n_step > 1 else 0)  # The slot that comes after each slot.
        self.latest = counters.new_empty(0)  # The serial of each stream's newest transition.
        # `add(n, *fields)` stores a batch whose row i belongs to stream i.
        self.add = self._prepare_add(streams=None)
        self._add_to_streams: Callable[..., object] | None = None

        # What a sample holds of each field. A sum of rewards is a float.
        self.sampled_specs = dict(specs)
        if n_step > 1 and specs["reward"].dtype != torch.float64:
            self.sampled_specs["reward"] = specs["reward"]._replace(dtype=torch.float32)

    def add_to_streams(self, n: int, fields: list[Tensor], streams: Tensor) -> None:
        if self._add_to_streams is None:
            self._add_to_streams = self._prepare_add(streams)
        self._add_to_streams(n, *fields, streams)

    def grow_streams(self, count: int) -> None:
        self.latest = torch.cat([self.latest, self.latest.new_full((count - len(self.latest),), replay.NO_LINK)])
        # The prepared calls hold the old tensor.
        self.add = self._prepare_add(streams=None)
        self._add_to_streams = None

    def prepare_gather(self, draw: bool) -> Callable[..., object]:
        """Gives `gather(n, slots, weights, discount, *fields)`. With `draw`, that fills in uniform slots itself."""
        floats = self._counters.new_empty(1, dtype=torch.float32)
        return replay.gather.partial(
            ("slots", "weights", "discount", "results"),
            counters=self._counters,
            following=self.following if self._n_step > 1 else None,
            stored=self._fields,
            slots=self._counters.new_empty(1),
            weights=floats,
            discount=floats,
            results=self._example_rows(self.sampled_specs),
            columns=self.columns,
            capacity=self._capacity,
            steps=self._n_step,
            gamma=self._gamma,
            draw=draw,
            block=self._block,
        )

    def _prepare_add(self, streams: Tensor | None) -> Callable[..., object]:
        linked = self._n_step > 1
        return replay.add.partial(
            ("given", "streams"),
            counters=self._counters,
            latest=self.latest if linked else None,
            following=self.following if linked else None,
            stored=self._fields,
            given=self._example_rows(self.specs),
            streams=None if streams is None else streams.new_empty(1),
            columns=self.columns,
            capacity=self._capacity,
            block=self._block,
        )

    def _example_rows(self, specs: Mapping[str, TensorSpec]) -> list[Tensor]:
        """One contiguous row of each field, which shows a kernel their dtypes and strides."""
        return [self.records.new_empty((1, spec.size), dtype=spec.dtype) for spec in specs.values()]


def _record_layout(specs: Mapping[str, TensorSpec]) -> tuple[dict[str, int], int]:
    """Each field's first byte, and a record's length. The widest dtypes come first, which keeps all of them aligned."""
    starts = {}
    end = 0
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name] = end
        end += spec.nbytes
    alignment = max(spec.dtype.itemsize for spec in specs.values())
    return starts, -(-end // alignment) * alignment
