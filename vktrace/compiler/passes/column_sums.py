"""Rewrites the sums of `column_plan.py`: one kernel sums parts of the rows, and a small one the parts.

The partial sums have the parts last, so that the reductions which finish them fuse with what follows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from vktrace.compiler.passes.column_plan import ColumnPlan, Columns, Sum, has_candidates
from vktrace.compiler.passes.simplify import trace_simplified
from vktrace.compiler.primitives import column_moments, column_sums
from vktrace.compiler.sizes import MAX_STRIDED_ROW_LENGTH, ceil_div, split_length
from vktrace.compiler.target import Target
from vktrace.core.dtypes import FLOAT32
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import reduce_sum

# The fewest elements that repay a workgroup.
LEAST_ELEMENTS = 8192


def band_count(columns: int) -> int:
    """The workgroups that lie side by side. Narrow bands need fewer parts, whose stores are scattered."""
    return max(columns // 64, 1)


def share_column_passes(graph: Graph, target: Target) -> Graph:
    """`graph` is simplified."""
    if not has_candidates(graph, target.model) or not (plan := ColumnPlan(graph, target.model)).sums:
        return graph
    return trace_simplified(
        lambda *inputs: _Rewriter(plan, dict(zip(graph.inputs, inputs, strict=True)), target).run(graph),
        graph.input_types,
        [value.name for value in graph.inputs],
    )


class _Moments(NamedTuple):
    """Of each part. Its mean is `first + offset`, and `squares` are those of the distances from there."""

    sums: Tensor
    first: Tensor
    offset: Tensor
    squares: Tensor
    counts: Tensor


def _by_axes(partial: Tensor, columns: Columns) -> Tensor:
    """With the summed array's axes, and the parts. The first axis of the rows has what is left of those."""
    shape, first, end = columns
    left = len(partial) // math.prod(shape[:first])
    return views.reshape(
        partial, (*shape[:first], left, *[1] * (end - first - 1), *shape[end:], partial.shape[-1])
    )


class _Rewriter:
    def __init__(self, plan: ColumnPlan, known: dict[Value, Tensor], target: Target) -> None:
        self._plan, self._known, self._target = plan, known, target

    def run(self, graph: Graph) -> list[Tensor]:
        for node in graph.nodes:
            if not node.outputs or node.outputs[0] not in self._known:
                self._visit(node)
        return [self._known[value] for value in graph.outputs]

    def _visit(self, node: Node) -> None:
        operands = [self._get(value) for value in node.inputs]
        with attributed_to(node.source):
            sum = self._plan.sums.get(node)
            results = node.apply(operands) if sum is None else [self._sum(node, sum)]
        self._known.update(zip(node.outputs, results, strict=True))

    def _get(self, value: Value) -> Tensor:
        """A pass needs the formulas of its later sums before their turn."""
        pending = [value]
        while pending:
            if pending[-1] in self._known:
                pending.pop()
            elif missing := [x for x in self._plan.producers[pending[-1]].inputs if x not in self._known]:
                pending += missing
            else:
                self._visit(self._plan.producers[pending.pop()])
        return self._known[value]

    def _sum(self, node: Node, sum: Sum) -> Tensor:
        result, columns = node.outputs[0].type, sum.columns
        partials = [(sign, self._plain(x, columns)) for sign, x in sum.plain]
        partials += [(sign, self._derived(x, columns)) for sign, x in sum.derived]
        axes = [*{*node.params["axes"], columns.first}, len(columns.shape)]
        first, *others = (
            views.reshape(reduce_sum.over(x if sign > 0 else -x, axes), result.shape) for sign, x in partials
        )
        for other in others:
            first += other
        return ew.convert(first, result.dtype)

    def _operands(
        self, values: Sequence[Value], rows: int, count: int
    ) -> tuple[list[Tensor], dict[str, int]]:
        """As [sheet, row, column], and the length of a part, such that the parts occupy the device."""
        sheets, target = values[0].type.size // (rows * count), self._target
        filling = target.cores * target.model.folding_groups_per_core // 2 // (sheets * band_count(count))
        wanted = min(filling, rows * count // (band_count(count) * LEAST_ELEMENTS))
        _, length = split_length(rows, max(wanted, ceil_div(rows, MAX_STRIDED_ROW_LENGTH)), 32)
        operands = [views.reshape(ew.convert(self._get(x), FLOAT32), (sheets, rows, count)) for x in values]
        return operands, {"length": length}

    def _plain(self, x: Value, columns: Columns) -> Tensor:
        if (x, columns) in self._plan.moments:
            return self._moments(x, columns).sums
        members = self._plan.passes[x, columns].members
        rows = math.gcd(*(each.rows for each in members.values()))
        partials = column_sums.bind(*self._operands(list(members), rows, columns.width))
        return _by_axes(partials[list(members).index(x)], columns)

    def _moments(self, x: Value, columns: Columns) -> _Moments:
        operands, params = self._operands([x], columns.rows, columns.width)
        found = [_by_axes(each, columns) for each in column_moments.bind(operands, params)]
        left = columns.rows - views.iota(found[0].shape, -1) * params["length"]
        counts = ew.minimum(left, views.full(left.type, params["length"]))
        return _Moments(found[0], found[1], found[2], found[3], ew.convert(counts, FLOAT32))

    def _of_one_row(self, value: Value, columns: Columns, like: Tensor) -> Tensor:
        """A value that is the same in all rows, for each part."""
        shape = like.shape[:-1]
        row = views.cut(self._get(value), [0] * len(shape), shape)
        return views.restore_axes(ew.convert(row, FLOAT32), [len(shape)], like.shape)

    def _about_centre(self, deviation: Value, columns: Columns) -> tuple[_Moments, Tensor, Tensor]:
        """The moments, the centre, and how far from it each part's mean lies."""
        x, centre = self._plan.deviations[deviation, columns]
        moments = self._moments(x, columns)
        given = self._of_one_row(centre, columns, moments.first)
        return moments, given, (moments.first - given) + moments.offset

    def _derived(self, value: Value, columns: Columns) -> Tensor:
        """Each part's sum of a deviation, of its square, or of what is linear in deviations."""
        if (value, columns) in self._plan.deviations:
            moments, _, distance = self._about_centre(value, columns)
            return moments.counts * distance
        node = self._plan.producers[self._plan.unwidened(value)]
        if node.primitive is ew.multiply and node.inputs[0] is node.inputs[1]:
            moments, centre, distance = self._about_centre(node.inputs[0], columns)
            squares = moments.squares + moments.counts * distance * distance
            # Differences that overflow meet as NaN in the moments, where their squares would be infinite.
            overflowed = ew.is_nan(squares) & ~ew.is_nan(moments.sums - centre)
            return ew.select(overflowed, views.full(squares.type, math.inf), squares)
        sums = {
            x: self._derived(x, columns)
            for x in node.inputs
            if not self._plan.is_same_in_all_rows(x, columns)
        }
        like = next(iter(sums.values()))
        return node.primitive(
            *(sums[x] if x in sums else self._of_one_row(x, columns, like) for x in node.inputs)
        )
