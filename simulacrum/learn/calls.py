"""A learner's work is a list of calls on fixed tensors, which a GPU can record once and replay."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

Call = Callable[[], object]


def run(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


class Replayed:
    """On a GPU the first call runs as it is, which compiles and allocates. The second records a CUDA graph."""

    def __init__(self, calls: Sequence[Call], device: torch.device, recordable: bool = True) -> None:
        self.calls, self.device = calls, device
        self.graph: torch.cuda.CUDAGraph | None = None
        self._recordable, self.warm = recordable and device.type == "cuda", False

    def __call__(self) -> None:
        if not self._recordable:
            run(self.calls)
            return
        with torch.cuda.device(self.device):
            if not self.warm:
                self._warm_up()
                return
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph()
                # NCCL's watchdog polls from another thread, which a global capture would take for an error.
                with torch.cuda.graph(self.graph, capture_error_mode="thread_local"), _tensor_cores():
                    run(self.calls)
            self.graph.replay()

    def _warm_up(self) -> None:
        ours, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(ours)
        with torch.cuda.stream(side), _tensor_cores():
            run(self.calls)
        ours.wait_stream(side)
        self.warm = True


@contextmanager
def _tensor_cores() -> Iterator[None]:
    """TF32 for the networks' products. It never touches an env, whose kernels have none."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before
