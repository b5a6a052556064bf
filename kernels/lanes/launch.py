"""Builds a lane kernel for its arguments' dtypes and strides, and runs it where they are."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..simd import threads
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
        self.prepare(*arguments, **constants)(n, *[x for x in arguments if x is not None])

    def bind(self, n: int, *arguments: Tensor | None, **constants: Any) -> Callable[[], None]:
        """A call on these very tensors, which costs little more than the kernel itself."""
        run: Any = self.prepare(*arguments, **constants)
        tensors = [x for x in arguments if x is not None]
        return run.bind(n, tensors) if hasattr(run, "bind") else functools.partial(run, n, *tensors)

    def prepare(self, *arguments: Any, **constants: Any) -> Callable[..., None]:
        """`run(n, *tensors)`, for any tensors with these dtypes and strides. It takes no None."""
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
            return lambda n, *given: emit(TorchLanes(n, dict(zip(names, given, strict=True)))) if n else None
        if target == "triton" or _recorded is not None:
            from .on_triton import TritonProgram

            program = TritonProgram(emit, names, block)
            if _recorded is None:
                return lambda n, *given: program.run(n, given) if n else None
            _recorded.append((self.function.__name__, program, tensors))
        library, operations = on_cpu.build(emit, names, self.lanes)
        return _on_cpu(library, 0 if self.serial else operations)


def _on_cpu(library: Any, operations: int) -> Any:
    function, address = library.functions["rows"], Tensor.data_ptr
    alone_below = 2 * threads.MIN_OPERATIONS_PER_THREAD // operations if operations else 2**63

    def run(n: int, *tensors: Tensor) -> None:
        function(
            n, 1 if n < alone_below else threads.allowed(threads.worthwhile(n * operations)), *map(address, tensors)
        )

    run.bind = lambda n, tensors: library.bind("rows", n, n * operations, tensors)  # type: ignore[attr-defined]
    return run


def kernel(lanes: int = 8, block: int = 128, serial: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    """A CPU takes `lanes` rows at a time, and a GPU `block`, which a call may also give among its constants.

    A `serial` kernel keeps to one CPU thread, for rows that may write to the same place.
    """
    return lambda function: Kernel(function, lanes, block, serial)
