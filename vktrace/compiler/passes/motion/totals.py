"""Adds up a value over all steps at once. A product's total is one product, whose depth spans the steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vktrace.compiler.passes.motion.steps import Link, Steps
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.core.primitive import constant
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.convolution import filter_gradient
from vktrace.ops.indexing import scatter
from vktrace.ops.matmul import contract, matmul_p
from vktrace.ops.reductions import reduce_sum
from vktrace.ops.view_family import is_plain_view

# Gives a value of the body for all steps.
StackOf = Callable[[Value], Tensor]
# Longer sums stay in the loop, so that the search for their terms stays short.
MAX_TERMS = 64


class Total(NamedTuple):
    """A way to add up a value. 16-bit floats are added in float32."""

    # The values that it needs for all steps, and how many bytes each step may store for its sake.
    reads: list[Value]
    worth: float
    bind: Callable[[StackOf], Tensor]


def total_of_link(steps: Steps, link: Link) -> Total | None:
    """What the link adds to its carry in the whole loop, if that can be had afterwards."""
    node = link.node
    if node.primitive is scatter:
        return _of_scatter(steps, node, _zeros(node.outputs[0]))
    found = _Search(steps).total(node.inputs[1 - link.place])
    if found is None or node.primitive is ew.add:
        return found
    return found._replace(bind=lambda stack: ew.negative(found.bind(stack)))


def _wide(x: Tensor) -> Tensor:
    return ew.convert(x, dtypes.widened(x.dtype))


def _zeros(like: Value) -> Total:
    return Total([], 0, lambda stack: _wide(views.zeros(like.type)))


class _Search:
    """Goes down through linear operations, until each way ends in a product, a sum or a scatter."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._visits = steps, 0

    def total(self, value: Value) -> Total | None:
        steps, node = self._steps, self._steps.producers.get(value)
        self._visits += 1
        if node is None or self._visits > MAX_TERMS:
            return None
        if _is_zero(steps, value):
            return _zeros(value)
        if node in steps.urgent or value not in steps.varying:
            return None
        if node.primitive is matmul_p:
            return _of_product(steps, node)
        if node.primitive is filter_gradient:
            return _of_filter_gradient(steps, node)
        if node.primitive is ew.multiply:
            return _of_outer_product(steps, node)
        if node.primitive is scatter:
            rest = self.total(node.inputs[0]) if node.params["mode"] == "add" else None
            return rest and _of_scatter(steps, node, rest)
        if node.primitive is reduce_sum:
            return self._through(node) or _of_sum(steps, node)
        return self._through(node) if _is_linear(node) else None

    def _through(self, node: Node) -> Total | None:
        parts = [part for part in map(self.total, node.inputs) if part]
        if len(parts) < len(node.inputs):
            return None

        def bind(stack: StackOf) -> Tensor:
            operands = [part.bind(stack) for part in parts]
            return operands[0] if node.primitive is ew.convert_p else node.apply(operands)[0]

        return Total([x for part in parts for x in part.reads], sum(part.worth for part in parts), bind)


def _is_zero(steps: Steps, value: Value) -> bool:
    node = steps.producers.get(value)
    while node and is_plain_view(node.primitive):
        node = steps.producers.get(node.inputs[0])
    data = node.params["value"].data if node and node.primitive is constant else None
    return isinstance(data, np.ndarray) and not data.ndim and bool(data == 0)


def _is_linear(node: Node) -> bool:
    if node.primitive is ew.convert_p:
        return {node.inputs[0].type.dtype, node.outputs[0].type.dtype} <= dtypes.COMPUTED_IN_FLOAT32
    if node.primitive is views.pad_p:
        return bool(node.params["fill"] == 0)
    is_sum = node.primitive in (ew.add, ew.subtract, ew.negative, views.concatenate_p)
    return is_sum or is_plain_view(node.primitive)


def _worth(steps: Steps, result: Value, is_for_each_example: bool) -> float:
    """The total is no longer loaded and stored at each step. A small one may have stayed in registers."""
    model = steps.allowance.model
    if is_for_each_example:
        return result.type.nbytes / 2
    return result.type.nbytes + 4 * model.bytes_per_moved_product


def _of_product(steps: Steps, node: Node) -> Total:
    (a, b), (result,) = node.inputs, node.outputs

    def bind(stack: StackOf) -> Tensor:
        *batch, rows, depth = a.type.shape
        left = views.reshape(views.move_axis(stack(a), 0, -2), (*batch, rows, steps.length * depth))
        right = views.reshape(views.move_axis(stack(b), 0, -3), (*batch, left.shape[-1], b.type.shape[-1]))
        return matmul_p(left, right, **{**node.params, "dtype": dtypes.widened(result.type.dtype)})

    is_batched = result.type.size > result.type.shape[-1] * result.type.shape[-2]
    return Total([a, b], _worth(steps, result, is_batched), bind)


def _of_filter_gradient(steps: Steps, node: Node) -> Total:
    def bind(stack: StackOf) -> Tensor:
        grouped = (views.move_axis(stack(x), 0, 1) for x in node.inputs)
        images = (views.reshape(x, (len(x), steps.length * x.shape[2], *x.shape[3:])) for x in grouped)
        return filter_gradient(*images, **{**node.params, "dtype": dtypes.widened(node.params["dtype"])})

    return Total(list(node.inputs), _worth(steps, node.outputs[0], False), bind)


def _of_outer_product(steps: Steps, node: Node) -> Total | None:
    """A product of depth 1, as in a recurrent net without a batch, is two broadcasts and a multiplication."""
    (result,), makers = node.outputs, [steps.producers.get(x) for x in node.inputs]
    factors = [maker.inputs[0] for maker in makers if maker and maker.primitive is views.broadcast_p]
    if len(factors) < 2:
        return None
    shape, (a, b) = result.type.shape, factors

    def axes(in_a: bool, in_b: bool) -> list[int]:
        pairs = enumerate(zip(a.type.shape, b.type.shape, strict=True))
        return [axis for axis, (m, n) in pairs if shape[axis] > 1 and (m > 1, n > 1) == (in_a, in_b)]

    batch, rows, columns = axes(True, True), axes(True, False), axes(False, True)
    if not (rows and columns) or axes(False, False):
        return None

    def bind(stack: StackOf) -> Tensor:
        shared, order = [axis + 1 for axis in batch], [*batch, *rows, *columns]
        wide = dtypes.widened(result.type.dtype)
        product = contract(stack(a), stack(b), ([0], [0]), (shared, shared), wide, "highest")
        product = views.reshape(product, [shape[axis] for axis in order])
        return views.reshape(views.transpose(product, views.inverse_order(order)), shape)

    return Total(factors, _worth(steps, result, bool(batch)), bind)


def _of_sum(steps: Steps, node: Node) -> Total:
    (x,), axes = node.inputs, node.params["axes"]
    return Total(
        [x],
        steps.worth(node),
        lambda stack: reduce_sum.over(_wide(stack(x)), [0, *(axis + 1 for axis in axes)]),
    )


def _of_scatter(steps: Steps, node: Node, rest: Total) -> Total:
    """Such as the gradient of an embedding that is looked up in the loop."""
    operands = node.inputs[1:]

    def bind(stack: StackOf) -> Tensor:
        updates, *indices = map(stack, operands)
        return scatter(rest.bind(stack), _wide(updates), *indices, mode="add")

    worth = steps.allowance.model.bytes_per_moved_product * steps.crosses_examples(node.outputs[0])
    return Total([*rest.reads, *operands], rest.worth + worth, bind)
