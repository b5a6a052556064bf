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
    """Loads a trained policy onto `env`'s device.

    Args:
        checkpoint: A run's folder, or a checkpoint file.
        env: A batch of the game that the policy was trained on, of any size and on any device.

    Returns:
        A `Policy`. `policy(obs, info)` gives the whole batch's actions.

    Example:
        >>> import tempfile
        >>> from simulacrum.learn import ppo
        >>> from simulacrum.learn.loading import load_policy
        >>> config = ppo.PPOConfig(steps=64, num_envs=8, horizon=8, hidden=8, episodes=8)
        >>> env = simulacrum.make("cartpole", 3, backend="torch")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result = ppo.train("cartpole", config, run_dir=folder, backend="torch", max_steps=5)
        ...     policy = load_policy(folder, env)
        >>> policy(*env.reset(seed=0)).shape
        torch.Size([3])
    """
    saved = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint.read(checkpoint)
    saved.check_env(env)
    with torch.inference_mode(False):
        task = Task.of(env.interface, saved.config.indicators)
        policy = LEARNERS[saved.algorithm].new_policy(task, saved.config, torch.Generator())
        load_exactly(policy.state_dict(prefix="policy."), saved.tensors)
        return policy.to(env.device)
