"""The functions of `jax.numpy.linalg`. A matrix that cannot be decomposed gives NaN or infinity."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from vktrace.calls.eager import fused
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy import _creation, _products, _shapes
from vktrace.numpy._einsum import einsum
from vktrace.numpy.linalg._factors import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from vktrace.numpy.linalg._norms import cond, matrix_norm, matrix_rank, norm, vector_norm
from vktrace.numpy.linalg._solvers import det, inv, lstsq, pinv, slogdet, solve, tensorinv, tensorsolve
from vktrace.ops.options import check_rank
from vktrace.ops.promotion import ArrayLike, DTypeLike

__all__ = [
    "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer",
    "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace",
    "vecdot", "vector_norm",
]  # fmt: skip

matmul, tensordot, vecdot = _products.matmul, _products.tensordot, _products.vecdot
matrix_transpose = _shapes.matrix_transpose


@fused("a")
def matrix_power(a: ArrayLike, n: int) -> Tensor:
    """The product of `n` copies of a square matrix, by repeated squaring."""
    x, n = as_tensor(a), operator.index(n)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"matrix_power needs square matrices, but got {x.type}.")
    if n < 0:
        x, n = inv(x), -n
    result = x if n else _shapes.broadcast_to(_creation.eye(x.shape[-1], dtype=x.dtype), x.shape)
    for bit in f"{n:b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


def multi_dot(arrays: Sequence[ArrayLike], *, precision: Any = None) -> Tensor:
    """A chain of matrix products in a cheap order. The first and the last may be vectors."""
    if len(arrays) < 2:
        raise ArgumentError("multi_dot needs at least two arrays.")
    links = [[number, number + 1] for number in range(len(arrays))]
    if type_of(arrays[0]).ndim == 1:
        links[0].pop(0)
    if type_of(arrays[-1]).ndim == 1:
        links[-1].pop()
    if any(type_of(a).shape[-1:] != type_of(b).shape[:1] for a, b in itertools.pairwise(arrays)):
        raise ShapeError(f"multi_dot cannot chain {' and '.join(str(type_of(x)) for x in arrays)}.")
    return einsum(*(item for pair in zip(arrays, links, strict=True) for item in pair), precision=precision)


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors with 3 components."""
    if _shapes.size(x1, axis) != 3 or _shapes.size(x2, axis) != 3:
        raise ShapeError(f"linalg.cross needs 3 components, but got {type_of(x1)} and {type_of(x2)}.")
    return _products.cross(x1, x2, axis=axis)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The outer product of two vectors."""
    check_rank("linalg.outer", x1, 1, 1)
    check_rank("linalg.outer", x2, 1, 1)
    return _products.outer(x1, x2)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """A diagonal of the matrices in the last two axes."""
    return _creation.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike = None) -> Tensor:
    """The sum of a diagonal of the matrices in the last two axes."""
    return _products.trace(x, offset, -2, -1, dtype)
