"""Lane kernels between the members of a mixed batch and its tokens. `rows` are a member's rows in that batch."""

from ..lanes import Array, Lanes, kernel


@kernel()
def from_tokens(
    k: Lanes, actions: Array, rows: Array | None, table: Array | None, tokens: Array, *, width: int, entries: int
) -> None:
    """Each token's values; or the row of `table` for its first largest entry, and the last if one is not finite."""
    row = rows[k.row] if rows else k.row
    if table is None:
        for j in k.range(entries):
            actions[k.row, j] = tokens[row, j]
        return
    best, largest, finite = k.variable(0), k.variable(tokens[row, 0]), k.variable(True)
    for j in k.range(width):
        x = tokens[row, j]
        best.value, largest.value = k.where(x > largest.value, j, best.value), k.maximum(largest.value, x)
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
def place(k: Lanes, rows: Array, features: Array, zeros: Array, *rest: Array, width: int, size: int) -> None:
    """Writes whole tokens, and a row's other values. `rest` has those values, the tokens, and the values' targets."""
    row, count = rows[k.row], len(rest) // 2
    for j in k.range(width):
        rest[count][row, j] = features[k.row, j]
    if size > width:
        k.copy(rest[count].at(row, width), zeros.at(0), size - width)
    for source, target in zip(rest[:count], rest[count + 1 :], strict=True):
        target[row] = source[k.row]
