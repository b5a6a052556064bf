import gzip
import json
import math

import numpy as np
import pytest
import torch

from simulacrum import legal

from .helpers import assert_same


def unsigned(numbers, device="cpu"):
    return torch.from_numpy(np.array(numbers, np.uint64).view(np.int64)).to(device)


def masks(n, width):
    generator = torch.Generator().manual_seed(width)
    return torch.rand(n, width, generator=generator) < torch.tensor([0, 1, 0.5, 0.02, 0.1])[torch.arange(n) % 5, None]


def check_everything(mask, seeds):
    """Against Python's own lists and integers."""
    rows = [[at for at, allowed in enumerate(row) if allowed] for row in mask.tolist()]
    picks = [row[seed % 2**64 % len(row)] if row else -1 for row, seed in zip(rows, seeds.tolist(), strict=True)]
    packed = [[at for row in rows for at in row], np.cumsum([0, *map(len, rows)]).tolist()]
    assert [x.tolist() for x in legal.pack(mask)] == packed
    assert [x.tolist() for x in legal.pack_and_sample(mask, seeds)] == [*packed, picks]
    assert legal.sample(mask, seeds).tolist() == picks
    assert legal.first(mask).tolist() == [min(row, default=-1) for row in rows]
    words = legal.to_words(mask)
    assert [sum(word % 2**64 << 64 * at for at, word in enumerate(row)) for row in words.tolist()] == [
        sum(1 << at for at in row) for row in rows
    ]
    assert_same(legal.from_words(words, mask.shape[1]), mask.contiguous())


@pytest.mark.parametrize("width", [1, 7, 64, 65, 640])
def test_against_python(width, lanes_on):
    n = 11 if width == 640 else 70
    seeds = torch.cat([unsigned([0, 2**63, 2**64 - 1, 2**63 - 1, 2**32]), torch.randint(-(2**63), 2**63 - 1, (n - 5,))])
    check_everything(masks(n, width).to(lanes_on), seeds.to(lanes_on))


def test_any_strides_and_no_rows(lanes_on):
    mask, seeds = masks(18, 18).to(lanes_on), torch.arange(18, device=lanes_on) * -(10**17)
    for view in (mask.T[::2], mask[2:3, 3:].expand(9, -1), mask[:0]):
        check_everything(view, seeds[::2][: len(view)])


def test_many_rows_and_very_many_actions():
    check_everything(masks(3001, 527), torch.randint(-(2**63), 2**63 - 1, (3001,)))
    check_everything(masks(3, 2**20 + 3)[1:] & (torch.arange(2**20 + 3) % 1000 == 2), unsigned([2**64 - 7, 2**63 + 5]))


def test_recorded_batches(vectors, lanes_on):
    batches = json.loads(gzip.decompress((vectors / "legal-actions.json.gz").read_bytes()))["batches"]
    listed = [ids for batch in batches for ids in batch["legal"]]
    mask = torch.tensor([[at in set(ids) for at in range(527)] for ids in listed], device=lanes_on)
    ids, offsets = legal.pack(mask)
    first, words, start = legal.first(mask), legal.to_words(mask), 0
    draws = [
        [x for b in batches for x in (b["draws"][at]["seeds"] if b["draws"] else [0] * b["num_envs"])]
        for at in range(4)
    ]
    picks = [legal.sample(mask, unsigned(list(map(int, seeds)), lanes_on)) for seeds in draws]
    for batch in batches:
        rows = slice(start, start := start + batch["num_envs"])
        assert (offsets[rows.start : start + 1] - offsets[rows.start]).tolist() == batch["offsets"]
        assert ids[offsets[rows.start] : offsets[start]].tolist() == batch["ids"]
        assert_same(words[rows], unsigned([list(map(int, row)) for row in batch["mask_words"]]))
        assert first[rows].tolist() == (batch["first_legal"] or [min(x, default=-1) for x in batch["legal"]])
        assert [x[rows].tolist() for x in picks[: len(batch["draws"])]] == [draw["sampled"] for draw in batch["draws"]]


def test_out_needs_room_only_for_what_there_is(lanes_on):
    mask, seeds = masks(10, 9).to(lanes_on), torch.arange(10, device=lanes_on)
    expected, total = legal.pack_and_sample(mask, seeds), int(mask.sum())
    for room, dtype in ((total, torch.int64), (total + 3, torch.int32), (90, torch.int64)):
        out = [seeds.new_full((size,), 77, dtype=dtype) for size in (room, 11, 10)]
        assert all(x is y for x, y in zip(legal.pack_and_sample(mask, seeds, out=out), out, strict=True))
        assert [x.tolist() for x in out] == [
            expected.ids.tolist() + [-1] * (room - total),
            *(x.tolist() for x in expected[1:]),
        ]


def test_logits(lanes_on):
    mask, logits = masks(40, 11).to(lanes_on), (5 * torch.randn(40, 11)).to(lanes_on)
    actions, log_prob, entropy = legal.sample_logits(
        logits.masked_fill(~mask, math.nan), mask, torch.arange(40, device=lanes_on)
    )
    some = mask.any(1)
    distribution = torch.distributions.Categorical(logits=logits.masked_fill(~mask, -math.inf)[some])
    torch.testing.assert_close(
        [log_prob[some], entropy[some]], [distribution.log_prob(actions[some]), distribution.entropy()]
    )
    assert (actions[~some] == -1).all() and not log_prob[~some].any() and not entropy[~some].any()


def test_logits_are_drawn_in_proportion_even_from_a_counter():
    logits = torch.tensor([[0.0, 1.0, -math.inf, 2.0, 9.0]], dtype=torch.float64).expand(100_000, -1)
    actions = legal.sample_logits(logits, torch.arange(5).expand_as(logits) < 4, torch.arange(100_000)).actions
    torch.testing.assert_close(torch.bincount(actions) / 1e5, logits[0, :4].softmax(0).float(), rtol=0, atol=0.006)


@pytest.mark.parametrize("row", [[0, math.nan], [math.inf, 0], [-math.inf, -math.inf]])
def test_logits_that_mean_nothing(row):
    logits, seeds = torch.tensor([[0.0, 0.0], row]), torch.arange(2)
    with pytest.raises(ValueError, match="row 1 has a legal logit"):
        legal.sample_logits(logits, None, seeds)
    actions, log_prob, _ = legal.sample_logits(logits, None, seeds, out=(seeds.clone(), *torch.zeros(2, 2)))
    assert actions[0] >= 0 and actions[1] == -1 and log_prob.isnan().tolist() == [False, True]


def test_refusals_write_nothing():
    mask, seeds = torch.ones(4, 3, dtype=torch.bool), torch.arange(4)
    store = torch.full((40,), 77)
    ids, offsets, picks = store[:12], store[12:17], store[17:21]
    for message, call in {
        r"seeds must have shape \[4\]": lambda: legal.pack_and_sample(mask, seeds[:3], out=(ids, offsets, picks)),
        "seeds must be an int64": lambda: legal.sample(mask, seeds.int(), out=picks),
        "mask must be a bool tensor, got torch.uint8": lambda: legal.first(mask.byte(), out=picks),
        r"mask must have shape \[N, A\]": lambda: legal.pack(mask[0]),
        "room for 11 entries, and there are 12": lambda: legal.pack_and_sample(
            mask, seeds, out=(ids[:11], offsets, picks)
        ),
        r"out offsets must have shape \[5\]": lambda: legal.pack(mask, out=(ids, picks)),
        "out must have dtype torch.int64": lambda: legal.first(mask, out=picks.double()),
        "out must be contiguous": lambda: legal.first(mask, out=store[:8:2]),
        "overlap": lambda: legal.pack(mask, out=(ids, store[10:15])),
        "overlaps an input": lambda: legal.sample(mask, store[:4], out=store[1:5]),
        r"words of shape \[N, 2\]": lambda: legal.from_words(seeds[:, None], 65),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert (store == 77).all()
