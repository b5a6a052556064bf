"""The base class of scalar references."""

from abc import ABC, abstractmethod
from typing import Any

from simulacrum import rng


class ReferenceEnv(ABC):
    """One instance of a game in plain Python, written from its spec to check the fast versions against.

    It keeps its current state in `self.state`, and does not reset itself when an episode ends. Where the rules have
    `legal_mask`, `player_to_move` or `time_elapsed`, it has a method of that name that takes a state.
    """

    key: int
    state: Any
    # Optional. `validate` requires the rules to truncate at the same step.
    max_steps: int | None = None

    def seed_episode(self, seed: int, episode: int = 0) -> None:
        """Set `self.key`, from which all of this episode's draws come."""
        self.key = rng.episode_key(seed, episode)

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
