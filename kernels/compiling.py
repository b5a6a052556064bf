"""How every Triton kernel here is compiled."""

import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import triton

from .design import Design

# Triton's defaults fuse a product into a sum, and flush subnormals in floor.
EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
MOST_OPERATIONS_TO_COALESCE = 1200


def compile_function(design: Design, function: Any, arguments: Sequence[Any]) -> Any:
    """A binary for these arguments' dtypes and alignments. Nothing is run."""
    with chosen_passes(coalesce=design.operations <= MOST_OPERATIONS_TO_COALESCE):
        # Left to itself, ptxas spills a few values of a wide kernel to keep to 128 registers.
        return function.warmup(
            *arguments, grid=(1,), num_warps=design.tuning.warps, maxnreg=design.most_registers, **EXACT
        )


@contextmanager
def chosen_passes(coalesce: bool) -> Iterator[None]:
    """Two of Triton's passes are switched off through its internals. Where those differ, a kernel is still right."""
    _ensure_writable_cache()
    native = triton._C.libtriton
    optimize = native.llvm.optimize_module

    def without_vectorizer(*args: Any, **options: Any) -> Any:
        """It packs a thread's bools into vectors, which a GPU has to take apart again."""
        if "disable_slp_vectorizer" in options:
            options["disable_slp_vectorizer"] = True
        return optimize(*args, **options)

    with ExitStack() as patches:
        patches.enter_context(_replaced(native.llvm, "optimize_module", without_vectorizer))
        if not coalesce:  # That pass takes time quadratic in the program.
            patches.enter_context(_replaced(native.passes.ttgpuir, "add_coalesce", lambda manager: None))
        yield


@functools.cache
def _ensure_writable_cache() -> Any:
    """Triton cannot compile without one. The result keeps a temporary folder until the process ends."""
    try:
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        return tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError:
        folder = tempfile.TemporaryDirectory()
        triton.knobs.cache.dir = folder.name
        return folder


@contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(owner, name, None)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
