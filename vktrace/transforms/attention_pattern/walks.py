"""Says where an array's elements lie among the scores, however it has been reshaped and transposed.

The scores are numbered in the order in which the softmax's `exp` has them. A *walk* lists an array's elements
as pieces of that numbering, each a (length, stride), outermost first. An array that is stretched over the
scores leaves pieces out, and an operand of a product has one more, for its features, above all the others.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vktrace.core.graph import Node, Value
from vktrace.core.tensor import Tensor
from vktrace.core.types import Shape
from vktrace.ops import views

Walk = tuple[tuple[int, int], ...]

LAYOUTS = (views.reshape_p, views.transpose_p)
MIXED_AXES = "a reshape mixes up the axes of its scores"


class Mismatch(Exception):
    """The graph is not what was looked for. The reason ends "Attention stores its scores, because"."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Mismatch(reason)


def length_of(walk: Walk) -> int:
    return math.prod(length for length, _ in walk)


def joined(*walks: Iterable[tuple[int, int]]) -> Walk:
    """The walks one inside the other, in as few pieces as possible, so that equal walks compare equal."""
    pieces: list[tuple[int, int]] = []
    for length, stride in itertools.chain(*walks):
        if pieces and pieces[-1][1] == length * stride:
            pieces[-1] = pieces[-1][0] * length, stride
        elif length > 1:
            pieces.append((length, stride))
    return tuple(pieces)


def covered(*walks: Walk) -> Walk:
    """Which pieces the walks have, whatever their order."""
    return joined(sorted(itertools.chain(*walks), key=lambda piece: -piece[1]))


def left_out(walk: Walk, size: int) -> Walk:
    """The pieces of `size` scores along which an array with this walk is stretched."""
    gaps = []
    for length, stride in (*covered(walk), (1, 1)):
        require(size % (length * stride) == 0, MIXED_AXES)
        gaps.append((size // (length * stride), length * stride))
        size = stride
    return joined(gaps)


def by_axis(walk: Walk, shape: Shape) -> list[Walk]:
    pending = list(joined(walk))
    axes: list[Walk] = []
    for wanted in reversed(shape):
        axis: Walk = ()
        while wanted > 1:
            length, stride = pending.pop()
            taken = min(length, wanted)
            require(length % taken == 0 and wanted % taken == 0, MIXED_AXES)
            axis = ((taken, stride), *axis)
            pending += [(length // taken, stride * taken)] if taken < length else []
            wanted //= taken
        axes.insert(0, axis)
    return axes


class Placed(NamedTuple):
    """A value of the graph, with the walk of its elements."""

    value: Value
    walk: Walk

    @property
    def axes(self) -> list[Walk]:
        return by_axis(self.walk, self.value.type.shape)

    def beneath(self, node: Node, operand: int = 0) -> "Placed":
        """An operand of `node`, which makes this value and is a layout, a broadcast or elementwise."""
        source = node.inputs[operand]
        if node.primitive is views.transpose_p:
            axes = self.axes
            return Placed(source, joined(*(axes[axis] for axis in views.inverse_order(node.params["order"]))))
        if node.primitive is views.broadcast_p:
            kept = (axis for axis, length in zip(self.axes, source.type.shape, strict=True) if length > 1)
            return Placed(source, joined(*kept))
        return Placed(source, self.walk)

    def above(self, node: Node) -> "Placed":
        """The result of `node`, which reads this value and is a layout or elementwise."""
        if node.primitive is not views.transpose_p:
            return Placed(node.outputs[0], self.walk)
        axes = self.axes
        return Placed(node.outputs[0], joined(*(axes[axis] for axis in node.params["order"])))


class Rearrangement:
    """The views that turn an array with the axes `source` into one with the axes `target`."""

    def __init__(self, source: Sequence[Walk], target: Sequence[Walk]) -> None:
        pieces = [*itertools.chain(*source, *target)]
        edges = sorted({edge for length, stride in pieces for edge in (stride, length * stride)})
        require(all(high % low == 0 for low, high in itertools.pairwise(edges)), MIXED_AXES)

        def finest(axes: Sequence[Walk]) -> list[tuple[int, int]]:
            return [
                (high // low, low)
                for length, stride in itertools.chain(*axes)
                for high, low in itertools.pairwise(reversed(edges))
                if stride <= low and high <= length * stride
            ]

        before, after = finest(source), finest(target)
        require(sorted(before) == sorted(after), MIXED_AXES)
        self._lengths = [length for length, _ in before]
        self._order = [before.index(piece) for piece in after]
        self._shape = [length_of(axis) for axis in target]

    def __call__(self, x: Tensor) -> Tensor:
        if self._order != sorted(self._order):
            x = views.transpose(views.reshape(x, self._lengths), self._order)
        return views.reshape(x, self._shape)
