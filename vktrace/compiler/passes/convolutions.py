"""What a convolution becomes: a product, one for each phase of a dilated input, or filters over lines."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from vktrace.compiler.passes import lines
from vktrace.compiler.primitives import rearranged
from vktrace.compiler.sizes import round_up
from vktrace.compiler.target import Target
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import views
from vktrace.ops.checks import replaced
from vktrace.ops.convolution import (
    Geometry,
    convolution_as_product,
    convolved_shape,
    filter_gradient,
    filter_gradient_as_product,
)
from vktrace.ops.windows import windows_p

# Each phase of a dilated input is a kernel, so there may be only a few.
MAX_PHASES = 8
# With more results for each channel, a product's tiles reuse enough of what they load.
MAX_DEPTHWISE_OUTPUTS = 4
# A longer row of taps does not fit in registers, and more rows make an invocation run too long.
MAX_TAPS, MAX_LINES = 64, 1024
# With so few taps in all, a product is mostly the padding of its tiles, however many filters there are.
MAX_SHALLOW_TAPS = 25
# The 16-bit elements of one load.
VECTOR = 8
# A shallower product is bound by its stores, however it loads.
MIN_UNFOLDED_DEPTH = 64

Convolve = Callable[[Tensor, Geometry], Tensor]


def _filters_and_result(node: Node) -> tuple[ArrayType, ArrayType]:
    """Those of the convolution that the node is, or whose gradient it is."""
    second, made = node.inputs[1].type, node.outputs[0].type
    return (made, second) if node.primitive is filter_gradient else (second, made)


def _multiplications(node: Node) -> int:
    filters, result = _filters_and_result(node)
    return result.size * math.prod(filters.shape[1:-1])


def is_depthwise(node: Node) -> bool:
    """With one channel in each group there is nothing for a matrix product to reuse."""
    filters, _ = _filters_and_result(node)
    groups, *_, inputs, outputs = filters.shape
    # A reduction numbers every term, and kernels count in 32 bits.
    fits = groups > 1 or _multiplications(node) < 1 << 31
    return fits and inputs == 1 and outputs <= MAX_DEPTHWISE_OUTPUTS and filters.dtype in dtypes.FLOATS


def _suits_strips(node: Node, target: Target) -> bool:
    """Whether it is worth the depthwise template. As a reduction, small work fuses with more."""
    filters, result = _filters_and_result(node)
    _, *window, inputs, _ = filters.shape
    is_shallow = is_depthwise(node) or math.prod(window) <= MAX_SHALLOW_TAPS
    return inputs == 1 and is_shallow and _fits_strips(filters) and result.size >= target.model.small_size


def _fits_strips(filters: ArrayType) -> bool:
    window = filters.shape[1:-2]
    if filters.dtype not in dtypes.COMPUTED_IN_FLOAT32 or math.prod(window) == 1:
        return False
    return window[-1] <= MAX_TAPS and math.prod(window[:-1]) <= MAX_LINES


def _has_few_outputs(node: Node, target: Target) -> bool:
    """As the layer has that ends in an image. Its filters' gradient would be a product with no reuse."""
    filters, _ = _filters_and_result(node)
    groups, *_, inputs, outputs = filters.shape
    is_large = node.inputs[0].type.size >= target.model.small_size and inputs >= VECTOR
    return groups == 1 and outputs <= MAX_DEPTHWISE_OUTPUTS and is_large and _fits_strips(filters)


def _gradient_by_outputs(x: Tensor, cotangent: Tensor, filters: ArrayType, geometry: Geometry) -> Tensor:
    """For one output it is that of a depthwise convolution, whose channels all have the same cotangent."""
    _, *window, inputs, outputs = filters.shape
    apart = views.reshape(views.move_axis(x, -1, 0), (inputs, *x.shape[1:-1], 1))
    own, way, gradients = filters.with_shape((inputs, *window, 1, 1)), lines.Way(True, True), []
    for output in range(outputs):
        shared = views.broadcast_to(
            views.cut_axis(cotangent, -1, output, output + 1), (inputs, *cotangent.shape[1:-1], 1)
        )
        gradient = views.move_axis(lines.filter_gradient(apart, shared, own, geometry, way), 0, -1)
        gradients.append(views.reshape(gradient, (1, *window, inputs, 1)))
    return views.concatenate(gradients, len(window) + 2)


def expand(node: Node, operands: Sequence[Tensor], channels_last: bool, target: Target) -> Tensor:
    """A convolution or a filter's gradient. `channels_last` is the order of depthwise work."""
    (x, second), geometry, dtype = operands, node.params["geometry"], node.params["dtype"]
    # Whatever is not depthwise has been given a product's order.
    way = lines.Way(channels_last or not is_depthwise(node), _suits_strips(node, target))
    by_lines = way.in_strips or (is_depthwise(node) and bool(geometry.strides))
    if not by_lines and _has_few_channels(node, target):
        return _unfolded(node, x, second)
    if node.primitive is filter_gradient:
        if by_lines:
            return lines.filter_gradient(x, second, node.outputs[0].type, geometry, way)
        if _has_few_outputs(node, target):
            return _gradient_by_outputs(x, second, node.outputs[0].type, geometry)
        return filter_gradient_as_product(x, second, **node.params)

    def convolve(filters: Tensor, geometry: Geometry) -> Tensor:
        if by_lines:
            return lines.convolve(x, filters, geometry, dtype, way)
        return convolution_as_product(x, filters, geometry, dtype, node.params["precision"])

    is_large = _multiplications(node) >= target.model.least_phased_multiplications and not way.in_strips
    skips_nothing = max((*geometry.strides, *geometry.filter_dilation), default=1) == 1
    if is_large and skips_nothing and math.prod(geometry.input_dilation) <= MAX_PHASES:
        return _in_phases(convolve, x.type, second, geometry, dtype)
    return convolve(second, geometry)


def _has_few_channels(node: Node, target: Target) -> bool:
    """As the first layer of a network has, whose patches a product would load element by element."""
    (_, *window, inputs, outputs), geometry = _filters_and_result(node)[0].shape, node.params["geometry"]
    is_large = _multiplications(node) >= target.model.least_unfolded_multiplications
    is_deep = inputs * math.prod(window) >= MIN_UNFOLDED_DEPTH
    if not (is_large and is_deep and inputs < VECTOR <= outputs // 2) or max(geometry.input_dilation) > 1:
        return False
    # Patches that do not overlap are read once, and a copy would read them no better.
    overlaps = any(size > stride for size, stride in zip(window, geometry.strides, strict=True))
    return overlaps and node.inputs[0].type.dtype in dtypes.FLOATS


def _unfolded(node: Node, x: Tensor, second: Tensor) -> Tensor:
    """The taps along the last spatial axis become channels of a copy, which are padded to whole vectors."""
    (*outer, size, inputs, outputs), geometry = _filters_and_result(node)[0].shape, node.params["geometry"]
    axis, depth = x.ndim - 2, round_up(size * inputs, VECTOR)
    padded = views.pad(x, [*[(0, 0, 0)] * axis, *geometry.input_padding()[axis:]])
    slid = windows_p(
        padded, axis=axis, size=size, stride=geometry.strides[-1], dilation=geometry.filter_dilation[-1]
    )
    wide = rearranged(views.grow(views.reshape(slid, (*slid.shape[:-2], size * inputs)), depth))
    plain = Geometry(*((*entry[:-1], last) for entry, last in zip(geometry, (1, (0, 0), 1, 1), strict=True)))  # type: ignore[arg-type]
    params = {**node.params, "geometry": plain}
    if node.primitive is filter_gradient:
        params["shape"] = (*outer, 1, depth, outputs)
        gradient = filter_gradient_as_product(wide, second, **params)
        return views.reshape(views.cut_axis(gradient, -2, 0, size * inputs), node.outputs[0].type.shape)
    filters = views.grow(views.reshape(second, (*outer, 1, size * inputs, outputs)), depth, outputs)
    return convolution_as_product(wide, rearranged(filters), **params)


def _in_phases(
    convolve: Convolve, x: ArrayType, filters: Tensor, geometry: Geometry, dtype: np.dtype
) -> Tensor:
    """Skips the zeros of a dilated input, as in a transposed convolution or the gradient of a strided one.

    With a dilation of `step`, every `step`-th result meets data under the same taps, and zeros under the
    others. So each such phase is a plain convolution with its own taps, and the phases interleave.
    """
    axis = next((axis for axis, step in enumerate(geometry.input_dilation) if step > 1), None)
    if axis is None:
        return convolve(filters, geometry)
    shape = convolved_shape(x, filters.type, geometry)
    step, (before, _), size = geometry.input_dilation[axis], geometry.padding[axis], filters.shape[axis + 1]
    count = -(-shape[axis + 2] // step)
    phases, phase_shape = [], replaced(shape, axis + 2, count, 1)
    for phase in range(step):
        first = (before - phase) % step
        if first >= size:
            phases.append(views.zeros(ArrayType(phase_shape, dtype)))
            continue
        taps, lead = views.cut_axis(filters, axis + 1, first, size, step), (before - phase) // step
        ends = lead, count + taps.shape[axis + 1] - 1 - x.shape[axis + 2] - lead
        plain = geometry._replace(
            padding=(*geometry.padding[:axis], ends, *geometry.padding[axis + 1 :]),
            input_dilation=replaced(geometry.input_dilation, axis, 1),
        )
        phases.append(views.reshape(_in_phases(convolve, x, taps, plain, dtype), phase_shape))
    joined = views.reshape(views.concatenate(phases, axis + 3), replaced(shape, axis + 2, count * step))
    return views.cut_axis(joined, axis + 2, 0, shape[axis + 2])
