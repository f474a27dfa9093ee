"""Operations on whole arrays of complex numbers, from those on real ones."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.compiler.primitives import empty
from vktrace.core import dtypes
from vktrace.core.primitive import Primitive, Rule
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import indexing, views
from vktrace.ops.complex import from_parts, imag, is_complex, part_type, real
from vktrace.ops.convolution import CONVOLUTIONS
from vktrace.ops.matmul import matmul_p
from vktrace.ops.ordering import unstored
from vktrace.ops.promotion import choose
from vktrace.ops.reductions import Cumulative, Reduction, cumulative_sum, reduce_sum
from vktrace.ops.view_family import View
from vktrace.transforms.associative import associative_scan_p
from vktrace.transforms.scalar_graphs import scalar_graph


def _each_part(primitive: Primitive, *operands: Tensor, **params: Any) -> Tensor:
    """For what moves, chooses or adds. Its real operands are indices and conditions."""

    def apply(part: Rule, name: str) -> Tensor:
        own = {**params, "fill": getattr(complex(params["fill"]), name)} if "fill" in params else params
        return primitive(*(part(x) if is_complex(x) else x for x in operands), **own)

    return from_parts(apply(real, "real"), apply(imag, "imag"))


def _empty(type: ArrayType) -> Tensor:
    part = part_type(type)
    return from_parts(empty(type=part), empty(type=part))


def _bilinear(primitive: Primitive, z: Tensor, w: Tensor, dtype: np.dtype, **params: Any) -> Tensor:
    """Four products. The trick with three would lose a small part beside a large one."""
    product = functools.partial(primitive, dtype=dtypes.real_of(dtype), **params)
    a, b, c, d = real(z), imag(z), real(w), imag(w)
    return from_parts(product(a, c) - product(b, d), product(a, d) + product(b, c))


def _scanned(combine: Rule, xs: Sequence[Tensor], axis: int) -> list[Tensor]:
    operator = scalar_graph(combine, [x.dtype for x in xs] * 2)
    return associative_scan_p.bind(xs, {"operator": operator, "axis": axis, "reverse": False})


def _running(fold: Cumulative | Reduction, z: Tensor) -> Tensor:
    return _scanned(lambda *pair: [fold.combine(*pair)], [z], z.ndim - 1)[0]


def _reduced(fold: Reduction, z: Tensor, axes: tuple[int, ...]) -> Tensor:
    kept = [axis for axis in range(z.ndim) if axis not in axes]
    shape, length = [z.shape[axis] for axis in kept], math.prod(z.shape[axis] for axis in axes)
    if not z.size:
        return views.full(z.type.with_shape(shape), fold.identity(z.dtype))
    rows = views.reshape(views.transpose(z, [*kept, *axes]), (*shape, length))
    return views.reshape(views.cut_axis(_running(fold, rows), -1, length - 1, length), shape)


def _argsort(z: Tensor) -> Tensor:
    order = indexing.argsort(imag(z))
    return indexing.take_along_last(order, indexing.argsort(indexing.take_along_last(real(z), order)))


def _scatter(z: Tensor, updates: Tensor, *indices: Tensor, mode: str) -> Tensor:
    """A product or an extreme needs both parts at once, so the updates to each place are folded first."""
    combine = indexing.SCATTER_MODES[mode]
    if combine is None or combine is ew.add or not z.size or not updates.size:
        return _each_part(indexing.scatter, z, updates, *indices, mode=mode)
    place, count = views.zeros(indices[0].type), indices[0].size
    for index, length in zip(indices, z.shape, strict=False):
        place = place * length + index
    place = views.reshape(choose(indexing.in_range(z, indices), place, -1), (count,))
    order = indexing.argsort(place)
    place, updates = (
        indexing.gather(place, order),
        indexing.gather(views.reshape(updates, (count, updates.size // count)), order),
    )

    def restarting(total: Tensor, at: Tensor, update: Tensor, later_at: Tensor) -> list[Tensor]:
        return [ew.select(at == later_at, combine(total, update), update), later_at]

    totals, _ = _scanned(restarting, [updates, views.restore_axes(place, [1], updates.shape)], 0)
    rows = views.reshape(z, (z.size // updates.shape[1], updates.shape[1]))
    # The last update to a place wins, and that is the whole total.
    return views.reshape(
        indexing.scatter(rows, combine(indexing.gather(rows, place), totals), place, mode="set"), z.shape
    )


_ALIKE = (ew.add, ew.subtract, ew.negative, ew.select, ew.stop_gradient, unstored, views.concatenate_p)
_ALIKE_ALONG_AXES = (indexing.update_slice, reduce_sum, cumulative_sum)
RULES: dict[Primitive, Rule] = {
    **{primitive: functools.partial(_each_part, primitive) for primitive in (*_ALIKE, *_ALIKE_ALONG_AXES)},
    **{primitive: functools.partial(_bilinear, primitive) for primitive in (matmul_p, *CONVOLUTIONS)},
    empty: _empty,
    indexing.argsort: _argsort,
    indexing.scatter: _scatter,
}
_FAMILIES: dict[type, Rule] = {View: _each_part, Reduction: _reduced, Cumulative: _running}


def rule_for_family(primitive: Primitive) -> Rule | None:
    rule = _FAMILIES.get(type(primitive))
    return rule and functools.partial(rule, primitive)
