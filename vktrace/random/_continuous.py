"""Continuous distributions that are a formula of uniform samples."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor, type_of
from vktrace.ops import elementwise as ew
from vktrace.ops.complex import divided, from_parts
from vktrace.ops.promotion import ArrayLike, DTypeLike, as_shape, cast
from vktrace.random._keys import Key, bits, dtype_in, split
from vktrace.random._parameters import (
    ShapeLike,
    float_dtype,
    noise_dtype,
    parameter,
    parameters,
    rounded,
    sample_shape,
)

# JAX makes a 16-bit uniform sample from this many low bits of a word.
_LOW_BITS = {dtypes.FLOAT16: 16, dtypes.BFLOAT16: 8}
# From here on, erf is too close to 1 to tell a Gaussian's quantiles apart.
_FAR_TAIL = 3.5


def _limits(dtype: DTypeLike) -> Any:
    return np.finfo(noise_dtype(dtype))


def _fraction(words: Tensor) -> Tensor:
    """The words' high bits become the fraction of a number from 1 to 2."""
    limits = np.finfo(f"f{words.itemsize}")
    pattern = (words >> (limits.bits - limits.nmant)) | cast(
        np.ones((), limits.dtype).view(words.dtype), words.dtype
    )
    return ew.bitcast(pattern, dtype=limits.dtype) - 1


def _unit(key: Key, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    """Uniform in [0, 1)."""
    return _fraction(bits(key, shape, f"u{noise_dtype(dtype).itemsize}"))


def _stretched(unit: Tensor, low: ArrayLike, high: ArrayLike) -> Tensor:
    low, high = parameter(low, unit.dtype), parameter(high, unit.dtype)
    return jnp.maximum(low, unit * (high - low) + low)


def _narrow_uniform(words: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The bits that JAX uses come first, so this is JAX's sample with more digits."""
    count = _LOW_BITS[low.dtype]
    sample = cast(_stretched(_fraction((words << (32 - count)) | (words >> count)), low, high), low.dtype)
    # Rounding may reach `high`. The step back leaves the derivative as it is.
    found, low, high = lax.stop_gradient((sample, low, high))
    return sample - jnp.where(found == high, high - jnp.nextafter(high, low), 0)


@fused("key", "minval", "maxval")
def uniform(
    key: Key, shape: ShapeLike = (), dtype: DTypeLike = None, minval: ArrayLike = 0.0, maxval: ArrayLike = 1.0
) -> Tensor:
    """Uniform from `minval` up to, but not including, `maxval`.

    >>> random.uniform(random.key(0), (2,))
    Array([0.947667 , 0.9785799], dtype=float32)
    """
    shape, dtype = sample_shape(shape, type_of(minval).shape, type_of(maxval).shape), float_dtype(dtype)
    if dtype in dtypes.HALVES:
        return _narrow_uniform(bits(key, shape, dtypes.UINT32), cast(minval, dtype), cast(maxval, dtype))
    if type(minval) is float and type(maxval) is float and (minval, maxval) == (0, 1):
        return _unit(key, shape, dtype)
    return _stretched(_unit(key, shape, dtype), minval, maxval)


def _open_unit(key: Key, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    """Uniform, and never 0."""
    return jnp.maximum(_unit(key, shape, dtype), _limits(dtype).tiny)


def _open_symmetric(key: Key, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    """Uniform between -1 and 1, and never either."""
    return _stretched(_unit(key, shape, dtype), float(_limits(dtype).epsneg) - 1, 1.0)


@fused("key")
def normal(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Gaussian, with mean 0 and variance 1. The parts of a complex one have half of that each."""
    dtype = dtype_in(dtypes.INEXACT, "a complex or floating-point", float if dtype is None else dtype)
    if dtype in dtypes.COMPLEX:
        return divided(
            from_parts(*(normal(own, shape, dtypes.real_of(dtype)) for own in split(key))), math.sqrt(2)
        )
    return rounded(math.sqrt(2) * lax.erf_inv(_open_symmetric(key, shape, dtype)), dtype)


def _hazard(x: Tensor) -> Tensor:
    """A Gaussian's density over its mass beyond `x`, by Laplace's continued fraction. For the far tail."""
    fraction = x + 1.5
    for depth in range(40 if x.dtype == dtypes.FLOAT64 else 6, 0, -1):
        fraction = x + depth / fraction
    return fraction


def _tail_quantile(share: Tensor, start: Tensor, width: Tensor) -> Tensor:
    """The point that has this share of a Gaussian's mass from `start` to `start + width` below it."""
    first = _hazard(start)

    def decay(distance: Tensor, hazard: Tensor) -> Tensor:
        """How far the logarithm of the mass beyond has fallen."""
        return distance * (start + distance / 2) + lax.log(hazard / first)

    target = -lax.log1p(share * lax.expm1(-decay(width, _hazard(start + width))))
    # The decay is nearly a parabola, so one step of Newton's method from that one's root suits float32.
    distance = 2 * target / (first * (1 + lax.sqrt(1 + 2 * target / first * (first - start))))
    for _ in range(3 if start.dtype == dtypes.FLOAT64 else 1):
        hazard = _hazard(start + distance)
        distance = distance - (decay(distance, hazard) - target) / hazard
    return start + distance


@fused("key", "lower", "upper")
def truncated_normal(
    key: Key, lower: ArrayLike, upper: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None
) -> Tensor:
    """Standard Gaussian, kept strictly between `lower` and `upper`."""
    unit = _unit(key, sample_shape(shape, type_of(lower).shape, type_of(upper).shape), dtype)
    low, high = parameter(lower, dtype), parameter(upper, dtype)
    is_left = high < -_FAR_TAIL
    is_far = is_left | (low > _FAR_TAIL)
    # Each formula gets harmless bounds where the other is chosen, or its NaN would reach the gradient.
    masses = (lax.erf(jnp.where(is_far, 0, end) / math.sqrt(2)) for end in (low, high))
    near = math.sqrt(2) * lax.erf_inv(_stretched(unit, *masses))
    start = jnp.where(is_far, jnp.where(is_left, -high, low), _FAR_TAIL)
    far = _tail_quantile(unit, start, jnp.where(is_far & (high - low < 10), high - low, 10))
    sample = rounded(jnp.where(is_far, jnp.where(is_left, -far, far), near), dtype)
    low, high = (rounded(end, dtype) for end in lax.stop_gradient((low, high)))
    return jnp.clip(sample, jnp.nextafter(low, np.inf), jnp.nextafter(high, -np.inf))


@fused("key", "sigma")
def lognormal(key: Key, sigma: ArrayLike = 1.0, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """The exponential of a Gaussian with standard deviation `sigma`."""
    (sigma,) = parameters(shape, dtype, sigma)
    return rounded(lax.exp(normal(key, sigma.shape, sigma.dtype) * sigma), dtype)


@fused("key")
def exponential(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Exponential, with mean 1."""
    return rounded(-lax.log1p(-_unit(key, shape, dtype)), dtype)


@fused("key")
def gumbel(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None, mode: str | None = None) -> Tensor:
    """Standard Gumbel. With `mode="high"`, a second sample lengthens the upper tail."""
    if mode in (None, "low"):
        return rounded(-lax.log(-lax.log(_open_unit(key, shape, dtype))), dtype)
    if mode != "high":
        raise ArgumentError(f'mode must be "low" or "high", not {mode!r}.')
    coarse, fine = _unit(key, (2, *as_shape(shape)), dtype)
    refined = coarse + _limits(dtype).eps * fine + _limits(dtype).tiny
    return rounded(-lax.log(-lax.log1p(-jnp.where(coarse < 0.5, refined, coarse))), dtype)


@fused("key")
def laplace(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Laplace, with density `exp(-abs(x)) / 2`."""
    signed = _open_symmetric(key, shape, dtype)
    return rounded(lax.sign(signed) * lax.log1p(-abs(signed)), dtype)


@fused("key")
def logistic(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Standard logistic."""
    unit = _open_unit(key, shape, dtype)
    return rounded(lax.log(unit) - lax.log1p(-unit), dtype)


@fused("key")
def cauchy(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Standard Cauchy. Samples stay finite, though one in 100,000 lies beyond float16's range."""
    sample = lax.tan(math.pi * (_stretched(_unit(key, shape, dtype), _limits(dtype).eps, 1.0) - 0.5))
    largest = float(ml_dtypes.finfo(float_dtype(dtype)).max)
    return rounded(jnp.clip(sample, -largest, largest), dtype)


@fused("key", "b")
def pareto(key: Key, b: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Pareto, with density `b / x ** (b + 1)` from 1 on."""
    (b,) = parameters(shape, dtype, b)
    return rounded(lax.exp(exponential(key, b.shape, b.dtype) / b), dtype)


@fused("key", "scale")
def rayleigh(key: Key, scale: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Rayleigh: the length of a Gaussian vector in the plane."""
    (scale,) = parameters(shape, dtype, scale)
    return rounded(scale * lax.sqrt(-2 * lax.log(_open_unit(key, scale.shape, dtype))), dtype)


@fused("key")
def maxwell(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Maxwell: the length of a Gaussian vector in space."""
    return rounded(
        lax.sqrt(lax.square(normal(key, (*as_shape(shape), 3), noise_dtype(dtype))).sum(-1)), dtype
    )


@fused("key", "scale", "concentration")
def weibull_min(
    key: Key, scale: ArrayLike, concentration: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None
) -> Tensor:
    """Weibull."""
    sample = exponential(key, shape, noise_dtype(dtype)) ** (1 / parameter(concentration, dtype)) * scale
    return rounded(sample, dtype, scale, concentration)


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
    return rounded(jnp.where(rising, left + distance, right - distance), dtype)


@fused("key", "mean")
def wald(key: Key, mean: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Inverse Gaussian, with shape parameter 1."""
    (mean,) = parameters(shape, dtype, mean)
    normal_key, choice_key = split(key)
    half = mean * lax.square(normal(normal_key, mean.shape, mean.dtype)) / 2
    # The two roots of Michael, Schucany and Haas are the mean over and times this, with no cancellation.
    ratio = 1 + half + lax.sqrt(half * (half + 2))
    is_lower = _unit(choice_key, mean.shape, dtype) <= ratio / (ratio + 1)
    return rounded(jnp.where(is_lower, mean / ratio, mean * ratio), dtype)
