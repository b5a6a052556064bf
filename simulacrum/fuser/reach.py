"""Finds what a function of the rules can read besides its arguments. A kernel would freeze all of it."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from types import CellType, CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum.batched import BatchedEnv
from simulacrum.compare import first_difference

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"torch", "numpy", "gymnasium"}
_VALUES = (type(None), int, float, str, bytes, np.generic, np.dtype, Enum, range, slice, torch.dtype, torch.device)
_MOST_OBJECTS = 20_000


class Reach:
    """Follows closures, globals and attributes, by the names that the code mentions."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._names: set[str] = set()
        known = -1
        while known < len(self._names):
            known = len(self._names)
            self._seen: dict[int, Any] = {}
            self._values: list[Any] = []
            self._mutable: set[int] = set()
            self._variables: list[tuple[Callable[[], Any], Any]] = []
            pending = [function]
            while pending and len(self._values) < _MOST_OBJECTS:
                pending += self._inside(pending.pop())
        self._whole = not pending

    def is_constant(self, fresh: "Reach") -> bool:
        """`fresh` is from newly built rules. What both reach lies outside them, where anyone may change it."""
        alike = len(self._values) == len(fresh._values) and all(map(_same, self._values, fresh._values))
        return self._whole and alike and self._mutable.isdisjoint(fresh._mutable) and not self.rebound()

    def rebound(self) -> bool:
        """Whether a global, class or closure variable has since been given another value."""
        return any(read() is not value for read, value in self._variables)

    def _inside(self, value: Any) -> list[Any]:
        if isinstance(value, _VALUES):
            self._values.append(value)
            return []
        if isinstance(value, tuple | frozenset):
            return [type(value), *value]
        if id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, *value.keywords.values()]
        if isinstance(value, property | classmethod | staticmethod | functools.cached_property):
            return [getattr(value, name, None) for name in ("fget", "__func__", "func")]
        if inspect.isfunction(value):
            return self._used_by(value)
        if inspect.ismodule(value) or inspect.isclass(value):
            return [x for owner in getattr(value, "__mro__", [value]) for x in self._named_in(vars(owner), owner)]
        if inspect.isroutine(value) or isinstance(value, np.ufunc):
            owner = getattr(value, "__self__", None)
            return [getattr(value, "__wrapped__", None), None if inspect.ismodule(owner) else owner]
        return self._held_by(value)

    def _held_by(self, value: Any) -> list[Any]:
        if isinstance(value, Tensor | np.ndarray):
            if _package_of(type(value)) == "simulacrum":  # State, which cannot be read.
                return []
            self._values.append(value)
            self._mutable.add(_memory_of(value))
            return []
        if not getattr(getattr(value, "__dataclass_params__", None), "frozen", False):
            self._mutable.add(id(value))
        if isinstance(value, dict):
            return [*value.items()]
        if isinstance(value, list | set):
            return list(value)
        if not hasattr(value, "__dict__"):
            self._values.append(object())  # Its content is unknown, so it equals nothing.
        attributes = getattr(value, "__dict__", {}).items()
        return [type(value), *(x for k, x in attributes if k in self._names or not isinstance(value, BatchedEnv))]

    def _used_by(self, function: Any) -> list[Any]:
        if _package_of(function) in _LIBRARIES:
            return [getattr(function, "__wrapped__", None)]
        self._names.update(_names_in(function.__code__))
        cells = [functools.partial(_content, cell) for cell in function.__closure__ or ()]
        found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if _package_of(function) == "simulacrum":
            return found + [read() for read in cells]
        return [*found, *map(self._watched, cells), *self._named_in(function.__globals__, function)]

    def _named_in(self, variables: Any, owner: Any) -> list[Any]:
        names = [name for name in variables if name in self._names or name in ("__call__", "forward")]
        if _package_of(owner) in _LIBRARIES:
            return []
        if _package_of(owner) == "simulacrum":  # Its tables never change, but its methods may call a subclass's.
            return [variables[name] for name in names if inspect.isclass(owner) and callable(variables[name])]
        return [self._watched(functools.partial(variables.get, name)) for name in names]

    def _watched(self, read: Callable[[], Any]) -> Any:
        self._variables.append((read, value := read()))
        return value


def _package_of(value: Any) -> str:
    return str(value.__name__ if inspect.ismodule(value) else value.__module__).partition(".")[0]


def _names_in(code: CodeType) -> Iterator[str]:
    """Strings count too, for `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _content(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents


def _memory_of(array: Any) -> int:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    if isinstance(array, Tensor):
        return array.untyped_storage().data_ptr() or id(array)
    return array.ctypes.data if isinstance(array, np.ndarray) else id(array)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        return first_difference([""], [one], [other]) is None
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else repr(one) == repr(other)
