"""Sliding windows as a view, which pooling reduces and convolution multiplies."""

import functools
from collections.abc import Sequence

import numpy as np

from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import check_axes, replaced
from vktrace.ops.indexing import gather
from vktrace.ops.reductions import reduce_sum
from vktrace.ops.view_family import View, view

# Where more windows hold an element, its share of them is a reduction.
MAX_OVERLAP = 3


def window_count(length: int, size: int, stride: int, dilation: int) -> int:
    return max((length - (size - 1) * dilation - 1) // stride + 1, 0)


def _windows_type(x: ArrayType, axis: int, size: int, stride: int, dilation: int) -> ArrayType:
    check_axes("windows", x, [axis])
    if min(size, stride, dilation) < 1:
        raise ShapeError(
            f"A window needs a positive size, stride and dilation, not {(size, stride, dilation)}."
        )
    return x.with_shape(replaced(x.shape, axis, window_count(x.shape[axis], size, stride, dilation), size))


def _windows_numpy(x: np.ndarray, axis: int, size: int, stride: int, dilation: int) -> np.ndarray:
    starts = np.arange(window_count(x.shape[axis], size, stride, dilation)) * stride
    return np.take(x, starts[:, None] + np.arange(size) * dilation, axis)


def _windows_transpose(
    cotangent: Tensor, out: Tensor, x: Tensor, axis: int, size: int, stride: int, dilation: int
) -> Tensor:
    return _collect(cotangent, x.shape[axis], axis, stride, dilation) if out.size else views.zeros(x.type)


def _collect(slid: Tensor, length: int, axis: int, stride: int, dilation: int) -> Tensor:
    """Each element collects from the windows that hold it, so that no two threads write to one place."""
    count, size = slid.shape[axis : axis + 2]
    if dilation == 1 and count and size <= MAX_OVERLAP * stride:
        return _add_shifted(slid, length, axis, stride)
    # Without dilation, only every stride-th offset of a window can land on a given element.
    step = stride if dilation == 1 else 1
    shape = (length, -(-size // step))
    element = views.iota(shape, 0)
    offset = views.iota(shape, 1) * step + _remainder(element, step)
    start = element - offset * dilation
    window = ew.divide(start, views.full(start.type, stride))
    holds = (offset < size) & (start >= 0) & (_remainder(start, stride) == 0) & (window < count)
    leading = views.move_axis(views.move_axis(slid, axis, 0), axis + 1, 1)
    picked = gather(leading, window, offset)
    picked = ew.select(
        views.restore_axes(holds, range(2, picked.ndim), picked.shape), picked, views.zeros(picked.type)
    )
    return reduce_sum.over(views.move_axis(views.move_axis(picked, 1, axis + 1), 0, axis), [axis + 1])


def _add_shifted(slid: Tensor, length: int, axis: int, stride: int) -> Tensor:
    """Any `stride` offsets of all windows tile the axis. So a few views add up, in any kernel."""
    count, size = slid.shape[axis : axis + 2]

    def padded(x: Tensor, own: int, before: int, after: int) -> Tensor:
        return views.pad(x, [(before, after, 0) if other == own else (0, 0, 0) for other in range(x.ndim)])

    whole, layers = padded(slid, axis + 1, 0, -size % stride), []
    for start in range(0, size, stride):
        tiles = views.cut_axis(whole, axis + 1, start, start + stride)
        line = views.reshape(tiles, (*slid.shape[:axis], count * stride, *slid.shape[axis + 2 :]))
        layers.append(padded(line, axis, start, length - start - count * stride))
    return functools.reduce(ew.add, layers)


def _remainder(x: Tensor, divisor: int) -> Tensor:
    return ew.remainder(x, views.full(x.type, divisor)) if divisor > 1 else views.zeros(x.type)


# Replaces `axis` by two: which window, and the offset within it.
windows_p: View = view(
    "windows",
    infer=_windows_type,
    numpy=_windows_numpy,
    locate=lambda guide, at, x, axis, size, stride, dilation: [
        *at[:axis],
        at[axis] * stride + at[axis + 1] * dilation,
        *at[axis + 2 :],
    ],
    is_plain=True,
    transpose=_windows_transpose,
    batch=lambda x, axis, **params: windows_p(x, axis=axis + 1, **params),
)


def windows(
    x: Tensor, axes: Sequence[int], sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """Each of the ascending `axes` comes to count windows, and gains a new last axis for the offset."""
    for axis, size, stride, dilation in zip(axes, sizes, strides, dilations, strict=True):
        x = windows_p(x, axis=axis, size=size, stride=stride, dilation=dilation)
        x = views.move_axis(x, axis + 1, -1)
    return x


def overlap_add(
    slid: Tensor,
    lengths: Sequence[int],
    axes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """The transpose of `windows`: adds each window to its place along `axes`, which get the `lengths`."""
    for length, axis, stride, dilation in reversed(list(zip(lengths, axes, strides, dilations, strict=True))):
        slid = _collect(views.move_axis(slid, -1, axis + 1), length, axis, stride, dilation)
    return slid
