"""The processes of one run. Each owns some rows of the batch, and rank 0 alone prints and writes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from simulacrum.learn.graphs import Call, between_graphs, do_nothing

TIMEOUT_SECONDS = 120
_MAX_RANKS_TO_EXCHANGE = 4  # Between two processes, gloo's all_reduce took three times as long as one exchange.


class RankLost(RuntimeError):
    """Another process of the run has died, or has stopped answering."""


def launched_by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "MASTER_ADDR" in os.environ


class ProcessGroup:
    """This process's rank among `size`, and their collectives. With a size of 1, those do nothing."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device = device
        self.rank = rank
        self.size = size
        self.is_leader = rank == 0

    def rows_of(self, n: int, rank: int | None = None) -> range:
        """The rows that a rank, by default this one, owns in a batch of `n`."""
        if n < self.size:
            raise ValueError(f"num_envs is {n}, fewer than the {self.size} processes")
        rank = self.rank if rank is None else rank
        return range(n * rank // self.size, n * (rank + 1) // self.size)

    def bind_all_reduce(self, tensor: Tensor) -> Call:
        """A call that sums a tensor over the ranks, in place."""
        if self.size == 1:
            return do_nothing
        if not tensor.is_cpu or self.size > _MAX_RANKS_TO_EXCHANGE:
            # Torch's watchdog does not time a collective in a CUDA graph, so it would wait for a lost rank for ever.
            return lambda: between_graphs(lambda: self._run_collective(dist.all_reduce, tensor))
        sent, received = tensor.new_empty((2, self.size, *tensor.shape))

        def exchange() -> None:
            self._run_collective(dist.all_to_all_single, received, sent.copy_(tensor))
            torch.sum(received, 0, out=tensor)

        return exchange

    def bind_average(self, tensors: Sequence[Tensor]) -> Call:
        """A call that replaces each of those that hold floats by its mean over the ranks."""
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        if self.size == 1 or not floats:
            return do_nothing
        flat = floats[0].new_empty(sum(tensor.numel() for tensor in floats), dtype=torch.float64)
        pairs = [(x, part.view_as(x)) for x, part in zip(floats, flat.split([x.numel() for x in floats]), strict=True)]
        all_reduce = self.bind_all_reduce(flat)

        def average() -> None:
            for tensor, part in pairs:
                part.copy_(tensor)
            all_reduce()
            for tensor, part in pairs:
                tensor.copy_(part / self.size)

        return average

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums a tensor over the ranks, in place, and returns it."""
        self.bind_all_reduce(tensor)()
        return tensor

    def all_gather_rows(self, tensor: Tensor, n: int) -> Tensor:
        """Concatenates every rank's [rows, ...] part of a batch of `n`."""
        if self.size == 1:
            return tensor
        counts = [len(self.rows_of(n, rank)) for rank in range(self.size)]
        padded = tensor.new_zeros((max(counts), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        raw = padded.view(-1).view(torch.uint8)  # Not every dtype can be sent.
        parts = [torch.empty_like(raw) for _ in counts]
        self._run_collective(dist.all_gather, parts, raw)
        return torch.cat([x.view(tensor.dtype).view_as(padded)[:rows] for x, rows in zip(parts, counts, strict=True)])

    def broadcast_from_leader(self, make: Callable[[], bytes]) -> bytes:
        """Only rank 0 calls `make`, and every rank gets its result. If it raises, the other ranks exit."""
        if self.size == 1:
            return make()
        content = b""
        length = torch.tensor([-1], device=self.device)
        try:
            if self.is_leader:
                content = make()
                length[0] = len(content)
        finally:
            self._run_collective(dist.broadcast, length, 0)
        if length < 0:
            raise SystemExit(0)  # A failure here would have the launcher kill rank 0 before it says why.
        # A byte of padding, since `frombuffer` refuses an empty buffer.
        sent = torch.frombuffer(bytearray(content.ljust(int(length) + 1)), dtype=torch.uint8).to(self.device)
        self._run_collective(dist.broadcast, sent, 0)
        return sent[:-1].cpu().numpy().tobytes()

    def _run_collective(self, collective: Callable[..., object], *arguments: object) -> None:
        try:
            collective(*arguments)
        except RuntimeError as error:
            raise RankLost(
                f"rank {self.rank} has lost another process of the run, which died or gave no answer for "
                f"{TIMEOUT_SECONDS} s. The last checkpoint is whole; go on from it with --resume"
            ) from error


@contextmanager
def join_process_group(device: torch.device, distributed: bool) -> Iterator[ProcessGroup]:
    """Uses the process group that exists, or starts the one that torchrun describes: NCCL on GPUs, gloo on CPUs."""
    if not distributed:
        yield ProcessGroup(device)
        return
    started_here = not dist.is_initialized()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if started_here:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=TIMEOUT_SECONDS))
    yield ProcessGroup(device, dist.get_rank(), dist.get_world_size())
    if started_here:  # Not after an error: with a rank gone, that could wait for ever.
        dist.destroy_process_group()
