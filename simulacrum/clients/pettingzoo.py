"""PettingZoo's `ParallelEnv`, for seats that act at once, and its `AECEnv`, for seats that take turns."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike

from simulacrum.clients import rendering
from simulacrum.clients.batch import ArrayObservation, Batch, first_info, row_of
from simulacrum.clients.options import refuse_reset_options
from simulacrum.clients.spaces import observation_spaces, seats_act_at_once, shared_observation_keys, space_of_seat
from simulacrum.rules.batched import BatchedEnv
from simulacrum.support.extras import optional

if TYPE_CHECKING:
    import pettingzoo
else:
    pettingzoo = optional("pettingzoo", "pettingzoo")

# PettingZoo's API tests pass this to see that `reset` has the argument. It asks for nothing, so nothing is lost.
_API_TEST_OPTIONS = {"options": 1}


class _MultiAgentEnv:
    """What both clients share: one instance of a game, with an agent in each seat."""

    _agent_prefix: str

    def __init__(self, rules: str | type[BatchedEnv], *, render_mode: str | None = None, **options: Any) -> None:
        self._batch = batch = Batch(rules, 1, delays_reset=True, render_mode=render_mode, **options)
        self.core = batch.env
        self.render_mode = render_mode
        self.metadata = {
            "name": self.core.name,
            "render_modes": list(rendering.MODES),
            "render_fps": batch.fps,
            "is_parallelizable": not batch.turn_based,
        }
        self.possible_agents = [f"{self._agent_prefix}_{seat}" for seat in range(self.core.seats)]
        self.agents: list[str] = []
        self.action_spaces: dict[str, Space] = {}
        self.observation_spaces: dict[str, Space] = {}
        self._sizes: dict[str, np.ndarray] = {}  # With a mask, how many choices each entry of an agent's action has.
        for seat, agent in enumerate(self.possible_agents):
            action_space, obs_space = self._spaces(seat)
            if batch.masked:
                actions = self.core.interface.actions
                sizes = np.reshape(actions.sizes, actions.shape)
                self._sizes[agent] = sizes if batch.turn_based else sizes[seat]
                obs_space = spaces.Dict({"observation": obs_space, "action_mask": _mask_space(self._sizes[agent])})
            self.action_spaces[agent] = action_space
            self.observation_spaces[agent] = obs_space

    def action_space(self, agent: str) -> Space:
        return self.action_spaces[agent]

    def observation_space(self, agent: str) -> Space:
        return self.observation_spaces[agent]

    def render(self) -> rendering.Rendering:
        return self._batch.render([0])[0]

    def close(self) -> None:
        self.core.close()

    def _spaces(self, seat: int) -> tuple[Space, Space]:
        """A seat's action space and observation space."""
        raise NotImplementedError

    def _reset(self, seed: int | None, options: object) -> ArrayObservation:
        if options != _API_TEST_OPTIONS:
            refuse_reset_options(options)
        return self._batch.reset(seed)

    def _with_mask(self, agent: str, obs: ArrayObservation, mask: np.ndarray | None) -> dict[str, Any]:
        """With no `mask`, the agent cannot move."""
        sizes = self._sizes[agent]
        mask = np.zeros(sizes.sum(), np.int8) if mask is None else mask
        return {"observation": obs, "action_mask": _by_entry(mask, sizes)}

    def _render_if_human(self) -> None:
        if self.render_mode == "human":
            self.render()

    def _check_playing(self) -> None:
        if not self.agents:
            raise RuntimeError("no game is in play: call reset()")


class PettingZooParallelEnv(_MultiAgentEnv, pettingzoo.ParallelEnv):
    """A PettingZoo env for rules whose rewards and actions lead with a seat axis. All agents finish together.

    Args:
        rules: A game's name, a `BatchedEnv` subclass, or "file.py:Class".
        render_mode: "rgb_array", "ansi", or "human", which draws in the terminal.
        options: `on_illegal`, which is "forfeit" or "raise"; `illegal_reward`, for a forfeit; and the keywords of
            `simulacrum.make`. The env that it gives is the attribute `core`.

    >>> env = PettingZooParallelEnv("bucket_brigade", backend="torch")
    >>> obs, infos = env.reset(seed=0)
    >>> actions = {agent: env.action_space(agent).sample() for agent in env.agents}
    >>> obs, rewards, terminations, truncations, infos = env.step(actions)
    """

    _agent_prefix = "agent"

    def reset(self, seed: int | None = None, options: object = None) -> tuple[dict[str, Any], dict[str, Any]]:
        obs = self._reset(seed, options)
        self.agents = list(self.possible_agents)
        self._render_if_human()
        return self._observations(obs), {agent: {} for agent in self.agents}

    def step(self, actions: Mapping[str, ArrayLike]) -> tuple[dict[str, Any], ...]:
        self._check_playing()
        batch = self._batch
        agents = self.possible_agents
        if actions.keys() != self.action_spaces.keys():
            raise ValueError(f"every agent acts in every step: {', '.join(agents)}; got {list(actions)}")
        batch.host.choose_one(np.array([actions[agent] for agent in agents]))
        obs, rewards, terminated, truncated, extras, _, finished = batch.step()
        if len(finished):
            self.agents = []
        self._render_if_human()
        info = first_info(extras)
        return (
            self._observations(obs),
            dict(zip(agents, rewards[0].tolist(), strict=True)),
            dict.fromkeys(agents, terminated.item()),
            dict.fromkeys(agents, truncated.item()),
            {agent: info.copy() for agent in agents},
        )

    def _spaces(self, seat: int) -> tuple[Space, Space]:
        game = self.core.interface
        if not seats_act_at_once(game):
            other = "PettingZooAECEnv" if self._batch.turn_based else "the Gymnasium client"
            raise ValueError(f"{self.core.name} has no seats that act at once: use {other}")
        self._shared_keys = shared_observation_keys(game)
        parts = {
            key: copy.deepcopy(space) if key in self._shared_keys else space_of_seat(space, seat)
            for key, space in zip(game.observation, observation_spaces(game), strict=True)
        }
        obs_space = parts[None] if None in parts else spaces.Dict([(str(key), part) for key, part in parts.items()])
        return space_of_seat(self._batch.action_space, seat), obs_space

    def _seen_by(self, seat: int, obs: ArrayObservation) -> ArrayObservation:
        """The seat's own slice of each part that has a seat axis, and a copy of each other part."""
        if isinstance(obs, dict):
            return {key: np.array(part) if key in self._shared_keys else part[seat] for key, part in obs.items()}
        return np.array(obs) if None in self._shared_keys else obs[seat]

    def _observations(self, obs: ArrayObservation) -> dict[str, ArrayObservation]:
        whole = row_of(obs, 0)
        by_agent = {agent: self._seen_by(seat, whole) for seat, agent in enumerate(self.possible_agents)}
        if self._batch.masked:
            mask = self._batch.situation()["action_mask"][0]
            start = 0
            for agent, sizes in self._sizes.items():
                end = start + sizes.sum()
                by_agent[agent] = self._with_mask(agent, by_agent[agent], mask[start:end] if self.agents else None)
                start = end
        return by_agent


class PettingZooAECEnv(_MultiAgentEnv, pettingzoo.AECEnv):
    """A PettingZoo env for rules with a `player_to_move`. It takes the arguments of `PettingZooParallelEnv`.

    The rules give only the mover's observation, which may hold secrets. So any other agent observes the last one that
    was its own, or zeros before its first turn.

    >>> env = PettingZooAECEnv("connect_four", backend="torch")
    >>> env.reset(seed=0)
    >>> obs, reward, terminated, truncated, info = env.last()
    >>> env.step(env.action_space(env.agent_selection).sample(obs["action_mask"]))
    """

    _agent_prefix = "player"

    def reset(self, seed: int | None = None, options: object = None) -> None:
        obs = self._reset(seed, options)
        agents = self.possible_agents
        self.agents = list(agents)
        self.rewards = dict.fromkeys(agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(agents, 0.0)
        self.terminations = dict.fromkeys(agents, False)
        self.truncations = dict.fromkeys(agents, False)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in agents}
        self._latest_obs: dict[str, ArrayObservation] = {}
        self._pass_turn(obs)

    def step(self, action: ArrayLike) -> None:
        self._check_playing()
        batch = self._batch
        agents = self.possible_agents
        mover = self.agent_selection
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

    def observe(self, agent: str) -> ArrayObservation:
        obs = self._latest_obs[agent] if agent in self._latest_obs else _blank(self._batch.observation_space)
        if not self._batch.masked:
            return obs
        moving = agent == self.agent_selection and self._batch.waiting is None
        return self._with_mask(agent, obs, self._mask if moving else None)

    def _spaces(self, seat: int) -> tuple[Space, Space]:
        if not self._batch.turn_based:
            other = "PettingZooParallelEnv" if seats_act_at_once(self.core.interface) else "the Gymnasium client"
            raise ValueError(f"{self.core.name} has no seats that take turns: use {other}")
        return copy.deepcopy((self._batch.action_space, self._batch.observation_space))

    def _pass_turn(self, obs: ArrayObservation) -> None:
        situation = first_info(self._batch.situation())
        self.agent_selection = self.possible_agents[situation["player"]]
        self._mask = situation.get("action_mask")
        self._latest_obs[self.agent_selection] = row_of(obs, 0)
        self._render_if_human()


def _mask_space(sizes: np.ndarray) -> Space:
    return spaces.Tuple(map(_mask_space, sizes)) if sizes.ndim else spaces.Box(0, 1, (int(sizes),), np.int8)


def _by_entry(mask: np.ndarray, sizes: np.ndarray) -> np.ndarray | tuple:
    """A flat mask as nested tuples, which is what `MultiDiscrete.sample` takes."""
    if not sizes.ndim:
        return mask
    ends = sizes.reshape(len(sizes), -1).sum(1).cumsum()
    return tuple(map(_by_entry, np.split(mask, ends[:-1]), sizes))


def _blank(space: Space) -> Any:
    """An observation that is as near to zeros as the space allows."""
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    zeros = np.zeros(space.shape or (), space.dtype)
    if isinstance(space, spaces.Box):
        return zeros.clip(space.low, space.high)
    return zeros + getattr(space, "start", 0)
