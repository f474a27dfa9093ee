"""Replaces a sort of which only a few positions are read by a selection of those.

`top_k`, `sort(x)[-k:]`, `argpartition(x, k)[:k]` and every quantile are such sorts, however they are spelled.
`sort_uses.py` finds out what is read.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from vktrace.compiler.passes.payloads import sort_with_payloads
from vktrace.compiler.passes.simplify import beneath, producer, simplify
from vktrace.compiler.passes.sort_uses import Uses, find_uses
from vktrace.compiler.passes.sparse_updates import without_zero_updates
from vktrace.compiler.primitives import order_at, order_end
from vktrace.compiler.target import Target
from vktrace.core.dtypes import INT32
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.indexing import argsort, dynamic_slice, gather
from vktrace.ops.reductions import Reduction
from vktrace.ops.view_family import View

# An end of the order is selected if it is at most this share of it.
LARGEST_END = 1 / 4
SHORT_END = 32
# The ranks of a shorter row are not worth a workgroup each.
SHORTEST_FOR_RANKS = 65
# The operations that may lie between a sort and a reduction that does without it.
MAX_UNSORTED_DEPTH = 8


def select_from_sorts(graph: Graph, target: Target) -> Graph:
    if not any(node.primitive is argsort for node in graph.nodes):
        return graph
    graph = _without_unread_pieces(simplify(graph, _with_fewer_reads))
    if picked := {sort: uses for sort, uses in _worth_selecting(graph, target).items() if uses.picks}:
        graph = _with_picks_selected(graph, picked)
    narrowed = {sort: uses for sort, uses in _worth_selecting(graph, target).items() if not uses.picks}

    def rewrite(node: Node, operands: list[Tensor]) -> Tensor | None:
        return _order_within(operands[0], narrowed[node].spans) if node in narrowed else None

    return sort_with_payloads(simplify(graph, rewrite) if narrowed else graph)


def _with_fewer_reads(node: Node, operands: list[Tensor]) -> Tensor | None:
    """A reduction promises no order, so it needs no sort. JAX's `nanmedian` counts the sorted row's NaNs."""
    if isinstance(node.primitive, Reduction) and operands[0].ndim - 1 in node.params["axes"]:
        unsorted = _unsorted(operands[0], MAX_UNSORTED_DEPTH)
        return None if unsorted is None else node.apply([unsorted])[0]
    return without_zero_updates(node, operands)


def _unsorted(x: Tensor, depth: int) -> Tensor | None:
    """The rows of `x` in another order, if it is a function of nothing but the elements of sorted rows."""
    assert isinstance(x, Tracer)
    node = x.recorder.producers.get(x.value)
    if node and depth and isinstance(node.primitive, ew.Elementwise) and len(set(node.inputs)) == 1:
        inner = _unsorted(Tracer(x.recorder, node.inputs[0]), depth - 1)
        return None if inner is None else node.apply([inner] * len(node.inputs))[0]
    found = producer(x, gather)
    if not found or found.operands[-1].shape != x.shape or not producer(found.operands[-1], argsort):
        return None
    source, *rows, _ = found.operands
    keeps_rows = all(beneath(row, views.broadcast_p).shape[-1] == 1 for row in rows)
    return gather(source, *rows, views.iota(x.shape, -1)) if keeps_rows else None


def _worth_selecting(graph: Graph, target: Target) -> dict[Node, Uses]:
    axes = {node: node.outputs[0].type.ndim - 1 for node in graph.nodes if node.primitive is argsort}
    return {sort: uses for sort, uses in find_uses(graph, axes).items() if _pays(sort, uses, target)}


def _without_unread_pieces(graph: Graph) -> Graph:
    """A partition joins the smallest elements and all others, of which a program may read only the first."""
    after_sorts, axes = set[Value](), dict[Node, int]()
    for node in graph.nodes:
        if node.primitive is argsort or not after_sorts.isdisjoint(node.inputs):
            after_sorts.update(node.outputs)
            axes |= {node: node.params["axis"]} if node.primitive is views.concatenate_p else {}
    unread: dict[Node, set[int]] = defaultdict(set)
    for node, uses in find_uses(graph, axes).items():
        edges = itertools.accumulate((x.type.shape[axes[node]] for x in node.inputs), initial=0)
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            if not uses.picks and not any(span.start < stop and start < span.stop for span in uses.spans):
                unread[node].add(number)

    def rewrite(node: Node, pieces: list[Tensor]) -> list[Tensor] | None:
        if node not in unread:
            return None
        return node.apply([views.zeros(x.type) if n in unread[node] else x for n, x in enumerate(pieces)])

    return simplify(graph, rewrite) if unread else graph


def _divided(spans: Sequence[range], length: int) -> tuple[int, list[range], int]:
    """How many of the first ranks to select, which spans in the middle, and how many of the last ranks."""

    def is_near(span: range, reach: int) -> bool:
        """One rank far from the end, as of a percentile, is found sooner on its own."""
        return reach <= LARGEST_END * length and (len(span) > 2 or reach <= SHORT_END)

    head = max((span.stop for span in spans if is_near(span, span.stop)), default=0)
    tail = max((length - span.start for span in spans if is_near(span, length - span.start)), default=0)
    return head, [span for span in spans if head <= span.start < length - tail], tail


def _pays(sort: Node, uses: Uses, target: Target) -> bool:
    keys = sort.inputs[0].type
    length = keys.shape[-1]
    ranks: float = sum(map(len, _divided(uses.spans, length)[1]))
    ranks += sum(pick.outputs[0].type.size for pick in uses.picks) * length / keys.size
    return ranks <= (target.model.most_selected_ranks if length >= SHORTEST_FOR_RANKS else 0)


def _order_within(keys: Tensor, spans: Sequence[range]) -> Tensor:
    """A formula that equals `argsort(keys)` within the spans, and is 0 where nothing reads it."""
    length = keys.shape[-1]
    head, middle, tail = _divided(spans, length)
    pieces = {0: order_end(keys, count=head, from_end=False)} if head else {}
    pieces |= {length - tail: order_end(keys, count=tail, from_end=True)} if tail else {}
    for span in middle:
        *rows, ranks = (views.iota((*keys.shape[:-1], len(span)), axis) for axis in range(keys.ndim))
        pieces[span.start] = _order_at(keys, [*rows, ranks + span.start])
    padded = (
        views.pad(piece, [(0, 0, 0)] * (keys.ndim - 1) + [(start, length - start - piece.shape[-1], 0)])
        for start, piece in pieces.items()
    )
    return sum(padded, views.zeros(keys.type.with_dtype(INT32)))


def _order_at(keys: Tensor, positions: Sequence[Tensor]) -> Tensor:
    *leading, ranks = positions
    matrix = views.reshape(keys, (keys.size // keys.shape[-1], keys.shape[-1]))
    rows = _flat(leading, keys.shape[:-1], views.zeros(ranks.type))
    return views.reshape(order_at(matrix, *(views.reshape(x, (x.size,)) for x in (rows, ranks))), ranks.shape)


def _flat(positions: Sequence[Tensor], shape: Sequence[int], zero: Tensor) -> Tensor:
    return sum((x * math.prod(shape[axis + 1 :]) for axis, x in enumerate(positions)), zero)


def _clamped(x: Tensor, highest: int) -> Tensor:
    return ew.minimum(ew.maximum(x, views.zeros(x.type)), views.full(x.type, highest))


def _with_picks_selected(graph: Graph, picked: Mapping[Node, Uses]) -> Graph:
    """Each pick computes its elements anew, from the operands of all that lies between it and the sort."""
    producers = {value: node for node in graph.nodes for value in node.outputs}
    derived = set().union(*(uses.derived for uses in picked.values()))
    picks = {pick for uses in picked.values() for pick in uses.picks}
    traced: dict[Value, Tensor] = {}
    found: dict[tuple[object, ...], tuple[Tensor, Sequence[Tensor]]] = {}

    def at(value: Value, positions: Sequence[Tensor]) -> Tensor:
        """The elements of `value` at positions, one tensor for each axis, that are in range."""
        if value not in derived:
            return gather(traced[value], *positions)
        key = (value, *map(id, positions))
        if key not in found:  # Keeping the positions keeps their ids unique.
            found[key] = computed_at(producers[value], positions), positions
        return found[key][0]

    def computed_at(node: Node, positions: Sequence[Tensor]) -> Tensor:
        primitive, source, shape = node.primitive, node.inputs[0], node.inputs[0].type.shape
        zero = views.zeros(positions[0].type)
        if primitive is argsort:
            return _order_at(traced[source], positions)
        if isinstance(primitive, ew.Elementwise):
            return node.apply([at(operand, positions) for operand in node.inputs])[0]
        if primitive is gather:
            indices = node.inputs[1:]
            rank = indices[0].type.ndim
            chosen = [
                at(x, positions[:rank]) if rank else views.broadcast_to(traced[x], zero.shape)
                for x in indices
            ]
            inner = [*(_clamped(x, n - 1) for x, n in zip(chosen, shape, strict=False)), *positions[rank:]]
        elif primitive is dynamic_slice:
            limits = (whole - part for whole, part in zip(shape, node.params["shape"], strict=True))
            starts = (_clamped(traced[x], limit) for x, limit in zip(node.inputs[1:], limits, strict=True))
            inner = [
                views.broadcast_to(start, zero.shape) + x for start, x in zip(starts, positions, strict=True)
            ]
        elif primitive is views.reshape_p:
            flat = _flat(positions, node.outputs[0].type.shape, zero)
            inner = [flat // math.prod(shape[axis + 1 :]) % n for axis, n in enumerate(shape)]
        else:
            assert isinstance(primitive, View) and primitive.locate
            located = primitive.locate(None, positions, source, **node.params)
            inner = [x if n > 1 else zero for x, n in zip(located, shape, strict=True)]
        return at(source, inner)

    def rewrite(node: Node, operands: list[Tensor]) -> Tensor | None:
        traced.update(zip(node.inputs, operands, strict=True))
        if node not in picks:
            return None
        shape = node.outputs[0].type.shape
        positions = [views.iota(shape, axis) for axis in range(len(shape))] or [views.iota((1,))]
        return views.reshape(computed_at(node, positions), shape)

    return simplify(graph, rewrite)
