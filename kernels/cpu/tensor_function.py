"""A CPU kernel of one phase whose arguments are all tensors, as lane kernels and the MLP are."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from simulacrum.support import cache

from . import launch, threads
from .code import Function, Module
from .compile import Machine, compile_object, llvm_version

_ENTRY = "run"


@contextmanager
def defining(module: Module, pointers: Sequence[str], grain: int = 1) -> Iterator[Function]:
    """Gives the function that does items `%begin` up to `%end`, in which each pointer is `%` and its name."""
    code = launch.phase(module, "part")
    for position, pointer in enumerate(pointers):
        code.do(f"%{pointer} = getelementptr i8, ptr {launch.argument(code, position)}, i64 0")
    yield code
    code.do("ret void")
    launch.export(module, _ENTRY, ["part"], grain)


class TensorFunction:
    """A module from `defining`, compiled. `operations` is the work in one item; with 0, it keeps to one thread."""

    def __init__(self, module: Module, machine: Machine, pointers: int, operations: int) -> None:
        self._entry = _compiled(str(module), machine)
        self._operations = operations
        self._pack = launch.table_packer(pointers)
        self.run = self.given()

    def given(self, *first: Tensor) -> Callable[..., object]:
        """`run(n, *tensors)` for the tensors after these, which it keeps alive."""
        on_one_thread, pack, address = self._entry.on_one_thread, self._pack, Tensor.data_ptr
        fixed = [tensor.data_ptr() for tensor in first]
        threaded_from = 2 * threads.MIN_OPERATIONS_PER_THREAD // self._operations if self._operations else 2**63

        def run(n: int, *tensors: Tensor) -> None:
            table = pack(n, *fixed, *map(address, tensors))
            if n < threaded_from:
                on_one_thread(table)
            else:
                self._caller(n, self._operations)(table)

        run.owners = first  # type: ignore[attr-defined]
        return run

    def bind(self, n: int, *tensors: Tensor, operations: int | None = None) -> Callable[[], object]:
        """A call on these very tensors, which it keeps alive."""
        table = self._pack(n, *(tensor.data_ptr() for tensor in tensors))
        call = functools.partial(self._caller(n, operations or self._operations), table)
        call.owners = self, tensors  # type: ignore[attr-defined]
        return call

    def _caller(self, n: int, operations_per_item: int) -> Callable[[bytes], int]:
        operations = n * operations_per_item
        return self._entry.caller(operations, max_threads=max(1, min(n, threads.worthwhile(operations))))


@functools.lru_cache(maxsize=256)
def _compiled(source: str, machine: Machine) -> launch.EntryPoint:
    key = cache.key_of(source, machine, llvm_version())
    code = cache.read(key)
    if code is None:
        code = compile_object(source, machine)
        cache.write(key, code)
    return launch.load(code, [_ENTRY])[_ENTRY]
