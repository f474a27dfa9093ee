"""Finds the gathers that only repeat each element, as `jax.image.resize` does, and their gradients' scatters.

A repeat is a plain view, and its gradient a short sum, which needs neither atomics nor an array of zeros.
"""

import numpy as np

from vktrace.compiler.passes.precompute import Precomputer
from vktrace.compiler.passes.simplify import simplify
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.indexing import gather, scatter
from vktrace.ops.reductions import reduce_sum


def _may_repeat(node: Node) -> bool:
    is_gather = node.primitive is gather and len(node.inputs) == 2
    is_sum = node.primitive is scatter and len(node.inputs) == 3 and node.params["mode"] == "add"
    if not (is_gather or is_sum):
        return False
    x, indices = node.inputs[0].type, node.inputs[-1].type
    return x.dtype in dtypes.NUMBERS and indices.ndim == 1 and 0 < x.shape[0] < indices.size


def as_repeats(graph: Graph) -> Graph:
    """`graph` is simplified."""
    if not (candidates := list(filter(_may_repeat, graph.nodes))):
        return graph
    producers, known = {value: node for node in graph.nodes for value in node.outputs}, Precomputer()
    times = {}
    for node in candidates:
        indices, length = known.data_of(node.inputs[-1], producers), node.inputs[0].type.shape[0]
        if indices is not None and np.array_equal(indices, np.arange(length).repeat(len(indices) // length)):
            times[node] = len(indices) // length

    def rewrite(node: Node, operands: list[Tensor]) -> Tensor | None:
        if node not in times:
            return None
        x = operands[0]
        shape = (len(x), times[node], *x.shape[1:])
        if node.primitive is gather:
            return views.reshape(views.restore_axes(x, [1], shape), node.outputs[0].type.shape)
        return x + reduce_sum.over(views.reshape(operands[1], shape), [1])

    return simplify(graph, rewrite) if times else graph
