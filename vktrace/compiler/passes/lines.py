"""A depthwise convolution as filters that slide along lines of pixels, which is the form that its tiles take.

The *lines* are a view [group, row, line, pixel, channel] of the padded input. Each row of results is the sum
over a few lines, one for each row of the filter. So only the last spatial axis is left to the kernels.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from vktrace.core.primitive import Primitive
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType, Shape
from vktrace.ops import views
from vktrace.ops.convolution import Geometry, convolved_shape
from vktrace.ops.elementwise import convert
from vktrace.ops.promotion import widened_if_half
from vktrace.ops.reductions import reduce_sum
from vktrace.ops.windows import window_count, windows, windows_p


def _summed(
    lines: Tensor, other: Tensor, lacking: Shape, axes: Shape, dtype: np.dtype, **window: int
) -> Tensor:
    """Of the products [group, row, line, result, tap, channel], of which `other` is `lacking` some axes."""
    slid = widened_if_half(windows_p(lines, axis=3, **window))
    return convert(
        reduce_sum.over(slid * views.restore_axes(widened_if_half(other), lacking, slid.shape), axes), dtype
    )


def _filtered_type(lines: ArrayType, filters: ArrayType, dtype: np.dtype, **window: int) -> ArrayType:
    return ArrayType((*lines.shape[:2], window_count(lines.shape[3], **window), lines.shape[4]), dtype)


def _gradient_type(lines: ArrayType, cotangent: ArrayType, dtype: np.dtype, size: int, **_: int) -> ArrayType:
    return ArrayType((lines.shape[0], lines.shape[2], size, lines.shape[4]), dtype)


# The lines and filters [group, line, tap, channel] give [group, row, result, channel].
# The attributes of both primitives are the result's `dtype`, and a window's `size`, `stride` and `dilation`.
filter_lines = Primitive(
    "filter_lines",
    infer=_filtered_type,
    expand=lambda lines, filters, **params: _summed(lines, filters, (1, 3), (2, 4), **params),
    has_kernel=True,
)

# The lines and the cotangent of `filter_lines` give that of its filters.
line_filter_gradient = Primitive(
    "line_filter_gradient",
    infer=_gradient_type,
    expand=lambda lines, cotangent, **params: _summed(lines, cotangent, (2, 4), (1, 3), **params),
    has_kernel=True,
)


class Way(NamedTuple):
    channels_last: bool
    # Whether the depthwise template computes it. Otherwise it is a reduction.
    in_strips: bool

    def bind(self, primitive: Primitive, *operands: Tensor, **params: Any) -> Tensor:
        assert primitive.expand is not None
        return (primitive if self.in_strips else primitive.expand)(*operands, **params)


def _lines(x: Tensor, filters: Shape, geometry: Geometry) -> Tensor:
    """[group, example, row, line, pixel, output]. Each of a group's outputs sees the same pixels."""
    outer, sizes = x.ndim - 4, filters[1:-3]
    padded = views.pad(x, geometry.input_padding())
    slid = windows(padded, range(2, 2 + outer), sizes, geometry.strides[:-1], geometry.filter_dilation[:-1])
    slid = views.move_axis(views.move_axis(slid, 2 + outer, -1), 2 + outer, -1)
    shape = (*x.shape[:2], math.prod(slid.shape[2 : 2 + outer]), math.prod(sizes), padded.shape[-2])
    return views.broadcast_to(views.reshape(slid, (*shape, 1)), (*shape, filters[-1]))


def _params(filters: Shape, geometry: Geometry, dtype: np.dtype) -> dict[str, Any]:
    stride, dilation = geometry.strides[-1], geometry.filter_dilation[-1]
    return {"dtype": dtype, "size": filters[-3], "stride": stride, "dilation": dilation}


def _groups_as_channels(x: Tensor, *middle: int) -> Tensor:
    """From [group, ..., output] to [1, *middle, channel]."""
    return views.reshape(views.move_axis(x, 0, -2), (1, *middle, len(x) * x.shape[-1]))


def _channels_as_groups(x: Tensor, shape: Shape) -> Tensor:
    return views.move_axis(views.reshape(x, (*shape[1:-1], shape[0], shape[-1])), -2, 0)


def _outputs_as_groups(x: Tensor, *middle: int) -> Tensor:
    """From [group, ..., output] to [channel, *middle, 1]."""
    return views.reshape(views.move_axis(x, -1, 1), (len(x) * x.shape[-1], *middle, 1))


def _groups_as_outputs(x: Tensor, shape: Shape) -> Tensor:
    return views.move_axis(views.reshape(x, (shape[0], shape[-1], *shape[1:-1])), 1, -1)


def convolve(x: Tensor, filters: Tensor, geometry: Geometry, dtype: np.dtype, way: Way) -> Tensor:
    shape, lines = convolved_shape(x.type, filters.type, geometry), _lines(x, filters.shape, geometry)
    (_, examples, rows, count, pixels, _), params = lines.shape, _params(filters.shape, geometry, dtype)
    if way.channels_last:
        lines = _groups_as_channels(lines, examples * rows, count, pixels)
        filters = _groups_as_channels(filters, count, params["size"])
        return _channels_as_groups(way.bind(filter_lines, lines, filters, **params), shape)
    # Each channel of each example is an image of its own.
    lines = views.move_axis(_outputs_as_groups(lines, examples, rows, count, pixels), 1, 0)
    filters = _outputs_as_groups(filters, count, params["size"])
    stacks = lines, views.broadcast_to(filters, (examples, *filters.shape))
    out = way.bind(
        filter_lines, *(views.reshape(y, (examples * len(filters), *y.shape[2:])) for y in stacks), **params
    )
    out = views.reshape(out, (examples, shape[0], shape[-1], *shape[2:-1]))
    return views.move_axis(views.move_axis(out, 2, -1), 0, 1)


def filter_gradient(x: Tensor, cotangent: Tensor, filters: ArrayType, geometry: Geometry, way: Way) -> Tensor:
    lines, params = _lines(x, filters.shape, geometry), _params(filters.shape, geometry, filters.dtype)
    _, examples, rows, count, pixels, _ = lines.shape
    there, back = (
        (_groups_as_channels, _channels_as_groups)
        if way.channels_last
        else (_outputs_as_groups, _groups_as_outputs)
    )
    operands = (
        there(lines, examples * rows, count, pixels),
        there(cotangent, examples * rows, cotangent.shape[-2]),
    )
    return back(way.bind(line_filter_gradient, *operands, **params), filters.shape)
