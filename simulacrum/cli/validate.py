"""`simulacrum validate`."""

import dataclasses
from typing import Annotated

import typer

from simulacrum.cli.common import AsJson, EnvName, Settings, make_options, print_json


def validate(
    env: EnvName,
    reference: Annotated[
        str | None, typer.Option(metavar="FILE.py:CLASS", help="By default, found beside the rules.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Chooses the episodes and the injected states.")] = 0,
    num_envs: Annotated[int, typer.Option(help="Rows that each policy plays.")] = 16,
    steps: Annotated[int | None, typer.Option(help="Steps that each policy plays. By default past max_steps.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="invariants, reference, backends, independence or resume.")
    ] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Check only this backend. Repeatable.")] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Compare the rules with their reference and with every backend, bit for bit."""
    options = make_options(settings)
    from simulacrum import validation

    try:
        report = validation.validate(
            env,
            reference=reference,
            seed=seed,
            num_envs=num_envs,
            steps=steps,
            only=only or validation.CHECKS,
            backends=backend or None,
            **options,
        )
    except validation.ValidationError as error:
        report = error.report
    print(report)
    if as_json:
        print_json({"ok": not report.failures, **dataclasses.asdict(report)})
    raise typer.Exit(1 if report.failures else 0)
