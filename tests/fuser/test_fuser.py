"""Whole games and idioms that must fuse, and equal their torch rules."""

import math

import pytest
import torch
from gymnasium import spaces
from torch.nn import functional as F

import simulacrum
from simulacrum import BatchedEnv, rng
from simulacrum.backends.fused import Fusion
from simulacrum.backends.simd import SimdKernel
from simulacrum.fuser.ir.nodes import INT64, Cell
from simulacrum.kernels import cpu
from simulacrum.kernels.gpu import generate
from simulacrum.runtime.factory import describe
from simulacrum.support.tensors import leaves

from .. import random_programs
from ..games import USER_GAMES
from ..games.coins import Coins
from ..games.float_edges import FloatEdges
from ..helpers import (
    TRITON,
    assert_matches_torch,
    assert_same,
    large,
    make,
    on_fused_backends,
    play,
    random_actions,
    sized,
)

FUSED = ["simd", TRITON]


def game(step, observe=lambda self: self.x, fields=("x",), shape=(3,), dtype=torch.int64, span=5, **members):
    """Rules whose fields start as small random integers. `step` returns the reward."""

    def reset(self, mask):
        for slot, name in enumerate(fields):
            index = torch.arange(math.prod(shape), device=self.device)
            drawn = rng.draw_randint_torch(self.keys[:, None], 0, slot, span, index).view(-1, *shape).to(dtype)
            setattr(self, name, torch.where(mask.view(-1, *[1] * len(shape)), drawn, getattr(self, name, drawn)))

    hooks = {
        "action_space": spaces.Discrete(3),
        "max_steps": 3,
        "_reset_instances": reset,
        "_step_impl": lambda self, actions: (step(self, actions), self.t < 0),
        "observe": observe,
        "state_tensors": lambda self: {name: getattr(self, name) for name in fields},
    }
    return type("Game", (BatchedEnv,), hooks | members)


def rows(self):
    return torch.arange(self.n, device=self.device)


def swap(self, actions):
    self.x, self.y = self.y, self.x
    self.x[:, 0] += actions
    return self.y


def alias(self, actions):
    self.x += 1
    self.y = self.x
    return actions.add_(1)


def by_nonzero(self, actions):
    chosen = (actions == 1).nonzero().squeeze(1)
    self.x[chosen, 1] = self.x[chosen, 0] * 2
    self.x[torch.where(self.x == 4)] = 0
    return self.x


def index_valid_only_where_picked(self, actions):
    picked, reward = self.x[:, 0] < 3, torch.zeros(self.n, device=self.device)
    reward[picked] = torch.tensor([0.5, 1.5, 2.5], device=self.device)[self.x[picked, 0]]
    return reward


def into_scratch(self):
    if not hasattr(self, "scratch"):
        self.scratch = torch.ones(self.n, 4, device=self.device)
    self.scratch[:, :3] = self.x
    return self.scratch


def life(self, actions):
    around = sum(self.x.roll((down, across), (1, 2)) for down in (-1, 0, 1) for across in (-1, 0, 1))
    self.x = ((around == 3) | ((around == 4) & (self.x == 1))).long()
    return self.x.sum((1, 2))


def flood(self, actions):
    wet = torch.zeros_like(self.x, dtype=torch.float32)
    wet[rows(self), actions, actions] = 1
    for _ in range(8):
        wet = F.max_pool2d(wet[:, None], 3, 1, 1)[:, 0] * (self.x > 0)
    return wet[:, 5, 5] + wet.flatten(1).amax(1)


def nth_free_cell(self, actions):
    free = (self.x == 0).flatten(1)
    cell = (free.cumsum(1) > self.t[:, None] + actions[:, None]).byte().argmax(1)
    self.x.view(self.n, -1).scatter_(1, cell[:, None], 4)
    return free.cumsum(1)[:, -2]


def draws(self, actions):
    weights = torch.tensor([0.2, 0.0, 0.5], device=self.device) + self.x * (self.x > 3)
    self.x = (
        rng.draw_permutation_torch(self.keys, self.t, 7, 3)
        + rng.draw_categorical_torch(self.keys, self.t, 8, weights)[:, None]
    )
    return rng.draw_normal_torch(self.keys, self.t, 9) + rng.draw_randint_torch(self.keys, self.t, 6, actions + 1)


def small_products(self, actions):
    x = self.x.float() / 3
    mixed = torch.einsum("nij,nkj->nik", x, x) + F.linear(x, x.new_tensor([[0.1, 0.2, 0.7]] * 3), x.new_ones(3))
    return torch.cdist(mixed, x).flatten(1) @ x.new_full((9,), 0.3) + torch.linalg.cross(x[:, 0], mixed[:, 1]).std(1)


def channels_last(self):
    planes = torch.stack([self.x == 1, self.x == 2, self.x > 2], -1).flatten(1).to(torch.uint8)
    return torch.cat([self.t[:, None].byte(), planes, self.x[:, 0, :3].byte()], 1)


def first_episode_only(self, mask):
    if not hasattr(self, "x"):
        self.x = rng.draw_randint_torch(self.seeds, 0, 0, 100)[:, None]


BOARD = {"shape": (9, 11)}
IDIOMS = {
    "swap": game(swap, fields="xy"),
    "alias": game(alias, fields="xy", observe=lambda self: self.y),
    "nonzero": game(by_nonzero),
    "index valid only where picked": game(index_valid_only_where_picked),
    "scratch buffer": game(lambda self, actions: actions, into_scratch),
    "batch axis last": game(lambda self, actions: (self.x.T * actions).sum(0)),
    "flattened batch": game(lambda self, actions: (self.x.reshape(-1) * 2).view(self.n, 3)),
    "life": game(life, span=2, **BOARD),
    "flood fill": game(flood, **BOARD),
    "nth free cell": game(nth_free_cell, **BOARD),
    "channels last": game(lambda self, actions: actions, channels_last, **BOARD),
    "draws": game(draws),
    "small products": game(small_products, shape=(3, 3)),
    "negative floor division": game(
        lambda self, a: torch.stack([(self.x - 4) // (a * 2 - 3)[:, None], (self.x - 2.5) % -1.5], 1)
    ),
    "state that outlives episodes": game(lambda self, actions: self.x.add_(1), _reset_instances=first_episode_only),
    "noisy observation": game(
        lambda self, actions: actions, lambda self: rng.draw_uniform32_torch(self.keys, self.t, 3)
    ),
    "one action for each of many agents": game(
        lambda self, a: a.flip(1), action_space=spaces.MultiDiscrete([[2, 9, 400]] * 3)
    ),
    "unbounded float64 actions": game(
        lambda self, a: a.tanh(), action_space=spaces.Box(-math.inf, math.inf, (2,), "float64")
    ),
}


@pytest.mark.parametrize(("name", "backend"), on_fused_backends(IDIOMS, slow_to_compile=["flood fill"]))
def test_idioms(name, backend, no_first_use_check):
    assert_matches_torch(IDIOMS[name], backend, n=19, steps=4)


@pytest.mark.parametrize("backend", FUSED)
def test_float_edges(backend, no_first_use_check):
    assert_matches_torch(FloatEdges, backend, n=250, steps=2)


@pytest.mark.parametrize("rules", [Coins, *USER_GAMES], ids=lambda rules: rules.__name__)
def test_whole_games_on_simd(rules):
    assert_matches_torch(rules, "simd", steps=40, max_steps=25)


@pytest.mark.gpu
@pytest.mark.parametrize("rules", [Coins, *map(large, USER_GAMES)], ids=lambda rules: rules.__name__)
def test_whole_games_on_triton(rules, no_first_use_check):
    assert_matches_torch(rules, "triton", n=37, steps=sized(40, 6), max_steps=sized(25, 4))


@pytest.mark.parametrize(("seed", "backend"), on_fused_backends(range(12), slow_to_compile=range(3, 12)))
def test_random_programs(seed, backend):
    random_programs.check(seed, [backend])


@pytest.mark.parametrize("rules", ["forager", Coins, IDIOMS["draws"]], ids=["forager", "coins", "draws"])
def test_builds_for_avx512_without_fusing_floats(rules):
    kernel = SimdKernel(Fusion(describe(rules)), {}, machine=cpu.Machine.level("avx512"))
    assembly = cpu.compile_object(kernel.source, kernel.machine, assembly=True)
    assert "zmm" in assembly and "vfmadd" not in assembly and "vrcp" not in assembly


def test_rows_outside_a_mask_raise_nothing_after_a_change_of_dtype():
    """Our `sin` reads a float's bits. The rows that were not picked would divide by zero."""

    def step(self, actions):
        picked, result = actions > 0, torch.zeros_like(actions)
        result[picked] = 100 // (9 * actions.float()[picked].sin()).long()
        return result

    assert_matches_torch(game(step), "simd", n=19, steps=4)


def test_ranges_are_inferred():
    def step(self, actions):
        moved = self.x + actions - 1
        self.x = torch.where((moved >= 0) & (moved < 300), moved, self.x)
        self.y = (self.y + actions) % 7
        self.z = self.z + actions
        return actions

    limits = (
        Fusion(describe(game(step, fields="xyz", shape=(), max_steps=1000))).plan(generate.TARGET, {}).layout.limits
    )
    assert [limits[Cell(name, 0)] for name in "xyzt"] == [(0, 299), (0, 6), INT64, (0, 999)]


def test_a_large_grid_costs_no_more_operations():
    small, large = (Fusion(describe(Coins, side=side)).plan(generate.TARGET, {}) for side in (20, 100))
    assert small.operations == large.operations < 100
    assert large.layout.bytes_per_row < 100 * 100 + 40


def test_users_names_stay_names_in_generated_source():
    name = 'x"\nimport os  # é'
    rules = game(lambda self, actions: actions, lambda self: {name: getattr(self, name)}, fields=(name,))
    plan = Fusion(describe(rules)).plan(generate.TARGET, {})
    source = generate.generate(plan, generate.default_tuning(plan, 1)).source
    compile(source, "kernel", "exec")
    assert "import os" not in source and "import_os" in source


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda self, a: torch.where(self.t < 0, self.x[rows(self), a + self.t], 0), IndexError),
        (lambda self, a: self.x.gather(1, (a - self.t)[:, None]), (IndexError, RuntimeError)),
        (lambda self, a: self.x.index_put_((rows(self), a * 10**12 * self.t), a), IndexError),
        (lambda self, a: 5 // (1 - self.t * (a == 2)), (ZeroDivisionError, RuntimeError)),
    ],
)
def test_faults_are_errors_on_every_backend(backend, step, error):
    env = make(game(step), 35, backend)
    env.reset(seed=0)
    actions = torch.ones(35, dtype=torch.int64, device=env.device)
    env.step(actions), env.check()
    actions[33], actions[34] = 0, 2
    with pytest.raises(error, match=None if backend == "torch" else r"test_fuser.py:\d+: .* \(row \d+\)"):
        env.step(actions), env.check()


def test_unchosen_nan_changes_nothing(backend):
    env = make(game(lambda self, a: torch.where(a >= 0, 1.0, (a - a) / (a - a))), 3, backend)
    env.reset(seed=0)
    assert env.step(env.sample_actions()).reward.tolist() == [1, 1, 1]


def test_stock_calls_mean_simulacrum_math(backend):
    def step(self, a):
        x = a[:, 0]
        return torch.stack(
            [x.sin(), torch.exp(x), x.abs().sqrt(), 3.0 / x, x / 7, a.sum(1), (x * 1e30).int().float()], 1
        )

    env, exact = make(game(step, action_space=spaces.Box(-9, 9, (6,))), 30, backend), simulacrum.math
    env.reset(seed=0)
    (actions,) = random_actions(env, 1)
    expected = [
        [exact.sin(x), exact.exp(x), exact.sqrt(abs(x)), 3 / x, x / 7, exact.sum([x, *rest]), math.copysign(2**31, x)]
        for x, *rest in actions.numpy()
    ]
    assert_same(play(env, [actions])[0].reward, torch.tensor(expected, dtype=torch.float32))


class TestContinuousActions:
    RULES = game(lambda self, actions: actions, action_space=spaces.Box(-1, 2, (2,)))

    def test_are_clipped(self, backend):
        env = make(self.RULES, 2, backend)
        env.reset(seed=0)
        actions = torch.tensor([[-5, 0.5], [1e300, -0.0]], dtype=torch.float64, device=env.device, requires_grad=True)
        reward = env.step(actions).reward
        assert_same(reward, torch.tensor([[-1, 0.5], [2, -0.0]]))
        assert not reward.requires_grad

    @pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
    def test_must_be_finite(self, backend, value):
        env = make(self.RULES, 40, backend)
        env.reset(seed=0)
        actions = torch.zeros(40, 2, device=env.device)
        actions[37, 1] = value
        with pytest.raises(ValueError, match=f"row 37: {value} is not finite"):
            env.step(actions), env.check()
        assert env.state_dict()["t"][37] == 0
        with pytest.raises(TypeError, match="floating"):
            env.step(actions.long())


@pytest.mark.large  # It needs 7 GB.
def test_beyond_two_to_the_31_elements():
    cells, last = 2**13, 40

    def reset(self, mask):
        start = rng.draw_randint_torch(self.keys, 0, 0, 100).to(torch.int8)[:, None].expand(-1, cells)
        self.x = torch.where(mask[:, None], start, getattr(self, "x", start))

    def step(self, actions):
        self.x[rows(self), -1 - actions] = 111
        return self.x[:, 0]

    rules, n = game(step, _reset_instances=reset, max_steps=2), 2**31 // cells + last + 3
    env, tail = make(rules, n, "simd"), make(rules, last, "torch", first_row=n - last)
    assert_same(env.reset(seed=0)[0][-last:], tail.reset(seed=0)[0])
    actions, out = torch.arange(n) % 3, env.buffers()
    for _ in range(3):
        got = {name: x[-last:] for name, x in leaves(env.step(actions, out=out)).items()}
        assert_same(got, leaves(tail.step(actions[-last:])))
