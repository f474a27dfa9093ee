"""Reductions over sliding windows, and the gradients of pooling.

As in XLA, padding and the holes of a dilated operand take no part, and the initial value counts once.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vktrace.compiler.primitives import copy
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.core.types import ArrayType, Shape
from vktrace.jax_plugin._translation.elementwise import like
from vktrace.jax_plugin._translation.indexing import scatter_with
from vktrace.jax_plugin._translation.operation import Operation, Region, apply_to_elements
from vktrace.jax_plugin._translation.reductions import fold, is_identity, known_reduction
from vktrace.jax_plugin._translation.registry import rule
from vktrace.lax import scan
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views
from vktrace.ops.complex import is_complex
from vktrace.ops.reductions import Reduction, reduce_max, reduce_min, reduce_sum
from vktrace.ops.windows import overlap_add, windows

# A window of up to this many elements is gone through in one formula, and a larger one by a loop.
MAX_UNROLLED = 27


class _Sliding(NamedTuple):
    """How windows slide along `axes`. Along the others each element is a window of its own."""

    padding: views.Padding
    axes: Sequence[int]
    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]

    @staticmethod
    def of(op: Operation, rank: int) -> "_Sliding":
        names = "window_dimensions", "window_strides", "window_dilations", "base_dilations"
        sizes, strides, dilations, spacing = (op.get(name, (1,) * rank) for name in names)
        padding = tuple(
            (*ends, step - 1) for ends, step in zip(op.pairs("padding", rank), spacing, strict=True)
        )
        axes = [axis for axis in range(rank) if sizes[axis] > 1 or strides[axis] > 1]
        return _Sliding(
            padding, axes, *([each[axis] for axis in axes] for each in (sizes, strides, dilations))
        )

    @property
    def has_gaps(self) -> bool:
        return any(width > 0 for widths in self.padding for width in widths)

    def over(self, x: Tensor, fill: float = 0) -> Tensor:
        """[*windows, *offsets]."""
        return windows(views.pad(x, self.padding, fill), *self[1:])

    def flat(self, x: Tensor, fill: float = 0) -> Tensor:
        """[*windows, offset]."""
        slid = self.over(x, fill)
        return views.reshape(slid, (*slid.shape[: x.ndim], math.prod(self.sizes)))

    def inside(self, shape: Shape) -> Tensor:
        """[*windows, offset]: which are elements of an operand of this shape."""
        return self.flat(views.full(ArrayType(shape, dtypes.BOOL), True), False)


def in_turn(
    step: Callable[[list[Tensor], list[Tensor]], list[Tensor]], state: list[Tensor], arrays: Sequence[Tensor]
) -> list[Tensor]:
    """Update `state` with each slice along the last axis of `arrays`."""
    count = arrays[0].shape[-1]
    if count > MAX_UNROLLED:
        return scan(lambda *both: (step(*both), None), state, [views.move_axis(x, -1, 0) for x in arrays])[0]
    for offset in range(count):
        state = step(
            state, [views.reshape(views.cut_axis(x, -1, offset, offset + 1), x.shape[:-1]) for x in arrays]
        )
    return state


@rule("stablehlo.reduce_window")
def _reduce_window(op: Operation, *operands: Tensor) -> list[Tensor]:
    if not op.result_types[0].size:
        return [views.zeros(type) for type in op.result_types]
    (region,), shape = op.regions, op.result_types[0].shape
    converted = [ew.convert(x, type.dtype) for x, type in zip(operands, op.result_types * 2, strict=True)]
    arrays, starts = converted[: len(operands) // 2], converted[len(operands) // 2 :]
    sliding, reduction = _Sliding.of(op, len(shape)), known_reduction(region)
    offsets = range(len(shape), len(shape) + len(sliding.axes))
    if reduction is reduce_sum and (spread := _spread_over_windows(arrays[0], sliding, shape)) is not None:
        return [_with_start(spread, starts[0])]
    if reduction is not None:
        return fold(region, [sliding.over(arrays[0], reduction.identity(arrays[0].dtype))], starts, offsets)
    if not sliding.has_gaps and math.prod(sliding.sizes) > MAX_UNROLLED:
        return fold(region, [sliding.over(x) for x in arrays], starts, offsets)
    traced = region.traced()

    def step(totals: list[Tensor], elements: list[Tensor]) -> list[Tensor]:
        joined = apply_to_elements(traced, [*totals, *elements[1:]])
        return [ew.select(elements[0], *pair) for pair in zip(joined, totals, strict=True)]

    slid = [sliding.inside(arrays[0].shape), *map(sliding.flat, arrays)]
    return in_turn(step, [views.broadcast_to(start, shape) for start in starts], slid)


def _with_start(total: Tensor, start: Tensor) -> Tensor:
    return total if is_identity(reduce_sum, start) else ew.add(views.broadcast_to(start, total.shape), total)


def _spread_over_windows(padded: Tensor, sliding: _Sliding, shape: Shape) -> Tensor | None:
    """The sums of windows over mostly zeros, which is how JAX writes the gradient of a sum of windows.

    Each element that was there before the padding is added to the windows that reach it, so no zero is read.
    """
    assert isinstance(padded, Tracer)
    node = padded.recorder.producers.get(padded.value)
    if node is None or node.primitive is not views.pad_p or node.params["fill"] != 0:
        return None
    x, padding = Tracer(padded.recorder, node.inputs[0]), node.params["padding"]
    is_dense = not any(map(any, sliding.padding)) and all(stride == 1 for stride in sliding.strides)
    if not is_dense or not 0 < 2 * x.size <= padded.size:
        return None
    widths, lengths, strides = list(padding), [], []
    for axis, size, dilation in zip(sliding.axes, sliding.sizes, sliding.dilations, strict=True):
        (before, _, between), reach = padding[axis], (size - 1) * dilation
        lengths.append(max((x.shape[axis] - 1) * (between + 1) + reach + 1, shape[axis] + reach - before))
        strides.append(between + 1)
        widths[axis] = before - reach, shape[axis] + reach - before - lengths[-1], 0
    repeated = views.restore_axes(x, range(x.ndim, x.ndim + len(lengths)), (*x.shape, *sliding.sizes))
    return views.pad(overlap_add(repeated, lengths, sliding.axes, strides, sliding.dilations), widths)


@rule("stablehlo.select_and_scatter")
def _select_and_scatter(op: Operation, x: Tensor, source: Tensor, start: Tensor) -> Tensor:
    (select, scatter), sliding = op.regions, _Sliding.of(op, x.ndim)
    source, start = (ew.convert(each, op.result_type.dtype) for each in (source, start))
    if not source.size or not x.size:
        return views.broadcast_to(start, x.shape)
    # Stored, because every element of a window asks for it.
    chosen = copy(_chosen_offsets(select, sliding, x))
    if scatter.combiner() is not ew.add:
        places = sliding.flat(views.reshape(views.iota([x.size]), x.shape), -1)
        place = views.reshape(
            indexing.take_along_last(places, views.reshape(chosen, (*chosen.shape, 1))), source.shape
        )
        (flat,) = scatter_with(scatter, [views.broadcast_to(start, [x.size])], [source], [place])
        return views.reshape(flat, x.shape)
    shape, offsets = (*source.shape, *sliding.sizes), range(x.ndim, x.ndim + len(sliding.axes))
    offset = views.broadcast_to(views.reshape(views.iota([math.prod(sliding.sizes)]), sliding.sizes), shape)
    source = views.restore_axes(source, offsets, shape)
    shares = ew.select(ew.equal(offset, views.restore_axes(chosen, offsets, shape)), source, like(source, 0))
    lengths = [x.shape[axis] + sum(sliding.padding[axis]) for axis in sliding.axes]
    total = overlap_add(shares, lengths, sliding.axes, sliding.strides, sliding.dilations)
    return _with_start(
        views.pad(total, [(-before, -after, 0) for before, after, _ in sliding.padding]), start
    )


def _chosen_offsets(select: Region, sliding: _Sliding, x: Tensor) -> Tensor:
    """Going through a window, each element takes over unless `select(the choice so far, element)` holds."""
    traced = select.traced()
    if math.prod(sliding.sizes) > MAX_UNROLLED and select.combiner() is ew.less_equal and not is_complex(x):
        keeps_smaller = traced.graph.nodes[0].inputs == traced.graph.inputs
        return _first_extreme(reduce_min if keeps_smaller else reduce_max, sliding, x)
    slid = sliding.flat(x)

    def step(state: list[Tensor], elements: list[Tensor]) -> list[Tensor]:
        (offset, value), (is_inside, own_offset, own_value) = state, elements
        (holds,) = apply_to_elements(traced, [value, own_value])
        takes_over = is_inside & ~(holds & ew.less_equal(like(offset, 0), offset))
        return [ew.select(takes_over, own_offset, offset), ew.select(takes_over, own_value, value)]

    each = slid.type.with_shape(slid.shape[:-1])
    nothing_yet = [views.full(each.with_dtype(dtypes.INT32), -1), views.zeros(each)]
    return in_turn(step, nothing_yet, [sliding.inside(x.shape), views.iota(slid.shape, -1), slid])[0]


def _first_extreme(extreme: Reduction, sliding: _Sliding, x: Tensor) -> Tensor:
    """The same for `>=` or `<=`. A NaN takes over from anything, and then anything takes over from it."""
    identity = extreme.identity(x.dtype)
    slid, last = sliding.flat(x, identity), [x.ndim]
    offset, count = views.iota(slid.shape, -1), slid.shape[-1]
    counts = sliding.inside(x.shape)
    last_nan = views.full(ArrayType(slid.shape[:-1], dtypes.INT32), -1)
    if x.dtype in dtypes.FLOATS:
        last_nan = reduce_max.over(ew.select(ew.is_nan(slid), offset, like(offset, -1)), last)
        counts = counts & ew.less(views.restore_axes(last_nan, last, slid.shape), offset)
    best = extreme.over(ew.select(counts, slid, like(slid, identity)), last)
    is_best = counts & ew.equal(slid, views.restore_axes(best, last, slid.shape))
    first = reduce_min.over(ew.select(is_best, offset, like(offset, count)), last)
    return ew.select(ew.less(first, like(first, count)), first, last_nan)
