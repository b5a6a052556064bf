"""Agents for a loop of your own: act, observe what came of it, and optimise."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from simulacrum.contract import state_dict
from simulacrum.runtime.env import Env
from simulacrum.runtime.scoring import Lineup
from simulacrum.support import archive
from simulacrum.support.arguments import whole_number

FORMAT = archive.Format("agent", 1)


class Agent(ABC):
    """It starts in training mode. Calling it is `act`, so it can be a player for `simulacrum.score`."""

    def __init__(self, env: Env) -> None:
        self.env, self.training, self.updates = env, True, 0

    @abstractmethod
    def act(self, obs: Any, info: Mapping[str, Any] | None = None) -> Tensor:
        """The whole batch's actions, from what `reset` or `step` last returned."""

    def observe(self, obs: Any, action: Tensor, step: Sequence[Any]) -> None:  # noqa: B027
        """Take in `step = env.step(action)`, which was played from `obs`."""

    def optimise(self) -> dict[str, Tensor]:
        """Learn from what it has observed. Returns figures to log, which stay on the device."""
        self.updates += 1
        return {}

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __call__(self, obs: Any, info: Mapping[str, Any] | None = None) -> Tensor:
        return self.act(obs, info)

    def save(self, path: str | Path) -> None:
        """All that it needs to go on exactly, in one safetensors file, written atomically."""
        header, tensors = self.state()
        common = {"kind": type(self).__name__, "env": state_dict.config_of(self.env.interface)["env"]}
        archive.write(Path(path).expanduser(), FORMAT, {**common, "training": self.training, "own": header}, tensors)

    def load(self, path: str | Path) -> None:
        """From an agent of the same kind and env, with any number of rows. If the file is refused, nothing changes."""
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
        self.updates = header["updates"]


class RandomAgent(Agent):
    """Uniform among the legal actions, from its own seed. `optimise` only counts."""

    def __init__(self, env: Env, seed: int = 0) -> None:
        super().__init__(env)
        with torch.inference_mode(False):
            self._player = Lineup(env, "uniform", whole_number(seed, "seed", -(2**63), 2**64 - 1))

    def act(self, obs: Any = None, info: Mapping[str, Any] | None = None) -> Tensor:
        return self._player(obs, dict(info or self.env.situation()))

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return super().state()[0], {"streams": self._player.streams}

    def restore(self, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        archive.load_exactly(self.state()[1], with_fitting_streams(tensors, self._player.streams))
        super().restore(header, tensors)


def with_fitting_streams(tensors: Mapping[str, Tensor], own: Tensor) -> dict[str, Tensor]:
    """Each row has a generator. Rows that the saved agent lacked keep their `own`."""
    saved = tensors.get("streams")
    return (
        {**tensors}
        if saved is None
        else {**tensors, "streams": torch.cat([saved[: len(own)].to(own), own[len(saved) :]])}
    )
