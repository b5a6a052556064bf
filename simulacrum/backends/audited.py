"""A kernel backend that watches its own run: it guards outside tensors at every step, and audits on a schedule."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from simulacrum.backends.audit import Auditor, check_outside_tensors, next_audit
from simulacrum.backends.base import Backend
from simulacrum.backends.fused import EnvKernel, FusedBackend, Limits
from simulacrum.fuser.tracing.surroundings import Surroundings
from simulacrum.support.torch_internals import any_version_differs

# A CUDA graph replays steps that the host cannot count, so each wait for the device counts as this many.
_STEPS_A_WAIT_STANDS_FOR = 1024


class AuditedBackend(FusedBackend):
    """The launcher counts the steps, so that those between audits take no extra call.

    Args:
        auditor: None for `audit=False`, which leaves only the guard.
    """

    def __init__(
        self,
        kernel: EnvKernel,
        n: int,
        device: torch.device,
        widen: Callable[[Limits], EnvKernel] | None,
        surroundings: Surroundings | None,
        auditor: Auditor | None,
    ) -> None:
        self._surroundings = surroundings
        self._auditor = auditor
        self._versions = surroundings.versions if surroundings else []
        self._audited_step = 1 if auditor else 2**52  # The number of the next step to audit.
        self._first_audited_row = 0
        super().__init__(kernel, n, device, widen)

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        if any_version_differs(self._versions):
            self._check_outside_tensors()
        self.launcher.step(actions, out)

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        self.check_reset(None, mask)
        super().reset(mask, view)

    def check_reset(self, seeds: Tensor | None, mask: Tensor | None) -> None:
        if any_version_differs(self._versions):
            self._check_outside_tensors()

    def audit_if_due(self, actions: Tensor | None = None) -> None:
        self.check_reset(None, None)
        launcher = self.launcher
        if self._auditor is None or (actions is None) == (self.name == "simd"):
            return
        if launcher.captured:
            launcher.steps_until_audit -= _STEPS_A_WAIT_STANDS_FOR
        if launcher.steps_until_audit > 0 or (actions is None and launcher.steps_until_audit == 0):
            return

        step = self._next_step()
        lanes = self.kernel.layout.lanes
        first_row = self._first_audited_row
        count = min(self._auditor.rows, self.n - first_row)
        copy = _Copy(self.kernel, count, self.device, None)
        copy.launcher.memory.copy_rows_of(launcher.memory, first_row)
        own_actions = None if actions is None else actions[first_row : first_row + count]
        if self._auditor.audit(copy, first_row, own_actions, step) or actions is None:
            self._schedule(next_audit(step, self.n))
            # A batch that is too large for one audit is taken in turns.
            following = first_row + max(lanes, count // lanes * lanes)
            self._first_audited_row = following if first_row + count < self.n and following < self.n else 0
        else:  # The real step is about to raise the same error.
            self._schedule(step + 1)

    def _next_step(self) -> int:
        """The number of the step that is about to be played, counting from 1."""
        return self._audited_step - int(self.launcher.steps_until_audit)

    def _schedule(self, step: int) -> None:
        self.launcher.steps_until_audit = float(step - self._next_step())
        self._audited_step = step

    def _check_outside_tensors(self) -> None:
        assert self._surroundings is not None
        check_outside_tensors(self.game, self._surroundings, self._next_step())

    def _with_rows(self, n: int) -> Backend:
        other = AuditedBackend(self.kernel, n, self.device, self._widen, self._surroundings, self._auditor)
        other.launcher.steps_until_audit = self.launcher.steps_until_audit
        other._audited_step = self._audited_step
        return other

    def _use(self, kernel: EnvKernel) -> None:
        steps_left = self.launcher.steps_until_audit if hasattr(self, "launcher") else self._audited_step - 1.0
        super()._use(kernel)
        self._first_audited_row = 0
        self.launcher.steps_until_audit = steps_left
        backend = weakref.proxy(self)  # A cycle would keep the batch's memory until the next collection.
        self.launcher.on_audit_due = lambda actions: backend.audit_if_due(actions)
        if self._versions:
            del self.step  # The method above, in place of the launcher's own.


class _Copy(FusedBackend):
    """Its memory is filled from the live batch's."""

    def _fill_row_tunables(self) -> None:
        pass
