"""Built kernels that have passed their check, kept on disk. A damaged or unwritable cache only costs time."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from simulacrum.support.files import write_atomically

_DIGEST_BYTES = 32


def folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "simulacrum")


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    with suppress(OSError):
        sealed = (folder() / "kernels" / key).read_bytes()
        if sealed[:_DIGEST_BYTES] == _seal(key, sealed[_DIGEST_BYTES:]):
            return sealed[_DIGEST_BYTES:]
    return None


def write(key: str, content: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds code that we run.
        write_atomically(folder() / "kernels" / key, _seal(key, content) + content)
