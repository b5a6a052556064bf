"""A trained policy, from a run's checkpoint."""

from pathlib import Path

import torch

from simulacrum.learn.checkpoints import Checkpoint
from simulacrum.learn.dqn import DQN
from simulacrum.learn.learner import Learner
from simulacrum.learn.policy import Policy
from simulacrum.learn.ppo import PPO
from simulacrum.learn.task import Task
from simulacrum.runtime.env import Env
from simulacrum.support.archive import load_exactly

LEARNERS: dict[str, type[Learner]] = {"ppo": PPO, "dqn": DQN}


def load_policy(checkpoint: str | Path | Checkpoint, env: Env) -> Policy:
    """For the game that it was trained on, at any batch size and on any device. It takes a run's folder too."""
    saved = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint.read(checkpoint)
    saved.check_env(env)
    with torch.inference_mode(False):
        policy = LEARNERS[saved.algorithm].new_policy(
            Task.of(env.interface, saved.config.indicators), saved.config, torch.Generator()
        )
        load_exactly(policy.state_dict(prefix="policy."), saved.tensors)
        return policy.to(env.device)
