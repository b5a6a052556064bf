"""Where each piece of state lives in a kernel's memory.

Small cells are packed into words. Words of one width form a bank, an integer tensor [blocks, planes, lanes],
so that one word of a whole block of rows is one vector. A large field is an array [rows, elements] of its own.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from simulacrum.fuser.ir.nodes import Cell, Interval, Kind, is_float, machine_bits, signed_bits

INTEGERS = {8: torch.int8, 16: torch.int16, 32: torch.int32, 64: torch.int64}


class Word(NamedTuple):
    """One of a row's integers in a bank."""

    bank: str
    plane: int


class BitField(NamedTuple):
    """The bits of a word that hold one cell."""

    word: Word
    shift: int
    bits: int
    signed: bool = False


class Bank(NamedTuple):
    bits: int
    planes: int  # How many words each row has in it.


class MemoryArray(NamedTuple):
    name: str
    dtype: torch.dtype
    size: int


@dataclass
class StateLayout:
    """Banks and arrays have generated names, never the user's, since the names go into generated source."""

    lanes: int  # Rows in a block.
    banks: dict[str, Bank] = field(default_factory=dict)
    slots: dict[Cell, BitField] = field(default_factory=dict)
    arrays: dict[str, MemoryArray] = field(default_factory=dict)  # Large fields, by field.
    shared: dict[str, MemoryArray] = field(default_factory=dict)  # Shared tunables, by name.
    limits: dict[Cell, Interval] = field(default_factory=dict)  # What the kernel assumes of each integer.
    traffic: int = 0  # Bytes of one row that a step reads, plus those that it writes.

    @property
    def bytes_per_row(self) -> int:
        words = sum(bank.bits // 8 * bank.planes for bank in self.banks.values())
        return words + sum(array.dtype.itemsize * array.size for array in self.arrays.values())

    def new_word(self, prefix: str, bits: int) -> Word:
        name = f"{prefix}{bits}"
        plane = self.banks.get(name, Bank(bits, 0)).planes
        self.banks[name] = Bank(bits, plane + 1)
        return Word(name, plane)

    def pack(self, prefix: str, cells: Mapping[Cell, tuple[Kind, Interval]], word_bits: int) -> None:
        """Give the cells slots in new words, first fit. One too wide to share gets a word of its own."""
        free: dict[Word, int] = {}
        for cell, (kind, interval) in cells.items():
            signed = is_float(kind) or interval[0] < 0
            if is_float(kind):
                bits = int(kind[1:])
            elif signed:
                bits = signed_bits(interval)
            else:
                bits = max(1, interval[1].bit_length())
            word = next((word for word, room in free.items() if room >= bits), None)
            if word is None:
                word = self.new_word(prefix, max(word_bits, machine_bits(bits)))
                free[word] = self.banks[word.bank].bits
            self.slots[cell] = BitField(word, self.banks[word.bank].bits - free[word], bits, signed)
            free[word] = free[word] - bits if bits < word_bits else 0

    def words_of(self, cells: Iterable[Cell]) -> dict[Word, list[Cell]]:
        """The words that hold these cells, each with all of its cells."""
        words: dict[Word, list[Cell]] = {self.slots[cell].word: [] for cell in cells}
        for cell, slot in self.slots.items():
            if slot.word in words:
                words[slot.word].append(cell)
        return words


def narrowest_dtype(kind: Kind, interval: Interval) -> torch.dtype:
    if kind != "int":
        return {"bool": torch.bool, "f32": torch.float32, "f64": torch.float64}[kind]
    if interval[0] >= 0 and 127 < interval[1] <= 255:
        return torch.uint8
    return INTEGERS[machine_bits(signed_bits(interval))]
