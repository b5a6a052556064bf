"""`simulacrum.validate`: evidence that rules, their kernels and their reference are one game."""

from simulacrum.validation.checks import CHECKS, validate
from simulacrum.validation.report import Failure, Report, ValidationError

__all__ = ["CHECKS", "Failure", "Report", "ValidationError", "validate"]
