"""How simulacrum's own tensor code tells the tracer that it is running, and not the user's rules.

The tracer sees every torch call, whoever makes it, and treats two kinds differently when they are ours:

- A comparison in the rules is a condition, which `validate` tries to see both true and false. One inside `sin` or a
  categorical draw is not part of the game.
- The rules may not ask for the shape of `x[mask]`, since it depends on data. Our own code may, because it only
  uses the shape to lay out a result.
"""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Marks(threading.local):
    hides_comparisons = False
    may_read_shapes = False


marks = _Marks()


def hides_comparisons(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Comparisons made during a call of `function` are not conditions of the game."""
    return _with_mark("hides_comparisons", function)


def may_read_shapes(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`function` may ask for the shape of a tensor that a mask picked. It must not call the rules."""
    return _with_mark("may_read_shapes", function)


def _with_mark(name: str, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`function`, with that attribute of `marks` set while it runs."""

    @functools.wraps(function)
    def marked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        before = getattr(marks, name)
        setattr(marks, name, True)
        try:
            return function(*args, **kwargs)
        finally:
            setattr(marks, name, before)

    return marked
