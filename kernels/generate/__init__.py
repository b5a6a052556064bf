"""Emits a plan as Triton source."""

from .kernel import TARGET, default_tuning, generate

__all__ = ["TARGET", "default_tuning", "generate"]
