"""What `Env` needs from a backend. Arguments arrive checked, apart from the actions' values."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from simulacrum.contract.interface import Interface
from simulacrum.contract.outputs import output_source
from simulacrum.contract.snapshot import PackedRows
from simulacrum.players.action_guide import ActionGuide, RulesActionGuide
from simulacrum.rules.game import Game


class Backend(ABC):
    name: str
    # Whether an interrupt such as Ctrl-C can leave a step half done.
    interruptible = False

    def __init__(self, game: Interface, n: int, device: torch.device) -> None:
        self.game = game
        self.n = n
        self.device = device
        self._views = output_source(game.view, n, device)
        # Taken as they are. `Env` converts other dtypes to the first.
        self.action_dtypes: tuple[torch.dtype, ...] = (game.actions.dtype,)

    @abstractmethod
    def restart(self, seeds: Tensor, view: Sequence[Tensor]) -> None:
        """Start episode 0 in every row as newly built rules would, keeping only the tunables."""

    @abstractmethod
    def reset(self, mask: Tensor, view: Sequence[Tensor]) -> None:
        """Start the next episode in the masked rows, and observe all rows."""

    @abstractmethod
    def step(self, actions: Tensor, out: Sequence[Tensor]) -> None:
        """Write the tensors that `Interface.outputs` describes."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Copies of state fields and tunables."""

    @abstractmethod
    def write(self, state: Mapping[str, Tensor]) -> None:
        """Replace some state fields and tunables, all or none."""

    def check_reset(self, seeds: Tensor | None, mask: Tensor | None) -> None:  # noqa: B027
        """Raise if this kind of reset cannot be done."""

    def take_rows(self, rows: Tensor) -> PackedRows:
        return PackedRows(None, {name: x[rows] for name, x in self.read(list(self.game.fields)).items()})

    def put_rows(self, saved: PackedRows, rows: Tensor) -> None:
        """`saved` has one row, or as many as `rows`."""
        fields = saved.fields()
        state = self.read(list(fields))
        for name, field in state.items():
            field[rows] = fields[name].to(field.device)
        self.write(state)

    def resized(self, n: int) -> "Backend":
        """Another batch of the same game with the same shared tunables, not yet started."""
        other = self._with_rows(n)
        other.write(self.read(list(self.game.shared)))
        return other

    def _with_rows(self, n: int) -> "Backend":
        raise NotImplementedError

    def guide(self) -> ActionGuide:
        tunables = [*self.game.shared, *self.game.row_tunables]
        backend = weakref.proxy(self)  # A cycle would keep the batch's memory until the next collection.
        assert isinstance(self.game, Game)
        return RulesActionGuide(self.game, self.n, self.device, self.name != "torch", lambda: backend.read(tunables))

    def close(self) -> None:  # noqa: B027
        """Release whatever is not a tensor."""

    def check(self) -> None:  # noqa: B027
        """Wait for the device, and raise any error that it has recorded."""

    def audit_if_due(self, actions: Tensor | None = None) -> None:  # noqa: B027
        """Raise `KernelMismatch` if a kernel has stopped matching its rules. It changes no state.

        A CPU audits with the actions of the step that is about to be played. A GPU audits when it is given none, which
        is where the host waits for it in any case.
        """

    def why_unsavable(self) -> str | None:
        """Why `read_all` would leave out part of what the game remembers, if it would."""
        return None

    def state_traffic(self) -> int:
        """Bytes of one row's state that a step must read, plus those it writes."""
        return 2 * sum(spec.nbytes for spec in self.game.fields.values())

    def read_all(self) -> dict[str, Tensor]:
        return self.read([*self.game.fields, *self.game.shared])

    def empty_outputs(self) -> list[Tensor]:
        specs = self.game.outputs
        return [torch.empty((self.n, *spec.shape), dtype=spec.dtype, device=self.device) for spec in specs]

    def empty_view(self) -> list[Tensor]:
        return self._views.take()

    def current_view(self) -> list[Tensor]:
        """Every row's observation and situation, by a reset of no rows."""
        view = self.empty_view()
        self.reset(torch.zeros(self.n, dtype=torch.bool, device=self.device), view)
        return view


def by_row(mask: Tensor, tensor: Tensor) -> Tensor:
    """A bool[N] mask, shaped to select whole rows of `tensor`."""
    return mask.view(-1, *[1] * (tensor.dim() - 1))
