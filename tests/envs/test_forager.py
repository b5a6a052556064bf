import hashlib

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import simulacrum
from simulacrum.backends.fused import FusedBackend, Fusion
from simulacrum.kernels import cpu
from simulacrum.reference.forager import ForagerReference
from simulacrum.runtime.factory import describe

from ..helpers import DEVICE_OF, TRITON, assert_same, make, on_fused_backends, play, random_actions, reference_run
from ..ported_forager import PortedForager

# Three instances of Orbitope/simulacrum's scalar forager, each with two episode ends.
KNOWN_SEEDS = torch.tensor([1, 1164115433906158532, 7002664860023442459])
KNOWN_ACTIONS = (
    "3231111222222100111110012212122332333033",
    "3322223333301003301111000011222222200033",
    "3333221233112111011222222221110003111110",
)
KNOWN_DIGEST = "ecf0c2ec13f8df580b7682411f0259ffc5b31bfbb1bfa078615184f77aa4264e"

SETTINGS = {
    "crowded": dict(grid=2, berries=7, gains=(1e8, 0.1, -1e8, 3e-9, 0.7), start_energy=5e8, step_limit=5),
    "three words": dict(grid=300, berries=9, step_limit=70_000, step_cost=0.3, gust_chance=0.9),
    "one of each": dict(grid=3, berries=1, gains=(0.5,), step_limit=1, gust_chance=1),
    "no gusts": dict(grid=5, gust_chance=0, reward_scale=-1 / 3, reward_step=-0.0, step_limit=4, step_cost=-1e-40),
    "truncated": dict(max_steps=3),
    "both limits": dict(max_steps=4, step_limit=4),
    "huge grid": dict(grid=2**31, berries=2, step_limit=2**31, step_cost=0.4),
    "many berries": dict(grid=3, berries=35, step_limit=4),
}


def digest(steps):
    parts = (part for step in steps for part in (step.obs, step.reward, step.terminated, step.info["final_obs"]))
    return hashlib.sha256(b"".join(part.cpu().numpy().tobytes() for part in parts)).hexdigest()


def known_actions():
    return list(torch.tensor([list(map(int, text)) for text in KNOWN_ACTIONS]).T)


def triton_env(n, tuning, generated=False):
    from simulacrum.backends import triton
    from simulacrum.kernels.gpu.definition import GpuTuning

    game = describe("forager")
    if generated:
        kernel = triton.generated_kernel(Fusion(game), n, {}, GpuTuning(*tuning))
    else:
        kernel = triton.hand_written_kernel(game, n, GpuTuning(*tuning))
    device = simulacrum.runtime.factory.resolve_device(DEVICE_OF["triton"])
    return simulacrum.Env(FusedBackend(kernel, n, device, None), 0, None)


def assert_matches_reference(env, steps, **params):
    seeds = torch.arange(env.num_envs) * 0x1234_5678_9ABC_DEF - 5
    actions = random_actions(env, steps)
    first, expected = reference_run(ForagerReference, seeds, actions, **params)
    assert_same(env.reset(seed=seeds)[0], first)
    assert_same(play(env, actions), expected)
    assert any((step.terminated | step.truncated).any() for step in expected)


def test_reference_gives_the_known_answer():
    assert digest(reference_run(ForagerReference, KNOWN_SEEDS, known_actions())[1]) == KNOWN_DIGEST


def test_backends_give_the_known_answer(backend):
    env = make("forager", 3, backend)
    env.reset(seed=KNOWN_SEEDS)
    assert digest(play(env, known_actions())) == KNOWN_DIGEST


@pytest.mark.parametrize("level", ["native", "avx512", "avx2", "baseline"])
def test_simd_at_each_instruction_set(level, monkeypatch):
    monkeypatch.setenv("SIMULACRUM_CPU", level)
    try:
        cpu.Machine.host()
    except ValueError as error:
        pytest.skip(str(error))
    assert_matches_reference(make("forager", 70, "simd"), 100)
    assert_matches_reference(make("forager", 33, "simd", **SETTINGS["crowded"]), 12, **SETTINGS["crowded"])


@pytest.mark.parametrize("runner", ["reference", "torch", "simd", "ported", TRITON])
def test_recorded_run(runner, vectors):
    recorded = {name: torch.from_numpy(array) for name, array in np.load(vectors / "forager.npz").items()}
    seeds, actions = recorded["seeds"], list(recorded["actions"])
    if runner == "reference":
        first, steps = reference_run(ForagerReference, seeds, actions)
    else:
        if runner == "ported":
            env = make(PortedForager, len(seeds), "simd", action_space=Discrete(4))
        else:
            env = triton_env(len(seeds), (128, 1, 32, 8)) if runner == "triton" else make("forager", len(seeds), runner)
        first, state = env.reset(seed=seeds)[0], env.state_dict()
        assert_same(
            [state["berries"], state["kinds"]],
            [recorded["first_berries"].long(), recorded["first_kinds"].long()],
        )
        steps = play(env, actions)
    assert_same(first, recorded["first_obs"])
    for t, step in enumerate(steps):
        expected = [recorded[name][t] for name in ("obs", "reward", "terminated", "final_obs")]
        assert_same([step.obs, step.reward, step.terminated, step.info["final_obs"]], expected, f"step {t}")
        assert not step.truncated.any()


@pytest.mark.parametrize("n", [1, 31, 32, 33])
def test_batch_sizes(backend, n):
    assert_matches_reference(make("forager", n, backend, step_limit=3), 7, step_limit=3)


@pytest.mark.parametrize("n", [2047, 2049])
def test_simd_either_side_of_a_tile(n):
    assert_matches_reference(make("forager", n, "simd", step_limit=3), 4, step_limit=3)


@pytest.mark.gpu
@pytest.mark.parametrize("generated", [False, True])
@pytest.mark.parametrize(("n", "tuning"), [(255, (256, 1, 32, 8)), (257, (256, 1, 32, 8)), (129, (128, 1, 32, 4))])
def test_triton_either_side_of_a_block(n, tuning, generated):
    env, eager = triton_env(n, tuning, generated), make("forager", n, "torch")
    eager.reset(seed=3)
    state = eager.state_dict()
    state["t"] = 79 - torch.arange(n) % 3  # More rows finish together than one round of the reset takes.
    actions = random_actions(eager, 3)
    for each in (env, eager):
        each.load_state_dict(state)
    assert_same(play(env, actions), play(eager, actions))
    assert_same(env.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "torch") for name in SETTINGS), *on_fused_backends(SETTINGS, slow_to_compile=["many berries"])],
)
def test_other_settings(name, backend, no_first_use_check):
    assert_matches_reference(make("forager", 29, backend, **SETTINGS[name]), 8, **SETTINGS[name])


def test_the_crowded_gains_do_depend_on_their_order():
    settings = SETTINGS["crowded"]
    reference, differs = ForagerReference(**settings), 0
    for seed in range(29):
        before = reference.to_json(reference.reset(seed))
        after = reference.to_json(reference.step(0)[0])
        eaten = [
            float(np.float32(settings["gains"][kind]))
            for kind, left in zip(before["kinds"], after["alive"], strict=True)
            if not left
        ]
        differs += simulacrum.math.sum(eaten) != simulacrum.math.sum(eaten[::-1])
    assert differs


def test_a_ported_class_runs_unchanged(backend):
    env = make(PortedForager, 3, backend, action_space=Discrete(4))
    env.reset(seed=KNOWN_SEEDS)
    assert digest(play(env, known_actions())) == KNOWN_DIGEST


@pytest.mark.parametrize("backend", ["simd", TRITON])
def test_an_instance_takes_at_most_64_bytes(backend):
    launcher = make("forager", 4096, backend)._backend.launcher
    held = [x for value in vars(launcher).values() for x in (value if isinstance(value, tuple | list) else [value])]
    tensors = {x.data_ptr(): x for x in (*held, *launcher.memory.tensors.values()) if torch.is_tensor(x)}
    assert 32 < sum(tensor.nbytes for tensor in tensors.values()) / 4096 <= 64


def test_a_ported_class_is_packed_with_no_annotation():
    env = make(PortedForager, 1, "simd", action_space=Discrete(4))
    assert env._backend.kernel.layout.bytes_per_row <= 40


@pytest.mark.parametrize("name", ["crowded", "no gusts", "truncated"])
def test_invariants_hold(name):
    env = make("forager", 64, "torch", debug=True, **SETTINGS[name])
    env.reset(seed=0)
    assert len(simulacrum.envs.forager.Forager.invariants()) == 6
    assert any(step.terminated.any() or step.truncated.any() for step in play(env, random_actions(env, 20)))


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (dict(grid=1), ValueError, "grid must be at least 2"),
        (dict(grid=8.0), TypeError, "grid must be an integer"),
        (dict(berries=0), ValueError, "berries must be at least 1"),
        (dict(berries=10**9), ValueError, "berries must be at most 256"),
        (dict(gains=()), ValueError, "gains must list"),
        (dict(gains=(1e300,)), ValueError, "gains must be finite as a float32"),
        (dict(gust_chance=1.5), ValueError, "gust_chance must be from 0 to 1"),
        (dict(step_cost=float("nan")), ValueError, "step_cost must be finite"),
        (dict(step_limit=0), ValueError, "step_limit must be at least 1"),
        (dict(gird=9), TypeError, "no parameter 'gird'; it has: berries"),
    ],
)
def test_bad_settings(params, error, message):
    with pytest.raises(error, match=message):
        simulacrum.make("forager", 4, **params)
