"""Adds the cotangent of a small read to a large total in place, so that a loop's step costs only the part.

Reverse mode spreads such a cotangent over zeros, and adds the whole array.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vktrace.core.graph import Graph, Node, Value
from vktrace.core.primitive import constant
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor
from vktrace.core.types import Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.indexing import dynamic_slice, scatter, update_slice

# A padded array is a formula, which costs no kernel of its own. It stays one unless it is mostly zeros,
MIN_PADDING_RATIO = 8
# and also if it is small and the step updates nothing else, so that the loop may still fit in one kernel.
MIN_PADDED_SIZE = 4096
# The result of each is a later state of its first operand.
_CONTINUING = update_slice, scatter, views.reshape_p


class _Patch(NamedTuple):
    """The numbers that `node` puts among zeros, which are then padded by `offsets` to `shape`."""

    node: Node
    part: Value
    shape: Shape
    offsets: Shape

    def added_to(self, total: Tensor, tensors: Mapping[Value, Tensor]) -> Tensor:
        x, part = views.reshape(total, self.shape), tensors[self.part]
        places = [tensors[value] for value in self.node.inputs[2:]]
        if self.node.primitive is scatter:
            return views.reshape(scatter(x, part, *places, mode="add"), total.shape)
        starts: Sequence[object] = [np.int32(offset) for offset in self.offsets]
        if places:
            rooms = np.subtract(self.node.outputs[0].type.shape, part.shape).tolist()
            starts = list(map(_shifted, places, rooms, self.offsets))
        old = dynamic_slice(x, *starts, shape=part.shape)
        return views.reshape(update_slice(x, ew.add(old, part), *starts), total.shape)


def _shifted(start: Tensor, room: int, offset: int) -> Tensor:
    return ew.minimum(ew.maximum(start, views.zeros(start.type)), views.full(start.type, room)) + offset


def _padded(node: Node, inner: list[_Patch] | None, min_size: int) -> list[_Patch] | None:
    (x,), whole, padding = node.inputs, node.outputs[0].type, node.params["padding"]
    if node.params["fill"] != 0 or any(min(before, after) < 0 or gap for before, after, gap in padding):
        return None
    offsets = tuple(before for before, _, _ in padding)
    if inner and all(each.node.primitive is not scatter and each.shape == x.type.shape for each in inner):
        return [
            each._replace(shape=whole.shape, offsets=tuple(np.add(each.offsets, offsets).tolist()))
            for each in inner
        ]
    is_sparse = whole.size >= max(min_size, MIN_PADDING_RATIO * x.type.size)
    return [_Patch(node, x, whole.shape, offsets)] if is_sparse else None


def _sparse_values(graph: Graph) -> dict[Value, list[_Patch]]:
    """The values that are sums of patches. Zeros are the sum of none."""
    found: dict[Value, list[_Patch]] = {}
    uses = Counter(value for node in graph.nodes for value in node.inputs)
    has_updates = any(node.primitive in (update_slice, scatter) for node in graph.nodes)
    for node in graph.nodes:
        primitive = node.primitive
        patches: list[_Patch] | None = None
        operands = [found.get(value) for value in node.inputs]
        if primitive is constant:
            data = node.params["value"].data
            patches = [] if isinstance(data, np.ndarray) and not data.ndim and data == 0 else None
        elif primitive is views.reshape_p or (primitive is views.broadcast_p and operands == [[]]):
            patches = operands[0]
        elif primitive is views.pad_p:
            patches = _padded(node, operands[0], 0 if has_updates else MIN_PADDED_SIZE)
        elif primitive is ew.add and operands[0] is not None and operands[1] is not None:
            patches = operands[0] + operands[1]
        elif (
            primitive in (update_slice, scatter)
            and operands[0] == []
            and node.params.get("mode") in (None, "add")
        ):
            shape = node.outputs[0].type.shape
            patches = [_Patch(node, node.inputs[1], shape, (0,) * len(shape))]
        # Patches with several users would be added once for each.
        if patches is not None and (not patches or uses[node.outputs[0]] == 1):
            found[node.outputs[0]] = patches
    return found


def _running_totals(graph: Graph, ends: Iterable[Value]) -> set[Value]:
    """The `ends`, and the earlier states of the same arrays."""
    totals = set(ends)
    for node in reversed(graph.nodes):
        if not totals.isdisjoint(node.outputs):
            if node.primitive is ew.add:
                totals.update(node.inputs)
            elif node.primitive in _CONTINUING:
                totals.add(node.inputs[0])
    return totals


def _written_whole(graph: Graph, sparse: Container[Value]) -> set[Value]:
    """The values that take a pass over all their elements, wherever their patches are added."""
    whole: set[Value] = set()
    for node in graph.nodes:
        if node.primitive is ew.add:
            terms = [value for value in node.inputs if value not in sparse]
            is_whole = len(terms) > 1 or not whole.isdisjoint(terms)
        elif node.primitive in _CONTINUING:
            is_whole = node.inputs[0] in whole
        else:
            # A choice between an array and its update may still be made in place.
            is_whole = isinstance(node.primitive, ew.Elementwise) and node.primitive is not ew.select
        if is_whole:
            whole.update(node.outputs)
    return whole


def sum_in_place(graph: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
    """Bind a graph whose outputs are cotangents."""
    sparse, totals = _sparse_values(graph), _running_totals(graph, graph.outputs)
    rewritten = _running_totals(graph, _written_whole(graph, sparse).intersection(graph.outputs))
    tensors = dict(zip(graph.inputs, operands, strict=True))

    def pays(patches: list[_Patch], total: Value) -> bool:
        # Padded arrays join a pass that is made anyway, which an update would cut in two.
        if total in rewritten and all(patch.node.primitive is views.pad_p for patch in patches):
            return False
        return 2 * sum(patch.part.type.size for patch in patches) <= total.type.size

    def add(node: Node) -> list[Tensor]:
        for dense, other in (node.inputs, node.inputs[::-1]):
            patches = sparse.get(other)
            if patches and pays(patches, node.outputs[0]):
                total = tensors[dense]
                for patch in patches:
                    total = patch.added_to(total, tensors)
                return [total]
        return node.apply([tensors[value] for value in node.inputs])

    for node in graph.nodes:
        with attributed_to(node.source):
            is_sum = node.primitive is ew.add and node.outputs[0] in totals
            results = add(node) if is_sum else node.apply([tensors[value] for value in node.inputs])
        tensors.update(zip(node.outputs, results, strict=True))
    return [tensors[value] for value in graph.outputs]
