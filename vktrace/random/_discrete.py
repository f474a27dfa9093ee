"""Distributions of booleans and integers."""

from typing import Any

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor, type_of
from vktrace.ops import elementwise as ew
from vktrace.ops.checks import check_dtype
from vktrace.ops.promotion import ArrayLike, DTypeLike, cast, wide_float, widened
from vktrace.random._continuous import uniform
from vktrace.random._keys import Key, bits, split
from vktrace.random._parameters import ShapeLike, integer_dtype, noise_like, parameters, sample_shape


@fused("key", "p")
def bernoulli(key: Key, p: ArrayLike = 0.5, shape: ShapeLike = None, mode: str = "low") -> Tensor:
    """True with probability `p`. With `mode="high"`, a second sample resolves very small ones."""
    declared = type_of(p)
    check_dtype("bernoulli", declared, dtypes.FLOATS)
    shape = sample_shape(shape, declared.shape)
    work = wide_float(declared.dtype)
    if mode == "low":
        return uniform(key, shape, work) < widened(p)
    if mode != "high":
        raise ArgumentError(f'mode must be "low" or "high", not {mode!r}.')
    coarse, fine = uniform(key, (2, *shape), work)
    return fine * np.finfo(work).eps < widened(p) - coarse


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
    value = value if value.dtype in dtypes.INTEGERS else cast(value, dtypes.default(int))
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
    (p,) = parameters(shape, noise_like(p), p)
    unit = uniform(key, p.shape, p.dtype)
    failures = lax.floor(lax.log(jnp.where(unit == 0, 1, unit)) / lax.log1p(-p))
    return cast(failures + 1, integer_dtype(dtype))
