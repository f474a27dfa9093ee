"""Evaluates sums and products along one axis on random integers, to tell which polynomial a value is.

Two different polynomials all but never agree on random 64-bit numbers. There is no subtraction here, so
values with one fingerprint have the same terms, and differ only in how those are grouped, and in
products with the zeros that differentiation pads with.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from vktrace.core.graph import Node, Value
from vktrace.core.primitive import constant
from vktrace.core.types import Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import reduce_sum
from vktrace.ops.view_family import is_plain_view

# Two elements along each other axis tell a sum of products from a product of sums.
SAMPLED = 2
MAX_DEPTH = 200


class Line(NamedTuple):
    """A value, and the axis of it that is kept whole."""

    value: Value
    axis: int

    @property
    def sample_shape(self) -> Shape:
        return tuple(
            n if axis == self.axis else min(n, SAMPLED) for axis, n in enumerate(self.value.type.shape)
        )


class Fingerprint(NamedTuple):
    numbers: np.ndarray
    unknowns: frozenset[Line]


class Fingerprints:
    """`unknowns` get random numbers, and so does the result of any other kind of operation."""

    def __init__(self, producers: Mapping[Value, Node], unknowns: Collection[Line]) -> None:
        self._producers, self._unknowns = producers, unknowns
        self._rng = np.random.Generator(np.random.PCG64(0))
        self._known: dict[Line, Fingerprint] = {}

    def of(self, line: Line, depth: int = 0) -> Fingerprint:
        if line not in self._known:
            found = None if line in self._unknowns or depth > MAX_DEPTH else self.computed(line, depth)
            # Long products of odd numbers never become zero.
            self._known[line] = found or Fingerprint(
                self._rng.integers(0, 1 << 64, line.sample_shape, np.uint64) | np.uint64(1), frozenset({line})
            )
        return self._known[line]

    def computed(self, line: Line, depth: int = 0) -> Fingerprint | None:
        """From the operands of the node that makes it, even if it is an unknown for its own readers."""
        node = self._producers.get(line.value)
        if node and self._is_zero(node):
            return Fingerprint(np.zeros(line.sample_shape, np.uint64), frozenset())
        if node is None or (axis := _operand_axis(node, line.axis)) is None:
            return None
        operands = [self.of(Line(x, axis), depth + 1) for x in node.inputs]
        numbers = _evaluate(node, [x.numbers for x in operands], line.sample_shape)
        return Fingerprint(numbers, frozenset().union(*(x.unknowns for x in operands)))

    def _is_zero(self, node: Node | None) -> bool:
        while node and is_plain_view(node.primitive):
            node = self._producers.get(node.inputs[0])
        return bool(
            node
            and node.primitive is constant
            and not node.outputs[0].type.shape
            and node.params["value"].to_host() == 0
        )


def _operand_axis(node: Node, axis: int) -> int | None:
    """The axis of the operands that becomes `axis`, if the node treats all places along the others alike."""
    primitive, params = node.primitive, node.params
    if primitive in (ew.add, ew.multiply):
        return axis
    if primitive is views.transpose_p:
        return params["order"][axis]
    if primitive is reduce_sum:
        return [kept for kept in range(node.inputs[0].type.ndim) if kept not in params["axes"]][axis]
    if primitive not in (views.reshape_p, views.broadcast_p, views.slice_p, views.pad_p, views.concatenate_p):
        return None
    before, after = node.inputs[0].type.shape, node.outputs[0].type.shape
    if primitive is views.broadcast_p:
        return axis if before[axis] == after[axis] else None
    if primitive is views.reshape_p:
        keeps_axes = [n for n in before if n > 1] == [n for n in after if n > 1]
        # At the top of a tree the axis has length 1, and may move past others.
        same = [old for old, n in enumerate(before) if n == after[axis]]
        same.sort(key=lambda old: math.prod(before[:old]) != math.prod(after[:axis]))
        return same[0] if same and keeps_axes else None
    touched = {other for other, (old, new) in enumerate(zip(before, after, strict=True)) if old != new}
    touched |= {other for other, widths in enumerate(params.get("padding", ())) if any(widths)}
    return axis if touched <= {axis} and params.get("fill", 0) == 0 else None


def _evaluate(node: Node, operands: list[np.ndarray], shape: Shape) -> np.ndarray:
    if node.primitive is views.reshape_p:
        return operands[0].reshape(shape)
    if node.primitive is views.broadcast_p:
        return np.broadcast_to(operands[0], shape)
    assert node.primitive.numpy
    return node.primitive.numpy(*operands, **node.params)
