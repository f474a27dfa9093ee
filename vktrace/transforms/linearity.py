"""The proof that a graph is linear, without which its transpose would be wrong."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes, without_effects
from vktrace.core.primitive import Primitive, constant
from vktrace.core.reference import expansion
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops.ordering import after
from vktrace.ops.views import broadcast_p, reshape_p
from vktrace.transforms.dependence import loop_flags, varying_results
from vktrace.transforms.forward import jvp_node
from vktrace.transforms.memo import remembered
from vktrace.transforms.pruning import pruned, read_inputs
from vktrace.transforms.subgraphs import Flags, chosen, either, split, spread

# A call that has lost its custom rule. Differentiating it puts its body in its place.
_plain_call = Primitive(
    "plain_call",
    infer=lambda *operands, body: body.output_types,
    expand=lambda *operands, body: body.apply(operands),
)


class Demand(NamedTuple):
    """Why a graph must be linear."""

    complaint: str
    hint: str
    # Whether a `custom_vjp` function is taken at its word, with its backward rule as its transpose.
    trusts_vjp_rules: bool


def transposable(graph: Graph, flags: Flags, demand: Demand) -> Graph:
    """The same function, whose pullback to the flagged inputs is its transpose. Raises unless it is linear.

    Whatever makes a derivative differ from the true one, such as a custom rule, is taken out.
    """
    return _linear(pruned(without_effects(graph), [True] * len(graph.outputs)), flags, demand)[0]


@remembered
def _linear(graph: Graph, flags: Flags, demand: Demand) -> tuple[Graph, list[bool]]:
    """Also says which outputs depend on the flagged inputs."""
    varying, nodes, guards = set(chosen(graph.inputs, flags)), [], _guards(graph) | _finiteness_tests(graph)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs) and guards.isdisjoint(node.outputs):
            with attributed_to(node.source):
                node, results = _linear_node(node, [value in varying for value in node.inputs], demand)
            varying.update(chosen(node.outputs, results))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)), [value in varying for value in graph.outputs]


def _guards(graph: Graph) -> set[Value]:
    """The `stop_gradient`s by which a batched `cond` keeps each example out of the branches of others."""
    stopped = {node.outputs[0]: node.inputs[0] for node in graph.nodes if node.primitive is ew.stop_gradient}
    choices = (node.inputs[1:] for node in graph.nodes if node.primitive is ew.select)
    return {other for own, other in choices if stopped.get(other) is own}


def _finiteness_tests(graph: Graph) -> set[Value]:
    """Tests for NaN and infinity, as in `nan_to_num`. They give one answer for all finite numbers."""
    infinities: set[Value] = set()
    tests: set[Value] = set()
    for node in graph.nodes:
        if node.primitive is constant and not node.outputs[0].type.ndim:
            is_infinite = node.outputs[0].type.dtype in dtypes.INEXACT and np.isinf(
                node.params["value"].to_host()
            )
            infinities.update(node.outputs if is_infinite else ())
        elif node.primitive in (reshape_p, broadcast_p) and node.inputs[0] in infinities:
            infinities.update(node.outputs)
        elif node.primitive in (ew.is_nan, ew.is_finite) or (
            node.primitive is ew.equal and not infinities.isdisjoint(node.inputs)
        ):
            tests.update(node.outputs)
    # `isinf` takes a magnitude first.
    needed = {
        *graph.outputs,
        *(x for node in graph.nodes if tests.isdisjoint(node.outputs) for x in node.inputs),
    }
    return tests | ({node.outputs[0] for node in graph.nodes if node.primitive is ew.absolute} - needed)


def _linear_node(node: Node, flags: Flags, demand: Demand) -> tuple[Node, list[bool]]:
    name, params = node.primitive.name, node.params
    if name == "cond":
        branches, results = zip(*(_linear(x, flags[1:], demand) for x in params["branches"]), strict=True)
        return replace(node, params={"branches": branches}), either(*results)
    if name == "scan":
        first, count = params["const_count"], params["carry_count"]
        inner = loop_flags(flags, first, count, lambda own: _linear(params["body"], own, demand)[1])
        body, outputs = _linear(params["body"], inner, demand)
        return replace(node, params={**params, "body": body}), inner[first : first + count] + outputs[count:]
    if name == "checkpoint":
        body, outputs = _linear(params["body"], flags, demand)
        return replace(node, params={"body": body}), outputs
    if name == "custom_jvp" or (name == "custom_vjp" and not demand.trusts_vjp_rules):
        body, outputs = _linear(pruned(params["body"], [True] * len(node.outputs)), flags, demand)
        return replace(node, primitive=_plain_call, params={"body": body}), outputs
    if name == "associative_scan":  # It may be linear in some of its results, and constant in the others.
        body, outputs = _linear(expansion(node), flags, demand)
        return replace(node, primitive=_plain_call, params={"body": body}), outputs
    if node.primitive is ew.stop_gradient:
        (x,) = node.inputs
        same = {"dtype": x.type.dtype, "weak_type": x.type.weak_type}
        return replace(node, primitive=ew.convert_p, params=same), [True]
    if node.primitive is after or (name == "custom_vjp" and demand.trusts_vjp_rules):
        return node, varying_results(node, flags)
    if name == "scatter" and params["mode"] == "multiply" and not any(flags[1:]):
        return node, [True]  # Its rule reads the array, but only for the factors' tangents.
    types, results = (tuple(value.type for value in group) for group in (node.inputs, node.outputs))
    if name == "while" or not _has_constant_slope(
        node.primitive, types, results, tuple(flags), *params.items()
    ):
        hint = "use `lax.scan`, which can be transposed." if name == "while" else demand.hint
        raise ArgumentError(f"{demand.complaint}, but `{name}` is not linear here.", hint)
    return node, [True] * len(results)


@functools.lru_cache(maxsize=1024)
def _has_constant_slope(
    primitive: Primitive,
    types: tuple[ArrayType, ...],
    results: tuple[ArrayType, ...],
    flags: Flags,
    *params: tuple[str, Any],
) -> bool:
    """Whether every result has a derivative, and it does not read the flagged operands."""
    # A remainder has one slope wherever it has any, but it jumps.
    if primitive is ew.remainder or any(result.dtype not in dtypes.DIFFERENTIABLE for result in results):
        return False
    inputs, outputs = (tuple(Value(x, "") for x in group) for group in (types, results))
    node = Node(primitive, inputs, outputs, dict(params))

    def slopes(*inputs: Tensor) -> list[Tensor]:
        operands, tangents = split(inputs, len(types))
        return [slope for slope in jvp_node(node, operands, spread(tangents, flags))[1] if slope is not None]

    graph = remove_dead_nodes(trace(slopes, [*types, *chosen(types, flags)]).graph)
    is_flat = not any(chosen(read_inputs(graph)[: len(types)], flags))
    return (is_flat and len(graph.outputs) == len(results)) or not any(result.size for result in results)
