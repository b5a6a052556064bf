"""Makes rules as new again without building them again, so that their tensors keep their addresses and views."""

from collections import deque
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.reachable import attributes_of, closure_of, held_by, is_library_class, tensors_held_by
from simulacrum.rules.references import Outside
from simulacrum.support.torch_internals import version_counter


class InitialState:
    """The contents of all that newly built rules own. What they share with the world outside is left alone."""

    def __init__(self, rules: BatchedEnv, outside: Outside) -> None:
        owned = [value for _, value in held_by(rules, into_libraries=False) if value not in outside]
        self._restorers = [restorer for value in (vars(rules), rules, *owned) for restorer in _restorers(value)]

    def restore(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            for restorer in self._restorers:
                restorer()


def _restorers(value: object) -> list[Callable[[], object]]:
    if isinstance(value, Tensor):
        is_writable = value.layout == torch.strided and 0 not in value.stride() and not value.is_inference()
        return [partial(_refill_tensor, value, value.detach().clone(), version_counter(value))] if is_writable else []
    if isinstance(value, np.ndarray):
        return [partial(np.copyto, value, value.copy())] if value.flags.writeable else []
    if isinstance(value, dict | set | list | deque):
        return [partial(_refill_container, value, dict(value) if isinstance(value, dict) else list(value))]
    if isinstance(value, FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        return [partial(setattr, cells[name], "cell_contents", x) for name, x in closure_of(value).items()]
    if isinstance(value, type) or is_library_class(type(value)):
        return []
    in_slots = {name: x for name, x in attributes_of(value).items() if name not in getattr(value, "__dict__", {})}
    return [partial(object.__setattr__, value, name, x) for name, x in in_slots.items()]


def _refill_tensor(tensor: Tensor, saved: Tensor, version: int) -> None:
    if version_counter(tensor) != version:  # Most are constant tables.
        tensor.copy_(saved)


def _refill_container(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in saved.items():  # A Counter's `update` would add.
            container[key] = item
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def keep_addresses(rules: BatchedEnv, before: dict[str, object], holders: set[str]) -> None:
    """Put back the tensors that a first reset has built again, since a captured graph still uses the old ones.

    Args:
        before: The rules' attributes from before they were made as new.
        holders: The names of those that led to any tensor.
    """
    attributes = vars(rules)
    for name, old in before.items():
        new = attributes.get(name)
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
                continue
            if new is not old and 0 not in old.stride():
                old.copy_(new)
        if name in holders or name not in attributes:
            attributes[name] = old


def tensor_holders(rules: BatchedEnv) -> set[str]:
    direct = {name for name, value in vars(rules).items() if isinstance(value, Tensor)}
    return direct | {name for name, _ in tensors_held_by(rules)}
