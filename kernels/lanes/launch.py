"""Builds a lane kernel for its arguments' dtypes and strides, and runs it where they are."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from simulacrum.errors import KernelUnavailable

from .. import availability
from . import on_cpu
from .language import Array, Lanes
from .on_torch import TorchLanes

_MAX_BUILDS_KEPT = 256
_TensorLayout = tuple[torch.dtype, tuple[int, ...]]

_torch_forced = False
_torch_calls = 0


class Specialised(NamedTuple):
    """A lane kernel with its tensors' dtypes and strides, and its constants, filled in."""

    emit: Callable[[Lanes], None]
    names: list[str]  # Of the tensors that are not None.
    block: int


class Build(Protocol):
    """A lane kernel built for some dtypes and strides. `run(n, *tensors)` runs rows 0 to n - 1."""

    run: Callable[..., object]

    def given(self, *first: Tensor) -> Callable[..., object]:
        """`run`, with its first tensors fixed."""

    def bind(self, n: int, *tensors: Tensor) -> Callable[[], object]:
        """`run`, with all its arguments fixed."""


@contextmanager
def running_in_torch() -> Iterator[None]:
    """For tests: kernels prepared inside this use their torch fallback."""
    global _torch_forced
    outside, _torch_forced = _torch_forced, True
    try:
        yield
    finally:
        _torch_forced = outside


def torch_calls() -> int:
    """How many calls the torch fallback has run. It waits for a GPU, so no CUDA graph can capture work that uses it."""
    return _torch_calls


class LaneKernel:
    """`kernel(n, *tensors, **constants)` runs rows 0 to n - 1.

    The tensors are on one device, and any but the first may be None. Constants are compiled in.
    """

    def __init__(self, function: Callable[..., None], lanes: int, block: int, serial: bool) -> None:
        self.function, self.lanes, self.block, self.serial = function, lanes, block, serial
        self._builds: dict[Hashable, Build] = {}

    def __call__(self, n: int, *arguments: Tensor | None, **constants: Any) -> None:
        self.prepare(*arguments, **constants).run(n, *[x for x in arguments if x is not None])

    def bind(self, n: int, *arguments: Tensor | None, **constants: Any) -> Callable[[], object]:
        """A call on these very tensors, which costs little more than the kernel itself."""
        return self.prepare(*arguments, **constants).bind(n, *[x for x in arguments if x is not None])

    def prepare(self, *arguments: Any, **constants: Any) -> Build:
        """The build for any tensors with these dtypes and strides. Its calls leave out those that are None."""
        layouts = tuple([None if x is None else (x.dtype, x.stride()) for x in arguments])
        key = _torch_forced, arguments[0].is_cpu, layouts, *constants.items()
        if key not in self._builds:
            if len(self._builds) >= _MAX_BUILDS_KEPT:
                del self._builds[next(iter(self._builds))]
            self._builds[key] = self._build(arguments[0].device, self.specialised(layouts, constants))
        return self._builds[key]

    def specialised(self, layouts: Sequence[_TensorLayout | None], constants: Mapping[str, Any]) -> Specialised:
        own_constants = {name: value for name, value in constants.items() if name != "block"}

        def emit(k: Lanes) -> None:
            arrays = [layout and Array(k, f"tensor{at}", *layout) for at, layout in enumerate(layouts)]
            self.function(k, *arrays, **own_constants)

        names = [f"tensor{at}" for at, layout in enumerate(layouts) if layout]
        return Specialised(emit, names, constants.get("block", self.block))

    def _build(self, device: torch.device, kernel: Specialised) -> Build:
        if _torch_forced:
            return _InTorch(kernel)
        on_gpu = device.type == "cuda"
        obstacle = availability.why_no_triton_kernels(device) if on_gpu else availability.why_no_cpu_kernels()
        if obstacle is None:
            try:
                return _OnGpu(kernel) if on_gpu else on_cpu.build(kernel.emit, kernel.names, self.lanes, self.serial)
            except KernelUnavailable as error:
                obstacle = str(error)
        availability.warn_of_fallback(obstacle)
        return _InTorch(kernel)


class _InTorch:
    def __init__(self, kernel: Specialised) -> None:
        self._kernel = kernel
        self.run = self.given()

    def given(self, *first: Tensor) -> Callable[..., object]:
        def run(n: int, *tensors: Tensor) -> None:
            if n > 0:
                self._launch(n, [*first, *tensors])

        return run

    def bind(self, n: int, *tensors: Tensor) -> Callable[[], object]:
        return functools.partial(self.run, n, *tensors)

    def _launch(self, n: int, tensors: Sequence[Tensor]) -> None:
        global _torch_calls
        _torch_calls += 1
        self._kernel.emit(TorchLanes(n, dict(zip(self._kernel.names, tensors, strict=True))))


class _OnGpu(_InTorch):
    """Triton compiles at the first call, so only then can it turn out that the kernel must run in torch."""

    def __init__(self, kernel: Specialised) -> None:
        from .on_triton import TritonProgram

        super().__init__(kernel)
        self._program: TritonProgram | None = TritonProgram(*kernel)

    def _launch(self, n: int, tensors: Sequence[Tensor]) -> None:
        if self._program is not None:
            try:
                return self._program.run(n, tensors)
            except KernelUnavailable as error:
                availability.warn_of_fallback(str(error))
                self._program = None
        super()._launch(n, tensors)


def kernel(lanes: int = 8, block: int = 128, serial: bool = False) -> Callable[[Callable[..., None]], LaneKernel]:
    """A CPU takes `lanes` rows at a time, and a GPU `block`, which a call may also give among its constants.

    A `serial` kernel keeps to one CPU thread. A GPU runs its rows in any order, so those that write to the same
    place must write the same value.
    """
    return lambda function: LaneKernel(function, lanes, block, serial)
