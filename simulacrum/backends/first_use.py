"""Runs a newly built kernel beside the torch rules on the CPU, across resets, before anyone relies on it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import Backend
from simulacrum.backends.torch import TorchBackend
from simulacrum.errors import BadAction, KernelMismatch
from simulacrum.fuser.ir.nodes import Cell, Interval
from simulacrum.rules.game import CPU, Game
from simulacrum.support.tensors import first_difference

_MAX_STEPS_SKIPPED = 10_000


class _RulesFailed(Exception):
    """The rules raised, perhaps only because of what the check fed them."""


def check_against_rules(kernel: Backend, limits: Mapping[Cell, Interval], steps: int) -> bool:
    """Raises `KernelMismatch` on any difference. `limits` has the interval of each integer in the state.

    Returns whether the kernel counts as checked, which it does not if the rules raised in most of the steps.
    """
    check = _Check(kernel, limits, steps)
    started = False
    compared = 0
    for step in range(steps):
        try:
            if not started:
                check.restart(seed=step)
            started = True
            check.play(step)
            compared += 1
        except _RulesFailed:
            started = False
            check.shares_actions = True
    return 2 * compared > steps


class _Check:
    def __init__(self, kernel: Backend, limits: Mapping[Cell, Interval], steps: int) -> None:
        assert isinstance(kernel.game, Game)
        self.kernel = kernel
        self.game = kernel.game
        self.rules = TorchBackend(kernel.game, kernel.n, CPU)
        self.limits = limits
        self.steps = steps
        self.rows = torch.arange(kernel.n, device=CPU)
        self.generator = torch.Generator().manual_seed(0)
        # If the rules raise on some actions, one row in a hundred nearly always has one. A shared action often passes.
        self.shares_actions = False

    def restart(self, seed: int) -> None:
        self._call_both("restart", rng.instance_seed_torch(seed, self.rows), "at the first reset")

    def play(self, step: int) -> None:
        if step == self.steps // 4:
            mask = torch.rand(len(self.rows), generator=self.generator, device=CPU) < 0.5
            self._call_both("reset", mask, "at a masked reset")
        if step == self.steps // 2:
            self._skip_to_near_the_time_limit()
        with _rules_may_fail():
            actions = self.game.actions.sample(len(self.rows), self.generator, self.rules.runner.legal_mask())
        if self.shares_actions and not self.game.masked:
            actions = actions[:1].expand_as(actions).contiguous()
        self._call_both("step", actions, f"at step {step}")
        if step + 1 in (self.steps // 2, self.steps):
            names = list(self.game.fields)
            got, expected = self.kernel.read(names), self.rules.read(names)
            self._compare(names, got.values(), expected.values(), f"after step {step}")

    def _skip_to_near_the_time_limit(self) -> None:
        """In every other row, since random play may never get there."""
        low, high = self.limits.get(Cell("t", 0), (0, 0))
        steps_left = torch.randint(max(1, self.steps // 2), self.rows.shape, generator=self.generator, device=CPU)
        skips = (self.rows % 2 == 0) & (high <= _MAX_STEPS_SKIPPED)
        t = torch.where(skips, (high - steps_left).clamp(min=low), self.rules.buffers["t"])
        self.rules.write({"t": t})
        self.kernel.write({"t": t.to(self.kernel.device)})

    def _call_both(self, method: str, argument: Tensor, when: str) -> None:
        written = slice(None) if method == "step" else self.game.positions.view
        expected, got = self.rules.empty_outputs()[written], self.kernel.empty_outputs()[written]
        with _rules_may_fail():
            getattr(self.rules, method)(argument, expected)
        getattr(self.kernel, method)(argument.to(self.kernel.device), got)
        self.kernel.check()
        self._compare(self.game.output_names[written], got, expected, when)

    def _compare(self, names: Iterable[str], got: Iterable[Tensor], expected: Iterable[Tensor], when: str) -> None:
        if difference := first_difference(names, got, expected):
            raise KernelMismatch(
                f"the new {self.kernel.name} kernel for {self.game.name} differs from its torch rules {when}: "
                f"{difference}. It was not used. Unless the rules depend on something outside their state, this is a "
                'bug in simulacrum; backend="torch" avoids it'
            )


@contextmanager
def _rules_may_fail() -> Iterator[None]:
    try:
        yield
    except (IndexError, RuntimeError, BadAction) as error:
        raise _RulesFailed from error
