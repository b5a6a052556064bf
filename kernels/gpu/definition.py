"""A Triton kernel, written by hand or generated, as the `triton` backend takes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from simulacrum.fuser.passes.layout import MemoryArray, StateLayout

if TYPE_CHECKING:
    from triton import JITFunction

WARP = 32
# An H100 has 528 warp schedulers; a batch is cut small enough to give each about two warps.
_WARPS_TO_FILL_A_GPU = 1024


class GpuTuning(NamedTuple):
    block: int  # Rows in one program instance.
    warps: int
    reset_lanes: int  # Finished rows reset together. With as many as `block`, that is every lane at once.
    store_run: int  # Consecutive values of a narrow observation that are stored together: 1, 4 or 8.


def narrow_tuning(n: int, max_rows_per_thread: int = 8) -> GpuTuning:
    """More rows a thread make the compacted reset cheaper; one spreads a small batch over the GPU.

    With one warp a block, moving values between threads needs no barrier: 10 in place of 39 for forager.
    """
    affordable = min(max_rows_per_thread, n // (WARP * _WARPS_TO_FILL_A_GPU))
    rows = max(choice for choice in (1, 4, 8) if choice <= max(1, affordable))
    return GpuTuning(WARP * rows, warps=1, reset_lanes=WARP, store_run=8 if rows > 1 else 1)


@dataclass
class KernelDefinition:
    """Each function takes, in order: its input (actions, a mask, or none), its outputs, the layout's memory,
    `tables`, `scratch`, the list of finished rows, the fault records, the alarm, `n` and `constants`.
    """

    source: str
    functions: Callable[[], Mapping[str, "JITFunction"]]  # "step", "reset", and "refresh" if anything is hoisted.
    layout: StateLayout
    tuning: GpuTuning
    constants: tuple[object, ...] = ()
    tables: Mapping[str, Tensor] = field(default_factory=dict)
    scratch: Sequence[MemoryArray] = ()
    faults: Sequence[Exception] = ()
    operations: int = 0
    max_registers: int | None = None  # Left to itself, ptxas spills a few values of a wide kernel to keep to 128.
