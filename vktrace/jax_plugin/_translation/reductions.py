"""Reductions over whole axes, with any region."""

import math
from collections.abc import Sequence

from vktrace.core.tensor import Tensor
from vktrace.jax_plugin._translation.known import known_scalar
from vktrace.jax_plugin._translation.operation import Operation, Region, apply_to_elements
from vktrace.jax_plugin._translation.positions import extreme_and_position
from vktrace.jax_plugin._translation.registry import rule
from vktrace.ops import elementwise as ew
from vktrace.ops import reductions, views
from vktrace.ops.reductions import Reduction

_BY_COMBINER = {
    each.combine: each for each in vars(reductions).values() if isinstance(each, reductions.Reduction)
}


def known_reduction(region: Region) -> Reduction | None:
    """The primitive that folds as this region does, if there is one."""
    combiner = region.combiner()
    return _BY_COMBINER.get(combiner) if isinstance(combiner, ew.Elementwise) else None


def is_identity(reduction: Reduction, start: Tensor) -> bool:
    known = known_scalar(start)
    return known is not None and known.item() == reduction.identity(start.dtype)


def fold(
    region: Region, arrays: Sequence[Tensor], starts: Sequence[Tensor], axes: Sequence[int]
) -> list[Tensor]:
    """Fold `axes` of the arrays, and the scalars `starts`, with a region. It may work in wider dtypes."""
    arrays, starts = (
        [ew.convert(x, type.dtype) for x, type in zip(group, region.result_types, strict=True)]
        for group in (arrays, starts)
    )
    if (reduction := known_reduction(region)) is None:
        if best := extreme_and_position(region.traced(), arrays, axes):
            return region.on_arrays(*(views.broadcast_to(x, best[0].shape) for x in starts), *best)
        return _fold_in_pairs(region, arrays, starts, sorted(axes))
    total = reduction.over(arrays[0], axes)
    if is_identity(reduction, starts[0]):
        return [total]
    return [reduction.combine(views.broadcast_to(starts[0], total.shape), total)]


def _fold_in_pairs(
    region: Region, arrays: Sequence[Tensor], starts: Sequence[Tensor], axes: Sequence[int]
) -> list[Tensor]:
    """Each round joins neighbours, which halves the rows and keeps their order."""
    traced, shape = region.traced(), arrays[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    outer, length = [shape[axis] for axis in kept], math.prod(shape[axis] for axis in axes)
    rows = [views.reshape(views.transpose(x, [*kept, *axes]), [*outer, length]) for x in arrays]

    def part(start: int, stop: int, stride: int = 1) -> list[Tensor]:
        return [views.cut_axis(x, -1, start, stop, stride) for x in rows]

    # An odd round leaves its last element over. Each such one comes before those that were left earlier.
    left_over = []
    while length:
        if length % 2:
            left_over.append([views.reshape(x, outer) for x in part(length - 1, length)])
        length //= 2
        if length:
            rows = apply_to_elements(traced, [*part(0, 2 * length, 2), *part(1, 2 * length, 2)])
    totals = [views.broadcast_to(start, outer) for start in starts]
    for later in reversed(left_over):
        totals = apply_to_elements(traced, [*totals, *later])
    return totals


@rule("stablehlo.reduce")
def _reduce(op: Operation, *operands: Tensor) -> list[Tensor]:
    count = len(operands) // 2
    return fold(op.regions[0], operands[:count], operands[count:], op["dimensions"])
