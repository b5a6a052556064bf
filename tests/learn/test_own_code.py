"""Networks, losses and policies as people write and handle them, mistakes included."""

import copy
import functools
import json
import math

import pytest
import torch
from torch import nn

import simulacrum
from simulacrum.learn import loop, ppo
from simulacrum.learn.loading import load_policy

from .games import TINY, Body, Clock, Remembering


def train(config=TINY, **keywords):
    return ppo.train(Clock, config, backend="torch", **keywords)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture(scope="module")
def policy():
    return train().policy


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_policy_of_another_dtype_is_refused(policy, dtype):
    converted = copy.deepcopy(policy).to(dtype)
    for call in (converted, converted.value, converted.distribution):
        with pytest.raises(TypeError, match="only in float32"):
            call(torch.zeros(3, 1))


def test_a_policy_acts_by_parameters_that_were_replaced(policy):
    policy, obs = copy.deepcopy(policy), torch.zeros(3, 1)
    for action in (0, 1, 0):
        policy.actors[0].layers[-1].bias = nn.Parameter(100 * torch.eye(2)[action])
        assert policy(obs).tolist() == [action] * 3


def test_a_partial_has_the_name_and_the_defaults_of_its_class(tmp_path):
    for name, network in {"class": Remembering, "partial": functools.partial(Remembering)}.items():
        train(network=network, run_dir=tmp_path / name)
    assert config_of(tmp_path / "partial") == config_of(tmp_path / "class")
    with pytest.raises(ValueError, match="network=Remembering"):
        load_policy(tmp_path / "partial", simulacrum.make(Clock, 1, backend="torch"))


@pytest.mark.parametrize(("network", "horizon"), [(Remembering, 4), (Body, 1)])
def test_the_default_minibatches_fit_a_small_batch(network, horizon, tmp_path):
    train(None, network=network, steps=8, num_envs=2, horizon=horizon, episodes=2, run_dir=tmp_path)
    assert config_of(tmp_path)["minibatches"] == 2


def test_an_instance_may_hold_a_result_of_its_last_call():
    network = nn.utils.spectral_norm(nn.Linear(1, 4))
    network(torch.ones(2, 1))
    assert train(network=network).steps == 64


def test_a_networks_own_train_method_is_obeyed():
    class FrozenStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    network = FrozenStatistics(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    _, frozen, live = train(network=network).policy.actors[0].body
    assert frozen.num_batches_tracked == 0 and live.num_batches_tracked > 0


def test_a_loaded_policy_has_the_tensors_that_its_network_drew_or_expanded(tmp_path):
    class RandomFeatures(nn.Module):
        def __init__(self, observation_space):
            super().__init__()
            self.frequencies = torch.randn(1, 8)
            self.register_buffer("scale", torch.ones(1).expand(8))

        def forward(self, obs):
            return (obs @ self.frequencies).sin() * self.scale

    trained = train(network=RandomFeatures, run_dir=tmp_path).policy
    loaded = load_policy(tmp_path, simulacrum.make(Clock, 1, backend="torch"), network=RandomFeatures)
    obs = torch.arange(4.0)[:, None]
    assert torch.equal(loaded.value(obs), trained.value(obs))


def test_state_that_is_not_a_tensor_is_refused_before_training():
    class Versioned(Body):
        def get_extra_state(self):
            return {"version": 1}

    with pytest.raises(TypeError, match="has a dict as '_extra_state'"):
        train(network=Versioned)


def test_a_state_that_would_be_rounded_is_refused():
    class Summing(Body):
        def initial_state(self, batch):
            return torch.full((batch, 16), 0)

        def forward(self, obs, state):
            state = state + super().forward(obs)
            return state, state

    with pytest.raises(TypeError, match=r"int64\[3, 16\]; got float32\[3, 16\]"):
        train(network=Summing)


def test_a_network_that_does_not_fit_is_told_what_it_is_given():
    with pytest.raises(TypeError, match="Linear is called with one argument, the observation space"):
        train(network=nn.Linear)
    with pytest.raises(RuntimeError) as raised:
        train(network=nn.Linear(5, 4))
    assert "3 observations from Box(-10.0, 10.0, (1,), float32)" in raised.value.__notes__[0]


@pytest.mark.parametrize(("figures", "message"), [(torch.ones(()), "by name"), ({"kl": None}, "'kl' must be a number")])
def test_figures_that_cannot_be_logged_are_refused(figures, message):
    with pytest.raises(TypeError, match=message):
        train(loss=lambda batch, config: (ppo.ppo_loss(batch, config), figures))


def test_a_parameter_that_only_the_loss_holds_is_pointed_out():
    head = nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="not in batch.networks, so it is not trained"):
        train(loss=lambda batch, config: ppo.ppo_loss(batch, config) + head(batch.obs).mean())


def test_divergence_names_an_own_loss_as_a_suspect():
    with pytest.raises(loop.Diverged, match="your own network or loss"):
        train(loss=lambda batch, config: ppo.ppo_loss(batch, config) * math.nan)


def test_the_folder_names_an_own_loss(tmp_path):
    train(loss=ppo.ppo_loss, run_dir=tmp_path)
    assert config_of(tmp_path)["loss"] == "ppo_loss"


def test_resume_is_not_a_flag():
    with pytest.raises(TypeError, match="resume is the folder"):
        train(resume=True)
