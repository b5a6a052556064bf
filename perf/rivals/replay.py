"""Other libraries' replay buffers, each with `add`, `sample` and, given priorities, `update`."""

from typing import Any

import torch

Batch = dict[str, torch.Tensor]


class StableBaselines:
    def __init__(self, capacity: int, model: Batch) -> None:
        from gymnasium import spaces
        from stable_baselines3.common.buffers import ReplayBuffer

        obs: Any = model["obs"].numpy()
        seen = spaces.Box(0, 255, obs.shape[1:], obs.dtype)
        self.buffer = ReplayBuffer(capacity, seen, spaces.Discrete(6), "cpu", len(obs))
        self.sample = self.buffer.sample

    def prepared(self, batch: Batch) -> Any:
        """It is handed NumPy arrays, and the truncations in its own form."""
        arrays = [batch[name].numpy() for name in ("obs", "next_obs", "action", "reward", "terminated")]
        return [*arrays, [{"TimeLimit.truncated": flag} for flag in batch["truncated"].tolist()]]

    def add(self, arrays: Any) -> None:
        self.buffer.add(*arrays)


class TorchRL:
    def __init__(self, capacity: int, prioritized: bool) -> None:
        from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer, ReplayBuffer

        storage = LazyTensorStorage(capacity)
        self.buffer = (
            PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage)
            if prioritized
            else ReplayBuffer(storage=storage)
        )
        self.add = self.buffer.extend

    def prepared(self, batch: Batch) -> Any:
        from tensordict import TensorDict

        return TensorDict(batch, [len(batch["obs"])])

    def sample(self, n: int) -> Any:
        return self.buffer.sample(n, return_info=True)

    def update(self, sample: Any, errors: torch.Tensor) -> None:
        self.buffer.update_priority(sample[1]["index"], errors)
