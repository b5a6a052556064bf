"""A stub `libcuda`, which Triton's real launcher links against. Each of its functions calls a method of `_Driver`."""

import atexit
import bisect
import ctypes
import functools
import itertools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import triton
from torch import UntypedStorage

from . import grid
from .machine import PINNED, machine
from .ptx import GpuFault, Program, bits_of

# The stub and the kernels built against it are kept apart from the user's own, and last between runs.
FOLDER = Path(os.environ.get("SIMULACRUM_EMULATOR_CACHE") or Path(__file__).parents[2] / "build" / "emulated-gpu")

_SUCCESS, _LAUNCH_FAILED = 0, 719
_WARP_SIZE_ATTRIBUTE, _MAX_THREADS_ATTRIBUTE = 10, 0
_ARGUMENTS = 4  # No function that Triton calls takes more.
_DISPATCH = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_size_t] * _ARGUMENTS)
_STUB_HEAD = "int (*dispatch)(const char *, long, long, long, long);\n"
_STUB_FUNCTION = 'int {0}(long a, long b, long c, long d) {{ return dispatch ? dispatch("{0}", a, b, c, d) : 0; }}\n'
_DO_NOTHING = (
    "cuInit",
    "cuCtxSetCurrent",
    "cuCtxGetLimit",
    "cuCtxSetLimit",
    "cuDeviceGet",
    "cuDevicePrimaryCtxRetain",
    "cuFuncSetAttribute",
    "cuFuncSetCacheConfig",
    "cuStreamIsCapturing",
)


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
    )


def _put(pointer: int, value: int, type: type = ctypes.c_size_t) -> None:
    type.from_address(pointer).value = value


class _Driver:
    """Arguments arrive as machine words, so one that is an int in C may have junk in its upper half."""

    def __init__(self) -> None:
        self._handles = itertools.count(1)
        self._programs: dict[int, tuple[Program, int]] = {}  # By handle, with the device that each is loaded on.
        self._error = ctypes.create_string_buffer(900)

    def dispatch(self, name: bytes, *arguments: int) -> int:
        try:
            if name.decode() not in _DO_NOTHING:
                getattr(self, name.decode())(*arguments)
        except BaseException as error:  # It cannot pass through C. Triton raises again, with our error string.
            fault = str(error) if isinstance(error, GpuFault) else repr(error)
            if fault not in machine.faults:
                machine.faults.append(fault)
            self._error.value = fault.encode()[: len(self._error) - 1]
            return _LAUNCH_FAILED
        return _SUCCESS

    def note_loaded(self, module: int, function: int, name: str, files: Mapping[str, str], hash: str) -> None:
        """The driver is handed only machine code, so the PTX comes from one of Triton's hooks."""
        (ptx,) = (path for file, path in files.items() if file.endswith(".ptx"))
        self._programs[function] = Program(Path(ptx).read_text()), machine.current_device

    def cuGetErrorString(self, code: int, out: int, *_: int) -> None:
        _put(out, ctypes.addressof(self._error))

    def cuCtxGetCurrent(self, out: int, *_: int) -> None:
        _put(out, 1)

    def cuCtxGetDevice(self, out: int, *_: int) -> None:
        _put(out, machine.current_device, ctypes.c_int)

    def cuDriverGetVersion(self, out: int, *_: int) -> None:
        _put(out, 13000, ctypes.c_int)

    def cuDeviceGetAttribute(self, out: int, attribute: int, *_: int) -> None:
        _put(out, 32 if attribute % 2**32 == _WARP_SIZE_ATTRIBUTE else 65536, ctypes.c_int)

    def cuFuncGetAttribute(self, out: int, attribute: int, *_: int) -> None:
        _put(out, 1024 if attribute % 2**32 == _MAX_THREADS_ATTRIBUTE else 0, ctypes.c_int)

    def cuPointerGetAttribute(self, out: int, attribute: int, pointer: int, *_: int) -> None:
        _put(out, pointer)  # The launch checks it.

    def cuModuleLoadData(self, out: int, *_: int) -> None:
        _put(out, next(self._handles))

    def cuModuleGetFunction(self, out: int, module: int, *_: int) -> None:
        _put(out, module)

    def cuModuleUnload(self, module: int, *_: int) -> None:
        self._programs.pop(module, None)
        if machine.capture is not None:
            machine.faults.append("a kernel was unloaded during a capture")

    def cuLaunchKernelEx(self, config_pointer: int, function: int, argument_pointers: int, *_: int) -> None:
        config = _LaunchConfig.from_address(config_pointer)
        program, device = self._programs[function]
        stream = machine.streams[config.stream]
        if not device == stream.device.index == machine.current_device:
            raise GpuFault(f"kernel {program.name} was loaded on cuda:{device}, and is launched on another device")
        assert config.block[:] == [program.threads_per_block, 1, 1] and config.grid[1:] == [1, 1]

        pointers = (ctypes.c_size_t * len(program.parameters)).from_address(argument_pointers)
        arguments = [
            int.from_bytes(ctypes.string_at(pointer, bits_of(parameter.type) // 8), "little")
            for parameter, pointer in zip(program.parameters, pointers, strict=True)
        ]
        memory = _memory_reached(program, arguments, device)
        allocations = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in memory]
        work = functools.partial(self._run, function, config.grid[0], config.shared_bytes, arguments, allocations)
        if graph := machine.capture_of(stream):
            graph.record(work, memory)
        work()

    def _run(
        self, function: int, blocks: int, shared_bytes: int, arguments: list[int], allocations: list[tuple[int, int]]
    ) -> None:
        if function not in self._programs:
            machine.fail("a graph replay uses an unloaded kernel")
        machine.launches += 1
        try:
            grid.launch(self._programs[function][0], blocks, shared_bytes, arguments, allocations)
        except GpuFault as fault:
            machine.fail(str(fault))


def _memory_reached(program: Program, arguments: list[int], device: int) -> list[UntypedStorage]:
    """The allocations that a kernel's pointers point into. It may touch no others."""
    storages = sorted(machine.storages(), key=UntypedStorage.data_ptr)
    reached = {}
    for parameter, address in zip(program.parameters, arguments, strict=True):
        if parameter.is_pointer and address:
            at = bisect.bisect(storages, address, key=UntypedStorage.data_ptr) - 1
            inside = at >= 0 and address <= storages[at].data_ptr() + storages[at].nbytes()
            if not inside or machine.place_of(storages[at]) not in (device, PINNED):
                raise GpuFault(f"kernel {program.name}: {parameter.name} does not point to memory of cuda:{device}")
            reached[at] = storages[at]
    return list(reached.values())


def _build_stub() -> Path:
    names = [*_DO_NOTHING, *(name for name in vars(_Driver) if name.startswith("cu"))]
    source = _STUB_HEAD + "".join(_STUB_FUNCTION.format(name) for name in names)
    compiler = shutil.which("gcc") or shutil.which("clang")
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        built = Path(scratch, "libcuda.so.1")
        command = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", built, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return built.replace(FOLDER / built.name)


@functools.cache
def install() -> object:
    """Once for the process, since a library cannot be unloaded. The cached result keeps the callback alive."""
    library = ctypes.CDLL(str(_build_stub()), ctypes.RTLD_GLOBAL)
    driver = _Driver()
    callback = _DISPATCH(driver.dispatch)
    slot = ctypes.c_void_p.in_dll(library, "dispatch")
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    atexit.register(setattr, slot, "value", None)  # Triton unloads kernels after Python can no longer be called.

    os.environ["TRITON_LIBCUDA_PATH"] = str(FOLDER)
    os.environ.setdefault("TRITON_CACHE_DIR", str(FOLDER / "triton"))
    triton.knobs.runtime.kernel_load_end_hook.add(driver.note_loaded)
    return callback
