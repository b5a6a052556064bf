"""PPO on CartPole in Stable-Baselines3, and fully jitted in JAX on gymnax, with our network, batch and epochs.

Each function gives a call that does one rollout and its updates, and returns the mean return of episodes that ended.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


def in_sb3(config: Any, batched: bool) -> Callable[[], float]:
    """On its own list of envs or, if `batched`, on Gymnasium's far quicker NumPy vector CartPole."""
    import gymnasium
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

    batch = gymnasium.make_vec("CartPole-v1", config.num_envs, "vector_entry_point")

    class Batched(VecEnv):
        def reset(self) -> Any:
            return batch.reset(seed=config.seed)[0]

        def step_async(self, actions: Any) -> None:
            self.actions = actions

        def step_wait(self) -> Any:
            obs, reward, terminated, truncated, _ = batch.step(self.actions)
            return obs, reward, terminated | truncated, infos

        def get_attr(self, *arguments: Any) -> Any:
            return [None]

        close = set_attr = env_method = env_is_wrapped = get_attr

    infos: list[dict[str, Any]] = [{} for _ in range(config.num_envs)]
    spaces = batch.single_observation_space, batch.single_action_space
    env = (
        Batched(config.num_envs, *spaces)
        if batched
        else DummyVecEnv([partial(gymnasium.make, "CartPole-v1")] * config.num_envs)
    )
    size, layers = config.num_envs * config.horizon, [config.hidden] * 2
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


def in_jax(config: Any) -> Callable[[], float]:
    import gymnax
    import jax
    import jax.numpy as jnp
    import optax

    env, settings = gymnax.make("CartPole-v1")
    n, size = config.num_envs, config.num_envs * config.horizon
    updates = -(-config.steps // size) * config.epochs * config.minibatches
    rate = optax.linear_schedule(config.learning_rate, 0, updates)
    optimizer = optax.chain(optax.clip_by_global_norm(config.max_grad_norm), optax.adam(rate, eps=1e-5))

    def new_network(key: Any, outputs: int, gain: float) -> Any:
        shapes = (4, config.hidden), (config.hidden, config.hidden), (config.hidden, outputs)
        layers = zip(jax.random.split(key, 3), shapes, (2**0.5, 2**0.5, gain), strict=True)
        return [
            (jax.nn.initializers.orthogonal(scale)(own, shape), jnp.zeros(shape[1])) for own, shape, scale in layers
        ]

    def apply(network: Any, x: Any) -> Any:
        for weight, bias in network[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        return x @ network[-1][0] + network[-1][1]

    def loss(weights: Any, obs: Any, action: Any, old: Any, advantage: Any, target: Any) -> Any:
        logs = jax.nn.log_softmax(apply(weights[0], obs))
        ratio = jnp.exp(jnp.take_along_axis(logs, action[:, None], 1)[:, 0] - old)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - config.clip, 1 + config.clip) * advantage)
        error = apply(weights[1], obs)[:, 0] - target
        return (0.5 * error**2 - gain + config.entropy_weight * (jnp.exp(logs) * logs).sum(1)).mean()

    def whole_round(carried: Any) -> Any:
        key, weights, moments, *playing = carried

        def play(playing: Any, key: Any) -> Any:
            obs, state, length = playing
            draw, step = jax.random.split(key)
            logs = jax.nn.log_softmax(apply(weights[0], obs))
            action = jax.random.categorical(draw, logs)
            after, state, reward, *flags, _ = jax.vmap(env.step, (0, 0, 0, None))(
                jax.random.split(step, n), state, action, settings
            )
            done, log_prob = jnp.any(jnp.stack(flags), 0), jnp.take_along_axis(logs, action[:, None], 1)[:, 0]
            return (after, state, (length + 1) * ~done), (obs, action, log_prob, reward, done, (length + 1) * done)

        def look_back(later: Any, step: Any) -> Any:
            return (step[0] + config.gamma * config.gae_lambda * step[1] * later,) * 2

        def update(state: Any, minibatch: Any) -> Any:
            change, moments = optimizer.update(jax.grad(loss)(state[0], *minibatch), state[1])
            return (optax.apply_updates(state[0], change), moments), None

        def epoch(state: Any, key: Any) -> Any:
            order = jax.random.permutation(key, size).reshape(config.minibatches, -1)
            return jax.lax.scan(update, state, [x.reshape(size, *x.shape[2:])[order] for x in data])

        key, rollout, shuffles = jax.random.split(key, 3)
        playing, (obs, action, old, reward, done, ended) = jax.lax.scan(
            play, tuple(playing), jax.random.split(rollout, config.horizon)
        )
        value = apply(weights[1], jnp.concatenate([obs, playing[0][None]]))[..., 0]
        errors = reward * (1 - config.gamma) + config.gamma * ~done * value[1:] - value[:-1]
        advantage = jax.lax.scan(look_back, jnp.zeros(n), (errors, ~done), reverse=True)[1]
        data = obs, action, old, (advantage - advantage.mean()) / (advantage.std() + 1e-8), advantage + value[:-1]
        state = jax.lax.scan(epoch, (weights, moments), jax.random.split(shuffles, config.epochs))[0]
        return (key, *state, *playing), ended.sum() / done.sum()

    key, *keys = jax.random.split(jax.random.key(config.seed), 4)
    weights = new_network(keys[0], 2, 0.01), new_network(keys[1], 1, 1.0)
    start = jax.vmap(env.reset, (0, None))(jax.random.split(keys[2], n), settings)
    carried, jitted = [(key, weights, optimizer.init(weights), *start, jnp.zeros(n, int))], jax.jit(whole_round)

    def round() -> float:
        carried[0], mean_return = jitted(carried[0])
        return float(np.asarray(mean_return))

    return round
