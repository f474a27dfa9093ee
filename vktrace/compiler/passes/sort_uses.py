"""Follows each sort through views, gathers and arithmetic, to find which of its ranks are read."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from vktrace.core.graph import Graph, Node, Value
from vktrace.ops import views
from vktrace.ops.elementwise import Elementwise
from vktrace.ops.indexing import dynamic_slice, gather

# A sort from which more values than this derive is taken as read whole, so that compile time stays linear.
MAX_FOLLOWED = 200


class Uses(NamedTuple):
    # The ranks that are read, in order and apart from each other.
    spans: list[range]
    # Gathers and dynamic slices that read further ranks, which depend on data.
    picks: list[Node]
    # The values on the way whose elements `selection.py` can compute one by one.
    derived: set[Value]


class _Trail(NamedTuple):
    """Along `axis` of the value, the positions from `first` on depend on `ranks`, one each."""

    value: Value
    axis: int
    ranks: range
    first: int = 0
    is_joined: bool = False


def find_uses(graph: Graph, axes: Mapping[Node, int]) -> dict[Node, Uses]:
    """For some nodes, which positions along an axis of the result are read. For a sort they are its ranks."""
    readers: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        for number, value in enumerate(node.inputs):
            readers[value].append((node, number))
    found = {node: _uses(node.outputs[0], axis, readers, graph.outputs) for node, axis in axes.items()}
    return {node: uses for node, uses in found.items() if uses}


def _uses(
    start: Value, axis: int, readers: Mapping[Value, list[tuple[Node, int]]], outputs: Sequence[Value]
) -> Uses | None:
    length = start.type.shape[axis]
    waiting = [_Trail(start, axis, range(length))]
    seen, read, picks = set(waiting), [], []
    while waiting:
        trail = waiting.pop()
        if len(seen) > MAX_FOLLOWED:
            return None
        if trail.value in outputs:
            read.append(trail.ranks)
        for node, number in readers.get(trail.value, ()):
            if _is_pick(node, number, trail):
                picks.append(node)
            elif (onward := _follow(node, number, trail)) is None:
                read.append(trail.ranks)
            elif onward.ranks and len(onward.ranks) < len(trail.ranks) and _is_short(onward, length):
                read.append(onward.ranks)
            elif onward.ranks and onward not in seen:
                seen.add(onward)
                waiting.append(onward)
    return Uses(list(_merged(read)), list(dict.fromkeys(picks)), {x.value for x in seen if not x.is_joined})


def _is_short(trail: _Trail, length: int) -> bool:
    """So few ranks need not be followed any further."""
    return 16 * len(trail.ranks) <= length or len(trail.ranks) == 1


def _is_pick(node: Node, number: int, trail: _Trail) -> bool:
    if number or trail.is_joined:
        return False
    return node.primitive is dynamic_slice or (node.primitive is gather and trail.axis < len(node.inputs) - 1)


def _follow(node: Node, number: int, trail: _Trail) -> _Trail | None:
    """The trail in the node's result, if that has one."""
    primitive, params, (_, axis, ranks, first, _) = node.primitive, node.params, trail
    if len(node.outputs) != 1:
        return None
    before, after = trail.value.type.shape, node.outputs[0].type.shape
    trail = trail._replace(value=node.outputs[0])
    if isinstance(primitive, Elementwise) or (primitive is gather and number):
        return trail
    if primitive is views.broadcast_p:
        return trail if before[axis] == after[axis] else None
    if primitive is views.transpose_p:
        return trail._replace(axis=params["order"].index(axis))
    if primitive is views.reshape_p:
        outer = math.prod(before[:axis])
        same = (new for new, n in enumerate(after) if n == before[axis] and math.prod(after[:new]) == outer)
        return next((trail._replace(axis=new) for new in same), None)
    if primitive is views.reverse_p:
        mirrored = trail._replace(ranks=ranks[::-1], first=before[axis] - first - len(ranks))
        return mirrored if axis in params["axes"] else trail
    if primitive is views.slice_p and params["strides"][axis] == 1:
        start, stop = params["starts"][axis] - first, params["stops"][axis] - first
        return trail._replace(ranks=ranks[max(start, 0) : max(stop, 0)], first=max(-start, 0))
    if primitive is views.concatenate_p:
        earlier = sum(x.type.shape[axis] for x in node.inputs[:number]) if axis == params["axis"] else 0
        return trail._replace(first=first + earlier, is_joined=True)
    return None


def _merged(spans: Sequence[range]) -> Iterator[range]:
    current = None
    for span in sorted((span[:: span.step] for span in spans), key=lambda span: span.start):
        if current and span.start > current.stop:
            yield current
            current = None
        current = range(current.start, max(current.stop, span.stop)) if current else span
    if current:
        yield current
