"""An env that takes and returns NumPy arrays."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from simulacrum.clients.holding import RowHolder
from simulacrum.clients.spaces import observation_spaces
from simulacrum.contract.outputs import Observation, Step
from simulacrum.runtime.env import Env

# Up to this many bytes of outputs, copying out of fixed buffers is quicker than wrapping new tensors as arrays.
MAX_COPIED_BYTES = 2**16
_NUMPY_TYPES = (np.ndarray, np.generic)


class Host:
    """Results are lists in the order of `Interface.outputs`, which the caller may keep or change.

    Observations have their spaces' dtypes, and rewards are floats.
    """

    def __init__(self, env: Env) -> None:
        game = env.interface
        self.env = env
        self.holder = RowHolder(env)
        self._game = game
        self._on_cpu = env.device.type == "cpu"

        self._actions = torch.zeros((env.num_envs, *game.actions.shape), dtype=game.actions.dtype, device="cpu")
        self.actions = self._actions.numpy()  # What the next step plays.
        self._action_shape = self.actions.shape[1:]
        self._action_kinds = "f" if game.actions.continuous else "iu"  # As in NumPy's `dtype.kind`.
        self._takes_one_int = not game.actions.continuous and not self._action_shape

        positions = game.positions
        env_dtypes = [spec.numpy_dtype for spec in game.outputs]
        obs_dtypes = [np.dtype(space.dtype) for space in observation_spaces(game)]
        self._dtypes = list(env_dtypes)
        self._dtypes[positions.obs] = obs_dtypes
        self._dtypes[positions.final_obs] = obs_dtypes
        if env_dtypes[positions.reward].kind != "f":
            self._dtypes[positions.reward] = np.dtype(np.float64)

        self._buffers = None
        output_bytes = env.num_envs * sum(spec.nbytes for spec in game.outputs)
        if self._on_cpu and self._dtypes == env_dtypes and output_bytes <= MAX_COPIED_BYTES:
            self._buffers = env.buffers()
            self._buffer_arrays = self._as_arrays(self._flat_outputs(self._buffers.step))

    def __reduce__(self) -> tuple[type["Host"], tuple[Env]]:
        """A copy is built afresh, since a copied array would not share its tensor's memory."""
        return Host, (self.env,)

    def choose(self, actions: ArrayLike | Tensor) -> None:
        """Sets every row's action."""
        if type(actions) is np.ndarray and actions.shape == self.actions.shape and self._casts_safely(actions.dtype):
            self.actions[...] = actions
        else:
            self.actions[...] = self._conformed(actions)

    def choose_one(self, action: ArrayLike | Tensor) -> None:
        """Sets the action of a batch of one."""
        if type(action) is int:
            fits = self._takes_one_int and abs(action) < 2**63
        elif isinstance(action, _NUMPY_TYPES):
            fits = action.shape == self._action_shape and self._casts_safely(action.dtype)
        else:
            fits = False
        if fits:
            self.actions[0] = action
            return
        array = _as_array(action)
        if array.shape != self._action_shape:
            raise ValueError(f"an action must have shape {list(self._action_shape)}, got {list(array.shape)}")
        self.actions[...] = self._conformed(array[None])

    def check_actions(self) -> None:
        """Raises if any chosen action is outside its space."""
        self._game.actions.raise_if_bad(self._actions)

    def step(self) -> list[np.ndarray]:
        if self._buffers is not None:
            self.env.step(self._actions, self._buffers)
            return [array.copy() for array in self._buffer_arrays]
        if not self._on_cpu:  # A GPU would step the other rows, and raise in some later call.
            self.check_actions()
        return self._as_arrays(self._flat_outputs(self.env.step(self._actions.to(self.env.device))))

    def step_without_copying(self) -> list[np.ndarray]:
        """Like `step`, but the next step may overwrite these results."""
        if self._buffers is None:
            return self.step()
        self.env.step(self._actions, self._buffers)
        return self._buffer_arrays

    def reset(self, seed: int | Tensor | None = None, rows: np.ndarray | None = None) -> list[np.ndarray]:
        """Resets where bool[N] `rows` is true, and returns every row's view."""
        mask = None if rows is None or rows.all() else torch.from_numpy(rows.copy())
        obs, info = self.env.reset(seed, mask=mask)
        return self._as_arrays(self._flat_view(obs, info))

    def view(self) -> list[np.ndarray]:
        return self.reset(rows=np.zeros(len(self.actions), bool))

    def _casts_safely(self, dtype: np.dtype) -> bool:
        ours = self.actions.dtype
        return dtype is ours or (dtype.kind in self._action_kinds and np.can_cast(dtype, ours))

    def _conformed(self, actions: ArrayLike | Tensor) -> np.ndarray:
        spec = self._game.actions
        array = _as_array(actions)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"actions for {spec.space} must be numbers, got {actions!r:.80}")
        # As in Gymnasium's own envs, an integer serves as a continuous action, and a bool as a discrete one.
        if array.dtype.kind in ("iu" if spec.continuous else "b"):
            array = array.astype(self.actions.dtype)
        return spec.conform(torch.from_numpy(array.copy()), len(self.actions), self._actions.device).numpy()

    def _flat_view(self, obs: Observation, info: Mapping[str, Tensor]) -> list[Tensor]:
        return [*_parts(obs), *[info[name] for name in self._game.situation]]

    def _flat_outputs(self, step: Step) -> list[Tensor]:
        obs, reward, terminated, truncated, info = step
        extras = [info[name] for name in self._game.extras]
        return [*self._flat_view(obs, info), reward, terminated, truncated, *extras, *_parts(info["final_obs"])]

    def _as_arrays(self, tensors: list[Tensor]) -> list[np.ndarray]:
        """For a step's outputs, or for a view, which is the start of those."""
        return [np.asarray(x.cpu().numpy(), dtype) for x, dtype in zip(tensors, self._dtypes, strict=False)]


def _parts(obs: Tensor | dict[str, Tensor]) -> Iterable[Tensor]:
    return obs.values() if isinstance(obs, dict) else (obs,)


def _as_array(value: ArrayLike | Tensor) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
