"""Reading an image at the places that a grid gives."""

import itertools
from typing import Any

from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import widened
from vktrace.torch._registry import operator
from vktrace.transforms.reverse import vjp

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
# The slope of the cubic filter at a distance of 1.
_SHARPNESS = -0.75


def _moved_inside(place: Tensor, length: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        start, span = (0, length - 1) if align_corners else (-0.5, length)
        place = start + span - abs((place - start) % (2 * span) - span) if span else place
    if padding == _ZEROS:
        return place
    return jnp.where(place <= 0, 0, jnp.where(place >= length - 1, length - 1, place))


def _cubic(distance: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance**2 + 1
    return _SHARPNESS * (distance - 1) * (distance - 2) ** 2


def _taps(coordinate: Tensor, length: int, mode: int, padding: int, align_corners: bool) -> list[Any]:
    """Along one axis, the pixels that count and their weights."""
    place = (coordinate + 1) * (length - 1) / 2 if align_corners else ((coordinate + 1) * length - 1) / 2
    place = place if mode == _CUBIC else _moved_inside(place, length, padding, align_corners)
    if mode == _NEAREST:
        return [(jnp.round(place), 1)]
    below = jnp.floor(place)
    rest = place - below
    if mode == _LINEAR:
        return [(below, 1 - rest), (below + 1, rest)]
    return [
        (
            _moved_inside(below + step, length, padding, align_corners),
            _cubic(step - rest if step > 0 else rest - step, step in (0, 1)),
        )
        for step in (-1, 0, 1, 2)
    ]


@operator("grid_sampler_2d")
def grid_sample(image: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    (batch, _, height, width), grid, total = image.shape, widened(grid), 0
    pixels, examples = jnp.moveaxis(widened(image), 1, -1), jnp.arange(batch)[:, None, None]
    taps = _taps(grid[..., 1], height, *settings), _taps(grid[..., 0], width, *settings)
    for (row, row_weight), (column, column_weight) in itertools.product(*taps):
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        places = (jnp.where(is_inside, each, 0).astype(dtypes.INT32) for each in (row, column))
        found = jnp.where(is_inside[..., None], pixels[(examples, *places)], 0)
        total = total + found * jnp.asarray(row_weight * column_weight)[..., None]
    return jnp.moveaxis(total, -1, 1)


@operator("grid_sampler_2d_backward")
def grid_sample_backward(cotangent: Tensor, image: Tensor, grid: Tensor, *settings: Any) -> Any:
    pullback = vjp(lambda *operands: grid_sample(*operands, *settings[:-1]), widened(image), widened(grid))[1]
    return pullback(widened(cotangent))
