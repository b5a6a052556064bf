"""A Triton kernel, written by hand or generated, as the `triton` backend takes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from simulacrum.fuser.layout import Array, Layout

# An H100 has 132 multiprocessors; a batch is cut small enough to give each about two blocks.
_BLOCKS_TO_FILL_A_GPU = 256


class Tuning(NamedTuple):
    block: int  # Rows in one program instance.
    warps: int
    reset_lanes: int  # Finished rows reset together. With as many as `block`, that is every lane at once.
    joined_stores: bool = True  # Whether an observation's columns are joined into wide stores.


def narrow_tuning(n: int, most_rows_per_thread: int = 8) -> Tuning:
    """More rows a thread make the compacted reset cheaper; fewer spread a small batch over the GPU."""
    block = min(128 * most_rows_per_thread, max(128, 2 ** (n // _BLOCKS_TO_FILL_A_GPU).bit_length() // 2))
    return Tuning(block, warps=4, reset_lanes=128)


@dataclass
class Design:
    """Each function takes, in order: its input (actions, a mask, or none), its outputs, the layout's memory,
    `tables`, `staging`, the list of finished rows, the fault records, the alarm, `n` and `constants`.
    """

    source: str
    functions: Callable[[], Mapping[str, Any]]  # "step", "reset", and "refresh" if anything is hoisted.
    layout: Layout
    tuning: Tuning
    constants: tuple[Any, ...] = ()
    tables: Mapping[str, Tensor] = field(default_factory=dict)
    staging: Sequence[Array] = ()
    faults: Sequence[Exception] = ()
    operations: int = 0
