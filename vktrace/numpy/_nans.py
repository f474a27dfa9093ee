"""Reductions that skip NaN."""

import math
from collections.abc import Callable
from typing import Any

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy import _logic, _reductions
from vktrace.numpy._logic import isnan
from vktrace.ops.promotion import ArrayLike, Axes, DTypeLike

__all__ = [
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd",
    "nansum", "nanvar",
]  # fmt: skip


def _filled(a: ArrayLike, value: float) -> Tensor:
    x = as_tensor(a)
    return _logic.where(isnan(x), value, x) if x.dtype in dtypes.INEXACT else x


def _counted(a: ArrayLike, where: ArrayLike) -> Tensor:
    return ~isnan(a) if where is None else ~isnan(a) & where


def _named(
    function: Callable[..., Tensor], plain: Callable[..., Tensor], *arrays: str
) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = f"nan{plain.__name__}"
    function.__doc__ = f"`{plain.__name__}` of the elements that are not NaN."
    return fused("a", *arrays)(function)


def _total(plain: Callable[..., Tensor], identity: float) -> Callable[..., Tensor]:
    def function(
        a: ArrayLike,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = None,
    ) -> Tensor:
        return plain(_filled(a, identity), axis, dtype, out, keepdims, initial, where)

    return _named(function, plain, "initial", "where")


def _extreme(plain: Callable[..., Tensor], identity: float) -> Callable[..., Tensor]:
    def function(
        a: ArrayLike,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = None,
    ) -> Tensor:
        result = plain(_filled(a, identity), axis, out, keepdims, initial, where)
        if initial is not None or type_of(a).dtype not in dtypes.INEXACT:
            return result
        return _logic.where(isnan(a).all(axis, keepdims=keepdims), math.nan, result)

    return _named(function, plain, "initial", "where")


def _position(plain: Callable[..., Tensor], identity: float) -> Callable[..., Tensor]:
    def function(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: Any = None) -> Tensor:
        found = plain(_filled(a, identity), axis, out, keepdims)
        return _logic.where(isnan(a).all(axis, keepdims=bool(keepdims)), -1, found)

    return _named(function, plain)


def _running(plain: Callable[..., Tensor], identity: float) -> Callable[..., Tensor]:
    def function(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: None = None) -> Tensor:
        return plain(_filled(a, identity), axis, dtype, out)

    return _named(function, plain)


def _spread(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        a: ArrayLike,
        axis: Axes = None,
        dtype: DTypeLike = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        where: ArrayLike = None,
        mean: ArrayLike = None,
    ) -> Tensor:
        return plain(a, axis, dtype, out, ddof, keepdims, where=_counted(a, where), mean=mean)

    return _named(function, plain, "where", "mean")


nansum, nanprod = _total(_reductions.sum, 0), _total(_reductions.prod, 1)
nanmax, nanmin = _extreme(_reductions.max, -math.inf), _extreme(_reductions.min, math.inf)
nanargmax, nanargmin = _position(_reductions.argmax, -math.inf), _position(_reductions.argmin, math.inf)
nancumsum, nancumprod = _running(_reductions.cumsum, 0), _running(_reductions.cumprod, 1)
nanvar, nanstd = _spread(_reductions.var), _spread(_reductions.std)


@fused("a", "where")
def nanmean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """`mean` of the elements that are not NaN."""
    return _reductions.mean(a, axis, dtype, out, keepdims, where=_counted(a, where))
