"""Traces a game's hooks on two small batches, proves that rows are independent and alike, and gives the IR."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.errors import HiddenState, RowsInteract, TooLarge
from simulacrum.fuser.ir.builder import Builder
from simulacrum.fuser.ir.nodes import MAX_SCALAR_FIELD, Condition, Node, Program, Routine, walk
from simulacrum.fuser.tracing import origins, python_state
from simulacrum.fuser.tracing.lower import Lowering, scalar_cells
from simulacrum.fuser.tracing.masks import check_masked_reset
from simulacrum.fuser.tracing.origins import refusal
from simulacrum.fuser.tracing.shadows import Shadows, kind_of
from simulacrum.fuser.tracing.tape import MAX_OPERATIONS, TAGS, Cells, Tape, too_large
from simulacrum.fuser.tracing.tracer import HostReads, Tracer
from simulacrum.rules.game import Game
from simulacrum.support.tensors import differing

_FIRST_PROBE = 3
_SECOND_PROBES = (2, 5, 7, 11, 13, 17, 19, 23, 29, 31)
_HOOKS = {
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


def trace(game: Game, build: Builder) -> Program:
    tape = Tape()
    lengths: set[int] = set()
    with torch.inference_mode(False), _deep_recursion():
        # The first probe cannot tell row numbers from other ranges, so the second's errors are the better ones.
        try:
            smaller = _Probe(game, tape, _FIRST_PROBE, lengths)
            first: Any = smaller.run(("step", "reset", "observe"))
        except TooLarge:
            raise
        except (ValueError, RuntimeError, IndexError) as error:
            first = error
        size = next((size for size in _SECOND_PROBES if size not in lengths), _SECOND_PROBES[-1])
        probe = _Probe(game, tape, size, None)
        # Calls before and after a reset, so that anything carried from one to the next shows.
        second = probe.run(("step", "observe", "step", "reset", "observe", "step"))
        if isinstance(first, Exception):
            raise first
        outside_the_mask = probe.partial_reset()

        _check_constants_by_row(game, smaller, probe)
        faults: list[Exception] = []
        lowering = Lowering(tape, game, build, lambda name: _hidden_state(game, name, "carries data"))
        routines = {phase: _lower(lowering, calls[-1], faults) for phase, calls in second.items()}
        if python_state.GENERATORS in probe.python_changes:
            raise refusal(_VARIES, origins.line_that_changes(game.rules, python_state.GENERATORS))
        if probe.python_changes:
            raise _hidden_state(game, max(probe.python_changes), "changes")
        for phase, calls in second.items():
            line = origins.line_of_hook(game.rules, _HOOKS[phase])
            for other, reason in ((calls[0], _VARIES), (first[phase][-1], _SIZE_DEPENDENT)):
                if not other.same_ids(calls[-1]) and _lower(lowering, other, faults) != routines[phase]:
                    raise refusal(reason, _first_divergence(tape, other.arrays(), calls[-1].arrays()) or line)
        unchosen = _lower(lowering, outside_the_mask, [])

    check_masked_reset(game, routines["step"], unchosen)
    observe = routines["observe"]
    if observe.changed() or any(observe.arrays.values()):
        raise refusal("observe() changes the state. Do that in the step", origins.line_of_hook(game.rules, "observe"))
    for phase in ("reset", "step"):
        if any(
            cell.field == "seeds" or (cell.field, phase) == ("episodes", "step") for cell in routines[phase].changed()
        ):
            raise refusal(
                "the rules may not change self.seeds or self.episodes",
                origins.line_of_hook(game.rules, _HOOKS[phase]),
            )
    allowed = routines["step"].outputs.pop()[0].values[0] if game.masked else build.const(True, "bool")
    view = Routine(outputs=observe.outputs, faults=observe.faults)
    program = Program(
        routines["first"],
        routines["reset"],
        routines["step"],
        view,
        allowed,
        faults,
        lambda: _conditions(lowering, second),
    )
    roots = [root for routine in (program.reset, program.step, program.observe) for root in routine.roots()]
    if sum(not node.is_const for node in walk(roots)) > MAX_OPERATIONS:
        raise too_large(origins.line_of_hook(game.rules, "_step_impl"))
    return program


_VARIES = (
    "this computes something else each time it is called, from Python state or Python's random numbers. "
    "Keep what changes in state_tensors(), and draw with simulacrum.rng"
)
_SIZE_DEPENDENT = (
    "this computes something else each time the rules are built: it depends on the batch size, or on a table "
    "drawn without a seed. Do not use self.n as a value, and build random tables from a seeded generator"
)


def _check_constants_by_row(game: Game, one: "_Probe", other: "_Probe") -> None:
    """A constant with an entry for each row can be uniform in a tiny batch and not in the real one."""
    constants, others = one.constants(), other.constants()
    by_row = [name for name, x in constants.items() if name in others and x.shape[:1] != others[name].shape[:1]]
    if not by_row:
        return
    runner = game.runner(game.num_envs)
    if not all(hasattr(runner.rules, name) for name in by_row):
        runner.start(torch.ones(game.num_envs, dtype=torch.bool, device="cpu"))
    for name in by_row:
        rows = getattr(runner.rules, name).reshape(game.num_envs, -1)
        if differing(rows, rows[:1]).any() and (rows != torch.arange(game.num_envs, device="cpu")[:, None]).any():
            raise _uneven_rows(origins.line_that_changes(game.rules, name))


def _hidden_state(game: Game, name: str, verb: str) -> Exception:
    if not name:
        return refusal(
            "a tensor kept outside the rules' own attributes carries data from one call to the next. "
            "Make it an attribute, and list it in state_tensors()",
            origins.line_of_hook(game.rules, "_step_impl"),
            HiddenState,
        )
    return refusal(
        f"{name!r} {verb} from one call to the next, but is missing from state_tensors(). Keep it as an [N, ...] "
        "tensor and list it there, or in tunable_tensors() if it is set from outside",
        origins.line_that_changes(game.rules, name),
        HiddenState,
    )


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """Lowering recurses along the longest chain of operations."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 20 * MAX_OPERATIONS))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _lower(lowering: Lowering, recording: Recording, known_faults: list[Exception]) -> Routine:
    faults: dict[int, Node] = {}
    for ids, error in recording.faults:
        happened = lowering.fold("or", ids)
        if happened.interval != (0, 0):
            messages = [str(known) for known in known_faults]
            if str(error) not in messages:
                known_faults.append(error)
            code = [*messages, str(error)].index(str(error))
            faults[code] = lowering.build("or", faults.get(code, False), happened)
    large = {field: ids for field, ids in recording.state.items() if len(ids) > MAX_SCALAR_FIELD}
    return Routine(
        scalar_cells(lowering, recording.state),
        {field: lowering.array_update(field, ids) for field, ids in large.items()},
        [lowering.row(ids) for ids in recording.outputs],
        faults,
    )


def _conditions(lowering: Lowering, recordings: dict[str, list[Recording]]) -> list[Condition]:
    conditions = []
    with _deep_recursion():
        for hook in ("reset", "step", "observe"):
            for ids, line in recordings[hook][-1].conditions:
                large = len(ids) > MAX_SCALAR_FIELD
                with suppress(HiddenState):  # It is in code whose result a reset discards.
                    truths = (
                        [lowering.fold(op, ids) for op in ("or", "and")]
                        if large
                        else map(lowering.scalar, ids.tolist())
                    )
                    conditions.append(Condition(hook, line, list(truths), large))
    return conditions


def _first_divergence(tape: Tape, left: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> str:
    """The line at which two computations that should be the same first part ways."""
    pairs = [(int(a), int(b)) for x, y in zip(left, right, strict=False) for a, b in zip(x, y, strict=False) if a != b]
    line = ""
    while pairs:
        (a, one), (b, other) = ((element, tape.entry_of(element)) for element in pairs[0])
        line = other.origin if other.operands or not line else line
        operands = zip(one.operands, other.operands, strict=False) if one.op == other.op and one.source is None else ()
        pairs = [(int(x[a - one.start]), int(y[b - other.start])) for x, y in operands]
        pairs = [(x, y) for x, y in pairs if x != y]
    return line


class _Probe:
    def __init__(self, game: Game, tape: Tape, n: int, other_lengths: set[int] | None) -> None:
        self.game = game
        self.tape = tape
        self.n = n
        self.shadows = Shadows(tape)
        self.tracer = Tracer(self.shadows, n, other_lengths)
        self.python_changes: set[str] = set()

    def run(self, phases: Sequence[str]) -> dict[str, list[Recording]]:
        game = self.game
        self.tracer.may_draw = True  # Tables may be drawn once; the two probes must then agree on them.
        with self.tracer:
            self.runner = game.runner(self.n)
        recordings: dict[str, list[Recording]] = {phase: [] for phase in _HOOKS}
        recordings["first"].append(self._call("first", ["seeds", "episodes", *game.row_tunables], self._start))
        self.tracer.may_draw = False
        after_steps = []
        for phase in phases:
            hook = {"step": self._play, "reset": self._start, "observe": self._observe}[phase]
            recordings[phase].append(self._call(phase, list(game.fields), hook))
            if phase == "step":
                ignored = {"keys", *game.fields, *game.shared}
                after_steps.append(python_state.fingerprint(self.runner.rules, self.shadows, ignored))
        # What the first reset or observation builds lazily is absent at first, and that is no change.
        for before, after in pairwise(after_steps):
            self.python_changes |= {name for name in before.keys() & after.keys() if before[name] != after[name]}
        return recordings

    def partial_reset(self) -> Recording:
        """What a reset does to a row outside its mask."""
        mask = torch.tensor([True] * (self.n - 1) + [False], device="cpu")
        self._run("reset", list(self.game.fields), lambda: self.runner.start(mask))
        state = {name: self.shadows.read(getattr(self.runner.rules, name)).handles for name in self.game.fields}
        return Recording({name: handles[-1].reshape(-1) // TAGS for name, handles in state.items()}, [], [], [])

    def constants(self) -> dict[str, Tensor]:
        game, attributes = self.game, vars(self.runner.rules).items()
        tensors = {
            k: v for k, v in attributes if isinstance(v, Tensor) and k not in ("keys", *game.fields, *game.shared)
        }
        return {name: tensor for name, tensor in tensors.items() if self.shadows.find(tensor) is None}

    def _start(self) -> list[Tensor]:
        self.runner.start(torch.ones(self.n, dtype=torch.bool, device="cpu"))
        return []

    def _play(self) -> list[Tensor]:
        """With a legal mask, the last result is whether the action was legal."""
        allowed = [self.runner.allows(self.actions)] if self.game.masked else []
        return [*self.runner.play(self.actions).tensors(), *allowed]

    def _observe(self) -> list[Tensor]:
        return self.runner.view()

    def _input(self, op: str, name: str | None, shape: Sequence[int], dtype: torch.dtype, rows: int | None) -> Tensor:
        if 0 in shape:
            return torch.empty((*([] if rows is None else [rows]), *shape), dtype=dtype, device="cpu")
        return self.shadows.tensor(self.tape.input(op, kind_of(dtype), name, shape, rows), dtype)

    def _run(self, phase: str, fields: Sequence[str], hook: Callable[[], Any]) -> Any:
        """Call a hook on fresh inputs."""
        game, shadows, rules = self.game, self.shadows, self.runner.rules
        line = origins.line_of_hook(game.rules, _HOOKS[phase])
        self._expire()
        self.tape.suspect, shadows.faults, shadows.conditions = "", [], []
        inputs = {name: self._input("state", name, *game.fields[name], self.n) for name in fields}
        shared = {name: self._input("shared", name, x.shape, x.dtype, None) for name, x in game.shared.items()}
        self.runner.bind(inputs | shared)
        self.actions = self._input("action", None, game.actions.shape, game.actions.dtype, self.n)
        untouched = {name: shadows.read(tensor).handles for name, tensor in shared.items()}
        try:
            with self.tracer:
                rules.keys = rng.episode_key_torch(rules.seeds, rules.episodes)
                with HostReads(shadows):
                    outputs = hook()
        except (RuntimeError, IndexError) as error:
            raise refusal(
                f"the rules fail on a batch of {self.n}, so rows are not independent: {error}", line
            ) from error
        with self.tracer:
            keys = rng.episode_key_torch(rules.seeds, rules.episodes)
        untouched["keys"] = shadows.read(keys).handles
        for name, handles in untouched.items():
            if not np.array_equal(shadows.read(getattr(rules, name)).handles, handles):
                raise refusal(f"the rules may not change self.{name}", origins.line_that_changes(game.rules, name))
        game.check_state(self.runner.state())
        return outputs

    def _call(self, phase: str, fields: Sequence[str], hook: Callable[[], list[Tensor]]) -> Recording:
        outputs = self._run(phase, fields, hook)
        game, shadows, rules = self.game, self.shadows, self.runner.rules
        line = origins.line_of_hook(game.rules, _HOOKS[phase])
        return Recording(
            {name: self._row(getattr(rules, name), line) for name in game.fields},
            [self._row(tensor, line) for tensor in outputs],
            [(self._fault_ids(happened, line), error) for happened, error in shadows.faults],
            [(np.unique(truth.handles // TAGS), origin) for truth, origin in shadows.conditions],
        )

    def _expire(self) -> None:
        state = {"keys", *self.game.fields, *self.game.shared}
        scratch = {id(self.shadows.find(v)): k for k, v in _nested(vars(self.runner.rules)) if k not in state}
        self.shadows.expire(lambda shadow: scratch.get(id(shadow), ""))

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
        if shadow is not None and shadow.numbering:
            raise _uneven_rows(shadow.numbering)
        ids, tags = np.divmod(self.shadows.read(tensor).handles.reshape(self.n, -1), TAGS)
        if ((tags != 0) & (tags != np.arange(1, self.n + 1)[:, None])).any():
            raise self.tape.mixing(line)
        for other in ids[1:]:
            if (other != ids[0]).any():
                raise _uneven_rows(self.tape.suspect or _first_divergence(self.tape, [ids[0]], [other]) or line)
        return ids[0]

    def _fault_ids(self, happened: Cells, line: str) -> np.ndarray:
        ids, tags = np.divmod(happened.handles.ravel(), TAGS)
        by_row = [np.unique(ids[(tags == 0) | (tags == row + 1)]) for row in range(self.n)]
        if not all(np.array_equal(by_row[0], other) for other in by_row):
            raise _uneven_rows(self.tape.suspect or line)
        return by_row[0]


def _uneven_rows(line: str) -> Exception:
    return refusal(
        "this treats rows differently, so an instance would depend on its row's number. Draw per-row values from "
        "self.keys or self.seeds, or list them in tunable_tensors()",
        line,
        RowsInteract,
    )


def _nested(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in attributes.items():
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        yield from ((name, item) for item in inner if isinstance(item, Tensor))
