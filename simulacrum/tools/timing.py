"""Timing that holds on a noisy machine: contenders take turns, and are compared round by round."""

import itertools
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from simulacrum import legal
from simulacrum.contract.outputs import Step
from simulacrum.runtime.env import Env
from simulacrum.support import cuda_graphs

Call = Callable[[], object]
# Episodes start together, so resets come in waves until they have drifted apart.
SETTLING_STEPS = 300
_SETTLING_SECONDS = 1.0
_ACTION_BATCHES = 13


class Quartiles(NamedTuple):
    """A median, with the lower and the upper quartile."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Quartiles":
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0])
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, low, high)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_per_call(call: Call, repeats: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def waiting_after(count: int, call: Call, device: torch.device) -> Call:
    """The same call, for another library's timer: it waits for a GPU after every `count` calls."""
    if device.type != "cuda":
        return call
    calls_made = itertools.count(1)

    def call_and_wait() -> None:
        call()
        if next(calls_made) % count == 0:
            synchronize(device)

    return call_and_wait


def repeats_to_fill(call: Call, seconds: float, device: torch.device) -> int:
    """How many calls take about that long. Finding out also warms the call up."""
    call()
    count = 1
    while True:
        each = seconds_per_call(call, count, device)
        if each * count >= seconds / 4:
            return max(1, round(seconds / each))
        count *= 4


def race(
    contenders: Mapping[str, Call], device: torch.device, rounds: int = 11, round_seconds: float = 0.03
) -> dict[str, list[float]]:
    """Each contender's seconds per call in each round."""
    repeats = {name: repeats_to_fill(call, round_seconds, device) for name, call in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            times[name].append(seconds_per_call(call, repeats[name], device))
    return times


def speedup(times: Sequence[float], baseline: Sequence[float]) -> Quartiles:
    """How many times as fast as the baseline, compared round by round."""
    return Quartiles.of([theirs / ours for ours, theirs in zip(times, baseline, strict=True)])


def random_actions(env: Env) -> list[torch.Tensor]:
    generator = torch.Generator(env.device).manual_seed(0)
    return [env.sample_actions(generator) for _ in range(_ACTION_BATCHES)]


def settled(call: Call, device: torch.device) -> Call:
    """Runs a stepping call until its episodes have drifted apart, or for a second at most, and returns it."""
    deadline = time.perf_counter() + _SETTLING_SECONDS
    for _ in range(SETTLING_STEPS):
        if time.perf_counter() < deadline:
            call()
    synchronize(device)
    return call


def stepper(env: Env, into_buffers: bool = False) -> Call:
    """Resets the env, and gives a call that steps it with random actions: all outputs and resets, no policy.

    Where there is a legal mask, the call also picks among the legal actions.
    """
    _, info = env.reset(seed=0)
    step = env.step
    out = env.buffers() if into_buffers else None
    if "legal_mask" not in info:
        next_actions = itertools.cycle(random_actions(env)).__next__
        return settled(lambda: step(next_actions(), out), env.device)

    choose = _legal_chooser(env)
    mask = info["legal_mask"]
    if out is not None:  # A CUDA graph of the call must read the mask from where each step writes it.
        mask = out.step.info["legal_mask"].copy_(mask)

    def play() -> Step:
        nonlocal mask
        result = step(choose(mask), out)
        mask = result.info["legal_mask"]
        return result

    return settled(play, env.device)


def _legal_chooser(env: Env) -> Callable[[torch.Tensor], torch.Tensor]:
    """Gives a function from a legal mask to random legal actions."""
    generator = torch.Generator(env.device).manual_seed(0)
    bits = torch.randint(2**63 - 1, (_ACTION_BATCHES, env.num_envs), device=env.device, generator=generator)
    next_seeds = itertools.cycle(bits.unbind()).__next__
    if env.interface.actions.shape or env.interface.actions.low:  # `legal.sample` makes one choice, counted from 0.
        return lambda mask: env.scripted_actions("uniform", seeds=next_seeds(), seen=(None, {"legal_mask": mask}))
    actions = torch.empty_like(bits[0])
    return lambda mask: legal.sample(mask, next_seeds(), out=actions)


def captured(call: Call, device: torch.device, times: int = 1) -> Call:
    """A call that does `call` that many times: on a GPU, by replaying a CUDA graph."""

    def repeated() -> None:
        for _ in range(times):
            call()

    if device.type != "cuda":
        return call if times == 1 else repeated
    (graph,) = cuda_graphs.capture([repeated], device)
    graph.recorded = call  # type: ignore[attr-defined]  # A graph holds only addresses, so keep their owners alive.
    return graph.replay


def copier(nbytes: int, device: torch.device) -> Call:
    """A plain copy that moves as many bytes, reads and writes together: the memory's own limit."""
    source = torch.ones(max(1, nbytes // 16), dtype=torch.int64, device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def hardware(device: torch.device) -> str:
    """A description of the device, to print beside a timing."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    from simulacrum.kernels import availability, cpu

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    name = model[1] if model else platform.processor() or platform.machine()
    threads = f"{torch.get_num_threads()} of {os.cpu_count()} threads"
    if availability.why_no_cpu_kernels():
        return f"{name}, {threads}"
    machine = cpu.Machine.host()
    return f"{name} ({machine.cpu}, {machine.vector_bits}-bit vectors), {threads}"
