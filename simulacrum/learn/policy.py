"""A trained player: observation normalisation, and the networks of each group of seats that share them."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from simulacrum.contract.outputs import Observation
from simulacrum.learn.acting import Actor
from simulacrum.learn.distributions import distribution_of
from simulacrum.learn.graphs import in_turn
from simulacrum.learn.heads import State, WithHeads
from simulacrum.learn.inputs import Encoder, normalised_keys
from simulacrum.learn.memory import Memory, copy_state, own_copy, restarted
from simulacrum.learn.network_choice import NetworkChoice
from simulacrum.learn.normalisation import Normaliser
from simulacrum.learn.stored_keys import store_as
from simulacrum.learn.task import Task
from simulacrum.runtime import inputs
from simulacrum.runtime.env import Env
from simulacrum.support.dynamo import uncompiled
from simulacrum.support.tensors import map_tensors


class Policy(nn.Module):
    """What `train` and `load_policy` return. `policy(obs, info)` gives the whole batch's actions.

    It takes what `reset` or `step` returned, at any batch size, and returns actions inside the action space, as
    `env.step` takes them. `info` may be left out unless the game has a legal mask or the batch is mixed. It samples its
    actions, unless `greedy` is set. Seats that it was not trained for get a neutral action.

    A recurrent policy remembers each row's episode from call to call, so tell it with `reset` when one starts. In a
    turn-based game it needs `info` too, since each seat has a memory of its own.

    Example:
        >>> from simulacrum.learn import ppo
        >>> config = ppo.PPOConfig(steps=64, num_envs=8, horizon=8, hidden=8, episodes=8)
        >>> policy = ppo.train("cartpole", config, backend="torch", max_steps=5).policy
        >>> obs, info = simulacrum.make("cartpole", 3, backend="torch").reset(seed=0)
        >>> policy(obs, info).shape
        torch.Size([3])
        >>> policy.distribution(obs, info).probs.shape, policy.value(obs, info).shape
        (torch.Size([3, 2]), torch.Size([3]))
    """

    indicators: Tensor

    def __init__(
        self,
        task: Task,
        network: NetworkChoice,
        hidden: int,
        seat_groups: Sequence[Sequence[int]],
        normalise_observations: bool,
        generator: torch.Generator,
        gives_q_values: bool = False,
    ) -> None:
        super().__init__()
        self.task = task
        self.network_name = network.name
        self.has_own_network = network.own is not None
        self.seat_groups = [list(seats) for seats in seat_groups]
        self.gives_q_values = gives_q_values
        self.greedy = gives_q_values
        self._takes_flat_features = network.takes_flat_features
        self._normalises_observations = normalise_observations
        normalised_width = sum(task.obs_widths[key] for key in normalised_keys(task, network.takes_flat_features))
        self.obs_normaliser = Normaliser(len(task.env_names), normalised_width)
        self.register_buffer("indicators", task.indicators, persistent=False)

        # Each list has an entry for each group of seats. An actor gives the values too, unless there are critics.
        has_values = not gives_q_values
        self.actors = nn.ModuleList(network.actor(self.encoder, hidden, has_values, generator) for _ in seat_groups)
        self.critics = nn.ModuleList()
        self.reward_normalisers = nn.ModuleList()
        for _ in seat_groups if has_values else ():
            self.reward_normalisers.append(Normaliser(len(task.env_names), 1, subtract_mean=False))
            if network.has_separate_critic:
                self.critics.append(network.critic(self.encoder, hidden, generator))
        self.output_width = task.action_head.width + (task.num_values if has_values and not self.critics else 0)
        store_as(self, obs_normaliser="scaler")
        self.eval()

        # For each `env_id` of the mixed batch that it plays in, that member's number in training.
        self._member_ids = list(range(len(task.members)))
        self._states: list[State] = []  # A recurrent policy's, by group. It has none until it is called.
        self.seed(0)

    @property
    def encoder(self) -> Encoder:
        is_flat, normalises = self._takes_flat_features, self._normalises_observations
        return Encoder(self.task, self.obs_normaliser, self.indicators, is_flat, normalises)

    @property
    def is_recurrent(self) -> bool:
        return self.memory_of(0) is not None

    def memory_of(self, group: int) -> Memory | None:
        network = self.actors[group]
        if not (isinstance(network, WithHeads) and network.is_recurrent):
            return None
        return Memory(network, self.task.reward_terms if self.task.turn_based else 0)

    def agent_rows(self, group: int, n: int, device: torch.device) -> Tensor:
        """The numbers of a group's rows among those of all agents in `n` instances."""
        first_rows = torch.arange(n, device=device) * self.task.agents
        return (first_rows[:, None] + torch.tensor(self.seat_groups[group], device=device)).flatten()

    def seed(self, seed: int) -> None:
        """Restarts its sampling from this seed."""
        self._seed = seed
        self._rng_states: dict[int, Tensor] = {}  # By group, for as many rows as it has ever been given.
        self._inference: _Inference | None = None

    @uncompiled
    def reset(self, mask: Tensor | None = None) -> None:
        """Starts new episodes in the rows of a bool[N] mask, or in all. A feed-forward policy has nothing to forget."""
        if not self._states:
            return
        n, device = self._remembered_rows(), self._states[0][0].device
        if mask is None or (isinstance(mask, Tensor) and mask.shape != (n,) and bool(mask.all())):
            self._states = []  # The next batch may have another size.
            self._inference = None
            return
        mask = inputs.row_mask(mask, n, device)
        with torch.inference_mode(False), torch.no_grad():
            for group, state in enumerate(self._states):
                memory = self.memory_of(group)
                assert memory is not None
                starts = mask.repeat_interleave(len(self.seat_groups[group]))
                copy_state(state, restarted(state, starts, memory.initial(len(starts))))

    def distribution(self, obs: Observation, info: Mapping[str, Any] | None = None) -> Distribution:
        """The distribution that `policy(obs, info)` would draw from, with gradients. It advances no memory.

        Its batch shape is [N], or [N, agents] for a team. Its continuous actions are not yet clipped to the space.
        DQN's puts all its weight on the best legal action.
        """
        task = self.task
        head, _, seen = self._evaluate(obs, info, with_values=False)
        legal_mask = seen["legal_mask"].view(*head.shape[:-1], -1) if task.masked else None
        if self.gives_q_values:
            best = _among_legal(head, legal_mask).argmax(-1, keepdim=True)
            legal_mask = torch.zeros_like(head, dtype=torch.bool).scatter_(-1, best, True)
        start, scales = task.action_start.to(head.device), task.action_scales.to(head.device)
        return distribution_of(task, head, start, scales, legal_mask, seen.get("env_id"))

    def value(self, obs: Observation, info: Mapping[str, Any] | None = None) -> Tensor:
        """The estimated discounted return, in the game's own rewards, with gradients. It advances no memory.

        It is [N], or [N, agents] for a team, with NaN for a seat that it was not trained for. In a turn-based game it
        is the mover's. DQN's is the largest legal Q-value.
        """
        head, values, seen = self._evaluate(obs, info, with_values=True)
        return _among_legal(head, seen.get("legal_mask")).amax(-1) if self.gives_q_values else values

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
        matched._states = []
        matched.seed(self._seed)
        return matched

    def _continued_rng_states(self, group: int, fresh: Tensor) -> Tensor:
        """Each row's generator goes on from where it was, whatever the batch size was then. New rows start `fresh`."""
        earlier = self._rng_states.get(group, fresh).to(fresh.device)
        self._rng_states[group] = torch.cat([earlier, fresh[len(earlier) :]])
        return self._rng_states[group][: len(fresh)]

    @uncompiled
    def forward(self, obs: Observation, info: Mapping[str, Any] | None = None) -> Tensor:
        first = self._first_part(obs)
        # The addresses tell whether the policy has been moved, or given other tensors, since its kernels were bound.
        addresses = [x.data_ptr() for x in (self.obs_normaliser.inverse_std, *self.actors.parameters())]
        key = first.shape, first.dtype, first.device, self.greedy, *addresses
        with torch.inference_mode(False), torch.no_grad():
            if self._inference is None or self._inference.key != key:
                self._check_batch(obs)
                self._check_dtypes()
                self._inference = _Inference(self, obs, len(first), first.device, key)
            return self._inference.act(obs, info or {})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_inference": None}

    def _evaluate(
        self, obs: Observation, info: Mapping[str, Any] | None, with_values: bool
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Every agent's head and value in plain torch, and the entries of `info` that go with them."""
        task = self.task
        first = self._first_part(obs)
        self._check_batch(obs)
        self._check_dtypes()
        n, device = len(first), first.device
        seen = {name: _from_info(info or {}, name, shape) for name, (shape, _) in self._needed_info(n).items()}
        if task.is_mixed:
            seen["env_id"] = torch.tensor(self._member_ids, device=device)[seen["env_id"]]
        env_ids = seen.get("env_id")
        obs = map_tensors(obs, lambda part: part.contiguous())

        width = task.action_head.width
        heads = torch.zeros((n * task.agents, width), dtype=torch.float32, device=device)
        values = torch.full_like(heads[:, 0], math.nan)
        for group, actor in enumerate(self.actors):
            rows = self.agent_rows(group, n, device)
            x = self.encoder.encode(obs, rows, env_ids)
            memory = self.memory_of(group)
            if memory is None:
                outputs = actor(x)
            else:
                features, _ = memory.step(x, own_copy(self._state_for(group, n, device)), seen.get("player"))
                outputs = memory.network.outputs(features, x)
            heads = heads.index_copy(0, rows, outputs[:, :width])
            if with_values and not self.gives_q_values:
                normalised = self.critics[group](x)[:, 0] if self.critics else outputs[:, width]
                scale = self.reward_normalisers[group].get_buffer("inverse_std")[0 if env_ids is None else env_ids, 0]
                values = values.index_copy(0, rows, normalised / scale)
        batch = (n, task.agents) if task.agents > 1 else (n,)
        return heads.view(*batch, width), values.view(batch), seen

    def _state_for(self, group: int, n: int, device: torch.device) -> State:
        """What a group remembers of a batch of `n`. A batch of another size than the last starts afresh."""
        if self._states and self._remembered_rows() == n:
            return tuple(part.to(device) for part in self._states[group])
        memory = self.memory_of(group)
        return memory.initial(n * len(self.seat_groups[group])) if memory else ()

    def _remembered_rows(self) -> int:
        return len(self._states[0][0]) // len(self.seat_groups[0])

    def _needed_info(self, n: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        task = self.task
        needed: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        if task.masked:
            needed["legal_mask"] = (n, task.agents * task.num_logits), torch.bool
        if task.is_mixed:
            needed["env_id"] = (n,), torch.int64
        if task.turn_based and self.is_recurrent:
            needed["player"] = (n,), torch.int64
        return needed

    def _first_part(self, obs: Observation) -> Tensor:
        first = next(iter(obs.values())) if isinstance(obs, Mapping) else obs
        if not isinstance(first, Tensor):
            raise TypeError(f"obs must be the batch's tensor, or its dict of them; got {type(first).__name__}")
        device = self.obs_normaliser.inverse_std.device
        if first.device != device:
            raise ValueError(f"obs is on {first.device}, but the policy is on {device}")
        return first

    def _check_dtypes(self) -> None:
        """The kernels would read and write any other type as if it were float32."""
        for x in (self.obs_normaliser.inverse_std, *self.parameters()):
            if x.is_floating_point() and x.dtype != torch.float32:
                raise TypeError(f"a policy runs only in float32, and this one has been converted to {x.dtype}")

    def _check_batch(self, obs: Observation) -> None:
        task = self.task
        parts = dict(obs) if isinstance(obs, Mapping) else {None: obs}
        sizes = {name: x.shape[1:].numel() for name, x in parts.items()}
        expected_sizes = {
            name: width * task.agents // shared_by
            for (name, width), shared_by in zip(task.obs_widths.items(), task.shared_by, strict=True)
        }
        if sizes != expected_sizes:
            shapes = ", ".join(str(list(x.shape)) for x in parts.values())
            raise ValueError(f"obs of shape {shapes} is not a batch of {task.name}'s observations")


def _among_legal(q_values: Tensor, legal_mask: Tensor | None) -> Tensor:
    return q_values if legal_mask is None else q_values.masked_fill(~legal_mask, -math.inf)


def _from_info(info: Mapping[str, Any], name: str, shape: Sequence[int]) -> Tensor:
    if name not in info or info[name].shape != shape:
        raise ValueError(f"this policy needs info[{name!r}], of shape {list(shape)}: call policy(obs, info)")
    return info[name]


class _Inference:
    """A policy's kernels, bound to fixed tensors for one batch size, so that acting is only a few copies and calls."""

    def __init__(self, policy: Policy, obs: Observation, n: int, device: torch.device, key: Hashable) -> None:
        task = policy.task
        self.key = key
        self.task = task
        parts = dict(obs) if isinstance(obs, Mapping) else {None: obs}
        self.obs = {name: x.new_empty(x.shape) for name, x in parts.items()}
        needed = policy._needed_info(n)
        self.info = {name: torch.zeros(shape, dtype=dtype, device=device) for name, (shape, dtype) in needed.items()}
        self.actions = task.actions.valid_actions(n, None).to(device).contiguous()[None].clone()
        self.action_bounds = task.action_bounds.to(device)
        self.member_ids = torch.tensor(policy._member_ids, dtype=torch.int64, device=device)

        actors = [Actor(policy, group, self.actions, policy._seed) for group in range(len(policy.seat_groups))]
        fixed_obs = self.obs.get(None, self.obs)
        calls = []
        for group, actor in enumerate(actors):
            actor.rng_states = policy._continued_rng_states(group, actor.rng_states)
            copy_state(actor.state, policy._state_for(group, n, device))
            forward = actor.bind_forward(fixed_obs, self.info)
            calls += [actor.engine.sync_weights, forward, actor.bind_sampling(0, self.info, policy.greedy)]
        self._choose_actions = in_turn(*calls)
        policy._states = [actor.state for actor in actors] if policy.is_recurrent else []

    def act(self, obs: Observation, info: Mapping[str, Any]) -> Tensor:
        for name, fixed in self.obs.items():
            part = obs if name is None else obs[name]
            fixed.copy_(part.reshape(fixed.shape))
        for name, fixed in self.info.items():
            fixed.copy_(_from_info(info, name, fixed.shape))
        bounds = self.action_bounds
        if self.task.is_mixed:
            env_ids = self.info["env_id"].clamp(0, len(self.member_ids) - 1)  # A GPU cannot check without waiting.
            bounds = bounds[:, env_ids]
            torch.index_select(self.member_ids, 0, env_ids, out=self.info["env_id"])
        self._choose_actions()
        return self.actions[0].clamp(*bounds) if self.task.actions.continuous else self.actions[0].clone()
