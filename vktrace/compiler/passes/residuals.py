"""Keeps attention's scores out of the stacks that one `scan` leaves for another.

When JAX differentiates a scan, the forward loop stacks all that the backward loop reads, and so every layer's
softmax. Here it stacks the queries and keys instead, and the backward loop computes the softmax again. That
loop then holds a whole attention with its gradients, which is recognised, so no score is ever stored.
"""

from dataclasses import replace

from vktrace.compiler.passes.simplify import simplify
from vktrace.compiler.passes.sinking import Recipes
from vktrace.core.graph import Graph, Node, Value
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops.attention import attention_backward
from vktrace.ops.reductions import Reduction
from vktrace.ops.transcendental import exp
from vktrace.ops.views import broadcast_p
from vktrace.transforms.attention_pattern import find_softmaxes, recognise_attention
from vktrace.transforms.attention_pattern.walks import LAYOUTS, length_of
from vktrace.transforms.loops import scan_p
from vktrace.transforms.subgraphs import split, subgraph


def recompute_scores(graph: Graph) -> Graph:
    """`graph` is simplified, and has `scan` as it was traced. Unread stacks are left for pruning."""
    nodes = list(graph.nodes)
    loops = [position for position, node in enumerate(nodes) if node.primitive is scan_p]
    for first in loops:
        if any(node.primitive is exp for node in nodes[first].params["body"].nodes):
            for second in loops:
                if not set(_stacks(nodes[first])).isdisjoint(_operands(nodes[second])[2]):
                    nodes[first], nodes[second] = _without_scores(nodes[first], nodes[second])
    return replace(graph, nodes=tuple(nodes))


def _operands(loop: Node) -> list[list[Value]]:
    """The constants, the carry and the stacked inputs."""
    return split(loop.inputs, loop.params["const_count"], loop.params["carry_count"])


def _stacks(loop: Node) -> tuple[Value, ...]:
    return loop.outputs[loop.params["carry_count"] :]


def _softmax_nodes(body: Graph) -> set[Node]:
    """Each first product, and what follows from it with a number for each score or for each row."""
    found = set()
    for softmax in find_softmaxes(body):
        derived, sizes = set(softmax.product.outputs), (softmax.size, softmax.size // length_of(softmax.keys))
        found.add(softmax.product)
        for node in body.nodes:
            is_simple = isinstance(node.primitive, ew.Elementwise | Reduction) or node.primitive in (
                *LAYOUTS,
                broadcast_p,
            )
            if is_simple and not derived.isdisjoint(node.inputs) and node.outputs[0].type.size in sizes:
                derived.update(node.outputs)
                found.add(node)
    return found


def _is_lossless(node: Node) -> bool:
    """Stacking what lies under these gives the products of both passes one and the same q and k."""
    is_widening = node.primitive is ew.convert_p and node.outputs[0].type.nbytes > node.inputs[0].type.nbytes
    return is_widening or node.primitive in LAYOUTS


def _gradient_count(graph: Graph) -> int:
    return sum(node.primitive is attention_backward for node in graph.nodes)


def _without_scores(forward: Node, backward: Node) -> tuple[Node, Node]:
    """Both loops again, as they are unless the second comes to hold attention's gradients."""
    body = simplify(forward.params["body"])
    if not (repeated := _softmax_nodes(body)):
        return forward, backward
    rows = dict(zip(_stacks(forward), body.outputs[forward.params["carry_count"] :], strict=True))
    consts, carry, xs = _operands(backward)
    replaced = [x for x in dict.fromkeys(xs) if x in rows]
    recipe = Recipes(body).for_values(
        [rows[x] for x in replaced], repeated | set(filter(_is_lossless, body.nodes))
    )

    # Where the backward loop finds each of the recipe's inputs: whole, or as a row of a stack.
    own_consts, _, own_xs = split(body.inputs, forward.params["const_count"], forward.params["carry_count"])
    wholes = dict(zip(own_consts, _operands(forward)[0], strict=True))
    stacks = {row: stack for stack, row in rows.items()} | dict(
        zip(own_xs, _operands(forward)[2], strict=True)
    )
    added = [x for x in recipe.inputs if x not in wholes and x not in stacks]
    stacks |= {x: Value(x.type.with_shape((forward.params["length"], *x.type.shape)), x.name) for x in added}
    new_consts = list(dict.fromkeys([*consts, *(wholes[x] for x in recipe.inputs if x in wholes)]))
    kept = [x for x in xs if x not in rows]
    new_xs = list(dict.fromkeys([*kept, *(stacks[x] for x in recipe.inputs if x not in wholes)]))

    def step(given_consts: list[Tensor], given_carry: list[Tensor], given_rows: list[Tensor]) -> list[Tensor]:
        whole, row = (
            dict(zip(new_consts, given_consts, strict=True)),
            dict(zip(new_xs, given_rows, strict=True)),
        )
        again = recipe.apply([whole[wholes[x]] if x in wholes else row[stacks[x]] for x in recipe.inputs])
        row |= zip(replaced, again, strict=True)
        return backward.params["body"].apply([*map(whole.get, consts), *given_carry, *map(row.get, xs)])

    row_types = [x.type.with_shape(x.type.shape[1:]) for x in new_xs]
    spelled = simplify(subgraph(step, [x.type for x in new_consts], [x.type for x in carry], row_types))
    recognised = recognise_attention(spelled)
    if _gradient_count(recognised) == _gradient_count(spelled):
        return forward, backward
    forward_params = {**forward.params, "body": replace(body, outputs=(*body.outputs, *added))}
    backward_params = {
        **backward.params,
        "body": recognised,
        "const_count": len(new_consts),
        "is_rerun": True,
    }
    return (
        replace(forward, outputs=(*forward.outputs, *map(stacks.__getitem__, added)), params=forward_params),
        replace(backward, inputs=(*new_consts, *carry, *new_xs), params=backward_params),
    )
