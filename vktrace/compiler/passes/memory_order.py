"""Foresees, before fusion, whether a value's last axis will run along memory."""

import math
from collections.abc import Mapping

from vktrace.core.graph import Node, Value
from vktrace.ops import views
from vktrace.ops.elementwise import Elementwise

MAX_DEPTH = 10


def lies_in_order(
    producers: Mapping[Value, Node], value: Value, stride: int = 1, depth: int = MAX_DEPTH
) -> bool:
    """Whether elements that lie `stride` apart in `value` are neighbours in the arrays that it reads."""
    node = producers.get(value)
    if node and node.primitive is views.transpose_p:
        shape, source = value.type.shape, node.inputs[0].type.shape
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= stride)
        steps = stride // math.prod(shape[axis + 1 :])
        stride = steps * math.prod(source[node.params["order"][axis] + 1 :])
    elif not (node and (node.primitive is views.reshape_p or isinstance(node.primitive, Elementwise))):
        return stride == 1 or (node is not None and node.primitive is views.broadcast_p)
    return not depth or all(
        lies_in_order(producers, x, stride, depth - 1) for x in dict.fromkeys(node.inputs)
    )
