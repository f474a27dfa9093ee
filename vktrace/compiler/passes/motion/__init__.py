"""Moves work out of loops, at the price of memory.

`saving` spares a gradient's loop the products of the forward loop, and `recomputing` spares it the loads of
what is cheap. `moving` does for all steps at once what no step waits for, with the help of `splitting` and
`totals`. `invariants` hoists what never changes.
"""

from collections.abc import Callable
from dataclasses import replace

from vktrace.compiler.passes.motion.allowance import Allowance
from vktrace.compiler.passes.motion.invariants import without_invariants
from vktrace.compiler.passes.motion.moving import lighter_scan
from vktrace.compiler.passes.motion.recomputing import linked_scans, recompute_formulas
from vktrace.compiler.passes.motion.saving import save_products
from vktrace.compiler.passes.motion.steps import PRODUCTS
from vktrace.compiler.passes.simplify import simplify
from vktrace.compiler.primitives import repeat, repeat_while
from vktrace.core.graph import Graph, Node, uses
from vktrace.core.tensor import Tensor
from vktrace.ops.attention import attention
from vktrace.ops.indexing import scatter
from vktrace.ops.reductions import reduce_sum
from vktrace.transforms.loops import scan_p
from vktrace.transforms.memo import remembering
from vktrace.transforms.pruning import pruned

__all__ = ["Allowance", "hoist_invariants", "lighten_scans", "without_invariants"]


def lighten_scans(graph: Graph, simplify_body: Callable[[Graph], Graph], allowance: Allowance) -> Graph:
    """`graph` is simplified, and has `scan` as it was traced."""

    def is_heavy(node: Node) -> bool:
        return node.primitive is scan_p and uses(
            node.params["body"], [*PRODUCTS, attention, reduce_sum, scatter]
        )

    def prepared(node: Node) -> Node:
        return replace(node, params={**node.params, "body": simplify_body(node.params["body"])})

    def rewrite(node: Node, operands: list[Tensor]) -> list[Tensor] | None:
        return lighter_scan(node, operands, allowance) if is_heavy(node) else None

    if not any(map(is_heavy, graph.nodes)) and not linked_scans(graph):
        return graph
    with remembering():
        graph = pruned(graph, [True] * len(graph.outputs))
    linked = {position for pair in linked_scans(graph) for position in pair}
    nodes = (
        prepared(x) if is_heavy(x) or position in linked else x for position, x in enumerate(graph.nodes)
    )
    graph = recompute_formulas(replace(graph, nodes=tuple(nodes)), allowance)
    return simplify(save_products(graph, allowance), rewrite)


def hoist_invariants(graph: Graph, allowance: Allowance) -> Graph:
    """`graph` has plain loops, whose bodies are simplified."""
    if not any(node.primitive in (repeat, repeat_while) for node in graph.nodes):
        return graph
    return simplify(graph, lambda node, operands: without_invariants(node, operands, allowance))
