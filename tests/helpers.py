"""What several test files share."""

import ast
import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import simulacrum
from simulacrum.support.tensors import first_difference, leaves

ROOT = Path(__file__).parents[1]
REAL_GPU = torch.cuda.is_available()
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
TRITON = gpu("triton")
BACKENDS = ("torch", "simd", TRITON)
DEVICE_OF = {"torch": "cpu", "simd": "cpu", "triton": "cuda"}
# What goes between `python` and a program that needs a GPU.
WITH_GPU = () if REAL_GPU else ("-m", "tests.emulated_gpu")
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="triton is not installed")


def large(*values, **options):
    """Parameters of a GPU test whose kernels take long to compile."""
    return pytest.param(*values, marks=[pytest.mark.gpu, pytest.mark.large], **options)


def on_fused_backends(cases, slow_to_compile):
    """Each case with "simd" and with "triton"."""
    on_triton = [large(case, "triton") if case in slow_to_compile else gpu(case, "triton") for case in cases]
    return [*((case, "simd") for case in cases), *on_triton]


def sized(on_card, emulated):
    """The emulated GPU runs the same test on less work."""
    return on_card if REAL_GPU else emulated


@contextlib.contextmanager
def no_host_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def make(env, n, backend, **options):
    made = simulacrum.make(env, n, backend=backend, device=DEVICE_OF[backend], **options)
    assert made.backend == backend
    return made


def assert_same(got, expected, context=""):
    """The same structure, dtypes, shapes and bits."""
    got, expected = leaves(got), leaves(expected)
    assert got.keys() == expected.keys(), context
    difference = first_difference(got, got.values(), [expected[name] for name in got])
    assert difference is None, f"{context}: {difference}"


def random_actions(env, steps, seed=0):
    generator = torch.Generator(env.device).manual_seed(seed)
    return [env.sample_actions(generator).cpu() for _ in range(steps)]


def play(env, actions):
    return [env.step(batch.to(env.device)) for batch in actions]


def assert_matches_torch(rules, backend, n=37, steps=30, min_resets=1, **options):
    fused, eager = make(rules, n, backend, **options), make(rules, n, "torch", **options)
    assert_same(fused.reset(seed=1), eager.reset(seed=1), "reset")
    actions = random_actions(eager, steps)
    expected = play(eager, actions)
    assert_same(play(fused, actions), expected, backend)
    assert_same(fused.state_dict(), eager.state_dict(), "state")
    assert sum(int((step.terminated | step.truncated).sum()) for step in expected) >= min_resets
    return fused


def reference_run(reference_class, seeds, actions, max_steps=None, **params):
    """What the contract makes of a scalar reference: the first observation, then each step's results."""
    rows = []
    for row, seed in enumerate(seeds.tolist()):
        reference, episode, t = reference_class(**params), 0, 0
        results = [reference.observe(reference.reset(seed, episode))]
        for batch in actions:
            state, reward, terminated, _ = reference.step(batch[row].tolist())
            t += 1
            final_obs, truncated = reference.observe(state), t == max_steps
            if terminated or truncated:
                episode, t = episode + 1, 0
                state = reference.reset(seed, episode)
            results.append((reference.observe(state), reward, terminated, truncated, final_obs))
        rows.append(results)
    first, *steps = zip(*rows, strict=True)
    stacked = [[torch.from_numpy(np.array(column)) for column in zip(*step, strict=True)] for step in steps]
    return torch.from_numpy(np.array(first)), [simulacrum.Step(*step[:4], {"final_obs": step[4]}) for step in stacked]


def package_sources():
    """The path and the syntax tree of each module that is installed."""
    paths = [path for folder in ("simulacrum", "kernels", "reference") for path in (ROOT / folder).rglob("*.py")]
    return [(path, ast.parse(path.read_text("utf-8"))) for path in paths]


def environment(**variables):
    """For a new process that imports this checkout."""
    path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)])
    return os.environ | {"PYTHONPATH": path} | variables


def run_python(*arguments, check=True, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
