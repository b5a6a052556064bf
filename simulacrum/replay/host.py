"""Where a CPU needs other means than a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def setter(tensor: Tensor) -> Callable[[int, Any], object]:
    """Sets one element with no wait: on a CPU through NumPy, which is twenty times quicker than torch."""
    if tensor.is_cpu:
        return tensor.numpy().__setitem__
    elements = tensor.unbind()
    return lambda at, value: elements[at].fill_(value)


def zeroed(rows: int, nbytes: int, device: torch.device) -> Tensor:
    """uint8. Zeros, so that a saved file holds nothing stray; from NumPy, whose pages cost nothing until written."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros((rows, nbytes), np.uint8))
    return torch.zeros((rows, nbytes), dtype=torch.uint8, device=device)
