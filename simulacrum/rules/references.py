"""Keeps views of state, and containers of it, working as they do in plain torch.

A field that the rules only ever change in place stays in the tensor that they made, so whatever refers to it follows.
Every other field gets memory of its own between calls. Rules that could tell the difference are refused.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.errors import FusionError
from simulacrum.rules.places import EPISODE_FIELDS
from simulacrum.rules.reachable import attributes_of, held_by, parts
from simulacrum.rules.runner import Runner
from simulacrum.support.tensor_memory import (
    access_of,
    overlap,
    overlaps_itself,
    same_elements,
    storage_address,
    tensors_in,
)
from simulacrum.support.torch_internals import DispatchMode, viewed_tensor

_SET_BY_THE_RUNNER = frozenset((*EPISODE_FIELDS, "keys"))


class Outside:
    """The objects that two builds of the rules share, such as a global that both keep as an attribute."""

    def __init__(self, one: object, other: object) -> None:
        others = [value for _, value in held_by(other)]
        identities = set(map(self._identity, others))
        self._objects = {self._identity(x): x for _, x in held_by(one) if self._identity(x) in identities}

    def __contains__(self, value: object) -> bool:
        return self._identity(value) in self._objects

    @staticmethod
    def _identity(value: object) -> tuple[str, int]:
        if isinstance(value, Tensor):
            return "storage", storage_address(value)
        while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
            value = value.base
        return "object", id(value)


class Reference(NamedTuple):
    """A tensor that shares memory with a field, and that the rules hold somewhere besides the field's own place."""

    holder: str  # The attribute that leads to it.
    tensor: Tensor
    field: str
    is_view: bool  # Whether it was taken from the field, as opposed to being the field's tensor or its source.


def references_to(runner: Runner, fields: Mapping[str, Tensor]) -> list[Reference]:
    """`fields` are tensors that are, or were, in the rules' fields."""
    held = [(name, value) for name, value in attributes_of(runner.rules).items() if isinstance(value, Tensor)]
    for name, value in held_by(runner.rules):
        held += [(name, part) for part in parts(value) if isinstance(part, Tensor)]
    places = runner.places.by_name()
    for field, own in runner.held().items():  # A field is no reference, but the same tensor in a second place is.
        matches = [at for at, (name, x) in enumerate(held) if x is own and name == places[field].attribute]
        if matches:
            del held[matches[0]]
    return [
        Reference(holder, tensor, field, _is_view_of(tensor, memory))
        for holder, tensor in held
        for field, memory in fields.items()
        if overlap(tensor, memory)
    ]


def _is_view_of(tensor: Tensor, field: Tensor) -> bool:
    is_smaller = viewed_tensor(tensor) is not tensor and tensor.numel() <= field.numel()
    return is_smaller and not same_elements(tensor, field) and not overlaps_itself(field)


def rebinding_error(runner: Runner, reference: Reference) -> FusionError:
    field = runner.places.by_name()[reference.field]
    return FusionError(
        f"{type(runner.rules).__name__} assigns a new tensor to self.{field}, but self.{reference.holder} still refers "
        f"to the old one. Change the field in place, as in self.{field}.copy_(new), or take self.{reference.holder} "
        "from it where it is used"
    )


def fields_kept_in_place(new_runner: Callable[[frozenset[str]], Runner], outside: Outside) -> frozenset[str]:
    """Found by playing a little. `new_runner` builds the rules on a tiny batch, with those fields kept in place."""
    runner = new_runner(frozenset())
    referred_to = {reference.field for reference in references_to(runner, runner.held())}
    runner.in_place |= referred_to & _SET_BY_THE_RUNNER
    runner.start_all()

    homes = runner.held()
    moved = {name for name, tensor in homes.items() if tensor in outside or overlaps_itself(tensor)}
    moved |= _SET_BY_THE_RUNNER - referred_to
    shares_memory = bool(referred_to) or _shares_memory(runner)
    runner.assign({name: homes[name].clone(memory_format=torch.contiguous_format) for name in moved})
    with suppress(IndexError, RuntimeError):  # The rules may not accept these actions.
        for _ in _calls(runner):
            moved |= {name for name, tensor in runner.held().items() if not same_elements(tensor, homes[name])}
            shares_memory = shares_memory or _shares_memory(runner)

    staying = {name: tensor for name, tensor in homes.items() if name not in moved}
    in_place = frozenset(staying.keys() - {name for pair in _overlapping(staying) for name in pair})
    if shares_memory:
        _check_references(new_runner(in_place))
    return in_place


def _overlapping(fields: Mapping[str, Tensor]) -> list[tuple[str, str]]:
    addresses = {name: storage_address(tensor) for name, tensor in fields.items()}
    return [
        (a, b) for a, b in combinations(fields, 2) if addresses[a] == addresses[b] and overlap(fields[a], fields[b])
    ]


def _shares_memory(runner: Runner) -> bool:
    fields = runner.held()
    return bool(_overlapping(fields) or references_to(runner, fields))


def _calls(runner: Runner) -> Iterator[list[Tensor]]:
    """Calls the hooks in every order that a run has, and gives each call's results."""
    for _ in range(2):
        yield runner.view()
        yield runner.play(runner.actions.valid_actions(runner.rules.n, runner.legal_mask())).tensors()
    runner.start_all()
    yield []


def _check_references(runner: Runner) -> None:
    """Plays as a backend does, and raises where plain torch would have given other values."""
    first_references = references_to(runner, runner.held())
    runner.start_all()
    first_references += references_to(runner, runner.held())
    watcher = _Watcher(runner)
    watcher.separate_fields()
    with suppress(IndexError, RuntimeError):
        watcher.play()
        # One that is never made again, while its field moves on, has been left behind.
        held = {id(value) for _, value in held_by(runner.rules)}
        lasting = [reference for reference in first_references if id(reference.tensor) in held]
        fields = runner.held()
        watcher.left_behind = [x for x in lasting if not overlap(x.tensor, fields[x.field])]
        watcher.play()
    if watcher.error is not None:
        raise watcher.error


class _Separated(NamedTuple):
    field: str
    original: Tensor
    copy: Tensor


class _Watcher(DispatchMode):
    """Notes the first use of memory that misses an in-place write only because a field was given its own."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner
        self.left_behind: list[Reference] = []
        self.error: FusionError | None = None  # Not raised at once, since the rules could catch it.
        self._separated: list[_Separated] = []
        self._stale: list[tuple[Tensor, _Separated]] = []

    def play(self) -> None:
        calls = _calls(self.runner)
        while True:
            with self:
                results = next(calls, None)
            if results is None:
                return
            self._note_use(results)
            self._note_reads([*results, *self.runner.held().values()])
            self.separate_fields()

    def separate_fields(self) -> None:
        copies = {id(x.copy) for x in self._separated}
        for name, tensor in self.runner.held().items():
            if name not in self.runner.in_place and (id(tensor) not in copies or self._is_shared(name, tensor)):
                copy = tensor.clone(memory_format=torch.contiguous_format)
                self._separated.append(_Separated(name, tensor, copy))
                self.runner.assign({name: copy})

    def _is_shared(self, name: str, copy: Tensor) -> bool:
        return any(x.copy is copy and x.field != name for x in self._separated)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        access = access_of(func, args, kwargs)
        self._note_use(list(tensors_in(args)) if func.is_view else access.read)
        self._note_reads(access.read)
        for tensor in access.replaced:
            self._stale = [(stale, cause) for stale, cause in self._stale if not same_elements(stale, tensor)]
        for tensor in access.written:
            self._note_write(tensor)
        return func(*args, **kwargs)

    def _note_use(self, tensors: list[Tensor]) -> None:
        for reference in self.left_behind:
            if reference.is_view and any(tensor is reference.tensor for tensor in tensors):
                self.error = self.error or self._left_behind_error(reference)

    def _note_reads(self, tensors: list[Tensor]) -> None:
        for stale, cause in self._stale:
            if any(overlap(tensor, stale) for tensor in tensors):
                self.error = self.error or self._sharing_error(cause)

    def _note_write(self, tensor: Tensor) -> None:
        for reference in self.left_behind:
            if overlap(tensor, reference.tensor):
                self.error = self.error or self._left_behind_error(reference)
        address = storage_address(tensor)
        written = [(tensor, None), *((x.original, x) for x in self._separated if storage_address(x.copy) == address)]
        for memory, through in written:
            if through is not None:
                self._stale.append((memory, through))
            self._stale += [(x.copy, x) for x in self._separated if x is not through and overlap(x.original, memory)]

    def _left_behind_error(self, reference: Reference) -> FusionError:
        first = next((x for x in self._separated if x.field == reference.field), None)
        has_partner = first is not None and self._partners(first, fields_only=True)
        return self._sharing_error(first) if first and has_partner else rebinding_error(self.runner, reference)

    def _sharing_error(self, cause: _Separated) -> FusionError:
        other = next(iter(self._partners(cause, fields_only=False)), "another tensor that the rules keep")
        return FusionError(
            f"{type(self.runner.rules).__name__}: the state field {cause.field!r} shares memory with {other} between "
            "calls, and one of them is then changed in place. If they are meant to differ, clone() one. If one is a "
            "view of the other, list only the whole in state_tensors(), and never assign it a new tensor"
        )

    def _partners(self, cause: _Separated, fields_only: bool) -> list[str]:
        fields = [*((x.field, x.original) for x in self._separated), *self.runner.held().items()]
        names = [f"the field {name!r}" for name, x in fields if name != cause.field and overlap(x, cause.original)]
        references = [] if fields_only else references_to(self.runner, {cause.field: cause.original})
        return names + [f"self.{reference.holder}" for reference in references]
