"""A trained policy, from a run's checkpoint."""

from pathlib import Path

import torch

from simulacrum.learn.checkpoints import Checkpoint, fingerprint_of_adapter
from simulacrum.learn.dqn import DQN
from simulacrum.learn.fingerprints import first_change
from simulacrum.learn.learner import Learner
from simulacrum.learn.network_choice import Network, as_saved, loaded
from simulacrum.learn.origin import lineage_of
from simulacrum.learn.policy import Policy
from simulacrum.learn.ppo import PPO
from simulacrum.learn.task import Task
from simulacrum.runtime.env import Env
from simulacrum.support.archive import load_exactly

LEARNERS: dict[str, type[Learner]] = {"ppo": PPO, "dqn": DQN}


def load_policy(checkpoint: str | Path | Checkpoint, env: Env, network: Network = None) -> Policy:
    """Loads a trained policy onto `env`'s device.

    Args:
        checkpoint: A run's folder, or a checkpoint file.
        env: A batch of the game that the policy was trained on or of a subclass, with any size, device and settings
            under which the spaces are the same. For a mixed policy, any of its members in any order.
        network: The network of your own that it was trained with, if any. A checkpoint never runs code.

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
    _check_game(saved, env)
    network = as_saved(saved.network, loaded(network))
    with torch.inference_mode(False):
        task = Task.of(env.interface, saved.config.indicators).with_members(saved.members)
        _check_adapters(saved, env)
        # The run's seed, since a network may draw tensors that its state_dict lacks, such as a random projection.
        generator = torch.Generator().manual_seed(saved.config.seed)
        policy = LEARNERS[saved.algorithm].new_policy(task, saved.config, generator, network)
        misfit = f"the policy was trained on {saved.spaces or 'other spaces'}, and {env.name} has {task.spaces}"
        try:
            load_exactly(policy.state_dict(prefix="policy."), saved.tensors)
        except ValueError as error:
            cause = "this is not the network that was trained" if saved.spaces == task.spaces else misfit
            raise ValueError(f"{cause}; {error}") from None
        if saved.spaces not in (None, task.spaces):
            raise ValueError(misfit)
        return policy.to(env.device).for_env(env)


def _check_game(saved: Checkpoint, env: Env) -> None:
    if saved.members and env.interface.adapters:
        return
    if saved.members:
        raise ValueError(
            f"the checkpoint was trained on the mixed batch {saved.env}, not {env.name}. "
            f"To play one member, make a mixed batch of it alone, as in make([{next(iter(saved.members))!r}])"
        )
    if env.interface.adapters or not set(saved.lineage) & set(lineage_of(env)):
        kind = "the mixed batch " if env.interface.adapters else ""
        raise ValueError(f"the checkpoint was trained on {saved.env}, not {kind}{env.name}")


def _check_adapters(saved: Checkpoint, env: Env) -> None:
    if saved.adapter_fingerprints is None:
        return
    for adapter in env.interface.adapters:
        path = first_change(saved.adapter_fingerprints[adapter.name], fingerprint_of_adapter(adapter))
        if path is not None:
            raise ValueError(
                f"{adapter.name}'s adapter has changed since training, in {path}. "
                "From Python, pass the same adapters= as in training"
            )
