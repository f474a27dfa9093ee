"""The batched matrix product."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes, options
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.primitive import Primitive
from vktrace.core.reference import widened
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import views
from vktrace.ops.checks import check_dtype, check_same_dtype
from vktrace.ops.elementwise import convert

# From the fastest to the most accurate. "high" multiplies float32 in three parts of 16 bits.
_BY_ACCURACY = ("tensorfloat32", "high", "highest")
_PRECISIONS = {name.lower(): meaning for name, meaning in options.PRECISIONS.items()}


def canonical_precision(precision: Any) -> str:
    """One of `_BY_ACCURACY`, from a string, a `lax.Precision`, or several, of which the strictest counts.

    None and `DEFAULT` stand for the option `jax_default_matmul_precision`.
    """
    if isinstance(precision, tuple | list):
        return max(map(canonical_precision, precision), key=_BY_ACCURACY.index)
    name = getattr(precision, "name", precision)
    name = name.lower() if isinstance(name, str) else name
    if name in options.DEFAULT_PRECISIONS:
        return options.PRECISIONS.get(options.in_force().jax_default_matmul_precision or "", "highest")
    if name not in _PRECISIONS:
        raise ArgumentError(
            f"precision={precision!r} is not known.", 'use "tensorfloat32", "high" or "highest".'
        )
    return _PRECISIONS[name]


def _matmul_type(a: ArrayType, b: ArrayType, dtype: np.dtype, precision: str) -> ArrayType:
    check_same_dtype("matmul", [a, b])
    check_dtype("matmul", a, dtypes.NUMBERS)
    if min(a.ndim, b.ndim) < 2 or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"matmul cannot multiply {a} by {b}.")
    return ArrayType((*a.shape[:-1], b.shape[-1]), dtype, a.weak_type and b.weak_type and dtype == a.dtype)


def swap_last(x: Tensor) -> Tensor:
    return views.move_axis(x, -1, -2)


def _mixed(a: Tensor, b: Tensor, dtype: np.dtype, precision: str) -> Tensor:
    """A cotangent has the result's dtype, which may be wider than the operands'."""
    common = dtypes.promote(frozenset({(a.dtype, False), (b.dtype, False)}))[0]
    return matmul(convert(a, common), convert(b, common), dtype, precision)


def _matmul_batch(operands: Sequence[Tensor], batched: Sequence[bool], size: int, **params: Any) -> Any:
    a, b = operands
    if all(batched):
        return [matmul(a, b, **params)], [True]
    # A matrix that all examples share meets them as extra rows or columns, so that it is read only once.
    if batched[0]:
        rows = views.reshape(views.move_axis(a, 0, -3), (*b.shape[:-2], size * a.shape[-2], a.shape[-1]))
        product = views.reshape(matmul(rows, b, **params), (*b.shape[:-2], size, a.shape[-2], b.shape[-1]))
        return [views.move_axis(product, -3, 0)], [True]
    (product,), _ = _matmul_batch([swap_last(b), swap_last(a)], [True, False], size, **params)
    return [swap_last(product)], [True]


def _matmul_numpy(a: np.ndarray, b: np.ndarray, dtype: np.dtype, precision: str) -> np.ndarray:
    if a.dtype in dtypes.INTEGERS:
        return a.astype(dtype) @ b.astype(dtype)
    return widened(a) @ widened(b)


# [..., m, k] x [..., k, n] -> [..., m, n] of `dtype`. Floats accumulate in float32.
matmul_p = Primitive(
    "matmul",
    infer=_matmul_type,
    numpy=_matmul_numpy,
    jvp=(
        lambda tangent, out, a, b, **params: matmul(tangent, b, **params),
        lambda tangent, out, a, b, **params: matmul(a, tangent, **params),
    ),
    transpose=(
        lambda cotangent, out, a, b, dtype, precision: _mixed(cotangent, swap_last(b), a.dtype, precision),
        lambda cotangent, out, a, b, dtype, precision: _mixed(swap_last(a), cotangent, b.dtype, precision),
    ),
    joint_batch=_matmul_batch,
)


def matmul(a: Tensor, b: Tensor, dtype: np.dtype | None = None, precision: Any = "highest") -> Tensor:
    dtype = dtype or a.dtype
    if a.dtype != dtype and not {a.dtype, dtype} <= dtypes.COMPUTED_IN_FLOAT32:
        common = dtypes.promote(frozenset({(a.dtype, False), (dtype, False)}))[0]
        return convert(matmul(convert(a, common), convert(b, common), None, precision), dtype)
    return matmul_p(a, b, dtype=dtype, precision=canonical_precision(precision))


def contract(
    a: Tensor,
    b: Tensor,
    contracting: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    dtype: np.dtype | None = None,
    precision: Any = "highest",
) -> Tensor:
    """Sum products over pairs of axes. The result has the batch axes, then the rest of `a`, then of `b`."""
    for kind, (left, right) in (("contracted", contracting), ("batch", batch)):
        if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
            raise ShapeError(
                f"The {kind} axes {tuple(left)} of {a.type} and {tuple(right)} of {b.type} differ in length."
            )
    free_a = [axis for axis in range(a.ndim) if axis not in (*contracting[0], *batch[0])]
    free_b = [axis for axis in range(b.ndim) if axis not in (*contracting[1], *batch[1])]
    outer = [a.shape[axis] for axis in batch[0]]
    rows, columns = [a.shape[axis] for axis in free_a], [b.shape[axis] for axis in free_b]
    depth = math.prod(a.shape[axis] for axis in contracting[0])
    a = views.reshape(
        views.transpose(a, [*batch[0], *free_a, *contracting[0]]), (*outer, math.prod(rows), depth)
    )
    b = views.reshape(
        views.transpose(b, [*batch[1], *contracting[1], *free_b]), (*outer, depth, math.prod(columns))
    )
    return views.reshape(matmul(a, b, dtype, precision), (*outer, *rows, *columns))
