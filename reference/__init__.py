"""Scalar references: one instance of each game, written from its spec and sharing no rules with the fast paths."""

from simulacrum.rules.reference import ReferenceEnv

__all__ = ["ReferenceEnv"]
