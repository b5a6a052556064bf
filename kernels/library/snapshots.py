"""The lane kernel that copies chosen rows out of an env kernel's packed state, and back."""

from collections.abc import Sequence

from ..lanes import Array, Lanes, kernel


@kernel(lanes=1)
def move(
    k: Lanes,
    banks: Sequence[Array],
    large_fields: Sequence[Array],
    copies: Sequence[Array],
    rows: Array,
    *,
    block_rows: int,
    planes: tuple[int, ...],
    sizes: tuple[int, ...],
    into_state: bool,
) -> None:
    """`copies` has a [rows, ...] tensor for each bank, and then for each large field.

    `planes` has the words that a row has in each bank, and `sizes` its elements in each large field.
    """
    row = rows[k.row]
    block, lane = row // block_rows, row % block_rows
    copy_of = dict(zip([*banks, *large_fields], copies, strict=True))
    for bank, words in zip(banks, planes, strict=True):
        for plane in k.range(words):
            if into_state:
                bank[block, plane, lane] = copy_of[bank][k.row, plane]
            else:
                copy_of[bank][k.row, plane] = bank[block, plane, lane]
    for field, size in zip(large_fields, sizes, strict=True):
        in_state, in_copy = field.at(row), copy_of[field].at(k.row)
        if into_state:
            k.copy(in_state, in_copy, size)
        else:
            k.copy(in_copy, in_state, size)
