"""Every private name that we use from Triton.

None of them is needed for exactness. Where one is missing its patch is left out, and `compiling` still inspects every
binary before it runs, so the worst outcome is a slower kernel or the torch fallback.
"""

import functools
import hashlib
import importlib
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

OPTIMIZE_MODULE = "llvm.optimize_module"
TRANSLATE_TO_PTX = "llvm.translate_to_asm"
ADD_COALESCE_PASS = "passes.ttgpuir.add_coalesce"

# Triton's cache key does not see patches, so their binaries are kept in a folder named after this file's content.
CACHE_FOLDER = f"simulacrum-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]}"

_PACKED_ARITHMETIC = re.compile(r"\b((?:add|sub|mul)(?:\.\w+)*)\.f32x2\s+(%\w+),\s*(%\w+),\s*(%\w+);")
_patching = threading.RLock()


def find(name: str) -> tuple[object, str] | None:
    """The owner and the attribute of a name in Triton's native library, or None if this Triton lacks it."""
    *path, attribute = name.split(".")
    try:
        owner = functools.reduce(getattr, path, importlib.import_module("triton._C.libtriton"))
    except (ImportError, AttributeError):
        return None
    return (owner, attribute) if hasattr(owner, attribute) else None


@contextmanager
def patched_compiler(coalesce: bool) -> Iterator[None]:
    with _patching, ExitStack() as patches:
        patches.enter_context(_wrapped(OPTIMIZE_MODULE, _without_vectorizer))
        patches.enter_context(_wrapped(TRANSLATE_TO_PTX, _without_packed_floats))
        if not coalesce:
            patches.enter_context(_wrapped(ADD_COALESCE_PASS, _skipped))
        yield


def unpack_float_pairs(ptx: str) -> str:
    """Splits each `f32x2` sum or product in two.

    LLVM emits those from sm_100 on, and ptxas fuses them whatever `--fmad` says. LLVM has a flag against them, but it
    would stay set for every other kernel in the process.
    """
    split = (
        r"{ .reg .b32 a0, a1, b0, b1; mov.b64 {a0, a1}, \3; mov.b64 {b0, b1}, \4; "
        r"\1.f32 a0, a0, b0; \1.f32 a1, a1, b1; mov.b64 \2, {a0, a1}; }"
    )
    return _PACKED_ARITHMETIC.sub(split, ptx)


def _without_packed_floats(translate: Callable[..., str], *arguments: Any, **options: Any) -> str:
    return unpack_float_pairs(translate(*arguments, **options))


def _without_vectorizer(optimize: Callable[..., object], *arguments: Any, **options: Any) -> object:
    """It packs a thread's bools into vectors, which a GPU has to take apart again. Triton 3.6 has no such option."""
    if "disable_slp_vectorizer" in options:
        options["disable_slp_vectorizer"] = True
    return optimize(*arguments, **options)


def _skipped(*arguments: object) -> None:
    pass


@contextmanager
def _wrapped(name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    """Inside this, calls go to `wrapper`, with the original function as its first argument."""
    found = find(name)
    if found is None:
        yield
        return
    original = getattr(*found)
    setattr(*found, functools.partial(wrapper, original))
    try:
        yield
    finally:
        setattr(*found, original)


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> str:
        return f"absent sm_{self._target.arch}"  # Triton keeps a kernel's binaries by device.

    def get_current_stream(self, device: object) -> int:
        return 0


@contextmanager
def absent_gpu(capability: int) -> Iterator[None]:
    """Inside this, Triton compiles for that compute capability, from CPU tensors, with no GPU."""
    driver = triton.runtime.driver
    before = driver._active
    driver.set_active(_AbsentGpu(capability))
    try:
        yield
    finally:
        driver.set_active(before)
