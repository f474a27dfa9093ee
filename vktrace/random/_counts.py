"""Poisson, binomial and multinomial counts.

A large count is held as its distance from the mean's whole part, which float32 resolves at any mean.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ShapeError
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import ArrayLike, DTypeLike, cast
from vktrace.random._continuous import uniform
from vktrace.random._keys import Key, split
from vktrace.random._parameters import ShapeLike, integer_dtype, noise_like, parameters, rounded

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# Every count at this rate is past the largest integer.
_SATURATING_RATE = 1e20


def _arrivals(
    key: Key, horizon: Tensor, wait: Callable[[Tensor], Tensor], drawn: int, inclusive: bool
) -> Tensor:
    """How many waits fit before the horizon. `wait` maps uniform samples, from part `drawn` of a split."""

    def is_open(state: tuple[Any, ...]) -> Tensor:
        return state[1] <= horizon if inclusive else state[1] < horizon

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        keys = split(state[0])
        elapsed = state[1] + wait(uniform(keys[drawn], horizon.shape, horizon.dtype))
        return keys[1 - drawn], elapsed, state[2] + is_open(state)

    start = jnp.zeros_like(horizon)
    return lax.while_loop(lambda state: is_open(state).any(), step, (key, start, start - 1))[2]


def _transformed_rejection(key: Key, mean: Tensor, propose: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
    """Hörmann's scheme, until every element of `mean` has a count.

    `propose` maps a uniform sample around 0, its distance from the nearer end, and another uniform sample
    to a count and whether it is accepted.
    """

    shape, dtype = mean.shape, mean.dtype

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        key, offset_key, height_key = split(state[0], 3)
        offset = uniform(offset_key, shape, dtype) - 0.5
        count, accepted = propose(offset, 0.5 - abs(offset), uniform(height_key, shape, dtype))
        return key, jnp.where(accepted, count, state[1]), state[2] | accepted

    start = key, jnp.zeros(shape, dtype), jnp.zeros(shape, bool)
    return lax.while_loop(lambda state: ~state[2].all(), step, start)[1]


def _stirling_error(n: Tensor) -> Tensor:
    """lgamma(n) minus Stirling's formula."""
    series = (1 / 12 - (1 / 360 - 1 / (1260 * n * n)) / (n * n)) / n
    return jnp.where(n < 5, lax.lgamma(n) - (n - 0.5) * lax.log(n) + n - _LOG_ROOT_TWO_PI, series)


def _log_poisson(excess: Tensor, mean: Tensor) -> Tensor:
    """The log-probability of the count `mean + excess`.

    The three terms of `count * log(mean) - mean - lgamma(count + 1)` cancel all but a few units, so this
    subtracts them by hand, as in Loader's saddle-point form.
    """
    gap = excess + 1
    n, log_ratio = mean + gap, lax.log1p(gap / mean)
    # log_ratio is 2 * arctanh(v), whose series leaves the deviance as a sum of small terms.
    v = gap / (n + mean)
    series = gap * v + 2 * v * n * v * v * (1 / 3 + v * v * (1 / 5 + v * v / 7))
    deviance = jnp.where(abs(v) < 0.1, series, n * log_ratio - gap)
    return log_ratio - deviance - lax.log(n) / 2 - _LOG_ROOT_TWO_PI - _stirling_error(n)


def _exact_sum(whole: Tensor, step: Tensor, dtype: np.dtype) -> Tensor:
    """The sum of two whole floats as an integer, with the digits that float32 rounds away. It saturates."""
    total = whole + step
    lost = jnp.where(total < float(dtypes.extremes(dtype)[1]), step - (total - whole), 0)
    return cast(total, dtype) + cast(cast(lost, dtypes.INT32), dtype)


@fused("key", "lam")
def poisson(key: Key, lam: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Poisson, with mean `lam`. A mean that is negative or NaN gives -1."""
    # In float32 whatever the mean's dtype, which gives JAX's counts.
    (lam,) = lax.stop_gradient(parameters(shape, dtypes.FLOAT32, lam))
    is_large = lam >= 10
    few = _arrivals(key, jnp.where(is_large, 0, lam), lambda unit: -lax.log(unit), drawn=1, inclusive=False)
    mean = jnp.where(is_large, jnp.minimum(lam, _SATURATING_RATE), 1e5)
    whole = lax.floor(mean)
    fraction, width = mean - whole, 0.931 + 2.53 * lax.sqrt(mean)
    tail = 0.02483 * width - 0.059

    def propose(offset: Tensor, margin: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
        step = lax.floor((2 * tail / margin + width) * offset + (fraction + 0.43))
        hat = lax.log(height * (1.1239 + 1.1328 / (width - 3.4)) / (tail / (margin * margin) + width))
        is_below = hat <= _log_poisson(step - fraction, mean)
        is_central = (margin >= 0.07) & (height <= 0.9277 - 3.6224 / (width - 2))
        return step, is_central | (is_below & (step >= -whole) & ((margin >= 0.013) | (height <= margin)))

    dtype = integer_dtype(dtype)
    many = _exact_sum(whole, _transformed_rejection(key, mean, propose), dtype)
    return jnp.where(is_large, many, cast(jnp.where(lam == 0, 0, few), dtype))


def _many_successes(key: Key, n: Tensor, p: Tensor) -> Tensor:
    mean = n * p
    whole, deviation = lax.floor(mean), lax.sqrt(mean * (1 - p))
    fraction, width = mean - whole, 1.15 + 2.53 * deviation
    tail = 0.0248 * width - 0.0873 + 0.01 * p

    def log_weight(step: Tensor) -> Tensor:
        """Successes and failures are two Poisson counts, given that they add up to n."""
        return _log_poisson(step - fraction, mean) + _log_poisson(fraction - step, n - mean)

    at_mode = log_weight(lax.floor(fraction + p))

    def propose(offset: Tensor, margin: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
        step = lax.floor((2 * tail / margin + width) * offset + (fraction + 0.5))
        hat = lax.log(height * ((2.83 + 5.1 / width) * deviation) / (tail / (margin * margin) + width))
        is_below = hat <= log_weight(step) - at_mode
        is_central = (margin >= 0.07) & (height <= 0.92 - 4.2 / width)
        return step, is_central | (is_below & (step >= -whole) & (step <= n - whole))

    return whole + _transformed_rejection(key, mean, propose)


@fused("key", "n", "p")
def binomial(
    key: Key, n: ArrayLike, p: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None
) -> Tensor:
    """The number of successes in `n` trials, as a float. Impossible parameters give NaN."""
    n, p = lax.stop_gradient(parameters(shape, noise_like(p), n, p))
    rarer = jnp.minimum(p, 1 - p)
    is_valid = (n >= 0) & (rarer >= 0)
    is_plain = is_valid & (n < np.inf) & (rarer > 0)
    is_large, n = is_plain & (n * rarer > 10), lax.floor(n)
    log_failure = lax.log1p(-jnp.where(is_plain, rarer, 0.5))
    trials = jnp.where(is_plain & ~is_large, n, 0)
    few = _arrivals(key, trials, lambda unit: lax.ceil(lax.log(unit) / log_failure), drawn=0, inclusive=True)
    many = _many_successes(key, jnp.where(is_large, n, 1e4), jnp.where(is_large, rarer, 0.5))
    counts = jnp.where(is_large, many, few)
    counts = jnp.where(n == np.inf, n, jnp.where(p < 0.5, counts, n - counts))
    return rounded(jnp.where(is_valid, counts, np.nan), dtype)


@fused("key", "n", "p")
def multinomial(
    key: Key, n: ArrayLike, p: ArrayLike, *, shape: ShapeLike = None, dtype: DTypeLike = None
) -> Tensor:
    """How `n` trials fall among the categories on the last axis of `p`, as floats."""
    (p,) = parameters(shape, noise_like(p), p)
    if not p.ndim:
        raise ShapeError(f"multinomial needs a probability for each category, but got the scalar {p.type}.")
    (n,), p = parameters(p.shape[:-1], p.dtype, n), jnp.moveaxis(p, -1, 0)
    left = lax.cumsum(p, reverse=True)

    def take(trials: Tensor, category: tuple[Key, Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        key, share, later_share = category
        # A share near 1 has lost the digits of what it leaves, so the rarer side is the one to draw.
        is_likely = share > 0.5
        few = binomial(key, trials, jnp.where(is_likely, later_share, share), dtype=trials.dtype)
        return jnp.where(is_likely, few, trials - few), jnp.where(is_likely, trials - few, few)

    later = jnp.concatenate([left[1:], jnp.zeros_like(left[:1])])
    shares = (jnp.clip(part / jnp.where(left == 0, 1, left), 0, 1) for part in (p, later))
    return rounded(jnp.moveaxis(lax.scan(take, n, (split(key, len(p)), *shares))[1], 0, -1), dtype)
