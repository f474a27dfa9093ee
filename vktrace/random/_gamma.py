"""The gamma distribution, and those made from it. Samples are differentiable in their parameters."""

import functools
import math
from typing import Any

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor, type_of
from vktrace.eager import fused
from vktrace.numpy._promotion import ArrayLike, DTypeLike, as_shape, cast
from vktrace.random._continuous import exponential, normal, uniform
from vktrace.random._discrete import rademacher
from vktrace.random._keys import Key, split
from vktrace.random._parameters import ShapeLike, float_dtype, parameters, sample_shape
from vktrace.transforms.batching import vmap
from vktrace.transforms.custom import custom_jvp
from vktrace.transforms.forward import jvp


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
        x = normal(drawn, (), a.dtype)
        root = 1 + x * spread
        cube, square, test = root * root * root, x * x, uniform(test_key, (), a.dtype)
        outside = lax.log(test) >= square / 2 + center * (1 - cube + lax.log(cube))
        return (
            key,
            stream,
            test_key,
            root <= 0,
            (root <= 0) | (outside & (test >= 1 - 0.0331 * (square * square))),
            cube,
        )

    key, scale_key = split(key)
    cube = lax.while_loop(lambda state: state[4], attempt, (key, key, key, False, True, a))[5]
    unit = 1 - uniform(scale_key, (), a.dtype)
    if in_logs:
        return lax.log(center) + lax.log(cube) + jnp.where(is_small & (unit < 1), lax.log(unit) / a, 0)
    return center * cube * jnp.where(is_small, unit ** (1 / a), 1)


def _log_slope(a: Tensor, log_x: Tensor) -> Tensor:
    """How fast log(x) moves with `a`, when the sample x keeps its quantile.

    The mass below x is density * x * series / a, and the mass above it density * x / fraction. Each converges
    quickly on its own side of a + 1, and is summed from its last term to its first.
    """
    x = lax.exp(log_x)
    is_low = x < a + 1
    low, high = jnp.where(is_low, x, 0), jnp.where(is_low, a + 1, x)
    largest = jnp.max(jnp.where(lax.is_finite(a), lax.stop_gradient(a), 0), initial=0)
    terms = (30 + 6 * lax.sqrt(largest)).astype(int)

    def expansions(a: Tensor) -> tuple[Tensor, Tensor]:
        def add_term(done: Tensor, tails: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            n = terms - done
            return 1 + low / (a + n) * tails[0], (high - a) + (2 * n - 1) - n * (n - a) / tails[1]

        return lax.fori_loop(0, terms, add_term, (jnp.ones_like(a), (high - a) + (2 * terms + 1)))

    (series, fraction), (series_slope, fraction_slope) = jvp(expansions, (a,), (jnp.ones_like(a),))
    below = -(series * (log_x - lax.digamma(a + 1)) + series_slope) / a
    above = (log_x - lax.digamma(a) - fraction_slope / fraction) / fraction
    return jnp.where(is_low, below, above)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _samples(in_logs: bool, key: Key, a: Tensor) -> Tensor:
    one = functools.partial(_one_sample, in_logs=in_logs)
    return vmap(one)(split(key, a.size), a.reshape(a.size)).reshape(a.shape)


@_samples.defjvp
def _samples_jvp(in_logs: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    sample, a = _samples(in_logs, *primals), primals[1]
    wide = sample.astype(float)
    slope = _log_slope(a.astype(float), wide if in_logs else lax.log(wide))
    slope = slope if in_logs else jnp.where(wide == 0, 0, wide * slope)
    return sample, slope.astype(a.dtype) * tangents[1]


@fused("key", "a")
def gamma(key: Key, a: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Gamma, with shape parameter `a` and scale 1."""
    return _samples(False, key, *parameters(shape, dtype, a))


@fused("key", "a")
def loggamma(key: Key, a: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """The logarithm of `gamma`, which stays accurate where a small `a` makes that underflow."""
    return _samples(True, key, *parameters(shape, dtype, a))


@fused("key", "a", "b")
def beta(key: Key, a: ArrayLike, b: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Beta."""
    first, second = (
        loggamma(own, x, dtype=dtype)
        for own, x in zip(split(key), parameters(shape, dtype, a, b), strict=True)
    )
    return lax.logistic(first - second)


@fused("key", "alpha")
def dirichlet(key: Key, alpha: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Dirichlet, over the last axis of `alpha`. The result has the shape `(*shape, alpha.shape[-1])`."""
    declared = type_of(alpha)
    if not declared.ndim:
        raise ShapeError(f"dirichlet needs a concentration for each category, but got the scalar {declared}.")
    logs = loggamma(key, alpha, sample_shape(shape, declared.shape[:-1]) + declared.shape[-1:], dtype)
    weights = lax.exp(logs - lax.stop_gradient(jnp.max(logs, -1, keepdims=True, initial=-math.inf)))
    return weights / weights.sum(-1, keepdims=True)


@fused("key", "df")
def chisquare(key: Key, df: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Chi-square, with `df` degrees of freedom."""
    return 2 * gamma(key, cast(df, float_dtype(dtype)) / 2, shape, dtype)


@fused("key", "df")
def t(key: Key, df: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Student's t, with `df` degrees of freedom."""
    (df,), (normal_key, scale_key) = parameters(shape, dtype, df), split(key)
    return normal(normal_key, df.shape, dtype) * lax.sqrt(df / chisquare(scale_key, df, dtype=dtype))


@fused("key", "dfnum", "dfden")
def f(
    key: Key, dfnum: ArrayLike, dfden: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None
) -> Tensor:
    """Fisher's F: the ratio of two chi-squares, each over its degrees of freedom."""
    pairs = zip(split(key), parameters(shape, dtype, dfden, dfnum), strict=True)
    denominator, numerator = (chisquare(own, df, dtype=dtype) / df for own, df in pairs)
    return numerator / denominator


@fused("key", "p")
def generalized_normal(key: Key, p: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """A density in proportion to `exp(-abs(x) ** p)`."""
    size_key, sign_key = split(key)
    return rademacher(sign_key, shape, float_dtype(dtype)) * gamma(size_key, 1 / p, shape, dtype) ** (1 / p)


@fused("key", "p")
def ball(key: Key, d: int, p: ArrayLike = 2, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Uniform in the `d`-dimensional unit ball of the `p`-norm. The result has the shape `(*shape, d)`."""
    direction_key, depth_key = split(key)
    direction = generalized_normal(direction_key, p, (*as_shape(shape), d), dtype)
    total = (abs(direction) ** p).sum(-1) + exponential(depth_key, shape, dtype)
    return direction / (total ** (1 / p))[..., None]
