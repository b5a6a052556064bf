"""Stable-Baselines3's `VecEnv`."""

from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces

from simulacrum.clients.batch import Batch, row_of
from simulacrum.support.extras import optional

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv
else:
    VecEnv = optional("stable_baselines3.common.vec_env", "sb3").VecEnv

_PLAYING: dict[str, Any] = {"TimeLimit.truncated": False}


class SB3VecEnv(VecEnv):
    """A batch, stepped by one kernel. Keywords go to `simulacrum.make`, and `core` is what that gives.

    The library's policies take only flat discrete spaces that count from 0, so other discrete spaces become such.
    Nor do they take a `Box` with no axes, so that gets one.
    """

    def __init__(self, rules: Any, num_envs: int = 1, *, render_mode: str | None = None, **options: Any) -> None:
        self._batch = batch = Batch(rules, num_envs, False, render_mode=render_mode, **options)
        self.core, self.render_mode, spec = batch.env, render_mode, batch.env.interface.actions
        self._seed: int | None = None
        space, self._low = batch.action_space, None
        if not spec.continuous:
            space = spaces.MultiDiscrete(list(spec.sizes)) if spec.shape else spaces.Discrete(spec.sizes[0])
            self._low = spec.low.numpy() if space != batch.action_space else None
        seen = _without_scalars(batch.observation_space)
        self._widens = seen != batch.observation_space
        super().__init__(batch.n, seen, space)
        if batch.screen:
            self.metadata["render_fps"] = batch.screen.fps

    def seed(self, seed: int | None = None) -> Sequence[int]:
        """For the next reset. It is hashed with each row's number, so runs with neighbouring seeds share no row."""
        self._seed = int(np.random.randint(2**32, dtype=np.int64)) if seed is None else seed
        return [self._seed] * self.num_envs

    def reset(self) -> Any:
        obs, self._seed = self._batch.reset(self._seed), None
        return _widened(obs, self.observation_space) if self._widens else obs

    def step_async(self, actions: np.ndarray) -> None:
        if self._low is not None:
            actions = np.reshape(actions, (len(actions), *self._low.shape)) + self._low
        self._batch.host.choose(actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        batch = self._batch
        obs, reward, terminated, truncated, extras, final_obs, finished = batch.step()
        if self._widens:
            obs, final_obs = (_widened(x, self.observation_space) for x in (obs, final_obs))
        if reward.ndim > 1:
            reward = batch.for_one_agent(reward, extras)
        if batch.turns:
            extras["player"] = batch.situation()["player"]

        # Wrappers and callbacks write into these, so each row needs a new one.
        infos = list(map(dict.copy, repeat(_PLAYING, batch.n)))
        for name, column in extras.items():
            for info, value in zip(infos, column.tolist() if column.ndim == 1 else column, strict=True):
                info[name] = value
        for row in finished.tolist():
            info = infos[row]
            info["terminal_observation"] = row_of(final_obs, row)
            info["TimeLimit.truncated"] = not terminated.item(row)
        if self.render_mode == "human":
            batch.frames([0])
        return obs, reward, terminated | truncated, infos

    def action_masks(self) -> np.ndarray:
        """bool[N, choices]."""
        return self._batch.action_masks()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render") if self.render_mode == "rgb_array" else [None] * self.num_envs

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        """Rows are no objects. They answer to `action_masks` and `render`."""
        rows = self._rows(indices)
        if method_name == "action_masks":
            return list(self.action_masks(*method_args, **method_kwargs)[rows])
        if method_name == "render":
            return self._batch.frames(rows, *method_args, **method_kwargs)
        raise AttributeError(f"a row has no method {method_name!r}; it has: action_masks, render")

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """A tunable, a state field, a parameter that was given, or an attribute that all rows share."""
        rows, game = self._rows(indices), self.core.interface
        if attr_name == "render" or (attr_name == "action_masks" and not game.actions.continuous):
            return [partial(self._call, attr_name, row) for row in rows]
        if attr_name in ("render_mode", "metadata", "action_space", "observation_space"):
            return [getattr(self, attr_name)] * len(rows)
        if attr_name in game.fields or attr_name in game.shared:
            values = self.core.state_dict()[attr_name].numpy(force=True)
            return list(values[rows]) if attr_name in game.fields else [values[()]] * len(rows)
        if attr_name in game.params:
            return [self.core.params[attr_name]] * len(rows)
        raise AttributeError(f"{game.name} has no attribute {attr_name!r}")

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Only tunables can be set: all else is compiled in."""
        game, mask = self.core.interface, torch.zeros(self.num_envs, dtype=torch.bool, device="cpu")
        if attr_name not in (tunables := [*game.shared, *sorted(game.row_tunables)]):
            raise AttributeError(f"{game.name} has no tunable {attr_name!r}; it has: {', '.join(tunables) or 'none'}")
        mask[self._rows(indices)] = True
        self.core.tune(None if mask.all() else mask, **{attr_name: value})

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False] * len(self._rows(indices))

    def close(self) -> None:
        self.core.close()

    def _rows(self, indices: Any) -> list[int]:
        return np.arange(self.num_envs)[list(self._get_indices(indices))].tolist()

    def _call(self, method_name: str, row: int) -> Any:
        return self.env_method(method_name, indices=row)[0]


def _without_scalars(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _without_scalars(part)) for key, part in space.items()])
    scalar = isinstance(space, spaces.Box) and not space.shape
    return spaces.Box(space.low[None], space.high[None], dtype=space.dtype) if scalar else space


def _widened(obs: Any, space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _widened(part, space[key]) for key, part in obs.items()}
    return obs.reshape(len(obs), *space.shape)
