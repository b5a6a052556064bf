"""A speed target, as two calls to time in turns."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

import simulacrum
from simulacrum.support.devices import resolve_device
from simulacrum.tools import timing
from simulacrum.tools.timing import Call

Pair = tuple[Call, Call]


class Unavailable(Exception):
    """The GPU, the cores or the rival that a comparison needs."""


class Comparison(NamedTuple):
    name: str  # It starts with the env's, so that `pytest --benchmark -k NAME` selects it.
    at_least: float
    build: Callable[[int, torch.device], Pair]
    n: int
    device: str = "cpu"
    threads: int = 1
    busy: bool = False  # Whether other programs run on all cores but one.

    @contextmanager
    def prepared(self) -> Iterator[Pair]:
        """The two calls. Inside this, torch has this comparison's threads, and the machine its load."""
        if self.device == "cuda" and not torch.cuda.is_available():
            raise Unavailable("there is no GPU")
        if self.threads > (os.cpu_count() or 1):
            raise Unavailable(f"it needs {self.threads} cores")
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            calls = self.build(self.n, resolve_device(self.device))
            with _all_cores_but_one_taken() if self.busy else nullcontext():
                yield calls
        finally:
            torch.set_num_threads(threads)

    def measure(self, rounds: int = 15) -> dict[str, Any]:
        with self.prepared() as (ours, baseline):
            times = timing.race({"ours": ours, "baseline": baseline}, resolve_device(self.device), rounds)
        return {"ratio": timing.speedup(times["ours"], times["baseline"])._asdict()}


@contextmanager
def _all_cores_but_one_taken() -> Iterator[None]:
    """By other programs, which end by themselves if we are killed."""
    spin = "import time\nend = time.monotonic() + 300\nwhile time.monotonic() < end: pass"
    others = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range((os.cpu_count() or 1) - 1)]
    try:
        yield
    finally:
        for process in others:
            process.kill()
            process.wait()


def need(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Unavailable(f'{package} is not installed: pip install ".[rivals]"')


def stepper(env: Any, n: int, device: torch.device, into_buffers: bool = False, **options: Any) -> Call:
    return timing.stepper(simulacrum.make(env, n, device=device, **options), into_buffers)


def each(name: str, at_least: float, build: Any, sizes: tuple[int, ...], device: str = "cpu", threads: int = 1) -> Any:
    where = "-gpu" if device == "cuda" else ""
    return [Comparison(f"{name}{where}-{n}", at_least, build, n, device, threads) for n in sizes]
