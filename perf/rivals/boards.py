"""Pgx's board games, jitted whole: pick a legal action, step, and start finished games again."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

NAMES = {"connect_four": "connect_four", "leduc": "leduc_holdem"}


def in_pgx(name: str, n: int) -> Callable[[], Any]:
    """Like ours, it is handed its random numbers for the pick. Its keys for the resets are also made beforehand."""
    from .jax_setup import jax

    import pgx  # isort: skip
    from pgx.experimental import auto_reset  # isort: skip

    env = pgx.make(NAMES[name])
    step = jax.vmap(auto_reset(env.step, env.init))

    def advance(state: Any, scores: Any, keys: Any) -> Any:
        return step(state, jax.numpy.where(state.legal_action_mask, scores, -1).argmax(1), keys)

    scores = map(jax.device_put, np.random.default_rng(0).random((13, n, env.num_actions), np.float32))
    keys = jax.random.split(jax.random.PRNGKey(0), (14, n))
    given, jitted = itertools.cycle(list(zip(scores, keys, strict=False))), jax.jit(advance, donate_argnums=0)
    state = [jax.tree.map(jax.numpy.copy, jax.jit(jax.vmap(env.init))(keys[-1]))]

    def call() -> Any:
        state[0] = jax.block_until_ready(jitted(state[0], *next(given)))

    return call
