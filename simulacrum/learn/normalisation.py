"""Running means and standard deviations, kept on the device and separately for each env of a mixed batch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import training
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.graphs import Call, in_turn
from simulacrum.learn.stored_keys import store_as

# Enough for a mean that is within 2% of a standard deviation, and far cheaper than reading a whole rollout.
_MAX_SAMPLE_ROWS = 2048
_CHUNK_ROWS = 16


class Normaliser(nn.Module):
    """Statistics for normalising a value as `(x - mean) * inverse_std`. Both are float32 [envs, width].

    Without `subtract_mean` the mean stays zero, so values are divided by their root mean square. Without `running` the
    statistics are those of the latest batch alone.
    """

    totals: Tensor  # float64[3, envs, width]: the count, the sum and the sum of squares.
    mean: Tensor
    inverse_std: Tensor

    def __init__(self, envs: int, width: int, subtract_mean: bool = True, running: bool = True) -> None:
        super().__init__()
        self.subtract_mean = subtract_mean
        self.running = running
        shape = max(1, envs), width
        self.register_buffer("totals", torch.zeros((3, *shape), dtype=torch.float64, device="cpu"))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float32, device="cpu"))
        self.register_buffer("inverse_std", torch.ones(shape, dtype=torch.float32, device="cpu"))
        store_as(self, mean="centre", inverse_std="scale")

    def bind_update(
        self,
        parts: Sequence[Tensor],
        *,
        env_ids: Tensor | None,
        steps: int,
        shuffle_key: Tensor,
        process_group: ProcessGroup,
        shared_by: Sequence[int] = (),
    ) -> Call:
        """A call that updates the statistics from a random sample of rows, which `shuffle_key` chooses.

        `parts` are [steps * rows, columns] tensors whose columns add up to `width`. A part has fewer rows if several
        agents share each of them, as its entry in `shared_by` says.
        """
        shared_by = shared_by or [1] * len(parts)
        total_rows = len(parts[0]) * shared_by[0]
        num_env_ids = len(self.mean)
        chunk_size = min(_CHUNK_ROWS, total_rows)
        chunks = min(_MAX_SAMPLE_ROWS, total_rows) // chunk_size
        sample = shuffle_key.new_empty(chunks * chunk_size)
        batch_sums = torch.empty_like(self.totals)
        chunk_sums = batch_sums.new_empty((chunks, *batch_sums.shape))

        calls: list[Call] = [
            training.shuffle.bind(len(sample), order=sample, key=shuffle_key, steps=steps, rows=total_rows // steps)
        ]
        sums_by_part = chunk_sums.split([part.shape[1] for part in parts], -1)
        for part, sharers, sums in zip(parts, shared_by, sums_by_part, strict=True):
            width = part.shape[1]
            sum_moments = training.sum_moments.bind(
                chunks * num_env_ids * width,
                x=part,
                rows=sample,
                env_ids=env_ids,
                sums=sums,
                chunk_size=chunk_size,
                num_env_ids=num_env_ids,
                width=width,
                shared_by=sharers,
            )
            calls.append(sum_moments)
        calls.append(partial(torch.sum, chunk_sums, 0, out=batch_sums))
        calls.append(process_group.bind_all_reduce(batch_sums))
        update = training.update_normaliser.bind(
            self.mean.numel(),
            batch_sums=batch_sums.view(3, -1),
            totals=self.totals.view(3, -1),
            mean=self.mean.view(-1),
            inverse_std=self.inverse_std.view(-1),
            subtract_mean=self.subtract_mean,
            running=self.running,
        )
        return in_turn(*calls, update)
