"""A run's whole state in one safetensors file."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from simulacrum.contract import state_dict
from simulacrum.contract.actions import as_literal, discrete_space
from simulacrum.learn.config import CONFIGS, Config
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.runtime.env import Env
from simulacrum.support import archive

FILE_NAME = "checkpoint.safetensors"
FORMAT = archive.Format("checkpoint", 1)
_OF_THE_MACHINE = ("device", "backend", "debug", "failures_dir")
_OF_AN_ENGINE = ("num_threads", "vectorization_mode")  # These change no result.


def file_of(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path / FILE_NAME if path.is_dir() else path


@dataclass
class Checkpoint:
    algorithm: str
    env: str
    settings: dict[str, Any]
    literals: dict[str, str]  # The keywords for `make` that can be written as Python literals.
    steps: int
    tensors: Mapping[str, Tensor]
    adapters: list[str] | None = None  # Of a mixed batch: each class's name, and how many features it gives.
    described: dict[str, Any] | None = None  # Every keyword, literal or not: see `describe_options`.

    @classmethod
    def of(
        cls,
        env: Env,
        config: Config,
        options: Mapping[str, Any],
        described: dict[str, Any],
        steps: int,
        tensors: Mapping[str, Tensor],
    ) -> "Checkpoint":
        literals = {name: _literal(name, value) for name, value in options.items() if name not in _OF_THE_MACHINE}
        kept = {name: text for name, text in literals.items() if text}
        return cls(config.algorithm, env.name, config.given(), kept, steps, tensors, _adapters_of(env), described)

    @classmethod
    def read(cls, path: str | Path) -> "Checkpoint":
        header, tensors = archive.read(file_of(path), FORMAT)
        return cls(**header, tensors=tensors)

    def write(self, path: Path) -> None:
        archive.write(path, FORMAT, self._header(), self.tensors)

    @property
    def config(self) -> Any:
        return CONFIGS[self.algorithm](**self.settings).filled({})

    @property
    def options(self) -> dict[str, Any]:
        return {name: _parsed(name, text) for name, text in self.literals.items()}

    def continued(self, given: Any) -> Any:
        """The saved settings. Only the length of the run, and of its scoring, may change."""
        if given.algorithm != self.algorithm:
            raise ValueError(f"the checkpoint was trained with {self.algorithm}, not {given.algorithm}")
        for name, value in given.given().items():
            if name not in ("steps", "episodes") and value != getattr(self.config, name):
                raise ValueError(f"the run has {name} = {getattr(self.config, name)}, and cannot resume with {value}")
        if given.steps is not None and given.steps < min(self.steps, self.config.steps):
            raise ValueError(f"the run has already made {self.steps:,} steps, so it cannot end at {given.steps:,}")
        return given.filled(self.settings)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """For making an env with the saved keywords, which the user did not just type."""
        try:
            yield
        except TypeError as error:
            if self.literals:
                saved = ", ".join(f"{name}={text}" for name, text in self.literals.items())
                error.args = (f"{error}. The checkpoint was trained on {self.env}, with {saved}",)
            raise

    def check_env(self, env: Env) -> None:
        if env.name != self.env:
            raise ValueError(f"the checkpoint was trained on {self.env}, not {env.name}")
        for adapter, saved, given in zip(env.interface.adapters, self.adapters or (), _adapters_of(env), strict=False):
            if saved != given:
                raise ValueError(
                    f"the checkpoint saw {adapter.name} through {saved}, but this batch has {given}. "
                    "From Python, pass the same adapters= as in training"
                )

    def check_options(self, described: Mapping[str, Any]) -> None:
        """For an env with no saved state, which would otherwise be what notices a change."""
        if self.described is not None:
            for name, saved, given in state_dict.changes(self.described, described):
                raise ValueError(f"the run has {name} = {saved}, and cannot resume with {given}")

    def _header(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tensors"}


def shared(path: str | Path, world: ProcessGroup) -> Checkpoint:
    """Rank 0 reads it for all."""
    if world.size == 1:
        return Checkpoint.read(path)
    read: list[Checkpoint] = []

    def header() -> bytes:
        read.append(Checkpoint.read(path))
        return json.dumps(read[0]._header()).encode()

    fields = json.loads(world.from_leader(header))
    tensors = world.from_leader(lambda: safetensors.torch.save(dict(read[0].tensors)))
    return Checkpoint(**fields, tensors=safetensors.torch.load(tensors))


def algorithm_of(path: Any) -> str:
    return archive.read_header(file_of(path), FORMAT)["algorithm"]


def describe_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON data. Functions and classes are known by their names."""
    return {k: state_dict.as_data(v) for k, v in options.items() if k not in (*_OF_THE_MACHINE, *_OF_AN_ENGINE)}


def _adapters_of(env: Env) -> list[str]:
    return [f"{type(x).__name__} with {x.feature_count()} features" for x in env.interface.adapters]


def _literal(name: str, value: Any) -> str | None:
    """None unless the text gives the value back."""
    try:
        return as_literal(value) if not hasattr(value, "tolist") and _parsed(name, as_literal(value)) == value else None
    except (ValueError, SyntaxError):
        return None


def _parsed(name: str, text: str) -> Any:
    value = ast.literal_eval(text)
    return discrete_space(value) if name == "action_space" and value is not None else value
