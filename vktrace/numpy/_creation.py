"""New arrays. Each is a formula of positions, which fuses into whatever reads it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError
from vktrace.core.key_dtype import KEY
from vktrace.core.primitive import as_tensor, literal
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import ArrayType, Shape
from vktrace.numpy import _exponentials
from vktrace.numpy._conversion import asarray, from_host_data
from vktrace.numpy._logic import where
from vktrace.numpy._options import dtype_or, on_host, placed
from vktrace.numpy._shapes import broadcast_to, stretch
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.checks import check_real
from vktrace.ops.complex import conj
from vktrace.ops.options import check_choice, check_rank, count_of
from vktrace.ops.promotion import (
    ArrayLike,
    DTypeLike,
    as_fill,
    as_shape,
    broadcast,
    cast,
    common_dtype,
    inexact,
    many_axes,
    one_axis,
    wide_float,
    working_dtype,
)
from vktrace.runtime.device import Device

__all__ = [
    "arange", "diag", "diagflat", "diagonal", "empty", "empty_like", "eye", "full", "full_like", "geomspace",
    "identity", "indices", "linspace", "logspace", "meshgrid", "ones", "ones_like", "tri", "tril", "triu",
    "vander", "zeros", "zeros_like",
]  # fmt: skip


def full(
    shape: Any, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Device | None = None
) -> Tensor:
    """An array with `fill_value` everywhere."""
    shape = as_shape(shape)
    if dtype is KEY:
        fill_value = as_fill(fill_value, KEY)
    if not shape or type(fill_value) not in (bool, int, float):
        return placed(broadcast_to(asarray(fill_value, dtype), shape), device)
    value = fill_value if dtype is None else from_host_data(fill_value, dtypes.canonical(dtype))
    return placed(stretch(value, shape), device)


_constant_array = fused()(views.full)


def _filled(type: ArrayType, value: int, device: Device | None) -> Tensor:
    """`full` for a value that is the same in every call, and so needs no converting and sending."""
    return placed(_constant_array(type, value) if type.ndim else views.full(type, value), device)


def _type_like(a: ArrayLike, dtype: DTypeLike, shape: Any) -> ArrayType:
    model = type_of(a)
    model = model if dtype is None else model.with_dtype(dtypes.canonical(dtype))
    return model if shape is None else model.with_shape(as_shape(shape))


def zeros(shape: Any, dtype: DTypeLike = None, *, device: Device | None = None) -> Tensor:
    """An array of zeros, by default of the dtype that `float` stands for.

    >>> jnp.zeros((2, 3)).dtype
    dtype('float32')
    """
    return _filled(ArrayType(as_shape(shape), dtype_or(dtype, dtypes.default(float))), 0, device)


def ones(shape: Any, dtype: DTypeLike = None, *, device: Device | None = None) -> Tensor:
    """An array of ones, by default of the dtype that `float` stands for."""
    return _filled(ArrayType(as_shape(shape), dtype_or(dtype, dtypes.default(float))), 1, device)


def empty(shape: Any, dtype: DTypeLike = None, *, device: Device | None = None) -> Tensor:
    """The same as `zeros`."""
    return zeros(shape, dtype, device=device)


def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike = None,
    shape: Any = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """An array with the shape and dtype of `a`, and `fill_value` everywhere."""
    model = _type_like(a, dtype, shape)
    return placed(broadcast_to(as_fill(fill_value, model.dtype, model.weak_type), model.shape), device)


def zeros_like(
    a: ArrayLike, dtype: DTypeLike = None, shape: Any = None, *, device: Device | None = None
) -> Tensor:
    """Zeros with the shape and dtype of `a`."""
    return _filled(_type_like(a, dtype, shape), 0, device)


def ones_like(
    a: ArrayLike, dtype: DTypeLike = None, shape: Any = None, *, device: Device | None = None
) -> Tensor:
    """Ones with the shape and dtype of `a`."""
    return _filled(_type_like(a, dtype, shape), 1, device)


def empty_like(
    prototype: ArrayLike, dtype: DTypeLike = None, shape: Any = None, *, device: Device | None = None
) -> Tensor:
    """The same as `zeros_like`."""
    return zeros_like(prototype, dtype, shape, device=device)


@fused("start", "step")
def _progression(
    start: Tensor | None, step: Tensor | None, length: int, work: np.dtype, dtype: np.dtype
) -> Tensor:
    values = cast(views.iota([length]), work)
    values = values if step is None else values * step
    return cast(values if start is None else values + start, dtype)


def arange(
    start: ArrayLike,
    stop: ArrayLike = None,
    step: ArrayLike = None,
    dtype: DTypeLike = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Evenly spaced values from `start` up to, but without, `stop`. The arguments must not be traced.

    >>> jnp.arange(1, 7, 2).tolist()
    [1, 3, 5]
    """
    given = [x for x in (start, stop, step) if x is not None]
    for x in given:
        check_rank("arange", x, 0, 0)
        check_real("arange", type_of(x))
    natural = common_dtype(0, *given)[0]
    dtype = dtype_or(dtype, natural)
    bounds = (0, start) if stop is None else (start, stop)
    first, last, stride = (
        on_host(x, "The length of `arange`").item() for x in (*bounds, 1 if step is None else step)
    )
    if stride == 0 or not math.isfinite((last - first) / stride):
        raise ArgumentError(f"arange cannot go from {first} to {last} in steps of {stride}.")
    if natural in dtypes.FLOATS:
        length, work = max(math.ceil((last - first) / stride), 0), wide_float(dtype)
        if dtype in dtypes.INTEGERS:  # As in NumPy, the first two values decide the step.
            first, stride, work = int(first), int(first + stride) - int(first), dtype
    else:
        length = len(range(first, last, stride))
        work = dtype if dtype in dtypes.INTEGERS else dtypes.INT32
        if max(abs(first), abs(last)) > 2**31 and dtype in dtypes.INEXACT:
            work = wide_float(dtype)
    if work in dtypes.INTEGERS and length:
        dtypes.require_fit((first, first + stride * (length - 1)), work)
    offset = literal(np.asarray(first).astype(work)) if first else None
    factor = literal(np.asarray(stride).astype(work)) if stride != 1 else None
    return placed(_progression(offset, factor, length, work, dtype), device)


def _ends(start: ArrayLike, stop: ArrayLike, dtype: np.dtype) -> list[Tensor]:
    """Both ends in the dtype that a range of this dtype is worked out in."""
    work = working_dtype(start, stop, ArrayType((), wide_float(dtype)))
    return [cast(end, work) for end in (start, stop)]


@fused("start", "stop")
def _linspace(
    start: ArrayLike, stop: ArrayLike, num: int, endpoint: bool, dtype: DTypeLike, axis: int
) -> tuple[Tensor, Tensor]:
    dtype = dtype_or(dtype, inexact(common_dtype(start, stop)[0]))
    start, stop = broadcast("linspace", *_ends(start, stop, dtype))
    divisions = num - 1 if endpoint else num
    step = (stop - start) / divisions if divisions > 0 else views.full(start.type, np.nan)
    values = views.broadcast_to(start, (num, *start.shape))
    if divisions > 0:
        # Each half counts from its own end, so that both ends are exact and a symmetric range stays so.
        position = views.iota(values.shape)
        values = where(
            2 * position <= divisions, start + position * step, stop - (divisions - position) * step
        )
    values = views.move_axis(values, 0, one_axis(axis, values.ndim))
    return cast(ew.floor(values) if dtype in dtypes.INTEGERS else values, dtype), cast(step, inexact(dtype))


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike = None,
    axis: int = 0,
    *,
    device: Device | None = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, and with `retstep` their spacing too."""
    values, step = _linspace(start, stop, count_of("linspace", "num", num), endpoint, dtype, axis)
    return (placed(values, device), placed(step, device)) if retstep else placed(values, device)


@fused("start", "stop", "base")
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike = None,
    axis: int = 0,
) -> Tensor:
    """`base` raised to evenly spaced exponents."""
    dtype = dtype_or(dtype, inexact(common_dtype(start, stop)[0]))
    exponents = linspace(start, stop, num, endpoint, dtype=wide_float(dtype), axis=axis)
    return cast(cast(base, working_dtype(base, exponents)) ** exponents, dtype)


@fused("start", "stop")
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike = None,
    axis: int = 0,
) -> Tensor:
    """A geometric progression from `start` to `stop`."""
    dtype = dtype_or(dtype, inexact(common_dtype(start, stop)[0]))
    start, stop = _ends(start, stop, dtype)
    # Turning the start onto the positive axis keeps the shorter arc clear of the logarithm's cut.
    sign = ew.sign(start)
    first, last = (_exponentials.log10(conj(sign) * end) for end in (start, stop))
    values = sign * logspace(first, last, num, endpoint)
    return cast(views.move_axis(values, 0, one_axis(axis, values.ndim)), dtype)


def _above_diagonal(operation: str, rows: int, columns: int | None) -> Tensor:
    """How far above the main diagonal each element of a matrix lies."""
    shape = (count_of(operation, "N", rows), count_of(operation, "M", rows if columns is None else columns))
    return views.iota(shape, 1) - views.iota(shape, 0)


@fused("k")
def _eye(rows: int, columns: int | None, k: ArrayLike, dtype: np.dtype) -> Tensor:
    if type_of(k).dtype not in dtypes.INTEGERS or type_of(k).ndim:
        raise DTypeError(f"eye needs an integer scalar for `k`, not {type_of(k)}.")
    return cast(_above_diagonal("eye", rows, columns) == k, dtype)


def eye(
    N: int, M: int | None = None, k: ArrayLike = 0, dtype: DTypeLike = None, *, device: Device | None = None
) -> Tensor:
    """A matrix with ones on its `k`-th diagonal."""
    return placed(_eye(N, M, k, dtype_or(dtype, dtypes.default(float))), device)


def identity(n: int, dtype: DTypeLike = None) -> Tensor:
    """The identity matrix."""
    return eye(n, dtype=dtype)


@fused("k")
def tri(N: int, M: int | None = None, k: ArrayLike = 0, dtype: DTypeLike = None) -> Tensor:
    """A matrix with ones on and below its `k`-th diagonal. As in JAX, it is always float32 by default."""
    return cast(_above_diagonal("tri", N, M) <= k, dtype_or(dtype, dtypes.FLOAT32))


@fused("m", "k")
def tril(m: ArrayLike, k: ArrayLike = 0) -> Tensor:
    """`m` with zeros above the `k`-th diagonal of its last two axes."""
    check_rank("tril", m, 2)
    return where(_above_diagonal("tril", *m.shape[-2:]) <= k, m, zeros_like(m))


@fused("m", "k")
def triu(m: ArrayLike, k: ArrayLike = 0) -> Tensor:
    """`m` with zeros below the `k`-th diagonal of its last two axes."""
    check_rank("triu", m, 2)
    return where(_above_diagonal("triu", *m.shape[-2:]) >= k, m, zeros_like(m))


@fused("a")
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonal of two axes, as a new last axis."""
    check_rank("diagonal", a, 2)
    a, offset = as_tensor(a), operator.index(offset)
    pair = many_axes((axis1, axis2), a.ndim)
    a = views.transpose(a, [*(axis for axis in range(a.ndim) if axis not in pair), *pair])
    rows, columns = a.shape[-2:]
    length = min(rows + min(offset, 0), columns - max(offset, 0))
    flat = views.reshape(a, (*a.shape[:-2], rows * columns))
    if length <= 0:
        return views.cut_axis(flat, -1, 0, 0)
    first = offset if offset >= 0 else -offset * columns
    return views.cut_axis(flat, -1, first, first + (length - 1) * (columns + 1) + 1, columns + 1)


@fused("v")
def diag(v: ArrayLike, k: int = 0) -> Tensor:
    """The `k`-th diagonal of a matrix, or a matrix with the vector `v` on that diagonal."""
    check_rank("diag", v, 1, 2)
    v, k = as_tensor(v), operator.index(k)
    if v.ndim == 2:
        return diagonal(v, k)
    by_row = views.pad(v, [(max(-k, 0), max(k, 0), 0)])
    size = len(by_row)
    return where(eye(size, k=k, dtype=bool), views.reshape(by_row, (size, 1)), zeros_like(v, shape=()))


@fused("v")
def diagflat(v: ArrayLike, k: int = 0) -> Tensor:
    """A matrix with the elements of `v` on its `k`-th diagonal."""
    return diag(as_tensor(v).ravel(), k)


@fused("x")
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Tensor:
    """The matrix whose columns are the first `N` powers of `x`."""
    check_rank("vander", x, 1, 1)
    x = as_tensor(x)
    exponents = arange(len(x) if N is None else count_of("vander", "N", N), dtype=x.dtype)
    return x[:, None] ** (exponents if increasing else exponents[::-1])


def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> list[Tensor]:
    """Coordinate arrays for the grid that the vectors `xi` span."""
    check_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    check_choice("meshgrid", "copy", copy, (True,))
    for x in xi:
        check_rank("meshgrid", x, 1, 1)
    return _meshgrid(xi, sparse, indexing == "xy" and len(xi) > 1)


@fused("vectors")
def _meshgrid(vectors: Sequence[ArrayLike], sparse: bool, swapped: bool) -> list[Tensor]:
    axes = [1, 0, *range(2, len(vectors))] if swapped else range(len(vectors))
    grids = [
        views.reshape(as_tensor(x), [len(x) if other == axis else 1 for other in range(len(vectors))])
        for x, axis in zip(vectors, axes, strict=True)
    ]
    return grids if sparse or not grids else broadcast("meshgrid", *grids)


def indices(dimensions: Sequence[int], dtype: DTypeLike = None, sparse: bool = False) -> Any:
    """Each element's position along each axis of a grid."""
    return _indices(as_shape(dimensions), dtype_or(dtype, dtypes.default(int)), sparse)


@fused()
def _indices(shape: Shape, dtype: np.dtype, sparse: bool) -> Any:
    grids = _meshgrid([arange(length, dtype=dtype) for length in shape], sparse, False)
    if sparse:
        return tuple(grids)
    return (
        views.concatenate([grid[None] for grid in grids], 0) if grids else views.zeros(ArrayType((0,), dtype))
    )
