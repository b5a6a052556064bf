"""What `Env` needs from a backend. Arguments arrive checked, apart from the actions' values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from simulacrum.game import Game


class Backend(ABC):
    name: str
    # Whether an interrupt such as Ctrl-C can leave a step half done.
    interruptible = False

    def __init__(self, game: Game, n: int, device: torch.device) -> None:
        self.game = game
        self.n = n
        self.device = device
        # Taken as they are. `Env` converts other dtypes to the first.
        self.action_dtypes: tuple[torch.dtype, ...] = (game.actions.dtype,)

    @abstractmethod
    def restart(self, seeds: Tensor, obs: Sequence[Tensor]) -> None:
        """Start episode 0 in every row as newly built rules would, keeping only the tunables."""

    @abstractmethod
    def reset(self, mask: Tensor, obs: Sequence[Tensor]) -> None:
        """Start the next episode in the masked rows, and observe all rows."""

    @abstractmethod
    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        """Write the tensors that `Game.outputs` describes."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Copies of state fields and tunables."""

    @abstractmethod
    def write(self, state: Mapping[str, Tensor]) -> None:
        """Replace some state fields and tunables, all or none."""

    def check(self) -> None:  # noqa: B027
        """Wait for the device, and raise any error that it has recorded."""

    def state_traffic(self) -> int:
        """Bytes of one row's state that a step must read, plus those it writes."""
        return 2 * sum(spec.nbytes for spec in self.game.fields.values())

    def read_all(self) -> dict[str, Tensor]:
        return self.read([*self.game.fields, *self.game.shared])

    def empty_outputs(self, count: int | None = None) -> list[Tensor]:
        specs = self.game.outputs[:count]
        return [torch.empty((self.n, *spec.shape), dtype=spec.dtype, device=self.device) for spec in specs]

    def empty_observation(self) -> list[Tensor]:
        return self.empty_outputs(len(self.game.observation))


def by_row(mask: Tensor, tensor: Tensor) -> Tensor:
    """A bool[N] mask, shaped to select whole rows of `tensor`."""
    return mask.view(-1, *[1] * (tensor.dim() - 1))
