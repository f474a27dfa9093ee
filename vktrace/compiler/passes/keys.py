"""Replaces typed random keys by their words, so that no later pass knows of them."""

from vktrace.core.graph import Graph, Node, has_dtypes, with_subgraphs
from vktrace.core.key_dtype import KEY
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace


def _touches_keys(node: Node) -> bool:
    return any(value.type.dtype is KEY for value in (*node.inputs, *node.outputs))


def _visit(node: Node, operands: list[Tensor]) -> list[Tensor]:
    if node.primitive.on_words and _touches_keys(node):
        return [node.primitive.on_words(*operands, **node.params)]
    return node.primitive.bind(operands, with_subgraphs(node.params, keys_as_words))


def keys_as_words(graph: Graph) -> Graph:
    """The graph with uint32 and a last axis of 2 in the place of keys. Arguments keep their bytes."""
    if not has_dtypes(graph, [KEY]):
        return graph
    types, names = [x.as_words() for x in graph.input_types], [value.name for value in graph.inputs]
    return trace(lambda *inputs: graph.interpret(inputs, _visit), types, names=names).graph
