"""The `torch` backend: runs the rules as they are written."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import Backend, by_row
from simulacrum.backends.faults import FaultLog
from simulacrum.backends.hidden_state import HiddenStateCheck
from simulacrum.backends.initial_state import InitialState, keep_addresses, tensor_holders
from simulacrum.contract.snapshot import PackedRows
from simulacrum.rules.game import Game
from simulacrum.rules.python_state import Fingerprint
from simulacrum.rules.references import rebinding_error, references_to
from simulacrum.support import cuda_graphs
from simulacrum.support.tensor_memory import same_elements, storage_address


class TorchBackend(Backend):
    """Between calls, each field is in `buffers`, which is also the tensor that the rules hold.

    When the rules assign a field a new tensor, the old one is left as it was, since they may have kept it. Once a CUDA
    graph has recorded a call, the new values are copied into the old tensor instead, which a replay needs.
    """

    name = "torch"
    interruptible = True
    game: Game

    def __init__(self, game: Game, n: int, device: torch.device, hidden_state: HiddenStateCheck | None = None) -> None:
        super().__init__(game, n, device)
        self.runner = game.runner(n, device)
        self.log = FaultLog(game.actions, 1, device) if device.type == "cuda" else None
        # Called whenever the state has changed: after a reset, and after a move but before its reset.
        self.on_state_change: Callable[[], None] = lambda: None
        self.started = False

        self._hidden_state = hidden_state
        self._attributes_at_start: Fingerprint = {}
        self._initial: InitialState | None = None
        self._captured = False
        self._tunable_names = list(game.places.tunables)
        self._float_fields = [name for name, spec in game.fields.items() if spec.dtype.is_floating_point]
        self.buffers: dict[str, Tensor] = {}
        self._forget_fields()
        self._adopt(self.runner.tunables())

    def restart(self, seeds: Tensor, view: Sequence[Tensor]) -> None:
        rules = self.runner.rules
        tunables = self.read(self._tunable_names)
        before = dict(vars(rules)), tensor_holders(rules) if self._captured else set()
        if self._initial is None:
            self._initial = InitialState(rules, self.game.outside)
        else:
            self._initial.restore()
        self.runner.bind({**tunables, "seeds": seeds.clone(), "episodes": torch.full_like(seeds, -1)})
        self.runner.start_all()
        self.game.check_state(self.runner.state())

        fields = self.runner.held()
        if self._captured:
            fields = {name: tensor.clone() for name, tensor in fields.items()}
            keep_addresses(rules, *before)
            self._replace(fields)
        else:
            self._adopt(fields)
        if self._hidden_state is not None:
            self._attributes_at_start = self._hidden_state.own_attributes(self.runner)
        self.started = True
        self._observe(view)

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        self._notice_capture()
        before = self.read(self._float_fields)
        self.runner.start(mask)
        self._store_state()
        for name, old in before.items():  # Masking by arithmetic turns -0 into +0 in rows that a kernel leaves alone.
            new = self.buffers[name]
            torch.where((new != old) | by_row(mask, old), new, old, out=new)
        self._observe(view)

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        self._notice_capture()
        at = self.game.positions
        view, results, final_obs = out[at.view], out[at.transition], out[at.final_obs]
        if self.log is None:
            self.game.actions.raise_if_bad(actions, self.runner.legal_mask())
            self._play(actions, results)
        else:
            self._play_good_rows(self.log, actions, results)
        self.on_state_change()
        _copy(final_obs, list(self.runner.observe().values()))
        done = out[at.terminated] | out[at.truncated]
        if self.log is not None or done.any():  # A GPU resets in any case, since asking would wait for it.
            self.reset(done, view)
        else:
            _copy(view, [*final_obs, *self.runner.situation().values()])

    def current_view(self) -> list[Tensor]:
        self._notice_capture()
        view = self.empty_view()
        _copy(view, self.runner.view())
        return view

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: _own_copy(self.buffers[name]) for name in names}

    def write(self, state: Mapping[str, Tensor]) -> None:
        changes_rows = bool(state.keys() - self._tunable_names)
        if changes_rows and not self.started:  # Let the rules allocate their tables.
            self.restart(self.buffers["seeds"], self.empty_view())
        self._replace(state)
        if changes_rows:
            self._replace({"keys": rng.episode_key_torch(self.buffers["seeds"], self.buffers["episodes"])})

    def take_rows(self, rows: Tensor) -> PackedRows:
        return PackedRows(None, {name: self.buffers[name][rows] for name in self.game.fields})

    def check(self) -> None:
        if self.log is not None:
            self.log.check()

    def why_unsavable(self) -> str | None:
        if self._hidden_state is None:
            return None
        return self._hidden_state.why_unsavable(self.runner, self._attributes_at_start if self.started else None)

    def release_memory(self) -> None:
        """Free what can be. The backend can then no longer restart, and needs every field written before a step."""
        self._initial = None
        self._forget_fields()

    def _with_rows(self, n: int) -> Backend:
        return TorchBackend(self.game, n, self.device, self._hidden_state)

    def _play(self, actions: Tensor, results: Sequence[Tensor]) -> None:
        _copy(results, self.runner.play(actions).tensors())
        self._store_state()

    def _play_good_rows(self, log: FaultLog, actions: Tensor, results: Sequence[Tensor]) -> None:
        """On a GPU: a row with a bad action plays a valid one, and its state and results are then put back."""
        if log.alarm_view[0]:
            log.check()
        spec, legal = self.runner.actions, self.runner.legal_mask()
        bad_values = spec.bad_values(actions, legal)
        log.note_bad_actions(bad_values, actions)
        bad = bad_values.any(1)
        before = self.read(list(self.game.fields))
        self._play(torch.where(by_row(bad, actions), spec.valid_actions(self.n, legal), actions), results)
        for name, old in before.items():
            torch.where(by_row(bad, old), old, self.buffers[name], out=self.buffers[name])
        for result in results:
            result.masked_fill_(by_row(bad, result), 0)

    def _observe(self, view: Sequence[Tensor]) -> None:
        self.on_state_change()
        _copy(view, self.runner.view())

    def _notice_capture(self) -> None:
        self._captured = self._captured or cuda_graphs.is_capturing(self.device)

    def _store_state(self) -> None:
        """Take in whatever the rules have assigned, so that no two fields share memory."""
        runner = self.runner
        self.game.check_state(runner.state())
        assigned = {name: x for name, x in runner.held().items() if not same_elements(x, self.buffers[name])}
        for name in assigned.keys() & runner.in_place:  # In a branch that `make` did not come to.
            for reference in references_to(runner, {name: self.buffers[name]}):
                if reference.is_view or not isinstance(getattr(runner.rules, reference.holder), Tensor):
                    raise rebinding_error(runner, reference)
            runner.in_place -= {name}
        self._replace(assigned)

    def _adopt(self, fields: Mapping[str, Tensor]) -> None:
        """Of newly built or restarted rules."""
        self.buffers |= {name: tensor for name, tensor in fields.items() if name in self.runner.in_place}
        self._replace({name: tensor for name, tensor in fields.items() if name not in self.runner.in_place})

    def _replace(self, values: Mapping[str, Tensor]) -> None:
        """Give fields these values. None of the tensors is kept."""
        copied = [name for name in values if self._captured or name in self.runner.in_place]
        fresh = {name: _own_copy(tensor) for name, tensor in values.items() if name not in copied}
        targets = [self.buffers[name] for name in copied]
        overwritten = set(map(storage_address, targets))
        sources = [values[name] for name in copied]
        _copy(targets, [_own_copy(x) if storage_address(x) in overwritten else x for x in sources])
        self.buffers |= fresh
        self.runner.assign({name: self.buffers[name] for name in values})

    def _forget_fields(self) -> None:
        """Zeros that take no memory stand in for them."""
        for name, spec in {**self.game.fields, "keys": self.game.fields["seeds"]}.items():
            if name not in self.buffers or name not in self.runner.in_place:
                self.buffers[name] = torch.zeros((), dtype=spec.dtype, device=self.device).expand(self.n, *spec.shape)
                if self.started:
                    self.runner.assign({name: self.buffers[name]})


def _own_copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=torch.contiguous_format)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise TypeError(
                f"the rules gave {source.dtype}{list(source.shape)} where they first gave "
                f"{target.dtype}{list(target.shape)}; shapes and dtypes must not change"
            )
        with torch.inference_mode(target.is_inference()):
            target.copy_(source.detach())
