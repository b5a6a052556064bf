"""What the training loop needs of an algorithm, and the part that all algorithms share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.optimizer import Adam
from simulacrum.learn.policy import Policy
from simulacrum.learn.rollout import Rollout
from simulacrum.learn.task import Task
from simulacrum.runtime.env import Env
from simulacrum.support.archive import load_exactly
from simulacrum.support.devices import check_room


class Learner(ABC):
    """`config` has every setting decided, and `env` holds this rank's rows."""

    policy: Policy
    optimizer: Adam

    def __init__(self, env: Env, config: Any, world: ProcessGroup) -> None:
        self.env, self.config, self.world = env, config, world
        self.task, self.rows = Task.of(env.interface, config.indicators), world.share(config.num_envs)
        self.steps, self.steps_in_a_round = 0, config.num_envs * config.horizon
        self.rounds = -(-config.steps // self.steps_in_a_round)
        self.generator = torch.Generator().manual_seed(config.seed)
        each_step = sum(spec.nbytes for spec in env.interface.outputs) + 4 * self.task.features * self.task.agents
        check_room(
            env.num_envs * (config.horizon + 1) * each_step, env.device, f"a rollout of {self.steps_in_a_round:,} steps"
        )
        self.rollout = Rollout(env, config.horizon)

    @classmethod
    @abstractmethod
    def new_policy(cls, task: Task, config: Any, generator: torch.Generator) -> Policy: ...

    @abstractmethod
    def start(self) -> None:
        """Begin a new run."""

    @abstractmethod
    def advance(self) -> None:
        """One round of playing and learning, which adds to `steps`."""

    @abstractmethod
    def own_state(self) -> dict[str, Tensor]:
        """All that the ranks have in common. The policy's part is under "policy."."""

    @abstractmethod
    def load_own(self, state: Mapping[str, Tensor]) -> None: ...

    def by_row(self) -> dict[str, Tensor]:
        """Tensors with a part for each of this rank's rows, as views [rows, ...]."""
        return {}

    def players(self) -> list[Any]:
        """Who holds each seat."""
        return [self.policy]

    def state(self) -> dict[str, Tensor]:
        """On every rank, the state of all. Only between rounds."""
        env, state = self.env, self.own_state()
        rows = {f"rows.{name}": x for name, x in self._by_row().items()}
        for name, tensor in (env.state_dict() if env.savable else {}).items():
            (rows if name in env.interface.fields else state)[f"env.{name}"] = tensor
        return state | {name: self.world.join_rows(x, self.config.num_envs) for name, x in rows.items()}

    def load(self, state: Mapping[str, Tensor], steps: int) -> None:
        env, ours = self.env, slice(self.rows.start, self.rows.stop)
        self.load_own(state)
        load_exactly(
            {f"rows.{k}": x for k, x in self._by_row().items()},
            {k: x[ours] for k, x in state.items() if k.startswith("rows.")},
        )
        self.steps = steps
        if env.savable:
            fields = {name.removeprefix("env."): x for name, x in state.items() if name.startswith("env.")}
            env.load_state_dict({name: x[ours] if name in env.interface.fields else x for name, x in fields.items()})
            self.rollout.start(env.observe(), env.situation())
        else:
            self.rollout.start(*env.reset(seed=(self.config.seed + steps) % 2**63))
            self.rollout.stats.restart()

    def _by_row(self) -> dict[str, Tensor]:
        return {"episode": self.rollout.stats.running.T, **self.by_row()}
