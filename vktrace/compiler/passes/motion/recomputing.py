"""Has a scan stack fewer values for another, which computes the rest by formulas.

When JAX differentiates a scan, the forward loop stacks every factor that the backward loop needs. Most are a
few operations away from the carry or from a product, and quicker to compute again than to store and load.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from vktrace.compiler.passes.motion.allowance import Allowance
from vktrace.compiler.passes.motion.steps import PRODUCTS, Steps, ancestors
from vktrace.compiler.passes.simplify import simplify
from vktrace.compiler.primitives import LEAST_INEXACT_COST, is_formula
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops.ordering import after
from vktrace.transforms.loops import scan_p
from vktrace.transforms.subgraphs import split, subgraph

# A costlier operation, such as the hash behind random numbers, is not repeated.
MAX_COST = 24


def linked_scans(graph: Graph) -> list[tuple[int, int]]:
    """The positions of each two scans of which the second takes rows of the first's stacks."""
    loops = {position: node for position, node in enumerate(graph.nodes) if node.primitive is scan_p}
    makers = {
        x: position for position, node in loops.items() for x in node.outputs[node.params["carry_count"] :]
    }
    pairs = ((makers.get(x), position) for position, node in loops.items() for x in _operands(node)[2])
    return [(first, second) for first, second in dict.fromkeys(pairs) if first is not None]


def recompute_formulas(graph: Graph, allowance: Allowance) -> Graph:
    """`graph` and the bodies of its linked scans are simplified."""
    nodes = list(graph.nodes)
    for first, second in linked_scans(graph):
        uses = Counter([*(x for node in nodes for x in node.inputs), *graph.outputs])
        private = {x for x, count in Counter(_operands(nodes[second])[2]).items() if uses[x] == count}
        nodes[first], nodes[second] = _with_fewer_stacks(nodes[first], nodes[second], private, allowance)
    return replace(graph, nodes=tuple(nodes))


def _operands(loop: Node) -> list[list[Value]]:
    return split(loop.inputs, loop.params["const_count"], loop.params["carry_count"])


def _cost(node: Node) -> int:
    return node.primitive.cost if isinstance(node.primitive, ew.Elementwise) else 0


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.type.nbytes for value in values)


def _repeatable_nodes(there: Steps, back: Steps) -> list[Node]:
    """The first loop's formulas, but for the costly ones and those that follow from them."""
    # Two kernels need not round alike, which a test for equality would show.
    tests = (
        x for steps in (there, back) for x in steps.body.nodes if x.primitive in (ew.equal, ew.not_equal)
    )
    most = LEAST_INEXACT_COST - 1 if any(x.inputs[0].type.dtype in dtypes.FLOATS for x in tests) else MAX_COST
    costly, found = set[Value](), []
    for node in filter(is_formula, there.body.nodes):
        if _cost(node) > most or node.primitive is after or not costly.isdisjoint(node.inputs):
            costly.update(node.outputs)
        else:
            found.append(node)
    return found


def _with_fewer_stacks(
    forward: Node, backward: Node, private: set[Value], allowance: Allowance
) -> tuple[Node, Node]:
    """Only the second loop reads the `private` stacks."""
    there, back = (Steps(loop, loop.params["body"], allowance) for loop in (forward, backward))
    consts, carry, xs = _operands(backward)
    ys = dict(zip(forward.outputs[len(there.carry) :], there.ys, strict=True))
    formulas = _repeatable_nodes(there, back)
    # A product's operand has to be in memory anyway.
    multiplied = {
        back.beneath_views(x) for node in back.body.nodes if node.primitive in PRODUCTS for x in node.inputs
    }
    wanted = {
        x for x, row in zip(xs, back.rows, strict=True) if x in private and x in ys and row not in multiplied
    }
    made = {node.outputs[0] for node in formulas}
    dropped = [x for x in ys if x in wanted and ys[x] in made]

    outer = dict(zip(there.body.inputs, forward.inputs, strict=True))
    stacks = {x: outer[x] for x in there.rows} | {y: x for x, y in ys.items() if x not in dropped}
    recipe = ancestors(formulas, (ys[x] for x in dropped), stacks)
    read = dict.fromkeys([*(x for node in recipe for x in node.inputs), *(ys[x] for x in dropped)])
    computed = {node.outputs[0] for node in recipe}
    sources = [x for x in read if x not in computed]
    wholes = [x for x in sources if x in outer and x not in there.varying]
    added = {
        x: Value(x.type.with_shape((there.length, *x.type.shape)), x.name)
        for x in sources
        if x not in stacks and x not in wholes
    }
    saved = _bytes(ys[x] for x in dropped) - _bytes(added)
    work = (
        sum(_cost(node) * node.outputs[0].type.size for node in recipe) * allowance.model.bytes_per_addition
    )
    if 2 * saved <= work or not all(allowance.can_stack(x.type, there.length) for x in added):
        return forward, backward

    stacks |= added
    rows = [x for x in sources if x not in wholes]
    kept = [x for x in xs if x not in dropped]
    new_consts, new_xs = (
        [*consts, *(outer[x] for x in wholes)],
        list(dict.fromkeys([*kept, *(stacks[x] for x in rows)])),
    )
    again = Graph((*wholes, *rows), tuple(recipe), tuple(ys[x] for x in dropped))

    def step(given_consts: list[Tensor], given_carry: list[Tensor], given_rows: list[Tensor]) -> list[Tensor]:
        own, extra = split(given_consts, len(consts))
        row = dict(zip(new_xs, given_rows, strict=True))
        row |= zip(dropped, again.apply([*extra, *(row[stacks[x]] for x in rows)]), strict=True)
        return back.body.apply([*own, *given_carry, *(row[x] for x in xs)])

    row_types = [x.type.with_shape(x.type.shape[1:]) for x in new_xs]
    body = simplify(subgraph(step, [x.type for x in new_consts], [x.type for x in carry], row_types))
    staying = {x: y for x, y in ys.items() if x not in dropped} | {x: y for y, x in added.items()}
    shorter = remove_dead_nodes(replace(there.body, outputs=(*there.successors.values(), *staying.values())))
    results = (*forward.outputs[: len(there.carry)], *staying)
    params = {**backward.params, "body": body, "const_count": len(new_consts)}
    return (
        replace(forward, outputs=results, params={**forward.params, "body": shorter}),
        replace(backward, inputs=(*new_consts, *carry, *new_xs), params=params),
    )
