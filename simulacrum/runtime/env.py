"""The environment that users hold. It checks every argument and then calls its backend, so it is the same on each."""

import copy
import secrets
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from gymnasium import Space
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from simulacrum import legal
from simulacrum.backends.base import Backend, by_row
from simulacrum.contract import outputs, state_dict
from simulacrum.contract.interface import Interface
from simulacrum.contract.outputs import Buffers, Info, Observation, Out, Step
from simulacrum.contract.snapshot import RowSelection, Snapshot, packed_for, row_numbers
from simulacrum.errors import AuditMismatch, BadAction
from simulacrum.players.action_guide import LegalActions
from simulacrum.rules.canvas import Canvas
from simulacrum.runtime import inputs
from simulacrum.support import dynamo
from simulacrum.support.arguments import whole_number
from simulacrum.support.tensors import as_tensor
from simulacrum.support.torch_internals import bump_versions

NOT_STARTED = "call reset() or load_state_dict() first: this env has not been started"
BROKEN = "an earlier call failed part-way; call reset(seed=...) or load_state_dict() to go on"


class Env:
    """A batch of N instances of one game, each a row of every tensor. Get one from `simulacrum.make`.

    Its settings are compiled in, so none can be assigned; see `tune` for values that may change.

    >>> env = simulacrum.make("cartpole", 4)
    >>> obs, info = env.reset(seed=0)
    >>> obs, reward, terminated, truncated, info = env.step(env.sample_actions())
    >>> obs.shape, reward.shape
    (torch.Size([4, 4]), torch.Size([4]))
    """

    __slots__ = (
        "__weakref__",
        "_action_dtypes",
        "_action_shape",
        "_backend",
        "_batched_spaces",
        "_device",
        "_first_row",
        "_game",
        "_guide",
        "_handle",
        "_has_plain_outputs",
        "_on_cpu",
        "_ordering_token",
        "_output_specs",
        "_outputs",
        "_remake",
        "_why_blocked",
        "_why_unsavable",
    )

    def __init__(
        self, backend: Backend, first_row: int, remake: Callable[[], "Env"] | None, why_unsavable: str | None = None
    ) -> None:
        game = self._game = backend.game
        self._backend = backend
        self._device = backend.device
        self._first_row = first_row
        self._remake = remake
        self._why_unsavable = why_unsavable
        self._why_blocked: str | None = NOT_STARTED
        self._guide = backend.guide()
        self._batched_spaces: dict[str, Space] = {}

        # Worked out once, for the speed of `step`.
        self._on_cpu = backend.device.type == "cpu"
        self._action_shape = torch.Size((backend.n, *game.actions.shape))
        self._action_dtypes = backend.action_dtypes
        self._outputs = outputs.output_source(game.outputs, backend.n, backend.device)
        self._has_plain_outputs = None in game.observation and not game.situation and not game.extras

        # For a step under torch.compile.
        self._handle = dynamo.register(self)
        self._ordering_token = torch.zeros(1, device=backend.device)
        self._output_specs = [(spec.shape, spec.dtype) for spec in game.outputs]

    @property
    def backend(self) -> str:
        """What runs a step: "triton", "simd", "torch", or the name of an outside engine."""
        return self._backend.name

    @property
    def name(self) -> str:
        """The name of the rules' class."""
        return self._game.name

    @property
    def interface(self) -> Interface:
        """The shapes of all that it takes and returns, for code that adapts to any env."""
        return self._game

    @property
    def savable(self) -> bool:
        """Whether `state_dict` and `snapshot` work. An outside engine keeps its state to itself."""
        return not (self._why_unsavable or self._backend.why_unsavable())

    @property
    def num_envs(self) -> int:
        """N, the number of rows."""
        return self._backend.n

    @property
    def device(self) -> torch.device:
        """Where its state and results are, and where actions must be."""
        return self._device

    @property
    def max_steps(self) -> int | None:
        """The time limit at which episodes are truncated, if there is one."""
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
        """One row's action space."""
        return self._game.actions.space

    @property
    def single_observation_space(self) -> Space:
        """One row's observation space."""
        return self._game.observation_space

    @property
    def action_space(self) -> Space:
        """The whole batch's, as in Gymnasium's vector envs."""
        return self._batched_space("action", self.single_action_space)

    @property
    def observation_space(self) -> Space:
        """The whole batch's, as in Gymnasium's vector envs."""
        return self._batched_space("observation", self.single_observation_space)

    @property
    def scripted_players(self) -> list[str]:
        """The names that `scripted_actions` and `simulacrum.score` take. Every game has "uniform"."""
        return list(dict.fromkeys(["uniform", *self._guide.players()]))

    @dynamo.uncompiled
    def reset(
        self,
        seed: int | Tensor | None = None,
        *,
        mask: Tensor | None = None,
        state: Mapping[str, Tensor] | None = None,
    ) -> tuple[Observation, Info]:
        """Start new episodes.

        Args:
            seed: An int, which is hashed with each row's number, or the int64[N] instance seeds themselves. Without
                one, rows go on to their next episode, after a first reset from system entropy.
            mask: bool[N], to reset only some rows.
            state: [N, ...] state fields by name, which then replace those of the rows that were reset.

        Returns:
            Every row's observation, [N, ...], and an info with `legal_mask` and `player` if the game has them.

        >>> env = simulacrum.make("cartpole", 3)
        >>> first, _ = env.reset(seed=0)
        >>> second, _ = env.reset(mask=torch.tensor([True, False, False]))
        >>> (first == second).all(1).tolist()
        [False, True, True]
        """
        n, device, backend = self.num_envs, self._device, self._backend
        seeds = None if seed is None else inputs.instance_seeds(seed, n, self._first_row, device)
        if mask is not None:
            mask = inputs.row_mask(mask, n, device)
        if state is not None:
            inputs.check_row_fields(self._game, n, state)
        backend.check_reset(seeds, mask)
        if self._why_blocked and (mask is not None or (seeds is None and self._why_blocked == BROKEN)):
            raise RuntimeError(self._why_blocked)
        if self._why_blocked and seeds is None:
            seeds = inputs.instance_seeds(secrets.randbits(64), n, self._first_row, device)
        self.check()

        with torch.inference_mode(False):
            view = backend.empty_view()
            rows = torch.ones(n, dtype=torch.bool, device=device) if mask is None else mask
            self._why_blocked = BROKEN  # Until the reset is complete.
            if seeds is not None and mask is None:
                backend.restart(seeds, view)
            else:
                if seeds is not None:
                    self._write_rows(rows, {"seeds": seeds, "episodes": torch.full_like(seeds, -1)})
                backend.reset(rows, view)
            if state:
                self._write_rows(rows, state)
                view = backend.current_view()
        self._why_blocked = None
        return outputs.as_view(self._game, view)

    def step(self, actions: Tensor, out: Out | None = None) -> Step:
        """Play one step in every row. A row whose episode ends is reset within the step.

        Args:
            actions: [N, ...] on the env's device, of any integer dtype if discrete and any float dtype otherwise.
            out: Your own tensors to write into, best as the result of `buffers`. Without it, nothing that is
                returned is overwritten while you hold it.

        Returns:
            `(obs, reward, terminated, truncated, info)`, with bool[N] flags. In a row that ended, `obs` opens the next
            episode. `info["final_obs"]` has every row's observation from before any reset, to bootstrap from.

        >>> env = simulacrum.make("cartpole", 2, max_steps=1)
        >>> _ = env.reset(seed=0)
        >>> obs, reward, terminated, truncated, info = env.step(torch.tensor([0, 1]))
        >>> truncated.tolist(), torch.equal(obs, info["final_obs"])
        ([True, True], False)
        """
        if is_dynamo_compiling():
            return self._traced_step(actions, out)
        if self._why_blocked:
            raise RuntimeError(self._why_blocked)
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
                out = self.buffers(**outputs.named_outputs(out))
            elif out._owner is not self._game:
                raise ValueError("these buffers were checked for another env; get new ones from env.buffers()")
            tensors = out._tensors
            bump_versions(tensors)  # So that autograd notices if it has saved their old values.

        try:
            self._backend.step(actions, tensors)
        except BaseException as error:
            self._fail(error)
        if out is not None:
            return out.step
        if self._has_plain_outputs:  # The usual case. This skips the slow constructor of a named tuple.
            obs, reward, terminated, truncated, final_obs = tensors
            return tuple.__new__(Step, (obs, reward, terminated, truncated, {"final_obs": final_obs}))
        return outputs.as_step(self._game, tensors)

    @dynamo.uncompiled
    def buffers(self, /, **tensors: Tensor | Mapping[str, Tensor] | None) -> Buffers:
        """Check output tensors once, for any number of `step(actions, out=buffers)` calls, which allocate nothing.

        Args:
            tensors: Contiguous [N, ...] tensors named `obs`, `reward`, `terminated`, `truncated`, or after a key of
                `info`. Those left out are allocated here.

        >>> env = simulacrum.make("cartpole", 2)
        >>> _ = env.reset(seed=0)
        >>> rewards = torch.zeros(5, 2)
        >>> _ = env.step(env.sample_actions(), out=env.buffers(reward=rewards[0]))
        >>> rewards[0].tolist()
        [1.0, 1.0]
        """
        return Buffers(self._game, self.num_envs, self._device, tensors)

    def observe(self) -> Observation:
        """Every row's current observation, [N, ...], such as after `load_state_dict`."""
        self.check()
        obs, _ = self._current_view()
        return obs

    def situation(self) -> dict[str, Tensor]:
        """Every row's current `legal_mask`, bool[N, actions], and `player`, int64[N], if the game has them."""
        if not self._game.situation:
            return {}
        _, info = self._current_view()
        return info

    def check(self) -> None:
        """Wait for a GPU, and raise any error from an earlier step, such as a bad action. A due audit runs here."""
        self._wait()
        if not self._why_blocked:
            self._backend.audit_if_due()

    def close(self) -> None:
        """Release an outside engine. Our own envs hold nothing but tensors."""
        self._backend.close()

    def tune(self, /, mask: Tensor | None = None, **values: Tensor | ArrayLike) -> None:
        """Change attributes that the rules list in `tunable_tensors`, as in `env.tune(wind=0.3)`, with no recompiling.

        Args:
            mask: bool[N], to change only some rows of tunables that have a value for each row.
            values: The new values by name. Each is broadcast to its tunable's shape.
        """
        if mask is not None:
            mask = inputs.row_mask(mask, self.num_envs, self._device)
        for name in values:
            inputs.check_tunable_name(self._game, name, masked=mask is not None)
        with torch.inference_mode(False):
            tunables = self._backend.read(list(values))
            for name, value in values.items():
                new = inputs.tunable_like(name, value, tunables[name])
                tunables[name] = new if mask is None else torch.where(by_row(mask, new), new, tunables[name])
            self._backend.write(tunables)

    @dynamo.uncompiled
    def sample_actions(self, generator: torch.Generator | None = None) -> Tensor:
        """Uniformly random actions, [N, ...]. If the game has a legal mask, they are legal now.

        Args:
            generator: One on the env's device, in place of torch's global generator.
        """
        seeds = torch.randint(2**63 - 1, (self.num_envs,), device=self._device, generator=generator)
        legal_mask = self.situation()["legal_mask"] if self._game.masked else None
        return self._guide.uniform(seeds, legal_mask)

    @dynamo.uncompiled
    def scripted_actions(
        self, name: str, rows: RowSelection = None, *, seeds: Tensor | None = None, seen: Sequence[Any] | None = None
    ) -> Tensor:
        """The actions that a scripted player would choose now, [rows, ...].

        Args:
            name: One of `scripted_players`.
            rows: Row numbers, a slice or a bool[N] mask. By default all rows.
            seeds: int64[N], for a player that draws. By default they come from torch's global generator.
            seen: The latest result of `reset` or `step`, which saves observing again.

        >>> env = simulacrum.make("connect_four", 8)
        >>> _ = env.reset(seed=0)
        >>> env.scripted_actions("greedy", rows=[0, 1]).shape
        torch.Size([2])
        """
        game, n, device = self._game, self.num_envs, self._device
        if name not in self.scripted_players:
            raise ValueError(f"{game.name} has no player {name!r}; it has: {', '.join(self.scripted_players)}")
        chosen = None if rows is None else row_numbers(rows, n, device)
        seeds = torch.randint(2**63 - 1, (n,), device=device) if seeds is None else inputs.seed_tensor(seeds, n, device)
        obs, info = self._current_view() if seen is None else (seen[0], seen[-1])

        if name in self._guide.players():
            if seen is not None:
                self._check_seen_observation(obs)
            return self._guide.play(name, obs, seeds, chosen)
        if seen is not None and game.masked:
            inputs.check_seen("legal_mask", info.get("legal_mask"), game.situation["legal_mask"], n, device)
        actions = self._guide.uniform(seeds, info["legal_mask"] if game.masked else None)
        return actions if chosen is None else actions[chosen]

    def legal_actions(self) -> LegalActions:
        """Every row's legal action ids, packed end to end, each with its metadata and context. It waits for a GPU.

        >>> env = simulacrum.make("connect_four", 2)
        >>> _ = env.reset(seed=0)
        >>> env.legal_actions().offsets.tolist()
        [0, 7, 14]
        """
        if not self._game.masked:
            raise ValueError(f"{self._game.name} has no legal mask")
        obs, info = self._current_view()
        ids, offsets = legal.pack(info["legal_mask"])
        metadata, context = self._guide.columns(obs, ids, offsets)
        return LegalActions(ids, offsets, metadata, context)

    def describe_action(self, action: Tensor | ArrayLike, row: int = 0) -> str:
        """In words, what one row's action means in that row."""
        row = whole_number(row, "row", 0, self.num_envs - 1)
        spec = self._game.actions
        batch_of_one = spec.conform(as_tensor(action).cpu()[None], 1, torch.device("cpu"))
        if spec.bad_values(batch_of_one).any():
            raise ValueError(f"action {batch_of_one[0].tolist()} is not in {spec.space}")
        return self._guide.describe(batch_of_one[0].tolist(), row)

    def picture(self, row: int = 0) -> Canvas:
        """One row as its game draws it. See `Canvas.image` and `Canvas.text`."""
        row = whole_number(row, "row", 0, self.num_envs - 1)
        self._check_not_blocked()
        state = {}
        if self._game.fields:  # An outside engine has none.
            fields = self._backend.take_rows(torch.tensor([row], device=self._device)).fields()
            state = {name: field[0].cpu().numpy()[()] for name, field in fields.items()}
        canvas = Canvas()
        self._guide.paint(canvas, state, row)
        return canvas

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of all state, as [N, ...] tensors under the spec's names. It loads on any backend and device.

        >>> env, twin = simulacrum.make("cartpole", 2), simulacrum.make("cartpole", 2, backend="torch")
        >>> obs, _ = env.reset(seed=0)
        >>> twin.load_state_dict(env.state_dict())
        >>> torch.equal(twin.observe(), obs)
        True
        """
        self._check_savable()
        self._wait()  # With no audit, since one that fails must not stop a save.
        with torch.inference_mode(False):
            return state_dict.save(self._game, self._backend.read_all())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Resume from a `state_dict` of the same game, settings and size. If it is refused, nothing changes."""
        if not self._game.fields:
            raise RuntimeError(f"this env's state cannot be loaded: {self._why_unsavable}")
        fields = state_dict.load(self._game, self.num_envs, state)
        self._wait()
        with torch.inference_mode(False):
            self._backend.write({name: tensor.detach().to(self._device) for name, tensor in fields.items()})
        self._why_blocked = None

    def snapshot(self, rows: RowSelection = None) -> Snapshot:
        """A copy of some rows' state, for `restore`.

        Args:
            rows: Row numbers, which may repeat, a slice or a bool[N] mask. By default all rows.
        """
        self._check_savable()
        with torch.inference_mode(False):
            return Snapshot(self._game, self._backend.take_rows(row_numbers(rows, self.num_envs, self._device)))

    def restore(
        self, saved: Snapshot | Mapping[str, Tensor], rows: RowSelection = None, *, seeds: Tensor | None = None
    ) -> tuple[Observation, Info]:
        """Put saved rows back, or into other rows, as a tree search does. Returns what `reset` does.

        Args:
            saved: A snapshot, or its `state_dict`. Its rows go into `rows` in order, or its only row into them all.
            rows: Distinct row numbers, a slice or a bool[N] mask. By default all rows.
            seeds: int64[rows]. A restored row gets the same random draws as its source, so a planner would see the
                real future. New seeds give it independent draws.

        >>> env = simulacrum.make("cartpole", 3)
        >>> obs, _ = env.reset(seed=0)
        >>> copies, _ = env.restore(env.snapshot([2]))
        >>> bool((copies == obs[2]).all())
        True
        """
        self._check_savable()
        packed = packed_for(self._game, saved)
        chosen = row_numbers(rows, self.num_envs, self._device, distinct=True)
        if packed.row_count not in (1, len(chosen)):
            raise ValueError(f"the snapshot has {packed.row_count} rows, so it cannot fill {len(chosen)}")
        if seeds is not None:
            seeds = inputs.seed_tensor(seeds, len(chosen), self._device)
        with torch.inference_mode(False):
            self._backend.put_rows(packed, chosen)
            if seeds is not None:
                state = self._backend.read(["seeds"])
                state["seeds"][chosen] = seeds
                self._backend.write(state)
        return self._current_view()

    def __repr__(self) -> str:
        return f"<Env {self._game.name}: {self.num_envs} on {self._device}, backend {self.backend!r}>"

    def __reduce__(self) -> tuple[Callable[..., "Env"], tuple[object, ...]]:
        """Copies and pickles are envs of their own, with the same state."""
        game = self._game
        if self._remake is None:
            raise TypeError(f"this {game.name} env cannot be copied or pickled: make another")
        if self._why_blocked == NOT_STARTED:
            return _rebuilt, (self._remake, None, self._backend.read([*game.shared, *game.row_tunables]))
        return _rebuilt, (self._remake, self.state_dict(), {})

    def _traced_step(self, actions: Tensor, out: Out | None) -> Step:
        """What torch.compile sees of `step`: one operator, which calls `_step_into` when the graph runs."""
        game, n = self._game, self._action_shape[0]
        if type(out) is Buffers:
            dynamo.step(self._handle, actions.detach(), self._ordering_token, out._tensors)
            return out.step
        if out is None:
            tensors = [
                torch.empty((n, *shape), dtype=dtype, device=self._device) for shape, dtype in self._output_specs
            ]
        else:
            tensors = outputs.checked_outputs(game, n, self._device, outputs.named_outputs(out))
        dynamo.step(self._handle, actions.detach(), self._ordering_token, tensors)
        return outputs.as_step(game, tensors)

    def _step_into(self, actions: Tensor, tensors: list[Tensor]) -> None:
        """The compiler may have given the outputs other strides."""
        n = self._action_shape[0]
        for tensor, (shape, dtype) in zip(tensors, self._output_specs, strict=True):
            if tensor.shape != (n, *shape) or tensor.dtype != dtype:
                names = ", ".join(self._game.output_names)
                raise ValueError(f"these buffers do not fit this env's {names}; get new ones from env.buffers()")
        contiguous = [tensor.contiguous() for tensor in tensors]
        self.step(actions, Buffers.unchecked(self._game, contiguous))
        for tensor, written in zip(tensors, contiguous, strict=True):
            if tensor is not written:
                tensor.copy_(written)

    @dynamo.uncompiled
    def _current_view(self) -> tuple[Observation, Info]:
        self._check_not_blocked()
        try:
            with torch.inference_mode(False):
                return outputs.as_view(self._game, self._backend.current_view())
        except BaseException as error:
            self._fail(error)

    def _write_rows(self, mask: Tensor, fields: Mapping[str, Tensor]) -> None:
        state = self._backend.read(list(fields))
        for name, old in state.items():
            state[name] = torch.where(by_row(mask, old), fields[name].detach().to(self._device), old)
        self._backend.write(state)

    def _batched_space(self, name: str, space: Space) -> Space:
        if name not in self._batched_spaces:  # On demand, since its bounds take as much memory as the batch.
            self._batched_spaces[name] = batch_space(space, self.num_envs)
        return self._batched_spaces[name]

    def _check_seen_observation(self, obs: Observation) -> None:
        for key, spec in self._game.observation.items():
            part = obs.get(key) if key is not None and isinstance(obs, Mapping) else obs
            inputs.check_seen("obs" if key is None else f"obs[{key!r}]", part, spec, self.num_envs, self._device)

    def _wait(self) -> None:
        try:
            self._backend.check()
        except Exception as error:
            self._fail(error)

    def _check_not_blocked(self) -> None:
        if self._why_blocked:
            raise RuntimeError(self._why_blocked)

    def _check_savable(self) -> None:
        self._check_not_blocked()
        if reason := self._why_unsavable or self._backend.why_unsavable():
            raise RuntimeError(f"this env's state cannot be saved whole: {reason}")

    def _fail(self, error: BaseException) -> NoReturn:
        """A bad action or an audit changes nothing. Any other error may leave a step half done, as may an interrupt."""
        may_be_half_done = isinstance(error, Exception) or self._backend.interruptible
        if may_be_half_done and not isinstance(error, BadAction | AuditMismatch):
            self._why_blocked = BROKEN
        raise error


def _rebuilt(remake: Callable[[], Env], state: dict[str, Tensor] | None, tunables: dict[str, Tensor]) -> Env:
    env = remake()
    if state is not None:
        env.load_state_dict(state)
    elif tunables:
        env.tune(None, **tunables)
    return env
