"""Primitives that solve an equation, and are differentiated by that equation instead of by their solver.

All graphs of one take the same `const_count` constants first. The other operands have the solution's types.
`solve` returns the solution, and then any auxiliary results, which have no derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.graph import Graph, without_effects
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops.views import or_zeros, with_batch_axis
from vktrace.transforms.derived import batched_subgraph
from vktrace.transforms.forward import Tangent, jvp_graph
from vktrace.transforms.linearity import Demand
from vktrace.transforms.pruning import pruned
from vktrace.transforms.reverse import transpose_linear, vjp_graph
from vktrace.transforms.subgraphs import Flags, check_types, present, split

_TANGENT_SOLVE = Demand(
    "Reverse mode through custom_root needs a tangent_solve that is linear in its second argument",
    "wrap an iterative solver in `lax.custom_linear_solve`.",
    trusts_vjp_rules=True,
)


def _result_types(
    operands: Sequence[ArrayType], const_count: int, solvers: Sequence[Graph], equations: Sequence[Graph]
) -> Sequence[ArrayType]:
    unknowns = operands[const_count:]
    for graph in (*solvers, *equations):
        check_types("A solver", operands, graph.input_types)
        returned = graph.output_types[: len(unknowns) if graph in solvers else None]
        check_types("A solver's result", returned, unknowns)
    return solvers[0].output_types


def _solve(*operands: Tensor, solve: Graph, **params: Any) -> list[Tensor]:
    return solve.apply(operands)


def _drift(
    equation: Graph, consts: Sequence[Tensor], x: Sequence[Tensor], tangents: Sequence[Tangent]
) -> Any:
    """How the equation's value at a fixed `x` moves with its constants."""
    return jvp_graph(without_effects(equation), [*consts, *x], [*tangents, *[None] * len(x)])[1]


def _minus(x: Tangent, y: Tangent) -> Tangent:
    return x if y is None else ew.negative(y) if x is None else ew.subtract(x, y)


def _padded(tangents: Sequence[Tangent], count: int) -> list[Tangent]:
    return [*tangents, *[None] * (count - len(tangents))]


def _batch_rule(primitive: Callable[[], Primitive]) -> Callable[..., Any]:
    """A batch of equations is one equation, in which every unknown has the leading axis."""

    def rule(operands: Sequence[Tensor], mapped: Flags, size: int, const_count: int, **graphs: Graph) -> Any:
        def for_all(graph: Graph) -> Graph:
            flags = [*mapped[:const_count], *[True] * (len(graph.inputs) - const_count)]
            return batched_subgraph(graph, flags, [True] * len(graph.outputs), size)

        unknowns = with_batch_axis(operands[const_count:], mapped[const_count:], size)
        params = {"const_count": const_count, **{name: for_all(graph) for name, graph in graphs.items()}}
        results = primitive().bind([*operands[:const_count], *unknowns], params)
        return results, [True] * len(results)

    return rule


def _linear_solve_type(
    *operands: ArrayType,
    const_count: int,
    matvec: Graph,
    solve: Graph,
    vecmat: Graph | None = None,
    transpose_solve: Graph | None = None,
) -> Sequence[ArrayType]:
    if vecmat is None or transpose_solve is None:
        return _result_types(operands, const_count, [solve], [matvec])
    return _result_types(operands, const_count, [solve, transpose_solve], [matvec, vecmat])


def _solution(consts: Sequence[Tensor], b: Sequence[Tensor], **graphs: Graph) -> list[Tensor]:
    """A linear solve without its auxiliary results."""
    bare = {name: pruned(x, [n < len(b) for n in range(len(x.outputs))]) for name, x in graphs.items()}
    return linear_solve_p.bind([*consts, *b], {"const_count": len(consts), **bare})


def _linear_solve_jvp(
    operands: Sequence[Tensor], tangents: Sequence[Tangent], const_count: int, **graphs: Graph
) -> Any:
    """From A x = b follows A dx = db - dA x."""
    results = linear_solve_p.bind(operands, {"const_count": const_count, **graphs})
    consts, b = split(operands, const_count)
    drift: list[Tangent] = [None] * len(b)
    if any(present(tangents[:const_count])):
        drift = _drift(graphs["matvec"], consts, results[: len(b)], tangents[:const_count])
    change = list(map(_minus, tangents[const_count:], drift))
    slopes = _solution(consts, or_zeros(change, b), **graphs) if any(present(change)) else []
    return results, _padded(slopes, len(results))


def _linear_solve_vjp(operands: Sequence[Tensor], active: Flags, const_count: int, **graphs: Graph) -> Any:
    results = linear_solve_p.bind(operands, {"const_count": const_count, **graphs})
    consts, b = split(operands, const_count)

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        if not any(present(cotangents[: len(b)])):
            return [None] * len(operands)
        if not graphs.keys() >= {"vecmat", "transpose_solve"}:
            raise ArgumentError(
                "Reverse mode through custom_linear_solve needs to solve the transposed system.",
                "pass `transpose_solve`, or `symmetric=True`.",
            )
        swaps = {
            "matvec": "vecmat",
            "vecmat": "matvec",
            "solve": "transpose_solve",
            "transpose_solve": "solve",
        }
        transposed = {name: graphs[other] for name, other in swaps.items()}
        adjoint = _solution(consts, or_zeros(cotangents[: len(b)], b), **transposed)
        shares: Sequence[Tangent] = [None] * const_count
        if any(active[:const_count]):
            flags = [*active[:const_count], *[False] * len(b)]
            pull = vjp_graph(without_effects(graphs["matvec"]), [*consts, *results[: len(b)]], flags)[1]
            shares = pull([_minus(None, x) if x.dtype in dtypes.DIFFERENTIABLE else None for x in adjoint])
        return [*shares[:const_count], *adjoint]

    return results, pullback


# (consts, b) -> (x, aux), where matvec(x) = b. Reverse mode needs `vecmat`, the transpose, and its solver.
linear_solve_p: Primitive = Primitive(
    "linear_solve",
    infer=_linear_solve_type,
    expand=_solve,
    joint_jvp=_linear_solve_jvp,
    joint_vjp=_linear_solve_vjp,
    joint_batch=_batch_rule(lambda: linear_solve_p),
)


def _root_type(
    *operands: ArrayType, const_count: int, f: Graph, solve: Graph, tangent_solve: Graph
) -> Sequence[ArrayType]:
    check_types("A tangent solver", [*operands, *operands[const_count:]], tangent_solve.input_types)
    check_types("A tangent solver's result", tangent_solve.output_types, operands[const_count:])
    return _result_types(operands, const_count, [solve], [f])


def _root_slopes(
    consts: Sequence[Tensor], x: Sequence[Tensor], tangents: Sequence[Tangent], graphs: dict[str, Graph]
) -> list[Tangent]:
    """The implicit function theorem. The first guess has no part in it."""
    drift = _drift(graphs["f"], consts, x, tangents)
    if not any(present(drift)):
        return [None] * len(x)
    return [_minus(None, y) for y in graphs["tangent_solve"].apply([*consts, *x, *or_zeros(drift, x)])]


def _root_jvp(
    operands: Sequence[Tensor], tangents: Sequence[Tangent], const_count: int, **graphs: Graph
) -> Any:
    results = root_p.bind(operands, {"const_count": const_count, **graphs})
    consts, guess = split(operands, const_count)
    slopes = _root_slopes(consts, results[: len(guess)], tangents[:const_count], graphs)
    return results, _padded(slopes, len(results))


def _root_vjp(operands: Sequence[Tensor], active: Flags, const_count: int, **graphs: Graph) -> Any:
    results = root_p.bind(operands, {"const_count": const_count, **graphs})
    consts, guess = split(operands, const_count)

    def slopes(tangents: list[Tangent]) -> list[Tangent]:
        return _root_slopes(consts, results[: len(guess)], tangents, graphs)

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        shares = transpose_linear(
            slopes, consts, active[:const_count], cotangents[: len(guess)], _TANGENT_SOLVE
        )
        return _padded(shares, len(operands))

    return results, pullback


# (consts, guess) -> (x, aux), where f(x) = 0. `tangent_solve` maps (consts, x, y) to the inverse of
# f's derivative at x, times y.
root_p: Primitive = Primitive(
    "root",
    infer=_root_type,
    expand=_solve,
    joint_jvp=_root_jvp,
    joint_vjp=_root_vjp,
    joint_batch=_batch_rule(lambda: root_p),
)
