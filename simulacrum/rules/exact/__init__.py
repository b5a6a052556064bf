"""One meaning on every device for the stock torch calls that have several."""

from simulacrum.rules.exact import composites, elementwise, reductions
from simulacrum.rules.exact.mode import ExactMode

__all__ = ["ExactMode", "composites", "elementwise", "reductions"]
