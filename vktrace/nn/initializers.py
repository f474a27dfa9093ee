"""Ways to draw a layer's first weights. An initializer is a function `init(key, shape, dtype)`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace import lax, random
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import Tensor
from vktrace.core.types import Shape
from vktrace.ops.checks import replaced
from vktrace.ops.promotion import ArrayLike, DTypeLike, as_shape, many_axes, one_axis

__all__ = [
    "Initializer",
    "constant",
    "delta_orthogonal",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

Initializer = Callable[..., Tensor]
_Axes = int | Sequence[int]

# The standard deviation of a standard Gaussian that is cut off at -2 and 2.
_TRUNCATED_DEVIATION = math.sqrt(1 - 4 * math.exp(-2) / (math.sqrt(2 * math.pi) * math.erf(math.sqrt(2))))
_FANS: dict[str, Callable[[float, float], float]] = {
    "fan_in": lambda fan_in, fan_out: fan_in,
    "fan_out": lambda fan_in, fan_out: fan_out,
    "fan_avg": lambda fan_in, fan_out: (fan_in + fan_out) / 2,
    "fan_geo_avg": lambda fan_in, fan_out: math.sqrt(fan_in * fan_out),
}
# For each name, the initializer with a given standard deviation.
_DISTRIBUTIONS: dict[str, Callable[[Any], Initializer]] = {
    "normal": lambda deviation: normal(deviation),
    "truncated_normal": lambda deviation: truncated_normal(deviation / _TRUNCATED_DEVIATION),
    "uniform": lambda deviation: _scaled(
        lambda key, shape, dtype: random.uniform(key, shape, dtype, -1.0), deviation * math.sqrt(3), None
    ),
}


def _in_the_plane(key: Any, shape: Shape, dtype: np.dtype, distribution: str) -> Tensor:
    """Complex numbers of variance about 1: uniform on a disc, or Gaussian and cut off at a radius of 2."""
    share, turns = (random.uniform(own, shape, dtypes.real_of(dtype)) for own in random.split(key))
    # JAX divides by the second moment inside the radius, without scaling up for the mass that is cut off.
    moment = 1 - 5 * math.exp(-4)
    square = 2 * share if distribution == "uniform" else -jnp.log1p(share * math.expm1(-4)) / moment
    return jnp.sqrt(square) * jnp.exp(2j * math.pi * turns)


def _initializer(draw: Callable[[Any, Shape, np.dtype], Tensor], default: DTypeLike) -> Initializer:
    def init(key: Any, shape: Sequence[int], dtype: DTypeLike = default) -> Tensor:
        return draw(key, as_shape(shape), dtypes.canonical(float if dtype is None else dtype))

    return init


def _scaled(
    draw: Callable[[Any, Shape, np.dtype], Tensor], scale: ArrayLike, default: DTypeLike
) -> Initializer:
    return _initializer(
        lambda key, shape, dtype: draw(key, shape, dtype) * jnp.asarray(scale, dtype), default
    )


def zeros(key: Any, shape: Sequence[int], dtype: DTypeLike = None) -> Tensor:
    """The initializer that gives zeros."""
    return constant(0)(key, shape, dtype)


def ones(key: Any, shape: Sequence[int], dtype: DTypeLike = None) -> Tensor:
    """The initializer that gives ones."""
    return constant(1)(key, shape, dtype)


def constant(value: ArrayLike, dtype: DTypeLike = None) -> Initializer:
    """Fills with `value`."""
    return _initializer(lambda key, shape, dtype: jnp.full(shape, value, dtype), dtype)


def uniform(scale: ArrayLike = 0.01, dtype: DTypeLike = None) -> Initializer:
    """Draws uniformly from 0 to `scale`."""
    return _scaled(random.uniform, scale, dtype)


def normal(stddev: ArrayLike = 0.01, dtype: DTypeLike = None) -> Initializer:
    """Draws from a Gaussian."""
    return _scaled(random.normal, stddev, dtype)


def truncated_normal(
    stddev: ArrayLike = 0.01, dtype: DTypeLike = None, lower: ArrayLike = -2.0, upper: ArrayLike = 2.0
) -> Initializer:
    """Draws from a Gaussian that is cut off at `lower` and `upper` times `stddev`."""
    return _scaled(lambda key, *like: random.truncated_normal(key, lower, upper, *like), stddev, dtype)


def variance_scaling(
    scale: ArrayLike,
    mode: str,
    distribution: str,
    in_axis: _Axes = -2,
    out_axis: _Axes = -1,
    batch_axis: _Axes = (),
    dtype: DTypeLike = None,
) -> Initializer:
    """Draws with the variance `scale / fan`. Axes that have no role count as a filter's window.

    `mode` is "fan_in", "fan_out", "fan_avg" or "fan_geo_avg", and `distribution` is "truncated_normal",
    "normal" or "uniform".

    >>> nn.initializers.variance_scaling(2.0, "fan_in", "normal")(random.key(0), (784, 128)).shape
    (784, 128)
    """
    for option, given, known in (("mode", mode, _FANS), ("distribution", distribution, _DISTRIBUTIONS)):
        if given not in known:
            raise ArgumentError(f"variance_scaling's {option} must be one of {list(known)}, not {given!r}.")

    def draw(key: Any, shape: Shape, dtype: np.dtype) -> Tensor:
        if len(shape) < 2 and in_axis == -2:
            raise ShapeError(f"Weights of shape {shape} have no input and output axes.", "give `in_axis`.")
        inputs, outputs, batch = (
            math.prod(shape[axis] for axis in many_axes(axes, len(shape)))
            for axes in (in_axis, out_axis, batch_axis)
        )
        if 0 in shape:
            return jnp.zeros(shape, dtype)
        window = math.prod(shape) / (inputs * outputs * batch)
        deviation = (scale / _FANS[mode](inputs * window, outputs * window)) ** 0.5
        if dtype in dtypes.COMPLEX and distribution != "normal":
            return _in_the_plane(key, shape, dtype, distribution) * jnp.asarray(deviation, dtype)
        return _DISTRIBUTIONS[distribution](deviation)(key, shape, dtype)

    return _initializer(draw, dtype)


def _named(name: str, scale: float, mode: str, distribution: str) -> Callable[..., Initializer]:
    def make(
        in_axis: _Axes = -2, out_axis: _Axes = -1, batch_axis: _Axes = (), dtype: DTypeLike = None
    ) -> Initializer:
        return variance_scaling(scale, mode, distribution, in_axis, out_axis, batch_axis, dtype)

    make.__name__ = make.__qualname__ = name
    make.__doc__ = f"`variance_scaling({scale}, {mode!r}, {distribution!r})`."
    return make


xavier_uniform = glorot_uniform = _named("glorot_uniform", 1.0, "fan_avg", "uniform")
xavier_normal = glorot_normal = _named("glorot_normal", 1.0, "fan_avg", "truncated_normal")
lecun_uniform = _named("lecun_uniform", 1.0, "fan_in", "uniform")
lecun_normal = _named("lecun_normal", 1.0, "fan_in", "truncated_normal")
kaiming_uniform = he_uniform = _named("he_uniform", 2.0, "fan_in", "uniform")
kaiming_normal = he_normal = _named("he_normal", 2.0, "fan_in", "truncated_normal")


def orthogonal(scale: ArrayLike = 1.0, column_axis: int = -1, dtype: DTypeLike = None) -> Initializer:
    """Draws an orthogonal matrix, whose rows are all axes but `column_axis`."""

    def draw(key: Any, shape: Shape, dtype: np.dtype) -> Tensor:
        if len(shape) < 2:
            raise ShapeError(f"Orthogonal weights need at least two axes, but have the shape {shape}.")
        axis = one_axis(column_axis, len(shape))
        rows = replaced(shape, axis)
        matrix = random.orthogonal(key, math.prod(rows), (), dtype, shape[axis])
        return jnp.moveaxis(matrix.reshape(*rows, shape[axis]), -1, axis)

    return _scaled(draw, scale, dtype)


def delta_orthogonal(scale: ArrayLike = 1.0, column_axis: int = -1, dtype: DTypeLike = None) -> Initializer:
    """Draws filters `[*window, in, out]` that are orthogonal at the window's middle, and zero elsewhere."""

    def draw(key: Any, shape: Shape, dtype: np.dtype) -> Tensor:
        if not 3 <= len(shape) <= 5 or shape[-2] > shape[-1]:
            raise ShapeError(f"delta_orthogonal needs 1 to 3 window axes and in <= out, but got {shape}.")
        middle = lax.broadcast_to_rank(orthogonal(scale, column_axis)(key, shape[-2:], dtype), len(shape))
        return lax.pad(middle, 0, [((n - 1) // 2, n // 2, 0) for n in shape[:-2]] + [(0, 0, 0)] * 2)

    return _initializer(draw, dtype)
