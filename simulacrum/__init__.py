"""Reinforcement-learning environments as fused, bit-exact kernels.

Start at `make`, in `runtime/factory.py`. docs/architecture.md follows one step from there through the other folders.
To make another torch operation fuse, start at `fuser/tracing/__init__.py`; to change training, at `learn/__init__.py`.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simulacrum.clients.ids import register_games as _register_games

__version__ = "0.2.0"

# In a checkout, kernels/ and reference/ lie beside this package; an install puts them inside it.
_here = Path(__file__).parent
if not (_here / "kernels").is_dir():
    __path__.append(str(_here.parent))

_register_games()

if TYPE_CHECKING:
    from simulacrum import legal, math, rng
    from simulacrum.contract.outputs import Step
    from simulacrum.errors import FusionError, InvariantViolation, KernelMismatch
    from simulacrum.replay import ReplayBuffer
    from simulacrum.rules.batched import BatchedEnv, invariant
    from simulacrum.rules.reference import ReferenceEnv
    from simulacrum.runtime.env import Env
    from simulacrum.runtime.episodes import EpisodeStats
    from simulacrum.runtime.factory import make
    from simulacrum.runtime.mixed.adapters import Adapter
    from simulacrum.runtime.scoring import score
    from simulacrum.validation import ValidationError, validate

__all__ = [
    "Adapter",
    "BatchedEnv",
    "Env",
    "EpisodeStats",
    "FusionError",
    "InvariantViolation",
    "KernelMismatch",
    "ReferenceEnv",
    "ReplayBuffer",
    "Step",
    "ValidationError",
    "invariant",
    "legal",
    "make",
    "math",
    "rng",
    "score",
    "validate",
]

_HOMES = {
    "Adapter": "runtime.mixed.adapters",
    "ReplayBuffer": "replay",
    "BatchedEnv": "rules.batched",
    "Env": "runtime.env",
    "EpisodeStats": "runtime.episodes",
    "score": "runtime.scoring",
    "FusionError": "errors",
    "InvariantViolation": "errors",
    "KernelMismatch": "errors",
    "ReferenceEnv": "rules.reference",
    "Step": "contract.outputs",
    "invariant": "rules.batched",
    "make": "runtime.factory",
    "validate": "validation",
    "ValidationError": "validation",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `simulacrum --help` does not wait for torch."""
    if name in _HOMES:
        return getattr(import_module(f"simulacrum.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"simulacrum.{name}")
    raise AttributeError(f"module 'simulacrum' has no attribute {name!r}")
