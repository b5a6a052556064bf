"""LLVM IR to machine code, and machine code to callable addresses."""

import ctypes
import ctypes.util
import functools
import itertools
import os
import platform
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from simulacrum.errors import building_kernel

# Setting SIMULACRUM_CPU to one of these builds for less than the host has, to test or to compare.
X86_LEVELS = {"avx512": "x86-64-v4", "avx2": "x86-64-v3", "baseline": "x86-64"}
_VECTOR_BITS = {"+avx2": 256, "+avx512bw": 512}
_library_numbers = itertools.count()


class Library(Protocol):
    """Loaded machine code, which gives each symbol's address. The code is unloaded when this is dropped."""

    def __getitem__(self, symbol: str) -> int: ...


@functools.cache
def _llvm() -> Any:
    """Imported on first use, so that everything else works where LLVM does not."""
    with building_kernel("llvmlite does not start"):
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    return llvm


def llvm_version() -> str:
    import llvmlite

    return llvmlite.__version__


@functools.cache
def _host() -> tuple[str, str]:
    """The processor's name and features."""
    with building_kernel("LLVM does not know this processor"):
        return _llvm().get_host_cpu_name(), _llvm().get_host_cpu_features().flatten()


class Machine(NamedTuple):
    cpu: str
    features: str
    vector_bits: int  # Above 128, the AVX2 intrinsics are available.

    @classmethod
    def level(cls, name: str) -> "Machine":
        return cls(X86_LEVELS[name], "", {"avx512": 512, "avx2": 256, "baseline": 128}[name])

    @classmethod
    def host(cls) -> "Machine":
        cpu, features = _host()
        listed = features.split(",")
        bits = max([128, *(bits for feature, bits in _VECTOR_BITS.items() if feature in listed)])
        name = os.environ.get("SIMULACRUM_CPU", "native")
        if name == "native":
            return cls(cpu, features, bits)
        if name not in X86_LEVELS:
            raise ValueError(f"SIMULACRUM_CPU must be native, {', '.join(X86_LEVELS)}; got {name!r}")
        if platform.machine().lower() not in ("x86_64", "amd64") or cls.level(name).vector_bits > bits:
            raise ValueError(f"SIMULACRUM_CPU is {name}, which this processor cannot run")
        return cls.level(name)


@building_kernel("LLVM cannot compile a kernel")
def compile_object(source: str, machine: Machine, assembly: bool = False) -> Any:
    """No fast-math flag is ever set, so LLVM neither fuses nor reorders float operations."""
    llvm = _llvm()
    target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(source)
    module.triple = target.triple
    module.data_layout = str(target.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)
    return target.emit_assembly(module) if assembly else target.emit_object(module)


@functools.cache
@building_kernel("LLVM cannot load kernels on this platform")
def linker() -> Any:
    if libm := ctypes.util.find_library("m"):  # Without SSE4, floor becomes a call into it.
        ctypes.CDLL(libm, ctypes.RTLD_GLOBAL)
    # JITLink keeps a kernel's code and constants together. The older linker may put them more than the 2 GiB
    # apart that an instruction can reach, and then aborts the process.
    return _llvm().create_lljit_compiler(use_jit_link=True)


@building_kernel("LLVM cannot load a kernel")
def load_object(code: bytes, symbols: Sequence[str], imports: Mapping[str, int]) -> Library:
    builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol, address in imports.items():
        builder.import_symbol(symbol, address)
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(linker(), f"kernel{next(_library_numbers)}")
