"""Runs one launch of a kernel. Each instruction is done for all the threads that have reached it, at once."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from . import arithmetic
from .memory import POISON, GlobalMemory, Memory, SharedMemory, Threads
from .ptx import GpuFault, Instruction, Operand, Program, bits_of, dtype_of, literal_bits
from .races import WARP, first_race

_BARRIERS = ("bar", "barrier")
_POISON_WORD = np.full(8, POISON, np.uint8).view(np.uint64)


def launch(
    program: Program, blocks: int, shared_bytes: int, arguments: Sequence[int], allocations: Sequence[tuple[int, int]]
) -> None:
    """`allocations` has the first address and the end of each range that the kernel may touch."""
    grid = _Grid(program, blocks, shared_bytes, arguments, allocations)
    try:
        with np.errstate(all="ignore"):
            grid.run()
        for memory in (grid.global_memory, grid.shared_memory):
            if race := first_race(memory, program.threads_per_block):
                raise GpuFault(race)
    except GpuFault as fault:
        raise GpuFault(f"kernel {program.name}: {fault}") from None


class _Grid:
    """A register is an array of unsigned bits, with an entry for each thread, or with one that all threads share."""

    def __init__(
        self,
        program: Program,
        blocks: int,
        shared_bytes: int,
        arguments: Sequence[int],
        allocations: Sequence[tuple[int, int]],
    ) -> None:
        self.program = program
        self.global_memory = GlobalMemory(allocations)
        self.shared_memory = SharedMemory(shared_bytes, blocks, program.threads_per_block)
        self.size = blocks * program.threads_per_block
        self.thread = np.arange(self.size)
        self.lane = self.thread % WARP
        self.block_barriers, self.warp_barriers = np.zeros((2, self.size), np.int32)
        self.active: np.ndarray | None = None  # The threads that do the current instruction. None is all of them.
        self.registers = {
            "%tid.x": (self.thread % program.threads_per_block).astype(np.uint32),
            "%ctaid.x": (self.thread // program.threads_per_block).astype(np.uint32),
            "%laneid": self.lane.astype(np.uint32),
            "%nctaid.x": np.array([blocks], np.uint32),
            "global_smem": np.zeros(1, np.uint64),
        }
        for parameter, value in zip(program.parameters, arguments, strict=True):
            self.registers[parameter.name] = np.array([value], np.uint64)

    def run(self) -> None:
        """The threads furthest behind go first, so that they join up again after a branch."""
        self._waiting = {0: np.ones(self.size, bool)}  # By the place of their next instruction.
        self._blocked: set[int] = set()  # Places whose threads wait for the rest of their block or warp.
        while runnable := self._waiting.keys() - self._blocked:
            place = min(runnable)
            self._run_from(place, self._waiting.pop(place))
        if self._blocked:
            raise GpuFault(f"a hang: only some threads reach {self.program.instructions[min(self._blocked)]}")

    def _run_from(self, place: int, threads: np.ndarray) -> None:
        """Until these threads branch, end, may be joined by others, or have to wait."""
        program, actions, everyone = self.program, _actions(self.program), bool(threads.all())
        while True:
            instruction = program.instructions[place]
            if not everyone and not self._has_whole_groups(instruction, threads):
                self._waiting[place] = threads
                self._blocked.add(place)
                return
            active = threads & self.read(instruction.guard, "pred") if instruction.guard else threads
            if instruction.opcode in ("bra", "ret"):
                if instruction.opcode == "bra":
                    self._send(active, program.labels[str(instruction.operands[0])])
                self._send(threads & ~active, place + 1)
                return
            if not instruction.guard or active.any():
                self.active = None if everyone and not instruction.guard else active
                actions[place](self, instruction)
            place += 1
            if place in program.branch_targets or place in self._waiting:
                self._send(threads, place)
                return

    def _send(self, threads: np.ndarray, place: int) -> None:
        if threads.any():
            self._waiting[place] = self._waiting.get(place, threads) | threads
            self._blocked.discard(place)

    def _has_whole_groups(self, instruction: Instruction, threads: np.ndarray) -> bool:
        if instruction.opcode in _BARRIERS and "warp" not in instruction.modifiers:
            groups = threads.reshape(-1, self.program.threads_per_block)
        elif "sync" in instruction.modifiers:
            groups = threads.reshape(-1, WARP)
        else:
            return True
        return bool((groups == groups[:, :1]).all())

    def read(self, operand: Operand, type: str) -> np.ndarray:
        assert isinstance(operand, str)
        bits = self.registers.get(operand)
        if bits is None:
            if operand[0] == "!":
                return ~self.read(operand[1:], type)
            if self.program.register_dtype(operand) is None:
                return _literal(operand, type)
            bits = _POISON_WORD  # Never written, which LLVM allows where the value does not matter.
        return _as_type(bits, type)

    def read_each(self, operand: Operand, type: str) -> np.ndarray:
        """With an entry for each thread."""
        value = self.read(operand, type)
        return value if len(value) == self.size else value.repeat(self.size)

    def write(self, register: str, value: np.ndarray) -> None:
        if register == "_":
            return
        dtype = self.program.register_dtype(register)
        if value.dtype.kind == "f":
            value = value.view(f"u{value.itemsize}")
        value = value.astype(dtype, copy=False)
        if self.active is not None:
            before = self.registers.get(register)
            value = np.where(self.active, value, _POISON_WORD.astype(dtype) if before is None else before)
        self.registers[register] = value

    def write_result(self, destination: Operand, value: np.ndarray) -> None:
        """Several registers in braces each take a part, the first the lowest bits."""
        if isinstance(destination, str):
            self.write(destination, value)
            return
        word = value.view(f"u{value.itemsize}")
        width = 8 * word.itemsize // len(destination)
        for at, register in enumerate(destination):
            self.write(register, (word >> (at * width)).astype(f"u{width // 8}"))

    def barrier(self, instruction: Instruction) -> None:
        passing = 1 if self.active is None else self.active
        self.warp_barriers = self.warp_barriers + passing
        if "warp" not in instruction.modifiers:
            self.block_barriers = self.block_barriers + passing

    def shuffle(self, instruction: Instruction) -> None:
        destination, source, offset, control, _ = instruction.operands
        mode, lane = instruction.modifiers[1], self.lane
        step, bounds = self.read(offset, "s32") & 31, self.read(control, "s32")
        segment = (bounds >> 8) & 31
        limit = (lane & segment) | (bounds & 31 & ~segment)
        wanted = {"up": lane - step, "down": lane + step, "bfly": lane ^ step}.get(mode)
        if wanted is None:
            wanted = (lane & segment) | (step & ~segment)
        valid = wanted >= limit if mode == "up" else wanted <= limit
        partner = self.thread - lane + np.where(valid, wanted, lane)
        self.write_result(destination, self.read_each(source, "b32")[partner])

    def reduce_warp(self, instruction: Instruction) -> None:
        destination, source, members = instruction.operands
        if (self._of_active(self.read_each(members, "s32")) != -1).any():
            raise NotImplementedError(f"the emulated GPU reduces only whole warps: {instruction}")
        warps = self.read_each(source, instruction.types[0]).reshape(-1, WARP)
        fold = arithmetic.ELEMENTWISE[instruction.modifiers[1]]
        self.write_result(destination, fold.reduce(warps, 1, warps.dtype).repeat(WARP))

    def load(self, instruction: Instruction) -> None:
        destination, address = instruction.operands[:2]
        type, registers = instruction.types[0], _listed(destination)
        if any(modifier.startswith("param") for modifier in instruction.modifiers):
            self.write(registers[0], self.read(address[1:-1].strip(), type))
            return
        loaded = self._load(instruction, self._addresses(address), bits_of(type) // 8, len(registers))
        for register, column in zip(registers, loaded.T, strict=True):
            self.write(register, np.ascontiguousarray(column).view(dtype_of(type)))

    def store(self, instruction: Instruction) -> None:
        address, source = instruction.operands[:2]
        columns = [self.read_each(register, f"b{bits_of(instruction.types[0])}") for register in _listed(source)]
        self._store(instruction, self._addresses(address), np.stack(columns, 1))

    def load_matrix(self, instruction: Instruction) -> None:
        destination, address = instruction.operands
        for matrix, register in enumerate(_listed(destination)):
            halves = [self._load(instruction, at, 2, 1) for at in self._matrix_halves(instruction, address, matrix)]
            self.write(register, np.concatenate(halves, 1).view(np.uint32)[:, 0])

    def store_matrix(self, instruction: Instruction) -> None:
        address, source = instruction.operands
        for matrix, register in enumerate(_listed(source)):
            word = self.read_each(register, "b32")
            for half, addresses in enumerate(self._matrix_halves(instruction, address, matrix)):
                self._store(instruction, addresses, (word >> (16 * half)).astype(np.uint16)[:, None])

    def _matrix_halves(self, instruction: Instruction, address: Operand, matrix: int) -> list[np.ndarray]:
        """Where each thread's two 16-bit items lie. Lanes 8k to 8k + 7 point at the rows of the kth 8 by 8 matrix."""
        if "m8n8" not in instruction.modifiers:
            raise NotImplementedError(f"the emulated GPU lacks {instruction}")
        row_addresses, first_lane = self._addresses(address), self.thread - self.lane + 8 * matrix
        halves = []
        for half in range(2):
            row, column = self.lane // 4, self.lane % 4 * 2 + half
            if "trans" in instruction.modifiers:
                row, column = column, row
            halves.append(row_addresses[first_lane + row] + 2 * column)
        return halves

    def _addresses(self, operand: Operand) -> np.ndarray:
        base, offset = _base_and_offset(operand)
        is_32_bits = self.program.register_dtype(base) == np.uint32
        return self.read_each(base, "s32" if is_32_bits else "s64").astype(np.int64) + offset

    def _of_active(self, array: np.ndarray) -> np.ndarray:
        return array if self.active is None else array[self.active]

    def _active_threads(self) -> Threads:
        return Threads(*map(self._of_active, (self.thread, self.block_barriers, self.warp_barriers)))

    def _memory(self, instruction: Instruction) -> Memory:
        if "global" in instruction.modifiers:
            return self.global_memory
        if any(modifier.startswith("shared") for modifier in instruction.modifiers):
            return self.shared_memory
        raise NotImplementedError(f"the emulated GPU has only global and shared memory: {instruction}")

    def _load(self, instruction: Instruction, addresses: np.ndarray, itemsize: int, count: int) -> np.ndarray:
        threads = self._active_threads()
        loaded = np.zeros((self.size, count), f"u{itemsize}")
        memory = self._memory(instruction)
        loaded[threads.numbers] = memory.load(instruction, threads, self._of_active(addresses), itemsize, count)
        return loaded

    def _store(self, instruction: Instruction, addresses: np.ndarray, values: np.ndarray) -> None:
        memory = self._memory(instruction)
        memory.store(instruction, self._active_threads(), self._of_active(addresses), self._of_active(values))


_Action = Callable[[_Grid, Instruction], None]
_ACTIONS: dict[str, _Action] = {
    "bar": _Grid.barrier,
    "barrier": _Grid.barrier,
    "shfl": _Grid.shuffle,
    "redux": _Grid.reduce_warp,
    "ld": _Grid.load,
    "st": _Grid.store,
    "ldmatrix": _Grid.load_matrix,
    "stmatrix": _Grid.store_matrix,
}


@cache
def _actions(program: Program) -> dict[int, _Action]:
    """What to do at each place that is no branch. An instruction that we refuse fails here, even if never reached."""
    return {
        place: _ACTIONS.get(instruction.opcode) or _computing(arithmetic.meaning_of(instruction))
        for place, instruction in enumerate(program.instructions)
        if instruction.opcode not in ("bra", "ret")
    }


@cache
def _computing(meaning: arithmetic.Meaning) -> _Action:
    return lambda grid, instruction: grid.write_result(instruction.operands[0], meaning(instruction, grid.read))


def _as_type(bits: np.ndarray, type: str) -> np.ndarray:
    dtype = dtype_of(type)
    if type == "pred":
        return bits.astype(bool, copy=False)
    if bits.itemsize != dtype.itemsize:
        bits = bits.astype(f"u{dtype.itemsize}")
    return bits.view(dtype)


@cache
def _literal(text: str, type: str) -> np.ndarray:
    return _as_type(np.array([literal_bits(text)], np.uint64), type)


@cache
def _base_and_offset(operand: str) -> tuple[str, int]:
    base, *offsets = (part.strip() for part in operand[1:-1].split("+"))
    return base, sum(int(offset, 0) for offset in offsets)


def _listed(operand: Operand) -> tuple[str, ...]:
    return (operand,) if isinstance(operand, str) else operand
