"""What `simulacrum train` reaches with each env's defaults, run as a user would: a new process and an empty cache."""

import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from simulacrum.cli.common import rate
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.defaults import defaults_for
from simulacrum.rules.game import CPU

from .comparisons.learning import jax_round, our_round

_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


class Run(NamedTuple):
    arguments: str
    target: str
    seeds: int = 3
    launcher: tuple[str, ...] = ()


RUNS = [
    Run("cartpole", "475 in 30 s"),
    Run("cartpole", "475 in 30 s", launcher=_TORCHRUN),
    Run("pendulum", "-200 in 90 s"),
    Run("acrobot", "-100 in 90 s"),
    Run("mountain_car", ""),
    Run("forager", "0.2 in 45 s"),
    Run("forager --set see_berries=true", "7.5 in 180 s"),
    Run("cartpole --algo dqn", "475 in 120 s"),
    Run("leduc", "", 1),
    Run("connect_four", "95% from either seat in 180 s", 1),
    Run("bucket_brigade", "above uniform and free riders in 180 s", 1),
    Run("cartpole acrobot pendulum forager", "450, -120, -300, 0 in 300 s", 2),
]


def trained(run: Run, seed: int) -> tuple[dict[str, Any], float]:
    command = [sys.executable, *run.launcher, "-m", "simulacrum", "train", *run.arguments.split(), "--json"]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "XDG_CACHE_HOME": folder, "PYTHONPATH": str(Path(__file__).parents[1])}
        started = time.perf_counter()
        done = subprocess.run(
            [*command, f"--seed={seed}", "--device=cpu"], cwd=folder, env=environment, capture_output=True, check=True
        )
        return json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - started


def _number(entry: dict[str, float], error: bool = False) -> str:
    value = entry["mean_return"]
    digits = max(0, 2 - math.floor(math.log10(abs(value) or 1)))
    text = f"{value:,.{digits}f}"
    if error:
        text += f" ± {entry['standard_error']:,.{digits}f}"
    return text


def _outcome(result: dict[str, Any]) -> str:
    if "envs" in result:
        return ", ".join(map(_number, result["envs"].values()))
    if "against" in result:
        wins = " and ".join(f"{seat['wins']:.1%}" for seat in result["against"]["uniform"])
        return f"{_number(result)} against uniform play; wins {wins}"
    others = [f"{name} {_number(x, error=True)}" for name, x in result.get("instead", {}).items()]
    return "; ".join([_number(result, error=bool(others)), *others])


def rows() -> Iterator[list[str]]:
    for run in RUNS:
        results = []
        seconds = []
        for seed in range(run.seeds):
            result, took = trained(run, seed)
            results.append(result)
            seconds.append(took)
        fastest = f"{min(seconds):.0f}"
        slowest = f"{max(seconds):.0f}"
        span = fastest if fastest == slowest else f"{fastest} to {slowest}"
        name = f"`{run.arguments}`, on two processes" if run.launcher else f"`{run.arguments}`"
        row = [name, run.target, "; ".join(map(_outcome, results)), span, rate(results[0]["steps_per_second"])]
        print(row, flush=True)
        yield row


def seconds_to_475() -> Iterator[list[str]]:
    """The time until a round's episodes first average 475. The first round, which compiles, is timed separately."""
    for name in ("simulacrum", "JAX"):
        with multiprocessing.get_context("spawn").Pool(1) as new_process, tempfile.TemporaryDirectory() as cache:
            yield new_process.apply(_seconds_to_475, (name, cache))


def _seconds_to_475(name: str, empty_cache: str) -> list[str]:
    os.environ["XDG_CACHE_HOME"] = empty_cache
    torch.set_num_threads(2)
    first_round_seconds = []
    times = []
    for seed in range(3):
        config = PPOConfig(seed=seed).filled(defaults_for("ppo", "cartpole", {}))
        started = time.perf_counter()
        play = jax_round(config) if name == "JAX" else our_round(config, CPU)
        play()
        first_round_seconds.append(time.perf_counter() - started)
        reached = any(play() >= 475 for _ in range(config.steps // (config.num_envs * config.horizon)))
        times.append(f"{time.perf_counter() - started - first_round_seconds[-1]:.2f}" if reached else "never")
    return [name, ", ".join(times), f"{first_round_seconds[0]:.1f}"]
