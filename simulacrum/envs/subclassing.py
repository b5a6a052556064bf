"""Keeps a built-in game from silently ignoring what a subclass sets."""

from typing import Any

import numpy as np
from torch import Tensor

from simulacrum.rules.batched import BatchedEnv


class _Fixed:
    """An attribute that keeps its first value. With no `__get__`, it is read like any other."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, rules: BatchedEnv, value: object) -> None:
        if not _same(vars(rules).setdefault(self._name, value), value):
            raise AttributeError(
                f"{type(rules).__name__} cannot change self.{self._name}, since the game's constructor builds tables "
                "and spaces from it. Pass the setting to super().__init__ instead"
            )


def fix_attributes(game: type[BatchedEnv], *names: str) -> None:
    """Make it an error to change these attributes once they are set."""
    for name in names:
        setattr(game, name, _Fixed(name))


def respect_class_attributes(rules: BatchedEnv, game: type[BatchedEnv]) -> None:
    """Ends the constructor of `game`, whose attributes would hide those in the body of a subclass.

    A space that the subclass declares is kept. Any other value that would be hidden is an error.
    """
    classes = type(rules).__mro__
    for subclass in classes[: classes.index(game)]:
        for name in vars(subclass).keys() & vars(rules).keys():
            declared = getattr(type(rules), name)
            if name in ("action_space", "observation_space"):
                delattr(rules, name)
            elif not hasattr(declared, "__set__") and not _same(declared, vars(rules)[name]):
                raise TypeError(
                    f"{subclass.__name__}.{name} would have no effect, since {game.__name__}.__init__ sets "
                    f"self.{name}. Pass the setting to super().__init__ instead"
                )


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    return np.array_equal(first, second)
