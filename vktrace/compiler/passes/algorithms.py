"""Replaces Fourier transforms and matrix decompositions by the algorithms that compute them.

Those are traced code like any other, for complex numbers too, so they need few kernels of their own.
"""

from vktrace.compiler.passes import linalg
from vktrace.compiler.passes.fourier import expand_fourier
from vktrace.compiler.passes.simplify import simplify
from vktrace.compiler.target import Target
from vktrace.core.graph import Graph, Node, subgraphs, uses, with_subgraphs
from vktrace.core.primitive import Primitive, Rule
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.ops.fourier import fourier

# (target, *operands, **attributes) -> the result, or a list of them.
_ALGORITHMS: dict[Primitive, Rule] = {fourier: expand_fourier, **linalg.ALGORITHMS}


def with_algorithms(graph: Graph, target: Target) -> Graph:
    if not uses(graph, _ALGORITHMS):
        return graph

    def visit(node: Node, operands: list[Tensor]) -> list[Tensor]:
        if algorithm := _ALGORITHMS.get(node.primitive):
            results = algorithm(target, *operands, **node.params)
            return [results] if isinstance(results, Tensor) else results
        if any(uses(inner, _ALGORITHMS) for inner in subgraphs(node.params)):
            return node.primitive.bind(
                operands, with_subgraphs(node.params, lambda x: with_algorithms(x, target))
            )
        return node.apply(operands)

    # Equal decompositions are merged while they are still one node each. An algorithm may use others.
    graph, names = simplify(graph), [value.name for value in graph.inputs]
    expanded = trace(lambda *inputs: graph.interpret(inputs, visit), graph.input_types, names=names).graph
    return with_algorithms(expanded, target)
