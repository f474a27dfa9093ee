"""Turns `scan` and `while_loop` into plain loops over a carry, without the parts that nothing reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from vktrace.compiler.passes.in_place import with_reads_before_updates
from vktrace.compiler.passes.simplify import Rewrite, simplify
from vktrace.compiler.primitives import cond_in_place, copy, empty, repeat, repeat_while
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.core.primitive import Primitive, as_tensor
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.ops import views
from vktrace.ops.elementwise import convert
from vktrace.ops.indexing import dynamic_slice, update_slice
from vktrace.transforms.branches import cond_p
from vktrace.transforms.host_calls import TOKEN
from vktrace.transforms.loops import scan_p, while_p
from vktrace.transforms.pruning import read_inputs
from vktrace.transforms.subgraphs import chosen
from vktrace.transforms.trails import trails, unchanged

PRIMITIVES = frozenset({scan_p, while_p, cond_p})
Step = Callable[..., list[Tensor]]
Prepare = Callable[[Graph], Graph]


def plain_loop(node: Node, operands: list[Tensor]) -> list[Tensor] | None:
    """A rewrite for `simplify`."""
    if node.primitive is scan_p:
        return _scan(operands, **node.params)
    if node.primitive is while_p:
        return _while(operands, **node.params)
    return None


def _bind_loop(primitive: Primitive, step: Step, operands: list[Tensor], **params: int) -> list[Tensor]:
    """A carry that never changes becomes a constant, which is neither copied nor moved."""
    body = trace(step, [x.type for x in operands]).graph
    first = len(operands) - len(body.outputs)
    moves = [origin != first + number for number, origin in enumerate(unchanged(body))]
    moves[0] = True  # The counter, or the flag of a `repeat_while`.
    order = sorted(range(len(operands)), key=lambda number: number >= first and moves[number - first])
    body = Graph(_pick(body.inputs, order), body.nodes, tuple(chosen(body.outputs, moves)))
    results = iter(primitive.bind([operands[number] for number in order], {"body": body, **params}))
    return [next(results) if flag else x for x, flag in zip(operands[first:], moves, strict=True)]


def _scan(
    operands: list[Tensor],
    body: Graph,
    length: int,
    reverse: bool,
    const_count: int,
    carry_count: int,
    is_rerun: bool = False,
) -> list[Tensor]:
    """The counter and the stacked outputs join the carry, and the stacked inputs become constants."""
    consts, carry = operands[:const_count], operands[const_count : const_count + carry_count]
    xs = operands[const_count + carry_count :]
    ys = [empty(type=y.with_shape((length, *y.shape))) for y in body.output_types[carry_count:]]
    if not length:
        return [*carry, *ys]
    groups = [consts, xs, [as_tensor(np.int32(length - 1 if reverse else 0))], carry, ys]

    def step(*flat: Tensor) -> list[Tensor]:
        remaining = iter(flat)
        consts, xs, (counter,), carry, ys = ([next(remaining) for _ in group] for group in groups)

        def start(stack: Tensor) -> list[Tensor]:
            return [counter, *[as_tensor(np.int32(0))] * (stack.ndim - 1)]

        rows = [views.reshape(dynamic_slice(x, *start(x), shape=(1, *x.shape[1:])), x.shape[1:]) for x in xs]
        results = body.apply([*consts, *carry, *rows])
        stacked = [
            update_slice(stack, views.reshape(y, (1, *y.shape)), *start(stack))
            for stack, y in zip(ys, results[carry_count:], strict=True)
        ]
        return [counter + (-1 if reverse else 1), *results[:carry_count], *stacked]

    flat = [x for group in groups for x in group]
    return _bind_loop(repeat, step, flat, count=length)[1:]


def _with_plain_loops(condition: Graph) -> Graph:
    """The first test joins the graph around the loop, where `plain_loop` will not come by again."""
    inlined = simplify(condition)
    has_loop = any(node.primitive in (scan_p, while_p) for node in inlined.nodes)
    return simplify(inlined, plain_loop) if has_loop else condition


def _while(operands: list[Tensor], condition: Graph, body: Graph, const_count: int) -> list[Tensor]:
    """The body also tests the condition for its next run, so that the two fuse."""

    def test(graph: Graph, *values: Tensor) -> Tensor:
        return convert(graph.apply(values)[0], dtypes.INT32)

    def step(*flat: Tensor) -> list[Tensor]:
        carry = body.apply([*flat[:const_count], *flat[const_count + 1 :]])
        return [test(condition, *flat[:const_count], *carry), *carry]

    flat = [*operands[:const_count], test(_with_plain_loops(condition), *operands), *operands[const_count:]]
    return _bind_loop(repeat_while, step, flat)[1:]


def prune(graph: Graph, simplify_inner: Prepare) -> Graph:
    """Simplify the subgraphs, and drop the results, carries and operands of theirs that nothing needs."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs) and not node.has_effects:
            continue
        wanted = {number for number, value in enumerate(node.outputs) if value in needed}
        if node.primitive is cond_p:
            node = _prune_branches(node, sorted(wanted), simplify_inner)
        elif node.primitive in (repeat, repeat_while):
            # A loop that is there for its effects alone keeps its counter, since every node needs a result.
            keeps_first = node.primitive is repeat_while or not wanted
            node = _prune_loop(node, wanted | ({0} if keeps_first else set()), simplify_inner)
        needed.update(node.inputs)
        kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))


def _pick(values: Sequence[Value], numbers: Sequence[int]) -> tuple[Value, ...]:
    return tuple(values[number] for number in numbers)


def _used_inputs(graph: Graph) -> set[int]:
    return {number for number, is_read in enumerate(read_inputs(graph)) if is_read}


def _prune_branches(node: Node, wanted: list[int], simplify_inner: Prepare) -> Node:
    branches = [simplify_inner(replace(b, outputs=_pick(b.outputs, wanted))) for b in node.params["branches"]]
    outputs = _pick(node.outputs, wanted)
    if not outputs:
        token = Node(empty, (), (Value(TOKEN, "token"),), {"type": TOKEN})
        branches = [Graph(branch.inputs, (*branch.nodes, token), token.outputs) for branch in branches]
        outputs = (Value(TOKEN, "token"),)
    used = sorted(set().union(*map(_used_inputs, branches)))
    params = {"branches": tuple(replace(branch, inputs=_pick(branch.inputs, used)) for branch in branches)}
    inputs = (node.inputs[0], *_pick(node.inputs[1:], used))
    return replace(node, inputs=inputs, outputs=outputs, params=params)


def _prune_loop(node: Node, wanted: set[int], simplify_inner: Prepare) -> Node:
    body: Graph = node.params["body"]
    first = len(node.inputs) - len(node.outputs)
    # A carry is needed if a needed one is computed from it, so grow the set until it stands still.
    while True:
        carried = sorted(wanted)
        live = remove_dead_nodes(replace(body, outputs=_pick(body.outputs, carried)))
        wanted = wanted | {number - first for number in _used_inputs(live) if number >= first}
        if len(wanted) == len(carried):
            break
    live = simplify_inner(live)
    kept = sorted(number for number in _used_inputs(live) if number < first) + [first + n for n in carried]
    params = {**node.params, "body": replace(live, inputs=_pick(live.inputs, kept))}
    return replace(node, inputs=_pick(node.inputs, kept), outputs=_pick(node.outputs, carried), params=params)


def prepare_subgraphs(
    node: Node, operands: list[Tensor], prepare: Prepare, hoist: Rewrite
) -> Sequence[Tensor] | Tensor | None:
    """Apply `prepare` to the node's subgraphs, and give each carry memory that the loop may overwrite."""
    if node.primitive is cond_p:
        return _prepare_branches(operands, node.params["branches"], prepare)
    if node.primitive in (repeat, repeat_while):
        first = len(operands) - len(node.outputs)
        owned = [*operands[:first], *map(copy, operands[first:])]
        body = with_reads_before_updates(prepare(node.params["body"]), len(node.outputs))
        legal = replace(node, params={**node.params, "body": body})
        return hoist(legal, owned) or legal.apply(owned)
    return None


def _prepare_branches(operands: list[Tensor], branches: Sequence[Graph], prepare: Prepare) -> list[Tensor]:
    """An array that every branch hands on, whole or updated in part, stays where it is."""
    heirs: dict[int, int] = {}
    for number, found in enumerate(zip(*map(trails, branches), strict=True)):
        origin, *others = {trail.origin if trail else None for trail in found}
        if origin is not None and not others:
            heirs.setdefault(origin, number)
    if not heirs:
        return cond_p.bind(operands, {"branches": tuple(map(prepare, branches))})
    index, *given = operands
    borrowed = [number for number in range(len(given)) if number not in heirs]
    order = list(dict.fromkeys([*heirs.values(), *range(len(branches[0].outputs))]))
    sorted_branches = (
        Graph(_pick(b.inputs, [*borrowed, *heirs]), b.nodes, _pick(b.outputs, order)) for b in branches
    )
    legal = tuple(with_reads_before_updates(prepare(branch), len(heirs)) for branch in sorted_branches)
    owned = [index, *(given[number] for number in borrowed), *(copy(given[number]) for number in heirs)]
    results = cond_in_place.bind(owned, {"branches": legal, "carried": len(heirs)})
    return [results[place] for place in views.inverse_order(order)]
