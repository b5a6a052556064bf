"""Capturing work as CUDA graphs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch


def is_capturing(device: torch.device) -> bool:
    """Whether work on this device is now being recorded into a graph, instead of run."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def capture(calls: Sequence[Callable[[], object]], device: torch.device) -> list[torch.cuda.CUDAGraph]:
    """A graph for each call. The graphs share their memory, so they must be replayed in this order.

    A graph holds only addresses: the caller must keep the calls' tensors alive.
    """
    graphs = []
    with recording(device) as next_graph:
        for call in calls:
            graphs.append(next_graph())
            call()
    return graphs


@contextmanager
def recording(device: torch.device) -> Iterator[Callable[[], torch.cuda.CUDAGraph]]:
    """Gives a call that ends any graph being recorded, and starts another that shares its memory."""
    graphs: list[torch.cuda.CUDAGraph] = []
    with torch.cuda.device(device), _collector_paused(), ExitStack() as current:
        # Torch's own capture stream is on the first device that it was used for, and records nothing on another.
        stream = torch.cuda.Stream(device)

        def next_graph() -> torch.cuda.CUDAGraph:
            current.close()
            pool = graphs[0].pool() if graphs else None
            graphs.append(torch.cuda.CUDAGraph())
            # NCCL's watchdog polls from another thread, which a global capture would take for an error.
            current.enter_context(
                torch.cuda.graph(graphs[-1], pool=pool, stream=stream, capture_error_mode="thread_local")
            )
            return graphs[-1]

        yield next_graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting a dead graph, or from Triton 3.8 a dead kernel, calls the driver in a way that ruins a capture."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
