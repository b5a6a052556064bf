"""Lane kernels between the members of a mixed batch and its tokens. `rows` are a member's rows in that batch."""

from .lanes import Array, Lanes, kernel


@kernel()
def choose(k: Lanes, tokens: Array, table: Array, actions: Array, *, width: int, entries: int) -> None:
    """The row of `table` for each token's first largest entry, or its last row if an entry is not finite."""
    best, largest, finite = k.variable(0), k.variable(tokens[k.row, 0]), k.variable(True)
    for j in k.range(width):
        x = tokens[k.row, j]
        best.value, largest.value = k.where(x > largest.value, j, best.value), k.maximum(largest.value, x)
        finite.value &= x - x == 0.0
    for j in k.range(entries):
        actions[k.row, j] = table[k.where(finite.value, best.value, width), j]


@kernel(lanes=1)
def place(
    k: Lanes, rows: Array, features: Array, zeros: Array, tokens: Array, *pairs: Array, width: int, size: int
) -> None:
    """Writes whole tokens, and any other values of a row: `pairs` has each one's source and then its target."""
    row = rows[k.row]
    for j in k.range(width):
        tokens[row, j] = features[k.row, j]
    if size > width:
        k.copy(tokens.at(row, width), zeros.at(0), size - width)
    for source, target in zip(pairs[::2], pairs[1::2], strict=True):
        target[row] = source[k.row]
