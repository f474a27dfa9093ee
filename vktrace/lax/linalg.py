"""The common part of `jax.lax.linalg`. Its defaults and the order of its results differ from NumPy's."""

from typing import Any

from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core.tensor import Tensor
from vktrace.ops import linalg
from vktrace.ops.linalg.operands import as_matrices
from vktrace.ops.promotion import ArrayLike

__all__ = ["cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"]


def cholesky(x: ArrayLike, *, symmetrize_input: bool = True) -> Tensor:
    """Cholesky's lower factor."""
    return jnp.linalg.cholesky(x, symmetrize_input=symmetrize_input)


def eigh(
    x: ArrayLike, *, lower: bool = True, symmetrize_input: bool = True, sort_eigenvalues: bool = True
) -> Any:
    """The eigenvectors of a Hermitian matrix, and then its eigenvalues, which always rise."""
    return jnp.linalg.eigh(x, "L" if lower else "U", symmetrize_input)[::-1]


@fused("x")
def lu(x: ArrayLike) -> tuple[Tensor, Tensor, Tensor]:
    """Both triangles in one matrix, the row that each step swapped in, and the rows' final order."""
    (x,), rounded = as_matrices("lu", x)
    packed, pivots, order = linalg.lu(x)
    return rounded(packed), pivots, order


def qr(x: ArrayLike, *, full_matrices: bool = True) -> tuple[Tensor, ...]:
    """Orthonormal columns and an upper triangle whose product is `x`."""
    return tuple(jnp.linalg.qr(x, "complete" if full_matrices else "reduced"))


def svd(x: ArrayLike, *, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """`(u, s, vh)`, or only the singular values `s`."""
    return tuple(jnp.linalg.svd(x, full_matrices)) if compute_uv else jnp.linalg.svdvals(x)


@fused("a", "b")
def triangular_solve(
    a: ArrayLike,
    b: ArrayLike,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Tensor:
    """Solves `x @ a = b`, or with `left_side`, `a @ x = b`, for one triangle of `a`. `b` may hold vectors."""
    (a, b), rounded = as_matrices("triangular_solve", a, b, is_square=True)
    is_vector, axis = b.ndim == a.ndim - 1, -1 if left_side else -2
    form = {"lower": lower, "left": left_side, "transpose": transpose_a, "conjugate": conjugate_a}
    x = linalg.solve_triangular(
        a, jnp.expand_dims(b, axis) if is_vector else b, **form, is_unit=unit_diagonal
    )
    return rounded(x.squeeze(axis) if is_vector else x)
