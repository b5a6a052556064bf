"""Finds races: two threads touch one byte, at least one writes it, and no barrier lies between them.

Threads that all write the same value do not race.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .memory import Access, Memory

WARP = 32


class _Touches(NamedTuple):
    """One entry for each word that each thread touched in each access."""

    word: np.ndarray
    thread: np.ndarray
    block_barriers: np.ndarray
    warp_barriers: np.ndarray
    is_store: np.ndarray
    value: np.ndarray
    access: np.ndarray  # Its place in the log.

    def take(self, chosen: np.ndarray) -> "_Touches":
        return _Touches(*(column[chosen] for column in self))


def first_race(memory: Memory, threads_per_block: int) -> str | None:
    for log in _logs_by_allocation(memory):
        if any(access.stored is not None for access in log) and (race := _race_in(log, threads_per_block)):
            return f"race in {memory.space} memory {race}"
    return None


def _logs_by_allocation(memory: Memory) -> list[list[Access]]:
    """Most allocations are only read, or only in whole words, and are then quick to check."""
    logs: dict[int, list[Access]] = {}
    for access in memory.log:
        logs.setdefault(access.allocation, []).append(access)
    return list(logs.values())


def _race_in(log: Sequence[Access], threads_per_block: int) -> str | None:
    touches = _contested(_touches(log))
    if not len(touches.word):
        return None
    block, warp = touches.thread // threads_per_block, touches.thread // WARP
    # Nothing orders blocks. Within one, a barrier orders warps; within a warp, either kind orders lanes.
    for name, party, between_same_barriers in (
        ("blocks", block, ()),
        ("warps", warp, (block, touches.block_barriers)),
        ("lanes", touches.thread, (warp, touches.warp_barriers)),
    ):
        if pair := _conflict(touches, party, (touches.word, *between_same_barriers)):
            return f"between {name}: {log[pair[0]].instruction} and {log[pair[1]].instruction}"
    return None


def _touches(log: Sequence[Access]) -> _Touches:
    """A word is as large as the smallest access allows."""
    word_bytes = min(8, *(access.nbytes for access in log))
    pieces = []
    for place, access in enumerate(log):
        words_each = access.nbytes // word_bytes
        words = ((access.starts // word_bytes)[:, None] + np.arange(words_each)).ravel()
        if access.stored is None:
            values = np.zeros(len(words), f"u{word_bytes}")
        else:
            values = access.stored.view(f"u{word_bytes}").ravel()
        by_thread = [column.repeat(words_each) for column in access.threads]
        is_store = np.full(len(words), access.stored is not None)
        pieces.append((words, *by_thread, is_store, values, np.full(len(words), place)))
    return _Touches(*map(np.concatenate, zip(*pieces, strict=True)))


def _contested(touches: _Touches) -> _Touches:
    """Those of words that were written, and touched by more than one thread."""
    word = touches.word - touches.word.min()
    some_thread = np.empty(word.max() + 1, touches.thread.dtype)
    written, shared = np.zeros((2, len(some_thread)), bool)
    some_thread[word] = touches.thread
    written[word[touches.is_store]] = True
    shared[word[some_thread[word] != touches.thread]] = True
    return touches.take(written[word] & shared[word])


def _conflict(touches: _Touches, party: np.ndarray, keys: Sequence[np.ndarray]) -> tuple[int, int] | None:
    """A store and another party's access with equal keys, as places in the log."""
    order = np.lexsort((~touches.is_store, *keys))  # Within a group of equal keys, stores come first.
    starts_group = np.zeros(len(order), bool)
    starts_group[0] = True
    for key in keys:
        starts_group[1:] |= key[order[1:]] != key[order[:-1]]
    group = np.cumsum(starts_group) - 1
    first = order[starts_group][group]

    other_party = party[order] != party[first]
    not_the_same_store = ~touches.is_store[order] | (touches.value[order] != touches.value[first])
    has_other_party = np.zeros(group[-1] + 1, bool)
    has_other_party[group[other_party]] = True
    racing = touches.is_store[first] & has_other_party[group] & not_the_same_store
    if not racing.any():
        return None
    at = racing.argmax()
    return int(touches.access[first[at]]), int(touches.access[order[at]])
