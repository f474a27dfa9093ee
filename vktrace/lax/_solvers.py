"""Solvers that the user writes, whose derivatives follow from the equation that they solve."""

from collections.abc import Callable, Sequence
from typing import Any

from vktrace.core import dtypes, tree
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Traced
from vktrace.core.tracing import trace_tree
from vktrace.lax._control_flow import check_callable
from vktrace.ops.promotion import cast, strong
from vktrace.transforms.forward import split_aux
from vktrace.transforms.implicit import linear_solve_p, root_p
from vktrace.transforms.jacobians import linearize
from vktrace.transforms.subgraphs import over_shared_constants, types_of
from vktrace.transforms.transposition import linear_transpose

Function = Callable[..., Any]


class _Problem:
    """Traces the functions of one call, all of which return something like the argument `name`."""

    def __init__(self, operation: str, name: str, given: Any) -> None:
        leaves, self._structure = tree.flatten_tensors(given)
        self._operation, self._name, self._leaves = operation, name, list(map(strong, leaves))
        for x in leaves:
            if x.dtype not in dtypes.DIFFERENTIABLE:
                raise DTypeError(f"{operation} needs floating-point numbers in `{name}`, but got {x.type}.")
        self._traces: dict[str, tuple[Traced, tree.Structure]] = {}

    def _checked(self, role: str, result: Any) -> Any:
        leaves, structure = tree.flatten_tensors(result)
        complaint = f"{self._operation}'s `{role}` must return something like `{self._name}`"
        if structure != self._structure:
            raise ArgumentError(f"{complaint}, {self._structure}, but returns {structure}.")
        pairs = list(zip(leaves, self._leaves, strict=True))
        for x, model in pairs:
            is_weaker = (
                x.weak_type
                and dtypes.promote(frozenset({(x.dtype, True), (model.dtype, False)}))[0] == model.dtype
            )
            if x.shape != model.shape or not (x.dtype == model.dtype or is_weaker):
                error = ShapeError if x.shape != model.shape else DTypeError
                raise error(f"{complaint}, {model.type}, but returns {x.type}.")
        return structure.unflatten(cast(x, model.dtype) for x, model in pairs)

    def trace(self, role: str, function: Function, has_aux: bool = False, arity: int = 1) -> None:
        def checked(*args: Any) -> Any:
            result = function(*args)
            if not has_aux:
                return self._checked(role, result)
            split_aux(tree.flatten(result)[1], has_aux)
            return self._checked(role, result[0]), result[1]

        self._traces[role] = trace_tree(checked, [self._structure.unflatten(types_of(self._leaves))] * arity)

    def bind(self, primitive: Primitive, **aliases: str) -> Any:
        graphs, consts = over_shared_constants([traced for traced, _ in self._traces.values()])
        params = dict(zip(self._traces, graphs, strict=True))
        params |= {alias: params[role] for alias, role in aliases.items()}
        results: Sequence[Tensor] = primitive.bind(
            [*consts, *self._leaves], {"const_count": len(consts), **params}
        )
        return self._traces["solve"][1].unflatten(results)


def custom_linear_solve(
    matvec: Function,
    b: Any,
    solve: Function,
    transpose_solve: Function | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, whose derivatives come from `matvec(x) = b` and never look inside the solver.

    So the solver may be a `while_loop`. Reverse mode needs `transpose_solve(vecmat, b)`, unless the linear
    `matvec` is `symmetric`. With `has_aux`, solvers return `(x, aux)`, and `aux` has no derivative.

    >>> def divide(a):
    ...     return lax.custom_linear_solve(lambda x: a * x, 8.0, lambda f, b: b / f(1.0), symmetric=True)
    >>> float(vktrace.grad(divide)(2.0))
    -2.0
    """
    check_callable("custom_linear_solve", matvec, solve, transpose_solve or solve)
    problem, aliases = _Problem("custom_linear_solve", "b", b), {}
    problem.trace("matvec", matvec)
    problem.trace("solve", lambda b: solve(matvec, b), has_aux)

    def vecmat(y: Any) -> Any:
        return linear_transpose(matvec, b)(y)[0]

    if symmetric:
        aliases["vecmat"] = "matvec"
    elif transpose_solve is not None:
        problem.trace("vecmat", vecmat)
    if transpose_solve is not None:
        problem.trace(
            "transpose_solve", lambda b: transpose_solve(matvec if symmetric else vecmat, b), has_aux
        )
    elif symmetric:
        aliases["transpose_solve"] = "solve"
    return problem.bind(linear_solve_p, **aliases)


def custom_root(
    f: Function, initial_guess: Any, solve: Function, tangent_solve: Function, has_aux: bool = False
) -> Any:
    """`solve(f, initial_guess)`, whose derivatives come from `f(x) = 0` and never look inside the solver.

    `tangent_solve(g, y)` solves `g(x) = y` for a linear `g`. With `has_aux`, `solve` returns `(x, aux)`, and
    `aux` has no derivative.

    >>> def square_root(a):
    ...     def newton(f, x):
    ...         return lax.while_loop(lambda x: abs(f(x)) > 1e-5, lambda x: x - f(x) / (2 * x), x)
    ...     return lax.custom_root(lambda x: x * x - a, 1.0, newton, lambda g, y: y / g(1.0))
    >>> print(f"{vktrace.grad(square_root)(4.0):.4f}")
    0.2500
    """
    check_callable("custom_root", f, solve, tangent_solve)
    problem = _Problem("custom_root", "initial_guess", initial_guess)
    problem.trace("f", f)
    problem.trace("solve", lambda guess: solve(f, guess), has_aux)
    problem.trace("tangent_solve", lambda x, y: tangent_solve(linearize(f, x)[1], y), arity=2)
    return problem.bind(root_p)
