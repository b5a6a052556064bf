"""Compiles Triton kernels for a GPU that is not there, and reports what the compiler made of them."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

_INEXACT = re.compile(r"\b(?:fma\.|mad(?:\.\w+)*\.f|div\.full|\w+(?:\.\w+)*\.(?:approx|ftz))[\w.]*")
# These order -0 below +0, which matters unless one side is a constant other than zero.
_EXTREMES = re.compile(r"\b((?:min|max)(?:\.\w+)*\.f\d+)\s[^;]*,\s*(?:%\w+|0[fd][08]0+);")
# Without a rounding mode, ptxas is free to fuse these itself.
_FUSABLE = re.compile(r"\b(?:add|sub|mul)\.f(?:32|64)\b")


class Report(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: int
    barriers: int
    inexact: list[str]


class _AbsentGpu:
    def __init__(self, capability: int) -> None:
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> str:
        return f"absent sm_{self._target.arch}"  # Triton keeps a kernel's binaries by device.

    def get_current_stream(self, device: Any) -> int:
        return 0


@contextmanager
def absent_gpu(capability: int) -> Iterator[None]:
    """Inside this, a kernel's `warmup` compiles for that compute capability, from CPU tensors."""
    driver = triton.runtime.driver
    before = driver._active
    driver.set_active(_AbsentGpu(capability))
    try:
        yield
    finally:
        driver.set_active(before)


def inexact_instructions(ptx: str) -> list[str]:
    code = "\n".join(line for line in ptx.splitlines() if not line.lstrip().startswith((".", "//")))
    return sorted({*_INEXACT.findall(code), *_EXTREMES.findall(code), *_FUSABLE.findall(code)})


def machine_code(compiled: Any, option: str = "-sass") -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compiled.asm["cubin"])
        return subprocess.run(
            [triton.knobs.nvidia.cuobjdump.path, option, path], capture_output=True, text=True, check=True
        ).stdout


def spilled_bytes(compiled: Any) -> int:
    stack = _usage(compiled, "STACK")
    stored = stack and any("STL" in x for x in _instructions(compiled))  # Triton 3.6 may leave an unused frame.
    return stack if stored else 0


def report(compiled: Any) -> Report:
    instructions = _instructions(compiled)
    return Report(
        _usage(compiled, "REG"),
        spilled_bytes(compiled),
        len(instructions),
        sum("BAR.SYNC" in instruction for instruction in instructions),
        inexact_instructions(compiled.asm["ptx"]),
    )


def _usage(compiled: Any, resource: str) -> int:
    return int(re.findall(rf"{resource}:(\d+)", machine_code(compiled, "-res-usage"))[-1])


def _instructions(compiled: Any) -> list[str]:
    return re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?!NOP)(.*?);", machine_code(compiled), re.MULTILINE)
