"""Pools over sliding windows and over whole images."""

import math
from typing import Any

from vktrace import numpy as jnp
from vktrace._front_ends.windows import Window
from vktrace.core import dtypes
from vktrace.core.errors import UnsupportedError
from vktrace.core.tensor import Tensor
from vktrace.onnx._operators.windows import read_window
from vktrace.onnx._registry import Static, operator
from vktrace.onnx._values import integers
from vktrace.ops.pooling import pool_max
from vktrace.ops.promotion import widened_if_half


def _spatial(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _rounded(window: Window, lengths: tuple[int, ...], ceil_mode: int) -> Window:
    return window.fitted(lengths, ceil_mode=True) if ceil_mode else window


@operator("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Tensor:
    lengths = x.shape[2:]
    given = read_window(lengths, kernel_shape, **attributes)
    window = _rounded(given, lengths, ceil_mode)
    if count_include_pad and max(window.dilations) > 1 and window.counts(lengths) != given.counts(lengths):
        raise UnsupportedError(
            "A dilated window overhangs the padding, and runtimes disagree on whether that part counts.",
            "set count_include_pad or ceil_mode to 0.",
        )
    divisor = window.divisor(lengths, given.padding if count_include_pad else None)
    return (window.sums(widened_if_half(x)) / divisor).astype(x.dtype)


@operator("LpPool", since=2)
def norm_pool(x: Tensor, *, kernel_shape: list[int], p: int, ceil_mode: int = 0, **attributes: Any) -> Tensor:
    window = _rounded(read_window(x.shape[2:], kernel_shape, **attributes), x.shape[2:], ceil_mode)
    return (window.sums(abs(widened_if_half(x)) ** p) ** (1 / p)).astype(x.dtype)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    output_count: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    lengths, rank = x.shape[2:], x.ndim - 2
    window = _rounded(read_window(lengths, kernel_shape, **attributes), lengths, ceil_mode)
    slid = window.slid(x, dtypes.extremes(x.dtype)[0])
    peaks = pool_max(slid, rank=rank)
    if output_count == 1:
        return (peaks,)

    numbers = jnp.arange(x.size)
    if storage_order:
        numbers = numbers.reshape(*x.shape[:2], *lengths[::-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    flat = (*peaks.shape, math.prod(kernel_shape))
    candidates = window.slid(numbers.reshape(x.shape), -1).reshape(flat)
    values = slid.reshape(flat)
    first = jnp.argmax(
        ((values == peaks[..., None]) | jnp.isnan(values)) & (candidates >= 0), -1, keepdims=True
    )
    positions = jnp.take_along_axis(candidates, first, -1)[..., 0]
    return peaks, positions.astype(dtypes.INT64)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor, positions: Tensor, output_shape: Static = None, *, kernel_shape: list[int], **attributes: Any
) -> Tensor:
    window = read_window(x.shape[2:], kernel_shape, **attributes)
    axes = zip(x.shape[2:], window.strides, window.sizes, window.padding, strict=True)
    lengths = [(count - 1) * stride + size - sum(ends) for count, stride, size, ends in axes]
    shape = integers(output_shape) or [*x.shape[:2], *lengths]
    return jnp.zeros(math.prod(shape), x.dtype).at[positions.ravel()].set(x.ravel()).reshape(shape)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return jnp.mean(x, _spatial(x), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return jnp.max(x, _spatial(x), keepdims=True)


@operator("GlobalLpPool", since=2)
def global_norm_pool(x: Tensor, *, p: int) -> Tensor:
    total = jnp.sum(abs(widened_if_half(x)) ** p, _spatial(x), keepdims=True)
    return (total ** (1 / p)).astype(x.dtype)
