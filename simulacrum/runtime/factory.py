"""`make`: from a name or a class to a running env, on the fastest backend that can run it exactly."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from gymnasium.vector import VectorEnv

from simulacrum.backends import tunings
from simulacrum.backends.base import Backend
from simulacrum.backends.debug import DebugBackend
from simulacrum.backends.fused import EnvKernel, FusedBackend, Fusion, Limits, ensure_checked
from simulacrum.backends.torch import TorchBackend
from simulacrum.envs import registry
from simulacrum.errors import FusionError, HiddenState, KernelUnavailable
from simulacrum.kernels import availability
from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.game import Game
from simulacrum.runtime.env import Env
from simulacrum.runtime.mixed import mix
from simulacrum.support.arguments import whole_number
from simulacrum.support.devices import check_room, resolve_device

BACKENDS = ("triton", "simd", "torch")


def make(
    env: Any,
    /,
    num_envs: int | None = None,
    *,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    action_space: Space | None = None,
    max_steps: int | None = None,
    first_row: int = 0,
    debug: bool = False,
    failures_dir: str | Path | None = None,
    **params: Any,
) -> Env:
    """Build `num_envs` instances of a built-in game's name, a `BatchedEnv` subclass, or "file.py:Class".

    A list of those gives a mixed batch, and a Gymnasium vector env is put behind the same API. `num_envs` is 1 unless
    given, or the vector env's own.

    `backend` is "triton", "simd", "torch", or "auto" for the fastest that can run here. `action_space` is that of one
    instance, for rules that declare none. `max_steps` truncates episodes. `first_row` is the global number of row 0,
    so that shards of a seeded run equal the whole. `debug` checks invariants, and the kernel, at every call;
    `failures_dir` then receives the state that broke an invariant. Any other keyword goes to the rules.
    """
    if isinstance(env, VectorEnv):
        env, num_envs, params = "gymnasium", num_envs or env.num_envs, {"env": env, **params}
    n = whole_number(1 if num_envs is None else num_envs, "num_envs", 1)
    first_row = whole_number(first_row, "first_row", 0, 2**63 - n)
    place = resolve_device(device)
    settings: dict[str, Any] = {
        "device": place,
        "backend": backend,
        "action_space": action_space,
        "max_steps": max_steps,
    }
    settings |= {"debug": debug, "failures_dir": failures_dir}
    if isinstance(env, list | tuple | dict):
        again = functools.partial(make, env, n, first_row=first_row, **settings, **params)
        with torch.inference_mode(False):
            return mix(env, n, first_row, place, functools.partial(make, **settings), again, params)
    if isinstance(env, str) and env in registry.ENGINES:
        if backend != "auto" or action_space is not None or debug:
            raise ValueError(f"{env} runs on its makers' engine, so it takes no backend, action_space or debug")
        limit = None if max_steps is None else whole_number(max_steps, "max_steps", 1)
        with torch.inference_mode(False):
            engine = registry.load(registry.ENGINES[env])(n, place, limit, **params)
        return Env(engine, first_row, None, f"the {env} engine keeps it to itself")
    if backend not in ("auto", *BACKENDS):
        raise ValueError(f"backend must be auto, {', '.join(BACKENDS)}; got {backend!r}")
    if backend != "auto" and (obstacle := why_unavailable(backend, place)):
        raise ValueError(obstacle)

    # State outlives this call, whatever modes the caller has set.
    with torch.inference_mode(False), torch.no_grad():
        game = describe(env, n, action_space=action_space, max_steps=max_steps, **params)
        check_memory(game, n, place)
        chosen, hidden_state = _build(game, n, place, backend)
        if debug:
            chosen = DebugBackend(chosen, failures_dir)
        settings["backend"] = chosen.name
        remake = functools.partial(make, env, n, first_row=first_row, **settings, **game.params)
        return Env(chosen, first_row, remake, hidden_state)


def describe(
    env: Any, n: int = 1, /, *, action_space: Space | None = None, max_steps: int | None = None, **params: Any
) -> Game:
    rules = registry.rules_named(env) if isinstance(env, str) else env
    if not (isinstance(rules, type) and issubclass(rules, BatchedEnv)):
        raise TypeError(f"make takes an env's name, a BatchedEnv subclass or 'file.py:Class'; got {env!r}")
    known = {
        name
        for base in rules.__mro__[: rules.__mro__.index(BatchedEnv)]
        for name, parameter in list(inspect.signature(base.__init__).parameters.items())[2:]  # type: ignore[misc]
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    } - {"debug", "device", "failures_dir"}
    try:
        return Game(rules, params, action_space, max_steps, n)
    except TypeError as error:
        unknown = [name for name in params if name not in known and f"argument {name!r}" in str(error)]
        if unknown:
            takes = ", ".join(sorted(known)) or "none"
            raise TypeError(f"{rules.__name__} has no parameter {unknown[0]!r}; it has: {takes}") from None
        raise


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


def kernel_maker(game: Game, n: int, backend: str) -> Callable[[Limits, Any], EnvKernel]:
    """Gives kernels that hold at least some intervals, at a tuning or the default. The game is traced at most once."""
    fusion = functools.cache(lambda: Fusion(game))
    if backend == "simd":
        from simulacrum.backends.simd import SimdKernel

        return lambda limits, tuning: SimdKernel(fusion(), limits, tuning)

    from simulacrum.backends.triton import generated_kernel, hand_written_kernel

    # A hand-written kernel has a fixed packing. Settings or states beyond it get a generated one.
    return lambda limits, tuning: (
        (None if limits else hand_written_kernel(game, n, tuning)) or generated_kernel(fusion(), n, limits, tuning)
    )


def _build(game: Game, n: int, device: torch.device, backend: str) -> tuple[Backend, str | None]:
    """The backend, and why its state cannot be saved if that is so."""
    chosen = fastest_backend(device) if backend == "auto" else backend
    if chosen == "torch":
        return TorchBackend(game, n, device), None
    try:
        if obstacle := why_unavailable(chosen, device):
            raise KernelUnavailable(obstacle)
        maker = kernel_maker(game, n, chosen)
        kernel = tunings.tuned(maker({}, None), n, device, lambda tuning: maker({}, tuning))
        ensure_checked(kernel, device)
        return FusedBackend(kernel, n, device, lambda limits: maker(limits, None)), None
    except FusionError as error:
        if backend != "auto":
            raise
        warnings.warn(f"{game.name} runs unfused, on the much slower torch backend. {error}", stacklevel=3)
        return TorchBackend(game, n, device), str(error) if isinstance(error, HiddenState) else None
    except KernelUnavailable as error:
        if backend != "auto":
            raise
        availability.warn_of_fallback(str(error))
        return TorchBackend(game, n, device), _hidden_state(game)


def _hidden_state(game: Game) -> str | None:
    """Tracing needs no compiler, and finds state that the rules do not list."""
    try:
        Fusion(game)
    except FusionError as error:
        return str(error) if isinstance(error, HiddenState) else None
    return None


def check_memory(game: Game, n: int, device: torch.device) -> None:
    """Refuse at once a batch that cannot fit even with its state packed to nothing."""
    check_room(n * (16 + sum(spec.nbytes for spec in game.outputs)), device, f"num_envs = {n:,}")
