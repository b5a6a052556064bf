"""Tells whether a function, a module or any other object is the one that a run had, in any later process.

A fingerprint maps the path of each part of a value to a short text. It covers the user's own code, and the values that
this code reads from its closure and its globals. An installed library's code is known by its name alone.
"""

import abc
import argparse
import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

Fingerprint = dict[str, str]

_MAX_DEPTH = 24
# Bytecode can be compared only within one version of Python, so the version is part of its path.
_CODE = f"<code for Python {sys.version_info.major}.{sys.version_info.minor}>"
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ONLY_FOR_DISPLAY = ("paint", "describe_action")
_HOLDERS_OF_SETTINGS = (argparse.Namespace, SimpleNamespace, torch.distributions.Distribution)
_MODULE_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_MISSING = object()


def fingerprint(value: object) -> Fingerprint:
    return dict(_Walk().parts(value, "", 0))


def first_change(saved: Fingerprint, given: Fingerprint) -> str | None:
    """The path of a part that differs. A part that only one has is passed over: what holds it tells the difference."""
    return next((path for path, text in saved.items() if given.get(path, text) != text), None)


def without_changes(at_start: Fingerprint, latest: Fingerprint) -> Fingerprint:
    """Only the parts that a run has left as they were."""
    return {path: text for path, text in latest.items() if at_start.get(path) == text}


def without_logs(at_start: Fingerprint, latest: Fingerprint) -> Fingerprint:
    """The latest parts, except for containers that are empty or have changed their length, as a log does."""

    def is_log(path: str) -> bool:
        length, is_container, _ = latest[path].partition(" items ")
        return bool(is_container) and (length == "0" or not at_start.get(path, "").startswith(f"{length} items "))

    return {path: text for path, text in latest.items() if not is_log(path)}


class _Walk:
    def __init__(self) -> None:
        self.visited: dict[int, object] = {}  # It holds the objects, so that their ids are not used again.

    def parts(self, value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
        try:
            yield from self._parts(value, path, depth)
        except Exception:  # An object that refuses to be read must not stop a run.
            yield path, type(value).__qualname__

    def _parts(self, value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
        text = _plain_text(value)
        if text is not None:
            yield path, text
        elif depth > _MAX_DEPTH:
            return
        elif isinstance(value, Mapping | list | tuple | deque | set | frozenset):
            yield path, self._container_text(value, depth + 1)
        elif id(value) not in self.visited:
            self.visited[id(value)] = value
            yield path, _kind(value)
            for name, part in _members(value).items():
                yield from self.parts(part, f"{path}.{name}", depth + 1)

    def _container_text(self, container: Any, depth: int) -> str:
        items: Iterable[Any] = container.items() if isinstance(container, Mapping) else enumerate(container)
        if isinstance(container, set | frozenset):  # Their order differs from one process to the next.
            items = ((None, item) for item in container)
        texts = [repr([*self.parts(key, "", depth), *self.parts(item, "", depth)]) for key, item in items]
        return f"{len(container)} items {_digest(repr(sorted(texts)).encode())}"


def _plain_text(value: object) -> str | None:
    """For a value with no parts to follow."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Tensor):
        flat = value.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return f"{value.dtype}{list(value.shape)} {_digest(flat.view(torch.uint8).numpy().tobytes())}"
    if isinstance(value, np.ndarray):
        content = _plain_repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return f"{value.dtype}{list(value.shape)} {_digest(content)}"
    if value is None or isinstance(value, int | float | complex | str | bytes | Enum | Space):
        return _digest(repr(value).encode())
    if isinstance(value, CodeType):
        constants = [fingerprint(constant) for constant in value.co_consts]
        return _digest(repr([value.co_code, constants, value.co_names]).encode())
    return None


def _kind(value: object) -> str:
    """Renaming a function of one's own changes nothing, but a library's has only its name to go by."""
    if isinstance(value, FunctionType) and not _is_library(value):
        return "function"
    if isinstance(value, type | ModuleType) or inspect.isroutine(value):
        return getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    if _is_library(type(value)) and not hasattr(value, "__dict__"):  # A dtype, a path or a range, say.
        return _plain_repr(value)
    return type(value).__qualname__


def _members(value: Any) -> dict[str, object]:
    if isinstance(value, FunctionType):
        return _function_members(value)
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if inspect.isbuiltin(value):
        return {"self": value.__self__}
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, property):
        return {"function": value.fget}
    if isinstance(value, type):
        return _class_members(value)
    if isinstance(value, ModuleType):
        return {}
    if inspect.getattr_static(value, "__wrapped__", None) is not None:  # A static method, or a cached function.
        return {"function": value.__wrapped__}
    holds_settings = callable(value) or dataclasses.is_dataclass(value) or isinstance(value, _HOLDERS_OF_SETTINGS)
    if _is_library(type(value)) and not holds_settings:  # A logger or a progress bar, say.
        return {}
    attributes = dict(getattr(value, "__dict__", {}))
    attributes |= {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    if isinstance(value, nn.Module):
        attributes = {name: x for name, x in attributes.items() if name not in _MODULE_BOOKKEEPING}
        attributes |= {**value._parameters, **value._buffers, **value._modules}
        attributes["<children>"] = " ".join(value._modules)
    if _is_library(type(value)):  # Its private attributes are caches and handles, which differ from run to run.
        attributes = {name: x for name, x in attributes.items() if not name.startswith("_")}
    return {"class": type(value), **attributes}


def _class_members(cls: type) -> dict[str, object]:
    members: dict[str, object] = {}
    for base in (base for base in cls.__mro__ if not _is_library(base)):
        for name, member in vars(base).items():
            is_bookkeeping = name == "_abc_impl" or (name.startswith("__") and not isinstance(member, FunctionType))
            if not is_bookkeeping and name not in _ONLY_FOR_DISPLAY:
                members[f"super.{name}" if name in members else name] = member
    return {"<names>": " ".join(sorted(members)), **dict(sorted(members.items()))}


def _function_members(function: FunctionType) -> dict[str, object]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            closure[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    if _is_library(function):
        return closure
    members = {_CODE: function.__code__, "<defaults>": (function.__defaults__, function.__kwdefaults__)}
    for is_global, name, attributes in _variables_read(function.__code__):
        value = (function.__globals__ if is_global else closure).get(name, _MISSING)
        if value is _MISSING:
            continue
        # Of `args.wind`, only that attribute counts.
        for attribute in attributes:
            stored = getattr(value, "__dict__", {})
            if attribute not in stored or isinstance(value, type):
                break
            name, value = f"{name}.{attribute}", stored[attribute]
        members[name] = value
    return members


def _variables_read(code: CodeType) -> Iterator[tuple[bool, str, list[str]]]:
    """Each read of a global or of a closure's variable: which it is, its name, and the attributes then taken of it."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            attributes = []
            for following in instructions[at + 1 :]:
                if following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    break
                attributes.append(following.argval)
            yield instruction.opname == "LOAD_GLOBAL", instruction.argval, attributes
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _variables_read(constant)


def _is_library(definition: type | FunctionType) -> bool:
    name = definition.__module__ or ""
    if isinstance(definition, FunctionType):  # A decorator's wrapper takes the `__module__` of what it wraps.
        name = definition.__globals__.get("__name__", name)
    elif name == "abc" and definition is not abc.ABC:  # Where rules that `type(...)` has made claim to be from.
        return False
    if name.partition(".")[0] in ("simulacrum", "torch", "numpy", "gymnasium", *sys.stdlib_module_names):
        return True
    return (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_LIBRARY_FOLDERS)


def _plain_repr(value: object) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
