"""What the kernel backends share: packed state, rebuilding for a wider one, and the check before first use."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from simulacrum.backends.base import Backend
from simulacrum.backends.first_use import check_against_rules
from simulacrum.backends.memory import Memory, unpack_rows
from simulacrum.backends.torch import TorchBackend
from simulacrum.contract.snapshot import PackedRows
from simulacrum.fuser.ir.builder import Builder
from simulacrum.fuser.ir.intervals import hull
from simulacrum.fuser.ir.nodes import Cell, Interval
from simulacrum.fuser.passes.layout import StateLayout
from simulacrum.fuser.passes.plan import Plan, Target, make_plan
from simulacrum.fuser.tracing.trace import trace
from simulacrum.rules.game import Game
from simulacrum.support import cache

Limits = Mapping[Cell, Interval]


class Launcher(ABC):
    """A kernel together with the memory of one batch."""

    memory: Memory
    # Whether a CUDA graph has recorded a launch, and so depends on this memory.
    captured = False

    @abstractmethod
    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def refresh(self) -> None:
        """Compute again whatever is stored but follows from the state."""

    def check(self) -> None:  # noqa: B027
        pass

    def raise_if_bad(self, actions: Tensor) -> None:
        """Finds what was wrong with some actions. It reads the device, so it is for the CPU."""
        game, n = self.memory.game, self.memory.n
        view = [torch.empty((n, *spec.shape), dtype=spec.dtype, device="cpu") for spec in game.view if game.masked]
        if view:
            self.reset(torch.zeros(n, dtype=torch.bool, device="cpu"), view)
        game.actions.raise_if_bad(actions, game.mask_in(view))


class EnvKernel(ABC):
    backend: str
    game: Game
    layout: StateLayout
    # Whether the kernel's reset, run on any state, is also the reset of newly built rules.
    restarts_alone: bool
    check_rows: int
    check_steps: int
    tuning: Any  # A named tuple of ints.
    choices: Mapping[str, Sequence[int]]  # For each of its fields, the values that autotune may try.

    @abstractmethod
    def identity(self) -> object:
        """The code and its constants."""

    @abstractmethod
    def hardware(self, device: torch.device) -> str: ...

    @abstractmethod
    def versions(self) -> dict[str, str]: ...

    def key(self, device: torch.device) -> str:
        return cache.key_of(self.identity(), self.hardware(device), self.versions())

    def allows(self, tuning: Any) -> bool:
        pairs = zip(tuning._fields, tuning, self.tuning, strict=True)
        return all(value == default or value in self.choices[name] for name, value, default in pairs)

    def neighbours(self, tuning: Any) -> list[Any]:
        """Tunings that differ in one setting, the nearest values of each first."""
        ranked = []
        for name, values in self.choices.items():
            current = getattr(tuning, name)
            for rank, value in enumerate(sorted(values, key=lambda x: abs(math.log((x + 0.5) / (current + 0.5))))):
                ranked.append(((rank + 1) // 2, tuning._replace(**{name: value})))
        return [neighbour for _, neighbour in sorted(ranked, key=lambda pair: pair[0])]

    @abstractmethod
    def launcher(self, n: int, device: torch.device) -> Launcher: ...

    def artifact(self) -> bytes:
        """What the cache keeps for us, besides the fact that the check passed."""
        return b""


class Fusion:
    """A game traced once, from which plans are made."""

    def __init__(self, game: Game) -> None:
        self.game = game
        self.build = Builder()
        self.program = trace(game, self.build)
        self.restarts_alone = self.program.first == self.program.reset

    def plan(self, target: Target, at_least: Limits) -> Plan:
        return make_plan(self.game, self.program, self.build, target, at_least)


_checked: set[str] = set()


def ensure_checked(kernel: EnvKernel, device: torch.device) -> None:
    key = kernel.key(device)
    if key in _checked or cache.read(key) is not None:
        return
    check_against_rules(FusedBackend(kernel, kernel.check_rows, device, None), kernel.layout.limits, kernel.check_steps)
    _checked.add(key)
    cache.write(key, kernel.artifact())


class FusedBackend(Backend):
    game: Game
    _key: str

    def __init__(
        self, kernel: EnvKernel, n: int, device: torch.device, widen: Callable[[Limits], EnvKernel] | None
    ) -> None:
        super().__init__(kernel.game, n, device)
        self.name = kernel.backend
        self._widen = widen
        self._adopt(kernel, kernel.launcher(n, device))
        self.action_dtypes = self.game.actions.kernel_dtypes
        if self.game.row_tunables:
            tunables = self.game.runner(n, device).tunables()
            for name in self.game.row_tunables:
                self.launcher.memory.write(name, tunables[name])

    def restart(self, seeds: Tensor, view: Sequence[Tensor]) -> None:
        if self.kernel.restarts_alone:
            self.launcher.memory.write("seeds", seeds)
            self.launcher.memory.write("episodes", torch.full_like(seeds, -1))
            self.reset(torch.ones_like(seeds, dtype=torch.bool), view)
            return
        rules = TorchBackend(self.game, self.n, self.device)
        rules.write(self.read([*self.game.shared, *self.game.row_tunables]))
        rules.restart(seeds, view)
        self.write(rules.read_all())

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        self.launcher.reset(mask, view)

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        self.launcher.step(actions, out)

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: self.launcher.memory.read(name) for name in names}

    def write(self, state: Mapping[str, Tensor]) -> None:
        excess = self.launcher.memory.excess(state)
        if excess:
            state = self.read_all() | dict(state)
            self._rebuild(excess)
        for name, tensor in state.items():
            self.launcher.memory.write(name, tensor)
        if state.keys() - self.game.shared.keys():
            self.launcher.refresh()

    def take_rows(self, rows: Tensor) -> PackedRows:
        unpack = functools.partial(unpack_rows, self.game, self.kernel.layout)
        return PackedRows(self._form(), self.launcher.memory.take(rows), unpack)

    def put_rows(self, saved: PackedRows, rows: Tensor) -> None:
        if saved.form == self._form():
            self.launcher.memory.put(saved.tensors, rows)
        else:
            super().put_rows(saved, rows)

    def check(self) -> None:
        self.launcher.check()

    def _with_rows(self, n: int) -> Backend:
        return FusedBackend(self.kernel, n, self.device, self._widen)

    def _form(self) -> str:
        self._key = self._key or self.kernel.key(self.device) + str(self.device)
        return self._key

    def state_traffic(self) -> int:
        return self.kernel.layout.traffic

    def _adopt(self, kernel: EnvKernel, launcher: Launcher) -> None:
        self.kernel, self.launcher, self._key = kernel, launcher, ""
        self.step = launcher.step  # type: ignore[method-assign]  # One call less on the hot path.

    def _rebuild(self, excess: Limits) -> None:
        (cell, span), limits = next(iter(excess.items())), self.kernel.layout.limits
        if self._widen is None or self.launcher.captured:
            raise ValueError(
                f"state field {cell.field!r} spans {list(span)}, outside the {list(limits[cell])} that this kernel "
                "was built for, and a CUDA graph holds that kernel. Load the state before capturing"
            )
        # Rounded out to powers of two, so that a slowly growing value does not rebuild at every load.
        wider = {
            cell: hull(
                limits[cell],
                (-(2 ** (~low).bit_length()) if low < 0 else 0, 2 ** max(high, 0).bit_length() - 1),
            )
            for cell, (low, high) in excess.items()
        }
        kernel = self._widen(limits | wider)
        ensure_checked(kernel, self.device)
        self._adopt(kernel, kernel.launcher(self.n, self.device))
