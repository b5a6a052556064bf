"""A complete PPO over `env.step`, to copy and change: python examples/ppo.py [ENV]

It takes an env with one discrete action and a flat observation. `simulacrum train` is the general, faster one.
"""

import sys

import torch
from torch import nn

import simulacrum
from simulacrum.learn.ppo import advantages

NUM_ENVS, HORIZON, ROUNDS, EPOCHS, MINIBATCHES = 256, 32, 60, 2, 4
LEARNING_RATE, GAMMA, LAMBDA, CLIP, ENTROPY_WEIGHT = 3e-3, 0.99, 0.95, 0.2, 0.003


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def main(name: str = "cartpole") -> float:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    env = simulacrum.make(name, NUM_ENVS, device=device)
    first_obs, _ = env.reset(seed=0)
    width, choices = first_obs.shape[1], env.interface.actions.sizes[0]
    actor, critic = network(width, choices).to(device), network(width, 1).to(device)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE, eps=1e-5)
    stats = simulacrum.EpisodeStats(env)

    # The env writes straight into these. obs has a step more than the rest.
    model = env.buffers().step
    obs = first_obs.expand(HORIZON + 1, -1, -1).clone()
    reward, terminated, truncated, final_obs = (
        x.new_empty((HORIZON, *x.shape)) for x in (*model[1:4], model.info["final_obs"])
    )
    buffers = [
        env.buffers(
            obs=obs[t + 1], reward=reward[t], terminated=terminated[t], truncated=truncated[t], final_obs=final_obs[t]
        )
        for t in range(HORIZON)
    ]
    actions = torch.empty((HORIZON, NUM_ENVS), dtype=torch.int64, device=device)
    log_prob, entropy = torch.empty((2, HORIZON, NUM_ENVS), device=device)

    for done in range(ROUNDS):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done / ROUNDS)
        with torch.no_grad():
            obs[0] = obs[-1]
            seeds = torch.randint(2**62, (HORIZON, NUM_ENVS), device=device)
            for t in range(HORIZON):
                # With a legal mask, pass it here in place of None, and mask the logits in the update too.
                drawn = actions[t], log_prob[t], entropy[t]
                simulacrum.legal.sample_logits(actor(obs[t]), None, seeds[t], out=drawn)
                stats.update(env.step(actions[t], out=buffers[t]))

            # The final observation's value counts at a truncation, and not at a termination.
            value, final_value = critic(obs[:-1])[..., 0], critic(final_obs)[..., 0]
            advantage = advantages(reward * (1 - GAMMA), value, final_value, terminated, truncated, GAMMA, LAMBDA)
            target = advantage + value
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            data = [x.flatten(0, 1) for x in (obs[:-1], actions, log_prob, advantage, target)]

        for _ in range(EPOCHS):
            for rows in torch.randperm(HORIZON * NUM_ENVS, device=device).chunk(MINIBATCHES):
                seen, taken, old_log_prob, gain, wanted = (x[rows] for x in data)
                policy = torch.distributions.Categorical(logits=actor(seen), validate_args=False)
                ratio = (policy.log_prob(taken) - old_log_prob).exp()
                objective = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
                value_error = (critic(seen)[:, 0] - wanted).square()
                optimizer.zero_grad()
                (0.5 * value_error - objective - ENTROPY_WEIGHT * policy.entropy()).mean().backward()
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
                optimizer.step()

        if done % 10 == 9:
            summary = stats.read()
            print(f"step {(done + 1) * HORIZON * NUM_ENVS:,}: return {summary.mean_return:.1f}")

    score = simulacrum.score(env, lambda obs, info: actor(obs).argmax(-1), seed=1)
    print(f"greedy return {score.team}")
    return score.team.mean


if __name__ == "__main__":
    main(*sys.argv[1:])
