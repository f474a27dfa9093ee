"""The gamma distribution, and those made from it. Samples are differentiable in their parameters."""

import functools
import math
from typing import Any

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core.dtypes import FLOAT32, FLOAT64
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor, type_of
from vktrace.ops.promotion import ArrayLike, DTypeLike, as_shape
from vktrace.random._continuous import exponential, normal, uniform
from vktrace.random._discrete import rademacher
from vktrace.random._keys import Key, split
from vktrace.random._parameters import ShapeLike, noise_dtype, parameter, parameters, rounded, sample_shape
from vktrace.transforms.batching import vmap
from vktrace.transforms.custom import custom_jvp
from vktrace.transforms.forward import jvp

# From this shape on, a sample's slope has a short expansion, and its series would be long and would cancel.
_LARGE_SHAPE = {FLOAT32: 1e4, FLOAT64: 1e7}


def _scale(a: Tensor) -> Tensor:
    """A sample's logarithm is held relative to this, so that it resolves the narrow spread of a large `a`."""
    return jnp.maximum(lax.stop_gradient(a), 1)


def _log_acceptance(center: Tensor, y: Tensor) -> Tensor:
    """The bound of Marsaglia and Tsang's test: `3 * center` times log1p(y) without its first three terms."""
    series = -(center * y * y) * y * y * (1 / 4 - y * (1 / 5 - y * (1 / 6 - y / 7)))
    is_near = abs(y) < (1e-3 if y.dtype == FLOAT64 else 0.1)
    return 3 * jnp.where(is_near, series, center * (lax.log1p(y) - y * (1 - y * (1 / 2 - y / 3))))


def _one_sample(key: Key, a: Tensor, in_logs: bool) -> Tensor:
    """Marsaglia and Tsang's rejection method, which draws for a + 1 and scales down when a < 1."""
    is_small = a < 1
    center = jnp.where(is_small, a + 1, a) - 1 / 3
    spread = (1 / 3) / lax.sqrt(center)

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        """Draw one Gaussian. While its root is not positive, the next ones come from the same `stream`."""
        key, stream, test_key, is_retry, _, _ = state
        fresh = split(key, 3)
        key, stream, test_key = lax.cond(is_retry, lambda: (key, stream, test_key), lambda: tuple(fresh))
        stream, drawn = split(stream)
        x, test = normal(drawn, (), a.dtype), uniform(test_key, (), a.dtype)
        y, square = x * spread, x * x
        is_outside = (lax.log(test) >= _log_acceptance(center, y)) & (test >= 1 - 0.0331 * (square * square))
        return key, stream, test_key, y <= -1, (y <= -1) | is_outside, y

    key, scale_key = split(key)
    y = lax.while_loop(lambda state: state[4], attempt, (key, key, key, False, True, a))[5]
    unit = 1 - uniform(scale_key, (), a.dtype)
    if in_logs:
        shrinking = jnp.where(is_small & (unit < 1), lax.log(unit) / a, 0)
        return lax.log(center / _scale(a)) + 3 * lax.log1p(y) + shrinking
    # Rounding 1 + y would leave a large `a` only every third float.
    cube = jnp.where(
        abs(y) < (1e-6 if y.dtype == FLOAT64 else 1e-4), 1 + 3 * y * (1 + y), (1 + y) * (1 + y) * (1 + y)
    )
    return center * cube * jnp.where(is_small, unit ** (1 / a), 1)


def _summed_log_slope(a: Tensor, log_x: Tensor) -> Tensor:
    """How fast log(x) moves with `a`, when the sample x keeps its quantile.

    The mass below x is density * x * series / a, and the mass above it density * x / fraction. Each converges
    quickly on its own side of a + 1, and is summed from its last term to its first.
    """
    x = lax.exp(log_x)
    is_low = x < a + 1
    low, high = jnp.where(is_low, x, 0), jnp.where(is_low, a + 1, x)
    largest = jnp.max(jnp.where(lax.is_finite(a), lax.stop_gradient(a), 0), initial=0)
    least, per_deviation = (110, 10) if a.dtype == FLOAT64 else (30, 6)
    terms = (least + per_deviation * lax.sqrt(largest)).astype(int)

    def expansions(a: Tensor) -> tuple[Tensor, Tensor]:
        def add_term(done: Tensor, tails: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            n = terms - done
            return 1 + low / (a + n) * tails[0], (high - a) + (2 * n - 1) - n * (n - a) / tails[1]

        return lax.fori_loop(0, terms, add_term, (jnp.ones_like(a), (high - a) + (2 * terms + 1)))

    (series, fraction), (series_slope, fraction_slope) = jvp(expansions, (a,), (jnp.ones_like(a),))
    below = -(series * (log_x - lax.digamma(a + 1)) + series_slope) / a
    above = (log_x - lax.digamma(a) - fraction_slope / fraction) / fraction
    return jnp.where(is_low, below, above)


def _log_slope(a: Tensor, scaled_log: Tensor) -> Tensor:
    is_large = a >= _LARGE_SHAPE[a.dtype]
    log_x = scaled_log + lax.log(_scale(a))
    summed = _summed_log_slope(jnp.where(is_large, 1, a), jnp.where(is_large, 0, log_x))
    # With r = log(x / a), a * (exp(r) - 1 - r) all but fixes the quantile, which gives r / expm1(r) / a.
    large = jnp.where(is_large, a, _LARGE_SHAPE[a.dtype])
    r = jnp.where(is_large, scaled_log, 0) - lax.log(large / _scale(large))
    return jnp.where(is_large, (1 - r / 2 + r * r / 12 + 1 / (6 * large)) / large, summed)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _samples(in_logs: bool, key: Key, a: Tensor) -> Tensor:
    one = functools.partial(_one_sample, in_logs=in_logs)
    return vmap(one)(split(key, a.size), a.reshape(a.size)).reshape(a.shape)


@_samples.defjvp
def _samples_jvp(in_logs: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    sample, a = _samples(in_logs, *primals), primals[1]
    slope = _log_slope(a, sample if in_logs else lax.log(sample / _scale(a)))
    return sample, (slope if in_logs else jnp.where(sample == 0, 0, sample * slope)) * tangents[1]


def _log_ratio(key: Key, a: Tensor, unit: ArrayLike) -> Tensor:
    """`log(x / unit)` for a gamma sample x. A small `a` does not underflow, nor a large one cancel."""
    return _samples(True, key, a) + lax.log(_scale(a) / unit)


@fused("key", "a")
def gamma(key: Key, a: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Gamma, with shape parameter `a` and scale 1."""
    return rounded(_samples(False, key, *parameters(shape, dtype, a)), dtype)


@fused("key", "a")
def loggamma(key: Key, a: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """The logarithm of `gamma`, which stays accurate where a small `a` makes that underflow."""
    (a,) = parameters(shape, dtype, a)
    return rounded(_log_ratio(key, a, 1), dtype)


@fused("key", "a", "b")
def beta(key: Key, a: ArrayLike, b: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Beta."""
    (a, b), (first, second) = parameters(shape, dtype, a, b), split(key)
    return rounded(lax.logistic(_log_ratio(first, a, _scale(b)) - _log_ratio(second, b, _scale(b))), dtype)


@fused("key", "alpha")
def dirichlet(key: Key, alpha: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Dirichlet, over the last axis of `alpha`. The result has the shape `(*shape, alpha.shape[-1])`."""
    declared = type_of(alpha)
    if not declared.ndim:
        raise ShapeError(f"dirichlet needs a concentration for each category, but got the scalar {declared}.")
    (alpha,) = parameters(sample_shape(shape, declared.shape[:-1]) + declared.shape[-1:], dtype, alpha)
    logs = _log_ratio(key, alpha, jnp.max(_scale(alpha), -1, keepdims=True, initial=1))
    weights = lax.exp(logs - lax.stop_gradient(jnp.max(logs, -1, keepdims=True, initial=-math.inf)))
    return rounded(weights / weights.sum(-1, keepdims=True), dtype)


@fused("key", "df")
def chisquare(key: Key, df: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Chi-square, with `df` degrees of freedom."""
    return rounded(2 * gamma(key, parameter(df, dtype) / 2, shape, noise_dtype(dtype)), dtype)


def _log_mean_square(key: Key, df: Tensor) -> Tensor:
    """The logarithm of a chi-square over its degrees of freedom."""
    return _log_ratio(key, df / 2, df / 2)


@fused("key", "df")
def t(key: Key, df: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Student's t, with `df` degrees of freedom."""
    (df,), (normal_key, scale_key) = parameters(shape, dtype, df), split(key)
    return rounded(
        normal(normal_key, df.shape, df.dtype) * lax.exp(-_log_mean_square(scale_key, df) / 2), dtype
    )


@fused("key", "dfnum", "dfden")
def f(
    key: Key, dfnum: ArrayLike, dfden: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None
) -> Tensor:
    """Fisher's F: the ratio of two chi-squares, each over its degrees of freedom."""
    denominator, numerator = map(_log_mean_square, split(key), parameters(shape, dtype, dfden, dfnum))
    return rounded(lax.exp(numerator - denominator), dtype)


def _signs_and_log_powers(key: Key, p: Tensor, shape: ShapeLike) -> tuple[Tensor, Tensor]:
    """sign(x) and log(abs(x) ** p) of generalised Gaussians. The power itself underflows for a large `p`."""
    size_key, sign_key = split(key)
    return rademacher(sign_key, shape, p.dtype), loggamma(size_key, 1 / p, shape, p.dtype)


@fused("key", "p")
def generalized_normal(key: Key, p: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """A density in proportion to `exp(-abs(x) ** p)`."""
    signs, logs = _signs_and_log_powers(key, parameter(p, dtype), shape)
    return rounded(signs * lax.exp(logs / p), dtype, p)


@fused("key", "p")
def ball(key: Key, d: int, p: ArrayLike = 2, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Uniform in the `d`-dimensional unit ball of the `p`-norm. The result has the shape `(*shape, d)`."""
    direction_key, depth_key = split(key)
    signs, logs = _signs_and_log_powers(direction_key, parameter(p, dtype), (*as_shape(shape), d))
    total = lax.exp(logs).sum(-1) + exponential(depth_key, shape, logs.dtype)
    return rounded(signs * lax.exp((logs - lax.log(total)[..., None]) / p), dtype, p)
