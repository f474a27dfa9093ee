"""Distributions that need a factor of a matrix."""

from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.ops.options import check_choice
from vktrace.ops.promotion import ArrayLike, DTypeLike, as_shape, promote, widened
from vktrace.random._continuous import normal
from vktrace.random._keys import Key
from vktrace.random._parameters import ShapeLike, float_dtype, rounded, sample_shape


def _square_root(cov: Tensor, method: str) -> Tensor:
    """Some matrix that gives `cov` when it is multiplied by its own transpose."""
    if method == "cholesky":
        return jnp.linalg.cholesky(cov)
    values, vectors = jnp.linalg.eigh(cov) if method == "eigh" else jnp.linalg.svd(cov)[1::-1]
    return vectors * jnp.sqrt(values)[..., None, :]


@fused("key", "mean", "cov")
def multivariate_normal(
    key: Key,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
    method: str = "cholesky",
) -> Tensor:
    """Gaussian vectors, of the shape `(*shape, n)`. Only the method "svd" takes a singular covariance."""
    check_choice("multivariate_normal", "method", method, ("cholesky", "eigh", "svd"))
    mean, cov = promote(mean, cov, to_float=True)
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ShapeError(
            f"multivariate_normal needs [..., n] and [..., n, n], but got {mean.type} and {cov.type}."
        )
    dtype = dtypes.widened(mean.dtype) if dtype is None else dtype
    noise = normal(
        key,
        sample_shape(shape, mean.shape[:-1], cov.shape[:-2]) + mean.shape[-1:],
        dtypes.widened(float_dtype(dtype)),
    )
    return rounded(
        mean + jnp.einsum("...ij,...j->...i", _square_root(widened(cov), method), noise), dtype, mean
    )


@fused("key")
def orthogonal(
    key: Key, n: int, shape: ShapeLike = (), dtype: DTypeLike = None, m: int | None = None
) -> Tensor:
    """Uniformly random `n` by `m` matrices, whose rows or columns, whichever are fewer, are orthonormal."""
    m = n if m is None else m
    dtype = dtypes.canonical(float if dtype is None else dtype)
    q, r = jnp.linalg.qr(normal(key, (*as_shape(shape), max(n, m), min(n, m)), dtypes.widened(dtype)))
    # Only with a positive diagonal is the decomposition unique, and q uniform.
    diagonal = jnp.linalg.diagonal(r)[..., None, :]
    q = (q * jnp.where(diagonal == 0, 1, jnp.sign(diagonal))).astype(dtype)
    return q.mT if n < m else q
