"""Finds the sums across memory that can share a pass: those of batch and group norms, and of their gradients.

Three things save a pass. Sums that read one large array run together. The squares of `x - centre` follow from
the moments of `x`, which the pass that finds the centre can take. And so does any multiple of `x - centre`,
which the derivative of a variance sums, with a factor that is known only after another sum.
"""

import math
from typing import NamedTuple

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.passes.memory_order import lies_in_order
from vktrace.compiler.passes.stretching import Stretching
from vktrace.compiler.primitives import is_formula
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.types import Shape
from vktrace.ops import elementwise as ew
from vktrace.ops.reductions import reduce_sum

# The partial sums of fewer rows would be a large part of the array.
MIN_ROWS = 64
# The sums of one kernel, whose totals must fit in registers and in shared memory.
MAX_SUMS = 6
# How deep into a formula the search for deviations goes.
MAX_DEPTH = 5
# Only so many of the latest arrays that a formula reads are remembered.
MAX_ARRAYS = 3


class Columns(NamedTuple):
    """An array as [sheet, row, column], where the rows are the axes `first` to `end` of `shape`."""

    shape: Shape
    first: int
    end: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[self.first : self.end])

    @property
    def width(self) -> int:
        return math.prod(self.shape[self.end :])


class Sum(NamedTuple):
    """A reduction as a sum of terms, each with its sign."""

    columns: Columns
    # Terms that are summed as they are, and terms that follow from moments.
    plain: list[tuple[int, Value]]
    derived: list[tuple[int, Value]]


class Deviation(NamedTuple):
    x: Value
    # It is the same in all rows.
    centre: Value


class Pass(NamedTuple):
    """Values that one kernel sums. They have the same columns, and their rows are multiples of its own."""

    position: int
    members: dict[Value, Columns]


def _columns(node: Node, model: DeviceModel) -> Columns | None:
    """The rows are the last summed axes that lie before one that is kept."""
    x = node.inputs[0].type
    if x.dtype not in dtypes.COMPUTED_IN_FLOAT32 or x.size < model.small_size:
        return None
    kept = [axis for axis, length in enumerate(x.shape) if axis not in node.params["axes"] and length > 1]
    summed = [axis for axis in node.params["axes"] if x.shape[axis] > 1 and axis < max(kept, default=0)]
    if not summed:
        return None
    columns = Columns(
        x.shape, 1 + max((axis for axis in kept if axis < summed[-1]), default=-1), summed[-1] + 1
    )
    return columns if columns.rows >= MIN_ROWS else None


def has_candidates(graph: Graph, model: DeviceModel) -> bool:
    return any(node.primitive is reduce_sum and _columns(node, model) for node in graph.nodes)


class ColumnPlan:
    def __init__(self, graph: Graph, model: DeviceModel) -> None:
        self.producers = {value: node for node in graph.nodes for value in node.outputs}
        self._model, self._stretching = model, Stretching(self.producers)
        # The position of the last kernel that each value needs, and large arrays that each formula reads.
        self._ready: dict[Value, int] = {}
        self._arrays: dict[Value, list[Value]] = {}
        # The position of each plain sum of a value.
        self._summed: dict[tuple[Value, Columns], int] = {}
        self._latest: dict[tuple[Value, int, int], Pass] = {}

        self.sums: dict[Node, Sum] = {}
        self.deviations: dict[tuple[Value, Columns], Deviation] = {}
        self.passes: dict[tuple[Value, Columns], Pass] = {}
        for position, node in enumerate(graph.nodes):
            self._note(node, position)
            columns = _columns(node, model) if node.primitive is reduce_sum else None
            if columns and lies_in_order(self.producers, node.inputs[0]):
                self.sums[node] = self._split(node.inputs[0], columns)
                self._summed[node.inputs[0], columns] = position
        # The values whose moments are needed.
        self.moments = {(x, columns) for (_, columns), (x, _) in self.deviations.items()}
        positions = {node: position for position, node in enumerate(graph.nodes)}
        for node, (columns, plain, _) in self.sums.items():
            for key in ((x, columns) for _, x in plain):
                if key not in self.moments and key not in self.passes:
                    self.passes[key] = self._join(*key, positions[node])
        self.sums = {node: sum for node, sum in self.sums.items() if self._gains(node, sum)}

    def _note(self, node: Node, position: int) -> None:
        for value in node.outputs:
            if is_formula(node) or not node.inputs:
                self._ready[value] = max((self._ready.get(x, -1) for x in node.inputs), default=-1)
                read = dict.fromkeys(
                    x for operand in node.inputs for x in self._arrays.get(operand, [operand])
                )
                large = [x for x in read if 4 * x.type.size > value.type.size]
                self._arrays[value] = sorted(large, key=lambda x: -self._ready.get(x, -1))[:MAX_ARRAYS]
            else:
                self._ready[value] = position

    def unwidened(self, value: Value) -> Value:
        node = self.producers.get(value)
        is_widening = node and node.primitive is ew.convert_p and value.type.dtype == dtypes.FLOAT32
        return (
            node.inputs[0] if node and is_widening and node.inputs[0].type.dtype in dtypes.HALVES else value
        )

    def is_same_in_all_rows(self, value: Value, columns: Columns) -> bool:
        return self._stretching.varying_axes(value).isdisjoint(range(columns.first, columns.end))

    def _split(self, value: Value, columns: Columns) -> Sum:
        node = self.producers.get(self.unwidened(value))
        is_square = node and node.primitive is ew.multiply and node.inputs[0] is node.inputs[1]
        if node and is_square and self._is_deviation(node.inputs[0], columns):
            return Sum(columns, [], [(1, value)])
        found = self._terms(value, 1, columns, MAX_DEPTH)
        return found if found.derived else Sum(columns, [(1, value)], [])

    def _terms(self, value: Value, sign: int, columns: Columns, depth: int) -> Sum:
        if self._is_linear(value, columns, MAX_DEPTH):
            return Sum(columns, [], [(sign, value)])
        node = self.producers.get(value)
        if depth and node and node.primitive in (ew.add, ew.subtract, ew.negative):
            signs = [sign] * (len(node.inputs) - 1) + [sign if node.primitive is ew.add else -sign]
            parts = [self._terms(*each, columns, depth - 1) for each in zip(node.inputs, signs, strict=True)]
            if derived := [term for part in parts for term in part.derived]:
                return Sum(columns, [term for part in parts for term in part.plain], derived)
        return Sum(columns, [(sign, value)], [])

    def _is_linear(self, value: Value, columns: Columns, depth: int) -> bool:
        """Whether it is made of deviations, and of factors that are the same in all rows."""
        if self._is_deviation(value, columns):
            return True
        node = self.producers.get(value)
        if (
            not depth
            or not node
            or node.primitive not in (ew.add, ew.subtract, ew.negative, ew.multiply, ew.divide)
        ):
            return False
        varying = list(node.inputs)
        if node.primitive in (ew.multiply, ew.divide):
            varying = [x for x in varying if not self.is_same_in_all_rows(x, columns)]
            if len(varying) != 1 or (node.primitive is ew.divide and varying[0] is node.inputs[1]):
                return False
        return all(self._is_linear(x, columns, depth - 1) for x in varying)

    def _is_deviation(self, value: Value, columns: Columns) -> bool:
        """Whether it is some `x` less a centre that follows from the sum of `x`."""
        node = self.producers.get(value)
        if node is None or node.primitive is not ew.subtract:
            return False
        x, centre = node.inputs
        if self._summed.get((x, columns), -2) != self._ready.get(centre):
            return False
        is_deviation = self.is_same_in_all_rows(centre, columns) and not self.is_same_in_all_rows(x, columns)
        if is_deviation:
            self.deviations[value, columns] = Deviation(x, centre)
        return is_deviation

    def _join(self, value: Value, columns: Columns, position: int) -> Pass:
        """The latest pass over one of the same arrays that can take `value`, or else a new one."""
        keys = [(x, value.type.size, columns.width) for x in self._arrays.get(value, [value])]
        open_passes = (
            found
            for found in map(self._latest.get, keys)
            if found and self._ready.get(value, -1) < found.position
            if len(found.members) < MAX_SUMS and value not in found.members
            if math.gcd(columns.rows, *(other.rows for other in found.members.values())) >= MIN_ROWS
        )
        chosen = next(open_passes, Pass(position, {}))
        chosen.members[value] = columns
        self._latest |= dict.fromkeys(keys, chosen)
        return chosen

    def _gains(self, node: Node, sum: Sum) -> bool:
        """The usual kernel suits a lone sum, unless that adds up a few neighbours in each row too."""
        key = node.inputs[0], sum.columns
        if sum.derived or key in self.moments or len(self.passes[key].members) > 1:
            return True
        neighbours = math.prod(
            sum.columns.shape[axis] for axis in node.params["axes"] if axis >= sum.columns.end
        )
        return 1 < neighbours < 2 * self._model.lanes
