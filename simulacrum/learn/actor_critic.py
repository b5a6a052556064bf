"""One group of seats that share their networks: how it acts, and its advantages and gradients, as kernels."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import policy as policy_kernels
from simulacrum.kernels.library import returns, training
from simulacrum.learn.acting import Actor
from simulacrum.learn.config import PPOConfig
from simulacrum.learn.graphs import Call, do_nothing, in_turn
from simulacrum.learn.inputs import Inputs, Unencoded
from simulacrum.learn.learner import Learner
from simulacrum.learn.memory import History, copy_state, own_copy, restarted
from simulacrum.learn.native import engine_for
from simulacrum.learn.normalisation import Normaliser
from simulacrum.learn.stored_keys import store_as
from simulacrum.support.tensors import map_tensors

STATISTICS = (*policy_kernels.POLICY_STATISTICS, *policy_kernels.VALUE_STATISTICS)
# Flat features are kept for the updates if they are small, or little larger than the observations themselves.
_SMALL_FEATURES_BYTES = 2**26


class BoundMinibatch(NamedTuple):
    """The steps from one minibatch's samples to the networks' gradients."""

    samples: Tensor  # Their numbers, `t * rows + row`.
    forward: Call  # Writes `head` and `values`.
    head: Tensor
    values: Tensor
    stock_loss: Call  # Writes `head_gradient` and `value_gradient` for `ppo_loss`, and the samples' statistics.
    head_gradient: Tensor
    value_gradient: Tensor
    backward: Call  # Writes `gradients`, summed over the samples.
    gradients: list[Tensor]  # One for each of the group's networks.


class ActorCritic(nn.Module):
    """Its tensors are [T, rows, ...], with a row for each of the group's agents in each instance."""

    def __init__(self, learner: Learner[PPOConfig], group: int, shuffle_key: Tensor) -> None:
        super().__init__()
        task = self.task = learner.task
        config = self.config = learner.config
        rollout = self.rollout = learner.rollout
        policy = learner.policy
        self.process_group = learner.process_group
        self.shuffle_key = shuffle_key
        self.advantage_normaliser = Normaliser(len(task.env_names), 1, running=False).to(learner.env.device)
        store_as(self, advantage_normaliser="advantage_scaler")

        # With random moves, what the actor chose is not always what the env is given.
        chosen_actions = rollout.actions.clone() if config.random_moves else rollout.actions
        actor = self.actor = Actor(policy, group, chosen_actions, config.seed, learner.rows.start)
        self.critic_engine = engine_for(policy.critics[group]) if policy.critics else None
        self.networks = [policy.actors[group], *policy.critics[group : group + 1]]
        self.engines = [engine for engine in (actor.engine, self.critic_engine) if engine]

        steps = config.horizon
        zeros = actor.log_prob.new_zeros
        self.env_ids: Tensor | None = rollout.seen["env_id"].flatten() if task.is_mixed else None
        self.features = zeros((steps + 1, actor.rows, task.num_features)) if self._keeps_features() else None
        self.inputs: Inputs = self._unencoded(rollout.seen["obs"])
        if self.features is not None:
            self.inputs = self.features.flatten(0, 1)
        self.rewards = rollout.reward.view(steps, -1, task.reward_terms)
        self.running_return = zeros(actor.rows)
        self.values = zeros((steps + 1, actor.rows, task.num_values))
        self.final_values = zeros((steps, actor.rows, task.num_values))
        self.advantages = torch.zeros_like(self.final_values)
        self.value_targets = torch.zeros_like(self.final_values)
        self.statistics = zeros((len(STATISTICS), steps * actor.rows))  # Of each sample, in the latest epoch.

        # The critic learns from the steps that are `valid`, and the actor from those where its own choice was played.
        self.valid = None if rollout.valid is None else rollout.valid.flatten()
        self.on_policy = zeros(steps * actor.rows, dtype=torch.bool) if config.random_moves else self.valid

        # For a recurrent network. `final_states[t]` is the state after step t, and before any reset.
        self.starts = torch.ones((steps + 1, actor.rows), dtype=torch.bool, device=learner.env.device)
        self.first_state, self.initial_state = own_copy(actor.state), own_copy(actor.state)
        movers = actor.memory.of_mover(actor.state, self._player("player", 0)) if actor.memory else ()
        self.final_states = tuple(part.new_zeros((steps, *part.shape)) for part in movers)

        reward_normaliser = policy.reward_normalisers[group]
        assert isinstance(reward_normaliser, Normaliser)
        self._acts = [self._bind_act(t) for t in range(steps)]
        self.compute_values = in_turn(self._bind_values(), self._bind_final_values())
        self.compute_advantages = self._bind_advantages(reward_normaliser)
        self.update_reward_normaliser = (
            do_nothing if not config.scale_rewards else self._bind_scaling(reward_normaliser)
        )

    def begin_rollout(self) -> None:
        memory = self.actor.memory
        if memory is not None:
            copy_state(self.initial_state, memory.initial(self.actor.rows))  # The network may be learning it.
            self.starts[0] = self.starts[-1]
            copy_state(self.actor.state, restarted(self.actor.state, self.starts[0], self.initial_state))
            copy_state(self.first_state, self.actor.state)

    def act(self, t: int) -> None:
        """Writes this group's part of step t's actions."""
        self._acts[t]()

    def after_step(self, t: int) -> None:
        """A recurrent network forgets the episodes that have ended."""
        actor = self.actor
        if actor.memory is None:
            return
        final_state = actor.memory.of_mover(actor.state, self._player("final_player", t))
        copy_state(tuple(part[t] for part in self.final_states), final_state)
        starts = self.starts[t + 1]
        starts.view(self.rollout.env.num_envs, -1).copy_(self.rollout.starts_episode(t)[:, None])
        copy_state(actor.state, restarted(actor.state, starts, self.initial_state))

    def bind_minibatches(self, gradients: list[Tensor]) -> tuple[Call, list[BoundMinibatch]]:
        """A call that shuffles the samples, and the minibatches. A recurrent network's hold whole rows."""
        config, rows = self.config, self.actor.rows
        steps = config.horizon
        order = self.shuffle_key.new_empty(steps * rows)
        if self.actor.memory is None:
            shuffle = training.shuffle.bind(len(order), order=order, key=self.shuffle_key, steps=steps, rows=rows)
            all_samples = order.tensor_split(config.minibatches)
        else:
            shuffled_rows = order.new_empty(rows)
            first_samples = torch.arange(steps, device=order.device)[:, None] * rows
            parts = shuffled_rows.tensor_split(config.minibatches)
            all_samples = order.split([steps * len(part) for part in parts])
            # The kernel permutes a grid, and one with a side of 1 would only be rotated.
            height = max(side for side in range(1, int(rows**0.5) + 1) if rows % side == 0)
            shuffle = in_turn(
                training.shuffle.bind(
                    rows, order=shuffled_rows, key=self.shuffle_key, steps=height, rows=rows // height
                ),
                *(
                    partial(torch.add, first_samples, part, out=samples.view(steps, -1))
                    for part, samples in zip(parts, all_samples, strict=True)
                ),
            )

        largest = len(all_samples[0])
        scratch = [self.values.new_zeros((2, largest, self.actor.outputs.shape[1]))]
        scratch += [self.values.new_zeros((2, largest, self.task.num_values))] if self.critic_engine else []
        statistics = self.statistics.split([len(samples) for samples in all_samples], 1)
        return shuffle, [
            self._bind_minibatch(samples, [x[:, : len(samples)] for x in scratch], gradients, figures)
            for samples, figures in zip(all_samples, statistics, strict=True)
        ]

    @property
    def legal_masks(self) -> Tensor | None:
        """bool[samples, logits]"""
        if not self.task.masked:
            return None
        masks = self.rollout.seen["legal_mask"] if self.actor.own_legal_masks is None else self.actor.own_legal_masks
        return masks.view(-1, self.task.num_logits)

    def _keeps_features(self) -> bool:
        task = self.task
        if not self.actor.encoder.is_flat:
            return False
        row_bytes = sum(width * task.obs_parts[key].dtype.itemsize for key, width in task.obs_widths.items())
        samples = (self.config.horizon + 1) * self.actor.rows
        return 4 * task.num_features <= max(2 * row_bytes, _SMALL_FEATURES_BYTES // samples)

    def _unencoded(self, obs: Tensor | dict[str, Tensor]) -> Unencoded:
        """From [steps, N, ...] observations."""
        own_rows = self.actor.agent_rows
        if own_rows is not None:
            steps = len(obs if isinstance(obs, Tensor) else next(iter(obs.values())))
            first_rows = torch.arange(steps, device=own_rows.device)[:, None] * self.actor.all_actions.shape[1]
            own_rows = (first_rows + own_rows).flatten()
        return Unencoded(self.actor.encoder, map_tensors(obs, lambda x: x.flatten(0, 1)), self.env_ids, own_rows)

    def _player(self, name: str, t: int) -> Tensor | None:
        return (self.rollout.seen | self.rollout.results)[name][t] if self.task.turn_based else None

    def _bind_forward(self, t: int, advance: bool) -> Call:
        actor, seen = self.actor, self.rollout.seen_at(t)
        forward = actor.bind_forward(seen["obs"], seen, None if self.features is None else self.features[t], advance)
        if self.critic_engine:
            return forward
        return in_turn(forward, partial(self.values[t].copy_, actor.outputs[:, self.task.action_head.width :]))

    def _bind_act(self, t: int) -> Call:
        actor, seen = self.actor, self.rollout.seen_at(t)
        calls = [self._bind_forward(t, advance=True), actor.bind_sampling(t, seen, noise_hold=self.config.noise_hold)]
        if self.config.random_moves:
            assert self.on_policy is not None and actor.discrete_actions is not None
            random_moves = policy_kernels.random_moves.bind(
                actor.rows,
                rng_states=actor.rng_states,
                legal_mask=seen.get("legal_mask"),
                chosen=actor.discrete_actions[t].view(-1),
                played=self.rollout.actions[t].view(-1),
                on_policy=self.on_policy.view(-1, actor.rows)[t],
                num_actions=self.task.action_head.width,
                action_start=int(self.task.action_start[0]),
                probability=self.config.random_moves,
            )
            calls.append(random_moves)
        return in_turn(*calls)

    def _bind_values(self) -> Call:
        """The rollout's last step bootstraps from an observation that the actor has not yet seen."""
        last = self.config.horizon
        if self.critic_engine is None:  # The actor gave the other values as it acted.
            return self._bind_forward(last, advance=False)
        encode_last: Call = do_nothing
        if self.features is not None:
            seen = self.rollout.seen_at(last)
            unencoded = Unencoded(self.actor.encoder, seen["obs"], seen.get("env_id"), self.actor.agent_rows)
            encode_last = unencoded.bind_features(None, self.features[last])
        return in_turn(encode_last, self.critic_engine.bind_prediction(self.inputs, None, self.values.flatten(0, 1)))

    def _bind_final_values(self) -> Call:
        """Computes the value of `info["final_obs"]`, from which a truncated step bootstraps.

        A CPU picks out the truncated steps. A GPU could not do that without waiting, so it evaluates every step.
        """
        rollout = self.rollout
        final_values = self.final_values.flatten(0, 1)
        final_obs = self._unencoded(rollout.results["final_obs"])
        states = tuple(part.flatten(0, 1) for part in self.final_states)
        engine = self.critic_engine or self.actor.engine
        width = self.task.num_values if self.critic_engine else self.actor.outputs.shape[1]

        def evaluation(samples: Tensor, store: Callable[[Tensor], object]) -> Call:
            outputs = final_values.new_empty((len(samples), width))
            predict = engine.bind_prediction(final_obs, samples, outputs, states)
            return in_turn(predict, partial(store, outputs[:, -self.task.num_values :]))

        if not final_values.is_cpu:
            return evaluation(torch.arange(len(final_values), device=final_values.device), final_values.copy_)

        seats = self.actor.rows // rollout.env.num_envs

        def evaluate_truncated_steps() -> None:
            if rollout.truncated.any():
                truncated = rollout.truncated[..., None].expand(-1, -1, seats).flatten().nonzero()[:, 0]
                evaluation(truncated, partial(final_values.index_copy_, 0, truncated))()

        return evaluate_truncated_steps

    def _bind_advantages(self, reward_normaliser: Normaliser) -> Call:
        """GAE from normalised rewards, and then the statistics for advantage normalisation."""
        task, rollout = self.task, self.rollout
        compute_gae = returns.compute_gae.bind(
            self.actor.rows,
            rewards=self.rewards,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            values=self.values,
            final_values=self.final_values,
            agent_rows=self.actor.agent_rows,
            env_ids=rollout.seen.get("env_id"),
            reward_scale=reward_normaliser.inverse_std,
            player=rollout.seen.get("player"),
            final_player=rollout.results.get("final_player") if task.turn_based else None,
            advantages=self.advantages,
            value_targets=self.value_targets,
            steps=rollout.horizon,
            agents=task.agents,
            reward_terms=task.reward_terms,
            gamma=self.config.gamma,
            gae_lambda=self.config.gae_lambda,
        )
        # In a turn-based game, column 0 is that of the player who moved.
        own_advantages = self.advantages.flatten(0, 1)[:, :1]
        return in_turn(compute_gae, self._bind_normaliser_update(self.advantage_normaliser, own_advantages))

    def _bind_minibatch(
        self, samples: Tensor, scratch: list[Tensor], gradients: list[Tensor], statistics: Tensor
    ) -> BoundMinibatch:
        """`scratch` has, for each network, its outputs and the loss's gradient with respect to them."""
        actor, task = self.actor, self.task
        history = None
        if actor.memory is not None:
            players = self.rollout.seen["player"].flatten() if task.turn_based else None
            history = History(self.config.horizon, self.first_state, self.starts.flatten(), players)
        passes = [
            engine.bind_passes(self.inputs, samples, outputs, output_gradient, gradient, history)
            for engine, (outputs, output_gradient), gradient in zip(self.engines, scratch, gradients, strict=True)
        ]
        head, head_gradient = scratch[0][..., : task.action_head.width]
        values, value_gradient = scratch[-1][..., -task.num_values :]
        policy_statistics, value_statistics = statistics.split(len(policy_kernels.POLICY_STATISTICS))

        policy_loss = policy_kernels.policy_loss_gradient.bind(
            len(samples),
            head=head,
            head_gradient=head_gradient,
            minibatch_rows=samples,
            legal_mask=self.legal_masks,
            env_ids=self.env_ids,
            action_start=actor.action_start,
            action_scales=actor.action_scales,
            discrete_actions=None if actor.discrete_actions is None else actor.discrete_actions.flatten(0, 1),
            continuous_actions=None if actor.continuous_actions is None else actor.continuous_actions.flatten(0, 1),
            old_log_prob=actor.log_prob.flatten(),
            valid=self.on_policy,
            advantages=self.advantages.flatten(0, 1),
            advantage_mean=self.advantage_normaliser.mean,
            advantage_inverse_std=self.advantage_normaliser.inverse_std,
            statistics=policy_statistics,
            action_head=task.action_head,
            clip=self.config.clip,
            entropy_weight=self.config.entropy_weight,
        )
        value_loss = policy_kernels.value_loss_gradient.bind(
            len(samples),
            values=values,
            value_gradient=value_gradient,
            minibatch_rows=samples,
            value_targets=self.value_targets.flatten(0, 1),
            valid=self.valid,
            statistics=value_statistics,
            width=task.num_values,
            weight=self.config.value_weight,
        )
        forwards, backwards = zip(*passes, strict=True)
        return BoundMinibatch(
            samples=samples,
            forward=in_turn(*forwards),
            head=head,
            values=values,
            stock_loss=in_turn(policy_loss, value_loss),
            head_gradient=head_gradient,
            value_gradient=value_gradient,
            backward=in_turn(*reversed(backwards)),  # The latest activations are still in the cache.
            gradients=gradients,
        )

    def _bind_scaling(self, reward_normaliser: Normaliser) -> Call:
        """Updates the running root mean square of the discounted return, by which GAE divides the rewards."""
        task = self.task
        discounted_returns = torch.empty_like(self.actor.log_prob)
        discount = returns.discounted_returns.bind(
            self.actor.rows,
            rewards=self.rewards,
            terminated=self.rollout.terminated,
            truncated=self.rollout.truncated,
            agent_rows=self.actor.agent_rows,
            running_return=self.running_return,
            out=discounted_returns,
            steps=self.rollout.horizon,
            agents=task.agents,
            reward_terms=1 if task.turn_based else task.reward_terms,  # The seats' rewards could add up to zero.
            gamma=self.config.gamma,
        )
        return in_turn(discount, self._bind_normaliser_update(reward_normaliser, discounted_returns.view(-1, 1)))

    def _bind_normaliser_update(self, normaliser: Normaliser, samples: Tensor) -> Call:
        return normaliser.bind_update(
            [samples],
            env_ids=self.env_ids,
            steps=self.rollout.horizon,
            shuffle_key=self.shuffle_key,
            process_group=self.process_group,
        )
