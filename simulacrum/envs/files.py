"""Runs a game's file so that its neighbours are its own, whatever other games and the program have imported.

A folder's files become modules of a private package, whose name has the folder's path and a version. They have their
own `__import__`, which looks beside the game first. So `sys.path` and the public names in `sys.modules` never change.
An edit starts a new version, and envs that are running keep the old one.
"""

import builtins
import importlib
import importlib.util
import linecache
import secrets
import site
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from simulacrum.envs import program_modules

_PREFIX = "simulacrum_rules@"
# Rules must use the same ones as the code that runs them.
_LIBRARIES = {*sys.stdlib_module_names, "simulacrum", "torch", "numpy", "gymnasium"}

_packages: dict[str, "_Package"] = {}  # Every version, by name.
_latest: dict[Path, "_Package"] = {}  # By folder.


def import_file(path: Path) -> ModuleType:
    """The module for the current text of this file, and of the files beside it that it imports."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    folder = path.parent
    if folder not in _latest or not _latest[folder].is_current():
        name = f"{_PREFIX}{_escaped(str(folder))}@{secrets.token_hex(4)}"
        importlib.import_module(name)
        _latest[folder] = _packages[name]
    return _latest[folder].run(path)


class _Package:
    """One version of the files that the games in a folder import."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folders = [folder]  # From the game's own, out of any packages that it is in.
        while (folder / "__init__.py").is_file() and folder.name and "." not in folder.name:
            folder = folder.parent
            self.folders.append(folder)
        self.root = folder
        self.builtins = vars(builtins) | {"__import__": self._import}
        self.texts: dict[Path, bytes | None] = {}  # Of the files that were run.
        self.shared: dict[Path, program_modules.Import | None] = {}  # What the program had of each imported file.
        self._meanings: dict[str, str | None] = {}  # The private name for each top-level name, if it has one.

        # `import_module` does not call `__import__`, so the game's files get an importlib in which it does.
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(import_module=self._import_module, __getattr__=importlib.__getattribute__)

    def is_current(self) -> bool:
        return (
            all(program_modules.read(path) == text for path, text in self.texts.items())
            and all(program_modules.find(path, self.root) == found for path, found in self.shared.items())
            and all(self._look_up(name) == meaning for name, meaning in self._meanings.items())
        )

    def run(self, path: Path) -> ModuleType:
        """The module for a file in the game's folder. The program's own import of it may be out of date."""
        parent = importlib.import_module(self._name_of(path.parent))
        if path.name == "__init__.py" and path.parent != self.root:
            return parent
        name = self._name_of(path.with_suffix(""))
        module = sys.modules.get(name)
        if module is None or module.__name__ != name or module.__file__ != str(path):
            loader = _Loader(name, str(path))
            spec = importlib.util.spec_from_file_location(name, path, loader=loader)
            assert spec is not None
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
            if parent.__name__.startswith(_PREFIX):
                vars(parent).setdefault(path.stem, module)
        return module

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """What an import statement in the game's files calls."""
        top = name.partition(".")[0]
        if not level and self._meaning(top) is None:
            module = builtins.__import__(name, globals, locals, fromlist or ())
            return self._importlib if module is importlib else module
        full_name = self._full_name("." * level + name, (globals or {}).get("__package__"))
        module = importlib.import_module(full_name)
        if not fromlist:
            return sys.modules[self._full_name(top)]
        if hasattr(module, "__path__"):
            for item in getattr(module, "__all__", ()) if "*" in fromlist else fromlist:
                if not hasattr(module, item) and _find(item, module.__path__):
                    importlib.import_module(f"{full_name}.{item}")
        return module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        return importlib.import_module(self._full_name(name, package))

    def _full_name(self, name: str, package: str | None = None) -> str:
        top, dot, rest = importlib.util.resolve_name(name, package).partition(".")
        return (self._meaning(top) or top) + dot + rest

    def _meaning(self, name: str) -> str | None:
        if name not in self._meanings:
            self._meanings[name] = self._look_up(name)
            hidden = _find(name, [self.root]) if name in _LIBRARIES and len(self.folders) == 1 else None
            if hidden and hidden.origin and not program_modules.find(Path(hidden.origin), self.root):
                warnings.warn(
                    f"`import {name}` in a game gives the library, not {hidden.origin}. "
                    f"To use that file, rename it or write `from . import {name}`",
                    stacklevel=3,
                )
        return self._meanings[name]

    def _look_up(self, name: str) -> str | None:
        """The private name for `import name`, or None if that is not one of the game's files."""
        if name in _LIBRARIES or name.startswith(_PREFIX):
            return None
        for package in reversed(self.folders[:-1]):
            if package.name == name:
                return self._name_of(package)
        for folder in (*self.folders, *self._subfolders_on_path()):
            spec = _find(name, [folder])
            if spec is None or not (spec.origin or any((folder / name).rglob("*.py"))):
                continue
            # As for a script, only a module beside it comes before an installed one. A plain folder does not.
            beside_script = spec.origin and folder == self.root == self.folders[0]
            if beside_script or not _find(name, [*site.getsitepackages(), site.getusersitepackages()]):
                return self._name_of(folder / name)
        return None

    def _subfolders_on_path(self) -> list[Path]:
        """A game may put its own `lib` folder on `sys.path`. A virtual environment's has no such plain name."""
        inside = [path for path in (Path(entry).resolve() for entry in sys.path) if self.root in path.parents]
        return [path for path in inside if all(map(str.isidentifier, path.relative_to(self.root).parts))]

    def _name_of(self, path: Path) -> str:
        return ".".join([self.name, *map(_escaped, path.relative_to(self.root).parts)])


class _Finder:
    """Finds the private modules. Their names say where they are, so another process can unpickle their classes."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> machinery.ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        parent_name, _, child = name.rpartition(".")
        if not parent_name:
            folder = unquote(name.removeprefix(_PREFIX).rpartition("@")[0])
            package = _packages[name] = _Package(name, Path(folder))
            root = machinery.ModuleSpec(name, None, is_package=True)
            root.submodule_search_locations = [str(package.root)]
            return root
        if child != unquote(child) and path:  # A file such as rules.v2.py, which only its path can name.
            file = Path(path[0], f"{unquote(child)}.py")
            return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, str(file)))

        spec = _find(name, path or ())
        parent = sys.modules[parent_name]
        if spec and parent.__name__ != parent_name:  # The package is the program's, so all that is in it must be.
            module = importlib.import_module(f"{parent.__name__}.{child}")
            spec.loader = _Alias(module)  # type: ignore[assignment]
        if spec and spec.origin:
            package = _package_of(name)
            file = Path(spec.origin).resolve()
            found = package.shared[file] = program_modules.find(file, package.root)
            if found and found.edited:
                warnings.warn(
                    f"{found.edited} has changed since this program imported it, so the game runs its own copy of "
                    f"{file.name}. To share one again, use importlib.reload or restart",
                    stacklevel=2,
                )
            elif found:
                spec.loader = _Alias(found.module)  # type: ignore[assignment]
        return spec


class _Loader(machinery.SourceFileLoader):
    """Runs a file's text. A .pyc would hide an edit that kept the file's size and came within a second."""

    def exec_module(self, module: ModuleType) -> None:
        package = _package_of(self.name)
        path = Path(self.path)
        text = path.read_bytes()
        package.texts.setdefault(path, text)
        linecache.cache.pop(self.path, None)  # Errors quote the game's lines.
        vars(module)["__builtins__"] = package.builtins
        exec(self.source_to_code(text, self.path), vars(module))


class _Alias:
    """A loader that gives a module of the program's a private name too."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def create_module(self, spec: machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module


def _find(name: str, folders: Iterable[str | Path]) -> machinery.ModuleSpec | None:
    """Python's own finders remember what a folder holds, and may miss a new file."""
    loaders = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (_Loader, [".py"])
    specs = (machinery.FileFinder(str(folder), *loaders).find_spec(name) for folder in folders)
    return next(filter(None, specs), None)


def _package_of(name: str) -> _Package:
    return _packages[name.partition(".")[0]]


def _escaped(text: str) -> str:
    """In a module's name, a dot would start a submodule."""
    return text.replace("%", "%25").replace(".", "%2E")


sys.meta_path.insert(0, _Finder)
