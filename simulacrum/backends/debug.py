"""`debug=True`: checks invariants around every reset, and checks a kernel against the torch rules."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from simulacrum.backends.base import Backend
from simulacrum.backends.torch import TorchBackend
from simulacrum.errors import InvariantViolation, KernelMismatch
from simulacrum.rules.game import Game
from simulacrum.rules.runner import running_rules
from simulacrum.support.files import write_atomically
from simulacrum.support.tensors import first_difference


def check_invariants(backend: TorchBackend, failures_dir: str | Path | None = None) -> None:
    rules = backend.runner.rules
    for number, (name, holds) in enumerate(rules.invariants().items()):
        with running_rules(rules.device):
            result = holds(rules)
        if not isinstance(result, Tensor) or (result.dtype, result.shape) != (torch.bool, (backend.n,)):
            raise TypeError(f"invariant {name!r} must return bool[N]")
        if not result.all():
            raise _violation(backend, number, name, int((~result).nonzero()[0]), failures_dir)


def _violation(
    backend: TorchBackend, number: int, name: str, row: int, failures_dir: str | Path | None
) -> InvariantViolation:
    seed, episode, t = (int(backend.buffers[field][row]) for field in ("seeds", "episodes", "t"))
    message = f"invariant {name!r} is false in row {row} (instance seed {seed}, episode {episode}, t = {t})"
    if failures_dir is not None:
        state = {field: backend.buffers[field][row].tolist() for field in backend.game.fields}
        path = Path(failures_dir, f"{backend.game.name}-invariant{number}-{seed % 2**64}-{episode}-{t}.json")
        write_atomically(path, json.dumps({"invariant": name, "row": row, "state": state}).encode())
        message += f"; its state is in {path}"
    violation = InvariantViolation(message)
    violation.row = row
    return violation


class DebugBackend(Backend):
    """A kernel never shows a finished row's last state, so the torch rules run beside it and show theirs."""

    interruptible = True
    game: Game

    def __init__(self, backend: Backend, failures_dir: str | Path | None) -> None:
        super().__init__(backend.game, backend.n, backend.device)
        self.name = backend.name
        self.failures_dir = failures_dir
        self.kernel = None if isinstance(backend, TorchBackend) else backend
        self.rules = backend if isinstance(backend, TorchBackend) else TorchBackend(self.game, self.n, self.device)
        self.rules.runner.rules.debug = True
        self.rules.on_state_change = self._check_state

    def restart(self, seeds: Tensor, view: Sequence[Tensor]) -> None:
        self._run("restart", seeds, view)

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        self._run("reset", mask, view)

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        legal = self.rules.runner.legal_mask()
        self.game.actions.raise_if_bad(actions.cpu(), None if legal is None else legal.cpu())
        self._run("step", actions, out)

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        return (self.kernel or self.rules).read(names)

    def write(self, state: Mapping[str, Tensor]) -> None:
        if self.kernel is not None:
            self.kernel.write(state)
        self.rules.write(state)

    def check(self) -> None:
        (self.kernel or self.rules).check()

    def why_unsavable(self) -> str | None:
        return (self.kernel or self.rules).why_unsavable()

    def _check_state(self) -> None:
        check_invariants(self.rules, self.failures_dir)
        if self.rules.runner.rules.observation_space is not None:
            self.game.check_observation(self.rules.runner.observe())

    def _with_rows(self, n: int) -> Backend:
        return DebugBackend((self.kernel or self.rules).resized(n), self.failures_dir)

    def _run(self, call: str, argument: Tensor, out: Sequence[Tensor]) -> None:
        expected = out if self.kernel is None else [torch.empty_like(tensor) for tensor in out]
        getattr(self.rules, call)(argument, expected)
        if (player := self.game.positions.player) is not None:
            self.game.check_players(expected[player])
        if self.kernel is None:
            return
        getattr(self.kernel, call)(argument, out)
        difference = first_difference(self.game.output_names[: len(out)], out, expected)
        if difference:
            raise KernelMismatch(f"the {self.name} kernel differs from the torch rules: {difference}")
