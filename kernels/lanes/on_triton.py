"""A lane kernel as Triton source."""

from collections.abc import Callable, Iterator, Sequence

import torch
from triton.compiler import CompiledKernel

from ..gpu import compiling
from ..gpu.ops import Source, TritonOps, load_source, triton_type
from ..scope import Value
from .language import Address, Lane, Lanes

_HEADER = """\
import triton
import triton.language as tl

from simulacrum.kernels.gpu import triton_parts

fmod, mix = triton_parts.fmod, triton_parts.mix


@triton.jit(do_not_specialize=["n"])
"""
_THREADS = 128
_ELEMENTS_AT_ONCE = 2048


class TritonLanes(Lanes):
    ops: TritonOps
    narrowest_bits = 32

    def __init__(self, source: Source, block: int) -> None:
        super().__init__()
        self.source = source
        self.block = block
        self.ops = TritonOps([block])
        self.shares_rows = block != _THREADS  # Whether several threads may work on one row.
        self._read: set[str] = set()
        source(f"row = tl.program_id(0).to(tl.int64) * {block} + tl.arange(0, {block})")
        source("live = row < n")
        self.row = Lane(self, Value("row", "i64"), False)

    def lane(self, value: Value, uniform: bool) -> Lane:
        return super().lane(Value(self.source.assign(value.text), value.type), uniform)

    def load(self, address: Address) -> Value:
        self._read.add(address.array.name)
        type, bitcast = address.array.type, address.array.dtype != torch.bool
        loaded = f"tl.load({self._pointer(address)}, mask=live, other=0)"
        return Value(f"{loaded}.to({triton_type(type)}, bitcast={bitcast})", type)

    def store(self, address: Address, value: Value) -> None:
        if self.shares_rows and address.array.name in self._read:
            self.source("tl.debug_barrier()  # Another thread may not yet have read what this overwrites.")
        self.source(f"tl.store({self._pointer(address)}, {self._whole(value)}, mask={self._writing()})")

    def load_bits(self, flags: Address, count: int) -> Value:
        """In halves, since a GPU's registers have 32 bits."""
        halves = []
        for start in range(0, count, 32):
            pointers, inside, columns = self._tile(
                flags, min(32, count - start), "live", flags.array.strides[-1], start
            )
            truths = f"(tl.load({pointers}, mask={inside}, other=0) != 0)"
            half = f"tl.sum({truths}.to(tl.uint32) << {columns}.to(tl.uint32), 1)"
            halves.append(f"({half}.to(tl.int64) << {start})")
        return Value(" | ".join(halves), "i64")

    def store_bits(self, flags: Address, count: int, word: Lane) -> None:
        pointers, inside, columns = self._tile(flags, count, self._writing())
        bits = f"({self._whole(word.value)}[:, None] >> {columns}.to(tl.int64)) & 1"
        self.source(f"tl.store({pointers}, ({bits}).to(tl.int8), mask={inside})")

    def copy_elements(self, target: Address, source: Address, count: int) -> None:
        for to, origin, inside in self._pieces(target, source, count):
            self.source(f"tl.store({to}, tl.load({origin}, mask={inside}), mask={inside})")

    def compare_elements(self, a: Address, b: Address, count: int) -> Value:
        differing = self.source.assign(f"tl.zeros([{self.block}], tl.int32)", "differing")
        bits = "" if a.array.dtype == torch.bool else f".to(tl.int{8 * a.array.dtype.itemsize}, bitcast=True)"
        for *pointers, inside in self._pieces(a, b, count):
            left, right = (f"tl.load({x}, mask={inside}){bits}" for x in pointers)
            self.source(f"{differing} |= tl.max((({left} != {right}) & {inside}).to(tl.int32), 1)")
        return Value(f"{differing} == 0", "i1")

    def _pieces(self, a: Address, b: Address, count: int) -> Iterator[tuple[str, str, str]]:
        """Two runs of elements, a tile at a time: the pointers of each, and their mask."""
        run = max(1, _ELEMENTS_AT_ONCE // self.block)

        def piece(start: int | str, length: int) -> tuple[str, str, str]:
            left, inside, _ = self._tile(a, length, self._writing(), start=start)
            right, _, _ = self._tile(b, length, self._writing(), start=start)
            return left, right, f"({inside})"

        if count >= run:
            for counter in self.loop(count // run):
                yield piece(f"{counter.text} * {run}", run)
        if count % run:
            yield piece(count - count % run, count % run)

    def loop(self, count: int | Value) -> Iterator[Value]:
        """With `while`, since the interpreter cannot always take a computed bound in `range`."""
        source = self.source
        stop = count if isinstance(count, int) else source.assign(f"tl.max(tl.where(live, {self._whole(count)}, 0))")
        counter = source.assign("tl.full([], 0, tl.int64)", "at")
        with source.indented(f"while {counter} < {stop}:"):
            yield Value(counter, "i64")
            source(f"{counter} += 1")

    def declare(self, first: Value) -> str:
        return self.source.assign(self._whole(first), "kept")

    def recall(self, place: str, type: str) -> Value:
        return Value(place, type)

    def assign(self, place: str, value: Value) -> None:
        self.source(f"{place} = {self._whole(value)}")

    def _whole(self, value: Value) -> str:
        return f"tl.broadcast_to({self.ops.tensor(value)}, [{self.block}])"

    def _writing(self) -> str:
        return "live" if self.condition is None else f"(live & {self.condition.value.text})"

    def _pointer(self, address: Address) -> str:
        return f"({address.array.name} + (row * {address.row_stride} + {address.offset.value.text}))"

    def _tile(
        self, address: Address, count: int, rows: str, stride: int = 1, start: int | str = 0
    ) -> tuple[str, str, str]:
        """The pointers to `count` elements of each row, their mask, and their column numbers."""
        self.shares_rows = True
        columns = f"tl.arange(0, {1 << (count - 1).bit_length()})[None, :]"
        steps = f"({columns} + {start})" if stride == 1 else f"({columns}.to(tl.int64) + {start}) * {stride}"
        return f"{self._pointer(address)}[:, None] + {steps}", f"{rows}[:, None] & ({columns} < {count})", columns


class TritonProgram:
    def __init__(self, emit: Callable[[Lanes], None], names: Sequence[str], block: int) -> None:
        source = Source()
        with source.indented(f"def rows({', '.join(['n: tl.int64', *names])}):"):
            k = TritonLanes(source, block)
            emit(k)
        self.block = block
        self.function = load_source(_HEADER + "\n".join(source.lines) + "\n")["rows"]
        # With one row for each thread, there is nothing to coalesce.
        self.options = compiling.CompileOptions(coalesce=k.shares_rows)
        self._binaries: dict[tuple[int, tuple[bool, ...]], CompiledKernel] = {}

    def run(self, n: int, tensors: Sequence[torch.Tensor]) -> None:
        device = tensors[0].get_device()
        key = device, compiling.misalignment([tensor.data_ptr() for tensor in tensors])
        with torch.cuda.device(device):
            if key not in self._binaries:
                self._binaries[key] = compiling.load(self.function, (n, *tensors), self.options)
            self._binaries[key][-(-n // self.block), 1, 1](n, *tensors)
