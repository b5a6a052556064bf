"""Every command that takes a batch size, at four of them: `python -m perf.commands [WORD]`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

SIZES = (1, 100, 10_000, 1_000_000)
_CARTPOLE = "cartpole --set gravity=3.7 --set max_steps=77"
# A training run is about 32 steps of each row, so that its work is in line with the batch.
COMMANDS = {
    "kernel": f"kernel {_CARTPOLE} --num-envs {{n}}",
    "bench": f"bench {_CARTPOLE} --device cpu --num-envs {{n}}",
    "autotune --seconds 15": f"autotune {_CARTPOLE} --device cpu --seconds 15 --num-envs {{n}}",
    "validate --only backends": f"validate {_CARTPOLE} --only backends --steps 10 --num-envs {{rows}}",
    "train": f"train {_CARTPOLE} --device cpu --steps {{steps}} --horizon 16 --num-envs {{n}}",
    "train --algo dqn": f"train {_CARTPOLE} --algo dqn --device cpu --steps {{steps}} --num-envs {{n}}",
}
_MEASURED = """
import atexit, runpy
from perf import memory
atexit.register(lambda: print(memory.peak_bytes()))
runpy.run_module("simulacrum", run_name="__main__")
"""


def cost(command: str, n: int, folder: str) -> str:
    arguments = command.format(n=n, rows=max(2, n), steps=32 * n).split()
    environment = {**os.environ, "XDG_CACHE_HOME": folder, "PYTHONPATH": str(Path(__file__).parents[1])}
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _MEASURED, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(f"simulacrum {' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
    return f"{seconds:.1f} s, {int(done.stdout.split()[-1]) / 2**30:.2f} GiB"


def rows(word: str = "") -> Iterator[list[str]]:
    for name in (name for name in COMMANDS if word in name):
        with tempfile.TemporaryDirectory() as folder:
            cost(COMMANDS[name], 3, folder)  # It fills the kernel cache.
            yield [f"`{name}`", *(cost(COMMANDS[name], n, folder) for n in SIZES)]


if __name__ == "__main__":
    for row in rows(*sys.argv[1:]):
        print(*(f"{x:24}" for x in row), flush=True)
