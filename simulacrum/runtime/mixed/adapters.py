"""Between one env's observations and actions, and tokens of sizes that all envs share."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum import legal, rng
from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.outputs import Observation
from simulacrum.kernels.library import tokens
from simulacrum.support.arguments import positive_number, whole_number

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Sizes(NamedTuple):
    observation: int = 64
    action: int = 6
    task: int = 8  # Of the embedding that a network learns for each env.


class Draw(NamedTuple):
    action: Tensor  # As the env takes it, and within its bounds.
    log_prob: Tensor
    entropy: Tensor


class Adapter:
    """Converts one env's observations and actions to tokens, and back.

    A token has the values first and zeros after. A discrete value, in an action or an observation, is one-hot. What
    does not fit is refused. To show an env in another way, override `features` and `feature_count`. Every tensor leads
    with the batch axis, and results are on its device.

    Args:
        name: The env's, for errors.
        observation_space, action_space: One instance's.
        sizes: The lengths of the tokens.
        scale: The standard deviation of a continuous action around the mean that a policy's head gives.

    >>> env = simulacrum.make("cartpole", 2)
    >>> adapter = simulacrum.Adapter("cartpole", env.single_observation_space, env.single_action_space)
    >>> token = adapter.action_token(torch.tensor([1, 0]))
    >>> token[0].tolist(), adapter.action(token).tolist()
    ([0.0, 1.0, 0.0, 0.0, 0.0, 0.0], [1, 0])
    """

    def __init__(
        self, name: str, observation_space: Space, action_space: Space, sizes: Sizes | None = None, scale: float = 0.5
    ) -> None:
        self.name = name
        self.observation_space = observation_space
        self.actions = ActionSpec.of(action_space)
        given = (sizes or Sizes())._asdict()
        self.sizes = Sizes(**{kind: whole_number(size, f"the {kind} size", 1, 2**16) for kind, size in given.items()})
        self.scale = positive_number(scale, "scale")
        # The entries of an action token that count. Several discrete values become one choice among all combinations.
        self.width = self.actions.low.numel()
        if not self.actions.continuous and self.width > 0:
            self.width = math.prod(self.actions.sizes)
        self._features = self.feature_count()
        self._check_fits("observation", self._features, self.sizes.observation)
        self._check_fits("action", self.width, self.sizes.action)
        self._tables_by_device: dict[torch.device, tuple[ActionSpec, Tensor]] = {}

    def feature_count(self) -> int:
        """How many entries of an observation token `features` fills."""
        return int(spaces.flatdim(self.observation_space))

    def features(self, obs: Observation) -> Tensor:
        """The observations as [N, feature_count()]."""
        return _flattened(self.observation_space, obs, self.name)

    def describe(self) -> str:
        """Checkpoints store this text, and a policy plays only through an adapter that gives the same."""
        return f"{type(self).__name__} with {self._features} features"

    @property
    def used(self) -> tuple[Tensor, Tensor]:
        """Which entries of an observation token, and of an action token, are not padding."""
        of_observation = torch.arange(self.sizes.observation, device="cpu") < self._features
        of_action = torch.arange(self.sizes.action, device="cpu") < self.width
        return of_observation, of_action

    def checked_features(self, obs: Observation) -> Tensor:
        features = self.features(obs)
        if not isinstance(features, Tensor):
            raise TypeError(f"{self.name}'s adapter must give its features as a tensor, got {type(features).__name__}")
        if features.dim() != 2 or features.shape[1] != self._features:
            raise ValueError(
                f"{self.name}'s adapter declared {self._features} features, and gave {list(features.shape)}"
            )
        return features

    def observation_token(self, obs: Observation) -> Tensor:
        """float32[N, observation size]."""
        return F.pad(self.checked_features(obs).float(), (0, self.sizes.observation - self._features))

    def action_token(self, action: Tensor) -> Tensor:
        """float32[N, action size], from the env's own [N, ...] actions."""
        values = self._checked(action)
        token = values.new_zeros((len(values), self.sizes.action), dtype=torch.float32)
        self._write_tokens(values, None, token)
        return token

    def _write_tokens(self, values: Tensor, rows: Tensor | None, token: Tensor) -> None:
        """Good actions, [N, entries], into those `rows` of zeroed tokens. Nothing is checked."""
        n, entries = values.shape
        table = self.choices(values.device)
        tokens.to_tokens(n, actions=values, rows=rows, table=table, tokens=token, width=self.width, entries=entries)

    def action(self, token: Tensor) -> Tensor:
        """The env's own [N, ...] actions, from tokens: their values if continuous, or else their argmax.

        A token that is not finite gives a bad action.
        """
        entries, spec = self._entries(token, "token"), self.actions
        if spec.continuous:  # In torch, so that a gradient can pass.
            return entries.reshape(-1, *spec.shape).to(spec.dtype)
        actions = torch.empty((len(token), spec.low.numel()), dtype=spec.dtype, device=token.device)
        table = self.choices(token.device)
        tokens.from_tokens(
            len(token), actions=actions, table=table, tokens=entries, width=self.width, entries=actions.shape[1]
        )
        return actions.view(-1, *spec.shape)

    def choices(self, device: torch.device) -> Tensor | None:
        """The flattened action of each choice, and last a bad one. None if actions are continuous."""
        return None if self.actions.continuous else self._tables(device)[1].view(self.width + 1, -1)

    def token_mask(self, mask: Tensor | None, n: int, device: torch.device) -> Tensor:
        """bool[N, action size]: the choices that are legal, given the env's own mask if it has one."""
        if self.actions.continuous:
            return torch.zeros((n, self.sizes.action), dtype=torch.bool, device=device)
        legal_choices = self._legal(mask, n, device)
        if legal_choices is None:
            legal_choices = torch.ones((n, self.width), dtype=torch.bool, device=device)
        return F.pad(legal_choices, (0, self.sizes.action - self.width))

    def sample(self, head: Tensor, seeds: Tensor, mask: Tensor | None = None) -> Draw:
        """Draws actions from a softmax over the legal choices, or from a normal around the means.

        On a CPU, a head that is not finite or a row with no legal action is an error. A GPU gives a bad action there.

        Args:
            head: A policy's logits or means, [N, action size].
            seeds: int64[N].
            mask: The env's own legal mask, if it has one.
        """
        entries = self._entries(head, "head").detach()
        spec, table = self._tables(head.device)
        if not spec.continuous:
            drawn = legal.sample_logits(entries, self._legal(mask, len(head), head.device), seeds)
            if head.is_cpu and (drawn.actions < 0).any():
                raise ValueError(f"row {int(drawn.actions.argmin())} has no legal action")
            return Draw(table[drawn.actions], drawn.log_prob, drawn.entropy)
        legal.check_seeds(seeds, head)
        if head.is_cpu and not entries.isfinite().all():
            row = int((~entries.isfinite()).nonzero()[0, 0])
            raise ValueError(f"row {row} of the head has a mean that is not finite")
        columns = torch.arange(self.width, device=head.device)
        noise = rng.draw_normal_torch(seeds.view(torch.int64)[:, None], 0, 0, columns)
        action = (entries + self.scale * noise).view(-1, *spec.shape).to(spec.dtype).clamp(spec.low, spec.high)
        log_prob, entropy = self.evaluate(head.detach(), action, mask)
        return Draw(action, log_prob, entropy)

    def evaluate(self, head: Tensor, action: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The log-probability of `action` and the entropy, each [N] and differentiable in `head`.

        An action at a bound has the probability of all that is clipped to it. The entropy is that before clipping.
        """
        entries = self._entries(head, "head").float()
        values = self._checked(action)
        spec, table = self._tables(head.device)
        legal_choices = self._legal(mask, len(head), head.device)
        if not spec.continuous:
            logits = entries if legal_choices is None else entries.masked_fill(~legal_choices, -math.inf)
            log_probs = logits.log_softmax(1)
            is_chosen = (values[:, None] == table[:-1].view(self.width, -1)).all(-1)
            log_prob = log_probs.gather(1, is_chosen.byte().argmax(1, keepdim=True))[:, 0]
            entropy = -(log_probs.exp() * log_probs.masked_fill(log_probs == -math.inf, 0)).sum(1)
            return log_prob, entropy
        low, high = spec.low.flatten(), spec.high.flatten()
        z_scores = ((values.clamp(low, high) - entries) / self.scale).float()
        log_density = -0.5 * z_scores**2 - math.log(self.scale) - _HALF_LOG_TAU
        log_tail = torch.special.log_ndtr(torch.where(values <= low, z_scores, -z_scores))
        log_prob = torch.where((values <= low) | (values >= high), log_tail, log_density).sum(1)
        return log_prob, torch.full_like(log_prob, self.width * (math.log(self.scale) + _HALF_LOG_TAU + 0.5))

    def _check_fits(self, what: str, size: int, room: int) -> None:
        if not 1 <= size <= room:
            advice = f"raise {what}_size, or write an adapter" if size else "it needs at least 1"
            raise ValueError(f"{self.name}'s {what} takes {size:,} entries, and its token has {room}: {advice}")

    def _entries(self, tensor: object, what: str) -> Tensor:
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise TypeError(
                f"a {what} must be a floating tensor, got {getattr(tensor, 'dtype', type(tensor).__name__)}"
            )
        if tensor.dim() != 2 or tensor.shape[1] != self.sizes.action:
            raise ValueError(f"a {what} must have shape [N, {self.sizes.action}], got {list(tensor.shape)}")
        return tensor[:, : self.width]

    def _checked(self, action: Tensor) -> Tensor:
        """Good actions as [N, entries], or an error."""
        device = getattr(action, "device", None)
        action = self.actions.conform(action, len(action) if getattr(action, "ndim", 0) else 1, device)  # type: ignore[arg-type]
        if action.is_cpu:
            self.actions.raise_if_bad(action, outcome="")
        return action.reshape(len(action), self.actions.low.numel())

    def _legal(self, mask: Tensor | None, n: int, device: torch.device) -> Tensor | None:
        """bool[N, width]: a combination is legal if each of its values is."""
        if mask is None:
            return None
        spec, table = self._tables(device)
        if spec.continuous or mask.dtype != torch.bool or mask.shape != (n, sum(spec.sizes)):
            wanted = "no mask" if spec.continuous else f"a mask of bool[{n}, {sum(spec.sizes)}]"
            raise ValueError(f"{self.name}'s actions take {wanted}, got {mask.dtype}{list(mask.shape)}")
        choices = (table[:-1] - spec.low).reshape(self.width, -1).unbind(1)
        masks_by_entry = mask.split(list(spec.sizes), 1)
        legal_by_entry = [part[:, choice] for part, choice in zip(masks_by_entry, choices, strict=True)]
        return torch.stack(legal_by_entry).all(0)

    def _tables(self, device: torch.device) -> tuple[ActionSpec, Tensor]:
        """On that device, the action spec and the table of `choices`."""
        if device not in self._tables_by_device:
            spec, table = self.actions, torch.empty(0, device="cpu")
            if not spec.continuous:
                choices = torch.stack(torch.unravel_index(torch.arange(self.width, device="cpu"), tuple(spec.sizes)), 1)
                table = torch.cat([choices.view(-1, *spec.shape) + spec.low, spec.low[None] - 1])
            self._tables_by_device[device] = spec.to(device), table.to(device)
        return self._tables_by_device[device]


def _flattened(space: Space, obs: Observation, name: str) -> Tensor:
    if isinstance(space, spaces.Dict):
        if not isinstance(obs, dict) or obs.keys() != space.keys():
            raise ValueError(f"{name}'s observation must be a dict of {', '.join(space)}")
        return torch.cat([_flattened(part, obs[key], name).float() for key, part in space.items()], 1)
    if not isinstance(obs, Tensor) or not obs.dim() or obs.shape[1:] != space.shape:
        found = list(obs.shape) if isinstance(obs, Tensor) else type(obs).__name__
        raise ValueError(f"{name}'s observation must have shape {['N', *(space.shape or ())]}, got {found}")
    rows = obs.reshape(len(obs), math.prod(obs.shape[1:]))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows
    spec = ActionSpec.of(space)
    ranges = zip(spec.low.flatten().tolist(), spec.sizes, rows.T, strict=True)
    return torch.cat([x[:, None] == torch.arange(low, low + size, device=obs.device) for low, size, x in ranges], 1)
