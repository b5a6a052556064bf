"""Plays a scenario's rows, one at a time, on the scalar reference."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from simulacrum import math, rng
from simulacrum.envs import files, registry
from simulacrum.rules.game import CPU, Game
from simulacrum.rules.places import listed_by
from simulacrum.rules.reference import ReferenceEnv
from simulacrum.rules.runner import optional_hook, running_rules
from simulacrum.support.tensors import Difference, first_difference
from simulacrum.validation.scenarios import Scenario, State

# The reference's method for each entry of the situation.
_SITUATION_METHODS = {"legal_mask": "legal_mask", "player": "player_to_move"}


def find_reference(rules: type, given: type[ReferenceEnv] | str | None) -> type[ReferenceEnv] | None:
    """The one given, a built-in game's own, or the only one in the rules' file or in a reference.py beside it."""
    if given is not None:
        found = registry.load(given) if isinstance(given, str) else given
        if not (isinstance(found, type) and issubclass(found, ReferenceEnv)):
            raise TypeError(f"a reference must be a ReferenceEnv subclass or 'file.py:Class', got {given!r}")
        return found
    built_in = registry.entry_of(rules)
    if built_in is not None:
        return registry.load(built_in.reference)

    module = inspect.getmodule(rules)
    found = _only_reference_in(module)
    filename = getattr(module, "__file__", None)
    if found is None and filename:
        beside = Path(filename).with_name("reference.py")
        if beside.is_file():
            return _only_reference_in(files.import_file(beside))
    return found


def _only_reference_in(module: ModuleType | None) -> type[ReferenceEnv] | None:
    members = getattr(module, "__dict__", {}).values()
    classes = {x for x in members if inspect.isclass(x) and issubclass(x, ReferenceEnv) and not inspect.isabstract(x)}
    if len(classes) > 1:
        raise ValueError(f"{', '.join(sorted(x.__name__ for x in classes))} could each be the reference: name one")
    return classes.pop() if classes else None


class ReferenceChecker:
    """Runs a reference as an env would, with time limits and resets, and compares it with recorded rows."""

    def __init__(self, game: Game, reference: type[ReferenceEnv], max_steps: int | None) -> None:
        self.game = game
        self.reference = reference(**game.params)
        self.max_steps = max_steps or self.reference.max_steps or game.max_steps
        self.fields = list(self.reference.to_json(self.reference.reset(0, 0)))
        # With any of these, it cannot start from an injected state.
        self.fields_not_in_rules = [name for name in self.fields if name not in (*game.fields, *game.places.listed)]

    def listed_states(self, scenario: Scenario) -> list[State]:
        """The scenario's states, with each entry that `state_tensors` computes or renames as it gives it."""
        runner = self.game.runner(scenario.n)
        runner.start_all()
        states = []
        for state in scenario.states:
            fields = {name: state[name].clone() for name in self.game.fields}
            runner.bind({**fields, "keys": rng.episode_key_torch(state["seeds"], state["episodes"])})
            with running_rules(CPU):
                listed = listed_by(runner.rules, "state_tensors")
            held = runner.state()
            states.append(state | {name: x.clone() for name, x in listed.items() if x is not held.get(name)})
        return states

    def play(self, scenario: Scenario, states: list[State], row: int) -> None:
        """Raise `Mismatch` at the first value of this row that the reference gives otherwise.

        `states` is what `listed_states` gives for the scenario.
        """
        for step, name, value in self._values(scenario, states[0], row):
            recorded = states[step] if name.startswith("state.") else scenario.results[step]
            got = recorded.get(name.removeprefix("state."))
            if got is None:
                if name.startswith(("state.", "info.")):
                    continue
                raise scenario.mismatch("reference", f"the reference gives {name}, and the rules do not", step, row)
            if difference := _difference(name, got[row], value):
                what = "the rules differ from the reference"
                if _differs_only_in_precision(got[row], value):
                    what += ", which has float64 where they have float32. In the reference, use np.float32"
                raise scenario.mismatch("reference", what, step, row, difference)

    def _values(self, scenario: Scenario, listed: State, row: int) -> Iterator[tuple[int, str, object]]:
        """(step, name, value) for all that the reference holds and returns when it plays this row's actions."""
        reference = self.reference
        first = scenario.states[0]
        seed = int(first["seeds"][row])
        episode = int(first["episodes"][row])
        t = int(first["t"][row])
        state = reference.reset(seed, episode)
        if scenario.seeds is None:
            state = reference.state = reference.from_json({name: listed[name][row].tolist() for name in self.fields})
        yield from self._observed(0, state)
        for step, actions in enumerate(scenario.actions, 1):
            state, reward, terminated, info = reference.step(self._action(actions[row]))
            t += 1
            info = dict(info or {})
            truncated = bool(info.pop("truncated", False)) or self._out_of_time(state, t)
            if "player" in self.game.situation:
                info["final_player"] = optional_hook(reference, "player_to_move", state)
            results = {"terminated": bool(terminated), "truncated": truncated, "reward": reward, "info": info}
            yield from _flattened(step, {**results, "final_obs": reference.observe(state)})
            if terminated or truncated:
                episode += 1
                t = 0
                state = reference.reset(seed, episode)
            yield from self._observed(step, state)

    def _observed(self, step: int, state: object) -> Iterator[tuple[int, str, object]]:
        reference = self.reference
        info = {name: optional_hook(reference, _SITUATION_METHODS[name], state) for name in self.game.situation}
        return _flattened(step, {"state": reference.to_json(state), "obs": reference.observe(state), "info": info})

    def _out_of_time(self, state: object, t: int) -> bool:
        elapsed = optional_hook(self.reference, "time_elapsed", state)
        return self.max_steps is not None and (t if elapsed is None else elapsed) >= self.max_steps

    def _action(self, action: torch.Tensor) -> Any:
        spec = self.game.actions
        return math.clamp(action.numpy(), spec.low.numpy(), spec.high.numpy()) if spec.continuous else action.tolist()


def _flattened(step: int, values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[int, str, object]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(step, value, f"{prefix}{name}.")
        elif value is not None:
            yield step, f"{prefix}{name}", value


def _differs_only_in_precision(got: torch.Tensor, value: object) -> bool:
    theirs = np.asarray(value)
    if got.dtype != torch.float32 or theirs.dtype != np.float64:
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(got.numpy(), theirs.astype(np.float32))


def _difference(name: str, got: torch.Tensor, value: object) -> Difference | None:
    """Python numbers have no dtype, so they must only be the same number. NumPy observations must also match it."""
    ours = got.numpy()
    theirs = np.asarray(value)
    if not (isinstance(value, np.ndarray) and "obs" in name):
        common = np.float64 if "f" in (ours.dtype.kind, theirs.dtype.kind) else np.int64
        ours = ours.astype(common)
        theirs = theirs.astype(common)
    if (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes()):
        return None
    return first_difference(
        [name], [torch.tensor(ours[None], device="cpu")], [torch.tensor(theirs[None], device="cpu")]
    )
