"""What the training loop needs of an algorithm, and the part that all algorithms share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.learn.config import Config
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.network_choice import Network
from simulacrum.learn.optimizer import Adam
from simulacrum.learn.policy import Policy
from simulacrum.learn.rollout import Rollout
from simulacrum.learn.task import Task
from simulacrum.runtime.env import Env
from simulacrum.runtime.scoring import Player
from simulacrum.support.archive import load_exactly
from simulacrum.support.devices import check_room
from simulacrum.support.generators import torch_generators_seeded

ConfigT = TypeVar("ConfigT", bound=Config)


class Learner(ABC, Generic[ConfigT]):
    """An algorithm that trains in rounds: one rollout, and then its updates. `env` holds this rank's rows."""

    policy: Policy
    optimizer: Adam
    runs_users_code = False  # A network or a loss.

    def __init__(self, env: Env, config: ConfigT, process_group: ProcessGroup) -> None:
        self.env = env
        self.config = config
        self.process_group = process_group
        self.task = Task.of(env.interface, config.indicators)
        self.rows = process_group.rows_of(config.num_envs)
        self.generator = torch.Generator().manual_seed(config.seed)
        self.steps = 0
        # The length that exploration is scheduled over. Lengthening a run leaves it alone, or exploration would return.
        self.planned_steps = config.steps
        self.steps_per_round = config.num_envs * config.horizon
        self.rounds = -(-config.steps // self.steps_per_round)

        bytes_per_step = sum(spec.nbytes for spec in env.interface.outputs)
        rollout_bytes = env.num_envs * (config.horizon + 1) * bytes_per_step
        check_room(rollout_bytes, env.device, f"a rollout of {self.steps_per_round:,} steps")
        self.rollout = Rollout(env, config.horizon)

    @classmethod
    @abstractmethod
    def new_policy(cls, task: Task, config: ConfigT, generator: torch.Generator, network: Network = None) -> Policy:
        """An untrained policy, on the CPU."""

    @abstractmethod
    def start(self) -> None:
        """Begins a new run."""

    @abstractmethod
    def advance(self) -> None:
        """Runs one round, and adds it to `steps`."""

    @abstractmethod
    def diagnostics(self) -> dict[str, float]:
        """Figures of the latest round, for the log. Every rank must call it. It waits for the device."""

    @abstractmethod
    def shared_state(self) -> dict[str, Tensor]:
        """The state that is the same on every rank. The policy's keys start with "policy."."""

    @abstractmethod
    def load_shared_state(self, state: Mapping[str, Tensor]) -> None: ...

    def row_state(self) -> dict[str, Tensor]:
        """The state that belongs to this rank's rows, as views of shape [rows, ...]."""
        return {}

    def forget_episodes(self) -> None:
        """Called when every row starts an episode that the last one does not lead to."""

    def seeding_users_code(self, round_number: int) -> AbstractContextManager[None]:
        """Makes its draws, such as dropout's, follow from the run's seed, so that a resumed run has the same."""
        if not self.runs_users_code:
            return nullcontext()
        seed = rng.draw_bits(self.config.seed, round_number + 1, 0, self.process_group.rank)
        return torch_generators_seeded(seed, self.env.device)

    def players(self) -> list[Player]:
        """Who holds each seat."""
        return [self.policy]

    def state(self) -> dict[str, Tensor]:
        """The whole run's state, gathered from all ranks. Every rank must call it, and only between rounds."""
        state = self.shared_state()
        by_row = self._stored_row_state()
        if self.env.savable:
            for name, tensor in self.env.state_dict().items():
                if name in self.env.interface.fields:
                    by_row[f"env.{name}"] = tensor
                else:
                    state[f"env.{name}"] = tensor
        for name, tensor in by_row.items():
            state[name] = self.process_group.all_gather_rows(tensor, self.config.num_envs)
        return state

    def load(self, state: Mapping[str, Tensor], steps: int, planned_steps: int) -> None:
        """Resumes from what `state` returned, on any number of ranks."""
        env = self.env
        ours = slice(self.rows.start, self.rows.stop)
        self.planned_steps = min(planned_steps, self.config.steps)
        self.load_shared_state(state)
        saved_rows = {key: x[ours] for key, x in state.items() if key.startswith("rows.")}
        load_exactly(self._stored_row_state(), self._unlogged_totals() | saved_rows)  # Version 1 has no totals.
        self.steps = steps
        if env.savable:
            saved = {key.removeprefix("env."): x for key, x in state.items() if key.startswith("env.")}
            env.load_state_dict({name: x[ours] if name in env.interface.fields else x for name, x in saved.items()})
            self.rollout.start(env.observe(), env.situation())
        else:
            self.rollout.start(*env.reset(seed=(self.config.seed + steps) % 2**63))
            self.rollout.stats.restart()
            self.forget_episodes()

    def _stored_row_state(self) -> dict[str, Tensor]:
        tensors = {"episode": self.rollout.stats.running.T, **self.row_state()}
        return {f"rows.{name}": x for name, x in tensors.items()} | self._unlogged_totals()

    def _unlogged_totals(self) -> dict[str, Tensor]:
        """What has been counted for the log's next line."""
        totals = {"rows.episode_totals": self.rollout.stats.totals.flatten(0, 1).T}
        return totals | ({"rows.extra_totals": self.rollout.extra_totals} if self.rollout.logged_extras else {})
