"""Triangular solves, and the decompositions into triangles: Cholesky's and LU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import indexing, views
from vktrace.ops.complex import conj
from vktrace.ops.linalg import matrices
from vktrace.ops.linalg.matrices import matrix_type, product, solution_type, take_rows
from vktrace.ops.promotion import choose


def solve_lower_numpy(a: np.ndarray, b: np.ndarray, is_unit: bool) -> np.ndarray:
    x = b.astype(np.result_type(b, np.float64))
    for k in range(a.shape[-1]):
        x[..., k, :] /= 1 if is_unit else a[..., k, k, None]
        x[..., k + 1 :, :] -= a[..., k + 1 :, k, None] * x[..., k, None, :]
    return x


def _solve_lower_slope(tangent: Tensor, x: Tensor, a: Tensor, b: Tensor, is_unit: bool) -> Tensor:
    return -solve_lower(a, product(matrices.lower(tangent, -is_unit), x), is_unit=is_unit)


def _solve_lower_vjp(operands: Sequence[Tensor], active: Sequence[bool], is_unit: bool) -> Any:
    a, x = operands[0], solve_lower(*operands, is_unit=is_unit)

    def pullback(cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        back = solve_triangular(a, cotangents[0], transpose=True, is_unit=is_unit)
        return [-matrices.lower(product(back, x.mT), -is_unit) if active[0] else None, back]

    return [x], pullback


# The x for which a @ x is b. It reads only the lower triangle, and `is_unit` puts ones on the diagonal.
solve_lower: Primitive = Primitive(
    "solve_lower",
    infer=lambda a, b, is_unit: solution_type(
        "solve_triangular", matrix_type("solve_triangular", a, True), b
    ),
    numpy=solve_lower_numpy,
    jvp=(_solve_lower_slope, lambda tangent, x, a, b, is_unit: solve_lower(a, tangent, is_unit=is_unit)),
    joint_vjp=_solve_lower_vjp,
    joint_batch=matrices.for_more_columns("solve_lower"),
)


def solve_triangular(
    a: Tensor,
    b: Tensor,
    *,
    lower: bool = True,
    left: bool = True,
    transpose: bool = False,
    conjugate: bool = False,
    is_unit: bool = False,
) -> Tensor:
    """Solves `a @ x = b`, or without `left`, `x @ a = b`. Views turn each case into that of `solve_lower`."""
    a = conj(a) if conjugate else a
    if transpose == left:
        a, lower = a.mT, not lower
    # An upper triangle is a lower one, read from the end.
    rows, both = ([], []) if lower else ([a.ndim - 2], [a.ndim - 2, a.ndim - 1])
    x = solve_lower(views.reverse(a, both), views.reverse(b if left else b.mT, rows), is_unit=is_unit)
    return views.reverse(x, rows) if left else views.reverse(x, rows).mT


def _cholesky_numpy(a: np.ndarray) -> np.ndarray:
    a, is_definite = a.astype(np.result_type(a, np.float64)), np.ones(a.shape[:-2], bool)
    for k in range(a.shape[-1]):
        root = np.sqrt(a[..., k, k].real)
        is_definite &= root > 0
        a[..., k, k], a[..., k + 1 :, k] = root, a[..., k + 1 :, k] / root[..., None]
        a[..., k + 1 :, k + 1 :] -= a[..., k + 1 :, k, None] * a[..., None, k + 1 :, k].conj()
    return np.tril(np.where(is_definite[..., None, None], a, np.nan))


def _cholesky_slope(tangent: Tensor, factor: Tensor, a: Tensor) -> Tensor:
    """As in JAX, the tangent is taken to be Hermitian."""
    inner = solve_triangular(factor, tangent, left=False, transpose=True, conjugate=True)
    inner = solve_triangular(factor, inner)
    return product(factor, matrices.with_diagonal(matrices.lower(inner), inner * 0.5))


# The lower triangle l for which l @ adjoint(l) is a, of which it reads only the lower triangle.
cholesky: Primitive = Primitive(
    "cholesky",
    infer=lambda a: matrix_type("cholesky", a, is_square=True),
    numpy=_cholesky_numpy,
    jvp=(_cholesky_slope,),
    batch=lambda a: cholesky(a),
)


def _lu_types(a: ArrayType) -> list[ArrayType]:
    return [
        matrix_type("lu", a),
        matrices.vector_type(a, dtypes.INT32),
        ArrayType(a.shape[:-1], dtypes.INT32),
    ]


def lu_numpy(given: np.ndarray) -> list[np.ndarray]:
    (rows, columns), batch = given.shape[-2:], given.shape[:-2]
    a = given.astype(np.result_type(given, np.float64)).reshape(np.prod(batch, dtype=int), rows, columns)
    each, order = np.arange(len(a)), np.tile(np.arange(rows), (len(a), 1))
    pivots = np.zeros((len(a), min(rows, columns)), np.int32)
    for k in range(pivots.shape[1]):
        p = pivots[:, k] = k + np.argmax(abs(a[:, k:, k].real) + abs(a[:, k:, k].imag), axis=1)
        for x in (a, order):
            x[each, k], x[each, p] = x[each, p], x[each, k]
        a[:, k + 1 :, k] /= np.where(a[:, k, k] == 0, 1, a[:, k, k])[:, None]
        a[:, k + 1 :, k + 1 :] -= a[:, k + 1 :, k, None] * a[:, None, k, k + 1 :]
    return [x.reshape(*batch, *x.shape[1:]) for x in (a, pivots, order)]


def _lu_jvp(operands: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
    """inverse(l) @ tangent @ inverse(u) holds both slopes. Ones on the diagonal make l and u square."""
    packed, _, order = results = lu(operands[0])
    (rows, columns), depth = packed.shape[-2:], min(packed.shape[-2:])
    left = matrices.unit_lower(views.grow(packed[..., :depth], rows, rows))
    right = views.grow(matrices.upper(packed[..., :depth, :]), columns, columns)
    right = choose(matrices.row_numbers(right) < depth, right, matrices.identity(right, columns))
    inner = solve_triangular(left, take_rows(tangents[0], order), is_unit=True)
    inner = solve_triangular(right, inner, lower=False, left=False)
    return results, [
        product(left, matrices.lower(inner, -1)) + product(matrices.upper(inner), right),
        None,
        None,
    ]


# a -> (l and u in one matrix, the row that each step swapped in, the order of rows that l @ u has).
lu_p: Primitive = Primitive(
    "lu", infer=_lu_types, numpy=lu_numpy, joint_jvp=_lu_jvp, joint_batch=matrices.for_each_matrix("lu")
)


def lu(a: Tensor) -> list[Tensor]:
    return lu_p.bind([a], {})


def solve_factored(packed: Tensor, order: Tensor, b: Tensor, is_transposed: bool = False) -> Tensor:
    if not b.size:
        return b
    if not is_transposed:
        halfway = solve_triangular(packed, take_rows(b, order), is_unit=True)
        return solve_triangular(packed, halfway, lower=False)
    halfway = solve_triangular(packed, b, lower=False, transpose=True)
    return take_rows(solve_triangular(packed, halfway, transpose=True, is_unit=True), indexing.argsort(order))


def _lu_solve_type(
    a: ArrayType, packed: ArrayType, order: ArrayType, b: ArrayType, is_transposed: bool
) -> ArrayType:
    if not packed.matches(a) or not order.matches(ArrayType(a.shape[:-1], dtypes.INT32)):
        raise ShapeError(f"{packed} and {order} are not the factors of {a}.")
    return solution_type("solve", matrix_type("solve", a, is_square=True), b)


def _lu_solve_jvp(operands: Sequence[Tensor], tangents: Sequence[Tensor | None], is_transposed: bool) -> Any:
    x, (moved, _, _, change) = lu_solve_p(*operands, is_transposed=is_transposed), tangents
    if moved is not None:
        drift = product(moved.mT if is_transposed else moved, x)
        change = -drift if change is None else change - drift
    return [x], [None if change is None else lu_solve_p(*operands[:3], change, is_transposed=is_transposed)]


def _lu_solve_vjp(operands: Sequence[Tensor], active: Sequence[bool], is_transposed: bool) -> Any:
    x = lu_solve_p(*operands, is_transposed=is_transposed)

    def pullback(cotangents: Sequence[Tensor]) -> list[Tensor | None]:
        back = lu_solve_p(*operands[:3], cotangents[0], is_transposed=not is_transposed)
        rows, columns = (x, back) if is_transposed else (back, x)
        return [-product(rows, columns.mT) if active[0] else None, None, None, back]

    return [x], pullback


# The x for which a @ x, or a.mT @ x, is b. `packed` and `order` are what `lu` gives for a. Derivatives of
# every order use those again, and do not pass through them.
lu_solve_p: Primitive = Primitive(
    "lu_solve",
    infer=_lu_solve_type,
    expand=lambda a, packed, order, b, is_transposed: solve_factored(packed, order, b, is_transposed),
    has_kernel=True,
    joint_jvp=_lu_solve_jvp,
    joint_vjp=_lu_solve_vjp,
    joint_batch=matrices.for_more_columns("lu_solve"),
)


def lu_solve(a: Tensor, packed: Tensor, order: Tensor, b: Tensor, is_transposed: bool = False) -> Tensor:
    return lu_solve_p(a, packed, order, b, is_transposed=is_transposed)
