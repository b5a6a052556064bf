"""`torch.set_default_device` changes nothing that we do."""

import ast

import pytest
import torch
import torch.utils._device
from gymnasium.spaces import Discrete

import simulacrum
from simulacrum.clients.gymnasium import GymnasiumVectorEnv
from simulacrum.learn import dqn, ppo
from simulacrum.learn.loading import load_policy

from ..helpers import assert_same, package_sources

FACTORIES = {f"torch.{function.__name__}" for function in torch.utils._device._device_constructors()}


def test_every_new_tensor_names_its_device():
    calls = [
        (path, node)
        for path, tree in package_sources()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in FACTORIES
    ]
    unnamed = [f"{path}:{call.lineno}" for path, call in calls if "device" not in [x.arg for x in call.keywords]]
    assert len(calls) > 100 and not unnamed


class NamesNoDevice(simulacrum.BatchedEnv):
    action_space = Discrete(2)
    max_steps = 2

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.x = torch.zeros(n)

    def _reset_instances(self, mask):
        self.x = torch.where(mask, torch.ones(self.n), self.x)

    def _step_impl(self, actions):
        self.x = self.x + actions
        return self.x.clone(), torch.zeros(self.n, dtype=torch.bool)

    def observe(self):
        return self.x[:, None] * torch.arange(3)

    def state_tensors(self):
        return {"x": self.x}


def played(rules, device, **options):
    env, seeds = simulacrum.make(rules, 5, device=device, **options), torch.arange(5, device=device)
    results = [env.reset(seed=0)]
    for _ in range(3):
        results.append(env.step(env.scripted_actions(env.scripted_players[-1], seeds=seeds)))
    env.load_state_dict(env.state_dict())
    return [*results, env.restore(env.snapshot([1]), [0, 2]), env.state_dict()]


def through_gymnasium(device):
    env = GymnasiumVectorEnv("forager", 4, device=device)
    env.action_space.seed(0)
    return [env.reset(seed=[1, 2, 3, 4])[0], env.step(env.action_space.sample())[0]]


def replayed(device):
    buffer = simulacrum.ReplayBuffer(50, device, frame_stack=True, prioritized=True)
    frames, zeros = torch.ones((2, 2, 3), dtype=torch.uint8, device=device), [0.0, 0.0]
    buffer.add(frames, zeros, zeros, frames, [False, False], [False, False])
    buffer.update_priorities([0, 1], [1.0, 2.0])
    return vars(buffer.sample(3))


def trained(algorithm, config, device, folder):
    algorithm.train("cartpole", config, device=device, run_dir=folder, max_steps=3)
    return dict(load_policy(folder, simulacrum.make("cartpole", device=device, max_steps=3)).state_dict())


SMALL = {"steps": 48, "num_envs": 8, "horizon": 2, "episodes": 8, "hidden": 8}
WORK = {
    "a game": lambda device, folder: played("leduc", device),
    "a mixed batch": lambda device, folder: played(["forager", "mountain_car"], device),
    "an outside env": lambda device, folder: simulacrum.make("gymnasium", 2, id="CartPole-v1", device=device).reset(0),
    "a client": lambda device, folder: through_gymnasium(device),
    "replay": lambda device, folder: replayed(device),
    "ppo": lambda device, folder: trained(ppo, ppo.PPOConfig(**SMALL, epochs=1, minibatches=1), device, folder),
    "dqn": lambda device, folder: trained(dqn, dqn.DQNConfig(**SMALL, warmup=8), device, folder),
}


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", WORK)
def test_results_are_the_same_with_the_gpu_as_default(name, device, tmp_path):
    with torch.device("cuda"):
        got = WORK[name](device, tmp_path / "first")
    assert_same(got, WORK[name](device, tmp_path / "second"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "simd"), ("cpu", "torch"), ("cuda", "triton"), ("cuda", "torch")]
)
def test_rules_that_name_no_device_get_the_envs(device, backend):
    with torch.device("cuda"):
        got = played(NamesNoDevice, device, backend=backend)
    assert_same(got, played(NamesNoDevice, "cpu", backend="torch"))


@pytest.mark.gpu
def test_validate():
    with torch.device("cuda"):
        assert "reference" in simulacrum.validate("mountain_car", steps=3, num_envs=2, backends=["simd"]).passed
