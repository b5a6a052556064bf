"""What the NumPy clients share: seeds, ends of episodes, illegal actions, and rewards for a single agent."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from simulacrum import rng
from simulacrum.clients import rendering
from simulacrum.clients.holding import copy_rows
from simulacrum.clients.host import Host
from simulacrum.clients.spaces import seats_act_at_once
from simulacrum.contract.outputs import as_observation
from simulacrum.runtime.factory import make
from simulacrum.support.arguments import real_number, whole_number

Seed = int | Sequence[int | None] | np.ndarray | None
Arrays = list[np.ndarray]


class Forfeits(NamedTuple):
    rows: np.ndarray
    entries: np.ndarray  # bool[rows, values in one action], true for each illegal one
    view: Arrays  # Every row's, before the move.


class Batch:
    """An env whose finished rows show their next episode at once, or if `waits`, only after a reset or a further step.

    The env has by then started that episode itself, so a waiting row is neither reset again nor stepped.
    """

    def __init__(
        self,
        rules: Any,
        num_envs: int,
        waits: bool,
        /,
        *,
        render_mode: str | None = None,
        on_illegal: str = "forfeit",
        illegal_reward: float | None = None,
        **options: Any,
    ) -> None:
        if render_mode not in (None, *rendering.MODES):
            raise ValueError(f"render_mode must be None, {', '.join(rendering.MODES)}; got {render_mode!r}")
        if on_illegal not in ("forfeit", "raise"):
            raise ValueError(f"on_illegal must be forfeit or raise; got {on_illegal!r}")
        self.env = env = make(rules, num_envs, **options)
        self.host, self.n, game = Host(env), env.num_envs, env.interface
        self.screen = None if render_mode is None else rendering.Screen(env, render_mode)
        # Rules may declare spaces on their class, and two envs must not share a space's generator.
        self.action_space, self.observation_space = copy.deepcopy((game.actions.space, game.observation_space))
        self.masked, self.turns = game.masked, "player" in game.situation
        self.simple = (
            None in game.observation and len(game.outputs) == 5 and not (game.transition[0].shape or render_mode)
        )
        self.waiting: np.ndarray | None = None  # Row numbers, if there are any.

        self._waits, self._raises = waits, on_illegal == "raise"
        self._illegal_reward = (
            game.worst_return if illegal_reward is None else real_number(illegal_reward, "illegal_reward")
        )
        self._parts, self._seen, self._plain = len(game.observation), len(game.view), None in game.observation
        self._extras, self._neutral = game.extras, game.actions.neutral.numpy()
        self._view: Arrays = []  # Its observations are ours only in waiting rows. The situation always is.
        self._final_obs: Arrays = []
        self._final_player = self._mover = np.zeros(0, np.int64)
        self._forfeits: Forfeits | None = None
        if self.masked:  # Where each row's action 0 lies in the flattened mask.
            sizes, low = np.array(game.actions.sizes), game.actions.low.numpy()
            firsts = np.arange(self.n)[:, None] * sizes.sum() + sizes.cumsum() - sizes
            self._mask_places = firsts.reshape(self.host.actions.shape) - low

    @property
    def started(self) -> bool:
        return bool(self._view)

    def reset(self, seed: Seed = None, rows: np.ndarray | None = None) -> Any:
        """Every row's observation, after new episodes in all of them or where bool[N] `rows` is true.

        An int seeds the batch as `Env.reset` does. A list seeds each row as that int would seed a batch of one.
        """
        seeds, seeded = self._seeds(seed)
        if rows is None and self.waiting is not None and len(self.waiting) == self.n and seeds is None:
            self.waiting = None  # The usual end of a single env's episode, which takes no work.
            return self._observation(self._view)
        chosen, waiting = np.ones(self.n, bool) if rows is None else rows, np.zeros(self.n, bool)
        if self.waiting is not None:
            waiting[self.waiting] = True
        if not self.started and not chosen.all():
            raise RuntimeError("the first reset must be of every row")
        seeded = chosen & seeded
        if not seeded.all():
            self._view = self.host.reset(None, chosen & ~seeded & ~waiting if self.started else None)
        if seeded.any():
            self._view = self.host.reset(seeds, seeded)

        left = (waiting & ~chosen).nonzero()[0]
        self.waiting, obs = left if len(left) else None, self._view
        if len(left):
            obs = [part.copy() for part in obs[: self._parts]]
            copy_rows(obs, self._final_obs, left)
        return self._observation(obs)

    def step(self) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray], Any, np.ndarray]:
        """Play what `host` has chosen.

        Returns the observation, reward, both flags, the extras, the final observation, and the finished rows' numbers.
        A row that was waiting ignores its action, and gives its first observation, with zeros for the rest.
        """
        if not self._view:
            raise RuntimeError("call reset() first: this env has not been started")
        host, held, parts, seen = self.host, self.waiting, self._parts, self._seen
        if held is not None:
            host.actions[held] = self._harmless(held)
        if self.screen:
            self.screen.before_step(host.actions)
        if self.turns:
            self._mover = self._view[-1]
        forfeits = self._forfeits = self._find_forfeits() if self.masked and not self._raises else None
        if forfeits is None:
            out = host.step() if held is None else self._step_without(held, not self._waits)
        else:
            out = self._step_with_forfeits(forfeits, held)

        self._view, self._final_obs = out[:seen], out[-parts:]
        reward, terminated, truncated = out[seen : seen + 3]
        extras = dict(zip(self._extras, out[seen + 3 :], strict=False)) if self._extras else {}
        if self.turns:
            self._final_player = extras.pop("final_player")
        if self.masked:
            extras["illegal_action"] = np.zeros(self.n, bool)
            if forfeits:
                extras["illegal_action"][forfeits.rows] = True
        finished = (terminated | truncated).nonzero()[0]
        final_obs = out[-1] if self._plain else self._observation(self._final_obs)
        if not self._waits:
            return self._observation(out), reward, terminated, truncated, extras, final_obs, finished
        self.waiting = finished if len(finished) else None
        return final_obs, reward, terminated, truncated, extras, final_obs, finished

    def step_alone(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """`step` for a `simple` batch of one that is not waiting, which copies only what it must."""
        obs, reward, terminated, truncated, final_obs = self.host.step_borrowing()
        final_obs, ended, cut_off = final_obs.copy(), terminated.item(), truncated.item()
        if ended or cut_off:
            self._view, self._final_obs, self.waiting = [obs.copy()], [final_obs], np.zeros(1, np.int64)
        return final_obs[0], reward.item(), ended, cut_off, {}

    def for_one_agent(self, rewards: np.ndarray, extras: dict[str, np.ndarray]) -> np.ndarray:
        """The mover's reward, or the mean over seats that act at once. All of them move into `extras`."""
        extras["rewards"], by_seat = rewards, rewards.reshape(self.n, -1)
        if self.turns:
            return by_seat[np.arange(self.n), self._mover]
        reward = by_seat.sum(1) / by_seat.shape[1]
        if self._forfeits:
            reward[self._forfeits.rows] = self._illegal_reward
        return reward

    def situation(self, finished: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The mask and the player. For waiting or `finished` rows they go with the final observation.

        The env keeps no final mask, so that one allows everything.
        """
        found, ended = {}, self.waiting if finished is None else finished
        if self.masked:
            found["action_mask"] = self._view[self._parts].astype(np.int8)  # The only dtype that `sample` takes.
            if ended is not None:
                found["action_mask"][ended] = 1
        if self.turns:
            found["player"] = self._view[-1].copy()
            if ended is not None:
                found["player"][ended] = self._final_player[ended]
        return found

    def action_masks(self) -> np.ndarray:
        """bool[N, choices]."""
        sizes = self.env.interface.actions.sizes
        if not sizes:
            raise TypeError(f"{self.env.name} has continuous actions, so it has no mask")
        if not self.started:
            raise RuntimeError("call reset() first: this env has not been started")
        return self.situation()["action_mask"].view(bool) if self.masked else np.ones((self.n, sum(sizes)), bool)

    def frames(self, rows: Sequence[int]) -> list[Any]:
        """In the render mode. A terminal has room for only the first of the rows."""
        if self.screen is None:
            return [None] * len(rows)
        view, waiting = self.host.view()[: self._parts], () if self.waiting is None else self.waiting
        shown = rows[:1] if self.screen.mode == "human" else rows
        frames = [self.screen.frame(row, self._final_obs if row in waiting else view, row in waiting) for row in shown]
        return frames + [None] * (len(rows) - len(shown))

    def _observation(self, arrays: Any) -> Any:
        return arrays[0] if self._plain else as_observation(self.env.interface, arrays[: self._parts])

    def _seeds(self, seed: Any) -> tuple[Any, Any]:
        """What `Env.reset` takes, and which rows it is for."""
        if seed is None:
            return None, False
        if np.ndim(seed) == 0:
            return _word(seed), True
        if len(seed) != self.n:
            raise ValueError(f"a list of seeds must have one for each of the {self.n} rows, got {len(seed)}")
        words = np.array([0 if one is None else _word(one) for one in seed], np.uint64).view(np.int64)
        seeds = rng.instance_seed_torch(torch.from_numpy(words), torch.tensor(0, device="cpu"))  # type: ignore[arg-type]
        return seeds, np.array([one is not None for one in seed])

    def _harmless(self, rows: np.ndarray) -> np.ndarray:
        if not self.masked:
            return self._neutral
        mask = self._view[self._parts][rows]
        if not self._neutral.ndim:  # Ten times quicker than the general way.
            return mask.argmax(1) + self.action_space.start  # type: ignore[attr-defined]
        return self.env.interface.actions.harmless(len(rows), torch.from_numpy(mask)).numpy()

    def _find_forfeits(self) -> Forfeits | None:
        legal = self._view[self._parts].take(self._mask_places + self.host.actions, mode="clip")
        if np.count_nonzero(legal) == legal.size:
            return None
        self.host.check_actions()  # An action outside its space is a bug, and no move at all.
        entries = ~legal.reshape(self.n, -1)
        rows = entries.any(1).nonzero()[0]
        return Forfeits(rows, entries[rows], self.host.view())

    def _step_without(self, held: np.ndarray, whole_view: bool) -> Arrays:
        """The held rows must have good actions. Without `whole_view` they show only in the final observation."""
        host, parts, seen, before = self.host, self._parts, self._seen, self._view
        if self.env.savable:
            taken = host.holder.take(held)
            out = host.step()
            host.holder.put_back(taken, held)
        else:  # The best that can be done is to start yet another episode.
            out = host.step()
            before = host.reset(rows=self._as_mask(held))
        first = 0 if whole_view else parts
        copy_rows(out[-parts:] + out[first:seen], before[:parts] + before[first:], held)
        for result in out[seen:-parts]:
            result[held] = 0
        return out

    def _step_with_forfeits(self, forfeits: Forfeits, held: np.ndarray | None) -> Arrays:
        """Their episodes end with no move played, and their next ones sit this step out."""
        rows, parts, game = forfeits.rows, self._parts, self.env.interface
        if self.screen:
            self.screen.before_forfeit(rows)
        self._view = self.host.reset(rows=self._as_mask(rows))
        self.host.actions[rows] = self._harmless(rows)
        out = self._step_without(rows if held is None else np.concatenate([held, rows]), True)

        copy_rows(out[-parts:], forfeits.view, rows)
        reward, terminated = out[self._seen : self._seen + 2]
        terminated[rows] = True
        if self.turns:
            out[-parts - 1][rows] = self._mover[rows]
            reward[rows, self._mover[rows]] = self._illegal_reward
        elif seats_act_at_once(game):
            reward[rows] = np.where(forfeits.entries.reshape(len(rows), game.seats, -1).any(2), self._illegal_reward, 0)
        else:
            reward[rows] = self._illegal_reward
        return out

    def _as_mask(self, rows: np.ndarray) -> np.ndarray:
        mask = np.zeros(self.n, bool)
        mask[rows] = True
        return mask


def row_of(value: Any, row: int) -> Any:
    """One row of an observation. A row with no axes is a NumPy scalar."""
    return {key: part[row] for key, part in value.items()} if type(value) is dict else value[row]


def first_info(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    """Row 0 of each, with Python numbers for scalars."""
    return {name: column.item(0) if column.ndim == 1 else column[0] for name, column in columns.items()}


def _word(seed: Any) -> int:
    """Gymnasium's seeds may be of any size: those that it picks itself have 128 bits."""
    return whole_number(seed, "seed", -(2**63), 2**1024) % 2**64
