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
from simulacrum.learn.config import CONFIGS, Config, FilledConfig
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.runtime.env import Env
from simulacrum.support import archive

FILE_NAME = "checkpoint.safetensors"
FORMAT = archive.Format("checkpoint", 1)
# Keywords for `make` that may differ when a run resumes.
_MACHINE_OPTIONS = ("device", "backend", "debug", "failures_dir")
_ENGINE_OPTIONS = ("num_threads", "vectorization_mode")  # These change no result.


def file_of(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path / FILE_NAME if path.is_dir() else path


@dataclass
class Checkpoint:
    """The fields other than `tensors` are the file's JSON header, so their names are part of its format."""

    algorithm: str
    env: str
    settings: dict[str, Any]
    literals: dict[str, str]  # The keywords for `make` that can be written as Python literals.
    steps: int
    tensors: Mapping[str, Tensor]
    adapters: list[str] | None = None  # Of a mixed batch: each class's name, and how many features it gives.
    described: dict[str, object] | None = None  # Every keyword, literal or not: see `describe_options`.

    @classmethod
    def of(
        cls,
        env: Env,
        config: Config,
        options: Mapping[str, object],
        described: dict[str, object],
        steps: int,
        tensors: Mapping[str, Tensor],
    ) -> "Checkpoint":
        literals = {name: _literal(name, value) for name, value in options.items() if name not in _MACHINE_OPTIONS}
        kept = {name: text for name, text in literals.items() if text}
        return cls(
            algorithm=config.algorithm,
            env=env.name,
            settings=config.given(),
            literals=kept,
            steps=steps,
            tensors=tensors,
            adapters=_adapters_of(env),
            described=described,
        )

    @classmethod
    def read(cls, path: str | Path) -> "Checkpoint":
        header, tensors = archive.read(file_of(path), FORMAT)
        return cls(**header, tensors=tensors)

    def write(self, path: Path) -> None:
        archive.write(path, FORMAT, self._header(), self.tensors)

    @property
    def config(self) -> FilledConfig:
        return CONFIGS[self.algorithm](**self.settings).filled({})

    @property
    def options(self) -> dict[str, Any]:
        """The saved keywords for `make`."""
        return {name: _parsed(name, text) for name, text in self.literals.items()}

    def resumed_config(self, given: Config) -> FilledConfig:
        """The saved settings. `given` may change only the length of training and of the evaluation."""
        if given.algorithm != self.algorithm:
            raise ValueError(f"the checkpoint was trained with {self.algorithm}, not {given.algorithm}")
        for name, value in given.given().items():
            if name not in ("steps", "episodes") and value != getattr(self.config, name):
                raise ValueError(f"the run has {name} = {getattr(self.config, name)}, and cannot resume with {value}")
        if given.steps is not None and given.steps < min(self.steps, self.config.steps):
            raise ValueError(f"the run has already made {self.steps:,} steps, so it cannot end at {given.steps:,}")
        return self.config.replace(**given.given())

    @contextmanager
    def explaining_saved_options(self) -> Iterator[None]:
        """If `make` refuses a keyword, this adds the saved ones to its message, since the user did not type them."""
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

    def check_options(self, described: Mapping[str, object]) -> None:
        """Refuses changed keywords. An env with a saved state does that itself, when it loads the state."""
        if self.described is None:
            return
        change = next(state_dict.changes(self.described, described), None)
        if change:
            name, saved, given = change
            raise ValueError(f"the run has {name} = {saved}, and cannot resume with {given}")

    def _header(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "tensors"}


def read_on_all_ranks(path: str | Path, process_group: ProcessGroup) -> Checkpoint:
    """Rank 0 reads the file and sends it to the others, whose machines need not have it."""
    if process_group.size == 1:
        return Checkpoint.read(path)
    read: list[Checkpoint] = []

    def header() -> bytes:
        read.append(Checkpoint.read(path))
        return json.dumps(read[0]._header()).encode()

    fields = json.loads(process_group.broadcast_from_leader(header))
    tensors = process_group.broadcast_from_leader(lambda: safetensors.torch.save(dict(read[0].tensors)))
    return Checkpoint(**fields, tensors=safetensors.torch.load(tensors))


def algorithm_of(path: str | Path) -> str:
    return archive.read_header(file_of(path), FORMAT)["algorithm"]


def describe_options(options: Mapping[str, object]) -> dict[str, object]:
    """The keywords for `make`, as JSON data. Functions and classes are known by their names."""
    return {k: state_dict.as_data(v) for k, v in options.items() if k not in (*_MACHINE_OPTIONS, *_ENGINE_OPTIONS)}


def _adapters_of(env: Env) -> list[str]:
    return [f"{type(x).__name__} with {x.feature_count()} features" for x in env.interface.adapters]


def _literal(name: str, value: object) -> str | None:
    """The value as a Python literal, or None if parsing that would not give the value back."""
    if hasattr(value, "tolist"):  # An array or a tensor would come back as a list.
        return None
    try:
        text = as_literal(value)
        return text if _parsed(name, text) == value else None
    except (ValueError, SyntaxError):
        return None


def _parsed(name: str, text: str) -> object:
    value = ast.literal_eval(text)
    return discrete_space(value) if name == "action_space" and value is not None else value
