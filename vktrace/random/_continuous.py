"""Continuous distributions that are a formula of uniform samples."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor, type_of
from vktrace.eager import fused
from vktrace.numpy._promotion import ArrayLike, DTypeLike, as_shape, cast
from vktrace.ops import elementwise as ew
from vktrace.random._keys import Key, bits, split
from vktrace.random._parameters import ShapeLike, float_dtype, parameters, sample_shape


def _limits(dtype: DTypeLike) -> Any:
    return ml_dtypes.finfo(float_dtype(dtype))


def _unit(key: Key, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    """Uniform in [0, 1): random bits become the fraction of a number from 1 to 2."""
    dtype = float_dtype(dtype)
    unsigned, fraction = dtypes.canonical(f"u{dtype.itemsize}"), _limits(dtype).nmant
    drawn = bits(key, shape, dtypes.UINT8 if fraction < 8 else unsigned)
    pattern = ew.convert(drawn >> (8 * drawn.itemsize - fraction), unsigned) | np.ones((), dtype).view(
        unsigned
    )
    return ew.bitcast(pattern, dtype=dtype) - 1


@fused("key", "minval", "maxval")
def uniform(
    key: Key, shape: ShapeLike = (), dtype: DTypeLike = None, minval: ArrayLike = 0.0, maxval: ArrayLike = 1.0
) -> Tensor:
    """Uniform from `minval` up to, but not including, `maxval`.

    >>> random.uniform(random.key(0), (2,))
    Array([0.947667 , 0.9785799], dtype=float32)
    """
    unit = _unit(key, sample_shape(shape, type_of(minval).shape, type_of(maxval).shape), dtype)
    if type(minval) is float and type(maxval) is float and (minval, maxval) == (0, 1):
        return unit
    low, high = cast(minval, unit.dtype), cast(maxval, unit.dtype)
    return jnp.maximum(low, unit * (high - low) + low)


def _open_unit(key: Key, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    """Uniform, and never 0."""
    return jnp.maximum(_unit(key, shape, dtype), _limits(dtype).tiny)


def _open_symmetric(key: Key, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    """Uniform between -1 and 1, and never either."""
    return uniform(key, shape, dtype, float(_limits(dtype).epsneg) - 1, 1.0)


@fused("key")
def normal(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Gaussian, with mean 0 and variance 1."""
    return math.sqrt(2) * lax.erf_inv(_open_symmetric(key, shape, dtype))


@fused("key", "lower", "upper")
def truncated_normal(
    key: Key, lower: ArrayLike, upper: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None
) -> Tensor:
    """Standard Gaussian, kept strictly between `lower` and `upper`."""
    shape = sample_shape(shape, type_of(lower).shape, type_of(upper).shape)
    low, high = (cast(end, float_dtype(dtype)) for end in (lower, upper))
    mass = uniform(key, shape, dtype, *(lax.erf(end / math.sqrt(2)) for end in (low, high)))
    low, high = lax.stop_gradient((low, high))
    return jnp.clip(
        math.sqrt(2) * lax.erf_inv(mass), jnp.nextafter(low, np.inf), jnp.nextafter(high, -np.inf)
    )


@fused("key", "sigma")
def lognormal(key: Key, sigma: ArrayLike = 1.0, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """The exponential of a Gaussian with standard deviation `sigma`."""
    (sigma,) = parameters(shape, dtype, sigma)
    return lax.exp(normal(key, sigma.shape, dtype) * sigma)


@fused("key")
def exponential(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Exponential, with mean 1."""
    return -lax.log1p(-_unit(key, shape, dtype))


@fused("key")
def gumbel(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None, mode: str | None = None) -> Tensor:
    """Standard Gumbel. With `mode="high"`, a second sample lengthens the upper tail."""
    if mode in (None, "low"):
        return -lax.log(-lax.log(_open_unit(key, shape, dtype)))
    if mode != "high":
        raise ArgumentError(f'mode must be "low" or "high", not {mode!r}.')
    coarse, fine = _unit(key, (2, *as_shape(shape)), dtype)
    refined = coarse + _limits(dtype).eps * fine + _limits(dtype).tiny
    return -lax.log(-lax.log1p(-jnp.where(coarse < 0.5, refined, coarse)))


@fused("key")
def laplace(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Laplace, with density `exp(-abs(x)) / 2`."""
    signed = _open_symmetric(key, shape, dtype)
    return lax.sign(signed) * lax.log1p(-abs(signed))


@fused("key")
def logistic(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Standard logistic."""
    unit = _open_unit(key, shape, dtype)
    return lax.log(unit) - lax.log1p(-unit)


@fused("key")
def cauchy(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Standard Cauchy."""
    return lax.tan(math.pi * (uniform(key, shape, dtype, _limits(dtype).eps) - 0.5))


@fused("key", "b")
def pareto(key: Key, b: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Pareto, with density `b / x ** (b + 1)` from 1 on."""
    (b,) = parameters(shape, dtype, b)
    return lax.exp(exponential(key, b.shape, dtype) / b)


@fused("key", "scale")
def rayleigh(key: Key, scale: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Rayleigh: the length of a Gaussian vector in the plane."""
    (scale,) = parameters(shape, dtype, scale)
    return scale * lax.sqrt(-2 * lax.log(_open_unit(key, scale.shape, dtype)))


@fused("key")
def maxwell(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Maxwell: the length of a Gaussian vector in space."""
    return lax.sqrt(lax.square(normal(key, (*as_shape(shape), 3), dtype)).sum(-1))


@fused("key", "scale", "concentration")
def weibull_min(
    key: Key, scale: ArrayLike, concentration: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None
) -> Tensor:
    """Weibull."""
    return exponential(key, shape, dtype) ** (1 / concentration) * scale


@fused("key", "left", "mode", "right")
def triangular(
    key: Key,
    left: ArrayLike,
    mode: ArrayLike,
    right: ArrayLike,
    shape: ShapeLike = None,
    dtype: DTypeLike = None,
) -> Tensor:
    """A density that rises from `left` to `mode`, and falls to `right`."""
    left, mode, right = parameters(shape, dtype, left, mode, right)
    unit, width = _unit(key, left.shape, dtype), right - left
    rising = unit < (mode - left) / width
    distance = lax.sqrt(width * jnp.where(rising, unit * (mode - left), (1 - unit) * (right - mode)))
    return jnp.where(rising, left + distance, right - distance)


@fused("key", "mean")
def wald(key: Key, mean: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Inverse Gaussian, with shape parameter 1."""
    (mean,) = parameters(shape, dtype, mean)
    normal_key, choice_key = split(key)
    half = mean * lax.square(normal(normal_key, mean.shape, dtype)) / 2
    # The two roots of Michael, Schucany and Haas are the mean over and times this, with no cancellation.
    ratio = 1 + half + lax.sqrt(half * (half + 2))
    return jnp.where(_unit(choice_key, mean.shape, dtype) <= ratio / (ratio + 1), mean / ratio, mean * ratio)
