"""Every private name that we use from torch. `tests/support/test_private_interfaces.py` fails if one changes."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = [
    "DispatchMode",
    "any_version_differs",
    "assert_on_device",
    "bump_versions",
    "subclass_dispatch_disabled",
    "tree_leaves",
    "version_counter",
    "viewed_tensor",
    "writes_first_argument",
    "written_arguments",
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


def any_version_differs(versions: Sequence[tuple[Tensor, int]]) -> bool:
    """Whether any tensor has been written in place since its counter had that value."""
    for tensor, version in versions:  # noqa: SIM110 (a generator would take several times as long)
        if tensor._version != version:
            return True
    return False


# Tells autograd that a kernel has written to each tensor in a sequence. The public wrapper of this takes twice as long.
bump_versions = torch._C._increment_version


def viewed_tensor(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def written_arguments(operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    parameters = operator._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | dict(kwargs)
    return [given.get(parameter.name) for parameter in parameters if parameter.is_write]


def writes_first_argument(operator: OpOverload) -> bool:
    return operator._schema.arguments[0].is_write
