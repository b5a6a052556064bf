"""Whether kernels can run on a device at all, and the warning for when work falls back to torch."""

import functools
import warnings

import torch

from simulacrum.errors import FallbackWarning, KernelUnavailable, building_kernel

from . import cpu

_warned_of: set[str] = set()


@functools.cache
def why_no_cpu_kernels() -> str | None:
    try:
        cpu.linker()
    except KernelUnavailable as error:
        return str(error)
    return None


@functools.cache
def why_no_triton_kernels(device: torch.device) -> str | None:
    try:
        with building_kernel("Triton, which exists for Linux only, cannot be imported"):
            from .gpu import compiling
        if compiling.interpreting():
            return None
        if device.type != "cuda":
            return "Triton was imported before TRITON_INTERPRET=1 was set, so it cannot run on the CPU"
        with torch.cuda.device(device):
            compiling.start_driver()
            if not compiling.is_tested_triton():
                from .lanes import self_test

                self_test.run(device)
    except KernelUnavailable as error:
        return str(error)
    return None


def warn_of_fallback(cause: str) -> None:
    """Once for each cause, however many kernels it stops."""
    if cause not in _warned_of:
        warnings.warn(f"simulacrum falls back to torch, which is much slower: {cause}", FallbackWarning, stacklevel=2)
        _warned_of.add(cause)
