"""The legal actions of a whole batch, from bool[N, A] masks of any source and any strides.

Each function is a kernel on the mask's device. Given `out`, it writes there, and on a GPU never waits for the host.
A row with no legal action gives -1, and leaves the other rows right.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulacrum.contract.outputs import check_buffer, check_disjoint
from simulacrum.kernels.library import legal as kernels
from simulacrum.support.arguments import whole_number
from simulacrum.support.dynamo import uncompiled
from simulacrum.support.torch_internals import assert_on_device

__all__ = ["first", "from_words", "pack", "pack_and_sample", "sample", "sample_logits", "to_words"]

_WORDS = (torch.int64, torch.uint64)
_IDS = (torch.int64, torch.int32)


class Packed(NamedTuple):
    ids: Tensor
    offsets: Tensor


class PackedSample(NamedTuple):
    ids: Tensor
    offsets: Tensor
    actions: Tensor


class LogitSample(NamedTuple):
    actions: Tensor
    log_prob: Tensor
    entropy: Tensor


@uncompiled
def first(mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """int64[N]: each row's lowest legal id."""
    n, width = _size(mask)
    (out,) = _outputs(out, [mask], out=((n,), _IDS))
    kernels.first(n, mask, out, **kernels.shaped_for(width))
    return out


@uncompiled
def sample(mask: Tensor, seeds: Tensor, *, out: Tensor | None = None) -> Tensor:
    """int64[N]: among each row's legal ids, the one at position seed mod count, the seed's 64 bits taken as unsigned.

    Seeds are not mixed, so for uniform play give fresh random bits.
    """
    n, width = _size(mask)
    check_seeds(seeds, mask)
    (out,) = _outputs(out, [mask, seeds], out=((n,), _IDS))
    kernels.survey(n, mask, None, seeds, out, **kernels.shaped_for(width))
    return out


@uncompiled
def pack(mask: Tensor, *, out: Sequence[Tensor] | None = None) -> Packed:
    """All rows' legal ids, rising within a row, and N + 1 offsets: row r has `ids[offsets[r]:offsets[r + 1]]`.

    `out` is `(ids, offsets)`, and entries of its `ids` past the total become -1. They need only have room for
    the total. Too little is a ValueError on a CPU; on a GPU, as with torch's own indexing, it is a device assertion.
    """
    return Packed(*_pack(mask, None, out))


@uncompiled
def pack_and_sample(mask: Tensor, seeds: Tensor, *, out: Sequence[Tensor] | None = None) -> PackedSample:
    """`pack` and `sample`, sharing their count of each row. `out` is `(ids, offsets, actions)`."""
    _size(mask)
    check_seeds(seeds, mask)
    return PackedSample(*_pack(mask, seeds, out))


@uncompiled
def to_words(mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """int64[N, ceil(A / 64)], in which id a is bit a mod 64 of word a // 64."""
    n, width = _size(mask)
    (out,) = _outputs(out, [mask], out=((n, -(-width // 64)), _WORDS))
    kernels.to_words(n, mask, out, **kernels.shaped_for(width))
    return out


@uncompiled
def from_words(words: Tensor, num_actions: int, *, out: Tensor | None = None) -> Tensor:
    """The mask that `to_words` described. Bits past `num_actions` are ignored."""
    width = whole_number(num_actions, "num_actions", 1)
    if not isinstance(words, Tensor) or words.dtype not in _WORDS:
        raise TypeError(f"words must be an int64 or uint64 tensor, got {_kind(words)}")
    if words.dim() != 2 or words.shape[1] != -(-width // 64):
        raise ValueError(f"{width} actions need words of shape [N, {-(-width // 64)}], got {list(words.shape)}")
    (out,) = _outputs(out, [words], out=((len(words), width), (torch.bool,)))
    kernels.from_words(len(words), words, out, **kernels.shaped_for(width))
    return out


@uncompiled
def sample_logits(
    logits: Tensor, mask: Tensor | None, seeds: Tensor, *, out: Sequence[Tensor] | None = None
) -> LogitSample:
    """A draw from the softmax over each row's legal logits, with its log-probability and the entropy, in float32.

    Seeds are mixed, so a counter will do. Illegal logits may be anything. A row with no legal action gives -1, 0 and 0.
    A legal logit that is NaN or +inf, or none above -inf, is an error on a CPU with no `out`. Otherwise that row gives
    -1 and two NaNs. Nothing here is differentiable. `out` is `(actions, log_prob, entropy)`.
    """
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.itemsize < 2:
        raise TypeError(f"logits must be a floating tensor, got {_kind(logits)}")
    if logits.dim() != 2 or not logits.shape[1]:
        raise ValueError(f"logits must have shape [N, A] with A at least 1, got {list(logits.shape)}")
    if mask is not None and (_size(mask) != logits.shape or mask.device != logits.device):
        raise ValueError(
            f"the mask is {list(mask.shape)} on {mask.device}, the logits {list(logits.shape)} on {logits.device}"
        )
    check_seeds(seeds, logits)
    (n, width), floats = logits.shape, ((len(logits),), (torch.float32,))
    inputs = [x for x in (logits, mask, seeds) if x is not None]
    results = _outputs(out, inputs, actions=((n,), _IDS), log_prob=floats, entropy=floats)
    kernels.sample_logits(n, logits, mask, seeds, *results, width=width)
    if out is None and logits.is_cpu and results[1].isnan().any():
        row = int(results[1].isnan().nonzero()[0])
        raise ValueError(f"row {row} has a legal logit that is NaN or +inf, or none that is above -inf")
    return LogitSample(*results)


def _pack(mask: Tensor, seeds: Tensor | None, out: Sequence[Tensor] | None) -> list[Tensor]:
    n, width = _size(mask)
    wanted: dict[str, Any] = {"offsets": ((n + 1,), _IDS if n * width < 2**31 else _IDS[:1])}
    wanted |= {} if seeds is None else {"actions": ((n,), _IDS)}
    inputs = [mask] if seeds is None else [mask, seeds]
    if out is None:
        ids, results = None, _outputs(None, inputs, **wanted)
    else:
        room = out[0].numel() if isinstance(out, tuple | list) and out and isinstance(out[0], Tensor) else 0
        ids, *results = _outputs(out, inputs, ids=((room,), _IDS), **wanted)

    # Where the ids may prove too short, nothing of the caller's is written until the total is known.
    uncertain = ids is not None and len(ids) < n * width and mask.is_cpu
    offsets, *picks = [torch.empty_like(x) for x in results] if uncertain else results
    kernels.survey(n, mask, offsets[1:], seeds, picks[0] if picks else None, **kernels.shaped_for(width))
    offsets[:1].zero_()
    offsets.cumsum_(0)
    if ids is None:
        ids = offsets.new_empty(int(offsets[-1]))
    elif mask.is_cpu:
        if (total := int(offsets[-1])) > len(ids):
            raise ValueError(f"out ids has room for {len(ids):,} entries, and there are {total:,} legal actions")
        ids[total:] = -1
        for result, value in zip(results, (offsets, *picks), strict=True):
            result.copy_(value)
    else:
        assert_on_device(offsets[-1] <= len(ids), "out ids has too little room for the legal actions")
        ids.fill_(-1)
    kernels.list_ids(n if len(ids) else 0, mask, offsets, ids, **kernels.shaped_for(width))
    return [ids, *results]


def _kind(value: Any) -> Any:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def _size(mask: Any) -> Any:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"the mask must be a bool tensor, got {_kind(mask)}")
    if mask.dim() != 2 or not mask.shape[1]:
        raise ValueError(f"the mask must have shape [N, A] with A at least 1, got {list(mask.shape)}")
    return mask.shape


def check_seeds(seeds: Any, batch: Tensor) -> None:
    if not isinstance(seeds, Tensor) or seeds.dtype not in _WORDS:
        raise TypeError(f"seeds must be an int64 or uint64 tensor, got {_kind(seeds)}")
    if seeds.shape != batch.shape[:1]:
        raise ValueError(f"seeds must have shape [{len(batch)}], one for each row, got {list(seeds.shape)}")
    if seeds.device != batch.device:
        raise ValueError(f"seeds are on {seeds.device}, but the rows are on {batch.device}")


def _outputs(given: Any, inputs: list[Tensor], /, **wanted: Any) -> list[Tensor]:
    """New tensors or the given ones, for each name's shape and possible dtypes."""
    device = inputs[0].device
    if given is None:
        return [torch.empty(shape, dtype=dtypes[0], device=device) for shape, dtypes in wanted.values()]
    given = [given] if "out" in wanted else given
    if not isinstance(given, tuple | list) or len(given) != len(wanted):
        raise TypeError(f"out must be a tuple of tensors: ({', '.join(wanted)})")
    for tensor, (name, (shape, dtypes)) in zip(given, wanted.items(), strict=True):
        dtype = tensor.dtype if getattr(tensor, "dtype", None) in dtypes else dtypes[0]
        check_buffer(name if name == "out" else f"out {name}", tensor, shape, dtype, device)
    check_disjoint(dict(zip(wanted, given, strict=True)), inputs)
    return list(given)
