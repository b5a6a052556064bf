"""The `torch` backend: runs the rules as they are written."""

import copy
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import Backend, by_row
from simulacrum.backends.faults import FaultLog
from simulacrum.contract.snapshot import PackedRows
from simulacrum.rules.game import Game


class TorchBackend(Backend):
    """State lives in fixed buffers, which is what lets a CUDA graph replay a step."""

    name = "torch"
    interruptible = True
    game: Game

    def __init__(self, game: Game, n: int, device: torch.device) -> None:
        super().__init__(game, n, device)
        self.runner = game.runner(n, device)
        self.log = FaultLog(game.actions, 1, device) if device.type == "cuda" else None
        # Called whenever the state has changed: after a reset, and after a move but before its reset.
        self.on_state_change: Callable[[], None] = lambda: None

        specs = {**game.fields, "keys": game.fields["seeds"]}
        self.buffers = {k: torch.zeros((n, *s.shape), dtype=s.dtype, device=device) for k, s in specs.items()}
        self.tunables = {name: tensor.clone() for name, tensor in self.runner.tunables().items()}
        self.buffers.update(self.tunables)
        self.initial_attributes = dict(vars(self.runner.rules))
        self.started = False

    def restart(self, seeds: Tensor, view: Sequence[Tensor]) -> None:
        attributes = vars(self.runner.rules)
        before = dict(attributes)
        attributes.clear()
        attributes.update({name: _fresh_copy(value) for name, value in self.initial_attributes.items()})
        self.runner.bind({**self.tunables, "seeds": seeds.clone(), "episodes": torch.full_like(seeds, -1)})
        self.runner.start(torch.ones_like(seeds, dtype=torch.bool))
        self._store_state()
        if self.started and self.device.type == "cuda":
            _keep_addresses(before, attributes, self.buffers)
        self.started = True
        self._observe(view)

    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        self.runner.start(mask)
        self._store_state()
        self._observe(view)

    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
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

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: self.buffers[name].clone() for name in names}

    def write(self, state: Mapping[str, Tensor]) -> None:
        if not self.started and state.keys() - self.tunables.keys():  # Let the rules allocate their tables.
            self.restart(self.buffers["seeds"], self.empty_view())
        _copy([self.buffers[name] for name in state], list(state.values()))
        self.buffers["keys"].copy_(rng.episode_key_torch(self.buffers["seeds"], self.buffers["episodes"]))

    def take_rows(self, rows: Tensor) -> PackedRows:
        return PackedRows(None, {name: self.buffers[name][rows] for name in self.game.fields})

    def check(self) -> None:
        if self.log is not None:
            self.log.check()

    def _with_rows(self, n: int) -> Backend:
        return TorchBackend(self.game, n, self.device)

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

    def _store_state(self) -> None:
        """Move whatever the rules rebound into our buffers, so that no two fields share memory."""
        self.game.check_state(self.runner.state())
        ours = {buffer.untyped_storage().data_ptr() for buffer in self.buffers.values()}
        moved = {}
        for name, buffer in self.buffers.items():
            tensor = getattr(self.runner.rules, name)
            if tensor is not buffer:
                moved[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in ours else tensor
        _copy([self.buffers[name] for name in moved], list(moved.values()))
        self.runner.bind(self.buffers)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise TypeError(
                f"the rules gave {source.dtype}{list(source.shape)} where they first gave "
                f"{target.dtype}{list(target.shape)}; shapes and dtypes must not change"
            )
        with torch.inference_mode(target.is_inference()):
            target.copy_(source.detach())


def _fresh_copy(value: object) -> object:
    if isinstance(value, Tensor):
        return value.clone()
    return copy.copy(value) if type(value) in (list, dict) else value


def _keep_addresses(before: Mapping[str, object], attributes: dict[str, object], state: Mapping[str, Tensor]) -> None:
    """Put rebuilt constants back where they were, since a captured graph still reads them there."""
    for name, old in before.items():
        new = attributes.get(name)
        if name not in state and isinstance(old, Tensor) and isinstance(new, Tensor):
            alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
            if alike:
                attributes[name] = old.copy_(new) if 0 not in old.stride() else old
        elif name not in attributes:
            attributes[name] = old
