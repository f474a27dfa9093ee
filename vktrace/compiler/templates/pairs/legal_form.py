"""Turns an `all_pairs` node into kernels over sheets of rows and columns, and the folds of their parts."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.passes.short_axes import fold_serially, multiply_serially, stretched_factors
from vktrace.compiler.passes.simplify import beneath, simplify, trace_simplified
from vktrace.compiler.primitives import all_pairs
from vktrace.compiler.sizes import ceil_div, split_length
from vktrace.compiler.target import Target
from vktrace.compiler.templates.pairs.plan import (
    COLUMNS,
    ROWS,
    PairFormulas,
    Total,
    Work,
    choose_plan,
    fold_pairs,
    map_pairs,
    work_of,
)
from vktrace.compiler.templates.pairs.sources import with_columns_last
from vktrace.compiler.templates.rows.template import fold_rows
from vktrace.core.graph import Graph, Node, remove_dead_nodes
from vktrace.core.tensor import Tensor
from vktrace.core.types import Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.matmul import matmul_p
from vktrace.ops.promotion import widened_if_half
from vktrace.ops.reductions import Reduction, reduce_sum

# An axis that is not among the last is more likely a batch than coordinates, unless it is this short.
MAX_LEADING_COORDINATES = 4
# Totals over rows are stored for each strip. Past this many bytes, they get a kernel of their own.
MAX_PARTIAL_BYTES = 1 << 27
Totals = tuple[Total, ...]


class _Arrangement(NamedTuple):
    """How a reduction sees its operand as `[sheets, rows, columns, a few]`."""

    total: Total
    # Whether the sheets and the rows are folded too, afterwards.
    is_complete: bool
    # The lengths of the axes that remain, in the order of the kernel's result, and the order that they had.
    lengths: Shape
    order: Sequence[int]


@legal_form(all_pairs)
def _legal_form(target: Target, node: Node, *sources: Tensor) -> list[Tensor]:
    body: Graph = node.params["body"]
    if not node.params["is_total"]:
        return [_every_pair(body, sources, target)]
    arrangements = {}

    def visit(inner: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        if inner.outputs[0] not in body.outputs:
            return _as_formula(inner, operands)
        x, arrangements[inner.outputs[0]] = _arrange(*_as_reduction(inner, operands), target)
        return [x]

    graph = _traced(body, lambda *inputs: body.interpret(inputs, visit))
    by_shape = defaultdict(list)
    for output, operand in zip(body.outputs, graph.outputs, strict=True):
        by_shape[operand.type.shape[:3]].append((output, operand))
    results = {}
    for together in by_shape.values():
        outputs, operands = zip(*together, strict=True)
        totals = tuple(arrangements[output].total for output in outputs)
        partials = _partial_totals(replace(graph, outputs=operands), totals, sources, target)
        for output, partial in zip(outputs, partials, strict=True):
            total, is_complete, lengths, order = arrangements[output]
            x = _fold(total.reduction, partial, (0, 1, 2) if is_complete else (0,), target)
            x = views.transpose(views.reshape(x, lengths), views.inverse_order(order))
            results[output] = ew.convert(views.reshape(x, output.type.shape), output.type.dtype)
    return [results[output] for output in body.outputs]


def _traced(like: Graph, function: Callable[..., Sequence[Tensor]]) -> Graph:
    return trace_simplified(function, like.input_types, [value.name for value in like.inputs])


def _then(graph: Graph, change: Callable[[Tensor], Tensor]) -> Graph:
    return _traced(graph, lambda *inputs: list(map(change, graph.apply(inputs))))


def _as_formula(node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
    if isinstance(node.primitive, Reduction):
        return [fold_serially(node.primitive, operands[0], node.params["axes"])]
    if node.primitive is matmul_p:
        return [multiply_serially(*operands, dtype=node.outputs[0].type.dtype)]
    return node.apply(operands)


def _as_reduction(node: Node, operands: list[Tensor]) -> tuple[Reduction, Tensor, Sequence[int]]:
    if not isinstance(node.primitive, Reduction):
        products = ew.multiply(*stretched_factors(*operands))
        return reduce_sum, products, [products.ndim - 1]
    if node.outputs[0].type.size > 1:
        return node.primitive, widened_if_half(operands[0]), node.params["axes"]
    unflattened = beneath(operands[0], views.reshape_p)
    return node.primitive, widened_if_half(unflattened), range(unflattened.ndim)


def _arrange(
    reduction: Reduction, x: Tensor, axes: Sequence[int], target: Target
) -> tuple[Tensor, _Arrangement]:
    longest = target.model.longest_short_axis
    is_folded = [axis in axes for axis, length in enumerate(x.shape) if length > 1]
    x = views.reshape(x, [length for length in x.shape if length > 1])
    if is_folded[-1] and x.shape[-1] <= longest and sum(is_folded) > 1:
        x, is_folded = fold_serially(reduction, x, [x.ndim - 1]), is_folded[:-1]
    folded, kept = ([axis for axis in range(x.ndim) if is_folded[axis] is flag] for flag in (True, False))

    def size(some: Sequence[int]) -> int:
        return math.prod(x.shape[axis] for axis in some)

    few: list[int] = []
    for axis in reversed(kept):
        is_last = len(few) == sum(other > axis for other in kept)
        if size([axis, *few]) <= longest and (is_last or x.shape[axis] <= MAX_LEADING_COORDINATES):
            few.insert(0, axis)
    long = [axis for axis in kept if axis not in few]
    if not long:
        parts, along = [folded[:-2], folded[-2:-1], folded[-1:]], COLUMNS
    elif folded[-1] > long[-1]:
        parts, along = [long[:-1], long[-1:], folded], COLUMNS
    else:
        parts, along = [long[:-1], folded, long[-1:]], ROWS
    remaining = [*long, *few]
    lengths, order = tuple(x.shape[axis] for axis in remaining), [kept.index(axis) for axis in remaining]
    transposed = views.transpose(x, [axis for part in (*parts, few) for axis in part])
    arranged = views.reshape(transposed, [size(part) for part in (*parts, few)])
    return arranged, _Arrangement(Total(reduction, along), not long, lengths, order)


def _fold(reduction: Reduction, x: Tensor, axes: tuple[int, ...], target: Target) -> Tensor:
    if target.model.is_short(math.prod(x.shape[axis] for axis in axes), 0):
        return fold_serially(reduction, x, axes)
    return fold_rows(reduction, x, axes, target)


def _partial_totals(graph: Graph, totals: Totals, sources: Sequence[Tensor], target: Target) -> list[Tensor]:
    """For each output, totals that have yet to be folded along their first axis."""
    graph = remove_dead_nodes(graph)
    (sheets, rows, columns, _), work = graph.output_types[0].shape, work_of(graph)
    over_rows = [type for type, total in zip(graph.output_types, totals, strict=True) if total.axis == ROWS]
    strips = choose_plan(graph, work, totals, target).strips
    is_bulky = sum(type.nbytes for type in over_rows) // rows * strips > MAX_PARTIAL_BYTES
    # An array of all pairs is best read in its own order.
    reads_all_pairs = any(2 * x.size > sheets * rows * columns for x in sources)
    if len(over_rows) == len(totals) and (is_bulky or not reads_all_pairs):
        flipped = _then(graph, functools.partial(views.transpose, order=(0, 2, 1, 3)))
        return _partial_totals(flipped, tuple(Total(x.reduction, COLUMNS) for x in totals), sources, target)
    most = int(target.model.submission_flops_per_core * target.cores)
    pieces = ceil_div(sheets * rows * columns * work.cost, most)
    if 0 < len(over_rows) < len(totals) and (is_bulky or pieces > 1):
        alone = zip(graph.outputs, totals, strict=True)
        return [
            _partial_totals(replace(graph, outputs=(x,)), (total,), sources, target)[0] for x, total in alone
        ]
    if pieces > 1:
        return _in_pieces(graph, pieces, totals, sources, target)
    return _launch(graph, work, totals, sources, target)


def _in_pieces(
    graph: Graph, pieces: int, totals: Totals, sources: Sequence[Tensor], target: Target
) -> list[Tensor]:
    """Each dispatch must end well before the watchdog stops it. All of the totals fold one axis."""
    axis, work = totals[0].axis, work_of(graph)
    length = graph.output_types[0].shape[axis]
    _, each = split_length(length, min(pieces, length), 8)
    folded: list[list[Tensor]] = [[] for _ in totals]
    for start in range(0, length, each):
        cut = functools.partial(views.cut_axis, axis=axis, start=start, stop=min(start + each, length))
        partials = _launch(_then(graph, cut), work, totals, sources, target)
        for own, total, x in zip(folded, totals, partials, strict=True):
            own.append(views.reshape(_fold(total.reduction, x, (0,), target), (1, *x.shape[1:])))
    return [functools.reduce(total.reduction.combine, own) for own, total in zip(folded, totals, strict=True)]


def _launch(
    graph: Graph, work: Work, totals: Totals, sources: Sequence[Tensor], target: Target
) -> list[Tensor]:
    sheets = graph.output_types[0].shape[0]
    graph, sources = with_columns_last(graph, sources, target.model)
    if all(total.axis == COLUMNS for total in totals):  # One strip may then span several sheets.
        graph = _then(graph, lambda x: views.reshape(x, (1, sheets * x.shape[1], *x.shape[2:])))
    plan = choose_plan(graph, work, totals, target)
    partials = fold_pairs.bind(sources, {"formulas": PairFormulas.of(graph), "totals": totals, "plan": plan})
    return [
        views.reshape(x, (len(x), sheets, math.prod(x.shape[1:3]) // sheets, x.shape[3])) for x in partials
    ]


def _every_pair(body: Graph, sources: Sequence[Tensor], target: Target) -> Tensor:
    (type,) = body.output_types
    columns = next(length for length in reversed(type.shape) if length > 1)
    graph = _then(simplify(body, _as_formula), lambda x: views.reshape(x, (1, x.size // columns, columns, 1)))
    graph, sources = with_columns_last(graph, sources, target.model)
    plan = choose_plan(graph, work_of(graph), (), target)
    return views.reshape(map_pairs(*sources, formulas=PairFormulas.of(graph), plan=plan), type.shape)
