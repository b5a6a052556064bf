"""Gives stock torch calls the one meaning that `spec.md` states, while rules run or are traced."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulacrum.math.marks import marks
from simulacrum.support.tensor_memory import storage_address

_Meaning = TypeVar("_Meaning", bound=Callable[..., Any])

# By the torch function's name. A meaning takes that function's arguments. It returns NotImplemented to leave the call
# to stock torch, which is exact already for most integer work.
MEANINGS: dict[str, Callable[..., Any]] = {}
_REFLECTED = {
    "__rdiv__": "div",
    "__rtruediv__": "div",
    "__rfloordiv__": "floor_divide",
    "__rmod__": "remainder",
    "__rpow__": "pow",
    "__rmatmul__": "matmul",
}
_IN_PLACE = {
    "__idiv__": "div",
    "__itruediv__": "div",
    "__ifloordiv__": "floor_divide",
    "__imod__": "remainder",
    "__ipow__": "pow",
}
_WRITING_OPERATORS = frozenset(
    ("__setitem__", "__iadd__", "__isub__", "__imul__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__")
)
# Torch has several names for some parameters. A meaning uses the one on the right.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "exponent": "other", "ord": "p"}
_INEXACT = (torch.float16, torch.bfloat16, torch.complex64, torch.complex128)


class ExactMode(TorchFunctionMode):
    """While it is active, a torch call that has an entry in `MEANINGS` runs that entry instead."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        base = _REFLECTED.get(name) or _IN_PLACE.get(name) or name
        in_place = name in _IN_PLACE
        if base not in MEANINGS and base.endswith("_"):
            base, in_place = base[:-1], True
        if writes_in_place(name) or "out" in kwargs:
            args, kwargs = _apart_from_target(args, kwargs)
        meaning = MEANINGS.get(base)
        if meaning is None or any(isinstance(x, Tensor) and x.dtype in _INEXACT for x in args):
            return func(*args, **kwargs)

        options = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        operands = args[::-1] if name in _REFLECTED else args
        if "input" in options:
            operands = (options.pop("input"), *operands)
        out = options.pop("out", None)
        if options.pop("inplace", False) or in_place:
            out = operands[0]
        # As the decorator `may_read_shapes` does, but without another call for each of the rules' operations.
        before = marks.may_read_shapes
        marks.may_read_shapes = True
        try:
            result = meaning(*operands, **options)
        except TypeError:
            if _accepts(meaning, operands, options):
                raise
            result = NotImplemented  # Let torch word the error, or run the overload that we do not cover.
        finally:
            marks.may_read_shapes = before
        if result is NotImplemented:
            return func(*args, **kwargs)
        if out is None:
            return result
        if not torch.can_cast(result.dtype, out.dtype):
            raise RuntimeError(f"{name} gives {result.dtype}, which cannot be written to a {out.dtype} tensor")
        return out.copy_(result)


def writes_in_place(name: str) -> bool:
    """Whether the torch call of this name changes the values of its first argument."""
    ends_in_underscore = name.endswith("_") and not name.endswith("__") and name != "set_"
    return ends_in_underscore or name in _WRITING_OPERATORS or name in _IN_PLACE


def _apart_from_target(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments of a write, with copies of those that share memory with what it writes to.

    So every input is read before anything is written, as in NumPy. Torch's own result depends on the order of its loop.
    """
    out = kwargs.get("out")
    target = out if out is not None else next(iter(args), None)
    address = storage_address(target) if isinstance(target, Tensor) else 0
    if not address:
        return args, kwargs

    def apart(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(apart, value))
        return value.clone() if isinstance(value, Tensor) and storage_address(value) == address else value

    kept = 0 if out is not None else 1
    return (*args[:kept], *map(apart, args[kept:])), {k: v if k == "out" else apart(v) for k, v in kwargs.items()}


def _accepts(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def means(*names: str) -> Callable[[_Meaning], _Meaning]:
    """Register a function as the meaning of the torch calls with these names."""

    def register(meaning: _Meaning) -> _Meaning:
        MEANINGS.update(dict.fromkeys(names, meaning))
        return meaning

    return register
