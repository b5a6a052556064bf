"""Gymnasium's single and vector envs. `clients.ids` gives them their ids."""

import dataclasses
import functools
import sys
from types import FrameType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from simulacrum.clients import rendering
from simulacrum.clients.batch import ArrayObservation, Batch, Seed, first_info, row_of
from simulacrum.clients.options import refuse_reset_options
from simulacrum.rules.batched import BatchedEnv

_NO_LIMIT = 2**62
_METADATA = {"render_modes": list(rendering.MODES), "render_fps": rendering.FPS}


class GymnasiumEnv(gymnasium.Env):
    """One instance of a game as a Gymnasium env. `gymnasium.make("simulacrum/<Name>-v0")` builds one.

    Args:
        rules: A game's name, a `BatchedEnv` subclass, or "file.py:Class".
        render_mode: "rgb_array", "ansi", or "human", which draws in the terminal.
        max_episode_steps: Replaces the game's step limit. -1 removes it.
        options: `on_illegal`, which is "forfeit" or "raise"; `illegal_reward`, for a forfeit; and the keywords of
            `simulacrum.make`. The env that it gives is the attribute `core`.

    >>> env = GymnasiumEnv("cartpole")
    >>> obs, info = env.reset(seed=0)
    >>> obs, reward, terminated, truncated, info = env.step(1)
    >>> obs.shape, reward
    ((4,), 1.0)
    """

    metadata = _METADATA
    _spec: EnvSpec | None = None

    def __init__(
        self,
        rules: str | type[BatchedEnv],
        *,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        **options: Any,
    ) -> None:
        if max_episode_steps is None:
            max_episode_steps = _limit_given_to_make(caller=sys._getframe(1))
        options |= _step_limit_option(max_episode_steps)
        self._batch = batch = Batch(rules, 1, delays_reset=True, render_mode=render_mode, **options)
        self.core = batch.env
        self.render_mode = render_mode
        self.metadata = _metadata(batch)
        self.action_space = batch.action_space
        self.observation_space = batch.observation_space

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        """Trainers look here for the step limit, which could not be registered without importing the rules."""
        limit = self.core.max_steps
        rules = getattr(self.core.interface, "rules", BatchedEnv)
        limit_counts_steps = rules.time_elapsed is BatchedEnv.time_elapsed
        if spec and limit != _NO_LIMIT and limit_counts_steps:
            spec = dataclasses.replace(spec, max_episode_steps=limit)
        self._spec = spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ArrayObservation, dict[str, Any]]:
        if options is not None:
            refuse_reset_options(options)
        batch = self._batch
        obs = batch.reset(_prepare_seed(self, batch, seed))
        if self.render_mode == "human":
            self.render()
        return row_of(obs, 0), first_info(batch.situation())

    def step(self, action: ArrayLike) -> tuple[ArrayObservation, float, bool, bool, dict[str, Any]]:
        batch = self._batch
        if batch.waiting is not None:
            raise gymnasium.error.ResetNeeded("the episode is over: call reset()")
        batch.host.choose_one(action)
        if batch.simple:
            return batch.step_single()
        obs, reward, terminated, truncated, info, _, _ = batch.step()
        if reward.ndim > 1:
            reward = batch.single_agent_reward(reward, info)
        if info:
            info = first_info(info | batch.situation())
        if self.render_mode == "human":
            self.render()
        return row_of(obs, 0), reward.item(), terminated.item(), truncated.item(), info

    def action_masks(self) -> np.ndarray:
        """bool[choices], under the name that sb3-contrib looks for."""
        return self._batch.action_masks()[0]

    def render(self) -> Any:  # Gymnasium declares a type variable here, which nothing else fits.
        return self._batch.render([0])[0]

    def close(self) -> None:
        self.core.close()


class GymnasiumVectorEnv(VectorEnv):
    """A Gymnasium vector env that one kernel steps. `gymnasium.make_vec("simulacrum/<Name>-v0", n)` builds one.

    Args:
        rules: A game's name, a `BatchedEnv` subclass, or "file.py:Class".
        num_envs: The number of instances, N. Actions and results are NumPy arrays of shape [N, ...].
        autoreset_mode: "NextStep", "SameStep" or "Disabled". All of Gymnasium's vector wrappers are right only under
            the first.
        render_mode, max_episode_steps, options: As for `GymnasiumEnv`.

    >>> envs = GymnasiumVectorEnv("cartpole", 8)
    >>> obs, info = envs.reset(seed=0)
    >>> obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
    >>> obs.shape, reward.shape
    ((8, 4), (8,))
    """

    metadata = _METADATA

    def __init__(
        self,
        rules: str | type[BatchedEnv],
        num_envs: int = 1,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        **options: Any,
    ) -> None:
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._same_step = self.autoreset_mode == AutoresetMode.SAME_STEP
        self._autoreset_disabled = self.autoreset_mode == AutoresetMode.DISABLED
        options |= _step_limit_option(max_episode_steps)
        batch = Batch(rules, num_envs, delays_reset=not self._same_step, render_mode=render_mode, **options)
        self._batch = batch
        self.core = batch.env
        self.num_envs = batch.n
        self.render_mode = render_mode
        self.metadata = _metadata(batch) | {"autoreset_mode": self.autoreset_mode}
        self.single_action_space = batch.action_space
        self.single_observation_space = batch.observation_space
        self._all_rows = np.ones(batch.n, bool)

    @functools.cached_property
    def action_space(self) -> gymnasium.Space:  # type: ignore[override]
        """Built on demand, since its bounds take more memory than the batch."""
        return batch_space(self.single_action_space, self.num_envs)

    @functools.cached_property
    def observation_space(self) -> gymnasium.Space:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[ArrayObservation, dict[str, Any]]:
        """`seed` is an int for the batch, or a list with one for each row. `options["reset_mask"]` chooses rows."""
        refuse_reset_options(options, known=("reset_mask",))
        batch = self._batch
        rows = (options or {}).get("reset_mask")
        if rows is not None:
            rows = np.asarray(rows)
            if rows.dtype != bool or rows.shape != (batch.n,):
                raise ValueError(f"reset_mask must be bool[{batch.n}], got {rows.dtype}{list(rows.shape)}")
        obs = batch.reset(_prepare_seed(self, batch, seed), rows)
        if self.render_mode == "human":
            self.render()
        return obs, _vector_info(batch.situation(), self._all_rows if rows is None else rows)

    def step(self, actions: ArrayLike) -> tuple[ArrayObservation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        batch = self._batch
        restarted = batch.waiting  # The rows that show a new episode after this step.
        if self._autoreset_disabled and restarted is not None:
            raise gymnasium.error.ResetNeeded(
                f'row {restarted[0]} has finished: name it in reset\'s options["reset_mask"]'
            )
        batch.host.choose(actions)
        obs, reward, terminated, truncated, extras, final_obs, finished = batch.step()
        if reward.ndim > 1:
            reward = batch.single_agent_reward(reward, extras)

        info: dict[str, Any] = {}
        if self._same_step and len(finished):
            restarted = finished
            done = terminated | truncated
            final_info = _vector_info(extras | batch.situation(finished), done)
            final_objects = _object_array(final_obs, finished, batch.n)
            info = _vector_info({"final_obs": final_objects, "final_info": final_info}, done)
        if extras:  # As in Gymnasium's own envs, a row that shows a new episode has only what a reset gives.
            played = self._all_rows.copy()
            if restarted is not None:
                played[restarted] = False
            info |= _vector_info(extras, played) | _vector_info(batch.situation(), self._all_rows)
        if self.render_mode == "human":
            self.render()
        return obs, reward, terminated, truncated, info

    def action_masks(self) -> np.ndarray:
        """bool[N, choices]."""
        return self._batch.action_masks()

    def render(self) -> tuple[Any, ...] | None:
        frames = self._batch.render(range(self.num_envs))
        return None if frames[0] is None else tuple(frames)

    def close_extras(self, **kwargs: Any) -> None:
        self.core.close()


def _limit_given_to_make(caller: FrameType) -> int | None:
    """The step limit of the `gymnasium.make` call that is building this env, if that is the caller.

    It is read from the caller's frame because Gymnasium has no way to tell an env. Unlike `make_vec`, `make` does not
    pass `max_episode_steps` to the entry point, and the spec that it assigns afterwards always says None. It only adds
    a `TimeLimit` wrapper, which never calls back and can only shorten episodes. For -1 it adds nothing, so the env
    cannot tell that from the default.

    Nor can the env leave the limit to that wrapper. The game's own limit would then have to be registered, which means
    importing the rules, and so torch, in `import simulacrum`; and rules may measure it in other units than steps.
    """
    if caller.f_code is not gymnasium.make.__code__:
        return None
    given = caller.f_locals.get("max_episode_steps")
    if given is not None:
        return given
    return getattr(caller.f_locals.get("env_spec"), "max_episode_steps", None)


def _step_limit_option(max_episode_steps: int | None) -> dict[str, int]:
    """Gymnasium's limit as a keyword for `simulacrum.make`."""
    if max_episode_steps is None:
        return {}
    return {"max_steps": _NO_LIMIT if max_episode_steps == -1 else max_episode_steps}


def _metadata(batch: Batch) -> dict[str, Any]:
    """A new dict for each env, since Gymnasium's vector envs write into it."""
    return _METADATA | {"render_fps": batch.fps}


def _prepare_seed(env: gymnasium.Env | VectorEnv, batch: Batch, seed: Any) -> Seed:
    """Seeds `env.np_random`, and returns the batch's seed.

    A first reset with no seed takes one from `np_random`, so that `np_random_seed` repeats the run.
    """
    if seed is None:
        if batch.started:
            return None
        known_seed = env.np_random_seed  # It is -1 if the user has assigned a generator.
        if known_seed is not None and known_seed >= 0:
            return known_seed
        return int(env.np_random.integers(2**63))
    first = seed if np.ndim(seed) == 0 else next((one for one in seed if one is not None), None)
    if first is not None:
        env._np_random, env._np_random_seed = seeding.np_random(int(first) if isinstance(first, np.integer) else first)
    return seed


def _vector_info(columns: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    """A vector env's info has, under "_key", a mask of the rows that have "key"."""
    return columns | {f"_{name}": rows.copy() for name in columns}


def _object_array(obs: ArrayObservation, rows: np.ndarray, n: int) -> np.ndarray:
    """Gymnasium's form for final observations: an object for each of these rows, and None elsewhere."""
    objects = np.empty(n, object)
    chosen = (row_of(obs, row) for row in rows.tolist()) if isinstance(obs, dict) else obs.take(rows, 0)
    objects[rows] = np.fromiter(chosen, object, len(rows))
    return objects
