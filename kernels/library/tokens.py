"""Lane kernels between the members of a mixed batch and its tokens. `rows` are a member's rows in that batch."""

from collections.abc import Sequence

from ..lanes import Array, Lanes, kernel


@kernel()
def from_tokens(
    k: Lanes, actions: Array, rows: Array | None, table: Array | None, tokens: Array, *, width: int, entries: int
) -> None:
    """A continuous action is the token's first values. A discrete one is the row of `table` for the token's argmax.

    A token that is not finite gets the table's last row, which is a bad action.
    """
    row = rows[k.row] if rows else k.row
    if table is None:
        for j in k.range(entries):
            actions[k.row, j] = tokens[row, j]
        return
    best = k.variable(0)
    largest = k.variable(tokens[row, 0])
    finite = k.variable(True)
    for j in k.range(width):
        x = tokens[row, j]
        best.value = k.where(x > largest.value, j, best.value)
        largest.value = k.maximum(largest.value, x)
        finite.value &= x - x == 0.0
    for j in k.range(entries):
        actions[k.row, j] = table[k.where(finite.value, best.value, width), j]


@kernel()
def to_tokens(
    k: Lanes, actions: Array, rows: Array | None, table: Array | None, tokens: Array, *, width: int, entries: int
) -> None:
    """The reverse of `from_tokens`, into tokens that are zero."""
    row = rows[k.row] if rows else k.row
    for choice in k.range(width):
        if table is None:
            tokens[row, choice] = actions[k.row, choice]
            continue
        same = k.variable(True)
        for j in k.range(entries):
            same.value &= actions[k.row, j] == table[choice, j]
        tokens[row, choice] = same.value


@kernel(lanes=1)
def write_rows(
    k: Lanes,
    rows: Array,
    features: Array,
    zeros: Array,
    results: Sequence[Array],
    tokens: Array,
    batch_results: Sequence[Array],
    *,
    width: int,
    size: int,
) -> None:
    """Writes a member's `width` features as tokens padded to `size`, and each of its results into the batch's."""
    row = rows[k.row]
    for j in k.range(width):
        tokens[row, j] = features[k.row, j]
    if size > width:
        k.copy(tokens.at(row, width), zeros.at(0), size - width)
    for own, of_batch in zip(results, batch_results, strict=True):
        of_batch[row] = own[k.row]
