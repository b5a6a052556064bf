"""The `simd` backend: a traced game as vector code for this CPU."""

import functools
import os
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from simulacrum.backends.faults import in_row
from simulacrum.backends.fused import EnvKernel, Fusion, Launcher, Limits
from simulacrum.backends.memory import Memory
from simulacrum.fuser.ir.nodes import walk
from simulacrum.fuser.passes import rewrites
from simulacrum.fuser.passes.plan import Plan, Target
from simulacrum.kernels import cpu
from simulacrum.rules.game import CPU
from simulacrum.support import cache

_TILE_BYTES = 2**18
_REWRITES = (
    rewrites.sum_in_integers,
    rewrites.remainder_in_limbs,
    rewrites.division_in_floats,
    rewrites.division_as_products,
)


def target_for(machine: cpu.Machine) -> Target:
    chosen: list[rewrites.Rewrite] = list(_REWRITES)
    if machine.vector_bits < 512:  # No conversions between int64 and floats.
        chosen.append(rewrites.conversion_in_halves)
    if machine.vector_bits < 256:  # No permutes to read a table with.
        chosen.append(rewrites.table_as_selects)
    return Target(word_bits=8, rewrites=tuple(chosen), holds_bad_rows=False)


def default_tuning(plan: Plan, machine: cpu.Machine) -> cpu.CpuTuning:
    # Wide programs hold more values than there are registers anyway, and fewer lanes compile faster.
    # A load for each lane is a loop above 8 lanes, and LLVM's time grows with the square of the loops.
    loads = sum(node.op in ("read", "element") for node in walk(plan.sweeps["step"].roots()))
    if loads > 100 or plan.operations >= 5000:
        lanes = 8
    elif plan.operations >= 1500:
        lanes = 16
    else:
        lanes = 32
    row_bytes = plan.layout.bytes_per_row + sum(spec.nbytes for spec in plan.game.outputs)
    rows_in_cache = 2 ** (_TILE_BYTES // row_bytes).bit_length() // 2  # Rounded down to a power of two.
    reset_lanes = 8 if machine.vector_bits > 128 and not plan.layout.arrays else 4
    return cpu.CpuTuning(lanes, min(lanes, reset_lanes), tile=max(lanes, min(2048, rows_in_cache)))


class SimdKernel(EnvKernel[cpu.CpuTuning]):
    backend = "simd"
    check_steps = 48
    choices = MappingProxyType(
        {
            "threads": [2**power for power in range(torch.get_num_threads().bit_length())],
            "lanes": (8, 16, 32, 64),
            "reset_lanes": (2, 4, 8, 16),
            "tile": (64, 256, 1024, 2048, 4096, 16384),
            "unroll": (1, 2),
        }
    )

    def __init__(
        self,
        fusion: Fusion,
        at_least: Limits,
        tuning: cpu.CpuTuning | None = None,
        machine: cpu.Machine | None = None,
    ) -> None:
        self.machine = machine or cpu.Machine.host()
        self.plan = fusion.plan(target_for(self.machine), at_least)
        self.tuning = tuning or default_tuning(self.plan, self.machine)
        self.game = fusion.game
        self.restarts_alone = fusion.restarts_alone
        self.layout = self.plan.layout
        self.layout.lanes = self.tuning.lanes
        # Some whole blocks and a short one. The torch rules are slow on a large grid, so that gets fewer.
        self.check_rows = (3 if self.layout.bytes_per_row < 2048 else 1) * self.tuning.lanes + 5
        self.source = cpu.emit_module(self.plan, self.machine, self.tuning)

    def identity(self) -> object:
        return self.source, [table.digest for table in self.plan.tables], self.machine

    def hardware(self, device: torch.device) -> str:
        return f"{self.machine.cpu} with {os.cpu_count()} cores"

    def versions(self) -> dict[str, str]:
        return {"llvmlite": cpu.llvm_version(), "torch": str(torch.__version__)}

    def allows(self, tuning: cpu.CpuTuning) -> bool:
        """A winner's threads are only a cap, so it still holds when torch is allowed fewer."""
        return tuning.threads >= 0 and tuning.tile >= tuning.lanes and super().allows(tuning._replace(threads=0))

    @functools.cached_property
    def _code(self) -> bytes:
        return cache.read(self.key(CPU)) or cpu.compile_object(self.source, self.machine)

    @functools.cached_property
    def entries(self) -> dict[str, cpu.launch.EntryPoint]:
        return cpu.launch.load(self._code, cpu.entries(self.plan))

    def artifact(self) -> bytes:
        return self._code

    def launcher(self, n: int, device: torch.device) -> Launcher:
        return SimdLauncher(self, n, device)


class SimdLauncher(Launcher):
    def __init__(self, kernel: SimdKernel, n: int, device: torch.device) -> None:
        game, plan = kernel.game, kernel.plan
        self.kernel = kernel
        self.memory = Memory(game, kernel.layout, n, device, plan.table_tensors())
        self._n = n
        self._dtype_numbers = {dtype: number for number, dtype in enumerate(game.actions.kernel_dtypes)}
        operations = n * _work_per_row(plan)
        self.max_threads = min(kernel.tuning.threads or cpu.threads.worthwhile(operations), self.memory.blocks)

        neutral = game.actions.neutral.to(cpu.action_scratch_dtype(game.actions))
        self._actions = neutral.expand(self.memory.rows, *neutral.shape).contiguous()
        self._spares = [
            torch.empty((kernel.layout.lanes, *s.shape), dtype=s.dtype, device=device) for s in game.outputs
        ]
        tensors = self._actions, *self.memory.tensors.values(), *self._spares
        self._pointers = np.array([tensor.data_ptr() for tensor in tensors], np.uint64)
        self._pointers_address = self._pointers.ctypes.data

        self._calls = {name: entry.caller(operations, self.max_threads) for name, entry in kernel.entries.items()}
        self._step = self._calls["step"]
        self._step_table = cpu.launch.table_packer(cpu.Argument.OUTPUTS + len(game.outputs))
        self._reset_table = cpu.launch.table_packer(cpu.Argument.OUTPUTS + len(game.view))

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        if not self.steps_until_audit:
            self.on_audit_due(actions)
        given, dtype = actions.data_ptr(), self._dtype_numbers[actions.dtype]
        if len(out) == 5:  # Nearly always. Spelled out, a small batch's step is a tenth quicker.
            obs, reward, terminated, truncated, final_obs = out
            table = self._step_table(
                self._n,
                self._pointers_address,
                given,
                dtype,
                obs.data_ptr(),
                reward.data_ptr(),
                terminated.data_ptr(),
                truncated.data_ptr(),
                final_obs.data_ptr(),
            )
        else:
            table = self._step_table(self._n, self._pointers_address, given, dtype, *map(_address, out))
        if status := self._step(table):
            if status == cpu.BAD_ACTION:
                self.raise_if_bad(actions)
            self._raise_fault(status)
        self.steps_until_audit -= 1.0

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        spare = self.memory.rows - self._n
        padded = torch.constant_pad_nd(mask, (0, spare)) if spare else mask.contiguous()
        table = self._reset_table(self._n, self._pointers_address, padded.data_ptr(), 0, *map(_address, view))
        if status := self._calls["reset"](table):
            self._raise_fault(status)

    def refresh(self) -> None:
        if "refresh" in self._calls:
            self._calls["refresh"](_refresh_table(self._n, self._pointers_address, 0, 0))

    def _raise_fault(self, status: int) -> None:
        row, code = divmod(status - 1, cpu.FAULT_CODES)
        raise in_row(self.kernel.plan.faults[code], row)


_address = Tensor.data_ptr
_refresh_table = cpu.launch.table_packer(cpu.Argument.OUTPUTS)


def _work_per_row(plan: Plan) -> int:
    return plan.operations + sum(spec.size for spec in plan.game.outputs)
