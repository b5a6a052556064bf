"""Agents for a loop of your own: act, observe what came of it, and optimise."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from simulacrum.contract import state_dict
from simulacrum.contract.outputs import Observation
from simulacrum.runtime.env import Env
from simulacrum.runtime.scoring import Lineup
from simulacrum.support import archive
from simulacrum.support.arguments import whole_number

FORMAT = archive.Format("agent", 1)


class Agent(ABC):
    """The interface for a training loop of your own: call `act`, step the env, then call `observe` and `optimise`.

    An agent starts in training mode. Calling it is the same as `act`, so it can be a player for `simulacrum.score`.
    `DQNAgent` shows a whole loop.
    """

    def __init__(self, env: Env) -> None:
        self.env = env
        self.training = True
        self.updates = 0

    @abstractmethod
    def act(self, obs: Observation, info: Mapping[str, Any] | None = None) -> Tensor:
        """Returns the whole batch's actions, as `env.step` takes them, for what `reset` or `step` last returned."""

    def observe(self, obs: Observation, action: Tensor, step: Sequence[Any]) -> None:  # noqa: B027
        """Records a transition: `step = env.step(action)`, where `action` was chosen for `obs`."""

    def optimise(self) -> dict[str, Tensor]:
        """Learns from what it has observed. Returns metrics to log, which stay on the device."""
        self.updates += 1
        return {}

    def train(self, mode: bool = True) -> Self:
        """Turns exploration and the recording of transitions on or off."""
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __call__(self, obs: Observation, info: Mapping[str, Any] | None = None) -> Tensor:
        return self.act(obs, info)

    def save(self, path: str | Path) -> None:
        """Writes all that it needs to resume exactly into one safetensors file, atomically."""
        header, tensors = self.state()
        common = {"kind": type(self).__name__, "env": state_dict.config_of(self.env.interface)["env"]}
        archive.write(Path(path).expanduser(), FORMAT, {**common, "training": self.training, "own": header}, tensors)

    def load(self, path: str | Path) -> None:
        """Loads an agent of the same class and game, saved with any number of rows. A refused file changes nothing."""
        header, tensors = archive.read(Path(path).expanduser(), FORMAT)
        if (header["kind"], header["env"]) != (type(self).__name__, self.env.name):
            raise ValueError(
                f"{path} holds a {header['kind']} for {header['env']}, not a {type(self).__name__} for {self.env.name}"
            )
        self.restore(header["own"], tensors)
        self.training = header["training"]

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What `save` writes: JSON data and tensors."""
        return {"updates": self.updates}, {}

    def restore(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """The reverse of `state`."""
        self.updates = header["updates"]


class RandomAgent(Agent):
    """Plays uniformly random legal actions. It learns nothing, and `optimise` only counts its calls.

    Args:
        env: The batch to act in.
        seed: Seeds its own generators, so torch's global one is left alone.

    Example:
        >>> from simulacrum.learn.agents import RandomAgent
        >>> env = simulacrum.make("cartpole", 4, backend="torch")
        >>> obs, info = env.reset(seed=0)
        >>> RandomAgent(env, seed=1).act(obs, info).shape
        torch.Size([4])
    """

    def __init__(self, env: Env, seed: int = 0) -> None:
        super().__init__(env)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Restarts its draws from this seed."""
        with torch.inference_mode(False):
            self._player = Lineup(self.env, "uniform", whole_number(seed, "seed", -(2**63), 2**64 - 1))

    def act(self, obs: Observation = None, info: Mapping[str, Any] | None = None) -> Tensor:
        return self._player(obs, dict(info or self.env.situation()))

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header, _ = super().state()
        return header, {"streams": self._player.rng_states}

    def restore(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        _, own_tensors = self.state()
        archive.load_exactly(own_tensors, with_fitting_rng_states(tensors, self._player.rng_states))
        super().restore(header, tensors)


def with_fitting_rng_states(tensors: Mapping[str, Tensor], own: Tensor) -> dict[str, Tensor]:
    """Fits a saved agent's generator states, one for each row, to this batch. Rows that it lacked keep their `own`."""
    fitted = dict(tensors)
    if "streams" in tensors:
        saved = tensors["streams"]
        fitted["streams"] = torch.cat([saved[: len(own)].to(own), own[len(saved) :]])
    return fitted
