"""Convolutions, forward and transposed, and their gradients."""

from typing import Any

from vktrace import lax
from vktrace._front_ends.normalization import per_channel
from vktrace._front_ends.windows import Window, mirrored
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import cast, widened_if_half
from vktrace.torch._operators.promotion import per_axis
from vktrace.torch._registry import operator
from vktrace.transforms.reverse import vjp


@operator("convolution", "product")
def convolution(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    rank = x.ndim - 2
    strides, pads, dilations, extra = (per_axis(v, rank) for v in (stride, padding, dilation, output_padding))
    window = Window(filters.shape[2:], strides, dilations, tuple((pad, pad) for pad in pads))
    result = lax.conv_general_dilated(
        x,
        mirrored(filters, groups) if transposed else filters,
        feature_group_count=groups,
        preferred_element_type=x.dtype if bias is None else dtypes.widened(x.dtype),
        **(window.transposed(extra) if transposed else window.forward()),
    )
    return result if bias is None else result + per_channel(cast(bias, result.dtype), x)


@operator("convolution_backward")
def convolution_backward(cotangent: Tensor, x: Tensor, filters: Tensor, _: Any, *settings: Any) -> list[Any]:
    *geometry, wanted = settings
    gradients = vjp(lambda x, filters: convolution(x, filters, None, *geometry), x, filters)[1](cotangent)
    of_bias = widened_if_half(cotangent).sum((0, *range(2, x.ndim)))
    return [
        each if is_wanted else None for each, is_wanted in zip([*gradients, of_bias], wanted, strict=True)
    ]
