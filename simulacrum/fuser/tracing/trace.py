"""Traces a game's hooks on two small batches, proves that rows are independent and alike, and gives the IR."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch

from simulacrum.errors import HiddenState, TooLarge
from simulacrum.fuser.ir.builder import Builder
from simulacrum.fuser.ir.nodes import MAX_SCALAR_FIELD, Condition, Node, Program, Routine, scalar_output, walk
from simulacrum.fuser.tracing import origins
from simulacrum.fuser.tracing.batch_size import check_batch_size
from simulacrum.fuser.tracing.lower import Lowering, scalar_cells
from simulacrum.fuser.tracing.masks import check_masked_reset
from simulacrum.fuser.tracing.origins import refusal
from simulacrum.fuser.tracing.probe import HOOKS, Probe, Recording, first_divergence
from simulacrum.fuser.tracing.surroundings import Surroundings
from simulacrum.fuser.tracing.tape import MAX_OPERATIONS, Tape, too_large
from simulacrum.rules import python_state
from simulacrum.rules.game import Game

# Batch sizes. The second is the first of these that the rules do not use as the length of a `torch.arange`.
_FIRST_PROBE = 3
_SECOND_PROBES = (2, 5, 7, 11, 13, 17, 19, 23, 29, 31)
# How much of a batch is played on the torch rules in an audit.
_MAX_CHECKED_BYTES = 2**25  # Of state and outputs. Torch needs several times as much while it works.
_MAX_CHECKED_WORK = 2**30  # In elements computed.
_VARIES = (
    "this computes something else each time it is called, from Python state or Python's random numbers. "
    "Keep what changes in state_tensors(), and draw with simulacrum.rng"
)
_SIZE_DEPENDENT = (
    "this computes something else each time the rules are built: it depends on the batch size, or on a table "
    "drawn without a seed. Do not use self.n as a value, and build random tables from a seeded generator"
)
# The recursion limit is the whole process's, so two threads would each restore the other's.
_one_trace_at_a_time = threading.RLock()


class Trace(NamedTuple):
    program: Program
    surroundings: Surroundings
    checked_rows: int  # The batch size, or as many rows as the torch rules step in about a second and little memory.
    check_batch_size: Callable[[int], None]  # Refuses the rules if they do something else at this size.


def trace(game: Game, build: Builder) -> Trace:
    """The IR of one instance of the game. Raises `FusionError` for rules that a kernel would not reproduce."""
    tape = Tape()
    with torch.inference_mode(False), _deep_recursion():
        first, second = _run_probes(game, tape)
        faults: list[Exception] = []
        lowering = _new_lowering(second, build)
        routines = {phase: _lower(lowering, calls[-1], faults) for phase, calls in second.recordings.items()}
        _check_python_state(game, second)
        _check_calls_agree(lowering, first, second, routines, faults)
        check_masked_reset(second, lambda: _new_lowering(second, Builder()))
        _check_mask_is_forgotten(second)
        checked_rows = _rows_that_fit(game, tape)
        check_size = partial(check_batch_size, game, (first.n, second.n))
        check_size(game.num_envs)

    _check_writes(game, routines)
    # With a legal mask, the probe put whether the action was legal after the step's own outputs.
    allowed = scalar_output(routines["step"].outputs.pop()) if game.masked else build.const(True, "bool")
    observe = routines["observe"]
    program = Program(
        first=routines["first"],
        reset=routines["reset"],
        step=routines["step"],
        observe=Routine(outputs=observe.outputs, faults=observe.faults),
        allowed=allowed,
        faults=faults,
        conditions=partial(_conditions, lowering, second.recordings),
    )
    roots = [root for routine in (program.reset, program.step, program.observe) for root in routine.roots()]
    if sum(not node.is_const for node in walk(roots)) > MAX_OPERATIONS:
        raise too_large(origins.line_of_hook(game.rules, "_step_impl"))
    surroundings = Surroundings(first, second, partial(_still_traces_alike, second))
    second.release_memory()
    return Trace(program, surroundings, checked_rows, check_size)


def _new_lowering(probe: Probe, build: Builder) -> Lowering:
    """For all that is on the tape so far."""
    return Lowering(probe.tape, probe.game, build, lambda name: hidden_state_error(probe.game, name, "carries data"))


def _rows_that_fit(game: Game, tape: Tape) -> int:
    row_bytes = sum(spec.nbytes for spec in (*game.fields.values(), *game.outputs))
    row_work = sum(entry.size for entry in tape.entries if entry.op != "const")
    return min(game.num_envs, max(2, min(_MAX_CHECKED_BYTES // row_bytes, _MAX_CHECKED_WORK // row_work)))


def _traces_alike(probe: Probe, phases: Sequence[str] = ("step", "reset", "observe")) -> bool:
    """Whether the rules compute now what they did when they were first traced."""
    try:
        with _deep_recursion():
            pairs = [(probe.recordings[phase][-1], probe.record(phase)) for phase in phases]
            lowering = _new_lowering(probe, Builder())
            faults: list[Exception] = []
            return all(a.same_ids(b) or _lower(lowering, a, faults) == _lower(lowering, b, faults) for a, b in pairs)
    except Exception:  # They did not raise before.
        return False


def _still_traces_alike(probe: Probe) -> bool:
    try:
        return _traces_alike(probe)
    finally:
        probe.release_memory()


def _run_probes(game: Game, tape: Tape) -> tuple[Probe, Probe]:
    """Two batches of different sizes. The IR comes from the second, and the first is there to be compared with it."""
    arange_lengths: set[int] = set()
    first = Probe(game, tape, _FIRST_PROBE, arange_lengths)
    first_error = None
    try:
        first.run(("step", "reset", "observe"))
    except TooLarge:
        raise
    except (ValueError, RuntimeError, IndexError) as error:
        # The first probe cannot tell row numbers from other ranges, so the second's error would be the clearer one.
        first_error = error

    size = next((size for size in _SECOND_PROBES if size not in arange_lengths), _SECOND_PROBES[-1])
    second = Probe(game, tape, size, None)
    # Calls before and after a reset, so that anything carried from one to the next shows.
    second.run(("observe", "step", "observe", "step", "reset", "step"))
    if first_error is not None:
        raise first_error
    return first, second


def _check_python_state(game: Game, probe: Probe) -> None:
    if python_state.GENERATORS in probe.python_changes:
        raise refusal(_VARIES, origins.line_that_changes(game.rules, python_state.GENERATORS))
    if probe.python_changes:
        raise hidden_state_error(game, probe.python_changes[0], "changes")


def _check_mask_is_forgotten(probe: Probe) -> None:
    """Tracing takes a reset's mask as a constant, so the tape does not show that the rules have kept it.

    The probe's last call must have been a reset of only some rows.
    """
    changed = python_state.changed_names(probe.variables_after_step, probe.python_variables())
    kept = [name for name in changed if name != python_state.GENERATORS]
    if kept and not _traces_alike(probe, ("observe", "step", "reset")):
        raise hidden_state_error(probe.game, kept[0], "carries data")


def _check_calls_agree(
    lowering: Lowering, first: Probe, second: Probe, routines: dict[str, Routine], faults: list[Exception]
) -> None:
    """A hook must compute the same thing on every call, and at either batch size."""
    for phase, calls in second.recordings.items():
        last = calls[-1]
        others = [*((earlier, _VARIES) for earlier in calls[:-1]), (first.recordings[phase][-1], _SIZE_DEPENDENT)]
        for other, reason in others:
            if not other.same_ids(last) and _lower(lowering, other, faults) != routines[phase]:
                line = first_divergence(lowering.tape, other.arrays(), last.arrays())
                raise refusal(reason, line or origins.line_of_hook(lowering.game.rules, HOOKS[phase]))


def _check_writes(game: Game, routines: dict[str, Routine]) -> None:
    """Refuse hooks that change state which is not theirs to change."""
    observe = routines["observe"]
    if observe.changed() or any(observe.arrays.values()):
        raise refusal("observe() changes the state. Do that in the step", origins.line_of_hook(game.rules, "observe"))
    # In a reset, the runner itself advances `episodes`.
    for phase, forbidden in (("reset", ("seeds",)), ("step", ("seeds", "episodes"))):
        if any(cell.field in forbidden for cell in routines[phase].changed()):
            line = origins.line_of_hook(game.rules, HOOKS[phase])
            raise refusal("the rules may not change self.seeds or self.episodes", line)


def hidden_state_error(game: Game, name: str, verb: str) -> Exception:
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
    with _one_trace_at_a_time:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, 20 * MAX_OPERATIONS))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


def _lower(lowering: Lowering, recording: Recording, known_faults: list[Exception]) -> Routine:
    """One call as IR. A fault's code is its position in `known_faults`, which grows as new ones are met."""
    faults: dict[int, Node] = {}
    for ids, error in recording.faults:
        happened = lowering.fold("or", ids)
        if happened.interval != (0, 0):
            messages = [str(known) for known in known_faults]
            if str(error) not in messages:
                known_faults.append(error)
                messages.append(str(error))
            code = messages.index(str(error))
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
                    if large:
                        truths = [lowering.fold("or", ids), lowering.fold("and", ids)]
                    else:
                        truths = [lowering.scalar(element) for element in ids.tolist()]
                    conditions.append(Condition(hook, line, truths, large))
    return conditions
