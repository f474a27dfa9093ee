"""Arrays of indices, and the objects that build arrays from square brackets."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, IndexingError, ShapeError
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._conversion import array, asarray
from vktrace.numpy._creation import arange, linspace, meshgrid, ones, tri
from vktrace.numpy._joining import concatenate, stack
from vktrace.numpy._logic import where
from vktrace.numpy._nonzero import nonzero
from vktrace.numpy._options import dtype_or, on_host
from vktrace.ops import views
from vktrace.ops.elementwise import convert
from vktrace.ops.options import check_choice, check_rank, count_of
from vktrace.ops.promotion import ArrayLike, DTypeLike, as_index, as_shape, broadcast, cast, promote

__all__ = [
    "c_", "diag_indices", "diag_indices_from", "index_exp", "ix_", "mask_indices", "mgrid", "ogrid", "r_",
    "ravel_multi_index", "s_", "tril_indices", "tril_indices_from", "triu_indices", "triu_indices_from",
    "unravel_index",
]  # fmt: skip


def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    """The index of the main diagonal of an array with `ndim` axes of length `n`."""
    return (arange(count_of("diag_indices", "n", n)),) * count_of("diag_indices", "ndim", ndim)


def diag_indices_from(arr: ArrayLike) -> tuple[Tensor, ...]:
    """The index of the main diagonal of `arr`."""
    check_rank("diag_indices_from", arr, 2)
    if len(set(arr.shape)) > 1:
        raise ShapeError(f"diag_indices_from needs axes of one length, but got {type_of(arr)}.")
    return diag_indices(len(arr), arr.ndim)


def _triangle_size(rows: int, columns: int, k: int) -> int:
    return int(np.clip(np.arange(rows) + k + 1, 0, columns).sum())


@fused()
def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The index of the elements on and below the `k`-th diagonal of an `n` by `m` matrix."""
    lower = tri(n, m, k, bool)
    return nonzero(lower, size=_triangle_size(n, lower.shape[1], k))


@fused()
def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The index of the elements on and above the `k`-th diagonal of an `n` by `m` matrix."""
    upper = ~tri(n, m, k - 1, bool)
    return nonzero(upper, size=upper.size - _triangle_size(n, upper.shape[1], k - 1))


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Tensor, ...]:
    """`tril_indices` for the matrix `arr`."""
    check_rank("tril_indices_from", arr, 2, 2)
    return tril_indices(arr.shape[0], k, arr.shape[1])


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Tensor, ...]:
    """`triu_indices` for the matrix `arr`."""
    check_rank("triu_indices_from", arr, 2, 2)
    return triu_indices(arr.shape[0], k, arr.shape[1])


def mask_indices(
    n: int, mask_func: Callable[[Tensor, int], Tensor], k: int = 0, *, size: int | None = None
) -> tuple[Tensor, ...]:
    """The index of the elements of an `n` by `n` matrix that a function such as `triu` keeps."""
    return nonzero(mask_func(ones((n, n)), k), size=size)


def ix_(*args: ArrayLike) -> tuple[Tensor, ...]:
    """An index that picks every combination of these positions, one vector for each axis."""
    vectors = [nonzero(x)[0] if x.dtype == dtypes.BOOL and x.ndim == 1 else x for x in map(asarray, args)]
    return tuple(meshgrid(*(x if x.size else x.astype(int) for x in vectors), sparse=True, indexing="ij"))


def _position_dtype(*positions: ArrayLike) -> np.dtype:
    """With `jax_enable_x64`, positions that come in 64 bits go out in 64 bits."""
    is_wide = any(type_of(x).dtype.itemsize == 8 for x in positions)
    return dtypes.default(int) if is_wide else dtypes.INT32


def unravel_index(indices: ArrayLike, shape: Any) -> tuple[Tensor, ...]:
    """Flat positions as one position for each axis. Those out of range are clipped."""
    return _unravel(indices, as_shape(shape))


@fused("indices")
def _unravel(indices: ArrayLike, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    size, flat = math.prod(shape), as_index("unravel_index", indices)
    flat = where(flat < 0, flat + min(size, 2**31 - 1), flat).clip(0, min(size, 2**31) - 1)
    positions = []
    for length in reversed(shape):
        flat, position = divmod(flat, length)
        positions.append(convert(position, _position_dtype(indices), position.weak_type))
    return tuple(reversed(positions))


def ravel_multi_index(
    multi_index: Sequence[ArrayLike],
    dims: Any,
    mode: str = "raise",
    order: str = "C",
    *,
    dtype: DTypeLike = None,
) -> Tensor:
    """One position for each axis as a flat position. Under `jit`, `mode` cannot be `"raise"`."""
    check_choice("ravel_multi_index", "mode", mode, ("raise", "clip", "wrap", "ignore"))
    check_choice("ravel_multi_index", "order", order, ("C", "F"))
    shape, dtype = as_shape(dims), dtype_or(dtype, _position_dtype(*multi_index))
    positions = broadcast("ravel_multi_index", *(as_index("ravel_multi_index", x) for x in multi_index))
    if len(positions) != len(shape):
        raise ShapeError(f"ravel_multi_index got {len(positions)} arrays of positions for the shape {shape}.")
    dtypes.narrow(np.array(math.prod(shape) - bool(math.prod(shape)), object), dtype)
    flat = cast(0, dtype)
    for position, length in list(zip(positions, shape, strict=True))[:: 1 if order == "C" else -1]:
        if mode == "raise" and on_host(((position < 0) | (position >= length)).any(), 'mode="raise"'):
            raise IndexingError(f"ravel_multi_index got a position outside the shape {shape}.")
        if mode in ("clip", "wrap"):
            position = position % length if mode == "wrap" else position.clip(0, length - 1)
        flat = flat * length + cast(position, dtype)
    return flat


def _range(item: slice) -> Tensor:
    start = 0 if item.start is None else item.start
    if isinstance(item.step, complex):  # As in NumPy, `5j` asks for five points with both ends.
        return linspace(start, item.stop, int(abs(item.step)))
    return arange(start, item.stop, item.step)


class _Grid:
    """Coordinate arrays from slices: `mgrid[0:2, 0:3]` stacks full ones, and `ogrid` lists sparse ones."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return _range(key)
        grids = meshgrid(*promote(*map(_range, key)), sparse=self._sparse, indexing="ij")
        return grids if self._sparse else stack(grids)


class _Joiner:
    """Joins arrays, scalars and slices: `r_` along the first axis, and `c_` as columns.

    A first item such as `"0,2,0"` gives the axis, the least rank, and where a smaller array's axes go.
    """

    def __init__(self, *settings: int) -> None:
        self._settings = settings

    def __getitem__(self, key: Any) -> Tensor:
        items, settings, matrix = list(key) if isinstance(key, tuple) else [key], self._settings, None
        if isinstance(items[0], str):
            directive = items.pop(0)
            matrix = directive if directive in ("r", "c") else None
            try:
                given = () if matrix else tuple(map(int, directive.split(",", 2)))
            except ValueError:
                raise ArgumentError(f'{directive!r} is not "r", "c" or up to three integers.') from None
            settings = given + settings[len(given) :]
        axis, rank, first = settings
        pieces = []
        for item in items:
            x = _range(item) if isinstance(item, slice) else array(item)
            extra = max(rank - x.ndim, 0)
            before = first if first >= 0 else first + extra + 1
            pieces.append(views.reshape(x, (1,) * min(before, extra) + x.shape + (1,) * (extra - before)))
        joined = concatenate(pieces, axis)
        if matrix and joined.ndim == 1:
            return joined[None] if matrix == "r" else joined[:, None]
        return joined


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _Joiner(0, 1, -1), _Joiner(-1, 2, 0)
s_, index_exp = np.s_, np.index_exp
