"""Torch's global random generators, which a user's players and networks draw from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def torch_generators_seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Those of the CPU and of this device. They are put back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators += torch.cuda.default_generators[device.index : device.index + 1]
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed % 2**64)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
