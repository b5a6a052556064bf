"""What lets a user's loop run under `torch.compile`. Nothing here imports the compiler."""

import functools
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., object])


class _Steppable(Protocol):
    def _step_into(self, actions: Tensor, tensors: list[Tensor]) -> None: ...


_envs: weakref.WeakValueDictionary[int, _Steppable] = weakref.WeakValueDictionary()

# A step is one opaque operator. It writes to the env's `token`, so that steps are never reordered, merged or dropped.
_library = torch.library.Library("simulacrum", "FRAGMENT")
_library.define("step(SymInt env, Tensor actions, Tensor(a!) token, Tensor(b!)[] out) -> ()")
_library.impl("step", lambda env, actions, token, out: _envs[env]._step_into(actions, out), "CompositeExplicitAutograd")
_library.impl("step", lambda env, actions, token, out: None, "Meta")
step: Callable[[int, Tensor, Tensor, list[Tensor]], None] = torch.ops.simulacrum.step.default


def register(env: _Steppable) -> int:
    """The handle by which `step` finds this env."""
    _envs[id(env)] = env
    return id(env)


def uncompiled(function: _Function) -> _Function:
    """Under `torch.compile`, a call runs as it is, between two graphs."""

    @functools.wraps(function)
    def call(*arguments: object, **keywords: object) -> object:
        if is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    return cast(_Function, call)
