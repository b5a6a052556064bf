"""Starts JAX on an equal footing with our one-thread runs."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

jax.config.update("jax_cpu_enable_async_dispatch", False)

# XLA sizes its pool by the cores that it may use when it starts, and has no other switch for that.
if hasattr(os, "sched_getaffinity"):
    _cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(_cores)})
    jax.devices()
    os.sched_setaffinity(0, _cores)

__all__ = ["jax"]
