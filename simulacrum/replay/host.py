"""Two operations that a CPU does best through NumPy, and a GPU through torch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def setter(tensor: Tensor) -> Callable[[int, float], object]:
    """Gives `set(index, value)`, which never waits for a GPU. On a CPU, NumPy is twenty times quicker than torch."""
    if tensor.is_cpu:
        return tensor.numpy().__setitem__
    elements = tensor.unbind()
    return lambda index, value: elements[index].fill_(value)


def zeroed(rows: int, nbytes: int, device: torch.device) -> Tensor:
    """uint8[rows, nbytes] of zeros, so that a saved file holds no stray memory.

    On a CPU they come from NumPy, whose pages cost nothing until they are written.
    """
    if device.type == "cpu":
        return torch.from_numpy(np.zeros((rows, nbytes), np.uint8))
    return torch.zeros((rows, nbytes), dtype=torch.uint8, device=device)
