"""`simulacrum bench`."""

import time
from typing import Annotated, TypedDict

import typer

from simulacrum.cli.common import (
    AsJson,
    Device,
    EnvName,
    Settings,
    chosen_device,
    make_options,
    positive_count,
    print_json,
    rate,
)

_DEFAULT_CPU_ENVS = 8192
_DEFAULT_GPU_ENVS = 2**20


class _Measurement(TypedDict):
    backend: str
    num_envs: int
    steps_per_second: float  # The median.
    quartiles: list[float]
    make_seconds: float


def bench(
    env: EnvName,
    num_envs: Annotated[
        list[int] | None,
        typer.Option(
            parser=positive_count,
            metavar="<int>",
            help="The batch size to time; repeatable.",
            show_default=f"{_DEFAULT_CPU_ENVS:,} on a CPU, {_DEFAULT_GPU_ENVS:,} on a GPU",
        ),
    ] = None,
    device: Device = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            help="Time only this backend (triton, simd or torch); repeatable.",
            show_default="all that the device can run",
        ),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Maximum number of CPU threads.", show_default="torch's own setting")
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Time env.step on each available backend, with random actions and including all outputs and resets."""
    options = make_options(settings, env)
    import torch
    from rich.console import Console
    from rich.table import Table

    from simulacrum import FusionError, make
    from simulacrum.errors import KernelUnavailable
    from simulacrum.runtime.factory import available_backends
    from simulacrum.tools import timing

    place = chosen_device(device)
    if threads:
        torch.set_num_threads(threads)
    # Triton's CPU interpreter is for tests, so it is timed only when asked for.
    backends = backend or [name for name in available_backends(place) if (name, place.type) != ("triton", "cpu")]
    results: list[_Measurement] = []
    default_envs = _DEFAULT_GPU_ENVS if place.type == "cuda" else _DEFAULT_CPU_ENVS
    for n in num_envs or [default_envs]:
        steppers = {}
        build_seconds = {}
        for name in backends:
            started = time.perf_counter()
            try:
                made = make(env, n, device=place, backend=name, **options)
            except (FusionError, KernelUnavailable) as error:
                if backend:
                    raise
                typer.echo(f"{name} left out: {error}", err=True)
                continue
            build_seconds[name] = time.perf_counter() - started
            steppers[name] = timing.stepper(made)
        for name, times in timing.race(steppers, place, round_seconds=0.1).items():
            speed = timing.Quartiles.of([n / seconds for seconds in times])
            results.append(
                {
                    "backend": name,
                    "num_envs": n,
                    "steps_per_second": speed.median,
                    "quartiles": [speed.low, speed.high],
                    "make_seconds": build_seconds[name],
                }
            )

    hardware = timing.hardware(place)
    print(f"{env} on {hardware}")
    table = Table("backend", "num_envs", "steps/s", "quartiles", "per call", "make", box=None)
    for row in results:
        quartiles = " to ".join(map(rate, row["quartiles"]))
        call = f"{row['num_envs'] / row['steps_per_second'] * 1e6:,.1f} us"
        table.add_row(
            row["backend"],
            f"{row['num_envs']:,}",
            rate(row["steps_per_second"]),
            quartiles,
            call,
            f"{row['make_seconds']:.1f} s",
        )
    Console().print(table)
    if as_json:
        print_json({"env": env, "device": str(place), "hardware": hardware, "results": results})
