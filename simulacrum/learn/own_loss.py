"""A loss that is written in plain torch: what it is given, and how its gradient reaches the networks."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import SupportsFloat

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from simulacrum.contract.outputs import Observation
from simulacrum.learn.actor_critic import ActorCritic, BoundMinibatch
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.distributions import distribution_of
from simulacrum.learn.graphs import users_code
from simulacrum.learn.inputs import Inputs, Shaped, take
from simulacrum.learn.optimizer import trainable


@dataclass(frozen=True)
class Minibatch:
    """B samples of a rollout. `distribution` and `values` have gradients, and come from the networks as they are now.

    Values are in normalised rewards, with one column, or in a turn-based game one for each seat from the mover on.
    """

    distribution: Distribution
    values: Tensor  # [B, columns]
    actions: Tensor  # [B, ...], as they were drawn, before any clipping.
    old_log_prob: Tensor  # [B]
    old_values: Tensor  # [B, columns]
    advantages: Tensor  # [B], normalised over the whole rollout.
    value_targets: Tensor  # [B, columns]
    valid: Tensor  # bool[B]: false for a step of an outside env that only reset its row.
    on_policy: Tensor  # bool[B]: false there too, and where `random_moves` replaced the action.
    networks: list[nn.Module]  # The actor, and then any separate critic. Their parameters may be part of the loss.
    _inputs: Inputs
    _samples: Tensor

    @cached_property
    def obs(self) -> Observation:
        """The observations as the network got them."""
        inputs = take(self._inputs, self._samples)
        return inputs.obs if isinstance(inputs, Shaped) else inputs


# It gives the mean loss of a minibatch, either alone or with some scalar tensors to log, by name.
Loss = Callable[[Minibatch, PPOConfig], Tensor | tuple[Tensor, Mapping[str, Tensor]]]


class OwnLoss:
    def __init__(self, function: Loss, config: PPOConfig) -> None:
        if not callable(function):
            raise TypeError(f"loss must be a function like ppo_loss(batch, config), got {function!r}")
        self.function = function
        self.config = config
        self.totals: dict[str, Tensor] = {}  # For each figure to log: its sum over the latest epoch, and the count.
        self._is_first_call = True

    def begin_epoch(self) -> None:
        for total in self.totals.values():
            total.zero_()

    def backward(self, group: ActorCritic, bound: BoundMinibatch) -> None:
        """Takes the place of `bound.backward`, after the forward pass."""
        head, values = (x.detach().clone().requires_grad_() for x in (bound.head, bound.values))
        parameters = [trainable(network) for network in group.networks]
        with torch.enable_grad():
            batch = _minibatch(group, bound.samples, head, values)
            loss = self._checked(users_code(lambda: self.function(batch, self.config)))
            # The optimiser takes sums over the samples.
            sources = [head, values, *(parameter for each in parameters for parameter in each)]
            if self._is_first_call:
                self._is_first_call = False
                _warn_of_untrained_parameters(loss, sources)
            head_gradient, value_gradient, *direct = torch.autograd.grad(loss * len(head), sources, allow_unused=True)
        for target, gradient in ((bound.head_gradient, head_gradient), (bound.value_gradient, value_gradient)):
            target.copy_(torch.zeros_like(target) if gradient is None else gradient)
        bound.backward()

        # What the loss takes from the parameters by another way, as a penalty on their size does.
        flat = zip(bound.gradients, parameters, strict=True)
        targets = [part for gradient, each in flat for part in gradient.split([x.numel() for x in each])]
        for target, gradient in zip(targets, direct, strict=True):
            if gradient is not None:
                target += gradient.flatten()

    def _checked(self, result: object) -> Tensor:
        loss, figures = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            got = f"{list(loss.shape)}, requires_grad={loss.requires_grad}" if isinstance(loss, Tensor) else repr(loss)
            raise TypeError(f"loss must give one number that has a gradient, such as a mean over the batch; got {got}")
        if not isinstance(figures, Mapping):
            raise TypeError(f"loss must give its figures by name, as in (loss, {{'kl': kl}}); got {figures!r}")
        for name, figure in figures.items():
            if not isinstance(figure, SupportsFloat):
                raise TypeError(f"the loss's figure {name!r} must be a number or a tensor; got {figure!r}")
            if name not in self.totals:
                self.totals[name] = loss.new_zeros(2, dtype=torch.float64)
            self.totals[name][0] += figure.detach().double().mean() if isinstance(figure, Tensor) else float(figure)
            self.totals[name][1] += 1
        return loss


def _warn_of_untrained_parameters(loss: Tensor, trained: Sequence[Tensor]) -> None:
    """An auxiliary head that the loss holds would otherwise keep its first weights unnoticed."""
    trained_ids = {id(x) for x in trained}
    nodes, visited = [loss.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in trained_ids:
            warnings.warn(
                f"the loss uses a parameter of shape {list(leaf.shape)} that is not in batch.networks, so it is not "
                "trained. To train it, make it part of your network. If it is meant to stay fixed, freeze it",
                stacklevel=2,
            )
            return


def _minibatch(group: ActorCritic, samples: Tensor, head: Tensor, values: Tensor) -> Minibatch:
    actor, normaliser = group.actor, group.advantage_normaliser

    def pick(by_step: Tensor) -> Tensor:
        return by_step.flatten(0, 1)[samples]

    def flags(by_sample: Tensor | None) -> Tensor:
        return torch.ones_like(samples, dtype=torch.bool) if by_sample is None else by_sample[samples]

    env_ids = None if group.env_ids is None else group.env_ids[samples]
    legal_mask = None if group.legal_masks is None else group.legal_masks[samples]
    distribution = distribution_of(group.task, head, actor.action_start, actor.action_scales, legal_mask, env_ids)
    env = 0 if env_ids is None else env_ids
    return Minibatch(
        distribution=distribution,
        values=values,
        actions=pick(actor.own_actions).view(-1, *distribution.event_shape),
        old_log_prob=pick(actor.log_prob),
        old_values=pick(group.values),
        advantages=(pick(group.advantages)[:, 0] - normaliser.mean[env, 0]) * normaliser.inverse_std[env, 0],
        value_targets=pick(group.value_targets),
        valid=flags(group.valid),
        on_policy=flags(group.on_policy),
        networks=group.networks,
        _inputs=group.inputs,
        _samples=samples,
    )
