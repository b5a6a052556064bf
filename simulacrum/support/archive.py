"""Our files: safetensors, with one JSON header that names the format and its version and holds a checksum."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from simulacrum.support.files import replacing

_KEY = "simulacrum"


class Format(NamedTuple):
    name: str
    version: int  # The one that is written. Earlier ones are read too.


def write(path: Path, format: Format, header: Mapping[str, object], tensors: Mapping[str, Tensor]) -> None:
    """A reader finds the old file or the new one, whenever the process dies."""
    stored = {}
    storages_seen = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        # Safetensors refuses tensors that share their memory.
        shares_memory = storage.data_ptr() in storages_seen or storage.nbytes() != tensor.nbytes
        stored[name] = tensor.clone() if shares_memory else tensor
        storages_seen.add(storage.data_ptr())
    content = json.loads(json.dumps(header))
    envelope = {
        "format": format.name,
        "version": format.version,
        "content": content,
        "crc32": _checksum(content, stored),
    }
    with replacing(path) as partial:
        try:
            safetensors.torch.save_file(stored, partial, {_KEY: json.dumps(envelope)})
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from error


def read(path: Path, format: Format) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with _opened(path, format) as (envelope, file):
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if envelope.get("crc32") != _checksum(envelope["content"], tensors):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    return envelope["content"], tensors


def read_header(path: Path, format: Format) -> dict[str, Any]:
    with _opened(path, format) as (envelope, _):
        return envelope["content"]


@contextmanager
def _opened(path: Path, format: Format) -> Iterator[tuple[dict[str, Any], safetensors.safe_open]]:
    what = f"simulacrum {format.name}"
    if not path.is_file():
        raise FileNotFoundError(f"there is no {what} at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            envelope = json.loads((file.metadata() or {}).get(_KEY, "{}"))
            if not isinstance(envelope, dict) or envelope.get("format") != format.name or "content" not in envelope:
                raise ValueError(f"{path} is a safetensors file, but not a {what}")
            if (version := envelope.get("version")) not in range(1, format.version + 1):
                readable = "version 1" if format.version == 1 else f"versions 1 to {format.version}"
                raise ValueError(f"{path} has format version {version}; this release reads {readable}")
            yield envelope, file
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is cut off, or is not a {what}: {error}") from error


def load_exactly(targets: Mapping[str, Tensor], state: Mapping[str, Tensor], what: str = "the checkpoint") -> None:
    """Copies into all of the targets, or into none."""
    for name, target in targets.items():
        if name not in state or (state[name].shape, state[name].dtype) != (target.shape, target.dtype):
            found = f"is {state[name].dtype}{list(state[name].shape)}" if name in state else "is missing"
            raise ValueError(f"{what} does not fit: {name} {found}, and should be {target.dtype}{list(target.shape)}")
    for name, target in targets.items():
        target.copy_(state[name])


def _checksum(content: object, tensors: Mapping[str, Tensor]) -> int:
    shapes = {name: [str(x.dtype), *x.shape] for name, x in tensors.items()}
    total = zlib.crc32(json.dumps([content, shapes], sort_keys=True).encode())
    for name in sorted(name for name, x in tensors.items() if x.numel()):
        total = zlib.crc32(tensors[name].view(-1).view(torch.uint8).numpy().data, total)
    return total
