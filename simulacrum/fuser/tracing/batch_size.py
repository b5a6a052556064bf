"""Checks that the rules do at the real batch size what tracing saw them do on a few rows.

They play one step on two tiny batches and on the real one. The real run must make the same torch calls, with sizes in
step with the batch's, and on constants that are alike in all rows. It computes nothing that depends on the state, so it
takes little time or memory at any size.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulacrum.errors import FusionError, RowsInteract
from simulacrum.fuser.tracing import origins
from simulacrum.fuser.tracing.probe import uneven_rows
from simulacrum.rules.exact.mode import writes_in_place
from simulacrum.rules.game import Game
from simulacrum.support.tensor_memory import storage_address, tensors_in
from simulacrum.support.tensors import differing
from simulacrum.support.torch_internals import DispatchMode, writes_first_argument

_DEPENDS_ON_THE_SIZE = (
    "this does something else on a batch of {n:,} than on a small one, so an instance would depend on the batch size "
    "or on its row's number. Do not branch on self.n, or slice the batch's axis"
)
_QUERIES = ("dim", "size", "numel", "__len__", "untyped_storage", "stride", "storage_offset")
_OVERWRITES = ("__setitem__", "copy_", "fill_", "zero_")
# These cost nothing on a stand-in, and how many views they give, or how large, depends on its size.
_CUTS = ("__get__", "narrow", "split", "split_with_sizes", "chunk", "tensor_split", "unfold")
_EMPTY_INSTEAD: dict[str, Any] = {"zeros": torch.empty, "zeros_like": torch.empty_like, "new_zeros": Tensor.new_empty}


class _Call(NamedTuple):
    name: str
    line: str
    numbers: list[Any]  # Those among its arguments, and how many elements its slices take.
    constants: list[Tensor]  # Its inputs that are not state, and that no earlier call took or gave.
    result: Any


class _Ended(BaseException):
    """Ends the real run, with a refusal or with None. The rules' own `except Exception` does not catch it."""


def check_batch_size(game: Game, sizes: tuple[int, int], n: int) -> None:
    """`sizes` are those that were traced."""
    if n in sizes:
        return
    one, other = (_TinyRun(game, size) for size in sizes)
    if [(call.name, len(call.numbers)) for call in one.calls] != [(x.name, len(x.numbers)) for x in other.calls]:
        return  # A Python loop over the rows, which tracing has shown to be alike. It is left to the audit.
    if _RealRun(game, n, one, other).refusal is None:
        return
    # The first run at a size may fill a cache, which tracing has already done for the tiny ones.
    runner = game.runner(n)
    with suppress(RuntimeError, IndexError, ValueError, TypeError):
        runner.start_all()
        runner.view()
        runner.play(game.actions.valid_actions(n, runner.legal_mask()))
    # Following TorchScript slows every call, so it too waits for this second try.
    one, other = (_TinyRun(game, size, follows_scripts=True) for size in sizes)
    refusal = _RealRun(game, n, one, other).refusal
    if refusal is not None:
        raise refusal


class _Run(TorchFunctionMode):
    """Sees the torch calls of a first reset, an observation, a step and another reset."""

    def __init__(self, n: int, follows_scripts: bool) -> None:
        super().__init__()
        self.n = n
        self.follows_scripts = follows_scripts
        self.is_in_a_call = False
        self.failed = False
        self._is_building = True
        self._seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._state: dict[int, Tensor] = {}  # By storage: the tensors whose values depend on the state.

    def play(self, game: Game, makes_rows_alike: bool) -> None:
        try:
            with self:
                runner = game.runner(self.n)
            by_row = {name: x for name, x in runner.held().items() if name not in game.shared}
            if makes_rows_alike:  # So that a mask picks all rows or none.
                runner.bind({name: x[:1].expand_as(x).clone() for name, x in by_row.items()})
            actions = game.actions.valid_actions(self.n, None)
            self.add_state([actions, *runner.held().values()])
            self._is_building = False
            with self, _Scripts(self) if self.follows_scripts else nullcontext():
                runner.start_all()
                runner.view()
                runner.play(actions)
                runner.start_all()
        except (RuntimeError, IndexError, ValueError, TypeError):  # The rules may not accept these actions.
            self.failed = True

    def add_state(self, tensors: Sequence[Tensor]) -> None:
        self._state.update({storage_address(x): x for x in tensors if storage_address(x)})

    def is_state(self, tensor: Tensor) -> bool:
        return storage_address(tensor) in self._state

    def is_stand_in(self, value: object) -> bool:
        return isinstance(value, Tensor) and self.is_state(value) and 0 in value.stride()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_in_a_call:  # From `_Scripts`.
            return func(*args, **(kwargs or {}))
        self.is_in_a_call = True
        try:
            return self._call(func, args, kwargs or {})
        finally:
            self.is_in_a_call = False

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if self._is_building or name in _QUERIES:
            return _with_untouched_zeros(func, name, args, kwargs)
        if name == "is_contiguous" and self.is_stand_in(args[0]):  # As most computed tensors are.
            return True
        if name == "clone":  # Whether a write copies its input first depends on memory, which stand-ins lack.
            return self._clone(args[0] if args else kwargs["input"])
        inputs = list(tensors_in([*args, *kwargs.values()]))
        takes_shape_only = name.startswith("new_") or name.endswith("_like")
        read = inputs[1:] if takes_shape_only or name in _OVERWRITES else inputs
        is_state = [self.is_state(x) for x in read]
        constants = [x for x, state in zip(read, is_state, strict=True) if not state and self._seen.get(id(x)) is not x]
        # What a factory is given may be a list with an item for each row. Its result is checked when it is used.
        is_factory = not inputs or takes_shape_only
        numbers = [] if is_factory else list(_numbers_in([*args, *kwargs.values()]))
        if name in ("__getitem__", "__setitem__"):
            numbers.append(_sliced_size(args[0], args[1]))
        writes_state = writes_in_place(name) and self.is_state(inputs[0])

        call = _Call(name, origins.current_line(), numbers, [] if name == "__get__" else constants, None)
        result = self.run(call, lambda: _with_untouched_zeros(func, name, args, kwargs), any(is_state) or writes_state)
        if name != "__setitem__" and writes_in_place(name):
            result = args[0]
        results = [args[0]] if name == "__setitem__" else list(tensors_in(result))
        if any(is_state):
            self.add_state([*results, *tensors_in(kwargs.get("out"))])
        if not is_factory and results:
            self._seen.update({id(x): x for x in (*call.constants, *results)})
        return result

    def _clone(self, x: Tensor) -> Tensor:
        if not self.is_state(x):
            return x.clone()
        copy = self.copy_of_state(x)
        self.add_state([copy])
        return copy

    def copy_of_state(self, x: Tensor) -> Tensor:
        return x.clone()

    def run(self, call: _Call, compute: Callable[[], Any], depends_on_state: bool) -> Any:
        raise NotImplementedError


class _Scripts(DispatchMode):
    """Notes what TorchScript computes from the state. A run cannot see its calls, and would take that for constants."""

    def __init__(self, run: _Run) -> None:
        super().__init__()
        self.run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, kwargs = self.run, kwargs or {}
        if run.is_in_a_call:
            return func(*args, **kwargs)
        run.is_in_a_call = True
        try:
            writes_a_stand_in = bool(args) and writes_first_argument(func) and run.is_stand_in(args[0])
            result = args[0] if writes_a_stand_in else func(*args, **kwargs)
            if any(map(run.is_state, tensors_in([*args, *kwargs.values()]))):
                run.add_state(list(tensors_in(result)))
            return result
        finally:
            run.is_in_a_call = False


def _with_untouched_zeros(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Makes the call. Zeros take no memory until they are written, and an empty tensor gets zeros, as in tracing."""
    if name not in _EMPTY_INSTEAD and "empty" not in name:
        return func(*args, **kwargs)
    like = _EMPTY_INSTEAD.get(name, func)(*args, **kwargs)
    if like.numel() == 0 or not like.is_contiguous():
        return like.zero_()
    return torch.from_numpy(np.zeros(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)


def _sliced_size(x: Tensor, index: object) -> int:
    """How many elements the slices in an index take."""
    items: list[Any] = []
    for item in index if isinstance(index, tuple) else (index,):
        is_mask = isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
        if isinstance(item, Tensor | list | np.ndarray | range):
            items += [slice(None)] * (item.dim() if isinstance(item, Tensor) and is_mask else 1)
        else:
            items.append(item)
    return np.broadcast_to(False, x.shape)[tuple(items)].size


class _TinyRun(_Run):
    def __init__(self, game: Game, n: int, follows_scripts: bool = False) -> None:
        super().__init__(n, follows_scripts)
        self.calls: list[_Call] = []
        self.play(game, makes_rows_alike=True)

    def run(self, call: _Call, compute: Callable[[], Any], depends_on_state: bool) -> Any:
        constants = [x.clone() for x in call.constants]  # The call may change them.
        result = compute()
        if call.name == "__setitem__" or any(True for _ in tensors_in(result)):
            self.calls.append(call._replace(constants=constants, result=result))
        return result


class _RealRun(_Run):
    """Compares each call with those on the tiny batches as it is made."""

    def __init__(self, game: Game, n: int, one: _TinyRun, other: _TinyRun) -> None:
        super().__init__(n, one.follows_scripts)
        self.refusal: FusionError | None = None
        self._one = one
        self._other = other
        self._position = 0
        try:
            self.play(game, makes_rows_alike=False)
        except _Ended as ended:
            self.refusal = ended.args[0]
        else:
            if self._position < len(one.calls):
                self.refusal = self._depends_on_the_size(one.calls[self._position].line)

    def run(self, call: _Call, compute: Callable[[], Any], depends_on_state: bool) -> Any:
        expected = self._one.calls[self._position : self._position + 1]
        if not expected and self._one.failed:
            raise _Ended(None)
        is_expected = bool(expected) and expected[0].name == call.name
        if not is_expected or call.name == "__get__":
            result = compute()
            if call.name != "__setitem__" and not any(True for _ in tensors_in(result)):
                return result  # It only asked about a tensor.
        if not is_expected:
            raise _Ended(self._depends_on_the_size(call.line))

        one, other = self._one.calls[self._position], self._other.calls[self._position]
        self._position += 1
        self._check_numbers(call.line, call.numbers, one.numbers, other.numbers)
        for real, tiny in zip(call.constants, one.constants, strict=False):
            if len(call.constants) == len(one.constants) and not _has_alike_rows(real, self.n, tiny, self._one.n):
                raise _Ended(uneven_rows(call.line))
        if depends_on_state and call.name not in _CUTS:
            return self._stand_in(one.result, other.result)
        result = compute()
        sizes = ([x.numel() for x in tensors_in(each)] for each in (result, one.result, other.result))
        self._check_numbers(call.line, *sizes)
        return result

    def copy_of_state(self, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(x.shape)

    def _stand_in(self, one: Any, other: Any) -> Any:
        """A result with the shapes that the tiny ones lead to, and one element of memory."""
        if isinstance(one, Tensor):
            shape = [max(0, int(self._extrapolated(a, b))) for a, b in zip(one.shape, other.shape, strict=False)]
            return torch.zeros((), dtype=one.dtype, device="cpu").expand(shape)
        return one if one is None else type(one)([self._stand_in(a, b) for a, b in zip(one, other, strict=False)])

    def _extrapolated(self, one: int, other: int) -> Fraction:
        return one + Fraction(other - one, self._other.n - self._one.n) * (self.n - self._one.n)

    def _check_numbers(self, line: str, real: Sequence[Any], ones: Sequence[Any], others: Sequence[Any]) -> None:
        def is_in_step(value: Any, one: Any, other: Any) -> bool:
            if all(isinstance(x, int | np.integer) for x in (value, one, other)):
                return value == self._extrapolated(int(one), int(other))
            return repr(value) == repr(one)

        if len(real) != len(ones) or not all(map(is_in_step, real, ones, others)):
            raise _Ended(self._depends_on_the_size(line))

    def _depends_on_the_size(self, line: str) -> FusionError:
        return origins.refusal(_DEPENDS_ON_THE_SIZE.format(n=self.n), line, RowsInteract)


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
