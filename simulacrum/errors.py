"""The errors that callers may want to catch by name."""


class FusionError(ValueError):
    """The rules cannot become a kernel. The message names the line and how to rewrite it."""


class KernelMismatch(RuntimeError):
    """A newly built kernel disagreed with the torch rules, so it was not used."""


class InvariantViolation(AssertionError):
    """An `@invariant` was false for some row."""
