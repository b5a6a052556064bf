"""Whether a reward with several entries pays several agents, or one agent in several terms."""

import warnings

import torch
from torch import Tensor

from simulacrum.contract.interface import Interface
from simulacrum.support.arguments import whole_number


def agents_of(interface: Interface) -> int:
    """How many agents act at once. Seats with different action spaces cannot share a policy head, and count as one."""
    spec = interface.actions
    if "player" in interface.situation or interface.seats == 1:
        return 1
    same_actions = all(torch.equal(x, x[:1].expand_as(x)) for x in (spec.low, spec.high))
    return interface.seats if same_actions else 1


def check_agents(interface: Interface) -> None:
    """Refuses a game whose agents would have to be guessed, and a declaration that its shapes contradict."""
    if "player" in interface.situation:
        return
    if interface.simultaneous_agents is not None:
        _check_declaration(interface)
        return
    reward = interface.transition[0]
    if reward.size == 1:
        return
    entries = reward.shape[:1]
    # A lone axis of the right length may as well hold features.
    obs_has_agent_axis = any(x.shape[:1] == entries and len(x.shape) > 1 for x in interface.observation.values())
    if agents_of(interface) > 1 and (obs_has_agent_axis or not interface.actions.continuous):
        return
    if entries != (1,) and interface.actions.shape[:1] == entries:
        raise ValueError(
            f"{interface.name}'s reward is {reward}, which could pay several agents or be the terms of one agent's "
            f"reward. {_how_to_declare(interface)}"
        )
    warnings.warn(f"{interface.name}'s rewards are added up for one agent. {_how_to_declare(interface)}", stacklevel=2)


def check_rewards_do_not_cancel(interface: Interface, rewards: Tensor) -> None:
    """Refuses to add up undeclared [T, N, ...] rewards that vary while their sum does not, as opponents' do."""
    if interface.simultaneous_agents or interface.seats > 1 or interface.transition[0].size == 1:
        return
    terms = rewards.flatten(0, 1).flatten(1).double()
    sums = terms.sum(1)
    if (terms != terms[0]).any() and (sums == sums[0]).all():
        raise ValueError(
            f"{interface.name}'s rewards always add up to {float(sums[0]):g}, so one agent could learn nothing from "
            f"their sum. {_how_to_declare(interface)}"
        )


def _check_declaration(interface: Interface) -> None:
    agents = whole_number(interface.simultaneous_agents, f"{interface.name}.simultaneous_agents", 1)
    declares = f"{interface.name} declares simultaneous_agents = {agents}"
    if interface.seats != agents:
        raise ValueError(
            f"{declares}, so its reward must be [N, {agents}] and its actions [N, {agents}, ...]; "
            f"they are {interface.transition[0]} and {interface.actions.space}"
        )
    if agents_of(interface) != agents:
        raise ValueError(
            f"{declares}, but they have different actions: {interface.actions.space}. Give every agent the largest "
            "action space, and rule out the spare actions with legal_mask"
        )


def _how_to_declare(interface: Interface) -> str:
    agents = interface.transition[0].shape[0]
    return (
        f"Declare it in the rules: `simultaneous_agents = 1` adds the terms up, and `simultaneous_agents = {agents}` "
        f"gives each agent its own entry of a reward [N, {agents}] and of actions [N, {agents}, ...]"
    )
