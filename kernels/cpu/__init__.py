"""Emits a plan as LLVM vector IR, and compiles it for a CPU.

Start at `module`, which writes a whole kernel from `rows`, `stores` and `ops`, as text through `code`. `compile` makes
machine code of it, and `launch` calls that on the `threads` of torch's `openmp` pool. `tensor_function` does the same
for lane kernels.
"""

from . import launch, threads
from .compile import Machine, compile_object, linker, llvm_version
from .module import BAD_ACTION, FAULT_CODES, Argument, CpuTuning, action_scratch_dtype, emit_module, entries

__all__ = [
    "BAD_ACTION",
    "FAULT_CODES",
    "Argument",
    "CpuTuning",
    "Machine",
    "action_scratch_dtype",
    "compile_object",
    "emit_module",
    "entries",
    "launch",
    "linker",
    "llvm_version",
    "threads",
]
