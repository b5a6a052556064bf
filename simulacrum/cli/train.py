"""`simulacrum train`."""

import inspect
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulacrum.cli.common import (
    AsJson,
    BackendName,
    Device,
    EnvNames,
    Settings,
    chosen_device,
    count,
    make_options,
    one_or_mixed,
    print_json,
    rate,
)
from simulacrum.learn.config import CONFIGS, MIN_REPLAY_STEPS_PER_ENV, SETTINGS, Config, SettingValue
from simulacrum.learn.defaults import GAME_DEFAULTS

if TYPE_CHECKING:
    import torch

    from simulacrum.learn.evaluation import ScoreEntry
    from simulacrum.learn.loop import Progress, Result

_SECONDS_BETWEEN_LINES = 10
_GENERAL_DEFAULTS = {algorithm: config().filled({}).given() for algorithm, config in CONFIGS.items()}


def train(
    envs: EnvNames,
    algo: Annotated[
        str | None, typer.Option(help="The algorithm: ppo or dqn.", show_default="ppo, or the resumed run's")
    ] = None,
    network: Annotated[
        str | None,
        typer.Option(help="mlp, cnn, gru, lstm, or your own as file.py:Class.", show_default="mlp, or cnn for images"),
    ] = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(
            help="A new or empty folder to save the run in.", show_default="runs/ENV-NUMBER, or the resumed run's"
        ),
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(help="Continue from this run folder or checkpoint file, with its saved settings.")
    ] = None,
    allow_changed: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Resume although this has changed: rules, network, or before_round; repeatable."
        ),
    ] = None,
    save: Annotated[bool, typer.Option(help="Write the checkpoint, the log and the learning curve.")] = True,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write the log as TensorBoard events.")
    ] = False,
    device: Device = None,
    backend: BackendName = "auto",
    settings: Settings = None,
    as_json: AsJson = False,
    **config_options: Any,
) -> None:
    """Train an agent with PPO or DQN, and then evaluate it on new episodes.

    Built-in games have defaults of their own for some options, which are listed at the end.
    """
    options = make_options(settings, one_or_mixed(envs))
    given = {name: value for name, value in config_options.items() if value is not None}
    if not save and (run_dir or resume or tensorboard):
        raise ValueError("--no-save cannot go with --run-dir, --resume or --tensorboard")
    if algo or not resume:  # This needs no checkpoint, so a bad setting is refused before torch is imported.
        config = _config(algo or "ppo", given)
    from simulacrum.learn import loop
    from simulacrum.learn.checkpoints import algorithm_of
    from simulacrum.learn.distributed import launched_by_torchrun
    from simulacrum.learn.loading import LEARNERS

    distributed = launched_by_torchrun()
    if resume and not algo:  # Only PPO runs on several ranks, and only rank 0 need have the file.
        config = _config("ppo" if distributed else algorithm_of(resume), given)
    place = chosen_device(device, distributed)
    is_leader = not distributed or os.environ["RANK"] == "0"
    options |= {"device": place, "backend": backend, "distributed": distributed, "resume": resume}
    options |= {name: value for name, value in (("network", network), ("tensorboard", tensorboard)) if value}
    options["allow_changed"] = allow_changed or ()
    options["run_dir"] = (run_dir or loop.NEW_FOLDER) if save else None
    reporter = _live_bar if is_leader and sys.stderr.isatty() else _plain_lines
    try:
        with reporter() as report:
            result = loop.train(LEARNERS[config.algorithm], one_or_mixed(envs), config, report, **options)
    except loop.Interrupted as interrupted:
        if is_leader:
            typer.echo(f"{interrupted}; go on from it with --resume", err=True)
        raise typer.Exit(130) from None
    if is_leader:
        _print_result(" ".join(envs), result, place)
        if as_json:
            _print_result_as_json(" ".join(envs), result, place)
        if "error" in result.details:
            raise typer.Exit(1)


def _config(algorithm: str, given: Mapping[str, Any]) -> Config:
    if algorithm not in CONFIGS:
        raise ValueError(f"--algo must be {' or '.join(CONFIGS)}, got {algorithm!r}")
    for name in given:
        if name not in _GENERAL_DEFAULTS[algorithm]:
            raise ValueError(f"--{name.replace('_', '-')} is not a setting of {algorithm}")
    return CONFIGS[algorithm](**given)


def _progress_describer() -> Callable[["Progress"], str]:
    """A report in which no episode ended keeps showing the last return."""
    from simulacrum.runtime.scoring import with_digits

    latest: dict[str, float] = {}

    def describe(progress: "Progress") -> str:
        returns = progress.by_env or {"return": progress.mean_return}
        latest.update({name: value for name, value in returns.items() if not math.isnan(value)})
        parts = [f"{name} {with_digits(value, 4)}" for name, value in latest.items()]
        parts.append(f"{rate(progress.steps_per_second)} steps/s")
        return ", ".join(parts)

    return describe


@contextmanager
def _live_bar() -> Iterator[Callable[["Progress"], None]]:
    from rich import progress as bars
    from rich.console import Console

    description = bars.TextColumn("{task.description}", markup=False)
    columns = bars.BarColumn(20), bars.TaskProgressColumn(), bars.TimeRemainingColumn(), description
    describe = _progress_describer()
    with bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task("building", total=None)

        def report(progress: "Progress") -> None:
            bar.update(task, completed=progress.steps, total=progress.total_steps, description=describe(progress))

        yield report


@contextmanager
def _plain_lines() -> Iterator[Callable[["Progress"], None]]:
    """Prints a line at each tenth of the run, and in between if a tenth takes long."""
    describe = _progress_describer()
    last_tenth = -1
    last_time = 0.0

    def report(progress: "Progress") -> None:
        nonlocal last_tenth, last_time
        text = describe(progress)
        tenth = 10 * progress.steps // progress.total_steps
        if tenth > last_tenth or time.monotonic() > last_time + _SECONDS_BETWEEN_LINES:
            last_tenth = tenth
            last_time = time.monotonic()
            typer.echo(f"step {progress.steps:,} of {progress.total_steps:,}: {text}", err=True)

    yield report


def _print_result(name: str, result: "Result", device: "torch.device") -> None:
    from simulacrum.runtime.scoring import Estimate

    def shown(entry: "ScoreEntry") -> str:
        wins = f", wins {entry['wins']:.1%}" if "wins" in entry else ""
        return f"{Estimate(entry['mean_return'], entry['standard_error'])}{wins}"

    details = result.details
    lines = {env: shown(x) for env, x in details.get("envs", {}).items()}
    lines |= {f"seat {seat}": shown(x) for seat, x in enumerate(details.get("seats", ()))}
    lines |= {f"with {player} instead": shown(x) for player, x in details.get("instead", {}).items()}
    for opponent, seats in details.get("against", {}).items():
        lines |= {f"seat {seat} against {opponent}": shown(x) for seat, x in enumerate(seats)}
    label_width = max(map(len, lines), default=0)
    for label, text in lines.items():
        print(f"  {label:{label_width}}  {text}")

    score = Estimate(result.mean_return, result.standard_error)
    against = " against uniform play" if "against" in details else ""
    speed = "" if math.isnan(result.steps_per_second) else f" at {rate(result.steps_per_second)} steps/s"
    outcome = f"mean return {score} over {result.episodes:,} fresh episodes{against}"
    if "cut_episodes" in details:
        outcome += f", {details['cut_episodes']:,} of them cut at {details['cut_at_steps']:,} steps"
    if "error" in details:
        outcome = f"the evaluation failed ({details['error']})"
    print(f"{name}: {outcome}, after {result.steps:,} steps{speed} ({result.backend}, {device})")
    if result.run_dir:
        print(f"the checkpoint, the log and the curve are in {result.run_dir}")


def _print_result_as_json(name: str, result: "Result", device: "torch.device") -> None:
    print_json(
        {
            "env": name,
            "device": str(device),
            "mean_return": result.mean_return,
            "standard_error": result.standard_error,
            "episodes": result.episodes,
            "steps": result.steps,
            "steps_per_second": result.steps_per_second,
            "backend": result.backend,
            **result.details,
            "run_dir": str(result.run_dir) if result.run_dir else None,
        }
    )


def game_defaults_help() -> str:
    """The end of `--help`: each built-in game's own defaults, written as the options that would give them."""
    paragraphs = ["The games' own defaults (from simulacrum/learn/defaults.py):"]
    for algorithm, games in GAME_DEFAULTS.items():
        for game, config in games.items():
            options = " ".join(_as_option(name, value) for name, value in config.given().items())
            paragraphs.append(f"{algorithm.upper()} on {game}: {options}")
    paragraphs.append("A subclass has its game's defaults. With --set max_steps, no default --train-limit applies.")
    return "\n\n".join(paragraphs)


def _as_option(name: str, value: SettingValue) -> str:
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{option}" if value else f"--no-{option}"
    return f"--{option}={value}"


def _default_help(name: str, algorithms: list[str]) -> str:
    """A setting's general default under each of its algorithms, and whether a game can replace it."""
    values = {algorithm: _shown(_GENERAL_DEFAULTS[algorithm][name]) for algorithm in algorithms}
    if len(set(values.values())) == 1:
        text = values[algorithms[0]]
    else:
        text = " and ".join(f"{value} for {algorithm.upper()}" for algorithm, value in values.items())
    if any(name in config.given() for games in GAME_DEFAULTS.values() for config in games.values()):
        text += ", unless the game has its own below"
    if name == "capacity":
        text += f"; at least {MIN_REPLAY_STEPS_PER_ENV} times --num-envs"
    return text


def _shown(value: SettingValue) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _with_config_options(signature: inspect.Signature) -> inspect.Signature:
    """Replaces `**config_options` with an option for each setting, since typer reads its options off the signature."""
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for name, setting in SETTINGS.items():
        algorithms = [algorithm for algorithm, defaults in _GENERAL_DEFAULTS.items() if name in defaults]
        only = f"{algorithms[0].upper()} only. " if len(algorithms) == 1 else ""
        option = typer.Option(
            *(("--learning-rate", "--lr") if name == "learning_rate" else ()),
            help=only + setting.help,
            show_default=_default_help(name, algorithms),
            parser=count if setting.type is int else None,
            metavar="<int>" if setting.type is int else None,
        )
        annotation = Annotated[setting.type | None, option]  # type: ignore[name-defined]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return signature.replace(parameters=parameters)


train.__signature__ = _with_config_options(inspect.signature(train))  # type: ignore[attr-defined]
