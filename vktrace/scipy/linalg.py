"""Solvers that keep their factors, the matrix exponential and block matrices. The rest is in `numpy.linalg`.

SciPy's options `overwrite_*` and `check_finite` are taken, and change nothing.
"""

import functools
import itertools
import math
from typing import Any

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.ops import linalg, views
from vktrace.ops.complex import conj, scaled
from vktrace.ops.linalg.matrices import identity, product
from vktrace.ops.linalg.operands import as_matrices, solve_broadcast
from vktrace.ops.options import check_choice, check_rank, count_of
from vktrace.ops.promotion import ArrayLike, as_index, promote

__all__ = [
    "block_diag", "cho_factor", "cho_solve", "cholesky", "expm", "lu_factor", "lu_solve", "solve",
    "solve_triangular",
]  # fmt: skip

_TRANSPOSITIONS = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}
# For each precision, the degree of Pade's approximant and the largest 1-norm that it serves (Higham, 2005).
_PADE = {dtypes.FLOAT32: (7, 3.925724783138660), dtypes.FLOAT64: (13, 5.371920351148152)}


def _is_vector(a: Tensor, b: Tensor) -> bool:
    return b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape[-1] == a.shape[-1])


def _transposition(operation: str, trans: int | str) -> int:
    check_choice(operation, "trans", trans, _TRANSPOSITIONS)
    return _TRANSPOSITIONS[trans]


@fused("a", "b")
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Tensor:
    """Solves `a @ x = b` for one triangle of `a`. `trans` 1 transposes it, and 2 conjugates it too."""
    (a, b), rounded = as_matrices("solve_triangular", a, b, is_square=True)
    way = _transposition("solve_triangular", trans)
    solver = functools.partial(
        linalg.solve_triangular, lower=lower, transpose=way > 0, conjugate=way == 2, is_unit=unit_diagonal
    )
    return rounded(solve_broadcast("solve_triangular", solver, [a], b, _is_vector(a, b)))


def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Tensor:
    """Cholesky's factor, by default the upper one, from that triangle of `a`."""
    return jnp.linalg.cholesky(a, upper=not lower, symmetrize_input=False)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tensor, bool]:
    """What `cho_solve` takes."""
    return cholesky(a, lower), lower


@fused("factor", "b")
def _cho_solve(factor: ArrayLike, b: ArrayLike, lower: bool) -> Tensor:
    (factor, b), rounded = as_matrices("cho_solve", factor, b, is_square=True)

    def solver(factor: Tensor, b: Tensor) -> Tensor:
        for is_adjoint in (not lower, lower):
            b = linalg.solve_triangular(factor, b, lower=lower, transpose=is_adjoint, conjugate=is_adjoint)
        return b

    return rounded(solve_broadcast("cho_solve", solver, [factor], b, _is_vector(factor, b)))


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool], b: ArrayLike, overwrite_b: bool = False, check_finite: bool = True
) -> Tensor:
    """Solves a positive definite system, given its factor and whether that is the lower one.

    >>> factor = vktrace.scipy.linalg.cho_factor(jnp.array([[4.0, 2.0], [2.0, 10.0]]))
    >>> vktrace.scipy.linalg.cho_solve(factor, jnp.array([6.0, 12.0])).tolist()
    [1.0, 1.0]
    """
    return _cho_solve(c_and_lower[0], b, bool(c_and_lower[1]))


@fused("a")
def lu_factor(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Tensor, Tensor]:
    """Both triangles of the LU decomposition in one matrix, and the row that each step swapped in."""
    (a,), rounded = as_matrices("lu_factor", a)
    packed, pivots, _ = linalg.lu(a)
    return rounded(packed), pivots


def _order_after(pivots: Tensor) -> Tensor:
    """Follows each row back through the swaps."""
    rows = views.iota(pivots.shape, -1)

    def undo(places: Tensor, swap: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        own, other = (x[..., None] for x in swap)
        return jnp.where(places == own, other, jnp.where(places == other, own, places)), None

    return lax.scan(undo, rows, tuple(jnp.moveaxis(x, -1, 0) for x in (rows, pivots)), reverse=True)[0]


@fused("lu_and_piv", "b")
def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """Solves with `lu_factor`'s results. `trans` 1 transposes the matrix, and 2 conjugates it too."""
    (packed, b), rounded = as_matrices("lu_solve", lu_and_piv[0], b, is_square=True)
    pivots, way = as_index("lu_solve", lu_and_piv[1]), _transposition("lu_solve", trans)
    if pivots.shape != packed.shape[:-1]:
        raise ShapeError(f"lu_solve needs a pivot for each row of {packed.type}, but got {pivots.type}.")
    solver = functools.partial(linalg.triangular.solve_factored, is_transposed=way > 0)
    factors = [conj(packed) if way == 2 else packed, _order_after(pivots)]
    return rounded(solve_broadcast("lu_solve", solver, factors, b, _is_vector(packed, b)))


def _solve_definite(a: Tensor, factor: Tensor, b: Tensor, lower: bool) -> Tensor:
    """Derivatives follow from the equation, and not through the factor, which needs a Hermitian tangent."""
    return lax.custom_linear_solve(
        lambda x: product(a, x),
        b,
        solve=lambda _, b: _cho_solve(factor, b, lower),
        transpose_solve=lambda _, b: _cho_solve(conj(factor), b, lower),
    )


@fused("a", "b")
def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    debug: bool = False,
    check_finite: bool = True,
    assume_a: str = "gen",
) -> Tensor:
    """The `x` for which `a @ x` is `b`. With `assume_a="pos"` it takes Cholesky's factor of one triangle."""
    check_choice("solve", "assume_a", assume_a, ("gen", "sym", "her", "pos"))
    (a, b), rounded = as_matrices("solve", a, b, is_square=True)
    if assume_a == "pos":
        solver = functools.partial(_solve_definite, lower=bool(lower))
        factors = [a, cholesky(lax.stop_gradient(a), lower)]
        return rounded(solve_broadcast("solve", solver, factors, b, _is_vector(a, b)))
    return rounded(jnp.linalg.solve(a, b))


def _pade(a: Tensor, degree: int) -> Tensor:
    """The numerator and the denominator share their even powers, and differ in the sign of the odd ones."""
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    squares = itertools.repeat(product(a, a), degree // 2)
    powers = [identity(a, a.shape[-1]), *itertools.accumulate(squares, product)]
    even, odd = (
        sum(map(scaled, powers[1:], weights[n + 2 :: 2]), scaled(powers[0], weights[n])) for n in (0, 1)
    )
    return jnp.linalg.solve(even - product(a, odd), even + product(a, odd))


@fused("A")
def expm(A: ArrayLike, *, upper_triangular: bool = False, max_squarings: int = 16) -> Tensor:
    """The matrix exponential, by scaling and squaring. It is NaN if that would take over `max_squarings`."""
    (a,), rounded = as_matrices("expm", A, is_square=True)
    degree, reach = _PADE[dtypes.real_of(a.dtype)]
    size = jnp.linalg.matrix_norm(lax.stop_gradient(a), ord=1, keepdims=True)
    needed, limit = jnp.log2(size / reach), count_of("expm", "max_squarings", max_squarings)
    # JAX rounds down, which costs digits. So that serves only at the limit, where it gives a result too.
    squarings = jnp.ceil(needed).clip(0, limit)

    def square(x: Tensor, step: Tensor) -> tuple[Tensor, None]:
        def where_needed(x: Tensor) -> Tensor:
            # A matrix that is finished takes no part, or its square could overflow and spoil the gradient.
            factor = jnp.where(step < squarings, x, 0)
            return jnp.where(step < squarings, product(factor, factor), x)

        return lax.cond((step < squarings).any(), where_needed, lambda x: x, x), None

    is_too_large = jnp.floor(needed) > limit
    small = scaled(a, jnp.where(is_too_large, 0, jnp.exp2(-squarings)))
    result = lax.scan(square, _pade(small, degree), views.iota([limit]))[0]
    return rounded(jnp.where(is_too_large, math.nan, result))


def block_diag(*arrs: ArrayLike) -> Tensor:
    """The matrix with these on its diagonal, and zeros elsewhere. A vector counts as one row."""
    return _block_diag(arrs) if arrs else jnp.zeros((1, 0))


@fused("arrays")
def _block_diag(arrays: tuple[ArrayLike, ...]) -> Tensor:
    blocks = [jnp.atleast_2d(x) for x in promote(*arrays)]
    for block in blocks:
        check_rank("block_diag", block, 2, 2)
    edges = list(itertools.accumulate((block.shape[1] for block in blocks), initial=0))
    margins = ((start, edges[-1] - stop, 0) for start, stop in itertools.pairwise(edges))
    return jnp.concatenate([views.pad(x, [(0, 0, 0), own]) for x, own in zip(blocks, margins, strict=True)])
