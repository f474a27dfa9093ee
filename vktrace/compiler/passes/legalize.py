"""Rewrites operations into the forms, and the sizes, that the templates take.

Each template brings its own rule. Only those for formulas, which belong to no template, are here.
"""

import functools
from collections.abc import Callable, Sequence

from vktrace.compiler.passes import loops
from vktrace.compiler.passes.column_sums import share_column_passes
from vktrace.compiler.passes.pairs import gather_pairs, has_pairs
from vktrace.compiler.passes.selection import select_from_sorts
from vktrace.compiler.passes.short_axes import unroll
from vktrace.compiler.passes.simplify import Rewrite, producer, simplify, uniform_value
from vktrace.compiler.primitives import MAX_SHORT_PIECES, copy, rotate
from vktrace.compiler.target import Target
from vktrace.compiler.template import Kind
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node
from vktrace.core.primitive import Rule
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views
from vktrace.ops.reductions import extreme_position

# A fused concatenation reads all of its pieces for every element.
MAX_PIECES = 6

_RULES: dict[Kind, Rule] = {}


def legal_form(kind: Kind) -> Callable[[Rule], Rule]:
    """Decorates a rule `(target, node, *operands) -> results`, which binds other operations instead."""
    return lambda rule: _RULES.setdefault(kind, rule)


def legalize(graph: Graph, target: Target, hoist: Rewrite = lambda loop, operands: None) -> Graph:
    """`hoist` may rewrite each loop, once its body is legal."""

    def rewrite(node: Node, operands: list[Tensor], composites: bool) -> Sequence[Tensor] | Tensor | None:
        if not composites and (unrolled := unroll(node, operands, target.model)) is not None:
            return unrolled
        rule = _RULES.get(node.primitive) or _RULES.get(type(node.primitive))
        if rule and node.primitive.has_kernel == composites:
            return rule(target, node, *operands)
        if composites:
            return None
        return loops.prepare_subgraphs(
            node, operands, functools.partial(legalize, target=target, hoist=hoist), hoist
        )

    def positions_as_reductions(node: Node, operands: list[Tensor]) -> Sequence[Tensor] | Tensor | None:
        return rewrite(node, operands, composites=True) if node.primitive is extreme_position else None

    graph = select_from_sorts(graph, target)
    if has_pairs(graph, target.model):
        graph = gather_pairs(simplify(graph, positions_as_reductions), target.model)
    graph = share_column_passes(graph, target)
    # Composites such as attention come first, because they leave reductions and products behind.
    if any(node.primitive.has_kernel for node in graph.nodes):
        graph = simplify(graph, functools.partial(rewrite, composites=True))
    return simplify(graph, functools.partial(rewrite, composites=False))


@legal_form(indexing.update_slice)
def _update_slice(target: Target, node: Node, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    """An update of most of an array, at a known place, is a formula: one pass, and not a copy and a write.

    So is that of one coordinate of all points, which would touch every sector of memory anyway.
    """
    known = [start for start in map(uniform_value, starts) if start is not None]
    is_coordinate = (
        x.shape[:-1] == update.shape[:-1] and x.shape[-1] <= target.model.longest_short_axis < x.size
    )
    if len(known) < len(starts) or not (4 * update.size >= 3 * x.size or is_coordinate):
        return indexing.update_slice(copy(x), update, *starts)
    rooms = [whole - part for whole, part in zip(x.shape, update.shape, strict=True)]
    befores = [min(max(int(start), 0), room) for start, room in zip(known, rooms, strict=True)]
    padding = [(before, room - before, 0) for before, room in zip(befores, rooms, strict=True)]
    is_inside = views.pad(views.full(update.type.with_dtype(dtypes.BOOL), True), padding, False)
    return ew.select(is_inside, views.pad(update, padding), x)


@legal_form(views.concatenate_p)
def _concatenate(target: Target, node: Node, *operands: Tensor) -> Tensor:
    pieces, axis = list(operands), node.params["axis"]
    length = node.outputs[0].type.shape[axis]
    if len(pieces) == 2 and (rolled := _as_rotation(*pieces, axis=axis)) is not None:
        return rolled
    if len(pieces) > MAX_PIECES and length <= min(target.model.largest_bundle, MAX_SHORT_PIECES):
        # Its own kernel gives each invocation the whole axis, and then knows which piece has each element.
        return copy(views.concatenate(pieces, axis))
    while len(pieces) > MAX_PIECES:
        starts = range(0, len(pieces), MAX_PIECES)
        pieces = [copy(views.concatenate(pieces[start : start + MAX_PIECES], axis)) for start in starts]
    return views.concatenate(pieces, axis)


def _as_rotation(first: Tensor, second: Tensor, *, axis: int) -> Tensor | None:
    """The end of an axis and then its beginning, as `roll` joins them, are one view with one load."""
    end, beginning = producer(first, views.slice_p), producer(second, views.slice_p)
    if not end or not beginning:
        return None
    x, distance = end.operand, second.shape[axis]
    if first.shape[axis] + distance != x.shape[axis] or not first.size:
        return None
    # Equal nodes are shared, so the same cuts give the same values.
    cuts = views.cut_axis(x, axis, distance, x.shape[axis]), views.cut_axis(x, axis, 0, distance)
    found = [y.value for y in (first, second, *cuts) if isinstance(y, Tracer)]
    return rotate(x, axis=axis, distance=distance) if found[:2] == found[2:] else None
