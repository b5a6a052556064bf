"""Now and then during a run, plays one step on both the kernel and the torch rules, from a copy of the live state.

That reaches the states which a trained policy visits, and notices a value outside the rules that has changed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from simulacrum.backends.base import Backend
from simulacrum.backends.torch import TorchBackend
from simulacrum.errors import AuditMismatch, BadAction
from simulacrum.fuser.tracing.surroundings import Surroundings
from simulacrum.rules.game import CPU, Game
from simulacrum.support.tensors import first_difference

# The steps that are audited first. After the last, the gaps grow up to `_longest_gap`.
_FIRST_AUDITS = (1, 128, 4096, 8192)
MAX_GPU_ROWS = 4096  # The rules run on the CPU, which takes long beside a GPU's step.

_ADVICE = (
    "Nothing was stepped, and the state can be saved. Put the value back, or make the env again. For a value that "
    "changes during a run, use tunable_tensors() and env.tune"
)


def next_audit(step: int, n: int) -> int:
    """The number of the first audited step after `step`, counting from 1."""
    early = next((first for first in _FIRST_AUDITS if first > step), None)
    return early or step + min(7 * step, _longest_gap(n))


def _longest_gap(n: int) -> int:
    """An audit takes as long as about 5,000 steps of a tiny batch, and 1,000 of a large one."""
    if n < 512:
        return 2**19
    return 2**18 if n < 4096 else 2**17


def check_outside_tensors(game: Game, surroundings: Surroundings, step: int) -> None:
    name = surroundings.changed_tensor()
    if name is not None:
        raise AuditMismatch(
            f"at step {step:,}, the tensor {name!r} has changed since `make` compiled its values into the kernel for "
            f"{game.name}. {_ADVICE}"
        )


class Auditor:
    """The rules are built here, with the kernel, so that both have the same values from what `__init__` reads.

    Args:
        rows: How many an audit takes. It is the batch size, unless that would take more than about a second.
        surroundings: None for a hand-written kernel.
    """

    def __init__(self, game: Game, rows: int, surroundings: Surroundings | None) -> None:
        self.game = game
        self.surroundings = surroundings
        self._default_dtype = torch.get_default_dtype()
        self._generator = torch.Generator().manual_seed(0)
        self._rules = TorchBackend(game, rows, CPU)
        if rows == 1 and not _works_on_one_row(self._rules):
            self._rules = TorchBackend(game, 2, CPU)
        if game.builds_lazily:
            self._rules.restart(torch.zeros(self._rules.n, dtype=torch.int64, device=CPU), self._rules.empty_view())
            self._rules.release_memory()
        self.rows = rows

    def audit(self, copy: Backend, first_row: int, actions: Tensor | None, step: int) -> bool:
        """Steps `copy`, which holds the live batch's rows from `first_row` on. Without `actions`, it samples some.

        Returns False if nothing could be compared, because the kernel raised an error of its own.
        """
        with self._as_at_make():
            changed = self.surroundings.change_that_matters() if self.surroundings else []
            try:
                compared, difference = self._compare_step(copy, first_row, actions)
            finally:
                self._rules.release_memory()
            if difference and not changed and self.surroundings:
                changed = self.surroundings.changed_variables()
        if difference or changed:
            raise AuditMismatch(
                f"at step {step:,}, the {copy.name} kernel for {self.game.name} differs from its torch rules"
                + (f": {difference}. " if difference else ", though not yet in this step's results. ")
                + _likely_cause(changed)
            )
        return compared

    def _compare_step(self, copy: Backend, first_row: int, actions: Tensor | None) -> tuple[bool, str | None]:
        rules, game = self._rules, self.game
        fill = _filler(copy.n, rules.n)
        state = {name: x.cpu() for name, x in copy.read_all().items()}
        rules.write({name: x if name in game.shared else fill(x) for name, x in state.items()})
        if actions is None:
            actions = game.actions.sample(rules.n, self._generator, rules.runner.legal_mask())[: copy.n]

        got, expected = copy.empty_outputs(), rules.empty_outputs()
        try:
            copy.step(actions.to(copy.device), got)
            copy.check()
        except (BadAction, IndexError, ZeroDivisionError):
            return False, None
        try:
            rules.step(fill(actions.to(game.actions.dtype)), expected)
        except Exception as error:
            return True, f"the rules raise {type(error).__name__} ({error})"

        fields = list(game.fields)
        names = [*game.output_names, *(f"state field {name!r}" for name in fields)]
        ours = [*got, *copy.read(fields).values()]
        theirs: Sequence[Tensor] = [*expected, *(rules.buffers[name] for name in fields)]
        difference = first_difference(names, (x.cpu() for x in ours), (x[: copy.n] for x in theirs))
        return True, str(difference._replace(row=first_row + difference.row)) if difference else None

    @contextmanager
    def _as_at_make(self) -> Iterator[None]:
        """The caller's own settings must not change what the rules compute."""
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(self._default_dtype)
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                yield
        finally:
            torch.set_default_dtype(dtype)


def _filler(count: int, rows: int) -> Callable[[Tensor], Tensor]:
    """Gives a function that repeats a tensor's `count` rows until it has `rows`."""
    if count == rows:
        return lambda tensor: tensor
    index = torch.arange(rows, device=CPU) % count
    return lambda tensor: tensor[index]


def _works_on_one_row(rules: TorchBackend) -> bool:
    """`squeeze()` drops the axis of a single row, which breaks rules that are right at any other size."""
    with suppress(RuntimeError, IndexError, ValueError, TypeError):
        rules.restart(torch.zeros(1, dtype=torch.int64, device=CPU), rules.empty_view())
        rules.step(rules.game.actions.valid_actions(1, rules.runner.legal_mask()), rules.empty_outputs())
        return True
    return False


def _likely_cause(changed: list[str]) -> str:
    if changed:
        names = ", ".join(map(repr, changed))
        return f"The likely cause is that {names} changed after `make` compiled the old value in. {_ADVICE}"
    return (
        "The likely cause is that the rules read something which changed after `make`, such as the clock, an "
        'environment variable or a file. If not, this is a bug in simulacrum, which backend="torch" avoids. '
        "Nothing was stepped, and the state can be saved"
    )
