"""Makes CPU tensors behave as CUDA tensors. A tensor is on an emulated GPU if its storage is one of that GPU's.

`CudaTensors` sees each call from Python, and handles whatever names a device. For a call that involves a GPU it enters
`_Operators`, which sees the ATen operators underneath, and applies CUDA's rules to them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.utils._device
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from simulacrum.support.tensor_memory import tensors_in
from simulacrum.support.torch_internals import DispatchMode

from .machine import PINNED, Graph, machine
from .memory import POISON

aten = torch.ops.aten
_HOST = -2  # As a destination: ordinary host memory.

_DEVICE_QUERIES: dict[object, Callable[[int], object]] = {
    Tensor.device.__get__: lambda gpu: torch.device("cuda", gpu),
    Tensor.is_cuda.__get__: lambda gpu: True,
    Tensor.is_cpu.__get__: lambda gpu: False,
    Tensor.get_device: lambda gpu: gpu,
}
_NEED_NO_EMULATION = {
    *(Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.data_ptr, Tensor.stride, Tensor.dim, Tensor.is_contiguous),
    *(Tensor.untyped_storage, torch.device, torch._C._nn._parse_to),
}
_MOVES = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_MAY_MIX_DEVICES = ("set_", "_has_compatible_shallow_copy_type")
# The host needs their results, or their results' shapes.
_WAIT_FOR_THE_GPU = (
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
)


def _place(tensor: Tensor) -> int | None:
    with torch._C.DisableTorchFunction():
        return machine.place_of(tensor.untyped_storage()) if tensor.layout == torch.strided else None


def _gpu_of(value: object) -> int | None:
    place = _place(value) if isinstance(value, Tensor) else None
    return None if place == PINNED else place


def _gpus_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[int]:
    return {gpu for tensor in tensors_in([args, *kwargs.values()]) if (gpu := _gpu_of(tensor)) is not None}


def _destination(device: torch.device | str | Tensor) -> int:
    if isinstance(device, Tensor):
        gpu = _gpu_of(device)
        return _HOST if gpu is None else gpu
    return machine.index_of(device) if torch.device(device).type == "cuda" else _HOST


class CudaTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _NEED_NO_EMULATION:
            return func(*args, **kwargs)
        gpu = _gpu_of(args[0]) if args else None
        if gpu is not None:
            if func in _DEVICE_QUERIES:
                return _DEVICE_QUERIES[func](gpu)
            if func in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
                raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy. Use Tensor.cpu() first")
            if func in (Tensor.numpy, Tensor.tolist):
                machine.host_waits(func.__name__)
                return func(*args, **kwargs)
        if func in torch.utils._device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = torch.utils._device.CURRENT_DEVICE
        if not _involves_a_gpu(func, args, kwargs):
            return func(*args, **kwargs)
        return _move(func, args, kwargs) if func in _MOVES else _call(func, args, kwargs)


def _involves_a_gpu(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if func is Tensor.cuda or kwargs.get("pin_memory") or _gpus_in(args, kwargs):
        return True
    devices = [kwargs.get("device"), getattr(kwargs.get("generator"), "device", None)]
    if func is Tensor.to:
        devices += args[1:]
    return any(isinstance(x, torch.device | str) and str(x).startswith("cuda") for x in devices)


def _move(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    tensor, *given = *args, *kwargs.values()
    devices = [x for x in given if isinstance(x, torch.device | str | Tensor)]
    if func is Tensor.cpu or (func is Tensor.cuda and not devices):
        devices = [func.__name__]
    origin = _destination(tensor)
    if devices and str(devices[0]) == "meta":
        return func(*args, **kwargs)
    destination = _destination(devices[0]) if devices else origin
    dtypes = [x.dtype if isinstance(x, Tensor) else x for x in given if isinstance(x, torch.dtype | Tensor)]
    copy = origin != destination or kwargs.get("copy", False)
    return _moved(tensor, destination, dtypes[0] if dtypes else tensor.dtype, copy, kwargs.get("non_blocking", False))


def _moved(tensor: Tensor, destination: int, dtype: torch.dtype, copy: bool, non_blocking: bool = False) -> Tensor:
    crosses = (_gpu_of(tensor) is None) != (destination == _HOST)
    if crosses and (not non_blocking or machine.capture is not None):
        machine.host_waits("a copy between the host and the GPU")
    with _Operators(destination):
        return tensor.to("cpu", dtype, copy=copy)


def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    gpus, device = _gpus_in(args, kwargs), kwargs.get("device")
    destination = min(gpus, default=_HOST) if device is None else _destination(device)
    if destination != _HOST and device is not None:
        kwargs["device"] = "cpu"
    if kwargs.pop("pin_memory", False):
        if destination != _HOST:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        destination = PINNED
    if (generator := kwargs.get("generator")) is not None and (generator.device.type == "cuda") != (destination >= 0):
        raise RuntimeError(f"Expected a generator of the result's device type, but found {generator.device.type}")
    if func in _FROM_DATA:
        data = args[-1]
        if isinstance(data, Tensor):
            copy = func not in (torch.as_tensor, torch.asarray) or _destination(data) != destination
            return _moved(data, destination, kwargs.get("dtype") or data.dtype, copy)
        on_host = func(*args, **kwargs)
        return _moved(on_host, destination, on_host.dtype, copy=True)
    with _Operators(destination):
        return func(*args, **kwargs)


class _Operators(DispatchMode):
    """New tensors go to `destination`, unless they come from host tensors alone."""

    def __init__(self, destination: int) -> None:
        super().__init__()
        self.destination = destination

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs, gpus = list(tensors_in([args, *kwargs.values()])), _gpus_in(args, kwargs)
        if gpus:
            _check_devices(func, args, kwargs, gpus)
        run = _as_on_cuda(func, args, kwargs) if gpus else func
        result = run(*args, **kwargs)

        held = {id(tensor.untyped_storage()) for tensor in inputs}
        outputs = list(tensors_in(result))
        fresh = [at for at, tensor in enumerate(outputs) if id(tensor.untyped_storage()) not in held]
        is_transfer = func.overloadpacket in (aten._to_copy, aten.to) or "_like" in func.__name__
        if self.destination == _HOST or (inputs and not gpus and not is_transfer):
            return result
        for at in fresh:
            machine.allocate(outputs[at].untyped_storage(), self.destination)
        if "empty" in func.__name__:
            outputs[0].untyped_storage().fill_(POISON)
            return result
        writes = (fresh or func._schema.is_mutable) and torch.Tag.inplace_view not in func.tags
        if writes and self.destination >= 0 and (graph := machine.capture_of(machine.current_stream(self.destination))):
            _record(graph, run, args, kwargs, {at: outputs[at] for at in fresh})
        return result


def _check_devices(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], gpus: set[int]) -> None:
    name = func.overloadpacket.__name__
    if name == "copy_":
        on_host = [tensor for tensor in tensors_in(args[:2]) if _gpu_of(tensor) is None]
        non_blocking = len(args) > 2 and args[2]
        if on_host and not (non_blocking and (machine.capture is None or _place(on_host[0]) == PINNED)):
            machine.host_waits("a copy between the host and the GPU")
    elif name in _INDEXING:
        _check_indexing(*args[:3])
    elif name not in _MAY_MIX_DEVICES:
        written = args[0] if name.endswith("_") and not name.endswith("__") else kwargs.get("out")
        on_host = [tensor for tensor in tensors_in([args, *kwargs.values()]) if _gpu_of(tensor) is None]
        if len(gpus) > 1 or any(tensor.dim() or tensor is written for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device ({func})")
        if name in _WAIT_FOR_THE_GPU or (name == "repeat_interleave" and kwargs.get("output_size") is None):
            machine.host_waits(name)


def _check_indexing(tensor: Tensor, indices: Sequence[Tensor | None], values: Tensor | None = None) -> None:
    given = [index for index in indices if index is not None]
    if _gpu_of(tensor) is None:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if any(_gpu_of(index) is None for index in given):
        machine.host_waits("an index on the host")
    masks = [index for index in given if index.dtype == torch.bool]
    host_values = values is not None and _gpu_of(values) is None
    if host_values and values.numel() == 1 and len(masks) == len(given) == 1:
        return  # Torch turns this into masked_fill_.
    if host_values and values.dim():
        raise RuntimeError("Expected all tensors to be on the same device (index_put_)")
    if masks or host_values:
        machine.host_waits("indexing by a mask" if masks else "index_put_ of a number")


def _as_on_cuda(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    """Where CUDA's torch rounds differently from the CPU's."""
    if func in (aten.div.Tensor, aten.div.Scalar) and args[0].is_floating_point() and _gpu_of(args[1]) is None:
        return lambda x, divisor: x * float(1 / torch.tensor(float(divisor), dtype=x.dtype, device="cpu"))
    correctly_rounded = {aten.sqrt.default: np.sqrt, aten.fmod.Tensor: np.fmod}.get(func)
    if correctly_rounded and all(isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float64) for x in args):

        @np.errstate(all="ignore")
        def in_numpy(*tensors: Tensor) -> Tensor:
            return torch.from_numpy(np.asarray(correctly_rounded(*(x.detach().numpy() for x in tensors)))).clone()

        return in_numpy
    return func


def _record(
    graph: Graph, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], fresh: dict[int, Tensor]
) -> None:
    memory = []

    def by_address(tensor: Tensor) -> Tensor:
        """A view that does not keep the memory alive. A number on the host is frozen, as CUDA freezes it."""
        if _place(tensor) is None:
            return tensor.clone()
        storage = tensor.untyped_storage()
        memory.append(storage)
        unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
        return tensor.new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())

    args, kwargs, fresh = tree_map_only(Tensor, by_address, (args, kwargs, fresh))

    def work() -> None:
        results = list(tensors_in(run(*args, **kwargs)))
        for at, target in fresh.items():
            target.copy_(results[at])

    graph.record(work, memory)
