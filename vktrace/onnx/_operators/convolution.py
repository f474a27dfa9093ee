"""Convolutions, forward and transposed."""

import math
from typing import Any

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace._front_ends.normalization import per_channel
from vktrace._front_ends.windows import mirrored
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.onnx._operators.windows import Numbers, read_window
from vktrace.onnx._registry import Static, operator
from vktrace.onnx._values import integers


def _convolve(x: Tensor, filters: Tensor, bias: Tensor | None, group: int, **geometry: Any) -> Tensor:
    result = lax.conv_general_dilated(x, filters, feature_group_count=group, **geometry)
    return result if bias is None else result + per_channel(bias, x)


@operator("Conv", kind="product")
def convolve(
    x: Tensor, filters: Tensor, bias: Tensor | None = None, *, group: int, **attributes: Any
) -> Tensor:
    window = read_window(x.shape[2:], filters.shape[2:], **attributes)
    return _convolve(x, filters, bias, group, **window.forward())


@operator("ConvTranspose", kind="product")
def convolve_transposed(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    **attributes: Any,
) -> Tensor:
    lengths, rank = x.shape[2:], x.ndim - 2
    window = read_window(lengths, filters.shape[2:], auto_pad=auto_pad, **attributes)
    extra = output_padding or [0] * rank
    if output_shape or auto_pad.startswith("SAME"):
        strides, reaches = np.array(window.strides), np.array(window.reaches)
        wanted = np.array(output_shape[-rank:]) if output_shape else strides * lengths
        excess = strides * (np.array(lengths) - 1) + reaches + extra - wanted
        # What an output has beyond the convolution's reach goes at its end.
        before = np.maximum(excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2, 0)
        window = window._replace(padding=tuple(zip(integers(before), integers(excess - before), strict=True)))
    return _convolve(x, mirrored(filters, group), bias, group, **window.transposed(extra))


@operator("Col2Im")
def columns_to_image(x: Tensor, image_shape: Static, block_shape: Static, **attributes: Any) -> Tensor:
    """Adds up overlapping blocks, which is a transposed convolution with one filter for each offset."""
    lengths, sizes = integers(image_shape), integers(block_shape)
    window = read_window(lengths, sizes, **attributes)
    batch, depth, blocks = x.shape
    offsets, counts = math.prod(sizes), window.counts(lengths)
    if depth % offsets or blocks != math.prod(counts):
        raise ShapeError(f"{x.type} does not hold {counts} blocks of {sizes}.")
    dtype = x.dtype if x.dtype != dtypes.BOOL else dtypes.INT32
    images = convolve_transposed(
        x.astype(dtype).reshape(batch * depth // offsets, offsets, *counts),
        jnp.eye(offsets, dtype=dtype).reshape(offsets, 1, *sizes),
        group=1,
        auto_pad="NOTSET",
        output_padding=[
            room % step for room, step in zip(window.slack(lengths), window.strides, strict=True)
        ],
        **attributes,
    )
    return images.reshape(batch, depth // offsets, *lengths).astype(x.dtype)
