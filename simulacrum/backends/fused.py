"""What the kernel backends share: packed state, rebuilding for a wider one, and the check before first use."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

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
from simulacrum.kernels.cpu import CpuTuning
from simulacrum.kernels.gpu.definition import GpuTuning
from simulacrum.rules.game import Game
from simulacrum.support import cache

Limits = Mapping[Cell, Interval]  # The interval of each integer in the state.
Tuning = TypeVar("Tuning", CpuTuning, GpuTuning)


class Launcher(ABC):
    """A kernel together with the memory of one batch."""

    memory: Memory
    # Whether a CUDA graph has recorded a launch, and so depends on this memory.
    captured = False
    # How many more steps may be played before an audit. A launcher on the CPU calls `on_audit_due` when none may.
    # It is a float because Python counts those down without allocating.
    steps_until_audit = math.inf
    on_audit_due: Callable[[Tensor], None]

    @abstractmethod
    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def refresh(self) -> None:
        """Compute again whatever is stored but follows from the state."""

    def check(self) -> None:  # noqa: B027
        """Wait for the device, and raise any error that it has recorded."""

    def raise_if_bad(self, actions: Tensor) -> None:
        """Finds what was wrong with some actions. It reads the device, so it is for the CPU."""
        game, n = self.memory.game, self.memory.n
        view = [torch.empty((n, *spec.shape), dtype=spec.dtype, device="cpu") for spec in game.view if game.masked]
        if view:
            self.reset(torch.zeros(n, dtype=torch.bool, device="cpu"), view)
        game.actions.raise_if_bad(actions, game.mask_in(view))


class EnvKernel(ABC, Generic[Tuning]):
    """A game's step and reset as code for one backend, at one tuning. It holds no state."""

    backend: str
    game: Game
    layout: StateLayout
    # Whether the kernel's reset, run on any state, is also the reset of newly built rules.
    restarts_alone: bool
    check_rows: int  # The size of the check before first use.
    check_steps: int
    tuning: Tuning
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

    def allows(self, tuning: Tuning) -> bool:
        """Whether each of its settings is the default or among the `choices`."""
        settings = zip(tuning._fields, tuning, self.tuning, strict=True)
        return all(value == default or value in self.choices[name] for name, value, default in settings)

    def neighbours(self, tuning: Tuning) -> list[Tuning]:
        """Tunings that differ in one setting. First come those with either of the two nearest values of any setting."""
        ranked = []
        for name, values in self.choices.items():
            current = getattr(tuning, name)
            nearest_first = sorted(values, key=lambda value: abs(math.log((value + 0.5) / (current + 0.5))))
            for rank, value in enumerate(nearest_first):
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
        self.program, self.surroundings, self.checked_rows, self.check_batch_size = trace(game, self.build)
        self.restarts_alone = self.program.first == self.program.reset

    def plan(self, target: Target, at_least: Limits) -> Plan:
        return make_plan(self.game, self.program, self.build, target, at_least)


_checked: set[str] = set()


def ensure_checked(kernel: EnvKernel, device: torch.device) -> None:
    """Compares the kernel with the torch rules, unless this process or the cache says that it has passed before."""
    key = kernel.key(device)
    if key in _checked or cache.read(key) is not None:
        return
    backend = FusedBackend(kernel, kernel.check_rows, device, None)
    if check_against_rules(backend, kernel.layout.limits, kernel.check_steps):
        _checked.add(key)
        cache.write(key, kernel.artifact())


class FusedBackend(Backend):
    game: Game
    _form: str | None

    def __init__(
        self, kernel: EnvKernel, n: int, device: torch.device, widen: Callable[[Limits], EnvKernel] | None
    ) -> None:
        super().__init__(kernel.game, n, device)
        self.name = kernel.backend
        self._widen = widen
        self._use(kernel)
        self.action_dtypes = self.game.actions.kernel_dtypes
        self._fill_row_tunables()

    def _fill_row_tunables(self) -> None:
        if self.game.row_tunables:
            tunables = self.game.runner(self.n, self.device).tunables()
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
        return PackedRows(self._packed_form(), self.launcher.memory.take(rows), unpack)

    def put_rows(self, saved: PackedRows, rows: Tensor) -> None:
        if saved.form == self._packed_form():
            self.launcher.memory.put(saved.tensors, rows)
        else:
            super().put_rows(saved, rows)

    def check(self) -> None:
        self.launcher.check()

    def _with_rows(self, n: int) -> Backend:
        return FusedBackend(self.kernel, n, self.device, self._widen)

    def _packed_form(self) -> str:
        """Names this packing, so that a snapshot can be copied as it is into any backend that has the same."""
        if self._form is None:
            self._form = self.kernel.key(self.device) + str(self.device)
        return self._form

    def state_traffic(self) -> int:
        return self.kernel.layout.traffic

    def _use(self, kernel: EnvKernel) -> None:
        self.launcher = kernel.launcher(self.n, self.device)
        self.kernel = kernel
        self._form = None
        self.step = self.launcher.step  # type: ignore[method-assign]  # One call less on the hot path.

    def _rebuild(self, excess: Limits) -> None:
        """Changes to a kernel that can hold these intervals too. All state must then be written."""
        limits = self.kernel.layout.limits
        if self._widen is None or self.launcher.captured:
            cell, span = next(iter(excess.items()))
            raise ValueError(
                f"state field {cell.field!r} spans {list(span)}, outside the {list(limits[cell])} that this kernel "
                "was built for, and a CUDA graph holds that kernel. Load the state before capturing"
            )
        wider = {cell: hull(limits[cell], _rounded_out(span)) for cell, span in excess.items()}
        kernel = self._widen(limits | wider)
        ensure_checked(kernel, self.device)
        self._use(kernel)


def _rounded_out(span: Interval) -> Interval:
    """To powers of two, so that a slowly growing value does not need a new kernel at every load."""
    low, high = span
    return -(2 ** (~low).bit_length()) if low < 0 else 0, 2 ** max(high, 0).bit_length() - 1
