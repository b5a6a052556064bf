"""Builds a lane kernel for its arguments' dtypes and strides, and runs it where they are."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple, Protocol, cast, get_args

import torch
from torch import Tensor

from simulacrum.errors import KernelUnavailable

from .. import availability
from . import on_cpu
from .language import Array, Lanes
from .on_torch import TorchLanes

_MAX_BUILDS_KEPT = 256
_TensorArgument = Tensor | Sequence[Tensor] | None

_torch_forced = False
_torch_calls = 0


@dataclass(frozen=True)
class _ArraySpec:
    name: str
    dtype: torch.dtype
    strides: tuple[int, ...]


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
    """`kernel(n, **arguments)` runs rows 0 to n - 1. Every argument goes by the name of the function's parameter.

    The parameters before the function's `*` are tensors on one device. One annotated `Array | None` may be left out,
    and one annotated `Sequence[Array]` takes several tensors. Those after the `*` are constants, and are compiled in.
    """

    def __init__(self, function: Callable[..., None], lanes: int, block: int, serial: bool) -> None:
        self.function = function
        self.lanes = lanes
        self.block = block
        self.serial = serial
        _, *parameters = inspect.signature(function).parameters.values()
        tensors = [parameter for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
        self._tensor_names = [parameter.name for parameter in tensors]
        self._optional = {parameter.name for parameter in tensors if NoneType in get_args(parameter.annotation)}
        self._builds: dict[Hashable, Build] = {}

    def __call__(self, n: int, /, **arguments: Any) -> None:
        build, tensors = self._build_for(self._tensor_names, arguments)
        build.run(n, *tensors)

    def bind(self, n: int, /, **arguments: Any) -> Callable[[], object]:
        """A call on these very tensors, which costs little more than the kernel itself."""
        build, tensors = self._build_for(self._tensor_names, arguments)
        return build.bind(n, *tensors)

    def partial(self, varying: Sequence[str], /, **arguments: Any) -> Callable[..., object]:
        """Gives `run(n, *tensors)`, for hot paths on which only the tensors named in `varying` change.

        Here those are only examples: each call passes others of the same dtypes and strides, in the order of `varying`,
        with sequences spread out and None left out. Nothing checks them.
        """
        fixed = [name for name in self._tensor_names if name not in varying]
        fixed_tensors = _flattened(arguments.get(name) for name in fixed)
        build, _ = self._build_for([*fixed, *varying], arguments)
        return build.given(*fixed_tensors)

    def _build_for(self, order: list[str], arguments: dict[str, Any]) -> tuple[Build, list[Tensor]]:
        """A build that takes its tensors in this order, and those tensors. It removes them from `arguments`."""
        given = [arguments.pop(name, None) for name in order]
        tensors = _flattened(given)
        layouts = [(x.dtype, x.stride()) if isinstance(x, Tensor) else _layouts_of(x) for x in given]
        key = _torch_forced, tensors[0].is_cpu, *order, *layouts, *arguments.items()
        build = self._builds.get(key)
        if build is None:
            if len(self._builds) >= _MAX_BUILDS_KEPT:
                del self._builds[next(iter(self._builds))]
            kernel = self.specialised(dict(zip(order, given, strict=True)), arguments)
            build = self._builds[key] = self._build(tensors[0].device, kernel)
        return build, tensors

    def specialised(self, tensors: Mapping[str, _TensorArgument], constants: Mapping[str, object]) -> Specialised:
        """It keeps only the tensors' dtypes and strides."""
        missing = [name for name, given in tensors.items() if given is None and name not in self._optional]
        if missing:
            raise TypeError(f"the kernel {self.function.__name__} needs {', '.join(missing)}")
        names: list[str] = []

        def describe(tensor: Tensor) -> _ArraySpec:
            names.append(f"tensor{len(names)}")
            return _ArraySpec(names[-1], tensor.dtype, tensor.stride())

        specs = {name: _mapped(describe, given) for name, given in tensors.items()}
        own_constants = dict(constants)
        block = cast(int, own_constants.pop("block", self.block))

        def emit(k: Lanes) -> None:
            arrays = {
                name: _mapped(lambda spec: Array(k, spec.name, spec.dtype, spec.strides), given)
                for name, given in specs.items()
            }
            self.function(k, **arrays, **own_constants)

        return Specialised(emit, names, block)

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


def _flattened(arguments: Iterable[_TensorArgument]) -> list[Tensor]:
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif argument is not None:
            tensors.extend(argument)
    return tensors


def _layouts_of(tensors: Sequence[Tensor] | None) -> Hashable:
    return None if tensors is None else tuple([(tensor.dtype, tensor.stride()) for tensor in tensors])


def _mapped(change: Callable[[Any], object], argument: object) -> object:
    """An argument with each of its items changed. It is one item, a list or a tuple of them, or None."""
    if isinstance(argument, list | tuple):
        return [change(item) for item in argument]
    return None if argument is None else change(argument)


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
