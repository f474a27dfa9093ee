"""Contracting two tensors, which every product comes down to."""

from collections.abc import Sequence
from typing import Any

from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.numpy._options import dtype_or
from vktrace.ops import matmul, views
from vktrace.ops.promotion import DTypeLike, cast, warn_if_imaginary_part_is_lost

AxisPairs = tuple[Sequence[int], Sequence[int]]


def contract(
    a: Tensor, b: Tensor, summed: AxisPairs, batch: AxisPairs, dtype: DTypeLike, precision: Any
) -> Tensor:
    """`ops.matmul.contract` for operands of any one dtype, with a user's `dtype`."""
    weak = a.weak_type and b.weak_type and dtype is None
    dtype = dtype_or(dtype, a.dtype)
    warn_if_imaginary_part_is_lost(a.dtype, dtype)
    if a.dtype == dtypes.BOOL:
        return cast(
            contract(cast(a, dtypes.INT32), cast(b, dtypes.INT32), summed, batch, None, precision), dtype
        )
    if summed[0] or summed[1]:
        return matmul.contract(a, b, summed, batch, dtype, precision)
    # With nothing to sum it is an elementwise product, which fuses with its neighbours.
    matmul.canonical_precision(precision)
    a, b = (
        views.transpose(x, [*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
        for x, axes in zip((a, b), batch, strict=True)
    )
    shared = len(batch[0])
    left = views.reshape(a, a.shape + (1,) * (b.ndim - shared))
    right = views.reshape(b, b.shape[:shared] + (1,) * (a.ndim - shared) + b.shape[shared:])
    wide = dtypes.promote(frozenset({(a.dtype, False), (dtype, False)}))[0]
    return cast(cast(left, wide) * cast(right, wide), dtype, weak)
