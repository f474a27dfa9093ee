"""Prepares the float32 operands of a large product for one product of float16, which has TF32's digits.

Each square block of an array is scaled by the power of two that takes its largest number to the top of
float16's range. All that are within 2^28 of that then keep their 11 bits. A block is *unfit* if it holds any
other but zero, or an infinity or NaN, and the kernel multiplies those blocks from the float32 array instead.
Nothing here depends on which axis is summed, so a product and its gradients share one copy.
"""

import math
from typing import NamedTuple

from vktrace.compiler.passes.simplify import beneath, producer
from vktrace.compiler.sizes import ceil_div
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
EXPONENT_BIAS, MANTISSA_BITS = 127, 23
# The biased exponent that a block's largest number is given, which lies between 2^14 and 2^15 then.
TOP = EXPONENT_BIAS + 14


class Scaled(NamedTuple):
    """A batch of matrices, whose fit blocks are `halves * 2**(exponent - TOP)`."""

    # Finite, and padded with zeros to whole blocks.
    halves: Tensor
    # These have one element for each block. One of nothing but zeros has the exponent 0.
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


def scaled(x: Tensor) -> Scaled:
    stored, is_transposed = as_stored(x)
    return Scaled(*map(swap_last, _scaled(stored))) if is_transposed else _scaled(stored)


def _scaled(x: Tensor) -> Scaled:
    """Each block is one row of two reductions, so one kernel does it all, and reads `x` once."""
    count, down, across = len(x), *(ceil_div(length, BLOCK) for length in x.shape[1:])
    grid = views.reshape(views.grow(x, down * BLOCK, across * BLOCK), (count, down, BLOCK, across, BLOCK))
    blocks = views.reshape(views.move_axis(grid, 2, 3), (count * down * across, BLOCK * BLOCK))
    finite = ew.select(ew.is_finite(blocks), blocks, views.zeros(blocks.type))

    peak = ew.bitcast(reduce_max.over(abs(finite), [1]), dtype=INT32)
    # With a smaller exponent, the scale would be beyond float32.
    exponent = ew.maximum(peak >> MANTISSA_BITS, views.full(peak.type, TOP - EXPONENT_BIAS))
    scale = ew.bitcast((EXPONENT_BIAS + TOP - exponent) << MANTISSA_BITS, dtype=FLOAT32)
    halves = ew.convert(finite * views.restore_axes(scale, [1], blocks.shape), FLOAT16)
    is_lost = (abs(ew.convert(halves, FLOAT32)) < SMALLEST_NORMAL_FLOAT16) & (blocks != 0)

    halves = views.move_axis(views.reshape(halves, (count, down, across, BLOCK, BLOCK)), 3, 2)
    return Scaled(
        views.reshape(halves, (count, down * BLOCK, across * BLOCK)),
        views.reshape(reduce_or.over(is_lost, [1]), (count, down, across)),
        views.reshape(ew.select(peak != 0, exponent, views.zeros(peak.type)), (count, down, across)),
    )
