"""Numbers that the host keeps and kernels read."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def setter(tensor: Tensor) -> Callable[[int, Any], object]:
    """Sets one element with no wait: on a CPU through NumPy, which is twenty times quicker than torch."""
    if tensor.is_cpu:
        return tensor.numpy().__setitem__
    elements = tensor.unbind()
    return lambda at, value: elements[at].fill_(value)
