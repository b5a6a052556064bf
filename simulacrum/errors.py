"""The errors that callers may want to catch by name, and the record in which a GPU notes one."""

from collections.abc import Iterator
from contextlib import contextmanager

# Columns of that record. Entries of the flattened actions, rows and codes are stored plus one: zero means none.
BAD_ENTRY, BAD_VALUE, FAULT_ROW, FAULT_CODE, RECORD_COLUMNS = range(5)


class FusionError(ValueError):
    """The rules cannot become a kernel. The message names the line and how to rewrite it."""


class KernelMismatch(RuntimeError):
    """A kernel disagreed with the torch rules: before its first use, in an audit of the run, or under `debug`."""


class AuditMismatch(KernelMismatch):
    """Found before a step was played, so the env's state is whole."""


class KernelUnavailable(RuntimeError):
    """A kernel cannot be built or loaded on this machine, or its compiler would not keep it exact."""


class FallbackWarning(UserWarning):
    """Work runs in torch, with the same results but much more slowly, because a kernel is unavailable."""


@contextmanager
def building_kernel(failure: str) -> Iterator[None]:
    """Compilers and drivers fail in many ways. Inside this, each is a `KernelUnavailable` that says `failure`."""
    try:
        yield
    except KernelUnavailable:
        raise
    except Exception as error:
        raise KernelUnavailable(f"{failure} ({type(error).__name__}: {error})") from error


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
