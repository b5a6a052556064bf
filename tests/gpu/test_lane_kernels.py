"""`simulacrum.legal`, players, snapshots and replay on a GPU: the CPU's bits, and no wait for the host."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_map

import simulacrum
from simulacrum import legal

from ..helpers import assert_same, no_host_waits, sized

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("n", "width"), sized([(1, 7), (100_003, 7), (10_007, 527), (300, 4096)], [(133, 70)]))
def test_legal_actions(n, width):
    def everything(mask, seeds, logits, out):
        words = legal.to_words(mask, out=out[2])
        return [
            legal.pack_and_sample(mask, seeds, out=out[0]),
            legal.first(mask, out=out[1]),
            words,
            legal.from_words(words, width, out=out[3]),
            legal.sample_logits(logits, mask, seeds, out=out[4]),
        ]

    generator = torch.Generator().manual_seed(0)
    mask = torch.rand(n, width, generator=generator) < torch.rand(n, 1, generator=generator) ** 4
    seeds = torch.randint(-(2**63), 2**63 - 1, (n,), generator=generator)
    given = mask, seeds, 9 * torch.randn(n, width, generator=generator)
    expected = everything(*given, [None] * 5)
    out = tree_map(lambda x: torch.empty_like(x, device="cuda"), expected)
    on_gpu = [x.cuda() for x in given]
    with no_host_waits():
        got = everything(*on_gpu, out)
    assert_same(got, expected)


def test_one_lane_kernel_on_aligned_and_misaligned_tensors():
    masks = torch.rand(301, 16, generator=torch.Generator().manual_seed(0)) < 0.2
    storage = torch.cat([masks.new_zeros(1), masks.flatten()]).cuda()
    for on_gpu in (masks.cuda(), storage[1:].view(masks.shape), masks.cuda()):
        assert_same(legal.first(on_gpu), legal.first(masks))


@pytest.mark.parametrize("name", ["leduc", "connect_four", "bucket_brigade"])
def test_shuffling_rows_through_a_snapshot(name, no_first_use_check):
    n = sized(100_003, 70)
    env, truth = simulacrum.make(name, n, device="cuda"), simulacrum.make(name, n, backend="torch")
    truth.reset(seed=0)
    for _ in range(9):
        truth.step(truth.sample_actions())
    env.load_state_dict(truth.state_dict())
    order = torch.randperm(n)
    assert_same(env.restore(env.snapshot(order)), truth.restore(truth.snapshot(order)))


@pytest.mark.parametrize(
    "settings",
    [{}, {"prioritized": True, "n_step": 3}, {"prioritized": True, "n_step": 3, "frame_stack": True}],
    ids=["uniform", "prioritized", "frames"],
)
def test_replay(settings):
    n, steps, image = sized((67, 60, (84, 84)), (5, 9, (2, 3)))
    buffer, truth = (simulacrum.ReplayBuffer(n * steps // 3 + 1, device, **settings) for device in ("cuda", "cpu"))
    frames = torch.randint(256, (n, steps + 4, *image), dtype=torch.uint8)
    for t in range(steps):
        batch = {"obs": frames[:, t : t + 4], "next_obs": frames[:, t + 1 : t + 5], "reward": torch.randn(n)}
        batch |= {"action": torch.arange(n), "terminated": torch.rand(n) < 0.1, "truncated": torch.rand(n) < 0.1}
        on_gpu = {name: x.cuda() for name, x in batch.items()}
        may_wait = t == 0 or settings.get("frame_stack")  # To allocate, or when the frame store has to grow.
        with contextlib.nullcontext() if may_wait else no_host_waits():
            buffer.add(**on_gpu)
            got = buffer.sample(n)
        truth.add(**batch)
        assert_same(vars(got), vars(truth.sample(n)), f"step {t}")
        if settings.get("prioritized"):
            errors = torch.randn(n)
            for each in (buffer, truth):
                each.update_priorities(got.indices, errors)
