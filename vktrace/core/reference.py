"""Evaluates a graph with each primitive's NumPy meaning: the answer that every device must give."""

from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np

from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node
from vktrace.core.tracing import trace

# Set while float32 values are carried as float64, for an answer with next to no rounding error.
double_precision: ContextVar[bool] = ContextVar("double_precision", default=False)
_DOUBLED = {dtypes.FLOAT32: dtypes.FLOAT64, dtypes.COMPLEX64: dtypes.COMPLEX128}


def evaluate(graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    held = [_held_as(x, value.type.dtype) for x, value in zip(arguments, graph.inputs, strict=True)]
    with np.errstate(all="ignore"):
        return graph.interpret(held, evaluate_node)


def evaluate_node(node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    primitive = node.primitive
    if primitive.numpy is None:
        return evaluate(expansion(node), operands)
    results = primitive.numpy(*operands, **node.params)
    results = results if isinstance(results, list) else [results]
    return [_held_as(result, value.type.dtype) for result, value in zip(results, node.outputs, strict=True)]


def expansion(node: Node) -> Graph:
    """The node in terms of other primitives."""

    def expand(*operands: object) -> list[object]:
        assert node.primitive.expand is not None
        results = node.primitive.expand(*operands, **node.params)
        return results if isinstance(results, list) else [results]

    return trace(expand, [value.type for value in node.inputs]).graph


def _held_as(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.asarray(x, _DOUBLED.get(dtype, dtype) if double_precision.get() else dtype)


def widened(x: np.ndarray) -> np.ndarray:
    """Arithmetic on 16-bit floats happens in float32."""
    return x.astype(dtypes.widened(x.dtype)) if x.dtype in dtypes.HALVES else x
