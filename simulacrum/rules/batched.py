"""The base class of torch rules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from gymnasium import Space
from torch import Tensor

from simulacrum.rules.canvas import Canvas

_Method = TypeVar("_Method", bound=Callable[..., Tensor])


def invariant(name: str) -> Callable[[_Method], _Method]:
    """Mark a method of the rules that returns bool[N], true in each row where the named property holds.

    `make(..., debug=True)` and `validate` check every invariant as they play, and report the first row that breaks
    one. `validate` also uses them to rule out impossible states when it searches for unusual ones.

    Args:
        name: What errors call the invariant.

    >>> class Corridor(simulacrum.BatchedEnv):
    ...     @simulacrum.invariant("inside")
    ...     def _inside(self):
    ...         return (self.position >= 0) & (self.position < 10)
    >>> list(Corridor.invariants())
    ['inside']
    """
    if not isinstance(name, str):
        raise TypeError('an invariant needs a name: write @invariant("name")')

    def mark(method: _Method) -> _Method:
        method.invariant_name = name  # type: ignore[attr-defined]
        return method

    return mark


class BatchedEnv(ABC):
    """A game's rules over `n` independent instances, in plain torch. Run them with `simulacrum.make`.

    Rules hold only the game. Seeding, counting steps, time limits and starting the next episode are
    done for them, on the int64[N] tensors `seeds`, `episodes`, `keys` and `t`. A subclass writes four hooks:
    `_reset_instances`, `_step_impl`, `observe` and `state_tensors`. The other hooks are optional.

    To become a kernel, rules must treat each row alone, choose with `torch.where` and not with `if`, and draw
    with `simulacrum.rng` from `self.keys`.

    Args:
        n: The number of instances, N. A subclass takes the game's own parameters by keyword after it, and passes
            the other keywords on to this constructor.
        debug, failures_dir: Kept as attributes. Checking is switched on by the options of `make` with these names.
        device: Where the rules must create their tensors, as `self.device`.
        compile, emit_final_states: Classes written for Orbitope/simulacrum pass these on. They have no effect.

    >>> from gymnasium.spaces import Discrete
    >>> class Corridor(simulacrum.BatchedEnv):
    ...     action_space = Discrete(2)
    ...     max_steps = 20
    ...
    ...     def __init__(self, n, *, length=5, **base):
    ...         super().__init__(n, **base)
    ...         self.length = length
    ...         self.position = torch.zeros(n, dtype=torch.int64, device=self.device)
    ...
    ...     def _reset_instances(self, mask):
    ...         self.position = torch.where(mask, 0, self.position)
    ...
    ...     def _step_impl(self, actions):
    ...         self.position = self.position + actions
    ...         arrived = self.position == self.length
    ...         return arrived.float(), arrived
    ...
    ...     def observe(self):
    ...         return self.position[:, None]
    ...
    ...     def state_tensors(self):
    ...         return {"position": self.position}
    >>> env = simulacrum.make(Corridor, num_envs=2, backend="torch", length=1)
    >>> obs, info = env.reset(seed=0)
    >>> env.step(torch.tensor([0, 1])).reward
    tensor([0., 1.])
    """

    # Optional, on the class or the instance. The spaces are those of one instance.
    action_space: Space | None = None
    observation_space: Space | None = None
    max_steps: int | None = None
    # How many agents act at once, each with its own entry on the first axis of the action and of the reward. With 1,
    # a reward's entries are the terms of one agent's reward. `train` asks for it where the shapes could mean either.
    simultaneous_agents: int | None = None
    worst_return: float = -1.0  # What other libraries' clients pay a player who forfeits by an illegal action.
    action_fields: Sequence[str] = ()  # Names for the entries along an action's last axis, which errors use.
    # Set it on the class to promise that scripted players and `action_context` use only their own row and constants,
    # which lets them run as kernels.
    pure_players: bool = False

    def __init__(
        self,
        n: int,
        *,
        debug: bool = False,
        failures_dir: str | Path | None = None,
        device: str | torch.device = "cpu",
        compile: bool = False,
        emit_final_states: bool = True,
    ) -> None:
        self.n = n
        self.debug = debug
        self.failures_dir = failures_dir
        self.emit_final_states = emit_final_states
        self.device = torch.device(device)
        self.seeds = torch.zeros(n, dtype=torch.int64, device=self.device)
        self.episodes = torch.zeros_like(self.seeds)  # The number of each row's current episode.
        self.keys = torch.zeros_like(self.seeds)  # From the seed and the episode, for `simulacrum.rng`.
        self.t = torch.zeros_like(self.seeds)  # Steps taken in the current episode.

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

    def legal_mask(self) -> Tensor | None:
        """bool[N, A], true for each action that may be played now. A MultiDiscrete's entries go end to end."""
        return None

    def player_to_move(self) -> Tensor | None:
        """Makes the game turn-based: the seat to move, [N]. Rewards are then [N, seats]."""
        return None

    def time_elapsed(self) -> Tensor | None:
        """What `max_steps` limits, [N], if that is not `t`."""
        return None

    def scripted_policies(self) -> Mapping[str, Callable[..., Tensor]]:
        """Players by name, each from a batch of observations to actions. `validate` uses them to reach goals.

        One that has a parameter `seeds` also gets fresh int64[N] bits, to use as keys for `simulacrum.rng`.
        """
        return {}

    def action_metadata(self) -> Tensor | None:
        """Integers [A, columns]: what is always true of each action."""
        return None

    def action_context(self, obs: Any) -> Tensor | None:
        """Integers [N, A, columns]: what each action would do now. It gets only what the player to move can see."""
        return None

    def describe_action(self, action: Any) -> str | None:
        """One instance's action, which comes as a number or nested lists, in words for a person."""
        return None

    def paint(self, canvas: Canvas, state: dict[str, Any]) -> None:  # noqa: B027
        """Draw one row, whose fields come as NumPy values."""

    @classmethod
    def invariants(cls) -> dict[str, Callable[[Any], Tensor]]:
        """The methods marked with `invariant`, by the invariant's name."""
        members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
        return {m.invariant_name: m for m in members.values() if hasattr(m, "invariant_name")}
