"""Distributions of booleans, integers and counts."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import Shape
from vktrace.eager import fused
from vktrace.numpy._promotion import ArrayLike, DTypeLike, cast
from vktrace.ops import elementwise as ew
from vktrace.ops.checks import check_dtype
from vktrace.random._continuous import uniform
from vktrace.random._keys import Key, bits, split
from vktrace.random._parameters import ShapeLike, float_dtype, integer_dtype, parameters, sample_shape


@fused("key", "p")
def bernoulli(key: Key, p: ArrayLike = 0.5, shape: ShapeLike = None, mode: str = "low") -> Tensor:
    """True with probability `p`. With `mode="high"`, a second sample resolves very small ones."""
    declared = type_of(p)
    check_dtype("bernoulli", declared, dtypes.FLOATS)
    shape = sample_shape(shape, declared.shape)
    if mode == "low":
        return uniform(key, shape, declared.dtype) < p
    if mode != "high":
        raise ArgumentError(f'mode must be "low" or "high", not {mode!r}.')
    coarse, fine = uniform(key, (2, *shape), declared.dtype)
    return fine * ml_dtypes.finfo(declared.dtype).eps < as_tensor(p) - coarse


@fused("key")
def rademacher(key: Key, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """-1 or 1, with equal odds."""
    return cast(
        jnp.where(bernoulli(key, 0.5, shape), 1, -1), dtypes.canonical(int if dtype is None else dtype)
    )


def _bound(value: ArrayLike, dtype: np.dtype, low: int, high: int) -> tuple[Tensor, Any]:
    """`value`, clamped from `low` to `high`, as `dtype`; and whether it lay above."""
    if not isinstance(value, Tensor):
        exact = np.vectorize(int, otypes=[object])(value)
        return cast(np.array(np.clip(exact, low, high), dtype), dtype), np.asarray(exact > high, bool)
    value = value if value.dtype in dtypes.INTEGERS else ew.convert(value, dtypes.INT32)
    lowest, highest = dtypes.extremes(value.dtype)
    floor, ceiling = (cast(end, value.dtype) for end in (max(low, lowest), min(high, highest)))
    return ew.convert(jnp.minimum(jnp.maximum(value, floor), ceiling), dtype), value > ceiling


@fused("key", "minval", "maxval")
def randint(
    key: Key, shape: ShapeLike, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike = None
) -> Tensor:
    """Uniform integers from `minval` up to, but not including, `maxval`. An empty range gives `minval`."""
    dtype, shape = integer_dtype(dtype), sample_shape(shape, type_of(minval).shape, type_of(maxval).shape)
    wide = dtype if dtype.itemsize >= 4 else dtypes.INT32
    unsigned = dtypes.canonical(f"u{wide.itemsize}")
    low, _ = _bound(minval, wide, *dtypes.extremes(dtype))
    high, is_past_end = _bound(maxval, wide, *dtypes.extremes(dtype))
    span = jnp.where(high > low, cast(high - low, unsigned) + cast(is_past_end, unsigned), 1)

    def wrapped(x: Tensor) -> Tensor:
        """A span of 0 is the dtype's whole range."""
        return jnp.where(span == 0, x, lax.rem(x, span))

    # The remainder of a number twice as wide, which is far less biased than that of one word.
    upper, lower = (wrapped(bits(own, shape, unsigned)) for own in split(key))
    half_word = wrapped(cast(2 ** (4 * wide.itemsize), unsigned))
    return cast(low + cast(wrapped(upper * wrapped(half_word * half_word) + lower), wide), dtype)


@fused("key", "p")
def geometric(key: Key, p: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """The number of trials up to and including the first success."""
    (p,) = parameters(shape, None, p)
    unit = uniform(key, p.shape)
    failures = lax.floor(lax.log(jnp.where(unit == 0, 1, unit)) / lax.log1p(-p))
    return cast(failures + 1, integer_dtype(dtype))


def _arrivals(
    key: Key, horizon: Tensor, wait: Callable[[Tensor], Tensor], drawn: int, inclusive: bool
) -> Tensor:
    """How many waits fit before the horizon. `wait` maps uniform samples, from part `drawn` of a split."""

    def is_open(state: tuple[Any, ...]) -> Tensor:
        return state[1] <= horizon if inclusive else state[1] < horizon

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        keys = split(state[0])
        elapsed = state[1] + wait(uniform(keys[drawn], horizon.shape))
        return keys[1 - drawn], elapsed, state[2] + is_open(state)

    start = jnp.zeros_like(horizon)
    return lax.while_loop(lambda state: is_open(state).any(), step, (key, start, start - 1))[2]


def _transformed_rejection(key: Key, shape: Shape, propose: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
    """Hörmann's scheme, until every element has a count.

    `propose` maps a uniform sample around 0, its distance from the nearer end, and another uniform sample
    to a count and whether it is accepted.
    """

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        key, offset_key, height_key = split(state[0], 3)
        offset = uniform(offset_key, shape) - 0.5
        count, accepted = propose(offset, 0.5 - abs(offset), uniform(height_key, shape))
        return key, jnp.where(accepted, count, state[1]), state[2] | accepted

    start = key, jnp.zeros(shape), jnp.zeros(shape, bool)
    return lax.while_loop(lambda state: ~state[2].all(), step, start)[1]


@fused("key", "lam")
def poisson(key: Key, lam: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None) -> Tensor:
    """Poisson, with mean `lam`. A mean that is negative or NaN gives -1."""
    (lam,) = lax.stop_gradient(parameters(shape, None, lam))
    is_large = lam >= 10
    few = _arrivals(key, jnp.where(is_large, 0, lam), lambda unit: -lax.log(unit), drawn=1, inclusive=False)
    mean = jnp.where(is_large, lam, 1e5)
    width = 0.931 + 2.53 * lax.sqrt(mean)
    tail = 0.02483 * width - 0.059

    def propose(offset: Tensor, margin: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
        count = lax.floor((2 * tail / margin + width) * offset + mean + 0.43)
        hat = lax.log(height * (1.1239 + 1.1328 / (width - 3.4)) / (tail / (margin * margin) + width))
        is_below = hat <= -mean + count * lax.log(mean) - lax.lgamma(count + 1)
        is_central = (margin >= 0.07) & (height <= 0.9277 - 3.6224 / (width - 2))
        return count, is_central | (is_below & (count >= 0) & ((margin >= 0.013) | (height <= margin)))

    counts = jnp.where(is_large, _transformed_rejection(key, lam.shape, propose), few)
    return cast(jnp.where(lam == 0, 0, counts), integer_dtype(dtype))


def _stirling_error(k: Tensor) -> Tensor:
    """log(k!) minus Stirling's formula at k + 1."""
    n = k + 1
    series = (1 / 12 - (1 / 360 - 1 / (1260 * n * n)) / (n * n)) / n
    return jnp.where(k < 4, lax.lgamma(n) - (k + 0.5) * lax.log(n) + n - 0.5 * np.log(2 * np.pi), series)


def _many_successes(key: Key, n: Tensor, p: Tensor) -> Tensor:
    deviation, odds, mode = lax.sqrt(n * p * (1 - p)), p / (1 - p), lax.floor((n + 1) * p)
    width = 1.15 + 2.53 * deviation
    tail = 0.0248 * width - 0.0873 + 0.01 * p

    def propose(offset: Tensor, margin: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
        count = lax.floor((2 * tail / margin + width) * offset + (n * p + 0.5))
        hat = lax.log(height * ((2.83 + 5.1 / width) * deviation) / (tail / (margin * margin) + width))
        log_ratio_to_mode = (
            (mode + 0.5) * lax.log((mode + 1) / (odds * (n - mode + 1)))
            + (n + 1) * lax.log1p((count - mode) / (n - count + 1))
            + (count + 0.5) * lax.log(odds * (n - count + 1) / (count + 1))
            + (_stirling_error(mode) + _stirling_error(n - mode))
            - (_stirling_error(count) + _stirling_error(n - count))
        )
        is_central = (margin >= 0.07) & (height <= 0.92 - 4.2 / width)
        return count, is_central | ((hat <= log_ratio_to_mode) & (count >= 0) & (count <= n))

    return _transformed_rejection(key, n.shape, propose)


@fused("key", "n", "p")
def binomial(
    key: Key, n: ArrayLike, p: ArrayLike, shape: ShapeLike = None, dtype: DTypeLike = None
) -> Tensor:
    """The number of successes in `n` trials, as a float. Impossible parameters give NaN."""
    n, p = lax.stop_gradient(parameters(shape, None, n, p))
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
    return cast(jnp.where(is_valid, counts, np.nan), float_dtype(dtype))


@fused("key", "n", "p")
def multinomial(
    key: Key, n: ArrayLike, p: ArrayLike, *, shape: ShapeLike = None, dtype: DTypeLike = None
) -> Tensor:
    """How `n` trials fall among the categories on the last axis of `p`, as floats."""
    (p,) = parameters(shape, None, p)
    if not p.ndim:
        raise ShapeError(f"multinomial needs a probability for each category, but got the scalar {p.type}.")
    (n,), p = parameters(p.shape[:-1], None, n), jnp.moveaxis(p, -1, 0)
    left = lax.cumsum(p, reverse=True)

    def take(trials: Tensor, category: tuple[Key, Tensor]) -> tuple[Tensor, Tensor]:
        count = binomial(category[0], trials, category[1])
        return trials - count, count

    shares = jnp.clip(p / jnp.where(left == 0, 1, left), 0, 1)
    return cast(jnp.moveaxis(lax.scan(take, n, (split(key, len(p)), shares))[1], 0, -1), float_dtype(dtype))
