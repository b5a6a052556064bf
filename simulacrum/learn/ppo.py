"""Proximal policy optimisation (Schulman et al. 2017), for one agent, a team, self-play or a mixed batch.

`PPO.__init__` lists the calls of one round, and `PPO.advance` runs them:

1. Collect a rollout of `horizon` steps.
2. Compute advantages with GAE from normalised rewards, bootstrapping at truncations, and then their mean and standard
   deviation for advantage normalisation.
3. For each epoch and minibatch, compute the gradients of the clipped surrogate loss and of the value loss, clip their
   norms, and take an Adam step with a linearly annealed learning rate.
4. Update the running statistics for reward and observation normalisation.

Steps 2 and 3 are spelled out in `actor_critic.py`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import returns
from simulacrum.learn import loop
from simulacrum.learn.actor_critic import ActorCritic
from simulacrum.learn.calls import Call, Replayed, run
from simulacrum.learn.config import LEARNER, FilledPPOConfig, PPOConfig
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.learner import Learner
from simulacrum.learn.loop import Progress, Result
from simulacrum.learn.optimizer import Adam
from simulacrum.learn.policy import Policy
from simulacrum.learn.task import Task
from simulacrum.runtime.env import Env
from simulacrum.runtime.factory import EnvSource
from simulacrum.runtime.mixed import MixedEnv
from simulacrum.runtime.scoring import SHUFFLE_RNG, Lineup, Player, seeded_rng_states
from simulacrum.support.archive import load_exactly
from simulacrum.support.dynamo import uncompiled
from simulacrum.support.tensors import map_tensors

__all__ = ["PPO", "PPOConfig", "Progress", "Result", "advantages", "train"]

_KEYS_PER_SHUFFLE = 4  # The shuffle kernel uses this many consecutive keys.


def train(
    env: EnvSource, config: PPOConfig | None = None, report: Callable[[Progress], None] | None = None, **options: Any
) -> Result:
    """Trains PPO on `make(env, **options)`, and then evaluates the policy on episodes that it has not seen.

    Args:
        env: Anything that `simulacrum.make` takes: a name, a class, a list of those, or a Gymnasium vector env.
        config: The settings. One left as None takes the game's own default, or else the general one.
        report: Called with a `Progress` a few times a second.
        **options: Settings, such as `seed`, which replace the config's; keywords for `make`, such as `device`; and
            five that `train` takes itself:
            `run_dir` is a new folder for the checkpoint, the log and the curve. Without it nothing is written.
            `resume` is such a folder, or a checkpoint, to go on from.
            `allow_changed` names what a resumed run may differ in: "rules", "before_round", or a function's keyword.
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


def team_of(task: Task, config: FilledPPOConfig) -> list[str]:
    """Who holds each seat: `LEARNER`, or a scripted player."""
    team = config.team.split(",")
    if team == [LEARNER]:
        return team * task.agents
    if task.agents == 1:
        raise ValueError(
            f"team is for games whose action and reward lead with an agent axis, which {task.name}'s do not"
        )
    if len(team) != task.agents or LEARNER not in team:
        raise ValueError(f"team must name {task.agents} players, at least one of them {LEARNER!r}; got {config.team!r}")
    return team


class PPO(Learner[FilledPPOConfig]):
    def __init__(self, env: Env, config: FilledPPOConfig, process_group: ProcessGroup) -> None:
        super().__init__(env, config, process_group)
        self._check_settings()
        device = env.device
        self.policy = self.new_policy(self.task, config, self.generator).to(device)
        self.team = team_of(self.task, config)
        self.shuffle_key = seeded_rng_states(config.seed, SHUFFLE_RNG, torch.zeros(1, dtype=torch.int64, device=device))
        # One actor and one critic for each group of seats that share a policy.
        self.groups = [ActorCritic(self, group, self.shuffle_key) for group in range(len(self.policy.seat_groups))]
        networks: list[nn.Module] = []
        self.sync_weights: list[Call] = []
        for actor_network, group in zip(self.policy.actors, self.groups, strict=True):
            networks += [actor_network, group.critic]
            self.sync_weights += [group.actor.engine.sync_weights, group.critic_engine.sync_weights]
        self.optimizer = Adam(networks, config.learning_rate, self._total_updates())
        self.scripted_players = self._scripted_lineup()

        collect = self.rollout.collect_calls(self._action_calls)
        update_normalisers = self._normaliser_calls()
        self.warm_up = [*collect, *update_normalisers]
        capturable = env.backend == "triton" and self.scripted_players is None and not self.task.is_mixed
        self.collect = Replayed(collect, device, capturable=capturable)
        # The normalisers are updated last, so that the update sees the inputs that the rollout saw.
        self.update = Replayed([*self._update_calls(), *update_normalisers], device)

    @classmethod
    def new_policy(cls, task: Task, config: FilledPPOConfig, generator: torch.Generator) -> Policy:
        seats = [seat for seat, name in enumerate(team_of(task, config)) if name == LEARNER]
        seat_groups = [seats] if config.shared_policy else [[seat] for seat in seats]
        return Policy(task, config.hidden, seat_groups, config.scale_observations, generator)

    def start(self) -> None:
        """A first rollout only initialises the normalisers, and is not counted in `steps`."""
        self.rollout.start(*self.env.reset(seed=self.config.seed))
        run(self.warm_up)
        if self.task.turn_based:
            self.env.interface.check_players(self.rollout.seen["player"])

    def advance(self) -> None:
        if self.config.switch_every:
            self._switch_envs_if_due()
        if self.config.noise_hold > 1:
            # Held noise biases the gradient, so it is only for the start. In a mixed batch it kept pendulum from
            # learning, so there it is only for discrete actions.
            in_first_quarter = 4 * self.steps < self.planned_steps
            for group in self.groups:
                group.actor.hold_noise(
                    discrete=in_first_quarter, continuous=in_first_quarter and not self.task.is_mixed
                )
        self.collect()
        self.update()
        self.steps += self.steps_per_round

    def players(self) -> list[Player]:
        return [self.policy if name == LEARNER else name for name in self.team]

    def shared_state(self) -> dict[str, Tensor]:
        modules = {"policy": self.policy, "groups": nn.ModuleList(self.groups), "optimizer": self.optimizer}
        return {**nn.ModuleDict(modules).state_dict(), "key": self.shuffle_key}

    def row_state(self) -> dict[str, Tensor]:
        tensors = {"scripted": self.scripted_players.rng_states} if self.scripted_players else {}
        for number, group in enumerate(self.groups):
            tensors[f"{number}.streams"] = group.actor.rng_states
            tensors[f"{number}.discounted"] = group.running_return
        return {name: x.view(self.env.num_envs, -1) for name, x in tensors.items()}

    def load_shared_state(self, state: Mapping[str, Tensor]) -> None:
        load_exactly(self.shared_state(), state)
        self.optimizer.set_annealing(self.config.learning_rate, self._total_updates())
        run(self.sync_weights)

    def _check_settings(self) -> None:
        config = self.config
        task = self.task
        if config.minibatches > config.horizon * (config.num_envs // self.process_group.size):
            raise ValueError(f"minibatches is {config.minibatches}, more than a rollout's num_envs * horizon samples")
        if config.switch_every and not (task.is_mixed and self.env.savable):
            raise ValueError("switch_every is for a mixed batch of our own envs")
        if config.random_moves and not (task.turn_based and len(task.action_head.discrete_sizes) == 1):
            raise ValueError("random_moves is for a turn-based game with one discrete action")

    def _total_updates(self) -> int:
        return self.rounds * self.config.epochs * self.config.minibatches

    def _scripted_lineup(self) -> Lineup | None:
        """Scripted players choose for every seat, and the learners then overwrite their own."""
        scripted = [name for name in self.team if name != LEARNER]
        if not scripted:
            return None
        by_seat = [scripted[0] if name == LEARNER else name for name in self.team]
        return Lineup(self.env, by_seat, self.config.seed, self.rows.start)

    def _switch_envs_if_due(self) -> None:
        """Moves every row of a mixed batch to the next env, if the last round passed a multiple of `switch_every`."""
        every = self.config.switch_every
        steps_before = max(0, self.steps - self.steps_per_round)
        if self.steps // every > steps_before // every:
            assert isinstance(self.env, MixedEnv)
            self.env.switch((self.rollout.seen["env_id"][-1] + 1) % len(self.env.adapters))

    def _action_calls(self, t: int) -> list[Call]:
        seen = self.rollout.seen_at(t)
        actions = self.rollout.actions[t]
        lineup = self.scripted_players
        calls: list[Call] = []
        if lineup:
            calls.append(lambda: actions.copy_(lineup(seen["obs"], seen)))
        for group in self.groups:
            calls += group.action_calls(t, seen)
        return calls

    def _update_calls(self) -> list[Call]:
        """Advantages, and then every epoch of minibatch updates."""
        config = self.config
        calls: list[Call] = []
        for group in self.groups:
            calls += group.advantage_calls()

        # The optimiser has each group's actor, and then its critic.
        actor_gradients = self.optimizer.gradients[0::2]
        critic_gradients = self.optimizer.gradients[1::2]
        samples: list[float] = []
        for seats in self.policy.seat_groups:
            minibatch_size = self.steps_per_round * len(seats) / config.minibatches
            samples += [minibatch_size, minibatch_size]
        optimizer_step = self.optimizer.step_calls(samples, config.max_grad_norm, self.process_group)

        epoch: list[Call] = [partial(self.shuffle_key.add_, _KEYS_PER_SHUFFLE)]
        epoch += [group.shuffle for group in self.groups]
        for minibatch in range(config.minibatches):
            for number, group in enumerate(self.groups):
                epoch += group.policy_gradient_calls(minibatch, actor_gradients[number])
                epoch += group.value_gradient_calls(minibatch, critic_gradients[number])
            epoch += optimizer_step
            epoch += self.sync_weights
        return calls + epoch * config.epochs

    def _normaliser_calls(self) -> list[Call]:
        """Updates the running statistics for reward and observation normalisation from the latest rollout."""
        calls: list[Call] = []
        if self.config.scale_rewards:
            for group in self.groups:
                calls += group.reward_normaliser_calls()
        if self.policy.normalises_observations:
            obs = map_tensors(self.rollout.seen["obs"], lambda x: x[:-1])
            calls += self.policy.obs_normaliser.update_calls(
                self.task.flat_parts(obs),
                env_ids=self.groups[0].env_ids,
                steps=self.config.horizon,
                shuffle_key=self.shuffle_key,
                process_group=self.process_group,
                shared_by=self.task.shared_by,
            )
        return calls
