"""`simulacrum.validate`: evidence that rules, their kernels and their reference are one game.

Start at `checks`. It records `scenarios` of the torch rules, adds unusual states that `search` finds, and compares
each backend with that record. `against_reference` compares the scalar reference, and `report` holds the outcome.
"""

from simulacrum.validation.checks import CHECKS, validate
from simulacrum.validation.report import Failure, Report, ValidationError

__all__ = ["CHECKS", "Failure", "Report", "ValidationError", "validate"]
