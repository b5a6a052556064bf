"""Builds a lane kernel for its arguments' dtypes and strides, and runs it where they are."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from . import on_cpu
from .language import Array, Lanes
from .on_torch import TorchLanes

_MOST_BUILDS_KEPT = 256
_forced: str | None = None
_recorded: list[tuple[str, Any, Sequence[Tensor]]] | None = None


@contextmanager
def running_on(target: str) -> Iterator[None]:
    """For tests: "simd", "triton" or "torch", whatever the tensors' device."""
    global _forced
    outside, _forced = _forced, target
    try:
        yield
    finally:
        _forced = outside


@contextmanager
def recording() -> Iterator[list[tuple[str, Any, Sequence[Tensor]]]]:
    """For compiling with no GPU: lists the name, Triton program and arguments of each kernel that is first built."""
    global _recorded
    _recorded = []
    try:
        yield _recorded
    finally:
        _recorded = None


@functools.cache
def _gpu_target() -> str:
    return "triton" if importlib.util.find_spec("triton") else "torch"


class Kernel:
    """`kernel(n, *tensors, **constants)` runs rows 0 to n - 1.

    The tensors are on one device, and any but the first may be None. Constants are compiled in.
    """

    def __init__(self, function: Callable[..., None], lanes: int, block: int, serial: bool) -> None:
        self.function, self.lanes, self.block, self.serial = function, lanes, block, serial
        self._builds: dict[Any, Any] = {}

    def __call__(self, n: int, *arguments: Tensor | None, **constants: Any) -> None:
        self.prepare(*arguments, **constants).run(n, *[x for x in arguments if x is not None])

    def bind(self, n: int, *arguments: Tensor | None, **constants: Any) -> Callable[[], None]:
        """A call on these very tensors, which costs little more than the kernel itself."""
        return self.prepare(*arguments, **constants).bind(n, *[x for x in arguments if x is not None])

    def prepare(self, *arguments: Any, **constants: Any) -> Any:
        """The build for any tensors with these dtypes and strides. Its calls leave out those that are None."""
        target = _forced or ("simd" if arguments[0].is_cpu else _gpu_target())
        layouts = tuple([None if x is None else (x.dtype, x.stride()) for x in arguments])
        key = target, layouts, *constants.items()
        if key not in self._builds:
            if len(self._builds) >= _MOST_BUILDS_KEPT:
                del self._builds[next(iter(self._builds))]
            self._builds[key] = self._build(target, layouts, constants, [x for x in arguments if x is not None])
        return self._builds[key]

    def _build(self, target: str, layouts: Sequence[Any], constants: dict[str, Any], tensors: list[Tensor]) -> Any:
        names = [f"tensor{at}" for at, layout in enumerate(layouts) if layout]
        block = constants.pop("block", self.block)

        def emit(k: Lanes) -> None:
            arrays = [layout and Array(k, f"tensor{at}", *layout) for at, layout in enumerate(layouts)]
            self.function(k, *arrays, **constants)

        if target == "torch":
            return _Elsewhere(lambda n, given: emit(TorchLanes(n, dict(zip(names, given, strict=True)))))
        if target == "triton" or _recorded is not None:
            from .on_triton import TritonProgram

            program = TritonProgram(emit, names, block)
            if _recorded is None:
                return _Elsewhere(program.run)
            _recorded.append((self.function.__name__, program, tensors))
        return on_cpu.build(emit, names, self.lanes, self.serial)


class _Elsewhere:
    """What `native.Compiled` offers, for the targets that take tensors."""

    def __init__(self, launch: Callable[[int, Sequence[Tensor]], object]) -> None:
        self._launch, self.run = launch, self.given()

    def given(self, *first: Tensor) -> Callable[..., object]:
        return lambda n, *tensors: n and self._launch(n, [*first, *tensors])

    def bind(self, n: int, *tensors: Tensor) -> Callable[[], object]:
        return functools.partial(self.run, n, *tensors)


def kernel(lanes: int = 8, block: int = 128, serial: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    """A CPU takes `lanes` rows at a time, and a GPU `block`, which a call may also give among its constants.

    A `serial` kernel keeps to one CPU thread, for rows that may write to the same place.
    """
    return lambda function: Kernel(function, lanes, block, serial)
