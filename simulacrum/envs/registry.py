"""The built-in games by name, and users' own by `file.py:Class`. Nothing is imported until it is asked for."""

import importlib
from pathlib import Path
from typing import Any, NamedTuple

from simulacrum.envs.files import import_file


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


class _Pinned(str):
    """A `file.py:Class` that goes on meaning the module that it first loaded."""

    module: str


def pinned(env: Any) -> Any:
    """`make`'s argument in a form that gives a copy the same game, after an edit or in another working directory."""
    if isinstance(env, dict):
        return {name: pinned(member) for name, member in env.items()}
    if isinstance(env, list | tuple):
        return [pinned(member) for member in env]
    if type(env) is not str or not names_a_file(env):
        return env
    name = _Pinned(env)
    name.module = import_file(Path(env.rpartition(":")[0])).__name__
    return name


def names_a_file(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def load(path: str) -> Any:
    """The object that `module:name` or `file.py:name` names."""
    source, _, name = path.rpartition(":")
    if isinstance(path, _Pinned):
        module = importlib.import_module(path.module)
    else:
        module = import_file(Path(source)) if names_a_file(path) else importlib.import_module(source)
    if not hasattr(module, name):
        raise ValueError(f"{source} defines no {name!r}")
    return getattr(module, name)


def rules_named(name: str) -> Any:
    if name in GAMES:
        return load(GAMES[name].rules)
    if name in ENGINES:
        raise ValueError(f"{name} runs on its makers' engine, so it has no torch rules and no kernel")
    if not names_a_file(name):
        raise ValueError(f"unknown env {name!r}: use one of {', '.join([*GAMES, *ENGINES])}, or file.py:Class")
    return load(name)


def entry_of(rules: type) -> BuiltInGame | None:
    """Only for the very class: a subclass may have other rules."""
    return next((e for e in GAMES.values() if e.rules == f"{rules.__module__}:{rules.__qualname__}"), None)
