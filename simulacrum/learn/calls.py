"""A learner's work is a list of calls on fixed tensors, which a GPU can record once and replay.

A method named `..._calls` does no work itself: it returns such a list.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch

from simulacrum.kernels import lanes
from simulacrum.support import cuda_graphs

Call = Callable[[], object]


def run(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


@dataclass(frozen=True)
class Uncaptured:
    """A call that is left out of CUDA graphs, and runs between them."""

    call: Call

    def __call__(self) -> object:
        return self.call()


class Replayed:
    """Runs a list of calls. On a GPU the first run compiles and allocates, and later ones replay CUDA graphs."""

    def __init__(self, calls: Sequence[Call], device: torch.device, capturable: bool = True) -> None:
        self.calls = calls
        self.device = device
        self.capturable = capturable and device.type == "cuda"
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._warm = False
        self._replays: list[Call] = []

    def __call__(self) -> None:
        if self.device.type != "cuda":
            run(self.calls)
            return
        with torch.cuda.device(self.device), _tensor_cores():
            if not self.capturable:
                run(self.calls)
            elif not self._warm:
                self._warm_up()
            else:
                if not self._replays:
                    self._capture()
                run(self._replays)

    def _warm_up(self) -> None:
        ours = torch.cuda.current_stream()
        side = torch.cuda.Stream()
        torch_calls = lanes.torch_calls()
        side.wait_stream(ours)
        with torch.cuda.stream(side):
            run(self.calls)
        ours.wait_stream(side)
        self._warm = True
        if lanes.torch_calls() > torch_calls:  # A kernel fell back to torch, which waits for the GPU.
            self.capturable = False

    def _capture(self) -> None:
        """One graph for each stretch between uncaptured calls."""
        groups = groupby(self.calls, lambda call: isinstance(call, Uncaptured))
        stretches = [(uncaptured, partial(run, list(calls))) for uncaptured, calls in groups]
        self.graphs = cuda_graphs.capture([work for uncaptured, work in stretches if not uncaptured], self.device)
        graphs = iter(self.graphs)
        self._replays = [work if uncaptured else next(graphs).replay for uncaptured, work in stretches]


@contextmanager
def _tensor_cores() -> Iterator[None]:
    """Allows TF32 in the networks' matrix products. An env's kernels have no such product, so they stay exact."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    settings.fp32_precision = "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before
