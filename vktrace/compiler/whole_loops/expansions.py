"""Spells operations in the few that a loop's kernel knows: formulas, reductions and products.

Some of these do much more work than the operation's own kernel would. The estimate of time sees that.
"""

import math
from collections.abc import Sequence

import numpy as np

from vktrace.compiler.passes.simplify import beneath, producer
from vktrace.compiler.primitives import rearranged
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views
from vktrace.ops.matmul import matmul, swap_last
from vktrace.ops.promotion import widened_if_half
from vktrace.ops.reductions import Cumulative, reduce_max, reduce_min, reduce_product, reduce_sum

# A smaller matrix is read in whatever order it has.
SMALLEST_REARRANGED = 1024
# With this many, the depth of a product keeps a subgroup busy.
LONG_DEPTH = 128
_REDUCTIONS = {"add": reduce_sum, "multiply": reduce_product, "minimum": reduce_min, "maximum": reduce_max}


def product(a: Tensor, b: Tensor, dtype: np.dtype, is_fixed: Sequence[bool]) -> Tensor:
    """In the dtype of the sum. A matrix that never changes is first put in the order that reads fastest."""
    a = swap_last(_in_reading_order(swap_last(a))) if is_fixed[0] else a
    b = _in_reading_order(b) if is_fixed[1] else b
    wide = dtypes.INT32 if dtype in dtypes.INTEGERS and dtype.itemsize < 4 else dtypes.widened(dtype)
    return ew.convert(matmul(ew.convert(a, wide), ew.convert(b, wide)), dtype)


def _in_reading_order(matrix: Tensor) -> Tensor:
    """`matrix` is [depth, results]. Neighbouring results are best, if they make whole vectors."""
    depth, results = matrix.shape[-2:]
    if depth * results < SMALLEST_REARRANGED:
        return matrix
    is_along_depth = depth >= LONG_DEPTH and (results % 4 > 0 or results < 32)
    stored = swap_last(matrix) if is_along_depth else matrix
    if producer(beneath(stored, views.reshape_p), views.transpose_p):
        stored = rearranged(stored)
    return swap_last(stored) if is_along_depth else stored


def cumulative(primitive: Cumulative, x: Tensor) -> Tensor:
    """Each round doubles the reach of the totals."""
    totals, distance = widened_if_half(x), 1
    # Only -0 leaves every float as it is.
    is_float_sum = primitive.combine is ew.add and x.dtype in dtypes.FLOATS
    identity = -0.0 if is_float_sum else primitive.identity(totals.dtype)
    while distance < x.shape[-1]:
        padding = [(0, 0, 0)] * (x.ndim - 1) + [(distance, -distance, 0)]
        earlier = views.pad(totals, padding, identity)
        totals, distance = primitive.combine(earlier, totals), 2 * distance
    return ew.convert(totals, x.dtype)


def argsort(keys: Tensor) -> Tensor:
    """A key's rank is the number of keys that come before it."""
    shape, last = (*keys.shape, keys.shape[-1]), keys.ndim
    keys = ew.convert(keys, dtypes.INT32) if keys.dtype == dtypes.BOOL else keys
    own, other = (views.restore_axes(keys, [axis], shape) for axis in (last, last - 1))
    own_place, other_place = views.iota(shape, last - 1), views.iota(shape, last)
    is_before = (other < own) | ((other == own) & (other_place < own_place))
    if keys.dtype in dtypes.FLOATS:
        is_before = ew.select(ew.is_nan(own), ~ew.is_nan(other) | (other_place < own_place), is_before)
    ranks = views.restore_axes(
        reduce_sum.over(ew.convert(is_before, dtypes.INT32), [last]), [last - 1], shape
    )
    return reduce_sum.over(ew.select(ranks == own_place, other_place, views.zeros(ranks.type)), [last])


def update_slice(x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    """The update is padded all round, and seen through a window that moves the other way."""
    rooms = [whole - part for whole, part in zip(x.shape, update.shape, strict=True)]
    zero = views.zeros(starts[0].type)
    firsts = [room - ew.maximum(start, zero) for start, room in zip(starts, rooms, strict=True)]

    def placed(y: Tensor) -> Tensor:
        return indexing.dynamic_slice(views.pad(y, [(n, n, 0) for n in rooms]), *firsts, shape=x.shape)

    return ew.select(placed(views.full(update.type.with_dtype(dtypes.BOOL), True)), placed(update), x)


def counted_axes(x: Tensor, indices: Sequence[Tensor]) -> dict[int, int]:
    """For each axis of `x` whose index only counts along it, as one from `vmap` does, the indices' axis."""
    found: dict[int, int] = {}
    for axis, index in enumerate(indices):
        narrow = index
        while inner := producer(narrow, views.broadcast_p):
            narrow = inner.operand
        is_iota = producer(beneath(narrow, views.reshape_p), views.iota_p) and narrow.size == x.shape[axis]
        if is_iota and narrow.size in narrow.shape and narrow.shape.index(narrow.size) not in found.values():
            found[axis] = narrow.shape.index(narrow.size)
    return found


def scatter(x: Tensor, updates: Tensor, *indices: Tensor, mode: str) -> Tensor:
    """Every element looks through the updates that could be meant for it."""
    counted, rank = counted_axes(x, indices), indices[0].ndim
    free = [axis for axis in range(rank) if axis not in counted.values()]
    count = math.prod(indices[0].shape[axis] for axis in free)
    shape, last = (*x.shape, count), x.ndim

    def spread(y: Tensor) -> Tensor:
        """From the axes of the indices, and any after them, to `shape`."""
        trailing = range(rank, y.ndim)
        axes = [*counted, *(axis - rank + len(indices) for axis in trailing), last]
        moved = views.transpose(y, [*counted.values(), *trailing, *free])
        narrow = [length if axis in axes else 1 for axis, length in enumerate(shape)]
        return views.broadcast_to(views.reshape(moved, narrow), shape)

    hits = views.full(x.type.with_shape(shape).with_dtype(dtypes.BOOL), True)
    for axis in set(range(len(indices))) - set(counted):
        hits = hits & (spread(indices[axis]) == views.iota(shape, axis))
    combine, candidates = indexing.SCATTER_MODES[mode], spread(updates)
    if combine is None and count > 1:
        numbers = ew.select(hits, views.iota(shape, last), views.full(hits.type.with_dtype(dtypes.INT32), -1))
        winner = views.reshape(reduce_max.over(numbers, [last]), (*x.shape, 1))
        candidates = indexing.take_along_last(candidates, winner)
    elif count > 1:
        reduction, wide = _REDUCTIONS[mode], widened_if_half(candidates)
        candidates = reduction.over(
            ew.select(hits, wide, views.full(wide.type, reduction.identity(x.dtype))), [last]
        )
    chosen = views.reshape(candidates, x.shape)
    new = ew.convert(combine(ew.convert(x, chosen.dtype), chosen), x.dtype) if combine else chosen
    return ew.select(reduce_max.over(hits, [last]), new, x)
