"""Evaluates a value that depends on no argument, such as a summary of a causal mask, at compile time."""

import numpy as np

from vktrace.compiler.primitives import is_formula
from vktrace.core.graph import Node, Value
from vktrace.core.primitive import constant, literal
from vktrace.core.reference import evaluate_node
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import views
from vktrace.ops.elementwise import Elementwise
from vktrace.ops.reductions import Reduction
from vktrace.ops.view_family import View

# Bounds on the work, in distinct elements of one value, and in the length of a chain of operations.
MAX_SIZE = 1 << 22
MAX_DEPTH = 200


class Precomputer:
    """Broadcasts are held as NumPy views, so only their distinct elements cost anything."""

    def __init__(self) -> None:
        self._known: dict[Value, np.ndarray | None] = {}

    def __call__(self, x: Tensor) -> Tensor:
        """A constant in the place of the traced `x`, if that is possible and cheap, and otherwise `x`."""
        assert isinstance(x, Tracer)
        data = self.data_of(x.value, x.recorder.producers)
        return x if data is None else views.broadcast_to(literal(np.array(_distinct(data))), x.shape)

    def data_of(self, value: Value, producers: dict[Value, Node]) -> np.ndarray | None:
        with np.errstate(all="ignore"):
            return self._data(value, producers, MAX_DEPTH)

    def _data(self, value: Value, producers: dict[Value, Node], depth: int) -> np.ndarray | None:
        if value not in self._known:
            self._known[value] = None
            if depth and (node := producers.get(value)) and len(node.outputs) == 1:
                operands = []
                for operand in node.inputs:
                    if (data := self._data(operand, producers, depth - 1)) is None:
                        return None
                    operands.append(data)
                self._known[value] = _evaluate(node, operands)
        return self._known[value]


def _distinct(x: np.ndarray) -> np.ndarray:
    return x[(*(slice(None if stride else 1) for stride in x.strides), ...)]


def _evaluate(node: Node, operands: list[np.ndarray]) -> np.ndarray | None:
    primitive, shape = node.primitive, node.outputs[0].type.shape
    if primitive is constant:
        data = node.params["value"].data
        return data if isinstance(data, np.ndarray) else None
    if isinstance(primitive, Elementwise):
        operands = list(np.broadcast_arrays(*map(_distinct, operands)))
        fits = operands[0].size <= MAX_SIZE
        return np.broadcast_to(evaluate_node(node, operands)[0], shape) if fits else None
    largest = max(value.type.size for value in (*node.inputs, *node.outputs))
    if primitive is views.reshape_p and largest > MAX_SIZE:
        return _reshaped(operands[0], shape)
    is_free = isinstance(primitive, View) and primitive.is_strided
    is_linear = is_formula(node) or isinstance(primitive, Reduction)
    return evaluate_node(node, operands)[0] if is_free or (is_linear and largest <= MAX_SIZE) else None


def _reshaped(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """A reshape that changes only leading axes along which `x` is a broadcast, or only axes of length 1."""
    if [n for n in x.shape if n > 1] == [n for n in shape if n > 1]:
        return x.reshape(shape)
    distinct = _distinct(x)
    first = next((axis for axis, length in enumerate(distinct.shape) if length > 1), x.ndim)
    tail = x.shape[first:]
    return np.broadcast_to(x[(0,) * first], shape) if shape[len(shape) - len(tail) :] == tail else None
