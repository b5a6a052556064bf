"""Stable-Baselines3's `VecEnv`."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import Space, spaces

from simulacrum.clients.batch import ArrayObservation, Batch, row_of
from simulacrum.clients.options import refuse_reset_options
from simulacrum.rules.batched import BatchedEnv
from simulacrum.support.extras import optional

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv
else:
    VecEnv = optional("stable_baselines3.common.vec_env", "sb3").VecEnv

_Indices = int | Iterable[int] | None  # None is every row.
_DEFAULT_INFO: dict[str, Any] = {"TimeLimit.truncated": False}


class SB3VecEnv(VecEnv):
    """A Stable-Baselines3 vector env that one kernel steps.

    Args:
        rules: A game's name, a `BatchedEnv` subclass, or "file.py:Class".
        num_envs: The number of instances, N. Actions and results are NumPy arrays of shape [N, ...].
        render_mode: "rgb_array", "ansi", or "human", which draws row 0 in the terminal.
        options: `on_illegal`, which is "forfeit" or "raise"; `illegal_reward`, for a forfeit; and the keywords of
            `simulacrum.make`. The env that it gives is the attribute `core`.

    To suit the library's policies, discrete action spaces are flattened and count from 0, and a scalar `Box`
    observation gets an axis.

    >>> envs = SB3VecEnv("cartpole", 8)
    >>> envs.reset().shape
    (8, 4)
    >>> obs, rewards, dones, infos = envs.step(np.ones(8, int))
    """

    def __init__(
        self, rules: str | type[BatchedEnv], num_envs: int = 1, *, render_mode: str | None = None, **options: Any
    ) -> None:
        self._batch = batch = Batch(rules, num_envs, delays_reset=False, render_mode=render_mode, **options)
        self.core = batch.env
        self.render_mode = render_mode
        self._seed: int | None = None

        spec = self.core.interface.actions
        action_space = batch.action_space
        self._action_offset: np.ndarray | None = None  # Only where the action space is not the game's own.
        if not spec.continuous:
            action_space = spaces.MultiDiscrete(list(spec.sizes)) if spec.shape else spaces.Discrete(spec.sizes[0])
            if action_space != batch.action_space:
                self._action_offset = spec.low.numpy()
        observation_space = _without_scalars(batch.observation_space)
        self._reshapes_obs = observation_space != batch.observation_space
        super().__init__(batch.n, observation_space, action_space)
        if batch.screen:
            self.metadata["render_fps"] = batch.screen.fps

    def seed(self, seed: int | None = None) -> Sequence[int]:
        """Seeds the next reset. It is hashed with each row's number, so runs with nearby seeds share no row."""
        self._seed = int(np.random.randint(2**32, dtype=np.int64)) if seed is None else seed
        return [self._seed] * self.num_envs

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        """A reset has no options, so any that is given is an error."""
        for of_row in options if isinstance(options, list | tuple) else [options]:
            refuse_reset_options(of_row)

    def reset(self) -> ArrayObservation:
        obs = self._batch.reset(self._seed)
        self._seed = None
        return _reshaped(obs, self.observation_space) if self._reshapes_obs else obs

    def step_async(self, actions: np.ndarray) -> None:
        if self._action_offset is not None:
            actions = np.reshape(actions, (len(actions), *self._action_offset.shape)) + self._action_offset
        self._batch.host.choose(actions)

    def step_wait(self) -> tuple[ArrayObservation, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        batch = self._batch
        obs, reward, terminated, truncated, extras, final_obs, finished = batch.step()
        if self._reshapes_obs:
            obs = _reshaped(obs, self.observation_space)
            final_obs = _reshaped(final_obs, self.observation_space)
        if reward.ndim > 1:
            reward = batch.single_agent_reward(reward, extras)
        if batch.turn_based:
            extras["player"] = batch.situation()["player"]

        # Wrappers and callbacks write into these, so each row needs a new one. This is the quickest way.
        infos = list(map(dict.copy, repeat(_DEFAULT_INFO, batch.n)))
        for name, column in extras.items():
            values = column.tolist() if column.ndim == 1 else column
            for info, value in zip(infos, values, strict=True):
                info[name] = value
        for row in finished.tolist():
            info = infos[row]
            info["terminal_observation"] = row_of(final_obs, row)
            info["TimeLimit.truncated"] = not terminated.item(row)
        if self.render_mode == "human":
            batch.render([0])
        return obs, reward, terminated | truncated, infos

    def action_masks(self) -> np.ndarray:
        """bool[N, choices]."""
        return self._batch.action_masks()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render") if self.render_mode == "rgb_array" else [None] * self.num_envs

    def env_method(
        self, method_name: str, *method_args: Any, indices: _Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """There is no env object for a row, so the only methods are `action_masks` and `render`."""
        rows = self._rows(indices)
        if method_name == "action_masks":
            return list(self.action_masks(*method_args, **method_kwargs)[rows])
        if method_name == "render":
            return self._batch.render(rows, *method_args, **method_kwargs)
        raise AttributeError(f"a row has no method {method_name!r}; it has: action_masks, render")

    def get_attr(self, attr_name: str, indices: _Indices = None) -> list[Any]:
        """A tunable, a state field, a parameter that was given, or an attribute that all rows share."""
        rows = self._rows(indices)
        game = self.core.interface
        if attr_name == "render" or (attr_name == "action_masks" and not game.actions.continuous):
            return [partial(self._call_on_row, attr_name, row) for row in rows]
        if attr_name in ("render_mode", "metadata", "action_space", "observation_space"):
            return [getattr(self, attr_name)] * len(rows)
        if attr_name in game.fields or attr_name in game.shared:
            values = self.core.state_dict()[attr_name].numpy(force=True)
            return list(values[rows]) if attr_name in game.fields else [values[()]] * len(rows)
        if attr_name in game.params:
            return [self.core.params[attr_name]] * len(rows)
        raise AttributeError(f"{game.name} has no attribute {attr_name!r}")

    def set_attr(self, attr_name: str, value: Any, indices: _Indices = None) -> None:
        """Only tunables can be set: all else is compiled in."""
        game = self.core.interface
        tunables = [*game.shared, *sorted(game.row_tunables)]
        if attr_name not in tunables:
            raise AttributeError(f"{game.name} has no tunable {attr_name!r}; it has: {', '.join(tunables) or 'none'}")
        mask = torch.zeros(self.num_envs, dtype=torch.bool, device="cpu")
        mask[self._rows(indices)] = True
        self.core.tune(None if mask.all() else mask, **{attr_name: value})

    def env_is_wrapped(self, wrapper_class: type, indices: _Indices = None) -> list[bool]:
        return [False] * len(self._rows(indices))

    def close(self) -> None:
        self.core.close()

    def _rows(self, indices: _Indices) -> list[int]:
        return np.arange(self.num_envs)[list(self._get_indices(indices))].tolist()

    def _call_on_row(self, method_name: str, row: int) -> object:
        return self.env_method(method_name, indices=row)[0]


def _without_scalars(space: Space) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _without_scalars(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and not space.shape:
        return spaces.Box(space.low[None], space.high[None], dtype=space.low.dtype.type)
    return space


def _reshaped(obs: ArrayObservation, space: Any) -> ArrayObservation:
    """With each row in the shape of `space`, which is a `Dict` if `obs` is a dict."""
    if isinstance(obs, dict):
        return {key: part.reshape(len(part), *space[key].shape) for key, part in obs.items()}
    return obs.reshape(len(obs), *space.shape)
