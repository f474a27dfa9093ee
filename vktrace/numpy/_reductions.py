"""Sums, extremes, means and running totals."""

import math
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import ArrayType
from vktrace.numpy import _logic
from vktrace.numpy._options import dtype_or, refuse_out
from vktrace.numpy._shapes import broadcast_to, expand_dims, ravel
from vktrace.ops import reductions as folds
from vktrace.ops import transcendental, views
from vktrace.ops.checks import check_dtype, check_real
from vktrace.ops.complex import squared_magnitude
from vktrace.ops.options import check_rank
from vktrace.ops.promotion import (
    ArrayLike,
    Axes,
    DTypeLike,
    as_position,
    cast,
    flat_or_axis,
    inexact,
    many_axes,
    one_axis,
    truth,
    wide_float,
    working_dtype,
)

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "max", "mean", "min", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip


def _mask(name: str, where: ArrayLike, x: Tensor) -> Tensor:
    if type_of(where).dtype != dtypes.BOOL:
        raise DTypeError(f"{name} needs booleans for `where`, but got {type_of(where)}.")
    return broadcast_to(where, x.shape)


def _reduce(
    name: str,
    fold: folds.Reduction,
    x: Tensor,
    axis: Axes,
    keepdims: bool,
    initial: Any = None,
    where: Any = None,
) -> Tensor:
    axes = many_axes(axis, x.ndim)
    if where is not None:
        x = _logic.where(_mask(name, where, x), x, views.full(x.type, fold.identity(x.dtype)))
    result = fold.over(x, axes)
    if initial is not None:
        check_rank(f"The `initial` of {name}", initial, 0, 0)
        result = fold.combine(result, views.broadcast_to(cast(initial, x.dtype), result.shape))
    return expand_dims(result, axes) if keepdims else result


def _summand(a: ArrayLike, dtype: DTypeLike, promote_integers: bool = True) -> Tensor:
    """`a` in the dtype that it is summed in: narrow integers widen, so that the total has room."""
    natural, roomy = type_of(a).dtype, dtypes.default(int)
    is_narrow = natural in dtypes.INTEGERS and natural.itemsize < roomy.itemsize
    if natural == dtypes.BOOL or (promote_integers and is_narrow):
        natural = np.dtype(f"u{roomy.itemsize}") if natural in dtypes.UNSIGNED else roomy
    return cast(a, dtype_or(dtype, natural))


@fused("a", "initial", "where")
def sum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
    promote_integers: bool = True,
) -> Tensor:
    """The sum over some axes, or over all. 16-bit floats accumulate in float32.

    >>> jnp.ones((2, 3)).sum(axis=1).tolist()
    [3.0, 3.0]
    """
    refuse_out("sum", out)
    x = _summand(a, dtype, promote_integers)
    fold = folds.reduce_or if x.dtype == dtypes.BOOL else folds.reduce_sum
    return _reduce("sum", fold, x, axis, keepdims, initial, where)


@fused("a", "initial", "where")
def prod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
    promote_integers: bool = True,
) -> Tensor:
    """The product over some axes, or over all."""
    refuse_out("prod", out)
    x = _summand(a, dtype, promote_integers)
    fold = folds.reduce_and if x.dtype == dtypes.BOOL else folds.reduce_product
    return _reduce("prod", fold, x, axis, keepdims, initial, where)


def _extreme(name: str, fold: folds.Reduction, summary: str) -> Any:
    def function(
        a: ArrayLike,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = None,
    ) -> Tensor:
        refuse_out(name, out)
        x = cast(a, type_of(a).dtype)
        if initial is None and where is not None:
            raise ArgumentError(f"{name} with `where` may see no element.", "give an `initial` value.")
        if initial is None and 0 in (x.shape[one] for one in many_axes(axis, x.ndim)):
            raise ShapeError(
                f"{name} has no value over an empty axis of {x.type}.", "give an `initial` value."
            )
        return _reduce(name, fold, x, axis, keepdims, initial, where)

    function.__name__, function.__qualname__, function.__doc__ = name, name, summary
    return fused("a", "initial", "where")(function)


max = amax = _extreme("max", folds.reduce_max, "The largest element over some axes, or NaN if there is one.")
min = amin = _extreme("min", folds.reduce_min, "The smallest element over some axes, or NaN if there is one.")


@fused("a")
def ptp(a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False) -> Tensor:
    """The largest element minus the smallest."""
    return max(a, axis, out, keepdims) - min(a, axis, out, keepdims)


@fused("a", "where")
def all(
    a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False, *, where: ArrayLike = None
) -> Tensor:
    """Whether every element is nonzero."""
    refuse_out("all", out)
    return _reduce("all", folds.reduce_and, truth(a), axis, keepdims, None, where)


@fused("a", "where")
def any(
    a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False, *, where: ArrayLike = None
) -> Tensor:
    """Whether some element is nonzero."""
    refuse_out("any", out)
    return _reduce("any", folds.reduce_or, truth(a), axis, keepdims, None, where)


@fused("a")
def count_nonzero(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are nonzero."""
    return sum(truth(a), axis, keepdims=keepdims)


def _count(x: Tensor, axis: Axes, keepdims: bool, where: ArrayLike) -> Any:
    if where is None:
        return float(math.prod(x.shape[one] for one in many_axes(axis, x.ndim)))
    return cast(sum(broadcast_to(where, x.shape), axis, keepdims=keepdims), dtypes.real_of(x.dtype))


def _averaged(a: ArrayLike, dtype: np.dtype) -> Tensor:
    """`a` in floats of at least 32 bits, and as wide as those of the result."""
    return cast(a, working_dtype(*(ArrayType((), wide_float(each)) for each in (type_of(a).dtype, dtype))))


def _spread_dtype(a: ArrayLike, dtype: DTypeLike) -> np.dtype:
    return dtype_or(dtype, dtypes.real_of(inexact(type_of(a).dtype)))


@fused("a", "where")
def mean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
) -> Tensor:
    """The arithmetic mean, computed in at least 32 bits."""
    refuse_out("mean", out)
    dtype = dtype_or(dtype, inexact(type_of(a).dtype))
    x = _averaged(a, dtype)
    result = sum(x, axis, keepdims=keepdims, where=where) / _count(x, axis, keepdims, where)
    return cast(result, dtype)


@fused("a", "where", "mean")
def var(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Tensor:
    """The variance: squared distances from the mean, summed and divided by their count less `ddof`."""
    refuse_out("var", out)
    if correction is not None and ddof != 0:
        raise ArgumentError("`ddof` and `correction` mean the same; give only one.")
    dtype = _spread_dtype(a, dtype)
    x = _averaged(a, dtype)
    if mean is None:
        mean = sum(x, axis, keepdims=True, where=where) / _count(x, axis, True, where)
    centred = x - cast(mean, working_dtype(x, mean))
    if where is not None:  # Before squaring, or an excluded NaN would reach the derivative.
        centred = _logic.where(_mask("var", where, x), centred, 0)
    freedom = _count(x, axis, keepdims, where) - (ddof if correction is None else correction)
    if isinstance(freedom, Tensor):
        freedom = _logic.where(freedom > 0, freedom, np.nan)
    elif freedom <= 0:
        freedom = np.nan
    result = sum(squared_magnitude(centred), axis, keepdims=keepdims) / freedom
    return cast(result, dtype)


@fused("a", "where", "mean")
def std(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation: the square root of `var`."""
    result = type_of(a).with_dtype(_spread_dtype(a, dtype))
    check_dtype("std", result, dtypes.INEXACT)
    wide = dtypes.widened(result.dtype)
    variance = var(a, axis, wide, out, ddof, keepdims, where=where, mean=mean, correction=correction)
    return cast(transcendental.sqrt(variance), result.dtype)


def _position(fold: folds.Reduction, a: ArrayLike, axis: int | None, keepdims: bool | None) -> Tensor:
    x = as_tensor(a)
    check_real("argmax" if fold is folds.reduce_max else "argmin", x.type)
    found = as_position(folds.position_of(fold, *flat_or_axis(x, axis)))
    return expand_dims(found, many_axes(axis, x.ndim)) if keepdims else found


@fused("a")
def argmax(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Tensor:
    """The position of the first largest element, along an axis or in the flattened array."""
    refuse_out("argmax", out)
    return _position(folds.reduce_max, a, axis, keepdims)


@fused("a")
def argmin(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Tensor:
    """The position of the first smallest element, along an axis or in the flattened array."""
    refuse_out("argmin", out)
    return _position(folds.reduce_min, a, axis, keepdims)


def _running(fold: folds.Cumulative, x: Tensor, axis: int | None) -> Tensor:
    x, axis = flat_or_axis(x if x.ndim else ravel(x), axis)
    if x.dtype == dtypes.BOOL:
        fold = folds.cumulative_max if fold is folds.cumulative_sum else folds.cumulative_min
    return views.move_axis(fold(views.move_axis(x, axis, -1)), -1, axis)


@fused("a")
def cumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: None = None) -> Tensor:
    """Running sums, along an axis or through the flattened array."""
    refuse_out("cumsum", out)
    return _running(folds.cumulative_sum, _summand(a, dtype, False), axis)


@fused("a")
def cumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: None = None) -> Tensor:
    """Running products, along an axis or through the flattened array."""
    refuse_out("cumprod", out)
    return _running(folds.cumulative_product, _summand(a, dtype, False), axis)


def _running_from_identity(
    fold: folds.Cumulative, x: Tensor, axis: int | None, include_initial: bool
) -> Tensor:
    check_rank(fold.name, x, 1)
    if axis is None and x.ndim > 1:
        raise ArgumentError(f"{fold.name} needs an `axis` for {x.type}.")
    axis = one_axis(axis or 0, x.ndim)
    padding = [(int(include_initial and one == axis), 0, 0) for one in range(x.ndim)]
    return views.pad(_running(fold, x, axis), padding, fold.identity(x.dtype))


@fused("x")
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """Running sums, which with `include_initial` start from 0."""
    return _running_from_identity(folds.cumulative_sum, _summand(x, dtype), axis, include_initial)


@fused("x")
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """Running products, which with `include_initial` start from 1."""
    return _running_from_identity(folds.cumulative_product, _summand(x, dtype, False), axis, include_initial)
