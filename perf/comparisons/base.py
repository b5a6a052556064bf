"""A speed target, as two calls to time in turns."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import simulacrum
from simulacrum import timing
from simulacrum.devices import resolve_device
from simulacrum.timing import Call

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

    def calls(self, n: int | None = None, device: str | None = None) -> Pair:
        """It leaves torch set to this comparison's threads."""
        if (device or self.device) == "cuda" and not torch.cuda.is_available():
            raise Unavailable("there is no GPU")
        if self.threads > (os.cpu_count() or 1):
            raise Unavailable(f"it needs {self.threads} cores")
        torch.set_num_threads(self.threads)
        return self.build(n or self.n, resolve_device(device or self.device))

    def measure(self, n: int | None = None, device: str | None = None, rounds: int = 15) -> dict[str, Any]:
        ours, baseline = self.calls(n, device)
        times = timing.race({"ours": ours, "baseline": baseline}, resolve_device(device or self.device), rounds)
        return {"ratio": timing.speedup(times["ours"], times["baseline"])._asdict()}


def need(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Unavailable(f'{package} is not installed: pip install ".[rivals]"')


def stepper(env: Any, n: int, device: torch.device, into_buffers: bool = False, **options: Any) -> Call:
    return timing.stepper(simulacrum.make(env, n, device=device, **options), into_buffers)


def each(name: str, at_least: float, build: Any, sizes: tuple[int, ...], device: str = "cpu", threads: int = 1) -> Any:
    where = "-gpu" if device == "cuda" else ""
    return [Comparison(f"{name}{where}-{n}", at_least, build, n, device, threads) for n in sizes]
