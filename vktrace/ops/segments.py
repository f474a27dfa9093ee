"""Reductions over groups of rows: each is a scatter into an array that holds its identity."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ConcretizationError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import views


def _segment_count(name: str, ids: Tensor, requested: int | None) -> int:
    try:
        count = int(ids.max()) + 1 if requested is None else operator.index(requested)
    except ConcretizationError:
        raise ConcretizationError(
            f"The number of segments sets the shape of the result of {name}, so it cannot be traced.",
            "pass a Python integer as `num_segments`.",
        ) from None
    if count < 0:
        raise ArgumentError(f"{name} cannot make {count} segments.")
    return count


def _reduction(name: str, update: str, identity: Callable[[np.dtype], Any]) -> Callable[..., Tensor]:
    def reduce(
        data: Any,
        segment_ids: Any,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: Any = None,
    ) -> Tensor:
        data, ids = as_tensor(data), as_tensor(segment_ids)
        if ids.ndim != 1 or data.shape[:1] not in ((), (1,), ids.shape) or ids.dtype not in dtypes.INTEGERS:
            raise ShapeError(f"{name} needs an integer id for each row of {data.type}, but got {ids.type}.")
        if bucket_size is not None:
            raise ArgumentError(f"{name} has no buckets.", "leave `bucket_size` out.")
        shape = (_segment_count(name, ids, num_segments), *data.shape[1:])
        start = views.full(ArrayType(shape, data.dtype), identity(data.dtype))
        return getattr(start.at[ids], update)(data, mode=mode or "drop", wrap_negative_indices=False)

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = f"""Row `i` of the result joins, by `{update}`, the rows of `data` whose id is `i`.

    Rows whose id is negative or too large are dropped, unless `mode` is "clip". Under `jit`, give
    `num_segments`. `indices_are_sorted` and `unique_indices` are promises that no result depends on.

    >>> vktrace.ops.{name}(jnp.ones(3), jnp.array([0, 0, 1])).shape
    (2,)
    """
    return reduce


segment_sum = _reduction("segment_sum", "add", lambda dtype: 0)
segment_prod = _reduction("segment_prod", "multiply", lambda dtype: 1)
segment_max = _reduction("segment_max", "max", lambda dtype: dtypes.extremes(dtype)[0])
segment_min = _reduction("segment_min", "min", lambda dtype: dtypes.extremes(dtype)[1])
