"""A kernel resets only finished rows. That is right only if the rules' reset leaves the other rows alone."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch

from simulacrum import rng
from simulacrum.errors import RowsInteract
from simulacrum.fuser.ir.nodes import MAX_SCALAR_FIELD, WHOLE_FIELD, Cell, Write
from simulacrum.fuser.tracing import origins
from simulacrum.fuser.tracing.lower import Lowering
from simulacrum.fuser.tracing.probe import Probe
from simulacrum.fuser.tracing.tape import Tape, TapeEntry
from simulacrum.rules.game import Game
from simulacrum.support.tensors import first_difference

_ROWS = 16
_STEPS = 2


def check_masked_reset(probe: Probe, new_lowering: Callable[[], Lowering]) -> None:
    """Refuses a reset unless it provably does nothing to a row outside its mask, apart from the sign of a zero.

    It may write such a row with the value that the row already has, as when a distance is computed again from the
    positions, or a counter that the step clamps is clamped again.
    """
    game = probe.game
    before, after = probe.partial_reset(after=None)
    lowering = new_lowering()
    written = [name for name in game.fields if not _is_unchanged(lowering, name, before[name], after[name])]
    for phase in ("step", "reset") if written else ():
        before, after = probe.partial_reset(after=phase)
        lowering = new_lowering()
        for name in written:
            if not _is_unchanged(lowering, name, before[name], after[name]):
                raise _outside_the_mask(game, name)
    with suppress(IndexError, RuntimeError):  # Random play may lead the rules to raise; that proves nothing here.
        _compare_resets(game)


def _is_unchanged(lowering: Lowering, field: str, before: np.ndarray, after: np.ndarray) -> bool:
    """`before` and `after` are the ids of the field's elements."""
    before = _without_masking(lowering.tape, before)
    after = _without_masking(lowering.tape, after)
    if np.array_equal(before, after):
        return True
    if len(before) <= MAX_SCALAR_FIELD:
        return list(map(lowering.scalar, before.tolist())) == list(map(lowering.scalar, after.tolist()))
    old_writes, new_writes = (
        [write for write in lowering.array_update(field, ids) if not _writes_back(field, write)]
        for ids in (before, after)
    )
    return old_writes == new_writes


def _writes_back(field: str, write: Write) -> bool:
    """Whether it only stores what it has loaded from the same place."""
    value, *others = write.values
    if others or value.op != "read" or value.attr != Cell(field, WHOLE_FIELD):
        return False
    (place,) = value.args
    return place is write.at or (write.at is None and write.start == 0 and place.op == "cell")


def _without_masking(tape: Tape, ids: np.ndarray) -> np.ndarray:
    """Takes off operations that a constant mask turns into nothing: a `where`, or `old * (1 - mask) + new * mask`."""
    while True:
        simpler = ids.copy()
        for entry, members in _by_entry(tape, ids):
            operands = [operand[ids[members] - entry.start] for operand in entry.operands]
            kept = ids[members]
            if entry.op == "select":
                condition = _constants(tape, operands[0])
                kept = np.select([condition == 1, condition == 0], operands[1:], kept)
            elif entry.op in ("add", "sub", "or", "xor"):
                kept = np.where(_is_zero(tape, operands[1]), operands[0], kept)
                kept = np.where(_is_zero(tape, operands[0]) & (entry.op != "sub"), operands[1], kept)
            elif entry.op == "mul" or (entry.op, entry.kind) == ("and", "bool"):
                kept = np.select([_constants(tape, factor) == 1 for factor in operands], operands[::-1], kept)
            simpler[members] = kept
        if np.array_equal(simpler, ids):
            return ids
        ids = simpler


def _is_zero(tape: Tape, ids: np.ndarray) -> np.ndarray:
    zero = _constants(tape, ids) == 0
    for entry, members in _by_entry(tape, ids):
        if entry.op in ("mul", "and"):
            for factor in entry.operands:
                zero[members] |= _constants(tape, factor[ids[members] - entry.start]) == 0
    return zero


def _constants(tape: Tape, ids: np.ndarray) -> np.ndarray:
    """Each element's value, or NaN if it is not a constant."""
    values = np.full(len(ids), np.nan)
    for entry, members in _by_entry(tape, ids):
        if entry.op == "const":
            values[members] = entry.attr.values.reshape(-1)[ids[members] - entry.start]
    return values


def _by_entry(tape: Tape, ids: np.ndarray) -> Iterator[tuple[TapeEntry, np.ndarray]]:
    """Each entry that any of the ids belongs to, with a mask of those that do."""
    numbers = np.searchsorted(tape.starts, ids, "right") - 1
    for number in np.unique(numbers):
        yield tape.entries[number], numbers == number


def _compare_resets(game: Game) -> None:
    """In random play, a masked reset must equal a full reset inside its mask, and change nothing outside it.

    Tracing takes the mask as a constant, so only this sees rules that look at the mask as a whole.
    """
    runner = game.runner(_ROWS)
    generator = torch.Generator().manual_seed(0)
    runner.bind({"seeds": rng.instance_seed_torch(0, torch.arange(_ROWS, device="cpu"))})
    runner.start_all()

    def copy_of(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in state.items()}

    def after_reset(state: dict[str, torch.Tensor], mask: torch.Tensor) -> dict[str, torch.Tensor]:
        runner.bind(copy_of(state))
        runner.start(mask)
        return copy_of(runner.state())

    state = copy_of(runner.state())
    for _ in range(_STEPS):
        runner.bind(copy_of(state))
        transition = runner.play(game.actions.sample(_ROWS, generator, runner.legal_mask()))
        also_reset = torch.rand(_ROWS, generator=generator, device="cpu") < 0.25
        mask = transition.terminated | transition.truncated | also_reset
        before = copy_of(runner.state())
        everywhere = after_reset(before, torch.ones_like(mask))
        state = after_reset(before, mask)
        for name, tensor in state.items():
            if first_difference([name], [tensor[~mask] + 0], [before[name][~mask] + 0]):  # -0 + 0 is +0.
                raise _outside_the_mask(game, name)
            if first_difference([name], [tensor[mask]], [everywhere[name][mask]]):
                raise origins.refusal(
                    f"this mixes instances: the new self.{name} depends on which other rows are reset. Use the mask "
                    "only to choose between a row's new and old values",
                    origins.line_of_hook(game.rules, "_reset_instances"),
                    RowsInteract,
                )


def _outside_the_mask(game: Game, field: str) -> Exception:
    return origins.refusal(
        f"_reset_instances changes self.{field} in rows outside its mask, or may do so later in an episode. "
        "Write torch.where(mask, new, old)",
        origins.line_of_hook(game.rules, "_reset_instances"),
    )
