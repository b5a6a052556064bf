"""Reads what the compilers made of a Triton kernel: its inexact instructions, its registers and its spills."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

_INEXACT_PTX = (
    re.compile(r"\b((?:fma\.|mad(?:\.\w+)*\.f|div\.full|\w+(?:\.\w+)*\.(?:approx|ftz))[\w.]*)"),
    # These order -0 below +0, which matters unless one side is a constant other than zero.
    re.compile(r"\b((?:min|max)(?:\.\w+)*\.f\d+)\s[^;]*,\s*(?:%\w+|0[fd][08]0+);"),
    # ptxas is free to fuse these itself: those with no rounding mode, and packed pairs.
    re.compile(r"\b((?:add|sub|mul)\.f(?:32|64))\b"),
    re.compile(r"\b(\w+(?:\.\w+)*\.f32x2)\b"),
)
# Fused multiply-adds, approximations, and arithmetic that flushes subnormals.
_INEXACT_OPCODE = re.compile(r"[FD]FMA|MUFU|F(?:ADD|MUL)\S*\.FTZ")
# ptxas builds these from such opcodes, and still rounds the result correctly.
_BUILT_FROM_INEXACT_OPCODES = re.compile(r"\b(?:div|rem|sqrt|rcp)\.")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([\w.]+)")
_PTX_LINE_NUMBER = re.compile(r'\s*//## File "\.nv_debug_ptx_txt", line (\d+)')
_SUBROUTINE = re.compile(r"\$\S*\$__cuda_\w*?_(div|rem|sqrt|dsqrt|rcp|dblrcp)_")


class MachineCode(NamedTuple):
    instructions: int
    barriers: int
    spills: bool
    inexact: list[str]  # Each opcode, with the PTX instruction that it came from.


def inexact_ptx(ptx: str) -> list[str]:
    """The instructions that could make a float differ from the CPU's."""
    code = "\n".join(line for line in ptx.splitlines() if not line.lstrip().startswith((".", "//")))
    return sorted({found for pattern in _INEXACT_PTX for found in pattern.findall(code)})


def machine_code(binary: CompiledKernel) -> MachineCode:
    """Disassembles the binary. Its line table says which PTX instruction each of its own came from."""
    ptx_lines = binary.asm["ptx"].splitlines()
    opcodes, inexact = [], set()
    origin, in_subroutine = "an unknown place", False
    for line in _run_on(binary, triton.knobs.nvidia.nvdisasm.path, "--print-code", "-gp").splitlines():
        if number := _PTX_LINE_NUMBER.match(line):
            origin = ptx_lines[int(number[1]) - 1].split("//")[0]
        elif line.startswith("$"):
            in_subroutine = bool(_SUBROUTINE.match(line))
        elif (instruction := _INSTRUCTION.match(line)) and instruction[1] != "NOP":
            opcodes.append(instruction[1])
            harmless = in_subroutine or _BUILT_FROM_INEXACT_OPCODES.search(origin)
            if _INEXACT_OPCODE.match(instruction[1]) and not harmless:
                inexact.add(f"{instruction[1]} from {origin.split('%')[0].strip()}")
    if not opcodes:
        raise ValueError("nvdisasm's listing has no instruction in a form that we know")
    return MachineCode(
        instructions=len(opcodes),
        barriers=sum(opcode.startswith("BAR.SYNC") for opcode in opcodes),
        spills=any(opcode.startswith("STL") for opcode in opcodes),
        inexact=sorted(inexact),
    )


def resource_usage(binary: CompiledKernel) -> tuple[int, int]:
    """A thread's registers, and its bytes of stack. Triton 3.6 may leave a stack frame that nothing spills to."""
    usage = _run_on(binary, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    return int(re.findall(r"REG:(\d+)", usage)[-1]), int(re.findall(r"STACK:(\d+)", usage)[-1])


def _run_on(binary: CompiledKernel, *command: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary.asm["cubin"])
        return subprocess.run([*command, path], capture_output=True, text=True, check=True).stdout
