"""Optional packages."""

import importlib
import importlib.util
from types import ModuleType


def optional(module: str, extra: str) -> ModuleType:
    """The module, or an error with the line that installs it."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f'this needs {package}: pip install "simulacrum-rl[{extra}]"', name=package)
    return importlib.import_module(module)
