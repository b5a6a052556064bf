"""Every speed target. The gates, the GPU check and the performance page share them."""

from . import envs, interfaces, learning, legal, replay, threads
from .base import Comparison, Unavailable

__all__ = ["COMPARISONS", "Comparison", "Unavailable"]

COMPARISONS: list[Comparison] = [
    x for module in (envs, threads, legal, learning, replay, interfaces) for x in module.COMPARISONS
]
