"""The lane kernel that copies chosen rows out of an env kernel's packed state, and back."""

from ..lanes import Array, Lanes, kernel


@kernel(lanes=1)
def move(
    k: Lanes, *arrays: Array, block_rows: int, planes: tuple[int, ...], sizes: tuple[int, ...], back: bool
) -> None:
    """`arrays` has the state's banks and large fields, then the copy's [rows, ...] tensor for each, then the rows."""
    count, row = len(planes) + len(sizes), arrays[-1][k.row]
    pairs = list(zip(arrays[:count], arrays[count:-1], strict=True))
    block, lane = row // block_rows, row % block_rows
    for (bank, copy), words in zip(pairs, planes, strict=False):
        for plane in k.range(words):
            if back:
                bank[block, plane, lane] = copy[k.row, plane]
            else:
                copy[k.row, plane] = bank[block, plane, lane]
    for (field, copy), size in zip(pairs[len(planes) :], sizes, strict=True):
        ends = field.at(row), copy.at(k.row)
        k.copy(ends[not back], ends[back], size)
