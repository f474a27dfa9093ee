"""Eigenvalues and singular values, with their vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import UnsupportedError
from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops.complex import adjoint, conj, real, scaled
from vktrace.ops.linalg import matrices
from vktrace.ops.linalg.matrices import matrix_type, product, where_finite, with_diagonal
from vktrace.ops.linalg.triangular import lu, lu_solve
from vktrace.ops.promotion import choose


def _across(values: Tensor) -> tuple[Tensor, Tensor]:
    """The values of the rows and of the columns."""
    return values[..., :, None], values[..., None, :]


def _reciprocal_off_diagonal(gaps: Tensor) -> Tensor:
    return with_diagonal(1 / with_diagonal(gaps, 1), 0)


def _eigh_jvp(operands: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
    """As in JAX, the tangent is taken to be Hermitian. Vectors of equal eigenvalues have no finite slope."""
    values, vectors = eigh(operands[0])
    (own, other), inner = _across(values), product(adjoint(vectors), tangents[0], vectors)
    mixing = scaled(inner, _reciprocal_off_diagonal(other - own))
    return [values, vectors], [real(matrices.diagonal(inner)), product(vectors, mixing)]


# a -> (rising eigenvalues, orthonormal eigenvectors as columns), from a Hermitian a's lower triangle.
eigh_p: Primitive = Primitive(
    "eigh",
    infer=lambda a: [
        matrices.vector_type(matrix_type("eigh", a, True), dtypes.real_of(a.dtype)),
        a.with_dtype(a.dtype),
    ],
    numpy=lambda a: where_finite(np.linalg.eigh, np.tril(a)),
    joint_jvp=_eigh_jvp,
    joint_batch=matrices.for_each_matrix("eigh"),
)


def eigh(a: Tensor) -> list[Tensor]:
    return eigh_p.bind([a], {})


def _svd_types(a: ArrayType, is_full: bool, has_vectors: bool) -> list[ArrayType]:
    *batch, rows, columns = matrix_type("svd", a).shape
    values, depth = matrices.vector_type(a, dtypes.real_of(a.dtype)), min(rows, columns)
    left = ArrayType((*batch, rows, rows if is_full else depth), a.dtype)
    right = ArrayType((*batch, columns if is_full else depth, columns), a.dtype)
    return [values, left, right] if has_vectors else [values]


def _svd_numpy(a: np.ndarray, is_full: bool, has_vectors: bool) -> list[np.ndarray]:
    left, values, right = where_finite(lambda x: np.linalg.svd(x, full_matrices=is_full), a)
    return [values, left, right] if has_vectors else [values]


def _svd_jvp(operands: Sequence[Tensor], tangents: Sequence[Tensor], is_full: bool, has_vectors: bool) -> Any:
    (a,), (tangent,) = operands, tangents
    if has_vectors and is_full and a.shape[-2] != a.shape[-1]:
        raise UnsupportedError(
            f"The full singular vectors of {a.type} are not unique, and have no derivative.",
            "pass full_matrices=False.",
        )
    values, left, right = svd(a)
    inner = product(adjoint(left), tangent, adjoint(right))
    slope = real(matrices.diagonal(inner))
    if not has_vectors:
        return [values], [slope]
    own, other = _across(values)
    gaps, inverse = (
        _reciprocal_off_diagonal((other + own) * (other - own)),
        choose(other == 0, 0, 1 / choose(other == 0, 1, other)),
    )
    left_turn, right_turn = (scaled(x + adjoint(x), gaps) for x in (scaled(inner, other), scaled(inner, own)))
    # A pair of vectors has a common phase to spare, so the left one takes all of its change.
    left_slope = product(left, with_diagonal(left_turn, scaled(inner - conj(inner), 0.5 * inverse)))
    right_slope = product(adjoint(right_turn), right)
    if a.shape[-2] > a.shape[-1]:
        left_slope += scaled(product(tangent, adjoint(right)) - product(left, inner), inverse)
    if a.shape[-2] < a.shape[-1]:
        right_slope += scaled(product(adjoint(left), tangent) - product(inner, right), inverse.mT)
    return [values, left, right], [slope, left_slope, right_slope]


# a -> (falling singular values s, u, vh), where a is u * s @ vh. Without `has_vectors` there is only s.
svd_p: Primitive = Primitive(
    "svd", infer=_svd_types, numpy=_svd_numpy, joint_jvp=_svd_jvp, joint_batch=matrices.for_each_matrix("svd")
)


def svd(a: Tensor, is_full: bool = False, has_vectors: bool = True) -> list[Tensor]:
    return svd_p.bind([a], {"is_full": is_full, "has_vectors": has_vectors})


def _eig_types(a: ArrayType, has_vectors: bool) -> list[ArrayType]:
    vectors = matrix_type("eig", a, is_square=True).with_dtype(dtypes.complex_of(a.dtype))
    return [matrices.vector_type(a, vectors.dtype), vectors][: 1 + has_vectors]


def eig_numpy(a: np.ndarray, has_vectors: bool) -> list[np.ndarray]:
    return where_finite(np.linalg.eig, a)[: 1 + has_vectors]


def _eig_jvp(operands: Sequence[Tensor], tangents: Sequence[Tensor], has_vectors: bool) -> Any:
    if has_vectors:
        raise UnsupportedError(
            "The eigenvectors from `eig` have no derivative here.", "use `eigvals` or `eigh`."
        )
    values, vectors = eig(operands[0])
    packed, _, order = lu(vectors)
    inner = lu_solve(vectors, packed, order, product(ew.convert(tangents[0], vectors.dtype), vectors))
    return [values], [matrices.diagonal(inner)]


# a -> (eigenvalues, right eigenvectors) of any square matrix. Every device has NumPy find them, on the host.
eig_p: Primitive = Primitive(
    "eig",
    infer=_eig_types,
    numpy=eig_numpy,
    joint_jvp=_eig_jvp,
    joint_batch=matrices.for_each_matrix("eig"),
)


def eig(a: Tensor, has_vectors: bool = True) -> list[Tensor]:
    return eig_p.bind([a], {"has_vectors": has_vectors})
