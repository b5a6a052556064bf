"""Runs a newly built kernel beside the torch rules on the CPU, across resets, before anyone relies on it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import Backend
from simulacrum.backends.torch import TorchBackend
from simulacrum.errors import BadAction, KernelMismatch
from simulacrum.fuser.ir.nodes import Cell, Interval
from simulacrum.rules.game import CPU
from simulacrum.support.tensors import first_difference

_LONGEST_SKIP = 10_000


class _RulesFailed(Exception):
    """The rules raised, perhaps only because of what the check fed them."""


def check_against_rules(kernel: Backend, limits: Mapping[Cell, Interval], steps: int) -> None:
    game: Any = kernel.game
    n, parts = kernel.n, len(game.view)
    rules = TorchBackend(game, n, CPU)
    generator = torch.Generator().manual_seed(0)

    def both(when: str, call: str, argument: Tensor, count: int | None) -> None:
        expected, got = rules.empty_outputs(count), kernel.empty_outputs(count)
        with _may_fail():
            getattr(rules, call)(argument, expected)
        getattr(kernel, call)(argument.to(kernel.device), got)
        kernel.check()
        _compare(kernel, when, game.output_names[:count], got, expected)

    def advance(step: int) -> None:
        if step == steps // 4:
            both("at a masked reset", "reset", torch.rand(n, generator=generator, device="cpu") < 0.5, parts)
        if step == steps // 2:  # Put some rows near the step counter's limit, where random play may never get.
            low, high = limits.get(Cell("t", 0), (0, 0))
            late = (high - torch.randint(max(1, steps // 2), (n,), generator=generator, device="cpu")).clamp(min=low)
            t = torch.where(
                (torch.arange(n, device="cpu") % 2 == 0) & (high <= _LONGEST_SKIP), late, rules.buffers["t"]
            )
            rules.write({"t": t})
            kernel.write({"t": t.to(kernel.device)})
        with _may_fail():
            actions = game.actions.sample(n, generator, rules.runner.legal_mask())
        both(f"at step {step}", "step", actions, None)
        if step + 1 in (steps // 2, steps):
            states = (list(each.read(list(game.fields)).values()) for each in (kernel, rules))
            _compare(kernel, f"after step {step}", list(game.fields), *states)

    started = False
    for step in range(steps):
        try:
            if not started:
                both(
                    "at the first reset", "restart", rng.instance_seed_torch(step, torch.arange(n, device="cpu")), parts
                )
            started = True
            advance(step)
        except _RulesFailed:
            started = False


@contextmanager
def _may_fail() -> Iterator[None]:
    try:
        yield
    except (IndexError, RuntimeError, BadAction) as error:
        raise _RulesFailed from error


def _compare(
    kernel: Backend, when: str, names: Sequence[str], got: Sequence[Tensor], expected: Sequence[Tensor]
) -> None:
    difference = first_difference(names, got, expected)
    if difference:
        raise KernelMismatch(
            f"the new {kernel.name} kernel for {kernel.game.name} differs from its torch rules {when}: {difference}. "
            "It was not used. Unless the rules depend on something outside their state, this is a bug in "
            'simulacrum; backend="torch" avoids it'
        )
