"""Checks that the rules do at the real batch size what tracing saw them do on a few rows.

They play one step on two tiny batches and on the real one, with every row in the same state. The real run must make
the same torch calls, with sizes in step with the batch's, and on constants that are the same for all rows.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulacrum.errors import FusionError, RowsInteract
from simulacrum.fuser.tracing import origins
from simulacrum.fuser.tracing.probe import uneven_rows
from simulacrum.rules.game import Game
from simulacrum.support.tensor_memory import tensors_in
from simulacrum.support.tensors import differing

_DEPENDS_ON_THE_SIZE = (
    "this does something else on a batch of {n:,} than on a small one, so an instance would depend on the batch size "
    "or on its row's number. Do not branch on self.n, or slice the batch's axis"
)


class _Call(NamedTuple):
    name: str
    line: str
    numbers: list[Any]  # Those among its arguments, and how many elements each result has.
    constants: list[Tensor]  # Its tensors that no earlier call gave.


class _Differs(BaseException):
    """Ends the real run. The rules' own `except Exception` does not catch it."""


def check_batch_size(game: Game, sizes: tuple[int, int], n: int) -> None:
    """`sizes` are those that were traced."""
    if n in sizes:
        return
    first_row = _first_row(game, sizes[0])
    one, other = (_Log(size) for size in sizes)
    for log in (one, other):
        log.play(game, first_row)
    if [(call.name, len(call.numbers)) for call in one.calls] != [(x.name, len(x.numbers)) for x in other.calls]:
        return  # A Python loop over the rows, which tracing has shown to be alike. It is left to the audit.

    if _compare(game, first_row, n, one, other) is None:
        return
    # The first run at a size may fill a cache, which tracing has already done for the tiny ones.
    _Log(n).play(game, first_row, logs=False)
    refusal = _compare(game, first_row, n, one, other)
    if refusal is not None:
        raise refusal


def _compare(game: Game, row: dict[str, Tensor], n: int, one: "_Log", other: "_Log") -> FusionError | None:
    real = _Comparison(n, one, other)
    try:
        real.play(game, row)
    except _Differs as difference:
        return difference.args[0]
    # `squeeze()` drops the axis of a single row, which breaks rules that are right at any other size.
    if real.position < len(one.calls) and not (n == 1 and real.failed):
        return real.refusal(one.calls[real.position].line)
    return None


def _first_row(game: Game, n: int) -> dict[str, Tensor]:
    runner = game.runner(n)
    runner.start_all()
    return {name: x[:1].clone() for name, x in runner.held().items() if name not in game.shared}


class _Log(TorchFunctionMode):
    """The torch calls of an observation, a step and a reset."""

    def __init__(self, n: int) -> None:
        super().__init__()
        self.n = n
        self.calls: list[_Call] = []
        self.failed = False
        self._is_logging = False
        self._computed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def play(self, game: Game, row: dict[str, Tensor], logs: bool = True) -> None:
        try:
            with self:
                runner = game.runner(self.n)
                if game.builds_lazily or runner.held().keys() < row.keys():
                    runner.start_all()
            runner.bind({name: x.expand(self.n, *x.shape[1:]).clone() for name, x in row.items()})
            actions = game.actions.valid_actions(self.n, runner.legal_mask())
            self._computed.update({id(x): x for x in (actions, *runner.held().values())})
            self._is_logging = logs
            with self:
                runner.view()
                runner.play(actions)
                runner.start_all()
        except FusionError:
            raise
        except (RuntimeError, IndexError, ValueError, TypeError):  # The rules may not accept these actions.
            self.failed = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        inputs = list(tensors_in([*args, *kwargs.values()]))
        constants = [x for x in inputs if self._computed.get(id(x)) is not x] if self._is_logging else []
        if name in ("__setitem__", "copy_", "fill_", "zero_") or name.startswith("new_") or name.endswith("_like"):
            constants = [x for x in constants if x is not args[0]] if args else []  # Its values are not read.
        is_query = name in ("__get__", "dim", "size", "numel", "__len__", "untyped_storage")
        if not is_query:
            self._computed.update({id(x): x for x in constants})  # So that each is compared only once.
            constants = [x.clone() for x in constants]  # The call may change them.
        result = func(*args, **kwargs)
        if "empty" in name and isinstance(result, Tensor):
            result.zero_()
        results = [args[0][args[1]]] if name == "__setitem__" else list(tensors_in(result))
        if self._is_logging and results:
            # What a factory is given may be a list with an item for each row. Its result is checked when it is used.
            is_factory = not inputs or name == "new_tensor"
            numbers = [] if is_factory else list(_numbers_in([*args, *kwargs.values()]))
            self.note(_Call(name, origins.current_line(), numbers + [x.numel() for x in results], constants))
            if not is_factory:
                self._computed.update({id(x): x for x in results})
        return result

    def note(self, call: _Call) -> None:
        self.calls.append(call)


def _numbers_in(values: Sequence[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, slice):
            yield from (value.start, value.stop, value.step) if not isinstance(value.stop, Tensor) else ()
        elif isinstance(value, int | float | np.number):
            yield value
        elif isinstance(value, list | tuple) and not _is_row_numbers(value):
            yield from _numbers_in(value)


def _is_row_numbers(values: Sequence[object]) -> bool:
    return isinstance(values, list) and all(type(x) is int and x == at for at, x in enumerate(values))


class _Comparison(_Log):
    """Compares each call with those on the tiny batches as it is made, and keeps nothing."""

    def __init__(self, n: int, one: _Log, other: _Log) -> None:
        super().__init__(n)
        self.one = one
        self.other = other
        self.position = 0

    def note(self, call: _Call) -> None:
        if self.position == len(self.one.calls):
            if self.one.failed:
                return
            raise _Differs(self.refusal(call.line))
        one, other = self.one.calls[self.position], self.other.calls[self.position]
        self.position += 1
        if (call.name, len(call.numbers)) != (one.name, len(one.numbers)):
            raise _Differs(self.refusal(call.line))
        if not all(map(self._is_in_step, call.numbers, one.numbers, other.numbers)):
            raise _Differs(self.refusal(call.line))
        if len(call.constants) == len(one.constants):
            for real, tiny in zip(call.constants, one.constants, strict=True):
                if not _has_alike_rows(real, self.n, tiny, self.one.n):
                    raise _Differs(uneven_rows(call.line))

    def refusal(self, line: str) -> FusionError:
        return origins.refusal(_DEPENDS_ON_THE_SIZE.format(n=self.n), line, RowsInteract)

    def _is_in_step(self, real: Any, one: Any, other: Any) -> bool:
        """Whether the three lie on one line, as a function of the batch size."""
        if not all(isinstance(x, int | np.integer) for x in (real, one, other)):
            return repr(real) == repr(one)
        rise, run = int(other) - int(one), self.other.n - self.one.n
        return (int(real) - int(one)) * run == rise * (self.n - self.one.n)


def _has_alike_rows(real: Tensor, n: int, tiny: Tensor, tiny_n: int) -> bool:
    """Whether `real` goes on as `tiny` begins: with one value in all rows, or with an index that counts the rows."""
    if real.dtype != tiny.dtype:
        return False
    if real.numel() == tiny.numel():
        return not differing(real.flatten(), tiny.flatten()).any()
    if real.numel() * tiny_n != tiny.numel() * n:
        return False
    for axis, size in enumerate(tiny.shape):
        if size % tiny_n == 0 and (n == 1 or real.shape[axis : axis + 1] == (size // tiny_n * n,)):
            before = tiny.shape[:axis].numel()
            # Rows that were flattened into this axis may be its slower or its faster part.
            for outer in (before, before * size // tiny_n):
                if _continues(real.reshape(outer, n, -1), tiny.reshape(outer, tiny_n, -1)):
                    return True
    return False


def _continues(real: Tensor, tiny: Tensor) -> bool:
    """Both have the rows along their second axis."""
    expected = tiny[:, :1]
    if not tiny.is_floating_point() and differing(tiny[:, 1:2], expected).any():
        rows = torch.arange(real.shape[1], device="cpu")[:, None]
        expected = expected.long() + rows * (tiny[:, 1:2].long() - expected.long())
    return not differing(real, expected).any()
