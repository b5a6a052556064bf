"""CUDA graphs: replays equal ordinary steps, and whatever would make one stale is refused."""

import gc

import pytest
import torch

import simulacrum
from simulacrum import legal
from simulacrum.envs import registry
from simulacrum.kernels import lanes
from simulacrum.support import cuda_graphs
from simulacrum.tools import timing

from .. import emulated_gpu
from ..games import GeneratedForager
from ..helpers import assert_same, no_host_waits, sized

pytestmark = pytest.mark.gpu
MIXED = ["forager", "mountain_car"]


def captured_step(env):
    """A call that takes CPU actions, replays a captured step with them, and returns its results."""
    actions, out = env.sample_actions(), env.buffers()
    state = env.state_dict()
    env.step(actions, out=out)  # Lane kernels compile at their first call.
    env.load_state_dict(state)
    replay = timing.captured(lambda: env.step(actions, out=out), env.device)
    assert_same(env.state_dict(), state, "a capture steps nothing")

    def step(given):
        actions.copy_(given)
        replay()
        return out.step

    return step


def pair(rules, n, device="cuda", **options):
    env = simulacrum.make(rules, n, device=device, max_steps=3, **options)
    truth = simulacrum.make(rules, n, backend="torch", max_steps=3)
    env.reset(seed=0), truth.reset(seed=0)
    return env, truth


def assert_replays_equal_steps(step, truth, count, when=""):
    for _ in range(count):
        actions = truth.sample_actions()
        assert_same(step(actions), truth.step(actions), when)


@pytest.mark.parametrize(
    ("rules", "backend"),
    [
        *((name, backend) for name in registry.GAMES for backend in ("triton", "torch")),
        (GeneratedForager, "triton"),
        pytest.param(MIXED, "triton", id="mixed-triton"),
        pytest.param(MIXED, "torch", id="mixed-torch"),
    ],
)
def test_replays_stay_valid_after_a_reset_and_a_load(rules, backend, no_first_use_check):
    env, truth = pair(rules, sized(1001, 7), backend=backend)
    saved, step = truth.state_dict(), captured_step(env)
    changes = {
        "a capture": lambda each: None,
        "a reset": lambda each: each.reset(),
        "a seeded reset": lambda each: each.reset(seed=5),
        "a load": lambda each: each.load_state_dict(saved),
    }
    for name, change in changes.items():
        change(env), change(truth)
        gc.collect()
        assert_replays_equal_steps(step, truth, sized(8, 2), f"after {name}")


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_step_runs_on_the_callers_stream_and_never_waits(backend):
    env, truth = pair("forager", 70, backend=backend)
    actions, out = truth.sample_actions(), env.buffers()
    on_gpu = actions.cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), no_host_waits():
        results = [env.step(on_gpu), env.step(on_gpu, out=out)]
    torch.cuda.synchronize()
    assert_same(results, [truth.step(actions), truth.step(actions)])


@pytest.mark.emulated_gpu
def test_a_step_is_one_launch():
    env, _ = pair("forager", 70)
    actions, before = env.sample_actions(), emulated_gpu.machine.launches
    env.step(actions)
    assert emulated_gpu.machine.launches == before + 1


@pytest.mark.parametrize("rules", ["forager", pytest.param(MIXED[::-1], id="mixed")])
def test_a_state_that_needs_a_wider_kernel_is_refused_once_captured(rules):
    env, truth = pair(rules, 6)
    step, state = captured_step(env), env.state_dict()
    rows_of_forager = state.get("env_id", 1)
    with pytest.raises(ValueError, match="a CUDA graph holds that kernel"):
        env.load_state_dict({**state, "t": state["t"] + 500 * rows_of_forager, "episodes": state["episodes"] + 1})
    assert_same(env.state_dict(), state)
    assert_replays_equal_steps(step, truth, 4)


def test_rows_of_a_captured_mixed_batch_cannot_move():
    env, truth = pair(MIXED, 6)
    step = captured_step(env)
    _, other = pair(MIXED, 6, device="cpu")
    other.switch("forager")
    about_to_move = other.state_dict()
    other.step(other.sample_actions())
    for move in (
        lambda: env.switch("forager"),
        lambda: env.load_state_dict(about_to_move),
        lambda: env.load_state_dict(other.state_dict()),
    ):
        with pytest.raises(ValueError, match="a CUDA graph holds them where they are"):
            move()
    assert_replays_equal_steps(step, truth, 4)


def test_a_seeded_reset_cannot_move_rows_back_once_captured():
    env, truth = pair(MIXED, 6)
    for each in (env, truth):
        each.switch("forager", [1])
        each.step(torch.zeros_like(each.sample_actions()))
    step = captured_step(env)
    with pytest.raises(ValueError, match="a CUDA graph holds them where they are"):
        env.reset(seed=0)
    assert_replays_equal_steps(step, truth, 2)


@pytest.mark.emulated_gpu
def test_captures_on_two_devices():
    for device in ("cuda:0", "cuda:1"):
        env, truth = pair("forager", 70, device)
        assert_replays_equal_steps(captured_step(env), truth, 2, device)


@pytest.mark.parametrize("collector_on", [True, False])
def test_garbage_is_collected_before_a_capture_and_not_during_it(collector_on):
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            collected_while_capturing.append(torch.cuda.is_current_stream_capturing())

    def work():
        Cycle()
        litter.extend([] for _ in range(5000))  # Enough to start a collection.
        counter.add_(1)

    collected_while_capturing, litter, counter = [], [], torch.zeros(1, device="cuda")
    gc.enable() if collector_on else gc.disable()
    try:
        Cycle()
        cuda_graphs.capture([work], counter.device)
        assert collected_while_capturing[:1] == [False] and gc.isenabled() == collector_on
    finally:
        gc.enable()
    gc.collect()
    assert collected_while_capturing == [False, False]


def test_a_graph_outlives_the_builds_of_its_lane_kernels():
    mask, out = torch.eye(5, dtype=torch.bool, device="cuda"), torch.zeros(5, dtype=torch.int64, device="cuda")
    legal.first(mask, out=out)
    replay = timing.captured(lambda: legal.first(mask, out=out), mask.device)
    for kernel in vars(simulacrum.kernels.library.legal).values():
        if isinstance(kernel, lanes.LaneKernel):
            kernel._builds.clear()
    legal.to_words(mask)  # Triton itself keeps the latest function of each name.
    gc.collect()
    out.zero_()
    replay()
    assert out.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("call", ["add", "sample", "update_priorities"])
def test_a_replay_buffer_refuses_to_be_captured(call):
    buffer, zeros = simulacrum.ReplayBuffer(9, "cuda", prioritized=True), torch.zeros(3, device="cuda")
    transition, indices = (zeros, zeros, zeros, zeros, zeros.bool(), zeros.bool()), zeros.long()
    buffer.add(*transition)
    arguments = {"add": transition, "sample": (2,), "update_priorities": (indices, zeros)}[call]

    def work():
        zeros.add_(0)
        with pytest.raises(RuntimeError, match=f"{call} cannot be captured"):
            getattr(buffer, call)(*arguments)

    cuda_graphs.capture([work], zeros.device)
    assert len(buffer) == 3
