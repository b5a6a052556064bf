"""Recurrent PPO on CartPole, fully jitted in JAX on gymnax, with our GRU network, batch and epochs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simulacrum.learn.config import PPOConfig


def in_jax(config: "PPOConfig") -> Callable[[], float]:
    """Gives a call that does one rollout and its updates, and returns the mean return of episodes that ended."""
    import gymnax
    import jax
    import jax.numpy as jnp
    import optax

    env, env_params = gymnax.make("CartPole-v1")
    n, hidden = config.num_envs, config.hidden
    updates = -(-config.steps // (n * config.horizon)) * config.epochs * config.minibatches
    learning_rate = optax.linear_schedule(config.learning_rate, 0, updates)
    optimizer = optax.chain(optax.clip_by_global_norm(config.max_grad_norm), optax.adam(learning_rate, eps=1e-5))

    def linear(layer: Any, x: jax.Array) -> jax.Array:
        weight, bias = layer
        return x @ weight + bias

    def input_gates(network: Any, obs: jax.Array) -> jax.Array:
        """In an update this takes all steps at once, outside the scan, which is the quicker way."""
        return linear(network["input"], jax.nn.relu(linear(network["encoder"], obs)))

    def cell(network: Any, state: jax.Array, gates: jax.Array, starts: jax.Array) -> jax.Array:
        state = jnp.where(starts[:, None], 0, state)
        reset_x, update_x, new_x = jnp.split(gates, 3, -1)
        reset_h, update_h, new_h = jnp.split(linear(network["state"], state), 3, -1)
        update = jax.nn.sigmoid(update_x + update_h)
        return (1 - update) * jnp.tanh(new_x + jax.nn.sigmoid(reset_x + reset_h) * new_h) + update * state

    def loss(network: Any, minibatch: Any) -> jax.Array:
        first_state, (obs, starts, action, old_log_prob, advantage, value_target) = minibatch

        def step(state: jax.Array, inputs: Any) -> Any:
            state = cell(network, state, *inputs)
            return state, state

        _, states = jax.lax.scan(step, first_state, (input_gates(network, obs), starts))
        outputs = linear(network["heads"], states)
        log_probs = jax.nn.log_softmax(outputs[..., :2])
        ratio = jnp.exp(jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0] - old_log_prob)
        surrogate = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - config.clip, 1 + config.clip) * advantage)
        value_loss = 0.5 * (outputs[..., 2] - value_target) ** 2
        negative_entropy = (jnp.exp(log_probs) * log_probs).sum(-1)
        return (value_loss - surrogate + config.entropy_weight * negative_entropy).mean()

    def whole_round(carry: Any) -> Any:
        key, network, optimizer_state, envs = carry

        def env_step(envs: Any, key: jax.Array) -> Any:
            obs, env_state, length, state, starts = envs
            action_key, step_key = jax.random.split(key)
            state = cell(network, state, input_gates(network, obs), starts)
            outputs = linear(network["heads"], state)
            log_probs = jax.nn.log_softmax(outputs[:, :2])
            action = jax.random.categorical(action_key, log_probs)
            log_prob = jnp.take_along_axis(log_probs, action[:, None], 1)[:, 0]
            next_obs, env_state, reward, *flags, _ = jax.vmap(env.step, (0, 0, 0, None))(
                jax.random.split(step_key, n), env_state, action, env_params
            )
            done = jnp.any(jnp.stack(flags), 0)
            length = length + 1
            recorded = obs, starts, action, log_prob, outputs[:, 2], reward, done, length * done
            return (next_obs, env_state, length * ~done, state, done), recorded

        def gae_step(next_advantage: jax.Array, step: Any) -> Any:
            delta, not_done = step
            advantage = delta + config.gamma * config.gae_lambda * not_done * next_advantage
            return advantage, advantage

        def update(train_state: Any, rows: jax.Array) -> Any:
            network, optimizer_state = train_state
            minibatch = first_state[rows], [x[:, rows] for x in batch]
            changes, optimizer_state = optimizer.update(jax.grad(loss)(network, minibatch), optimizer_state)
            return (optax.apply_updates(network, changes), optimizer_state), None

        def epoch(train_state: Any, key: jax.Array) -> Any:
            return jax.lax.scan(update, train_state, jax.random.permutation(key, n).reshape(config.minibatches, -1))

        key, rollout_key, shuffle_key = jax.random.split(key, 3)
        first_state = envs[3]
        envs, rollout = jax.lax.scan(env_step, envs, jax.random.split(rollout_key, config.horizon))
        obs, starts, action, log_prob, value, reward, done, finished_lengths = rollout
        last_obs, _, _, state, last_starts = envs
        last_value = linear(network["heads"], cell(network, state, input_gates(network, last_obs), last_starts))[:, 2]
        next_value = jnp.concatenate([value[1:], last_value[None]])
        deltas = reward * (1 - config.gamma) + config.gamma * ~done * next_value - value
        _, advantage = jax.lax.scan(gae_step, jnp.zeros(n), (deltas, ~done), reverse=True)
        normalised_advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        batch = obs, starts, action, log_prob, normalised_advantage, advantage + value
        epoch_keys = jax.random.split(shuffle_key, config.epochs)
        (network, optimizer_state), _ = jax.lax.scan(epoch, (network, optimizer_state), epoch_keys)
        # On CartPole an episode's return is its length.
        return (key, network, optimizer_state, envs), finished_lengths.sum() / done.sum()

    shapes = {
        "encoder": (4, hidden),
        "input": (hidden, 3 * hidden),
        "state": (hidden, 3 * hidden),
        "heads": (hidden, 3),
    }
    key, reset_key, *layer_keys = jax.random.split(jax.random.key(config.seed), 2 + len(shapes))
    network = {
        name: (jax.nn.initializers.orthogonal(0.01 if name == "heads" else 1.0)(layer_key, shape), jnp.zeros(shape[1]))
        for layer_key, (name, shape) in zip(layer_keys, shapes.items(), strict=True)
    }
    obs, env_state = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, n), env_params)
    envs = obs, env_state, jnp.zeros(n, int), jnp.zeros((n, hidden)), jnp.ones(n, bool)
    carry = key, network, optimizer.init(network), envs
    jitted_round = jax.jit(whole_round)

    def round() -> float:
        nonlocal carry
        carry, mean_return = jitted_round(carry)
        return float(mean_return)

    return round
