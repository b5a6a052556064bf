"""`simulacrum train`."""

import dataclasses
import inspect
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from simulacrum.cli.common import (
    AsJson,
    BackendName,
    Device,
    EnvNames,
    Settings,
    chosen_device,
    make_options,
    one_or_mixed,
    print_json,
    rate,
)
from simulacrum.learn.config import CONFIGS, SETTINGS

_SECONDS_BETWEEN_LINES = 10


def train(
    envs: EnvNames,
    algo: Annotated[str | None, typer.Option(help="ppo (the default) or dqn.")] = None,
    run_dir: Annotated[Path | None, typer.Option(help="A new folder for the run; runs/ENV-NUMBER by default.")] = None,
    resume: Annotated[Path | None, typer.Option(help="A run's folder, or a checkpoint, to go on from.")] = None,
    save: Annotated[bool, typer.Option(help="Write the checkpoint, the log and the learning curve.")] = True,
    device: Device = None,
    backend: BackendName = "auto",
    settings: Settings = None,
    as_json: AsJson = False,
    **given: Any,
) -> None:
    """Train an agent, and score it on fresh episodes. Each built-in env has defaults of its own."""
    options, given = make_options(settings), {name: value for name, value in given.items() if value is not None}
    if not save and (run_dir or resume):
        raise ValueError("--no-save cannot go with --run-dir or --resume")
    config = None if resume and not algo else _config(algo or "ppo", given)
    from simulacrum.learn import loop
    from simulacrum.learn.checkpoints import algorithm_of
    from simulacrum.learn.distributed import launched_by_torchrun
    from simulacrum.learn.loading import LEARNERS

    distributed = launched_by_torchrun()
    config = config or _config("ppo" if distributed else algorithm_of(resume), given)
    place, leads = chosen_device(device, distributed), not distributed or os.environ["RANK"] == "0"
    options |= {"device": place, "backend": backend, "distributed": distributed, "resume": resume}
    options["run_dir"] = run_dir or (loop.NEW_FOLDER if save else None)
    try:
        with (_live_bar if leads and sys.stderr.isatty() else _plain_lines)() as report:
            result = loop.train(LEARNERS[config.algorithm], one_or_mixed(envs), config, report, **options)
    except loop.Interrupted as interrupted:
        if leads:
            typer.echo(f"{interrupted}; go on from it with --resume", err=True)
        raise typer.Exit(130) from None
    if leads:
        _print_result(" ".join(envs), result, place)
    if leads and as_json:
        figures = {**dict(list(result._asdict().items())[1:-2]), **result.details}
        print_json(
            {"env": " ".join(envs), "device": str(place), **figures, "run_dir": result.run_dir and str(result.run_dir)}
        )


def _config(algorithm: str, given: dict[str, Any]) -> Any:
    if algorithm not in CONFIGS:
        raise ValueError(f"--algo must be {' or '.join(CONFIGS)}, got {algorithm!r}")
    for name in given.keys() - CONFIGS[algorithm].usual.keys():
        raise ValueError(f"--{name.replace('_', '-')} is not a setting of {algorithm}")
    return CONFIGS[algorithm](**given)


def _describer() -> Callable[[Any], str]:
    """A report in which no episode ended keeps the last return."""
    latest: dict[str, float] = {}

    def describe(progress: Any) -> str:
        returns = progress.by_env or {"return": progress.mean_return}
        latest.update({name: value for name, value in returns.items() if not math.isnan(value)})
        return ", ".join(
            [*(f"{name} {value:,.2f}" for name, value in latest.items()), f"{rate(progress.steps_per_second)} steps/s"]
        )

    return describe


@contextmanager
def _live_bar() -> Iterator[Callable[[Any], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task, describe = bar.add_task("building", total=None), _describer()
        yield lambda now: bar.update(task, completed=now.steps, total=now.total_steps, description=describe(now))


@contextmanager
def _plain_lines() -> Iterator[Callable[[Any], None]]:
    describe, last = _describer(), (-1, 0.0)

    def report(now: Any) -> None:
        nonlocal last
        text, tenth = describe(now), 10 * now.steps // now.total_steps
        if tenth > last[0] or time.monotonic() > last[1] + _SECONDS_BETWEEN_LINES:
            last = tenth, time.monotonic()
            typer.echo(f"step {now.steps:,} of {now.total_steps:,}: {text}", err=True)

    yield report


def _print_result(name: str, result: Any, place: Any) -> None:
    from simulacrum.runtime.scoring import Estimate

    def shown(entry: dict[str, float]) -> str:
        wins = f", wins {entry['wins']:.1%}" if "wins" in entry else ""
        return f"{Estimate(entry['mean_return'], entry['standard_error'])}{wins}"

    details = result.details
    lines = {env: shown(x) for env, x in details.get("envs", {}).items()}
    lines |= {f"seat {seat}": shown(x) for seat, x in enumerate(details.get("seats", ()))}
    lines |= {f"with {player} instead": shown(x) for player, x in details.get("instead", {}).items()}
    for opponent, seats in details.get("against", {}).items():
        lines |= {f"seat {seat} against {opponent}": shown(x) for seat, x in enumerate(seats)}
    for label, text in lines.items():
        print(f"  {label:{max(map(len, lines))}}  {text}")
    speed = "" if math.isnan(result.steps_per_second) else f" at {rate(result.steps_per_second)} steps/s"
    score, opponent = (
        Estimate(result.mean_return, result.standard_error),
        " against uniform play" * ("against" in details),
    )
    print(
        f"{name}: mean return {score} over {result.episodes:,} fresh episodes{opponent}, "
        f"after {result.steps:,} steps{speed} ({result.backend}, {place})"
    )
    if result.run_dir:
        print(f"the checkpoint, the log and the curve are in {result.run_dir}")


def _with_settings(signature: inspect.Signature) -> inspect.Signature:
    """Every field of a config is an option."""
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for name, setting in SETTINGS.items():
        usual = {
            k: x.usual[name] for k, x in CONFIGS.items() if name in {field.name for field in dataclasses.fields(x)}
        }
        values = " or ".join(dict.fromkeys(f"{x:,}" if type(x) is int else str(x) for x in usual.values()))
        option = typer.Option(
            help=f"{setting.meaning} Usually {values}.",
            rich_help_panel=" and ".join(usual).upper().replace("AND", "and"),
        )
        annotation = Annotated[setting.type | None, option]  # type: ignore[name-defined]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return signature.replace(parameters=parameters)


train.__signature__ = _with_settings(inspect.signature(train))  # type: ignore[attr-defined]
