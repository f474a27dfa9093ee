"""Decompositions of the matrices in the last two axes."""

from typing import Any, NamedTuple

from vktrace.calls.eager import fused
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, linalg
from vktrace.ops.complex import adjoint
from vktrace.ops.linalg.operands import as_matrices, hermitian_part
from vktrace.ops.options import check_choice
from vktrace.ops.promotion import ArrayLike, choose


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@fused("a")
def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> Tensor:
    """The lower triangle `l` for which `l @ l.conj().mT` is `a`. It is NaN if `a` is not positive definite.

    >>> jnp.linalg.cholesky(jnp.array([[4.0, 2.0], [2.0, 10.0]])).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    (a,), rounded = as_matrices("cholesky", a, is_square=True)
    factor = linalg.cholesky(hermitian_part(a) if symmetrize_input else adjoint(a) if upper else a)
    return rounded(adjoint(factor) if upper else factor)


@fused("a")
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """Orthonormal columns `Q` and an upper triangle `R` whose product is `a`.

    The mode "complete" makes `Q` square, "r" gives only `R`, and "raw" gives LAPACK's reflections.
    """
    check_choice("qr", "mode", mode, ("reduced", "complete", "full", "r", "raw"))
    (a,), rounded = as_matrices("qr", a)
    if mode == "raw":
        packed, taus = map(rounded, linalg.householder(a))
        return QRResult(packed.mT, taus)
    result = QRResult(*map(rounded, linalg.qr(a, is_full=mode == "complete")))
    return result.R if mode == "r" else result


@fused("a")
def eigh(a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """The rising eigenvalues of a Hermitian matrix, and its eigenvectors as columns, of either sign."""
    check_choice("eigh", "UPLO", UPLO, (None, "L", "U"))
    (a,), rounded = as_matrices("eigh", a, is_square=True)
    a = hermitian_part(a) if symmetrize_input else adjoint(a) if UPLO == "U" else a
    return EighResult(*map(rounded, linalg.eigh(a)))


@fused("a")
def eigvalsh(a: ArrayLike, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Tensor:
    """The rising eigenvalues of a Hermitian matrix."""
    return eigh(a, UPLO, symmetrize_input).eigenvalues


@fused("a")
def eig(a: ArrayLike) -> EigResult:
    """The complex eigenvalues and right eigenvectors of any square matrix. It runs on the host."""
    (a,), _ = as_matrices("eig", a, is_square=True)
    return EigResult(*linalg.eig(a))


@fused("a")
def eigvals(a: ArrayLike) -> Tensor:
    """The complex eigenvalues of any square matrix. It runs on the host."""
    (a,), _ = as_matrices("eigvals", a, is_square=True)
    return linalg.eig(a, has_vectors=False)[0]


def _svd_of_hermitian(a: Tensor) -> list[Tensor]:
    values, vectors = linalg.eigh(hermitian_part(a))
    order = indexing.argsort(ew.stop_gradient(-abs(values)))
    values, rows = indexing.take_along_last(values, order), linalg.matrices.take_rows(adjoint(vectors), order)
    return [abs(values), adjoint(rows), choose(values[..., None] < 0, -rows, rows)]


@fused("a")
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """`U`, the falling singular values `S`, and `Vh`, for which `U * S @ Vh` is `a`. Or only `S`."""
    (a,), rounded = as_matrices("svd", a, is_square=hermitian)
    depth = min(a.shape[-2:])
    start, stop = subset_by_index or (0, depth)
    if (start, stop) != (0, depth) and (not 0 <= start < stop <= depth or (full_matrices and compute_uv)):
        raise ArgumentError(
            f"svd cannot take the values {subset_by_index} of {a.type}.",
            f"give a range within (0, {depth}), and full_matrices=False.",
        )
    results = _svd_of_hermitian(a) if hermitian else linalg.svd(a, full_matrices and compute_uv, compute_uv)
    values, *vectors = map(rounded, results)
    if not compute_uv:
        return values[..., start:stop]
    kept = slice(None) if full_matrices else slice(start, stop)
    return SVDResult(vectors[0][..., kept], values[..., kept], vectors[1][..., kept, :])


def svdvals(x: ArrayLike, /) -> Tensor:
    """The falling singular values."""
    return svd(x, compute_uv=False)
