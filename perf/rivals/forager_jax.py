"""`jit` of `vmap`, with narrow and donated state; and the same under `scan`, which spares the dispatch."""

from typing import Any

import numpy as np
from torch import Tensor

from simulacrum import rng
from simulacrum.math import primitives

from .jax_setup import jax

jnp = jax.numpy
PREFIXES = np.array([[rng.draw_prefix(slot, index) for index in range(6)] for slot in range(6)], np.uint64)
GAINS = np.array([0.1, 0.15, 0.3], np.float32).astype(np.float64)


def mix(x: Any) -> Any:
    x = x + np.uint64(primitives.MIX_INCREMENT)
    for shift, multiplier in primitives.MIX_ROUNDS:
        x = (x ^ (x >> shift)) * np.uint64(multiplier)
    return x ^ (x >> primitives.MIX_LAST_SHIFT)


def begin(seed: Any, episode: Any) -> dict[str, Any]:
    key = mix(mix(np.uint64(rng.key_prefix()) ^ seed) ^ episode)

    def pick(prefixes: Any, n: int) -> Any:
        return ((mix(mix(prefixes ^ key)) >> 1) % n).astype(jnp.int8)

    return {
        "seed": seed,
        "episode": episode,
        "gust": mix(PREFIXES[5, 0] ^ key),
        "x": pick(PREFIXES[0, 0], 8),
        "y": pick(PREFIXES[1, 0], 8),
        "cells": pick(PREFIXES[2], 8) * 8 + pick(PREFIXES[3], 8),  # Negative once eaten.
        "kinds": pick(PREFIXES[4], 3),
        "energy": jnp.float32(1),
        "t": jnp.int8(0),
    }


def observe(state: dict[str, Any]) -> Any:
    def fraction(count: Any, of: int) -> Any:  # XLA would turn a division into an inexact product.
        return jnp.asarray(np.arange(of + 1, dtype=np.float32) / np.float32(of)).at[count].get(mode="promise_in_bounds")

    living = (state["cells"] >= 0).sum(dtype=jnp.int8)
    return jnp.stack(
        [
            fraction(state["x"], 7),
            fraction(state["y"], 7),
            state["energy"],
            fraction(living, 6),
            fraction(state["t"], 80),
        ]
    )


@jax.vmap
def step(state: dict[str, Any], action: Any) -> Any:
    gust = mix(state["gust"] ^ state["t"].astype(jnp.uint64)) >> 11 < np.uint64(np.ceil(0.15 * 2**53))
    heading = action.astype(jnp.int8) + gust
    stride, sideways = 1 - (heading & 2), heading & 1
    x, y = jnp.clip(state["x"] + stride * sideways, 0, 7), jnp.clip(state["y"] + stride * (1 - sideways), 0, 7)
    eaten, kinds = state["cells"] == x * 8 + y, state["kinds"]
    gained = jnp.where(eaten, jnp.where(kinds == 0, GAINS[0], jnp.where(kinds == 1, GAINS[1], GAINS[2])), 0).sum()
    energy = (state["energy"] - np.float32(0.02)) + gained.astype(jnp.float32)
    state = {
        **state,
        "x": x,
        "y": y,
        "cells": jnp.where(eaten, -1, state["cells"]),
        "energy": energy,
        "t": state["t"] + 1,
    }
    over = (state["cells"] < 0).all() | (energy <= 0) | (state["t"] == 80)
    fresh = begin(state["seed"], state["episode"] + 1)
    after = {name: jnp.where(over, fresh[name], value) for name, value in state.items()}
    return after, (observe(after), 10.0 * gained + -0.1, over, jnp.bool_(False), observe(state))


class Forager:
    """With `scan`, `step` takes many batches of actions stacked."""

    def __init__(self, seeds: Tensor, scan: bool = False) -> None:
        self.device = jax.devices("gpu" if seeds.is_cuda else "cpu")[0]
        with jax.enable_x64():
            words = self.actions(seeds).view(jnp.uint64)
            self.state = jax.jit(jax.vmap(begin))(words, jnp.zeros_like(words))
        self._step = jax.jit(
            (lambda state, actions: jax.lax.scan(step, state, actions)) if scan else step, donate_argnums=0
        )

    def actions(self, batch: Tensor) -> Any:
        with jax.enable_x64():
            return jax.device_put(batch.cpu().numpy(), self.device)

    def step(self, actions: Any) -> Any:
        with jax.enable_x64():
            self.state, outputs = self._step(self.state, actions)
        return jax.block_until_ready(outputs)
