"""Softmax and its relatives, and standardization. 16-bit floats are rounded only in the result."""

import math
from typing import Any

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.calls.eager import fused
from vktrace.core.errors import ArgumentError
from vktrace.core.tensor import Tensor
from vktrace.ops.checks import check_real
from vktrace.ops.promotion import (
    ArrayLike,
    Axes,
    align,
    cast,
    common_dtype,
    floating,
    many_axes,
    narrowed_if_half,
    wide_float,
    widened_if_half,
)


def _masked(x: Tensor, where: ArrayLike, fill: float) -> Tensor:
    return x if where is None else jnp.where(where, x, fill)


def _peak(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Shifting by it changes no result, so it needs no derivative."""
    return lax.expand_dims(lax.stop_gradient(lax.reduce_max(x, axes)), axes)


def _shifted(x: Tensor, axis: Axes, where: ArrayLike) -> tuple[Tensor, tuple[int, ...]]:
    x = _masked(widened_if_half(x), where, -math.inf)
    axes = many_axes(axis, x.ndim)
    return x - _peak(x, axes), axes


@fused("x", "where")
def softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 over `axis`. Elements where `where` is false give 0.

    >>> nn.softmax(jnp.zeros(2))
    Array([0.5, 0.5], dtype=float32)
    """
    x = floating(x)
    shifted, axes = _shifted(x, axis, where)
    weights = lax.exp(shifted)
    return narrowed_if_half(_masked(weights / weights.sum(axes, keepdims=True), where, 0), x.dtype)


@fused("x", "where")
def log_softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike = None) -> Tensor:
    """`log(softmax(x))`, with no underflow. Elements where `where` is false give minus infinity."""
    x = floating(x)
    shifted, axes = _shifted(x, axis, where)
    logarithms = shifted - lax.log(lax.exp(shifted).sum(axes, keepdims=True))
    return narrowed_if_half(_masked(logarithms, where, -math.inf), x.dtype)


@fused("a", "b", "where")
def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike = None,
) -> Any:
    """`log(sum(b * exp(a)))`, with no overflow. With `return_sign`, that of the magnitude, and the sign."""
    if b is None:
        x = floating(a)
        a = widened_if_half(x)
    else:
        x, b = align("logsumexp", a, b, to_float=True)
        a, b = _masked(widened_if_half(x), b != 0, -math.inf), _masked(widened_if_half(b), where, 0)
    a = _masked(a, where, -math.inf)
    axes = many_axes(axis, a.ndim)
    peak = _peak(a.real, axes)
    peak = _masked(peak, lax.is_finite(peak), 0)
    terms = lax.exp(a - peak)
    total = (terms if b is None else terms * b).sum(axes, keepdims=keepdims)
    logarithm = lax.log(abs(total) if return_sign else total)
    result = narrowed_if_half(logarithm + peak.reshape(total.shape), x.dtype)
    return (result, narrowed_if_half(lax.sign(total), x.dtype)) if return_sign else result


@fused("x", "where")
def logmeanexp(x: ArrayLike, axis: Axes = None, where: ArrayLike = None, keepdims: bool = False) -> Tensor:
    """`log(mean(exp(x)))`, with no overflow."""
    x = floating(x)
    total = logsumexp(widened_if_half(x), axis, keepdims=keepdims, where=where)
    count = jnp.sum(_masked(jnp.ones_like(x, dtype=wide_float(x.dtype)), where, 0), axis, keepdims=keepdims)
    return narrowed_if_half(total - lax.log(count), x.dtype)


@fused("x", "mean", "variance", "epsilon", "where")
def standardize(
    x: ArrayLike,
    axis: Axes = -1,
    mean: ArrayLike = None,
    variance: ArrayLike = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike = None,
    *,
    algorithm: str = "fast",
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon)`, with the statistics of `axis` unless others are given.

    "fast" finds the variance in one pass, and loses accuracy if the mean is large; "stable" takes two.
    """
    if algorithm not in ("fast", "stable"):
        raise ArgumentError(f'algorithm must be "fast" or "stable", not {algorithm!r}.')

    def average(values: Tensor) -> Tensor:
        return jnp.mean(values, axis, keepdims=True, where=where)

    x = floating(x)
    dtype, _ = common_dtype(*(given for given in (x, mean, variance, epsilon) if given is not None))
    work = wide_float(dtype)
    x = cast(x, work)
    mean = average(x) if mean is None else cast(mean, work)
    centered = x - mean
    if variance is None and algorithm == "stable":
        variance = average(centered * centered)
    elif variance is None:
        check_real('standardize with algorithm="fast"', x.type)
        variance = jnp.maximum(average(x * x) - mean * mean, 0)
    return cast(centered * lax.rsqrt(cast(variance, work) + cast(epsilon, work)), dtype)
