"""Pools over sliding windows and adaptive ones, and their gradients."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace import numpy as jnp
from vktrace._front_ends.windows import Padding, Window
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.core.types import Shape
from vktrace.ops import views
from vktrace.ops.pooling import pool_max
from vktrace.ops.promotion import cast, widened
from vktrace.torch._operators.promotion import per_axis
from vktrace.torch._registry import operator
from vktrace.transforms.reverse import vjp


def _both_ends(padding: Any, rank: int) -> Padding:
    return tuple((pad, pad) for pad in per_axis(padding, rank))


def _window(image: Shape, sizes: Any, strides: Any, padding: Any, dilations: Any, ceil_mode: bool) -> Window:
    rank = len(image)
    sizes, strides, dilations = (per_axis(each, rank) for each in (sizes, strides or sizes, dilations))
    window = Window(sizes, strides, dilations, _both_ends(padding, rank)).fitted(image, ceil_mode)
    return window._replace(padding=tuple((before, max(after, 0)) for before, after in window.padding))


def max_pool(rank: int, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """The peaks, and the position of each in its image."""
    window = _window(image := x.shape[-rank:], *settings)
    slid = window.slid(x, dtypes.extremes(x.dtype)[0])
    peaks = pool_max(slid, rank=rank)
    flat = (*peaks.shape, math.prod(window.sizes))
    numbers = window.slid(views.iota([math.prod(image)]).reshape(image), -1)
    numbers, values = jnp.broadcast_to(numbers, slid.shape).reshape(flat), slid.reshape(flat)
    first = jnp.where((values == peaks[..., None]) & (numbers >= 0), numbers, math.prod(image)).min(-1)
    return peaks, jnp.where(jnp.isnan(peaks), jnp.where(jnp.isnan(values), numbers, -1).max(-1), first)


def average_pool(rank: int, x: Tensor, sizes: Any, strides: Any, padding: Any, *settings: Any) -> Tensor:
    ceil_mode, counts_padding = settings[:2]
    divisor = settings[2] if len(settings) > 2 else None
    window = _window(image := x.shape[-rank:], sizes, strides, padding, 1, ceil_mode)
    if divisor is None:
        divisor = window.divisor(image, _both_ends(padding, rank) if counts_padding else None)
    return window.sums(widened(x)) / divisor


def _adaptive_windows(length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions as [window, offset], and which are inside. A short window repeats its last one."""
    starts, ends = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
    places = starts[:, None] + np.arange((ends - starts).max())
    return np.minimum(places, ends[:, None] - 1), places < ends[:, None]


@operator("adaptive_max_pool2d")
def adaptive_max_pool(x: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    rows, columns = (_adaptive_windows(*each)[0] for each in zip(x.shape[-2:], counts, strict=True))
    numbers = (rows[:, None, :, None] * x.shape[-1] + columns[None, :, None, :]).reshape(*counts, -1)
    values = x.reshape(*x.shape[:-2], -1)[..., numbers]
    first = jnp.argmax(values, -1, keepdims=True)
    both = values, jnp.broadcast_to(numbers, values.shape)
    peaks, positions = (jnp.take_along_axis(each, first, -1, mode="clip")[..., 0] for each in both)
    return peaks, positions


@operator("adaptive_avg_pool1d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(x: Tensor, counts: list[int]) -> Tensor:
    x = widened(x)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        length, rest = x.shape[axis], x.shape[axis + 1 :]
        if length % count == 0:
            x = x.reshape(*x.shape[:axis], count, length // count, *rest).mean(axis + 1)
            continue
        places, inside = _adaptive_windows(length, count)
        inside = inside.reshape(*places.shape, *(1,) * len(rest))
        taken = jnp.where(inside, jnp.take(x, places, axis), 0)
        x = taken.sum(axis + 1) / cast(inside.sum(1), x.dtype)
    return x


def _pulled_back(pool: Callable[[Tensor], Tensor], cotangent: Tensor, x: Tensor) -> Tensor:
    return vjp(pool, widened(x))[1](widened(cotangent))[0]


@operator("adaptive_max_pool2d_backward")
def adaptive_max_pool_backward(cotangent: Tensor, x: Tensor, positions: Tensor) -> Tensor:
    images = math.prod(x.shape[:-2])
    places = jnp.arange(images)[:, None], positions.reshape(images, -1)
    totals = jnp.zeros_like(widened(x)).reshape(images, -1)
    return totals.at[places].add(widened(cotangent).reshape(images, -1)).reshape(x.shape)


def _register(rank: int) -> None:
    operator(f"avg_pool{rank}d")(lambda *arguments: average_pool(rank, *arguments))
    if rank == 1:
        return  # PyTorch spells the others with one more axis.
    operator(f"max_pool{rank}d_with_indices")(lambda *arguments: max_pool(rank, *arguments))

    @operator(f"max_pool{rank}d_with_indices_backward")
    def of_max(cotangent: Tensor, x: Tensor, *settings: Any) -> Tensor:
        return _pulled_back(lambda x: max_pool(rank, x, *settings[:-1])[0], cotangent, x)

    @operator(f"avg_pool{rank}d_backward")
    def of_average(cotangent: Tensor, x: Tensor, *settings: Any) -> Tensor:
        return _pulled_back(lambda x: average_pool(rank, x, *settings), cotangent, x)

    @operator(f"_adaptive_avg_pool{rank}d_backward")
    def of_adaptive(cotangent: Tensor, x: Tensor) -> Tensor:
        return _pulled_back(lambda x: adaptive_average_pool(x, list(cotangent.shape[-rank:])), cotangent, x)


for _rank in (1, 2, 3):
    _register(_rank)
