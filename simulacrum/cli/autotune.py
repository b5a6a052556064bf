"""`simulacrum autotune`."""

import time
from typing import Annotated, Any

import typer

from simulacrum.cli.common import AsJson, Device, Settings, chosen_device, make_options, print_json, rate


def autotune(
    env: Annotated[str | None, typer.Argument(metavar="[ENV]", help="A built-in env's name, or file.py:Class.")] = None,
    num_envs: Annotated[int | None, typer.Option(min=1, help="The batch size to tune for.")] = None,
    device: Device = None,
    backend: Annotated[str | None, typer.Option(help="triton or simd. By default the device's own.")] = None,
    seconds: Annotated[float, typer.Option(min=1, help="Stop searching by then.")] = 50,
    show: Annotated[bool, typer.Option("--show", help="List what is stored, for ENV or for all.")] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Forget what is stored, for ENV or for all.")] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Find the fastest shape for an env's kernel here, and store it for make to use."""
    deadline, options = time.monotonic() + seconds, make_options(settings)
    if show or clear:
        result = _show_or_clear(env, clear)
    elif env is None or num_envs is None:
        raise ValueError("name an env and a batch size, as in: simulacrum autotune forager --num-envs 8192")
    else:
        result = _search(env, num_envs, chosen_device(device), backend, deadline, options)
    if as_json:
        print_json(result)


def _search(
    env: str, n: int, device: Any, backend: str | None, deadline: float, options: dict[str, Any]
) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress
    from rich.table import Table

    from simulacrum.backends import tunings
    from simulacrum.runtime import factory
    from simulacrum.tools import autotune, timing

    backend = backend or factory.fastest_backend(device)
    if obstacle := factory.why_unavailable(backend, device) if backend in ("triton", "simd") else "tune triton or simd":
        raise ValueError(obstacle)
    game = factory.describe(env, n, **options)
    factory.check_memory(game, 3 * n, device)
    with Progress(BarColumn(), "{task.description}", console=Console(stderr=True), transient=True) as bar:
        started = time.monotonic()
        task = bar.add_task("building the default", total=deadline - started)

        def report(trial: autotune.Trial) -> None:
            text = f"{tuple(trial.tuning)}: {trial.problem or f'{trial.speedup:.2f} times the default'}"
            bar.update(task, completed=time.monotonic() - started, description=text)
            if not bar.console.is_terminal:
                typer.echo(text, err=True)

        outcome = autotune.autotune(game, n, device, backend, deadline, report)

    print(f"{env}, {n:,} instances, {backend} on {timing.hardware(device)}")
    table = Table(*outcome.winner.tuning._fields, "steps/s", "vs default", "", box=None)
    for trial in sorted(outcome.trials, key=lambda trial: -(trial.speedup or 0)):
        labels = ["winner"] * (trial is outcome.winner) + ["default"] * (trial is outcome.trials[0])
        figures = (rate(trial.steps_per_second), f"{trial.speedup:.2f}") if trial.steps_per_second else ("", "")
        table.add_row(*map(str, trial.tuning), *figures, ", ".join(labels) or trial.problem)
    Console(markup=False).print(table)
    low, high = tunings.batch_class(n)
    print(
        "The search ran out of time. " * (not outcome.finished)
        + f"Stored for {low:,} to {high:,} instances: {outcome.path}"
    )
    trials = [{**trial._asdict(), "tuning": trial.tuning._asdict()} for trial in (outcome.winner, *outcome.trials)]
    return {"env": env, "num_envs": n, "winner": trials[0], "trials": trials[1:], "path": str(outcome.path)}


def _show_or_clear(env: str | None, clear: bool) -> dict[str, Any]:
    from simulacrum.backends import tunings
    from simulacrum.envs import registry

    name = env and registry.rules_named(env).__name__
    entries = []
    for path in sorted(tunings.folder().glob("*.json")):
        try:
            entry = tunings.read(path)
            line = "{env} on {hardware}, {num_envs} instances: {tuning}, {speedup} times the default".format(**entry)
        except (OSError, ValueError, KeyError, TypeError) as error:
            entry, line = {"env": name, "damaged": repr(error)}, f"damaged: {path}: {error!r}"
        if name in (None, entry["env"]):
            entries.append({**entry, "path": str(path)})
            print(line)
            if clear:
                path.unlink(missing_ok=True)
    print(f"{len(entries)} {'cleared from' if clear else 'stored in'} {tunings.folder()}")
    return {"cleared" if clear else "stored": entries}
