"""Emits a plan as LLVM vector IR, and compiles it for a CPU."""

from . import native, threads
from .compile import Machine, compile_object, load_object
from .module import BAD_ACTION, FAULT_CODES, Context, Tuning, action_scratch_dtype, emit_module, entries

__all__ = [
    "BAD_ACTION",
    "FAULT_CODES",
    "Context",
    "Machine",
    "Tuning",
    "action_scratch_dtype",
    "compile_object",
    "emit_module",
    "entries",
    "load_object",
    "native",
    "threads",
]
