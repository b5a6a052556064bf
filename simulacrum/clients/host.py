"""An env with NumPy arrays on both sides."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simulacrum.clients.holding import RowHolder
from simulacrum.clients.spaces import observation_spaces
from simulacrum.runtime.env import Env

# Up to this many bytes, copying out of fixed buffers is quicker than wrapping new tensors as arrays.
COPIED_UP_TO = 2**16


class Host:
    """Results are lists in the order of `Interface.outputs`, and the caller's to keep or change.

    Observations have their spaces' dtypes, and rewards are floats.
    """

    def __init__(self, env: Env) -> None:
        game, n = env.interface, env.num_envs
        self.env, self._game, self._on_cpu = env, game, env.device.type == "cpu"
        self.holder = RowHolder(env)
        self._actions = torch.zeros((n, *game.actions.shape), dtype=game.actions.dtype, device="cpu")
        self.actions = self._actions.numpy()  # What the next step plays.
        self._row_shape, self._kinds = self.actions.shape[1:], "f" if game.actions.continuous else "iu"

        given = [spec.numpy_dtype for spec in game.outputs]
        self._dtypes: list[Any] = list(given)
        for part, space in enumerate(observation_spaces(game)):
            for place in game.places_of(part, len(given)):
                self._dtypes[place] = space.dtype
        if given[len(game.view)].kind != "f":
            self._dtypes[len(game.view)] = np.dtype(np.float64)

        self._buffers = None
        if self._on_cpu and self._dtypes == given and n * sum(spec.nbytes for spec in game.outputs) <= COPIED_UP_TO:
            self._buffers = env.buffers()
            self._written = self._arrays(self._outputs(self._buffers.step))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of an array would no longer share its tensor's memory."""
        return Host, (self.env,)

    def choose(self, actions: Any) -> None:
        """Set every row's action."""
        if type(actions) is np.ndarray and actions.shape == self.actions.shape and self._holds(actions.dtype):
            self.actions[...] = actions
        else:
            self.actions[...] = self._conformed(actions)

    def choose_one(self, action: Any) -> None:
        """Set the action of a batch of one."""
        if type(action) is int:
            plain = self._kinds != "f" and not self._row_shape and abs(action) < 2**63
        else:
            plain = isinstance(action, _NUMPY) and action.shape == self._row_shape and self._holds(action.dtype)
        if plain:
            self.actions[0] = action
        elif (action := _as_array(action)).shape == self._row_shape:
            self.actions[...] = self._conformed(action[None])
        else:
            raise ValueError(f"an action must have shape {list(self._row_shape)}, got {list(action.shape)}")

    def check_actions(self) -> None:
        """Raise if any chosen action is outside its space."""
        self._game.actions.raise_if_bad(self._actions)

    def step(self) -> list[np.ndarray]:
        if self._buffers is not None:
            self.env.step(self._actions, self._buffers)
            return [array.copy() for array in self._written]
        if not self._on_cpu:  # A GPU would step the other rows, and raise in some later call.
            self.check_actions()
        return self._arrays(self._outputs(self.env.step(self._actions.to(self.env.device))))

    def step_borrowing(self) -> list[np.ndarray]:
        """The same, but the next step may overwrite these."""
        if self._buffers is None:
            return self.step()
        self.env.step(self._actions, self._buffers)
        return self._written

    def reset(self, seed: int | Tensor | None = None, rows: np.ndarray | None = None) -> list[np.ndarray]:
        """Takes bool[N] `rows`, and returns every row's view."""
        mask = None if rows is None or rows.all() else torch.from_numpy(rows.copy())
        return self._arrays(self._view(*self.env.reset(seed, mask=mask)))

    def view(self) -> list[np.ndarray]:
        return self.reset(rows=np.zeros(len(self.actions), bool))

    def _holds(self, dtype: np.dtype) -> bool:
        ours = self.actions.dtype
        return dtype is ours or (dtype.kind in self._kinds and np.can_cast(dtype, ours))

    def _conformed(self, actions: Any) -> np.ndarray:
        array = _as_array(actions)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"actions for {self._game.actions.space} must be numbers, got {actions!r:.80}")
        # As with Gymnasium's own envs, 0 is a torque and True is a choice.
        if array.dtype.kind in ("iu" if self._game.actions.continuous else "b"):
            array = array.astype(self.actions.dtype)
        return self._game.actions.conform(
            torch.from_numpy(array.copy()), len(self.actions), self._actions.device
        ).numpy()

    def _view(self, obs: Any, info: dict[str, Any]) -> list[Tensor]:
        return [*_parts(obs), *[info[name] for name in self._game.situation]]

    def _outputs(self, step: Sequence[Any]) -> list[Tensor]:
        obs, *results, info = step
        return [
            *self._view(obs, info),
            *results,
            *[info[name] for name in self._game.extras],
            *_parts(info["final_obs"]),
        ]

    def _arrays(self, tensors: list[Tensor]) -> list[np.ndarray]:
        return [np.asarray(x.cpu().numpy(), dtype) for x, dtype in zip(tensors, self._dtypes, strict=False)]


_NUMPY = (np.ndarray, np.generic)


def _parts(obs: Any) -> Any:
    return obs.values() if isinstance(obs, dict) else (obs,)


def _as_array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
