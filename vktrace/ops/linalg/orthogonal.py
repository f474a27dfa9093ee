"""The QR decomposition, by Householder's reflections `I - tau v adjoint(v)`, stored as LAPACK stores them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core.errors import ShapeError, UnsupportedError
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import views
from vktrace.ops.complex import adjoint, conj
from vktrace.ops.linalg import matrices
from vktrace.ops.linalg.matrices import matrix_type, product
from vktrace.ops.linalg.triangular import solve_triangular


def _householder_numpy(a: np.ndarray) -> list[np.ndarray]:
    transposed, taus = np.linalg.qr(a, mode="raw")
    return [transposed.mT, taus]


def _no_derivative(*operands: Any) -> Any:
    raise UnsupportedError(
        "The reflections of a QR decomposition have no derivative.", "use Q and R instead."
    )


# a -> (r, with each v below the diagonal and without its leading 1; the taus).
householder_p: Primitive = Primitive(
    "householder",
    infer=lambda a: [matrix_type("qr", a), matrices.vector_type(a, a.dtype)],
    numpy=_householder_numpy,
    joint_jvp=_no_derivative,
    joint_batch=matrices.for_each_matrix("householder"),
)


def householder(a: Tensor) -> list[Tensor]:
    return householder_p.bind([a], {})


def _reflect_type(packed: ArrayType, taus: ArrayType, c: ArrayType, is_transposed: bool) -> ArrayType:
    if not taus.matches(matrices.vector_type(packed, packed.dtype)) or packed.shape[-1] > packed.shape[-2]:
        raise ShapeError(f"{packed} does not hold one reflection for each of {taus}.")
    return matrices.solution_type("A product of reflections", packed, c)


def reflect_at_once(packed: Tensor, taus: Tensor, c: Tensor, is_transposed: bool) -> Tensor:
    """Each v is taken from c with a weight that depends on the earlier ones: a triangular solve."""
    vectors, taus = matrices.unit_lower(packed), (conj(taus) if is_transposed else taus)[..., None]
    overlaps, shares = (taus * product(adjoint(vectors), x) for x in (vectors, c))
    return c - product(vectors, solve_triangular(overlaps, shares, lower=is_transposed, is_unit=True))


reflect_p: Primitive = Primitive(
    "reflect",
    infer=_reflect_type,
    expand=reflect_at_once,
    has_kernel=True,
    joint_batch=matrices.for_more_columns("reflect"),
)


def reflect(packed: Tensor, taus: Tensor, c: Tensor, is_transposed: bool = False) -> Tensor:
    """`q @ c`, or `adjoint(q) @ c`, where q is the square product of the reflections."""
    return reflect_p(packed[..., : taus.shape[-1]], taus, c, is_transposed=is_transposed)


def _qr_types(a: ArrayType, is_full: bool) -> list[ArrayType]:
    *batch, rows, columns = matrix_type("qr", a).shape
    depth = rows if is_full else min(rows, columns)
    return [ArrayType((*batch, rows, depth), a.dtype), ArrayType((*batch, depth, columns), a.dtype)]


def qr_by_reflections(a: Tensor, is_full: bool) -> list[Tensor]:
    (packed, taus), depth = householder(a), _qr_types(a.type, is_full)[0].shape[-1]
    return [reflect(packed, taus, matrices.identity(a, depth)), matrices.upper(packed[..., :depth, :])]


def _qr_jvp(operands: Sequence[Tensor], tangents: Sequence[Tensor], is_full: bool) -> Any:
    (a,), (tangent,) = operands, tangents
    if is_full and a.shape[-2] > a.shape[-1]:
        raise UnsupportedError(
            f"The complete QR decomposition of {a.type} is not unique, and has no derivative.",
            'use mode="reduced".',
        )
    q, r = qr(a, is_full)
    depth = q.shape[-1]
    moved = solve_triangular(r[..., :depth], tangent[..., :depth], lower=False, left=False)
    # Within its own span q turns, by a matrix that is minus its own adjoint. The rest is r's change.
    inner = product(adjoint(q), moved)
    below = matrices.lower(inner, -1)
    turn = matrices.with_diagonal(below - adjoint(below), (inner - conj(inner)) * 0.5)
    q_slope, r_slope = moved + product(q, turn - inner), product(inner - turn, r[..., :depth])
    if a.shape[-1] > depth:
        beyond = product(adjoint(q), tangent[..., depth:]) - product(turn, r[..., depth:])
        r_slope = views.concatenate([r_slope, beyond], a.ndim - 1)
    return [q, r], [q_slope, r_slope]


qr_p: Primitive = Primitive(
    "qr",
    infer=_qr_types,
    expand=qr_by_reflections,
    joint_jvp=_qr_jvp,
    joint_batch=matrices.for_each_matrix("qr"),
)


def qr(a: Tensor, is_full: bool = False) -> list[Tensor]:
    return qr_p.bind([a], {"is_full": is_full})
