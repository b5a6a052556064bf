"""`simulacrum train`."""

import dataclasses
import inspect
from typing import Annotated, Any

import typer

from simulacrum.cli.common import (
    AsJson,
    BackendName,
    Device,
    EnvName,
    Settings,
    chosen_device,
    make_options,
    print_json,
    rate,
)
from simulacrum.learn.config import PPOConfig


def train(
    env: EnvName,
    device: Device = None,
    backend: BackendName = "auto",
    settings: Settings = None,
    as_json: AsJson = False,
    **ppo_settings: Any,
) -> None:
    """Train an agent with PPO, and score it on fresh episodes."""
    config, options = PPOConfig(**ppo_settings), make_options(settings)
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    from simulacrum.learn import ppo

    place = chosen_device(device)
    columns = (BarColumn(), TaskProgressColumn(), "{task.description}", TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("building", total=None)

        def report(progress: ppo.Progress) -> None:
            text = f"return {progress.mean_return:.2f}, {rate(progress.steps_per_second)} steps/s"
            bar.update(task, completed=progress.steps, total=progress.total_steps, description=text)

        result = ppo.train(env, config, report, device=place, backend=backend, **options)
    print(
        f"{env}: mean return {result.mean_return:.3f} +- {result.standard_error:.3f} over {result.episodes:,} fresh "
        f"episodes, after {result.steps:,} steps at {rate(result.steps_per_second)} steps/s ({result.backend}, {place})"
    )
    if as_json:
        print_json({"env": env, "device": str(place), **dict(list(result._asdict().items())[1:])})


def _with_ppo_options(signature: inspect.Signature) -> inspect.Signature:
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    options = [
        inspect.Parameter(
            setting.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=setting.default,
            annotation=Annotated[setting.type, typer.Option(help=setting.metadata["help"], rich_help_panel="PPO")],
        )
        for setting in dataclasses.fields(PPOConfig)
    ]
    return signature.replace(parameters=[*own, *options])


train.__signature__ = _with_ppo_options(inspect.signature(train))  # type: ignore[attr-defined]
