"""All that decides a run besides its settings: the game, its options and the user's code. A resumed run must match."""

import ast
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from simulacrum.contract import state_dict
from simulacrum.contract.actions import as_literal, discrete_space
from simulacrum.learn import fingerprints
from simulacrum.learn.fingerprints import Fingerprint, fingerprint
from simulacrum.learn.keywords import rules_of, vector_env_of
from simulacrum.learn.network_choice import name_of
from simulacrum.runtime.env import Env

# Keywords for `make` that may differ when a run resumes.
_MACHINE_OPTIONS = ("device", "backend", "audit", "debug", "failures_dir")
_ENGINE_OPTIONS = ("num_threads", "vectorization_mode")  # These change no result.
BEFORE_ROUND = "before_round"
_RULES = "rules"


class Origin:
    """Make it before the env, which could change its options. `code` has the user's functions and modules."""

    def __init__(self, source: object, options: Mapping[str, Any], code: Mapping[str, object]) -> None:
        own = {name: value for name, value in options.items() if name not in _MACHINE_OPTIONS}
        # The options that can be written as Python literals, and so need not be given again.
        self.literals = {name: text for name, value in own.items() if (text := _literal(name, value))}
        own = {name: value for name, value in own.items() if name not in _ENGINE_OPTIONS}
        # Every option as JSON data, in which a function is only its name.
        self.described = {name: state_dict.as_data(value) for name, value in own.items()}
        self.function_names = {name: name_of(code[name]) for name in ("loss", BEFORE_ROUND) if code.get(name)}

        self._objects = {name: value for name, value in own.items() if name not in self.literals}
        self._objects[_RULES] = _rules_in(source)
        if (vector_env := vector_env_of(source, options)) is not None:
            self._objects["env"] = _construction_of(vector_env)
        self._objects |= {name: value for name, value in code.items() if callable(value)}
        self._at_start = {name: fingerprint(value) for name, value in self._objects.items()}

    def fingerprints(self) -> dict[str, Fingerprint]:
        """What a checkpoint stores of the objects that are not literals.

        What `before_round` has counted so far is part of the run. What the others change in themselves cannot be, since
        rules keep their state in tensors.
        """
        stored = {}
        for name, value in self._objects.items():
            keep = fingerprints.without_logs if name == BEFORE_ROUND else fingerprints.without_changes
            stored[name] = keep(self._at_start[name], fingerprint(value))
        return stored

    def check_options(self, saved: Mapping[str, object], names: Collection[str]) -> None:
        for name, saved_value, given in state_dict.changes(saved, self.described):
            if name in names:
                raise ValueError(f"the run has {name} = {saved_value}, and cannot resume with {given}")

    def check_objects(self, saved: Mapping[str, Fingerprint], allow_changed: Collection[str]) -> None:
        for name in {**saved, **self._at_start}:
            if name in allow_changed:
                continue
            if name not in self._at_start:
                problem = f"was trained with {name}, so pass that again"
            elif name not in saved:
                problem = f"was trained without this {name}"
            elif (path := fingerprints.first_change(saved[name], self._at_start[name])) is not None:
                problem = f"was trained with other code or values in {name}{path}"
            else:
                continue
            raise ValueError(
                f"the run cannot resume, since it {problem}. To go on with the change, pass allow_changed=[{name!r}], "
                f"or --allow-changed {name}"
            )


def parse_literal(name: str, text: str) -> object:
    value = ast.literal_eval(text)
    return discrete_space(value) if name == "action_space" and value is not None else value


def lineage_of(env: Env) -> list[str]:
    """The env's name, and those of the playable games that its rules derive from."""
    bases = getattr(env.interface, "rules", object).__mro__[1:]
    return [env.name, *(base.__name__ for base in bases if rules_of(base) and not inspect.isabstract(base))]


def _literal(name: str, value: object) -> str | None:
    """The value as a Python literal, or None if parsing that would not give the value back."""
    value = _with_python_scalars(value)
    if hasattr(value, "tolist"):  # An array or a tensor would come back as a list.
        return None
    try:
        text = as_literal(value)
        return text if parse_literal(name, text) == value else None
    except (ValueError, SyntaxError):
        return None


def _with_python_scalars(value: Any) -> object:
    if type(value) is dict:
        return {key: _with_python_scalars(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_python_scalars, value))
    return value.item() if isinstance(value, np.generic) else value


def _rules_in(source: object) -> object:
    """The class of the rules, or a list with that of each member of a mixed batch."""
    members = list(source.values()) if isinstance(source, dict) else source
    return [rules_of(member) for member in members] if isinstance(members, list | tuple) else rules_of(source)


def _construction_of(env: VectorEnv) -> list[object]:
    """What Gymnasium records of how a vector env was built: its wrappers, its keywords and its time limit."""
    parts: list[object] = []
    layer: Any = env
    while layer is not env.unwrapped:
        parts += [type(layer), getattr(layer, "func", None)]
        layer = layer.env
    spec = layer.envs[0].spec if isinstance(layer, SyncVectorEnv) else layer.spec
    if spec is not None:
        keywords = {name: x for name, x in spec.kwargs.items() if name not in (*_ENGINE_OPTIONS, "num_envs")}
        parts += [spec.id, spec.max_episode_steps, keywords, spec.additional_wrappers]
    return parts
