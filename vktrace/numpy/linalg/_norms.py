"""Norms, ranks and condition numbers."""

import math
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._exponentials import sqrt
from vktrace.numpy._logic import isnan, where
from vktrace.numpy._shapes import expand_dims, moveaxis
from vktrace.numpy.linalg._factors import svd, svdvals
from vktrace.numpy.linalg._solvers import inv
from vktrace.ops.complex import squared_magnitude
from vktrace.ops.linalg.operands import as_matrices
from vktrace.ops.options import check_choice
from vktrace.ops.promotion import ArrayLike, Axes, cast, inexact, many_axes, widened

# A norm of a matrix that is one of its singular values.
_SPECTRAL = {2: math.inf, -2: -math.inf, "nuc": 1}


@fused("x")
def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    """The `ord`-norm of the elements along some axes, or of all."""
    if isinstance(ord, str):
        raise ArgumentError(f"A vector's norm needs a number for `ord`, not {ord!r}.")
    values = widened(x)
    if ord is None or ord == 2:
        result = sqrt(squared_magnitude(values).sum(axis, keepdims=keepdims))
    elif ord == math.inf:
        result = abs(values).max(axis, keepdims=keepdims, initial=0)
    elif ord == -math.inf:
        result = abs(values).min(axis, keepdims=keepdims)
    elif ord in (0, 1):
        result = (abs(values) if ord else values != 0).sum(axis, keepdims=keepdims)
    else:
        result = (abs(values) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)
    return cast(result, dtypes.real_of(inexact(type_of(x).dtype)))


@fused("x")
def norm(x: ArrayLike, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The norm of vectors along one axis, or of matrices along two.

    >>> float(jnp.linalg.norm(jnp.array([3.0, 4.0])))
    5.0
    """
    x = as_tensor(x)
    axes = many_axes(axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ShapeError(f"norm works along one axis or two, but got axis={axis} for {x.type}.")
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    check_choice("A matrix's norm", "ord", ord, ("fro", 1, -1, math.inf, -math.inf, *_SPECTRAL))
    if ord in _SPECTRAL:
        result = vector_norm(svdvals(moveaxis(x, axes, (-2, -1))), axis=-1, ord=_SPECTRAL[ord])
        return expand_dims(result, axes) if keepdims else result
    totals = vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return vector_norm(totals, axis=axes, keepdims=keepdims, ord=math.copysign(math.inf, ord))


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """The norm of the matrices in the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


@fused("x")
def cond(x: ArrayLike, p: Any = None) -> Tensor:
    """The condition number in the norm `p`, by default the 2-norm. It is infinite for a singular matrix."""
    (a,), rounded = as_matrices("cond", x, is_square=p not in (None, 2, -2))
    if 0 in a.shape[-2:]:
        raise ShapeError(f"The empty matrices of {a.type} have no condition number.")
    if p in (None, 2, -2):
        s = svdvals(a)
        result = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        result = matrix_norm(a, ord=p) * matrix_norm(inv(a), ord=p)
    return rounded(where(isnan(result) & ~isnan(a).any((-2, -1)), math.inf, result))


@fused("M", "rtol", "tol")
def matrix_rank(
    M: ArrayLike, rtol: ArrayLike = None, *, hermitian: bool = False, tol: ArrayLike = None
) -> Tensor:
    """How many singular values exceed `tol`, or `rtol` times the largest, or else the rounding error."""
    if rtol is not None and tol is not None:
        raise ArgumentError("matrix_rank takes only one of `rtol` and `tol`.")
    if type_of(M).ndim < 2:
        return cast((as_tensor(M) != 0).any(), dtypes.INT32)
    s = svd(widened(M), compute_uv=False, hermitian=hermitian)
    if tol is None:
        share = max(M.shape[-2:]) * float(np.finfo(s.dtype).eps) if rtol is None else rtol
        tol = share * s.max(-1, initial=0)
    return (s > as_tensor(tol)[..., None]).sum(-1)
