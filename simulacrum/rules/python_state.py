"""Notices changes in the Python variables that rules can reach. A kernel would freeze those, and a save lose them."""

import array
import inspect
import math
import pickle
import random
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType, GeneratorType, ModuleType

import numpy as np
import torch
from torch import Tensor

from simulacrum.rules.reachable import PLAIN_TYPES, Variables, parts
from simulacrum.support.torch_internals import version_counter

GENERATORS = "random"  # The entry for Python's and NumPy's global generators.
_MAX_ELEMENTS_READ = 2**16

Fingerprint = dict[str, list[object]]


def fingerprint(rules: object, is_ignored: Callable[[object], bool]) -> Fingerprint:
    """A comparable summary of each variable that the rules can reach, by its name."""
    variables = Variables(rules)
    summaries: Fingerprint = {}
    for name, value, reached in variables.found:
        summary = summaries.setdefault(name, [])
        summary.append(repr(value) if type(value) in PLAIN_TYPES else None)
        summary += [summary_of(x) for x in reached if not is_ignored(x)]
    if "random" in variables.names or threading.active_count() == 1:  # Otherwise another thread may be what draws.
        summaries.setdefault(GENERATORS, []).extend([random.getstate(), pickle.dumps(np.random.get_state())])
    return summaries


def changed_names(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """What a hook builds on its first call is absent before that, which is no change."""
    return [name for name in after if name in before and before[name] != after[name]]


def summary_of(value: object) -> object:
    """The plain values directly in an object. Those of its parts are in their own summaries."""
    if isinstance(value, Tensor):
        return _tensor_summary(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        sample = value.flat[:: 1 + value.size // _MAX_ELEMENTS_READ]
        return value.shape, zlib.crc32(sample.tobytes())
    if isinstance(value, bytearray | array.array | np.generic):
        return zlib.crc32(np.asarray(value).tobytes())
    if isinstance(value, type | ModuleType):
        return value
    contents = _plain_values(parts(value))
    if isinstance(value, FunctionType):
        return value.__code__, contents
    return type(value), contents, _unlisted_state(value)


def _plain_values(values: Iterable[object]) -> list[object]:
    plain = [value if type(value) in PLAIN_TYPES else ... for value in values]
    return [value if value == value else math.nan for value in plain]  # Lists find one NaN object equal to itself.


def _tensor_summary(tensor: Tensor) -> object:
    if tensor.layout == torch.strided and tensor.is_cpu and tensor.numel() <= _MAX_ELEMENTS_READ:
        with suppress(TypeError, RuntimeError):  # NumPy lacks its dtype, or it has no data of its own.
            return summary_of(tensor.detach().numpy())
    return id(tensor), version_counter(tensor)


def _unlisted_state(value: object) -> object:
    """What an object that is written in C keeps besides its references to others."""
    if isinstance(value, random.Random):
        return object() if isinstance(value, random.SystemRandom) else value.getstate()
    if isinstance(value, np.random.RandomState | np.random.Generator | np.random.BitGenerator):
        return pickle.dumps(value)
    if isinstance(value, torch.Generator):
        return summary_of(value.get_state())
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return frame and (frame.f_lasti, _plain_values(inspect.getgeneratorlocals(value).values()))
    if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
        return _position(value)
    if type(value).__module__ in ("decimal", "datetime") or isinstance(value, range | int | float | str):
        return repr(value)
    return None


def _position(iterator: Iterator[object]) -> object:
    """How far a built-in iterator has come, which shows in what pickling it would store, or else in its text."""
    with suppress(TypeError), warnings.catch_warnings(action="ignore"):
        stored = iterator.__reduce__()[1:]
        return [_plain_values(part if isinstance(part, tuple) else [part]) for part in stored]
    return repr(iterator)


@contextmanager
def generators_kept() -> Iterator[None]:
    """For extra runs of a user's code, which must not show in a seeded program."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
