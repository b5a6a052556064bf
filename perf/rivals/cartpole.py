"""CartPole from three libraries, each stepping random actions with its own resets. They draw their own starts."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np


def _actions(n: int, dtype: Any) -> list[np.ndarray]:
    return list(np.random.default_rng(0).integers(2, size=(13, n)).astype(dtype))


def in_gymnasium(n: int) -> Callable[[], Any]:
    import gymnasium

    env, actions = gymnasium.make_vec("CartPole-v1", n, "vector_entry_point"), itertools.cycle(_actions(n, np.int64))
    env.reset(seed=0)
    return lambda: env.step(next(actions))


def in_envpool(n: int) -> Callable[[], Any]:
    import envpool

    env, actions = (
        envpool.make_gymnasium("CartPole-v1", num_envs=n, num_threads=1),
        itertools.cycle(_actions(n, np.int32)),
    )
    env.reset()
    return lambda: env.step(next(actions))


def in_gymnax(n: int) -> Callable[[], Any]:
    from .jax_setup import jax

    import gymnax  # isort: skip

    env, params = gymnax.make("CartPole-v1")

    def advance(carried: Any, actions: Any) -> Any:
        key, keys = jax.random.split(carried[0])
        obs, state, *rest = jax.vmap(env.step, (0, 0, 0, None))(jax.random.split(keys, n), carried[1], actions, params)
        return (key, state), (obs, *rest)

    step, actions = jax.jit(advance, donate_argnums=0), itertools.cycle(map(jax.device_put, _actions(n, np.int32)))
    carried = [(jax.random.key(0), jax.vmap(env.reset, (0, None))(jax.random.split(jax.random.key(1), n), params)[1])]

    def call() -> Any:
        carried[0], outputs = step(carried[0], next(actions))
        return jax.block_until_ready(outputs)

    return call
