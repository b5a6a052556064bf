"""What lets a user's loop run under `torch.compile`. Nothing here imports the compiler."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])
_envs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

# A step is one opaque operator. It writes to the env's `turn`, so that steps are never reordered, merged or dropped.
_library = torch.library.Library("simulacrum", "FRAGMENT")
_library.define("step(SymInt env, Tensor actions, Tensor(a!) turn, Tensor(b!)[] out) -> ()")
_library.impl("step", lambda env, actions, turn, out: _envs[env]._step_into(actions, out), "CompositeExplicitAutograd")
_library.impl("step", lambda env, actions, turn, out: None, "Meta")
step: Callable[[int, Tensor, Tensor, list[Tensor]], None] = torch.ops.simulacrum.step.default


def enrol(env: Any) -> int:
    _envs[id(env)] = env
    return id(env)


def uncompiled(function: _Function) -> _Function:
    """Under `torch.compile`, a call runs as it is, between two graphs."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    return cast(_Function, call)
