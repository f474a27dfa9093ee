"""The operators that read an image at positions that are themselves data."""

import functools
from typing import Any

from vktrace import numpy as jnp
from vktrace._front_ends.sampling import Method, Padding, linear_taps, mix, sample_grid, terms
from vktrace.core.tensor import Tensor
from vktrace.onnx._operators.windows import read_window
from vktrace.onnx._registry import Context, choose, operator
from vktrace.ops.promotion import widened_if_half

_METHODS: dict[str, Method] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


@operator("GridSample")
def grid_sample(x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: Padding) -> Tensor:
    choose("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    return sample_grid(x, grid, choose("mode", mode, _METHODS), padding_mode, bool(align_corners)).astype(
        x.dtype
    )


@operator("RoiAlign", kind="direct")
def region_align(
    x: Tensor,
    regions: Tensor,
    which: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
    context: Context,
) -> Tensor:
    """Arrays here are [region, bin row, bin column, sample row, sample column]."""
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    corners = (widened_if_half(regions) * spatial_scale - shift).reshape(-1, 2, 2)[..., ::-1]
    extents = corners[:, 1] - corners[:, 0]
    bins = (extents if shift else jnp.maximum(extents, 1)) / jnp.array([output_height, output_width])
    counts = jnp.full_like(bins, sampling_ratio) if sampling_ratio > 0 else jnp.maximum(jnp.ceil(bins), 0)
    most = [sampling_ratio] * 2 if sampling_ratio > 0 else context.known(counts.max(0, initial=1))

    taps, is_sample = [], jnp.array(True)
    for axis, (cells, length) in enumerate(zip((output_height, output_width), x.shape[2:], strict=True)):
        start, size, count = (a[:, axis].reshape(-1, 1, 1, 1, 1) for a in (corners[:, 0], bins, counts))
        cell = jnp.arange(cells).reshape(-1, *(1,) * (3 - axis))
        sample = jnp.arange(int(most[axis])).reshape(-1, *(1,) * (1 - axis))
        position = start + cell * size + (sample + 0.5) * size / jnp.maximum(count, 1)
        is_sample &= sample < count
        counted = (sample < count) & (position >= -1) & (position <= length)
        taps.append(
            [(place, share * counted) for place, share in linear_taps(jnp.clip(position, 0, length - 1))]
        )
    shares = terms(widened_if_half(jnp.moveaxis(x, 1, -1)), which.reshape(-1, 1, 1, 1, 1), taps)
    totals = (counts[:, 0] * counts[:, 1]).reshape(-1, 1, 1, 1)
    if choose("mode", mode, {"avg": True, "max": False}):
        pooled = functools.reduce(jnp.add, shares).sum((3, 4)) / jnp.maximum(totals, 1)
    else:
        peaks = jnp.where(is_sample[..., None], functools.reduce(jnp.maximum, shares), -jnp.inf).max((3, 4))
        pooled = jnp.where(totals > 0, peaks, 0)
    return jnp.moveaxis(pooled.astype(x.dtype), -1, 1)


@operator("DeformConv", kind="product")
def deformable_convolution(
    x: Tensor,
    filters: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **attributes: Any,
) -> Tensor:
    """Positions here are [image and offset group, *offset in the filter, *output]."""
    batch, channels, *lengths = x.shape
    window, rank = read_window(lengths, filters.shape[2:], **attributes), len(lengths)
    counts, planes = window.counts(lengths), batch * offset_group
    shifts = jnp.moveaxis(widened_if_half(offsets).reshape(planes, *window.sizes, rank, *counts), rank + 1, 0)
    taps = []
    for axis, (size, stride, dilation, (before, _)) in enumerate(zip(*window, strict=True)):
        within = jnp.arange(size).reshape(-1, *(1,) * (2 * rank - axis - 1)) * dilation
        start = jnp.arange(counts[axis]).reshape(-1, *(1,) * (rank - axis - 1)) * stride - before
        taps.append(linear_taps(shifts[axis] + (start + within)))
    images = jnp.moveaxis(widened_if_half(x).reshape(planes, channels // offset_group, *lengths), 1, -1)
    samples = mix(images, jnp.arange(planes).reshape(-1, *(1,) * 2 * rank), taps)
    if mask is not None:
        samples = samples * mask.reshape(*samples.shape[:-1], 1)
    grouped = filters.reshape(group, len(filters) // group, -1)
    columns = jnp.moveaxis(samples, -1, 1).astype(x.dtype).reshape(batch, group, grouped.shape[-1], -1)
    result = (grouped @ columns).reshape(batch, len(filters), *counts)
    return result if bias is None else result + bias.reshape(-1, *(1,) * rank)
