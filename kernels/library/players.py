"""A traced function of the observation, such as a scripted player, as a lane kernel."""

from collections.abc import Mapping
from typing import Any

from simulacrum.fuser.ir.nodes import Node
from simulacrum.fuser.passes import layout
from simulacrum.fuser.passes.plan import Plan

from ..lanes import Array, Lane, LaneKernel, Lanes
from ..scope import Scope, Value

Places = Mapping[str, tuple[int, int]]  # For each field of the plan, which input has it, and from which column.


def hook_kernel(plan: Plan, places: Places) -> LaneKernel:
    """Writes the plan's one observation, which has no loop. It takes that, the tables, and the [N, width] inputs."""

    def hook(k: Lanes, out: Array, *given: Array) -> None:
        tables = {table.name: array for table, array in zip(plan.tables.values(), given, strict=False)}
        scope = _LaneScope(k, plan, tables, {name: (given[len(tables) + at], x) for name, (at, x) in places.items()})
        for write in plan.sweeps["reset"].view.outputs[0]:
            for column, node in enumerate(write.values, write.start):
                out[k.row, column] = Lane(k, scope.value(node, out.type), node.is_const)

    return LaneKernel(hook, lanes=8, block=128, serial=False)


class _LaneScope(Scope):
    def __init__(
        self, k: Lanes, plan: Plan, tables: Mapping[str, Array], fields: Mapping[str, tuple[Array, int]]
    ) -> None:
        super().__init__(plan, in_loop=False)
        self.k, self.tables, self.fields, self.narrowest_bits = k, tables, fields, k.narrowest_bits

    def constant(self, number: Any, type: str) -> Value:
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
        raise AssertionError(f"a hook has no {node.op}")

    def _unpacked(self, node: Node) -> Value:
        array, start = self.fields[node.attr.field]
        return array[self.k.row, start + node.attr.position].value
