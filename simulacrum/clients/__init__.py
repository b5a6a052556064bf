"""Our envs as other libraries expect them. Each library has a module here, which imports it."""

from simulacrum.clients.ids import register

__all__ = ["register"]
