"""The distribution over actions that an actor's head stands for, in plain torch.

`kernels/library/policy.py` samples from the same distribution, and differentiates it, as kernels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal

from simulacrum.kernels.library.policy import MAX_LOG_STD, MIN_LOG_STD
from simulacrum.learn.task import Task


def distribution_of(
    task: Task,
    head: Tensor,
    action_start: Tensor,
    action_scales: Tensor,
    legal_mask: Tensor | None = None,
    env_ids: Tensor | None = None,
) -> Distribution:
    """`head` is [..., width], and `legal_mask` bool[..., logits]. The task's tensors are given on their device.

    One choice that counts from 0 gives a `Categorical`, and continuous actions an `Independent` of a `Normal`.
    """
    shape = task.actions.shape[1:] if task.agents > 1 else task.actions.shape
    if not task.action_head.discrete_sizes:
        mean, std = (x.reshape(*head.shape[:-1], *shape) for x in _mean_and_std(head, action_scales[0]))
        return Independent(Normal(mean, std, validate_args=False), len(shape), validate_args=False)

    logits = head[..., : task.num_logits]
    if legal_mask is not None:
        logits = logits.masked_fill(~legal_mask, torch.finfo(logits.dtype).min)
    choices = [Categorical(logits=x, validate_args=False) for x in logits.split(task.action_head.discrete_sizes, -1)]
    if task.is_mixed:
        assert env_ids is not None
        scales = action_scales[env_ids]
        return Tokens(choices[0], Normal(*_mean_and_std(head, scales), validate_args=False), used=scales[..., 1, :] > 0)
    if not shape and not task.action_start.any():
        return choices[0]
    return Choices(choices, action_start, shape)


def _mean_and_std(head: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    centre, half_range, initial_std = scales.unbind(-2)
    mean, log_std = head.chunk(2, -1)
    std = half_range * initial_std * _ClampedLogStd.apply(log_std).exp()
    return centre + half_range * mean, torch.where(half_range > 0, std, 1)


class _ClampedLogStd(torch.autograd.Function):
    """A clamp that passes on any gradient which leads back into the range. A plain one would leave it stuck outside."""

    @staticmethod
    def forward(context: Any, log_std: Tensor) -> Tensor:
        context.save_for_backward(log_std)
        return log_std.clamp(MIN_LOG_STD, MAX_LOG_STD)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (log_std,) = context.saved_tensors
        leads_away = torch.where(gradient > 0, log_std < MIN_LOG_STD, log_std > MAX_LOG_STD)
        return gradient.masked_fill(leads_away, 0)


class Choices(Distribution):
    """Independent discrete choices. `choices` has a `Categorical` for each, which counts from its entry of `start`."""

    def __init__(self, choices: list[Categorical], start: Tensor, shape: torch.Size) -> None:
        self.choices = choices
        self.start = start
        super().__init__(choices[0].batch_shape, shape, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._as_actions([choice.sample(sample_shape) for choice in self.choices])

    @property
    def mode(self) -> Tensor:
        return self._as_actions([choice.mode for choice in self.choices])

    def log_prob(self, value: Tensor) -> Tensor:
        picks = value.reshape(*value.shape[: value.dim() - len(self.event_shape)], -1) - self.start
        return torch.stack([x.log_prob(pick) for x, pick in zip(self.choices, picks.unbind(-1), strict=True)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([choice.entropy() for choice in self.choices]).sum(0)

    def _as_actions(self, picks: list[Tensor]) -> Tensor:
        return (torch.stack(picks, -1) + self.start).view(*picks[0].shape, *self.event_shape)

    def __repr__(self) -> str:
        return f"Choices({self.choices})"


class Tokens(Distribution):
    """A mixed batch's action tokens. A row has a one-hot `choice`, unless it has `used` entries of the `normal`."""

    def __init__(self, choice: Categorical, normal: Normal, used: Tensor) -> None:
        self.choice = choice
        self.normal = normal
        self.used = used
        self.is_continuous = used.any(-1)
        super().__init__(choice.batch_shape, used.shape[-1:], validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._as_tokens(self.choice.sample(sample_shape), self.normal.sample(sample_shape))

    @property
    def mode(self) -> Tensor:
        return self._as_tokens(self.choice.mode, self.normal.mean)

    def log_prob(self, value: Tensor) -> Tensor:
        continuous = (self.normal.log_prob(value) * self.used).sum(-1)
        return torch.where(self.is_continuous, continuous, self.choice.log_prob(value.argmax(-1)))

    def entropy(self) -> Tensor:
        return torch.where(self.is_continuous, (self.normal.entropy() * self.used).sum(-1), self.choice.entropy())

    def _as_tokens(self, picks: Tensor, values: Tensor) -> Tensor:
        one_hot = picks[..., None] == torch.arange(values.shape[-1], device=values.device)
        return torch.where(self.is_continuous[..., None], values * self.used, one_hot)

    def __repr__(self) -> str:
        return f"Tokens({self.choice}, {self.normal})"
