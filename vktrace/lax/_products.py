"""Matrix products over any axes."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor, type_of
from vktrace.ops.elementwise import convert
from vktrace.ops.matmul import contract
from vktrace.ops.promotion import ArrayLike, DTypeLike, many_axes, promote, warn_if_imaginary_part_is_lost

AxisPairs = tuple[Sequence[int], Sequence[int]]


class Precision(enum.Enum):
    """How float32 is multiplied. `DEFAULT` follows `default_matmul_precision`."""

    DEFAULT = "default"
    HIGH = "high"
    HIGHEST = "highest"


def result_dtype(operand: Tensor, preferred: DTypeLike) -> np.dtype:
    dtype = operand.dtype if preferred is None else dtypes.canonical(preferred)
    warn_if_imaginary_part_is_lost(operand.dtype, dtype)
    return dtype


@fused("lhs", "rhs")
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: tuple[AxisPairs, AxisPairs],
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Tensor:
    """Sum products over the contracted axes. The result has the batch axes, then `lhs`'s, then `rhs`'s.

    `dimension_numbers` is `((lhs contracted, rhs contracted), (lhs batch, rhs batch))`.

    >>> lax.dot_general(jnp.ones((2, 3)), jnp.ones((4, 3)), (((1,), (1,)), ((), ()))).shape
    (2, 4)
    """
    a, b = promote(lhs, rhs)
    contracted, batch = dimension_numbers
    sides = []
    for x, summed, shared in zip((a, b), contracted, batch, strict=True):
        axes = many_axes((*summed, *shared), x.ndim)
        sides.append((axes[: len(summed)], axes[len(summed) :]))
    contracted, batch = zip(*sides, strict=True)
    dtype = result_dtype(a, preferred_element_type)
    if a.dtype == dtypes.BOOL:
        counts = contract(
            convert(a, dtypes.INT32), convert(b, dtypes.INT32), contracted, batch, None, precision
        )
        return convert(counts, dtype)
    return contract(a, b, contracted, batch, dtype, precision)


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    dimension_numbers: tuple[AxisPairs, AxisPairs] | None = None,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Tensor:
    """The product of vectors and matrices, or with `dimension_numbers` the same as `dot_general`."""
    if dimension_numbers is None:
        a, b = type_of(lhs), type_of(rhs)
        if not {a.ndim, b.ndim} <= {1, 2}:
            raise ShapeError(f"dot needs vectors or matrices, but got {a} and {b}.", "use `dot_general`.")
        dimension_numbers = ((a.ndim - 1,), (0,)), ((), ())
    return dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type)


def batch_matmul(lhs: ArrayLike, rhs: ArrayLike, precision: Any = None) -> Tensor:
    """Multiply the matrices in the last two axes. The other axes must be equal."""
    a, b = type_of(lhs), type_of(rhs)
    if a.ndim != b.ndim or a.ndim < 2:
        raise ShapeError(f"batch_matmul needs stacks of matrices of one rank, but got {a} and {b}.")
    batch = tuple(range(a.ndim - 2))
    return dot_general(lhs, rhs, (((a.ndim - 1,), (a.ndim - 2,)), (batch, batch)), precision)
