"""Stands in for `torch.cuda`. `torch.cuda.graph` stays torch's own, so its choice of a stream is the real one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from .machine import Graph, Stream, machine

_MEMORY_BYTES = 2**31
_CpuGenerator = torch.Generator


class _AnyGenerator(type(_CpuGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _CpuGenerator)


class Generator(_CpuGenerator, metaclass=_AnyGenerator):
    """A CPU generator that remembers which device it was asked for."""

    def __new__(cls, device: torch.device | str = "cpu") -> "Generator":
        return super().__new__(cls)

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._device = torch.device(device)

    @property
    def device(self) -> torch.device:
        return self._device


@contextmanager
def _device(device: torch.device | int | None) -> Iterator[None]:
    before = machine.current_device
    if device != -1:
        machine.current_device = machine.index_of(device)
    try:
        yield
    finally:
        machine.current_device = before


@contextmanager
def _stream(stream: Stream) -> Iterator[None]:
    """As in torch, it also makes the stream's device the current one."""
    before = machine.current_stream(stream.device)
    machine.current_streams[stream.device.index] = stream
    try:
        with _device(stream.device):
            yield
    finally:
        machine.current_streams[stream.device.index] = before


def _set_device(device: torch.device | int) -> None:
    machine.current_device = machine.index_of(device)


def _set_sync_debug_mode(mode: str | int) -> None:
    machine.waiting_is_an_error = mode in ("error", 2)


def _synchronize(device: torch.device | None = None) -> None:
    machine.host_waits("synchronize")


def _capability(device: torch.device | int | None = None) -> int:
    return machine.capabilities[machine.index_of(device)]


_TORCH_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: len(machine.capabilities),
    "current_device": lambda: machine.current_device,
    "set_device": _set_device,
    "device": _device,
    "Stream": Stream,
    "stream": _stream,
    "current_stream": machine.current_stream,
    "CUDAGraph": Graph,
    "is_current_stream_capturing": machine.is_capturing,
    "synchronize": _synchronize,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "get_sync_debug_mode": lambda: 2 if machine.waiting_is_an_error else 0,
    "get_device_name": lambda device=None: f"emulated sm_{_capability(device)}",
    "get_device_capability": lambda device=None: divmod(_capability(device), 10),
    "get_device_properties": lambda device=None: SimpleNamespace(total_memory=_MEMORY_BYTES),
    "_lazy_init": lambda: None,
}
_TORCH_C = {
    "_cuda_getCurrentRawStream": lambda device: machine.current_stream(device).cuda_stream,
    "_host_emptyCache": lambda: None,
}


@contextmanager
def patched() -> Iterator[None]:
    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(torch.cuda, **_TORCH_CUDA))
        patches.enter_context(mock.patch.multiple(torch._C, create=True, **_TORCH_C))
        patches.enter_context(mock.patch.object(torch, "Generator", Generator))
        patches.enter_context(mock.patch.object(torch.cuda.graph, "default_capture_stream", None))
        yield
