"""A sort whose order serves one gather moves that gather's elements instead of their positions."""

from collections import Counter

from vktrace.compiler.passes.simplify import producer, simplify
from vktrace.compiler.primitives import sorted_by
from vktrace.core.graph import Graph, Node
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import views
from vktrace.ops.indexing import argsort, gather


def sort_with_payloads(graph: Graph) -> Graph:
    reads = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
    orders = {
        node.outputs[0] for node in graph.nodes if node.primitive is argsort and reads[node.outputs[0]] == 1
    }

    def rewrite(node: Node, operands: list[Tensor]) -> Tensor | None:
        if node.primitive is not gather or node.inputs[-1] not in orders:
            return None
        x, *rows, order = operands
        sort = producer(order, argsort)
        keeps_rows = (
            x.shape == order.shape
            and len(rows) == x.ndim - 1
            and all(map(_counts_along, rows, range(x.ndim)))
        )
        return sorted_by(sort.operand, x) if sort and keeps_rows else None

    return simplify(graph, rewrite) if orders else graph


def _counts_along(x: Tensor, axis: int) -> bool:
    """The simplifier records equal nodes once."""
    counting = views.iota(x.shape, axis)
    assert isinstance(x, Tracer) and isinstance(counting, Tracer)
    return x.value is counting.value
