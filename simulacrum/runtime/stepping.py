"""Resetting, stepping and saving a batch. It checks every argument, and is the same on every backend."""

import copy
import secrets
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from gymnasium import Space
from gymnasium.vector.utils import batch_space
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from simulacrum import rng
from simulacrum.backends.base import Backend, by_row
from simulacrum.contract import state_dict
from simulacrum.contract.actions import INTEGER_DTYPES
from simulacrum.contract.interface import Interface
from simulacrum.contract.outputs import (
    Buffers,
    Observation,
    Step,
    as_step,
    as_view,
    checked_outputs,
    named_outputs,
    output_source,
)
from simulacrum.errors import BadAction
from simulacrum.support import dynamo
from simulacrum.support.arguments import whole_number
from simulacrum.support.tensors import as_tensor

NOT_STARTED = "call reset() or load_state_dict() first: this env has not been started"
BROKEN = "an earlier call failed part-way; call reset(seed=...) or load_state_dict() to go on"


class Stepping:
    """The core of `Env`."""

    __slots__ = (
        *("__weakref__", "_action_dtypes", "_action_shape", "_backend", "_batched_spaces", "_blocked", "_device"),
        *("_first_row", "_game", "_guide", "_hidden_state", "_on_cpu", "_outputs", "_plain", "_remake"),
        *("_handle", "_output_specs", "_turn"),
    )

    def __init__(
        self, backend: Backend, first_row: int, remake: Callable[[], Any] | None, hidden_state: str | None = None
    ) -> None:
        game = self._game = backend.game
        self._backend = backend
        self._device = backend.device
        self._on_cpu = backend.device.type == "cpu"
        self._first_row = first_row
        self._remake = remake
        self._hidden_state = hidden_state
        self._blocked: str | None = NOT_STARTED
        self._action_shape = torch.Size((backend.n, *game.actions.shape))
        self._action_dtypes = backend.action_dtypes
        self._outputs = output_source(game.outputs, backend.n, backend.device)
        self._plain = None in game.observation and len(game.outputs) == 5
        self._guide = backend.guide()
        self._handle, self._turn = dynamo.enrol(self), torch.zeros(1, device=backend.device)
        self._output_specs = [(spec.shape, spec.dtype) for spec in game.outputs]
        self._batched_spaces: dict[str, Space] = {}

    @property
    def backend(self) -> str:
        """What runs a step: "triton", "simd", "torch", or the name of an outside engine."""
        return self._backend.name

    @property
    def name(self) -> str:
        return self._game.name

    @property
    def interface(self) -> Interface:
        """The shapes of all that it takes and returns, for code that adapts to any env."""
        return self._game

    @property
    def savable(self) -> bool:
        """Whether `state_dict` and `snapshot` work. An outside engine keeps its state to itself."""
        return not self._hidden_state

    @property
    def num_envs(self) -> int:
        return self._backend.n

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def max_steps(self) -> int | None:
        return self._game.max_steps

    @property
    def params(self) -> Mapping[str, Any]:
        """The keywords that `make` passed to the rules."""
        return MappingProxyType(copy.deepcopy(self._game.params))

    @property
    def bytes_per_step(self) -> int:
        """What one row's step reads and writes, resets aside. Memory bandwidth over this is the speed limit."""
        return self._game.bytes_per_step(self._backend.state_traffic())

    @property
    def seats(self) -> int:
        """How many players a row has, taking turns or acting at once."""
        return self._game.seats

    @property
    def single_action_space(self) -> Space:
        return self._game.actions.space

    @property
    def single_observation_space(self) -> Space:
        return self._game.observation_space

    @property
    def action_space(self) -> Space:
        """The whole batch's, as in Gymnasium's vector envs."""
        return self._batched("action", self.single_action_space)

    @property
    def observation_space(self) -> Space:
        """The whole batch's, as in Gymnasium's vector envs."""
        return self._batched("observation", self.single_observation_space)

    @dynamo.uncompiled
    def reset(
        self,
        seed: int | Tensor | None = None,
        *,
        mask: Tensor | None = None,
        state: Mapping[str, Tensor] | None = None,
    ) -> tuple[Observation, dict[str, Any]]:
        """Start new episodes, and return every row's observation, and an info with any legal mask and player.

        An int `seed` is hashed with each row's number; an int64[N] tensor gives the instance seeds as they
        are. Without one, rows go on to their next episode, after a first reset from system entropy.
        A bool[N] `mask` chooses rows. `state` holds [N, ...] fields that then replace those rows' own.
        """
        seeds = None if seed is None else self._instance_seeds(seed)
        if mask is not None:
            mask = self._checked_mask(mask)
        if state is not None:
            self._check_row_fields(state)
        self._backend.check_reset(seeds, mask)
        if self._blocked and (mask is not None or (seeds is None and self._blocked == BROKEN)):
            raise RuntimeError(self._blocked)
        if self._blocked and seeds is None:
            seeds = self._instance_seeds(secrets.randbits(64))
        self.check()

        backend = self._backend
        with torch.inference_mode(False):
            view = backend.empty_view()
            rows = torch.ones(self.num_envs, dtype=torch.bool, device=self._device) if mask is None else mask
            self._blocked = BROKEN
            if seeds is not None and mask is None:
                backend.restart(seeds, view)
            else:
                if seeds is not None:
                    self._write_rows(rows, {"seeds": seeds, "episodes": torch.full_like(seeds, -1)})
                backend.reset(rows, view)
            if state:
                self._write_rows(rows, state)
                view = backend.current_view()
        self._blocked = None
        return as_view(self._game, view)

    def step(self, actions: Tensor, out: Any = None) -> Step:
        """Play [N, ...] `actions`. Returns `(obs, reward, terminated, truncated, info)`.

        A row that finishes is reset within the step: `obs` opens its next episode, and `info["final_obs"]`
        has every row's observation from before any reset. Nothing returned is overwritten while you hold
        it. To write into your own tensors pass `out`, best as the result of `buffers`.
        """
        if is_dynamo_compiling():
            return self._traced_step(actions, out)
        if self._blocked:
            raise RuntimeError(self._blocked)
        if not (
            type(actions) is Tensor
            and actions.dtype in self._action_dtypes
            and actions.shape == self._action_shape
            and (actions.is_cpu if self._on_cpu else actions.device == self._device)
            and actions.is_contiguous()
        ):
            actions = self._game.actions.conform(actions, self.num_envs, self._device)

        if out is None:
            if torch.is_inference_mode_enabled():  # Inference tensors could not feed a later backward pass.
                with torch.inference_mode(False):
                    tensors = self._outputs.take()
            else:
                tensors = self._outputs.take()
        else:
            if type(out) is not Buffers:
                out = self.buffers(**named_outputs(out))
            elif out._owner is not self._game:
                raise ValueError("these buffers were checked for another env; get new ones from env.buffers()")
            tensors = out._tensors

        try:
            self._backend.step(actions, tensors)
        except BaseException as error:
            self._fail(error)
        if out is not None:
            return out.step
        if self._plain:
            tensors[4] = {"final_obs": tensors[4]}  # type: ignore[call-overload]
            return tuple.__new__(Step, tensors)
        return as_step(self._game, tensors)

    @dynamo.uncompiled
    def buffers(self, /, **tensors: Any) -> Buffers:
        """Check output tensors once, for any number of `step(actions, out=buffers)` calls.

        Keywords are `obs`, `reward`, `terminated`, `truncated`, and the keys of `info`.
        Those left out are allocated here. A fused step into buffers allocates nothing.
        """
        return Buffers(self._game, self.num_envs, self._device, tensors)

    def observe(self) -> Observation:
        """Every row's current observation, such as after `load_state_dict`."""
        self.check()
        return self._look()[0]

    def situation(self) -> dict[str, Tensor]:
        """Every row's current `legal_mask` and `player`, where the game has them."""
        return self._look()[1] if self._game.situation else {}

    def close(self) -> None:
        """Release an outside engine. Our own envs hold nothing but tensors."""
        self._backend.close()

    def tune(self, /, mask: Tensor | None = None, **values: Any) -> None:
        """Set attributes that the rules list in `tunable_tensors`. Nothing is recompiled.

        Values are broadcast. `mask` chooses rows, for tunables that have one value a row.
        """
        game = self._game
        mask = None if mask is None else self._checked_mask(mask)
        for name in values:
            if name not in (*game.shared, *game.row_tunables):
                known = ", ".join([*game.shared, *sorted(game.row_tunables)]) or "none"
                raise ValueError(f"{game.name} has no tunable {name!r}; it has: {known}")
            if mask is not None and name in game.shared:
                raise ValueError(f"{name!r} is shared by all rows, so it takes no mask")
        with torch.inference_mode(False):
            current = self._backend.read(list(values))
            for name, value in values.items():
                new = _tunable_like(name, value, current[name])
                current[name] = new if mask is None else torch.where(by_row(mask, new), new, current[name])
            self._backend.write(current)

    def check(self) -> None:
        """Wait for the device, and raise if an earlier step was given a bad action."""
        try:
            self._backend.check()
        except Exception as error:
            self._fail(error)

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of all state, under the spec's names and dtypes. It loads on any backend and device."""
        self._check_savable()
        self.check()
        with torch.inference_mode(False):
            return state_dict.save(self._game, self._backend.read_all())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Resume from a `state_dict` of the same game, settings and size. If it is refused, nothing changes."""
        if not self._game.fields:
            raise RuntimeError(f"this env's state cannot be loaded: {self._hidden_state}")
        fields = state_dict.load(self._game, self.num_envs, state)
        self.check()
        with torch.inference_mode(False):
            self._backend.write({name: tensor.detach().to(self._device) for name, tensor in fields.items()})
        self._blocked = None

    def __repr__(self) -> str:
        return f"<Env {self._game.name}: {self.num_envs} on {self._device}, backend {self.backend!r}>"

    def _traced_step(self, actions: Tensor, out: Any) -> Step:
        game, n = self._game, self._action_shape[0]
        if type(out) is Buffers:
            dynamo.step(self._handle, actions.detach(), self._turn, out._tensors)
            return out.step
        if out is None:
            tensors = [
                torch.empty((n, *shape), dtype=dtype, device=self._device) for shape, dtype in self._output_specs
            ]
        else:
            tensors = checked_outputs(game, n, self._device, named_outputs(out))
        dynamo.step(self._handle, actions.detach(), self._turn, tensors)
        return as_step(game, tensors)

    def _step_into(self, actions: Tensor, tensors: list[Tensor]) -> None:
        """The compiler may have given the outputs other strides."""
        n = self._action_shape[0]
        for tensor, (shape, dtype) in zip(tensors, self._output_specs, strict=True):
            if tensor.shape != (n, *shape) or tensor.dtype != dtype:
                named = ", ".join(self._game.output_names)
                raise ValueError(f"these buffers do not fit this env's {named}; get new ones from env.buffers()")
        dense = [x.contiguous() for x in tensors]
        self.step(actions, Buffers.unchecked(self._game, dense))
        for tensor, written in zip(tensors, dense, strict=True):
            if tensor is not written:
                tensor.copy_(written)

    @dynamo.uncompiled
    def _look(self) -> tuple[Observation, dict[str, Any]]:
        if self._blocked:
            raise RuntimeError(self._blocked)
        try:
            with torch.inference_mode(False):
                return as_view(self._game, self._backend.current_view())
        except BaseException as error:
            self._fail(error)

    def _check_savable(self) -> None:
        if self._blocked:
            raise RuntimeError(self._blocked)
        if self._hidden_state:
            raise RuntimeError(f"this env's state cannot be saved whole: {self._hidden_state}")

    def _fail(self, error: BaseException) -> NoReturn:
        if not isinstance(error, BadAction) and (isinstance(error, Exception) or self._backend.interruptible):
            self._blocked = BROKEN
        raise error

    def _batched(self, name: str, space: Space) -> Space:
        if name not in self._batched_spaces:  # On demand: its bounds take as much memory as the batch.
            self._batched_spaces[name] = batch_space(space, self.num_envs)
        return self._batched_spaces[name]

    def _instance_seeds(self, seed: Any) -> Tensor:
        n = self.num_envs
        if not isinstance(seed, Tensor):
            seed = whole_number(seed, "seed", -(2**63), 2**64 - 1)
            return rng.instance_seed_torch(seed, torch.arange(n, device=self._device) + self._first_row)
        return self._seed_tensor(seed)

    def _seed_tensor(self, seed: Any, n: int | None = None) -> Tensor:
        n = self.num_envs if n is None else n
        if getattr(seed, "dtype", None) not in INTEGER_DTYPES:
            raise TypeError(f"a seed tensor must hold integers, got {getattr(seed, 'dtype', type(seed).__name__)}")
        if seed.shape != (n,):
            raise ValueError(f"a seed tensor must have shape [{n}], got {list(seed.shape)}")
        return seed.to(self._device, torch.int64)

    def _checked_mask(self, mask: Any) -> Tensor:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise TypeError(f"mask must be a bool tensor, got {getattr(mask, 'dtype', type(mask).__name__)}")
        if mask.shape != (self.num_envs,):
            raise ValueError(f"mask must have shape [{self.num_envs}], got {list(mask.shape)}")
        return mask.to(self._device).contiguous()

    def _check_row_fields(self, state: Any) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict of tensors, got {type(state).__name__}")
        state_dict.check_fields(self._game, self.num_envs, state)
        for name in state.keys() & self._game.shared.keys():
            raise ValueError(f"{name!r} is shared by all rows; set it with tune()")

    def _write_rows(self, mask: Tensor, fields: Mapping[str, Tensor]) -> None:
        current = self._backend.read(list(fields))
        self._backend.write(
            {
                name: torch.where(by_row(mask, old), fields[name].detach().to(self._device), old)
                for name, old in current.items()
            }
        )


def _tunable_like(name: str, value: Any, model: Tensor) -> Tensor:
    given = as_tensor(value, dtype=model.dtype if model.is_floating_point() else None).detach()
    new = given.to(model.device, model.dtype)
    if given.dtype != model.dtype and not torch.equal(new.to(given), given):
        raise ValueError(f"tunable {name!r} has dtype {model.dtype}, which cannot hold the value given")
    try:
        return new.expand(model.shape)
    except RuntimeError:
        raise ValueError(f"tunable {name!r} has shape {list(model.shape)}, got {list(new.shape)}") from None
