"""The options that commands share, and how they report."""

import json
import math
import os
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import simulacrum
from simulacrum import kernels
from simulacrum.cli import values

if TYPE_CHECKING:
    import torch

ENV_HELP = "A built-in game's name, or your own rules as file.py:Class"
EnvName = Annotated[str, typer.Argument(metavar="ENV", help=f"{ENV_HELP}.")]
EnvNames = Annotated[list[str], typer.Argument(metavar="ENV...", help=f"{ENV_HELP}; several make a mixed batch.")]
Device = Annotated[
    str | None,
    typer.Option(help="The device to run on: cpu, cuda or cuda:N.", show_default="cuda if there is a GPU, else cpu"),
]
BackendName = Annotated[
    str,
    typer.Option(
        "--backend",
        help="What runs the env: triton (a GPU kernel), simd (a CPU kernel), torch, or auto for the fastest available.",
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Pass a keyword to simulacrum.make, such as max_steps=200, or action_space=4 for Discrete(4); repeatable.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Also print the result as one JSON object, on the last line.")]

_EXPECTED_ERRORS = (ValueError, TypeError, OSError, MemoryError, ImportError, RuntimeError, AssertionError)
_OWN_OPTIONS = ("num_envs", "device", "backend", "run_dir", "resume", "allow_changed")


def count(text: str) -> int:
    """The parser of an option that takes a whole number."""
    try:
        return values.whole_number(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def positive_count(text: str) -> int:
    number = count(text)
    if number < 1:
        raise typer.BadParameter(f"it must be at least 1, got {text}")
    return number


def make_options(settings: Sequence[str] | None, env: object = None) -> dict[str, Any]:
    """The keywords for `make(env, ...)` that `--set` gives."""
    texts = {}
    for setting in settings or ():
        name, equals, text = setting.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name.isidentifier():
            raise ValueError(f"--set takes NAME=VALUE, got {setting!r}")
        if name in _OWN_OPTIONS:
            raise ValueError(f"use --{name.replace('_', '-')} in place of --set {name}")
        texts[name] = text.strip()

    defaults: dict[str, object] = {"max_steps": 1}  # Only their types count.
    if texts and env:
        from simulacrum.learn.keywords import parameters_of

        defaults |= parameters_of(env, {name: text for name, text in texts.items() if name == "id"})
    options: dict[str, Any] = {
        name: values.option_value(name, text, defaults.get(name, values.UNKNOWN)) for name, text in texts.items()
    }
    if isinstance(options.get("action_space"), int | list | tuple):
        from simulacrum.contract.actions import discrete_space

        options["action_space"] = discrete_space(options["action_space"])
    return options


def one_or_mixed(envs: Sequence[str]) -> str | list[str]:
    return envs[0] if len(envs) == 1 else list(envs)


def chosen_device(device: str | None, distributed: bool = False) -> "torch.device":
    """Under torchrun, each process of a machine takes the GPU of its own number."""
    import torch

    from simulacrum.support.devices import resolve_device

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if distributed and device == "cuda":
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return resolve_device(device)


def print_json(result: Mapping[str, object]) -> None:
    """NaN and the infinities become null, since JSON has neither."""

    def plain(value: object) -> object:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(plain(result)), flush=True)


def rate(per_second: float) -> str:
    """Three significant digits and an SI prefix, such as "12.3 M"."""
    scaled = per_second
    unit = ""
    for scale, prefix in ((1e3, " k"), (1e6, " M"), (1e9, " G")):
        if per_second >= scale:
            scaled = per_second / scale
            unit = prefix
    return f"{scaled:.3g}{unit}" if scaled < 999.5 else f"1,000{unit}"


def error_message(error: Exception) -> str:
    """One line for what we refused; the whole traceback for what went wrong elsewhere, such as in the rules."""
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    ours = any(raised_in.is_relative_to(Path(str(package.__file__)).parent) for package in (simulacrum, kernels))
    if ours and isinstance(error, _EXPECTED_ERRORS) and not os.environ.get("SIMULACRUM_TRACEBACK"):
        return f"error: {error}"
    return "".join(traceback.format_exception(error))
