"""The copy of the rules on which scripted players and action contexts run. It has constants and tunables, not state."""

from typing import Any

import torch
from torch import Tensor

from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.game import CPU, Game
from simulacrum.rules.references import references_to
from simulacrum.rules.runner import Runner
from simulacrum.support.torch_internals import subclass_dispatch_disabled, tree_leaves

_METADATA = ("shape", "dtype", "device", "ndim", "is_cpu", "is_cuda", "size", "dim", "numel", "__len__")


def with_tables(game: Game, n: int, device: torch.device = CPU) -> Runner:
    """Its rules have whatever their first reset builds."""
    runner = game.runner(n, device)
    if game.builds_lazily:
        runner.start_all()
    return runner


def stateless(game: Game, n: int, device: torch.device = CPU) -> BatchedEnv:
    """Reading their state is an error, since it would not be the env's. Their tunables may be written in place."""
    runner = with_tables(game, n, device)
    moved = {name: x for name, x in runner.tunables().items() if name not in runner.in_place}
    runner.assign({name: x.clone(memory_format=torch.contiguous_format) for name, x in moved.items()})

    state = {name: x for name, x in runner.held().items() if name not in game.places.tunables}
    references = references_to(runner, {name: x for name, x in state.items() if name in runner.in_place})
    runner.assign({name: Unreadable.of(tensor, name) for name, tensor in state.items()})
    for reference in references:  # These may be in any container, so the tensors themselves are changed.
        reference.tensor.__class__ = Unreadable
        reference.tensor.field = reference.field  # type: ignore[attr-defined]
    return runner.rules


class Unreadable(Tensor):
    """It still tells its shape, dtype and device."""

    field: str

    @classmethod
    def of(cls, tensor: Tensor, field: str) -> "Unreadable":
        hidden = tensor.new_zeros(()).expand(tensor.shape).as_subclass(cls)
        hidden.field = field
        return hidden

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _METADATA or name.startswith("new_") or name.endswith("_like"):
            with subclass_dispatch_disabled():
                return func(*args, **(kwargs or {}))
        field = next(x.field for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        raise RuntimeError(  # Operators would hide a TypeError.
            f"a scripted player or action_context reads self.{field}, which is state. "
            "It may use only its observation, and the rules' constants and tunables"
        )
