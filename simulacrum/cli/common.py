"""The options that commands share, and how they report."""

import ast
import json
import math
import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import simulacrum
from simulacrum import kernels

EnvName = Annotated[str, typer.Argument(metavar="ENV", help="A built-in env's name, or file.py:Class.")]
EnvNames = Annotated[
    list[str],
    typer.Argument(metavar="ENV...", help="A built-in env's name, or file.py:Class. Several make a mixed batch."),
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU if there is one.")]
BackendName = Annotated[str, typer.Option("--backend", help="auto, triton, simd or torch.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="A keyword for make, such as grid=12 or max_steps=200. action_space=4 means Discrete(4). Repeatable.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="End with one JSON object on a line of its own.")]

_EXPECTED = (ValueError, TypeError, OSError, MemoryError, ImportError, RuntimeError, AssertionError)
_OWN_OPTIONS = ("num_envs", "device", "backend", "run_dir", "resume")


def make_options(settings: Sequence[str] | None) -> dict[str, Any]:
    """Values are Python literals, JSON's true, false and null, or else plain text. They are never run."""
    options: dict[str, Any] = {}
    for setting in settings or ():
        name, equals, text = (part.strip() for part in setting.partition("="))
        name = name.replace("-", "_")
        if not equals or not name.isidentifier():
            raise ValueError(f"--set takes NAME=VALUE, got {setting!r}")
        if name in _OWN_OPTIONS:
            raise ValueError(f"use --{name.replace('_', '-')} in place of --set {name}")
        try:
            options[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            options[name] = {"true": True, "false": False, "null": None}.get(text, text)
    if isinstance(options.get("action_space"), int | list | tuple):
        from simulacrum.contract.actions import discrete_space

        options["action_space"] = discrete_space(options["action_space"])
    return options


def one_or_mixed(envs: Sequence[str]) -> Any:
    return envs[0] if len(envs) == 1 else list(envs)


def chosen_device(device: str | None, by_rank: bool = False) -> Any:
    """Under torchrun, each process of a machine takes the GPU of its own number."""
    import torch

    from simulacrum.support.devices import resolve_device

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if by_rank and device == "cuda" else device)


def print_json(result: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(plain(result)), flush=True)


def rate(per_second: float) -> str:
    scale, unit = next((pair for pair in ((1e9, " G"), (1e6, " M"), (1e3, " k")) if per_second >= pair[0]), (1, ""))
    return f"{per_second / scale:.3g}{unit}" if per_second / scale < 999.5 else f"1,000{unit}"


def explain(error: Exception) -> str:
    """One line for what we refused; the whole traceback for what went wrong elsewhere, such as in the rules."""
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    ours = any(raised_in.is_relative_to(Path(str(package.__file__)).parent) for package in (simulacrum, kernels))
    if ours and isinstance(error, _EXPECTED) and not os.environ.get("SIMULACRUM_TRACEBACK"):
        return f"error: {error}"
    return "".join(traceback.format_exception(error))
