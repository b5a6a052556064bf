"""`make`: from a name or a class to a running env, on the fastest backend that can run it exactly."""

import functools
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from gymnasium.vector import VectorEnv

from simulacrum.backends import tunings
from simulacrum.backends.audit import MAX_GPU_ROWS, Auditor
from simulacrum.backends.audited import AuditedBackend
from simulacrum.backends.base import Backend
from simulacrum.backends.debug import DebugBackend
from simulacrum.backends.fused import EnvKernel, Fusion, Limits, ensure_checked
from simulacrum.backends.hidden_state import HiddenStateCheck
from simulacrum.backends.simd import SimdKernel
from simulacrum.backends.torch import TorchBackend
from simulacrum.envs import registry
from simulacrum.errors import FusionError, KernelMismatch, KernelUnavailable
from simulacrum.kernels import availability
from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.game import Game
from simulacrum.runtime.env import Env
from simulacrum.runtime.mixed import Rules, mix
from simulacrum.support.arguments import whole_number
from simulacrum.support.devices import check_room, resolve_device

BACKENDS = ("triton", "simd", "torch")

EnvSource = Rules | VectorEnv | Sequence[Rules] | Mapping[str, Rules]


def make(
    env: EnvSource,
    /,
    num_envs: int | None = None,
    *,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    action_space: Space | None = None,
    max_steps: int | None = None,
    first_row: int = 0,
    audit: bool = True,
    debug: bool = False,
    failures_dir: str | Path | None = None,
    **params: Any,
) -> Env:
    """Build a batch of instances of a game.

    Args:
        env: A built-in game's name, a `BatchedEnv` subclass, or "file.py:Class". A list or a dict of those gives a
            mixed batch. A Gymnasium vector env is put behind the same API.
        num_envs: N, the number of instances. It is 1 unless given, or a vector env's own.
        device: "cpu", "cuda" or "cuda:N".
        backend: "triton", "simd", "torch", or "auto" for the fastest that can run here. All give the same bits.
        action_space: One instance's, for rules that declare none.
        max_steps: Truncate episodes at this many steps.
        first_row: The global number of row 0, so that shards of a seeded run equal the whole.
        audit: Now and then, also play a step on the torch rules, and raise `KernelMismatch` if the kernel differs.
        debug: At every call, check the invariants and compare the kernel with the torch rules.
        failures_dir: With `debug`, a folder for the state that broke an invariant.
        params: Any other keyword goes to the rules.

    >>> simulacrum.make("forager", 1024, grid=12)
    <Env Forager: 1024 on cpu, backend 'simd'>
    """
    if isinstance(env, VectorEnv):
        num_envs = num_envs or env.num_envs
        params = {"env": env, **params}
        env = "gymnasium"
    n = whole_number(1 if num_envs is None else num_envs, "num_envs", 1)
    first_row = whole_number(first_row, "first_row", 0, 2**63 - n)
    device = resolve_device(device)
    if not isinstance(audit, bool):
        raise TypeError(f"audit must be True or False, got {audit!r}")
    env = registry.pinned(env)
    make_alike = functools.partial(
        make,
        device=device,
        backend=backend,
        action_space=action_space,
        max_steps=max_steps,
        audit=audit,
        debug=debug,
        failures_dir=failures_dir,
    )

    # State outlives this call, so it must not be made of inference tensors.
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(env, list | tuple | dict):
            remake = functools.partial(make_alike, env, n, first_row=first_row, **params)
            return mix(env, n, first_row, device, make_member=make_alike, remake=remake, params=params)
        if isinstance(env, str) and env in registry.ENGINES:
            if backend != "auto" or action_space is not None or debug:
                raise ValueError(f"{env} runs on its makers' engine, so it takes no backend, action_space or debug")
            limit = None if max_steps is None else whole_number(max_steps, "max_steps", 1)
            engine = registry.load(registry.ENGINES[env])(n, device, limit, **params)
            return Env(engine, first_row, remake=None, why_unsavable=f"the {env} engine keeps it to itself")

        _check_backend(backend, device)
        game = describe(env, n, action_space=action_space, max_steps=max_steps, **params)
        check_memory(game, n, device)
        chosen = _build(game, n, device, backend, audit and not debug)
        if debug:
            chosen = DebugBackend(chosen, failures_dir)
        remake = functools.partial(make_alike, env, n, first_row=first_row, backend=chosen.name, **game.params)
        return Env(chosen, first_row, remake)


def describe(
    env: object, n: int = 1, /, *, action_space: Space | None = None, max_steps: int | None = None, **params: Any
) -> Game:
    """The game that `make` would build a backend for."""
    rules = registry.rules_named(env) if isinstance(env, str) else env
    if not (isinstance(rules, type) and issubclass(rules, BatchedEnv)):
        raise TypeError(f"make takes an env's name, a BatchedEnv subclass or 'file.py:Class'; got {env!r}")
    try:
        return Game(rules, params, action_space, max_steps, n)
    except TypeError as error:
        known = _parameter_names(rules)
        unknown = [name for name in params if name not in known and f"argument {name!r}" in str(error)]
        if unknown:
            listed = ", ".join(sorted(known)) or "none"
            raise TypeError(f"{rules.__name__} has no parameter {unknown[0]!r}; it has: {listed}") from None
        raise


def _parameter_names(rules: type[BatchedEnv]) -> set[str]:
    """The keywords of the rules' constructor and of their bases', apart from those that `make` supplies."""
    names = set()
    for base in rules.__mro__[: rules.__mro__.index(BatchedEnv)]:
        parameters = list(inspect.signature(base.__init__).parameters.values())  # type: ignore[misc]
        after_self_and_n = parameters[2:]
        names |= {x.name for x in after_self_and_n if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}
    return names - {"debug", "device", "failures_dir", "compile", "emit_final_states"}


def _check_backend(backend: str, device: torch.device) -> None:
    if backend == "auto":
        return
    if backend not in BACKENDS:
        raise ValueError(f"backend must be auto, {', '.join(BACKENDS)}; got {backend!r}")
    if obstacle := why_unavailable(backend, device):
        raise ValueError(obstacle)


def why_unavailable(backend: str, device: torch.device) -> str | None:
    if backend == "simd":
        if device.type != "cpu":
            return f"the simd backend runs on the CPU, not on {device}"
        return availability.why_no_cpu_kernels()
    if backend == "triton":
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            return "the triton backend needs device='cuda', or TRITON_INTERPRET=1 to run slowly on the CPU"
        return availability.why_no_triton_kernels(device)
    return None


def available_backends(device: torch.device) -> list[str]:
    return [backend for backend in BACKENDS if why_unavailable(backend, device) is None]


def fastest_backend(device: torch.device) -> str:
    return "simd" if device.type == "cpu" else "triton"


class KernelMaker:
    """Builds a game's kernels for one backend. The game is traced at most once, and only if a kernel needs that."""

    def __init__(self, game: Game, n: int, backend: str) -> None:
        self.game = game
        self.n = n
        self.backend = backend
        self.fusion: Fusion | None = None

    def __call__(self, limits: Limits, tuning: Any = None) -> EnvKernel:
        """A kernel that can hold those state intervals, at that backend's tuning or its default."""
        if self.backend == "simd":
            return SimdKernel(self._traced(), limits, tuning)

        from simulacrum.backends.triton import generated_kernel, hand_written_kernel  # This imports Triton.

        # A hand-written kernel has a fixed packing. Settings or states beyond it get a generated one.
        hand_written = None if limits else hand_written_kernel(self.game, self.n, tuning)
        return hand_written or generated_kernel(self._traced(), self.n, limits, tuning)

    def _traced(self) -> Fusion:
        self.fusion = self.fusion or Fusion(self.game)
        return self.fusion


def _build(game: Game, n: int, device: torch.device, backend: str, audit: bool) -> Backend:
    chosen = fastest_backend(device) if backend == "auto" else backend
    refusal = None
    if chosen != "torch":
        try:
            return _fused(game, n, device, chosen, audit)
        except FusionError as error:
            if backend != "auto":
                raise
            warnings.warn(f"{game.name} runs unfused, on the much slower torch backend. {error}", stacklevel=3)
            refusal = type(error)(*error.args)  # Without its traceback, which holds the whole trace.
        except KernelUnavailable as error:
            if backend != "auto":
                raise
            availability.warn_of_fallback(str(error))
    return TorchBackend(game, n, device, HiddenStateCheck(game, refusal))


def _fused(game: Game, n: int, device: torch.device, backend: str, audit: bool) -> Backend:
    if obstacle := why_unavailable(backend, device):
        raise KernelUnavailable(obstacle)
    build = KernelMaker(game, n, backend)
    kernel = tunings.tuned(build({}), n, device, lambda tuning: build({}, tuning))
    try:
        ensure_checked(kernel, device)
    except KernelMismatch:
        if build.fusion:  # That check has a batch size of its own, which may be what the rules depend on.
            build.fusion.check_batch_size(kernel.check_rows)
        raise
    rows = build.fusion.checked_rows if build.fusion else n
    surroundings = build.fusion.surroundings if build.fusion else None
    auditor = Auditor(game, rows if backend == "simd" else min(rows, MAX_GPU_ROWS), surroundings) if audit else None
    return AuditedBackend(kernel, n, device, build, surroundings, auditor)


def check_memory(game: Game, n: int, device: torch.device) -> None:
    """Refuse at once a batch that cannot fit even with its state packed to nothing."""
    check_room(n * (16 + sum(spec.nbytes for spec in game.outputs)), device, f"num_envs = {n:,}")
