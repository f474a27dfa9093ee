"""Reading an image at positions that are themselves data."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal

from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops.cubic import cubic_weight
from vktrace.ops.promotion import widened

Method = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection"]
# A whole position, still as a float, and its share of the result.
Tap = tuple[Tensor, Tensor]

_GRID_SLOPE = -0.75


def linear_taps(position: Tensor) -> list[Tap]:
    low = jnp.floor(position)
    return [(low, 1 - (position - low)), (low + 1, position - low)]


def terms(images: Tensor, which: Tensor, taps: Sequence[list[Tap]]) -> list[Tensor]:
    """Each corner's share, as [*positions, channel]. `images` is channels last, and zero outside."""
    found = []
    for corner in itertools.product(*taps):
        places = [jnp.where(jnp.isnan(place), -1, place).astype(dtypes.INT32) for place, _ in corner]
        picked = images.at[(which, *places)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        found.append(picked * functools.reduce(jnp.multiply, [share for _, share in corner])[..., None])
    return found


def mix(images: Tensor, which: Tensor, taps: Sequence[list[Tap]]) -> Tensor:
    return functools.reduce(jnp.add, terms(images, which, taps))


def _moved_inside(position: Tensor, length: int, padding: Padding, align_corners: bool) -> Tensor:
    if padding == "zeros":
        return position
    start, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding == "reflection" and span:
        position = start + span - abs((position - start) % (2 * span) - span)
    # Unlike `clip`, this has no slope on the border itself.
    return jnp.where(position <= 0, 0, jnp.where(position >= length - 1, length - 1, position))


def _grid_taps(unit: Tensor, length: int, method: Method, padding: Padding, align_corners: bool) -> list[Tap]:
    position = (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2
    inside = functools.partial(_moved_inside, length=length, padding=padding, align_corners=align_corners)
    if method == "nearest":
        return [(jnp.rint(inside(position)), jnp.ones_like(position))]
    if method == "linear":
        return linear_taps(inside(position))
    low = jnp.floor(position)
    return [
        (inside(low + step), jnp.asarray(cubic_weight(abs(position - low - step), _GRID_SLOPE)))
        for step in range(-1, 3)
    ]


def sample_grid(x: Tensor, grid: Tensor, method: Method, padding: Padding, align_corners: bool) -> Tensor:
    """`x` is channels first, and the result too, in wide floats. `grid` spans -1 to 1, last axis first."""
    taps = [
        _grid_taps(widened(grid)[..., -1 - axis], length, method, padding, align_corners)
        for axis, length in enumerate(x.shape[2:])
    ]
    which = jnp.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 2))
    return jnp.moveaxis(mix(jnp.moveaxis(widened(x), 1, -1), which, taps), -1, 1)
