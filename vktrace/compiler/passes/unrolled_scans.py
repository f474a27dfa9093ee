"""Finds linear recurrences, `y[t] = a[t] * y[t - 1] + x[t]`, that arrive as trees of slices and pads.

That is how JAX writes out `associative_scan`, and it differentiates the tree level by level. So no spelling
is matched. Each value that interleaves two halves is compared, as a polynomial, with the recurrence and with
its gradients.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.passes.fingerprints import Fingerprints, Line
from vktrace.compiler.passes.simplify import simplify
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.tensor import Tensor
from vktrace.core.types import Shape
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.reductions import reduce_sum
from vktrace.transforms.associative import associative_scan_p
from vktrace.transforms.scalar_graphs import scalar_graph

# A shorter tree fuses well, and a larger sample takes too long to compile.
SHORTEST = 16
LARGEST_SAMPLE = 1 << 21

_WITHIN_A_LEVEL = {ew.add, ew.multiply, views.reshape_p, views.broadcast_p, views.transpose_p, reduce_sum}


class _Numbers(NamedTuple):
    """The operations of a form, on fingerprints. `axis` counts from the end, as broadcasting does."""

    axis: int

    def fitted(self, x: np.ndarray, shape: Shape) -> np.ndarray:
        return x.sum(_stretched_axes(shape, x.shape)).reshape(shape)

    def shifted(self, x: np.ndarray, steps: int) -> np.ndarray:
        rolled = np.roll(x, steps, self.axis)
        np.moveaxis(rolled, self.axis, 0)[slice(steps) if steps > 0 else slice(steps, None)] = 0
        return rolled

    def after_first(self, x: np.ndarray) -> np.ndarray:
        return x

    def totals(self, a: np.ndarray | None, x: np.ndarray | None, reverse: bool) -> np.ndarray:
        """Without `a` it is a running sum, and without `x` a running product."""
        if x is None:
            return np.cumprod(a, self.axis)  # type: ignore[arg-type]
        if a is None:
            flipped = (self.axis,) * reverse
            return np.flip(np.flip(x, flipped).cumsum(self.axis), flipped)
        reach = -1 if reverse else 1
        while abs(reach) < x.shape[self.axis]:
            a, x, reach = a * self.shifted(a, reach), a * self.shifted(x, reach) + x, 2 * reach
        return x


class _Tensors(NamedTuple):
    """The same operations, in the graph."""

    axis: int

    def fitted(self, x: Tensor, shape: Shape) -> Tensor:
        return views.reshape(reduce_sum.over(x, _stretched_axes(shape, x.shape)), shape)

    def shifted(self, x: Tensor, steps: int) -> Tensor:
        return views.pad(
            x, [(steps, -steps, 0) if axis == self.axis else (0, 0, 0) for axis in range(-x.ndim, 0)]
        )

    def after_first(self, x: Tensor) -> Tensor:
        """The first element is a product with 0, which could be NaN."""
        return ew.select(views.iota(x.shape, self.axis) > 0, x, views.zeros(x.type))

    def totals(self, a: Tensor | None, x: Tensor | None, reverse: bool) -> Tensor:
        state = [y for y in (x, a) if y is not None]
        join = _compose if len(state) == 2 else lambda *pair: [(ew.add if a is None else ew.multiply)(*pair)]
        operator = scalar_graph(join, [state[0].dtype] * 2 * len(state))
        params = {"operator": operator, "axis": self.axis % state[0].ndim, "reverse": reverse}
        return associative_scan_p.bind([views.broadcast_to(y, state[0].shape) for y in state], params)[0]


def _compose(x: Tensor, a: Tensor, later_x: Tensor, later_a: Tensor) -> list[Tensor]:
    return [later_a * x + later_x, later_a * a]


def _stretched_axes(shape: Shape, whole: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, n in enumerate((1,) * (len(whole) - len(shape)) + shape) if n != whole[axis])


def _slope_by_x(ops: Any, a: Any, cotangent: Any) -> Any:
    return ops.totals(ops.shifted(a, -1), cotangent, True)


def _slope_by_a(ops: Any, a: Any, x: Any, cotangent: Any) -> Any:
    products = _slope_by_x(ops, a, cotangent) * ops.shifted(ops.totals(a, x, False), 1)
    return ops.fitted(ops.after_first(products), a.shape)


# By their number of operands. The first may be stretched to the shape of the others.
_FORMS: Mapping[int, list[Callable[..., Any]]] = {
    1: [
        lambda ops, x: ops.totals(None, x, False),
        lambda ops, x: ops.totals(None, x, True),
        lambda ops, a: ops.totals(a, None, False),
    ],
    2: [lambda ops, a, x: ops.totals(a, x, False), _slope_by_x],
    3: [_slope_by_a],
}


def recognise_recurrences(graph: Graph) -> Graph:
    interleavings = {
        node.outputs[0]: axis for node in graph.nodes if (axis := _spread_axis(node)) is not None
    }
    if not interleavings:
        return graph
    producers = {value: node for node in graph.nodes for value in node.outputs}
    sources = set(_halved_lines(graph, producers))
    lengths, fingerprints = {x.type.shape[axis] for x, axis in sources}, Fingerprints(producers, sources)
    matches = {}
    for node in graph.nodes:
        axes = (
            [interleavings[x] for x in node.inputs if x in interleavings] if node.primitive is ew.add else []
        )
        if axes and node.outputs[0].type.shape[axes[0]] in lengths:
            matches[node] = _match(Line(node.outputs[0], axes[0]), fingerprints, sources)
    traced: dict[Value, Tensor] = {}

    def rewrite(node: Node, operands: list[Tensor]) -> Tensor | None:
        traced.update(zip(node.inputs, operands, strict=True))
        if not (match := matches.get(node)):
            return None
        axis, form, lines = match
        # In the layout of `a`, the forms of one recurrence share their scans.
        rank = lines[0].value.type.ndim
        own = lines[0].axis - rank if rank == lines[-1].value.type.ndim else axis
        result = form(_Tensors(own), *(views.move_axis(traced[x.value], x.axis, own) for x in lines))
        return views.move_axis(result, own, axis)

    return simplify(graph, rewrite) if any(matches.values()) else graph


def _spread_axis(node: Node) -> int | None:
    """The axis along which a node puts a zero between all elements, if there is just one."""
    gaps = [between for *_, between in node.params["padding"]] if node.primitive is views.pad_p else []
    return gaps.index(1) if sum(gaps) == 1 else None


def _halved_lines(graph: Graph, producers: Mapping[Value, Node]) -> Iterator[Line]:
    """What a tree starts from: values of which every other element is taken, and which are no such halves."""
    halves: set[Value] = set()
    for node in graph.nodes:
        if node.primitive is views.slice_p and math.prod(node.params["strides"]) == 2:
            source, axis = node.inputs[0], node.params["strides"].index(2)
            while source in producers and _only_trims(producers[source]):
                source = producers[source].inputs[0]
            halves.add(node.outputs[0])
            if source not in halves and source.type.shape[axis] >= SHORTEST:
                yield Line(source, axis)
        elif node.primitive in _WITHIN_A_LEVEL and not halves.isdisjoint(node.inputs):
            halves.update(node.outputs)


def _only_trims(node: Node) -> bool:
    return node.primitive is views.pad_p and all(max(widths) <= 0 for widths in node.params["padding"])


def _match(
    line: Line, fingerprints: Fingerprints, sources: set[Line]
) -> tuple[int, Callable[..., Any], tuple[Line, ...]] | None:
    type, axis = line.value.type, line.axis - line.value.type.ndim
    found = fingerprints.computed(line) if math.prod(line.sample_shape) <= LARGEST_SAMPLE else None
    if not found or not all(x in sources and x.value.type.ndim >= -axis for x in found.unknowns):
        return None
    for form in _FORMS.get(len(found.unknowns), ()):
        for lines in itertools.permutations(sorted(found.unknowns, key=lambda x: x.value.name)):
            # `vmap` may have moved the axis on the way.
            shapes = [np.moveaxis(np.broadcast_to(0, x.value.type.shape), x.axis, axis).shape for x in lines]
            if type.shape == shapes[0 if form is _slope_by_a else -1] and _fit(shapes, axis):
                operands = (np.moveaxis(fingerprints.of(x).numbers, x.axis, axis) for x in lines)
                if np.array_equal(form(_Numbers(axis), *operands), found.numbers):
                    return axis, form, lines
    return None


def _fit(shapes: list[Shape], axis: int) -> bool:
    first, last = shapes[0], shapes[-1]
    stretches = len(first) <= len(last) and all(
        n in (1, whole) for n, whole in zip(first[::-1], last[::-1], strict=False)
    )
    return stretches and first[axis] == last[axis] and all(shape == last for shape in shapes[1:])
