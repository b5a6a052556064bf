"""Double DQN (van Hasselt et al. 2016) on the replay buffer, with n-step returns and optional priorities."""

import copy
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import policy as kernels
from simulacrum.learn import loop
from simulacrum.learn.agents import Agent, with_fitting_streams
from simulacrum.learn.calls import Call, Replayed, run
from simulacrum.learn.config import DQNConfig
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.engines import engine_for
from simulacrum.learn.learner import Learner
from simulacrum.learn.loop import Progress, Result
from simulacrum.learn.optimizer import Adam
from simulacrum.learn.policy import Actor, Policy
from simulacrum.learn.task import Task
from simulacrum.replay import ReplayBuffer
from simulacrum.replay.host import setter
from simulacrum.runtime.env import Env
from simulacrum.support.archive import load_exactly
from simulacrum.support.tensors import map_tensors

__all__ = ["DQN", "DQNAgent", "DQNConfig", "train"]

_MOST_STACKED = 8


def train(
    env: Any, config: DQNConfig | None = None, report: Callable[[Progress], None] | None = None, **options: Any
) -> Result:
    """As `simulacrum.learn.ppo.train`, on one device. The finished policy is greedy."""
    return loop.train(DQN, env, config or DQNConfig(), report, **options)


class DQNAgent(Agent):
    """It explores while training, and is greedy otherwise. `config.steps` paces exploration and the learning rate."""

    def __init__(self, env: Env, config: DQNConfig | None = None) -> None:
        super().__init__(env)
        self.config: Any = (config or DQNConfig()).replace(num_envs=env.num_envs).filled({})
        with torch.inference_mode(False), torch.no_grad():
            self._build(Task.of(env.interface, self.config.indicators), self.config)
        self.steps = 0

    def _build(self, task: Task, config: Any) -> None:
        env, device, world = self.env, self.env.device, ProcessGroup(self.env.device)
        self.policy = DQN.new_policy(task, config, torch.Generator().manual_seed(config.seed)).to(device)
        self.target = copy.deepcopy(self.policy.actors[0]).requires_grad_(False)
        self.optimizer = Adam(list(self.policy.actors), config.learning_rate, self._updates_in_all())
        stacked = bool(task.image and task.image[0] <= _MOST_STACKED)
        options = {name: getattr(config, name) for name in ("seed", "n_step", "gamma", "prioritized")}
        self.buffer = ReplayBuffer(
            config.capacity, device, frame_stack=stacked, beta_updates=self._updates_in_all(), **options
        )

        model, choices = env.buffers().step, {"size": task.layout.width, "lowest": int(task.lowest[0])}
        self._seen = {"obs": model.obs, **({"legal_mask": model.info["legal_mask"]} if task.masked else {})}
        self._actions, self._chance = (
            model.reward.new_empty((1, env.num_envs, *task.actions.shape), dtype=torch.int64),
            self.optimizer.weights.new_zeros(1),
        )
        self._actor = actor = Actor(self.policy, 0, self._actions, config.seed)
        tensors = actor.head, actor.streams, self._seen.get("legal_mask"), self._chance, self._actions.view(-1)
        self._acting = [*actor.thinking(0, model.obs, None), kernels.explore.bind(env.num_envs, *tensors, **choices)]
        self._set_chance = setter(self._chance)

        n, floats = config.batch_size, self._chance.new_zeros
        like = {"obs": model.obs, "next_obs": model.obs, "action": self._actions[0], "terminated": model.terminated}
        like |= {"next_mask": model.info["legal_mask"]} if task.masked else {}
        self._batch = batch = map_tensors(like, lambda x: x.new_zeros((n, *x.shape[1:])))
        batch |= {name: floats(n) for name in ("reward", "discount", "weights")}
        inputs = [batch[name] if task.image else floats((n, task.features)) for name in ("obs", "next_obs")]
        encode = [
            call
            for name, x in zip(("obs", "next_obs"), inputs, strict=True)
            if not task.image
            for call in self.policy.encoder(batch[name], None, None, x)
        ]
        values, slopes, ahead, judged = floats((4, n, task.layout.width))
        self._errors, self._target_engine = floats(n), engine_for(self.target)
        forward, backward = actor.engine.trainer(inputs[0], None, values, slopes, self.optimizer.gradient)
        tensors = (
            batch.get("next_mask"),
            batch["action"].view(-1),
            *(batch[x] for x in ("reward", "terminated", "discount", "weights")),
        )
        calls: list[Call] = [
            *encode,
            actor.engine.predictor(inputs[1], None, ahead),
            self._target_engine.predictor(inputs[1], None, judged),
            forward,
            kernels.q_slopes.bind(n, values, slopes, ahead, judged, *tensors, self._errors, **choices),
            backward,
            *self.optimizer.stepper([n], config.max_grad_norm, world),
            actor.engine.refresh,
        ]
        self._update, key = Replayed(calls, device), self._actions.new_zeros(1)
        self._rescale = (
            self.policy.scaler.observer(task.rows_of(batch["obs"]), None, 1, key, world) if self.policy.scaled else []
        )

    def act(self, obs: Any, info: Mapping[str, Any] | None = None) -> Tensor:
        if not self.training:
            return self.policy(obs, info)
        config = self.config
        left = max(0.0, 1 - self.steps / (config.exploration * config.steps)) if config.exploration else 0.0
        self._set_chance(
            0, 1.0 if self.steps < config.warmup else config.final_epsilon + (1 - config.final_epsilon) * left
        )
        _fill(self._seen, {"obs": obs, **(info or {})})
        run(self._acting)
        return self._actions[0].clone()

    def observe(self, obs: Any, action: Tensor, step: Sequence[Any]) -> None:
        if not self.training:
            return
        _, reward, terminated, truncated, info = step
        more = {}
        if "legal_mask" in self._seen:  # After a truncation the mask is the next episode's, so all actions count.
            more["next_mask"] = info["legal_mask"] | (terminated | truncated)[:, None]
        total = reward if reward.dim() == 1 else reward.flatten(1).sum(1)
        self.buffer.add_step(obs, action, (None, total, terminated, truncated, info), **more)
        self.steps += self.env.num_envs

    @torch.no_grad()
    def optimise(self) -> dict[str, Tensor]:
        """One update, once `warmup` steps have been observed. Returns the batch's errors."""
        if self.steps < self.config.warmup or not len(self.buffer):
            return {}
        sample = self.buffer.sample(self.config.batch_size)
        _fill(self._batch, vars(sample))
        if self.updates % self.config.target_every == 0:
            run(self._rescale)
            load_exactly(self.target.state_dict(), self.policy.actors[0].state_dict())
            self._target_engine.refresh()
        self._update()
        self.updates += 1
        if self.config.prioritized:  # Errors that are not finite also reach the weights, where they are noticed.
            self.buffer.update_priorities(sample.indices, self._errors.nan_to_num(0, 0, 0), check=False)
        return {"errors": self._errors.clone()}

    def modules(self) -> nn.ModuleDict:
        modules = nn.ModuleDict({"policy": self.policy, "target": self.target, "optimizer": self.optimizer})
        modules.register_buffer("streams", self._actor.streams)
        return modules

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header, stored = self.buffer.state()
        tensors = {**self.modules().state_dict(), **{f"replay.{name}": x for name, x in stored.items()}}
        return {**super().state()[0], "steps": self.steps, "replay": header}, tensors

    def restore(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        for name in ("n_step", "gamma", "prioritized"):  # The replay was made with these.
            if (saved := header["replay"]["settings"][name]) != (own := getattr(self.config, name)):
                raise ValueError(f"the agent was saved with {name} = {saved}, but this one has {own}")
        stored = {name.removeprefix("replay."): x for name, x in tensors.items() if name.startswith("replay.")}
        buffer = ReplayBuffer.from_state(header["replay"], stored, self.env.device)
        load_exactly(self.modules().state_dict(), with_fitting_streams(tensors, self._actor.streams))
        super().restore(header, tensors)
        self.buffer, self.steps = buffer, header["steps"]
        self.optimizer.schedule(self.config.learning_rate, self._updates_in_all())
        run([self._actor.engine.refresh, self._target_engine.refresh])

    def _updates_in_all(self) -> int:
        config = self.config
        return max(1, -(-(config.steps - config.warmup) // (config.num_envs * config.horizon)) + 1) * config.updates


def _fill(fixed: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, target in fixed.items():
        if name not in given:
            raise ValueError(f"this agent needs info[{name!r}]: call act(obs, info)")
        if isinstance(target, Mapping):
            _fill(target, given[name])
        elif given[name].shape != target.shape:
            raise ValueError(f"{name} must have shape {list(target.shape)}, got {list(given[name].shape)}")
        else:
            target.copy_(given[name])


class DQN(Learner):
    """A `DQNAgent` in the common training loop."""

    def __init__(self, env: Env, config: Any, world: ProcessGroup) -> None:
        if world.size > 1:
            raise ValueError("DQN runs on one device; PPO can use several")
        if config.steps <= config.warmup:
            warnings.warn(
                f"nothing will be learned: steps is {config.steps:,}, and warmup {config.warmup:,}", stacklevel=2
            )
        super().__init__(env, config, world)
        self.agent = agent = DQNAgent(env, config)
        self.policy, self.optimizer, rollout = agent.policy, agent.optimizer, self.rollout

        def acting(t: int) -> list[Call]:
            seen, actions = rollout.at(t), rollout.actions[t]
            return [lambda: actions.copy_(agent.act(seen["obs"], seen))]

        def observing(t: int) -> list[Call]:
            results = map_tensors(rollout.results, lambda x: x[t])
            step = None, results["reward"], results["terminated"], results["truncated"], results | rollout.at(t + 1)
            given = rollout.at(t)["obs"], rollout.actions[t], step
            return [lambda: agent.observe(*given)]

        self.calls = [*rollout.collector(acting, observing), *[agent.optimise] * config.updates]

    @classmethod
    def new_policy(cls, task: Task, config: Any, generator: torch.Generator) -> Policy:
        if len(task.layout.choices) != 1 or task.layout.reals or task.agents > 1 or task.turn_based:
            raise ValueError(f"DQN is for one agent that makes one discrete choice, which {task.name} is not; use PPO")
        return Policy(task, config.hidden, [[0]], config.scale_observations, generator, greedy=True)

    def start(self) -> None:
        self.rollout.start(*self.env.reset(seed=self.config.seed))

    def advance(self) -> None:
        run(self.calls)
        self.steps += self.steps_in_a_round

    def own_state(self) -> dict[str, Tensor]:
        header, tensors = self.agent.state()
        return {"agent": torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8, device="cpu"), **tensors}

    def load_own(self, state: Mapping[str, Tensor]) -> None:
        self.agent.restore(json.loads(bytes(state["agent"].tolist())), state)
