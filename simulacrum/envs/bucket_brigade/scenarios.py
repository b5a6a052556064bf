"""Bucket Brigade's parameters and named scenarios, as `docs/games/bucket_brigade.md` lists them."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from simulacrum.support.arguments import real_number, whole_number


@dataclass(frozen=True)
class Parameters:
    """One game's settings, checked. Every real is a Python float that float32 holds exactly."""

    num_agents: int
    num_houses: int
    min_nights: int
    prob_house_catches_fire: float
    prob_solo_agent_extinguishes_fire: float
    prob_fire_spreads_to_neighbor: float
    team_reward_house_survives: float
    team_penalty_house_burns: float
    cost_to_work_one_night: float
    reward_rest: float
    reward_own_house_survives: tuple[float, ...]
    reward_other_house_survives: tuple[float, ...]
    penalty_own_house_burns: tuple[float, ...]
    penalty_other_house_burns: tuple[float, ...]
    agent_home_positions: tuple[int, ...]
    distance_cost_alpha: float
    distance_metric: str
    extinguish_mode: str
    suppression_per_worker: float
    action_validity_mode: str
    commitment_mode: str
    action_shaping_alpha: float
    action_shaping_beta: float
    progress_shaping_coef: float
    team_welfare_kind: str
    team_welfare_lambda: float
    team_welfare_gamma: float


_PROBABILITIES = ("prob_house_catches_fire", "prob_solo_agent_extinguishes_fire", "prob_fire_spreads_to_neighbor")
_PER_AGENT = (
    "reward_own_house_survives",
    "reward_other_house_survives",
    "penalty_own_house_burns",
    "penalty_other_house_burns",
)
_MODES = {
    "distance_metric": ("ring_arc",),
    "extinguish_mode": ("bernoulli", "continuous"),
    "action_validity_mode": ("always_valid", "adjacent_only"),
    "commitment_mode": ("simultaneous", "two_phase"),
    "team_welfare_kind": ("none", "team_welfare_closed_form"),
}

# The observation shows each list's mean, whose last bit depends on the length, so this does not follow num_agents.
_COPIES = 10

_DEFAULT: dict[str, Any] = {
    "num_houses": 10,
    "min_nights": 12,
    "prob_house_catches_fire": 0.02,
    "prob_solo_agent_extinguishes_fire": 0.5,
    "prob_fire_spreads_to_neighbor": 0.25,
    "team_reward_house_survives": 100,
    "team_penalty_house_burns": 100,
    "cost_to_work_one_night": 0.5,
    "reward_rest": 0.5,
    "reward_own_house_survives": 20,
    "reward_other_house_survives": 0,
    "penalty_own_house_burns": 40,
    "penalty_other_house_burns": 0,
    "agent_home_positions": (),
    "distance_cost_alpha": 0,
    "distance_metric": "ring_arc",
    "extinguish_mode": "bernoulli",
    "suppression_per_worker": 0,
    "action_validity_mode": "always_valid",
    "commitment_mode": "simultaneous",
    "action_shaping_alpha": 0,
    "action_shaping_beta": 0,
    "progress_shaping_coef": 0,
    "team_welfare_kind": "none",
    "team_welfare_lambda": 0,
    "team_welfare_gamma": 1,
}


def _chances(fire: float, solo: float, spread: float) -> dict[str, float]:
    return dict(zip(_PROBABILITIES, (fire, solo, spread), strict=True))


_TEAM_FIRST = {"reward_own_house_survives": 1, "penalty_own_house_burns": 2}
_OWN_FIRST = {
    "team_reward_house_survives": 10,
    "team_penalty_house_burns": 10,
    "reward_own_house_survives": 50,
    "penalty_own_house_burns": 100,
}

# What each scenario changes in the default.
_SCENARIOS: dict[str, dict[str, Any]] = {
    "default": {},
    "easy": dict(_TEAM_FIRST, **_chances(0.01, 0.8, 0.1), min_nights=10),
    "hard": dict(_TEAM_FIRST, **_chances(0.05, 0.3, 0.4), min_nights=15),
    "trivial_cooperation": dict(_TEAM_FIRST, **_chances(0, 0.9, 0.15)),
    "early_containment": dict(_TEAM_FIRST, **_chances(0.02, 0.6, 0.35)),
    "greedy_neighbor": dict(_TEAM_FIRST, **_chances(0.02, 0.4, 0.15), cost_to_work_one_night=1),
    "sparse_heroics": dict(_TEAM_FIRST, **_chances(0.02, 0.5, 0.1), cost_to_work_one_night=0.8, min_nights=20),
    "rest_trap": dict(_TEAM_FIRST, **_chances(0.02, 0.95, 0.05), cost_to_work_one_night=0.2),
    "chain_reaction": dict(_TEAM_FIRST, **_chances(0.03, 0.6, 0.45), cost_to_work_one_night=0.7, min_nights=15),
    "deceptive_calm": dict(_TEAM_FIRST, **_chances(0.05, 0.6, 0.25), cost_to_work_one_night=0.4, min_nights=20),
    "overcrowding": dict(
        _TEAM_FIRST, **_chances(0.02, 0.3, 0.2), cost_to_work_one_night=0.6, team_reward_house_survives=50
    ),
    "mixed_motivation": dict(_TEAM_FIRST, **_chances(0.03, 0.5, 0.3), cost_to_work_one_night=0.6, min_nights=15),
    "minimal_specialization": _OWN_FIRST,
    "positional_default": dict(agent_home_positions=(0, 3, 5, 8), distance_cost_alpha=0.1),
    "v2_minimal": dict(_OWN_FIRST, prob_house_catches_fire=0.05, num_houses=2, min_nights=8),
    "default_continuous": dict(extinguish_mode="continuous", suppression_per_worker=0.5),
    "asym_b05_k09_c05": dict(_OWN_FIRST, **_chances(0.02, 0.9, 0.5)),
    "asym_b09_k09_c05": dict(_OWN_FIRST, **_chances(0.02, 0.9, 0.9)),
}

# The original project gives default_continuous no id.
_IDS = {f"{name}-v1": name for name in _SCENARIOS if name != "default_continuous"}


def scenario_names() -> list[str]:
    return list(_SCENARIOS)


def scenario_ids() -> list[str]:
    """The versioned ids, such as "default-v1"."""
    return list(_IDS)


def parameters(scenario: str = "default", num_agents: int = 4, **overrides: Any) -> Parameters:
    """The scenario with this name or id, after `overrides` have replaced some of its parameters."""
    if not isinstance(scenario, str):
        raise TypeError(f"scenario must be a name or an id, such as 'default' or 'default-v1', got {scenario!r}")
    if scenario not in _SCENARIOS and scenario not in _IDS:
        raise ValueError(f"unknown scenario {scenario!r}; names: {', '.join(_SCENARIOS)}; ids: {', '.join(_IDS)}")
    for name in overrides:
        if name not in _DEFAULT:
            raise TypeError(f"unknown parameter {name!r}; there are {', '.join(x.name for x in fields(Parameters))}")

    given = _DEFAULT | _SCENARIOS[_IDS.get(scenario, scenario)] | overrides
    given = {name: _plain(value) for name, value in given.items()}
    agents = whole_number(_plain(num_agents), "num_agents", 1, 255)
    houses = whole_number(given.pop("num_houses"), "num_houses", 2, 255)
    checked = {name: _checked(name, value, agents, houses) for name, value in given.items()}
    return Parameters(num_agents=agents, num_houses=houses, **checked)


def _plain(value: object) -> object:
    """Arrays, tensors and NumPy scalars as Python values, so that one set of checks serves all."""
    return value.tolist() if hasattr(value, "tolist") else value


def _checked(name: str, value: object, agents: int, houses: int) -> Any:
    if name == "min_nights":
        return whole_number(value, name, 0, 2**31)
    if name == "agent_home_positions":
        return _homes(name, value, agents, houses)
    if name in _PER_AGENT:
        return _per_agent(name, value, agents)
    if name in _PROBABILITIES:
        return real_number(value, name, np.float32, 0, 1)
    if name in _MODES:
        if value not in _MODES[name]:
            raise ValueError(f"{name} must be {' or '.join(map(repr, _MODES[name]))}, got {value!r}")
        return value
    return real_number(value, name, np.float32)


def _homes(name: str, value: object, agents: int, houses: int) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list of house numbers, got {value!r}")
    if len(value) not in (0, agents):
        raise ValueError(f"{name} must be empty or have num_agents = {agents} entries, got {len(value)}")
    return tuple(whole_number(_plain(home), f"{name}[{i}]", 0, houses - 1) for i, home in enumerate(value))


def _per_agent(name: str, value: object, agents: int) -> tuple[float, ...]:
    if isinstance(value, list | tuple):
        if len(value) < agents:
            raise ValueError(f"{name} must have at least num_agents = {agents} entries, got {len(value)}")
        return tuple(real_number(entry, f"{name}[{i}]", np.float32) for i, entry in enumerate(value))
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number or a list of numbers, got {value!r}")
    if agents > _COPIES:
        raise ValueError(
            f"{name} is a single number, which serves at most {_COPIES} agents; for num_agents = {agents},"
            f" give a list of at least that length for each of {', '.join(_PER_AGENT)}"
        )
    return (real_number(value, name, np.float32),) * _COPIES
