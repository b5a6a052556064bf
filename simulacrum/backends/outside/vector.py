"""Any Gymnasium vector env, whichever way it resets."""

import importlib
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from simulacrum.backends.outside.base import FLAG, EngineStep, OutsideBackend, check_parameters
from simulacrum.backends.outside.observations import ObservationParts
from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.interface import Interface, TensorSpec
from simulacrum.players.action_guide import ActionGuide
from simulacrum.rules.canvas import Canvas

_ALE_ENTRY_POINT = "ale_py.vector_env:AtariVectorEnv"


def build(
    n: int,
    device: torch.device,
    max_steps: int | None,
    env: VectorEnv | None = None,
    id: str | EnvSpec | None = None,
    **options: Any,
) -> "VectorBackend":
    """Wraps the caller's `env`, or one that `gymnasium.make_vec` builds from `id` and the `options`."""
    if (env is None) == (id is None):
        raise TypeError("gymnasium needs either an id, such as id='CartPole-v1', or a vector env as env=")
    if id is None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"env must be a Gymnasium vector env, got {type(env).__name__}")
        check_parameters("a vector env that is already built", options, ())
        return VectorBackend(env, _name_of(env), {}, n, device, max_steps, owned=False)

    try:
        settings: dict[str, Any] = {"vectorization_mode": _vectorization_for(id), **options}
        env = gymnasium.make_vec(id, n, **settings)
    except gymnasium.error.DependencyNotInstalled:
        raise
    except gymnasium.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {id!r}: {error}") from error
    try:
        return VectorBackend(env, _name_of(env), {"id": id, **options}, n, device, max_steps, owned=True)
    except BaseException:
        env.close()
        raise


class VectorBackend(OutsideBackend):
    """It closes `env` only if that is `owned`."""

    name = "gymnasium"

    def __init__(
        self,
        env: VectorEnv,
        name: str,
        params: dict[str, Any],
        n: int,
        device: torch.device,
        max_steps: int | None,
        *,
        owned: bool,
    ) -> None:
        core: Any = env.unwrapped
        if env.num_envs != n:
            raise ValueError(f"num_envs is {n}, but the vector env has {env.num_envs}")
        self.env = env
        self._owned = owned
        self._ale = _is_ale(core)
        if self._ale and core.batch_size != n:
            raise ValueError(f"every step needs all {n} rows, but the vector env has batch_size={core.batch_size}")
        self._parts = ObservationParts(env.single_observation_space)
        self._mode = _autoreset_mode(env)
        self._action_dtype = env.single_action_space.dtype
        self._seeds_by_row = self._ale or isinstance(core, SyncVectorEnv | AsyncVectorEnv)

        next_step = self._mode == AutoresetMode.NEXT_STEP
        # Without shared memory, a worker that is reset by hand still spends its next step on the pending auto-reset.
        self._autoreset_survives_reset = next_step and isinstance(core, AsyncVectorEnv) and not core.shared_memory
        # Other classes may ignore `reset_mask`, and a wrapper may take a partial reset for a whole one.
        known_class = type(env) in (SyncVectorEnv, AsyncVectorEnv) or _is_ale(env)
        self._honours_reset_mask = known_class and not self._autoreset_survives_reset
        self._resets_single_rows = self._honours_reset_mask or self._mode == AutoresetMode.DISABLED
        # An idle step only resets a row. It cannot be avoided unless we can reset that row ourselves.
        self._has_idle_steps = next_step and not self._resets_single_rows
        self._autoreset_pending = np.zeros(n, bool)  # The rows whose next step is idle.
        self.resets_itself = self._has_idle_steps or self._mode == AutoresetMode.SAME_STEP
        if max_steps is not None and not self._resets_single_rows:
            raise ValueError(f"max_steps must reset single rows, and {self._why_not_partial()}; use its own time limit")

        game = Interface(name, params)
        game.actions = ActionSpec.of(env.single_action_space)
        game.max_steps = max_steps
        game.observation_space = self._parts.space
        game.observation = self._parts.specs
        game.transition = [TensorSpec((), torch.float32), FLAG, FLAG]
        if self._has_idle_steps:
            game.extras = ["valid"]
            game.transition.append(FLAG)
        super().__init__(game, n, device)

    def check_reset(self, seeds: Tensor | None, mask: Tensor | None) -> None:
        super().check_reset(seeds, mask)
        if mask is None or mask.all() or not mask.any():
            return
        if not self._resets_single_rows:
            raise ValueError(f"reset(mask=...) must reset single rows, and {self._why_not_partial()}")
        if seeds is not None and not self._seeds_by_row:
            raise ValueError(f"{self.env} takes one seed for all its rows, so a reset takes a seed or a mask, not both")

    def guide(self) -> ActionGuide:
        return VectorGuide(self)

    def close(self) -> None:
        if self._owned and not self.closed:
            self.env.close()
        super().close()

    def _start(self, rows: np.ndarray) -> None:
        all_rows = rows.all()
        must_verify = not all_rows and not self._honours_reset_mask
        other_rows_before = [part[~rows] for part in self.latest] if must_verify else []
        # Seeding can cost as much as building, so later episodes go on with the engine's own generators.
        seed = self._engine_seed(rows) if self._newly_seeded(rows) else None
        obs, _ = self.env.reset(seed=seed, options=None if all_rows else {"reset_mask": rows})
        self.latest = self._parts.split(obs)
        if not self._autoreset_survives_reset:
            self._autoreset_pending[:] = False
        if must_verify:
            pairs = zip(other_rows_before, self.latest, strict=True)
            if any(before.tobytes() != after[~rows].tobytes() for before, after in pairs):
                raise RuntimeError(f"{self.env} changed rows outside options['reset_mask'], so it needs auto-reset on")

    def _advance(self, actions: np.ndarray) -> EngineStep:
        obs, reward, terminated, truncated, info = self.env.step(actions.astype(self._action_dtype))
        terminated = np.asarray(terminated, bool)
        truncated = np.asarray(truncated, bool)
        ended = terminated | truncated
        final_obs = self.latest = self._parts.split(obs)
        if self._mode != AutoresetMode.SAME_STEP:
            if "final_obs" in info:
                raise RuntimeError(f"{self.env} resets within a step, so metadata['autoreset_mode'] must be SAME_STEP")
        elif ended.any():
            final_obs = self._parts.with_final_obs(final_obs, info, ended)
        extras = []
        if self._has_idle_steps:
            valid = ended | ~self._autoreset_pending
            reward = np.where(valid, reward, 0)
            extras.append(valid)
            self._autoreset_pending = ended.copy()
        return EngineStep(np.asarray(reward), terminated, truncated, extras, final_obs)

    def _engine_seed(self, rows: np.ndarray) -> Any:
        """In the form that this engine takes: an array, one int, or a list with None for the other rows."""
        # 31 bits, since many engines keep a seed in a C int.
        seeds = np.array([key >> 33 for key in self._episode_keys(rows)])
        if self._ale:
            return seeds
        if not self._seeds_by_row:
            return int(seeds.sum() % 2**31)
        by_row = np.full(self.n, None)
        by_row[rows] = seeds.tolist()
        return by_row.tolist()

    def _why_not_partial(self) -> str:
        return f"{self.env} is not known to allow that, as a bare SyncVectorEnv does"


class VectorGuide(ActionGuide):
    def __init__(self, backend: VectorBackend) -> None:
        super().__init__(backend.game, backend.n, backend.device)
        self.backend = backend

    def paint(self, canvas: Canvas, state: dict[str, Any], row: int) -> None:
        env: Any = self.backend.env
        if env.render_mode == "rgb_array":
            canvas.photo(np.array(env.render()[row]))
        elif env.render_mode == "ansi":
            for line in env.render()[row].splitlines():
                canvas.caption(line)


def runs_on_ale(env: VectorEnv | str | EnvSpec) -> bool:
    """Whether a vector env, or the one that `build` makes of an id, is the ALE's own."""
    if isinstance(env, VectorEnv):
        return _is_ale(env.unwrapped)
    spec = _spec_of(env)
    return isinstance(spec, EnvSpec) and spec.vector_entry_point == _ALE_ENTRY_POINT


def creator_of(id: str | EnvSpec) -> Callable[..., object] | None:
    """The class or function that makes one env of an id, if there is one."""
    entry_point = getattr(_spec_of(id), "entry_point", None)
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _is_ale(env: VectorEnv) -> bool:
    return f"{type(env).__module__}:{type(env).__qualname__}" == _ALE_ENTRY_POINT


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    core = env.unwrapped
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    # The stock classes write their mode into a dict that they share with other envs, so it may be another's.
    return AutoresetMode(getattr(core, "autoreset_mode", declared) if env.metadata is core.metadata else declared)


def _name_of(env: VectorEnv) -> str:
    core = env.unwrapped
    spec = env.spec or (core.envs[0].spec if isinstance(core, SyncVectorEnv) else None)
    return type(core).__name__ if spec is None else spec.id


def _vectorization_for(id: str | EnvSpec) -> str | None:
    """Chooses "sync", since that can reset single rows, or None for the id's own vector env.

    That is for the ALE's, which can too, and for an id that has no single env.
    """
    spec = _spec_of(id)
    return None if isinstance(spec, EnvSpec) and (spec.entry_point is None or runs_on_ale(spec)) else "sync"


def _spec_of(id: str | EnvSpec) -> EnvSpec | None:
    if not isinstance(id, str):
        return id
    module, _, name = id.rpartition(":")
    if module:
        importlib.import_module(module)
    return gymnasium.registry.get(name)
