"""Notices rules that remember things outside their state tensors: a kernel would freeze those."""

import hashlib
import inspect
import pickle
import random
import sys
import threading
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from simulacrum.fuser.tracing import origins
from simulacrum.fuser.tracing.shadows import Shadows
from simulacrum.support.torch_internals import version_counter

_DEPTH = 4
_LARGE = 2**16
GENERATORS = "random"  # The entry for Python's and NumPy's global generators.


def fingerprint(rules: object, shadows: Shadows, ignored: set[str]) -> dict[str, object]:
    """A comparable summary of the rules' attributes, and of the class and global variables that they name."""
    named = {name for code in origins.methods(type(rules)) for name in code.co_names}
    variables: dict[str, object] = {}
    for base in reversed(type(rules).__mro__):
        variables |= {k: v for k, v in vars(sys.modules.get(base.__module__, base)).items() if k in named}
        variables |= {k: v for k, v in vars(base).items() if k in named}
        for method in filter(inspect.isfunction, vars(base).values()):
            variables |= {k: v for k, v in method.__globals__.items() if k in method.__code__.co_names}
            cells = zip(method.__code__.co_freevars, method.__closure__ or (), strict=True)
            for name, cell in cells:
                with suppress(ValueError):  # The variable has no value yet.
                    variables[name] = cell.cell_contents
    variables |= vars(rules)
    if "random" in named or threading.active_count() == 1:  # Otherwise another thread may be what draws.
        variables[GENERATORS] = [variables.get(GENERATORS), random.random, np.random.rand]
    return {name: _summary(value, shadows, _DEPTH) for name, value in variables.items() if name not in ignored}


def _summary(value: object, shadows: Shadows, depth: int) -> object:
    if isinstance(value, Tensor):
        if shadows.is_traced(value):
            return "traced"  # object later use of it is caught by the tape.
        if value.numel() > _LARGE or value.dtype == torch.bfloat16 or not value.is_cpu:
            return value.data_ptr(), version_counter(value)
        value = value.detach().numpy()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).digest()
    if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
        return repr(value)
    state = _generator_state(value)
    if state is not None:
        return state
    if depth == 0 or inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
        return None
    if isinstance(value, list | tuple | deque | set):
        return len(value), [_summary(item, shadows, depth - 1) for item in list(value)[:_LARGE]]
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if type(value).__module__.partition(".")[0] in ("logging", "gymnasium"):  # They cache as they are used.
        return _generator_state(items.get("_np_random"))
    return {key: _summary(item, shadows, depth - 1) for key, item in items.items()}


def _generator_state(value: object) -> object:
    """The state of a random generator, or of the one whose method this is. None for anything else."""
    value = getattr(value, "__self__", None) if inspect.isroutine(value) else value
    if isinstance(value, random.Random):
        return object() if isinstance(value, random.SystemRandom) else value.getstate()
    if isinstance(value, np.random.RandomState):
        return pickle.dumps(value.get_state(legacy=False))
    value = value.bit_generator if isinstance(value, np.random.Generator) else value
    return pickle.dumps(value.state) if isinstance(value, np.random.BitGenerator) else None
