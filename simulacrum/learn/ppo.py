"""Proximal policy optimisation (Schulman et al. 2017), for one agent, a team, self-play or a mixed batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import policy as kernels
from simulacrum.kernels.library import returns, training
from simulacrum.learn import loop
from simulacrum.learn.calls import Call, Replayed, run
from simulacrum.learn.config import LEARNER, PPOConfig
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.engines import engine_for
from simulacrum.learn.learner import Learner
from simulacrum.learn.loop import Progress, Result
from simulacrum.learn.optimizer import Adam
from simulacrum.learn.policy import Actor, Policy, network_for
from simulacrum.learn.scaling import Scaler
from simulacrum.learn.task import Task
from simulacrum.runtime.env import Env
from simulacrum.runtime.mixed import MixedEnv
from simulacrum.runtime.scoring import Lineup, seeded_streams
from simulacrum.support.archive import load_exactly
from simulacrum.support.dynamo import uncompiled
from simulacrum.support.tensors import map_tensors

__all__ = ["PPO", "PPOConfig", "Progress", "Result", "advantages", "train"]


def train(
    env: Any, config: PPOConfig | None = None, report: Callable[[Progress], None] | None = None, **options: Any
) -> Result:
    """Train on `make(env, **options)`, then score the policy on episodes that it has not seen.

    Four options are ours. `run_dir` is a new folder for the checkpoint, the log and the curve; without one nothing
    is written. `resume` is such a folder or a checkpoint. `distributed=True` shares the batch among torchrun's ranks.
    `before_round(env, steps)` is called before each rollout, to tune the env or to switch rows of a mixed batch.
    """
    return loop.train(PPO, env, config or PPOConfig(), report, **options)


@uncompiled
def advantages(
    reward: Tensor, value: Tensor, final_value: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimates for [T, N] tensors, in float32 and as one kernel.

    `final_value` is that of `info["final_obs"]`: it counts at a truncation, and not at a termination.
    """
    given = [reward, value, final_value, terminated, truncated]
    if any(x.dim() != 2 or x.shape != reward.shape or x.device != reward.device for x in given):
        raise ValueError(f"all five tensors must be [T, N] on one device, got {[list(x.shape) for x in given]}")
    if not terminated.dtype == truncated.dtype == torch.bool:
        raise TypeError(f"the flags must be bool, got {terminated.dtype} and {truncated.dtype}")
    out = torch.empty(reward.shape, dtype=torch.float32, device=reward.device)
    tensors = reward[..., None], terminated, truncated, value[..., None].float(), final_value[..., None].float()
    constants = {"steps": len(reward), "seats": 1, "terms": 1, "gamma": float(gamma), "lam": float(lam)}
    returns.advantages(reward.shape[1], *tensors, *[None] * 5, out[..., None], None, **constants, final_everywhere=True)
    return out


def team_of(task: Task, config: Any) -> list[str]:
    """Who holds each seat."""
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


class PPO(Learner):
    def __init__(self, env: Env, config: Any, world: ProcessGroup) -> None:
        super().__init__(env, config, world)
        task, rollout, device = self.task, self.rollout, env.device
        if config.minibatches > config.horizon * (config.num_envs // world.size):
            raise ValueError(f"minibatches is {config.minibatches}, more than a rollout's num_envs * horizon samples")
        if config.switch_every and not (task.envs and env.savable):
            raise ValueError("switch_every is for a mixed batch of our own envs")
        if config.random_moves and not (task.turn_based and len(task.layout.choices) == 1):
            raise ValueError("random_moves is for a turn-based game with one discrete action")
        self.policy, self.team = self.new_policy(task, config, self.generator).to(device), team_of(task, config)
        self.key = seeded_streams(config.seed, 2, torch.zeros(1, dtype=torch.int64, device=device))
        self.groups = groups = [_Group(self, number) for number in range(len(self.policy.groups))]
        networks = [x for actor, group in zip(self.policy.actors, groups, strict=True) for x in (actor, group.critic)]
        self.optimizer = Adam(networks, config.learning_rate, self._updates())
        # Scripted players choose for every seat, and the learners then overwrite their own.
        scripted = [name for name in self.team if name != LEARNER]
        fixed = [scripted[0] if name == LEARNER else name for name in self.team] if scripted else []
        self.lineup = Lineup(env, fixed, config.seed, self.rows.start) if fixed else None

        collect = rollout.collector(self._acting)
        rescale = [call for group in groups for call in group.measuring_returns()]
        if self.policy.scaled:
            seen = task.rows_of(map_tensors(rollout.seen["obs"], lambda x: x[:-1]))
            rescale += self.policy.scaler.observer(seen, groups[0].envs, config.horizon, self.key, world, task.sharing)
        self.refresh = [engine.refresh for group in groups for engine in (group.actor.engine, group.engine)]
        self.warm_up = [*collect, *rescale]
        self.collect = Replayed(collect, device, capturable=env.backend == "triton" and not fixed and not task.envs)
        # The scalers move last, so that the update sees the inputs that the rollout saw.
        self.update = Replayed([*self._updating(groups), *rescale], device)

    @classmethod
    def new_policy(cls, task: Task, config: Any, generator: torch.Generator) -> Policy:
        seats = [seat for seat, name in enumerate(team_of(task, config)) if name == LEARNER]
        groups = [seats] if config.shared_policy else [[seat] for seat in seats]
        return Policy(task, config.hidden, groups, config.scale_observations, generator)

    def start(self) -> None:
        """A first rollout only gives the scalers their start, and is not counted."""
        self.rollout.start(*self.env.reset(seed=self.config.seed))
        run(self.warm_up)
        if self.task.turn_based:
            self.env.interface.check_players(self.rollout.seen["player"])

    def advance(self) -> None:
        every, env = self.config.switch_every, self.env
        if every and self.steps // every > max(0, self.steps - self.steps_in_a_round) // every:
            assert isinstance(env, MixedEnv)
            env.switch((self.rollout.seen["env_id"][-1] + 1) % len(env.adapters))
        # Held noise biases the gradient, so it is only for the start. In a mixed batch it led pendulum astray.
        early = 4 * self.steps < self.config.steps
        for group in self.groups * (self.config.noise_hold > 1):
            group.actor.hold_noise(choices=early, reals=early and not self.task.envs)
        self.collect()
        self.update()
        self.steps += self.steps_in_a_round

    def players(self) -> list[Any]:
        return [self.policy if name == LEARNER else name for name in self.team]

    def own_state(self) -> dict[str, Tensor]:
        modules = nn.ModuleDict(
            {"policy": self.policy, "groups": nn.ModuleList(self.groups), "optimizer": self.optimizer}
        )
        return {**modules.state_dict(), "key": self.key}

    def by_row(self) -> dict[str, Tensor]:
        tensors = {"scripted": self.lineup.streams} if self.lineup else {}
        for number, group in enumerate(self.groups):
            tensors |= {f"{number}.streams": group.actor.streams, f"{number}.discounted": group.discounted}
        return {name: x.view(self.env.num_envs, -1) for name, x in tensors.items()}

    def load_own(self, state: Mapping[str, Tensor]) -> None:
        load_exactly(self.own_state(), state)
        self.optimizer.schedule(self.config.learning_rate, self._updates())
        run(self.refresh)

    def _updates(self) -> int:
        return self.rounds * self.config.epochs * self.config.minibatches

    def _acting(self, t: int) -> list[Call]:
        seen, actions, lineup = self.rollout.at(t), self.rollout.actions[t], self.lineup
        calls: list[Call] = [lambda: actions.copy_(lineup(seen["obs"], seen))] if lineup else []
        return calls + [call for group in self.groups for call in group.acting(t, seen)]

    def _updating(self, groups: list["_Group"]) -> list[Call]:
        config = self.config
        samples = [
            self.steps_in_a_round * len(seats) / config.minibatches for seats in self.policy.groups for _ in range(2)
        ]
        step = [*self.optimizer.stepper(samples, config.max_grad_norm, self.world), *self.refresh]
        epoch: list[Call] = [partial(self.key.add_, 4), *(group.shuffle for group in groups)]
        for part in range(config.minibatches):
            for number, group in enumerate(groups):
                epoch += group.learning(part, *self.optimizer.gradients[2 * number :][:2])
            epoch += step
        return [call for group in groups for call in group.judging()] + epoch * config.epochs


class _Group(nn.Module):
    """The seats that share one actor and one critic."""

    def __init__(self, ppo: PPO, number: int) -> None:
        super().__init__()
        task, config, rollout = ppo.task, ppo.config, ppo.rollout
        self.task, self.config, self.rollout, self.world, self.key = task, config, rollout, ppo.world, ppo.key
        self.critic = network_for(task, config.hidden, task.values, 1.0, ppo.generator)
        self.reward_scaler = Scaler(len(task.envs), 1, centred=False)
        self.advantage_scaler = Scaler(len(task.envs), 1, remember=False)
        self.to(ppo.env.device)
        self.engine = engine_for(self.critic)
        chosen = rollout.actions.clone() if config.random_moves else rollout.actions
        self.actor = actor = Actor(ppo.policy, number, chosen, config.seed, ppo.rows.start)

        steps, floats = config.horizon, actor.log_prob.new_zeros
        self.inputs = (rollout.seen["obs"] if task.image else actor.features).flatten(0, 1)
        self.envs = rollout.seen["env_id"][:-1].flatten() if task.envs else None
        self.reward = rollout.reward.view(steps, -1, task.terms)
        self.values, self.discounted = floats((steps + 1, actor.rows, task.values)), floats(actor.rows)
        self.advantages, self.targets, self.final_values = floats((3, steps, actor.rows, task.values))
        order = self.key.new_empty(steps * actor.rows)
        self.shuffle = training.shuffle.bind(len(order), order, self.key, steps=steps, rows=actor.rows)
        self.minibatches = order.tensor_split(config.minibatches)
        self.scratch = [floats((2, len(self.minibatches[0]), width)) for width in (task.layout.width, task.values)]
        # The steps that the critic learns from, and those in which the actor's choice was played.
        self.real = rollout.results["valid"].flatten() if ppo.env.interface.has_idle_steps else None
        self.played = torch.ones_like(order, dtype=torch.bool) if config.random_moves else self.real
        self.constants = {"steps": steps, "seats": task.agents, "gamma": config.gamma}

    def acting(self, t: int, seen: dict[str, Any]) -> list[Call]:
        actor, task = self.actor, self.task
        calls = actor.acting(t, seen["obs"], seen, hold=self.config.noise_hold)
        if self.config.random_moves and self.played is not None:
            tensors = actor.choices[t].view(-1), self.rollout.actions[t].view(-1), self.played.view(-1, actor.rows)[t]
            constants = {"size": task.layout.width, "lowest": int(task.lowest[0]), "chance": self.config.random_moves}
            calls.append(kernels.slip.bind(actor.rows, actor.streams, seen.get("legal_mask"), *tensors, **constants))
        return calls

    def measuring_returns(self) -> list[Call]:
        if not self.config.scale_rewards:
            return []
        rollout, actor, sums = self.rollout, self.actor, torch.empty_like(self.actor.log_prob)
        tensors = self.reward, rollout.terminated, rollout.truncated, actor.sources, self.discounted, sums
        discount = returns.discounted.bind(
            actor.rows, *tensors, **self.constants, terms=self.task.terms // self.task.values
        )
        return [discount, *self.reward_scaler.observer([sums.view(-1, 1)], self.envs, len(sums), self.key, self.world)]

    def judging(self) -> list[Call]:
        """The calls from a rollout to its advantages and value targets."""
        task, rollout, actor, last = self.task, self.rollout, self.actor, self.rollout.at(-1)
        calls = (
            []
            if task.image
            else actor.policy.encoder(last["obs"], actor.sources, last.get("env_id"), actor.features[-1])
        )
        calls += [self.engine.predictor(self.inputs, None, self.values.flatten(0, 1)), self._valuing_final_obs()]
        tensors = (
            *(self.reward, rollout.terminated, rollout.truncated, self.values, self.final_values, actor.sources),
            *(rollout.seen.get("env_id"), self.reward_scaler.scale, rollout.seen.get("player")),
            *(rollout.results.get("final_player") if task.turn_based else None, self.advantages, self.targets),
        )
        calls.append(
            returns.advantages.bind(
                actor.rows, *tensors, **self.constants, terms=task.terms, lam=self.config.gae_lambda
            )
        )
        own = self.advantages.flatten(0, 1)[:, :1]
        return calls + self.advantage_scaler.observer([own], self.envs, rollout.horizon, self.key, self.world)

    def _valuing_final_obs(self) -> Call:
        """Only truncations need it. A CPU picks those out; a GPU could not without waiting, and values them all."""
        task, rollout, actor, out = self.task, self.rollout, self.actor, self.final_values.flatten(0, 1)
        final_obs = map_tensors(rollout.results["final_obs"], lambda x: x.flatten(0, 1))
        everyone = torch.arange(self.reward.shape[:2].numel(), device=out.device).view(rollout.horizon, -1)
        sources = (everyone if actor.sources is None else everyone[:, actor.sources]).flatten()

        def valuing(rows: Tensor, values: Tensor) -> list[Call]:
            if task.image:
                return [self.engine.predictor(final_obs, rows, values)]
            features = values.new_empty((len(rows), self.inputs.shape[1]))
            return [
                *actor.policy.encoder(final_obs, rows, self.envs, features),
                self.engine.predictor(features, None, values),
            ]

        if not out.is_cpu:
            return partial(run, valuing(sources, out))

        def value_truncations() -> None:
            if rollout.truncated.any():
                rows = (
                    rollout.truncated[..., None]
                    .expand(-1, -1, actor.rows // rollout.env.num_envs)
                    .flatten()
                    .nonzero()[:, 0]
                )
                run(valuing(sources[rows], values := out[rows]))
                out[rows] = values

        return value_truncations

    def learning(self, part: int, of_actor: Tensor, of_critic: Tensor) -> list[Call]:
        """The calls that write one minibatch's two gradients."""
        task, config, actor, rows = self.task, self.config, self.actor, self.minibatches[part]
        head, values = (pair[:, : len(rows)] for pair in self.scratch)
        masks = self.rollout.seen["legal_mask"] if task.masked and actor.masks is None else actor.masks
        tensors = (
            *(
                None if masks is None else masks.view(-1, sum(task.layout.choices)),
                self.envs,
                actor.lowest,
                actor.scales,
            ),
            *(*actor.drawn(), actor.log_prob.flatten(), self.played, self.advantages.flatten(0, 1)),
            *(self.advantage_scaler.centre, self.advantage_scaler.scale),
        )
        constants = {"layout": task.layout, "clip": config.clip, "entropy_weight": config.entropy_weight}
        act, act_back = actor.engine.trainer(self.inputs, rows, head[0], head[1], of_actor)
        judge, judge_back = self.engine.trainer(self.inputs, rows, values[0], values[1], of_critic)
        return [
            *(act, kernels.policy_slopes.bind(len(rows), *head, rows, *tensors, **constants), act_back),
            *(
                judge,
                kernels.value_slopes.bind(
                    len(rows), *values, rows, self.targets.flatten(0, 1), self.real, width=task.values
                ),
                judge_back,
            ),
        ]
