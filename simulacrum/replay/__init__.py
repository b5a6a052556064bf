"""Experience replay on any device."""

from simulacrum.replay.buffer import ReplayBuffer, Transitions

__all__ = ["ReplayBuffer", "Transitions"]
