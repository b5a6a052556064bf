"""What the NumPy clients share: seeds, ends of episodes, illegal actions, and rewards for a single agent."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.clients import rendering
from simulacrum.clients.holding import copy_rows
from simulacrum.clients.host import Host
from simulacrum.clients.spaces import seats_act_at_once
from simulacrum.rules.batched import BatchedEnv
from simulacrum.runtime.factory import make
from simulacrum.support.arguments import real_number, whole_number

Seed = int | Sequence[int | None] | np.ndarray | None
Arrays = list[np.ndarray]
Columns = dict[str, np.ndarray]  # Each has a row for every instance.
ArrayObservation = np.ndarray | dict[str, np.ndarray]

_NOT_STARTED = "call reset() first: this env has not been started"


class _Forfeits(NamedTuple):
    """The rows that chose an illegal action."""

    rows: np.ndarray
    illegal: np.ndarray  # bool[len(rows), entries of one action]
    view: Arrays  # Of every row, before the move.


class Batch:
    """An env in NumPy, which can put off the auto-reset of finished rows.

    The env itself resets a finished row within the step. Without `delays_reset`, the row shows its new episode at once.
    With it, the row *waits*: it shows its final observation until the next reset or step. That call only reveals the
    episode which the env has already started, so a waiting row is neither reset again nor stepped.

    A *view* is the list of arrays that a reset gives: the observation's parts, and any legal mask and player.
    """

    def __init__(
        self,
        rules: str | type[BatchedEnv],
        num_envs: int,
        /,
        *,
        delays_reset: bool,
        render_mode: str | None = None,
        on_illegal: str = "forfeit",
        illegal_reward: float | None = None,
        **options: Any,
    ) -> None:
        if render_mode not in (None, *rendering.MODES):
            raise ValueError(f"render_mode must be None, {', '.join(rendering.MODES)}; got {render_mode!r}")
        if on_illegal not in ("forfeit", "raise"):
            raise ValueError(f"on_illegal must be forfeit or raise; got {on_illegal!r}")
        self.env = make(rules, num_envs, **options)
        self.n = self.env.num_envs
        self.host = Host(self.env)
        self.screen = None if render_mode is None else rendering.Screen(self.env, render_mode)
        self.waiting: np.ndarray | None = None  # The numbers of the waiting rows, if there are any.

        game = self.env.interface
        # Rules may declare spaces on their class, and two envs must not share a space's generator.
        self.action_space, self.observation_space = copy.deepcopy((game.actions.space, game.observation_space))
        self.masked = game.masked
        self.turn_based = "player" in game.situation
        self._positions = game.positions
        self._obs_keys = [key for key in game.observation if key is not None]  # Empty for a plain array.
        self._extra_names = game.extras
        has_info = bool(game.situation or game.extras)
        has_seats = bool(game.outputs[game.positions.reward].shape)
        # Whether `step_single` may be used.
        self.simple = not (self._obs_keys or has_info or has_seats or render_mode)

        self._delays_reset = delays_reset
        self._illegal_forfeits = on_illegal == "forfeit"
        self._illegal_reward = game.worst_return
        if illegal_reward is not None:
            self._illegal_reward = real_number(illegal_reward, "illegal_reward")
        self._neutral_action = game.actions.neutral.numpy()
        self._lowest_action = game.actions.low.numpy()
        if self.masked:
            # Adding an action to this gives its index in the flattened mask.
            sizes = np.array(game.actions.sizes)
            starts = np.arange(self.n)[:, None] * sizes.sum() + sizes.cumsum() - sizes
            self._mask_offsets = starts.reshape(self.host.actions.shape) - self._lowest_action

        # The latest view. The caller may have changed its observations, except in waiting rows.
        self._view: Arrays = []
        # What the latest step left.
        self._final_obs: Arrays = []
        self._final_player = self._mover = np.zeros(0, np.int64)
        self._forfeits: _Forfeits | None = None

    @property
    def started(self) -> bool:
        return bool(self._view)

    @property
    def fps(self) -> int:
        return self.screen.fps if self.screen else rendering.FPS

    def reset(self, seed: Seed = None, rows: np.ndarray | None = None) -> ArrayObservation:
        """Starts new episodes in all rows, or where bool[N] `rows` is true. Returns every row's observation.

        An int seeds the batch as `Env.reset` does. A list seeds each row as that int would seed a batch of one.
        """
        if seed is None and rows is None and self.waiting is not None and len(self.waiting) == self.n:
            self.waiting = None  # The usual end of a single env's episode, which takes no work.
            return self._observation(self._view[self._positions.obs])

        seeds, has_seed = self._env_seeds(seed)
        chosen = np.ones(self.n, bool) if rows is None else rows
        waiting = np.zeros(self.n, bool) if self.waiting is None else self._as_mask(self.waiting)
        if not self.started and not chosen.all():
            raise RuntimeError("the first reset must be of every row")
        seeded = chosen & has_seed
        if not seeded.all():
            unseeded = chosen & ~seeded & ~waiting
            self._view = self.host.reset(rows=unseeded if self.started else None)
        if seeded.any():
            self._view = self.host.reset(seeds, seeded)

        obs = self._view[self._positions.obs]
        still_waiting = (waiting & ~chosen).nonzero()[0]
        self.waiting = None
        if len(still_waiting):
            self.waiting = still_waiting
            obs = [part.copy() for part in obs]
            copy_rows(obs, self._final_obs, still_waiting)
        return self._observation(obs)

    def step(
        self,
    ) -> tuple[ArrayObservation, np.ndarray, np.ndarray, np.ndarray, Columns, ArrayObservation, np.ndarray]:
        """Plays `host.actions`, and returns `obs, reward, terminated, truncated, extras, final_obs, finished`.

        `finished` has the numbers of the rows whose episodes ended. A row that was waiting ignores its action, and
        gives its first observation, with zeros for the rest.
        """
        if not self._view:
            raise RuntimeError(_NOT_STARTED)
        positions = self._positions
        held = self.waiting
        if held is not None:
            self.host.actions[held] = self._valid_actions(held)
        if self.screen:
            self.screen.before_step(self.host.actions)
        if positions.player is not None:
            self._mover = self._view[positions.player]
        if positions.legal_mask is not None and self._illegal_forfeits:
            self._forfeits = self._find_forfeits(self._view[positions.legal_mask])

        if self._forfeits is not None:
            out = self._step_with_forfeits(self._forfeits, held)
        elif held is not None:
            out = self._step_without(held, restore_obs=False)
        else:
            out = self.host.step()

        self._view = out[positions.view]
        self._final_obs = out[positions.final_obs]
        reward = out[positions.reward]
        terminated = out[positions.terminated]
        truncated = out[positions.truncated]
        extras = dict(zip(self._extra_names, out[positions.extras], strict=True)) if self._extra_names else {}
        if self.turn_based:
            self._final_player = extras.pop("final_player")
        if self.masked:
            extras["illegal_action"] = np.zeros(self.n, bool)
            if self._forfeits is not None:
                extras["illegal_action"][self._forfeits.rows] = True

        finished = (terminated | truncated).nonzero()[0]
        final_obs = self._observation(self._final_obs) if self._obs_keys else self._final_obs[0]
        if self._delays_reset:
            self.waiting = finished if len(finished) else None
            obs = final_obs
        else:
            obs = self._observation(out[positions.obs])
        return obs, reward, terminated, truncated, extras, final_obs, finished

    def step_single(self) -> tuple[ArrayObservation, float, bool, bool, dict[str, Any]]:
        """Gymnasium's `step`, for a `simple` batch of one that is not waiting. It copies only what it must."""
        obs, reward, terminated_array, truncated_array, final_obs = self.host.step_without_copying()
        final_obs = final_obs.copy()
        terminated = terminated_array.item()
        truncated = truncated_array.item()
        if terminated or truncated:
            self._view = [obs.copy()]
            self._final_obs = [final_obs]
            self.waiting = np.zeros(1, np.int64)
        return final_obs[0], reward.item(), terminated, truncated, {}

    def single_agent_reward(self, rewards: np.ndarray, extras: Columns) -> np.ndarray:
        """The mover's reward, or the mean over seats that act at once. It puts all seats' `rewards` into `extras`."""
        extras["rewards"] = rewards
        by_seat = rewards.reshape(self.n, -1)
        if self.turn_based:
            return by_seat[np.arange(self.n), self._mover]
        reward = by_seat.sum(1) / by_seat.shape[1]
        if self._forfeits is not None:
            reward[self._forfeits.rows] = self._illegal_reward
        return reward

    def situation(self, finished: np.ndarray | None = None) -> Columns:
        """The "action_mask" and the "player". In waiting or `finished` rows, they go with the final observation.

        The env keeps no final mask, so that one allows everything.
        """
        positions = self._positions
        ended = self.waiting if finished is None else finished
        columns = {}
        if positions.legal_mask is not None:
            # Gymnasium's `Space.sample` takes a mask of no other dtype.
            columns["action_mask"] = self._view[positions.legal_mask].astype(np.int8)
            if ended is not None:
                columns["action_mask"][ended] = 1
        if positions.player is not None:
            columns["player"] = self._view[positions.player].copy()
            if ended is not None:
                columns["player"][ended] = self._final_player[ended]
        return columns

    def action_masks(self) -> np.ndarray:
        """bool[N, choices]."""
        sizes = self.env.interface.actions.sizes
        if not sizes:
            raise TypeError(f"{self.env.name} has continuous actions, so it has no mask")
        if not self.started:
            raise RuntimeError(_NOT_STARTED)
        return self.situation()["action_mask"].view(bool) if self.masked else np.ones((self.n, sum(sizes)), bool)

    def render(self, rows: Sequence[int]) -> list[rendering.Rendering]:
        """Each row in the render mode. A terminal has room for only the first of them."""
        frames: list[rendering.Rendering] = [None] * len(rows)
        if self.screen is None:
            return frames
        obs = self.host.view()[self._positions.obs]
        for at, row in enumerate(rows[:1] if self.screen.mode == "human" else rows):
            finished = self.waiting is not None and row in self.waiting
            frames[at] = self.screen.frame(row, self._final_obs if finished else obs, finished)
        return frames

    def _observation(self, parts: Arrays) -> ArrayObservation:
        return dict(zip(self._obs_keys, parts, strict=True)) if self._obs_keys else parts[0]

    def _env_seeds(self, seed: Any) -> tuple[int | Tensor | None, bool | np.ndarray]:
        """The seed as `Env.reset` takes it, and which rows have one."""
        if seed is None:
            return None, False
        if np.ndim(seed) == 0:
            return _low_64_bits(seed), True
        if len(seed) != self.n:
            raise ValueError(f"a list of seeds must have one for each of the {self.n} rows, got {len(seed)}")
        words = np.array([0 if one is None else _low_64_bits(one) for one in seed], np.uint64).view(np.int64)
        seeds = rng.instance_seed_torch(torch.from_numpy(words), torch.tensor(0, device="cpu"))  # type: ignore[arg-type]
        return seeds, np.array([one is not None for one in seed])

    def _valid_actions(self, rows: np.ndarray) -> np.ndarray:
        """Actions that the env accepts, for rows whose step will be undone."""
        if self._positions.legal_mask is None:
            return self._neutral_action
        mask = self._view[self._positions.legal_mask][rows]
        if not self._neutral_action.ndim:  # Ten times quicker than the general way.
            return mask.argmax(1) + self._lowest_action
        return self.env.interface.actions.valid_actions(len(rows), torch.from_numpy(mask)).numpy()

    def _find_forfeits(self, mask: np.ndarray) -> _Forfeits | None:
        legal = mask.take(self._mask_offsets + self.host.actions, mode="clip")
        if np.count_nonzero(legal) == legal.size:
            return None
        self.host.check_actions()  # An action outside its space is the caller's bug, and no forfeit.
        illegal = ~legal.reshape(self.n, -1)
        rows = illegal.any(1).nonzero()[0]
        return _Forfeits(rows, illegal[rows], self.host.view())

    def _step_without(self, held: np.ndarray, restore_obs: bool) -> Arrays:
        """Steps all rows, and undoes that in the `held` ones, which must have valid actions.

        Their final observation is the one from before the step, and with `restore_obs`, so is their observation.
        """
        host = self.host
        if self.env.savable:
            before = self._view
            saved = host.holder.take(held)
            out = host.step()
            host.holder.put_back(saved, held)
        else:  # The step cannot be undone, so those rows start yet another episode.
            out = host.step()
            before = host.reset(rows=self._as_mask(held))
        positions = self._positions
        restored = positions.view if restore_obs else positions.situation
        copy_rows(out[positions.final_obs] + out[restored], before[positions.obs] + before[restored], held)
        for result in out[positions.transition]:
            result[held] = 0
        return out

    def _step_with_forfeits(self, forfeits: _Forfeits, held: np.ndarray | None) -> Arrays:
        """The forfeiting rows' episodes end with no move played, and their next ones sit this step out."""
        rows = forfeits.rows
        if self.screen:
            self.screen.before_forfeit(rows)
        self._view = self.host.reset(rows=self._as_mask(rows))
        self.host.actions[rows] = self._valid_actions(rows)
        out = self._step_without(rows if held is None else np.concatenate([held, rows]), restore_obs=True)

        positions = self._positions
        game = self.env.interface
        copy_rows(out[positions.final_obs], forfeits.view[positions.obs], rows)
        out[positions.terminated][rows] = True
        reward = out[positions.reward]
        if self.turn_based:
            final_player = out[positions.extras][self._extra_names.index("final_player")]
            final_player[rows] = self._mover[rows]
            reward[rows, self._mover[rows]] = self._illegal_reward
        elif seats_act_at_once(game):
            offenders = forfeits.illegal.reshape(len(rows), game.seats, -1).any(2)
            reward[rows] = np.where(offenders, self._illegal_reward, 0)
        else:
            reward[rows] = self._illegal_reward
        return out

    def _as_mask(self, rows: np.ndarray) -> np.ndarray:
        mask = np.zeros(self.n, bool)
        mask[rows] = True
        return mask


def row_of(obs: ArrayObservation, row: int) -> ArrayObservation:
    """One row of an observation. A row with no axes is a NumPy scalar."""
    if isinstance(obs, dict):
        return {key: part[row] for key, part in obs.items()}
    return obs[row]


def first_info(columns: Columns) -> dict[str, Any]:
    """Row 0 of each column, with Python numbers for scalars."""
    return {name: column.item(0) if column.ndim == 1 else column[0] for name, column in columns.items()}


def _low_64_bits(seed: object) -> int:
    """Gymnasium's seeds may be of any size: those that it picks itself have 128 bits."""
    return whole_number(seed, "seed", -(2**63), 2**1024) % 2**64
