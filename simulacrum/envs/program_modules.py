"""Finds the program's own import of a game's file. The game uses that one, so both see the same classes and globals."""

import re
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from weakref import WeakKeyDictionary

# Each module's spec, which a reload replaces, and its file's text when that spec was first seen.
_first_seen: WeakKeyDictionary[ModuleType, tuple[object, bytes | None]] = WeakKeyDictionary()


class Import(NamedTuple):
    module: ModuleType
    texts: list[bytes | None]  # Of its file and of those that it may import, as they are now.
    edited: Path | None  # One of those files that has changed since it was imported.


def find(file: Path, root: Path) -> Import | None:
    """The program's import of this file, if it has one. Edits are looked for in the folder `root`."""
    imported = _imported_from(root)
    module = next((module for module, path in imported.items() if path == file), None)
    if module is None:
        return None
    used = [module]
    texts = []
    edited = None
    for user in used:  # The list grows.
        text = read(imported[user])
        texts.append(text)
        if user not in _first_seen or _first_seen[user][0] is not user.__spec__:
            _first_seen[user] = user.__spec__, text
        if text != _first_seen[user][1]:
            edited = imported[user]
        # It may use any module whose name it mentions, and anything in its own package.
        names = {_top(user), *re.findall(r"\w+", (text or b"").decode(errors="replace"))}
        used += [other for other in imported if _top(other) in names and other not in used]
    return Import(module, texts, edited)


def read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _imported_from(root: Path) -> dict[ModuleType, Path]:
    """The program's modules in this folder, with their files. The running script and installed packages are not."""
    found = {}
    for name, module in list(sys.modules.items()):
        # Some libraries' modules do work when an attribute is read.
        if type(module) is not ModuleType or "@" in name or name in ("__main__", "__mp_main__"):
            continue
        file = vars(module).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] not in sys.stdlib_module_names:
            if "site-packages" in file and "site-packages" not in root.parts:
                continue
            path = Path(file).resolve()
            if path.is_relative_to(root):
                found[module] = path
    return found


def _top(module: ModuleType) -> str:
    return module.__name__.partition(".")[0]
