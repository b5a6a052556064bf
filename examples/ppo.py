"""A complete PPO over `env.step`, to copy and change: python examples/ppo.py [ENV]

It takes an env with one discrete action and a flat observation. `simulacrum train` is the general, faster one.
"""

import sys
from collections.abc import Iterator

import torch
from torch import nn

import simulacrum
from simulacrum.learn.ppo import advantages

NUM_ENVS = 256
HORIZON = 32
ROUNDS = 60
EPOCHS = 2
MINIBATCHES = 4
LEARNING_RATE = 3e-3
GAMMA = 0.99
GAE_LAMBDA = 0.95
CLIP = 0.2
ENTROPY_WEIGHT = 0.003
MAX_GRAD_NORM = 0.5


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def train(env: simulacrum.Env, actor: nn.Module, critic: nn.Module, rounds: int) -> Iterator[simulacrum.EpisodeStats]:
    """Yields after each round."""
    device = env.device
    first_obs, _ = env.reset(seed=0)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, eps=1e-5)
    stats = simulacrum.EpisodeStats(env)

    # The rollout buffer, which the env writes straight into. obs has one step more than the rest.
    shape = HORIZON, NUM_ENVS
    obs = first_obs.expand(HORIZON + 1, -1, -1).clone()
    final_obs = torch.empty_like(obs[1:])
    reward = env.buffers().step.reward.new_empty(shape)  # Each env has its own reward dtype.
    terminated, truncated = torch.empty((2, *shape), dtype=torch.bool, device=device)
    actions = torch.empty(shape, dtype=torch.int64, device=device)
    log_prob, entropy = torch.empty((2, *shape), device=device)
    buffers = [
        env.buffers(
            obs=obs[t + 1], reward=reward[t], terminated=terminated[t], truncated=truncated[t], final_obs=final_obs[t]
        )
        for t in range(HORIZON)
    ]

    for iteration in range(rounds):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - iteration / rounds)  # Learning-rate annealing.
        with torch.no_grad():
            obs[0] = obs[-1]
            seeds = torch.randint(2**62, shape, device=device)
            for t in range(HORIZON):
                # With a legal mask, pass it here in place of None, and mask the logits in the update too.
                simulacrum.legal.sample_logits(actor(obs[t]), None, seeds[t], out=(actions[t], log_prob[t], entropy[t]))
                stats.update(env.step(actions[t], out=buffers[t]))

            # GAE. A truncated step bootstraps from the value of final_obs, and a terminated one from zero.
            value = critic(obs[:-1])[..., 0]
            final_value = critic(final_obs)[..., 0]
            scaled_reward = reward * (1 - GAMMA)  # This keeps the values about as large as one reward.
            advantage = advantages(scaled_reward, value, final_value, terminated, truncated, GAMMA, GAE_LAMBDA)
            value_target = advantage + value
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)  # Advantage normalisation.
            batch = [x.flatten(0, 1) for x in (obs[:-1], actions, log_prob, advantage, value_target)]

        for _ in range(EPOCHS):
            for rows in torch.randperm(HORIZON * NUM_ENVS, device=device).chunk(MINIBATCHES):
                mb_obs, mb_actions, mb_log_prob, mb_advantage, mb_value_target = (x[rows] for x in batch)
                policy = torch.distributions.Categorical(logits=actor(mb_obs), validate_args=False)
                ratio = (policy.log_prob(mb_actions) - mb_log_prob).exp()
                clipped_surrogate = torch.minimum(ratio * mb_advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * mb_advantage)
                value_loss = 0.5 * (critic(mb_obs)[:, 0] - mb_value_target).square()
                loss = (value_loss - clipped_surrogate - ENTROPY_WEIGHT * policy.entropy()).mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
                optimizer.step()
        yield stats


def main(name: str = "cartpole") -> float:
    torch.manual_seed(0)
    env = simulacrum.make(name, NUM_ENVS, device="cuda" if torch.cuda.is_available() else "cpu")
    (inputs,) = env.interface.observation[None].shape
    actor = network(inputs, env.interface.actions.sizes[0]).to(env.device)
    critic = network(inputs, 1).to(env.device)
    for done, stats in enumerate(train(env, actor, critic, ROUNDS), 1):
        if done % 10 == 0:
            print(f"step {done * HORIZON * NUM_ENVS:,}: return {stats.read().mean_return:.1f}")

    score = simulacrum.score(env, lambda obs, info: actor(obs).argmax(-1), seed=1)
    print(f"greedy return {score.team}")
    return score.team.mean


if __name__ == "__main__":
    main(*sys.argv[1:])
