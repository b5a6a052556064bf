"""`simulacrum autotune`."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulacrum.cli.common import ENV_HELP, AsJson, Device, Settings, chosen_device, make_options, print_json, rate

if TYPE_CHECKING:
    import torch


def autotune(
    env: Annotated[str | None, typer.Argument(metavar="[ENV]", help=f"{ENV_HELP}.")] = None,
    num_envs: Annotated[
        int | None, typer.Option(min=1, help="The batch size to tune for, which a search requires.")
    ] = None,
    device: Device = None,
    backend: Annotated[
        str | None,
        typer.Option(help="The backend to tune: triton or simd.", show_default="triton on a GPU, simd on a CPU"),
    ] = None,
    seconds: Annotated[float, typer.Option(min=1, help="Time limit for the search, in seconds.")] = 50,
    show: Annotated[
        bool, typer.Option("--show", help="List the stored results instead of searching, for ENV or for all games.")
    ] = False,
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete the stored results instead of searching, for ENV or for all games.")
    ] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Find a kernel's fastest launch configuration on this machine, and store it for simulacrum.make to use."""
    deadline = time.monotonic() + seconds
    options = make_options(settings, env)
    if show or clear:
        result = _show_or_clear(env, clear)
    elif env is None or num_envs is None:
        raise ValueError("name an env and a batch size, as in: simulacrum autotune forager --num-envs 8192")
    else:
        result = _search(env, num_envs, chosen_device(device), backend, deadline, options)
    if as_json:
        print_json(result)


def _search(
    env: str, n: int, device: "torch.device", backend: str | None, deadline: float, options: dict[str, Any]
) -> dict[str, object]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress
    from rich.table import Table

    from simulacrum.backends import tunings
    from simulacrum.runtime import factory
    from simulacrum.tools import autotune, timing

    backend = backend or factory.fastest_backend(device)
    if backend not in ("triton", "simd"):
        raise ValueError("tune triton or simd")
    if obstacle := factory.why_unavailable(backend, device):
        raise ValueError(obstacle)
    game = factory.describe(env, n, **options)
    factory.check_memory(game, 3 * n, device)
    with Progress(BarColumn(), "{task.description}", console=Console(stderr=True), transient=True) as bar:
        started = time.monotonic()
        task = bar.add_task("building the default", total=deadline - started)

        def report(trial: autotune.Trial) -> None:
            verdict = trial.problem or f"{trial.speedup:.2f} times the default"
            text = f"{tuple(trial.tuning)}: {verdict}"
            bar.update(task, completed=time.monotonic() - started, description=text)
            if not bar.console.is_terminal:
                typer.echo(text, err=True)

        outcome = autotune.autotune(game, n, device, backend, deadline, report)

    print(f"{env}, {n:,} instances, {backend} on {timing.hardware(device)}")
    table = Table(*outcome.winner.tuning._fields, "steps/s", "vs default", "", box=None)
    for trial in sorted(outcome.trials, key=lambda trial: -(trial.speedup or 0)):
        labels = []
        if trial is outcome.winner:
            labels.append("winner")
        if trial is outcome.trials[0]:
            labels.append("default")
        figures = (rate(trial.steps_per_second), f"{trial.speedup:.2f}") if trial.steps_per_second else ("", "")
        table.add_row(*map(str, trial.tuning), *figures, ", ".join(labels) or trial.problem)
    Console(markup=False).print(table)
    low, high = tunings.batch_class(n)
    warning = "" if outcome.finished else "The search ran out of time. "
    print(f"{warning}Stored for {low:,} to {high:,} instances: {outcome.path}")

    def as_data(trial: autotune.Trial) -> dict[str, object]:
        return {**trial._asdict(), "tuning": trial.tuning._asdict()}

    return {
        "env": env,
        "num_envs": n,
        "winner": as_data(outcome.winner),
        "trials": [as_data(trial) for trial in outcome.trials],
        "path": str(outcome.path),
    }


def _show_or_clear(env: str | None, clear: bool) -> dict[str, object]:
    from simulacrum.backends import tunings
    from simulacrum.envs import registry

    name = registry.rules_named(env).__name__ if env else env
    entries = []
    for path in sorted(tunings.folder().glob("*.json")):
        try:
            entry = tunings.read(path)
            line = "{env} on {hardware}, {num_envs} instances: {tuning}, {speedup} times the default".format(**entry)
        except (OSError, ValueError, KeyError, TypeError) as error:
            entry = {"env": name, "damaged": repr(error)}
            line = f"damaged: {path}: {error!r}"
        if name in (None, entry["env"]):
            entries.append({**entry, "path": str(path)})
            print(line)
            if clear:
                path.unlink(missing_ok=True)
    print(f"{len(entries)} {'cleared from' if clear else 'stored in'} {tunings.folder()}")
    return {"cleared" if clear else "stored": entries}
