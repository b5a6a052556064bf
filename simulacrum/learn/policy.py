"""An actor and a critic for one env's spaces."""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn

from simulacrum.env import Env


def _network(inputs: int, hidden: int, outputs: int, gain: float, generator: torch.Generator) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, scale in zip(layers, (math.sqrt(2), math.sqrt(2), gain), strict=True):
        nn.init.orthogonal_(layer.weight, scale, generator)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


class Policy(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, env: Env, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        actions, observations = env.single_action_space, env.single_observation_space
        if not isinstance(actions, spaces.Discrete) or not isinstance(observations, spaces.Box):
            raise ValueError(f"PPO needs a Discrete action and one observation tensor; this env has {actions}")
        inputs = math.prod(observations.shape)
        self.first_action = int(actions.start)
        self.actor = _network(inputs, hidden, int(actions.n), 0.01, generator)
        self.critic = _network(inputs, hidden, 1, 1.0, generator)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))

    def fit_scaling(self, obs: Tensor) -> None:
        spread, mean = torch.std_mean(obs.reshape(-1, len(self.mean)).float(), 0, correction=0)
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(spread > 1e-6, 1 / spread, 1))

    def features(self, obs: Tensor) -> Tensor:
        return (obs.reshape(-1, len(self.mean)).float() - self.mean) * self.scale

    def act(self, obs: Tensor, generator: torch.Generator) -> Tensor:
        """Samples actions by the Gumbel trick, which needs no check on the host."""
        logits = self.actor(self.features(obs))
        noise = torch.empty_like(logits).uniform_(generator=generator).log_().neg_().log_()
        return (logits - noise).argmax(-1) + self.first_action
