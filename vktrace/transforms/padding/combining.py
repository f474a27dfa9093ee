"""Padding's rules for the operations that combine elements, and so must not see the padding."""

import math
from typing import Any

from vktrace.core import dtypes
from vktrace.core.primitive import PRIMITIVES
from vktrace.ops import pooling, reductions, views
from vktrace.ops.attention import attention, attention_backward, cap_and_dropout
from vktrace.ops.convolution import Geometry, convolution, filter_gradient, patches
from vktrace.ops.fourier import fourier
from vktrace.ops.indexing import argsort
from vktrace.ops.matmul import matmul, matmul_p, swap_last
from vktrace.ops.reductions import Cumulative, Reduction, reduce_max, reduce_min, reduce_sum
from vktrace.ops.transcendental import inverse_power
from vktrace.transforms.associative import associative_scan_p
from vktrace.transforms.padding.arrays import (
    Padded,
    agreed,
    assembled,
    compact,
    extent,
    fitted,
    masked,
    reversed_along,
)
from vktrace.transforms.padding.lengths import NoRule, varies
from vktrace.transforms.padding.moving import Site, rule
from vktrace.transforms.padding.outline import Outline


def _zeroed(x: Padded, axis: int) -> Padded:
    return x if axis == x.silent_axis else masked(x, 0, [axis])


def _reduced(reduction: Reduction, x: Padded, axes: Any) -> Padded:
    ready = {reduce_sum: x.silent_axis, reduce_max: x.hidden_axis}.get(reduction)
    inert = masked(x, reduction.identity(x.tensor.dtype), [axis for axis in axes if axis != ready])
    return assembled(
        reduction.over(inert.tensor, axes), (x, [n for n in range(len(x.shape)) if n not in axes])
    )


@rule(*(primitive for primitive in PRIMITIVES.values() if isinstance(primitive, Reduction)))
def _reduction(site: Site, x: Padded, axes: tuple[int, ...]) -> Padded:
    assert isinstance(site.primitive, Reduction)
    return _reduced(site.primitive, x, axes)


@rule(pooling.pool_max, pooling.pool_min)
def _pool(site: Site, x: Padded, rank: int) -> Padded:
    reduction = reduce_max if site.primitive is pooling.pool_max else reduce_min
    return _reduced(reduction, x, range(len(x.shape) - rank, len(x.shape)))


@rule(reductions.extreme_position)
def _extreme_position(site: Site, x: Padded, axis: int, is_largest: bool) -> Padded:
    """Padding may tie with the extreme, but comes after it."""
    x = masked(
        compact(x, [axis]), (reduce_max if is_largest else reduce_min).identity(x.tensor.dtype), [axis]
    )
    found = site.primitive(x.tensor, axis=axis, is_largest=is_largest)
    return assembled(found, (x, [other for other in range(len(x.shape)) if other != axis]))


@rule(*(primitive for primitive in PRIMITIVES.values() if isinstance(primitive, Cumulative)))
def _cumulative(site: Site, x: Padded) -> Padded:
    x = compact(x, [len(x.shape) - 1])
    return x.holding(site.primitive(x.tensor))


@rule(associative_scan_p)
def _associative_scan(site: Site, *xs: Padded, operator: Outline, axis: int, reverse: bool) -> list[Padded]:
    """It always runs forwards, so that the padding comes last."""
    if site.has_varying_numbers:
        raise NoRule("has an operator that depends on a length")
    flipped = (axis,) if reverse else ()
    tensors = [reversed_along(compact(x), flipped).tensor for x in xs]
    totals = associative_scan_p.bind(tensors, {"operator": operator.graph, "axis": axis, "reverse": False})
    return [reversed_along(Padded.plain(total, site.shape), flipped) for total in totals]


@rule(fourier)
def _fourier(site: Site, z: Padded, axis: int, count: int) -> Padded:
    if varies([z.shape[axis], count]):
        raise NoRule("transforms an axis whose length varies")
    return Padded.plain(fourier(compact(z).tensor, axis=axis, count=count), site.shape)


@rule(inverse_power)
def _inverse_power(site: Site, x: Padded, count: int) -> Padded:
    if site.has_varying_numbers:
        raise NoRule("has an exponent that varies")
    return x.holding(inverse_power(x.tensor, count=count))


@rule(argsort)
def _argsort(site: Site, x: Padded) -> Padded:
    """The sort is stable, so padding stays behind the largest keys."""
    dtype, last = x.tensor.dtype, [len(x.shape) - 1]
    if dtype in dtypes.COMPLEX:
        raise NoRule("sorts complex numbers")
    x = masked(compact(x, last), math.nan if dtype in dtypes.FLOATS else dtypes.extremes(dtype)[1], last)
    return x.holding(argsort(x.tensor))


@rule(matmul_p)
def _matmul(site: Site, a: Padded, b: Padded, **params: Any) -> Padded:
    rows, columns = len(a.shape) - 2, len(a.shape) - 1
    a, b = agreed((a, [*range(rows), columns]), (b, range(columns)))
    # Both are zeroed, because 0 times NaN is NaN.
    a, b = _zeroed(a, columns), _zeroed(b, rows)
    return assembled(matmul_p(a.tensor, b.tensor, **params), (a, range(columns)), (b, [columns]))


@rule(convolution)
def _convolution(site: Site, x: Padded, filters: Padded, geometry: Geometry, **params: Any) -> Padded:
    if varies(filters.shape):
        raise NoRule("has filters whose shape varies")
    x = compact(x)
    overrun = [axis for axis, (_, after) in enumerate(geometry.padding, 2) if after > 0]
    x = masked(x, 0, overrun)
    result = convolution(x.tensor, filters.tensor, geometry=geometry, **params)
    for size, needed in zip(site.shape, result.shape, strict=True):
        site.room.reserve(size, needed)
    return Padded.plain(result, site.shape)


@rule(filter_gradient)
def _filter_gradient(
    site: Site, x: Padded, cotangent: Padded, shape: Any, geometry: Geometry, dtype: Any, precision: str
) -> Padded:
    """A patch past the end may hold true elements, and those may be infinite. So whole patches are zeroed."""
    if varies(shape):
        raise NoRule("has filters whose shape varies")
    image, cotangent = masked(compact(x), 0).tensor, masked(compact(cotangent), 0)
    left, positions = patches(image, shape[1:-2], geometry), cotangent.shape[:-1]
    filters = image.type.with_shape(shape)
    counts = convolution.infer(image.type, filters, geometry=geometry, dtype=dtype, precision=precision).shape
    left = fitted(
        views.reshape(left, (*counts[:-1], left.shape[-1])), (*cotangent.tensor.shape[:-1], left.shape[-1])
    )
    left = masked(Padded.plain(left, (*positions, left.shape[-1])), 0).tensor
    left, right = (
        views.reshape(y, (len(y), extent(positions[1:]), y.shape[-1])) for y in (left, cotangent.tensor)
    )
    return Padded.plain(views.reshape(matmul(swap_last(left), right, dtype, precision), shape), shape)


@rule(attention, attention_backward)
def _attention(site: Site, *operands: Padded, **params: Any) -> list[Padded]:
    """Padded keys are hidden by the mask. Backwards, padded queries are too, and have no cotangent."""
    q, k, v, scale, mask, bias, *others = map(compact, operands)
    is_backward, keys = site.primitive is attention_backward, [len(q.shape) - 1]
    cap, dropout = cap_and_dropout(others[:-4] if is_backward else others)
    hidden = [len(q.shape) - 2, *keys] if is_backward else keys
    inert = [
        *(masked(x, 0) for x in (q, k, v)),
        scale,
        masked(mask, False, hidden),
        masked(masked(bias, 0, hidden[:-1]), -math.inf, keys),
        *cap[:1],
        *(masked(x, 0, hidden) for x in cap[1:]),
        *dropout,
    ]
    if is_backward:
        inert += [*(masked(x, 0) for x in others[-4:-1]), masked(others[-1], 1)]
    results = site.primitive.bind([x.tensor for x in inert], params)
    return list(map(Padded.plain, results, site.shapes))
