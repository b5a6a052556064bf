"""A kernel resets only finished rows. That is right only if the rules' reset leaves the other rows alone."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from simulacrum import rng
from simulacrum.errors import RowsInteract
from simulacrum.fuser.ir.nodes import MAX_SCALAR_FIELD, WHOLE_FIELD, Cell, Write
from simulacrum.fuser.tracing import origins
from simulacrum.fuser.tracing.lower import Lowering
from simulacrum.fuser.tracing.probe import Probe
from simulacrum.fuser.tracing.unmasking import Unmasking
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
    if np.array_equal(before, after):
        return True
    unmasking = Unmasking(lowering.tape)
    before = unmasking.of(before)
    after = unmasking.of(after)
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
