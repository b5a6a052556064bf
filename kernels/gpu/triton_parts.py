"""Triton functions that hand-written and generated kernels share. Pointers are already offset to the block."""

import triton
import triton.language as tl

from simulacrum import errors
from simulacrum.math import primitives

INCREMENT = tl.constexpr(primitives.MIX_INCREMENT)
FIRST_SHIFT, FIRST_MULTIPLIER = map(tl.constexpr, primitives.MIX_ROUNDS[0])
SECOND_SHIFT, SECOND_MULTIPLIER = map(tl.constexpr, primitives.MIX_ROUNDS[1])
LAST_SHIFT = tl.constexpr(primitives.MIX_LAST_SHIFT)
BAD_ENTRY, BAD_VALUE = tl.constexpr(errors.BAD_ENTRY), tl.constexpr(errors.BAD_VALUE)
FAULT_ROW, FAULT_CODE = tl.constexpr(errors.FAULT_ROW), tl.constexpr(errors.FAULT_CODE)
RECORD_COLUMNS = tl.constexpr(errors.RECORD_COLUMNS)
NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def mix(word):
    x = word.to(tl.uint64, bitcast=True) + INCREMENT  # Unsigned, so that the shifts bring in zeros.
    x = (x ^ (x >> FIRST_SHIFT)) * FIRST_MULTIPLIER
    x = (x ^ (x >> SECOND_SHIFT)) * SECOND_MULTIPLIER
    return (x ^ (x >> LAST_SHIFT)).to(tl.int64, bitcast=True)


@triton.jit
def fmod(x, y):
    """Long division, which is exact: double the divisor up to the dividend, then subtract on the way down."""
    divisor = tl.abs(y)
    valid = (tl.abs(x) - tl.abs(x) == 0) & (divisor > 0)
    rest = tl.where(valid, tl.abs(x), float("nan"))
    step = divisor
    while tl.max((step + step <= rest).to(tl.int32)) > 0:
        step = tl.where(step + step <= rest, step + step, step)
    while tl.max((divisor <= rest).to(tl.int32)) > 0:
        rest = tl.where(step <= rest, rest - step, rest)
        step = step * tl.where(step > divisor, 0.5, 1.0)
    if x.dtype == tl.float32:  # noqa: SIM108
        negative = x.to(tl.int32, bitcast=True) < 0
    else:
        negative = x.to(tl.int64, bitcast=True) < 0
    return tl.where(negative, rest * -1.0, rest)


@triton.jit
def rows_of_block(n, BLOCK: tl.constexpr):
    """This block's first row, as int64 since a row times a stride passes 2**31, and how many rows it has."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    return first, tl.minimum(n - first, BLOCK).to(tl.int32)


@triton.jit
def _lanes(BLOCK: tl.constexpr, RUN: tl.constexpr):
    """Left alone, a byte column asks for more rows a thread than `store_rows` has, and all is shuffled to suit."""
    return tl.max_contiguous(tl.arange(0, BLOCK), RUN if RUN > 4 else 4)


# A mask that depends on n would split every 128-bit access, so these three use one in the last block only.
@triton.jit
def load_column(pointer, count, BLOCK: tl.constexpr, RUN: tl.constexpr):
    i = _lanes(BLOCK, RUN)
    if count == BLOCK:  # noqa: SIM108
        column = tl.load(pointer + i)
    else:
        column = tl.load(pointer + i, mask=i < count, other=0)
    return column


@triton.jit
def store_column(pointer, column, count, BLOCK: tl.constexpr, RUN: tl.constexpr):
    i = _lanes(BLOCK, RUN)
    if count == BLOCK:
        tl.store(pointer + i, column)
    else:
        tl.store(pointer + i, column, mask=i < count)


@triton.jit
def store_rows(pointers, columns, count, BLOCK: tl.constexpr, RUN: tl.constexpr):
    """RUN rows of W columns are W runs of RUN values. Runs of 4 are 128-bit stores, and runs of 8 whole sectors."""
    WIDTH: tl.constexpr = len(columns)
    offsets = tl.arange(0, BLOCK // RUN)[:, None] * (RUN * WIDTH) + tl.arange(0, RUN)[None, :]
    if count == BLOCK:
        for first in tl.static_range(0, RUN * WIDTH, RUN):
            run = tl.reshape(_joined(columns, first, 1, BLOCK, RUN), [BLOCK // RUN, RUN])
            for copy in tl.static_range(len(pointers)):
                tl.store(pointers[copy] + first + offsets, run)
    else:
        i = tl.arange(0, BLOCK)
        for copy in tl.static_range(len(pointers)):
            store_strided(pointers[copy] + WIDTH * i, columns, i < count)


@triton.jit
def _joined(columns, FIRST: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr):
    """Every STEP-th value of the run that starts at FIRST, for each group of RUN rows."""
    if STEP == RUN:
        result = _row_of_group(columns[FIRST % len(columns)], FIRST // len(columns), BLOCK, RUN)
    else:
        evens = _joined(columns, FIRST, 2 * STEP, BLOCK, RUN)
        result = tl.join(evens, _joined(columns, FIRST + STEP, 2 * STEP, BLOCK, RUN))
    return result


@triton.jit
def _row_of_group(column, ROW: tl.constexpr, SIZE: tl.constexpr, RUN: tl.constexpr):
    if RUN > 1:
        half = tl.split(tl.reshape(column, [SIZE // 2, 2]))[ROW % 2]
        result = _row_of_group(half, ROW // 2, SIZE // 2, RUN // 2)
    else:
        result = column
    return result


@triton.jit
def store_strided(pointers, columns, live):
    """`pointers` has the start of each lane's row."""
    for at in tl.static_range(len(columns)):
        tl.store(pointers + at, columns[at], mask=live)


@triton.jit
def list_finished(FINISHED, finished, troubled, BLOCK: tl.constexpr):
    """Lists the finished lanes. Returns their number, and whether any lane has an error to report."""
    flags = finished.to(tl.int32)
    totals = tl.sum(flags + (troubled.to(tl.int32) << 16))
    tl.store(FINISHED + tl.cumsum(flags, 0) - 1, tl.arange(0, BLOCK), mask=finished)
    tl.debug_barrier()  # Publishes the list, and orders the step's stores before the reset's.
    return totals & 0xFFFF, totals > 0xFFFF


@triton.jit
def listed_lanes(FINISHED, at, total, LANES: tl.constexpr):
    places = at + tl.arange(0, LANES)
    live = places < total
    return tl.load(FINISHED + places, mask=live, other=0).to(tl.int32), live


@triton.jit
def report_bad_action(FAULTS, ALARM, ACTIONS, first, bad_at, WIDTH: tl.constexpr):
    """`bad_at` has, for each lane, the offset of a bad value in the block's actions, or NOWHERE."""
    at = tl.min(bad_at)
    if at != NOWHERE:
        record = FAULTS + tl.program_id(0) * RECORD_COLUMNS
        value = tl.load(ACTIONS + at)
        if value.dtype.is_floating():
            tl.store(record + BAD_VALUE, value.to(tl.float64).to(tl.int64, bitcast=True))
        else:
            tl.store(record + BAD_VALUE, value.to(tl.int64))
        tl.store(record + BAD_ENTRY, first * WIDTH + at + 1)
        tl.store(ALARM, 1)


@triton.jit
def report_fault(FAULTS, ALARM, first, i, codes):
    """`codes` has, for each lane, the number of an error in the rules plus one, or zero."""
    least = tl.min(tl.where(codes != 0, (i << 16) | codes, NOWHERE))
    if least != NOWHERE:
        record = FAULTS + tl.program_id(0) * RECORD_COLUMNS
        tl.store(record + FAULT_ROW, first + (least >> 16) + 1)
        tl.store(record + FAULT_CODE, (least & 0xFFFF).to(tl.int64))
        tl.store(ALARM, 1)
