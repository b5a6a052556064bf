"""Proximal policy optimisation. Nothing leaves the env's device except what is reported."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulacrum.env import Env
from simulacrum.factory import make
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.policy import Policy

EVALUATION_EPISODES = 16_384
LONGEST_UNLIMITED_EPISODE = 10_000


class Progress(NamedTuple):
    steps: int
    total_steps: int
    steps_per_second: float
    mean_return: float  # Of the episodes that ended since the last report; NaN if none did.


class Result(NamedTuple):
    policy: Policy
    mean_return: float  # Of the finished policy, over fresh whole episodes.
    standard_error: float
    episodes: int
    steps: int
    steps_per_second: float
    backend: str


def advantages(
    reward: Tensor,
    value: Tensor,
    final_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """Generalised advantage estimates for [T, N] tensors (Schulman et al. 2016).

    `final_value` is that of the observation before any reset: it counts at a truncation, and not at a termination.
    """
    result = reward + gamma * torch.where(terminated, 0, final_value) - value
    carried = gamma * lam * ~(terminated | truncated)
    for t in reversed(range(len(result) - 1)):
        result[t] += carried[t] * result[t + 1]
    return result


class Rollout:
    """[T, N] tensors that the env writes straight into."""

    def __init__(self, env: Env, horizon: int, seed: int) -> None:
        self.env = env
        model = env.buffers().step
        if model.reward.dim() != 1:
            raise ValueError("PPO needs one reward for each instance")

        def series(like: Tensor, length: int = horizon) -> Tensor:
            return like.new_empty((length, *like.shape))

        self.obs, self.final_obs = series(model.obs, horizon + 1), series(model.obs)
        self.reward, self.terminated, self.truncated = map(series, model[1:4])
        self.actions = series(env.sample_actions())
        self.buffers = [
            env.buffers(obs=obs, reward=reward, terminated=terminated, truncated=truncated, final_obs=final_obs)
            for obs, reward, terminated, truncated, final_obs in zip(
                self.obs[1:], self.reward, self.terminated, self.truncated, self.final_obs, strict=True
            )
        ]
        self.obs[-1] = env.reset(seed=seed)[0]
        self.returns = torch.zeros(env.num_envs, dtype=torch.float64, device=env.device)

    @torch.no_grad()
    def collect(self, policy: Policy, generator: torch.Generator) -> Tensor:
        """Returns the mean return of the episodes that ended."""
        self.obs[0] = self.obs[-1]
        total = self.returns.new_zeros(())
        for t, buffers in enumerate(self.buffers):
            self.actions[t] = policy.act(self.obs[t], generator)
            _, reward, terminated, truncated, _ = self.env.step(self.actions[t], out=buffers)
            self.returns += reward
            ended = torch.where(terminated | truncated, self.returns, 0)
            total += ended.sum()
            self.returns -= ended
        return total / (self.terminated | self.truncated).sum()


def _update(policy: Policy, optimizer: Any, rollout: Rollout, config: PPOConfig, generator: torch.Generator) -> None:
    with torch.no_grad():
        features = policy.features(rollout.obs[:-1])
        actions = rollout.actions.view(-1, 1) - policy.first_action
        old_log_prob = policy.actor(features).log_softmax(-1).gather(1, actions).squeeze(1)
        value, final_value = (
            policy.critic(x).view_as(rollout.reward) for x in (features, policy.features(rollout.final_obs))
        )
        flags = rollout.terminated, rollout.truncated
        advantage = advantages(rollout.reward.float(), value, final_value, *flags, config.gamma, config.gae_lambda)
        target = (advantage + value).flatten()
        advantage = ((advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)).flatten()

    for _ in range(config.epochs):
        order = torch.randperm(len(features), device=features.device, generator=generator)
        for rows in order.tensor_split(config.minibatches):
            log_probs = policy.actor(features[rows]).log_softmax(-1)
            ratio = (log_probs.gather(1, actions[rows]).squeeze(1) - old_log_prob[rows]).exp()
            clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
            gain = torch.minimum(ratio * advantage[rows], clipped * advantage[rows]).mean()
            entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
            value_error = (policy.critic(features[rows]).squeeze(1) - target[rows]).square().mean()
            optimizer.zero_grad()
            (0.5 * value_error - gain - config.entropy_weight * entropy).backward()
            for network in (policy.actor, policy.critic):
                torch.nn.utils.clip_grad_norm_(network.parameters(), config.max_grad_norm)
            optimizer.step()


@torch.no_grad()
def evaluate(policy: Policy, env: Env, seed: int, generator: torch.Generator) -> Tensor:
    """The return of each row's first episode. Stopping at a count of episodes would favour the short ones."""
    obs, _ = env.reset(seed=seed)
    returns = torch.zeros(env.num_envs, dtype=torch.float64, device=env.device)
    playing = torch.ones_like(returns, dtype=torch.bool)
    for step in range((env.max_steps or LONGEST_UNLIMITED_EPISODE) + 16):
        obs, reward, terminated, truncated, _ = env.step(policy.act(obs, generator))
        returns += torch.where(playing, reward, 0)
        playing &= ~(terminated | truncated)
        if step % 16 == 15 and not playing.any():
            env.check()
            return returns
    raise ValueError(f"some episodes had not ended after {LONGEST_UNLIMITED_EPISODE:,} steps; set max_steps")


def train(
    env: Any,
    config: PPOConfig | None = None,
    report: Callable[[Progress], None] | None = None,
    **make_options: Any,
) -> Result:
    """Train on `make(env, **make_options)`, then score the policy on episodes that it has not seen."""
    config = config or PPOConfig()
    batch = make(env, config.num_envs, **make_options)
    policy = Policy(batch, config.hidden, torch.Generator().manual_seed(config.seed)).to(batch.device)
    generator = torch.Generator(batch.device).manual_seed(config.seed)
    optimizer = torch.optim.Adam(policy.parameters(), config.learning_rate, eps=1e-5, fused=True)
    rollout = Rollout(batch, config.horizon, config.seed)
    size = config.num_envs * config.horizon
    rollouts = -(-config.steps // size)

    started = time.perf_counter()
    rollout.collect(policy, generator)
    policy.fit_scaling(rollout.obs)
    for done in range(1, rollouts + 1):
        optimizer.param_groups[0]["lr"] = config.learning_rate * (1 - (done - 1) / rollouts)
        mean_return = rollout.collect(policy, generator)
        _update(policy, optimizer, rollout, config, generator)
        if report:
            report(
                Progress(
                    done * size,
                    rollouts * size,
                    done * size / (time.perf_counter() - started),
                    float(mean_return),
                )
            )
    batch.check()
    speed = rollouts * size / (time.perf_counter() - started)

    # Rows past the training batch have streams of their own.
    fresh = make(env, EVALUATION_EPISODES, **{**make_options, "first_row": config.num_envs})
    returns = evaluate(policy, fresh, config.seed, generator)
    error = float(returns.std()) / len(returns) ** 0.5
    return Result(policy, float(returns.mean()), error, len(returns), rollouts * size, speed, batch.backend)
