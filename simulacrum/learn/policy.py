"""A trained player: observation normalisation, and an actor network for each group of seats that share one."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from simulacrum.contract.outputs import Observation
from simulacrum.kernels.library import policy as policy_kernels
from simulacrum.kernels.library import training
from simulacrum.learn.calls import Call, run
from simulacrum.learn.engines import engine_for
from simulacrum.learn.networks import CNN, MLP
from simulacrum.learn.normalisation import Normaliser
from simulacrum.learn.stored_keys import store_as
from simulacrum.learn.task import Task
from simulacrum.runtime.env import Env
from simulacrum.runtime.scoring import POLICY_RNG, seeded_rng_states
from simulacrum.support.dynamo import uncompiled

OBSERVATION_CLIP = 10.0  # In standard deviations.
_ACTOR_OUTPUT_GAIN = 0.01  # Small, so that a new policy is nearly uniform.


def network_for(task: Task, hidden: int, outputs: int, output_gain: float, generator: torch.Generator) -> nn.Module:
    if task.image_shape:
        return CNN(task.image_shape, hidden, outputs, output_gain, generator).float()
    sizes = task.num_features, hidden, hidden, outputs
    return MLP(sizes, output_gain, generator, len(task.env_names), task.embedding_size).float()


class Policy(nn.Module):
    """What `train` and `load_policy` return. `policy(obs, info)` gives the whole batch's actions.

    It takes what `reset` or `step` returned, at any batch size, and returns actions inside the action space, as
    `env.step` takes them. `info` may be left out unless the game has a legal mask or the batch is mixed. It samples its
    actions, unless `greedy` is set. Seats that it was not trained for get a neutral action.

    Example:
        >>> from simulacrum.learn import ppo
        >>> config = ppo.PPOConfig(steps=64, num_envs=8, horizon=8, hidden=8, episodes=8)
        >>> policy = ppo.train("cartpole", config, backend="torch", max_steps=5).policy
        >>> obs, info = simulacrum.make("cartpole", 3, backend="torch").reset(seed=0)
        >>> policy(obs, info).shape
        torch.Size([3])
    """

    def __init__(
        self,
        task: Task,
        hidden: int,
        seat_groups: Sequence[Sequence[int]],
        normalise_observations: bool,
        generator: torch.Generator,
        greedy: bool = False,
    ) -> None:
        super().__init__()
        self.task = task
        self.seat_groups = [list(seats) for seats in seat_groups]
        self.greedy = greedy
        self.normalises_observations = normalise_observations and not task.image_shape
        self.obs_normaliser = Normaliser(len(task.env_names), 0 if task.image_shape else task.obs_width)
        self.actors = nn.ModuleList(
            network_for(task, hidden, task.action_head.width, _ACTOR_OUTPUT_GAIN, generator) for _ in seat_groups
        )
        store_as(self, obs_normaliser="scaler")
        # For each `env_id` of the mixed batch that it plays in, that member's number in training.
        self._member_ids = list(range(len(task.members)))
        self.seed(0)

    def seed(self, seed: int) -> None:
        """Restarts its sampling from this seed."""
        self._seed = seed
        self._rng_states: dict[int, Tensor] = {}  # By group, for as many rows as it has ever been given.
        self._inference: _Inference | None = None

    def reset(self, mask: Tensor | None = None) -> None:
        """Starts new episodes in the rows of a bool[N] mask, or in all. A feed-forward policy has nothing to forget."""

    def for_env(self, env: Env) -> "Policy":
        """The policy that plays in `env`: itself, unless that mixes only some of its members, or in another order.

        It then gives a policy with the same networks, which matches the members by name.
        """
        if not (self.task.is_mixed and env.interface.adapters):
            return self
        task = Task.of(env.interface)
        seen_as = task.with_members(self.task.members)
        member_ids = [seen_as.env_names.index(name) for name in task.env_names]
        if member_ids == self._member_ids:
            return self
        matched = copy.copy(self)
        matched.task = seen_as
        matched._member_ids = member_ids
        matched.seed(self._seed)
        return matched

    def _continued_rng_states(self, group: int, fresh: Tensor) -> Tensor:
        """Each row's generator goes on from where it was, whatever the batch size was then. New rows start `fresh`."""
        earlier = self._rng_states.get(group, fresh).to(fresh.device)
        self._rng_states[group] = torch.cat([earlier, fresh[len(earlier) :]])
        return self._rng_states[group][: len(fresh)]

    @uncompiled
    def forward(self, obs: Observation, info: Mapping[str, Any] | None = None) -> Tensor:
        first = next(iter(obs.values())) if isinstance(obs, Mapping) else obs
        if not isinstance(first, Tensor):
            raise TypeError(f"obs must be the batch's tensor, or its dict of them; got {type(first).__name__}")
        statistics = self.obs_normaliser.inverse_std
        if first.device != statistics.device:
            raise ValueError(f"obs is on {first.device}, but the policy is on {statistics.device}")
        # The address tells whether the policy has been moved since its calls were bound.
        key = first.shape, first.dtype, first.device, self.greedy, statistics.data_ptr()
        with torch.inference_mode(False), torch.no_grad():
            if self._inference is None or self._inference.key != key:
                self._inference = _Inference(self, obs, len(first), first.device, key)
            return self._inference.act(obs, info or {})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_inference": None}

    def encode_calls(
        self, obs: Observation, features: Tensor, agent_rows: Tensor | None = None, env_ids: Tensor | None = None
    ) -> list[Call]:
        """The calls that normalise `obs` into an MLP's inputs, for all agents' rows or only for `agent_rows`."""
        task = self.task
        parts = task.flat_parts(obs)
        calls: list[Call] = []
        start = 0
        for part, shared_by in zip(parts, task.shared_by, strict=True):
            columns_left = task.num_features - start
            normalise = training.normalise_observations.bind(
                len(features),
                obs=part,
                agent_rows=agent_rows,
                env_ids=env_ids,
                mean=self.obs_normaliser.mean[:, start:],
                inverse_std=self.obs_normaliser.inverse_std[:, start:],
                features=features[:, start:],
                width=part.shape[1],
                shared_by=shared_by,
                one_hot=range(columns_left - task.one_hot_width, columns_left),
                clip=OBSERVATION_CLIP if self.normalises_observations else float("inf"),
            )
            calls.append(normalise)
            start += part.shape[1]
        if len(task.indicators):  # Only an observation of one part has them.
            indicate = training.indicator_features.bind(
                len(features),
                obs=parts[-1],
                agent_rows=agent_rows,
                indicators=task.indicators.to(features.device),
                features=features[:, start:],
                count=len(task.indicators),
                shared_by=task.shared_by[-1],
            )
            calls.append(indicate)
        return calls


class Actor:
    """Samples the actions of one group of seats into `actions`, which is [steps, n, ...], and keeps what PPO needs.

    Its own tensors are [steps, rows, ...], with a row for each of the group's agents in each instance. If the group
    lacks some seats, `agent_rows` has the numbers of those rows among all agents' rows.
    """

    def __init__(self, policy: Policy, group: int, actions: Tensor, seed: int, first_row: int = 0) -> None:
        task = policy.task
        seats = policy.seat_groups[group]
        device = actions.device
        steps, n = actions.shape[:2]
        self.policy = policy
        self.task = task
        self.engine = engine_for(policy.actors[group])
        self.action_start = task.action_start.to(device)
        self.action_scales = task.action_scales.to(device)

        first_agent_rows = torch.arange(n, device=device) * task.agents
        agent_rows = (first_agent_rows[:, None] + torch.tensor(seats, device=device)).flatten()
        has_every_seat = len(seats) == task.agents
        self.agent_rows = None if has_every_seat else agent_rows
        self.rows = len(agent_rows)
        self.rng_states = seeded_rng_states(seed, POLICY_RNG, agent_rows + first_row * task.agents)

        def zeros_over_time(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros((steps, self.rows, width), dtype=dtype, device=device)

        self.all_actions = actions.view(steps, n * task.agents, -1)
        self.own_actions = self.all_actions
        self.own_legal_masks: Tensor | None = None
        if not has_every_seat:
            self.own_actions = zeros_over_time(self.all_actions.shape[2], actions.dtype)
            if task.masked:
                self.own_legal_masks = zeros_over_time(task.num_logits, torch.bool)

        self.discrete_actions: Tensor | None = None
        self.continuous_actions: Tensor | None = None
        if task.action_head.continuous_dims:
            self.continuous_actions = self.own_actions
            if task.action_head.discrete_sizes:  # A mixed batch has both kinds.
                self.discrete_actions = zeros_over_time(len(task.action_head.discrete_sizes), torch.int64)
        else:
            self.discrete_actions = self.own_actions

        self.log_prob = torch.zeros((steps, self.rows), dtype=torch.float32, device=device)
        self.features = self.log_prob.new_zeros((steps + 1, self.rows, task.num_features))
        self.head = self.log_prob.new_empty((self.rows, task.action_head.width))
        self.noise_salts = agent_rows.new_zeros((steps, 2))

    def hold_noise(self, discrete: bool, continuous: bool) -> None:
        """Sets, for each kind of action, whether the steps of one `noise_hold` period use the same noise."""
        for salts, held in zip(self.noise_salts.T, (discrete, continuous), strict=True):
            if held:
                salts.zero_()
            else:
                salts.copy_(torch.arange(len(salts), device=salts.device))

    def forward_calls(self, t: int, obs: Observation, env_ids: Tensor | None = None) -> list[Call]:
        """The forward pass, from step t's observation to `head`."""
        if self.task.image_shape:
            return [self.engine.predictor(obs, None, self.head)]
        encode = self.policy.encode_calls(obs, self.features[t], self.agent_rows, env_ids)
        return [*encode, self.engine.predictor(self.features[t], None, self.head)]

    def action_calls(
        self, t: int, obs: Observation, info: Mapping[str, Tensor], greedy: bool = False, noise_hold: int = 1
    ) -> list[Call]:
        """The calls that write this group's part of step t's actions."""
        task = self.task
        env_ids = info["env_id"] if task.is_mixed else None
        calls = self.forward_calls(t, obs, env_ids)
        legal_mask = None
        if task.masked:
            legal_mask = info["legal_mask"].view(self.all_actions.shape[1], -1)
            if self.own_legal_masks is not None and self.agent_rows is not None:
                calls.append(partial(torch.index_select, legal_mask, 0, self.agent_rows, out=self.own_legal_masks[t]))
                legal_mask = self.own_legal_masks[t]
        is_last_step = t + 1 == len(self.log_prob)
        sample = policy_kernels.sample_actions.bind(
            self.rows,
            head=self.head,
            rng_states=self.rng_states,
            legal_mask=legal_mask,
            env_ids=env_ids,
            action_start=self.action_start,
            action_scales=self.action_scales,
            discrete_actions=None if self.discrete_actions is None else self.discrete_actions[t],
            continuous_actions=None if self.continuous_actions is None else self.continuous_actions[t],
            log_prob=self.log_prob[t],
            noise_salts=self.noise_salts[t] if noise_hold > 1 else None,
            action_head=task.action_head,
            greedy=greedy,
            advance_rng=(t + 1) % noise_hold == 0 or is_last_step,
        )
        calls.append(sample)
        if self.agent_rows is not None:
            calls.append(partial(self.all_actions[t].index_copy_, 0, self.agent_rows, self.own_actions[t]))
        return calls


class _Inference:
    """A policy's calls, bound to fixed tensors for one batch size, so that acting is only a few copies and kernels."""

    def __init__(self, policy: Policy, obs: Observation, n: int, device: torch.device, key: Hashable) -> None:
        task = policy.task
        self.key = key
        self.task = task
        parts = dict(obs) if isinstance(obs, Mapping) else {None: obs}
        sizes = {name: x.shape[1:].numel() for name, x in parts.items()}
        expected_sizes = {
            name: width * task.agents // shared_by
            for (name, width), shared_by in zip(task.obs_widths.items(), task.shared_by, strict=True)
        }
        if sizes != expected_sizes:
            shapes = ", ".join(str(list(x.shape)) for x in parts.values())
            raise ValueError(f"obs of shape {shapes} is not a batch of {task.name}'s observations")

        self.obs = {
            name: x.new_empty((n, *task.image_shape) if task.image_shape else x.shape) for name, x in parts.items()
        }
        self.info = {}
        if task.masked:
            self.info["legal_mask"] = torch.empty((n, task.agents * task.num_logits), dtype=torch.bool, device=device)
        if task.is_mixed:
            self.info["env_id"] = torch.empty(n, dtype=torch.int64, device=device)
        self.actions = task.actions.valid_actions(n, None).to(device).contiguous()[None].clone()
        self.action_bounds = task.action_bounds.to(device)
        self.member_ids = torch.tensor(policy._member_ids, dtype=torch.int64, device=device)

        actors = [Actor(policy, group, self.actions, policy._seed) for group in range(len(policy.seat_groups))]
        fixed_obs = self.obs.get(None, self.obs)
        self.calls: list[Call] = [actor.engine.sync_weights for actor in actors]
        for group, actor in enumerate(actors):
            actor.rng_states = policy._continued_rng_states(group, actor.rng_states)
            self.calls += actor.action_calls(0, fixed_obs, self.info, policy.greedy)

    def act(self, obs: Observation, info: Mapping[str, Any]) -> Tensor:
        for name, fixed in self.obs.items():
            part = obs if name is None else obs[name]
            fixed.copy_(part.reshape(fixed.shape))
        for name, fixed in self.info.items():
            if name not in info or info[name].shape != fixed.shape:
                raise ValueError(
                    f"this policy needs info[{name!r}], of shape {list(fixed.shape)}: call policy(obs, info)"
                )
            fixed.copy_(info[name])
        bounds = self.action_bounds
        if self.task.is_mixed:
            env_ids = self.info["env_id"].clamp(0, len(self.member_ids) - 1)  # A GPU cannot check without waiting.
            bounds = bounds[:, env_ids]
            torch.index_select(self.member_ids, 0, env_ids, out=self.info["env_id"])
        run(self.calls)
        return self.actions[0].clamp(*bounds) if self.task.actions.continuous else self.actions[0].clone()
