"""Runs the rules on one tiny batch under the tracer, and checks that each result treats all rows alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.errors import RowsInteract
from simulacrum.fuser.tracing import origins
from simulacrum.fuser.tracing.origins import refusal
from simulacrum.fuser.tracing.shadows import Shadows, kind_of
from simulacrum.fuser.tracing.tape import TAGS, Cells, Tape
from simulacrum.fuser.tracing.tracer import HostReads, Tracer
from simulacrum.rules import python_state
from simulacrum.rules.game import Game
from simulacrum.rules.reachable import Variables, attributes_of, held_by
from simulacrum.support.tensor_memory import storage_address

_Result = TypeVar("_Result")

# The hook that each phase of tracing calls. "first" is the reset of newly built rules, which may lack some state.
HOOKS = {
    "first": "_reset_instances",
    "reset": "_reset_instances",
    "step": "_step_impl",
    "observe": "observe",
}


@dataclass
class Recording:
    """One call of one hook, as the ids of a row's elements."""

    state: dict[str, np.ndarray]
    outputs: list[np.ndarray]
    faults: list[tuple[np.ndarray, Exception]]
    conditions: list[tuple[np.ndarray, str]]

    def arrays(self) -> list[np.ndarray]:
        return [*self.state.values(), *self.outputs, *(ids for ids, _ in self.faults)]

    def same_ids(self, other: "Recording") -> bool:
        return [ids.tobytes() for ids in self.arrays()] == [ids.tobytes() for ids in other.arrays()]


def first_divergence(tape: Tape, left: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> str:
    """The line at which two computations that should be the same first part ways."""

    def first_difference(pairs: Iterable[tuple[int, int]]) -> tuple[int, int] | None:
        return next(((int(a), int(b)) for a, b in pairs if a != b), None)

    elements = (pair for x, y in zip(left, right, strict=False) for pair in zip(x, y, strict=False))
    pair = first_difference(elements)
    line = ""
    while pair is not None:  # Follow the difference back, for as long as both sides apply the same operation.
        a, b = pair
        one = tape.entry_of(a)
        other = tape.entry_of(b)
        if other.operands or not line:
            line = other.origin
        if one.op != other.op or one.source is not None:
            break
        operands = zip(one.operands, other.operands, strict=False)
        pair = first_difference((x[a - one.start], y[b - other.start]) for x, y in operands)
    return line


class Probe:
    """The rules on a batch of `n`. Every call of a hook starts from fresh inputs, which stand for any state."""

    def __init__(self, game: Game, tape: Tape, n: int, arange_lengths: set[int] | None) -> None:
        self.game = game
        self.tape = tape
        self.n = n
        self._field_attributes = {place.attribute for place in game.places.by_name().values() if not place.within}
        self.shadows = Shadows(tape)
        self.tracer = Tracer(self.shadows, n, arange_lengths)
        self.recordings: dict[str, list[Recording]] = {phase: [] for phase in HOOKS}
        self.python_changes: list[str] = []  # The Python variables that changed between steps.
        self.variables_after_step: python_state.Fingerprint = {}

    def run(self, phases: Sequence[str]) -> None:
        """Build the rules, reset them, and then record these phases in order."""
        game = self.game
        self.tracer.may_draw = True  # Tables may be drawn once; the two probes must then agree on them.
        with self.tracer:
            self.runner = game.runner(self.n)
        self.recordings["first"].append(self._record("first", ["seeds", "episodes", *game.row_tunables], self._start))
        self.tracer.may_draw = False
        for phase in phases:
            self.recordings[phase].append(self.record(phase))
            if phase == "step":
                variables = self.python_variables()
                self.python_changes += python_state.changed_names(self.variables_after_step, variables)
                self.variables_after_step = variables

    def record(self, phase: str) -> Recording:
        calls = {"step": self._play, "reset": self._start, "observe": self._observe}
        return self._record(phase, list(self.game.fields), calls[phase])

    def partial_reset(self, after: str | None) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The ids of a row's state before and after a reset of the other rows, which may follow a step or a reset."""
        mask = torch.arange(self.n, device="cpu") < self.n - 1

        def call() -> dict[str, Tensor]:
            if after == "step":
                self.runner.play(self.actions)
            elif after == "reset":
                self.runner.start_all()
            before = {name: tensor.clone() for name, tensor in self.runner.held().items()}
            self.runner.start(mask)
            return before

        def last_row(state: dict[str, Tensor]) -> dict[str, np.ndarray]:
            return {name: self.shadows.read(state[name]).handles[-1].reshape(-1) // TAGS for name in self.game.fields}

        before = self._run("reset", list(self.game.fields), call)
        return last_row(before), last_row(self.runner.held())

    def python_variables(self) -> python_state.Fingerprint:
        """Traced tensors are left out, since the tape catches any later use of them."""
        fields = set(map(id, self.runner.held().values()))
        return python_state.fingerprint(self.runner.rules, lambda x: id(x) in fields or self.shadows.is_traced(x))

    def release_memory(self) -> None:
        """Forget the tensors that the rules can no longer reach. The hooks can still be recorded again."""
        self.shadows.keep_only(x for _, _, reached in Variables(self.runner.rules).found for x in reached)
        self.tracer.constants_read.clear()

    def _start(self) -> list[Tensor]:
        self.runner.start_all()
        return []

    def _play(self) -> list[Tensor]:
        """With a legal mask, the last result is whether the action was legal."""
        allowed = [self.runner.allows(self.actions)] if self.game.masked else []
        return [*self.runner.play(self.actions).tensors(), *allowed]

    def _observe(self) -> list[Tensor]:
        return self.runner.view()

    def _input(self, op: str, name: str | None, shape: Sequence[int], dtype: torch.dtype, rows: int | None) -> Tensor:
        if 0 in shape:
            return torch.empty(shape if rows is None else (rows, *shape), dtype=dtype, device="cpu")
        return self.shadows.tensor(self.tape.input(op, kind_of(dtype), name, shape, rows), dtype)

    def _run(self, phase: str, fields: Sequence[str], call: Callable[[], _Result]) -> _Result:
        """Make the call on fresh inputs."""
        game = self.game
        shadows = self.shadows
        rules = self.runner.rules
        line = origins.line_of_hook(game.rules, HOOKS[phase])
        self._expire()
        self.tape.reordering_line = ""
        shadows.faults = []
        shadows.conditions = []
        inputs = {name: self._input("state", name, *game.fields[name], self.n) for name in fields}
        shared = {name: self._input("shared", name, x.shape, x.dtype, None) for name, x in game.shared.items()}
        with self.tracer:  # A field that stays in place gets its input by a traced copy.
            self.runner.bind(inputs | shared)
        self._refuse_numpy_views()
        self.actions = self._input("action", None, game.actions.shape, game.actions.dtype, self.n)
        untouched = {name: shadows.read(tensor).handles for name, tensor in shared.items()}
        try:
            with self.tracer:
                self.runner.bind({"keys": rng.episode_key_torch(rules.seeds, rules.episodes)})
                with HostReads(self.tracer):
                    outputs = call()
        except Exception as error:
            self.tracer.raise_refusal()
            if not isinstance(error, RuntimeError | IndexError):
                raise
            if origins.came_through_torch_compile(error):
                raise refusal("this calls torch.compile's code. Call the plain function, which fuses", line) from error
            raise refusal(
                f"the rules fail on a batch of {self.n}, so rows are not independent: {error}", line
            ) from error
        self.tracer.raise_refusal()
        with self.tracer:
            keys = rng.episode_key_torch(rules.seeds, rules.episodes)
        untouched["keys"] = shadows.read(keys).handles
        held = self.runner.held()
        for name, handles in untouched.items():
            if not np.array_equal(shadows.read(held[name]).handles, handles):
                raise refusal(f"the rules may not change self.{name}", origins.line_that_changes(game.rules, name))
        game.check_state(self.runner.state())
        return outputs

    def _record(self, phase: str, fields: Sequence[str], call: Callable[[], list[Tensor]]) -> Recording:
        outputs = self._run(phase, fields, call)
        line = origins.line_of_hook(self.game.rules, HOOKS[phase])
        held = self.runner.held()
        return Recording(
            state={name: self._row(held[name], line) for name in self.game.fields},
            outputs=[self._row(tensor, line) for tensor in outputs],
            faults=[(self._fault_ids(happened, line), error) for happened, error in self.shadows.faults],
            conditions=[(np.unique(truth.handles // TAGS), origin) for truth, origin in self.shadows.conditions],
        )

    def _expire(self) -> None:
        """Mark the last call's tensors as stale, each with the attribute that holds it, for the error to name."""
        held = [*attributes_of(self.runner.rules).items(), *held_by(self.runner.rules)]
        names = {id(self.shadows.find(value)): name for name, value in held if name not in self._field_attributes}
        self.shadows.expire(lambda shadow: names.get(id(shadow), ""))

    def _refuse_numpy_views(self) -> None:
        """A NumPy array over a field's memory shows the stand-in values, and the tracer never sees it read."""
        arrays = [(name, value) for name, value in held_by(self.runner.rules) if isinstance(value, np.ndarray)]
        for field in self.runner.held().values() if arrays else ():
            start = storage_address(field)
            for name, array in arrays:
                if start <= array.ctypes.data < start + field.untyped_storage().nbytes():
                    line = origins.line_that_changes(self.game.rules, name)
                    raise refusal(f"self.{name} is a NumPy view of the state. Use the tensor itself", line)

    def _row(self, tensor: Tensor, line: str) -> np.ndarray:
        """The ids of any one row's elements, once all rows are seen to be alike."""
        if self.shadows.selection(tensor) is not None:
            raise refusal(
                "a tensor picked by a mask is kept or returned; its size depends on data. Use torch.where",
                line,
            )
        if tensor.numel() == 0:
            raise refusal("an empty state field or output cannot be fused. Leave it out", line)
        shadow = self.shadows.find(tensor)
        if shadow is not None and shadow.row_numbers_line:
            raise uneven_rows(shadow.row_numbers_line)
        ids, tags = np.divmod(self.shadows.read(tensor).handles.reshape(self.n, -1), TAGS)
        if ((tags != 0) & (tags != np.arange(1, self.n + 1)[:, None])).any():
            raise self.tape.mixing(line)
        for other in ids[1:]:
            if (other != ids[0]).any():
                raise uneven_rows(self.tape.reordering_line or first_divergence(self.tape, [ids[0]], [other]) or line)
        return ids[0]

    def _fault_ids(self, happened: Cells, line: str) -> np.ndarray:
        ids, tags = np.divmod(happened.handles.ravel(), TAGS)
        by_row = [np.unique(ids[(tags == 0) | (tags == row + 1)]) for row in range(self.n)]
        if not all(np.array_equal(by_row[0], other) for other in by_row):
            raise uneven_rows(self.tape.reordering_line or line)
        return by_row[0]


def uneven_rows(line: str) -> Exception:
    return refusal(
        "this treats rows differently, so an instance would depend on its row's number. Draw per-row values from "
        "self.keys or self.seeds, or list them in tunable_tensors()",
        line,
        RowsInteract,
    )
