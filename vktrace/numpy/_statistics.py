"""Weighted means, quantiles and covariances."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import ArrayType
from vktrace.numpy._conversion import asarray
from vktrace.numpy._creation import diagonal, full_like
from vktrace.numpy._joining import concatenate
from vktrace.numpy._logic import isnan, where
from vktrace.numpy._options import dtype_or, refuse_out
from vktrace.numpy._shapes import atleast_2d, expand_dims
from vktrace.numpy._sorting import argsort
from vktrace.ops import elementwise as ew
from vktrace.ops import transcendental, views
from vktrace.ops.checks import check_dtype, check_real
from vktrace.ops.complex import adjoint, by_parts
from vktrace.ops.indexing import take_along_last
from vktrace.ops.options import check_choice, check_rank
from vktrace.ops.promotion import (
    ArrayLike,
    Axes,
    DTypeLike,
    cast,
    common_dtype,
    inexact,
    many_axes,
    working_dtype,
)

__all__ = [
    "average", "corrcoef", "cov", "median", "nanmedian", "nanpercentile", "nanquantile", "percentile",
    "quantile",
]  # fmt: skip

_METHODS = ("linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf")


def _spread_weights(weights: ArrayLike, x: Tensor, axis: Axes) -> Tensor:
    """Weights for the whole array, or for the reduced axes only, in the array's shape."""
    weights, axes = cast(weights, working_dtype(x, weights)), many_axes(axis, x.ndim)
    if weights.shape == x.shape:
        return weights
    if axis is None or weights.shape != tuple(x.shape[one] for one in axes):
        raise ShapeError(f"The weights {weights.type} fit neither {x.type} nor its axis={axis}.")
    others = [one for one in range(x.ndim) if one not in axes]
    return views.restore_axes(views.transpose(weights, views.inverse_order(axes)), others, x.shape)


@fused("a", "weights")
def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, returned: bool = False, keepdims: bool = False
) -> Any:
    """The weighted mean, and with `returned` the sum of the weights too."""
    dtype = inexact(common_dtype(a, a if weights is None else weights)[0])
    x = cast(a, working_dtype(a, weights))
    if weights is None:
        mean = x.mean(axis, keepdims=keepdims)
        total = full_like(mean, math.prod(x.shape[one] for one in many_axes(axis, x.ndim)))
    else:
        weights = _spread_weights(weights, x, axis)
        total = weights.sum(axis, keepdims=keepdims)
        mean = (x * weights).sum(axis, keepdims=keepdims) / total
    return (cast(mean, dtype), cast(total, dtype)) if returned else cast(mean, dtype)


def _rows(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` with `axes` merged into one last axis."""
    kept = [one for one in range(x.ndim) if one not in axes]
    shape = [*(x.shape[one] for one in kept), math.prod(x.shape[one] for one in axes)]
    return views.reshape(views.transpose(x, [*kept, *axes]), shape)


def _between(rows: Tensor, count: Tensor, q: Tensor, method: str) -> Tensor:
    """The quantiles `q` of the `count` smallest elements of each row."""
    order = argsort(rows, dtype=dtypes.INT32)

    def at(position: Tensor) -> Tensor:
        return take_along_last(rows, take_along_last(order, cast(position.clip(0, count - 1), dtypes.INT32)))

    if method == "inverted_cdf":
        return at(ew.ceil(q * count) - 1)
    place = q * (count - 1)
    if method == "nearest":
        return at(ew.round_even(place))
    low, high = at(ew.floor(place)), at(ew.ceil(place))
    if method in ("lower", "higher"):
        return low if method == "lower" else high
    share = place - ew.floor(place) if method == "linear" else views.full(place.type, 0.5)
    return where((low == high) & ~ew.is_finite(low), low, low * (1 - share) + high * share)


def _weighted(rows: Tensor, weights: Tensor, q: Tensor) -> Tensor:
    order = argsort(rows, dtype=dtypes.INT32)
    totals = take_along_last(where(isnan(rows), 0, weights), order).cumsum(-1)[..., None, :]
    below = ((totals < q[:, None] * totals[..., -1:]) | (totals == 0)).sum(-1, dtypes.INT32)
    return take_along_last(rows, take_along_last(order, below))


@fused("a", "q", "weights")
def _quantile(
    a: ArrayLike,
    q: ArrayLike,
    weights: ArrayLike,
    unit: int,
    axis: Axes,
    method: str,
    keepdims: bool,
    skip_nan: bool,
) -> Tensor:
    check_choice("A quantile", "method", method, _METHODS if weights is None else _METHODS[-1:])
    check_real("A quantile", type_of(a), type_of(q))
    x = cast(a, working_dtype(a))
    q = cast(q, working_dtype(x, q)) / unit
    axes = many_axes(axis, x.ndim)
    rows, shares = _rows(x, axes), q.ravel()
    if not rows.shape[-1]:
        found = views.full(x.type.with_shape((*rows.shape[:-1], q.size)), math.nan)
    elif weights is not None:
        found = _weighted(rows, _rows(_spread_weights(weights, x, axis), axes), shares)
    else:
        counted = (
            ~isnan(rows)
            if skip_nan
            else views.full(rows.type.with_shape((*rows.shape[:-1], 1)), rows.shape[-1])
        )
        found = _between(rows, cast(counted.sum(-1, keepdims=True), q.dtype), shares, method)
    if not skip_nan:
        found = where(isnan(rows).any(-1, keepdims=True), math.nan, found)
    found = views.reshape(views.move_axis(found, -1, 0), q.shape + rows.shape[:-1])
    found = expand_dims(found, [q.ndim + one for one in axes]) if keepdims else found
    return cast(found, inexact(type_of(a).dtype))


def _quantile_function(name: str, unit: int, skip_nan: bool) -> Callable[..., Tensor]:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axes = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike = None,
    ) -> Tensor:
        refuse_out(name, out)
        check_choice(name, "overwrite_input", overwrite_input, (False,))
        q = asarray(q) if isinstance(q, list | tuple) else q
        return _quantile(a, q, weights, unit, axis, method, keepdims, skip_nan)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The value below which a share `q`, from 0 to {unit}, of the elements lie."
    function.__doc__ += " NaN is skipped." if skip_nan else ""
    return function


quantile, nanquantile = _quantile_function("quantile", 1, False), _quantile_function("nanquantile", 1, True)
percentile = _quantile_function("percentile", 100, False)
nanpercentile = _quantile_function("nanpercentile", 100, True)


def median(
    a: ArrayLike, axis: Axes = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """The middle element, or the mean of the middle two."""
    return quantile(a, 0.5, axis, out, overwrite_input, "midpoint", keepdims)


def nanmedian(
    a: ArrayLike, axis: Axes = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """`median` of the elements that are not NaN."""
    return nanquantile(a, 0.5, axis, out, overwrite_input, "midpoint", keepdims)


def _variables(m: ArrayLike, rowvar: bool, dtype: np.dtype) -> Tensor:
    check_rank("cov", m, 0, 2)
    x = atleast_2d(cast(m, dtype))
    return x if rowvar or type_of(m).ndim < 2 else x.T


def _observation_weights(name: str, weights: ArrayLike, x: Tensor) -> Tensor:
    count = x.shape[1]
    if type_of(weights).shape != (count,):
        raise ShapeError(f"cov needs {count} {name}, one for each observation, but got {type_of(weights)}.")
    return cast(abs(cast(weights, working_dtype(x.real, weights))), dtypes.real_of(x.dtype))


def _result_dtype(operation: str, dtype: DTypeLike, m: ArrayLike, y: ArrayLike) -> Any:
    dtype = dtype_or(dtype, inexact(common_dtype(m, m if y is None else y)[0]))
    if dtype not in dtypes.INEXACT:
        raise ArgumentError(f"{operation} needs a floating or complex dtype, not {dtype}.")
    return dtype


@fused("m", "y", "fweights", "aweights")
def cov(
    m: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
    dtype: DTypeLike = None,
) -> Tensor:
    """The covariance matrix of variables that are rows, or without `rowvar` columns."""
    dtype = _result_dtype("cov", dtype, m, y)
    work = working_dtype(m, y, ArrayType((), dtype))
    x = concatenate([_variables(part, rowvar, work) for part in (m, y) if part is not None])
    weights = importance = views.full(ArrayType(x.shape[1:], dtypes.real_of(work)), 1)
    if fweights is not None:
        check_dtype("The fweights of cov", type_of(fweights), dtypes.INTEGERS)
        weights = _observation_weights("fweights", fweights, x)
    if aweights is not None:
        importance = _observation_weights("aweights", aweights, x)
        weights = weights * importance
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdims=True) / total
    freedom = total - (int(not bias) if ddof is None else ddof) * ((weights * importance).sum() / total)
    return cast((centred @ adjoint(centred * weights) / freedom.clip(0)).squeeze(), dtype)


@fused("x", "y")
def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, dtype: DTypeLike = None) -> Tensor:
    """The matrix of Pearson's correlation coefficients."""
    dtype = _result_dtype("corrcoef", dtype, x, y)
    covariance = cov(x, y, rowvar, dtype=working_dtype(x, y, ArrayType((), dtype)))
    if covariance.ndim:
        deviation = transcendental.sqrt(diagonal(covariance).real)
        correlation = by_parts(lambda part: (part / deviation[:, None] / deviation).clip(-1, 1), covariance)
    else:
        correlation = covariance / covariance
    return cast(correlation, dtype)
