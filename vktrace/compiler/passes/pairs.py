"""Gathers work on all pairs of two sets into `all_pairs` nodes, inside which no value is stored.

Each such node has its own copy of the formulas that it needs, so one with several readers is computed again.

The formulas end at *totals*: reductions over a whole set, and products with a few vectors. Totals that do not
wait for each other share a kernel, even along different axes, as those of a gradient do.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.passes.pair_values import MAX_SOURCES, MAX_TERMS, PairValues, depth_of
from vktrace.compiler.primitives import all_pairs, is_formula
from vktrace.core import dtypes
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes
from vktrace.ops.elementwise import Elementwise, convert_p
from vktrace.ops.matmul import matmul_p
from vktrace.ops.reductions import Reduction, reduce_max, reduce_min
from vktrace.ops.view_family import View

# The most totals that one kernel keeps.
MAX_TOTALS = 4


def has_pairs(graph: Graph, model: DeviceModel) -> bool:
    """Whether some pairs have a fold over their coordinates, or a function that is costly."""
    found = PairValues(graph, model).found.values()
    return any(each.pairs and (each.folds or each.is_inexact) for each in found)


def gather_pairs(graph: Graph, model: DeviceModel) -> Graph:
    values, stored = _settled(graph, PairValues(graph, model))
    levels = _levels(graph, values.totals)
    deep = [[node] for node in graph.nodes if stored.intersection(node.outputs) and _is_deep(node, values)]
    kernels = [*_sharing_work(values, levels), *deep]
    if not kernels:
        return graph
    replaced = {end: kernel for kernel in kernels for end in kernel}
    # A kernel's totals are of one level, and come after all else of it. That gives each its operands in time.
    totals, nodes = set(values.totals), []
    for node in sorted(graph.nodes, key=lambda node: (levels[node], node in totals)):
        if node not in replaced:
            nodes.append(node)
        elif node is replaced[node][0]:
            nodes.append(_all_pairs(replaced[node], graph, values, is_total=node in totals))
    return remove_dead_nodes(replace(graph, nodes=tuple(nodes)))


def cheaper_than_loading(graph: Graph, model: DeviceModel) -> set[Value]:
    """The values for all pairs that totals compute in less time than reading them from memory would take."""
    values = PairValues(graph, model)
    if not values.totals:
        return set()
    values, _ = _settled(graph, values)
    operands = (values.found[x] for total in values.totals for x in total.inputs if x in values.found)
    computed = {node.outputs[0] for operand in operands for node, _ in operand.terms}
    return {
        value
        for value in filter(values.is_pairwise, computed)
        if values.cost(value) * model.bytes_per_pair_addition <= value.type.dtype.itemsize
    }


def _levels(graph: Graph, totals: Collection[Node]) -> dict[Node, int]:
    """How many totals, one after the other, each node must wait for."""
    levels, ready, last_effect = {}, dict.fromkeys(graph.inputs, 0), 0
    for node in graph.nodes:
        level = max((ready[value] for value in node.inputs), default=0)
        if node.has_effects:
            level = last_effect = max(level, last_effect)
        levels[node] = level
        ready.update(dict.fromkeys(node.outputs, level + (node in totals)))
    return levels


def _settled(graph: Graph, values: PairValues) -> tuple[PairValues, set[Value]]:
    """The values for all pairs that remain, and those that are stored in their place.

    Once a value is stored, a product that reads it may begin pairs of its own. So each fold is weighed in the
    round in which it first appears.
    """
    stored: set[Value] = set()
    weighed: set[Value] = set()
    while more := _stored_values(graph, values) - weighed:
        stored |= more
        weighed |= {fold.outputs[0] for found in values.found.values() for fold in found.folds}
        values = PairValues(graph, values.model, stored)
    return values, stored


def _stored_values(graph: Graph, values: PairValues) -> set[Value]:
    """The folds that other kernels need anyway, or that cost more to repeat than to load."""
    found, totals, model = values.found, set(values.totals), values.model
    needed = set(graph.outputs)
    for node in (node for node in graph.nodes if node not in totals):
        inside = found.get(node.outputs[0]) if node.outputs else None
        needed.update(x for x in node.inputs if inside is None or x in inside.sources)
    stored = {fold.outputs[0] for value in needed & found.keys() for fold in found[value].folds}

    levels, passes = _levels(graph, totals), defaultdict(set)
    for total in totals:
        for fold in (fold for value in total.inputs if value in found for fold in found[value].folds):
            passes[fold].add(levels[total])
    for fold, own in passes.items():
        repeated = values.cost(fold.outputs[0]) * (len(own) - 1) * model.bytes_per_pair_addition
        if repeated > fold.outputs[0].type.dtype.itemsize * (len(own) + 1):
            stored.add(fold.outputs[0])
    return stored | _inexact_candidates(graph, values)


def _inexact_candidates(graph: Graph, values: PairValues) -> set[Value]:
    """A value may be compared with its own extreme, and two kernels need not round a function alike."""
    origins: dict[Value, Value] = {}
    compared: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.primitive, View) or node.primitive is convert_p:
            origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
        elif isinstance(node.primitive, Elementwise) and node.outputs[0].type.dtype == dtypes.BOOL:
            compared.update(origins.get(value, value) for value in node.inputs)
    extremes = (node.inputs[0] for node in graph.nodes if node.primitive in (reduce_max, reduce_min))
    candidates = {origins.get(value, value) for value in extremes} & compared & values.found.keys()
    inexact = {value for value in candidates if values.found[value].is_inexact}
    return inexact | {fold.outputs[0] for value in inexact for fold in values.found[value].folds}


def _is_deep(node: Node, values: PairValues) -> bool:
    """Whether a stored fold loads so much for each result that neighbouring pairs should share it."""
    is_fold = isinstance(node.primitive, Reduction) or node.primitive is matmul_p
    if not is_fold or not any(map(values.is_pairwise, node.inputs)):
        return False
    model, shape = values.model, node.outputs[0].type.shape
    is_wide = shape[-1] > model.largest_bundle
    return depth_of(node) > (model.deepest_serial_product if is_wide else model.longest_short_axis)


def _sharing_work(values: PairValues, levels: Mapping[Node, int]) -> list[list[Node]]:
    """The totals, in sets that have some of their formulas in common."""

    def terms(nodes: Sequence[Node]) -> set[Node]:
        parts = (values.found[x] for node in nodes for x in node.inputs if x in values.found)
        return {term for part in parts for term, _ in part.terms}

    def fits(nodes: Sequence[Node]) -> bool:
        sources = frozenset().union(*map(values.sources_of, nodes))
        return len(nodes) <= MAX_TOTALS and len(sources) <= 2 * MAX_SOURCES and len(terms(nodes)) <= MAX_TERMS

    kernels: dict[int, list[list[Node]]] = defaultdict(list)
    for total in values.totals:
        own, others = terms([total]), kernels[levels[total]]
        if partners := [nodes for nodes in others if own & terms(nodes) and fits([*nodes, total])]:
            partners[-1].append(total)
        else:
            others.append([total])
    return [nodes for level in kernels.values() for nodes in level]


def _all_pairs(ends: Sequence[Node], graph: Graph, values: PairValues, is_total: bool) -> Node:
    sources = frozenset().union(*map(values.sources_of, ends))
    outputs = tuple(end.outputs[0] for end in ends)
    needed, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        # Constants and positions belong in the kernel's text.
        is_free = not node.inputs and is_formula(node)
        if not needed.isdisjoint(node.outputs) and (is_free or sources.isdisjoint(node.outputs)):
            needed.update(node.inputs)
            needed.remove(node.outputs[0])
            nodes.append(node)
    inputs = tuple(dict.fromkeys(x for node in reversed(nodes) for x in node.inputs if x in needed))
    params = {"body": Graph(inputs, tuple(reversed(nodes)), outputs), "is_total": is_total}
    return Node(all_pairs, inputs, outputs, params, ends[0].source)
