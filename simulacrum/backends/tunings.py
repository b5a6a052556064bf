"""The winners of `simulacrum autotune`: one JSON file each, so that two runs at once cannot lose one another's."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import simulacrum
from simulacrum.backends.fused import EnvKernel, Tuning, ensure_checked
from simulacrum.kernels.cpu import CpuTuning
from simulacrum.kernels.gpu.definition import GpuTuning
from simulacrum.support import cache
from simulacrum.support.files import write_atomically

FORMAT_VERSION = 1


def folder() -> Path:
    return cache.folder() / "tuning"


def batch_class(n: int) -> list[int]:
    """The batch sizes that share a winner."""
    return [2 ** (n.bit_length() - 1), 2 ** n.bit_length() - 1]


def path_for(default: EnvKernel, n: int, device: torch.device) -> Path:
    return folder() / f"{cache.key_of(default.identity(), default.hardware(device), batch_class(n))[:32]}.json"


def _versions(kernel: EnvKernel) -> dict[str, str]:
    return {"simulacrum": simulacrum.__version__, **kernel.versions()}


def save(default: EnvKernel, n: int, device: torch.device, tuning: CpuTuning | GpuTuning, speedup: float) -> Path:
    entry = {
        "format": FORMAT_VERSION,
        "env": default.game.name,
        "backend": default.backend,
        "hardware": default.hardware(device),
        "num_envs": batch_class(n),
        "versions": _versions(default),
        "tuning": tuning._asdict(),
        "speedup": round(speedup, 3),
    }
    path = path_for(default, n, device)
    write_atomically(path, json.dumps(entry, indent=1).encode())
    return path


def read(path: Path) -> dict[str, Any]:
    entry = json.loads(path.read_bytes())
    if entry["format"] != FORMAT_VERSION:
        raise ValueError(f"its format is {entry['format']!r}, not {FORMAT_VERSION}")
    return {key: entry[key] for key in ("env", "backend", "hardware", "num_envs", "versions", "tuning", "speedup")}


def tuned(
    default: EnvKernel[Tuning], n: int, device: torch.device, build: Callable[[Tuning], EnvKernel[Tuning]]
) -> EnvKernel[Tuning]:
    """The stored winner, checked, or else the default. No stored file can stop `make`."""
    path = path_for(default, n, device)
    try:
        entry = read(path)
        if entry["versions"] != _versions(default):
            raise ValueError(f"it is stale: it was tuned with {entry['versions']}")
        tuning = type(default.tuning)(**entry["tuning"])
        if any(type(value) is not int for value in tuning) or not default.allows(tuning):
            raise ValueError(f"{tuning} is not among the choices")
        kernel = build(tuning)
        ensure_checked(kernel, device)
    except (FileNotFoundError, NotADirectoryError):
        return default
    except Exception as error:
        warnings.warn(
            f"ignoring the tuning in {path}: {error!r}. Run `simulacrum autotune` again, or with --clear", stacklevel=4
        )
        return default
    return kernel
