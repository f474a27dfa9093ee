"""Splits a product with a weight in two, where only one part must be computed step by step.

`concatenate([x, h]) @ w` is a product of the stacked input and one of the state. Its gradient is one product
of which the state takes some columns, and a stacked output the others.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from vktrace.compiler.passes.motion.steps import Steps
from vktrace.compiler.passes.simplify import trace_simplified
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import replaced
from vktrace.ops.matmul import matmul_p

# Binds the replacement for a node, given the new tensor for each earlier value.
Builder = Callable[[dict[Value, Tensor]], Tensor]


class _Hop(NamedTuple):
    """A node that leaves one axis whole, and that axis in its operand and in its result."""

    node: Node
    before: int
    after: int

    def apply(self, part: Tensor) -> Tensor:
        """The same for an operand that is shorter along the axis."""
        if self.node.primitive is not views.reshape_p:
            return self.node.apply([part])[0]
        return views.reshape(part, replaced(self.node.params["shape"], self.after, part.shape[self.before]))


def with_products_split(loop: Node, steps: Steps) -> Steps:
    builders: dict[Node, Builder] = {}
    for node in steps.body.nodes:
        if node.primitive is matmul_p and sum(x in steps.varying for x in node.inputs) == 1:
            builders |= _split_depth(steps, node) or _split_result(steps, node)
    if not builders:
        return steps
    body = steps.body

    def step(*inputs: Tensor) -> list[Tensor]:
        tensors = dict(zip(body.inputs, inputs, strict=True))
        for node in body.nodes:
            with attributed_to(node.source):
                operands = [tensors[value] for value in node.inputs]
                results = [builders[node](tensors)] if node in builders else node.apply(operands)
            tensors.update(zip(node.outputs, results, strict=True))
        return [tensors[value] for value in body.outputs]

    return Steps(
        loop, trace_simplified(step, body.input_types, [x.name for x in body.inputs]), steps.allowance
    )


def _hops(node: Node | None) -> list[_Hop]:
    if node is None or node.primitive not in (views.transpose_p, views.reshape_p, ew.convert_p):
        return []
    old, new = node.inputs[0].type.shape, node.outputs[0].type.shape
    if node.primitive is views.transpose_p:
        return [_Hop(node, before, after) for after, before in enumerate(node.params["order"])]
    places = {(math.prod(old[:axis]), length): axis for axis, length in enumerate(old)}
    found = ((places.get((math.prod(new[:axis]), length)), axis) for axis, length in enumerate(new))
    return [_Hop(node, before, after) for before, after in found if before is not None]


def _along(hops: list[_Hop], part: Tensor) -> Tensor:
    for hop in hops:
        part = hop.apply(part)
    return part


def _is_affordable(steps: Steps, product: Node, stacked: Value) -> bool:
    size = stacked.type.nbytes
    fits = 2 * size * steps.length <= steps.allowance.remaining and steps.can_do_all_at_once(product)
    return fits and size <= steps.allowance.model.bytes_per_moved_product


def _split_depth(steps: Steps, product: Node) -> dict[Node, Builder]:
    side = int(product.inputs[1] in steps.varying)
    value, weights, hops = product.inputs[side], product.inputs[1 - side], list[_Hop]()
    axis = value.type.ndim - 1 - side
    while hop := next((x for x in _hops(steps.producers.get(value)) if x.after == axis), None):
        value, axis, hops = hop.node.inputs[0], hop.before, [hop, *hops]
    joint = steps.producers.get(value)
    if not joint or joint.primitive is not views.concatenate_p or joint.params["axis"] != axis:
        return {}
    # The state's pieces, and any between them, stay together.
    pieces = joint.inputs
    own = [number for number, piece in enumerate(pieces) if piece in steps.recurrent] or [0, len(pieces) - 1]
    runs = [pieces[: own[0]], pieces[own[0] : own[-1] + 1], pieces[own[-1] + 1 :]]
    depths = [sum(piece.type.shape[axis] for piece in run) for run in runs]
    is_deep = max(depths[::2]) >= steps.allowance.model.shallowest_moved
    if not (is_deep and _is_affordable(steps, product, product.outputs[0])):
        return {}

    def build(tensors: dict[Value, Tensor]) -> Tensor:
        dtype, terms = product.outputs[0].type.dtype, []
        for number in filter(depths.__getitem__, (0, 2, 1)):
            part = _along(hops, views.concatenate([tensors[piece] for piece in runs[number]], axis))
            start = sum(depths[:number])
            share = views.cut_axis(tensors[weights], side - 2, start, start + depths[number])
            operands = (share, part) if side else (part, share)
            terms.append(matmul_p(*operands, **{**product.params, "dtype": dtypes.widened(dtype)}))
        return ew.convert(sum(terms[1:], terms[0]), dtype)

    return {product: build}


def _split_result(steps: Steps, product: Node) -> dict[Node, Builder]:
    side = int(product.inputs[1] in steps.varying)
    (value,), hops = product.outputs, list[_Hop]()
    axis = weights_axis = value.type.ndim - 1 - side
    while len(users := steps.users[value]) == 1 and (
        hop := next((x for x in _hops(users[0]) if x.before == axis), None)
    ):
        value, axis, hops = hop.node.outputs[0], hop.after, [*hops, hop]
    cuts = [user for user in users if user and user.primitive is views.slice_p]
    urgent = [cut for cut in cuts if cut in steps.urgent]
    if len(cuts) < len(users) or not urgent or not _is_affordable(steps, product, product.inputs[side]):
        return {}

    def span(of: list[Node]) -> tuple[int, int]:
        return min(cut.params["starts"][axis] for cut in of), max(cut.params["stops"][axis] for cut in of)

    def builder(cut: Node, first: int, stop: int) -> Builder:
        def build(tensors: dict[Value, Tensor]) -> Tensor:
            operands = [tensors[x] for x in product.inputs]
            operands[1 - side] = views.cut_axis(operands[1 - side], weights_axis, first, stop)
            starts, stops = (
                replaced(cut.params[name], axis, cut.params[name][axis] - first)
                for name in ("starts", "stops")
            )
            return views.cut(_along(hops, product.apply(operands)[0]), starts, stops, cut.params["strides"])

        return build

    low, high = span(urgent)
    outside = [cut for cut in cuts if span([cut])[1] <= low or span([cut])[0] >= high]
    inside = [cut for cut in cuts if cut not in outside]
    if high - low == value.type.shape[axis] or not steps.worth(product):
        return {}
    return {cut: builder(cut, *span(group)) for group in (inside, outside) for cut in group}
