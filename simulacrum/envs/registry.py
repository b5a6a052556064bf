"""The built-in games by name, and users' own by `file.py:Class`. Nothing is imported until it is asked for."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


class BuiltInGame(NamedTuple):
    """Each is `module:name`."""

    rules: str
    reference: str
    triton_kernel: str | None = None  # Hand-written. Other games' kernels are generated.


GAMES = {
    "forager": BuiltInGame(
        "simulacrum.envs.forager:Forager",
        "simulacrum.reference.forager:ForagerReference",
        "simulacrum.kernels.forager:define",
    ),
    "cartpole": BuiltInGame("simulacrum.envs.cartpole:Cartpole", "simulacrum.reference.cartpole:CartpoleReference"),
    "pendulum": BuiltInGame("simulacrum.envs.pendulum:Pendulum", "simulacrum.reference.pendulum:PendulumReference"),
    "mountain_car": BuiltInGame(
        "simulacrum.envs.mountain_car:MountainCar", "simulacrum.reference.mountain_car:MountainCarReference"
    ),
    "acrobot": BuiltInGame("simulacrum.envs.acrobot:Acrobot", "simulacrum.reference.acrobot:AcrobotReference"),
    "bucket_brigade": BuiltInGame(
        "simulacrum.envs.bucket_brigade.rules:BucketBrigade",
        "simulacrum.reference.bucket_brigade:BucketBrigadeReference",
    ),
    "connect_four": BuiltInGame(
        "simulacrum.envs.connect_four:ConnectFour", "simulacrum.reference.connect_four:ConnectFourReference"
    ),
    "leduc": BuiltInGame("simulacrum.envs.leduc:Leduc", "simulacrum.reference.leduc:LeducReference"),
}

# Engines of other makers behind our API. Each is `build(n, device, max_steps, **params)`, which gives a backend.
ENGINES = {
    "weiss": "simulacrum.backends.outside.weiss:build",
    "atari": "simulacrum.backends.outside.atari:build",
    "gymnasium": "simulacrum.backends.outside.vector:build",
}


def load(path: str) -> Any:
    """The object that `module:name` or `file.py:name` names."""
    source, _, name = path.rpartition(":")
    module = import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    if not hasattr(module, name):
        raise ValueError(f"{source} defines no {name!r}")
    return getattr(module, name)


def rules_named(name: str) -> Any:
    if name in GAMES:
        return load(GAMES[name].rules)
    if name in ENGINES:
        raise ValueError(f"{name} runs on its makers' engine, so it has no torch rules and no kernel")
    if not name.rpartition(":")[0].endswith(".py"):
        raise ValueError(f"unknown env {name!r}: use one of {', '.join([*GAMES, *ENGINES])}, or file.py:Class")
    return load(name)


def entry_of(rules: type) -> BuiltInGame | None:
    """Only for the very class: a subclass may have other rules."""
    return next((e for e in GAMES.values() if e.rules == f"{rules.__module__}:{rules.__qualname__}"), None)


def import_file(path: Path) -> ModuleType:
    """Runs the file's current text, with its folder on the path so that it can import its neighbours."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    source = path.read_bytes()
    name = f"simulacrum_rules_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
