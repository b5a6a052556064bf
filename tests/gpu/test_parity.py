"""Envs on a GPU give the CPU's bits."""

import gc

import pytest
import torch

import simulacrum
from simulacrum.envs import registry
from simulacrum.kernels.gpu import definition
from simulacrum.support.tensors import leaves

from ..games import USER_GAMES, GeneratedForager
from ..games.coins import Coins
from ..games.float_edges import FloatEdges
from ..helpers import REAL_GPU, assert_same, large, run_python, sized

pytestmark = pytest.mark.gpu
GAMES = [*registry.GAMES, GeneratedForager]
NARROW_GAMES = ["forager", GeneratedForager, "mountain_car", large("cartpole"), large("pendulum")]


def step_both(env, truth, steps):
    """Returns the number of episodes that ended."""
    generator, ended = torch.Generator().manual_seed(steps), 0
    for step in range(steps):
        actions = truth.sample_actions(generator)
        expected = truth.step(actions)
        assert_same(env.step(actions.to(env.device)), expected, f"step {step}")
        ended += int((expected.terminated | expected.truncated).sum())
    assert_same(env.state_dict(), truth.state_dict())
    return ended


def assert_equals_the_cpu(rules, n, steps, backend="triton", device="cuda", **options):
    options["max_steps"] = steps - 2
    env = simulacrum.make(rules, n, device=device, backend=backend, **options)
    truth = simulacrum.make(rules, n, backend="torch" if n < 2000 else "simd", **options)
    assert_same(env.reset(seed=n), truth.reset(seed=n), "reset")
    assert step_both(env, truth, steps) > 0
    mask = torch.arange(n) % 3 == 0
    assert_same(env.reset(mask=mask), truth.reset(mask=mask), "masked reset")
    truth.reset(seed=1)
    env.load_state_dict(truth.state_dict())
    step_both(env, truth, 1)
    return env


@pytest.fixture
def rows_for_a_full_gpu(monkeypatch):
    """From this many rows on, each thread takes several. The emulated GPU is made to count as full much sooner."""
    if not REAL_GPU:
        monkeypatch.setattr(definition, "_WARPS_TO_FILL_A_GPU", 2)
    return definition.WARP * definition._WARPS_TO_FILL_A_GPU


@pytest.mark.parametrize("rules", GAMES)
def test_each_game_with_a_short_last_block(rules):
    assert_equals_the_cpu(rules, sized(1001, 70), steps=sized(100, 12))


@pytest.mark.parametrize("rows_per_thread", [4, 8])
@pytest.mark.parametrize("rules", NARROW_GAMES)
def test_each_shape_of_a_large_batch(rules, rows_per_thread, rows_for_a_full_gpu, no_first_use_check):
    env = assert_equals_the_cpu(rules, rows_per_thread * rows_for_a_full_gpu + 3, steps=sized(12, 5))
    assert env._backend.kernel.tuning.block >= 4 * definition.WARP


@pytest.mark.parametrize("rules", [*registry.GAMES, FloatEdges, Coins, *USER_GAMES])
def test_the_torch_backend(rules):
    assert_equals_the_cpu(rules, sized(1001, 9), steps=sized(60, 4), backend="torch")


def test_floats_that_show_a_fused_or_reordered_operation():
    """Forager's default gains sum exactly in any order."""
    awkward = {"grid": 3, "berries": 9, "gains": (1e8, 0.1, -1e8, 3e-9), "reward_scale": 1 / 3, "step_limit": 70_000}
    assert_equals_the_cpu("forager", sized(1001, 70), steps=sized(60, 8), **awkward)


@pytest.mark.emulated_gpu
@pytest.mark.parametrize("rules", ["forager", "mountain_car", Coins])
def test_a_second_and_older_card_while_the_first_is_current(rules, no_first_use_check):
    env = assert_equals_the_cpu(rules, 70, steps=5, device="cuda:1")
    assert torch.cuda.get_device_capability(env.device) == (7, 5) and torch.cuda.current_device() == 0
    assert env.sample_actions().device == env.device


@pytest.mark.parametrize(
    ("rules", "backend"), [("forager", "torch"), ("forager", "triton"), large(GeneratedForager, "triton")]
)
def test_other_dtypes_and_misaligned_tensors(rules, backend, rows_for_a_full_gpu, no_first_use_check):
    n = 8 * rows_for_a_full_gpu + 1
    env, truth = simulacrum.make(rules, n, device="cuda", backend=backend), simulacrum.make(rules, n)
    env.reset(seed=0), truth.reset(seed=0)
    stores = [x.new_zeros((3, *x.shape)) for x in leaves(env.buffers().step).values()]
    for dtype in (torch.int64, torch.uint8):
        actions = truth.sample_actions()
        assert_same(env.step(actions.to(env.device)), truth.step(actions), "aligned")
        shifted = torch.cat([actions[:1], actions]).to(env.device, dtype)[1:]
        assert_same(env.step(shifted, out=[x[1] for x in stores]), truth.step(actions), f"{dtype} actions")
    assert not any(x[0].any() or x[2].any() for x in stores), "a step wrote outside its buffers"


@pytest.mark.real_gpu
def test_an_observation_beyond_int32():
    """One test for both kernels, so that two workers never need the memory at once."""
    n = 2**31 // 5 + 2**20 + 7
    if torch.cuda.mem_get_info()[0] < 140 * n:
        pytest.skip("it needs 60 GB of free GPU memory")
    for rules in ("forager", GeneratedForager):
        assert_last_rows_equal_the_cpus(rules, n, last=9)
        gc.collect()
    torch.cuda.empty_cache()


def assert_last_rows_equal_the_cpus(rules, n, last):
    env = simulacrum.make(rules, n, device="cuda", backend="triton", max_steps=2)
    truth = simulacrum.make(rules, last, first_row=n - last, max_steps=2)
    env.reset(seed=0), truth.reset(seed=0)
    actions, out = torch.ones(n, dtype=torch.int64, device="cuda"), env.buffers()
    for step in range(3):
        tail = {name: x[-last:] for name, x in leaves(env.step(actions, out=out)).items()}
        assert_same(tail, leaves(truth.step(actions[:last].cpu())), f"step {step}")


def test_validate_covers_the_gpu():
    report = simulacrum.validate("mountain_car", steps=5, num_envs=3, only=["backends", "resume"])
    assert "triton on cuda:0" in report.passed["backends"] and "torch on cuda:0" in report.passed["backends"]


def test_tritons_interpreter_still_runs_on_the_cpu():
    script = """
import pytest, torch, simulacrum
from tests.helpers import assert_same
env, truth = (simulacrum.make("mountain_car", 3, backend=name, max_steps=1) for name in ("triton", "torch"))
assert_same(env.reset(seed=0), truth.reset(seed=0))
actions = truth.sample_actions()
assert_same(env.step(actions), truth.step(actions))
pytest.raises(ValueError, env.step, actions + 9).match("No row was stepped")
print(env)
"""
    assert "on cpu, backend 'triton'" in run_python("-c", script, TRITON_INTERPRET="1").stdout
