"""Engines that run the built-in MLP, GRU and LSTM on a CPU with our own kernels, on a packed copy of the weights."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from simulacrum.errors import KernelUnavailable
from simulacrum.kernels import availability, cpu
from simulacrum.kernels.cpu.tensor_function import TensorFunction
from simulacrum.kernels.library import mlp, recurrent, training
from simulacrum.kernels.library.cells import CELLS
from simulacrum.learn.engines import Autograd, Engine, backpropagate
from simulacrum.learn.graphs import Call, do_nothing, in_turn
from simulacrum.learn.heads import State, WithHeads
from simulacrum.learn.inputs import Inputs, Unencoded
from simulacrum.learn.memory import History
from simulacrum.learn.networks import MLP, Recurrent

_MAX_PARTS = 64
_MAX_FEATURES_AT_ONCE = 2**22


def engine_for(network: nn.Module, seats: int = 0) -> Engine:
    """The quickest that can run this network. `seats` take turns in a row, each with a recurrent state of its own."""
    try:
        if next(network.parameters()).is_cpu:
            if isinstance(network, MLP) and NativeMLP.can_run(network):
                return NativeMLP(network)
            if isinstance(network, WithHeads) and not seats and NativeRecurrent.can_run(network):
                return NativeRecurrent(network)
    except KernelUnavailable as error:
        availability.warn_of_fallback(str(error))
    return Autograd(network, seats)


def _host() -> cpu.Machine:
    if obstacle := availability.why_no_cpu_kernels():
        raise KernelUnavailable(obstacle)
    return cpu.Machine.host()


class _Native(Engine):
    def __init__(self, weight_indices: Tensor, gradient_indices: Tensor) -> None:
        self.gradient_indices = gradient_indices
        self.packed = torch.empty(len(weight_indices), dtype=torch.float32, device="cpu")
        self.flat_weights = self.packed.new_empty(int(weight_indices.max()) + 1)
        self.weight_indices = weight_indices
        self._pack = self._bind_packing(self.flat_weights)
        self._all_rows = torch.arange(0, device="cpu")
        self._scratch_tensors: dict[tuple[object, ...], Tensor] = {}

    def bind_sync(self, flat_weights: Tensor) -> Call:
        return self._bind_packing(flat_weights)

    def _bind_packing(self, weights: Tensor) -> Call:
        packed = self.packed
        return training.pack_weights.bind(
            len(packed), packed=packed, weight_indices=self.weight_indices, weights=weights
        )

    def _sync(self, tensors: Sequence[Tensor]) -> None:
        with torch.no_grad():
            torch.cat([x.view(-1) for x in tensors], out=self.flat_weights)
        self._pack()

    def _features(self, inputs: Inputs, rows: Tensor | None, count: int) -> tuple[Call, Tensor, Tensor]:
        """A call that makes the flat features ready, their tensor, and the rows to read from it."""
        if not isinstance(inputs, Unencoded):
            return do_nothing, inputs, self._first_rows(count) if rows is None else rows
        features = self._scratch("features", count, inputs.encoder.task.num_features)
        return inputs.bind_features(rows, features), features, self._first_rows(count)

    def _bind_unpacking(self, partial_gradients: Tensor, gradient: Tensor) -> Call:
        return training.unpack_gradient.bind(
            len(self.gradient_indices),
            partial_gradients=partial_gradients,
            weight_indices=self.gradient_indices,
            gradient=gradient,
            parts=len(partial_gradients),
        )

    def _bind(
        self,
        function: TensorFunction,
        pointers: Sequence[str],
        items: int,
        operations: int,
        tensors: Mapping[str, Tensor],
    ) -> Call:
        """`operations` is an item's cost, which decides how many threads to use."""
        assert all(x.is_contiguous() for x in tensors.values())
        in_order = [self.packed if pointer == "packed" else tensors[pointer] for pointer in pointers]
        return function.bind(items, *in_order, operations=operations // 2)

    def _first_rows(self, count: int) -> Tensor:
        if len(self._all_rows) < count:
            self._all_rows = torch.arange(count, device="cpu")
        return self._all_rows[:count]

    def _scratch(self, purpose: str, *shape: int) -> Tensor:
        """Minibatches of one size share their scratch memory."""
        if (purpose, *shape) not in self._scratch_tensors:
            self._scratch_tensors[purpose, *shape] = self.packed.new_empty(shape)
        return self._scratch_tensors[purpose, *shape]

    def _chunks(self, inputs: Inputs, rows: Tensor | None, count: int) -> list[tuple[Tensor | None, slice]]:
        """Rows to encode at a time, and their place among the results."""
        size = (
            max(1, _MAX_FEATURES_AT_ONCE // inputs.encoder.task.num_features)
            if isinstance(inputs, Unencoded)
            else count
        )
        if count <= size:
            return [(rows, slice(None))]
        rows = self._first_rows(count) if rows is None else rows
        return [(rows[start : start + size], slice(start, start + size)) for start in range(0, count, size)]


class NativeMLP(_Native):
    @staticmethod
    def can_run(network: MLP) -> bool:
        inputs, *hidden, outputs = network.sizes
        return max(inputs, outputs) <= mlp.MAX_INPUT_WIDTH and max(hidden) <= mlp.MAX_HIDDEN_WIDTH

    def __init__(self, network: MLP) -> None:
        machine = _host()
        self.network = network
        self.layout = mlp.WeightLayout(network.sizes, machine)
        indices = self.layout.weight_indices()
        super().__init__(indices, indices[: self.layout.gradient_size])
        self._functions = {name: mlp.compiled(network.sizes, machine, name) for name in mlp.POINTERS}
        self._parameters = list(network.parameters())
        self.sync_weights()

    def sync_weights(self) -> None:
        self._sync(self._parameters if self.network.embedding is None else self.network.folded_parameters())

    def bind_sync(self, flat_weights: Tensor) -> Call:
        return super().bind_sync(flat_weights) if self.network.embedding is None else self.sync_weights

    def bind_prediction(
        self, inputs: Inputs, rows: Tensor | None, out: Tensor, state: State = (), new_state: State = ()
    ) -> Call:
        calls = []
        for chosen, place in self._chunks(inputs, rows, len(out)):
            encode, features, numbers = self._features(inputs, chosen, len(out[place]))
            calls += [encode, self._kernel("predict", len(numbers), inputs=features, rows=numbers, outputs=out[place])]
        return in_turn(*calls)

    def bind_passes(
        self,
        inputs: Inputs,
        rows: Tensor | None,
        out: Tensor,
        out_gradient: Tensor,
        gradient: Tensor,
        history: History | None = None,
    ) -> tuple[Call, Call]:
        n = len(out)
        layout = self.layout
        tiles = -(-n // mlp.TILE)
        # Threads share the batch in parts. Their number depends on the batch alone, so any thread count sums alike.
        parts = min(_MAX_PARTS, max(2, 1 << (n // 1024).bit_length()), tiles)
        rows_per_part = -(-tiles // parts) * mlp.TILE
        activations = self._scratch("activations", tiles * layout.tile_activations_size)
        partial_gradients = self._scratch("gradients", parts, layout.gradient_size)
        has_embedding = self.network.embedding is not None
        folded_gradient = torch.empty_like(self.flat_weights) if has_embedding else gradient

        encode, features, numbers = self._features(inputs, rows, n)
        forward = self._kernel("forward", n, inputs=features, rows=numbers, outputs=out, activations=activations)
        backward = self._kernel(
            "backward",
            parts,
            passes_per_item=2 * n // parts,
            activations=activations,
            output_gradient=out_gradient,
            row_counts=torch.tensor([n, rows_per_part], device="cpu"),
            gradients=partial_gradients,
        )

        def unfold() -> None:
            """Autograd takes the gradient the rest of the way, through the folding of the embedding."""
            with torch.enable_grad():
                folded = torch.cat([x.view(-1) for x in self.network.folded_parameters()])
            backpropagate(folded, folded_gradient, self._parameters, gradient)

        unpack = self._bind_unpacking(partial_gradients, folded_gradient)
        return in_turn(encode, forward), in_turn(backward, unpack, unfold if has_embedding else do_nothing)

    def _kernel(self, name: str, items: int, passes_per_item: int = 1, **tensors: Tensor) -> Call:
        operations = passes_per_item * self.layout.operations
        return self._bind(self._functions[name], mlp.POINTERS[name], items, operations, tensors)


class NativeRecurrent(_Native):
    @staticmethod
    def can_run(network: WithHeads) -> bool:
        body = network.body
        if type(body) is not Recurrent:
            return False
        fits = max(body.inputs, network.width) <= mlp.MAX_INPUT_WIDTH
        return fits and body.cell.hidden_size % 16 == 0 and body.cell.hidden_size <= recurrent.MAX_HIDDEN_WIDTH

    def __init__(self, network: WithHeads) -> None:
        body = network.body
        assert isinstance(body, Recurrent)
        self.machine = _host()
        self.cell = CELLS["gru" if isinstance(body.cell, nn.GRUCell) else "lstm"]
        self.sizes = body.inputs, body.cell.hidden_size, network.width
        self.layout = recurrent.RecurrentLayout(self.cell, self.sizes, self.machine)
        self._parameters = list(network.parameters())

        # The kernels take each weight next to its bias, and the cell has both weights first.
        sizes = [x.numel() for x in self._parameters]
        numbers = torch.arange(sum(sizes), device="cpu").split(sizes)
        in_layers = torch.cat([numbers[at] for at in (0, 1, 2, 4, 3, 5, 6, 7)])
        super().__init__(*(torch.where(x < 0, -1, in_layers[x]) for x in self.layout.weight_indices()))
        recurrent.compiled(
            self.cell, self.sizes, 1, self.machine, "step"
        )  # Now, while the caller can still fall back to torch.
        self.sync_weights()

    def sync_weights(self) -> None:
        self._sync(self._parameters)

    def bind_prediction(
        self, inputs: Inputs, rows: Tensor | None, out: Tensor, state: State = (), new_state: State = ()
    ) -> Call:
        calls = []
        for chosen, place in self._chunks(inputs, rows, len(out)):
            count = len(out[place])
            prepare, tensors = self._sequences(inputs, chosen, 1, count, state)
            for at in range(len(state)):
                after = new_state[at][place] if new_state else self._scratch("unused state", count, self.layout.hidden)
                tensors[f"new_state{at}"] = after
            calls += [prepare, self._kernel("step", 1, count, 1, outputs=out[place], **tensors)]
        return in_turn(*calls)

    def bind_passes(
        self,
        inputs: Inputs,
        rows: Tensor | None,
        out: Tensor,
        out_gradient: Tensor,
        gradient: Tensor,
        history: History | None = None,
    ) -> tuple[Call, Call]:
        assert history is not None
        steps = history.steps
        count = len(out) // steps
        tiles = -(-count // recurrent.TILE)
        parts = min(_MAX_PARTS, max(2, tiles // 4), tiles)
        rows_per_part = -(-tiles // parts) * recurrent.TILE
        partial_gradients = self._scratch("gradients", parts, self.layout.gradient_size)

        prepare, tensors = self._sequences(inputs, rows, steps, count, history.first_state, history.starts)
        tensors["row_counts"][1] = rows_per_part
        tensors["activations"] = self._scratch("activations", tiles * recurrent.TILE * steps * self.layout.saved_size)
        forward = self._kernel("forward", steps, count, 1, outputs=out, **tensors)
        backward = self._kernel(
            "backward",
            steps,
            parts,
            2 * rows_per_part,
            output_gradient=out_gradient,
            gradients=partial_gradients,
            **tensors,
        )
        return in_turn(prepare, forward), in_turn(backward, self._bind_unpacking(partial_gradients, gradient))

    def _sequences(
        self, inputs: Inputs, rows: Tensor | None, steps: int, count: int, state: State, starts: Tensor | None = None
    ) -> tuple[Call, dict[str, Tensor]]:
        """A call that makes the kernels' inputs ready, and those tensors."""
        encode, features, numbers = self._features(inputs, rows, steps * count)
        row_counts = torch.tensor([count, count], device="cpu")
        tensors = {"inputs": features, "samples": numbers, "row_counts": row_counts}
        tensors |= {f"state{at}": part for at, part in enumerate(state)}
        tensors |= {} if starts is None else {"starts": starts}
        if rows is None or not isinstance(inputs, Unencoded):
            return encode, tensors

        # The features are a copy of the chosen rows, so what goes with them must be too.
        calls = [encode]
        for at, part in enumerate(state):
            tensors[f"state{at}"] = self._scratch(f"state{at}", count, self.layout.hidden)
            calls.append(partial(torch.index_select, part, 0, rows[:count], out=tensors[f"state{at}"]))
        if starts is not None:
            tensors["starts"] = starts.new_empty(len(rows))
            calls.append(partial(torch.index_select, starts, 0, rows, out=tensors["starts"]))
        return in_turn(*calls), tensors

    def _kernel(self, name: str, steps: int, items: int, rows_per_item: int, **tensors: Tensor) -> Call:
        function = recurrent.compiled(self.cell, self.sizes, steps, self.machine, name)
        return self._bind(
            function,
            recurrent.pointers(name, self.cell),
            items,
            rows_per_item * steps * self.layout.operations,
            tensors,
        )
