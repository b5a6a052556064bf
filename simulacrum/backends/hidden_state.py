"""Finds what rules remember outside `state_tensors`, so that a saved state is never only part of the game.

Tracing settles that for rules that fuse. For the others, a short trial shows which leftovers of one call the next
reads, and a save also looks for attributes that the live run has changed and the trial never did.
"""

import functools
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.errors import BadAction, FusionError, HiddenState
from simulacrum.fuser.ir.builder import Builder
from simulacrum.fuser.tracing.trace import hidden_state_error, trace
from simulacrum.rules import python_state
from simulacrum.rules.game import Game
from simulacrum.rules.python_state import Fingerprint
from simulacrum.rules.reachable import PLAIN_TYPES, attributes_of, held_by, tensors_held_by
from simulacrum.rules.runner import Runner
from simulacrum.support.tensor_memory import access_of, storage_address, tensors_in, window
from simulacrum.support.torch_internals import DispatchMode

_TRIAL_STEPS = 8


class _Trial(NamedTuple):
    error: Exception | None
    scratch: set[str]  # Attributes that change, but are written before they are read.


class HiddenStateCheck:
    """Does nothing until it is first asked. `refusal` is why the rules did not fuse, if that was tried."""

    def __init__(self, game: Game, refusal: FusionError | None = None) -> None:
        self.game = game
        if refusal is not None:
            self._refusal = refusal

    def why_unsavable(self, runner: Runner, at_start: Fingerprint | None) -> str | None:
        """`at_start` is what `own_attributes` gave just after the live rules' first reset."""
        if isinstance(vars(self).get("_refusal"), HiddenState):
            return str(self._refusal)
        error = self._trial.error
        if error is None and at_start is not None:
            now = self.own_attributes(runner)
            changed = [name for name in now if now[name] != at_start.get(name) and name not in self._trial.scratch]
            error = hidden_state_error(self.game, changed[0], "changes") if changed else None
        if error is None or self._refusal is None:
            return None
        return str(self._refusal if isinstance(self._refusal, HiddenState) else error)

    def own_attributes(self, runner: Runner) -> Fingerprint:
        """A summary of what the rules own, apart from their fields and whatever is a view of those."""
        fields = set(map(storage_address, runner.held().values()))
        attributes = attributes_of(runner.rules)
        summaries: Fingerprint = {name: [repr(x)] if type(x) in PLAIN_TYPES else [] for name, x in attributes.items()}
        for name, value in held_by(runner.rules):
            is_state = isinstance(value, Tensor) and storage_address(value) in fields
            if not is_state and value not in self.game.outside:
                summaries[name].append(python_state.summary_of(value))
        return summaries

    @functools.cached_property
    def _refusal(self) -> FusionError | None:
        try:
            with python_state.generators_kept():
                trace(self.game, Builder())
        except FusionError as error:
            return error
        return None

    @functools.cached_property
    def _trial(self) -> _Trial:
        with torch.inference_mode(False), python_state.generators_kept():
            return self._run_trial()

    def _run_trial(self) -> _Trial:
        game = self.game
        runner = game.runner(game.tiny_batch)
        rules, generator = runner.rules, torch.Generator().manual_seed(0)
        runner.bind({"seeds": rng.instance_seed_torch(0, torch.arange(rules.n, device="cpu"))})
        leftovers = _Leftovers(runner)
        leftovers.call(runner.start_all)
        at_start = self.own_attributes(runner)
        changed: set[str] = set()
        variables = []
        for step in range(_TRIAL_STEPS):
            with suppress(IndexError, RuntimeError, BadAction):  # The rules may not accept random actions.
                leftovers.call(runner.view)
                actions = game.actions.sample(rules.n, generator, runner.legal_mask())
                leftovers.call(lambda actions: runner.play(actions).tensors(), actions)
                variables.append(python_state.fingerprint(rules, lambda value: isinstance(value, Tensor)))
                leftovers.call(runner.view)
                if step % 3 == 0:
                    leftovers.call(runner.start, torch.arange(rules.n, device="cpu") >= step % 2)
            leftovers.has_warmed_up = True
            changed |= {name for name, now in self.own_attributes(runner).items() if now != at_start.get(name)}

        in_python = [name for later in variables[2:] for name in python_state.changed_names(variables[1], later)]
        in_python = [name for name in in_python if name != python_state.GENERATORS]
        if leftovers.first_read is not None:
            return _Trial(hidden_state_error(game, leftovers.first_read, "carries data"), changed)
        return _Trial(hidden_state_error(game, in_python[0], "changes") if in_python else None, changed)


class _Leftovers(DispatchMode):
    """Notes the first read of something that an earlier call wrote, and that is not in a field."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner
        self.first_read: str | None = None  # The attribute that held it, which is "" if none did.
        # Until then, what does not depend on the state is taken to be a table that is built on first use.
        self.has_warmed_up = False
        self._call_number = 0
        self._names: dict[int, str] = {}
        # By storage: a tensor to keep it alive, and for each byte the number of the call that wrote it, or 0.
        self._written: dict[int, tuple[Tensor, np.ndarray]] = {}

    def call(self, hook: Any, *inputs: Tensor) -> None:
        self._call_number += 1
        self._names = {storage_address(x): name for name, x in tensors_held_by(self.runner.rules)}
        fields = self.runner.held()
        if self._call_number == 1:  # Newly built state holds constants, and may be one tensor with another constant.
            fields = {name: fields[name] for name in ("seeds", *self.runner.places.tunables)}
        for tensor in (*inputs, *fields.values()):
            self._stamps(tensor)[...] = self._call_number
        with self:
            results = hook(*inputs)
        self._note_reads([*tensors_in(results), *self.runner.held().values()])
        # As on a backend, an attribute that holds a field's present tensor does not get a loaded state.
        moved = {name: x.clone() for name, x in self.runner.held().items() if name not in self.runner.in_place}
        self.runner.assign(moved)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        access = access_of(func, args, kwargs)
        depends_on_state = self._note_reads(access.read)
        result = func(*args, **kwargs)
        if not access.written and not func.is_view:
            access = access._replace(replaced=list(tensors_in(result)))
        if depends_on_state or (self.has_warmed_up and (access.read or access.written)):
            for tensor in access.replaced:
                self._stamps(tensor)[...] = self._call_number
            for tensor in access.written:  # Elements that it may have skipped are as old as they were.
                stamps = self._stamps(tensor)
                stamps[stamps == 0] = self._call_number
        return result

    def _note_reads(self, tensors: list[Tensor]) -> bool:
        """Returns whether any of them has been written."""
        any_written = False
        for tensor in tensors:
            if storage_address(tensor) in self._written:
                stamps = self._stamps(tensor)
                any_written = any_written or bool(stamps.any())
                if self.first_read is None and ((stamps != 0) & (stamps != self._call_number)).any():
                    self.first_read = self._names.get(storage_address(tensor), "")
        return any_written

    def _stamps(self, tensor: Tensor) -> np.ndarray:
        if not storage_address(tensor) or tensor.numel() == 0:
            return np.zeros(0, np.uint8)
        address = storage_address(tensor)
        if address not in self._written:
            self._written[address] = tensor, np.zeros(tensor.untyped_storage().nbytes(), np.uint8)
        return window(self._written[address][1], tensor, tensor.itemsize)
