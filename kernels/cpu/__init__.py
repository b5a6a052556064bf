"""Emits a plan as LLVM vector IR, and compiles it for a CPU."""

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
