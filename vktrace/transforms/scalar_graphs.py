"""Graphs of elementwise operations on scalars, and how a function of batches of small arrays becomes one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.core.primitive import constant, literal
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType, Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.matmul import matmul_p
from vktrace.ops.reductions import Reduction
from vktrace.ops.view_family import is_plain_view

# The most scalars that one value, and one graph, may be made of.
MAX_SCALARS = 128
MAX_NODES = 1000


def scalar_graph(function: Callable[..., Sequence[Tensor]], types: Sequence[np.dtype]) -> Graph:
    """Equal graphs are one object, so that caches of traces and of kernels recognise them."""
    graph = remove_dead_nodes(trace(function, [ArrayType((), dtype) for dtype in types]).graph)
    values = [*graph.inputs, *(node.outputs[0] for node in graph.nodes)]
    number = {value: position for position, value in enumerate(values)}.__getitem__
    nodes = tuple((x.primitive, tuple(x.params.items()), tuple(map(number, x.inputs))) for x in graph.nodes)
    return _equal_graphs(tuple(types), nodes, tuple(map(number, graph.outputs))).setdefault("first", graph)


@functools.lru_cache(maxsize=256)
def _equal_graphs(*description: object) -> dict[str, Graph]:
    return {}


def apply_to_arrays(graph: Graph, arrays: Sequence[Tensor]) -> list[Tensor]:
    """A graph of scalars, for each element of arrays of one shape."""
    shape = arrays[0].shape
    return graph.interpret(
        arrays, lambda node, operands: [views.broadcast_to(node.apply(operands)[0], shape)]
    )


class NotScalar(Exception):
    """The graph mixes the examples of its batch, is too large, or holds an operation with no scalar form."""


class _Array(NamedTuple):
    # The numbers of its scalars. Along an axis of length 1, they repeat to fill the value's shape.
    numbers: np.ndarray
    # Whether it differs between examples. Its leading axes are then those of the batch, and have length 1.
    varies: bool


def example_shape(shape: Shape, rank: int) -> Shape:
    """`shape`, with 1 for each of the `rank` axes of the batch."""
    return tuple(1 if axis < rank else length for axis, length in enumerate(shape))


def batch_shape(shape: Shape, rank: int) -> Shape:
    """An array with fewer axes is the same along those that it lacks."""
    return (*shape, *[1] * rank)[:rank]


def for_one_example(graph: Graph, rank: int) -> Graph:
    """The graph from the scalars of one example's operands to those of its results. May raise `NotScalar`."""
    types = [x.dtype for x in graph.input_types for _ in range(math.prod(x.shape[rank:]))]

    def example(*inputs: Tensor) -> list[Tensor]:
        unrolling, start, arguments = _Unrolling(inputs, rank), 0, []
        for shape in (example_shape(x.shape, rank) for x in graph.input_types):
            arguments.append(_Array(start + np.arange(math.prod(shape)).reshape(shape), True))
            start += math.prod(shape)
        results = zip(graph.interpret(arguments, unrolling.visit), graph.outputs, strict=True)
        return [unrolling.scalars[n] for x, value in results for n in _filled(x, value, rank).flat]

    return scalar_graph(example, types)


def _filled(x: _Array, value: Value, rank: int) -> np.ndarray:
    shape = example_shape(value.type.shape, rank)
    if math.prod(x.numbers.shape[:rank]) > 1 or not 0 < math.prod(shape) <= MAX_SCALARS:
        raise NotScalar
    return np.broadcast_to(x.numbers, shape)


class _Unrolling:
    def __init__(self, inputs: Sequence[Tensor], rank: int) -> None:
        self.scalars, self._rank = list(inputs), rank

    def _add(self, x: Tensor) -> int:
        if len(self.scalars) >= MAX_NODES:
            raise NotScalar
        self.scalars.append(x)
        return len(self.scalars) - 1

    def _each(self, function: Callable[..., Tensor], *operands: np.ndarray) -> np.ndarray:
        def one(*numbers: int) -> int:
            return self._add(function(*(self.scalars[n] for n in numbers)))

        return np.vectorize(one, otypes=[int])(*operands)

    def _fold(
        self, combine: ew.Elementwise, x: np.ndarray, axes: Sequence[int], dtype: np.dtype
    ) -> np.ndarray:
        x = np.moveaxis(x, axes, range(len(axes)))
        terms = self._each(lambda y: ew.convert(y, dtypes.widened(y.dtype)), x).reshape(
            -1, *x.shape[len(axes) :]
        )
        total = functools.reduce(lambda a, b: self._each(combine, a, b), terms)
        return self._each(lambda y: ew.convert(y, dtype), total)

    def visit(self, node: Node, operands: list[_Array]) -> list[_Array]:
        primitive, varies = node.primitive, any(x.varies for x in operands)
        if primitive is constant or primitive is views.iota_p:
            if node.outputs[0].type.size > MAX_SCALARS or node.outputs[0].type.dtype not in dtypes.ALL:
                raise NotScalar
            data = np.asarray(primitive.numpy(**node.params), node.outputs[0].type.dtype)  # type: ignore[misc]
            numbers = np.reshape([self._add(literal(np.asarray(x))) for x in data.flat], data.shape)
        elif primitive is views.broadcast_p:
            numbers = operands[0].numbers
        elif isinstance(primitive, ew.Elementwise):
            numbers = self._each(lambda *xs: node.apply(xs)[0], *(x.numbers for x in operands))
        elif is_plain_view(primitive) and not varies and operands[0].numbers.size == 1:
            numbers = operands[0].numbers.reshape((1,) * node.outputs[0].type.ndim)
        else:
            rank = self._rank if varies else 0
            filled = [_filled(x, value, rank) for x, value in zip(operands, node.inputs, strict=True)]
            numbers = self._within_examples(node, filled, rank)
        if varies and math.prod(numbers.shape[: self._rank]) > 1:
            raise NotScalar
        return [_Array(numbers, varies)]

    def _within_examples(self, node: Node, operands: list[np.ndarray], rank: int) -> Any:
        """An operation on the axes from `rank` on."""
        primitive, params = node.primitive, node.params
        if not node.outputs or not operands:
            raise NotScalar
        before, result = node.inputs[0].type.shape, node.outputs[0].type
        moved = [axis for axis, source in enumerate(params.get("order", ())) if axis != source]
        touched = [*moved, *params.get("axes", ())]
        if batch_shape(before, rank) != batch_shape(result.shape, rank) or min(touched, default=rank) < rank:
            raise NotScalar
        if primitive is views.reshape_p:
            return operands[0].reshape(example_shape(result.shape, rank))
        if primitive in (views.transpose_p, views.slice_p, views.reverse_p, views.concatenate_p):
            return primitive.numpy(*operands, **params)  # type: ignore[misc]
        if isinstance(primitive, Reduction):
            return self._fold(primitive.combine, operands[0], params["axes"], result.dtype)
        if primitive is matmul_p and result.ndim - 2 >= rank:
            a, b = (self._each(lambda y: ew.convert(y, dtypes.widened(y.dtype)), x) for x in operands)
            products = self._each(ew.multiply, a[..., None], b[..., None, :, :])
            return self._fold(ew.add, products, [result.ndim - 1], result.dtype)
        raise NotScalar
