"""How every Triton kernel here is compiled, inspected and loaded. No binary runs until it is seen to be exact."""

import functools
import operator
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.compiler import CompiledKernel

from simulacrum.errors import KernelUnavailable, building_kernel
from simulacrum.support import cache

from . import disassembly, triton_internals, triton_parts

# The machine code of every built-in kernel has been inspected for these. For any other, each binary is as it loads.
TESTED_TRITONS = ("3.6", "3.7", "3.8", "3.9")
TESTED_CAPABILITIES = (75, 80, 86, 89, 90, 100, 120)

# Triton's defaults fuse a product into a sum, and flush subnormals in floor.
_EXACT_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_PTXAS_OVERRIDES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_PTXAS-BLACKWELL_PATH", "PTXAS_OPTIONS")
_ALIGNMENT = 16

# From 3.8 on, Triton unloads a binary that is dropped, though a CUDA graph may still launch it. So none is dropped.
_loaded: dict[tuple[str, int], CompiledKernel] = {}


class CompileOptions(NamedTuple):
    warps: int = 4
    coalesce: bool = True  # Whether to run Triton's coalescing pass, whose time is quadratic in the program.
    max_registers: int | None = None


def interpreting() -> bool:
    """Whether TRITON_INTERPRET=1 was set, so that kernels run slowly in NumPy."""
    return not isinstance(triton_parts.mix, triton.JITFunction)


def is_tested_triton() -> bool:
    return ".".join(triton.__version__.split(".")[:2]) in TESTED_TRITONS


@building_kernel("Triton cannot start its driver, for which it needs a C compiler and Python's headers")
def start_driver() -> None:
    _ensure_writable_cache()
    triton.runtime.driver.active.get_current_target()


def misalignment(addresses: Sequence[int]) -> tuple[bool, ...]:
    """Triton builds a binary for each pattern of aligned pointers. This names the pattern; all aligned is empty."""
    if functools.reduce(operator.or_, addresses, 0) % _ALIGNMENT == 0:
        return ()
    return tuple(address % _ALIGNMENT != 0 for address in addresses)


@building_kernel("Triton cannot compile a kernel")
def compile_binary(
    function: triton.JITFunction, arguments: Sequence[object], options: CompileOptions
) -> CompiledKernel:
    """A binary for these arguments' dtypes and alignments, and for the current device. Nothing is loaded or run."""
    with triton_internals.patched_compiler(options.coalesce), _own_cache_folder():
        return function.warmup(
            *arguments, grid=(1,), num_warps=options.warps, maxnreg=options.max_registers, **_EXACT_OPTIONS
        )


@building_kernel("Triton cannot load a kernel")
def load(function: triton.JITFunction, arguments: Sequence[object], options: CompileOptions) -> CompiledKernel:
    """An exact binary on the current device. `binary[blocks, 1, 1](*arguments)` launches it.

    That skips Triton's argument binding, which costs ten times the launch, so later arguments must match these.
    """
    if interpreting():
        return _Interpreted(function)
    binary = compile_binary(function, arguments, options)
    key = binary.hash, torch.cuda.current_device()
    if key not in _loaded:
        _require_exact(binary)
        binary[1, 1, 1]  # This loads it now, so that no launch has to.
        _loaded[key] = binary
    return _loaded[key]


def _require_exact(binary: CompiledKernel) -> None:
    target = binary.metadata.target
    if target.backend != "cuda":
        raise KernelUnavailable(f"only NVIDIA's compilers are known to keep floats exact, and this is {target.backend}")
    inexact = disassembly.inexact_ptx(binary.asm["ptx"])
    tested = is_tested_triton() and target.arch in TESTED_CAPABILITIES and not any(map(os.getenv, _PTXAS_OVERRIDES))
    if not inexact and not tested:
        inexact = _inexact_machine_code(binary)
    if inexact:
        compiler = f"Triton {triton.__version__} for sm_{target.arch}"
        raise KernelUnavailable(f"{compiler} emits inexact float instructions: {', '.join(inexact)}")


def _inexact_machine_code(binary: CompiledKernel) -> list[str]:
    """Disassembling takes about half a second, so a pass is cached."""
    key = cache.key_of("exact machine code", binary.asm["cubin"])
    if cache.read(key) is not None:
        return []
    inexact = disassembly.machine_code(binary).inexact
    if not inexact:
        cache.write(key, b"")
    return inexact


@contextmanager
def _own_cache_folder() -> Iterator[None]:
    _ensure_writable_cache()
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = os.path.join(triton.knobs.cache.dir, triton_internals.CACHE_FOLDER)
        yield


@functools.cache
def _ensure_writable_cache() -> tempfile.TemporaryDirectory[str] | None:
    """Triton cannot compile without one. The cached result keeps a temporary folder until the process ends."""
    try:
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError:
        folder = tempfile.TemporaryDirectory()
        triton.knobs.cache.dir = folder.name
        return folder
    return None


class _Interpreted:
    """Stands in for a binary under Triton's interpreter, which takes tensors and not their addresses."""

    def __init__(self, function: triton.JITFunction) -> None:
        self._function = function

    def __getitem__(self, grid: tuple[int, int, int]) -> Callable[..., None]:
        def launch(*arguments: object) -> None:
            with np.errstate(all="ignore"):
                self._function[grid](*(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments))

        return launch
