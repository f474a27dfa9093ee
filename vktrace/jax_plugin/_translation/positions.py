"""Recognises `argmax` and `argmin` where they come as a reduction of values together with their positions."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from vktrace.core import dtypes, reference
from vktrace.core.graph import Graph
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Traced, Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import Reduction, position_of, reduce_max, reduce_min

_COMPARISONS = (ew.equal, ew.not_equal, ew.less, ew.less_equal, ew.is_nan)
_LOGIC = (ew.bitwise_and, ew.bitwise_or, ew.bitwise_not)


def extreme_and_position(
    traced: Traced, arrays: Sequence[Tensor], axes: Sequence[int]
) -> list[Tensor] | None:
    """What the region makes of the arrays, if that is the first extreme of one and its place in an iota."""
    graph, captured = traced
    if captured or len(arrays) != 2 or len(axes) != 1 or not counts_along(arrays[1], axes[0]):
        return None
    if not _only_chooses(graph):
        return None
    x, positions = arrays
    for extreme in (reduce_max, reduce_min):
        if _keeps_first(extreme, graph):
            return [extreme.over(x, axes), ew.convert(position_of(extreme, x, axes[0]), positions.dtype)]
    return None


def counts_along(x: Tensor, axis: int) -> bool:
    assert isinstance(x, Tracer)
    producers, value = x.recorder.producers, x.value
    if x.dtype not in dtypes.INTEGERS or x.dtype.itemsize < 4 or x.shape[axis] < 2:
        return False
    for view in (ew.convert_p, views.broadcast_p):
        if (node := producers.get(value)) and node.primitive is view:
            value = node.inputs[0]
    if not value.type.size == value.type.shape[axis] == x.shape[axis]:
        return False
    if (node := producers.get(value)) and node.primitive is views.reshape_p:
        node = producers.get(node.inputs[0])
    return node is not None and node.primitive is views.iota_p


def _only_chooses(graph: Graph) -> bool:
    """Whether nothing matters to the graph but the order of its two values, and of its two positions."""
    alike = set(graph.inputs[::2]), set(graph.inputs[1::2])
    return graph.input_types[0].dtype in dtypes.REAL_NUMBERS and all(
        node.primitive is ew.select
        or (node.primitive in _LOGIC and node.outputs[0].type.dtype == dtypes.BOOL)
        or (node.primitive in _COMPARISONS and any(both.issuperset(node.inputs) for both in alike))
        for node in graph.nodes
    )


def _keeps_first(extreme: Reduction, graph: Graph) -> bool:
    """Tries every order that two values can have. The earlier position always comes first."""
    types, pick = graph.input_types, np.argmax if extreme is reduce_max else np.argmin
    numbers = [2, 3, *[math.nan] * (types[0].dtype in dtypes.FLOATS)]
    for values in itertools.product(numbers, repeat=2):
        given = [
            np.asarray(x, type.dtype) for x, type in zip((values[0], 0, values[1], 1), types, strict=True)
        ]
        with np.errstate(invalid="ignore"):
            value, position = reference.evaluate(graph, given)
        winner = int(pick(values))
        if position != winner or not np.array_equal(float(value), values[winner], equal_nan=True):
            return False
    return True
