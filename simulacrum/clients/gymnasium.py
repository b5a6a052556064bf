"""Gymnasium's single and vector envs. `clients.ids` gives them their ids."""

import dataclasses
import functools
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from simulacrum.clients import rendering
from simulacrum.clients.batch import Batch, Seed, first_info, row_of
from simulacrum.rules.batched import BatchedEnv

_NO_LIMIT = 2**62
_METADATA = {"render_modes": list(rendering.MODES), "render_fps": rendering.FPS}


class GymnasiumEnv(gymnasium.Env):
    """One instance. Keywords go to `simulacrum.make`, and `core` is what that gives."""

    metadata = _METADATA
    _spec: EnvSpec | None = None

    def __init__(
        self, rules: Any, *, render_mode: str | None = None, max_episode_steps: int | None = None, **options: Any
    ) -> None:
        limit = _limit_given_to_make(sys._getframe(1)) if max_episode_steps is None else max_episode_steps
        self._batch = batch = Batch(rules, 1, True, render_mode=render_mode, **options | _max_steps(limit))
        self.core, self.render_mode, self.metadata = batch.env, render_mode, _metadata(batch)
        self.action_space, self.observation_space = batch.action_space, batch.observation_space

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        """Trainers look here for the step limit, which could not be registered without importing the rules."""
        limit, rules = self.core.max_steps, getattr(self.core.interface, "rules", BatchedEnv)
        in_steps = limit != _NO_LIMIT and rules.time_elapsed is BatchedEnv.time_elapsed
        self._spec = dataclasses.replace(spec, max_episode_steps=limit) if spec and in_steps else spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        batch = self._batch
        obs = batch.reset(_seeded(self, batch, seed))
        if self.render_mode == "human":
            self.render()
        return row_of(obs, 0), first_info(batch.situation())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        batch = self._batch
        if batch.waiting is not None:
            raise gymnasium.error.ResetNeeded("the episode is over: call reset()")
        batch.host.choose_one(action)
        if batch.simple:
            return batch.step_alone()
        obs, reward, terminated, truncated, info, _, _ = batch.step()
        if reward.ndim > 1:
            reward = batch.for_one_agent(reward, info)
        if info:
            info = first_info(info | batch.situation())
        if self.render_mode == "human":
            self.render()
        return row_of(obs, 0), reward.item(), terminated.item(), truncated.item(), info

    def action_masks(self) -> np.ndarray:
        """bool[choices], under the name that sb3-contrib looks for."""
        return self._batch.action_masks()[0]

    def render(self) -> Any:
        return self._batch.frames([0])[0]

    def close(self) -> None:
        self.core.close()


class GymnasiumVectorEnv(VectorEnv):
    """A batch, stepped by one kernel. Keywords go to `simulacrum.make`, and `core` is what that gives.

    The default `autoreset_mode` is the only one under which all of Gymnasium's vector wrappers are right.
    """

    metadata = _METADATA

    def __init__(
        self,
        rules: Any,
        num_envs: int = 1,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        **options: Any,
    ) -> None:
        self.autoreset_mode = mode = AutoresetMode(autoreset_mode)
        self._same_step, self._disabled = mode == AutoresetMode.SAME_STEP, mode == AutoresetMode.DISABLED
        options |= _max_steps(max_episode_steps)
        self._batch = batch = Batch(rules, num_envs, not self._same_step, render_mode=render_mode, **options)
        self.core, self.num_envs, self.render_mode = batch.env, batch.n, render_mode
        self.metadata = _metadata(batch) | {"autoreset_mode": mode}
        self.single_action_space, self.single_observation_space = batch.action_space, batch.observation_space
        self._everyone = np.ones(batch.n, bool)

    @functools.cached_property
    def action_space(self) -> gymnasium.Space:  # type: ignore[override]
        """On demand: its bounds take more memory than the batch."""
        return batch_space(self.single_action_space, self.num_envs)

    @functools.cached_property
    def observation_space(self) -> gymnasium.Space:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    def reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        batch, rows = self._batch, (options or {}).get("reset_mask")
        if rows is not None and ((rows := np.asarray(rows)).dtype != bool or rows.shape != (batch.n,)):
            raise ValueError(f"reset_mask must be bool[{batch.n}], got {rows.dtype}{list(rows.shape)}")
        obs = batch.reset(_seeded(self, batch, seed), rows)
        if self.render_mode == "human":
            self.render()
        return obs, _flagged(batch.situation(), self._everyone if rows is None else rows)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        batch, idle = self._batch, self._batch.waiting
        if self._disabled and idle is not None:
            raise gymnasium.error.ResetNeeded(f'row {idle[0]} has finished: name it in reset\'s options["reset_mask"]')
        batch.host.choose(actions)
        obs, reward, terminated, truncated, extras, final_obs, finished = batch.step()
        if reward.ndim > 1:
            reward = batch.for_one_agent(reward, extras)

        info: dict[str, Any] = {}
        if self._same_step and len(finished):
            idle, done = finished, terminated | truncated
            ending = _flagged(extras | batch.situation(finished), done)
            info = _flagged({"final_obs": _objects(final_obs, finished, batch.n), "final_info": ending}, done)
        if extras:  # As in Gymnasium's own, a row that shows a new episode has only what a reset gives.
            played = self._everyone.copy()
            if idle is not None:
                played[idle] = False
            info |= _flagged(extras, played) | _flagged(batch.situation(), self._everyone)
        if self.render_mode == "human":
            self.render()
        return obs, reward, terminated, truncated, info

    def action_masks(self) -> np.ndarray:
        """bool[N, choices]."""
        return self._batch.action_masks()

    def render(self) -> tuple[Any, ...] | None:
        frames = self._batch.frames(range(self.num_envs))
        return None if frames[0] is None else tuple(frames)

    def close_extras(self, **kwargs: Any) -> None:
        self.core.close()


def _limit_given_to_make(caller: Any) -> int | None:
    """`gymnasium.make` keeps `max_episode_steps` from the env and adds a wrapper, which can only shorten episodes.

    Our limit is compiled in, so the one way to lengthen it is to read that call's argument.
    """
    if caller.f_code is not gymnasium.make.__code__:
        return None
    given = caller.f_locals.get("max_episode_steps")
    return getattr(caller.f_locals.get("env_spec"), "max_episode_steps", None) if given is None else given


def _max_steps(limit: int | None) -> dict[str, Any]:
    return {} if limit is None else {"max_steps": _NO_LIMIT if limit == -1 else limit}


def _metadata(batch: Batch) -> dict[str, Any]:
    """A dict for each env, since Gymnasium's vector envs write into it."""
    return _METADATA | {"render_fps": batch.screen.fps if batch.screen else rendering.FPS}


def _seeded(env: Any, batch: Batch, seed: Any) -> Seed:
    """Sets `np_random`. A first reset with no seed takes one from there, so that `np_random_seed` repeats the run."""
    if seed is None:
        if batch.started:
            return None
        return env.np_random_seed if env.np_random_seed >= 0 else int(env.np_random.integers(2**63))
    first = seed if np.ndim(seed) == 0 else next((one for one in seed if one is not None), None)
    if first is not None:
        env._np_random, env._np_random_seed = seeding.np_random(int(first) if isinstance(first, np.integer) else first)
    return seed


def _flagged(columns: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    """A vector env's info says under "_key" which rows have "key"."""
    return columns | {f"_{name}": rows.copy() for name in columns}


def _objects(obs: Any, rows: np.ndarray, n: int) -> np.ndarray:
    """As in Gymnasium's own: an observation for each of these rows, and None elsewhere."""
    objects = np.empty(n, object)
    chosen = (row_of(obs, row) for row in rows.tolist()) if type(obs) is dict else obs.take(rows, 0)
    objects[rows] = np.fromiter(chosen, object, len(rows))
    return objects
