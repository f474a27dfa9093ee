"""Convolutions, forward and transposed, and their gradients."""

from typing import Any

from vktrace import lax
from vktrace import numpy as jnp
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
    geometry: dict[str, Any] = {"window_strides": strides, "padding": [(pad, pad) for pad in pads]}
    if transposed:
        inputs, outputs, *sizes = filters.shape
        swapped = filters.reshape(groups, inputs // groups, outputs, *sizes).swapaxes(1, 2)
        filters = jnp.flip(swapped.reshape(-1, inputs // groups, *sizes), tuple(range(2, x.ndim)))
        before = [(size - 1) * step - pad for size, step, pad in zip(sizes, dilations, pads, strict=True)]
        ends = [(pad, pad + more) for pad, more in zip(before, extra, strict=True)]
        geometry = {"window_strides": (1,) * rank, "padding": ends, "lhs_dilation": strides}
    result = lax.conv_general_dilated(
        x,
        filters,
        rhs_dilation=dilations,
        feature_group_count=groups,
        preferred_element_type=x.dtype if bias is None else dtypes.widened(x.dtype),
        **geometry,
    )
    return result if bias is None else result + cast(bias, result.dtype).reshape(-1, *(1,) * rank)


@operator("convolution_backward")
def convolution_backward(cotangent: Tensor, x: Tensor, filters: Tensor, _: Any, *settings: Any) -> list[Any]:
    *geometry, wanted = settings
    gradients = vjp(lambda x, filters: convolution(x, filters, None, *geometry), x, filters)[1](cotangent)
    of_bias = widened_if_half(cotangent).sum((0, *range(2, x.ndim)))
    return [
        each if is_wanted else None for each, is_wanted in zip([*gradients, of_bias], wanted, strict=True)
    ]
