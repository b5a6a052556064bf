"""The game itself."""

import dataclasses
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum import math, rng
from simulacrum.envs.bucket_brigade import picture, players
from simulacrum.envs.bucket_brigade.players import BURNING, RUINED, SAFE
from simulacrum.envs.bucket_brigade.scenarios import Parameters, parameters
from simulacrum.envs.subclassing import fix_attributes, respect_class_attributes
from simulacrum.math.primitives import top_bits
from simulacrum.rules.batched import BatchedEnv, invariant
from simulacrum.rules.canvas import Canvas
from simulacrum.support.arguments import flag

FIELDS = ("houses", "progress", "night", "last_actions", "round1", "phase")


class Slot(IntEnum):
    RESET = 0
    FIRE = 1
    SPREAD = 2


def _power(q: np.float32, w: int) -> np.float32:
    result = np.float32(1)
    for bit in range(w.bit_length()):
        if w >> bit & 1:
            result = result * q
        q = q * q
    return result


class BucketBrigade(BatchedEnv):
    max_steps = 1000
    pure_players = True

    def __init__(
        self, n: int, *, scenario: str = "default", num_agents: int = 4, single_agent: bool = False, **overrides: Any
    ) -> None:
        super().__init__(
            n, **{name: overrides.pop(name) for name in ("debug", "failures_dir", "device") if name in overrides}
        )
        self.p = p = parameters(scenario, num_agents, **overrides)
        for name, value in {"scenario": scenario, **vars(p)}.items():
            setattr(self, name, value)  # The rules read `p`. These make a subclass's change an error.
        self.single_agent = flag(single_agent, "single_agent")
        self.two_phase = p.commitment_mode == "two_phase"
        self.continuous = p.extinguish_mode == "continuous"
        self.size = p.num_houses
        agents = p.num_agents
        self.simultaneous_agents = 1 if single_agent else agents
        self.action_fields = ("house", "mode", "signal")
        self.action_space = (
            spaces.Discrete(4 * self.size)
            if single_agent
            else spaces.MultiDiscrete(np.tile([self.size, 2, 2], (agents, 1)))
        )

        floats = partial(torch.tensor, dtype=torch.float32, device=self.device)
        self.ring = torch.arange(self.size, device=self.device)
        self.homes = self.t.new_tensor(p.agent_home_positions or [i % self.size for i in range(agents)])
        house_rewards = [
            p.reward_own_house_survives,
            p.reward_other_house_survives,
            p.penalty_own_house_burns,
            p.penalty_other_house_burns,
        ]
        save_own, save_other, ruin_own, ruin_other = (floats(x[:agents])[:, None] for x in house_rewards)
        owns = self.ring % agents == torch.arange(agents, device=self.device)[:, None]
        self.for_save = torch.where(owns, save_own, save_other)
        self.for_ruin = 0 - torch.where(owns, ruin_own, ruin_other)
        with np.errstate(under="ignore"):
            failure = 1 - np.float32(p.prob_solo_agent_extinguishes_fire)
            self.chance_by_workers = floats([float(1 - _power(failure, w)) for w in range(agents + 1)])
        self.identity = floats(list(range(agents))) / max(agents - 1, 1)
        self.scenario_info = floats(
            [
                p.prob_fire_spreads_to_neighbor,
                p.prob_solo_agent_extinguishes_fire,
                p.team_reward_house_survives,
                p.team_penalty_house_burns,
                p.cost_to_work_one_night,
                p.prob_house_catches_fire,
                p.min_nights,
                agents,
                *(float(math.sum(np.array(x, np.float32)) / np.float32(len(x))) for x in house_rewards),
            ]
        )

        self.observation_space = self._observation_space()

        self.houses = self.t.new_zeros((n, self.size))
        self.progress = self.t.new_zeros((n, self.size), dtype=torch.float32)
        self.last_actions = self.t.new_zeros((n, agents, 3))
        self.round1 = self.t.new_zeros((n, agents))
        self.night = self.t.new_zeros(n)
        self.phase = self.t.new_zeros(n)
        respect_class_attributes(self, BucketBrigade)

    def _observation_space(self) -> spaces.Box:
        agents = self.p.num_agents
        last_house = self.size - 1
        high: list[float] = [1]  # The agent's identity.
        high += [RUINED] * self.size
        high += [1] * agents  # Signals.
        high += [last_house] * agents  # Locations.
        high += [last_house, 1, 1] * agents  # Last actions.
        high += [1] * agents  # First-round signals.
        low = [0.0] * len(high)
        low += [-np.inf] * len(self.scenario_info)
        high += [np.inf] * len(self.scenario_info)
        if self.two_phase:
            low.append(0)
            high.append(1)
        if self.single_agent:
            return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))
        return spaces.Box(np.array([low] * agents, np.float32), np.array([high] * agents, np.float32))

    def draws(self, slot: Slot) -> tuple[Tensor, Tensor]:
        """The high and the low draw for each house."""
        steps = self.ring if slot == Slot.RESET else self.night[:, None] * self.size + self.ring
        bits = rng.draw_bits_torch(self.keys[:, None], steps, slot)
        return top_bits(bits, 24).float() * 2.0**-24, ((bits >> 16) & (2**24 - 1)).float() * 2.0**-24

    def _reset_instances(self, mask: Tensor) -> None:
        fresh = {"houses": (self.draws(Slot.RESET)[0] < self.p.prob_house_catches_fire).long()}
        self._replace(mask, {name: fresh.get(name, 0) for name in FIELDS})

    def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        if self.single_agent:
            own = torch.stack([actions // 4, actions // 2 % 2, actions % 2], -1)
            actions = own[:, None].expand_as(self.last_actions)
        after, reward, done = self._night(*actions.unbind(-1))
        acting = self.phase == 1 if self.two_phase else torch.ones_like(done)
        self._replace(acting, after)
        if self.two_phase:
            self._replace(~acting, {"round1": actions[..., 2]})
            self.phase = (~acting).long()
        reward = torch.where(acting[:, None], reward, 0.0)
        return reward[:, 0] if self.single_agent else reward, done & acting

    def _night(self, target: Tensor, mode: Tensor, signal: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        p = self.p
        old = self.houses
        progress = self.progress
        if p.action_validity_mode == "adjacent_only":
            target = torch.where(self._from_home(target) > 1, self.homes, target)
        at_house = torch.where(mode == 1, target, -1)[..., None] == self.ring
        workers = at_house.sum(1)

        ignite, extinguish = self.draws(Slot.FIRE)
        burning = old == BURNING
        if self.continuous:
            fought = burning & (workers > 0)
            progress = torch.where(fought, progress + workers.float() * p.suppression_per_worker, progress)
            out = fought & (progress >= 1)
            new = torch.where(out, SAFE, old)
            progress = torch.where(out, 0.0, progress)
            down, up = ((new == BURNING) & (draw < p.prob_fire_spreads_to_neighbor) for draw in self.draws(Slot.SPREAD))
            lit = down.roll(-1, 1) | up.roll(1, 1) | (ignite < p.prob_house_catches_fire)
        else:  # No fire outlasts the fight, so none spreads.
            new = torch.where(burning, torch.where(extinguish < self.chance_by_workers[workers], SAFE, RUINED), old)
            lit = ignite < p.prob_house_catches_fire
        new = torch.where((new == SAFE) & lit, BURNING, new)
        done = (self.night >= p.min_nights) & ((new == SAFE).all(1) | (new == RUINED).all(1))

        after = {"houses": new, "progress": progress, "night": self.night + 1}
        after["last_actions"] = torch.stack([target, mode, signal], -1)
        return after, self._rewards(old, new, target, mode == 1, at_house, done), done

    def _rewards(
        self, old: Tensor, new: Tensor, target: Tensor, works: Tensor, at_house: Tensor, done: Tensor
    ) -> Tensor:
        """A term that is switched off would add a zero, and is left out."""
        p = self.p
        travel = (
            p.distance_cost_alpha * self._from_home(target).float()
            if p.distance_cost_alpha
            else target.new_zeros((), dtype=torch.float32)
        )
        effort = torch.where(works, 0 - (p.cost_to_work_one_night + travel), p.reward_rest)
        saved = (old == BURNING) & (new == SAFE)
        kept = (old == SAFE) & (new == SAFE)
        by_house = torch.where(saved[:, None], self.for_save, torch.where((new == RUINED)[:, None], self.for_ruin, 0.0))
        team = self._base(new)
        if p.progress_shaping_coef:
            team = team + p.progress_shaping_coef * ((new == SAFE).sum(1) - (old == SAFE).sum(1)).float()
        reward = torch.cat([effort[..., None], by_house], -1).sum(-1) + team[:, None]

        if p.action_shaping_alpha or p.action_shaping_beta:
            beside = (works[:, None] & (target[:, None] == target[..., None])).sum(-1).clamp(min=1)
            put_out = (at_house & saved[:, None]).any(-1)
            guarded = (at_house & kept[:, None]).any(-1)
            reward = reward + torch.where(
                put_out, p.action_shaping_alpha / beside.float(), guarded.float() * p.action_shaping_beta
            )
        if p.team_welfare_kind != "none":
            ahead = p.team_welfare_gamma * torch.where(done, 0.0, self._potential(new))
            reward = reward + (p.team_welfare_lambda * (ahead - self._potential(old)))[:, None]
        return reward

    def _share(self, houses: Tensor, kind: int) -> Tensor:
        return (houses == kind).sum(1).float() / self.size

    def _base(self, houses: Tensor) -> Tensor:
        p = self.p
        reward = p.team_reward_house_survives * self._share(houses, SAFE)
        penalty = p.team_penalty_house_burns * self._share(houses, RUINED)
        return reward - penalty

    def _potential(self, houses: Tensor) -> Tensor:
        return self._base(houses) - 0.5 * self.p.team_penalty_house_burns * self._share(houses, BURNING)

    def _from_home(self, house: Tensor) -> Tensor:
        gap = (house - self.homes).abs()
        return torch.minimum(gap, self.size - gap)

    def _replace(self, rows: Tensor, fields: Mapping[str, Tensor | int]) -> None:
        for name, new in fields.items():
            old = getattr(self, name)
            setattr(self, name, torch.where(rows.view(-1, *[1] * (old.dim() - 1)), new, old))

    def observe(self) -> Tensor:
        last = self.last_actions
        changing = torch.cat([self.houses, last[..., 2], last[..., 0], last.flatten(1), self.round1], 1).float()
        shared = [changing, self.scenario_info.expand(self.n, -1)]
        if self.two_phase:
            shared.append(self.phase[:, None].float())
        identity = self.identity[: 1 if self.single_agent else None, None].expand(self.n, -1, -1)
        rows = torch.cat([identity, torch.cat(shared, 1)[:, None].expand(-1, identity.shape[1], -1)], -1)
        return rows[:, 0] if self.single_agent else rows

    def time_elapsed(self) -> Tensor:
        return self.night

    def state_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in FIELDS}

    def scripted_policies(self) -> dict[str, Callable[..., Tensor]]:
        def play(choose: Callable[..., Tensor], obs: Tensor, seeds: Tensor) -> Tensor:
            houses = (obs if self.single_agent else obs[:, 0])[:, 1 : 1 + self.size]
            actions = choose(houses == BURNING, self.p.num_agents, seeds)
            return 4 * actions[:, 0, 0] + 2 * actions[:, 0, 1] + actions[:, 0, 2] if self.single_agent else actions

        return {name: partial(play, choose) for name, choose in players.PLAYERS.items()}

    def describe_action(self, action: Any) -> str:
        agents = [(action // 4, action // 2 % 2, action % 2)] if self.single_agent else action
        descriptions = []
        for house, mode, signal in agents:
            description = f"{'work' if mode else 'rest'} at {house}"
            descriptions.append(description if mode == signal else f"{description} (lying)")
        return ", ".join(descriptions)

    def paint(self, canvas: Canvas, state: dict[str, Any]) -> None:
        picture.paint(canvas, state)

    @invariant("houses_valid")
    def _houses_valid(self) -> Tensor:
        return ((self.houses >= SAFE) & (self.houses <= RUINED)).all(1)

    @invariant("progress_valid")
    def _progress_valid(self) -> Tensor:
        return ((self.progress < 1) & ((self.progress == 0) | ((self.houses == BURNING) & self.continuous))).all(1)

    @invariant("actions_valid")
    def _actions_valid(self) -> Tensor:
        return ((self.last_actions >= 0) & (self.last_actions < self.t.new_tensor([self.size, 2, 2]))).flatten(1).all(1)

    @invariant("commitment_valid")
    def _commitment_valid(self) -> Tensor:
        bits = torch.cat([self.phase[:, None], self.round1], 1)
        return ((bits >= 0) & (bits <= self.two_phase)).all(1)

    @invariant("night_counter")
    def _night_counter(self) -> Tensor:
        return (self.night >= 0) & (self.t == (1 + self.two_phase) * self.night + self.phase)

    @invariant("fresh_episode")
    def _fresh_episode(self) -> Tensor:
        marks = torch.cat(
            [self.houses == RUINED, self.progress != 0, self.last_actions.flatten(1) != 0, self.round1 != 0], 1
        )
        return (self.t != 0) | ~marks.any(1)


fix_attributes(BucketBrigade, "p", "scenario", "single_agent", "two_phase", "continuous", "size")
fix_attributes(BucketBrigade, *(field.name for field in dataclasses.fields(Parameters)))
