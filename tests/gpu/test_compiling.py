"""Kernels are exact on every card and with every Triton, or else they are not used."""

import pytest
import torch

import simulacrum
from simulacrum import legal
from simulacrum.errors import FallbackWarning, KernelUnavailable

from ..helpers import WITH_GPU, assert_same, run_python

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from simulacrum.kernels import availability  # noqa: E402
from simulacrum.kernels.gpu import (  # noqa: E402
    compiling,
    disassembly,
    ops,
    triton_internals,
)
from simulacrum.kernels.lanes import self_test  # noqa: E402

from .. import compile_kernels  # noqa: E402

PACKED_MULTIPLY_ADD = """
{ .reg .b64 %pair, %product;
mov.b64 %pair, {$2, $3};
mul.rn.f32x2 %product, %pair, %pair;
add.rn.f32x2 %pair, %product, %pair;
mov.b64 {$0, $1}, %pair; }
"""


@triton.jit
def careless(X):
    x = tl.load(X + tl.arange(0, 32))
    tl.store(X + tl.arange(0, 32), tl.minimum(tl.sqrt(x * x + 1) / x, x))


@triton.jit
def packed(X, ASSEMBLY: tl.constexpr):
    x = tl.load(X + tl.arange(0, 256))
    result = tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r,r", [x], tl.float32, is_pure=True, pack=2)
    tl.store(X + tl.arange(0, 256), result)


@pytest.fixture
def fresh_start(monkeypatch):
    """As in a new process: no binary is loaded, Triton has not been tried, and no warning has been given."""
    monkeypatch.setattr(compiling, "_loaded", {})
    monkeypatch.setattr(availability, "_warned_of", set())
    availability.why_no_triton_kernels.cache_clear()
    yield
    availability.why_no_triton_kernels.cache_clear()


def sample_with_logits():
    mask = torch.ones(2, 7, dtype=torch.bool)
    legal.sample_logits(mask.float(), mask, torch.arange(2))


@pytest.mark.parametrize("capability", compiling.TESTED_CAPABILITIES)
def test_the_machine_code_of_a_sample_is_exact(capability):
    """With several rows a thread, these are what LLVM packs into pairs from sm_100 on."""
    sources = [
        compile_kernels.env_source("mountain_car", compile_kernels.generated("mountain_car", 2**20)),
        *compile_kernels.lane_sources(sample_with_logits),
    ]
    for source in sources:
        report = compile_kernels.inspect(source, capability)
        assert report["instructions"] > 100 and not report["inexact"] and not report["spilled_bytes"], report


@pytest.mark.real_gpu
@pytest.mark.parametrize("capability", compiling.TESTED_CAPABILITIES)
@pytest.mark.parametrize("group", ["envs", "lanes"])
def test_the_machine_code_of_every_kernel_is_exact(group, capability):
    """It needs no GPU, but only the GPU check has the time for it."""
    assert not list(compile_kernels.problems(compile_kernels.GROUPS[group](), [capability], may_spill=False))


def test_both_inspections_find_careless_code():
    with triton_internals.absent_gpu(90):
        binary = careless.warmup(torch.zeros(32), grid=(1,), enable_fp_fusion=True)
    found = " ".join(disassembly.inexact_ptx(binary.asm["ptx"]))
    assert all(name in found for name in ("fma.", "sqrt.approx", "div.full", "min.f32")), found
    assert "FFMA from fma.rn.f32" in disassembly.machine_code(binary).inexact


@pytest.mark.parametrize("capability", [100, 120])
def test_packed_pairs_are_found_and_our_patch_splits_them(capability):
    arguments = torch.zeros(256), PACKED_MULTIPLY_ADD
    with triton_internals.absent_gpu(capability):
        stock = packed.warmup(*arguments, grid=(1,), enable_fp_fusion=False, enable_reflect_ftz=False)
        packed.device_caches.clear()  # So that only Triton's cache on disk could hand the stock binary back.
        ours = compiling.compile_binary(packed, arguments, compiling.CompileOptions())
    assert disassembly.inexact_ptx(stock.asm["ptx"]) == ["add.rn.f32x2", "mul.rn.f32x2"]
    assert not disassembly.inexact_ptx(ours.asm["ptx"]) and not disassembly.machine_code(ours).inexact


@pytest.mark.emulated_gpu
def test_split_pairs_compute_the_same_as_single_operations():
    script = """
from tests.gpu.test_parity import assert_equals_the_cpu, definition
definition._WARPS_TO_FILL_A_GPU = 1
assert_equals_the_cpu("mountain_car", 259, steps=5)
"""
    run_python(*WITH_GPU, "--sm", 120, "-c", script)


@pytest.mark.gpu
def test_an_inexact_binary_is_never_loaded():
    with pytest.raises(KernelUnavailable, match=r"emits inexact float instructions: div\.full"):
        compiling.load(careless, [torch.zeros(32, device="cuda")], compiling.CompileOptions())


@pytest.mark.gpu
def test_without_any_private_name_kernels_still_run(fresh_start, monkeypatch):
    monkeypatch.setattr(triton_internals, "find", lambda name: None)
    monkeypatch.setattr(triton_internals, "CACHE_FOLDER", "unpatched")
    self_test.run(torch.device("cuda", 0))


@pytest.mark.gpu
class TestAnUnknownTriton:
    @pytest.fixture(autouse=True)
    def unknown(self, fresh_start, monkeypatch, tmp_path):
        monkeypatch.setattr(compiling, "TESTED_TRITONS", ())
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def make(self):
        env, truth = (simulacrum.make("mountain_car", 3, device=device) for device in ("cuda", "cpu"))
        assert_same(env.reset(seed=0), truth.reset(seed=0))
        return env

    def test_is_used_if_it_is_exact(self):
        assert self.make().backend == "triton"

    def test_is_not_used_if_its_machine_code_is_inexact(self, monkeypatch):
        monkeypatch.setattr(disassembly, "_INEXACT_OPCODE", disassembly.re.compile("FMUL"))
        with pytest.warns(FallbackWarning, match="emits inexact float instructions: FMUL from"):
            assert self.make().backend == "torch"

    def test_is_not_used_if_an_operation_changed_its_meaning(self, monkeypatch):
        monkeypatch.setitem(ops._EXPRESSIONS, "neg", "0.0 - {}")
        with pytest.warns(FallbackWarning, match=r"other results than torch: .* got 0.0, expected -0.0"):
            assert self.make().backend == "torch"
