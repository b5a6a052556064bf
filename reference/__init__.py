"""Scalar references: one instance of each game, written from its spec and sharing no rules with the fast paths.

Start at `cartpole`, beside its spec in `docs/games/cartpole.md`. `simulacrum.validate` compares the rules with these.
"""

from simulacrum.rules.reference import ReferenceEnv

__all__ = ["ReferenceEnv"]
