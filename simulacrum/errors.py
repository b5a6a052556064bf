"""The errors that callers may want to catch by name, and the record in which a GPU notes one."""

# Columns of that record. Entries of the flattened actions, rows and codes are stored plus one: zero means none.
BAD_ENTRY, BAD_VALUE, FAULT_ROW, FAULT_CODE, RECORD_COLUMNS = range(5)


class FusionError(ValueError):
    """The rules cannot become a kernel. The message names the line and how to rewrite it."""


class KernelMismatch(RuntimeError):
    """A newly built kernel disagreed with the torch rules, so it was not used."""


class InvariantViolation(AssertionError):
    """An `@invariant` was false for some row."""

    row = 0


class HiddenState(FusionError):
    """The rules remember something that `state_tensors` does not list, so it cannot be saved either."""


class BadAction(ValueError):
    """An action outside its space, or not legal. It was not played."""


class RowsInteract(FusionError):
    """An instance's result depends on other rows, on its own row's number, or on the batch size."""


class TooLarge(FusionError):
    """The rules are past the fuser's size limit."""
