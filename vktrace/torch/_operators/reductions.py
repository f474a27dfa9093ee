"""Reductions, running totals and sorts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace import lax
from vktrace import numpy as jnp
from vktrace.core import dtypes
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import cast, truth, widened_if_half
from vktrace.torch._operators.arithmetic import absolute
from vktrace.torch._operators.promotion import reduced_axes
from vktrace.torch._registry import operator


def _reduction(names: str, function: Callable[..., Tensor]) -> None:
    @operator(names)
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: np.dtype) -> Tensor:
        return function(widened_if_half(cast(x, dtype)), reduced_axes(x, dim), keepdims=keepdim)


def _test(names: str, function: Callable[..., Tensor]) -> None:
    @operator(names)
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return function(truth(x), () if dim == [] else reduced_axes(x, dim), keepdims=keepdim)


def _extreme(name: str, find: Callable[..., Tensor]) -> None:
    @operator(f"arg{name}")
    def position(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        return find(x, dim if x.ndim else None, keepdims=keepdim)

    @operator(f"{name}.dim")
    def with_position(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
        """Of a tie, only the first has a derivative."""
        if not x.ndim:
            return [x, jnp.zeros((), dtypes.INT32)]
        found = find(x, dim, keepdims=True)
        both = [jnp.take_along_axis(x, found, dim, mode="clip"), found]
        return both if keepdim else [each.squeeze(dim) for each in both]


def _running(name: str, function: Callable[..., Tensor]) -> None:
    @operator(name)
    def run(x: Tensor, dim: int, *, dtype: np.dtype) -> Tensor:
        return function(widened_if_half(cast(x, dtype)), dim % x.ndim) if x.ndim else x


_reduction("sum sum.dim_IntList", jnp.sum)
_reduction("mean mean.dim", jnp.mean)
_reduction("prod prod.dim_int", jnp.prod)
_reduction("amax max", jnp.max)
_reduction("amin min", jnp.min)
_test("any any.dim any.dims", jnp.any)
_test("all all.dim all.dims", jnp.all)
_extreme("max", jnp.argmax)
_extreme("min", jnp.argmin)
_running("cumsum", lax.cumsum)
_running("cumprod", lax.cumprod)
_running("logcumsumexp", lax.cumlogsumexp)


@operator("var_mean.correction")
def variance_and_mean(x: Tensor, dim: Any, *, correction: Any, keepdim: bool) -> list[Tensor]:
    x, axes = widened_if_half(x), reduced_axes(x, dim)
    centred = x - x.mean(axes, keepdims=True)
    freedom = max(math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction), 0)
    squares = (centred * jnp.conj(centred)).real.sum(axes, keepdims=keepdim)
    return [squares / freedom, x.mean(axes, keepdims=keepdim)]


@operator("var.correction")
def variance(x: Tensor, dim: Any, *, correction: Any, keepdim: bool) -> Tensor:
    return variance_and_mean(x, dim, correction=correction, keepdim=keepdim)[0]


def _root(total: Tensor, order: float) -> Tensor:
    """At 0, PyTorch takes the derivative of a norm to be 0."""
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if order == 2 else safe ** (1 / order))


@operator("std.correction")
def deviation(x: Tensor, dim: Any, *, correction: Any, keepdim: bool) -> Tensor:
    return _root(variance(x, dim, correction=correction, keepdim=keepdim), 2)


@operator("linalg_vector_norm")
def vector_norm(x: Tensor, order: float, dim: Any, keepdim: bool, *, dtype: np.dtype) -> Tensor:
    sizes, axes = cast(absolute(x), dtypes.widened(dtype)), reduced_axes(x, dim)
    if math.isinf(order):
        return (jnp.max if order > 0 else jnp.min)(sizes, axes, keepdims=keepdim)
    if order in (0, 1):
        return jnp.sum(sizes if order else sizes != 0, axes, keepdims=keepdim)
    total = jnp.sum(sizes * sizes if order == 2 else sizes**order, axes, keepdims=keepdim)
    return _root(total, order) if order > 0 else total ** (1 / order)


@operator("sort sort.stable")
def sort(
    x: Tensor, *settings: Any, stable: Any = None, dim: int = -1, descending: bool = False
) -> list[Tensor]:
    """One overload takes its settings by position, and the other by name."""
    dim, descending = settings or (dim, descending)
    if not x.ndim:
        return [x, jnp.zeros((), dtypes.INT32)]
    order = jnp.argsort(x, dim, descending=descending)
    return [jnp.take_along_axis(x, order, dim, mode="clip"), order]


@operator("topk")
def top_k(x: Tensor, count: int, dim: int, largest: bool, sorted: bool) -> list[Tensor]:
    both = sort(x, dim, largest)
    return [lax.slice_in_dim(each, 0, count, axis=dim % x.ndim) for each in both] if x.ndim else both
