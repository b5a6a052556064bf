"""PettingZoo's `ParallelEnv`, for seats that act at once, and its `AECEnv`, for seats that take turns."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces

from simulacrum.clients import rendering
from simulacrum.clients.batch import Batch, first_info, row_of
from simulacrum.clients.spaces import observation_spaces, seats_act_at_once, seen_by_all, space_of_seat
from simulacrum.support.extras import optional

if TYPE_CHECKING:
    import pettingzoo
else:
    pettingzoo = optional("pettingzoo", "pettingzoo")


class _Table:
    """One instance with an agent in each seat. Keywords go to `simulacrum.make`, and `core` is what that gives."""

    _prefix: str

    def __init__(self, rules: Any, *, render_mode: str | None = None, **options: Any) -> None:
        self._batch = batch = Batch(rules, 1, True, render_mode=render_mode, **options)
        self.core, self.render_mode = batch.env, render_mode
        self.metadata = {
            "name": self.core.name,
            "render_modes": list(rendering.MODES),
            "render_fps": batch.screen.fps if batch.screen else rendering.FPS,
            "is_parallelizable": not batch.turns,
        }
        self.possible_agents = [f"{self._prefix}_{seat}" for seat in range(self.core.seats)]
        self.agents: list[str] = []
        self.action_spaces: dict[str, Any] = {}
        self.observation_spaces: dict[str, Any] = {}
        self._sizes: dict[str, np.ndarray] = {}  # With a mask, the choices in each entry of an agent's action.
        for seat, agent in enumerate(self.possible_agents):
            actions, obs = self._spaces(seat)
            if batch.masked:
                sizes = np.reshape(self.core.interface.actions.sizes, batch.host.actions.shape[1:])
                self._sizes[agent] = sizes if batch.turns else sizes[seat]
                obs = spaces.Dict({"observation": obs, "action_mask": _mask_space(self._sizes[agent])})
            self.action_spaces[agent], self.observation_spaces[agent] = actions, obs

    def action_space(self, agent: str) -> Space:
        return self.action_spaces[agent]

    def observation_space(self, agent: str) -> Space:
        return self.observation_spaces[agent]

    def render(self) -> Any:
        return self._batch.frames([0])[0]

    def close(self) -> None:
        self.core.close()

    def _spaces(self, seat: int) -> tuple[Space, Space]:
        raise NotImplementedError

    def _masked(self, agent: str, obs: Any, mask: np.ndarray | None) -> dict[str, Any]:
        """With no `mask`, the agent cannot move."""
        sizes = self._sizes[agent]
        mask = np.zeros(sizes.sum(), np.int8) if mask is None else mask
        return {"observation": obs, "action_mask": _by_entry(mask, sizes)}

    def _changed(self) -> None:
        if self.render_mode == "human":
            self.render()

    def _check_playing(self) -> None:
        if not self.agents:
            raise RuntimeError("no game is in play: call reset()")


class PettingZooParallelEnv(_Table, pettingzoo.ParallelEnv):
    """For rules whose rewards and actions lead with a seat axis. All agents finish together."""

    _prefix = "agent"

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        obs = self._batch.reset(seed)
        self.agents = list(self.possible_agents)
        self._changed()
        return self._observations(obs), {agent: {} for agent in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        self._check_playing()
        batch, agents = self._batch, self.possible_agents
        if actions.keys() != self.action_spaces.keys():
            raise ValueError(f"every agent acts in every step: {', '.join(agents)}; got {list(actions)}")
        batch.host.choose_one(np.array([actions[agent] for agent in agents]))
        obs, rewards, terminated, truncated, extras, _, finished = batch.step()
        if len(finished):
            self.agents = []
        self._changed()
        info = first_info(extras)
        return (
            self._observations(obs),
            dict(zip(agents, rewards[0].tolist(), strict=True)),
            dict.fromkeys(agents, terminated.item()),
            dict.fromkeys(agents, truncated.item()),
            {agent: info.copy() for agent in agents},
        )

    def _spaces(self, seat: int) -> tuple[Space, Space]:
        batch = self._batch
        if not seats_act_at_once(self.core.interface):
            other = "PettingZooAECEnv" if batch.turns else "the Gymnasium client"
            raise ValueError(f"{self.core.name} has no seats that act at once: use {other}")
        game = self.core.interface
        self._common = seen_by_all(game)
        parts = {
            key: copy.deepcopy(space) if key in self._common else space_of_seat(space, seat)
            for key, space in zip(game.observation, observation_spaces(game), strict=True)
        }
        obs = parts[None] if None in parts else spaces.Dict([(str(key), part) for key, part in parts.items()])
        return space_of_seat(batch.action_space, seat), obs

    def _seen_by(self, seat: int, part: Any, key: str | None = None) -> Any:
        if type(part) is dict:
            return {key: self._seen_by(seat, value, key) for key, value in part.items()}
        return np.array(part) if key in self._common else part[seat]

    def _observations(self, obs: Any) -> dict[str, Any]:
        whole = row_of(obs, 0)
        by_agent = {agent: self._seen_by(seat, whole) for seat, agent in enumerate(self.possible_agents)}
        if self._batch.masked:
            mask, start = self._batch.situation()["action_mask"][0], 0
            for agent, sizes in self._sizes.items():
                own = mask[start : (start := start + sizes.sum())]
                by_agent[agent] = self._masked(agent, by_agent[agent], own if self.agents else None)
        return by_agent


class PettingZooAECEnv(_Table, pettingzoo.AECEnv):
    """For rules with a `player_to_move`.

    They show only the mover's view, which may hold secrets. So another agent observes the last view that was its own,
    or zeros before its first turn.
    """

    _prefix = "player"

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        obs, agents = self._batch.reset(seed), self.possible_agents
        self.agents = list(agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(agents, 0.0), dict.fromkeys(agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(agents, False), dict.fromkeys(agents, False)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in agents}
        self._views: dict[str, Any] = {}
        self._pass_turn(obs)

    def step(self, action: Any) -> None:
        self._check_playing()
        batch, agents, mover = self._batch, self.possible_agents, self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        batch.host.choose_one(action)
        obs, rewards, terminated, truncated, extras, _, finished = batch.step()
        self.rewards = dict(zip(agents, rewards[0].tolist(), strict=True))
        self._cumulative_rewards[mover] = 0.0
        self._accumulate_rewards()
        info = first_info(extras)
        self.infos = {agent: info.copy() for agent in agents}
        if len(finished):
            self.terminations = dict.fromkeys(agents, terminated.item())
            self.truncations = dict.fromkeys(agents, truncated.item())
        self._pass_turn(obs)

    def observe(self, agent: str) -> Any:
        obs = self._views[agent] if agent in self._views else _blank(self._batch.observation_space)
        if not self._batch.masked:
            return obs
        moving = agent == self.agent_selection and self._batch.waiting is None
        return self._masked(agent, obs, self._mask if moving else None)

    def _spaces(self, seat: int) -> tuple[Space, Space]:
        if not self._batch.turns:
            other = "PettingZooParallelEnv" if seats_act_at_once(self.core.interface) else "the Gymnasium client"
            raise ValueError(f"{self.core.name} has no seats that take turns: use {other}")
        return copy.deepcopy((self._batch.action_space, self._batch.observation_space))

    def _pass_turn(self, obs: Any) -> None:
        situation = first_info(self._batch.situation())
        self.agent_selection, self._mask = self.possible_agents[situation["player"]], situation.get("action_mask")
        self._views[self.agent_selection] = row_of(obs, 0)
        self._changed()


def _mask_space(sizes: np.ndarray) -> Space:
    return spaces.Tuple(map(_mask_space, sizes)) if sizes.ndim else spaces.Box(0, 1, (int(sizes),), np.int8)


def _by_entry(mask: np.ndarray, sizes: np.ndarray) -> Any:
    """As nested tuples, which is what `MultiDiscrete.sample` takes."""
    if not sizes.ndim:
        return mask
    ends = sizes.reshape(len(sizes), -1).sum(1).cumsum()
    return tuple(map(_by_entry, np.split(mask, ends[:-1]), sizes))


def _blank(space: Any) -> Any:
    """As near to zeros as the space allows."""
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    zeros = np.zeros(space.shape, space.dtype)
    return zeros.clip(space.low, space.high) if isinstance(space, spaces.Box) else zeros + getattr(space, "start", 0)
