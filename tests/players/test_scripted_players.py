"""Scripted players and action contexts give the same results once they are fused."""

import gc
import random
import weakref

import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum import BatchedEnv, rng
from simulacrum.players import fusing

from ..helpers import DEVICE_OF, assert_same, on_fused_backends


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(fusing, "FUSE_AFTER", 0)


def is_fused(env, name):
    return (env._guide._context if name == "context" else env._guide._players[name]).fused is not None


def answer(env, name, seeds):
    return env.legal_actions() if name == "context" else env.scripted_actions(name, seeds=seeds)


class Dials(BatchedEnv):
    action_space = spaces.Box(-1e9, 1e9, (2,))
    pure_players = True
    calls = 0

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.table = torch.tensor([3.0, -0.0, 0.25, 7.5, -2.0], device=self.device)

    def _reset_instances(self, mask):
        pass

    def _step_impl(self, actions):
        return actions[:, 0], self.t > 5

    def observe(self):
        bits = rng.draw_bits_torch(self.keys[:, None], self.t[:, None], 0, torch.arange(70, device=self.device))
        return {"x": (bits[:, :2] % 1000).float() / 37 - 9, "bytes": bits.to(torch.uint8), "on": bits[:, 3] > 0}

    def state_tensors(self):
        return {}

    def scripted_policies(self):
        def counting(obs):
            self.calls += 1
            return obs["x"] + self.calls // 1000

        def mixed(obs, seeds):
            picked = self.table[obs["bytes"][:, 62:66].long().sum(1) % 5] * rng.draw_uniform_torch(seeds, 0, 0)
            return torch.where(obs["on"][:, None], torch.sin(obs["x"]) / 3 + obs["x"] % 1.5, picked[:, None])

        return {
            "mixed": mixed,
            "torch draws": lambda obs: obs["x"] + torch.rand_like(obs["x"]),
            "python draws": lambda obs: obs["x"] + random.random(),
            "rare draws": lambda obs: obs["x"] + (random.random() < 1e-9),
            "across rows": lambda obs: obs["x"] - obs["x"].amax(0),
            "branching": lambda obs: obs["x"] if obs["on"].any() else -obs["x"],
            "counting": counting,
            "may raise": lambda obs: self.table[(obs["bytes"][:, :2].long() % 4 + (obs["x"] > 99) * 9)],
            "numpy": lambda obs: torch.from_numpy(obs["x"].numpy() * 2),
        }


CASES = {
    "connect_four": ("connect_four", {}, ["first", "centre", "greedy", "context"]),
    "leduc": ("leduc", {}, ["raiser", "value", "context"]),
    "brigade": ("bucket_brigade", {"prob_house_catches_fire": 0.2}, ["liar", "specialist", "dispatch"]),
    "one agent": ("bucket_brigade", {"single_agent": True, "num_agents": 3, "num_houses": 2}, ["firefighter"]),
    "dials": (Dials, {}, ["mixed"]),
}


@pytest.mark.parametrize(("case", "target"), on_fused_backends(CASES, slow_to_compile=["brigade"]))
def test_fused_hooks_equal_torch(case, target, at_once):
    rules, options, names = CASES[case]
    device, generator = DEVICE_OF[target], torch.Generator().manual_seed(0)
    fused, eager = (
        simulacrum.make(rules, 67, device=device, **options),
        simulacrum.make(rules, 67, backend="torch", **options),
    )
    fused.reset(seed=2), eager.reset(seed=2)
    for step in range(24):
        seeds = torch.randint(-(2**63), 2**63 - 1, (67,), generator=generator)
        for name in names if target == "simd" or step % 6 == 0 else ():
            got = answer(fused, name, seeds.to(device))
            assert_same(got, answer(eager, name, seeds), name)
            assert is_fused(fused, name) and not is_fused(eager, name)
        actions = eager.sample_actions(generator)
        fused.step(actions.to(device)), eager.step(actions)


def test_a_hook_is_fused_only_once_it_is_much_used():
    small, large = (simulacrum.make("leduc", n) for n in (3, fusing.FUSE_AFTER))
    for env in (small, large):
        env.reset(seed=0), env.scripted_actions("value")
    assert is_fused(large, "value") and not is_fused(small, "value")
    for _ in range(300):
        small.scripted_actions("value")
    assert is_fused(small, "value")


@pytest.mark.parametrize("name", list(Dials(1).scripted_policies())[1:])
def test_what_cannot_be_fused_goes_on_in_torch(name, at_once):
    results = []
    for backend in ("simd", "torch"):
        env = simulacrum.make(Dials, 9, backend=backend)
        env.reset(seed=0), torch.manual_seed(0), random.seed(0)
        results.append([env.scripted_actions(name) for _ in range(3)])
        assert not is_fused(env, name)
    assert_same(*results)


def test_without_its_own_promise_a_player_follows_the_outside_and_sees_every_row(at_once):
    class Outward(Dials):
        def scripted_policies(self):
            return {"shifted": lambda obs: obs["x"] + shift, "counts": lambda obs: obs["x"] * 0 + len(obs["x"])}

    env = simulacrum.make(Outward, 8200)
    obs, _ = env.reset(seed=0)
    for shift in (1.0, 2.0):
        assert_same(env.scripted_actions("shifted"), obs["x"] + shift)
    assert (env.scripted_actions("counts") == 8200).all()


class Lazy(Dials):
    pure_players = True

    def _reset_instances(self, mask):
        if not hasattr(self, "offsets"):
            self.offsets, self.age = torch.tensor([1.0, 2.0]), self.t.clone()

    def state_tensors(self):
        return {"age": self.age}

    def scripted_policies(self):
        return {"table": lambda obs: self.offsets + torch.zeros_like(self.age)[:, None] + self.t.new_zeros(2)}


@pytest.mark.parametrize("backend", ["simd", "torch"])
def test_players_have_the_tables_of_the_first_reset(backend, at_once):
    env = simulacrum.make(Lazy, 3, backend=backend)
    env.reset(seed=0)
    assert env.scripted_actions("table").tolist() == [[1, 2]] * 3 and is_fused(env, "table") == (backend == "simd")


@pytest.mark.parametrize("field", ["age", "t", "keys"])
def test_a_player_that_reads_state_is_refused(field, at_once):
    class Peeking(Lazy):
        def scripted_policies(self):
            return {"peek": lambda obs: obs["x"] * (getattr(self, field) > 0)[:, None], "flat": lambda obs: obs["on"]}

    env = simulacrum.make(Peeking, 3)
    env.reset(seed=0)
    with pytest.raises(RuntimeError, match=f"reads self.{field}, which is state"):
        env.scripted_actions("peek")
    with pytest.raises(TypeError, match="the player 'flat' gave unfit actions"):
        env.scripted_actions("flat")


def test_a_kernel_that_differs_is_not_used(at_once, monkeypatch):
    right = fusing._FusedFunction.__call__
    monkeypatch.setattr(fusing._FusedFunction, "__call__", lambda *given: right(*given) ^ 1)
    env = simulacrum.make("connect_four", 5)
    env.reset(seed=0)
    with pytest.warns(UserWarning, match="stays unfused.*row 0: got 2, expected 3"):
        assert env.scripted_actions("centre").tolist() == [3] * 5
    assert env.scripted_actions("centre").tolist() == [3] * 5


class Priced(BatchedEnv):
    action_space = spaces.Discrete(2)
    pure_players = True

    def __init__(self, n, shape=(2, 1), **base):
        super().__init__(n, **base)
        self.price, self.favourite, self.shape = self.t.new_tensor(5), self.t.clone(), shape

    def _reset_instances(self, mask):
        pass

    def _step_impl(self, actions):
        return (actions * self.price).float(), self.t > 5

    def observe(self):
        return self.t[:, None].float()

    def state_tensors(self):
        return {}

    def tunable_tensors(self):
        return {"price": self.price, "favourite": self.favourite}

    def legal_mask(self):
        return (self.t >= 0)[:, None].expand(-1, 2)

    def action_context(self, obs):
        return self.price.expand(self.n, *self.shape)

    def scripted_policies(self):
        held = self.favourite
        return {"loyal": lambda obs: self.favourite, "holding": lambda obs: held}


@pytest.mark.parametrize("backend", ["simd", "torch"])
def test_hooks_see_tuned_values(backend, at_once):
    n = 8192 + 5  # More than torch takes at once.
    env, favourite = simulacrum.make(Priced, n, backend=backend), torch.arange(n) % 3 % 2
    env.reset(seed=0)
    assert env.legal_actions().context[:2].tolist() == [[0, 5], [1, 5]]
    env.tune(price=8, favourite=favourite)
    assert env.legal_actions().context[-2:].tolist() == [[0, 8], [1, 8]]
    assert_same([env.scripted_actions(name) for name in ("loyal", "holding")], [favourite] * 2)


def test_what_a_kernel_would_read_is_checked():
    env = simulacrum.make(Priced, 4, shape=(1, 3))
    obs, info = env.reset(seed=0)
    with pytest.raises(
        TypeError, match=r"action_context\(obs\) must give integers \[N, 2, columns\], got .*\[4, 1, 3\]"
    ):
        env.legal_actions()
    for wrong in (obs[:3], obs.double(), None):
        with pytest.raises(ValueError, match=r"seen must have this env's obs, float32\[N, 1\]"):
            env.scripted_actions("loyal", seen=(wrong, info))


def test_players_do_not_keep_an_env_alive():
    gc.disable()
    try:
        env = simulacrum.make("leduc", 4, backend="simd")
        env.reset(seed=0), env.scripted_actions("value")
        memory = weakref.ref(env._backend.launcher.memory)
        del env
        assert memory() is None
    finally:
        gc.enable()
