"""Every private name that we use from torch. `tests/support/test_private_interfaces.py` fails if one changes."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = [
    "DispatchMode",
    "assert_on_device",
    "subclass_dispatch_disabled",
    "tree_leaves",
    "version_counter",
    "writes_first_argument",
]


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` whose first operation does not import all of torch.compile, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises on the CPU. On a GPU it is a device-side assertion, which the host does not wait for."""
    torch._assert_async(condition, message)


def subclass_dispatch_disabled() -> AbstractContextManager[object]:
    """Inside this, the `__torch_function__` of tensor subclasses is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def version_counter(tensor: Tensor) -> int:
    """It rises with every in-place write. An inference tensor has none, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def writes_first_argument(operator: OpOverload) -> bool:
    return operator._schema.arguments[0].is_write
