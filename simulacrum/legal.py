"""The legal actions of a whole batch, from bool[N, A] masks of any source and any strides.

Each function is a kernel on the mask's device. Given `out`, it writes there, and on a GPU never waits for the host.
A row with no legal action gives -1, and does not affect the other rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from simulacrum.contract.outputs import check_buffer, check_disjoint
from simulacrum.kernels.library import legal as kernels
from simulacrum.support.arguments import whole_number
from simulacrum.support.dynamo import uncompiled
from simulacrum.support.torch_internals import assert_on_device, bump_versions

__all__ = ["first", "from_words", "pack", "pack_and_sample", "sample", "sample_logits", "to_words"]

# The dtypes that each kind of tensor may have. A new output gets the first.
_Dtypes = tuple[torch.dtype, ...]
_WORD_DTYPES = (torch.int64, torch.uint64)
_ID_DTYPES = (torch.int64, torch.int32)


class Packed(NamedTuple):
    """Row r's legal actions are `ids[offsets[r]:offsets[r + 1]]`."""

    ids: Tensor  # int64[total]
    offsets: Tensor  # int64[N + 1]


class PackedSample(NamedTuple):
    """`Packed`, with one legal action drawn for each row."""

    ids: Tensor  # int64[total]
    offsets: Tensor  # int64[N + 1]
    actions: Tensor  # int64[N]


class LogitSample(NamedTuple):
    """A draw from each row's softmax."""

    actions: Tensor  # int64[N]
    log_prob: Tensor  # float32[N]
    entropy: Tensor  # float32[N]


@uncompiled
def first(mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each row's lowest legal id, as int64[N], from a bool[N, A] `mask`. `out` may be int64 or int32.

    >>> simulacrum.legal.first(torch.tensor([[False, True, True], [False, False, False]]))
    tensor([ 1, -1])
    """
    n, width = _mask_shape(mask)
    out = _output(out, [mask], (n,), _ID_DTYPES)
    kernels.first(n, mask=mask, out=out, width=width, block=kernels.block_for(width))
    return out


@uncompiled
def sample(mask: Tensor, seeds: Tensor, *, out: Tensor | None = None) -> Tensor:
    """One legal id for each row, as int64[N], from a bool[N, A] `mask` and int64[N] or uint64[N] `seeds`.

    Among a row's legal ids it takes the one at position `seed % count`, with the seed's 64 bits read as unsigned.
    Seeds are not hashed, so for uniform play give fresh random bits. `out` may be int64 or int32.

    >>> mask = torch.tensor([[False, True, True], [True, False, True]])
    >>> simulacrum.legal.sample(mask, seeds=torch.tensor([0, 1]))
    tensor([1, 2])
    """
    n, width = _mask_shape(mask)
    check_seeds(seeds, mask)
    out = _output(out, [mask, seeds], (n,), _ID_DTYPES)
    kernels.count_and_sample(n, mask=mask, seeds=seeds, actions=out, width=width, block=kernels.block_for(width))
    return out


@uncompiled
def pack(mask: Tensor, *, out: Sequence[Tensor] | None = None) -> Packed:
    """All legal ids of a bool[N, A] `mask`, ascending within each row, and the N + 1 offsets that separate the rows.

    `out` is `(ids, offsets)`. Its `ids` need only have room for the total, and entries past that become -1. Too little
    room is a ValueError on a CPU. On a GPU it is a device assertion, as with torch's own indexing.

    >>> simulacrum.legal.pack(torch.tensor([[False, True, True], [True, False, False]]))
    Packed(ids=tensor([1, 2, 0]), offsets=tensor([0, 2, 3]))
    """
    n, width = _mask_shape(mask)
    if out is None:
        offsets = mask.new_empty(n + 1, dtype=torch.int64)
        return Packed(_pack_into_new_ids(mask, offsets), offsets)
    ids, offsets = _checked_outputs(out, [mask], **_packed_outputs(out, n, width))
    _pack_into(mask, ids, offsets)
    return Packed(ids, offsets)


@uncompiled
def pack_and_sample(mask: Tensor, seeds: Tensor, *, out: Sequence[Tensor] | None = None) -> PackedSample:
    """`pack` and `sample` together, which counts each row's legal actions once. `out` is `(ids, offsets, actions)`.

    >>> simulacrum.legal.pack_and_sample(torch.tensor([[False, True, True]]), seeds=torch.tensor([1]))
    PackedSample(ids=tensor([1, 2]), offsets=tensor([0, 2]), actions=tensor([2]))
    """
    n, width = _mask_shape(mask)
    check_seeds(seeds, mask)
    if out is None:
        offsets = mask.new_empty(n + 1, dtype=torch.int64)
        actions = mask.new_empty(n, dtype=torch.int64)
        return PackedSample(_pack_into_new_ids(mask, offsets, seeds, actions), offsets, actions)
    wanted = _packed_outputs(out, n, width)
    ids, offsets, actions = _checked_outputs(out, [mask, seeds], **wanted, actions=((n,), _ID_DTYPES))
    _pack_into(mask, ids, offsets, seeds, actions)
    return PackedSample(ids, offsets, actions)


@uncompiled
def to_words(mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A bool[N, A] `mask` as bits: int64[N, ceil(A / 64)], in which id a is bit `a % 64` of word `a // 64`.

    >>> simulacrum.legal.to_words(torch.tensor([[False, True, True]]))
    tensor([[6]])
    """
    n, width = _mask_shape(mask)
    out = _output(out, [mask], (n, _word_count(width)), _WORD_DTYPES)
    kernels.to_words(n, mask=mask, words=out, width=width, block=kernels.block_for(width))
    return out


@uncompiled
def from_words(words: Tensor, num_actions: int, *, out: Tensor | None = None) -> Tensor:
    """The inverse of `to_words`: bool[N, num_actions] from int64 or uint64 `words`. Further bits are ignored.

    >>> simulacrum.legal.from_words(torch.tensor([[6]]), num_actions=3)
    tensor([[False,  True,  True]])
    """
    width = whole_number(num_actions, "num_actions", 1)
    if not isinstance(words, Tensor) or words.dtype not in _WORD_DTYPES:
        raise TypeError(f"words must be an int64 or uint64 tensor, got {_kind(words)}")
    if words.dim() != 2 or words.shape[1] != _word_count(width):
        raise ValueError(f"{width} actions need words of shape [N, {_word_count(width)}], got {list(words.shape)}")
    n = words.shape[0]
    out = _output(out, [words], (n, width), (torch.bool,))
    kernels.from_words(n, words=words, mask=out, width=width, block=kernels.block_for(width))
    return out


@uncompiled
def sample_logits(
    logits: Tensor, mask: Tensor | None, seeds: Tensor, *, out: Sequence[Tensor] | None = None
) -> LogitSample:
    """A draw from the softmax over each row's legal logits, with its log-probability and the entropy.

    Args:
        logits: Floats of shape [N, A]. Those of illegal actions may be anything.
        mask: bool[N, A], or None if every action is legal.
        seeds: int64[N] or uint64[N]. They are hashed, so a counter will do.
        out: `(actions, log_prob, entropy)`, to write into.

    Nothing here is differentiable. A row with no legal action gives -1, 0 and 0. If a row's legal logits have a NaN, a
    +inf or only -inf, that is an error on a CPU with no `out`. Otherwise that row gives -1 and two NaNs.

    >>> mask = torch.tensor([[True, False, True]])
    >>> drawn = simulacrum.legal.sample_logits(torch.zeros(1, 3), mask, seeds=torch.tensor([0]))
    >>> drawn.log_prob.exp()
    tensor([0.5000])
    """
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.itemsize < 2:
        raise TypeError(f"logits must be a floating tensor, got {_kind(logits)}")
    if logits.dim() != 2 or not logits.shape[1]:
        raise ValueError(f"logits must have shape [N, A] with A at least 1, got {list(logits.shape)}")
    if mask is not None and (_mask_shape(mask) != logits.shape or mask.device != logits.device):
        raise ValueError(
            f"the mask is {list(mask.shape)} on {mask.device}, the logits {list(logits.shape)} on {logits.device}"
        )
    check_seeds(seeds, logits)
    n, width = logits.shape
    if out is None:
        actions = logits.new_empty(n, dtype=torch.int64)
        log_prob = logits.new_empty(n, dtype=torch.float32)
        entropy = logits.new_empty(n, dtype=torch.float32)
    else:
        inputs = [logits, seeds] if mask is None else [logits, mask, seeds]
        floats = (n,), (torch.float32,)
        actions, log_prob, entropy = _checked_outputs(
            out, inputs, actions=((n,), _ID_DTYPES), log_prob=floats, entropy=floats
        )
    kernels.sample_logits(
        n, logits=logits, mask=mask, seeds=seeds, actions=actions, log_prob=log_prob, entropy=entropy, width=width
    )
    if out is None and logits.is_cpu and log_prob.isnan().any():
        row = int(log_prob.isnan().nonzero()[0])
        raise ValueError(f"row {row} has a legal logit that is NaN or +inf, or none that is above -inf")
    return LogitSample(actions, log_prob, entropy)


def check_seeds(seeds: object, batch: Tensor) -> None:
    """Raises unless there is one seed for each row of `batch`, on its device."""
    if not isinstance(seeds, Tensor) or seeds.dtype not in _WORD_DTYPES:
        raise TypeError(f"seeds must be an int64 or uint64 tensor, got {_kind(seeds)}")
    if seeds.shape != (batch.shape[0],):
        raise ValueError(f"seeds must have shape [{len(batch)}], one for each row, got {list(seeds.shape)}")
    if seeds.device != batch.device:
        raise ValueError(f"seeds are on {seeds.device}, but the rows are on {batch.device}")


def _pack_into_new_ids(
    mask: Tensor, offsets: Tensor, seeds: Tensor | None = None, actions: Tensor | None = None
) -> Tensor:
    """It waits for a GPU, to learn how many ids there are."""
    _write_offsets(mask, offsets, seeds, actions)
    ids = offsets.new_empty(int(offsets[-1]))
    _write_ids(mask, offsets, ids)
    return ids


def _pack_into(
    mask: Tensor, ids: Tensor, offsets: Tensor, seeds: Tensor | None = None, actions: Tensor | None = None
) -> None:
    room = ids.shape[0]
    if not mask.is_cpu:
        _write_offsets(mask, offsets, seeds, actions)
        assert_on_device(offsets[-1] <= room, "out ids has too little room for the legal actions")
        ids.fill_(-1)
    elif room >= mask.numel():
        _write_offsets(mask, offsets, seeds, actions)
        ids[int(offsets[-1]) :] = -1
    else:
        # The ids may prove too short, so none of the caller's tensors is written until the total is known.
        new_offsets = torch.empty_like(offsets)
        new_actions = None if actions is None else torch.empty_like(actions)
        _write_offsets(mask, new_offsets, seeds, new_actions)
        total = int(new_offsets[-1])
        if total > room:
            raise ValueError(f"out ids has room for {room:,} entries, and there are {total:,} legal actions")
        ids[total:] = -1
        offsets.copy_(new_offsets)
        if actions is not None and new_actions is not None:
            actions.copy_(new_actions)
    _write_ids(mask, offsets, ids)


def _write_offsets(mask: Tensor, offsets: Tensor, seeds: Tensor | None, actions: Tensor | None) -> None:
    """With `seeds`, it also draws the `actions`."""
    n, width = mask.shape
    block = kernels.block_for(width)
    kernels.count_and_sample(n, mask=mask, counts=offsets[1:], seeds=seeds, actions=actions, width=width, block=block)
    offsets[:1].zero_()
    offsets.cumsum_(0)


def _write_ids(mask: Tensor, offsets: Tensor, ids: Tensor) -> None:
    n, width = mask.shape
    if ids.numel():
        kernels.list_ids(n, mask=mask, offsets=offsets, ids=ids, width=width, block=kernels.block_for(width))


def _packed_outputs(out: object, n: int, width: int) -> dict[str, tuple[tuple[int, ...], _Dtypes]]:
    """The shapes and dtypes allowed for the ids and the offsets in `out`. The ids may have any length."""
    ids = out[0] if isinstance(out, tuple | list) and out else None
    room = ids.numel() if isinstance(ids, Tensor) else 0
    offset_dtypes = _ID_DTYPES if n * width < 2**31 else (torch.int64,)
    return {"ids": ((room,), _ID_DTYPES), "offsets": ((n + 1,), offset_dtypes)}


def _output(out: Tensor | None, inputs: list[Tensor], shape: tuple[int, ...], dtypes: _Dtypes) -> Tensor:
    """A new tensor, or `out` once it is checked."""
    device = inputs[0].device
    if out is None:
        return torch.empty(*shape, dtype=dtypes[0], device=device)
    _check_output("out", out, shape, dtypes, device)
    check_disjoint({"out": out}, inputs)
    bump_versions((out,))
    return out


def _checked_outputs(
    out: Sequence[Tensor], inputs: list[Tensor], /, **wanted: tuple[tuple[int, ...], _Dtypes]
) -> Sequence[Tensor]:
    """`wanted` has each output's name, with its shape and its possible dtypes."""
    if not isinstance(out, tuple | list) or len(out) != len(wanted):
        raise TypeError(f"out must be a tuple of tensors: ({', '.join(wanted)})")
    device = inputs[0].device
    for tensor, (name, (shape, dtypes)) in zip(out, wanted.items(), strict=True):
        _check_output(f"out {name}", tensor, shape, dtypes, device)
    check_disjoint(dict(zip(wanted, out, strict=True)), inputs)
    bump_versions(out)
    return out


def _check_output(name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: _Dtypes, device: torch.device) -> None:
    dtype = tensor.dtype if getattr(tensor, "dtype", None) in dtypes else dtypes[0]
    check_buffer(name, tensor, shape, dtype, device)


def _mask_shape(mask: object) -> torch.Size:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"the mask must be a bool tensor, got {_kind(mask)}")
    shape = mask.shape
    if len(shape) != 2 or not shape[1]:
        raise ValueError(f"the mask must have shape [N, A] with A at least 1, got {list(shape)}")
    return shape


def _word_count(width: int) -> int:
    return -(-width // 64)


def _kind(value: object) -> torch.dtype | str:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__
