"""Resizing images, as in `jax.image`."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import Shape
from vktrace.ops import views
from vktrace.ops.cubic import cubic_weight
from vktrace.ops.options import check_choice
from vktrace.ops.promotion import ArrayLike, as_shape, floating

__all__ = ["ResizeMethod", "resize"]


class ResizeMethod(enum.Enum):
    """How `resize` weighs the pixels around a sample."""

    NEAREST = 0
    LINEAR = 1
    LANCZOS3 = 2
    LANCZOS5 = 3
    CUBIC = 4
    CUBIC_PYTORCH = 5
    AREA = 6

    @staticmethod
    def from_string(s: str) -> "ResizeMethod":
        """The method of this name."""
        check_choice("resize", "method", s, _NAMES)
        return _NAMES[s]


_NAMES = {
    **{method.name.lower().replace("_", "-"): method for method in ResizeMethod},
    **dict.fromkeys(["bilinear", "trilinear", "triangle"], ResizeMethod.LINEAR),
    **dict.fromkeys(["bicubic", "tricubic"], ResizeMethod.CUBIC),
    "bicubic-pytorch": ResizeMethod.CUBIC_PYTORCH,
}


def _lanczos(lobes: int, distance: Tensor) -> Tensor:
    return jnp.where(distance < lobes, jnp.sinc(distance) * jnp.sinc(distance / lobes), 0)


def _cubic(slope: float, distance: Tensor) -> Tensor:
    return as_tensor(cubic_weight(distance, slope))


_FILTERS: dict[ResizeMethod, Callable[[Tensor], Tensor]] = {
    ResizeMethod.LINEAR: lambda distance: jnp.maximum(1 - distance, 0),
    ResizeMethod.LANCZOS3: functools.partial(_lanczos, 3),
    ResizeMethod.LANCZOS5: functools.partial(_lanczos, 5),
    ResizeMethod.CUBIC: functools.partial(_cubic, -0.5),
    ResizeMethod.CUBIC_PYTORCH: functools.partial(_cubic, -0.75),
}


def _weights(old: int, new: int, method: ResizeMethod, antialias: bool, dtype: np.dtype) -> Tensor:
    """The share of each old pixel in each new one, as a matrix `[old, new]`."""
    # Whole pixels and their fractions stay apart, so that the far end of a long axis is as exact as the near.
    whole, rest = np.divmod((2 * np.arange(new, dtype=np.int64) + 1) * old - new, 2 * new)
    apart = (views.iota((old, 1)) - whole.astype(np.int32)).astype(dtype) - (rest / (2 * new)).astype(dtype)
    step = old / new
    if method is ResizeMethod.AREA:
        weights = jnp.clip((step + 1) / 2 - abs(apart), 0, min(step, 1))
    else:
        weights = _FILTERS[method](abs(apart) / (max(step, 1) if antialias else 1))
    if method is ResizeMethod.CUBIC_PYTORCH:
        # It repeats the pixels at the edges, where the other methods leave out what lies beyond them.
        for edge, outwards in [(0, -1), (old - 1, 1)]:
            beyond = sum(_FILTERS[method](abs(apart[edge] + n * outwards)) for n in (1, 2))
            weights += jnp.where(views.iota((old, 1)) == edge, beyond, 0)
    return weights / weights.sum(0)


def _nearest(image: Tensor, axis: int, new: int) -> Tensor:
    old = image.shape[axis]
    if new % old == 0:
        return jnp.repeat(image, new // old, axis)
    sources = (2 * np.arange(new, dtype=np.int64) + 1) * old // (2 * new)
    return jnp.take(image, sources.astype(np.int32), axis, mode="clip")


@fused("image")
def _resize(image: ArrayLike, shape: Shape, method: ResizeMethod, antialias: bool, precision: Any) -> Tensor:
    x = as_tensor(image) if method is ResizeMethod.NEAREST else floating(image)
    dtype = x.dtype
    if 0 in shape:
        return views.zeros(x.type.with_shape(shape))
    changed = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    # Axes that shrink go first, which leaves the others less to do.
    for axis in sorted(changed, key=lambda axis: shape[axis] / x.shape[axis]):
        if method is ResizeMethod.NEAREST:
            x = _nearest(x, axis, shape[axis])
        else:
            weights = _weights(
                x.shape[axis], shape[axis], method, antialias, dtypes.widened(dtypes.real_of(dtype))
            )
            x = jnp.moveaxis(jnp.tensordot(x, weights, (axis, 0), precision=precision), -1, axis)
    return x if x.dtype == dtype else x.astype(dtype)


def resize(
    image: ArrayLike,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: Any = "highest",
) -> Tensor:
    """Resample an array to `shape`, along every axis whose length changes. Pixels count at their centres.

    `method` is "nearest", "linear", "cubic", "cubic-pytorch", "lanczos3", "lanczos5" or "area". All but the
    first give floats. `antialias` widens the filter along an axis that shrinks.

    >>> vktrace.image.resize(jnp.array([0.0, 4.0]), (4,), "linear").tolist()
    [0.0, 1.0, 3.0, 4.0]
    """
    given, lengths = type_of(image), as_shape(shape)
    if len(lengths) != given.ndim or any(n < 0 for n in lengths) or (all(lengths) and not given.size):
        hint = (
            "give a length for every axis, batches and channels too." if len(lengths) < given.ndim else None
        )
        raise ShapeError(f"resize cannot give {given} the shape {lengths}.", hint)
    method = method if isinstance(method, ResizeMethod) else ResizeMethod.from_string(method)
    if method is ResizeMethod.CUBIC_PYTORCH and antialias:
        method = ResizeMethod.CUBIC  # As PyTorch does.
    return _resize(image, lengths, method, bool(antialias), precision)
