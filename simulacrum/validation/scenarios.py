"""Runs of the torch rules, recorded whole, for everything else to be compared with."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.backends.base import by_row
from simulacrum.contract import state_dict
from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.outputs import Step
from simulacrum.players.action_guide import takes_seeds
from simulacrum.runtime.env import Env
from simulacrum.support.tensors import Difference, leaves
from simulacrum.validation.report import Failure, Mismatch

Policy = Callable[..., Tensor]  # From a batch of observations, and `seeds` if it takes them, to actions.
State = dict[str, Tensor]


@dataclass
class Scenario:
    """`states[k]` is the `state_dict` before `actions[k]`, and `results[k + 1]` what that step returned."""

    name: str
    seeds: Tensor | None  # None if the first state was loaded, not reset.
    states: list[State]
    actions: list[Tensor]
    results: list[dict[str, Tensor]]

    @property
    def n(self) -> int:
        return len(self.states[0]["t"])

    def mismatch(self, check: str, what: str, step: int, row: int, difference: Difference | None = None) -> Mismatch:
        """The error for a failure in this row at this step, with the state and action that led to it."""
        before = self.states[max(0, step - 1)]
        failure = Failure(check, what, self.name, int(before["seeds"][row]), int(before["episodes"][row]), step)
        if difference:
            failure.field, _, failure.got, failure.expected = difference
        if step:
            rows = {k: v[row] for k, v in before.items() if v.dim() and len(v) == self.n and not k.startswith("_")}
            failure.state = {k: v.tolist() for k, v in rows.items() if k not in ("seeds", "episodes")}
            failure.action = self.actions[step - 1][row].tolist()
        return Mismatch(failure)


def mixed_policy(env: Env, spec: ActionSpec, generator: torch.Generator) -> Policy:
    """Rows hold an action for about 1, 4 or 16 steps, or for good: random play alone seldom gets far."""
    n = env.num_envs
    change = torch.tensor([1, 1 / 4, 1 / 16, 0], device="cpu")[torch.arange(n, device="cpu") % 4]
    held = sample_with_extremes(spec, n, generator)

    def act(obs: object) -> Tensor:
        nonlocal held
        fresh = sample_with_extremes(spec, n, generator)
        changes = torch.rand(n, generator=generator, device="cpu") < change
        held = torch.where(by_row(changes, fresh), fresh, held)
        legal = env.situation().get("legal_mask")
        if legal is not None:
            fresh = spec.sample(n, generator, legal)
            still_legal = spec.legal_in(legal, held).all(1)
            held = torch.where(by_row(still_legal, fresh), held, fresh)
        return held

    return act


def sample_with_extremes(spec: ActionSpec, n: int, generator: torch.Generator) -> Tensor:
    """Continuous actions go past their bounds, so that the clipping is tested too."""
    actions = spec.sample(n, generator)
    return spec.neutral + (actions - spec.neutral) * 1.25 if spec.continuous else actions


def named_results(step: Step) -> dict[str, Tensor]:
    """Every tensor of a step, by a name such as "reward" or "info.player"."""
    obs, reward, terminated, truncated, info = step
    info = dict(info)
    final_obs = info.pop("final_obs")
    return leaves(
        {
            "obs": obs,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "final_obs": final_obs,
            "info": info,
        }
    )


def start(env: Env, seeds: Tensor | None, state: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    """Reset from `seeds`, or else load `state`. Returns the first results, named as a step's are."""
    if seeds is not None:
        obs, info = env.reset(seed=seeds)
        return leaves({"obs": obs, "info": info})
    assert state is not None
    env.load_state_dict(state)
    return leaves({"obs": env.observe(), "info": env.situation()})


def _listed_state(env: Env) -> State:
    """`Env.state_dict`, even of rules that remember more than they list. The `resume` check reports those."""
    return state_dict.save(env.interface, env._backend.read_all())


def record(
    name: str, env: Env, policy: Policy, steps: int, seeds: Tensor | None, state: State | None = None
) -> Iterator[Scenario]:
    """Yields the scenario as it grows, so that a caller can say where an error in the rules came."""
    scenario = Scenario(name, seeds, [], [], [start(env, seeds, state)])
    scenario.states.append(_listed_state(env))
    obs = env.observe()
    for step in range(steps):
        options = {}
        if takes_seeds(policy):  # Negative episode numbers give keys that the game itself never uses.
            options["seeds"] = rng.episode_key_torch(scenario.states[0]["seeds"], -1 - step)
        scenario.actions.append(policy(obs, **options).clone())
        yield scenario
        result = env.step(scenario.actions[-1])
        obs = result.obs
        scenario.results.append(named_results(result))
        scenario.states.append(_listed_state(env))
