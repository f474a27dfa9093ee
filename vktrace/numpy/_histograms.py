"""Counting elements by value."""

import math
from collections.abc import Sequence
from typing import Any

from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, ShapeError, UnsupportedError
from vktrace.core.primitive import as_tensor
from vktrace.core.tensor import Tensor, type_of
from vktrace.numpy._conversion import asarray
from vktrace.numpy._creation import linspace, zeros
from vktrace.numpy._joining import stack
from vktrace.numpy._logic import where
from vktrace.numpy._options import on_host
from vktrace.numpy._shapes import ndim
from vktrace.numpy._sorting import searchsorted
from vktrace.ops import views
from vktrace.ops.options import check_rank, count_of
from vktrace.ops.promotion import ArrayLike, as_index, cast, floating, numeric, promote, wide_float, widened

__all__ = ["bincount", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]


@fused("places", "weights")
def _tally(places: Tensor, weights: ArrayLike, length: int) -> Tensor:
    if weights is not None and type_of(weights).shape != places.shape:
        raise ShapeError(f"The weights {type_of(weights)} need the shape of the data, {places.shape}.")
    (amounts,) = numeric(1 if weights is None else weights)
    return cast(zeros(length, dtypes.widened(amounts.dtype)).at[places].add(amounts), amounts.dtype)


def bincount(
    x: ArrayLike, weights: ArrayLike = None, minlength: int = 0, *, length: int | None = None
) -> Tensor:
    """How often each integer from 0 up occurs. Negative ones count as 0.

    Under `jit` it needs a `length`, past which values are dropped.
    """
    check_rank("bincount", x, 1, 1)
    places = as_index("bincount", numeric(x)[0]).clip(0)
    if length is None:
        largest = on_host(places.max(initial=-1), "`bincount` without `length=`")
        length = max(int(largest) + 1, count_of("bincount", "minlength", minlength))
    return _tally(places, weights, count_of("bincount", "length", length))


@fused("x", "limits")
def _even_edges(x: Tensor, count: int, limits: Any) -> Tensor:
    if limits is None:
        limits = (x.min(), x.max()) if x.size else (0, 1)
    if len(limits) != 2 or count < 1:
        raise ArgumentError("A histogram needs at least one bin, and a `range` of two numbers.")
    low, high = map(widened, limits)
    margin = where(low == high, 0.5, 0)
    return linspace(low - margin, high + margin, count + 1, dtype=x.dtype)


def histogram_bin_edges(a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike = None) -> Tensor:
    """The edges that `histogram` uses. They do not depend on `weights`."""
    if isinstance(bins, str):
        raise UnsupportedError(f"bins={bins!r} would make a shape depend on data.", "give a count or edges.")
    x = floating(a)
    if not ndim(bins):
        return _even_edges(x, count_of("A histogram", "bins", bins), range)
    edges = asarray(bins, x.dtype)
    check_rank("A histogram's `bins`", edges, 1, 1)
    return edges


@fused("columns", "edges", "weights")
def _histogram(
    columns: Sequence[Tensor], edges: Sequence[Tensor], weights: ArrayLike, density: bool
) -> Tensor:
    shape = [len(row) - 1 for row in edges]
    place: Any = 0
    inside: Any = True
    for column, row, count in zip(columns, edges, shape, strict=True):
        # The last bin includes its upper edge.
        number = where(column == row[-1], count, searchsorted(row, column, "right")) - 1
        place, inside = place * count + number, inside & (number >= 0) & (number < count)
    counts = views.reshape(_tally(where(inside, place, math.prod(shape)), weights, math.prod(shape)), shape)
    if not density:
        return counts
    counts = cast(counts, wide_float(columns[0].dtype))
    shares = counts / counts.sum()
    for axis, row in enumerate(edges):
        shares = shares / (row[1:] - row[:-1])[(..., *[None] * (len(edges) - 1 - axis))]
    return shares


def histogram(
    a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike = None, density: bool | None = None
) -> tuple[Tensor, Tensor]:
    """How many elements fall in each bin, as floats, and the bins' edges.

    >>> jnp.histogram(jnp.array([0.0, 0.1, 1.0]), bins=2)[0].tolist()
    [2.0, 1.0]
    """
    x, weights = (floating(a), None) if weights is None else promote(a, weights, to_float=True)
    edges = histogram_bin_edges(x, bins, range)
    return cast(_histogram([x], [edges], weights, bool(density)), x.dtype), edges


def histogramdd(
    sample: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    weights: ArrayLike = None,
    density: bool | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """A histogram of points, one in each row of `sample`, and its edges along each axis."""
    check_rank("histogramdd", sample, 2, 2)
    points, weights = (floating(sample), None) if weights is None else promote(sample, weights, to_float=True)
    columns = list(points.T)
    each_bins = bins if isinstance(bins, Sequence) or ndim(bins) else [bins] * len(columns)
    each_range = [None] * len(columns) if range is None else range
    if not len(each_bins) == len(each_range) == len(columns):
        raise ArgumentError(
            f"histogramdd needs `bins` and `range` for each of its {len(columns)} coordinates."
        )
    edges = list(map(histogram_bin_edges, columns, each_bins, each_range))
    return _histogram(columns, edges, weights, bool(density)), edges


def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    weights: ArrayLike = None,
    density: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A histogram of points in the plane, and its edges along both axes."""
    if (isinstance(bins, Sequence) or ndim(bins)) and len(bins) != 2:
        bins = [bins, bins]
    counts, (x_edges, y_edges) = histogramdd(stack([as_tensor(x), y], 1), bins, range, weights, density)
    return counts, x_edges, y_edges
