"""A run's whole state in one safetensors file."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from simulacrum.learn.config import CONFIGS, Config
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.fingerprints import Fingerprint, fingerprint
from simulacrum.learn.learner import Learner
from simulacrum.learn.origin import Origin, lineage_of, parse_literal
from simulacrum.runtime.mixed.adapters import Adapter
from simulacrum.support import archive

FILE_NAME = "checkpoint.safetensors"
FORMAT = archive.Format("checkpoint", 2)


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
    described: dict[str, object] | None  # Every keyword, literal or not, as JSON data.
    planned_steps: int  # See `Learner.planned_steps`.
    lineage: list[str]  # The game's name, and those of the games that it derives from.
    network: str  # A built-in's name, or that of the user's class.
    members: dict[str, str]  # Of a mixed batch: see `Task.members`.
    # Version 1 did not record the next three, so there they are None and are not checked.
    spaces: str | None  # See `Task.spaces`.
    fingerprints: dict[str, Fingerprint] | None  # See `Origin.fingerprints`.
    adapter_fingerprints: dict[str, Fingerprint] | None

    @classmethod
    def of(cls, learner: Learner, origin: Origin) -> "Checkpoint":
        """Every rank must call it, and only between rounds."""
        return cls(
            algorithm=learner.config.algorithm,
            env=learner.env.name,
            settings=learner.config.given(),
            literals=origin.literals,
            steps=learner.steps,
            tensors=learner.state(),
            described=origin.described,
            planned_steps=learner.planned_steps,
            lineage=lineage_of(learner.env),
            network=learner.policy.network_name,
            members=dict(learner.task.members),
            spaces=learner.task.spaces,
            fingerprints=origin.fingerprints(),
            adapter_fingerprints={x.name: fingerprint_of_adapter(x) for x in learner.env.interface.adapters},
        )

    @classmethod
    def read(cls, path: str | Path) -> "Checkpoint":
        header, tensors = archive.read(file_of(path), FORMAT)
        if "lineage" not in header:
            header, tensors = _from_version_1(header, tensors)
        return cls(**header, tensors=tensors)

    def write(self, path: Path) -> None:
        archive.write(path, FORMAT, self._header(), self.tensors)

    @property
    def config(self) -> Config:
        return CONFIGS[self.algorithm](**self.settings).filled({})

    @property
    def options(self) -> dict[str, Any]:
        """The saved keywords for `make`."""
        return {name: parse_literal(name, text) for name, text in self.literals.items()}

    def resumed_config(self, given: Config) -> Config:
        """The saved settings. `given` may change only the length of training and of the evaluation, and the log's."""
        if given.algorithm != self.algorithm:
            raise ValueError(f"the checkpoint was trained with {self.algorithm}, not {given.algorithm}")
        for name, value in given.given().items():
            if name not in ("steps", "episodes", "log_every") and value != getattr(self.config, name):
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

    def check_same_run(self, learner: Learner, origin: Origin, allow_changed: Collection[str]) -> None:
        """Refuses to resume with any change that loading the env's state would not notice."""
        env = learner.env
        if env.name != self.env:
            raise ValueError(f"the checkpoint was trained on {self.env}, not {env.name}")
        if self.members:
            learner.task.with_members(self.members)
        if self.described is not None:
            # The state holds the time limit of training, which `train_limit` may have replaced.
            unchecked = ["max_steps"] if self.settings.get("train_limit") else []
            origin.check_options(self.described, unchecked if env.savable else [*self.described, *origin.described])
        if self.fingerprints is not None:
            origin.check_objects(self.fingerprints, allow_changed)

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


def fingerprint_of_adapter(adapter: Adapter) -> Fingerprint:
    """Its class, its env's kind of action, and its attributes other than spaces and private ones."""
    attributes = {name: x for name, x in vars(adapter).items() if not name.startswith("_")}
    del attributes["observation_space"]  # Its bounds follow the env's settings.
    attributes |= {"actions": adapter.actions.sizes, "class": type(adapter)}
    return {f"{name}{path}": text for name, x in attributes.items() for path, text in fingerprint(x).items()}


def _from_version_1(
    header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    fields = {"described": None, **header}
    adapters = fields.pop("adapters", None) or []
    fields |= {
        "network": "cnn" if any(".convolutions." in key for key in tensors) else "mlp",
        "planned_steps": header["settings"]["steps"],
        "lineage": [header["env"]],
        "members": dict(zip(header["env"].split("+"), adapters, strict=False)),
        "spaces": None,
        "fingerprints": None,
        "adapter_fingerprints": None,
    }
    moved = {}
    for key, tensor in tensors.items():  # Version 1 has these outside the policy.
        key = re.sub(r"^groups\.(\d+)\.critic\.", r"policy.critics.\1.", key)
        moved[re.sub(r"^groups\.(\d+)\.reward_scaler\.", r"policy.reward_normalisers.\1.", key)] = tensor
    return fields, moved
