"""Optional packages."""

import importlib
import importlib.util
from typing import Any


def optional(module: str, extra: str) -> Any:
    """The module, or an error with the line that installs it."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f'this needs {package}: pip install "simulacrum-rl[{extra}]"', name=package)
    return importlib.import_module(module)
