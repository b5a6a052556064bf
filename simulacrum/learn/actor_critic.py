"""PPO's work for one actor and one critic: acting, GAE, and the gradients of the two losses."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import policy as policy_kernels
from simulacrum.kernels.library import returns, training
from simulacrum.learn.calls import Call, run
from simulacrum.learn.config import FilledPPOConfig
from simulacrum.learn.engines import engine_for
from simulacrum.learn.learner import Learner
from simulacrum.learn.normalisation import Normaliser
from simulacrum.learn.policy import Actor, network_for
from simulacrum.learn.stored_keys import store_as
from simulacrum.support.tensors import map_tensors


class ActorCritic(nn.Module):
    """For one of the policy's groups of seats. Its tensors are [T, rows, ...], with a row for each of its agents."""

    def __init__(self, learner: Learner[FilledPPOConfig], group: int, shuffle_key: Tensor) -> None:
        super().__init__()
        task = self.task = learner.task
        config = self.config = learner.config
        rollout = self.rollout = learner.rollout
        self.process_group = learner.process_group
        self.shuffle_key = shuffle_key

        self.critic = network_for(task, config.hidden, task.num_values, 1.0, learner.generator)
        self.reward_normaliser = Normaliser(len(task.env_names), 1, subtract_mean=False)
        self.advantage_normaliser = Normaliser(len(task.env_names), 1, running=False)
        store_as(self, reward_normaliser="reward_scaler", advantage_normaliser="advantage_scaler")
        self.to(learner.env.device)
        self.critic_engine = engine_for(self.critic)
        # With random moves, what the actor chose is not always what the env is given.
        chosen_actions = rollout.actions.clone() if config.random_moves else rollout.actions
        actor = self.actor = Actor(learner.policy, group, chosen_actions, config.seed, learner.rows.start)

        steps = config.horizon
        zeros = actor.log_prob.new_zeros
        self.inputs: Tensor = (rollout.seen["obs"] if task.image_shape else actor.features).flatten(0, 1)
        self.env_ids: Tensor | None = rollout.seen["env_id"][:-1].flatten() if task.is_mixed else None
        self.rewards = rollout.reward.view(steps, -1, task.reward_terms)
        self.running_return = zeros(actor.rows)
        self.values = zeros((steps + 1, actor.rows, task.num_values))
        self.final_values = zeros((steps, actor.rows, task.num_values))
        self.advantages = torch.zeros_like(self.final_values)
        self.value_targets = torch.zeros_like(self.final_values)

        order = shuffle_key.new_empty(steps * actor.rows)
        self.shuffle = training.shuffle.bind(len(order), order=order, key=shuffle_key, steps=steps, rows=actor.rows)
        self.minibatches = order.tensor_split(config.minibatches)
        # Each network's outputs for one minibatch, and the loss's gradient with respect to them.
        max_minibatch_size = len(self.minibatches[0])
        self.actor_scratch = zeros((2, max_minibatch_size, task.action_head.width))
        self.critic_scratch = zeros((2, max_minibatch_size, task.num_values))

        # The critic learns from the steps that are `valid`, and the actor from those where its own choice was played.
        self.valid = rollout.results["valid"].flatten() if learner.env.interface.has_idle_steps else None
        self.on_policy = torch.ones_like(order, dtype=torch.bool) if config.random_moves else self.valid

    def action_calls(self, t: int, seen: Mapping[str, Any]) -> list[Call]:
        """Samples this group's part of step t's actions."""
        actor = self.actor
        calls = actor.action_calls(t, seen["obs"], seen, noise_hold=self.config.noise_hold)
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
        return calls

    def advantage_calls(self) -> list[Call]:
        """Computes the rollout's values, then GAE, and then the statistics for advantage normalisation."""
        task = self.task
        rollout = self.rollout
        actor = self.actor
        calls: list[Call] = []
        if not task.image_shape:
            # The rollout's last step bootstraps from an observation that the actor has not yet encoded.
            last = rollout.seen_at(-1)
            calls += actor.policy.encode_calls(last["obs"], actor.features[-1], actor.agent_rows, last.get("env_id"))
        calls.append(self.critic_engine.predictor(self.inputs, None, self.values.flatten(0, 1)))
        calls.append(self._final_values_call())
        compute_gae = returns.compute_gae.bind(
            actor.rows,
            rewards=self.rewards,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            values=self.values,
            final_values=self.final_values,
            agent_rows=actor.agent_rows,
            env_ids=rollout.seen.get("env_id"),
            reward_scale=self.reward_normaliser.inverse_std,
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
        calls.append(compute_gae)
        # In a turn-based game, column 0 is that of the player who moved.
        own_advantages = self.advantages.flatten(0, 1)[:, :1]
        return calls + self._normaliser_update_calls(self.advantage_normaliser, own_advantages)

    def policy_gradient_calls(self, minibatch: int, gradient: Tensor) -> list[Call]:
        """Writes the actor's `gradient` of the clipped surrogate loss, summed over one minibatch."""
        actor = self.actor
        rows = self.minibatches[minibatch]
        head, head_gradient = self.actor_scratch[:, : len(rows)]
        legal_mask = None
        if self.task.masked:
            masks = self.rollout.seen["legal_mask"] if actor.own_legal_masks is None else actor.own_legal_masks
            legal_mask = masks.view(-1, self.task.num_logits)
        forward, backward = actor.engine.forward_and_backward(self.inputs, rows, head, head_gradient, gradient)
        loss_gradient = policy_kernels.policy_loss_gradient.bind(
            len(rows),
            head=head,
            head_gradient=head_gradient,
            minibatch_rows=rows,
            legal_mask=legal_mask,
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
            action_head=self.task.action_head,
            clip=self.config.clip,
            entropy_weight=self.config.entropy_weight,
        )
        return [forward, loss_gradient, backward]

    def value_gradient_calls(self, minibatch: int, gradient: Tensor) -> list[Call]:
        """Writes the critic's `gradient` of the value loss, summed over one minibatch."""
        rows = self.minibatches[minibatch]
        values, value_gradient = self.critic_scratch[:, : len(rows)]
        forward, backward = self.critic_engine.forward_and_backward(self.inputs, rows, values, value_gradient, gradient)
        loss_gradient = policy_kernels.value_loss_gradient.bind(
            len(rows),
            values=values,
            value_gradient=value_gradient,
            minibatch_rows=rows,
            value_targets=self.value_targets.flatten(0, 1),
            valid=self.valid,
            width=self.task.num_values,
        )
        return [forward, loss_gradient, backward]

    def reward_normaliser_calls(self) -> list[Call]:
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
        return [discount, *self._normaliser_update_calls(self.reward_normaliser, discounted_returns.view(-1, 1))]

    def _normaliser_update_calls(self, normaliser: Normaliser, samples: Tensor) -> list[Call]:
        return normaliser.update_calls(
            [samples],
            env_ids=self.env_ids,
            steps=self.rollout.horizon,
            shuffle_key=self.shuffle_key,
            process_group=self.process_group,
        )

    def _final_values_call(self) -> Call:
        """Computes the value of `info["final_obs"]`, from which a truncated step bootstraps.

        A CPU picks out the truncated steps. A GPU could not do that without waiting, so it evaluates every step.
        """
        rollout = self.rollout
        actor = self.actor
        final_values = self.final_values.flatten(0, 1)
        final_obs = map_tensors(rollout.results["final_obs"], lambda x: x.flatten(0, 1))
        # This group's rows among the T * agents * N rows of all agents.
        own_rows = torch.arange(self.rewards.shape[:2].numel(), device=final_values.device).view(rollout.horizon, -1)
        if actor.agent_rows is not None:
            own_rows = own_rows[:, actor.agent_rows]
        own_rows = own_rows.flatten()

        def critic_calls(rows: Tensor, out: Tensor) -> list[Call]:
            if self.task.image_shape:
                return [self.critic_engine.predictor(final_obs, rows, out)]
            features = out.new_empty((len(rows), self.inputs.shape[1]))
            encode = actor.policy.encode_calls(final_obs, features, rows, self.env_ids)
            return [*encode, self.critic_engine.predictor(features, None, out)]

        if not final_values.is_cpu:
            return partial(run, critic_calls(own_rows, final_values))

        seats = actor.rows // rollout.env.num_envs

        def evaluate_truncated_steps() -> None:
            if rollout.truncated.any():
                truncated = rollout.truncated[..., None].expand(-1, -1, seats).flatten().nonzero()[:, 0]
                values = final_values[truncated]
                run(critic_calls(own_rows[truncated], values))
                final_values[truncated] = values

        return evaluate_truncated_steps
