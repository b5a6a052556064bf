"""Runs a learner's functions as CUDA graphs.

A graph needs fixed tensors, so the learners bind each kernel to its tensors once. That also makes it quick to launch
on a CPU. A method named `bind_...` does no work itself: it returns such a call.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from simulacrum.kernels import lanes
from simulacrum.support import cuda_graphs

Call = Callable[[], object]
_Result = TypeVar("_Result")


def do_nothing() -> None:
    pass


def in_turn(*calls: Call) -> Call:
    """One call that makes these."""
    needed = [call for call in calls if call is not do_nothing]
    if len(needed) == 1:
        return needed[0]

    def run() -> None:
        for call in needed:
            call()

    return run


class _Running(threading.local):
    warming_up: "Graphed | None" = None
    split_graph: Callable[[Call], None] | None = None


_running = _Running()


def between_graphs(call: Call) -> None:
    """Makes the call, but never inside a CUDA graph. While one is recorded, it ends there and another begins."""
    if _running.split_graph is None:
        call()
    else:
        _running.split_graph(call)


def users_code(function: Callable[[], _Result]) -> _Result:
    """Calls a user's network or loss. If that waits for the GPU, the function that uses it is left uncaptured."""
    graphed = _running.warming_up
    if graphed is None or not graphed.capturable:
        return function()
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return function()
    except RuntimeError:  # An error with another cause is raised again below.
        graphed.capturable = False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return function()


class Graphed:
    """A function of fixed tensors. On a GPU its first call compiles and allocates, and later ones replay graphs."""

    def __init__(self, function: Call, device: torch.device, capturable: bool = True) -> None:
        self.function = function
        self.device = device
        self.capturable = capturable and device.type == "cuda"
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._warm = False
        self._replays: list[Call] = []

    def __call__(self) -> None:
        if self.device.type != "cuda":
            self.function()
            return
        with torch.cuda.device(self.device), _tensor_cores():
            if not self.capturable:
                self.function()
            elif not self._warm:
                self._warm_up()
            else:
                if not self._replays:
                    self._capture()
                for replay in self._replays:
                    replay()

    def _warm_up(self) -> None:
        ours = torch.cuda.current_stream()
        side = torch.cuda.Stream()
        torch_calls = lanes.torch_calls()
        side.wait_stream(ours)
        _running.warming_up = self
        try:
            with torch.cuda.stream(side):
                self.function()
        finally:
            _running.warming_up = None
        ours.wait_stream(side)
        self._warm = True
        if lanes.torch_calls() > torch_calls:  # A kernel fell back to torch, which waits for the GPU.
            self.capturable = False

    def _capture(self) -> None:
        replays: list[Call] = []
        with cuda_graphs.recording(self.device) as next_graph:

            def begin_graph(after: Call = do_nothing) -> None:
                self.graphs.append(next_graph())
                replays.extend([after, self.graphs[-1].replay])

            begin_graph()
            _running.split_graph = begin_graph
            try:
                self.function()
            finally:
                _running.split_graph = None
        self._replays = replays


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
