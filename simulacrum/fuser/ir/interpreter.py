"""Runs IR on NumPy arrays. Only `validate` does so, to search for states; no backend's results come from it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from simulacrum.fuser.ir.nodes import NUMPY_TYPES, Node, walk
from simulacrum.fuser.ir.semantics import MEANINGS, evaluate

_FOLDS: dict[str, Any] = {**MEANINGS, "or": np.logical_or, "and": np.logical_and}


def run(
    roots: Iterable[Node], state: Mapping[str, np.ndarray], shared: Mapping[str, np.ndarray], actions: np.ndarray
) -> list[np.ndarray]:
    """`state` and `actions` are [N, elements]. Each root's result is [N]."""
    roots = list(roots)
    n = len(actions)
    values: dict[Node, np.ndarray] = {}  # Each broadcasts to [N, cells of its loop].

    def element(rows: np.ndarray, index: np.ndarray) -> np.ndarray:
        return np.take_along_axis(rows, np.broadcast_to(index.clip(0, rows.shape[1] - 1), (n, index.shape[1])), 1)

    for node in walk(roots):
        op = node.op
        args = [values[arg] for arg in node.args]
        if op == "reduce":
            fold, count = node.attr
            value = _FOLDS[fold].reduce(np.broadcast_to(args[0], (n, count)), 1)[:, None]
        elif op == "temp":
            fold, count = node.attr
            terms = np.broadcast_to(args[0], (n, count))
            value = terms.cumsum(1) if fold else terms
        elif op == "const":
            value = np.array([[node.attr]])
        elif op == "cell":
            value = np.arange(node.attr)[None]
        elif op == "action":
            value = actions[:, node.attr, None]
        elif op == "state":
            value = state[node.attr.field][:, node.attr.position, None]
        elif op == "read":
            value = element(state[node.attr.field], args[0])
        elif op == "element":
            index, temp = args
            value = element(temp, index)
        elif op == "shared":
            value = shared[node.attr].take(args[0], mode="clip")
        else:
            value = evaluate(op, node.kind, node.attr, args)
        values[node] = value.astype(NUMPY_TYPES[node.kind], copy=False)
    return [np.broadcast_to(values[root], (n, 1))[:, 0] for root in roots]
