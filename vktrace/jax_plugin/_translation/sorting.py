"""Sorting with any comparator, and the largest elements. Every sort is stable."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vktrace import lax
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Value, remove_dead_nodes
from vktrace.core.primitive import Primitive, literal
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Traced
from vktrace.jax_plugin._translation.elementwise import total_order
from vktrace.jax_plugin._translation.operation import Operation, Region, apply_to_elements
from vktrace.jax_plugin._translation.registry import composite, custom_call, rule
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.indexing import argsort, take_along_last

_LEFT, _RIGHT = frozenset({0}), frozenset({1})


class _Key(NamedTuple):
    """A value that a comparator computes from one element alone."""

    value: Value
    is_descending: bool


class _Comparator:
    """Finds the keys in a comparator of the form `a0 < b0 or (a0 == b0 and (a1 < b1 or ...))`.

    Here a0 and b0 must be one function of the left and of the right element. JAX's own comparators, which
    merge the zeros and the NaNs and then compare bits, have this form, as do their mirror images.
    """

    def __init__(self, graph: Graph, captured: int) -> None:
        self._producers = {value: node for node in graph.nodes for value in node.outputs}
        # Values get one number if they are the same function, of whichever element they depend on.
        self._function: dict[Value, Any] = {value: value for value in graph.inputs[:captured]}
        self._sides: dict[Value, frozenset[int]] = dict.fromkeys(graph.inputs[:captured], frozenset())
        for position, value in enumerate(graph.inputs[captured:]):
            self._function[value], self._sides[value] = -1 - position // 2, frozenset({position % 2})
        numbers: dict[Any, int] = {}
        for node in graph.nodes:
            form = node.primitive, tuple(node.params.items()), tuple(self._function[x] for x in node.inputs)
            for position, value in enumerate(node.outputs):
                self._function[value] = numbers.setdefault((form, position), len(numbers))
                self._sides[value] = frozenset().union(*(self._sides[x] for x in node.inputs))

    def keys(self, result: Value) -> list[_Key] | None:
        """From the most significant on."""
        if only := self._compared(result, ew.less):
            return [only]
        for first, otherwise in self._either_way(result, ew.bitwise_or):
            for tie, rest in self._either_way(otherwise, ew.bitwise_and):
                key, tied = self._compared(first, ew.less), self._compared(tie, ew.equal)
                is_same = key and tied and self._function[key.value] == self._function[tied.value]
                if key and is_same and (later := self.keys(rest)):
                    return [key, *later]
        return None

    def _either_way(self, value: Value, primitive: Primitive) -> list[tuple[Value, ...]]:
        node = self._producers.get(value)
        return [node.inputs, node.inputs[::-1]] if node and node.primitive is primitive else []

    def _compared(self, value: Value, comparison: Primitive) -> _Key | None:
        for is_descending, (x, y) in enumerate(self._either_way(value, comparison)):
            if self._function[x] == self._function[y] and (self._sides[x], self._sides[y]) == (_LEFT, _RIGHT):
                return _Key(x, bool(is_descending))
        return None


def _order_by_keys(comparator: Traced, keys: Sequence[_Key], arrays: Sequence[Tensor]) -> Tensor:
    graph = remove_dead_nodes(replace(comparator.graph, outputs=tuple(key.value for key in keys)))
    values = apply_to_elements(Traced(graph, comparator.captured), [x for x in arrays for _ in range(2)])
    *earlier, last = (
        (ew.negative if x.dtype in dtypes.INEXACT else ew.bitwise_not)(x) if key.is_descending else x
        for x, key in zip(values, keys, strict=True)
    )
    order = argsort(last)
    for x in reversed(earlier):
        order = take_along_last(order, argsort(take_along_last(x, order)))
    return order


def _order_by_network(comparator: Traced, arrays: Sequence[Tensor]) -> Tensor:
    """A bitonic network. In each stage, position i meets i ^ mask, and the earlier element goes lower.

    So positions past the end act as if they held the very last elements, and any length works.
    """
    shape, masks = arrays[0].shape, []
    for level in range(1, (shape[-1] - 1).bit_length() + 1):
        masks += [2**level - 1, *(2**bit for bit in reversed(range(level - 1)))]

    def precedes(left: Tensor, right: Tensor) -> Tensor:
        pairs = [take_along_last(x, side) for x in arrays for side in (left, right)]
        return apply_to_elements(comparator, pairs)[0]

    def stage(order: Tensor, mask: Tensor) -> tuple[Tensor, None]:
        own = views.iota(shape, -1)
        partner = own ^ mask
        theirs, is_lower = take_along_last(order, partner), own < partner
        low, high = ew.select(is_lower, order, theirs), ew.select(is_lower, theirs, order)
        rises, falls = precedes(low, high), precedes(high, low)
        swaps = ew.select(rises == falls, high < low, falls) & (partner < shape[-1])
        return ew.select(swaps, theirs, order), None

    return lax.scan(stage, views.iota(shape, -1), literal(np.array(masks, np.int32)))[0]


def _sorted(region: Region, arrays: Sequence[Tensor], axis: int) -> list[Tensor]:
    if arrays[0].shape[axis] < 2 or not arrays[0].size:
        return list(arrays)
    arrays, comparator = [views.move_axis(x, axis, -1) for x in arrays], region.traced()
    keys = _Comparator(comparator.graph, len(comparator.captured)).keys(comparator.graph.outputs[0])
    order = _order_by_keys(comparator, keys, arrays) if keys else _order_by_network(comparator, arrays)
    return [views.move_axis(take_along_last(x, order), -1, axis) for x in arrays]


@rule("stablehlo.sort")
def _sort(op: Operation, *arrays: Tensor) -> list[Tensor]:
    return _sorted(op.regions[0], arrays, op.get("dimension", -1))


@custom_call("ApproxTopK")
def _approximate_top_k(op: Operation, *operands: Tensor) -> list[Tensor]:
    """The answer is exact, as on JAX's CPU."""
    axis, comparator = op["reduction_dim"], op.function(op["called_computations"][0])
    ordered = _sorted(comparator, operands[: len(op.result_types)], axis)
    return [views.cut_axis(x, axis, 0, op.result_types[0].shape[axis]) for x in ordered]


@composite("chlo.top_k")
@custom_call("mhlo.topk")
def _top_k(op: Operation, x: Tensor) -> list[Tensor]:
    values, positions = op.result_types
    if not values.size:
        return [views.zeros(values), views.zeros(positions)]
    _, order = lax.top_k(total_order(x) if x.dtype in dtypes.FLOATS else x, values.shape[-1])
    return [take_along_last(x, order), order]
