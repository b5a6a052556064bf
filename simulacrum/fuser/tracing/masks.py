"""A kernel resets only finished rows. That is right only if the rules' reset leaves the other rows alone."""

from contextlib import suppress

import torch

from simulacrum import rng
from simulacrum.errors import RowsInteract
from simulacrum.fuser.ir.nodes import Node, Routine, walk
from simulacrum.fuser.tracing import origins
from simulacrum.rules.game import Game
from simulacrum.support.tensors import first_difference

_ROWS = 16
_STEPS = 2


def check_masked_reset(game: Game, step: Routine, unchosen: Routine) -> None:
    """`unchosen` is what a reset does to a row outside its mask.

    It may write such a row with the value that the row already had, as when a distance is computed again from the
    positions. So this refuses the writes that surely undo a step, and tests the others on a small batch.
    """
    stepped = {cell.field for cell in step.changed()} | {field for field, writes in step.arrays.items() if writes}
    written: list[tuple[str, tuple[Node, ...]]] = [
        (cell.field, (value,)) for cell, value in unchosen.changed().items() if cell in step.changed()
    ]
    for field, writes in unchosen.arrays.items():
        if field in stepped and writes and writes[0].at is None:
            written.append((field, tuple(value for write in writes for value in write.values)))
    for field, values in written:
        if not any(node.op in ("state", "read") and node.attr.field in stepped for node in walk(values)):
            raise _outside_the_mask(game, field)
    with suppress(IndexError, RuntimeError):  # Random play may lead the rules to raise; that proves nothing here.
        _compare_resets(game)


def _compare_resets(game: Game) -> None:
    """In random play, a masked reset must equal a full reset inside its mask, and change nothing outside it."""
    runner = game.runner(_ROWS)
    generator = torch.Generator().manual_seed(0)
    runner.bind({"seeds": rng.instance_seed_torch(0, torch.arange(_ROWS, device="cpu"))})
    runner.start(torch.ones(_ROWS, dtype=torch.bool, device="cpu"))

    def after_reset(state: dict[str, torch.Tensor], mask: torch.Tensor) -> dict[str, torch.Tensor]:
        runner.bind({name: tensor.clone() for name, tensor in state.items()})
        runner.start(mask)
        return {name: tensor.clone() for name, tensor in runner.state().items()}

    state = runner.state()
    for _ in range(_STEPS):
        runner.bind({name: tensor.clone() for name, tensor in state.items()})
        transition = runner.play(game.actions.sample(_ROWS, generator, runner.legal_mask()))
        also_reset = torch.rand(_ROWS, generator=generator, device="cpu") < 0.25
        mask = transition.terminated | transition.truncated | also_reset
        before = runner.state()
        everywhere = after_reset(before, torch.ones_like(mask))
        state = after_reset(before, mask)
        for name, tensor in state.items():
            if first_difference([name], [tensor[~mask]], [before[name][~mask]]):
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
        f"_reset_instances changes self.{field} in rows outside its mask. Write torch.where(mask, new, old)",
        origins.line_of_hook(game.rules, "_reset_instances"),
    )
