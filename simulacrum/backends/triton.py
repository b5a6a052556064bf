"""The `triton` backend: one launch a step, with no wait for the device. Importing this imports Triton."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from types import MappingProxyType

import torch
import triton
from torch import Tensor

from simulacrum.backends.faults import FaultLog
from simulacrum.backends.fused import EnvKernel, Fusion, Launcher, Limits
from simulacrum.backends.memory import Memory, guarded
from simulacrum.envs import registry
from simulacrum.kernels.gpu import compiling, generate, triton_parts
from simulacrum.kernels.gpu.definition import GpuTuning, KernelDefinition, narrow_tuning
from simulacrum.rules.game import Game

_MAX_OPERATIONS_TO_COALESCE = 1200
_POWERS_OF_TWO = [2**power for power in range(12)]


def hand_written_kernel(game: Game, n: int, tuning: GpuTuning | None = None) -> "TritonKernel | None":
    """None if the game has none, or its settings do not fit that kernel."""
    built_in = registry.entry_of(game.rules)
    if built_in is None or built_in.triton_kernel is None:
        return None
    definition = registry.load(built_in.triton_kernel)(game, tuning or narrow_tuning(n))
    return TritonKernel(game, definition, restarts_alone=True) if definition else None


def generated_kernel(fusion: Fusion, n: int, at_least: Limits, tuning: GpuTuning | None = None) -> "TritonKernel":
    plan = fusion.plan(generate.TARGET, at_least)
    definition = generate.generate(plan, tuning or generate.default_tuning(plan, n))
    return TritonKernel(fusion.game, definition, fusion.restarts_alone)


class TritonKernel(EnvKernel[GpuTuning]):
    backend = "triton"
    choices = MappingProxyType(
        {"block": _POWERS_OF_TWO[3:], "store_run": (1, 4, 8), "warps": (1, 2, 4, 8), "reset_lanes": _POWERS_OF_TWO}
    )

    def __init__(self, game: Game, definition: KernelDefinition, restarts_alone: bool) -> None:
        self.game = game
        self.definition = definition
        self.restarts_alone = restarts_alone
        self.layout = definition.layout
        self.tuning = definition.tuning
        self.functions = definition.functions()
        self.check_rows = self.tuning.block + 5  # A whole block and a short one.
        self.check_steps = 4 if compiling.interpreting() else 48
        self.options = compiling.CompileOptions(
            warps=self.tuning.warps,
            coalesce=definition.operations <= _MAX_OPERATIONS_TO_COALESCE,
            max_registers=definition.max_registers,
        )

    def identity(self) -> object:
        """Without comments, which name lines of the rules and so change when nothing else has."""
        definition = self.definition
        code = [line for line in definition.source.splitlines() if not line.lstrip().startswith("#")]
        tables = [hashlib.sha256(table.numpy().tobytes()).digest() for table in definition.tables.values()]
        return code, Path(triton_parts.__file__).read_bytes(), definition.constants, definition.tuning, tables

    def hardware(self, device: torch.device) -> str:
        return "Triton's interpreter" if compiling.interpreting() else torch.cuda.get_device_name(device)

    def versions(self) -> dict[str, str]:
        return {"triton": triton.__version__, "torch": str(torch.__version__)}

    def allows(self, tuning: GpuTuning) -> bool:
        return tuning.reset_lanes <= tuning.block and super().allows(tuning)

    def neighbours(self, tuning: GpuTuning) -> list[GpuTuning]:
        """First the same rows a thread on more or fewer warps, and resetting every lane."""
        scaled = [
            tuning._replace(
                block=tuning.block * warps // tuning.warps,
                warps=warps,
                reset_lanes=max(1, tuning.reset_lanes * warps // tuning.warps),
            )
            for warps in self.choices["warps"]
        ]
        return [*scaled, tuning._replace(reset_lanes=tuning.block), *super().neighbours(tuning)]

    def launcher(self, n: int, device: torch.device) -> "TritonLauncher":
        launcher = TritonLauncher(self, n, device)
        launcher.precompile()
        return launcher


class TritonLauncher(Launcher):
    def __init__(self, kernel: TritonKernel, n: int, device: torch.device) -> None:
        game, definition = kernel.game, kernel.definition
        self.kernel = kernel
        self.device = device
        self.memory = memory = Memory(game, definition.layout, n, device, definition.tables)
        self.log = FaultLog(game.actions, memory.blocks, device, definition.faults)
        scratch = [guarded(array, memory.rows, device) for array in definition.scratch]
        finished = torch.empty(memory.rows, dtype=torch.int16, device=device)
        tensors = [*memory.tensors.values(), *scratch, finished, self.log.records, self.log.alarm]
        self._fixed = (*tensors, n, *definition.constants)
        # Addresses spare the launcher a driver query for each pointer. The alarm is host memory, and needs one.
        self._fixed_addresses = (*map(Tensor.data_ptr, tensors[:-1]), self.log.alarm, n, *definition.constants)
        self._runs: dict[Hashable, Callable[..., None]] = {}  # By function, input dtype and alignment.
        self._interpreting = compiling.interpreting()

    def usual_arguments(self, name: str) -> tuple[object, ...]:
        """Arguments with the dtypes and alignment of most calls, to compile a function for."""
        return (*self._usual_tensors(name), *self._fixed)

    def precompile(self) -> None:
        """So that `make` can still fall back to torch, and a first step in a graph capture has nothing to load."""
        with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            for name in self.kernel.functions:
                self._prepare(name, self._usual_tensors(name), ())

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        if self.log.alarm_view[0]:
            self.log.check()
        self._launch("step", (actions, *out))
        self.steps_until_audit -= 1.0

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        self._launch("reset", (mask, *view))

    def refresh(self) -> None:
        if "refresh" in self.kernel.functions:
            self._launch("refresh", ())

    def check(self) -> None:
        self.log.check()

    def _usual_tensors(self, name: str) -> list[Tensor]:
        game = self.kernel.game
        dtypes = {
            "step": [game.actions.dtype, *(spec.dtype for spec in game.outputs)],
            "reset": [torch.bool, *(spec.dtype for spec in game.view)],
            "refresh": [],
        }
        return [torch.empty(1, dtype=dtype, device=self.device) for dtype in dtypes[name]]

    def _launch(self, name: str, tensors: Sequence[Tensor]) -> None:
        if self._interpreting:
            self._interpret(name, tensors)
        elif torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                self._launch(name, tensors)
        else:
            addresses = list(map(Tensor.data_ptr, tensors))
            misaligned = compiling.misalignment(addresses)
            run = self._runs.get((name, tensors[0].dtype if tensors else None, misaligned))
            self.captured = self.captured or torch.cuda.is_current_stream_capturing()
            (run or self._prepare(name, tensors, misaligned))(*addresses, *self._fixed_addresses)

    def _interpret(self, name: str, tensors: Sequence[Tensor]) -> None:
        """On the CPU, errors are raised at once, as on its other backends."""
        on_cpu = self.device.type == "cpu"
        if on_cpu and name == "step":
            self.raise_if_bad(tensors[0])
        self._prepare(name, tensors, ())(*tensors, *self._fixed)
        if on_cpu:
            self.log.check()

    def _prepare(self, name: str, tensors: Sequence[Tensor], misaligned: tuple[bool, ...]) -> Callable[..., None]:
        binary = compiling.load(self.kernel.functions[name], (*tensors, *self._fixed), self.kernel.options)
        run = self._runs[name, tensors[0].dtype if tensors else None, misaligned] = binary[self.memory.blocks, 1, 1]
        return run
