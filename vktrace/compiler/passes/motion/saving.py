"""Has a scan stack the results of its products, where its gradient's loop would compute them again.

`grad` keeps only the carries, and runs each step again on the way back. It cannot know how much memory the
device has, so the trade is made here. Elementwise work is still repeated, which is cheaper than loading it.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from vktrace.compiler.index import ravel, unravel, variable
from vktrace.compiler.passes.motion.allowance import Allowance
from vktrace.compiler.passes.motion.steps import PRODUCTS, Steps
from vktrace.core.graph import Graph, Node, Value
from vktrace.ops import elementwise as ew
from vktrace.ops.attention import attention
from vktrace.ops.matmul import matmul_p
from vktrace.ops.view_family import View, is_plain_view
from vktrace.transforms.loops import scan_p

# Each view in a chain could double the length of an index.
MAX_ATOMS = 64


def save_products(graph: Graph, allowance: Allowance) -> Graph:
    """`graph` and the bodies of its scans are simplified."""
    nodes = list(graph.nodes)
    loops = [position for position, node in enumerate(nodes) if node.primitive is scan_p]
    for second in (position for position in loops if nodes[position].params.get("is_rerun")):
        for first in loops:
            is_as_long = nodes[first].params["length"] == nodes[second].params["length"]
            is_opposite = nodes[first].params["reverse"] != nodes[second].params["reverse"]
            if is_as_long and is_opposite and not set(nodes[first].outputs).isdisjoint(nodes[second].inputs):
                nodes[first], nodes[second] = _with_saved(nodes[first], nodes[second], allowance)
    return replace(graph, nodes=tuple(nodes))


def _meaning(node: Node, producers: Mapping[Value, Node], twins: Mapping[Value, Value]) -> Hashable:
    """It is the same for nodes that read the same elements, however their views are spelled."""

    def elements(value: Value) -> Hashable:
        shape, index = value.type.shape, variable("element", max(value.type.size, 1))
        value = twins.get(value, value)
        while (
            (view := producers.get(value)) and is_plain_view(view.primitive) and index.atom_count < MAX_ATOMS
        ):
            assert isinstance(view.primitive, View)
            if locate := view.primitive.locate:
                at = locate(None, unravel(index, value.type.shape), *view.inputs, **view.params)
                index = ravel(at, view.inputs[0].type.shape)
            value = twins.get(view.inputs[0], view.inputs[0])
        return value, shape, index

    # Python holds 0.0 and -0.0 equal, but their text differs.
    params = tuple((name, repr(x) if isinstance(x, float) else x) for name, x in sorted(node.params.items()))
    return node.primitive, params, tuple(map(elements, node.inputs))


def _twins(forward: Node, there: Steps, backward: Node, back: Steps) -> dict[Value, Value]:
    """For values of the second loop, the values of the first that equal them at the same row."""
    outer = dict(zip(there.body.inputs, forward.inputs, strict=True))
    wholes = {outer[x]: x for x in there.body.inputs if x not in there.varying}
    rows = {outer[x]: x for x in there.rows} | dict(
        zip(forward.outputs[len(there.carry) :], there.ys, strict=True)
    )
    ends = {
        last: old for old, last in zip(there.carry, forward.outputs, strict=False) if old in there.counters
    }
    twins, counted = {}, {}
    for x, operand in zip(back.body.inputs, backward.inputs, strict=True):
        known = rows if x in back.rows else wholes if x not in back.varying else {}
        if operand in known:
            twins[x] = known[operand]
        elif x in back.successors and operand in ends:
            counted[x] = ends[operand]

    def operations(steps: Steps) -> list[Node]:
        return [
            node for node in steps.body.nodes if not node.has_effects and not is_plain_view(node.primitive)
        ]

    producers = there.producers | back.producers
    made = {_meaning(node, producers, {}): node for node in operations(there)}
    for node in operations(back):
        if twin := made.get(_meaning(node, producers, twins)):
            twins.update(zip(node.outputs, twin.outputs, strict=True))
        elif node.primitive is ew.subtract and (counter := counted.get(node.inputs[0])):
            # A counter is not stacked. It starts from where it ended, and each step takes its stride off.
            step = there.producers[there.successors[counter]]
            if back.successors[node.inputs[0]] is node.outputs[0] and set(step.inputs) == {
                counter,
                twins.get(node.inputs[1]),
            }:
                twins[node.outputs[0]] = counter
    return twins


def _is_costly(node: Node, allowance: Allowance) -> bool:
    """Whether computing the node takes longer than storing its results and loading them."""
    if node.primitive is not matmul_p:
        return node.primitive in PRODUCTS or node.primitive is attention
    model = allowance.model
    is_small = node.outputs[0].type.nbytes <= model.bytes_per_moved_product
    return node.inputs[0].type.shape[-1] >= (model.shallowest_moved if is_small else model.shallowest_saved)


def _with_saved(forward: Node, backward: Node, allowance: Allowance) -> tuple[Node, Node]:
    there, back = (Steps(loop, loop.params["body"], allowance) for loop in (forward, backward))
    twins, length = _twins(forward, there, backward, back), there.length
    stacks = dict(zip(there.ys, forward.outputs[len(there.carry) :], strict=True))
    needed, saved = set(back.body.outputs), list[Value]()
    for node in reversed(back.body.nodes):
        if needed.isdisjoint(node.outputs) and not node.has_effects:
            continue
        if node.outputs and node.outputs[0] in twins and node.outputs[0] in back.varying:
            new = [x for x in node.outputs if twins[x] not in stacks]
            is_worthwhile = _is_costly(node, allowance) and all(map(back.can_stack, new))
            if is_worthwhile and allowance.take(length * sum(x.type.nbytes for x in new)):
                saved += node.outputs
                continue
        needed.update(node.inputs)
    if not saved:
        return forward, backward

    added = {
        twins[x]: Value(x.type.with_shape((length, *x.type.shape)), x.name)
        for x in saved
        if twins[x] not in stacks
    }
    longer = replace(there.body, outputs=(*there.body.outputs, *added))
    kept = tuple(node for node in back.body.nodes if set(saved).isdisjoint(node.outputs))
    shorter = Graph((*back.body.inputs, *saved), kept, back.body.outputs)
    operands = (*backward.inputs, *((stacks | added)[twins[x]] for x in saved))
    return (
        replace(
            forward, outputs=(*forward.outputs, *added.values()), params={**forward.params, "body": longer}
        ),
        replace(backward, inputs=operands, params={**backward.params, "body": shorter}),
    )
