"""PPO on CartPole in Stable-Baselines3, and fully jitted in JAX on gymnax, with our network, batch and epochs.

Each function gives a call that does one rollout and its updates, and returns the mean return of episodes that ended.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from simulacrum.learn.config import PPOConfig


def in_sb3(config: "PPOConfig", batched: bool) -> Callable[[], float]:
    """On its own list of envs or, if `batched`, on Gymnasium's far quicker NumPy vector CartPole."""
    import gymnasium
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

    batch = gymnasium.make_vec("CartPole-v1", config.num_envs, "vector_entry_point")

    class Batched(VecEnv):
        def reset(self) -> np.ndarray:
            return batch.reset(seed=config.seed)[0]

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions

        def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, object]]]:
            obs, reward, terminated, truncated, _ = batch.step(self.actions)
            return obs, reward, terminated | truncated, infos

        def get_attr(self, *arguments: object) -> list[None]:
            return [None]

        close = set_attr = env_method = env_is_wrapped = get_attr

    infos: list[dict[str, object]] = [{} for _ in range(config.num_envs)]
    if batched:
        env = Batched(config.num_envs, batch.single_observation_space, batch.single_action_space)
    else:
        env = DummyVecEnv([partial(gymnasium.make, "CartPole-v1")] * config.num_envs)
    size = config.num_envs * config.horizon
    layers = [config.hidden] * 2
    model = PPO(
        "MlpPolicy",
        env,
        config.learning_rate,
        n_steps=config.horizon,
        batch_size=size // config.minibatches,
        n_epochs=config.epochs,
        policy_kwargs={"net_arch": {"pi": layers, "vf": layers}, "activation_fn": torch.nn.ReLU},
        device="cpu",
    )

    def round() -> float:
        model.learn(size, reset_num_timesteps=False)
        return math.nan

    return round


def in_jax(config: "PPOConfig") -> Callable[[], float]:
    import gymnax
    import jax
    import jax.numpy as jnp
    import optax

    env, env_params = gymnax.make("CartPole-v1")
    n = config.num_envs
    batch_size = n * config.horizon
    updates = -(-config.steps // batch_size) * config.epochs * config.minibatches
    learning_rate = optax.linear_schedule(config.learning_rate, 0, updates)
    optimizer = optax.chain(optax.clip_by_global_norm(config.max_grad_norm), optax.adam(learning_rate, eps=1e-5))

    def new_network(key: jax.Array, outputs: int, output_gain: float) -> Any:
        shapes = (4, config.hidden), (config.hidden, config.hidden), (config.hidden, outputs)
        gains = 2**0.5, 2**0.5, output_gain
        return [
            (jax.nn.initializers.orthogonal(gain)(layer_key, shape), jnp.zeros(shape[1]))
            for layer_key, shape, gain in zip(jax.random.split(key, 3), shapes, gains, strict=True)
        ]

    def forward(network: Any, x: jax.Array) -> jax.Array:
        for weight, bias in network[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        weight, bias = network[-1]
        return x @ weight + bias

    def loss(networks: Any, minibatch: Any) -> jax.Array:
        actor, critic = networks
        obs, action, old_log_prob, advantage, value_target = minibatch
        log_probs = jax.nn.log_softmax(forward(actor, obs))
        ratio = jnp.exp(jnp.take_along_axis(log_probs, action[:, None], 1)[:, 0] - old_log_prob)
        surrogate = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - config.clip, 1 + config.clip) * advantage)
        value_loss = 0.5 * (forward(critic, obs)[:, 0] - value_target) ** 2
        negative_entropy = (jnp.exp(log_probs) * log_probs).sum(1)
        return (value_loss - surrogate + config.entropy_weight * negative_entropy).mean()

    def whole_round(carry: Any) -> Any:
        key, networks, optimizer_state, envs = carry
        actor, critic = networks

        def env_step(envs: Any, key: jax.Array) -> Any:
            obs, state, length = envs
            action_key, step_key = jax.random.split(key)
            log_probs = jax.nn.log_softmax(forward(actor, obs))
            action = jax.random.categorical(action_key, log_probs)
            log_prob = jnp.take_along_axis(log_probs, action[:, None], 1)[:, 0]
            next_obs, state, reward, *flags, _ = jax.vmap(env.step, (0, 0, 0, None))(
                jax.random.split(step_key, n), state, action, env_params
            )
            done = jnp.any(jnp.stack(flags), 0)
            length = length + 1
            return (next_obs, state, length * ~done), (obs, action, log_prob, reward, done, length * done)

        def gae_step(next_advantage: jax.Array, step: Any) -> Any:
            delta, not_done = step
            advantage = delta + config.gamma * config.gae_lambda * not_done * next_advantage
            return advantage, advantage

        def update(train_state: Any, minibatch: Any) -> Any:
            networks, optimizer_state = train_state
            changes, optimizer_state = optimizer.update(jax.grad(loss)(networks, minibatch), optimizer_state)
            return (optax.apply_updates(networks, changes), optimizer_state), None

        def epoch(train_state: Any, key: jax.Array) -> Any:
            order = jax.random.permutation(key, batch_size).reshape(config.minibatches, -1)
            return jax.lax.scan(update, train_state, [x.reshape(batch_size, *x.shape[2:])[order] for x in batch])

        key, rollout_key, shuffle_key = jax.random.split(key, 3)
        envs, rollout = jax.lax.scan(env_step, envs, jax.random.split(rollout_key, config.horizon))
        obs, action, log_prob, reward, done, finished_lengths = rollout
        last_obs, _, _ = envs
        value = forward(critic, jnp.concatenate([obs, last_obs[None]]))[..., 0]
        deltas = reward * (1 - config.gamma) + config.gamma * ~done * value[1:] - value[:-1]
        _, advantage = jax.lax.scan(gae_step, jnp.zeros(n), (deltas, ~done), reverse=True)
        normalised_advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        batch = obs, action, log_prob, normalised_advantage, advantage + value[:-1]
        epoch_keys = jax.random.split(shuffle_key, config.epochs)
        (networks, optimizer_state), _ = jax.lax.scan(epoch, (networks, optimizer_state), epoch_keys)
        # On CartPole an episode's return is its length.
        return (key, networks, optimizer_state, envs), finished_lengths.sum() / done.sum()

    key, actor_key, critic_key, reset_key = jax.random.split(jax.random.key(config.seed), 4)
    networks = new_network(actor_key, 2, 0.01), new_network(critic_key, 1, 1.0)
    obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, n), env_params)
    carry = key, networks, optimizer.init(networks), (obs, state, jnp.zeros(n, int))
    jitted_round = jax.jit(whole_round)

    def round() -> float:
        nonlocal carry
        carry, mean_return = jitted_round(carry)
        return float(np.asarray(mean_return))

    return round
