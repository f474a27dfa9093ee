"""Removes dead work from inside loops, branches and checkpoints too, to show what a graph really reads."""

from collections.abc import Callable
from dataclasses import replace

from vktrace.core.graph import Graph, Node
from vktrace.transforms.memo import remembered
from vktrace.transforms.subgraphs import Flags, chosen, either, fixed_point, interned, split


@remembered
def pruned(graph: Graph, wanted: Flags) -> Graph:
    """The graph with all of its inputs and effects, but only the `wanted` outputs."""
    outputs = tuple(chosen(graph.outputs, wanted))
    needed, kept = set(outputs), []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs) and not node.has_effects:
            continue
        if rule := _RULES.get(node.primitive.name):
            node = rule(node, [value in needed for value in node.outputs])
        needed.update(node.inputs)
        kept.append(node)
    return Graph(graph.inputs, tuple(reversed(kept)), outputs)


def read_inputs(graph: Graph) -> list[bool]:
    read = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
    return [value in read for value in graph.inputs]


def with_inputs(graph: Graph, kept: Flags) -> Graph:
    return interned(replace(graph, inputs=tuple(chosen(graph.inputs, kept))))


def _narrowed(node: Node, inputs: Flags, outputs: Flags, **params: object) -> Node:
    return replace(
        node,
        inputs=tuple(chosen(node.inputs, inputs)),
        outputs=tuple(chosen(node.outputs, outputs)),
        params={**node.params, **params},
    )


def _cond(node: Node, wanted: Flags) -> Node:
    branches = [pruned(branch, wanted) for branch in node.params["branches"]]
    read = either(*map(read_inputs, branches))
    return _narrowed(node, [True, *read], wanted, branches=tuple(with_inputs(x, read) for x in branches))


def _checkpoint(node: Node, wanted: Flags) -> Node:
    body = pruned(node.params["body"], wanted)
    read = read_inputs(body)
    return _narrowed(node, read, wanted, body=with_inputs(body, read))


def _scan(node: Node, wanted: Flags) -> Node:
    body, counts = node.params["body"], (node.params["const_count"], node.params["carry_count"])
    carry, ys = split(wanted, counts[1])
    carry = fixed_point(carry, lambda own: split(read_inputs(pruned(body, own + ys)), *counts)[1])
    body = pruned(body, carry + ys)
    consts, _, xs = split(read_inputs(body), *counts)
    read = consts + carry + xs
    return _narrowed(
        node, read, carry + ys, body=with_inputs(body, read), const_count=sum(consts), carry_count=sum(carry)
    )


def _while(node: Node, wanted: Flags) -> Node:
    body, first = node.params["body"], node.params["const_count"]
    condition = pruned(node.params["condition"], [True])
    tested = read_inputs(condition)
    carry = fixed_point(either(wanted, tested[first:]), lambda own: read_inputs(pruned(body, own))[first:])
    body = pruned(body, carry)
    consts = either(tested, read_inputs(body))[:first]
    condition, body = (with_inputs(graph, consts + carry) for graph in (condition, body))
    return _narrowed(node, consts + carry, carry, condition=condition, body=body, const_count=sum(consts))


def _linear_solve(node: Node, wanted: Flags) -> Node:
    """Only without its auxiliary results is it linear."""
    count = len(node.inputs) - node.params["const_count"]
    kept = [number < count or flag for number, flag in enumerate(wanted)]
    return _narrowed(
        node, [True] * len(node.inputs), kept, solve=interned(pruned(node.params["solve"], kept))
    )


# A call with a custom rule keeps everything, because the rule may read what the function does not.
_RULES: dict[str, Callable[[Node, Flags], Node]] = {
    "cond": _cond,
    "checkpoint": _checkpoint,
    "linear_solve": _linear_solve,
    "scan": _scan,
    "while": _while,
}
