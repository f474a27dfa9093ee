"""Finds the axes along which a value is only stretched, through views and elementwise work."""

import math
from collections.abc import Sequence

from vktrace.core.graph import Node, Value
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import views

MAX_FOLLOWED = 200


def compact(x: Tensor, varying: set[int]) -> Tensor:
    """`x` with one element along all other axes."""
    return views.cut(
        x, [0] * x.ndim, [length if axis in varying else 1 for axis, length in enumerate(x.shape)]
    )


def varying_axes(x: Tensor) -> set[int]:
    """The axes along which the traced `x` may change. It is a broadcast along the others."""
    return _varying_axes(x, {})


def _varying_axes(x: Tensor, seen: dict[Value, set[int]]) -> set[int]:
    assert isinstance(x, Tracer)
    if x.value not in seen:
        seen[x.value] = {axis for axis, length in enumerate(x.shape) if length > 1}
        if (node := x.recorder.producers.get(x.value)) and len(seen) < MAX_FOLLOWED:
            seen[x.value] &= _follow(node, [Tracer(x.recorder, value) for value in node.inputs], seen)
    return seen[x.value]


def _follow(node: Node, operands: Sequence[Tensor], seen: dict[Value, set[int]]) -> set[int]:
    shape = node.outputs[0].type.shape
    axes = range(max(value.type.ndim for value in node.outputs))
    if isinstance(node.primitive, ew.Elementwise) or node.primitive is views.broadcast_p:
        return {axis for operand in operands for axis in _varying_axes(operand, seen)}
    if node.primitive is views.transpose_p:
        return {axis for axis in axes if node.params["order"][axis] in _varying_axes(operands[0], seen)}
    if node.primitive is not views.reshape_p:
        return set(axes)

    def strides(shape: Sequence[int], axis: int) -> tuple[int, int]:
        return math.prod(shape[axis + 1 :]), math.prod(shape[axis:])

    moving = [strides(operands[0].shape, axis) for axis in _varying_axes(operands[0], seen)]
    # An axis leaves another alone only if its strides lie wholly above or below, and line up with it.
    return {
        axis
        for axis in axes
        for low, high in [strides(shape, axis)]
        if any(low % top and bottom % high for bottom, top in moving)
    }
