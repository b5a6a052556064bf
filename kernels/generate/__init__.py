"""Emits a plan as Triton source."""

from .kernel import default_tuning, generate

__all__ = ["default_tuning", "generate"]
