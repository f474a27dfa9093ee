"""What the decompositions share: checks, and the parts of a batch of matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.primitive import PRIMITIVES, Rule
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views
from vktrace.ops.checks import check_dtype, check_same_dtype
from vktrace.ops.matmul import matmul
from vktrace.ops.promotion import choose

DTYPES = dtypes.INEXACT - dtypes.HALVES


def matrix_type(operation: str, a: ArrayType, is_square: bool = False) -> ArrayType:
    check_dtype(operation, a, DTYPES)
    if a.ndim < 2 or (is_square and a.shape[-1] != a.shape[-2]):
        raise ShapeError(f"{operation} needs {'square ' * is_square}matrices, but got {a}.")
    return a.with_dtype(a.dtype)


def solution_type(operation: str, a: ArrayType, b: ArrayType) -> ArrayType:
    check_same_dtype(operation, [a, b])
    if a.shape[:-1] != b.shape[:-1]:
        raise ShapeError(f"{operation} needs a row on the right for each row of {a}, but got {b}.")
    return matrix_type(operation, b)


def vector_type(a: ArrayType, dtype: np.dtype) -> ArrayType:
    """One element for each on the diagonal."""
    return ArrayType((*a.shape[:-2], min(a.shape[-2:])), dtype)


def for_each_matrix(name: str) -> Rule:
    """The rule for `vmap`."""

    def rule(operands: Sequence[Tensor], batched: Sequence[bool], size: int, **params: Any) -> Any:
        results = PRIMITIVES[name].bind(views.with_batch_axis(operands, batched, size), params)
        return results, [True] * len(results)

    return rule


def for_more_columns(name: str) -> Rule:
    """The same for a solver. If only the right side differs between examples, they become more columns."""

    def rule(operands: Sequence[Tensor], batched: Sequence[bool], size: int, **params: Any) -> Any:
        if any(batched[:-1]):
            return for_each_matrix(name)(operands, batched, size, **params)
        b = views.move_axis(operands[-1], 0, -2)
        x = PRIMITIVES[name](*operands[:-1], views.reshape(b, (*b.shape[:-2], size * b.shape[-1])), **params)
        return [views.move_axis(views.reshape(x, b.shape), -2, 0)], [True]

    return rule


def where_finite(decompose: Callable[[np.ndarray], Sequence[np.ndarray]], a: np.ndarray) -> list[np.ndarray]:
    """NumPy would refuse the whole batch for one matrix that is not finite."""
    is_finite = np.isfinite(a).all((-2, -1))
    results = decompose(np.where(is_finite[..., None, None], a, 0))
    return [
        np.where(np.expand_dims(is_finite, tuple(range(is_finite.ndim, x.ndim))), x, np.nan) for x in results
    ]


def row_numbers(a: Tensor) -> Tensor:
    return views.iota(a.shape, -2)


def column_numbers(a: Tensor) -> Tensor:
    return views.iota(a.shape, -1)


def lower(a: Tensor, k: int = 0) -> Tensor:
    return choose(column_numbers(a) <= row_numbers(a) + k, a, 0)


def upper(a: Tensor, k: int = 0) -> Tensor:
    return choose(column_numbers(a) >= row_numbers(a) + k, a, 0)


def with_diagonal(a: Tensor, values: Tensor | float) -> Tensor:
    return choose(row_numbers(a) == column_numbers(a), values, a)


def unit_lower(a: Tensor) -> Tensor:
    return with_diagonal(lower(a), 1)


def identity(like: Tensor, columns: int) -> Tensor:
    """With the batch, the rows and the dtype of `like`."""
    shape = (*like.shape[:-1], columns)
    return ew.convert(views.iota(shape, -2) == views.iota(shape, -1), like.dtype)


def diagonal(a: Tensor, below: int = 0) -> Tensor:
    rows, columns = a.shape[-2:]
    flat, length = views.reshape(a, (*a.shape[:-2], rows * columns)), min(rows - below, columns)
    return flat[..., below * columns :: columns + 1][..., :length]


def product(a: Tensor, *others: Tensor) -> Tensor:
    """In full precision, whatever the default is."""
    for b in others:
        a = matmul(a, b)
    return a


def take_rows(a: Tensor, order: Tensor) -> Tensor:
    return indexing.gather(a, *(views.iota(order.shape, axis) for axis in range(a.ndim - 2)), order)
