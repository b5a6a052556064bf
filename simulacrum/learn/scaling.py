"""Running means and spreads, kept on the device and apart for each env of a mixed batch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import training
from simulacrum.learn.calls import Call
from simulacrum.learn.distributed import ProcessGroup

# Enough for a mean within 2% of a spread, and far cheaper than all of a rollout.
_SAMPLE, _CHUNK = 2048, 16


class Scaler(nn.Module):
    """A value is scaled as (x - centre) * scale, where both are [envs, width]."""

    totals: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, envs: int, width: int, centred: bool = True, remember: bool = True) -> None:
        super().__init__()
        self.centred, self.remember = centred, remember
        shape = max(1, envs), width
        self.register_buffer("totals", torch.zeros((3, *shape), dtype=torch.float64, device="cpu"))
        self.register_buffer("centre", torch.zeros(shape, dtype=torch.float32, device="cpu"))
        self.register_buffer("scale", torch.ones(shape, dtype=torch.float32, device="cpu"))

    def observer(
        self,
        parts: list[Tensor],
        envs: Tensor | None,
        steps: int,
        key: Tensor,
        world: ProcessGroup,
        sharing: Sequence[int] = (),
    ) -> list[Call]:
        """Calls that take in a sample, chosen by `key`, of [steps * rows, ...] parts that lie side by side.

        A part has fewer rows if each stands for several, as `sharing` says.
        """
        sharing = sharing or [1] * len(parts)
        total, groups = len(parts[0]) * sharing[0], len(self.scale)
        count = min(_CHUNK, total)
        chunks = min(_SAMPLE, total) // count
        rows, batch = key.new_empty(chunks * count), torch.empty_like(self.totals)
        sums = batch.new_empty((chunks, *batch.shape))
        calls: list[Call] = [training.shuffle.bind(len(rows), rows, key, steps=steps, rows=total // steps)]
        for part, shared, columns in zip(
            parts, sharing, sums.split([part.shape[1] for part in parts], -1), strict=True
        ):
            width = part.shape[1]
            calls.append(
                training.moments.bind(
                    chunks * groups * width,
                    part,
                    rows,
                    envs,
                    columns,
                    count=count,
                    groups=groups,
                    width=width,
                    sharing=shared,
                )
            )
        results = batch.view(3, -1), self.totals.view(3, -1), self.centre.view(-1), self.scale.view(-1)
        rescale = training.rescale.bind(self.scale.numel(), *results, centred=self.centred, remember=self.remember)
        return [*calls, partial(torch.sum, sums, 0, out=batch), *world.summing(batch), rescale]
