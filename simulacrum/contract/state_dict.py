"""The format of `Env.state_dict`: a flat dict of tensors, so that safetensors and safe loading take it."""

import dataclasses
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum.contract.interface import Interface
from simulacrum.support.tensors import as_tensor

FORMAT_VERSION = 1
VERSION_KEY = "_version"
CONFIG_KEY = "_config"


def save(game: Interface, state: dict[str, Tensor]) -> dict[str, Tensor]:
    text = json.dumps(config_of(game), sort_keys=True).encode()
    config = torch.frombuffer(bytearray(text), dtype=torch.uint8).clone()
    return {VERSION_KEY: torch.tensor(FORMAT_VERSION, device="cpu"), CONFIG_KEY: config, **state}


def load(game: Interface, n: int, saved: object) -> dict[str, Tensor]:
    """The state in `saved`, once all of it is known to fit this env."""
    state = _fields_in(game, saved, [*game.fields, *game.shared])
    check_fields(game, n, state)
    return state


def load_rows(game: Interface, saved: object) -> dict[str, Tensor]:
    """The same for any number of rows, and without what they share."""
    state = {name: x for name, x in _fields_in(game, saved, list(game.fields)).items() if name not in game.shared}
    check_fields(game, len(torch.atleast_1d(as_tensor(state["t"]))), state)
    return state


def _fields_in(game: Interface, saved: object, needed: list[str]) -> dict[str, Tensor]:
    if not isinstance(saved, Mapping):
        raise TypeError(f"a saved state must be a dict from state_dict(), got {type(saved).__name__}")
    try:
        version = int(saved[VERSION_KEY])
        config = dict(json.loads(bytes(saved[CONFIG_KEY].tolist()))) if version == FORMAT_VERSION else {}
    except (KeyError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"not a whole state_dict(): its {VERSION_KEY!r} or {CONFIG_KEY!r} entry is missing or damaged"
        ) from error
    if version != FORMAT_VERSION:
        raise ValueError(f"the state has format version {version}; this release reads version {FORMAT_VERSION}")
    check_config(game, config)
    if missing := [name for name in needed if name not in saved]:
        raise ValueError(f"the state lacks {', '.join(missing)}")
    return {name: value for name, value in saved.items() if name not in (VERSION_KEY, CONFIG_KEY)}


def check_config(game: Interface, config: Mapping[str, object]) -> None:
    change = next(changes(config, config_of(game)), None)
    if change is not None:
        key, saved, ours = change
        raise ValueError(f"the state was saved with {key} = {saved}, but this env has {key} = {ours}")


def changes(saved: Mapping[str, object], ours: Mapping[str, object]) -> Iterator[tuple[str, object, object]]:
    """Each setting that differs, with its saved value and ours."""
    for key in {**ours, **saved}:
        saved_value, our_value = saved.get(key, "its default"), ours.get(key, "its default")
        if saved_value != our_value:
            yield key, saved_value, our_value


def check_fields(game: Interface, n: int, state: Mapping[str, object]) -> None:
    for name, tensor in state.items():
        if name in game.shared:
            shape, dtype = tuple(game.shared[name].shape), game.shared[name].dtype
        elif name in game.fields:
            shape, dtype = (n, *game.fields[name].shape), game.fields[name].dtype
        else:
            raise ValueError(f"{game.name} has no state field {name!r}; it has {', '.join(game.fields)}")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"state field {name!r} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype != dtype:
            raise TypeError(f"state field {name!r} must have dtype {dtype}, got {tensor.dtype}")
        if tensor.shape != shape:
            raise ValueError(
                f"state field {name!r} must have shape {list(shape)} (num_envs = {n}), got {list(tensor.shape)}"
            )


@functools.lru_cache(8)
def config_of(game: Interface) -> dict[str, Any]:
    """Parameters left at their defaults are omitted, so a release may add one without disowning old states."""
    bases: Any = reversed(getattr(game, "rules", object).__mro__[:-1])
    defaults = {
        name: as_data(parameter.default)
        for base in bases
        for name, parameter in inspect.signature(base.__init__).parameters.items()
        if parameter.default is not parameter.empty
    }
    params = {name: as_data(value) for name, value in game.params.items()}
    changed = {f"parameter {k}": v for k, v in params.items() if k not in defaults or v != defaults[k]}
    actions = as_data([game.actions.low, game.actions.high])
    return {"env": game.name, "max_steps": game.max_steps, "action bounds": actions, **changed}


def as_data(value: object, depth: int = 8) -> Any:
    """A parameter as JSON data that is equal in every process. Large arrays become digests."""
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
    if isinstance(value, np.ndarray) and value.size > 64:
        return f"{value.dtype}{list(value.shape)} with SHA-256 {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return json.loads(json.dumps(value))
    if hasattr(value, "__qualname__") or depth == 0:
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, Mapping):
        return {str(key): as_data(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if dataclasses.is_dataclass(value):
        return {field.name: as_data(getattr(value, field.name), depth - 1) for field in dataclasses.fields(value)}
    if type(value).__repr__ is object.__repr__:
        return as_data(getattr(value, "__dict__", {}), depth - 1)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
