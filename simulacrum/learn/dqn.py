"""Double DQN (van Hasselt et al. 2016) on the replay buffer, with n-step returns and optional prioritised replay."""

import copy
import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulacrum.contract.outputs import Observation
from simulacrum.kernels.library import policy as policy_kernels
from simulacrum.learn import loop
from simulacrum.learn.acting import Actor
from simulacrum.learn.agents import Agent, with_fitting_rng_states
from simulacrum.learn.config import DQNConfig
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.final_masks import FinalMasks
from simulacrum.learn.graphs import Graphed, in_turn
from simulacrum.learn.inputs import Unencoded
from simulacrum.learn.learner import Learner
from simulacrum.learn.loop import Progress, Result
from simulacrum.learn.native import engine_for
from simulacrum.learn.network_choice import Network, NetworkChoice
from simulacrum.learn.optimizer import Adam
from simulacrum.learn.policy import Policy
from simulacrum.learn.task import Task
from simulacrum.replay import ReplayBuffer
from simulacrum.replay.host import setter
from simulacrum.runtime.env import Env
from simulacrum.runtime.factory import EnvSource
from simulacrum.support.archive import load_exactly
from simulacrum.support.tensors import map_tensors

__all__ = ["DQN", "DQNAgent", "DQNConfig", "train"]

_MAX_STACKED_FRAMES = 8


def train(
    env: EnvSource, config: DQNConfig | None = None, report: Callable[[Progress], None] | None = None, **options: Any
) -> Result:
    """Trains DQN on one device. The arguments and the result are those of `ppo.train`, and the policy is greedy.

    Example:
        >>> from simulacrum.learn.dqn import DQNConfig, train
        >>> config = DQNConfig(steps=64, num_envs=8, warmup=32, batch_size=8, capacity=64, hidden=8, episodes=8)
        >>> train("cartpole", config, backend="torch", max_steps=5).mean_return
        5.0
    """
    return loop.train(DQN, env, config or DQNConfig(), report, **options)


class DQNAgent(Agent):
    """Double DQN for a loop of your own. It is epsilon-greedy while training, and greedy after `eval()`.

    Args:
        env: A batch in which one agent makes one discrete choice.
        config: The settings, with `num_envs` taken from `env`. Epsilon and the learning rate are annealed on the
            assumption that training lasts for `config.steps`.
        network: "mlp", "cnn", or a feed-forward network of your own, as `train` takes it.

    Example:
        >>> from simulacrum.learn.dqn import DQNAgent, DQNConfig
        >>> env = simulacrum.make("cartpole", 8, backend="torch")
        >>> agent = DQNAgent(env, DQNConfig(warmup=32, batch_size=8, capacity=64, hidden=8))
        >>> obs, info = env.reset(seed=0)
        >>> for _ in range(5):
        ...     actions = agent.act(obs, info)
        ...     step = env.step(actions)
        ...     agent.observe(obs, actions, step)
        ...     figures = agent.optimise()
        ...     obs, info = step.obs, step.info
        >>> agent.updates, figures["errors"].shape
        (2, torch.Size([8]))
    """

    def __init__(self, env: Env, config: DQNConfig | None = None, network: Network = None) -> None:
        super().__init__(env)
        self.config = (config or DQNConfig()).replace(num_envs=env.num_envs).filled({})
        self.steps = 0
        self.planned_steps = self.config.steps  # Epsilon is annealed over the first `exploration` of these.
        self._final_masks = FinalMasks(env) if env.interface.masked else None
        with torch.inference_mode(False), torch.no_grad():
            task = Task.of(env.interface, self.config.indicators)
            self._build_networks_and_buffer(task, network)
            self._bind_acting(task)
            self._bind_update(task)

    def _build_networks_and_buffer(self, task: Task, network: Network) -> None:
        config = self.config
        device = self.env.device
        self.policy = DQN.new_policy(task, config, torch.Generator().manual_seed(config.seed), network).to(device)
        self.target = copy.deepcopy(self.policy.actors[0]).requires_grad_(False)
        self._target_engine = engine_for(self.target)
        self.optimizer = Adam(list(self.policy.actors), config.learning_rate, self._total_updates())
        image = task.obs_parts.get(None)
        has_frames = image is not None and image.is_image and len(image.shape) == 3
        self.buffer = ReplayBuffer(
            config.capacity,
            device,
            frame_stack=image is not None and has_frames and image.shape[0] <= _MAX_STACKED_FRAMES,
            beta_updates=self._total_updates(),
            seed=config.seed,
            n_step=config.n_step,
            gamma=config.gamma,
            prioritized=config.prioritized,
        )

    def _bind_acting(self, task: Task) -> None:
        """Makes the calls from an observation, copied into `_seen`, to epsilon-greedy `_actions`."""
        env = self.env
        example = env.buffers().step
        self._seen = {"obs": example.obs}
        if task.masked:
            self._seen["legal_mask"] = example.info["legal_mask"]
        self._actions = torch.empty((1, env.num_envs, *task.actions.shape), dtype=torch.int64, device=env.device)
        self._actor = Actor(self.policy, 0, self._actions, self.config.seed)
        epsilon = self.optimizer.weights.new_zeros(1)
        self._set_epsilon = setter(epsilon)
        epsilon_greedy = policy_kernels.epsilon_greedy.bind(
            env.num_envs,
            q_values=self._actor.outputs,
            rng_states=self._actor.rng_states,
            legal_mask=self._seen.get("legal_mask"),
            epsilon=epsilon,
            actions=self._actions.view(-1),
            num_actions=task.action_head.width,
            action_start=int(task.action_start[0]),
        )
        self._choose_actions = in_turn(self._actor.bind_forward(example.obs, {}), epsilon_greedy)

    def _bind_update(self, task: Task) -> None:
        """Makes the calls from a sample of the replay buffer, copied into `_batch`, to one gradient step."""
        device = self.env.device
        process_group = ProcessGroup(device)
        online_engine = self._actor.engine
        n = self.config.batch_size
        zeros = self.optimizer.weights.new_zeros

        examples = {"obs": self._seen["obs"], "next_obs": self._seen["obs"], "action": self._actions[0]}
        if task.masked:
            examples["next_mask"] = self._seen["legal_mask"]
        batch = self._batch = map_tensors(examples, lambda x: x.new_zeros((n, *x.shape[1:])))
        batch.update(terminated=zeros(n, dtype=torch.bool), reward=zeros(n), discount=zeros(n), weights=zeros(n))

        encoder = self.policy.encoder
        inputs, next_inputs = Unencoded(encoder, batch["obs"]), Unencoded(encoder, batch["next_obs"])

        q_values, q_gradient, next_q_values, next_target_q_values = zeros((4, n, task.action_head.width))
        self.td_errors = zeros(n)
        forward, backward = online_engine.bind_passes(inputs, None, q_values, q_gradient, self.optimizer.gradient)
        loss_gradient = policy_kernels.q_loss_gradient.bind(
            n,
            q_values=q_values,
            q_gradient=q_gradient,
            next_q_values=next_q_values,
            next_target_q_values=next_target_q_values,
            next_legal_mask=batch.get("next_mask"),
            action=batch["action"].view(-1),
            reward=batch["reward"],
            terminated=batch["terminated"],
            discount=batch["discount"],
            importance_weights=batch["weights"],
            td_errors=self.td_errors,
            num_actions=task.action_head.width,
            action_start=int(task.action_start[0]),
        )
        update = in_turn(
            online_engine.bind_prediction(next_inputs, None, next_q_values),
            self._target_engine.bind_prediction(next_inputs, None, next_target_q_values),
            forward,
            loss_gradient,
            backward,
            self.optimizer.bind_step([n], self.config.max_grad_norm, process_group),
            online_engine.bind_sync(self.optimizer.weights),
        )
        self._update = Graphed(update, device)
        shuffle_key = self._actions.new_zeros(1)
        self._update_normaliser = encoder.bind_normaliser_update(batch["obs"], None, 1, shuffle_key, process_group)

    def act(self, obs: Observation, info: Mapping[str, Any] | None = None) -> Tensor:
        if not self.training:
            return self.policy(obs, info)
        self._set_epsilon(0, self.epsilon())
        _copy_into(self._seen, {"obs": obs, **(info or {})})
        self._choose_actions()
        if self._final_masks:
            self._final_masks.before_step()
        return self._actions[0].clone()

    def epsilon(self) -> float:
        """It is 1 during the warm-up, and is annealed linearly over the first `exploration` of training."""
        config = self.config
        if self.steps < config.warmup:
            return 1.0
        if not config.exploration:
            return config.final_epsilon
        fraction_left = max(0.0, 1 - self.steps / (config.exploration * self.planned_steps))
        return config.final_epsilon + (1 - config.final_epsilon) * fraction_left

    def observe(self, obs: Observation, action: Tensor, step: Sequence[Any]) -> None:
        if not self.training:
            return
        _, reward, terminated, truncated, info = step
        extras = {}
        if self._final_masks:
            extras["next_mask"] = self._final_masks.after_step(action, terminated, truncated, info)
        summed_reward = reward if reward.dim() == 1 else reward.flatten(1).sum(1)
        self.buffer.add_step(obs, action, (None, summed_reward, terminated, truncated, info), **extras)
        self.steps += self.env.num_envs

    @torch.no_grad()
    def optimise(self) -> dict[str, Tensor]:
        """Takes one gradient step, once `warmup` steps have been observed.

        Returns the batch's TD errors as `{"errors": float32[batch_size]}`, or `{}` during the warm-up.
        """
        if self.steps < self.config.warmup or not len(self.buffer):
            return {}
        sample = self.buffer.sample(self.config.batch_size)
        _copy_into(self._batch, vars(sample))
        if self.updates % self.config.target_every == 0:
            self._update_normaliser()
            load_exactly(self.target.state_dict(), self.policy.actors[0].state_dict())
            self._target_engine.sync_weights()
        self._update()
        self.updates += 1
        if self.config.prioritized:  # Errors that are not finite also reach the weights, where they are noticed.
            self.buffer.update_priorities(sample.indices, self.td_errors.nan_to_num(0, 0, 0), check=False)
        return {"errors": self.td_errors.clone()}

    def modules(self) -> nn.ModuleDict:
        """All that is saved, apart from the replay buffer and the counters."""
        modules = nn.ModuleDict({"policy": self.policy, "target": self.target, "optimizer": self.optimizer})
        modules.register_buffer("streams", self._actor.rng_states)
        return modules

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header, _ = super().state()
        replay_header, replay_tensors = self.buffer.state()
        tensors = {**self.modules().state_dict(), **{f"replay.{name}": x for name, x in replay_tensors.items()}}
        return {**header, "steps": self.steps, "replay": replay_header}, tensors

    def restore(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        for name in ("n_step", "gamma", "prioritized"):  # The saved transitions depend on these.
            saved = header["replay"]["settings"][name]
            own = getattr(self.config, name)
            if saved != own:
                raise ValueError(f"the agent was saved with {name} = {saved}, but this one has {own}")
        replay_tensors = {name.removeprefix("replay."): x for name, x in tensors.items() if name.startswith("replay.")}
        buffer = ReplayBuffer.from_state(header["replay"], replay_tensors, self.env.device)
        load_exactly(self.modules().state_dict(), with_fitting_rng_states(tensors, self._actor.rng_states))
        super().restore(header, tensors)
        self.buffer = buffer
        self.steps = header["steps"]
        self.optimizer.set_annealing(self.config.learning_rate, self._total_updates())
        self._actor.engine.sync_weights()
        self._target_engine.sync_weights()

    def _total_updates(self) -> int:
        config = self.config
        rounds_after_warmup = -(-(config.steps - config.warmup) // (config.num_envs * config.horizon))
        return max(1, rounds_after_warmup + 1) * config.updates


def _copy_into(targets: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Both are nested dicts of tensors. `given` may have more entries."""
    for name, target in targets.items():
        if name not in given:
            raise ValueError(f"this agent needs info[{name!r}]: call act(obs, info)")
        if isinstance(target, Mapping):
            _copy_into(target, given[name])
        elif given[name].shape != target.shape:
            raise ValueError(f"{name} must have shape {list(target.shape)}, got {list(given[name].shape)}")
        else:
            target.copy_(given[name])


class DQN(Learner[DQNConfig]):
    """A `DQNAgent` in the common training loop."""

    def __init__(self, env: Env, config: DQNConfig, process_group: ProcessGroup, network: Network = None) -> None:
        if process_group.size > 1:
            raise ValueError("DQN runs on one device; PPO can use several")
        if config.steps <= config.warmup:
            warnings.warn(
                f"nothing will be learned: steps is {config.steps:,}, and warmup {config.warmup:,}", stacklevel=2
            )
        super().__init__(env, config, process_group)
        agent = self.agent = DQNAgent(env, config, network)
        self.policy = agent.policy
        self.optimizer = agent.optimizer
        self.runs_users_code = self.policy.has_own_network

        # For each step of a rollout: what was seen, the actions, and the step as `observe` takes it.
        rollout = self.rollout
        self._steps = []
        for t in range(rollout.horizon):
            results = rollout.results_at(t)
            info = results | rollout.seen_at(t + 1)
            step = None, results["reward"], results["terminated"], results["truncated"], info
            self._steps.append((rollout.seen_at(t), rollout.actions[t], step))

    @classmethod
    def new_policy(cls, task: Task, config: DQNConfig, generator: torch.Generator, network: Network = None) -> Policy:
        head = task.action_head
        if len(head.discrete_sizes) != 1 or head.continuous_dims or task.agents > 1 or task.turn_based:
            raise ValueError(f"DQN is for one agent that makes one discrete choice, which {task.name} is not; use PPO")
        choice = NetworkChoice.of(network, task)
        policy = Policy(task, choice, config.hidden, [[0]], config.scale_observations, generator, gives_q_values=True)
        if policy.is_recurrent:
            raise ValueError("DQN replays single steps, so it takes only feed-forward networks; use PPO")
        return policy

    def start(self) -> None:
        self.rollout.start(*self.env.reset(seed=self.config.seed))

    def advance(self) -> None:
        rollout, agent = self.rollout, self.agent
        with self.seeding_users_code(self.steps // self.steps_per_round):
            rollout.begin()
            for t, (seen, actions, step) in enumerate(self._steps):
                actions.copy_(agent.act(seen["obs"], seen))
                rollout.step(t)
                agent.observe(seen["obs"], actions, step)
            rollout.finish()
            for _ in range(self.config.updates):
                agent.optimise()
        self.steps += self.steps_per_round

    def diagnostics(self) -> dict[str, float]:
        """The loss is the Huber loss of the latest batch's TD errors."""
        errors = self.agent.td_errors
        return {
            "value_loss": float(F.huber_loss(errors, torch.zeros_like(errors))) if self.agent.updates else math.nan,
            "epsilon": self.agent.epsilon(),
            "learning_rate": self.optimizer.learning_rate(self.config.updates),
        }

    def shared_state(self) -> dict[str, Tensor]:
        header, tensors = self.agent.state()
        header_bytes = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8, device="cpu")
        return {"agent": header_bytes, **tensors}

    def load_shared_state(self, state: Mapping[str, Tensor]) -> None:
        header = json.loads(bytes(state["agent"].tolist()))
        self.agent.restore(header, state)
        self.agent.planned_steps = self.planned_steps
