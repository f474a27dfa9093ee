"""`linear_transpose`, and the proof that a function is linear, without which its answer would be wrong."""

from collections.abc import Callable
from typing import Any

from vktrace.core import dtypes, tree
from vktrace.core.errors import ArgumentError, DTypeError
from vktrace.core.graph import Graph, Node, remove_dead_nodes, without_effects
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.tracing import trace, trace_tree
from vktrace.ops.views import or_zeros, zeros
from vktrace.transforms.branches import cond_p
from vktrace.transforms.calls import checkpoint_p, custom_jvp_p, custom_vjp_p
from vktrace.transforms.forward import jvp_node
from vktrace.transforms.linear_map import LinearMap, Signature
from vktrace.transforms.loops import scan_p
from vktrace.transforms.reverse import vjp_graph
from vktrace.transforms.subgraphs import Flags, chosen, either, fixed_point, split, spread


def _has_constant_slope(node: Node, flags: Flags) -> bool:
    """Whether every result has a derivative, and it does not read the flagged operands."""
    types = [value.type for value in node.inputs]

    def slopes(*inputs: Tensor) -> list[Tensor]:
        operands, tangents = split(inputs, len(types))
        return [slope for slope in jvp_node(node, operands, spread(tangents, flags))[1] if slope is not None]

    graph = remove_dead_nodes(trace(slopes, [*types, *chosen(types, flags)]).graph)
    read = {value for step in graph.nodes for value in step.inputs}
    is_flat = read.isdisjoint(chosen(graph.inputs[: len(types)], flags))
    return is_flat and len(graph.outputs) == len(node.outputs)


def _linear_results(node: Node, flags: Flags) -> list[bool]:
    params = node.params
    if node.primitive is cond_p:
        return either(*(_linear_outputs(branch, flags[1:]) for branch in params["branches"]))
    if node.primitive is scan_p:
        consts, carry, xs = split(flags, params["const_count"], params["carry_count"])
        count = len(carry)
        carry = fixed_point(carry, lambda own: _linear_outputs(params["body"], consts + own + xs)[:count])
        return carry + _linear_outputs(params["body"], consts + carry + xs)[count:]
    if node.primitive in (checkpoint_p, custom_jvp_p, custom_vjp_p):
        return _linear_outputs(params["body"], flags)
    if not _has_constant_slope(node, flags):
        raise ArgumentError(
            f"linear_transpose needs a linear function, but `{node.primitive.name}` is not linear here.",
            "use `vjp` to transpose the derivative at a point.",
        )
    return [True] * len(node.outputs)


def _linear_outputs(graph: Graph, flags: Flags) -> list[bool]:
    """Which outputs depend on the flagged inputs. Raises unless they do so linearly."""
    varying = set(chosen(graph.inputs, flags))
    for node in remove_dead_nodes(without_effects(graph)).nodes:
        if not varying.isdisjoint(node.inputs):
            with attributed_to(node.source):
                results = _linear_results(node, [value in varying for value in node.inputs])
            varying.update(chosen(node.outputs, results))
    return [value in varying for value in graph.outputs]


def linear_transpose(fun: Callable[..., Any], *primals: Any) -> Callable[[Any], tuple[Any, ...]]:
    """The transpose of the linear function `fun`. Only the shapes and dtypes of `primals` matter.

    As in JAX, a constant that `fun` adds has no part in the transpose.

    >>> (spread,) = vktrace.linear_transpose(jnp.sum, jnp.zeros(2))(3.0)
    >>> spread.tolist()
    [3.0, 3.0]
    """
    leaves, structure = tree.flatten(primals)
    origin = [zeros(type_of(leaf)) for leaf in leaves]
    if not all(x.dtype in dtypes.FLOATS for x in origin):
        raise DTypeError(f"linear_transpose needs floating-point arguments, not {[x.type for x in origin]}.")
    (graph, captured), results = trace_tree(fun, structure.unflatten(origin))  # type: ignore[arg-type]
    graph = remove_dead_nodes(without_effects(graph))
    active = [False] * len(captured) + [True] * len(origin)
    _linear_outputs(graph, active)
    # A linear function is its own derivative, at any point.
    values, pullback = vjp_graph(graph, [*captured, *origin], active)
    arguments = tree.flatten((results.unflatten(values),))[1]
    return LinearMap(
        Signature("cotangent", tuple(x.type for x in values), arguments, structure),
        lambda cotangents: or_zeros(pullback(cotangents)[len(captured) :], origin),
    )
