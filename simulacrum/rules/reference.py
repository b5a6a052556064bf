"""The base class of scalar references."""

from abc import ABC, abstractmethod
from typing import Any

from simulacrum import rng


class ReferenceEnv(ABC):
    """One instance of a game in plain Python, written from its spec to check the fast versions against.

    It keeps its current state in `self.state`, and does not reset itself when an episode ends. Where the rules have
    `legal_mask`, `player_to_move` or `time_elapsed`, it has a method of that name that takes a state.

    Its constructor takes the same game parameters as the rules do. Write it from the spec and never from the rules,
    or their agreement proves little. Draw with the scalar functions of `simulacrum.rng` from `self.key`, and use
    `simulacrum.math` and NumPy's float32 wherever the spec does.

    >>> import numpy as np
    >>> class CorridorReference(simulacrum.ReferenceEnv):
    ...     def __init__(self, length=5):
    ...         self.length = length
    ...
    ...     def reset(self, seed, episode=0):
    ...         self.seed_episode(seed, episode)
    ...         self.state = 0
    ...         return self.state
    ...
    ...     def step(self, action):
    ...         self.state += action
    ...         arrived = self.state == self.length
    ...         return self.state, float(arrived), arrived, {}
    ...
    ...     def observe(self, state):
    ...         return np.array([state], np.int64)
    ...
    ...     def to_json(self, state):
    ...         return {"position": state}
    ...
    ...     def from_json(self, obj):
    ...         return obj["position"]
    >>> reference = CorridorReference(length=1)
    >>> reference.reset(seed=0)
    0
    >>> reference.step(1)
    (1, 1.0, True, {})
    """

    key: int
    state: Any
    # Optional. `validate` requires the rules to truncate at the same step.
    max_steps: int | None = None

    def seed_episode(self, seed: int, episode: int = 0) -> int:
        """Set and return `self.key`, from which all of this episode's draws come."""
        self.key = rng.episode_key(seed, episode)
        return self.key

    @abstractmethod
    def reset(self, seed: int, episode: int = 0) -> Any:
        """Call `seed_episode`, start the episode and return its first state."""

    @abstractmethod
    def step(self, action: Any) -> tuple[Any, Any, bool, dict[str, Any]]:
        """Play one action. Returns the state, the reward, whether it terminated, and a dict.

        The dict has the rules' extras by name, and `truncated` if the game itself truncates.
        """

    @abstractmethod
    def observe(self, state: Any) -> Any:
        """The observation of `state`, as a NumPy array of the spec's dtype, or a dict of them."""

    @abstractmethod
    def to_json(self, state: Any) -> dict[str, Any]:
        """The spec's state fields by name, as numbers and nested lists."""

    @abstractmethod
    def from_json(self, obj: dict[str, Any]) -> Any:
        """The state that `to_json` described."""
