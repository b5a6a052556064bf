"""The replay buffer against Stable-Baselines3's and TorchRL's, each full, on small rows and on Atari's frame stacks."""

import itertools
from functools import partial
from typing import Any

import torch

from simulacrum import ReplayBuffer

from ..rivals import replay as rivals
from .base import Comparison, Pair, Unavailable, each, need

# The rows in an add, and the capacity.
KINDS = {"small": (64, 2**18), "frames": (16, 2**13)}
_STEPS = 24


def _batches(kind: str) -> list[rivals.Batch]:
    """A cycle of steps. Frames differ only in their middle, as a game's do, so comparing two is not over at once."""
    n, generator = KINDS[kind][0], torch.Generator().manual_seed(0)
    seen = list(torch.randn((_STEPS, n, 4), generator=generator))
    if kind == "frames":
        frames = torch.full((_STEPS, n, 84, 84), 87, dtype=torch.uint8)
        frames[..., 42, :].random_(generator=generator)
        seen = [frames.roll(-t, 0)[:4].transpose(0, 1).contiguous() for t in range(_STEPS)]
    rest = {"action": torch.ones(n, dtype=torch.int64), "reward": torch.ones(n)}
    rest |= dict.fromkeys(("terminated", "truncated"), torch.zeros(n, dtype=torch.bool))
    return [{"obs": seen[t - 1], "next_obs": seen[t], **rest} for t in range(_STEPS)]


class _Ours:
    def __init__(self, capacity: int, kind: str, prioritized: bool) -> None:
        self.buffer = ReplayBuffer(capacity, prioritized=prioritized, frame_stack=kind == "frames")
        self.sample = self.buffer.sample

    def prepared(self, batch: rivals.Batch) -> Any:
        return batch

    def add(self, batch: rivals.Batch) -> None:
        self.buffer.add(**batch)

    def update(self, sample: Any, errors: torch.Tensor) -> None:
        self.buffer.update_priorities(sample.indices, errors)


def _call(buffer: Any, work: str, kind: str, n: int) -> Any:
    rows, capacity = KINDS[kind]
    batch = itertools.cycle(list(map(buffer.prepared, _batches(kind)))).__next__
    for _ in range(capacity // rows + 1):
        buffer.add(batch())
    if work == "update":
        sample, errors = buffer.sample(n), torch.rand(n)
        return lambda: buffer.update(sample, errors)
    return (lambda: buffer.add(batch())) if work == "add" else partial(buffer.sample, n)


def _against(rival: str, work: str, kind: str, prioritized: bool, n: int, device: torch.device) -> Pair:
    need("stable_baselines3" if rival == "sb3" else rival)
    capacity = KINDS[kind][1]
    try:
        theirs = (
            rivals.StableBaselines(capacity, _batches(kind)[0])
            if rival == "sb3"
            else rivals.TorchRL(capacity, prioritized)
        )
    except RuntimeError as error:
        raise Unavailable(f"TorchRL's priority tree needs a build for this very torch: {error}") from error
    return _call(_Ours(capacity, kind, prioritized), work, kind, n), _call(theirs, work, kind, n)


def _against_copy(kind: str, n: int, device: torch.device) -> Pair:
    """Against copying each field into its next rows of a plain tensor."""
    capacity, batches = KINDS[kind][1], _batches(kind)
    stores = {name: x.new_zeros((capacity, *x.shape[1:])) for name, x in batches[0].items()}
    batch, start = itertools.cycle(batches).__next__, itertools.cycle(range(0, capacity, n)).__next__

    def copy() -> None:
        at = start()
        for name, x in batch().items():
            stores[name][at : at + n] = x

    return _call(_Ours(capacity, kind, False), "add", kind, n), copy


# An add to Stable-Baselines3's buffer is little more than a copy, so ours is held to a copy's speed instead.
COMPARISONS: list[Comparison] = [
    x
    for kind, samples in (("small", (256, 8192)), ("frames", (32,)))
    for rival, prioritized in (("sb3", False), ("torchrl", False), ("torchrl", True))
    for work, sizes in (
        ("add", KINDS[kind][:1]),
        ("sample", samples),
        ("update", samples[:1] * (prioritized and kind == "small")),
    )
    for x in each(
        f"replay-{kind}{'-prioritized' if prioritized else ''}-{work}-vs-{rival}",
        1 if (rival, work) in (("sb3", "add"), ("torchrl", "update")) else 2,
        partial(_against, rival, work, kind, prioritized),
        sizes,
    )
]
COMPARISONS += [
    x
    for kind, (n, _) in KINDS.items()
    for x in each(f"replay-{kind}-add-vs-copy", 0.8, partial(_against_copy, kind), (n,))
]
