"""The path from which classes written for Orbitope/simulacrum import their base."""

from simulacrum.errors import InvariantViolation
from simulacrum.rules.batched import BatchedEnv, invariant

__all__ = ["BatchedEnv", "InvariantViolation", "invariant"]
