"""Gives stock torch calls the one meaning that `spec.md` states, while rules run or are traced."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A meaning returns NotImplemented where the stock call is exact already, as it is for most integer work.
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
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "exponent": "other", "ord": "p"}
_INEXACT = (torch.float16, torch.bfloat16, torch.complex64, torch.complex128)


class ExactMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        base = _REFLECTED.get(name) or _IN_PLACE.get(name) or name
        in_place = name in _IN_PLACE
        if base not in MEANINGS and base.endswith("_"):
            base, in_place = base[:-1], True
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
        try:
            result = meaning(*operands, **options)
        except TypeError:
            if _accepts(meaning, operands, options):
                raise
            result = NotImplemented  # Let torch word the error, or run the overload that we do not cover.
        if result is NotImplemented:
            return func(*args, **kwargs)
        if out is None:
            return result
        if not torch.can_cast(result.dtype, out.dtype):
            raise RuntimeError(f"{name} gives {result.dtype}, which cannot be written to a {out.dtype} tensor")
        return out.copy_(result)


def _accepts(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def means(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(meaning: Callable[..., Any]) -> Callable[..., Any]:
        MEANINGS.update(dict.fromkeys(names, meaning))
        return meaning

    return register
