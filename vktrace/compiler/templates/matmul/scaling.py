"""Prepares the float32 operands of a large product for one product of float16, which has TF32's digits.

An array is scaled by the power of two that takes its largest number to the top of float16's range. All that
are within 2^28 of that then keep their 11 bits. A square block is *unfit* if it holds any other but zero, or
an infinity or NaN, and the kernel multiplies those blocks from the float32 array instead.
Nothing here depends on which axis is summed, so a product and its gradients share one copy.
"""

import math
from typing import NamedTuple

from vktrace.compiler.passes.simplify import beneath, producer
from vktrace.compiler.sizes import ceil_div
from vktrace.compiler.target import Target
from vktrace.compiler.templates.rows.template import fold_rows
from vktrace.core.dtypes import FLOAT16, FLOAT32, INT32
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.matmul import swap_last
from vktrace.ops.reductions import reduce_max, reduce_or
from vktrace.ops.view_family import is_regular_view

BLOCK = 64
SMALLEST_NORMAL_FLOAT16 = 2.0**-14
# The largest number is scaled to between 2^14 and 2^15.
TOP_EXPONENT = 14
EXPONENT_BIAS, MANTISSA_BITS = 127, 23


class Scaled(NamedTuple):
    """A batch of matrices, which are `halves * 2**exponent` outside their unfit blocks."""

    # Finite, and padded with zeros to whole blocks.
    halves: Tensor
    is_unfit: Tensor
    exponent: Tensor


def repeats_elements(x: Tensor) -> bool:
    """Whether the traced `x` is a view that is far larger than its array, as a convolution's patches are."""
    assert isinstance(x, Tracer)
    value = x.value
    while (node := x.recorder.producers.get(value)) and is_regular_view(node.primitive):
        value = node.inputs[0]
    return x.size > 2 * value.type.size


def as_stored(x: Tensor) -> tuple[Tensor, bool]:
    """The matrices `x`, or those whose transposes they are if that is a view, and which of the two."""
    flipped = producer(beneath(x, views.reshape_p), views.transpose_p)
    if flipped is None:
        return x, False
    order, source = list(flipped.params["order"]), flipped.operand
    # After the batch axes, two runs of axes must have traded places.
    first = next(place for place, axis in enumerate(order) if axis != place)
    cut = order[first]
    is_swap = order[first:] == [*range(cut, source.ndim), *range(first, cut)]
    shape = math.prod(source.shape[:first]), math.prod(source.shape[first:cut]), math.prod(source.shape[cut:])
    if is_swap and shape == (x.shape[0], x.shape[2], x.shape[1]):
        return views.reshape(source, shape), True
    return (swap_last(x), True) if order[-2:] == [source.ndim - 1, source.ndim - 2] else (x, False)


def scaled(x: Tensor, target: Target) -> Scaled:
    stored, is_transposed = as_stored(x)
    halves, is_unfit, exponent = _scaled(stored, target)
    if is_transposed:
        halves, is_unfit = swap_last(halves), swap_last(is_unfit)
    return Scaled(halves, is_unfit, exponent)


def _finite(x: Tensor) -> Tensor:
    return ew.select(ew.is_finite(x), x, views.zeros(x.type))


def _scaled(x: Tensor, target: Target) -> Scaled:
    peak = fold_rows(reduce_max, abs(_finite(x)), (0, 1, 2), target)
    exponent = (ew.bitcast(peak, dtype=INT32) >> MANTISSA_BITS) - (EXPONENT_BIAS + TOP_EXPONENT)
    exponent = ew.maximum(exponent, views.full(exponent.type, 1 - EXPONENT_BIAS))
    scale = ew.bitcast((EXPONENT_BIAS - exponent) << MANTISSA_BITS, dtype=FLOAT32)

    # Each block is one row of a reduction, whose kernel stores the halves too.
    count, down, across = len(x), *(ceil_div(length, BLOCK) for length in x.shape[1:])
    grid = views.reshape(views.grow(x, down * BLOCK, across * BLOCK), (count, down, BLOCK, across, BLOCK))
    blocks = views.reshape(views.move_axis(grid, 2, 3), (count * down * across, BLOCK * BLOCK))
    halves = ew.convert(_finite(blocks) * views.broadcast_to(scale, blocks.shape), FLOAT16)
    is_lost = (abs(ew.convert(halves, FLOAT32)) < SMALLEST_NORMAL_FLOAT16) & (blocks != 0)
    halves = views.move_axis(views.reshape(halves, (count, down, across, BLOCK, BLOCK)), 3, 2)
    return Scaled(
        views.reshape(halves, (count, down * BLOCK, across * BLOCK)),
        views.reshape(reduce_or.over(is_lost, [1]), (count, down, across)),
        exponent,
    )
