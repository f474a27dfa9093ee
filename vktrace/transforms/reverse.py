"""Reverse-mode differentiation, derived from the forward rules."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes, tree
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes, without_effects
from vktrace.core.reference import expansion
from vktrace.core.source import attributed_to
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Derivatives
from vktrace.core.tracing import trace, trace_tree
from vktrace.ops import elementwise as ew
from vktrace.ops.views import full, or_zeros, zeros
from vktrace.transforms.attention_pattern import recognise_traced_attention
from vktrace.transforms.dependence import varying_results
from vktrace.transforms.forward import Tangent, jvp_node, split_aux
from vktrace.transforms.linear_map import LinearMap, Signature
from vktrace.transforms.linearity import Demand, transposable

# From the cotangents of some results, at least one of them not None, to those of the operands.
Pullback = Callable[[Sequence[Tangent]], Sequence[Tangent]]


def vjp_graph(
    graph: Graph, primals: Sequence[Tensor], active: Sequence[bool]
) -> tuple[list[Tensor], Pullback]:
    """Bind the graph's nodes. Returns its outputs, and the pullback to the `active` inputs."""
    graph = recognise_traced_attention(graph)
    varying = {value for value, flag in zip(graph.inputs, active, strict=True) if flag}
    tape: list[tuple[Node, Pullback]] = []

    def visit(node: Node, operands: list[Tensor]) -> list[Tensor]:
        flags = [value in varying for value in node.inputs]
        if not (any(flags) and any(reached := varying_results(node, flags))):
            return node.apply(operands)
        results, pullback = _vjp_node(node, operands, flags)
        varying.update(itertools.compress(node.outputs, reached))
        tape.append((node, pullback))
        return results

    def sweep_backwards(cotangents: Sequence[Tangent]) -> list[Tangent]:
        totals: dict[Value, Tensor] = {}

        def collect(values: Sequence[Value], shares: Sequence[Tangent]) -> None:
            for value, share in zip(values, shares, strict=True):
                if share is not None and value in varying:
                    totals[value] = ew.add(totals[value], share) if value in totals else share

        collect(graph.outputs, cotangents)
        for node, pullback in reversed(tape):
            incoming = [totals.pop(value, None) for value in node.outputs]
            if any(cotangent is not None for cotangent in incoming):
                with attributed_to(node.source):
                    collect(node.inputs, pullback(incoming))
        return [totals.get(value) for value in graph.inputs]

    return graph.interpret(primals, visit), sweep_backwards


def _vjp_node(node: Node, operands: list[Tensor], active: list[bool]) -> tuple[list[Tensor], Pullback]:
    primitive, params = node.primitive, node.params
    own = primitive.joint_vjp(operands, active, **params) if primitive.joint_vjp else NotImplemented
    if own is not NotImplemented:
        return own
    if primitive.differentiates_expansion:
        return vjp_graph(expansion(node), operands, active)
    results = node.apply(operands)
    if primitive.transpose is None or (primitive.is_linear and not primitive.is_linear(**params)):
        linear = functools.partial(jvp_node, node, operands)
        return results, lambda cotangents: transpose_linear(
            lambda t: linear(t)[1], operands, active, cotangents
        )
    rules = [*primitive.transpose, *[None] * (len(operands) - len(primitive.transpose))]

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        return [
            rule(cotangents[0], results[0], *operands, **params) if flag and rule else None
            for rule, flag in zip(rules, active, strict=True)
        ]

    return results, pullback


def transpose_linear(
    linear: Callable[[list[Tangent]], Sequence[Tangent]],
    operands: Sequence[Tensor],
    active: Sequence[bool],
    cotangents: Sequence[Tangent],
    demand: Demand | None = None,
) -> list[Tangent]:
    """Apply the transpose of `linear`, a function of the tangents of the active operands.

    A linear function is its own derivative, so its transpose is its pullback at any point; zero will do.
    A user's function comes with the `demand` that it be linear, which is checked.
    """
    kept: list[Tangent] = []

    def flat(*tangents: Tensor) -> list[Tensor]:
        results = linear([tangent if flag else None for tangent, flag in zip(tangents, active, strict=True)])
        pairs = [
            pair
            for pair in zip(results, cotangents, strict=True)
            if pair[0] is not None and pair[1] is not None
        ]
        kept.extend(cotangent for _, cotangent in pairs)
        return [result for result, _ in pairs if result is not None]

    graph, captured = trace(flat, [operand.type for operand in operands])
    origin = [*captured, *(zeros(operand.type) for operand in operands)]
    flags = [False] * len(captured) + list(active)
    graph = transposable(graph, flags, demand) if demand else remove_dead_nodes(without_effects(graph))
    _, pullback = vjp_graph(graph, origin, flags)
    return list(pullback(kept)[len(captured) :])


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from a cotangent of that result to one for each primal.

    >>> value, pullback = vktrace.vjp(jnp.sin, 0.0)
    >>> (slope,) = pullback(1.0)
    """
    leaves, structure = tree.flatten_tensors(primals)
    point: Any = structure.unflatten(leaves)
    (graph, captured), result_structure = trace_tree(fun, point, known=True, derivatives=Derivatives.START)
    active = [False] * len(captured) + [leaf.dtype in dtypes.DIFFERENTIABLE for leaf in leaves]
    outputs, pullback = vjp_graph(remove_dead_nodes(graph), [*captured, *leaves], active)
    value_structure, aux_structure = split_aux(result_structure, has_aux)
    values, aux = outputs[: value_structure.num_leaves], outputs[value_structure.num_leaves :]

    def pull_back(cotangents: list[Tangent]) -> list[Tensor]:
        return or_zeros(pullback(cotangents + [None] * len(aux))[len(captured) :], leaves)

    arguments = tree.flatten((value_structure.unflatten(values),))[1]
    signature = Signature("cotangent", tuple(x.type for x in values), arguments, structure)
    pair = value_structure.unflatten(values), LinearMap(signature, pull_back)
    return pair if aux_structure is None else (*pair, aux_structure.unflatten(aux))


def partially_applied(
    fun: Callable[..., Any], argnums: int | Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`fun` as a function of the arguments in `argnums` alone, and those arguments."""
    numbers = [int(argnums)] if isinstance(argnums, int | np.integer) else list(argnums)
    if not all(-len(args) <= n < len(args) for n in numbers) or len({n % len(args) for n in numbers}) < len(
        numbers
    ):
        raise ArgumentError(
            f"argnums={argnums} must name distinct ones of the {len(args)} positional arguments."
        )

    def partial(*chosen: Any) -> Any:
        complete = list(args)
        for number, argument in zip(numbers, chosen, strict=True):
            complete[number] = argument
        return fun(*complete, **kwargs)

    return partial, [args[number] for number in numbers]


def check_holomorphic(operation: str, role: str, leaves: Sequence[Tensor], holomorphic: bool) -> None:
    """One pass gives a whole derivative only if these are real, or else the function is holomorphic."""
    for leaf in leaves:
        if holomorphic and leaf.dtype not in dtypes.COMPLEX:
            raise DTypeError(f"{operation} with holomorphic=True needs complex {role}, but got {leaf.type}.")
        if not holomorphic and leaf.dtype in dtypes.COMPLEX:
            hint = "pass holomorphic=True if the function is, and otherwise use `jvp` or `vjp`."
            raise DTypeError(f"{operation} needs real {role}, but got {leaf.type}.", hint)


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns both `fun`'s scalar result and its gradient. See `grad`."""

    @functools.wraps(fun, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        partial, chosen = partially_applied(fun, argnums, args, kwargs)
        leaves, structure = tree.flatten_tensors(chosen)
        for leaf in leaves:
            if leaf.dtype not in dtypes.DIFFERENTIABLE and not allow_int:
                hint = "pass floats, such as 3.0 for 3, or leave that argument out of `argnums`."
                raise DTypeError(f"grad needs floating-point arguments, but got {leaf.type}.", hint)
        value, pull_back, *aux = vjp(partial, *structure.unflatten(leaves), has_aux=has_aux)
        if not isinstance(value, Tensor):
            hint = "pass has_aux=True to return (loss, anything else)."
            raise ArgumentError(
                f"grad needs a function that returns one scalar, not a {type(value).__name__}.", hint
            )
        if value.shape or value.dtype not in dtypes.DIFFERENTIABLE:
            raise ShapeError(
                f"grad needs a function that returns a floating-point scalar, not {value.type}.",
                "reduce it with `.sum()` or `.mean()`." if value.shape else None,
            )
        check_holomorphic("grad", "arguments", leaves if holomorphic else [], holomorphic)
        check_holomorphic("grad", "results", [value], holomorphic)
        gradients = pull_back(full(value.type, 1))
        gradient = gradients[0] if isinstance(argnums, int | np.integer) else tuple(gradients)
        return (value, aux[0]) if has_aux else value, gradient

    return value_and_gradient


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """A function that returns the gradient of `fun`'s scalar result for the arguments in `argnums`.

    With `has_aux`, `fun` returns `(scalar, aux)` and the result is `(gradient, aux)`. With `allow_int`,
    integer arguments are accepted and their gradients are zeros. For `z = x + iy` the gradient is
    `df/dx - i df/dy`, as in JAX. A complex result needs `holomorphic`.

    >>> vktrace.grad(lambda x: x * x)(3.0)
    Array(6., dtype=float32, weak_type=True)
    """
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @functools.wraps(fun, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
