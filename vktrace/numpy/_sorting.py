"""Sorting, and searching what is sorted. Every sort is stable, and puts NaN last."""

from collections.abc import Sequence

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, IndexingError, ShapeError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._logic import isnan, where
from vktrace.numpy._options import array_list, dtype_or
from vktrace.ops import indexing, views
from vktrace.ops.checks import check_dtype, check_real, listed
from vktrace.ops.elementwise import stop_gradient
from vktrace.ops.indexing import gather, take_along_last
from vktrace.ops.options import check_choice, check_rank
from vktrace.ops.promotion import ArrayLike, DTypeLike, as_position, cast, inexact, one_axis, promote

__all__ = [
    "argpartition", "argsort", "digitize", "lexsort", "partition", "searchsorted", "sort", "sort_complex",
]  # fmt: skip

# Up to this length, comparing with every element is cheaper than a chain of dependent reads.
_SHORT_SEARCH = 16


def _axis_last(a: ArrayLike, axis: int | None) -> Tensor:
    x = as_tensor(a)
    return x.ravel() if axis is None else views.move_axis(x, one_axis(axis, x.ndim), -1)


def _order(x: Tensor, descending: bool = False, kind: str | None = None, order: None = None) -> Tensor:
    check_choice("A sort", "kind", kind, (None, "stable", "mergesort", "quicksort", "heapsort"))
    if order is not None:
        raise ArgumentError("A sort takes no `order`, because there are no structured dtypes.")
    if not descending:
        return indexing.argsort(stop_gradient(x))
    # Mirroring before and after keeps equal elements in their order.
    return x.shape[-1] - 1 - _order(x[..., ::-1])[..., ::-1]


@fused("a")
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: str | None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> Tensor:
    """The elements in order along an axis, or flattened if `axis` is None.

    >>> jnp.sort(jnp.array([3, 1, 2])).tolist()
    [1, 2, 3]
    """
    x = _axis_last(a, axis)
    return views.move_axis(take_along_last(x, _order(x, descending, kind, order)), -1, axis or 0)


@fused("a")
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: str | None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
    dtype: DTypeLike = None,
) -> Tensor:
    """The positions that would sort `a` along an axis."""
    x = _axis_last(a, axis)
    positions = cast(_order(x, descending, kind, order), dtype_or(dtype, dtypes.default(int)))
    check_dtype("The result of argsort", positions.type, dtypes.INTEGERS)
    if x.shape[-1] - 1 > dtypes.extremes(positions.dtype)[1]:
        raise ArgumentError(f"argsort cannot number {x.shape[-1]} elements with {positions.dtype}.")
    return views.move_axis(positions, -1, axis or 0)


@fused("keys")
def lexsort(keys: Sequence[ArrayLike], axis: int = -1) -> Tensor:
    """The positions that sort by the last key, with ties settled by the keys before it."""
    tensors = list(map(as_tensor, array_list("lexsort", keys)))
    if len({key.shape for key in tensors}) > 1:
        raise ShapeError(f"lexsort needs keys of one shape, but got {listed([key.type for key in tensors])}.")
    if not tensors[0].ndim:
        return cast(0, dtypes.default(int))
    first, *others = (_axis_last(key, axis) for key in tensors)
    order = _order(first)
    for key in others:
        order = take_along_last(order, _order(take_along_last(key, order)))
    return as_position(views.move_axis(order, -1, axis))


def _split_at(ordered: Tensor, kth: int) -> tuple[Tensor, Tensor]:
    length = ordered.shape[-1]
    if not -length <= kth < length:
        raise IndexingError(f"kth={kth} is out of range for an axis of length {length}.")
    return ordered[..., : kth % length + 1], ordered[..., kth % length + 1 :]


@fused("a")
def partition(a: ArrayLike, kth: int, axis: int = -1) -> Tensor:
    """`a` with its `kth` smallest element in its sorted place, and none that is larger before it."""
    check_real("partition", type_of(a))
    low, high = _split_at(sort(_axis_last(a, axis)), kth)
    return views.move_axis(views.concatenate([low, high[..., ::-1]], low.ndim - 1), -1, axis or 0)


@fused("a")
def argpartition(a: ArrayLike, kth: int, axis: int = -1) -> Tensor:
    """Positions that would partition `a`: those of the smallest in order of value, then the others."""
    check_real("argpartition", type_of(a))
    low, high = _split_at(_order(_axis_last(a, axis)), kth)
    return views.move_axis(views.concatenate([low, sort(high)], low.ndim - 1), -1, axis or 0)


@fused("a")
def sort_complex(a: ArrayLike) -> Tensor:
    """The elements as complex numbers, in order of real and then of imaginary part along the last axis."""
    ordered = sort(a)
    return cast(ordered, dtypes.complex_of(inexact(ordered.dtype)))


def _sorts_before(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return _sorts_before(x.real, y.real) | (
            ~_sorts_before(y.real, x.real) & _sorts_before(x.imag, y.imag)
        )
    return (x < y) | (isnan(y) & ~isnan(x)) if x.dtype in dtypes.FLOATS else x < y


@fused("a", "v", "sorter")
def searchsorted(
    a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike = None, *, method: str = "scan"
) -> Tensor:
    """Where each of `v` would go in the sorted vector `a`. Every `method` gives the same result."""
    check_choice("searchsorted", "side", side, ("left", "right"))
    check_choice("searchsorted", "method", method, ("scan", "scan_unrolled", "sort", "compare_all"))
    check_rank("searchsorted", a, 1, 1)
    ordered, values = map(stop_gradient, promote(a, v))
    ordered = ordered if sorter is None else ordered[sorter]

    def passed(element: Tensor, value: Tensor) -> Tensor:
        return _sorts_before(element, value) if side == "left" else ~_sorts_before(value, element)

    if len(ordered) <= _SHORT_SEARCH:
        return passed(ordered, values[..., None]).sum(-1, dtypes.INT32)
    # A binary search, which settles one bit of the answer in each round.
    count = views.zeros(values.type.with_dtype(dtypes.INT32))
    for bit in reversed(range(len(ordered).bit_length())):
        last = count + ((1 << bit) - 1)
        count = where((last < len(ordered)) & passed(gather(ordered, last), values), last + 1, count)
    return count


@fused("x", "bins")
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False, *, method: str | None = None) -> Tensor:
    """The number of the bin that holds each of `x`. The edges `bins` rise or fall."""
    check_rank("digitize", bins, 1, 1)
    bins, side = as_tensor(bins), "left" if right else "right"
    if not bins.size:
        return searchsorted(bins, x)
    rising = bins[-1] >= bins[0]
    found = searchsorted(where(rising, bins, bins[::-1]), x, side, method=method or "scan")
    return where(rising, found, len(bins) - found)
