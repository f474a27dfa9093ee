"""Whole derivatives: Jacobians, Hessians, and the linear map at a point."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes, tree
from vktrace.core.errors import DTypeError
from vktrace.core.graph import Graph, remove_dead_nodes, without_effects
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Derivatives
from vktrace.core.tracing import trace, trace_tree
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.transforms.batching import vmap
from vktrace.transforms.forward import jvp, jvp_graph, split_aux
from vktrace.transforms.linear_map import LinearMap, Signature
from vktrace.transforms.pruning import pruned
from vktrace.transforms.reverse import check_holomorphic, partially_applied, vjp
from vktrace.transforms.subgraphs import chosen, split, spread, types_of

Function = Callable[..., Any]


def _check_floats(operation: str, role: str, leaves: Sequence[Tensor]) -> None:
    for leaf in leaves:
        if leaf.dtype not in dtypes.DIFFERENTIABLE:
            raise DTypeError(f"{operation} needs floating-point {role}, but got {leaf.type}.")


def _spans(leaves: Sequence[Tensor]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate((x.size for x in leaves), initial=0)))


def _basis(leaves: Sequence[Tensor]) -> list[Tensor]:
    """The identity matrix over all elements of the leaves, with each leaf's columns in its own shape."""
    total, blocks = sum(x.size for x in leaves), []
    for x, (start, _) in zip(leaves, _spans(leaves), strict=True):
        ones = views.iota((total, x.size), 0) == views.iota((total, x.size), 1) + start
        blocks.append(views.reshape(ew.convert(ones, x.dtype, x.weak_type), (total, *x.shape)))
    return blocks


def _blocks(stacked: Tensor, axis: int, leaves: Sequence[Tensor]) -> list[Tensor]:
    """Cut an axis that runs over the basis into one block for each leaf."""
    before, behind = stacked.shape[:axis], stacked.shape[axis + 1 :]
    return [
        views.reshape(views.cut_axis(stacked, axis, *span), (*before, *x.shape, *behind))
        for x, span in zip(leaves, _spans(leaves), strict=True)
    ]


def _nested(
    rows: Sequence[Sequence[Tensor]], outer: tree.Structure, inner: tree.Structure, argnums: Any
) -> Any:
    inner = inner.child(0) if isinstance(argnums, int | np.integer) else inner
    return outer.unflatten(inner.unflatten(row) for row in rows)


def jacfwd(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """The Jacobian, column by column: the better choice for few inputs. Its shape is `(*out, *in)`.

    >>> vktrace.jacfwd(jnp.sin)(jnp.zeros(3)).shape
    (3, 3)
    """

    @functools.wraps(fun, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, primals = partially_applied(fun, argnums, args, kwargs)
        leaves, structure = tree.flatten_tensors(tuple(primals))
        _check_floats("jacfwd", "arguments", leaves)
        check_holomorphic("jacfwd", "arguments", leaves, holomorphic)

        def column(*tangents: Tensor) -> Any:
            return jvp(partial, primals, structure.unflatten(tangents), has_aux)[1:]  # type: ignore[arg-type]

        size = sum(x.size for x in leaves)
        columns, *aux = vmap(column, out_axes=(-1, None) if has_aux else -1, axis_size=size)(*_basis(leaves))
        stacks, outer = tree.flatten(columns)
        check_holomorphic("jacfwd", "results", stacks if holomorphic else [], holomorphic)
        result = _nested([_blocks(x, x.ndim - 1, leaves) for x in stacks], outer, structure, argnums)
        return (result, *aux) if has_aux else result

    return jacobian


def jacrev(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """The Jacobian, row by row: the better choice for few outputs. Its shape is `(*out, *in)`."""

    @functools.wraps(fun, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, primals = partially_applied(fun, argnums, args, kwargs)
        leaves, structure = tree.flatten_tensors(tuple(primals))
        _check_floats("jacrev", "arguments", [] if allow_int else leaves)
        value, pull_back, *aux = vjp(partial, *primals, has_aux=has_aux)
        outputs, outer = tree.flatten(value)
        _check_floats("jacrev", "results", outputs)
        check_holomorphic("jacrev", "arguments", leaves if holomorphic else [], holomorphic)
        check_holomorphic("jacrev", "results", outputs, holomorphic)
        rows = vmap(pull_back, axis_size=sum(y.size for y in outputs))(outer.unflatten(_basis(outputs)))
        columns = [_blocks(x, 0, outputs) for x in tree.flatten(rows)[0]]
        by_output = [[column[number] for column in columns] for number in range(len(outputs))]
        result = _nested(by_output, outer, structure, argnums)
        return (result, *aux) if has_aux else result

    return jacobian


def hessian(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """All second derivatives, by forward mode over reverse mode. Its shape is `(*out, *in, *in)`."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


def _specialize(graph: Graph, leading: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Run what depends only on the `leading` inputs now. Returns a function of the other inputs."""
    known = dict(zip(graph.inputs, leading, strict=False))
    later = []
    for node in remove_dead_nodes(graph).nodes:
        if all(value in known for value in node.inputs):
            known.update(zip(node.outputs, node.apply([known[value] for value in node.inputs]), strict=True))
        else:
            later.append(node)
    needed = {*graph.outputs, *(value for node in later for value in node.inputs)}
    kept = {value: x for value, x in known.items() if value in needed}
    rest = Graph((*kept, *graph.inputs[len(leading) :]), tuple(later), graph.outputs)
    return lambda others: rest.apply([*kept.values(), *others])


def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and its `jvp` there as a function of the tangents alone.

    >>> value, slope = vktrace.linearize(jnp.sin, 0.0)
    >>> float(slope(2.0))
    2.0
    """
    leaves, structure = tree.flatten_tensors(primals)
    (graph, captured), result_structure = trace_tree(fun, primals, known=True, derivatives=Derivatives.START)
    value_structure, aux_structure = split_aux(result_structure, has_aux)
    graph, operands, count = remove_dead_nodes(graph), [*captured, *leaves], value_structure.num_leaves
    floats = [x.dtype in dtypes.DIFFERENTIABLE for x in leaves]

    def both(*inputs: Tensor) -> list[Tensor]:
        point, tangents = split(inputs, len(operands))
        outputs, found = jvp_graph(graph, point, spread(tangents, [False] * len(captured) + floats))
        return [*outputs, *views.or_zeros(found[:count], outputs[:count])]

    # The values come from the same graph as the slopes, because a custom rule gives both.
    joint = trace(both, types_of([*operands, *chosen(leaves, floats)]), known=operands).graph
    is_value = [True] * len(graph.outputs) + [False] * count
    linear = _specialize(pruned(without_effects(joint), [not flag for flag in is_value]), operands)
    origin = [views.zeros(x.type) for x in chosen(leaves, floats)]
    values, aux = split(pruned(joint, is_value).apply([*operands, *origin]), count)

    signature = Signature("tangent", tuple(types_of(leaves)), structure, value_structure)
    pair = (
        value_structure.unflatten(values),
        LinearMap(signature, lambda given: linear(chosen(given, floats))),
    )
    return pair if aux_structure is None else (*pair, aux_structure.unflatten(aux))
