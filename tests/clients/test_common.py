"""What the clients share, and the games and checks that their tests share."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum import BatchedEnv, rng
from simulacrum.clients import holding
from simulacrum.clients.host import Host
from simulacrum.runtime import factory

from ..helpers import assert_same, run_python


class Drift(BatchedEnv):
    """A dict observation, continuous actions, float64 rewards, extras, tunables, and a field that outlives resets."""

    action_space = spaces.Box(-1, 1, (2,))
    max_steps = 6

    def __init__(self, n, *, wall=1.0, **base):
        super().__init__(n, **base)
        self.wall, self.pos, self.age = wall, torch.zeros(n, 2, device=self.device), self.t.clone()
        self.push, self.prize = torch.ones(n, device=self.device), torch.tensor(0.1, device=self.device)

    def _reset_instances(self, mask):
        drawn = rng.draw_uniform32_torch(self.keys[:, None], 0, 0, torch.arange(2, device=self.device)) - 0.5
        self.pos = torch.where(mask[:, None], drawn, self.pos)

    def _step_impl(self, actions):
        self.pos, self.age = self.pos + actions * self.push[:, None] / 2, self.age + 1
        far = self.pos.abs().amax(1)
        return far.double() / 3 + self.prize, far > self.wall, None, {"far": far, "east": self.pos > 0}

    def observe(self):
        return {"pos": self.pos, "age": self.age[:, None]}

    def state_tensors(self):
        return {"pos": self.pos, "age": self.age}

    def tunable_tensors(self):
        return {"push": self.push, "prize": self.prize}


class Bids(BatchedEnv):
    """Two seats at once, with masked actions that count from 1, integer rewards, and a space of another dtype."""

    action_space = spaces.MultiDiscrete([[3, 2]] * 2, start=[[1, 0]] * 2)
    observation_space = spaces.Box(0, 20, (2, 1), np.float32)

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.coins = self.t.new_zeros(n, 2)

    def _reset_instances(self, mask):
        drawn = rng.draw_randint_torch(self.keys[:, None], 0, 0, 8, torch.arange(2, device=self.device))
        self.coins = torch.where(mask[:, None], drawn + 2, self.coins)

    def _step_impl(self, actions):
        self.coins = self.coins - actions[..., 0]
        return actions.sum(-1), (self.coins == 0).any(1)

    def legal_mask(self):
        return (self.coins[..., None] >= self.t.new_tensor([1, 2, 3, 0, 0])).flatten(1)

    def observe(self):
        return self.coins[..., None]

    def state_tensors(self):
        return {"coins": self.coins}


class OpenBids(Bids):
    """Part of what the seats see has no seat axis."""

    observation_space = None

    def observe(self):
        return {"own": self.coins[..., None], "total": self.coins.sum(1).float()}


class Tape(BatchedEnv):
    """A field so large that a kernel keeps it as an array, apart from the packed ones."""

    action_space = spaces.Discrete(2)

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.tape = self.t.new_zeros(n, 600)

    def _reset_instances(self, mask):
        self.tape = self.tape.masked_fill(mask[:, None], 0)

    def _step_impl(self, actions):
        self.tape.scatter_(1, self.t[:, None] % 600, actions[:, None] + 1)
        return actions.float(), self.t > 5

    def observe(self):
        return self.tape.gather(1, self.t[:, None] % 600)

    def state_tensors(self):
        return {"tape": self.tape}


_kernels = {}


@pytest.fixture(autouse=True)
def shared_kernels(monkeypatch):
    """These tests make the same few envs hundreds of times, and every `make` would trace its rules anew."""
    build = factory.KernelMaker.__call__

    def shared(maker, limits, tuning=None):
        if limits or tuning:
            return build(maker, limits, tuning)
        key = (maker.game.rules, repr(maker.game.params), maker.game.max_steps, maker.backend)
        if key not in _kernels:
            _kernels[key] = build(maker, limits)
        return _kernels[key]

    monkeypatch.setattr(factory.KernelMaker, "__call__", shared)


GAMES = {
    "cartpole": ("cartpole", {}),
    "connect_four": ("connect_four", {}),
    "leduc": ("leduc", {}),
    "drift": (Drift, {}),
    "drift_torch": (Drift, {"backend": "torch"}),
    "bids": (Bids, {}),
}


class Record:
    """A run of the bare env, with legal random actions."""

    def __init__(self, rules, n, steps=40, seed=5, **options):
        env, generator = simulacrum.make(rules, n, **options), torch.Generator().manual_seed(0)
        self.views, self.actions, self.steps = [env.reset(seed=seed)], [], []
        for _ in range(steps):
            self.actions.append(env.sample_actions(generator))
            self.steps.append(step := env.step(self.actions[-1]))
            self.views.append((step.obs, step.info))
        self.done = torch.stack([step.terminated | step.truncated for step in self.steps]).numpy()
        self.env, self._floats = env, rules is Bids
        assert self.done.any()

    def obs(self, t, row=slice(None)):
        """What action `t` answers."""
        return self._obs(self.views[t][0], row)

    def final_obs(self, t, row=slice(None)):
        return self._obs(self.steps[t].info["final_obs"], row)

    def reward(self, t):
        """For one agent."""
        rewards, info = self.steps[t].reward, self.views[t][1]
        if "player" in info:
            return rewards.gather(1, info["player"][:, None])[:, 0]
        return rewards.double().mean(1) if rewards.dim() > 1 else rewards

    def _obs(self, obs, row):
        if isinstance(obs, dict):
            return {key: part[row] for key, part in obs.items()}
        return obs[row].float() if self._floats else obs[row]


def scribble(value):
    """Overwrite every array, as a wrapper may."""
    if isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            scribble(item)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        value[...] = 0


def test_importing_registers_ids_without_torch_and_a_missing_library_names_its_extra():
    run_python(
        "-c",
        """
import importlib, sys, gymnasium, simulacrum
assert "torch" not in sys.modules and "simulacrum/Leduc-v0" in gymnasium.registry
for client, library in {"sb3": "stable_baselines3", "torchrl": "torchrl", "pettingzoo": "pettingzoo"}.items():
    sys.modules[library] = None
    try:
        importlib.import_module(f"simulacrum.clients.{client}")
    except ModuleNotFoundError as error:
        assert f'pip install "simulacrum-rl[{client}]"' in str(error), error
    else:
        raise AssertionError(client)
""",
    )


@pytest.mark.parametrize(("rules", "n"), [(Drift, 70), (Tape, 37)])
def test_held_rows_keep_all_their_state(rules, n):
    env = simulacrum.make(rules, n)
    assert rules is Drift or env._backend.kernel.layout.arrays
    env.reset(seed=0)
    holder, rows, before = holding.RowHolder(env), np.arange(n)[::-3], env.state_dict()
    taken = holder.take(rows)
    env.step(env.sample_actions())
    expected = env.state_dict()
    for name in env.interface.fields:
        expected[name][rows.copy()] = before[name][rows.copy()]
    holder.put_back(taken, rows)
    assert_same(env.state_dict(), expected)


def test_actions_may_come_in_any_form_that_means_the_same():
    host = Host(simulacrum.make("cartpole", 2))
    wanted = np.array([1, 0])
    for actions in ([1, 0], np.array([0, 1])[::-1], wanted.astype(np.uint64), wanted == 1, torch.tensor([1, 0])):
        host.actions[:] = 9
        host.choose(actions)
        assert host.actions.tolist() == [1, 0]
    for actions in (1, [1], [[1], [0]], [1.0, 0.0], [None, 1], ["1", "0"]):
        with pytest.raises((TypeError, ValueError), match="actions"):
            host.choose(actions)

    host = Host(simulacrum.make(Drift))
    for action in ([1, 0], (1.0, 0.0), np.array([1.0, 0.0]), torch.tensor([1.0, 0.0], requires_grad=True)):
        host.actions[:] = 9
        host.choose_one(action)
        assert host.actions.tolist() == [[1, 0]]
    for action in (1, np.float32(1), np.ones(1, np.float32)):
        with pytest.raises(ValueError, match=r"shape \[2\]"):
            host.choose_one(action)


def test_a_copied_host_plays_its_own_actions():
    host = Host(simulacrum.make(Drift))
    host.reset(0)
    other = copy.deepcopy(host)
    for each in (host, other):
        each.choose_one([0.5, -1])
    assert_same(other.step(), host.step())
