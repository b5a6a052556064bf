"""An emulated NVIDIA GPU, so that `device="cuda"` code is tested on machines that have none.

Inside `emulating()`, Triton compiles as usual and its real launcher calls a stub driver, which runs the compiled PTX in
NumPy. Start reading at `grid.py` for kernels, and at `machine.py` for everything else.

| File | Job |
|---|---|
| `ptx`, `arithmetic`, `memory`, `grid`, `races` | parse a kernel, run all its threads, and find its races |
| `machine` | two devices, with their allocations, streams and graph captures |
| `driver` | the stub `libcuda` |
| `tensors`, `torch_cuda` | make CPU tensors behave as CUDA tensors, and stand in for `torch.cuda` |

It catches stray and misaligned accesses, inexact instructions, races, barriers that only some threads reach, mixed
devices, host waits, and graphs that use freed memory. It does not model time, overlap between streams, NCCL, cuBLAS,
cuDNN, `torch.compile`, or what ptxas does to the PTX.
"""

import importlib.util
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from .machine import Machine, machine
from .ptx import GpuFault

__all__ = ["GpuFault", "emulating", "machine", "why_unavailable"]


def why_unavailable() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "the emulated GPU needs Triton"
    if not any(shutil.which(compiler) for compiler in ("gcc", "clang")):
        return "the emulated GPU needs a C compiler"
    return None


@contextmanager
def emulating() -> Iterator[Machine]:
    """On leaving, it raises any fault that is still in `machine.faults`, so catching one does not hide it."""
    from . import driver, tensors, torch_cuda

    driver.install()
    machine.reset()
    with torch_cuda.patched(), tensors.CudaTensors():
        yield machine
    if machine.faults:
        raise GpuFault("\n".join(machine.faults))
