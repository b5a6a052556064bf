"""Sees through the operations that a reset's mask, being constant on the tape, turns into nothing."""

from collections.abc import Iterator

import numpy as np

from simulacrum.fuser.tracing.tape import Tape, TapeEntry


class Unmasking:
    """Maps an element's id to the earliest one that is known to have its value, apart from the sign of a zero.

    It knows `where(mask, new, old)`, `old * (1 - mask) + new * mask`, and either of those at an index, as in
    `grid[rows, y, x] = where(mask, new, grid[rows, y, x])`.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._starts = np.array(tape.starts)
        self._of_entry: dict[TapeEntry, np.ndarray] = {}

    def of(self, ids: np.ndarray) -> np.ndarray:
        earliest = ids.copy()
        for entry, members, at in self._by_entry(ids):
            if entry not in self._of_entry:
                self._of_entry[entry] = self._unmask(entry)
            earliest[members] = self._of_entry[entry][at]
        return earliest

    def _unmask(self, entry: TapeEntry) -> np.ndarray:
        own = entry.start + np.arange(entry.size)
        if entry.op == "select":
            condition, if_true, if_false = [self.of(operand) for operand in entry.operands]
            truth = self._constants(condition)
            keeps = (truth == 0) | (if_true == if_false) | self._writes_back(condition, if_true, if_false)
            return np.select([truth == 1, keeps], [if_true, if_false], own)
        if entry.op in ("add", "sub", "or", "xor"):
            left, right = [self.of(operand) for operand in entry.operands]
            return np.select([self._is_zero(right), self._is_zero(left) & (entry.op != "sub")], [left, right], own)
        if entry.op == "mul" or (entry.op, entry.kind) == ("and", "bool"):
            left, right = [self.of(operand) for operand in entry.operands]
            return np.select([self._constants(right) == 1, self._constants(left) == 1], [left, right], own)
        return own

    def _writes_back(self, condition: np.ndarray, new: np.ndarray, old: np.ndarray) -> np.ndarray:
        """Whether each select is `where(index == k, array[index], array[k])`."""
        index, place = self._index_and_place(condition)
        result = np.zeros(len(old), bool)
        for entry, members, at in self._by_entry(new):
            if entry.op == "gather" and entry.source is not None:
                rows, columns = (operand[at] for operand in entry.operands)
                inside = (place[members] >= 0) & (place[members] < entry.source.shape[1])
                loaded = entry.source[rows, np.where(inside, place[members], 0).astype(np.int64)]
                result[members] = inside & (columns == index[members]) & (self.of(loaded) == old[members])
        return result

    def _index_and_place(self, condition: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each `index == k`: the id of the index, and the constant k. For any other condition, k is NaN."""
        index = np.zeros_like(condition)
        place = np.full(len(condition), np.nan)
        for entry, members, at in self._by_entry(condition):
            if entry.op == "eq":
                index[members] = entry.operands[0][at]
                place[members] = self._constants(entry.operands[1][at])
        return index, place

    def _is_zero(self, ids: np.ndarray) -> np.ndarray:
        zero = self._constants(ids) == 0
        for entry, members, at in self._by_entry(ids):
            if entry.op in ("mul", "and"):
                for factor in entry.operands:
                    zero[members] |= self._constants(factor[at]) == 0
        return zero

    def _constants(self, ids: np.ndarray) -> np.ndarray:
        """Each element's value, or NaN if it is not a constant."""
        values = np.full(len(ids), np.nan)
        for entry, members, at in self._by_entry(ids):
            if entry.op == "const":
                values[members] = entry.attr.values.reshape(-1)[at]
            elif entry.op == "convert":  # As of the mask itself. Only 0 and 1 are the same in every dtype.
                converted = self._constants(entry.operands[0][at])
                values[members] = np.where((converted == 0) | (converted == 1), converted, np.nan)
        return values

    def _by_entry(self, ids: np.ndarray) -> Iterator[tuple[TapeEntry, np.ndarray, np.ndarray]]:
        """Each entry that any of the ids belongs to, a mask of those that do, and their positions in the entry."""
        numbers = np.searchsorted(self._starts, ids, "right") - 1
        for number in np.unique(numbers):
            entry = self.tape.entries[number]
            members = numbers == number
            yield entry, members, ids[members] - entry.start
