"""Finds the axes along which a value is only stretched, through views and elementwise work."""

import math
from collections.abc import Mapping, Sequence

from vktrace.core.graph import Node, Value
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import views

MAX_DEPTH = 64


def compact(x: Tensor, varying: set[int]) -> Tensor:
    """`x` with one element along all other axes."""
    return views.cut(
        x, [0] * x.ndim, [length if axis in varying else 1 for axis, length in enumerate(x.shape)]
    )


def varying_axes(x: Tensor) -> set[int]:
    """`Stretching.varying_axes` for a tensor that is being traced."""
    assert isinstance(x, Tracer)
    return Stretching(x.recorder.producers).varying_axes(x.value)


def _strides(shape: Sequence[int], axis: int) -> tuple[int, int]:
    return math.prod(shape[axis + 1 :]), math.prod(shape[axis:])


class Stretching:
    def __init__(self, producers: Mapping[Value, Node]) -> None:
        self._producers = producers
        self._seen: dict[Value, set[int]] = {}

    def varying_axes(self, value: Value, depth: int = MAX_DEPTH) -> set[int]:
        """The axes along which `value` may change. It is a broadcast along the others."""
        if value not in self._seen:
            self._seen[value] = {axis for axis, length in enumerate(value.type.shape) if length > 1}
            if (node := self._producers.get(value)) and depth:
                self._seen[value] &= self._follow(node, value.type.shape, depth - 1)
        return self._seen[value]

    def _follow(self, node: Node, shape: Sequence[int], depth: int) -> set[int]:
        axes = range(len(shape))
        if isinstance(node.primitive, ew.Elementwise) or node.primitive is views.broadcast_p:
            return {axis for operand in node.inputs for axis in self.varying_axes(operand, depth)}
        if node.primitive not in (views.transpose_p, views.reshape_p):
            return set(axes)
        varying = self.varying_axes(node.inputs[0], depth)
        if node.primitive is views.transpose_p:
            return {axis for axis in axes if node.params["order"][axis] in varying}
        moving = [_strides(node.inputs[0].type.shape, axis) for axis in varying]
        # An axis leaves another alone only if its strides lie wholly above or below, and line up with it.
        return {
            axis
            for axis in axes
            for low, high in [_strides(shape, axis)]
            if any(low % top and bottom % high for bottom, top in moving)
        }
