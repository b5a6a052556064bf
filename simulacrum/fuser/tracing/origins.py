"""Finds the line of a user's rules that an error is about. The call stack is read only to word messages."""

import dis
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

import numpy as np
import torch

from simulacrum.errors import FusionError

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = tuple(f"{Path(path).parent}{os.sep}" for path in (torch.__file__, np.__file__))
_OURS, _GAMES = f"{_PACKAGE}{os.sep}", f"{_PACKAGE / 'envs'}{os.sep}"


def _is_library(frame: FrameType) -> bool:
    """Torch and NumPy, and any mode that torch calls on the way from the rules to us."""
    return frame.f_code.co_filename.startswith(_LIBRARIES) or frame.f_code.co_name == "__torch_function__"


def _is_ours(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return filename.startswith(_OURS) and not filename.startswith(_GAMES)


def current_line() -> str:
    """`file:line` of the innermost call in the rules, or nothing if they are not running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not (_is_ours(frame) or _is_library(frame)):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if frame.f_code.co_filename.endswith(f"rules{os.sep}runner.py"):
            break
        frame = frame.f_back
    return ""


def came_through_torch_compile(error: Exception) -> bool:
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_tb(error.__traceback__))


def methods(rules: type) -> Iterator[CodeType]:
    """The code of the rules' own methods, the step first and the constructor last."""
    members = [(name, member) for base in rules.__mro__ for name, member in vars(base).items()]
    members.sort(key=lambda item: (item[0] != "_step_impl", item[0] == "__init__"))
    for _, member in members:
        code = getattr(inspect.unwrap(member) if callable(member) else member, "__code__", None)
        if code is not None and (not code.co_filename.startswith(_OURS) or code.co_filename.startswith(_GAMES)):
            yield code


def line_of_hook(rules: type, hook: str) -> str:
    """`file:line` of the hook's definition, or nothing if the rules do not define it."""
    return next((f"{c.co_filename}:{c.co_firstlineno}" for c in methods(rules) if c.co_name == hook), "")


def line_that_changes(rules: type, name: str) -> str:
    """Where the rules assign to an attribute or a global, or else where they first use it."""
    uses = [
        (code, instruction)
        for code in methods(rules)
        for instruction in dis.get_instructions(code)
        if instruction.argval == name and not instruction.opname.startswith("LOAD_CONST")
    ]
    if not uses:
        return _line_that_calls_a_user_of(rules, name) or line_of_hook(rules, "_step_impl")

    def rank(use: tuple[CodeType, dis.Instruction]) -> tuple[bool, bool]:
        code, instruction = use
        return code.co_name == "__init__", not instruction.opname.startswith("STORE")

    code, instruction = min(uses, key=rank)
    number = instruction.positions.lineno if instruction.positions else code.co_firstlineno
    return f"{code.co_filename}:{number}"


def _line_that_calls_a_user_of(rules: type, name: str) -> str:
    """For a global that only a helper function names."""
    for base in rules.__mro__:
        for method in filter(inspect.isfunction, vars(base).values()):
            for called in method.__code__.co_names:
                helper = method.__globals__.get(called)
                if inspect.isfunction(helper) and name in helper.__code__.co_names:
                    return line_that_changes(rules, called)
    return ""


def refusal(reason: str, line: str | None = None, kind: type[FusionError] = FusionError) -> FusionError:
    """The error for rules that cannot be fused. It quotes `line`, which is by default the one that is running."""
    line = line or current_line()
    if not line:
        return kind(reason)
    filename, _, number = line.rpartition(":")
    source = linecache.getline(filename, int(number)).strip()
    return kind(f"{line}: {reason}" + (f"\n    {source}" if source else ""))


def branching() -> Exception:
    """The refusal for rules that read data into Python."""
    return refusal(
        "this branches on data, or reads it into Python, and a kernel runs the same code for every row. "
        "Compute both sides and choose with torch.where"
    )
