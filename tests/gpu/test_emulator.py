"""The emulated GPU catches what it claims to, so that the other GPU tests can fail."""

import contextlib
import gc

import numpy as np
import pytest
import torch

import simulacrum
from simulacrum.backends.fused import FusedBackend, Fusion
from simulacrum.kernels.gpu import ops
from simulacrum.kernels.gpu.definition import GpuTuning
from simulacrum.runtime.factory import describe
from simulacrum.support import cuda_graphs

from ..emulated_gpu import GpuFault, emulating, grid, machine
from ..emulated_gpu.ptx import Program
from ..games.coins import Coins

THREADS = 64
KERNEL = """
.visible .entry test(.param .u64 .ptr .global test_param_0) .reqntid 64 {{
.reg .pred %p<9>; .reg .b16 %rs<9>; .reg .b32 %r<9>; .reg .b64 %rd<9>;
ld.param.b64 %rd0, [test_param_0];
mov.u32 %r0, %tid.x;
mad.wide.u32 %rd1, %r0, 8, %rd0;
{body}
ret;
}}
"""


def run_ptx(body, blocks=1):
    """%r0 is the thread's number in its block. %rd0 points at 64 words, and %rd1 at the thread's own."""
    words = np.zeros(THREADS, np.uint64)
    start = words.ctypes.data
    grid.launch(Program(KERNEL.format(body=body)), blocks, 4 * THREADS, [start], [(start, start + words.nbytes)])
    return words.tolist()


# Worked out by hand from NVIDIA's description of each instruction.
@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("mul.hi.u64 %rd2, -1, -1", 2**64 - 2),
        ("mul.hi.s64 %rd2, -3, 0x4000000000000000", 2**64 - 1),
        ("mul.wide.s32 %rd2, -2, 0x7FFFFFFF", 2**64 - 2**32 + 2),
        ("mad.lo.s32 %r2, 0x10000, 0x10001, 5", 0x10005),
        ("div.s32 %r2, -7, 2", 2**32 - 3),
        ("rem.s32 %r2, -7, 2", 2**32 - 1),
        ("shr.s32 %r2, -8, 40", 2**32 - 1),
        ("shl.b32 %r2, 1, 32", 0),
        ("shf.l.wrap.b32 %r2, 0x80000000, 1, 33", 3),
        ("bfe.s32 %r2, 0xF0, 4, 4", 2**32 - 1),
        ("bfe.u32 %r2, 0xF0, 4, 4", 15),
        ("bfi.b32 %r2, 5, 0xFFFF, 4, 4", 0xFF5F),
        ("prmt.b32 %r2, 0x44332211, 0x88776655, 0xF740", 0xFF885511),
        ("clz.b32 %r2, 0x00010000", 15),
        ("popc.b64 %r2, -2", 63),
        ("max.s16x2 %r2, 0xFFFF0001, 0x0002FFFF", 0x00020001),
        ("cvt.s64.s8 %rd2, 0x80", 2**64 - 128),
        ("cvt.rzi.s32.f32 %r2, 0f4F800000", 2**31 - 1),
        ("cvt.rzi.s32.f32 %r2, 0f7FC00000", 0),
        ("cvt.rmi.f32.f32 %r2, 0fBF000000", 0xBF800000),
        ("cvt.rn.f32.s32 %r2, 16777217", 0x4B800000),
        ("min.f32 %r2, 0f00000000, 0f80000000", 0x80000000),
        ("min.f32 %r2, 0f7FC00000, 0f3F800000", 0x3F800000),
        ("div.rn.f32 %r2, 0f00000000, 0f00000000", 0x7FFFFFFF),
        ("setp.ltu.f32 %p1, 0f7FC00000, 0f00000000; selp.b32 %r2, 1, 2, %p1", 1),
        ("setp.ne.f32 %p1, 0f7FC00000, 0f00000000; selp.b32 %r2, 1, 2, %p1", 2),
        ("mov.b64 {%r3, %r4}, 0x100000002; mov.b64 %rd2, {%r4, %r3}", 0x200000001),
    ],
)
def test_arithmetic(instruction, expected):
    store = "st.global.b64 [%rd1], %rd2;" if "%rd2" in instruction else "st.global.b32 [%rd1], %r2;"
    assert run_ptx(f"{instruction}; {store}") == [expected] * THREADS


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1", lambda thread: thread ^ 1),
        ("shfl.sync.up.b32 %r2, %r0, 2, 0, -1", lambda thread: thread - 2 if thread % 32 >= 2 else thread),
        ("shfl.sync.idx.b32 %r2, %r0, 5, 31, -1", lambda thread: thread // 32 * 32 + 5),
        ("redux.sync.max.u32 %r2, %r0, -1", lambda thread: thread // 32 * 32 + 31),
    ],
)
def test_warp_instructions(instruction, expected):
    assert run_ptx(f"{instruction}; st.global.b32 [%rd1], %r2;") == list(map(expected, range(THREADS)))


def test_threads_diverge_in_a_loop_and_join_at_a_barrier():
    count_to_own_number = """
    mov.b32 %r1, 0; bra $check;
    $done: bar.sync 0; st.global.b32 [%rd1], %r1; ret;
    $check: setp.ge.u32 %p1, %r1, %r0; @%p1 bra $done;
    add.s32 %r1, %r1, 1; bra $check;
    """
    assert run_ptx(count_to_own_number) == list(range(THREADS))


def exchange(partner, barrier):
    return f"""
    shl.b32 %r1, %r0, 2; st.shared.b32 [%r1], %r0; {barrier}
    xor.b32 %r2, %r1, {4 * partner}; ld.shared.b32 %r3, [%r2]; st.global.b32 [%rd1], %r3;
    """


@pytest.mark.parametrize(("partner", "barrier"), [(1, "bar.warp.sync -1;"), (32, "bar.sync 0;")])
def test_a_barrier_orders_an_exchange(partner, barrier):
    assert run_ptx(exchange(partner, barrier)) == [thread ^ partner for thread in range(THREADS)]


def test_equal_stores_do_not_race():
    assert run_ptx("st.global.b32 [%rd0], 7;", blocks=2)[0] == 7


@pytest.mark.parametrize(
    ("body", "blocks", "fault"),
    [
        (exchange(1, ""), 1, "race in shared memory between lanes"),
        (exchange(32, "bar.warp.sync -1;"), 1, "race in shared memory between warps"),
        ("st.global.b32 [%rd0], %r0;", 1, "race in global memory between warps"),
        ("ld.global.b8 %rs1, [%rd1+3]; bar.sync 0; st.global.b32 [%rd1], 1;", 2, "between blocks"),
        ("ld.global.b64 %rd2, [%rd1+8];", 1, "out of bounds in global memory"),
        ("st.global.b8 [%rd1+-1], 0;", 1, "out of bounds in global memory"),
        ("shl.b32 %r1, %r0, 2; st.shared.b32 [%r1+4], %r0;", 1, "out of bounds in shared memory"),
        ("ld.global.b32 %r2, [%rd1+2];", 1, "misaligned"),
        ("setp.eq.u32 %p1, %r0, 0; @%p1 ret; bar.sync 0;", 1, "a hang"),
        ("fma.rn.f32 %r2, %r0, %r0, %r0;", 1, "inexact instruction fma"),
        ("mul.rn.f32x2 %rd2, %rd0, %rd0;", 1, "inexact instruction mul.rn.f32x2"),
    ],
)
def test_faults_in_a_kernel(body, blocks, fault):
    with pytest.raises(GpuFault, match=fault):
        run_ptx(body, blocks)


@contextlib.contextmanager
def caught(fault):
    with pytest.raises(RuntimeError, match=fault):
        yield
    assert machine.faults
    machine.faults.clear()


@pytest.mark.emulated_gpu
class TestPlantedFaults:
    """Each breaks one of our own generated kernels, or our own use of a graph."""

    def step_with_edit(self, monkeypatch, rules, tuning, old, new):
        from simulacrum.backends.triton import generated_kernel

        def edited(text):
            assert old in text
            return ops.load_source(text.replace(old, new))

        monkeypatch.setattr("simulacrum.kernels.gpu.generate.load_source", edited)
        kernel = generated_kernel(Fusion(describe(rules)), 37, {}, tuning)
        env = simulacrum.Env(FusedBackend(kernel, 37, torch.device("cuda", 0), None), 0, None)
        env.reset(seed=0)
        env.step(env.sample_actions())

    def test_a_deleted_barrier(self, monkeypatch):
        barrier = "tl.debug_barrier()  # The observation reads"
        with caught("race in global memory"):
            self.step_with_edit(monkeypatch, Coins, None, barrier, "pass  #")

    def test_a_deleted_store_mask(self, monkeypatch):
        whole_block = "store_column(REWARD_1, "
        with caught("out of bounds in global memory: st.global"):
            self.step_with_edit(
                monkeypatch, "mountain_car", GpuTuning(32, 1, 32, 1), whole_block, "tl.store(REWARD_1 + i, 0.0)  #"
            )

    @pytest.mark.parametrize(
        "wait",
        [
            lambda env, step: step.terminated.any().item(),
            lambda env, step: step.obs[step.terminated],
            lambda env, step: step.reward.cpu(),
            lambda env, step: torch.tensor([1.0], device="cuda"),
            lambda env, step: env.check(),
        ],
    )
    def test_a_host_wait_in_a_capture(self, wait):
        env = simulacrum.make("forager", 4, device="cuda")
        env.reset(seed=0)
        actions = env.sample_actions()
        with caught("the host waits for the GPU during a capture"):
            cuda_graphs.capture([lambda: wait(env, env.step(actions))], env.device)

    def test_a_replay_of_freed_memory(self):
        held = [torch.zeros(3, device="cuda")]
        (graph,) = cuda_graphs.capture([lambda: held[0].add_(1)], held[0].device)
        graph.replay(), graph.replay()
        assert held.pop().tolist() == [2, 2, 2]
        gc.collect()
        with caught("uses freed memory"):
            graph.replay()

    def test_torchs_own_capture_stream_on_a_second_device(self):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            pass
        counter = torch.zeros(1, device="cuda:1")
        with caught("work on cuda:1 is not recorded"), torch.cuda.device(1), torch.cuda.graph(torch.cuda.CUDAGraph()):
            counter.add_(1)

    def test_a_host_tensor_passed_to_a_kernel(self):
        mask = torch.ones(2, 3, dtype=torch.bool, device="cuda")
        out = torch.empty(2, dtype=torch.int64)
        with caught("does not point to memory of cuda:0"):
            simulacrum.kernels.library.legal.first(2, mask=mask, out=out, width=3)

    def test_a_fault_that_was_swallowed_still_fails(self):
        with pytest.raises(GpuFault, match="swallowed"), emulating(), contextlib.suppress(GpuFault):
            machine.fail("swallowed")
        machine.faults.clear()


@pytest.mark.gpu
class TestTensors:
    """These pass on a real card too, which shows that the emulation is faithful."""

    def test_devices_do_not_mix(self):
        on_gpu = torch.ones(2, device="cuda")
        assert (on_gpu + torch.tensor(1.0)).device == torch.device("cuda", 0) and on_gpu.cpu().is_cpu
        with pytest.raises(RuntimeError, match="same device"):
            on_gpu + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            on_gpu.numpy()
        with pytest.raises(RuntimeError, match="generator"):
            torch.rand(2, device="cuda", generator=torch.Generator())

    def test_division_by_a_number_is_a_product_with_its_reciprocal(self):
        x = torch.tensor([3.0])
        assert (x.cuda() / 7).item() == (x * (1 / torch.tensor(7.0))).item() != (x / 7).item()
