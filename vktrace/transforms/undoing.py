"""Writes the logs of the updates that `trails.py` finds, and undoes the updates from them."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from vktrace.core.graph import Graph, Node, Value
from vktrace.core.tensor import Tensor
from vktrace.ops import views
from vktrace.ops.indexing import dynamic_slice, gather, scatter, update_slice
from vktrace.transforms.subgraphs import chosen, split, spread, subgraph, types_of
from vktrace.transforms.trails import Edit, Trail, inner_graphs, moving_axes


def run_with_logs(
    graph: Graph, operands: Sequence[Tensor], trails: Sequence[Trail]
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """Bind the graph. Returns its outputs, and the log of each trail."""
    edits: dict[Node, list[Edit]] = defaultdict(list)
    for edit in dict.fromkeys(edit for trail in trails for edit in trail.edits):
        edits[edit.node].append(edit)
    logs: dict[Edit, list[Tensor]] = {}

    def visit(node: Node, operands: list[Tensor]) -> list[Tensor]:
        if node not in edits:
            return node.apply(operands)
        results, own = _bind_with_logs(node, operands, edits[node])
        logs.update(zip(edits[node], own, strict=True))
        return results

    outputs = graph.interpret(operands, visit)
    return outputs, [[x for edit in trail.edits for x in logs[edit]] for trail in trails]


def _bind_with_logs(
    node: Node, operands: list[Tensor], edits: Sequence[Edit]
) -> tuple[list[Tensor], list[list[Tensor]]]:
    if node.primitive is update_slice:
        x, update, *starts = operands
        log = [dynamic_slice(x, *starts, shape=update.shape), *chosen(starts, moving_axes(node))]
        return node.apply(operands), [log]
    if node.primitive is scatter:
        x, _, *indices = operands
        log = [gather(x, *indices), *indices]
        return node.apply(operands), [log]

    def logged(number: int, graph: Graph, inputs: list[Tensor]) -> list[Tensor]:
        """A branch gives zeros for the logs of the others."""
        outputs, logs = run_with_logs(graph, inputs, [edit.inner[number] for edit in edits])
        for edit, log in zip(edits, logs, strict=True):
            for other, trail in enumerate(edit.inner):
                outputs += log if other == number else map(views.zeros, trail.log_types)
        return outputs

    graphs = tuple(
        subgraph(functools.partial(logged, number, graph), graph.input_types)
        for number, graph in enumerate(inner_graphs(node))
    )
    index = operands[:1] if "branches" in node.params else []
    params = {"branches": graphs} if index else {**node.params, "body": graphs[0]}
    counts = [len(edit.log_types) - len(index) for edit in edits]
    results, *logs, _ = split(node.primitive.bind(operands, params), len(node.outputs), *counts)
    return results, [log + index for log in logs]


def undo(trail: Trail, x: Tensor, log: Sequence[Tensor]) -> tuple[Tensor, dict[Value, Tensor]]:
    """The array from which `trail` made `x`, and those results of its edits that are met on the way."""
    versions = {}
    logs = split(log, *(len(edit.log_types) for edit in trail.edits))[:-1]
    for edit, own in reversed(list(zip(trail.edits, logs, strict=True))):
        for view in edit.frame:
            x = view.apply(x)
        versions[edit.result] = x
        x = _undo_edit(edit, x, own)
        for view in reversed(edit.frame):
            x = view.inverse.apply(x)
    return x, versions if trail.is_straight else {}


def _undo_edit(edit: Edit, x: Tensor, log: list[Tensor]) -> Tensor:
    primitive = edit.node.primitive
    if primitive is update_slice:
        starts = spread(log[1:], moving_axes(edit.node))
        return update_slice(x, log[0], *(np.int32(0) if start is None else start for start in starts))
    if primitive is scatter:
        return scatter(x, *log, mode="set")
    if primitive.name == "checkpoint":
        return undo(edit.inner[0], x, log)[0]

    def undo_inner(number: int, array: list[Tensor], *logs: list[Tensor]) -> list[Tensor]:
        return [undo(edit.inner[number], array[0], logs[number])[0]]

    groups = [types_of([x]), *(trail.log_types for trail in edit.inner)]
    graphs = tuple(subgraph(functools.partial(undo_inner, n), *groups) for n in range(len(edit.inner)))
    if primitive.name == "cond":
        return primitive(log[-1], x, *log[:-1], branches=graphs)
    length, reverse = edit.node.params["length"], not edit.node.params["reverse"]
    return primitive(x, *log, body=graphs[0], length=length, reverse=reverse, const_count=0, carry_count=1)
