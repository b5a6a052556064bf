"""What traced rules read from outside themselves. A kernel has those values compiled in, so they must not change."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from simulacrum.fuser.tracing.probe import Probe
from simulacrum.rules import python_state
from simulacrum.rules.reachable import Variables
from simulacrum.support.tensor_memory import storage_address
from simulacrum.support.tensors import first_difference
from simulacrum.support.torch_internals import version_counter

# A variable that has changed this often to no effect, such as a counter for a log, is left to the audit of a step.
_MAX_HARMLESS_CHANGES = 3


class _OutsideTensor(NamedTuple):
    name: str
    live: Tensor
    compiled_in: Tensor


class Surroundings:
    """Finds changes to those values during a run.

    Args:
        first, second: The two probes. A tensor that both read belongs to neither.
        traces_alike: Traces the second probe's rules again, and says whether they compute what they did.
    """

    def __init__(self, first: Probe, second: Probe, traces_alike: Callable[[], bool]) -> None:
        self._probe = second
        self._traces_alike = traces_alike
        self._variables = second.python_variables()
        self._harmless_changes: Counter[str] = Counter()

        read_by_both = first.tracer.constants_read.keys() & second.tracer.constants_read.keys()
        self._outside = [
            _OutsideTensor(name, value, value.detach().clone())
            for name, _, reached in Variables(second.runner.rules).found
            for value in reached
            if isinstance(value, Tensor) and storage_address(value) in read_by_both
        ]
        # A step compares each with its version counter, which is far quicker than comparing values.
        self.versions = self._current_versions()

    def changed_tensor(self) -> str | None:
        """The name of an outside tensor whose values are not those in the kernel, if there is one."""
        for name, live, compiled_in in self._outside:
            if first_difference([name], [live.detach()], [compiled_in]):
                return name
        self.versions[:] = self._current_versions()
        return None

    def changed_variables(self) -> list[str]:
        """The names of those that differ from when the rules were traced."""
        names = python_state.changed_names(self._variables, self._probe.python_variables())
        return [name for name in names if name != python_state.GENERATORS]

    def change_that_matters(self) -> list[str]:
        """The changed variables, if the rules now compute something else in any state at all."""
        changed = self.changed_variables()
        if all(self._harmless_changes[name] >= _MAX_HARMLESS_CHANGES for name in changed):
            return []
        if not self._traces_alike():
            return changed
        self._harmless_changes.update(changed)
        self._variables = self._probe.python_variables()
        return []

    def _current_versions(self) -> list[tuple[Tensor, int]]:
        return [(live, version_counter(live)) for _, live, _ in self._outside if not live.is_inference()]
