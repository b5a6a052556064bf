"""The base class of torch rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from gymnasium import Space
from torch import Tensor

_Method = TypeVar("_Method", bound=Callable[..., Tensor])


def invariant(name: str) -> Callable[[_Method], _Method]:
    """Mark a method that returns bool[N], true in each row where the named property holds."""
    if not isinstance(name, str):
        raise TypeError('an invariant needs a name: write @invariant("name")')

    def mark(method: _Method) -> _Method:
        method.invariant_name = name  # type: ignore[attr-defined]
        return method

    return mark


class BatchedEnv(ABC):
    """A game's rules over `n` independent instances, in plain torch. Run them with `simulacrum.make`.

    Rules hold only the game. Seeding, counting steps, time limits and starting the next episode are
    done for them, on the int64[N] tensors `seeds`, `episodes`, `keys` and `t`.
    """

    # Optional, on the class or the instance. The spaces are those of one instance.
    action_space: Space | None = None
    observation_space: Space | None = None
    max_steps: int | None = None

    def __init__(
        self,
        n: int,
        *,
        debug: bool = False,
        failures_dir: str | Path | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        self.n = n
        self.debug = debug
        self.failures_dir = failures_dir
        self.device = torch.device(device)
        self.seeds, self.episodes, self.keys, self.t = (
            torch.zeros(n, dtype=torch.int64, device=self.device) for _ in range(4)
        )

    @abstractmethod
    def _reset_instances(self, mask: Tensor) -> None:
        """Start the rows where bool[N] `mask` is true and leave the others. `keys` and `t` are already set."""

    @abstractmethod
    def _step_impl(self, actions: Tensor) -> tuple[Any, ...]:
        """Play one action in every row. `t` rises by one afterwards.

        Returns `(reward, terminated)`, optionally followed by `truncated` (or None) and a dict of extra
        [N, ...] tensors for `info`.
        """

    @abstractmethod
    def observe(self) -> Tensor | dict[str, Tensor]:
        """The observation [N, ...], or a dict of them."""

    @abstractmethod
    def state_tensors(self) -> dict[str, Tensor]:
        """Every [N, ...] attribute that lasts from one step to the next, by name."""

    def tunable_tensors(self) -> dict[str, Tensor]:
        """Attributes that `Env.tune` may change during a run, by name: [N, ...] for one value a row."""
        return {}

    def scripted_policies(self) -> dict[str, Callable[[Any], Tensor]]:
        """Players by name, each from a batch of observations to actions. `validate` uses them to reach goals."""
        return {}

    @classmethod
    def invariants(cls) -> dict[str, Callable[[Any], Tensor]]:
        members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
        return {m.invariant_name: m for m in members.values() if hasattr(m, "invariant_name")}
