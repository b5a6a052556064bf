"""`simulacrum validate`."""

import dataclasses
from typing import Annotated

import typer

from simulacrum.cli.common import AsJson, EnvName, Settings, make_options, print_json


def validate(
    env: EnvName,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:CLASS",
            help="The reference implementation to compare with.",
            show_default="the one found beside the rules",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Random seed for the episodes and the test states.")] = 0,
    num_envs: Annotated[int, typer.Option(help="Number of parallel envs that each test policy plays.")] = 16,
    steps: Annotated[
        int | None,
        typer.Option(
            help="Number of steps that each test policy plays.",
            show_default="max_steps + 20, at most 600; 200 for a game with no limit",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="Run only this check (invariants, reference, backends, independence or resume); repeatable.",
            show_default="all",
        ),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            help="Check only this backend (triton, simd or torch); repeatable.", show_default="all that can run here"
        ),
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Check that a game's rules match its reference implementation and every backend, bit for bit."""
    options = make_options(settings, env)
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
