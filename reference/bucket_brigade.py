"""The scalar reference of Bucket Brigade, written from `docs/games/bucket_brigade.md`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulacrum import ReferenceEnv, rng
from simulacrum.envs.bucket_brigade.scenarios import parameters

SLOT_RESET = 0
SLOT_IGNITE_AND_EXTINGUISH = 1
SLOT_SPREAD = 2

SAFE = 0
BURNING = 1
RUINED = 2

WORK = 1

f32 = np.float32

Action = tuple[int, int, int]  # house, mode, signal


@dataclass(frozen=True)
class BucketBrigadeState:
    houses: tuple[int, ...]
    progress: tuple[np.float32, ...]
    night: int
    last_actions: tuple[Action, ...]
    round1: tuple[int, ...]
    phase: int
    t: int


def high(bits: int) -> np.float32:
    return f32((bits >> 40) / 2**24)


def low(bits: int) -> np.float32:
    return f32((bits >> 16) % 2**24 / 2**24)


def power(q: np.float32, w: int) -> np.float32:
    r = f32(1)
    while w > 0:
        if w % 2 == 1:
            r = r * q
        q = q * q
        w = w >> 1
    return r


def mean(values: Sequence[float]) -> np.float32:
    total = f32(0)
    for value in values:
        total = total + f32(value)
    return total / f32(len(values))


class BucketBrigadeReference(ReferenceEnv):
    """Agents keep fire from a ring of houses, and signal to each other, truthfully or not."""

    state: BucketBrigadeState
    max_steps = 1000

    def __init__(
        self, *, scenario: str = "default", num_agents: int = 4, single_agent: bool = False, **overrides: Any
    ) -> None:
        self.params = parameters(scenario, num_agents, **overrides)
        self.single_agent = single_agent
        self.num_agents = self.params.num_agents
        self.num_houses = self.params.num_houses
        self.two_phase = self.params.commitment_mode == "two_phase"

    def reset_draw(self, h: int) -> np.float32:
        return high(rng.draw_bits(self.key, h, SLOT_RESET))

    def ignite_draw(self, night: int, h: int) -> np.float32:
        return high(rng.draw_bits(self.key, night * self.num_houses + h, SLOT_IGNITE_AND_EXTINGUISH))

    def extinguish_draw(self, night: int, h: int) -> np.float32:
        return low(rng.draw_bits(self.key, night * self.num_houses + h, SLOT_IGNITE_AND_EXTINGUISH))

    def spread_draws(self, night: int, h: int) -> tuple[np.float32, np.float32]:
        """The draws for house h's lower neighbour and for its upper one."""
        bits = rng.draw_bits(self.key, night * self.num_houses + h, SLOT_SPREAD)
        return high(bits), low(bits)

    def reset(self, seed: int, episode: int = 0) -> BucketBrigadeState:
        self.seed_episode(seed, episode)
        p_fire = f32(self.params.prob_house_catches_fire)
        self.state = BucketBrigadeState(
            houses=tuple(BURNING if self.reset_draw(h) < p_fire else SAFE for h in range(self.num_houses)),
            progress=(f32(0),) * self.num_houses,
            night=0,
            last_actions=((0, 0, 0),) * self.num_agents,
            round1=(0,) * self.num_agents,
            phase=0,
            t=0,
        )
        return self.state

    def step(self, action: Any) -> tuple[BucketBrigadeState, Any, bool, dict[str, Any]]:
        state = self.state

        if self.single_agent:
            code = int(action)
            actions = [(code // 4, code // 2 % 2, code % 2)] * self.num_agents
        else:
            actions = [(int(house), int(mode), int(signal)) for house, mode, signal in action]

        if self.two_phase and state.phase == 0:
            self.state = replace(state, round1=tuple(signal for _, _, signal in actions), phase=1, t=state.t + 1)
            rewards = np.zeros(self.num_agents, np.float32)
            terminated = False
        else:
            self.state, rewards, terminated = self.play_night(state, actions)

        return self.state, rewards[0] if self.single_agent else rewards, terminated, {}

    def time_elapsed(self, state: BucketBrigadeState) -> int:
        """What `max_steps` limits. It counts nights, so that a two-phase game is allowed as many as any other."""
        return state.night

    def play_night(
        self, state: BucketBrigadeState, chosen: Sequence[Action]
    ) -> tuple[BucketBrigadeState, NDArray[np.float32], bool]:
        actions = []
        workers = [0] * self.num_houses
        for i, (target, mode, signal) in enumerate(chosen):
            if self.params.action_validity_mode == "adjacent_only" and self.dist(self.home(i), target) > 1:
                target = self.home(i)
            actions.append((target, mode, signal))
            if mode == WORK:
                workers[target] += 1

        fought, progress = self.fight(state, workers)
        new = self.ignite(state.night, self.spread(state.night, fought))

        settled = new.count(SAFE) == self.num_houses or new.count(RUINED) == self.num_houses
        terminated = state.night >= self.params.min_nights and settled

        rewards = [self.reward(i, actions[i], workers, state.houses, new, terminated) for i in range(self.num_agents)]

        after = BucketBrigadeState(
            houses=tuple(new),
            progress=tuple(progress),
            night=state.night + 1,
            last_actions=tuple(actions),
            round1=state.round1,
            phase=0,
            t=state.t + 1,
        )
        return after, np.array(rewards, dtype=np.float32), terminated

    def home(self, i: int) -> int:
        homes = self.params.agent_home_positions
        return homes[i] if homes else i % self.num_houses

    def dist(self, a: int, b: int) -> int:
        return min(abs(a - b), self.num_houses - abs(a - b))

    def fight(self, state: BucketBrigadeState, workers: Sequence[int]) -> tuple[list[int], list[np.float32]]:
        houses = list(state.houses)
        progress = list(state.progress)
        for h in range(self.num_houses):
            if houses[h] != BURNING:
                continue
            if self.params.extinguish_mode == "bernoulli":
                chance = f32(1) - power(f32(1) - f32(self.params.prob_solo_agent_extinguishes_fire), workers[h])
                houses[h] = SAFE if self.extinguish_draw(state.night, h) < chance else RUINED
            elif workers[h] > 0:
                progress[h] = progress[h] + (f32(workers[h]) * f32(self.params.suppression_per_worker))
                if progress[h] >= 1:
                    houses[h] = SAFE
                    progress[h] = f32(0)
        return houses, progress

    def spread(self, night: int, before: Sequence[int]) -> list[int]:
        # Only `before` is read, so a house lit here cannot light the next.
        houses = list(before)
        for h in range(self.num_houses):
            if before[h] == BURNING:
                neighbours = ((h - 1) % self.num_houses, (h + 1) % self.num_houses)
                for neighbour, draw in zip(neighbours, self.spread_draws(night, h), strict=True):
                    if before[neighbour] == SAFE and draw < f32(self.params.prob_fire_spreads_to_neighbor):
                        houses[neighbour] = BURNING
        return houses

    def ignite(self, night: int, before: Sequence[int]) -> list[int]:
        houses = list(before)
        for h in range(self.num_houses):
            if houses[h] == SAFE and self.ignite_draw(night, h) < f32(self.params.prob_house_catches_fire):
                houses[h] = BURNING
        return houses

    def fraction(self, houses: Sequence[int], kind: int) -> np.float32:
        return f32(houses.count(kind)) / f32(self.num_houses)

    def base(self, houses: Sequence[int]) -> np.float32:
        team_safe = f32(self.params.team_reward_house_survives)
        team_ruin = f32(self.params.team_penalty_house_burns)
        return (team_safe * self.fraction(houses, SAFE)) - (team_ruin * self.fraction(houses, RUINED))

    def potential(self, houses: Sequence[int]) -> np.float32:
        team_ruin = f32(self.params.team_penalty_house_burns)
        return self.base(houses) - ((f32(0.5) * team_ruin) * self.fraction(houses, BURNING))

    def reward(
        self, i: int, action: Action, workers: Sequence[int], old: Sequence[int], new: Sequence[int], terminated: bool
    ) -> np.float32:
        params = self.params
        target, mode, _ = action
        r = f32(0)

        if mode == WORK:
            distance = f32(self.dist(self.home(i), target))
            r = r - (f32(params.cost_to_work_one_night) + (f32(params.distance_cost_alpha) * distance))
        else:
            r = r + f32(params.reward_rest)

        for h in range(self.num_houses):
            if h % self.num_agents == i:
                save = params.reward_own_house_survives[i]
                ruin = params.penalty_own_house_burns[i]
            else:
                save = params.reward_other_house_survives[i]
                ruin = params.penalty_other_house_burns[i]
            if old[h] == BURNING and new[h] == SAFE:
                r = r + f32(save)
            if new[h] == RUINED:
                r = r - f32(ruin)

        team = self.base(new) + (f32(params.progress_shaping_coef) * f32(new.count(SAFE) - old.count(SAFE)))
        r = r + team

        if mode == WORK and new[target] == SAFE:
            if old[target] == BURNING:
                r = r + (f32(params.action_shaping_alpha) / f32(workers[target]))
            if old[target] == SAFE:
                r = r + f32(params.action_shaping_beta)

        if params.team_welfare_kind == "team_welfare_closed_form":
            p = f32(0) if terminated else self.potential(new)
            r = r + (f32(params.team_welfare_lambda) * ((f32(params.team_welfare_gamma) * p) - self.potential(old)))

        return r

    def observe(self, state: BucketBrigadeState) -> NDArray[np.float32]:
        params = self.params

        shared: list[float | np.float32] = list(state.houses)
        shared += [signal for _, _, signal in state.last_actions]
        shared += [target for target, _, _ in state.last_actions]
        for action in state.last_actions:
            shared += action
        shared += state.round1
        shared += [
            params.prob_fire_spreads_to_neighbor,
            params.prob_solo_agent_extinguishes_fire,
            params.team_reward_house_survives,
            params.team_penalty_house_burns,
            params.cost_to_work_one_night,
            params.prob_house_catches_fire,
            params.min_nights,
            self.num_agents,
            mean(params.reward_own_house_survives),
            mean(params.reward_other_house_survives),
            mean(params.penalty_own_house_burns),
            mean(params.penalty_other_house_burns),
        ]
        if self.two_phase:
            shared.append(state.phase)

        rows = [[f32(i) / f32(max(self.num_agents - 1, 1)), *shared] for i in range(self.num_agents)]
        return np.array(rows[0] if self.single_agent else rows, dtype=np.float32)

    def to_json(self, state: BucketBrigadeState) -> dict[str, Any]:
        return {
            "houses": list(state.houses),
            "progress": [float(work) for work in state.progress],
            "night": state.night,
            "last_actions": [list(action) for action in state.last_actions],
            "round1": list(state.round1),
            "phase": state.phase,
            "t": state.t,
        }

    def from_json(self, obj: dict[str, Any]) -> BucketBrigadeState:
        return BucketBrigadeState(
            houses=tuple(obj["houses"]),
            progress=tuple(f32(work) for work in obj["progress"]),
            night=obj["night"],
            last_actions=tuple((target, mode, signal) for target, mode, signal in obj["last_actions"]),
            round1=tuple(obj["round1"]),
            phase=obj["phase"],
            t=obj["t"],
        )
