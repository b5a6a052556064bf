"""Runs a network forward and backward between fixed tensors. `native.py` has the engines that use no autograd.

Every call reads `inputs[rows]`, or without `rows` all of `inputs`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from simulacrum.learn.graphs import Call, do_nothing, users_code
from simulacrum.learn.heads import State, WithHeads
from simulacrum.learn.inputs import Inputs, NetworkInput, Shaped, Unencoded, take
from simulacrum.learn.memory import History, Memory, copy_state, restarted
from simulacrum.learn.optimizer import trainable
from simulacrum.support.tensors import map_tensors

_MAX_INPUTS_AT_ONCE = {"cpu": 2**23, "cuda": 2**28}


class Engine(ABC):
    @abstractmethod
    def bind_prediction(
        self, inputs: Inputs, rows: Tensor | None, out: Tensor, state: State = (), new_state: State = ()
    ) -> Call:
        """A forward pass into `out` that no backward pass will follow.

        A recurrent network takes one step from `state[rows]`, and writes `new_state`, which may be the same tensors.
        """

    @abstractmethod
    def bind_passes(
        self,
        inputs: Inputs,
        rows: Tensor | None,
        out: Tensor,
        out_gradient: Tensor,
        gradient: Tensor,
        history: History | None = None,
    ) -> tuple[Call, Call]:
        """A forward pass into `out`, and a backward pass from `out_gradient` to the parameters' flat `gradient`.

        For a recurrent network, `rows` are the samples of some whole rows of `history`, in order of time.
        """

    def bind_sync(self, flat_weights: Tensor) -> Call:
        """A quicker `sync_weights`, for as long as the network's parameters are views of this tensor, in order."""
        return do_nothing

    def sync_weights(self) -> None:  # noqa: B027
        """Must follow any change to the network's weights, since an engine may keep a copy of them."""


class Autograd(Engine):
    """Runs any network in torch."""

    def __init__(self, network: nn.Module, seats: int = 0) -> None:
        self.network = network
        self.seats = seats
        self.parameters = trainable(network)

    def bind_prediction(
        self, inputs: Inputs, rows: Tensor | None, out: Tensor, state: State = (), new_state: State = ()
    ) -> Call:
        width = inputs.encoder.task.obs_width if isinstance(inputs, Unencoded) else inputs.shape[1]
        chunk_rows = max(1, _MAX_INPUTS_AT_ONCE[out.device.type] // max(64, width))
        if len(out) > chunk_rows and rows is None:
            rows = torch.arange(len(out), device=out.device)
        chunks = [slice(start, start + chunk_rows) for start in range(0, len(out), chunk_rows)]
        pieces = [(None if rows is None else rows[x], out[x], tuple(part[x] for part in new_state)) for x in chunks]

        @torch.no_grad()
        def predict() -> None:
            for chosen, results, state_after in pieces:
                results.copy_(self._predict(inputs, chosen, state, state_after))

        return predict

    def _predict(self, inputs: Inputs, rows: Tensor | None, state: State, new_state: State) -> Tensor:
        network, x = self.network, take(inputs, rows)
        if not state:
            return users_code(lambda: network(x))
        assert isinstance(network, WithHeads)
        # A copy in either case, since the network may change it in place.
        before = tuple(part.clone() if rows is None else part[rows] for part in state)
        features, after = users_code(lambda: network.step(x, before))
        if new_state:
            copy_state(new_state, after)
        return network.outputs(features, x)

    def bind_passes(
        self,
        inputs: Inputs,
        rows: Tensor | None,
        out: Tensor,
        out_gradient: Tensor,
        gradient: Tensor,
        history: History | None = None,
    ) -> tuple[Call, Call]:
        pending: list[Tensor] = []  # The output, with its autograd graph, between the two passes.
        set_updating: Callable[[bool], None] = getattr(self.network, "set_updating", lambda updating: None)

        @torch.enable_grad()
        def forward() -> None:
            x = take(inputs, rows)
            set_updating(True)
            try:
                pending.append(users_code(lambda: self._unrolled(x, rows, history) if history else self.network(x)))
            finally:
                set_updating(False)
            out.copy_(pending[0].detach())

        def backward() -> None:
            backpropagate(pending.pop(), out_gradient, self.parameters, gradient)

        return forward, backward

    def _unrolled(self, inputs: NetworkInput, samples: Tensor | None, history: History) -> Tensor:
        assert samples is not None and isinstance(self.network, WithHeads)
        memory = Memory(self.network, self.seats)
        samples = samples.view(history.steps, -1)
        rows = samples.shape[1]
        initial = memory.initial(rows)
        state = tuple(part[samples[0]] for part in history.first_state)
        starts = history.starts[samples]
        players = None if history.player is None else history.player[samples]
        features = []
        for t in range(history.steps):
            state = restarted(state, starts[t], initial)
            this_step = _some_rows(inputs, slice(t * rows, (t + 1) * rows))
            latest, state = memory.step(this_step, state, None if players is None else players[t])
            features.append(latest)
        return self.network.outputs(torch.cat(features), inputs)


def _some_rows(inputs: NetworkInput, rows: slice) -> NetworkInput:
    if isinstance(inputs, Tensor):
        return inputs[rows]
    # Copies, since autograd would take a change in place to one step's view for a change to all of them.
    obs = map_tensors(inputs.obs, lambda part: part[rows].clone())
    return Shaped(obs, None if inputs.identity is None else inputs.identity[rows])


def backpropagate(out: Tensor, out_gradient: Tensor, parameters: Sequence[Tensor], flat_gradient: Tensor) -> None:
    """A parameter that `out` does not depend on gets zeros."""
    gradients = torch.autograd.grad(out, parameters, out_gradient, allow_unused=True, materialize_grads=True)
    torch.cat([x.to_dense().reshape(-1) for x in gradients], out=flat_gradient)
