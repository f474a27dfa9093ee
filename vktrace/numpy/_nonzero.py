"""The positions of nonzero elements, whose number depends on the data."""

import math
from typing import Any

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.numpy._joining import stack
from vktrace.numpy._options import size_or_count
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.indexing import scatter
from vktrace.ops.options import check_rank
from vktrace.ops.promotion import ArrayLike, as_position, cast, truth
from vktrace.ops.reductions import cumulative_sum

__all__ = ["argwhere", "flatnonzero", "nonzero"]


@fused("mask", "fills")
def _positions(mask: Tensor, size: int, fills: tuple[ArrayLike, ...]) -> tuple[Tensor, ...]:
    flat = mask.ravel()
    # A running count gives each true element its slot. The others aim past the end, and are dropped.
    slots = cumulative_sum(cast(flat, dtypes.INT32)) - 1
    slots = ew.select(flat, slots, views.full(slots.type, size))
    found = scatter(
        views.full(ArrayType((size,), dtypes.INT32), -1), views.iota(flat.shape), slots, mode="set"
    )
    positions = []
    for axis, fill in enumerate(fills):
        stride = math.prod(mask.shape[axis + 1 :])
        position = found // stride if stride > 1 else found
        position = position % mask.shape[axis] if axis else position
        positions.append(
            ew.select(found < 0, views.broadcast_to(cast(fill, dtypes.INT32), (size,)), position)
        )
    return tuple(map(as_position, positions))


def nonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> tuple[Tensor, ...]:
    """The positions of the nonzero elements, one array for each axis.

    Under `jit` it needs a `size`, to which the result is cut or padded with `fill_value`.

    >>> jnp.nonzero(jnp.array([0, 3, 0, 5]), size=3, fill_value=-1)[0].tolist()
    [1, 3, -1]
    """
    check_rank("nonzero", a, 1)
    mask = truth(a)
    fills = (
        fill_value
        if isinstance(fill_value, tuple)
        else (0 if fill_value is None else fill_value,) * mask.ndim
    )
    if len(fills) != mask.ndim:
        raise ArgumentError(f"nonzero needs one fill_value for each axis of {mask.type}, not {len(fills)}.")
    return _positions(mask, size_or_count("nonzero", size, mask), fills)


def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Tensor:
    """The positions of the nonzero elements in the flattened array."""
    return nonzero(truth(a).ravel(), size=size, fill_value=fill_value)[0]


def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Tensor:
    """The positions of the nonzero elements, one row for each."""
    mask = truth(a)
    rows = stack(nonzero(mask if mask.ndim else mask[None], size=size, fill_value=fill_value), 1)
    return rows[:, : mask.ndim]
