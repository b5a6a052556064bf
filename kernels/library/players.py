"""A traced function of the observation, such as a scripted player, as a lane kernel."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from simulacrum.fuser.ir.nodes import Node
from simulacrum.fuser.passes import layout
from simulacrum.fuser.passes.plan import Plan

from ..lanes import Array, Lane, LaneKernel, Lanes
from ..scope import Scope, Value


class InputColumn(NamedTuple):
    """Where a field of the plan starts among the kernel's inputs."""

    input: int
    column: int


def player_kernel(plan: Plan, columns: Mapping[str, InputColumn]) -> LaneKernel:
    """Writes the plan's one observation, which must have no loop. Its inputs are [N, width]."""

    def player(k: Lanes, out: Array, tables: Sequence[Array], inputs: Sequence[Array]) -> None:
        tables_by_name = {table.name: array for table, array in zip(plan.tables.values(), tables, strict=True)}
        fields = {name: (inputs[start.input], start.column) for name, start in columns.items()}
        scope = _LaneScope(k, plan, tables_by_name, fields)
        for write in plan.sweeps["reset"].view.outputs[0]:
            for column, node in enumerate(write.values, write.start):
                out[k.row, column] = Lane(k, scope.value(node, out.type), node.is_const)

    return LaneKernel(player, lanes=8, block=128, serial=False)


class _LaneScope(Scope):
    def __init__(
        self, k: Lanes, plan: Plan, tables: Mapping[str, Array], fields: Mapping[str, tuple[Array, int]]
    ) -> None:
        super().__init__(plan, in_loop=False)
        self.k = k
        self.tables = tables
        self.fields = fields
        self.narrowest_bits = k.narrowest_bits

    def constant(self, number: float, type: str) -> Value:
        return self.k.ops.constant(number, type)

    def apply(self, op: str, *operands: Value) -> Value:
        return self.k.ops.apply(op, *operands)

    def convert(self, value: Value, type: str) -> Value:
        return self.k.ops.convert(value, type)

    def bitcast(self, value: Value, type: str) -> Value:
        return self.k.ops.bitcast(value, type)

    def named(self, node: Node, value: Value) -> Value:
        return self.k.lane(value, False).value

    def load(self, array: layout.MemoryArray, node: Node) -> Value:
        return self.k.load(self.tables[array.name].at(Lane(self.k, self.value(node.args[0], "i64"), False)))

    def special(self, node: Node) -> Value:
        raise AssertionError(f"a player has no {node.op}")

    def _unpacked(self, node: Node) -> Value:
        array, start = self.fields[node.attr.field]
        return array[self.k.row, start + node.attr.position].value
