"""Proximal policy optimisation (Schulman et al. 2017), for one agent, a team, self-play or a mixed batch.

A round is `collect` and then `update`, and `ppo_loss` is the loss. They work on groups of seats that share their
networks, of which a game for one agent has one. `actor_critic.py` binds each group's kernels to its tensors.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import returns
from simulacrum.kernels.library.policy import MAX_LOG_RATIO
from simulacrum.learn import loop
from simulacrum.learn.actor_critic import ActorCritic
from simulacrum.learn.config import LEARNER, PPOConfig
from simulacrum.learn.diagnostics import ppo_diagnostics
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.graphs import Graphed, in_turn
from simulacrum.learn.learner import Learner
from simulacrum.learn.loop import Progress, Result
from simulacrum.learn.network_choice import Network, NetworkChoice
from simulacrum.learn.optimizer import Adam
from simulacrum.learn.own_loss import Loss, Minibatch, OwnLoss
from simulacrum.learn.policy import Policy
from simulacrum.learn.rollout import Rollout
from simulacrum.learn.task import Task
from simulacrum.learn.teams import ScriptedSeats, seat_groups_of, team_of
from simulacrum.runtime.env import Env
from simulacrum.runtime.factory import EnvSource
from simulacrum.runtime.mixed import MixedEnv
from simulacrum.runtime.scoring import SHUFFLE_RNG, Player, seeded_rng_states
from simulacrum.support.archive import load_exactly
from simulacrum.support.dynamo import uncompiled
from simulacrum.support.tensors import map_tensors

__all__ = [
    "PPO",
    "Minibatch",
    "PPOConfig",
    "Progress",
    "Result",
    "advantages",
    "collect",
    "ppo_loss",
    "train",
    "update",
]

_KEYS_PER_SHUFFLE = 4  # The shuffle kernel uses this many consecutive keys.


def train(
    env: EnvSource, config: PPOConfig | None = None, report: Callable[[Progress], None] | None = None, **options: Any
) -> Result:
    """Trains PPO on `make(env, **options)`, and then evaluates the policy on episodes that it has not seen.

    Args:
        env: Anything that `simulacrum.make` takes: a name, a class, a list of those, or a Gymnasium vector env.
        config: The settings. One left as None takes the game's own default, or else the general one.
        report: Called with a `Progress` for each line of the log.
        **options: Settings, such as `seed`, which replace the config's; keywords for `make`, such as `device`; and
            those that `train` takes itself:
            `network` is "mlp", "cnn", "gru", "lstm", or an `nn.Module` class of your own.
            `loss` is a function to use in place of `ppo_loss`.
            `tensorboard=True` also writes the log as TensorBoard events, in the run's folder.
            `run_dir` is a new folder for the checkpoint, the log and the curve. Without it nothing is written.
            `resume` is such a folder, or a checkpoint, to go on from.
            `allow_changed` names what a resumed run may differ in: "rules", or the keyword of a function or module.
            `distributed=True` shares the batch among torchrun's processes.
            `before_round(env, steps)` is called before each rollout, to tune the env or switch a mixed batch's rows.

    Returns:
        A `Result`, with the `policy` and its `mean_return`.

    Example:
        >>> from simulacrum.learn.ppo import PPOConfig, train
        >>> config = PPOConfig(steps=64, num_envs=8, horizon=8, hidden=8, episodes=8)
        >>> result = train("cartpole", config, backend="torch", max_steps=5)
        >>> result.steps, result.mean_return
        (64, 5.0)
    """
    return loop.train(PPO, env, config or PPOConfig(), report, **options)


def collect(rollout: Rollout, groups: Sequence[ActorCritic], scripted: ScriptedSeats | None) -> None:
    """Plays `horizon` steps of every row into the rollout."""
    rollout.begin()
    for group in groups:
        group.begin_rollout()
    for t in range(rollout.horizon):
        if scripted:
            scripted.act(t)
        for group in groups:
            group.act(t)
        rollout.step(t)
        for group in groups:
            group.after_step(t)
    rollout.finish()


@uncompiled
def advantages(
    reward: Tensor, value: Tensor, final_value: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimation (GAE) as one kernel. All five tensors are [T, N], on one device.

    Args:
        reward: Each step's reward.
        value: The value of the observation before each step.
        final_value: The value of each step's `info["final_obs"]`, which is the next observation before any reset. Every
            step bootstraps from it, truncated ones included, except that a terminated step bootstraps from zero.
        terminated: bool, as `env.step` returned it.
        truncated: bool, as `env.step` returned it.
        gamma: The discount factor.
        lam: GAE's lambda.

    Returns:
        The advantages, as float32[T, N]. Add `value` to get the value targets.

    Example:
        >>> from simulacrum.learn.ppo import advantages
        >>> reward, value, final_value = torch.ones(2, 1), torch.zeros(2, 1), torch.zeros(2, 1)
        >>> terminated, truncated = torch.tensor([[False], [True]]), torch.tensor([[False], [False]])
        >>> advantages(reward, value, final_value, terminated, truncated, gamma=0.5, lam=1.0).tolist()
        [[1.5], [1.0]]
    """
    given = [reward, value, final_value, terminated, truncated]
    if any(x.dim() != 2 or x.shape != reward.shape or x.device != reward.device for x in given):
        raise ValueError(f"all five tensors must be [T, N] on one device, got {[list(x.shape) for x in given]}")
    if not terminated.dtype == truncated.dtype == torch.bool:
        raise TypeError(f"the flags must be bool, got {terminated.dtype} and {truncated.dtype}")
    steps, n = reward.shape
    out = torch.empty(reward.shape, dtype=torch.float32, device=reward.device)
    returns.compute_gae(
        n,
        rewards=reward[..., None],
        terminated=terminated,
        truncated=truncated,
        values=value[..., None].float(),
        final_values=final_value[..., None].float(),
        advantages=out[..., None],
        steps=steps,
        agents=1,
        reward_terms=1,
        gamma=float(gamma),
        gae_lambda=float(lam),
        always_use_final_values=True,
    )
    return out


def ppo_loss(batch: Minibatch, config: PPOConfig) -> Tensor:
    """The clipped surrogate loss, the value loss and the entropy bonus, as a mean over one minibatch.

    Kernels compute the gradient of this loss, unless `train` is given a `loss`, which may build on this one.

    Example:
        >>> from simulacrum.learn.ppo import PPOConfig, ppo_loss, train
        >>> def with_weight_decay(batch, config):
        ...     size = sum(x.square().sum() for network in batch.networks for x in network.parameters())
        ...     return ppo_loss(batch, config) + 1e-4 * size, {"size": size}
        >>> config = PPOConfig(steps=64, num_envs=8, horizon=8, hidden=8, episodes=8)
        >>> train("cartpole", config, loss=with_weight_decay, backend="torch", max_steps=5).steps
        64
    """
    log_ratio = batch.distribution.log_prob(batch.actions) - batch.old_log_prob
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    clipped_ratio = ratio.clamp(1 - config.clip, 1 + config.clip)
    policy_loss = -torch.minimum(ratio * batch.advantages, clipped_ratio * batch.advantages) * batch.on_policy
    value_loss = 0.5 * (batch.values - batch.value_targets).square().sum(1) * batch.valid
    entropy = batch.distribution.entropy()
    return (policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy).mean()


def update(learner: "PPO") -> None:
    """Computes the rollout's advantages, and then takes a gradient step for each minibatch of each epoch."""
    config, groups, own_loss = learner.config, learner.groups, learner.own_loss
    for group in groups:
        group.compute_values()
        group.compute_advantages()

    for _ in range(config.epochs):
        learner.shuffle()
        if own_loss:
            own_loss.begin_epoch()
        for minibatches in learner.minibatches:
            for group, minibatch in zip(groups, minibatches, strict=True):
                minibatch.forward()
                minibatch.stock_loss()  # It also writes the statistics for the log.
                if own_loss:
                    own_loss.backward(group, minibatch)
                else:
                    minibatch.backward()
            learner.optimizer_step()
            learner.sync_weights()

    learner.update_statistics()  # Last, so that the update has seen the inputs that the rollout saw.


class PPO(Learner[PPOConfig]):
    def __init__(
        self,
        env: Env,
        config: PPOConfig,
        process_group: ProcessGroup,
        network: Network = None,
        loss: Loss | None = None,
    ) -> None:
        super().__init__(env, config, process_group)
        device = env.device
        self.policy = self.new_policy(self.task, config, self.generator, network).to(device)
        self._check_settings()
        self.team = team_of(self.task, config)
        has_scripted_seats = set(self.team) != {LEARNER}
        self.scripted = (
            ScriptedSeats(self.rollout, self.team, config.seed, self.rows.start) if has_scripted_seats else None
        )
        self.own_loss = None if loss is None else OwnLoss(loss, config)
        self.runs_users_code = loss is not None or self.policy.has_own_network

        self.shuffle_key = seeded_rng_states(config.seed, SHUFFLE_RNG, torch.zeros(1, dtype=torch.int64, device=device))
        self.groups = [ActorCritic(self, group, self.shuffle_key) for group in range(len(self.policy.seat_groups))]
        self._bind_updates()
        first_obs = map_tensors(self.rollout.seen["obs"], lambda x: x[:-1])
        self._update_obs_normaliser = self.policy.encoder.bind_normaliser_update(
            first_obs, self.groups[0].env_ids, config.horizon, self.shuffle_key, process_group
        )

        capturable = env.backend == "triton" and self.scripted is None and not self.task.is_mixed
        self.collect = Graphed(partial(collect, self.rollout, self.groups, self.scripted), device, capturable)
        self.update = Graphed(partial(update, self), device)

    @classmethod
    def new_policy(cls, task: Task, config: PPOConfig, generator: torch.Generator, network: Network = None) -> Policy:
        choice = NetworkChoice.of(network, task)
        return Policy(task, choice, config.hidden, seat_groups_of(task, config), config.scale_observations, generator)

    def start(self) -> None:
        """A first rollout only initialises the normalisers, and is not counted in `steps`."""
        self.rollout.start(*self.env.reset(seed=self.config.seed))
        with self.seeding_users_code(round_number=-1):
            self.collect.function()
        self.update_statistics()
        if self.task.turn_based:
            self.env.interface.check_players(self.rollout.seen["player"])

    def advance(self) -> None:
        if self.config.switch_every:
            self._switch_envs_if_due()
        if self.config.noise_hold > 1:
            self._schedule_noise_hold()
        with self.seeding_users_code(self.steps // self.steps_per_round):
            self.collect()
            self.update()
        self.steps += self.steps_per_round

    def shuffle(self) -> None:
        self.shuffle_key += _KEYS_PER_SHUFFLE
        for shuffle in self._shuffles:
            shuffle()

    def update_statistics(self) -> None:
        """Those of reward and observation normalisation. Any that a network keeps are averaged over the ranks."""
        for group in self.groups:
            group.update_reward_normaliser()
        self._update_obs_normaliser()
        self._average_buffers()

    def diagnostics(self) -> dict[str, float]:
        figures = ppo_diagnostics(self.groups, self.own_loss.totals if self.own_loss else {}, self.process_group)
        return figures | {"learning_rate": self.optimizer.learning_rate(self.config.epochs * self.config.minibatches)}

    def players(self) -> list[Player]:
        return [self.policy if name == LEARNER else name for name in self.team]

    def shared_state(self) -> dict[str, Tensor]:
        modules = {"policy": self.policy, "groups": nn.ModuleList(self.groups), "optimizer": self.optimizer}
        return {**nn.ModuleDict(modules).state_dict(), "key": self.shuffle_key}

    def row_state(self) -> dict[str, Tensor]:
        tensors = {"scripted": self.scripted.rng_states} if self.scripted else {}
        for number, group in enumerate(self.groups):
            tensors[f"{number}.streams"] = group.actor.rng_states
            tensors[f"{number}.discounted"] = group.running_return
            if self.policy.is_recurrent:
                tensors[f"{number}.starts"] = group.starts[-1]
                tensors |= {f"{number}.state.{at}": part for at, part in enumerate(group.actor.state)}
        return {name: x.view(self.env.num_envs, -1) for name, x in tensors.items()}

    def load_shared_state(self, state: Mapping[str, Tensor]) -> None:
        load_exactly(self.shared_state(), state)
        self.optimizer.set_annealing(self.config.learning_rate, self._total_updates())
        self.sync_weights()

    def forget_episodes(self) -> None:
        for group in self.groups:
            group.starts[-1] = True

    def _bind_updates(self) -> None:
        config = self.config
        networks = [network for group in self.groups for network in group.networks]
        self.optimizer = Adam(networks, config.learning_rate, self._total_updates())
        engines = [engine for group in self.groups for engine in group.engines]
        weights = self.optimizer.weights_by_network
        self.sync_weights = in_turn(*(engine.bind_sync(x) for engine, x in zip(engines, weights, strict=True)))
        gradients = iter(self.optimizer.gradients)
        bound = [group.bind_minibatches([next(gradients) for _ in group.networks]) for group in self.groups]
        self._shuffles = [shuffle for shuffle, _ in bound]
        # For each gradient step of an epoch, every group's minibatch.
        self.minibatches = list(zip(*(minibatches for _, minibatches in bound), strict=True))
        samples = [
            self.steps_per_round * len(seats) / config.minibatches
            for seats, group in zip(self.policy.seat_groups, self.groups, strict=True)
            for _ in group.networks
        ]
        self.optimizer_step = self.optimizer.bind_step(samples, config.max_grad_norm, self.process_group)
        self._average_buffers = self.process_group.bind_average(list(self.policy.actors.buffers()))

    def _check_settings(self) -> None:
        config, task = self.config, self.task
        rows = config.num_envs // self.process_group.size
        if config.minibatches > config.horizon * rows:
            raise ValueError(f"minibatches is {config.minibatches}, more than a rollout's num_envs * horizon samples")
        if self.policy.is_recurrent and config.minibatches > rows * len(self.policy.seat_groups[0]):
            raise ValueError(
                f"minibatches is {config.minibatches}, more than the {rows} rows, which a recurrent network takes whole"
            )
        if config.switch_every and not (task.is_mixed and self.env.savable):
            raise ValueError("switch_every is for a mixed batch of our own envs")
        if config.random_moves and not (task.turn_based and len(task.action_head.discrete_sizes) == 1):
            raise ValueError("random_moves is for a turn-based game with one discrete action")

    def _total_updates(self) -> int:
        return self.rounds * self.config.epochs * self.config.minibatches

    def _schedule_noise_hold(self) -> None:
        """Held noise biases the gradient, so it is only for the start."""
        is_early = 4 * self.steps < self.planned_steps
        for group in self.groups:  # In a mixed batch it kept pendulum from learning.
            group.actor.hold_noise(discrete=is_early, continuous=is_early and not self.task.is_mixed)

    def _switch_envs_if_due(self) -> None:
        """Moves every row of a mixed batch to the next env, if the last round passed a multiple of `switch_every`."""
        every = self.config.switch_every
        steps_before = max(0, self.steps - self.steps_per_round)
        if self.steps // every > steps_before // every:
            assert isinstance(self.env, MixedEnv)
            self.env.switch((self.rollout.seen["env_id"][-1] + 1) % len(self.env.adapters))
