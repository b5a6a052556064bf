"""Adam with learning-rate annealing and gradient clipping, as a few kernels that a CUDA graph can hold."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import training
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.graphs import Call, in_turn
from simulacrum.learn.stored_keys import store_as


def trainable(network: nn.Module) -> list[nn.Parameter]:
    """In the order of a flat gradient."""
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


class Adam(nn.Module):
    """Optimises several networks at once, whose trainable parameters it moves into the one flat tensor `weights`.

    A backward pass writes into `gradients`, which has a view of the flat `gradient` for each network.
    """

    first_moment: Tensor
    second_moment: Tensor
    schedule: Tensor  # float64[6], with the entries that `kernels.library.training` names.

    def __init__(self, networks: Sequence[nn.Module], learning_rate: float, total_updates: int) -> None:
        super().__init__()
        parameters = [x for network in networks for x in trainable(network)]
        self.weights = torch.cat([x.detach().flatten() for x in parameters])
        nn.utils.vector_to_parameters(self.weights, parameters)
        self.sizes = [sum(x.numel() for x in trainable(network)) for network in networks]
        self.gradient = torch.zeros_like(self.weights)
        self.gradients = self.gradient.split(self.sizes)
        self.weights_by_network = self.weights.split(self.sizes)
        self.register_buffer("first_moment", torch.zeros_like(self.weights))
        self.register_buffer("second_moment", torch.zeros_like(self.weights))
        self.register_buffer("schedule", self.weights.new_zeros(6, dtype=torch.float64))
        store_as(self, first_moment="first", second_moment="second", schedule="record")
        self.schedule[training.BETA1_POWER] = 1
        self.schedule[training.BETA2_POWER] = 1
        self.set_annealing(learning_rate, total_updates)

    def set_annealing(self, learning_rate: float, total_updates: int) -> None:
        """Anneals the learning rate linearly to zero over `total_updates`, which include those already made."""
        self.schedule[training.INITIAL_LEARNING_RATE] = learning_rate
        self.schedule[training.TOTAL_UPDATES] = total_updates

    def learning_rate(self, updates_ago: int) -> float:
        """The rate of an earlier update, where the latest is 1 ago. It waits for the device."""
        schedule = self.schedule.tolist()
        done = max(0, schedule[training.UPDATES_DONE] - updates_ago)
        return schedule[training.INITIAL_LEARNING_RATE] * max(0.0, 1 - done / schedule[training.TOTAL_UPDATES])

    def bind_step(self, samples: Sequence[float], max_grad_norm: float, process_group: ProcessGroup) -> Call:
        """A call that takes one optimiser step. Each network's gradient is clipped to `max_grad_norm` separately.

        `samples` has, for each network, the number of samples over which its gradient is summed on all ranks together.
        """
        calls = [process_group.bind_all_reduce(self.gradient)]
        calls.append(training.advance_schedule.bind(1, schedule=self.schedule))
        for count, weights, gradient, first_moment, second_moment in zip(
            samples,
            self.weights_by_network,
            self.gradients,
            self.first_moment.split(self.sizes),
            self.second_moment.split(self.sizes),
            strict=True,
        ):
            norm = weights.new_empty(1)
            compute_norm = partial(torch.linalg.vector_norm, gradient, keepdim=True, out=norm)
            step = training.adam_step.bind(
                len(weights),
                weights=weights,
                summed_gradient=gradient,
                summed_gradient_norm=norm,
                first_moment=first_moment,
                second_moment=second_moment,
                schedule=self.schedule,
                samples=float(count),
                max_grad_norm=max_grad_norm,
            )
            calls += [compute_norm, step]
        return in_turn(*calls)

    def is_finite(self) -> bool:
        """False once training has diverged. It waits for the device."""
        return bool(self.weights.isfinite().all() & self.second_moment.isfinite().all())
