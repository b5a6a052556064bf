"""Samples a policy's actions into fixed tensors, with kernels."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from simulacrum.contract.outputs import Observation
from simulacrum.kernels.library import policy as policy_kernels
from simulacrum.learn.graphs import Call, do_nothing, in_turn
from simulacrum.learn.heads import State
from simulacrum.learn.inputs import Inputs, Unencoded
from simulacrum.learn.memory import copy_state, own_copy
from simulacrum.learn.native import engine_for
from simulacrum.runtime.scoring import POLICY_RNG, seeded_rng_states

if TYPE_CHECKING:
    from simulacrum.learn.policy import Policy


class Actor:
    """Samples the actions of one group of seats into `actions`, which is [steps, n, ...], and keeps what PPO needs.

    Its own tensors are [steps, rows, ...], with a row for each of the group's agents in each instance. If the group
    lacks some seats, `agent_rows` has the numbers of those rows among all agents' rows.
    """

    def __init__(self, policy: "Policy", group: int, actions: Tensor, seed: int, first_row: int = 0) -> None:
        task = policy.task
        seats = policy.seat_groups[group]
        device = actions.device
        steps, n = actions.shape[:2]
        self.task = task
        self.encoder = policy.encoder
        self.memory = policy.memory_of(group)
        self.engine = engine_for(policy.actors[group], self.memory.seats if self.memory else 0)
        self.action_start = task.action_start.to(device)
        self.action_scales = task.action_scales.to(device)

        agent_rows = policy.agent_rows(group, n, device)
        has_every_seat = len(seats) == task.agents
        self.agent_rows = None if has_every_seat else agent_rows
        self.rows = len(agent_rows)
        self.rng_states = seeded_rng_states(seed, POLICY_RNG, agent_rows + first_row * task.agents)
        self.state: State = own_copy(self.memory.initial(self.rows)) if self.memory else ()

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
        # The network's latest outputs: the head, and then the values if it gives those too.
        self.outputs = self.log_prob.new_empty((self.rows, policy.output_width))
        self.noise_salts = agent_rows.new_zeros((steps, 2))

    def hold_noise(self, discrete: bool, continuous: bool) -> None:
        """Sets, for each kind of action, whether the steps of one `noise_hold` period use the same noise."""
        for salts, held in zip(self.noise_salts.T, (discrete, continuous), strict=True):
            if held:
                salts.zero_()
            else:
                salts.copy_(torch.arange(len(salts), device=salts.device))

    def bind_forward(
        self, obs: Observation, info: Mapping[str, Tensor], features: Tensor | None = None, advance: bool = True
    ) -> Call:
        """The forward pass from one step's observation to `outputs`.

        Args:
            features: Where to keep the flat features, if they are wanted later.
            advance: Whether a recurrent network's `state` moves on.
        """
        unencoded = Unencoded(self.encoder, obs, info["env_id"] if self.task.is_mixed else None, self.agent_rows)
        if features is None and self.encoder.is_flat:
            features = self.outputs.new_empty((self.rows, self.task.num_features))
        inputs: Inputs = unencoded if features is None else features
        encode = do_nothing if features is None else unencoded.bind_features(None, features)

        memory = self.memory
        if memory is None or not memory.seats:
            predict = self.engine.bind_prediction(inputs, None, self.outputs, self.state, self.state if advance else ())
            return in_turn(encode, predict)

        player = info["player"]
        movers = own_copy(memory.of_mover(self.state, player))
        return in_turn(
            encode,
            lambda: copy_state(movers, memory.of_mover(self.state, player)),
            self.engine.bind_prediction(inputs, None, self.outputs, movers, movers),
            (lambda: copy_state(self.state, memory.with_mover(self.state, movers, player))) if advance else do_nothing,
        )

    def bind_sampling(self, t: int, info: Mapping[str, Tensor], greedy: bool = False, noise_hold: int = 1) -> Call:
        """From `outputs` to this group's part of step t's actions."""
        task = self.task
        calls: list[Call] = []
        legal_mask = None
        if task.masked:
            legal_mask = info["legal_mask"].view(self.all_actions.shape[1], -1)
            if self.own_legal_masks is not None and self.agent_rows is not None:
                calls.append(partial(torch.index_select, legal_mask, 0, self.agent_rows, out=self.own_legal_masks[t]))
                legal_mask = self.own_legal_masks[t]
        is_last_step = t + 1 == len(self.log_prob)
        sample = policy_kernels.sample_actions.bind(
            self.rows,
            head=self.outputs,
            rng_states=self.rng_states,
            legal_mask=legal_mask,
            env_ids=info["env_id"] if task.is_mixed else None,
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
        return in_turn(*calls)
